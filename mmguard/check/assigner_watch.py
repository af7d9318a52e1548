"""See which boxes the model's own assigners give a positive."""

from __future__ import annotations

import inspect
from contextlib import nullcontext, suppress
from typing import Any, Callable, ContextManager, NamedTuple, Sequence

import numpy as np
import torch

from mmguard.findings import listing
from mmguard.integrations.mmdet.classes import label_name
from mmguard.patches import Patches
from mmguard.targets.samples import as_array

POOR_IOU = 0.15  # with its best anchor: a box of 12 pixels against one of 32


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


class Assigned:
    """The boxes of all images at one stage of a detector."""

    def __init__(self, images: Sequence[Matches]) -> None:
        self.name = images[0].stage
        self.sides, self.labels, self.matched, self.iou = (
            np.concatenate([image[column] for image in images]) for column in range(1, 5)
        )
        self.image = np.repeat(np.arange(len(images)), [len(image.labels) for image in images])
        self.size = np.sqrt(self.sides.clip(0).prod(1))
        self.lost = ~self.matched | (self.iou < POOR_IOU)

    def share_lost(self, rows: np.ndarray | slice = slice(None)) -> float:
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
            if rows.any():
                parts.append(f"{span} px {self._kept(rows)}")
        return f"Matched by size: {'; '.join(parts)}."

    def by_class(self, names: Sequence[str]) -> str:
        labels = sorted(np.unique(self.labels), key=lambda n: -self.lost[self.labels == n].mean())
        parts = (
            f"{label_name(names, label)} {self._kept(self.labels == label)}" for label in labels
        )
        return f"Matched by class: {listing(parts, 5)}."

    def __str__(self) -> str:
        return f"{self._kept(slice(None))} in {self.name}"

    def _kept(self, rows: np.ndarray | slice) -> str:
        return f"{(~self.lost[rows]).sum():,} of {len(self.lost[rows]):,}"


def by_stage(matches: Sequence[Matches]) -> list[Assigned]:
    names = dict.fromkeys(item.stage for item in matches if len(item.labels))
    return [Assigned([item for item in matches if item.stage == name]) for name in names]


class AssignerWatch:
    """Keeps what each assigner is given and returns. Only ``matches`` reads from the device."""

    def __init__(
        self, model: torch.nn.Module, optional: Callable[[], ContextManager[None]] = nullcontext
    ) -> None:
        self._optional = optional
        self._calls: list[tuple[str, Any, Any, Any, Any]] = []
        self._matches: list[Matches] = []
        self._assigners = [
            (name if key == "assigner" or "roi_head" in name else f"{name} ({key})", assigner)
            for name, module in model.named_modules()
            for key, value in vars(module).items()
            for assigner in (value if isinstance(value, list) else [value])
            if "assigner" in key
            and hasattr(assigner, "__dict__")
            and hasattr(type(assigner), "assign")
            and "teacher" not in name
        ]

    def __bool__(self) -> bool:
        return bool(self._assigners)

    def start(self, patches: Patches) -> None:
        for stage, assigner in {id(item[1]): item for item in reversed(self._assigners)}.values():
            patches.wrap(assigner, "assign", self._watcher(stage, assigner))

    def matches(self) -> list[Matches]:
        """Call this after a step: a sampler may still add the boxes themselves as proposals."""
        # A cascade's stages and a decoder's layers assign the same boxes again.
        calls = {(call[0], id(call[2])): call for call in reversed(self._calls)}
        self._calls, found, classes = [], [], {}
        for call in reversed(list(calls.values())):
            with suppress(AttributeError, IndexError, TypeError, ValueError):  # another layout
                found.append(_read(*call))
                if "rpn" not in call[0]:
                    classes[found[-1].sides.tobytes()] = found[-1].labels
        # An RPN is not told the classes, but the next stage gets the same boxes.
        self._matches += [
            m._replace(labels=classes.get(m.sides.tobytes(), m.labels)) for m in found
        ]
        return self._matches

    def _watcher(self, stage: str, assigner: Any) -> Callable[..., Any]:
        def assign(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = stock(*args, **kwargs)
            with self._optional(), suppress(AttributeError, TypeError):  # another signature
                signature = inspect.signature(type(assigner).assign)
                given = signature.bind(assigner, *args, **kwargs).arguments
                truth = given.get("gt_instances")
                boxes = given.get("gt_bboxes") if truth is None else truth.bboxes
                labels = given.get("gt_labels") if truth is None else getattr(truth, "labels", None)
                self._calls.append((stage, assigner, boxes, labels, result))
            return result

        return assign


def _read(stage: str, assigner: Any, boxes: Any, labels: Any, result: Any) -> Matches:
    boxes, owners = as_array(getattr(boxes, "tensor", boxes)), as_array(result.gt_inds) - 1
    sides = {4: boxes[:, 2:4] - boxes[:, :2], 5: boxes[:, 2:4]}.get(boxes.shape[1])
    if sides is None or owners.ndim != 1:
        raise ValueError
    matched, iou = np.isin(np.arange(len(boxes)), owners), np.ones(len(boxes))
    threshold = getattr(assigner, "pos_iou_thr", None)
    if isinstance(threshold, float):
        best = np.zeros(len(boxes))
        np.maximum.at(best, owners[owners >= 0], as_array(result.max_overlaps)[owners >= 0])
        iou = np.where(best < threshold, best, 1)
    labels = np.zeros(len(boxes), int) if labels is None else as_array(labels)
    return Matches(stage, sides, labels, matched, iou, len(owners))
