"""Draw samples through a copy of a dataset's pipeline, and watch each transform.

To see where a pipeline puts the pixels, the same samples are drawn twice more with the same random
numbers: on a blank image, and on one with marks painted on. Only the marks differ.
"""

from __future__ import annotations

import copy
import random
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Callable, Sequence

import numpy as np
import torch

from mmguard.check.measures import Effect, Measure, is_image, masks_leave_boxes, pixel_grid
from mmguard.check.project import Project, cached
from mmguard.config.tree import type_name, value_at, walk
from mmguard.diagnosis.isolation import replaying
from mmguard.integrations.mmdet.built_datasets import impatient
from mmguard.integrations.mmdet.datasets import copy_of
from mmguard.integrations.mmdet.framework import Skipped
from mmguard.integrations.mmdet.pipeline import file_of
from mmguard.targets.samples import as_array

_IMAGES, _PAINTED = 24, 12
_SECONDS = 10  # after which no further sample is drawn
BLANK, MARK = (40, 80, 130), (220, 170, 100)

# Gives the boxes to paint, from the record of an image and its width and height.
Marks = Callable[[Any, int, int], Sequence[Sequence[float]]]


@dataclass
class Draw:
    """``image`` has its channels first. ``boxes`` is None where the sample has no plain ones.

    ``masks_parted_by`` is the transform since which the masks are outside their boxes, if any.
    """

    index: int
    sample: Any
    image: np.ndarray
    boxes: np.ndarray | None
    masks_parted_by: str = ""


@dataclass
class Drawn:
    """What the draws from one pipeline have shown.

    Attributes:
        files: Grids of the images as they were loaded, with their ``paths`` and ``areas``.
        loader: It loaded the first from ``record``.
        seconds: The CPU time of each kind of transform.
        masks_parted_by: That of the sample that is being drawn.
        emptied_by: The transform that was called last, if it returned None.
    """

    draws: list[Draw] = field(default_factory=list)
    effects: dict[str, Effect] = field(default_factory=lambda: defaultdict(Effect))
    files: list[np.ndarray] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    areas: list[int] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    masks_parted_by: str = ""
    emptied_by: Any = None
    loader: Any = None
    record: Any = None


def spread(length: int, count: int) -> list[int]:
    """Choose indices from all over a dataset, in an order of which every beginning is fair."""
    indices = np.unique(np.linspace(0, length - 1, min(count, length)).round().astype(int)).tolist()
    return indices[:1] + random.Random(0).sample(indices[1:], len(indices[1:]))


@cached
def drawn(project: Project, split: str) -> Drawn:
    found = draw(project, split, spread(len(project.sample_pool(split)), _IMAGES))
    if not found.draws:
        raise Skipped(f"no image comes through the {split} pipeline")
    return found


@cached
def painted(project: Project, split: str, blends: bool) -> list[tuple[Draw, Draw]]:
    """Return some of the ``drawn`` samples on a blank image, and with marks.

    In training the marks are the annotated boxes. Without ``blends``, MixUp is left out, which
    would dilute the colours.
    """
    marks = _annotated_boxes if split == "train" else _corner_marks
    indices = [item.index for item in drawn(project, split).draws[:_PAINTED]]
    blank = draw(project, split, indices, lambda *_: (), blends).draws
    marked = draw(project, split, [item.index for item in blank], marks, blends).draws
    pairs = zip(blank, marked)
    return [(a, b) for a, b in pairs if (a.index, a.image.shape) == (b.index, b.image.shape)]


def _annotated_boxes(record: Any, width: int, height: int) -> Any:
    if "instances" in record:
        return [item["bbox"] for item in record["instances"] if not item.get("ignore_flag")]
    return record["ann_info"]["bboxes"]


def _corner_marks(record: Any, width: int, height: int) -> Any:
    """An L around the centre, whose missing corner shows a flip."""
    return np.array([[0.5, 0.3, 0.7, 0.7], [0.3, 0.5, 0.7, 0.7]]) * ([width, height] * 2)


def footprint(blank: Draw, marked: Draw, share: float) -> np.ndarray:
    """Return where the marks went: the pixels that differ by this share of the most."""
    change = np.abs(marked.image.astype(np.float32) - blank.image).max(0)
    change = np.abs(change - np.percentile(change[::8, ::8], 1))  # as after an auto-contrast
    return change > share * change.max()


def draw(
    project: Project,
    split: str,
    indices: Sequence[int],
    marks: Marks | None = None,
    blends: bool = True,
) -> Drawn:
    """A sample that fails is left out. The dry run reports that."""
    found = Drawn()
    watched = partial(_Watched, found=found, marks=marks, blends=blends)
    dataset = wrapped_copy(project.sample_pool(split), watched)
    deadline = time.monotonic() + _SECONDS
    with replaying(None, torch.device("cpu")):
        for done, index in enumerate(indices):
            if time.monotonic() > deadline:
                break
            project.progress(f"Drawing {split} samples", done, len(indices))
            found.masks_parted_by = ""
            with suppress(Exception):
                sample = seeded_sample(dataset, index)
                (view,) = project.framework.read_batch(project.collate(split, [sample]))
                (image,), boxes = view.images, view.instances[0].boxes if view.instances else None
                is_plain = boxes is not None and boxes.shape[1:] == (4,)
                if image.dim() == 3:
                    plain, parted_by = boxes if is_plain else None, found.masks_parted_by
                    found.draws.append(Draw(index, sample, as_array(image), plain, parted_by))
    return found


def wrapped_copy(dataset: Any, wrap: Callable[[Any], Any]) -> Any:
    """Return a twin whose pipelines hold what ``wrap`` makes of a copy of each transform."""
    return copy_of(dataset, lambda part, _: _watch(part, wrap))


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def seeded_sample(dataset: Any, index: int) -> Any:
    """The same index gets the same random numbers."""
    seed_all(index)
    with impatient(dataset):
        return dataset[index]


def steps_named(project: Project, split: str, name: str) -> list[str]:
    """Return the key path of each transform of this kind."""
    key = project.key_of(split)
    nodes = walk(value_at(project.config, key), key)
    return [path for path, node in nodes if type_name(node) == name and path[-1] == "]"]


def without_step(project: Project, path: str) -> tuple[str, list[Any], Any]:
    """Return the key path of a transform's list, the rest of that, and the transform."""
    holder, _, index = path[:-1].rpartition("[")
    steps = list(value_at(project.config, holder))
    step = steps.pop(int(index))
    return holder, steps, step


def _watch(part: Any, watched: Callable[[Any], Any]) -> None:
    def wrap(node: Any) -> Any:
        if isinstance(node, (list, tuple)):
            return list(map(wrap, node))
        for name in ("pre_transform", "transforms"):
            inner = getattr(node, name, None)
            if callable(inner) or (isinstance(inner, list) and all(map(callable, inner))):
                setattr(node, name, wrap(inner))
                if name == "transforms":
                    return node
        return watched(node)

    if "pipeline" in vars(part):
        part.pipeline = wrap(copy.deepcopy(part.pipeline))


class _Watched:
    """A transform that notes what it does, and paints over an image that it has loaded."""

    def __init__(self, transform: Any, found: Drawn, marks: Marks | None, blends: bool) -> None:
        self._transform, self._found, self._marks = transform, found, marks
        self._is_off = not blends and "mixup" in type(transform).__name__.lower()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_transform"), name)

    def __call__(self, given: Any) -> Any:
        if self._is_off:
            return given
        record, before, found = dict(given), Measure.of(given), self._found
        name, began = type(self._transform).__name__, time.process_time()
        found.emptied_by = None
        result = self._transform(given)
        found.seconds[name] += time.process_time() - began
        if result is None:
            found.effects[name].add(before, None)
            found.emptied_by = self._transform
        elif isinstance(result, dict) and is_image(result.get("img")):
            if before.image is None:
                self._load(record, result)
                return result
            after = Measure.of(result)
            found.effects[name].add(before, after)
            are_apart = None if self._marks else masks_leave_boxes(result, after)
            if are_apart is not None:
                found.masks_parted_by = (found.masks_parted_by or name) if are_apart else ""
        return result

    def _load(self, record: Any, result: dict[str, Any]) -> None:
        image, found = result["img"], self._found
        if found.loader is None:
            found.loader, found.record = self._transform, record
        found.files.append(pixel_grid(image).copy())
        found.areas.append(image.shape[0] * image.shape[1])
        found.paths.append(file_of(record) or "")
        if self._marks:
            canvas = result["img"] = np.empty_like(image)
            canvas[:] = np.resize(BLANK, image.shape[2:])
            for box in self._marks(result, image.shape[1], image.shape[0]):
                left, top, right, bottom = (max(0, round(float(value))) for value in box)
                canvas[top:bottom, left:right] = np.resize(MARK, image.shape[2:])
