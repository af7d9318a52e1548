"""One rank's part in the votes, and in ending the job."""

from __future__ import annotations

import json
import time
import zlib
from contextlib import suppress
from typing import Any, Callable, NoReturn

import torch.distributed as dist

from mmguard.distributed import rank_faults
from mmguard.distributed.ballots import Ballot, find_mismatch
from mmguard.distributed.collective_log import CollectiveLog
from mmguard.distributed.heartbeat import WOKEN, Heartbeat, RankStatus
from mmguard.distributed.store import Connections
from mmguard.findings import Action, Code, Finding

_ALIKE = "="
_COUNT_BITS = 20
_FAREWELL = 5.0  # seconds for which a rank that ends waits for the others to log the cause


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
        announce: Logs the cause of the end, or a stall, if this rank's main thread is stuck.
    """

    def __init__(
        self, connections: Connections, timeout: float, announce: Callable[[Finding], None]
    ) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.collectives = CollectiveLog()
        self.status = RankStatus(self.collectives)
        self._store = connections.main
        self._heartbeat = Heartbeat(connections, self.status, timeout, announce)

    def enter_step(self) -> None:
        if self._heartbeat.cause:
            _raise_for(self._heartbeat.cause)
        self.status.in_step = True

    def say_busy(self, is_busy: bool) -> None:
        """Tell the others at once, as the next beat may not get its turn."""
        with suppress(RuntimeError):  # the next vote will name a lost store
            if not self._heartbeat.store_is_lost:
                self._store.write(f"busy/{self.rank}", is_busy)

    def vote(self, ballot: Ballot) -> list[Ballot]:
        """Return every rank's ballot. Raises ``PeerFailed`` instead of waiting in vain."""
        status = self.status
        status.voting = not ballot.failed
        ballots = self._ask(self._exchange, ballot.dump())
        with status.lock:
            status.voting = False
            status.round += 1
            self.collectives.clear()
        return [ballot] * self.size if ballots == _ALIKE else list(map(Ballot.load, ballots))

    def drop_out(self) -> None:
        """Leave the forward pass, and bring all ranks to the same number of collectives."""
        self.collectives.is_open = False
        self.collectives.catch_up(self._ask(self._longest_log))

    def cause_of(self, error: BaseException) -> Finding | None:
        """Return what another rank did, if ``error`` is only the echo of it."""
        return self._heartbeat.find_cause() if rank_faults.is_broken_link(error) else None

    def finish(self, step: int) -> None:
        """Wait for the others, so that none takes this rank's silence for death."""
        try:
            self.status.finishing = True
            mismatch = find_mismatch(self.vote(Ballot(step, "the end")))
            if mismatch:
                raise PeerFailed(mismatch)
        except PeerFailed:
            if not self._heartbeat.store_is_lost:  # it may go with the first rank to exit
                raise
        self._heartbeat.stop()

    def switch_off(self) -> None:
        """Let all ranks train on unguarded, without waiting for this one's votes."""
        self._heartbeat.stop()
        self._store.write_if("cause", rank_faults.guard_off(self.rank).dump(), expected="null")

    def abandon(self, cause: Finding | None) -> None:
        """Tell the others why this rank ends, unless they know.

        The launcher kills them once this rank exits, so they get a moment to log the cause.
        """
        self._heartbeat.stop()
        if self._heartbeat.store_is_lost:
            return
        with suppress(RuntimeError):
            if cause is not None:
                self._store.write_if("cause", cause.dump(), expected="null")
            left, deadline = self._heartbeat.leave(self._store), time.monotonic() + _FAREWELL
            known = self._heartbeat.cause or cause
            lost = len(known.ranks) if known and known.code is Code.RANK_LOST else 0
            while left < self.size - lost and time.monotonic() < deadline:
                time.sleep(0.05)
                left = self._store.add("left", 0)

    def _exchange(self, ballot: Any) -> Any:
        """Vote in two round trips. The last rank to arrive counts the ballots.

        Each rank adds a checksum of its ballot to the count, so that one sum shows that all are
        alike, however many ranks there are.
        """
        store, turn = self._store, self.status.round
        store.write(f"ballot/{self.rank}", ballot)
        mine = zlib.crc32(json.dumps(ballot).encode()) << _COUNT_BITS | 1
        total = store.add(f"count/{turn}", mine)
        if total % (1 << _COUNT_BITS) < self.size:
            return self._await(f"result/{turn}")
        result: Any = _ALIKE
        if total != mine * self.size:
            result = [store.read(f"ballot/{rank}") for rank in range(self.size)]
        store.write(f"result/{turn}", result)
        store.erase(f"count/{turn}")
        store.erase(f"result/{turn - 1}")
        return result

    def _longest_log(self) -> Any:
        turn = self.status.round
        self._store.write("halt", turn)
        self._store.write(f"collectives/{turn}/{self.rank}", self.collectives.freeze())
        return max(
            (self._await(f"collectives/{turn}/{rank}") for rank in range(self.size)), key=len
        )

    def _await(self, key: str) -> Any:
        self.status.awaited = key  # before the look at the cause, so that no wake-up is missed
        value = WOKEN if self._heartbeat.cause else self._store.read(key)
        self.status.awaited = None
        if value == WOKEN:
            _raise_for(self._heartbeat.cause or Finding.load(self._store.read("cause")))
        return value

    def _ask(self, question: Callable[..., Any], *args: Any) -> Any:
        try:
            return question(*args)
        except RuntimeError as error:
            raise PeerFailed(self._heartbeat.lose_store(str(error))) from error


def _raise_for(cause: Finding) -> NoReturn:
    if cause.action is Action.STOP:
        raise PeerFailed(cause)
    raise PeerGuardOff(" ".join([cause.subject, *cause.details]))
