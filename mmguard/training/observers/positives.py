"""Notice a run in which no box reaches the loss."""

from __future__ import annotations

from typing import Iterator, Mapping, Sequence

from mmguard.findings import Action, Code, Finding, advise, counted
from mmguard.rollback import loss_monitor
from mmguard.rollback.bands import is_box_term
from mmguard.targets.samples import Sample
from mmguard.training.context import RunContext
from mmguard.training.observers import Observer
from mmguard.training.result import StepResult

_UNLIKELY = 1e-6
_RARE = 0.002  # the share of images with boxes, where the annotations do not tell


def lacks_box_loss(terms: Mapping[str, float]) -> bool:
    boxes = [value for name, value in terms.items() if is_box_term(name)]
    return bool(boxes) and not any(boxes)


class PositivesWatch(Observer):
    """Counts rank 0's batches until the first box loss. Background images alone prove nothing."""

    task = "watch the box loss"

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._is_settled = bool(run.state.monitor.has_box_loss or run.reporter.log.rank)
        self._batches = self._with_boxes = self._samples = self._batch_size = 0

    def is_agreed(self, result: StepResult) -> bool:
        return False

    def before_forward(self, batch: object, samples: Sequence[Sample]) -> None:
        self._batch_size = len(samples)

    def after_step(self, result: StepResult) -> Iterator[Finding]:
        """Report once, when chance can no longer explain the batches so far."""
        terms, integration = result.terms, self._run.integration
        if self._is_settled or not terms:
            return
        self._is_settled = not lacks_box_loss(terms)
        self._batches += 1
        self._samples += max(self._batch_size, 1)
        self._with_boxes += result.has_boxes
        if self._is_settled or self._batches <= loss_monitor.PATIENCE:
            return
        if self._with_boxes >= loss_monitor.PATIENCE // 2:
            yield self._tell(
                "The batches have boxes, but the assigner matches none of them.",
                "Compare the sizes of the boxes with the anchors or strides, and see that no "
                "loss_weight is 0.",
            )
        elif not self._with_boxes:
            share = integration.annotations().share_with_boxes
            if share == 0 or (1 - (share or _RARE)) ** self._samples < _UNLIKELY:
                yield self._tell("No batch has had a box.", integration.advice.no_boxes)

    def _tell(self, cause: str, fix: str) -> Finding:
        self._is_settled = True
        lasted = counted(self._batches, "iteration")
        subject = f"the box loss has been 0 since the start, for {lasted}"
        return Finding(Code.NO_POSITIVES, Action.NONE, subject, (cause,), advise(fix))
