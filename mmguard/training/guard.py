"""Start a guarded run, and end it on every way out."""

from __future__ import annotations

from typing import Callable, Iterator

from torch.nn import Module

from mmguard.boundary import ErrorBoundary, is_from_signal
from mmguard.diagnosis.adapter import ModelAdapter, device_of
from mmguard.distributed.coordinator import PeerFailed, RankCoordinator
from mmguard.distributed.rank_faults import failed
from mmguard.distributed.store import connect
from mmguard.findings import Finding, limited
from mmguard.options import Options
from mmguard.patches import Patches
from mmguard.report.ending import GOING_ON, STOPPED, RunEnding, write_ending
from mmguard.report.finding_log import FindingLog
from mmguard.training.integration import Integration
from mmguard.training.introduction import first_line, off_in_any_loop
from mmguard.training.policy import Policy
from mmguard.training.reporter import Reporter
from mmguard.training.run import GuardedRun
from mmguard.training.state import RunState


class Guard:
    """What ``TrainGuard`` and the hooks have in common: from ``open`` to ``close``, once.

    Attributes:
        patches: The owner of every patch. Closing the guard removes them all.
        run: The training run, between ``start_run`` and its end.
        early_notes: Lines for the log that wait for the first one, which says what is on.
    """

    def __init__(self, options: Options, log: FindingLog) -> None:
        self.options = options
        self.reporter = Reporter(log)
        self.boundary = ErrorBoundary(self._warn, self._switch_off)
        self.patches = Patches(self.boundary)
        self.run: GuardedRun | None = None
        self.early_notes: list[str] = []
        self._is_introduced = self._is_closed = False
        self._coordinator: RankCoordinator | None = None

    def start_run(
        self, integrate: Callable[[], Integration], state: RunState, world_size: int, model: Module
    ) -> GuardedRun:
        """On several ranks this is a collective, so it comes before all that could fail on one."""
        connections = connect(device_of(model)) if world_size > 1 else None
        if connections:
            timeout = self.options.rank_timeout
            self._coordinator = RankCoordinator(connections, timeout, self.reporter.announce)
        integration = integrate()
        cannot_skip = integration.unsupported_reason
        if not cannot_skip and world_size > 1 and not connections:
            cannot_skip = "the ranks share no TCP store"
        integration.can_rerun = integration.can_rerun and not cannot_skip
        run = self.run = GuardedRun(
            integration,
            self.options,
            Policy(self.options.on_fault, cannot_skip),
            state,
            self.reporter,
            self.boundary,
            self.patches.scope(),
            self._coordinator,
        )
        self.reporter.before_stop = run.summarise
        if self.reporter.log.rank == 0:
            with self.boundary.optional("tidy the work folder", "Only disk space is lost."):
                run.diagnosis.recorder.archive.remove_unfinished()
        self._introduce(run, world_size)
        self._update_incidents(GOING_ON)
        return run

    def start_evaluation(self, adapter: ModelAdapter, loop: str) -> None:
        if not self._is_introduced:
            off = off_in_any_loop(self.options, adapter)
            self._say_first(first_line(f"mmguard is on for the {loop} loop", off))

    def finish_run(self) -> None:
        """End a run that went through. This waits for the other ranks."""
        run = self.run
        if run is None:
            return
        try:
            with self.boundary.essential():
                if self._coordinator:
                    self._coordinator.finish(
                        run.last_result.position.step if run.last_result else 0
                    )
                self._coordinator = None
                run.summarise(RunEnding.of(None, run.last_result and run.last_result.position))
        except BaseException as error:
            self.close(error)
            raise
        self.run = None
        run.patches.close()

    def close(self, error: BaseException | None = None) -> None:
        """Remove every patch. After an ``error``, tell the other ranks why this one ends.

        If the error is only the echo of another rank's end, this raises the real cause instead.
        """
        try:
            if error is None:
                self.finish_run()
            else:
                with self.boundary.essential():
                    self._abandon(error)
        except BaseException as cause:
            error = cause
            raise
        finally:
            run, self.run = self.run, None
            self.patches.close()
            self._tell_ending(run, error)

    def _tell_ending(self, run: GuardedRun | None, error: BaseException | None) -> None:
        """No runner writes the error that ends it into its log, so this does."""
        was_closed, self._is_closed = self._is_closed, True
        if was_closed:
            return
        with self.boundary.optional("record how the run ended", "Nothing else is lost."):
            ending, log = RunEnding.of(error, self.reporter.position), self.reporter.log
            if error is not None and ending.how != STOPPED and not log.has_logged_the_end:
                if run:
                    run.summarise(ending)
                log.note(f"mmguard: the run ends here ({ending.how})", ending.error)
            self._update_incidents(str(ending))

    def _update_incidents(self, sentence: str) -> None:
        with self.boundary.optional(
            "update an incident's page", "It will not say how the run ended."
        ):
            for incident in self.reporter.log.incidents:
                write_ending(incident, sentence)

    def _abandon(self, error: BaseException) -> None:
        coordinator, self._coordinator = self._coordinator, None
        if coordinator is None:
            return
        if is_from_signal(error):
            coordinator.exit(error)
            return
        cause = None
        try:
            is_echo = isinstance(error, PeerFailed)
            cause = error.cause if isinstance(error, PeerFailed) else coordinator.cause_of(error)
            if cause:
                self.reporter.stop(cause, cause=None if is_echo else error)
        finally:
            told = None if self.reporter.all_know else cause or self._own_cause(coordinator, error)
            coordinator.abandon(told)

    def _own_cause(self, coordinator: RankCoordinator, error: BaseException) -> Finding:
        stop = self.reporter.last_stop
        if stop:
            return stop.at(ranks=stop.location.ranks or (coordinator.rank,))
        return failed(coordinator.rank, error, self.run.step_files if self.run else ())

    def _warn(self, finding: Finding) -> None:
        """The guard also switches off when another rank exits. That is no trouble."""
        departure = self._coordinator.exit_of_a_peer if self._coordinator else None
        if departure:
            self.reporter.log.note(f"mmguard is off from here on, as {departure.subject}")
        else:
            self.reporter.report(finding)

    def _switch_off(self) -> None:
        coordinator, self._coordinator = self._coordinator, None
        run, self.run = self.run, None
        try:
            if coordinator:
                coordinator.switch_off()
        finally:
            self.patches.close()
        if run:
            run.summarise()
        self._is_closed = True
        self._update_incidents("The guard switched itself off, and did not see it end.")

    def _say_first(self, line: str) -> None:
        notes, self.early_notes, self._is_introduced = self.early_notes, [], True
        for note in (line, *notes):
            self.reporter.log.note(note)

    def _off_in_training(self, run: GuardedRun) -> Iterator[str]:
        options = self.options
        if run.policy.cannot_skip:
            parts = "skipping and rollback" if options.rollback else "skipping"
            yield f"{parts} ({run.policy.cannot_skip})"
        yield from off_in_any_loop(options, run.integration)
        yield from run.integration.parts_off()

    def _introduce(self, run: GuardedRun, world_size: int) -> None:
        space, guard = run.integration.label_space, run.integration.advice.guard
        labels = f"labels have no upper bound, as no head gives one (set {guard}'s num_classes)"
        expected = [space.expectation()] if space.num_classes else []
        for head, noun in ((space.pixels, "mask values"), (space.images, "labels")):
            expected += [head.expectation(noun)] if head else []
        state = f"guarding {world_size} ranks, which skip together" if run.voters else "on"
        start = f"mmguard is {state}; {'; '.join(expected) or labels}"
        self._say_first(first_line(start, self._off_in_training(run)))
        if run.policy.cannot_skip:
            outlook = "The run still survives bad boxes and files. Any other fault stops it."
            if self.options.rollback:
                outlook += " Nothing is rolled back."
            subject = f"cannot skip a batch in this run, as {run.policy.cannot_skip}"
            self.reporter.report(limited(subject, outlook), agreed=True)
