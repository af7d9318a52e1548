"""Make the functions of mmguard's that a run calls raise, in turn: all, or the entry points."""

import gc
import sys
import types
from collections import defaultdict
from contextlib import contextmanager
from unittest import mock

from mmguard import GuardError
from mmguard.boundary import _Catch
from mmguard.patches import Patch
from tests.conftest import ROOT
from tests.support.records import differences

PACKAGE = f"{ROOT}/mmguard/"
# The boundary itself, and what calls it: there is nothing outside these to catch their errors.
EXEMPT = (
    "boundary:",
    "patches:_StandIn.__",
    "diagnosis.calls:_Mode.__torch_function__",
    "diagnosis.calls:_StandIns.call",
    "diagnosis.checker:OpChecker._inspect",
    "diagnosis.calls:CallWatch.__exit__",
    "diagnosis.checker:OpChecker.__exit__",  # which alone can leave torch's modes
    "old_torch.before_2_2:_SubscriptWrap.clear_slots",  # which alone undoes Python's own change
    "old_torch.before_2_2:_verified_pointer",
    "ops.alarms:AlarmListener.__exit__",  # without which later tests would lose their alarms
)


class Calls:
    """Notes which function calls which, and the first call in each block of the error boundary."""

    def __init__(self):
        self.callers = defaultdict(set)
        self.first_in_a_block = set()
        self._entered = None  # the frame that has just entered a block

    def note(self, frame, event, arg):
        code = frame.f_code
        if event != "call" or not code.co_filename.startswith(PACKAGE):
            return
        caller = frame.f_back
        if code is _Catch.__enter__.__code__:
            self._entered = caller
        elif caller is self._entered:
            self.first_in_a_block.add(code)
            self._entered = None
        self.callers[code].add(_function_around(caller))

    def entry_points(self, functions):
        """Keep those whose error passes through no other of them before it must be caught."""
        codes = {function.__code__ for function in functions.values()}
        return {
            name: function
            for name, function in functions.items()
            if function.__code__ in self.first_in_a_block or self.callers[function.__code__] - codes
        }


def _function_around(frame):
    """Return the frame's code, or for a comprehension or a lambda that of its caller."""
    while frame.f_code.co_name.startswith("<") and frame.f_back:
        frame = frame.f_back
    return frame.f_code


def functions_called_by(work, exempt, only_entry_points):
    """Return them by name, less those that start with one of ``exempt``. A space ends a name."""
    calls = Calls()
    sys.setprofile(calls.note)
    try:
        work()
    finally:
        sys.setprofile(None)
    gc.unfreeze()  # or they would not be listed
    functions = (item for item in gc.get_objects() if type(item) is types.FunctionType)
    named = {
        f"{f.__module__[len('mmguard.') :]}:{f.__qualname__}": f
        for f in functions
        # A local function is part of the one around it.
        if f.__code__ in calls.callers
        and "<" not in f.__qualname__
        and f.__code__.co_name == f.__name__
        and f.__module__
    }
    gc.freeze()
    swept = {name: named[name] for name in sorted(named) if not f"{name} ".startswith(exempt)}
    return calls.entry_points(swept) if only_entry_points else swept


@contextmanager
def raising(function):
    """Every reference to the function is affected, as its code is replaced."""
    stock, names = function.__code__, {}
    cells = "".join(f"{name}, " for name in stock.co_freevars)
    broken = f"def broken(*args, **kwargs): raise LookupError([{cells}][:0])"
    exec(f"def outer({cells}):\n {broken}\n return broken", names)
    function.__code__ = names["outer"](*stock.co_freevars).__code__
    try:
        yield
    finally:
        function.__code__ = stock


@contextmanager
def lifting_patches():
    """What is made to raise may be the very code that removes them."""
    applied, stock = [], Patch.apply

    def apply(patch, *args):
        applied.append(patch)
        return stock(patch, *args)

    try:
        with mock.patch.object(Patch, "apply", apply):
            yield
    finally:
        for patch in reversed(applied):
            patch.remove()
            patch.lift()


def sweep(make, train, stock, exempt, only_entry_points, share=(0, 1)):
    """Return how many functions were made to raise.

    ``train(make())`` must end, and with the state of ``stock`` if that is given. It may warn once,
    and once more if the same error then switches the guard off, or keeps it from a fault.
    ``share`` is ``(k, n)`` for the k-th of every n functions.
    """
    train(make())  # so that what is done only once, such as imports, is left out
    made = make()
    functions = functions_called_by(lambda: train(made), (*EXEMPT, *exempt), only_entry_points)
    names, wrong = list(functions)[share[0] :: share[1]], {}
    for name in names:
        run = make()
        try:
            with lifting_patches(), raising(functions[name]):
                train(run)
        except Exception as error:
            if stock or "LookupError" in repr(error) or not isinstance(error, GuardError):
                wrong[name] = repr(error)[:200]
            continue
        warnings = [line[:120] for line in run.logged() if "[guard-limited]" in line]
        allowed = 2 if not stock or "switched itself off" in "".join(warnings) else 1
        if len(warnings) > allowed or (stock and differences(run, stock)):
            wrong[name] = warnings
    assert not wrong, "".join(f"\n{name}: {what}" for name, what in wrong.items())
    return len(names)
