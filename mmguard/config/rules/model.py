"""Settings of the model that are accepted silently, and then ruin the run."""

from __future__ import annotations

from numbers import Real
from typing import Any, Iterator, Mapping

from mmguard.config.dialects import MMDET2
from mmguard.config.rules.base import Settings, rule
from mmguard.config.tree import type_name, walk
from mmguard.findings import Code, Finding, Fix, Severity, listing
from mmguard.report.problems import problem

# Stock heads that give their box loss encoded offsets unless they are told otherwise.
_ENCODING_HEADS = {
    *("AnchorHead", "RetinaHead", "RetinaSepBNHead", "PISARetinaHead", "FSAFHead", "RPNHead"),
    *("SSDHead", "PISASSDHead", "BBoxHead", "ConvFCBBoxHead", "DoubleConvFCBBoxHead"),
    *("Shared2FCBBoxHead", "Shared4Conv1FCBBoxHead"),
}
_FROZEN_BY_DEFAULT = ("ResNet", "ResNetV1d", "ResNeXt", "Res2Net", "RegNet", "HRNet")
# Models with these are of MMSegmentation, MMPreTrain or MMPose, whose ResNets are not frozen.
_OTHER_TASKS = "decode_head", "head", "keypoint_head"
_FREEZING_SCOPES = None, "mmdet", "mmdet3d", "mmyolo", "mmrotate"


@rule(Code.STD_ZERO)
def zero_std(settings: Settings) -> Iterator[Finding]:
    """A `std`, or the `target_stds` of a box coder, contains a 0. Dividing by it makes the loss
    NaN.
    """
    for path, node in settings.nodes():
        for key, what in (("std", "pixel"), ("target_stds", "regression target")):
            values = node.get(key)
            if isinstance(values, (list, tuple)) and any(
                isinstance(value, Real) and not value for value in values
            ):
                yield problem(
                    Severity.ERROR,
                    Code.STD_ZERO,
                    f"{key} is {list(values)}",
                    f"Each {what} is divided by it, so the first loss is NaN.",
                    fix="Make every value greater than 0. To keep the scale as it is, use 1.",
                    fixes=[Fix(changes={f"{path}.{key}": _without_zeros(values)})],
                    settings=(path,),
                )


@rule(Code.LOSS_UNDECODED)
def iou_loss_on_offsets(settings: Settings) -> Iterator[Finding]:
    """An anchor head or RoI head has an IoU loss, but not `reg_decoded_bbox=True`. The loss then
    gets encoded offsets instead of boxes.
    """
    losses = {
        path: type_name(node.get("loss_bbox") or {})
        for path, node in settings.nodes()
        if type_name(node) in _ENCODING_HEADS and not node.get("reg_decoded_bbox")
    }
    heads = [path for path, loss in losses.items() if "IoU" in loss]
    if heads:
        yield problem(
            Severity.ERROR,
            Code.LOSS_UNDECODED,
            f"{losses[heads[0]]} in {listing(heads)} gets encoded offsets, not boxes",
            "The IoU of offsets has no meaning, so the loss stays flat or becomes NaN.",
            fix="Set reg_decoded_bbox=True in that head.",
            fixes=[Fix(changes={f"{path}.reg_decoded_bbox": True for path in heads})],
        )


@rule(Code.NORM_FROZEN)
def frozen_random_layers(settings: Settings) -> Iterator[Finding]:
    """The backbone has no pretrained weights, but its BatchNorm is frozen (`norm_eval=True`), so
    nothing is normalised. Or two or more of its stages are frozen with random weights.
    """
    if settings.has_weights or not settings.trains:
        return
    model = settings.model
    if model.get("teacher_ckpt"):
        model = {key: part for key, part in model.items() if not key.startswith("teacher")}
    pretrained = [path for path, node in walk(model, "model") if _names_weights(node)]
    for path, node in walk(model, "model"):
        if not path.endswith("backbone") or any(f"{path}.".startswith(f"{p}.") for p in pretrained):
            continue
        scope = node.get("_scope_") or settings.config.get("default_scope")
        by_default = scope in _FREEZING_SCOPES and not any(key in model for key in _OTHER_TASKS)
        has_statistics = "BN" in type_name(node.get("norm_cfg") or {"type": "BN"})
        is_frozen = node.get("norm_eval", by_default and node.get("type") in _FROZEN_BY_DEFAULT)
        stages = node["frozen_stages"] if isinstance(node.get("frozen_stages"), int) else -1
        thawed = {f"{path}.frozen_stages": -1} if stages >= 0 else {}
        if is_frozen and has_statistics:
            what, thawed = "frozen BatchNorm", {f"{path}.norm_eval": False, **thawed}
            effect = (
                "With norm_eval=True, nothing is normalised. The run learns little or diverges."
            )
        elif stages > 1:
            what, effect = f"{stages} frozen stages", "Their weights stay random."
        else:
            continue
        yield problem(
            Severity.WARNING,
            Code.NORM_FROZEN,
            f"{path} has {what}, but no pretrained weights",
            effect,
            fix="Give it init_cfg=dict(type='Pretrained', checkpoint=...) or set load_from. "
            "To train from scratch, set norm_eval=False and frozen_stages=-1.",
            fixes=[Fix(changes=thawed)],
            settings=(path,),
        )


@rule(Code.SYNC_BN)
def sync_bn_without_launcher(settings: Settings) -> Iterator[Finding]:
    """On MMDetection 2.x, SyncBN needs a launcher, even on one GPU. `mmguard check` gives a note.
    The hook gives an error if the run has no launcher.
    """
    nodes = walk(settings.model, "model")
    synced = [path for path, node in nodes if node.get("type") in ("SyncBN", "MMSyncBN")]
    if synced and settings.dialect is MMDET2 and not settings.has_launcher:
        yield problem(
            Severity.NOTE if settings.has_launcher is None else Severity.ERROR,
            Code.SYNC_BN,
            "SyncBN needs a launcher on MMDetection 2.x",
            "Without one, training fails with 'Default process group has not been initialized'.",
            fix="Start training with tools/dist_train.sh, also on one GPU, or use BN.",
            fixes=[Fix(changes={f"{path}.type": "BN" for path in synced})],
        )


def _names_weights(node: Mapping[str, Any]) -> bool:
    starts = (start for _, start in walk(node.get("init_cfg")))
    return bool(node.get("pretrained")) or any(start.get("checkpoint") for start in starts)


def _without_zeros(values: Any) -> list[Any]:
    others = [value for value in values if value]
    return [value or (others[0] if others else 1) for value in values]
