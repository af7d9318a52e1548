"""Keep the guard's own errors from ending a run. Each costs one warning.

An optional part that raises is left out, and the rest goes on. Any other error of the guard's
switches it off, and training continues as it would without it. Errors of the user's code, stops,
errors of the device, and whatever a signal handler raises pass.
"""

from __future__ import annotations

import functools
import logging
import re
import traceback
from typing import Any, Callable, TypeVar, cast

from mmguard.findings import Finding, GuardError, limited, quote
from mmguard.signals import signal_behind

_FROM_USER_CODE = "_raised_outside_mmguard"
# A GPU reports these late, so they may surface in the guard's code though they began in the model.
DEVICE_ERROR = re.compile(
    r"CUDA (kernel )?error|cudaError|CUBLAS_|CUDNN_|cuDNN error|device-side assert"
)
_Method = TypeVar("_Method", bound=Callable[..., Any])


class ErrorBoundary:
    """One for each run.

    Args:
        report: Logs a warning. By default, to the logger "mmguard".
        on_off: Called once, when the guard switches itself off.
    """

    def __init__(
        self,
        report: Callable[[Finding], None] | None = None,
        on_off: Callable[[], None] = lambda: None,
    ) -> None:
        self.is_off = False
        self._report = report or functools.partial(warn_to, logging.getLogger("mmguard"))
        self._on_off = on_off
        self._warned: set[object] = set()
        self._catches: dict[object, _Catch] = {}

    def optional(self, task: str, consequence: str, any_error: bool = False) -> _Catch:
        """Enclose a part that the guard can do without. ``task`` follows "cannot".

        With ``any_error``, it runs the user's code only for the guard's sake. Only a signal passes.
        """
        key = task, consequence, any_error
        if key not in self._catches:  # a healthy step enters a dozen
            warn = functools.partial(self._warn, subject=f"cannot {task}", consequence=consequence)
            self._catches[key] = _Catch(warn, any_error)
        return self._catches[key]

    def essential(self) -> _Catch:
        """Enclose a part without which the guard cannot go on."""
        return _Catch(self.turn_off)

    def intercept(
        self, wrapper: Callable[..., Any], stock: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Call ``wrapper(stock, ...)``. If the wrapper itself fails, act as if it was not there."""
        call = UserCall(stock)
        if not self.is_off:
            try:
                return wrapper(call, *args, **kwargs)
            except Exception as error:
                if not _may_be_own(error) or signal_behind(error) is error:
                    raise
                if _is_refused_call(error):
                    name = getattr(stock, "__qualname__", "a function")
                    self._warn(error, f"cannot watch this call of {name}", "The rest is guarded.")
                else:
                    self._give_way(error)
        return call.result if call.has_returned else stock(*args, **kwargs)

    def turn_off(self, error: Exception) -> None:
        if self.is_off:
            return
        self.is_off = True
        consequence = "Training goes on unguarded. Please report this as a bug of mmguard."
        self._warn(error, "switched itself off after an error of its own", consequence, always=True)
        with _Catch(lambda error: None):
            self._on_off()

    def _give_way(self, error: Exception) -> None:
        """After a wrapper has failed, raise again the error that it was handling."""
        if not is_from_signal(error):
            self.turn_off(error)
        pending = _user_error_behind(error)
        if pending is not None:
            raise pending from pending.__cause__

    def _warn(self, error: Exception, subject: str, consequence: str, always: bool = False) -> None:
        origin = traceback.extract_tb(error.__traceback__)[-1]
        keys = {subject, (type(error), origin.filename, origin.lineno)}
        if keys & self._warned and not always:
            return
        self._warned |= keys
        try:
            self._report(limited(subject, quote(error), consequence))
        except Exception as failure:  # the log itself is what fails
            if is_from_signal(failure):
                raise
            logging.getLogger("mmguard").warning("mmguard [guard-limited] %s: %r", subject, error)


def warn_to(logger: logging.Logger, finding: Finding) -> None:
    logger.warning(" ".join([f"mmguard [{finding.code}] {finding.subject}:", *finding.details]))


def shielded(method: _Method) -> _Method:
    """Make a method essential, by its object's ``_boundary``. Once that is off, it does nothing."""

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return None if self._boundary.is_off else method(self, *args, **kwargs)
        except Exception as error:
            if not is_own(error):
                raise
            self._boundary.turn_off(error)
            return None

    return cast(_Method, call)


def is_own(error: BaseException) -> bool:
    """Return whether an error is a failure of the guard's own code."""
    return _may_be_own(error) and not is_from_signal(error)


def is_from_signal(error: BaseException) -> bool:
    """Return whether it is an exit, an interrupt or a signal handler's error. Never catch those."""
    return signal_behind(error) is not None


def ignoring_errors() -> _Catch:
    """Like ``suppress(Exception)``, but what a signal handler raises passes."""
    return _Catch(lambda error: None, any_error=True)


def is_device_error(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and bool(DEVICE_ERROR.search(str(error)))


def blame_user_code(error: BaseException) -> None:
    """Let an error pass every boundary, as the run would meet it without the guard too."""
    vars(error)[_FROM_USER_CODE] = True


class _Catch:
    def __init__(self, handle: Callable[[Exception], None], any_error: bool = False) -> None:
        self._handle = handle
        self._any_error = any_error

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if not isinstance(error, Exception) or is_from_signal(error):
            return False
        if self._any_error or _may_be_own(error):
            self._handle(error)
            return True
        return False


class UserCall:
    """Calls a function that the run would call without the guard too. Its errors pass."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.has_returned = False
        self.result: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            self.result = self._function(*args, **kwargs)
        except Exception as error:
            blame_user_code(error)
            raise
        self.has_returned = True
        return self.result


def _may_be_own(error: BaseException) -> bool:
    if not isinstance(error, Exception) or isinstance(error, GuardError):
        return False
    return _FROM_USER_CODE not in vars(error) and not is_device_error(error)


def _is_refused_call(error: Exception) -> bool:
    """Return whether a function was never entered, as the arguments do not fit its signature."""
    trace = error.__traceback__
    return isinstance(error, TypeError) and trace is not None and trace.tb_next is None


def _user_error_behind(error: BaseException) -> BaseException | None:
    """Return the error that the guard was handling when it failed, unless that was its own."""
    earlier = error.__context__
    while earlier is not None and _may_be_own(earlier):
        earlier = earlier.__context__
    is_users = earlier is not None and _FROM_USER_CODE in vars(earlier)
    return earlier if is_users else signal_behind(error)
