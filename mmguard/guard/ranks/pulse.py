"""Two threads that act for a rank whose main thread may be stuck in a collective.

The listener beats, watches the next rank's beat and reads the board. The reaper ends the process
if the main thread does not, and never touches the board, which may be what hangs. Both count time
in their own ticks, so a job that was suspended as a whole does not wake up to find itself late.
"""

from __future__ import annotations

import itertools
import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Callable

import torch.distributed as dist

from mmguard.checks import rank_faults
from mmguard.checks.rank_faults import Beat
from mmguard.findings import Action, Finding
from mmguard.guard.ranks.board import Board, Connections
from mmguard.guard.ranks.ledger import Ledger

WOKEN = "!"
SAVING, EVALUATING = "saving a checkpoint", "evaluating"

_TICK = 0.2  # seconds
_TICKS_PER_BEAT = 5
_GRACE = 8.0  # seconds for the main thread to end the run itself
_INQUIRY = 3.0  # seconds in which a live rank beats again
_HEAD_START = 15.0  # seconds by which a stall is named before the process group times out
_PLUMBING = ("mmguard.", "torch.distributed", "threading", "queue", "selectors", "multiprocessing")


@dataclass
class Standing:
    """What the main thread is doing, as it tells the pulse."""

    ledger: Ledger
    round: int = 0  # votes so far
    in_step: bool = False
    voting: bool = False  # at a vote, after a forward pass without a fault
    finishing: bool = False
    chore: str = ""  # SAVING or EVALUATING, which may take any time
    awaited: str | None = None  # the key that it is blocked on
    lock: threading.Lock = field(default_factory=threading.Lock)


class Pulse:
    """Runs from its construction until ``stop``.

    Attributes:
        cause: Why the job ends, once that is known.
    """

    def __init__(
        self,
        connections: Connections,
        standing: Standing,
        timeout: float,
        announce: Callable[[Finding], None],
    ) -> None:
        self.cause: Finding | None = None
        self.store_is_lost = False
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self._main_board, self._board = connections.main, connections.pulse
        self._standing = standing
        self._timeout = timeout
        self._limit = max(timeout, connections.group_timeout - _HEAD_START)
        self._announce = announce
        self._main = threading.get_ident()
        self._ticks = 0
        self._stopped = threading.Event()
        self._departures = itertools.count()
        self._silence, self._wait = _Stillness(), _Stillness()
        self._board.write_if("cause", None, expected="")
        self._board.write_if("halt", -1, expected="")
        self._beat()
        for work in (self._listen, self._reap):
            threading.Thread(target=work, name="mmguard", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def leave(self, board: Board) -> int:
        """Count this rank, once, among those that have logged the cause, and give their number."""
        return board.add("left", int(next(self._departures) == 0))

    def lose_store(self, reason: str) -> Finding:
        self.store_is_lost = True
        self.cause = self.cause or rank_faults.store_lost(reason)
        return self.cause

    def inquire(self) -> Finding | None:
        """After a broken connection, find the published cause or the ranks that do not beat."""
        board = self._main_board
        try:
            before = self._beats(board)
            for _ in range(round(_INQUIRY / _TICK)):
                if self.cause:
                    return self.cause
                time.sleep(_TICK)
            now = self._beats(board)
        except RuntimeError as error:
            return self.lose_store(str(error))
        silent = {rank: beat for rank, beat in enumerate(now) if beat.tick == before[rank].tick}
        return self.cause or (rank_faults.lost(silent, None) if silent else None)

    def _listen(self) -> None:
        try:
            while not self._stopped.wait(_TICK) and not self.cause:
                self._ticks += 1
                self._obey_halt()
                if self._ticks % _TICKS_PER_BEAT == 0 and (found := self._look_round()):
                    self._board.write_if("cause", found.dump(), expected="null")
                if published := self._board.read("cause"):
                    self.cause = Finding.load(published)
            if self.cause and (key := self._standing.awaited):
                self._board.write(key, WOKEN)
        except RuntimeError as error:
            self.lose_store(str(error))
        if self.cause and not self._stopped.wait(1):
            self._announce(self.cause)
            with suppress(RuntimeError):
                self.leave(self._board)

    def _reap(self) -> None:
        deaf, overdue = _Stillness(), 0.0
        while not self._stopped.wait(_TICK):
            if not self.cause:
                if deaf.measure(self._ticks, _TICK) > self._timeout:
                    self.lose_store(f"no answer for {self._timeout:g} s")
                continue
            overdue += _TICK
            if overdue > _GRACE + (self._timeout if self._standing.chore == SAVING else 0):
                self._announce(self.cause)
                os._exit(1)

    def _obey_halt(self) -> None:
        halt, standing = self._board.read("halt"), self._standing
        with standing.lock:
            due = halt == standing.round and not standing.ledger.frozen
            entries = standing.ledger.freeze() if due else None
        if entries is not None:
            self._board.write(f"ledger/{halt}/{self._rank}", entries)

    def _look_round(self) -> Finding | None:
        """Beat, and give a reason to end the job if there is one."""
        mine, neighbour, period = (
            self._beat(),
            (self._rank + 1) % self._size,
            _TICK * _TICKS_PER_BEAT,
        )
        theirs = Beat(*self._board.read(f"beat/{neighbour}"))
        if self._silence.measure(theirs.tick, period) > self._timeout:
            return rank_faults.lost({neighbour: theirs}, self._timeout)
        if mine.voting and theirs.round == mine.round and theirs.collectives > mine.collectives:
            counts = {self._rank: mine.collectives, neighbour: theirs.collectives}
            return rank_faults.unequal_collectives(counts, {neighbour: theirs.where})
        waited = self._wait.measure((mine.progress, self._standing.finishing), period)
        if not (mine.in_step or self._standing.finishing) or waited <= self._timeout + 2 * period:
            return None  # the margin lets a rank that is dead be found so first
        stall = rank_faults.stalled(self._beats(self._board), self._rank, waited, self._limit)
        if stall and stall.action is Action.STOP:
            return stall
        if stall and self._board.add(f"stall/{mine.round}", 1) == 1:  # one rank tells
            self._announce(stall)
        return None

    def _beat(self) -> Beat:
        standing, where = self._standing, _whereabouts(self._main)
        with standing.lock:
            progress = standing.round, standing.in_step, len(standing.ledger.entries)
            beat = Beat(self._ticks, *progress, standing.voting, standing.chore, where)
        self._board.write(f"beat/{self._rank}", beat)
        return beat

    def _beats(self, board: Board) -> list[Beat]:
        return [Beat(*board.read(f"beat/{rank}")) for rank in range(self._size)]


class _Stillness:
    """Measures for how long a value has not changed."""

    def __init__(self) -> None:
        self._value: object = None
        self._seconds = 0.0

    def measure(self, value: object, period: float) -> float:
        self._seconds = self._seconds + period if value == self._value else 0.0
        self._value = value
        return self._seconds


def _whereabouts(thread: int) -> str:
    """Give the innermost line of a thread that is more than plumbing."""
    for frame, line in traceback.walk_stack(sys._current_frames().get(thread)):
        module = frame.f_globals.get("__name__") or ""
        if module.startswith("mmguard.guard.ranks.team"):
            return rank_faults.AT_A_VOTE
        if not module.startswith(_PLUMBING):
            return f"{frame.f_code.co_filename}:{line}, in {frame.f_code.co_name}"
    return "an unknown place"
