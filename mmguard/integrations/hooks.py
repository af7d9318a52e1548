"""What the guard does around a step in any framework that has hooks."""

from __future__ import annotations

import re
from typing import Iterable, Sequence

import torch

from mmguard.diagnosis.stock_code import is_from, is_users_own
from mmguard.findings import Finding, limited
from mmguard.patches import Patches
from mmguard.training.dataloader import LoaderWatch
from mmguard.training.run import GuardedRun

# Hooks that must not see a skipped iteration: those that average weights, and one that asserts.
_SUSPENDED = re.compile(r"EMA(?![A-Z]{2})|Ema(?![a-z])|MeanTeacher|CheckInvalidLoss")


class NoOutputs(dict):
    """Gives the log nothing to average, and code that asks for a loss a NaN, not a KeyError."""

    def __missing__(self, key: str) -> NoOutputs | torch.Tensor:
        return NoOutputs() if key == "log_vars" else torch.tensor(float("nan"))


def take_load_failures(run: GuardedRun, watch: LoaderWatch, loader: object) -> Sequence[Finding]:
    if not watch.reaches(loader):
        run.reporter.report(limited("cannot replace failing samples of this dataloader"))
    return watch.take_failures()


def suspend_hooks(patches: Patches, hooks: Iterable[object], moment: str = "train_iter") -> None:
    """Keep the hooks that must not see a skipped iteration from it, until ``patches`` closes."""
    for hook in hooks:
        names = " ".join(base.__name__ for base in type(hook).__mro__)
        if _SUSPENDED.search(names) and not _may_do_more(hook, names, moment):
            patches.wrap(hook, f"after_{moment}", lambda *args, **kwargs: None)


def _may_do_more(hook: object, names: str, moment: str) -> bool:
    """It may end what it began before the iteration, or start its teacher at this very one."""
    if "MeanTeacher" in names and is_users_own(getattr(type(hook), f"after_{moment}")):
        return True
    before = getattr(hook, f"before_{moment}", None)
    return before is not None and not is_from(before, "mmengine.", "mmcv.", "detectron2.")
