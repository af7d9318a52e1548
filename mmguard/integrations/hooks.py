"""What the guard does around a step in any framework that has hooks."""

from __future__ import annotations

import re
from functools import partial
from typing import Callable, Iterable, Sequence

import torch

from mmguard.boundary import is_from_signal
from mmguard.diagnosis.stock_code import is_from, is_users_own
from mmguard.findings import Finding, limited, quote
from mmguard.patches import Patches
from mmguard.training.dataloader import LoaderWatch
from mmguard.training.run import GuardedRun

_AVERAGES = re.compile(r"EMA(?![A-Z]{2})|Ema(?![a-z])|MeanTeacher")
# What code raises that reads a value which is absent, empty or NaN.
_MISSING_VALUE_ERRORS = (
    KeyError,
    IndexError,
    AttributeError,
    TypeError,
    ValueError,
    ZeroDivisionError,
    AssertionError,
    RuntimeError,
)


class NoOutputs(dict):
    """Gives the log nothing to average, and code that asks for a loss a NaN, not a KeyError."""

    def __missing__(self, key: str) -> NoOutputs | torch.Tensor:
        return NoOutputs() if key == "log_vars" else torch.tensor(float("nan"))


def take_load_failures(run: GuardedRun, watch: LoaderWatch, loader: object) -> Sequence[Finding]:
    if not watch.reaches(loader):
        run.reporter.report(limited("cannot replace failing samples of this dataloader"))
    return watch.take_failures()


def prepare_hooks_for_a_skip(
    run: GuardedRun, patches: Patches, hooks: Iterable[object], moment: str = "train_iter"
) -> None:
    """Until ``patches`` closes, leave out some stock hooks, and let the user's miss their values.

    An EMA of the user's runs: it may start at this very iteration, and a step more does no harm.
    """
    method = f"after_{moment}"
    for hook in hooks:
        names = " ".join(base.__name__ for base in type(hook).__mro__)
        is_own = is_users_own(getattr(type(hook), method, None))
        before = getattr(hook, f"before_{moment}", None)
        has_begun = before is not None and not is_from(before, "mmengine.", "mmcv.", "detectron2.")
        if "CheckInvalidLoss" in names or (_AVERAGES.search(names) and not is_own):
            patches.wrap(hook, method, lambda *args, **kwargs: None)
        elif is_own and not has_begun:  # else it must be able to end what it has begun
            patches.wrap(hook, method, partial(_call_after_a_skip, run, type(hook).__name__))


def _call_after_a_skip(
    run: GuardedRun, name: str, stock: Callable[..., object], *args: object, **kwargs: object
) -> None:
    try:
        stock(*args, **kwargs)
    except Exception as error:
        if type(error) not in _MISSING_VALUE_ERRORS or is_from_signal(error):
            raise
        subject = f"cannot give {name} the values of a skipped iteration"
        consequence = "Training goes on. The hook runs as usual after the other iterations."
        run.reporter.report_once(limited(subject, f"It raised {quote(error)}", consequence))
