"""Compare what the network gets in a run's first validation with its first training batches."""

from __future__ import annotations

from typing import Any, Callable, ContextManager, Iterator, Sequence

import numpy as np
import torch

from mmguard.check.input_watch import backbone_of, pixel_grids
from mmguard.check.project import Project
from mmguard.check.rules.splits_agree import as_in_training, compare_sizes
from mmguard.findings import Code, Finding, Fix, Severity
from mmguard.integrations.mmdet import sources
from mmguard.integrations.mmdet.built_datasets import true_boxes
from mmguard.patches import Patches
from mmguard.report.problems import problem
from mmguard.targets.boxes import BoxFormat
from mmguard.targets.samples import Sample

_LEAST_IMAGES = 10  # of training, to tell the usual size of its objects
_FAR = 20  # times the std
_MOST_IMAGES = 500  # of a validation


class SplitWatch:
    """Keeps a few numbers for each image, and reads them from the device only in ``compare``."""

    def __init__(self, project: Project, optional: Callable[[], ContextManager[None]]) -> None:
        self._project, self._optional = project, optional
        self._spreads: dict[str, list[torch.Tensor]] = {"train": [], "val": []}
        self._trained_boxes: list[np.ndarray] = []
        self._zooms: dict[str, float] = {}  # by validated file

    def watch(self, patches: Patches, split: str) -> None:
        spreads, backbone = self._spreads[split], backbone_of(self._project.adapter().model)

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
        if _are_far_apart(train, val):
            yield problem(
                Severity.WARNING,
                Code.INPUT_MISMATCH,
                "images reach the network with different values in val than in training",
                f"Their std is about {np.median(val):.3g} in val, "
                f"and {np.median(train):.3g} in training.",
                fix="Load and normalise the images in the same way in every pipeline.",
                fixes=[Fix(changes=as_in_training(self._project, "val"))],
                splits=("val",),
            )
        if not (self._zooms and _tell_sizes(self._trained_boxes)):
            return
        if _moves_its_inputs(self._project.adapter().model):
            return
        boxes = [
            np.array(item.boxes, float) * self._zooms[item.file]
            for item in true_boxes(validated)
            if item.file in self._zooms and np.shape(item.boxes)[1:] == (4,)
        ]
        yield from compare_sizes(self._project, "val", self._trained_boxes, boxes)


def _are_far_apart(train: Sequence[float], val: Sequence[float]) -> bool:
    """The splits have different images, so most of one must be far above all of the other."""
    if min(len(train), len(val)) < 2:
        return False
    return any(
        np.median(one) > _FAR * np.max(other) > 0 for one, other in ((train, val), (val, train))
    )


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
