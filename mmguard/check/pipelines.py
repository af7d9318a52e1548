"""Draw samples through a copy of a dataset's pipeline, and watch each transform.

To see where a pipeline puts the pixels, the same samples are drawn twice more with the same random
numbers: on a blank image, and on one with marks painted on. Only the marks differ.
"""

from __future__ import annotations

import copy
import itertools
import random
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import torch

from mmguard.check.project import Rehearsal, Skipped
from mmguard.config.tree import type_name, value_at, walk
from mmguard.diagnosis.isolation import replaying
from mmguard.integrations.mmdet.datasets import copy_of, leaves_of
from mmguard.patches import Patches
from mmguard.targets.samples import as_array

_IMAGES, _PAINTED, _RETRIES = 24, 12, 100
_SECONDS = 10  # after which no further sample is drawn
BLANK, MARK = (40, 80, 130), (220, 170, 100)

# Gives the boxes to paint, from the record of an image and its width and height.
Marks = Callable[[Any, int, int], Sequence[Sequence[float]]]


@dataclass
class Draw:
    """``image`` has its channels first. ``boxes`` is None where the sample has no plain ones."""

    index: int
    sample: Any
    image: np.ndarray
    boxes: np.ndarray | None


@dataclass
class Effect:
    """What one kind of transform did in all draws. Boxes under 2 pixels are not counted."""

    boxes_in: int = 0
    boxes_out: int = 0
    changes_image: bool = False
    moves_boxes: bool = False
    precedes_boxes: bool = False


@dataclass
class Drawn:
    """``files`` has images as they were loaded, and ``load`` loads the first again."""

    draws: list[Draw] = field(default_factory=list)
    effects: dict[str, Effect] = field(default_factory=lambda: defaultdict(Effect))
    files: list[np.ndarray] = field(default_factory=list)
    loader: Any = None
    record: Any = None


def spread(length: int, count: int) -> list[int]:
    """Choose indices from all over a dataset, in an order of which every beginning is fair."""
    indices = np.unique(np.linspace(0, length - 1, min(count, length)).round().astype(int)).tolist()
    return indices[:1] + random.Random(0).sample(indices[1:], len(indices[1:]))


def drawn(rehearsal: Rehearsal, split: str) -> Drawn:
    def make() -> Drawn:
        found = draw(rehearsal, split, spread(len(pool_of(rehearsal, split)), _IMAGES))
        if not found.draws:
            raise Skipped(f"no image comes through the {split} pipeline")
        return found

    return rehearsal.once(("drawn", split), make)


def painted(
    rehearsal: Rehearsal, split: str, marks: Marks, blends: bool = True
) -> list[tuple[Draw, Draw]]:
    """Return some of the ``drawn`` samples on a blank image, and with the marks.

    Without ``blends``, MixUp is left out, which would dilute the colours.
    """

    def make() -> list[tuple[Draw, Draw]]:
        indices = [item.index for item in drawn(rehearsal, split).draws[:_PAINTED]]
        blank = draw(rehearsal, split, indices, lambda *_: (), blends).draws
        marked = draw(rehearsal, split, [item.index for item in blank], marks, blends).draws
        return [
            (one, other)
            for one, other in zip(blank, marked)
            if (one.index, one.image.shape) == (other.index, other.image.shape)
        ]

    return rehearsal.once(("painted", split, blends), make)


def footprint(blank: Draw, marked: Draw, share: float) -> np.ndarray:
    """Return where the marks went: the pixels that differ by this share of the most."""
    change = np.abs(marked.image.astype(np.float32) - blank.image).max(0)
    change = np.abs(change - np.percentile(change[::8, ::8], 1))  # as after an auto-contrast
    return change > share * change.max()


def draw(
    rehearsal: Rehearsal,
    split: str,
    indices: Sequence[int],
    marks: Marks | None = None,
    blends: bool = True,
) -> Drawn:
    """A sample that fails is left out. The dry run reports that."""
    found, setup = Drawn(), rehearsal.setup
    watched = partial(_Watched, found=found, marks=marks, blends=blends)
    dataset = wrapped_copy(pool_of(rehearsal, split), watched)
    deadline = time.monotonic() + _SECONDS
    with replaying(None, torch.device("cpu")):
        for done, index in enumerate(indices):
            if time.monotonic() > deadline:
                break
            rehearsal.progress(f"Drawing {split} samples", done, len(indices))
            with suppress(Exception):
                sample = seeded_sample(dataset, index)
                (view,) = setup.read_batch(batch_of(rehearsal, split, sample))
                (image,), boxes = view.images, view.instances and view.instances[0].boxes
                is_plain = isinstance(boxes, np.ndarray) and boxes.shape[1:] == (4,)
                if image.dim() == 3:
                    found.draws.append(
                        Draw(index, sample, as_array(image), boxes if is_plain else None)
                    )
    return found


def wrapped_copy(dataset: Any, wrap: Callable[[Any], Any]) -> Any:
    """Return a twin whose pipelines hold what ``wrap`` makes of a copy of each transform."""
    return copy_of(dataset, lambda part, _: _watch(part, wrap))


def seeded_sample(dataset: Any, index: int) -> Any:
    """The same index gets the same random numbers."""
    for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seed(index)
    with impatient(dataset):
        return dataset[index]


def batch_of(rehearsal: Rehearsal, split: str, sample: Any) -> Any:
    return rehearsal.setup.collate(rehearsal.config, split, [copy.deepcopy(sample)])


def pool_of(rehearsal: Rehearsal, split: str) -> Any:
    dataset = rehearsal.dataset(split)
    return dataset if split == "train" else rehearsal.setup.Scorer.scored_part(dataset)


def impatient(dataset: Any) -> Patches:
    """Where a pipeline leaves nothing, datasets draw another sample: on 2.x, for ever."""
    draws = itertools.count(1)

    def another(stock: Callable[..., int], *args: Any) -> int:
        if next(draws) > _RETRIES:
            raise ValueError(f"its pipeline left nothing of {_RETRIES} samples in a row")
        return stock(*args)

    patches = Patches()
    for part in leaves_of(dataset):
        if hasattr(part, "_rand_another"):
            patches.wrap(part, "_rand_another", another)
    return patches


def steps_named(rehearsal: Rehearsal, split: str, name: str) -> Iterator[tuple[str, Any]]:
    """Return the key path and the settings of each transform of this kind."""
    key = rehearsal.key_of(split)
    nodes = walk(value_at(rehearsal.config, key), key)
    return ((path, node) for path, node in nodes if type_name(node) == name and path[-1] == "]")


def without_step(rehearsal: Rehearsal, path: str) -> tuple[str, list[Any], Any]:
    """Return the key path of a transform's list, the rest of that, and the transform."""
    holder, _, index = path[:-1].rpartition("[")
    steps = list(value_at(rehearsal.config, holder))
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
        record, image, boxes = dict(given), given.get("img"), _boxes(given)
        result = self._transform(given)
        after = result if isinstance(result, dict) else {}
        if image is None and isinstance(after.get("img"), np.ndarray):
            self._load(record, after)
        elif isinstance(after.get("img"), np.ndarray) or result is None:
            effect, left = self._found.effects[type(self._transform).__name__], _boxes(after)
            is_new = result is not None and after["img"] is not image
            effect.changes_image |= is_new
            effect.precedes_boxes |= is_new and boxes is None
            if boxes is not None and (left is not None or result is None):
                effect.boxes_in += _count(boxes)
                effect.boxes_out += 0 if left is None else _count(left)
                effect.moves_boxes |= left is not None and not np.array_equal(boxes, left)
        return result

    def _load(self, record: Any, result: dict[str, Any]) -> None:
        image, found = result["img"], self._found
        if found.loader is None:
            found.loader, found.record = self._transform, record
        step = max(1, max(image.shape[:2]) // 128)
        found.files.append(np.atleast_3d(image[::step, ::step]).transpose(2, 0, 1).copy())
        if self._marks:
            canvas = result["img"] = np.empty_like(image)
            canvas[:] = np.resize(BLANK, image.shape[2:])
            for box in self._marks(result, image.shape[1], image.shape[0]):
                left, top, right, bottom = (max(0, round(float(value))) for value in box)
                canvas[top:bottom, left:right] = np.resize(MARK, image.shape[2:])


def _boxes(results: Any) -> np.ndarray | None:
    boxes = results.get("gt_bboxes")
    boxes = getattr(boxes, "tensor", boxes)
    is_plain = isinstance(boxes, (np.ndarray, torch.Tensor)) and boxes.shape[1:] == (4,)
    return as_array(boxes).copy() if is_plain else None


def _count(boxes: np.ndarray) -> int:
    return int((boxes[:, 2:] - boxes[:, :2] >= 2).all(1).sum())
