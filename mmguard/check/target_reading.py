"""Read a split's semantic masks or image labels as the run would, for as long as is reasonable."""

from __future__ import annotations

import copy
import time
from functools import partial
from typing import Any, Callable, NamedTuple, Optional

import numpy as np
import torch

from mmguard.check import pipelines
from mmguard.check.project import Project, cached
from mmguard.diagnosis.isolation import replaying
from mmguard.findings import quote
from mmguard.integrations.mmdet import sources
from mmguard.integrations.mmdet.datasets import leaves_of, mask_file_of, mixes_images, parts_of
from mmguard.integrations.mmdet.pipeline import file_of
from mmguard.targets.image_targets import has_colours, is_jpeg

MASKS, LABELS = "semantic_mask", "labels"  # the fields of a Sample
_SECONDS = 15
_MOST, _ENOUGH_WITHOUT = 200_000, 24  # samples; and those to read if none has such a target
_OF_OTHER_TASKS = "mmseg", "mmpretrain"


class SeenTarget(NamedTuple):
    """One mask, or one image's labels.

    Attributes:
        error: What its loader raised, if it did.
        is_jpeg: Whether the file is one, and no code of the user's may clean it.
        lost_zero: Whether ``reduce_zero_label`` has been applied.
    """

    file: str
    values: frozenset[int] = frozenset()
    error: str = ""
    is_jpeg: bool = False
    has_colours: bool = False
    lost_zero: bool = False


Reader = Callable[[int], Optional[SeenTarget]]  # None for a sample that has no such target


@cached
def read_targets(project: Project, split: str, kind: str) -> list[SeenTarget]:
    dataset = project.dataset(split)
    leaves = list({id(leaf): leaf for leaf in leaves_of(dataset)}.values())
    is_stock = has_stock_parts(dataset)
    quick = [_quick_reader(leaf, kind) if is_stock else None for leaf in leaves]
    parts = [(reader, len(leaf)) for reader, leaf in zip(quick, leaves) if reader]
    if len(parts) < len(leaves):
        twin = pipelines.wrapped_copy(dataset, lambda transform: transform)
        parts = [(_pipeline_reader(project, split, twin, kind, is_stock), len(dataset))]
    seen: list[SeenTarget] = []
    seconds = _SECONDS / len(parts)
    with replaying(None, torch.device("cpu")):
        for read, length in parts:
            deadline = time.monotonic() + seconds
            for done, index in enumerate(pipelines.spread(length, _MOST), 1):
                found = read(index)
                seen += [found] if found else []
                if done % 64 == 0:
                    project.progress(f"Reading the {split} targets", done, min(length, _MOST))
                if (done >= _ENOUGH_WITHOUT and not seen) or time.monotonic() > deadline:
                    break
    if seen:
        what, total = "masks" if kind == MASKS else "labels", sum(length for _, length in parts)
        project.note(f"Read the {what} of {len(seen):,} of {total:,} {split} samples.")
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


def _read_label(dataset: Any, index: int) -> SeenTarget | None:
    record = dataset.get_data_info(index)
    labels = np.asarray(record.get("gt_label"))
    if labels.dtype.kind not in "iu" or "gt_score" in record:
        return None
    return SeenTarget(file_of(record) or f"sample {index}", frozenset(labels.ravel().tolist()))


def _read_mask(dataset: Any, loader: Any, index: int) -> SeenTarget | None:
    record = {"seg_fields": [], **dataset.get_data_info(index)}
    if not record.get("seg_map_path"):
        return None
    file = str(record["seg_map_path"])
    try:
        loader._load_seg_map(record)
    except Exception as error:
        return SeenTarget(file, error=quote(error))
    seen = describe_target(file, record["gt_seg_map"], is_jpeg(file))
    return seen._replace(lost_zero=bool(getattr(loader, "reduce_zero_label", False)))


def _pipeline_reader(
    project: Project, split: str, dataset: Any, kind: str, is_stock: bool
) -> Reader:
    mixed, is_bare = mixes_images(dataset), leaves_of(dataset) == [dataset]

    def read(index: int) -> SeenTarget | None:
        try:
            batch = project.collate(split, [pipelines.seeded_sample(dataset, index)])
            sample = project.framework.read_batch(batch)[0]
        except Exception:  # the dry run reports that
            return None
        target = getattr(sample, kind)
        if target is None or target.values.dtype.kind not in "iu":
            return None
        file = target.file
        if kind == MASKS and is_bare and not file:
            image, mask = mask_file_of(dataset, index)
            file = mask if image == sample.file else None
        name = file or sample.name
        name = f"a sample mixed around {name}" if mixed else name
        return describe_target(name, target.values, is_stock and is_jpeg(file))

    return read


def describe_target(file: str, values: np.ndarray, jpeg: bool) -> SeenTarget:
    flat = values.ravel()  # a mask is long runs of one value, which need no sorting
    starts = np.concatenate([flat[:1], flat[1:][flat[1:] != flat[:-1]]])
    found = frozenset(map(int, np.unique(starts)))
    return SeenTarget(file, found, is_jpeg=jpeg, has_colours=has_colours(values.shape))
