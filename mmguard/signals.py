"""Recognise what a signal handler raised. It can surface on any line, and is no fault of that."""

from __future__ import annotations

import functools
import inspect
import signal
import traceback
from types import CodeType, FrameType


def signal_behind(error: BaseException) -> BaseException | None:
    """Return the exit, interrupt or handler's error that ``error`` is, or that it was made from."""
    catcher = error.__traceback__.tb_frame if error.__traceback__ else None
    callers = [frame for frame, _ in traceback.walk_stack(catcher)][1:] if catcher else []
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        frames = [frame for frame, _ in traceback.walk_tb(link.__traceback__)]
        if frames and frames[0] in callers:  # the user has caught it, and goes on from there
            return None
        if isinstance(link, (SystemExit, KeyboardInterrupt)) or any(map(_is_handler, frames[1:])):
            return link
        link = link.__cause__ or link.__context__
    return None


def is_in_a_handler(read_locals: bool = False) -> bool:
    """Return whether a signal handler is among the callers.

    Only ``read_locals`` finds one that has uninstalled itself. That is too slow for a healthy step.
    """
    handlers = _installed_handlers()
    return any(
        frame.f_code in handlers or (read_locals and _was_given_a_signal(frame))
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )


def _is_handler(frame: FrameType) -> bool:
    """A handler may have put the old one back, or deleted its arguments. Either sign is enough."""
    return _was_given_a_signal(frame) or frame.f_code in _installed_handlers()


def _was_given_a_signal(frame: FrameType) -> bool:
    """Python calls a handler with the signal's number and the frame that it interrupts."""
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names[: frame.f_code.co_argcount]]
    if rest and type(values.get(rest)) is tuple:
        arguments += values[rest]
    return any(
        type(number) is int and type(interrupted) is FrameType and interrupted is frame.f_back
        for number, interrupted in zip(arguments, arguments[1:])
    )


def _installed_handlers() -> list[CodeType | None]:
    handlers = (signal.getsignal(number) for number in range(1, signal.NSIG))
    return [_code_of(handler) for handler in handlers if callable(handler)]


def _code_of(handler: object) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    function = handler if inspect.isroutine(handler) else type(handler).__call__
    return getattr(function, "__code__", None)
