"""Two threads that act for a rank whose main thread may be stuck in a collective.

The listener writes this rank's heartbeat, and reads the next rank's. The reaper decides when the
process of a failed job may end. It never uses the store, because the store may hang. Both count
time in their own ticks, so a job that was suspended as a whole is not late when it wakes up.

A launcher kills all ranks once one has ended. So none ends while any still works, as on a save.
"""

from __future__ import annotations

import itertools
import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Callable

from mmguard.distributed import activity, rank_faults
from mmguard.distributed.announcements import publish_cause, read_cause
from mmguard.distributed.collective_log import CollectiveLog
from mmguard.distributed.rank_faults import Beat
from mmguard.distributed.store import Connections
from mmguard.distributed.store_client import StoreClient
from mmguard.distributed.store_vote import LOGS, cast
from mmguard.findings import Action, Code, Finding

WOKEN = "!"
SAVING, EVALUATING = "saving a checkpoint", "evaluating"

_BUSY = -1
_TICK = 0.2  # seconds
_TICKS_PER_BEAT = 5
_GRACE = 7.0  # seconds for which a rank must be stuck before its process is ended
_BEAT_WAIT = 3.0  # seconds in which a live rank beats again
_CAUSE_WAIT = 8.0  # seconds in which the cause of a broken connection is published
_KEEP_ALIVE = 30  # seconds between probes of the lifeline, so that no firewall forgets it
_NOTICE = 1.0  # seconds for the main thread to notice a cause, before the listener tells it
_LAST_REQUEST = 1.0  # seconds for the listener to come out of the store
_STALL_READERS = 8  # about so many ranks read all beats in each second of a stall
_HEAD_START = 15.0  # seconds by which a stall is named before the process group times out


@dataclass
class RankStatus:
    """What the main thread is doing, as it tells the heartbeat."""

    collectives: CollectiveLog
    round: int = 0  # votes so far
    halts: int = 0  # times so far that a rank has left the forward pass
    in_step: bool = False
    voting: bool = False  # at a vote, after a forward pass without a fault
    finishing: bool = False
    phase: str = ""  # such as SAVING, which may take any time
    awaited: str | None = None  # the key that it is blocked on
    lock: threading.Lock = field(default_factory=threading.Lock)


class Heartbeat:
    """Runs from its construction until ``stop``.

    Attributes:
        cause: Why the job ends, once that is known. If its action is no stop, only the guard ends.
    """

    def __init__(
        self,
        connections: Connections,
        status: RankStatus,
        timeout: float,
        announce: Callable[[Finding], None],
    ) -> None:
        self.cause: Finding | None = None
        self.store_is_lost = False
        self._rank, self._size = connections.rank, connections.size
        self._main_store, self._store = connections.main, connections.heartbeat
        self._lifeline = connections.lifeline
        self._status = status
        self._timeout = timeout
        self._limit = max(timeout, connections.group_timeout - _HEAD_START)
        self._announce = announce
        self._main = threading.current_thread()
        self._device = connections.device
        self._has_failed = False  # the run has ended with an error, but the process goes on
        self._is_working = True
        self._work_seen = 0  # grows while any rank of a failed job still works
        self._all_are_done = False
        self._ticks = 0
        self._back_at = 0  # the next rank's tick when it was last seen to be busy no more
        self._excused: object = None  # this rank's progress while it waited for a busy one
        self._stopped = threading.Event()
        self._departures = itertools.count()
        self._silence = _UnchangedFor()
        self._wait = _UnchangedFor()
        self._cut = _UnchangedFor()
        self._beat(self._own_beat())
        name = activity.THREAD_NAME
        self._listener = threading.Thread(target=self._listen, name=name, daemon=True)
        self._listener.start()
        threading.Thread(target=self._reap, name=name).start()  # Python's exit waits for it

    def stop(self) -> None:
        """A thread that returns from torch while the interpreter exits aborts the process."""
        self._stopped.set()
        if threading.current_thread() is not self._listener:
            self._listener.join(_LAST_REQUEST)
        self._lifeline.close()

    def wind_down(self) -> None:
        """Stop watching, after an error. The threads stay until no rank works any more."""
        self._has_failed = True

    def leave(self, store: StoreClient) -> int:
        """Count this rank, once, among those that have logged the cause. Return their number."""
        return store.add("left", int(next(self._departures) == 0))

    def say_busy(self, is_busy: bool) -> None:
        """Call this on the main thread. The end is marked with a tick later than any beat's."""
        self._main_store.write_number(f"busy/{self._rank}", _BUSY if is_busy else self._ticks + 1)

    def lose_store(self, reason: str) -> None:
        self.store_is_lost = True
        self.cause = self.cause or rank_faults.store_lost(reason)

    def await_cause(self) -> Finding | None:
        """After a broken connection, wait until a rank has published why."""
        for _ in range(round(_CAUSE_WAIT / _TICK)):
            if self.cause:
                break
            time.sleep(_TICK)
        return self.cause

    def _listen(self) -> None:
        try:
            self._poll_until_cause()
            awaited = self._status.awaited
            if self.cause and awaited:
                self._store.write(awaited, WOKEN)
        except RuntimeError as error:
            self.lose_store(str(error))
        with suppress(RuntimeError):
            if self.cause and rank_faults.is_exit(self.cause):
                self.leave(self._store)
            elif self._is_ending() and not self._stopped.wait(0 if self._has_failed else _NOTICE):
                if self.cause and not self._has_failed:
                    self._announce(self.cause)
                    self.leave(self._store)
                self._share_work()

    def _is_ending(self) -> bool:
        return self._has_failed or bool(self.cause and self.cause.action is Action.STOP)

    def _share_work(self) -> None:
        """Tell the others whether this rank still works, and learn whether any does."""
        done = itertools.count()
        while not (self.store_is_lost or self._stopped.wait(_TICK)):
            self._work_seen = self._store.add("working", int(self._is_working))
            if not (self._is_working or self._main.is_alive()):
                self._all_are_done = self._store.add("done", int(next(done) == 0)) == self._size

    def _poll_until_cause(self) -> None:
        try:
            while not (self._stopped.wait(_TICK) or self.cause or self._has_failed):
                self._poll()
        except RuntimeError:  # from the store
            raise
        except Exception as error:
            self.cause = rank_faults.guard_off(self._rank, error)
            publish_cause(self._store, self.cause)

    def _poll(self) -> None:
        self._ticks += 1
        self._obey_halt()
        found = self._beat_and_check() if self._ticks % _TICKS_PER_BEAT == 0 else None
        cause = publish_cause(self._store, found) if found else read_cause(self._store)
        self.cause = self.cause or cause

    def _reap(self) -> None:
        unanswered = _UnchangedFor()
        while not self._is_ending():
            if self._stopped.wait(_TICK) or not (self._main.is_alive() or self._is_ending()):
                return
            if not self.cause and unanswered.measure(self._ticks, _TICK) > self._timeout:
                self.lose_store(f"no answer for {self._timeout:g} s")
        self._await_the_end()

    def _await_the_end(self) -> None:
        """Hold the process while any rank works. Then let it exit, or end it if it is stuck."""
        quiet, unmoved, waited = _UnchangedFor(), _UnchangedFor(), 0.0
        while not self._stopped.wait(_TICK):
            waited += _TICK
            is_over, is_stuck = not self._main.is_alive(), self._is_stuck()
            is_busy = not (is_over or is_stuck) or activity.has_work_in_the_background(self._main)
            is_saving = activity.is_saving()
            self._is_working = (
                waited < self._limit if is_saving else is_busy and waited < self._timeout
            )
            # A rank that has not failed itself begins to share its work only after the notice.
            patience = _NOTICE + _BEAT_WAIT + _TICK
            is_quiet = quiet.measure(self._work_seen, _TICK) > patience
            stuck_for = unmoved.measure((is_stuck, activity.whereabouts(self._main)), _TICK)
            if self._is_working or not (is_quiet or self._all_are_done):
                continue
            if is_over or self._has_failed:  # the user's code may go on after the error
                if is_over or waited > self._timeout:
                    self.stop()
            elif self.cause and is_stuck and stuck_for > _GRACE and not (is_busy or is_saving):
                self._announce(self.cause)
                os._exit(1)

    def _is_stuck(self) -> bool:
        """A wait for a lock may be healthy, unless the job has stalled for this very rank."""
        cause = self.cause
        has_stalled = (
            cause and cause.code is Code.RANK_STALLED and self._rank in cause.location.ranks
        )
        if has_stalled and activity.waits_for_a_lock(self._main):
            return True
        return activity.waits_for_ranks(self._main, self._device)

    def _obey_halt(self) -> None:
        """Hand in the log of collectives, if a rank that has left the forward pass asks for it."""
        halt, status = self._store.read_number("halt") - 1, self._status
        with status.lock:
            log = status.collectives.freeze() if halt == status.round else None
        if log is not None:
            cast(self._store, self._rank, self._size, LOGS, status.halts, log)

    def _beat_and_check(self) -> Finding | None:
        """Write a heartbeat, and return a reason to end the job if there is one."""
        mine, neighbour = self._own_beat(), (self._rank + 1) % self._size
        period, turn = _TICK * _TICKS_PER_BEAT, self._ticks // _TICKS_PER_BEAT + self._rank
        waited = self._wait.measure((mine.progress, self._status.finishing), period)
        self._beat(mine)
        theirs = self._beat_of(neighbour)
        lost = self._judge_silence(neighbour, theirs, period)
        if lost:
            return lost
        if mine.voting and theirs.round == mine.round and theirs.collectives > mine.collectives:
            counts = {self._rank: mine.collectives, neighbour: theirs.collectives}
            return rank_faults.unequal_collectives(counts, {neighbour: theirs.where})
        if not (mine.in_step or self._status.finishing) or waited <= self._timeout + 2 * period:
            return None  # the margin lets a dead rank be reported as dead first
        if turn % max(1, self._size // _STALL_READERS):
            return None
        return self._judge_wait(mine, waited)

    def _judge_silence(self, rank: int, beat: Beat, period: float) -> Finding | None:
        """A metric or a save may hold the GIL for long, which also stops the heartbeat."""
        silence = self._silence.measure((beat.tick, self._back_at, self._status.round), period)
        if self._has_died(silence, period):
            return rank_faults.lost(rank, beat, None)
        if silence <= self._timeout:
            return None
        mark = self._store.read_number(f"busy/{rank}")
        if mark > max(beat.tick, self._back_at):  # it has finished since, which is a sign of life
            self._back_at = mark
            return None
        limit = self._limit if mark == _BUSY else self._timeout
        return rank_faults.lost(rank, beat, limit) if silence > limit else None

    def _has_died(self, silence: float, period: float) -> bool:
        """A closed lifeline alone is no proof, as a firewall may close it."""
        if silence or self._ticks % round(_KEEP_ALIVE / _TICK) == 0:
            self._lifeline.probe()
        error = self._lifeline.error
        closed_for = self._cut.measure(error, period)
        if not error or self._store.read_number("left"):  # the ranks are leaving for a known cause
            return False
        if closed_for > 2 * _BEAT_WAIT and silence < _BEAT_WAIT:
            self._lifeline.close()
            self._announce(rank_faults.no_lifeline(f"Rank {self._rank}: {error}"))
        return silence >= _BEAT_WAIT

    def _judge_wait(self, mine: Beat, waited: float) -> Finding | None:
        """Report a stall. The time is counted again from when no rank is busy any more."""
        beats = [self._beat_of(rank) for rank in range(self._size)]
        stall = rank_faults.stalled(beats, self._rank, waited, self._limit)
        suspects = stall.location.ranks[:_STALL_READERS] if stall else ()
        if any(beat.phase for beat in beats):
            self._excused = mine.progress
        elif any(self._store.read_number(f"busy/{rank}") == _BUSY for rank in suspects):
            self._excused, stall = mine.progress, None  # its last beat is older than its work
        elif self._excused == mine.progress:
            self._excused, self._wait, stall = None, _UnchangedFor(), None
        if stall and stall.action is Action.STOP:
            return stall
        if stall and self._store.add(f"stall/{mine.round}", 1) == 1:  # only one rank reports it
            self._announce(stall)
        return None

    def _own_beat(self) -> Beat:
        status, where = self._status, activity.whereabouts(self._main)
        with status.lock:
            voting = status.voting  # read first, as the log grows only until a vote begins
            progress = status.round, status.in_step, len(status.collectives.entries)
            return Beat(self._ticks, *progress, voting, status.phase, where)

    def _beat(self, beat: Beat) -> None:
        self._store.write(f"beat/{self._rank}", beat)

    def _beat_of(self, rank: int) -> Beat:
        return Beat(*self._store.read(f"beat/{rank}"))


class _UnchangedFor:
    """Measures for how long a value has not changed."""

    def __init__(self) -> None:
        self._value: object = None
        self._seconds = 0.0

    def measure(self, value: object, period: float) -> float:
        self._seconds = self._seconds + period if value == self._value else 0.0
        self._value = value
        return self._seconds
