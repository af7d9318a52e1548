"""Compare what the network gets in a run's first validation with its first training batches."""

from __future__ import annotations

from typing import Any, Callable, ContextManager, Iterator, Sequence

import numpy as np
import torch

from mmguard.check.project import Rehearsal
from mmguard.check.rules.inputs import check_object_scale, check_spreads
from mmguard.check.rules.network_input import (
    as_in_training,
    backbone_of,
    box_sizes,
    pixel_grids,
    with_same_scale,
)
from mmguard.findings import Code, Finding, Fix, Severity
from mmguard.integrations.mmdet import sources
from mmguard.integrations.mmdet.datasets import parts_of
from mmguard.integrations.mmdet.true_boxes import true_boxes
from mmguard.patches import Patches
from mmguard.report.problems import problem
from mmguard.targets.boxes import BoxFormat
from mmguard.targets.samples import Sample

_LEAST_IMAGES = 10  # of training, to tell the usual size of its objects
_MOST_IMAGES = 500  # of a validation


class SplitWatch:
    """Keeps a few numbers for each image, and reads them from the device only in ``compare``."""

    def __init__(self, rehearsal: Rehearsal, optional: Callable[[], ContextManager[None]]) -> None:
        self._rehearsal, self._optional = rehearsal, optional
        self._spreads: dict[str, list[torch.Tensor]] = {"train": [], "val": []}
        self._trained_boxes: list[np.ndarray] = []
        self._zooms: dict[str, float] = {}  # by validated file

    def watch(self, patches: Patches, split: str) -> None:
        spreads, backbone = self._spreads[split], backbone_of(self._rehearsal.adapter().model)

        def forward(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with self._optional():
                grids = pixel_grids(args, _MOST_IMAGES - len(spreads))
                spreads.extend(grid.std((1, 2)).max() for grid in grids)
            return stock(*args, **kwargs)

        if backbone is not None:
            patches.wrap(backbone, "forward", forward)

    def see_training(self, samples: Sequence[Sample]) -> None:
        for instances in (item for sample in samples for item in sample.instances):
            if instances.boxes is not None and len(instances) and instances.form is BoxFormat.XYXY:
                self._trained_boxes.append(instances.boxes.astype(float))

    def see_validation(self, samples: Sequence[Sample]) -> None:
        for sample in samples:
            is_plain = sample.file and sample.images and len(self._zooms) < _MOST_IMAGES
            if is_plain and sample.loaded_size:
                (height, width), loaded = sample.images[0].shape[-2:], sample.loaded_size
                # Padding makes one of the two larger.
                self._zooms[str(sample.file)] = min(width / loaded[0], height / loaded[1])

    def compare(self, validated: Any) -> Iterator[Finding]:
        train, val = ([float(value) for value in self._spreads[s]] for s in ("train", "val"))
        yield from check_spreads(train, val, Fix(changes=as_in_training(self._rehearsal, "val")))
        if not (self._zooms and _tell_sizes(self._trained_boxes)):
            return
        if _moves_its_inputs(self._rehearsal.adapter().model):
            return
        boxes = [
            np.array(item.boxes, float) * self._zooms[item.file]
            for item in true_boxes(validated)
            if item.file in self._zooms and np.shape(item.boxes)[1:] == (4,)
        ]
        for found in check_object_scale(box_sizes(self._trained_boxes), box_sizes(boxes), "val"):
            yield with_same_scale(self._rehearsal, found, "val")


def check_channel_order(rehearsal: Rehearsal, validated: Any) -> Iterator[Finding]:
    """Other images cannot show this, but the settings of the transforms do."""
    train, val = parts_of(rehearsal.dataset("train")), parts_of(validated)
    unshared = {type(part) for part in train} ^ {type(part) for part in val}
    if all(kind in (list, tuple) or sources.is_stock(kind) for kind in unshared):
        one, other = _channel_order(train), _channel_order(val)
        if one != other:
            yield problem(
                Severity.WARNING,
                Code.INPUT_MISMATCH,
                "the same image reaches the network with other values in val than in training",
                f"The settings of the pipelines give {one} in training, and {other} in val.",
                fix="Give to_rgb and channel_order the same values in every pipeline.",
                fixes=[Fix(changes=as_in_training(rehearsal, "val"))],
                splits=("val",),
            )


def _channel_order(parts: Sequence[Any]) -> str:
    settings = [(type(part).__name__, getattr(part, "__dict__", {})) for part in parts]
    swaps = any(name == "Normalize" and own.get("to_rgb") for name, own in settings)
    loads_rgb = any(
        name.startswith("LoadImage") and own.get("channel_order") == "rgb" for name, own in settings
    )
    return "RGB" if swaps != loads_rgb else "BGR"


def _tell_sizes(boxes: Sequence[np.ndarray]) -> bool:
    """Return whether there are enough, and they look like corners in pixels."""
    if len(boxes) < _LEAST_IMAGES:
        return False
    rows = np.concatenate(boxes)
    return bool((rows[:, 2:] > rows[:, :2] + 1).all(1).mean() >= 0.9)


def _moves_its_inputs(model: torch.nn.Module) -> bool:
    """A batch's boxes are then not of the size that the network gets."""
    augments = getattr(getattr(model, "data_preprocessor", None), "batch_augments", None) or ()
    return any(not sources.is_stock(type(augment)) for augment in augments)
