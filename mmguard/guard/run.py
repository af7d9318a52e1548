"""The decisions of a guarded run, which all hosts share."""

from __future__ import annotations

from collections import deque
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from os.path import exists
from typing import Any, Callable, Collection, Iterator, Mapping, NoReturn, Protocol, Sequence

from mmguard.checks.annotations import AnnotationIndex
from mmguard.checks.common_cause import Progress, explain_limit
from mmguard.checks.labels import LabelSpace
from mmguard.checks.numbers import check_state
from mmguard.checks.rank_faults import failed, is_broken_link
from mmguard.diagnose.history import Point
from mmguard.findings import (
    BATCH_CODES,
    NUMERIC_CODES,
    Action,
    Code,
    Finding,
    GuardError,
    Position,
    as_stop,
    trouble,
)
from mmguard.guard.budget import Budget
from mmguard.guard.inquiry import Host, Inquiry
from mmguard.guard.iteration import Iteration
from mmguard.guard.joint import look_into
from mmguard.guard.memory import MemoryWatch
from mmguard.guard.options import Options
from mmguard.guard.ranks.board import connect
from mmguard.guard.ranks.team import Dissolved, Team
from mmguard.guard.recovery import Recovery, Trainer
from mmguard.guard.state import State
from mmguard.guard.step import StepChecks
from mmguard.guard.triage import Triage, triage
from mmguard.patches import Patch
from mmguard.report.journal import Journal
from mmguard.report.text import render


class TrainingHost(Host, Trainer, Protocol):
    """All that a guard needs of a run."""


class Guard:
    """Follows a run: ``open``, an ``Attempt`` at the step, ``settle``, and at the end ``close``.

    On several ranks every guard acts on the findings of all, so their counters and budgets stay
    alike and they stop together. What is ``agreed`` in that way, only rank 0 tells.

    Args:
        annotations: Reads the data set's annotations. Called only after a fault.
        spared: The names of buffers in which a hook keeps its own copy of the model.

    Attributes:
        cannot_skip: Why a batch cannot be skipped in this run, if so. A skip is then a stop.
        votes: Whether there are several ranks, and they can skip together.
    """

    def __init__(
        self,
        host: TrainingHost,
        options: Options,
        space: LabelSpace,
        journal: Journal,
        annotations: Callable[[], AnnotationIndex],
        spared: Collection[str] = (),
    ) -> None:
        model = host.model
        self.checks = StepChecks(model, spared)
        self.memory = MemoryWatch(model)
        self.options = options
        self.state = State()
        self.iteration = Iteration()
        self._position: Position | None = None
        self.sound_checkpoint: str | None = None
        self.team: Team | None = None
        self.cannot_skip = ""
        self.votes = False
        self._model = model
        self._space = space
        self._journal = journal
        self._annotations = annotations
        self._recent: deque[Iteration] = deque()  # those that the budget still counts
        self._all_know = False  # why the run stops
        self._announced: Finding | None = None
        self.recovery = Recovery(host, options, self.state, self.report)
        self.inquiry = Inquiry(
            host,
            options,
            space,
            journal,
            mixed=lambda: annotations().mixes_images,
            is_known=lambda finding: self.state.tally.knows(finding),
            as_stop=self._as_stop,
        )

    def join_ranks(self, obstacle: str) -> None:
        """Form a team. This is a collective. ``obstacle`` is why they cannot skip, if so."""
        if connections := connect():
            self.team = Team(connections, self.options.rank_timeout, self._announce)
        self.cannot_skip = obstacle or ("" if connections else "the ranks share no TCP store")
        self.votes = not self.cannot_skip
        self.recovery.team = self.team if self.votes else None
        self.recovery.obstacle = self.cannot_skip
        self.inquiry.host.obstacle = self.inquiry.host.obstacle or self.cannot_skip

    def open(
        self,
        position: Position,
        batch: Any,
        failures: Sequence[Finding] = (),
    ) -> None:
        """Begin an iteration by checking its batch. ``failures`` are samples that did not load."""
        now = self.iteration = Iteration(position)
        self._position = position
        self.recovery.open(position)
        self.checks.checker = self.inquiry.checker()
        self.inquiry.hold(batch)
        result, findings = Triage(), []
        if self.team:
            self.team.enter_step()
        try:
            nothing_loaded = failures and isinstance(batch, dict) and not batch
            samples = now.samples = [] if nothing_loaded else self.inquiry.host.read(batch)
            now.batch = tuple(file for sample in now.samples for file in sample.files)
            result = triage(now.samples, self._space, self._annotations)
            if result.findings:
                findings = self.inquiry.file_bad_data(result.findings, position, self._progress())
                findings += result.mend()
                samples = self.inquiry.host.read(batch)
            self.inquiry.keep_boxes(samples)
            now.has_boxes = any(len(i) for sample in samples for i in sample.instances)
        except Exception as error:
            self.report(trouble(error, "check this batch", "Its loss and gradients still are."))
        if not (failures or findings):
            return
        now.dropped = result.dropped
        now.cost = max(result.cost, len(failures) / (len(now.samples) + len(failures) or 1))
        now.pending = [*failures, *findings]
        now.skipped = any(f.action is Action.SKIP or self._as_stop(f) for f in now.pending)
        if not self.votes:
            self.conclude()

    def conclude(self) -> None:
        """Act on the pending findings. If the step was left, the host must have undone it."""
        now = self.iteration
        pending, now.pending = now.pending, []
        if any(finding.code in NUMERIC_CODES for finding in pending):
            weights = {"weights": dict(self._model.named_parameters())}
            if ruin := self._check_state(weights, "weights"):
                self._take_back(ruin, agreed=now.shared and self.options.rollback)
                pending = [finding for finding in pending if finding.code not in NUMERIC_CODES]
        for finding in pending:
            if finding.code in _TRACEABLE:
                team = self.team if self.votes else None
                last = self._ends_run(finding)
                finding = look_into(finding, now, self.inquiry, team, self._progress(), last)
            if stop := self._as_stop(finding):
                self.stop(stop, now.shared)
            now.findings.append(finding)
            if self.state.tally.add(finding):
                self.report(finding, now.shared)
            elif finding.code in BATCH_CODES and self._speaks(now.shared):
                # That it is a return is only inferred from its files.
                self._journal.record(finding, now.position)

    def settle(self) -> None:
        """Count the iteration, and stop if too much has been lost."""
        now, state = self.iteration, self.state
        assert now.position is not None
        now.samples = ()
        if self.team:
            self.team.standing.in_step = False
        if now.pending:
            self.conclude()
        point = Point(now.position.step, now.loss, now.gradient_norm, self.recovery.rate())
        self.inquiry.record(point, passed=not now.skipped)
        state.counters.iterations += 1
        state.counters.skipped += now.skipped
        state.counters.dropped += now.dropped
        for finding in now.findings:
            state.counters.replaced += finding.action is Action.REPLACE
        self._spend(now, now.position.step)
        progress = partial(self._progress, settled=True)
        if alarm := self.recovery.follow(now, now.position.step, progress):
            if alarm.code is Code.COLLAPSE:
                self._take_back(alarm, self.votes)
            else:
                self._act_on(alarm, self.votes)

    def close(self) -> None:
        """End a run that went through."""
        if self.team:
            self.team.finish(self.iteration.position.step if self.iteration.position else 0)
        self.team = None
        self.summarise()

    def abandon(self, error: BaseException) -> None:
        """End a run that raised ``error``, on all ranks.

        If that is only the echo of another rank's end, this raises the real cause instead.
        """
        team, self.team = self.team, None
        if team is None:
            return
        cause = error.cause if isinstance(error, Dissolved) else team.cause_of(error)
        try:
            if cause:
                self.stop(cause, cause=None if isinstance(error, Dissolved) else error)
        finally:
            team.abandon(None if self._all_know else cause or self._own_cause(team, error))

    @contextmanager
    def chore(self, name: str, position: Position | None = None) -> Iterator[None]:
        """Enclose work that the other ranks may have to wait long for."""
        self._position = position or self._position
        if self.team is None:
            yield
            return
        with Patch(self.team.standing, "chore", name):
            yield

    def doubts_weights(self) -> bool:
        """Say whether the latest iteration failed as it would with diverged but finite weights."""
        return any(finding.code in NUMERIC_CODES for finding in self.iteration.findings)

    def require_finite(self, parts: Mapping[str, Any], moment: str) -> None:
        """Stop if model or optimizer state is not finite. ``moment`` is a key of ``_MOMENTS``."""
        if finding := self._check_state(parts, moment):
            self.stop(finding)

    def note_error(self, error: Exception) -> None:
        """Add the batch's files to the log, for an error that passes through."""
        if self._own_stop() or (self.team and is_broken_link(error)):
            return
        now = self.iteration
        for finding in now.pending:
            self.report(finding)
        subject = f"the training step raised {type(error).__name__}, which cannot be skipped"
        finding = Finding(Code.STEP_ERROR, Action.NONE, subject, self.memory.hint(error))
        assert now.position is not None
        finding = replace(finding, batch=now.batch)
        self.report(self.inquiry.examine_error(error, finding, now.position, self._progress()))
        self.summarise()

    def report(self, finding: Finding, agreed: bool = False) -> None:
        if self._speaks(agreed):
            self._journal.report(finding, self._position)

    def summarise(self) -> None:
        if self._speaks(self.votes):
            self._journal.summarise(asdict(self.state.counters), self.state.tally)

    def stop(
        self, finding: Finding, agreed: bool = False, cause: BaseException | None = None
    ) -> NoReturn:
        self._all_know = agreed
        self.summarise()
        self._announce(finding, agreed)
        raise GuardError(render(finding, self._position), finding.code.value) from cause

    def _spend(self, now: Iteration, step: int) -> None:
        state = self.state
        cost = 1.0 if now.skipped else now.cost
        if cost or state.budget.recent:
            state.budget = state.budget.spend(step, cost)
        if not cost:
            return
        self._recent.append(now)
        while len(self._recent) > len(state.budget.recent):
            self._recent.popleft()
        if overdraft := state.budget.overdraft(*self.options.limits):
            how, since = overdraft
            lost = [i for i in self._recent if i.position and i.position.step >= since]
            faults = [finding for iteration in lost for finding in iteration.costly()]
            limit = explain_limit(how, faults, self._progress(settled=True))
            if not limit.facts["diverged"]:
                self.stop(limit, now.shared)
            self._take_back(limit, now.shared)

    def _take_back(self, finding: Finding, agreed: bool) -> None:
        """Act on weights that have gone bad."""
        assert self._position is not None
        finding = self.recovery.answer(finding, self._position.step)
        if finding.action is Action.ROLLBACK:
            self.state.budget = Budget()
            self._recent.clear()
            self.inquiry.forget_weights()
        self._act_on(finding, agreed)

    def _act_on(self, finding: Finding, agreed: bool) -> None:
        if finding.action is not Action.ROLLBACK and (stop := self._as_stop(finding)):
            self.stop(stop, agreed)
        self.state.tally.add(finding)
        self.report(finding, agreed)

    def _check_state(self, parts: Mapping[str, Any], moment: str) -> Finding | None:
        subject, fix = _MOMENTS[moment]
        return check_state(parts, subject, fix, exempt=self.checks.buffers.unbounded)

    def _progress(self, settled: bool = False) -> Progress:
        """``settled`` says that the counters include this iteration."""
        done = self.iteration.position.step - (not settled) if self.iteration.position else 0
        ever_stepped = done > self.state.counters.skipped
        checkpoint = self.sound_checkpoint
        kept = checkpoint if checkpoint and ("://" in checkpoint or exists(checkpoint)) else None
        return Progress(ever_stepped, self.recovery.rate(), kept)

    def _ends_run(self, finding: Finding) -> bool:
        assert self.iteration.position is not None
        budget = self.state.budget.spend(self.iteration.position.step, 1.0)
        return bool(self._as_stop(finding) or budget.overdraft(*self.options.limits))

    def _announce(self, finding: Finding, agreed: bool = False) -> None:
        """Report a stop or a stall, once. The pulse calls this too, from its own threads."""
        if finding != self._announced:
            self._announced = finding
            self.report(finding, agreed)

    def _own_stop(self) -> Finding | None:
        latest = self._announced
        return latest if latest and latest.action is Action.STOP else None

    def _own_cause(self, team: Team, error: BaseException) -> Finding:
        if stop := self._own_stop():
            return replace(stop, ranks=stop.ranks or (team.rank,))
        return failed(team.rank, error, self.iteration.batch if team.standing.in_step else ())

    def _speaks(self, agreed: bool) -> bool:
        return not agreed or self._journal.rank == 0

    def _as_stop(self, finding: Finding) -> Finding | None:
        """Give the finding as a stop, if it is one in this run."""
        if finding.action is Action.STOP:
            return finding
        if self.options.on_fault == "raise" and finding.code is not Code.BOX_CLIPPED:
            return as_stop(finding, "on_fault is 'raise'")
        if finding.action is Action.SKIP and self.cannot_skip:
            return as_stop(finding, self.cannot_skip)
        return None


_TRACEABLE = NUMERIC_CODES | {Code.INDEX_RANGE, Code.TARGET_RANGE}
_DIVERGED = (
    "No skip can mend this. Lower the learning rate or set clip_grad, check any hook that changes "
    "these tensors, and start again from the last checkpoint."
)
_MOMENTS = {
    "start": ("the start", "Load or resume from an earlier checkpoint, or fix the initialisation."),
    "weights": ("weights that are not finite", _DIVERGED),
    "checkpoint": ("a checkpoint, which was not written", _DIVERGED),
}
