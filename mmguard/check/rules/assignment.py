"""Which boxes get a positive sample, and so reach the loss."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from mmguard.config.tree import entries, type_name, value_at, walk
from mmguard.findings import Code, Finding, Fix, Severity, counted, listing
from mmguard.report.problems import problem

POOR_IOU = 0.15  # with its best anchor: a box of 12 pixels against one of 32
_FEW_BOXES, _FEW_IMAGES = 8, 4
_TINY = 4.5  # pixels, about the finest stride of a stock detector
_SIZES = 0, 8, 16, 32, 96, 512, np.inf


class Matches(NamedTuple):
    """One image at one stage. The arrays have a row for each box.

    Attributes:
        sides: Width and height, in the network's pixels.
        matched: Whether the box has a positive.
        iou: With the best of its anchors, where the assigner goes by that. Else 1.
        priors: The number of anchors or points; 0 if it is not known.
    """

    stage: str
    sides: np.ndarray
    labels: np.ndarray
    matched: np.ndarray
    iou: np.ndarray
    priors: int


class Stage:
    """All images at one stage of a detector, with a row for each box."""

    def __init__(self, images: Sequence[Matches]) -> None:
        self.name = images[0].stage
        self.sides, self.labels, self.matched, self.iou = (
            np.concatenate([image[column] for image in images]) for column in range(1, 5)
        )
        self.image = np.repeat(np.arange(len(images)), [len(image.labels) for image in images])
        self.size = np.sqrt(self.sides.clip(0).prod(1))
        self.lost = ~self.matched | (self.iou < POOR_IOU)

    def share_lost(self, rows: Any = slice(None)) -> float:
        """Of the boxes or in the mean image, whichever is less, so that no one crowd decides."""
        lost, image = self.lost[rows], self.image[rows]
        by_image = [lost[image == number].mean() for number in np.unique(image)]
        return float(min(lost.mean(), np.mean(by_image)))

    def by_size(self) -> str:
        parts = []
        for low, high in zip(_SIZES, _SIZES[1:]):
            rows = (low <= self.size) & (self.size < high)
            span = (
                f"over {low}" if high == np.inf else f"{low} to {high}" if low else f"under {high}"
            )
            parts += [f"{span} px {self._kept(rows)}"] * bool(rows.any())
        return f"Matched by size: {'; '.join(parts)}."

    def by_class(self, names: Sequence[str]) -> str:
        labels = sorted(np.unique(self.labels), key=lambda n: -self.lost[self.labels == n].mean())
        parts = (f"{_name(names, label)} {self._kept(self.labels == label)}" for label in labels)
        return f"Matched by class: {listing(parts, 5)}."

    def __str__(self) -> str:
        return f"{self._kept(slice(None))} in {self.name}"

    def _kept(self, rows: Any) -> str:
        return f"{(~self.lost[rows]).sum():,} of {len(self.lost[rows]):,}"


def by_stage(matches: Sequence[Matches]) -> list[Stage]:
    names = dict.fromkeys(item.stage for item in matches if len(item.labels))
    return [Stage([item for item in matches if item.stage == name]) for name in names]


def check_stages(
    stages: Sequence[Stage],
    names: Sequence[str],
    config: Mapping[str, Any],
    datasets: Sequence[str],
) -> Iterator[Finding]:
    """``datasets`` are key paths.

    Only the best first stage is judged. The others refine what a trained model will give them.
    """
    first = [
        item for item in stages if "roi_head" not in item.name and len(item.lost) >= _FEW_BOXES
    ]
    for stage in sorted(first, key=Stage.share_lost)[:1]:
        share, median = stage.share_lost(), float(np.median(stage.size))
        hit = [label for label in np.unique(stage.labels) if _loses_class(stage, label)]
        if share >= 0.5:
            subject = (
                f"{stage.lost.mean():.0%} of the boxes match no anchor or point of {stage.name}"
            )
        elif median < _TINY:
            subject = f"half of the boxes are {median:.1f} pixels or less after the pipeline"
        elif hit:
            classes = listing(_name(names, label) for label in hit)
            subject = f"the boxes of {classes} match no anchor or point of {stage.name}"
        else:
            continue
        rows = stage.lost if stage.lost.any() else slice(None)
        width, height = np.median(stage.sides[rows], 0)
        poor = stage.matched & stage.lost
        yield problem(
            Severity.ERROR if (~stage.matched).mean() >= 0.95 else Severity.WARNING,
            Code.BOX_UNMATCHED,
            subject,
            f"After the pipeline, such a box is about {width:.3g} x {height:.3g} pixels.",
            f"{counted(int(poor.sum()), 'box', 'boxes')} get a positive only as the least bad "
            f"anchor, at an IoU of about {np.median(stage.iou[poor]):.2f}."
            if poor.any()
            else "A box without a positive is learned as background." * int(stage.lost.any()),
            stage.by_size(),
            stage.by_class(names) * (len(np.unique(stage.labels)) > 1),
            fix="Fit the anchors' scales and ratios to the boxes, or change the resolution in "
            "every pipeline. Very small objects need tiles.",
            fixes=list(_fixes(stage, rows, config, datasets)),
            count=int(stage.lost.sum()),
            splits=("train",),
        )


def _loses_class(stage: Stage, label: int) -> bool:
    rows = stage.labels == label
    is_enough = rows.sum() >= _FEW_BOXES and len(np.unique(stage.image[rows])) >= _FEW_IMAGES
    return bool(is_enough and stage.share_lost(rows) >= 0.9)


def _fixes(
    stage: Stage, rows: Any, config: Mapping[str, Any], datasets: Sequence[str]
) -> Iterator[Fix]:
    size, (width, height) = float(np.median(stage.size[rows])), np.median(stage.sides[rows], 0)
    ratio = float(f"{height / max(width, 1e-3):.2g}")
    head = f"model.{stage.name.partition(' ')[0]}"
    for path, node in walk(value_at(config, head), head):
        key = next((key for key in ("scales", "octave_base_scale") if node.get(key)), None)
        if not (key and node.get("strides") and "Generator" in type_name(node)):
            continue
        strides = [int(np.min(stride)) for stride in node["strides"]]
        stride = min(strides) if size < np.min(node[key]) * max(strides) else max(strides)
        scale: Any = max(1, round(size / stride))
        fitted = {f"{path}.{key}": sorted({scale, *node[key]}) if key == "scales" else scale}
        # Other numbers of anchors would not fit a checkpoint's head, so first try one scale.
        if key == "scales" and len(node[key]) == 1:
            yield Fix("Fit the anchors' scales to the boxes.", {f"{path}.{key}": [scale]})
        if not 1 / 3 < ratio < 3 and node.get("ratios"):
            shaped = {f"{path}.ratios": sorted({ratio, *node["ratios"]})}
            yield Fix("Add anchors of the boxes' shape.", shaped)
            fitted.update(shaped)
        yield Fix("Fit the anchors to the boxes.", fitted)
    scales = {
        path: value
        for dataset in datasets
        for path, key, value in entries(value_at(config, dataset), dataset)
        if key in ("scale", "img_scale", "scales", "crop_size") and np.min(value or 0) > 16
    }
    for factor in (2, 4, 8) if size < 32 else ():
        if factor * size >= 12 and all(np.max(v) * factor <= 4096 for v in scales.values()):
            larger = {path: _times(value, factor) for path, value in scales.items()}
            yield Fix(f"Raise the resolution {factor} times, or cut the images into tiles.", larger)


def _times(value: Any, factor: int) -> Any:
    is_list = isinstance(value, (list, tuple))
    return type(value)(_times(item, factor) for item in value) if is_list else value * factor


def _name(names: Sequence[str], label: int) -> str:
    return repr(names[label]) if 0 <= label < len(names) else f"label {label}"
