"""Find out from the stacks of a rank's threads what it is doing. Any thread may ask."""

from __future__ import annotations

import sys
import threading
import traceback
from contextlib import suppress
from types import FrameType

import torch

from mmguard.distributed.rank_faults import AT_A_VOTE

THREAD_NAME = "mmguard"

_SAVES = ("save", "save_checkpoint")
_VOTES = "mmguard.distributed"
_LOCKS = ("threading", "queue", "selectors", "multiprocessing")
_WRAPPERS = ("mmguard.boundary", "mmguard.patches", "mmguard.threads")
_LIBRARIES = ("mmguard.", "torch.distributed", *_LOCKS)
# Backward waits for DistributedDataParallel's all-reduces.
_WAITS_FOR_RANKS = (
    _VOTES,
    "torch.distributed.distributed_c10d",
    "torch.nn.parallel.distributed",
    "torch.nn.modules._functions",
    "torch.autograd",
)


def whereabouts(thread: threading.Thread) -> str:
    """Return the innermost line of a thread that is outside the guard and its libraries."""
    for frame, line in _stack(thread):
        if _module(frame).startswith(f"{_VOTES}.coordinator"):
            return AT_A_VOTE
        if not _module(frame).startswith(_LIBRARIES):
            return f"{frame.f_code.co_filename}:{line}, in {frame.f_code.co_name}"
    return "an unknown line"


def waits_for_ranks(thread: threading.Thread, device: torch.device | None) -> bool:
    """On a GPU a collective is only enqueued. The wait for it comes later, on any line."""
    if _is_in(thread, _WAITS_FOR_RANKS):
        return True
    if device is not None and device.type == "cuda":
        with suppress(RuntimeError):  # a device that has failed makes nobody wait
            return not torch.cuda.default_stream(device).query()
    return False


def waits_for_a_lock(thread: threading.Thread) -> bool:
    """Return whether it waits for a lock or a queue, such as a dataloader's."""
    return _is_in(thread, _LOCKS)


def has_work_in_the_background(main: threading.Thread) -> bool:
    """Return whether another thread is busy that Python would wait for at its exit."""
    others = [thread for thread in threading.enumerate() if thread is not main]
    awaited = [thread for thread in others if not thread.daemon and thread.name != THREAD_NAME]
    busy = [thread for thread in awaited if thread.is_alive() and not waits_for_a_lock(thread)]
    return any(not _is_in(thread, ("concurrent.futures",)) for thread in busy)  # an idle pool


def is_saving() -> bool:
    """Return whether any thread is in a ``save``, such as torch's, and waits for no other rank."""
    threads = [thread for thread in threading.enumerate() if not _is_in(thread, _WAITS_FOR_RANKS)]
    return any(frame.f_code.co_name in _SAVES for t in threads for frame, _ in _stack(t))


def _is_in(thread: threading.Thread, modules: tuple[str, ...]) -> bool:
    """Judge by the innermost frame. The guard's wrappers stand between a caller and its call."""
    names = (_module(frame) for frame, _ in _stack(thread))
    innermost = next((name for name in names if name not in _WRAPPERS), "")
    return any(innermost == name or innermost.startswith(f"{name}.") for name in modules)


def _stack(thread: threading.Thread) -> list[tuple[FrameType, int]]:
    """The innermost frame comes first."""
    frame = sys._current_frames().get(thread.ident or 0)
    return list(traceback.walk_stack(frame)) if frame else []


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""
