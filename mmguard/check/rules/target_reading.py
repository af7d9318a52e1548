"""Read a split's semantic masks or image labels as the run would, for as long as is reasonable."""

from __future__ import annotations

import copy
import time
from contextlib import suppress
from functools import partial
from typing import Any, Callable, Iterator, Optional

import numpy as np
import torch

from mmguard.check import pipelines
from mmguard.check.project import Failure, Rehearsal, Skipped
from mmguard.check.rules import image_targets as rules
from mmguard.check.rules.image_targets import Seen
from mmguard.diagnosis.checker import OpChecker
from mmguard.diagnosis.isolation import replaying, sandbox
from mmguard.findings import Finding, Severity, quote
from mmguard.integrations.mmdet import sources
from mmguard.integrations.mmdet.classes import configured_hook, find_label_space
from mmguard.integrations.mmdet.datasets import leaves_of, mask_file_of, mixes_images, parts_of
from mmguard.integrations.mmdet.pipeline import file_of
from mmguard.targets.image_targets import WHITE, has_colours, is_jpeg

MASKS, LABELS = "semantic_mask", "labels"  # the fields of a Sample
_MOST_TRIED = 4  # stray values. A model that takes so many is held to take any.
_SECONDS = 15
_MOST, _ENOUGH_WITHOUT = 200_000, 24  # samples; and those to read if none has such a target
_OF_OTHER_TASKS = "mmseg", "mmpretrain"

Reader = Callable[[int], Optional[Seen]]  # None for a sample that has no such target


def check_image_targets(rehearsal: Rehearsal, split: str) -> Iterator[Finding]:
    try:
        dataset, model = rehearsal.dataset(split), rehearsal.adapter().model
    except (Failure, Skipped):  # which has been told
        return
    hook = configured_hook(rehearsal.config)
    options = hook.get("num_classes"), hook.get("ignore_labels", ())
    space = find_label_space(model, rehearsal.model, leaves_of(dataset)[0], *options)
    head, kind = (space.pixels, MASKS) if space.pixels else (space.images, LABELS)
    trains, is_mask = split == "train", kind == MASKS
    # Evaluated labels need not be the head's, as in retrieval. A detector is scored on objects.
    if not head or not (trains or (is_mask and head.names)):
        return
    owner = rehearsal.original or rehearsal
    seen = owner.once((kind, split), partial(_read_all, owner, split, kind))
    if is_mask:
        yield from _of(split, rules.check_mask_files(seen, head, trains))
    yield from _of(split, rules.check_loading(seen, trains))
    stray = sorted(value for value in rules.values_of(seen) if not head.accepts(value))
    if not trains:  # the metric goes by the class list
        bad = [value for value in stray if value != WHITE and not 0 <= value < len(head.names)]
        yield from _of(split, rules.check_values(seen, head, bad, is_mask, Severity.WARNING))
    elif stray:
        bad = _refused(rehearsal, kind, stray)
        harm = None if bad else Severity.NOTE
        yield from _of(split, rules.check_values(seen, head, bad or stray, is_mask, harm))


def _of(split: str, problems: Iterator[Finding]) -> Iterator[Finding]:
    return (item.at(splits=(split,)) for item in problems)


def _refused(rehearsal: Rehearsal, kind: str, stray: list[int]) -> list[int]:
    """Try them on the model. Where it cannot run here, all of them count."""
    dataset, adapter = rehearsal.dataset("train"), rehearsal.adapter()
    samples: list[Any] = []
    for index in pipelines.spread(len(dataset), 8):
        with suppress(Exception):
            samples += [pipelines.seeded_sample(dataset, index)] if len(samples) < 2 else []
    if not samples:
        return stray
    adapter.model.train()
    batch = rehearsal.setup.collate(rehearsal.config, "train", samples)
    for number, value in enumerate(stray[:_MOST_TRIED]):
        if not _takes(adapter, copy.deepcopy(batch), kind, value):
            return stray[number:]
    return []


def _takes(adapter: Any, batch: Any, kind: str, value: int) -> bool:
    """The value fills half of a mask, as a head that scales masks down may miss a few pixels."""
    found = (getattr(sample, kind) for sample in adapter.read_batch(batch))
    for number, target in enumerate(item for item in found if item and item.values.size):
        values = np.zeros(target.values.shape, target.values.dtype)
        values.flat[: (values.size + 1) // 2] = 0 if number else value
        target.assign(values)
    try:
        with sandbox(adapter, None) as twin, torch.no_grad(), OpChecker(twin.model):
            twin.losses(batch)
    except Exception:  # the checker's, or the model's own
        return False
    return True


def _read_all(rehearsal: Rehearsal, split: str, kind: str) -> list[Seen]:
    dataset = rehearsal.dataset(split)
    leaves = list({id(leaf): leaf for leaf in leaves_of(dataset)}.values())
    is_stock = has_stock_parts(dataset)
    quick = [_quick_reader(leaf, kind) if is_stock else None for leaf in leaves]
    parts = [(reader, len(leaf)) for reader, leaf in zip(quick, leaves) if reader]
    if len(parts) < len(leaves):
        twin = pipelines.wrapped_copy(dataset, lambda transform: transform)
        parts = [(_pipeline_reader(rehearsal, split, twin, kind, is_stock), len(dataset))]
    seen: list[Seen] = []
    seconds = _SECONDS / len(parts)
    with replaying(None, torch.device("cpu")):
        for read, length in parts:
            deadline = time.monotonic() + seconds
            for done, index in enumerate(pipelines.spread(length, _MOST), 1):
                found = read(index)
                seen += [found] if found else []
                if done % 64 == 0:
                    rehearsal.progress(f"Reading the {split} targets", done, min(length, _MOST))
                if (done >= _ENOUGH_WITHOUT and not seen) or time.monotonic() > deadline:
                    break
    if seen:
        what, total = "masks" if kind == MASKS else "labels", sum(length for _, length in parts)
        rehearsal.steps.append(f"Read the {what} of {len(seen):,} of {total:,} {split} samples.")
    return seen


def has_stock_parts(dataset: Any) -> bool:
    return all(map(_is_stock, parts_of(dataset)))


def _is_stock(part: Any) -> bool:
    package = type(part).__module__.partition(".")[0]
    is_plain = isinstance(part, (list, tuple))
    return is_plain or sources.is_stock(type(part)) or package in _OF_OTHER_TASKS


def _quick_reader(dataset: Any, kind: str) -> Reader | None:
    """No stock transform changes a class once it is loaded, so the image can stay unread."""
    if not hasattr(dataset, "get_data_info"):
        return None
    if kind == LABELS:
        return partial(_read_label, dataset)
    steps = getattr(getattr(dataset, "pipeline", None), "transforms", ())
    loaders = (step for step in steps if type(step).__name__ == "LoadAnnotations")
    loader = next((step for step in loaders if getattr(step, "with_seg", False)), None)
    return loader and partial(_read_mask, dataset, copy.deepcopy(loader))


def _read_label(dataset: Any, index: int) -> Seen | None:
    record = dataset.get_data_info(index)
    labels = np.asarray(record.get("gt_label"))
    if labels.dtype.kind not in "iu" or "gt_score" in record:
        return None
    return Seen(file_of(record) or f"sample {index}", frozenset(labels.ravel().tolist()))


def _read_mask(dataset: Any, loader: Any, index: int) -> Seen | None:
    record = {"seg_fields": [], **dataset.get_data_info(index)}
    if not record.get("seg_map_path"):
        return None
    file = str(record["seg_map_path"])
    try:
        loader._load_seg_map(record)
    except Exception as error:
        return Seen(file, error=quote(error))
    seen = describe_target(file, record["gt_seg_map"], is_jpeg(file))
    return seen._replace(lost_zero=bool(getattr(loader, "reduce_zero_label", False)))


def _pipeline_reader(
    rehearsal: Rehearsal, split: str, dataset: Any, kind: str, is_stock: bool
) -> Reader:
    mixed, is_bare = mixes_images(dataset), leaves_of(dataset) == [dataset]

    def read(index: int) -> Seen | None:
        try:
            batch = pipelines.batch_of(rehearsal, split, pipelines.seeded_sample(dataset, index))
            sample = rehearsal.setup.read_batch(batch)[0]
        except Exception:  # the dry run reports that
            return None
        target = getattr(sample, kind)
        if target is None or target.values.dtype.kind not in "iu":
            return None
        file = target.file
        if kind == MASKS and is_bare and not file:
            image, mask = mask_file_of(dataset, index)
            file = mask if image == sample.file else None
        name = f"{'a sample mixed around ' * mixed}{file or sample.name}"
        return describe_target(name, target.values, is_stock and is_jpeg(file))

    return read


def describe_target(file: str, values: np.ndarray, jpeg: bool) -> Seen:
    flat = values.ravel()  # a mask is long runs of one value, which need no sorting
    starts = np.concatenate([flat[:1], flat[1:][flat[1:] != flat[:-1]]])
    found = frozenset(map(int, np.unique(starts)))
    return Seen(file, found, is_jpeg=jpeg, has_colours=has_colours(values.shape))
