"""Settings that are accepted without a word, and then ruin the run."""

from __future__ import annotations

from numbers import Real
from typing import Any, Iterator, Mapping, NamedTuple

from mmguard.checks.preflight.voxels import check_voxels
from mmguard.checks.settings import type_name, walk
from mmguard.findings import Code, counted
from mmguard.report.review import Problem, Severity, problem

# Stock heads that give their box loss encoded offsets unless they are told otherwise.
_ENCODING_HEADS = {
    *("AnchorHead", "RetinaHead", "RetinaSepBNHead", "PISARetinaHead", "FSAFHead", "RPNHead"),
    *("SSDHead", "PISASSDHead", "BBoxHead", "ConvFCBBoxHead", "DoubleConvFCBBoxHead"),
    *("Shared2FCBBoxHead", "Shared4Conv1FCBBoxHead"),
}
_FROZEN_BY_DEFAULT = ("ResNet", "ResNetV1d", "ResNeXt", "Res2Net", "RegNet", "HRNet")
# Above the highest rate in any stock config of MMDetection and its relatives.
_TOO_HIGH = {"SGD": 0.5, "Adam": 0.05, "AdamW": 0.05}
_SGD_RATE_PER_IMAGE = 0.0025  # twice what most stock schedules have


class Schedule(NamedTuple):
    """How fast a run learns.

    Attributes:
        batch: The images in one update on one GPU.
        base_batch: The total that the rate was chosen for, if the config says so.
        gpus: None before a run has been launched.
    """

    setting: str
    optimizer: Mapping[str, Any]
    batch: int
    base_batch: int | None
    is_scaled: bool
    gpus: int | None = None


def check_settings(used: Mapping[str, Any]) -> Iterator[Problem]:
    """``used`` has the model and the data sets, by their places in the config."""
    nodes = [item for place, part in used.items() for item in walk(part, place)]
    for path, node in nodes:
        yield from _zero_std(path, node)
        yield from _undecoded(path, node)
    yield from check_voxels(used.get("model") or {})


def check_frozen(model: Mapping[str, Any]) -> Iterator[Problem]:
    """For a run that loads no checkpoint of the whole model."""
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


def check_rate(schedule: Schedule) -> Iterator[Problem]:
    kind, rate = type_name(schedule.optimizer), schedule.optimizer.get("lr")
    if not isinstance(rate, (int, float)):
        return
    if rate >= _TOO_HIGH.get(kind, float("inf")):
        yield problem(
            Severity.WARNING,
            Code.LEARNING_RATE,
            f"a learning rate of {rate:g} is very high for {kind}",
            f"Stock configs mostly have {'0.01 or 0.02' if kind == 'SGD' else '0.0001 to 0.004'}.",
            fix="Lower it, unless you know that this model bears it.",
            settings=(schedule.setting,),
        )
        return
    total, base = schedule.batch * (schedule.gpus or 1), schedule.base_batch or 0
    is_lowered = kind == "SGD" and rate / total <= _SGD_RATE_PER_IMAGE
    if base >= 4 * total and not (schedule.is_scaled or is_lowered):
        yield problem(
            Severity.NOTE,
            Code.LEARNING_RATE,
            f"the config is made for batches of {base}, but on "
            f"{counted(schedule.gpus or 1, 'GPU')} they are of {total}",
            f"Unless you have lowered it already, the rate of {rate:g} fits "
            f"{counted(base // schedule.batch, 'GPU')}. On fewer, the run may diverge.",
            fix=f"Train with --auto-scale-lr, or set lr={rate * total / base:g}.",
            settings=(schedule.setting,),
        )


def pairs_boxes(model: Mapping[str, Any]) -> bool:
    """Say whether an assigner holds the IoU of every box with every anchor, in the stock way."""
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


def _zero_std(path: str, node: Mapping[str, Any]) -> Iterator[Problem]:
    for key in ("std", "target_stds"):
        values = node.get(key)
        if isinstance(values, (list, tuple)) and any(isinstance(v, Real) and not v for v in values):
            what = "pixel" if key == "std" else "regression target"
            yield problem(
                Severity.ERROR,
                Code.STD_ZERO,
                f"{key} is {list(values)}",
                f"Each {what} is divided by it, so the first loss is NaN.",
                fix="Give every value above 0. To leave the scale as it is, use 1.",
                settings=(path,),
            )


def _undecoded(path: str, node: Mapping[str, Any]) -> Iterator[Problem]:
    if type_name(node) not in _ENCODING_HEADS or node.get("reg_decoded_bbox"):
        return
    if "IoU" in (loss := type_name(node.get("loss_bbox") or {})):
        yield problem(
            Severity.ERROR,
            Code.LOSS_UNDECODED,
            f"{loss} in {path} gets encoded offsets, not boxes",
            "Their IoU means nothing, so the loss is stuck or NaN.",
            fix="Set reg_decoded_bbox=True in that head.",
        )
