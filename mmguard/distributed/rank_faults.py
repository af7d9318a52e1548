"""Describe what goes wrong between ranks."""

from __future__ import annotations

import re
import traceback
from typing import Iterator, Mapping, NamedTuple, Sequence

from mmguard.findings import (
    Action,
    Code,
    Facts,
    Finding,
    GuardError,
    Location,
    advise,
    counted,
    limited,
    listing,
    name_ranks,
)

AT_A_VOTE = "a vote"

_BROKEN_LINK = re.compile(
    r"Connection (closed|reset) by|Broken pipe|Read error|remote process exited|NCCL.*abort", re.I
)
_SAME_PATH = (
    "Every rank must take the same path through the model. Look for a branch that depends on the "
    "batch, such as an early return for an image without boxes, or on a counter that differs "
    "between ranks after a skip."
)
_SAME_KEYS = (
    "Return every loss on every rank. If a loss has no targets in a batch, return "
    "prediction.sum() * 0 for it."
)


class Beat(NamedTuple):
    """A rank's sign of life. ``where`` is the line that its main thread is at."""

    tick: int
    round: int
    in_step: bool
    collectives: int
    voting: bool
    phase: str
    where: str

    @property
    def progress(self) -> tuple[int, bool, int]:
        return self.round, self.in_step, self.collectives


def is_broken_link(error: BaseException) -> bool:
    """Return whether an error is what a collective raises when another rank has gone."""
    is_foreign = isinstance(error, RuntimeError) and not isinstance(error, GuardError)
    return is_foreign and bool(_BROKEN_LINK.search(str(error)))


def failed(rank: int, error: BaseException, batch: Sequence[str]) -> Finding:
    """Describe a rank's error for the others."""
    if isinstance(error, GuardError):
        details, batch = tuple(str(error).splitlines()), ()
    else:
        origin = traceback.extract_tb(error.__traceback__)[-1]
        details = (
            f"{type(error).__name__}: {' '.join(str(error).split())[:1000]}",
            f"Raised at {origin.filename}:{origin.lineno}, in {origin.name}.",
        )
    fix = f"The cause is on rank {rank}, which prints its traceback. The others stop because of it."
    subject, location = f"an error on rank {rank}", Location(batch=tuple(batch), ranks=(rank,))
    return Finding(Code.RANK_FAILED, Action.STOP, subject, details, advise(fix), location)


def exited(rank: int, error: BaseException) -> Finding:
    """An exit, an interrupt or a signal is not a failure. It only switches the guard off."""
    subject = f"rank {rank} has left the run by {type(error).__name__}"
    return Finding(Code.RANK_FAILED, Action.NONE, subject, location=Location(ranks=(rank,)))


def is_exit(cause: Finding) -> bool:
    return cause.code is Code.RANK_FAILED and cause.action is Action.NONE


def guard_off(rank: int, error: Exception | None = None) -> Finding:
    details = [f"({type(error).__name__}: {error})"] if error else []
    return limited(f"the guard failed on rank {rank}", *details)


def no_lifeline(reason: str) -> Finding:
    return limited(
        "cannot notice a killed rank before rank_timeout, as a connection between ranks failed",
        reason.strip().partition("\n")[0],
        "The ranks still skip together.",
        fix="Set GLOO_SOCKET_IFNAME to the network interface between the machines, and let the "
        "firewall pass connections between them.",
    )


def lost(rank: int, last: Beat, seconds: float | None) -> Finding:
    how = "The connection broke" if seconds is None else f"{seconds:g} s have passed (rank_timeout)"
    return Finding(
        Code.RANK_LOST,
        Action.STOP,
        f"the lost connection to rank {rank}",
        (
            f"{how}, with no sign of life and no Python error.",
            f"At its last heartbeat, rank {rank} was at {last.where}.",
        ),
        advise(
            "The process was probably killed for lack of host memory (see dmesg), crashed in "
            "compiled code, or lost its machine."
        ),
        Location(ranks=(rank,)),
    )


def store_lost(reason: str) -> Finding:
    return Finding(
        Code.RANK_LOST,
        Action.STOP,
        "the lost connection to the job's store, on rank 0 or in its launcher",
        (f"It cannot be reached: {reason.splitlines()[0] if reason else 'no reason given'}",),
        advise(
            "Look at rank 0. It was probably killed, crashed in compiled code, or lost its machine."
        ),
    )


def stalled(beats: Sequence[Beat], rank: int, waited: float, limit: float) -> Finding | None:
    """Describe a wait of ``rank`` while all ranks are alive. After ``limit`` seconds it is a stop.

    It is no stop if a rank evaluates or saves, or if no rank is ahead of another: they may all be
    compiling. If instead they wait for each other in a collective, that times out by itself.
    """
    working = {other: beat for other, beat in enumerate(beats) if beat.where != AT_A_VOTE}
    least = min((beat.progress for beat in working.values()), default=None)
    behind = tuple(other for other, beat in working.items() if beat.progress == least)
    level = len(behind) in (0, len(beats))
    if rank in behind and not level:
        return None  # the waiting ranks report it
    has_phase = any(beat.phase for beat in beats)
    if waited < limit and (has_phase or (level and beats[rank].round < 2)):
        return None
    may_end = not (has_phase or level)
    locations = {other: beat.phase or f"at {beat.where}" for other, beat in enumerate(beats)}
    fix = "If a rank waits for its dataloader, check the storage and try num_workers=0."
    if may_end and waited < limit:
        fix += f" The run stops when the wait reaches {limit:.0f} s."
    return Finding(
        Code.RANK_STALLED,
        Action.STOP if may_end and waited >= limit else Action.NONE,
        f"a wait of {waited:.0f} s for {'every rank' if level else name_ranks(behind)}",
        tuple(_by_value(locations)),
        advise("" if has_phase else fix),
        Location(ranks=behind),
    )


def out_of_step(points: Sequence[str]) -> Finding:
    details = _by_value({rank: f"at {point}" for rank, point in enumerate(points)})
    fix = f"{_SAME_PATH} Every rank must also get the same number of batches."
    return _mismatch("ranks that are out of step", tuple(details), fix)


def unequal_collectives(counts: Mapping[int, int], locations: Mapping[int, str]) -> Finding:
    calls = {rank: f"{counted(count, 'collective')} so far" for rank, count in counts.items()}
    details = (*_by_value(calls), *_by_value({r: f"waits at {p}" for r, p in locations.items()}))
    return _mismatch("ranks that call different collectives in forward", details, _SAME_PATH)


def unequal_keys(keys: Sequence[Sequence[str]], stop: bool) -> Finding | None:
    """Compare the ranks' loss names. Unless ``stop``, a difference only earns a warning."""
    names = dict.fromkeys(name for own in keys for name in own)
    lacks = {rank: [name for name in names if name not in own] for rank, own in enumerate(keys)}
    if not any(lacks.values()):
        return None
    details = _by_value({r: f"no {listing(lack, 8)}" for r, lack in lacks.items() if lack})
    return Finding(
        Code.RANK_MISMATCH,
        Action.STOP if stop else Action.NONE,
        "losses that differ between ranks",
        (*details, "If a parameter gets its gradient only from these, the ranks hang or fail."),
        advise(_SAME_KEYS),
        Location(ranks=tuple(rank for rank, lack in lacks.items() if lack)),
        facts=Facts(loss_names=[list(own) for own in keys]),
    )


def _mismatch(subject: str, details: tuple[str, ...], fix: str) -> Finding:
    return Finding(Code.RANK_MISMATCH, Action.STOP, subject, details, advise(fix))


def _by_value(values: Mapping[int, str]) -> Iterator[str]:
    for value in dict.fromkeys(values.values()):
        ranks = [rank for rank, own in sorted(values.items()) if own == value]
        yield f"{name_ranks(ranks).capitalize()}: {value}."
