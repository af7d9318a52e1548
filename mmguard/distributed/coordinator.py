"""One rank's part in the votes, and in ending the job."""

from __future__ import annotations

import time
from typing import Any, Callable

from mmguard.boundary import ignoring_errors, is_from_signal
from mmguard.distributed import rank_faults
from mmguard.distributed.announcements import publish_cause, read_cause
from mmguard.distributed.ballots import Ballot, find_mismatch
from mmguard.distributed.collective_log import CollectiveLog
from mmguard.distributed.heartbeat import WOKEN, Heartbeat, RankStatus
from mmguard.distributed.store import Connections
from mmguard.distributed.store_vote import LOGS, VOTES, cast, result_key
from mmguard.findings import Action, Code, Finding

_WAIT_FOR_OTHERS = 5.0  # seconds for which a rank that ends waits for the others to log the cause


class PeerFailed(BaseException):
    """The job is over because of another rank."""

    def __init__(self, cause: Finding) -> None:
        super().__init__(cause.subject)
        self.cause = cause


class PeerGuardOff(Exception):
    """The guard has switched itself off on some rank, so it must on all. Training goes on."""


class RankCoordinator:
    """All ranks build one at the same point, and then vote the same number of times.

    Args:
        timeout: The seconds of silence after which a rank is lost.
        announce: Logs a finding, also while this rank's main thread is stuck.
    """

    def __init__(
        self, connections: Connections, timeout: float, announce: Callable[[Finding], None]
    ) -> None:
        self.rank, self.size = connections.rank, connections.size
        self.collectives = CollectiveLog(connections.device)
        self.status = RankStatus(self.collectives)
        self._store = connections.main
        self._heartbeat = Heartbeat(connections, self.status, timeout, announce)
        if connections.lifeline_error and self.rank == 0:
            announce(rank_faults.no_lifeline(connections.lifeline_error))

    def enter_step(self) -> None:
        self._check_cause()
        self.status.in_step = True

    def say_busy(self, is_busy: bool) -> None:
        """Tell the others at once, because the work may block the next heartbeat."""
        if not self._heartbeat.cause:
            with ignoring_errors():  # if the store is lost, the next vote names that
                self._heartbeat.say_busy(is_busy)

    @property
    def exit_of_a_peer(self) -> Finding | None:
        cause = self._heartbeat.cause
        return cause if cause and rank_faults.is_exit(cause) else None

    def vote(self, ballot: Ballot) -> list[Ballot]:
        """Return every rank's ballot. Raises ``PeerFailed`` instead of waiting in vain."""
        status = self.status
        status.voting = not ballot.failed
        dumped = self._ask(self._exchange, VOTES, status.round, ballot.dump())
        with status.lock:
            status.voting = False
            status.round += 1
            status.halts += self.collectives.frozen
            self.collectives.clear()
        return [Ballot.load(each) for each in dumped] or [ballot] * self.size

    def drop_out(self) -> None:
        """Leave the forward pass, and bring all ranks to the same number of collectives."""
        self.collectives.is_open = False
        self.collectives.catch_up(self._ask(self._longest_log))

    def cause_of(self, error: BaseException) -> Finding | None:
        """Return what another rank did, if ``error`` is only a consequence of that."""
        if not rank_faults.is_broken_link(error):
            return None
        cause = self._heartbeat.await_cause()
        return cause if cause and cause.action is Action.STOP else None

    def finish(self, step: int) -> None:
        """Wait for the others, so that they do not think that this rank has died."""
        try:
            self.status.finishing = True
            mismatch = find_mismatch(self.vote(Ballot(step, "the end")))
            if mismatch:
                raise PeerFailed(mismatch)
        except PeerFailed:
            if not self._heartbeat.store_is_lost:  # it may end with the first rank that exits
                raise
        self._disconnect(None, self._heartbeat.stop)

    def switch_off(self) -> None:
        """Let all ranks train on unguarded, without waiting for this one's votes."""
        self._disconnect(rank_faults.guard_off(self.rank), self._heartbeat.stop)

    def abandon(self, cause: Finding | None) -> None:
        """Tell the others why this rank fails, unless they know."""
        with ignoring_errors():  # the store may be lost
            self._disconnect(cause, self._heartbeat.wind_down)
            self._await_the_others(cause)

    def exit(self, error: BaseException) -> None:
        """Leave because the user asked for it. The others go on as they would without the guard."""
        cause = rank_faults.exited(self.rank, error)
        with ignoring_errors():  # the store may be lost
            self._disconnect(cause, self._heartbeat.stop)
            self._await_the_others(cause)

    def _await_the_others(self, cause: Finding | None) -> None:
        """The store may end with this rank, so they get a moment to read the cause."""
        gone = self.exit_of_a_peer
        if self._heartbeat.store_is_lost or (gone and gone.location.ranks == (0,) and self.rank):
            return
        left, deadline = self._heartbeat.leave(self._store), time.monotonic() + _WAIT_FOR_OTHERS
        known = self._heartbeat.cause or cause
        lost = len(known.location.ranks) if known and known.code is Code.RANK_LOST else 0
        while left < self.size - lost and time.monotonic() < deadline:
            time.sleep(0.05)
            left = self._store.read_number("left")

    def _disconnect(self, cause: Finding | None, stop_watching: Callable[[], None]) -> None:
        """Publish the cause first. If this rank dies before that, the others notice it at once."""
        try:
            if cause is not None and not self._heartbeat.cause:
                publish_cause(self._store, cause)
        finally:
            stop_watching()

    def _exchange(self, topic: str, turn: int, value: object) -> Any:
        result = cast(self._store, self.rank, self.size, topic, turn, value)
        return self._await(result_key(topic, turn)) if result is None else result

    def _longest_log(self) -> Any:
        """Have every rank freeze its log of collectives. This one's heartbeat may be first."""
        self._store.write_number("halt", self.status.round + 1)
        turn, log = self.status.halts, self.collectives.freeze()
        if log is None:
            logs = self._await(result_key(LOGS, turn))
        else:
            logs = self._exchange(LOGS, turn, log)
        return max(logs, key=len, default=[])

    def _await(self, key: str) -> Any:
        self.status.awaited = key  # before the look at the cause, so that no wake-up is missed
        value = WOKEN if self._heartbeat.cause else self._store.read(key)
        self.status.awaited = None
        if value == WOKEN:  # perhaps by another rank's heartbeat, which was the first to know
            cause = self._heartbeat.cause or read_cause(self._store)
            self._heartbeat.cause = cause or rank_faults.guard_off(self.rank)
            self._check_cause()
        return value

    def _check_cause(self) -> None:
        cause = self._heartbeat.cause
        if cause and cause.action is Action.STOP:
            raise PeerFailed(cause)
        if cause:
            raise PeerGuardOff(" ".join([cause.subject, *cause.details]))

    def _ask(self, question: Callable[..., Any], *args: Any) -> Any:
        try:
            return question(*args)
        except RuntimeError as error:
            if is_from_signal(error):
                raise
            self._heartbeat.lose_store(str(error))
            self._check_cause()
