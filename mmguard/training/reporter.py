"""Log a finding once for all ranks, and stop a run with one."""

from __future__ import annotations

from typing import Callable, NoReturn

from mmguard.findings import Action, Finding, GuardError, Position
from mmguard.report.finding_log import FindingLog


class Reporter:
    """A finding that all ranks have is ``agreed``, and only rank 0 logs it.

    Attributes:
        position: Where the run is.
        before_stop: Called before a stop is logged, so that the stop is the log's last word.
        all_know: Whether every rank knows why this one has stopped.
    """

    def __init__(self, log: FindingLog, position: Position | None = None) -> None:
        self.log = log
        self.position = position
        self.before_stop: Callable[[], None] = lambda: None
        self.all_know = False
        self._announced: Finding | None = None
        self._told_once: set[str] = set()

    def speaks(self, agreed: bool) -> bool:
        return not agreed or self.log.rank == 0

    def report(self, finding: Finding, agreed: bool = False) -> None:
        if self.speaks(agreed):
            self.log.report(finding, self.position)

    def report_once(self, finding: Finding, agreed: bool = False) -> None:
        if finding.subject not in self._told_once:
            self._told_once.add(finding.subject)
            self.report(finding, agreed)

    def record(self, finding: Finding, agreed: bool) -> None:
        """Write to the findings file alone."""
        if self.speaks(agreed):
            self.log.record(finding, self.position)

    def announce(self, finding: Finding, agreed: bool = False) -> None:
        """Report a stop or a stall, once. The heartbeat calls this too, from its own threads."""
        if finding != self._announced:
            self._announced = finding
            self.report(finding, agreed)

    def stop(
        self, finding: Finding, agreed: bool = False, cause: BaseException | None = None
    ) -> NoReturn:
        self.all_know = agreed
        self.before_stop()
        self.announce(finding, agreed)
        raise GuardError(self.log.message(finding, self.position), str(finding.code)) from cause

    @property
    def last_stop(self) -> Finding | None:
        latest = self._announced
        return latest if latest and latest.action is Action.STOP else None

    def forget_stop(self) -> None:
        """Take note that the user has caught a stop or an error, and trains on."""
        self.log.has_logged_the_end = False
        if self.last_stop:
            self._announced, self.all_know = None, False
