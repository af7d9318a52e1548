"""The configured learning rate, against the recipe that it inherits and the real batch size."""

from __future__ import annotations

import re
from typing import Any, Iterator, Mapping, NamedTuple

from mmguard.config.tree import type_name
from mmguard.findings import Code, Finding, Fix, Severity, counted
from mmguard.report.problems import problem

# Above the highest learning rate in any stock config of MMDetection and its relatives.
_TOO_HIGH = {"SGD": 0.5, "Adam": 0.05}
# Times the rate that fits. Fine-tuning at a tenth of it is usual.
_RISKY, _FAR_ABOVE, _FAR_BELOW = 4, {"SGD": 16, "Adam": 10}, 100
_SGD_PER_IMAGE = 0.0025  # twice what most stock schedules have
_STOCK_GPUS = 8


class Schedule(NamedTuple):
    """How fast a run learns.

    Attributes:
        batch: The images in one update on one GPU.
        base_batch: The total that the learning rate was chosen for, if the config says so.
        gpus: None before a run has been launched, unless the user has said.
    """

    setting: str
    optimizer: Mapping[str, Any]
    batch: int
    base_batch: int | None
    is_scaled: bool
    gpus: int | None = None

    @property
    def family(self) -> str:
        kind = type_name(self.optimizer)
        return "Adam" if kind == "AdamW" else kind

    @property
    def total(self) -> int:
        return self.batch * (self.gpus or 1)

    @property
    def scaling(self) -> float:
        """What ``auto_scale_lr`` multiplies the rate by."""
        return self.total / self.base_batch if self.is_scaled and self.base_batch else 1


class Recipe(NamedTuple):
    """An inherited schedule. ``name`` is its file's."""

    name: str
    schedule: Schedule
    is_stock: bool = True

    @property
    def total(self) -> int:
        """The name knows best: a base's ``base_batch_size`` is often left as it was."""
        named = re.search(r"_(\d+)xb?(\d+)[-_.]", self.name)
        if named:
            return int(named[1]) * int(named[2])
        return (
            self.schedule.base_batch or (_STOCK_GPUS if self.is_stock else 1) * self.schedule.batch
        )


def check_rate(schedule: Schedule, recipe: Recipe | None, is_detr: bool) -> Iterator[Finding]:
    given, family, total = schedule.optimizer.get("lr"), schedule.family, schedule.total
    if not isinstance(given, (int, float)) or family not in _TOO_HIGH:
        return
    lr, kind = given * schedule.scaling, type_name(schedule.optimizer)
    if recipe and recipe.schedule.family == family and recipe.schedule.optimizer.get("lr"):
        usual, batch, source = recipe.schedule.optimizer["lr"], recipe.total, f"{recipe.name} has"
    else:
        recipe, batch, source = None, 16, "Stock configs mostly have"
        usual = 0.02 if family == "SGD" else 2e-4 if is_detr else 1e-3
    # MMYOLO's losses grow with the batch, so its rate does not.
    power = 0 if "batch_size_per_gpu" in schedule.optimizer else 1 if family == "SGD" else 0.5
    fitting = usual * (total / batch) ** power
    gpus = counted(schedule.gpus or 1, "GPU")
    better = float(f"{fitting / schedule.scaling:.2g}")

    def found(severity: Severity, subject: str, effect: str) -> Finding:
        return problem(
            severity,
            Code.LEARNING_RATE,
            f"a learning rate of {lr:g} is {subject}",
            f"{source} {usual:g} for batches of {batch}. On {gpus} yours are of {total}.",
            effect,
            fix=f"Set lr={better:g}, unless you know that this model needs another.",
            fixes=[Fix(changes={f"{schedule.setting}.lr": better})],
            settings=(schedule.setting,),
        )

    ratio = lr / fitting * (1 + 1e-9)
    is_inherited = bool(recipe and given == usual)
    if lr >= _TOO_HIGH[family] and not is_inherited:
        yield found(Severity.WARNING, f"very high for {kind}", "The run will probably diverge.")
    elif (
        lr > usual and min(ratio, ratio if power == 1 else 1.001 * lr / usual) >= _FAR_ABOVE[family]
    ):
        yield found(Severity.WARNING, f"{ratio:,.0f} times too high", "The run may well diverge.")
    elif (
        lr <= min(fitting, fitting if recipe or family == "SGD" else 1e-4) / _FAR_BELOW
        and not is_inherited
    ):
        subject = f"1/{1 / ratio:,.0f} of what fits" if lr > 0 else "no rate at all"
        yield found(Severity.WARNING, subject, "The model will learn next to nothing.")
    elif (
        power == 1
        and ratio >= _RISKY
        and lr / total > _SGD_PER_IMAGE
        and (recipe or schedule.base_batch)
    ):
        # Until the number of GPUs is known, an unchanged recipe is taken to have its own.
        is_unchanged = recipe and is_inherited and schedule.batch >= recipe.schedule.batch
        if schedule.gpus or not is_unchanged:
            subject = f"{ratio:.0f} times what fits the batch"
            yield found(Severity.NOTE, subject, "The run may diverge.")
