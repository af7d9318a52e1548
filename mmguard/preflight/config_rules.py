"""Settings that are accepted without a word, and then ruin the run.

A rule is a function with ``@config_rule``. ``mmguard check`` and the hook both run it.
"""

from __future__ import annotations

from numbers import Real
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple

from mmguard.findings import Code, counted
from mmguard.preflight.settings import type_name, walk
from mmguard.preflight.voxels import check_voxels
from mmguard.report.problems import Problem, Severity, problem

# Stock heads that give their box loss encoded offsets unless they are told otherwise.
_ENCODING_HEADS = {
    *("AnchorHead", "RetinaHead", "RetinaSepBNHead", "PISARetinaHead", "FSAFHead", "RPNHead"),
    *("SSDHead", "PISASSDHead", "BBoxHead", "ConvFCBBoxHead", "DoubleConvFCBBoxHead"),
    *("Shared2FCBBoxHead", "Shared4Conv1FCBBoxHead"),
}
_FROZEN_BY_DEFAULT = ("ResNet", "ResNetV1d", "ResNeXt", "Res2Net", "RegNet", "HRNet")
# Above the highest learning rate in any stock config of MMDetection and its relatives.
_TOO_HIGH = {"SGD": 0.5, "Adam": 0.05, "AdamW": 0.05}
_SGD_LR_PER_IMAGE = 0.0025  # twice what most stock schedules have


class Schedule(NamedTuple):
    """How fast a run learns.

    Attributes:
        batch: The images in one update on one GPU.
        base_batch: The total that the learning rate was chosen for, if the config says so.
        gpus: None before a run has been launched.
    """

    setting: str
    optimizer: Mapping[str, Any]
    batch: int
    base_batch: int | None
    is_scaled: bool
    gpus: int | None = None


class ConfigFacts(NamedTuple):
    """What a rule is given.

    Attributes:
        datasets: The settings of each split, by their key path.
        schedule: None if the config does not train.
        from_scratch: Whether it trains without a checkpoint of the whole model.
    """

    config: Mapping[str, Any]
    model: Mapping[str, Any]
    datasets: Mapping[str, Any]
    schedule: Schedule | None
    from_scratch: bool

    def nodes(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Return each dict of the model and the datasets, with its key path."""
        for key_path, part in {"model": self.model, **self.datasets}.items():
            yield from walk(part, key_path)


ConfigRule = Callable[[ConfigFacts], Iterable[Problem]]
CONFIG_RULES: list[ConfigRule] = []


def config_rule(rule: ConfigRule) -> ConfigRule:
    CONFIG_RULES.append(rule)
    return rule


@config_rule
def zero_std(facts: ConfigFacts) -> Iterator[Problem]:
    for path, node in facts.nodes():
        for key, what in (("std", "pixel"), ("target_stds", "regression target")):
            values = node.get(key)
            is_list = isinstance(values, (list, tuple))
            if is_list and any(isinstance(value, Real) and not value for value in node[key]):
                yield problem(
                    Severity.ERROR,
                    Code.STD_ZERO,
                    f"{key} is {list(node[key])}",
                    f"Each {what} is divided by it, so the first loss is NaN.",
                    fix="Give every value above 0. To leave the scale as it is, use 1.",
                    settings=(path,),
                )


@config_rule
def iou_loss_on_offsets(facts: ConfigFacts) -> Iterator[Problem]:
    for path, node in facts.nodes():
        if type_name(node) not in _ENCODING_HEADS or node.get("reg_decoded_bbox"):
            continue
        loss = type_name(node.get("loss_bbox") or {})
        if "IoU" in loss:
            yield problem(
                Severity.ERROR,
                Code.LOSS_UNDECODED,
                f"{loss} in {path} gets encoded offsets, not boxes",
                "Their IoU means nothing, so the loss is stuck or NaN.",
                fix="Set reg_decoded_bbox=True in that head.",
            )


@config_rule
def voxel_grid(facts: ConfigFacts) -> Iterator[Problem]:
    return check_voxels(facts.model)


@config_rule
def frozen_batch_norm(facts: ConfigFacts) -> Iterator[Problem]:
    if not facts.from_scratch:
        return
    model = facts.model
    if model.get("teacher_ckpt"):
        model = {key: part for key, part in model.items() if not key.startswith("teacher")}
    pretrained = [path for path, node in walk(model, "model") if _names_weights(node)]
    for path, node in walk(model, "model"):
        is_frozen = node.get("norm_eval", node.get("type") in _FROZEN_BY_DEFAULT)
        if not (path.endswith("backbone") and is_frozen):
            continue
        if "BN" not in type_name(node.get("norm_cfg") or {"type": "BN"}):
            continue
        if not any(f"{path}.".startswith(f"{other}.") for other in pretrained):
            yield problem(
                Severity.WARNING,
                Code.NORM_FROZEN,
                f"{path} has frozen BatchNorm, and no pretrained weights",
                "With norm_eval=True its statistics stay at 0 and 1, so nothing is normalised. "
                "Such a run learns little, or diverges.",
                fix="Give it init_cfg=dict(type='Pretrained', checkpoint=...) or set load_from. "
                "To train from scratch, set norm_eval=False and frozen_stages=-1.",
            )


@config_rule
def learning_rate(facts: ConfigFacts) -> Iterator[Problem]:
    schedule = facts.schedule
    if schedule is None:
        return
    kind, lr = type_name(schedule.optimizer), schedule.optimizer.get("lr")
    if not isinstance(lr, (int, float)):
        return
    if lr >= _TOO_HIGH.get(kind, float("inf")):
        yield problem(
            Severity.WARNING,
            Code.LEARNING_RATE,
            f"a learning rate of {lr:g} is very high for {kind}",
            f"Stock configs mostly have {'0.01 or 0.02' if kind == 'SGD' else '0.0001 to 0.004'}.",
            fix="Lower it, unless you know that this model bears it.",
            settings=(schedule.setting,),
        )
        return
    total, base = schedule.batch * (schedule.gpus or 1), schedule.base_batch or 0
    is_lowered = kind == "SGD" and lr / total <= _SGD_LR_PER_IMAGE
    if base >= 4 * total and not (schedule.is_scaled or is_lowered):
        yield problem(
            Severity.NOTE,
            Code.LEARNING_RATE,
            f"the config is made for batches of {base}, but on "
            f"{counted(schedule.gpus or 1, 'GPU')} they are of {total}",
            f"Unless you have lowered it already, the learning rate of {lr:g} fits "
            f"{counted(base // schedule.batch, 'GPU')}. On fewer, the run may diverge.",
            fix=f"Train with --auto-scale-lr, or set lr={lr * total / base:g}.",
            settings=(schedule.setting,),
        )


def pairs_boxes(model: Mapping[str, Any]) -> bool:
    """Return whether an assigner holds the IoU of every box with every anchor, in the stock way."""
    return any(
        type_name(node).endswith("Assigner")
        and "Hungarian" not in type_name(node)
        and (node.get("gpu_assign_thr") or 0) <= 0
        and not type_name(node.get("iou_calculator") or {}).startswith("Safe")
        and ".rcnn" not in path  # which has only some thousand proposals
        for path, node in walk(model)
    )


def _names_weights(node: Mapping[str, Any]) -> bool:
    starts = (start for _, start in walk(node.get("init_cfg")))
    return bool(node.get("pretrained")) or any(start.get("checkpoint") for start in starts)
