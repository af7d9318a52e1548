"""Notice a run in which no box reaches the loss."""

from __future__ import annotations

from typing import Callable, Mapping

from mmguard.advice import Advice
from mmguard.findings import Action, Code, Finding, advise, counted
from mmguard.rollback import loss_monitor
from mmguard.rollback.bands import is_box_term
from mmguard.targets.annotation_index import AnnotationIndex

_UNLIKELY = 1e-6
_RARE = 0.002  # the share of images with boxes, where the annotations do not tell


def lacks_box_loss(terms: Mapping[str, float]) -> bool:
    boxes = [value for name, value in terms.items() if is_box_term(name)]
    return bool(boxes) and not any(boxes)


class PositivesWatch:
    """Counts one rank's batches until the first box loss. Background images alone prove nothing.

    Args:
        is_settled: Whether a box loss was seen before a resume.
    """

    def __init__(
        self, annotations: Callable[[], AnnotationIndex], advice: Advice, is_settled: bool
    ) -> None:
        self._annotations = annotations
        self._advice = advice
        self._is_settled = is_settled
        self._batches = self._with_boxes = self._samples = 0

    def add(self, terms: Mapping[str, float], has_boxes: bool, samples: int) -> Finding | None:
        """Return the finding, once, when chance can no longer explain the batches so far."""
        if self._is_settled or not terms:
            return None
        self._is_settled = not lacks_box_loss(terms)
        self._batches, self._samples = self._batches + 1, self._samples + max(samples, 1)
        self._with_boxes += has_boxes
        if self._is_settled or self._batches <= loss_monitor.PATIENCE:
            return None
        if self._with_boxes >= loss_monitor.PATIENCE // 2:
            return self._tell(
                "The batches have boxes, but the assigner matches none of them.",
                "Compare the sizes of the boxes with the anchors or strides, and see that no "
                "loss_weight is 0.",
            )
        share = None if self._with_boxes else self._annotations().share_with_boxes
        is_beyond_chance = share == 0 or (1 - (share or _RARE)) ** self._samples < _UNLIKELY
        if not self._with_boxes and is_beyond_chance:
            return self._tell("No batch has had a box.", self._advice.no_boxes)
        return None

    def _tell(self, cause: str, fix: str) -> Finding:
        self._is_settled = True
        lasted = counted(self._batches, "iteration")
        subject = f"the box loss has been 0 since the start, for {lasted}"
        return Finding(Code.NO_POSITIVES, Action.NONE, subject, (cause,), advise(fix))
