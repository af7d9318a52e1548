"""The configured learning rate, against the recipe that it inherits and the real batch size."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Iterator, NamedTuple

from mmguard.config.dialects import Schedule
from mmguard.config.rules.base import Settings, rule
from mmguard.config.tree import is_known, type_name, walk
from mmguard.findings import Code, Finding, Fix, Severity, counted
from mmguard.report.problems import problem

# Above the highest learning rate in any stock config of MMDetection and its relatives.
_TOO_HIGH = {"SGD": 0.5, "Adam": 0.05}
# Times the rate that fits. Fine-tuning at a tenth of it is usual.
_RISKY, _FAR_ABOVE, _FAR_BELOW = 4, {"SGD": 16, "Adam": 10}, 100
_SGD_PER_IMAGE = 0.0025  # twice what most stock schedules have
_STOCK_GPUS = 8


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


@rule(Code.LEARNING_RATE)
def learning_rate(settings: Settings) -> Iterator[Finding]:
    """The learning rate does not fit the batch size. It is compared with the nearest stock config
    that yours inherits, scaled to your total batch size: linearly for SGD, and by the square root
    for Adam. Without such a config, the reference is 0.02 for SGD and 0.001 for Adam (0.0002 for
    DETR), at 16 images.

    It is a warning at 16 times the reference with SGD, at 10 times with Adam, at a hundredth of it,
    and always from 0.5 (SGD) or 0.05 (Adam). It is a note at 4 times with SGD. Without `--gpus`, an
    unchanged stock config is assumed to run on the number of GPUs that it was made for.
    """
    if settings.trains:
        schedule = settings.dialect.schedule(settings.config)._replace(gpus=settings.gpus)
        is_detr = any("Hungarian" in type_name(node) for _, node in walk(settings.model))
        yield from check_rate(schedule, _recipe(settings), is_detr)


def check_rate(schedule: Schedule, recipe: Recipe | None, is_detr: bool) -> Iterator[Finding]:
    given, family, total = schedule.optimizer.get("lr"), schedule.family, schedule.total
    if not isinstance(given, (int, float)) or family not in _TOO_HIGH:
        return
    lr, kind = given * schedule.scaling, type_name(schedule.optimizer)
    inherited = recipe.schedule.optimizer.get("lr") if recipe else None
    # A base with an absurd rate, such as a failed run's saved config, is no reference for another.
    is_reference = inherited and (inherited == given or inherited < _TOO_HIGH[family])
    if recipe and recipe.schedule.family == family and is_reference:
        usual, batch, source = recipe.schedule.optimizer["lr"], recipe.total, f"{recipe.name} has"
    else:
        recipe, batch, source = None, 16, "Most stock configs have"
        usual = 0.02 if family == "SGD" else 2e-4 if is_detr else 1e-3
    # MMYOLO's losses grow with the batch, so its rate does not.
    power = 0 if "batch_size_per_gpu" in schedule.optimizer else 1 if family == "SGD" else 0.5
    fitting = usual * (total / batch) ** power
    ratio = lr / fitting * (1 + 1e-9)
    excess = ratio if power == 1 else min(ratio, 1.001 * lr / usual)
    lowest = (fitting if recipe or family == "SGD" else min(fitting, 1e-4)) / _FAR_BELOW
    is_inherited = recipe is not None and given == usual
    is_risky = power == 1 and ratio >= _RISKY and lr / total > _SGD_PER_IMAGE
    # Until the number of GPUs is known, an unchanged recipe is taken to run on its own number.
    is_unchanged = recipe and is_inherited and schedule.batch >= recipe.schedule.batch

    severity, effect = Severity.WARNING, "The run will probably diverge."
    if lr >= _TOO_HIGH[family] and not is_inherited:
        verdict = f"very high for {kind}"
    elif lr > usual and excess >= _FAR_ABOVE[family]:
        verdict = f"{ratio:,.0f} times too high"
    elif lr <= lowest and not is_inherited:
        verdict = f"{1 / ratio:,.0f} times too low" if lr > 0 else "too low"
        effect = "The model will learn almost nothing."
    elif is_risky and (recipe or schedule.base_batch) and (schedule.gpus or not is_unchanged):
        verdict = f"{ratio:.0f} times the usual one for this batch size"
        severity, effect = Severity.NOTE, "The run may diverge."
    else:
        return
    better, gpus = float(f"{fitting / schedule.scaling:.2g}"), counted(schedule.gpus or 1, "GPU")
    yield problem(
        severity,
        Code.LEARNING_RATE,
        f"a learning rate of {lr:g} is {verdict}",
        f"{source} {usual:g} for batches of {batch}. Your total batch size on {gpus} is {total}.",
        effect,
        fix=f"Set lr={better:g}, unless you know that this model needs another value.",
        fixes=[Fix(changes={f"{schedule.setting}.lr": better})],
        settings=(schedule.setting,),
    )


def _recipe(settings: Settings) -> Recipe | None:
    """A base that was read as text may have values that only its code could give."""
    base = settings.file.recipe(settings.dialect.optimizer_key)
    with suppress(AttributeError, TypeError):
        if base and is_known(settings.dialect.schedule(base.merged)):
            return Recipe(base.name, settings.dialect.schedule(base.merged), base.is_stock)
    return None
