"""Fixes in the terms of Detectron2's configs."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Any, Iterator, Mapping

from detectron2.config import CfgNode

from mmguard.advice import Advice
from mmguard.findings import Code, Finding, listing
from mmguard.targets.labels import is_cast_from_nan

_SIZE = re.compile(r"CLASSES|VOC|CHAR|TOKEN|WORD|KEYPOINTS|EMBEDDINGS")
# The stock heads whose outputs a setting counts, with the outputs that they add to it.
_STOCK_HEADS = {
    "roi_heads.box_predictor": ("MODEL.ROI_HEADS.NUM_CLASSES", 1),
    "sem_seg_head": ("MODEL.SEM_SEG_HEAD.NUM_CLASSES", 0),
}


@dataclass(frozen=True)
class Detectron2Advice(Advice):
    """``sizes`` are the config's settings that may size a table or a head, by key."""

    sizes: Mapping[str, int] = field(default_factory=dict)

    def complete(self, finding: Finding) -> Finding:
        """Name the setting behind a table that a value did not fit into."""
        value, (low, high) = finding.facts.value, finding.facts.range or (0, 0)
        is_range = finding.code in (Code.INDEX_RANGE, Code.TARGET_RANGE) and isinstance(value, int)
        if not (is_range and value and value > high >= low and not is_cast_from_nan(value)):
            return super().complete(finding)
        if finding.facts.operation in ("roi_align", "roi_pool"):  # an image's index, and no label
            return finding
        return finding.with_advice(self._enlarge(finding.facts.module or "", value, high + 1))

    def _enlarge(self, module: str, value: float, size: float) -> str:
        def raised(key: str) -> str:
            now = self.sizes[key]
            # A label that equals NUM_CLASSES would pass, and be taken for the background.
            needed = value + 1 if key.endswith("NUM_CLASSES") else now + value + 1 - size
            return f"{key} from {now} to at least {needed}"

        key, added = _STOCK_HEADS.get(module.rstrip(".0123456789"), ("", 0))  # of any stage
        if self.sizes.get(key) == size - added:
            note = " It does not count the background." if added else ""
            return f"Fix the label, or raise {raised(key)}.{note}"
        needs = f"{module or 'It'} needs at least {value + 1:,} entries, and has {size:,}."
        fitting = [key for key, count in self.sizes.items() if size - 2 <= count <= size]
        if not fitting:
            return f"{needs} Raise the setting that sizes this very module, or fix the value."
        which = listing(map(raised, fitting)) if len(fitting) > 1 else raised(fitting[0])
        start = "raise the one that sizes it: " if len(fitting) > 1 else "raise "
        return f"{needs} Fix the value, or, to judge by the numbers in the config, {start}{which}."


_WITHOUT_CONFIG = Detectron2Advice(
    guard="detectron2_hook",
    restart="start again from the weights of {checkpoint}. A resume would bring the old optimizer "
    "back.",
    normalise_inputs="Set the model's pixel_mean and pixel_std to those of your images, on the "
    "scale that their files have.",
    filter_boxes="end the mapper with detection_utils.filter_empty_instances",
    ignore_object="Fix the category_id. To have an object left out, set its iscrowd to 1",
    add_classes="set the head's num_classes to {count}, which does not count the background",
    no_boxes="Check that the mapper gives 'instances', and each annotation's bbox_mode.",
)


def advice_for(config: CfgNode | None, classes_key: str) -> Advice:
    """``classes_key`` is the config's count of the classes, if known."""
    if config is None:
        return _WITHOUT_CONFIG
    clips = setting(config, "SOLVER.CLIP_GRADIENTS.ENABLED")
    key = classes_key or "the head's NUM_CLASSES"
    return replace(
        _WITHOUT_CONFIG,
        clip_gradients="lower SOLVER.CLIP_GRADIENTS.CLIP_VALUE"
        if clips
        else "set SOLVER.CLIP_GRADIENTS.ENABLED to True",
        lr_key="SOLVER.BASE_LR",
        restart="start from {checkpoint} as MODEL.WEIGHTS, without --resume, which would bring the "
        "old learning rate back.",
        check_setup="Check MODEL.PIXEL_STD for a 0, the loss settings and MODEL.WEIGHTS. Without "
        "pretrained weights, MODEL.RESNETS.NORM must not be FrozenBN.",
        normalise_inputs="Set MODEL.PIXEL_MEAN and MODEL.PIXEL_STD to those of your images, on the "
        "scale that their files have.",
        add_classes=f"set {key} to {{count}}, which does not count the background",
        save_memory="set SOLVER.AMP.ENABLED to True. The settings for the first two are "
        "SOLVER.IMS_PER_BATCH and INPUT.MIN_SIZE_TRAIN"
        if not setting(config, "SOLVER.AMP.ENABLED")
        else "both: they are SOLVER.IMS_PER_BATCH and INPUT.MIN_SIZE_TRAIN",
        save_assigner_memory="Lower INPUT.MIN_SIZE_TRAIN, which gives fewer anchors to match.",
        sizes=dict(_sizes(setting(config, "MODEL") or {}, "MODEL")),
    )


def setting(config: object, key: str) -> Any:
    for name in key.split("."):
        config = config.get(name) if isinstance(config, Mapping) else None
    return config


def _sizes(node: Mapping[str, object], path: str) -> Iterator[tuple[str, int]]:
    for name, value in node.items():
        if isinstance(value, Mapping):
            yield from _sizes(value, f"{path}.{name}")
        elif type(value) is int and _SIZE.search(name) and not name.startswith("MIN_"):
            yield f"{path}.{name}", value
