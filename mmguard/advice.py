"""The words of a fix that depend on the framework. An integration supplies its own."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Mapping, NamedTuple

from mmguard.findings import NUMERIC_CODES, Finding


class RunProgress(NamedTuple):
    """How far the run had come."""

    ever_stepped: bool = False
    lr: float | None = None
    good_checkpoint: str | None = None  # the latest that was written while the run was healthy

    def dump(self) -> dict[str, Any]:
        return dict(zip(_STORED_PROGRESS, self))

    @classmethod
    def load(cls, stored: Mapping[str, Any]) -> RunProgress:
        return cls(*(stored[key] for key in _STORED_PROGRESS))


_STORED_PROGRESS = "ever_stepped", "rate", "sound_checkpoint"


@dataclass(frozen=True)
class Advice:
    """The defaults hold in any training loop. Lower-case ones continue a sentence."""

    guard: str = "the guard"
    clip_gradients: str = "clip the gradients"
    restart: str = "start again from the weights of {checkpoint}."
    check_setup: str = "Check the normalisation of the inputs, the losses and the loaded weights."
    filter_boxes: str = "filter such boxes out after the augmentations"
    filter_empty: str = "leave such samples out"
    ignore_object: str = "Fix the label"
    add_classes: str = "give the model num_classes={count}"
    other_box_format: str = ""
    no_boxes: str = "Check that the annotations reach the batches."
    save_memory: str = "use AMP or gradient checkpointing"
    save_assigner_memory: str = "Compute the IoU in chunks, or lower the image scale."
    dynamic_scale: str = "Use a dynamic loss scale, or a lower one."

    def for_divergence(self, progress: RunProgress) -> str:
        now = "" if progress.lr is None else f" (now {progress.lr:.3g})"
        restart = self.restart.format(
            checkpoint=progress.good_checkpoint or "an earlier checkpoint"
        )
        return (
            f"Lower the learning rate{now}, lengthen the warmup or {self.clip_gradients}, and "
            f"{restart}"
        )

    def for_nonfinite_state(self) -> str:
        return (
            f"No skip can repair this. Lower the learning rate or {self.clip_gradients}, check any "
            "code that changes these tensors, and start again from the last checkpoint."
        )

    def complete(self, finding: Finding) -> Finding:
        """Give a NaN or an infinity the general fix, unless its cause is known."""
        if finding.fix or finding.code not in NUMERIC_CODES:
            return finding
        return replace(
            finding,
            fix="If one sample is in every such batch, inspect it. Otherwise lower the learning "
            f"rate, lengthen the warmup or {self.clip_gradients}.",
        )
