"""One rank's part in the votes, and in ending the job."""

from __future__ import annotations

import json
import time
import zlib
from contextlib import suppress
from typing import Any, Callable

import torch.distributed as dist

from mmguard.checks import rank_faults
from mmguard.checks.ballots import Ballot, find_mismatch
from mmguard.findings import Finding
from mmguard.guard.ranks.board import Connections
from mmguard.guard.ranks.ledger import Ledger
from mmguard.guard.ranks.pulse import WOKEN, Pulse, Standing

_ALIKE = "="
_COUNT_BITS = 20
_FAREWELL = 5.0  # seconds for which a rank that ends waits for the others to log the cause


class Dissolved(BaseException):
    """The job is over because of another rank."""

    def __init__(self, cause: Finding) -> None:
        super().__init__(cause.subject)
        self.cause = cause


class Team:
    """All ranks build one at the same point, and then vote the same number of times.

    Args:
        timeout: The seconds of silence after which a rank is lost.
        announce: Logs the cause of the end, or a stall, if this rank's main thread is stuck.

    Attributes:
        gate: What the ledger calls for a vote.
    """

    def __init__(
        self, connections: Connections, timeout: float, announce: Callable[[Finding], None]
    ) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.gate: Callable[[str], None] = lambda name: None
        self.ledger = Ledger(lambda name: self.gate(name))
        self.standing = Standing(self.ledger)
        self._board = connections.main
        self._pulse = Pulse(connections, self.standing, timeout, announce)

    def enter_step(self) -> None:
        if self._pulse.cause:
            raise Dissolved(self._pulse.cause)
        self.standing.in_step = True

    def vote(self, ballot: Ballot) -> list[Ballot]:
        """Give every rank's ballot. Raises Dissolved instead of waiting in vain."""
        standing = self.standing
        standing.voting = not ballot.failed
        ballots = self._ask(self._exchange, ballot.dump())
        with standing.lock:
            standing.voting = False
            standing.round += 1
            self.ledger.clear()
        return [ballot] * self.size if ballots == _ALIKE else list(map(Ballot.load, ballots))

    def drop_out(self) -> None:
        """Leave the forward pass, and bring all ranks to the same number of collectives."""
        self.ledger.is_open = False
        self.ledger.catch_up(self._ask(self._longest_ledger))

    def cause_of(self, error: BaseException) -> Finding | None:
        """Give what another rank did, if ``error`` is only the echo of it."""
        return self._pulse.inquire() if rank_faults.is_broken_link(error) else None

    def finish(self, step: int) -> None:
        """Wait for the others, so that none takes this rank's silence for death."""
        try:
            self.standing.finishing = True
            if mismatch := find_mismatch(self.vote(Ballot(step, "the end"))):
                raise Dissolved(mismatch)
        except Dissolved:
            if not self._pulse.store_is_lost:  # it may go with the first rank to exit
                raise
        self._pulse.stop()

    def abandon(self, cause: Finding | None) -> None:
        """Tell the others why this rank ends, unless they know.

        The launcher kills them once this rank exits, so they get a moment to log the cause.
        """
        self._pulse.stop()
        if self._pulse.store_is_lost:
            return
        with suppress(RuntimeError):
            if cause is not None:
                self._board.write_if("cause", cause.dump(), expected="null")
            left, deadline = self._pulse.leave(self._board), time.monotonic() + _FAREWELL
            while left < self.size and time.monotonic() < deadline:
                time.sleep(0.05)
                left = self._board.add("left", 0)

    def _exchange(self, ballot: Any) -> Any:
        """Vote in two round trips. The last rank to arrive counts the ballots.

        Each rank adds a checksum of its ballot to the count, so that one sum shows that all are
        alike, however many ranks there are.
        """
        board, turn = self._board, self.standing.round
        board.write(f"ballot/{self.rank}", ballot)
        mine = zlib.crc32(json.dumps(ballot).encode()) << _COUNT_BITS | 1
        total = board.add(f"count/{turn}", mine)
        if total % (1 << _COUNT_BITS) < self.size:
            return self._await(f"result/{turn}")
        result: Any = _ALIKE
        if total != mine * self.size:
            result = [board.read(f"ballot/{rank}") for rank in range(self.size)]
        board.write(f"result/{turn}", result)
        board.erase(f"count/{turn}")
        board.erase(f"result/{turn - 1}")
        return result

    def _longest_ledger(self) -> Any:
        turn = self.standing.round
        self._board.write("halt", turn)
        self._board.write(f"ledger/{turn}/{self.rank}", self.ledger.freeze())
        return max((self._await(f"ledger/{turn}/{rank}") for rank in range(self.size)), key=len)

    def _await(self, key: str) -> Any:
        self.standing.awaited = key  # before the look at the cause, so that no wake-up is missed
        value = WOKEN if self._pulse.cause else self._board.read(key)
        self.standing.awaited = None
        if value == WOKEN:
            raise Dissolved(self._pulse.cause or Finding.load(self._board.read("cause")))
        return value

    def _ask(self, question: Callable[..., Any], *args: Any) -> Any:
        try:
            return question(*args)
        except RuntimeError as error:
            raise Dissolved(self._pulse.lose_store(str(error))) from error
