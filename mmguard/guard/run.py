"""The decisions of a guarded run, which all hosts share."""

from __future__ import annotations

from collections import deque
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Callable, Mapping, NoReturn, Sequence

import torch

from mmguard.checks.annotations import AnnotationIndex
from mmguard.checks.batch import Sample
from mmguard.checks.common_cause import Progress, explain_limit
from mmguard.checks.labels import LabelSpace
from mmguard.checks.numbers import check_state
from mmguard.findings import NUMERIC_CODES, Action, Code, Finding, GuardError, Position, trouble
from mmguard.guard.options import Options
from mmguard.guard.state import State
from mmguard.guard.step import StepChecks
from mmguard.guard.triage import Triage, triage
from mmguard.report.journal import Journal
from mmguard.report.text import render


@dataclass
class Iteration:
    position: Position | None = None
    batch: tuple[str, ...] = ()
    findings: list[Finding] = field(default_factory=list)
    skipped: bool = False
    dropped: int = 0
    cost: float = 0.0

    def costly(self) -> list[Finding]:
        """Give the findings that are the reason for what was lost."""
        skips = [finding for finding in self.findings if finding.action is Action.SKIP]
        faults = [finding for finding in self.findings if finding.code is not Code.BOX_CLIPPED]
        return skips or faults or self.findings


class Guard:
    """Follows a run: ``open``, then the step unless it is skipped, then ``settle``.

    Args:
        annotations: Reads the data set's annotations. Called only after a fault.
        cannot_skip: Why a batch cannot be skipped in this run, if so. A skip is then a stop.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        options: Options,
        space: LabelSpace,
        journal: Journal,
        annotations: Callable[[], AnnotationIndex],
        cannot_skip: str = "",
    ) -> None:
        self.checks = StepChecks(model)
        self.state = State()
        self.iteration = Iteration()
        self.sound_checkpoint: str | None = None
        self._model = model
        self._options = options
        self._space = space
        self._journal = journal
        self._annotations = annotations
        self._cannot_skip = cannot_skip
        self._recent: deque[Iteration] = deque()  # those that the budget still counts

    def open(
        self,
        position: Position,
        read_batch: Callable[[], Sequence[Sample]],
        failures: Sequence[Finding] = (),
    ) -> None:
        """Begin an iteration by checking its batch. ``failures`` are samples that did not load."""
        now = self.iteration = Iteration(position)
        samples: Sequence[Sample] = ()
        result = Triage()
        try:
            samples = read_batch()
            now.batch = tuple(file for sample in samples for file in sample.files)
            result = triage(samples, self._space, self._annotations)
        except Exception as error:
            self.report(trouble(error, "check this batch", "Its loss and gradients still are."))
        if not (failures or result.findings):
            return
        now.dropped = result.dropped
        now.cost = max(result.cost, len(failures) / (len(samples) + len(failures) or 1))
        for finding in (*failures, *result.findings):
            self._act(finding)

    def skip(self, finding: Finding) -> None:
        """Note a fault inside the step, which the host has undone."""
        self.require_finite({"weights": dict(self._model.named_parameters())}, "weights")
        self._act(replace(finding, batch=self.iteration.batch))

    def settle(self, rate: Callable[[], float | None]) -> None:
        """Count the iteration, and stop if too much has been lost."""
        now, state = self.iteration, self.state
        assert now.position is not None
        state.counters.iterations += 1
        state.counters.skipped += now.skipped
        state.counters.dropped += now.dropped
        for finding in now.findings:
            state.counters.replaced += finding.action is Action.REPLACE
        cost = 1.0 if now.skipped else now.cost
        if cost or state.budget.recent:
            state.budget = state.budget.spend(now.position.step, cost)
        if not cost:
            return
        self._recent.append(now)
        while len(self._recent) > len(state.budget.recent):
            self._recent.popleft()
        limits = self._options.max_consecutive_skips, self._options.max_skip_share
        if overdraft := state.budget.overdraft(*limits):
            how, since = overdraft
            lost = [i for i in self._recent if i.position and i.position.step >= since]
            ever_stepped = now.position.step > state.counters.skipped
            faults = [finding for iteration in lost for finding in iteration.costly()]
            progress = Progress(ever_stepped, rate(), self.sound_checkpoint)
            self.stop(explain_limit(how, faults, progress))

    def doubts_weights(self) -> bool:
        """Say whether the latest iteration failed as it would with diverged but finite weights."""
        return any(finding.code in NUMERIC_CODES for finding in self.iteration.findings)

    def require_finite(self, parts: Mapping[str, Any], moment: str) -> None:
        """Stop if model or optimizer state is not finite. ``moment`` is a key of ``_MOMENTS``."""
        subject, fix = _MOMENTS[moment]
        if finding := check_state(parts, subject, fix, exempt=self.checks.buffers.unbounded):
            self.stop(finding)

    def note_error(self, error: Exception) -> None:
        """Add the batch's files to the log, for an error that passes through."""
        finding = Finding(
            Code.STEP_ERROR,
            Action.NONE,
            f"the training step raised {type(error).__name__}, which is not a known numeric fault",
            batch=self.iteration.batch,
        )
        self.report(finding)
        self.summarise()

    def report(self, finding: Finding) -> None:
        self._journal.report(finding, self.iteration.position)

    def summarise(self) -> None:
        self._journal.summarise(asdict(self.state.counters), self.state.tally)

    def stop(self, finding: Finding) -> NoReturn:
        self.summarise()
        self.report(finding)
        raise GuardError(render(finding, self.iteration.position), finding.code.value)

    def _act(self, finding: Finding) -> None:
        if finding.action is Action.STOP:
            self.stop(finding)
        if self._options.on_fault == "raise" and finding.code is not Code.BOX_CLIPPED:
            self.stop(_as_stop(finding, "on_fault is 'raise'"))
        if finding.action is Action.SKIP and self._cannot_skip:
            self.stop(_as_stop(finding, self._cannot_skip))
        self.iteration.findings.append(finding)
        self.iteration.skipped |= finding.action is Action.SKIP
        if self.state.tally.add(finding):
            self.report(finding)
        elif finding.code in NUMERIC_CODES:  # that it is a return is only inferred from its files
            self._journal.record(finding, self.iteration.position)


_DIVERGED = (
    "No skip can mend this. Lower the learning rate or set clip_grad, check any hook that changes "
    "these tensors, and start again from the last checkpoint."
)
_MOMENTS = {
    "start": ("the start", "Load or resume from an earlier checkpoint, or fix the initialisation."),
    "weights": ("weights that are not finite", _DIVERGED),
    "checkpoint": ("a checkpoint, which was not written", _DIVERGED),
}


def _as_stop(finding: Finding, reason: str) -> Finding:
    return replace(
        finding, action=Action.STOP, details=(*finding.details, f"Stopped, as {reason}.")
    )
