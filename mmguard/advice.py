"""The words of a fix that depend on the framework. An integration supplies its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping, NamedTuple

from mmguard.findings import NUMERIC_CODES, Finding

FIX_THE_SAMPLE = "Fix the sample or the transform."  # where nothing more is known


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


class Setting(NamedTuple):
    key: str
    value: float


@dataclass(frozen=True)
class Advice:
    """The defaults hold in any training loop. Lower-case ones continue a sentence."""

    guard: str = "the guard"
    clip_gradients: str = "clip the gradients"
    lr_key: str = "the optimizer's lr"
    restart: str = "start again from the weights of {checkpoint}."
    check_setup: str = "Check the normalisation of the inputs, the losses and the loaded weights."
    normalise_inputs: str = "Subtract the images' mean and divide by their std, before the model."
    sigmoid_root: str = ""
    filter_boxes: str = "filter such boxes out after the augmentations"
    filter_empty: str = "leave such samples out"
    ignore_object: str = "Fix the label"
    add_classes: str = "give the model num_classes={count}"
    other_box_format: str = ""
    no_boxes: str = "Check that the annotations reach the batches."
    save_memory: str = "use AMP or gradient checkpointing"
    save_assigner_memory: str = "Compute the IoU in chunks, or lower the image scale."
    dynamic_scale: str = "Use a dynamic loss scale, or a lower one."

    def for_divergence(self, progress: RunProgress, first: str = "", clips: bool = False) -> str:
        """``first`` removes the cause, if that is known. ``clips``: the run clips its gradients."""
        if not first:
            first = "Look for what changed just before: the batches, a hook or a setting."
            if not clips:
                first += f" To limit what one batch can do, {self.clip_gradients}."
        checkpoint = progress.good_checkpoint
        return f"{first} Then {self.restart.format(checkpoint=checkpoint)}" if checkpoint else first

    def for_nonfinite_state(self, progress: RunProgress) -> str:
        return self.for_divergence(
            progress,
            "No skip can repair this. The gradients were finite, so look for a hook or an "
            "optimizer setting, such as an eps of 0, that writes such values.",
        )

    def complete(self, finding: Finding) -> Finding:
        """Give a NaN or an infinity the general fix, unless its cause is known."""
        if finding.advice or finding.code not in NUMERIC_CODES:
            return finding
        return finding.with_advice("If one sample is in every such batch, inspect it.")
