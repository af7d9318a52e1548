"""Keep what a diagnosis needs of the latest steps, and decide which faults get one."""

from __future__ import annotations

import re
from collections import Counter, deque
from functools import partial
from typing import Callable, Sequence

import numpy as np

from mmguard.advice import RunProgress
from mmguard.boundary import ErrorBoundary, ignoring_errors
from mmguard.diagnosis import history
from mmguard.diagnosis.adapter import ModelAdapter
from mmguard.diagnosis.checker import OpChecker
from mmguard.diagnosis.evidence import FailedStep, SeenBatch, gather
from mmguard.diagnosis.isolation import RandomState
from mmguard.diagnosis.verdict import Remedy, explain
from mmguard.findings import Blame, Finding, Position
from mmguard.options import Options
from mmguard.report.finding_log import FindingLog
from mmguard.targets.samples import Sample

PER_CODE = 3
STILL_GUARDED = "Faults are still caught and reported."
_STEPS_FOR_ANOTHER = 1000
LASTING = {Blame.WEIGHTS, Blame.MODEL, Blame.SET_UP}
BAD_INDEX = re.compile(
    r"out of (bounds|range)|Class values must|out of DATA bounds|target label should smaller"
)


class Diagnoser:
    """Follows one loop on one rank. It keeps references to batches, and never copies them.

    Args:
        is_known: Says whether a finding repeats an earlier one.
        remedy: Finds out why the weights diverged, with the batches that it is given.
    """

    position: Position  # of the latest step

    def __init__(
        self,
        adapter: ModelAdapter,
        options: Options,
        log: FindingLog,
        boundary: ErrorBoundary,
        progress: Callable[[], RunProgress] = RunProgress,
        is_known: Callable[[Finding], bool] = lambda finding: False,
        remedy: Callable[[Sequence[object]], Remedy] = lambda batches: Remedy(),
    ) -> None:
        self.is_enabled = options.diagnose and adapter.can_rerun
        self.is_known = is_known
        self._progress = progress
        self._remedy = remedy
        self.adapter = adapter
        self.options = options
        self.log = log
        self.error_boundary = boundary
        self._history: deque[history.HistoryPoint] = deque(maxlen=history.LENGTH)
        self._device = adapter.device
        self._random = RandomState.read(self._device)
        self._current: SeenBatch | None = None
        self._good: SeenBatch | None = None
        self._failed: SeenBatch | None = None  # until the next step begins
        self._boxes: list[tuple[np.ndarray, np.ndarray]] = []
        self._good_boxes = self._boxes
        self._steps = 0
        self._examined: Counter[str] = Counter()
        self._weights_are_blamed = False  # no step has changed the weights since they were blamed

    def before_step(self, position: Position, batch: object) -> None:
        self.position = position
        self._steps += 1
        self._current, self._failed, self._boxes = SeenBatch(batch, self._random), None, []

    def new_checker(self, is_suspect: bool = False) -> OpChecker | None:
        """Return the operation checker, if this step is one of the first or its batch suspect."""
        first = self.options.checked_iterations
        if not (is_suspect or isinstance(first, str) or self._steps <= first):
            return None
        return OpChecker(self.adapter.model, self.error_boundary, yields_to_compiled_code=True)

    def before_forward(self, batch: object, samples: Sequence[Sample] = ()) -> None:
        """Call this last before the model runs, with the batch as it has been repaired."""
        self._random = RandomState.read(self._device)
        self._current = SeenBatch(batch, self._random)
        # On a CPU, some models scale the batch's boxes in place.
        boxes = (instances.boxes for sample in samples for instances in sample.instances)
        self._boxes = [(array, array.copy()) for array in boxes if array is not None]

    def end_step(self, point: history.HistoryPoint, passed: bool) -> None:
        self._history.append(point)
        if passed and self._current:
            self._good, self._good_boxes = self._current._replace(loss=point.loss), self._boxes
            self._weights_are_blamed = False
        self._current, self._failed = None, None if passed else self._current

    def after_rollback(self) -> None:
        self._good, self._weights_are_blamed = None, False

    def failed_step(self) -> FailedStep | None:
        """Return the present step with its batches as they came, or None between steps."""
        if self._current is None:
            return None
        self._restore_boxes()
        return FailedStep(self._current, self._good, list(self._history), self._progress())

    def latest_batches(self) -> list[object]:
        """Return the last batch that passed, and this step's if it failed, as they came."""
        self._restore_boxes()
        return [seen.batch for seen in (self._good, self._current or self._failed) if seen]

    def announce(self, finding: Finding, last: bool) -> None:
        """Log a fault before its reruns, which take time and memory and may get the job killed."""
        if self._wants(finding, last) and finding.code not in self.options.silence:
            found = f"mmguard is diagnosing {finding.code} at {self.position}"
            self.log.note(found, *finding.details[:1])

    def examine(self, finding: Finding, last: bool) -> Finding | None:
        """Diagnose the fault, unless enough like it have been. ``last``: the run ends here."""
        step = self.failed_step() if self._wants(finding, last) else None
        if step is None:
            return None
        self._examined[finding.code] += 1
        with self.error_boundary.optional(
            "run a failed batch again", STILL_GUARDED, any_error=True
        ):
            return self._diagnose(step, finding)
        return finding  # the reruns failed, perhaps for lack of memory. A replay may still work.

    def accept(self, diagnosed: Finding) -> None:
        """Remember a diagnosis, which any rank may have made."""
        self._weights_are_blamed = diagnosed.facts.blame in LASTING

    def name_bad_index(self, error: Exception, finding: Finding) -> Finding:
        """Add the operation and its module, if torch raised the error for a bad index or label."""
        step = self.failed_step()
        if step and self.is_enabled and BAD_INDEX.search(str(error)):
            with ignoring_errors():  # the rerun raises the same error if no kernel caused it
                named = self._diagnose(step, finding)
                return named if named.facts.operation else finding
        return finding

    def _restore_boxes(self) -> None:
        for array, original in (*self._boxes, *self._good_boxes):
            if array.tobytes() != original.tobytes():
                array[...] = original

    def _wants(self, finding: Finding, last: bool) -> bool:
        allowed = PER_CODE + self._steps // _STEPS_FOR_ANOTHER
        is_new = self._examined[finding.code] < allowed and not self.is_known(finding)
        return self.is_enabled and not self._weights_are_blamed and (is_new or last)

    def _diagnose(self, step: FailedStep, finding: Finding) -> Finding:
        adapter, remedy = self.adapter, partial(self._remedy, step.batches)
        evidence = gather(adapter, step)
        return explain(
            adapter, step, evidence, finding, lambda: adapter.annotations().mixes_images, remedy
        )
