"""Settings that are accepted without a word, and then ruin the run.

A rule is a function with ``@config_rule``. ``mmguard check`` and the hook both run it.
"""

from __future__ import annotations

import re
from numbers import Real
from typing import Any, Callable, Collection, Iterable, Iterator, Mapping, NamedTuple

from mmguard.config.files import ConfigFile
from mmguard.config.rules.learning_rate import Recipe, Schedule, check_rate
from mmguard.config.rules.voxels import check_voxels
from mmguard.config.tree import ABSENT, type_name, walk
from mmguard.findings import Code, Finding, Fix, GuardError, Severity, listing
from mmguard.options import Options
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


class Vocabulary(NamedTuple):
    """The top-level settings that a run reads, and for the other generation's, what to use."""

    read: Collection[str]
    foreign: Mapping[str, str]


class ConfigFacts(NamedTuple):
    """What a rule is given.

    Attributes:
        datasets: The settings of each split, by their key path.
        schedule: None if the config does not train.
        from_scratch: Whether it trains without a checkpoint of the whole model.
        file: The config's file, with those that it inherits.
        recipe: The learning rate that it inherits.
    """

    config: Mapping[str, Any]
    model: Mapping[str, Any]
    datasets: Mapping[str, Any]
    schedule: Schedule | None
    from_scratch: bool
    file: ConfigFile
    recipe: Recipe | None
    vocabulary: Vocabulary

    def nodes(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Return each dict of the model and the datasets, with its key path."""
        for key_path, part in {"model": self.model, **self.datasets}.items():
            yield from walk(part, key_path)


ConfigRule = Callable[[ConfigFacts], Iterable[Finding]]
CONFIG_RULES: list[ConfigRule] = []


def config_rule(rule: ConfigRule) -> ConfigRule:
    CONFIG_RULES.append(rule)
    return rule


@config_rule
def zero_std(facts: ConfigFacts) -> Iterator[Finding]:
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
                    fixes=[Fix(changes={f"{path}.{key}": _without_zeros(node[key])})],
                    settings=(path,),
                )


@config_rule
def iou_loss_on_offsets(facts: ConfigFacts) -> Iterator[Finding]:
    losses = {
        path: type_name(node.get("loss_bbox") or {})
        for path, node in facts.nodes()
        if type_name(node) in _ENCODING_HEADS and not node.get("reg_decoded_bbox")
    }
    heads = [path for path, loss in losses.items() if "IoU" in loss]
    if heads:
        yield problem(
            Severity.ERROR,
            Code.LOSS_UNDECODED,
            f"{losses[heads[0]]} in {listing(heads)} gets encoded offsets, not boxes",
            "Their IoU means nothing, so the loss is stuck or NaN.",
            fix="Set reg_decoded_bbox=True there.",
            fixes=[Fix(changes={f"{path}.reg_decoded_bbox": True for path in heads})],
        )


@config_rule
def voxel_grid(facts: ConfigFacts) -> Iterator[Finding]:
    return check_voxels(facts.model)


@config_rule
def frozen_batch_norm(facts: ConfigFacts) -> Iterator[Finding]:
    if not facts.from_scratch:
        return
    model = facts.model
    if model.get("teacher_ckpt"):
        model = {key: part for key, part in model.items() if not key.startswith("teacher")}
    pretrained = [path for path, node in walk(model, "model") if _names_weights(node)]
    for path, node in walk(model, "model"):
        if not path.endswith("backbone") or any(f"{path}.".startswith(f"{p}.") for p in pretrained):
            continue
        scope = node.get("_scope_") or facts.config.get("default_scope")
        by_default = scope in _FREEZING_SCOPES and not any(key in model for key in _OTHER_TASKS)
        has_statistics = "BN" in type_name(node.get("norm_cfg") or {"type": "BN"})
        is_frozen = node.get("norm_eval", by_default and node.get("type") in _FROZEN_BY_DEFAULT)
        stages = node.get("frozen_stages")
        stages = stages if isinstance(stages, int) else -1
        thawed = {f"{path}.frozen_stages": -1} if stages >= 0 else {}
        if is_frozen and has_statistics:
            what, thawed = "frozen BatchNorm", {f"{path}.norm_eval": False, **thawed}
            effect = "With norm_eval=True its statistics stay at 0 and 1, so nothing is "
            effect += "normalised. Such a run learns little, or diverges."
        elif stages > 1:
            what, effect = f"{stages} frozen stages", "Their weights stay random."
        else:
            continue
        yield problem(
            Severity.WARNING,
            Code.NORM_FROZEN,
            f"{path} has {what}, and no pretrained weights",
            effect,
            fix="Give it init_cfg=dict(type='Pretrained', checkpoint=...) or set load_from. "
            "To train from scratch, set norm_eval=False and frozen_stages=-1.",
            fixes=[Fix(changes=thawed)],
            settings=(path,),
        )


@config_rule
def learning_rate(facts: ConfigFacts) -> Iterator[Finding]:
    if facts.schedule:
        is_detr = any("Hungarian" in type_name(node) for _, node in walk(facts.model))
        yield from check_rate(facts.schedule, facts.recipe, is_detr)


@config_rule
def hook_options(facts: ConfigFacts) -> Iterator[Finding]:
    for key in ("custom_hooks", "default_hooks"):
        for path, node in walk(facts.config.get(key), key):
            if type_name(node) == "NanGuardHook":
                for name, value in node.items():
                    if name not in ("type", "priority", "_scope_"):
                        yield from _check_option(path, name, value)


def _check_option(path: str, name: str, value: Any) -> Iterator[Finding]:
    try:
        Options.parse("NanGuardHook", {name: value}, ["priority"])
    except GuardError as error:
        near = re.search(r"option .* Did you mean '(\w+)'", str(error))
        yield problem(
            Severity.ERROR,
            Code.HOOK_OPTION,
            "the hook refuses one of its options",
            str(error),
            fixes=[Fix(changes={f"{path}.{name}": ABSENT, f"{path}.{near[1]}": value})]
            if near
            else [],
            settings=(f"{path}.{name}",),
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


def _without_zeros(values: Any) -> list[Any]:
    others = [value for value in values if value]
    return [value or (others[0] if others else 1) for value in values]
