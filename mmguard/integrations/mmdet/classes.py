"""Find out which labels a model takes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, Collection, Iterable, Iterator, Sequence

import torch

from mmguard.config.dialects import Config
from mmguard.config.tree import entries, type_name, walk
from mmguard.targets.labels import HeadRange, LabelSpace
from mmguard.training.predictions import ClassList

# Heads that are trained on the labels of the instances. An RPN or a semantic head is not.
_HEADS = ("bbox_head", "pts_bbox_head", "mask_head", "panoptic_head", "track_head")
_HOLDERS = ("student", "detector", "roi_head")
_FOLLOWS_HEADS = re.compile(
    r"(?<!rpn_head)\.(head_module|mask_iou_head|point_head|loss_cls|\w*assigner)$"
)
_NEED_BOXES = {"FCAF3DHead"}  # its targets take a minimum over the boxes


def find_label_space(
    model: torch.nn.Module | Config,
    config: object,
    dataset: object,
    num_classes: int | None,
    ignore_labels: Collection[int],
) -> LabelSpace:
    """Take the class count from the option, else the heads, else the config, else the dataset.

    Where heads disagree the smallest counts, since that is the one that would fail.
    """
    names = class_names(dataset)
    heads = list(_heads(model, "model"))
    ignored = frozenset({*ignore_labels, *_ignore_indices(heads)})
    kinds = {base.__name__ for _, head in heads for base in type(head).__mro__}
    space = LabelSpace(
        names=names, ignored=ignored, needs_boxes=min(kinds & _NEED_BOXES, default="")
    )
    own_count = None if heads else num_classes  # in a detector, that is the count of objects
    pixels, images = (
        found and _with_options(found, own_count, ignore_labels)
        for found in (_pixel_range(model, names), _image_range(model, names))
    )
    space = replace(space, pixels=pixels, images=images)
    if num_classes is not None and (heads or not (pixels or images)):
        return replace(space, num_classes=num_classes, source="NanGuardHook's num_classes")
    if not heads or hasattr(model, "language_model"):  # there, labels are positions in a prompt
        return space
    counts = list(_counts(heads)) or list(_counts(_heads(config, "model")))
    count, source = min(counts) if counts else (len(names) or None, "the length of the class list")
    return replace(space, num_classes=count, source=source)


def configured_label_space(
    config: Config, names: tuple[str, ...], num_classes: int | None, ignore_labels: Collection[int]
) -> LabelSpace:
    """The same before a model or a dataset is built."""
    if "language_model" in config:
        return LabelSpace(num_classes, names=names, ignored=frozenset(ignore_labels))
    dataset = SimpleNamespace(CLASSES=names)
    return find_label_space(config, config, dataset, num_classes, ignore_labels)


def configured_hook(config: Config) -> Mapping[str, Any]:
    """Return the options that a config gives NanGuardHook, with its type; empty if it has none."""
    hooks = (node for _, node in walk([config.get("custom_hooks"), config.get("default_hooks")]))
    return next((node for node in hooks if type_name(node) == "NanGuardHook"), {})


def head_counts(model: object) -> dict[str, int]:
    """Return the class count of each head that is trained on the instances' labels."""
    heads = list(_heads(model, "model"))
    things = {
        f"{path}.num_things_classes": _get(head, "num_things_classes") for path, head in heads
    }
    things = {path: count for path, count in things.items() if isinstance(count, int)}
    return things or {path: count for count, path in _counts(heads)}


def class_counts(config: Config) -> dict[str, int]:
    """Return those, and every other count in a model's config that must equal them."""
    nodes = [(path, node) for path, node in walk(config, "model") if _FOLLOWS_HEADS.search(path)]
    if not list(_heads(config, "model")):
        return {}
    counts = {**head_counts(config), **{path: count for count, path in _counts(nodes)}}
    things = ((path, n) for path, key, n in entries(config, "model") if key == "num_things_classes")
    return {**counts, **dict(things)}


def heads_of(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {
        name: module
        for name, module in model.named_modules()
        if any(base.__name__.endswith("Head") for base in type(module).__mro__)
    }


def class_names(dataset: object) -> tuple[str, ...]:
    metainfo = getattr(dataset, "metainfo", None) or {}
    if isinstance(metainfo, list):  # a concatenation whose parts differ, perhaps only in palette
        lists = {class_names(SimpleNamespace(metainfo=part)) for part in metainfo}
        return lists.pop() if len(lists) == 1 else ()
    classes = metainfo.get("classes", getattr(dataset, "CLASSES", None))
    classes = [classes] if isinstance(classes, str) else classes
    return () if classes is None else tuple(map(str, classes))


def class_list(model: torch.nn.Module, dataset: object, by_file: bool) -> ClassList:
    """Return the labels that a dataset can be evaluated on.

    ``by_file`` says that the metric knows only the classes that the annotation file has.
    """
    if hasattr(model, "language_model"):
        return ClassList()
    names = class_names(dataset)
    return ClassList(names, len(getattr(dataset, "cat_ids", names) if by_file else names))


def _pixel_range(model: object, names: tuple[str, ...]) -> HeadRange | None:
    """Of MMSegmentation's heads, and of the semantic head of HTC and of panoptic models."""
    ranges = []
    for path, head in (*_parts(model, "decode_head"), *_parts(model, "auxiliary_head")):
        count, channels = _get(head, "num_classes"), _get(head, "out_channels")
        # STDCHead turns a mask into its edges. A head of points has no out_channels.
        if isinstance(count, int) and channels and type(head).__name__ != "STDCHead":
            source = setting = f"{path}.num_classes"
            losses = [loss for _, loss in _parts(head, "loss_decode")]
            if channels == 1 and any(_get(loss, "use_sigmoid") for loss in losses):
                count, source = 2, f"the class count of {path}, with its one channel,"
            elif channels == 1:
                count, source = 1, f"{path}.out_channels"
            ignore = _get(head, "ignore_index")
            ranges.append(HeadRange(count, source, (setting,), ignore, names=names))
    in_roi_head = _parts(_get(model, "roi_head"), "semantic_head", "model.roi_head")
    for path, head in (*_parts(model, "semantic_head"), *in_roi_head):
        count, source = _get(head, "num_classes"), f"{path}.num_classes"
        settings: tuple[str, ...] = (source,)
        things, stuff = _get(head, "num_things_classes"), _get(head, "num_stuff_classes")
        if isinstance(things, int) and isinstance(stuff, int):
            count, settings = things + stuff, ()
            source = f"{path}.num_things_classes + num_stuff_classes"
        ignore = _get(_get(head, "loss_seg") or _get(head, "criterion"), "ignore_index")
        if isinstance(count, int):
            ranges.append(HeadRange(count, source, settings, ignore))
    if not ranges:
        return None
    ignores = {item.ignore_index for item in ranges}
    return replace(
        min(ranges, key=lambda item: item.count),
        settings=tuple(setting for item in ranges for setting in item.settings),
        ignore_index=ignores.pop() if len(ignores) == 1 else None,
    )


def _image_range(model: object, names: tuple[str, ...]) -> HeadRange | None:
    count, source = _get(_get(model, "head"), "num_classes"), "model.head.num_classes"
    return HeadRange(count, source, (source,), names=names) if isinstance(count, int) else None


def _with_options(found: HeadRange, count: int | None, ignored: Collection[int]) -> HeadRange:
    if count is not None:
        found = replace(found, count=count, source="NanGuardHook's num_classes", settings=())
    return replace(found, ignored=frozenset(ignored))


def _parts(owner: object, name: str, path: str = "model") -> list[tuple[str, object]]:
    """Return an attribute that is one module or a list of them."""
    part = _get(owner, name)
    if isinstance(part, (list, tuple, torch.nn.ModuleList)):
        return [(f"{path}.{name}[{stage}]", item) for stage, item in enumerate(part)]
    return [] if part is None else [(f"{path}.{name}", part)]


def _heads(owner: object, path: str) -> Iterator[tuple[str, object]]:
    """Walk a model or its config alike."""
    for name in _HOLDERS:
        holder = _get(owner, name)
        if holder is not None:
            yield from _heads(holder, f"{path}.{name}")
    for name in _HEADS:
        head = _get(owner, name)
        if isinstance(head, (list, tuple, torch.nn.ModuleList)):
            yield from ((f"{path}.{name}[{stage}]", item) for stage, item in enumerate(head))
        elif head is not None and not _is_rpn(head):
            yield f"{path}.{name}", head


def _counts(heads: Iterable[tuple[str, object]]) -> Iterator[tuple[int, str]]:
    for path, head in heads:
        count = _get(head, "num_classes")
        if isinstance(count, (list, tuple)):  # CenterHead has a count for each task
            count = sum(count)
        if isinstance(count, int) and count > 0 and not _is_agnostic(head):
            yield count, f"{path}.num_classes"


def _ignore_indices(heads: list[tuple[str, object]]) -> set[int]:
    """Return the ``ignore_index`` of the classification losses, if all have the same."""
    losses = (_get(head, "loss_cls") for _, head in heads)
    indices = {_get(loss, "ignore_index") for loss in losses if loss is not None}
    return {index for index in indices if index is not None} if len(indices) == 1 else set()


def _is_agnostic(head: object) -> bool:
    kind = type_name(head) if isinstance(head, Mapping) else type(head).__name__
    return bool(_get(head, "class_agnostic")) or kind == "PointRCNNBboxHead"


def _is_rpn(head: object) -> bool:
    if isinstance(head, Mapping):
        return "RPN" in type_name(head)
    return any("RPN" in base.__name__ for base in type(head).__mro__)


def _get(owner: object, name: str) -> Any:
    return owner.get(name) if isinstance(owner, Mapping) else getattr(owner, name, None)


def class_changes(
    model: object, counts: Iterable[str], classes: int, stuff: int = 0
) -> dict[str, Any]:
    """Return the changes that set the ``counts``, which are key paths, to a number of classes."""
    changes: dict[str, Any] = dict.fromkeys(counts, classes)
    for path, key, value in entries(model, "model"):
        if key == "num_stuff_classes" and path.replace("stuff", "things") in changes:
            if value != stuff:
                changes[path] = stuff
        elif key == "class_weight" and isinstance(value, (list, tuple)) and "rpn" not in path:
            weights = [value[0]] * (classes + stuff) + [value[-1]]
            if len(value) != len(weights):
                changes[path] = weights
    return changes


def label_name(names: Sequence[str], label: int) -> str:
    return repr(names[label]) if 0 <= label < len(names) else f"label {label}"
