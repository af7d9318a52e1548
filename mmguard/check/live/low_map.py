"""Why a validation scored next to nothing, from its predictions and the annotations."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from mmguard.findings import Code, Finding, Severity, counted, listing
from mmguard.report.problems import problem

NEAR_ZERO = 0.01
_FOUND, _FEW = 0.4, 6  # the share and the number of boxes that are more than chance
_NEARLY_ALL = 0.8  # early in training, boxes are often a little off, all in the same way
_LEARNED_BY = 500  # iterations, and half of the run


class Detections(NamedTuple):
    """One image's boxes, with the best predictions first, in the pixels of its file."""

    boxes: np.ndarray
    labels: np.ndarray
    true_boxes: np.ndarray
    true_labels: np.ndarray


class Training(NamedTuple):
    """How far the weights have come. ``total`` is 0 at test time, and ``done`` 0 if unknown."""

    done: int
    total: int

    @property
    def is_early(self) -> bool:
        return self.done < max(_LEARNED_BY, self.total / 2)


def headlines(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Return the overall mAPs among a metric's results."""
    named = {k: v for k, v in metrics.items() if re.search(r"(^|/|bbox_|segm_)m?AP$", str(k))}
    return {name: float(value) for name, value in named.items()}


def has_learned(metrics: Mapping[str, Any]) -> bool:
    return max(headlines(metrics).values(), default=0) > NEAR_ZERO


def iou(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    one, other = boxes[:, None], others[None]
    low, high = np.maximum(one[..., :2], other[..., :2]), np.minimum(one[..., 2:], other[..., 2:])
    shared = (high - low).clip(0).prod(-1)
    areas = (one[..., 2:] - one[..., :2]).prod(-1) + (other[..., 2:] - other[..., :2]).prod(-1)
    return shared / np.maximum(areas - shared, 1e-9)


def explain_low_map(
    metric: str,
    score: float,
    images: Sequence[Detections],
    names: Sequence[str],
    threshold: tuple[str, float] | None,
    training: Training,
) -> Finding:
    """``threshold`` is a key path with its value."""

    def found(cause: str, *details: str, fix: str = "", is_alarm: bool = True) -> Finding:
        severity = Severity.WARNING if is_alarm else Severity.NOTE
        return problem(
            severity, Code.LOW_MAP, f"{metric} is {score:.3f}: {cause}", *details, fix=fix
        )

    total, seen = sum(len(i.true_boxes) for i in images), counted(len(images), "image")
    check = "Run mmguard check on the config, which tries the metric and the assigners."
    patience = f"That is usual after {counted(training.done, 'iteration')}." * bool(training.done)
    if not total:
        fix = "Check that the annotation file has boxes, under the names of the class list."
        return found("there is no box to find", f"None is in the {seen} looked at.", fix=fix)
    if score < 0:
        return found(
            "the metric has nothing to average",
            f"The dataset has {counted(total, 'box', 'boxes')} in {seen}.",
            fix=f"Probably proposal_nums lacks 100, or its file has other classes. {check}",
        )
    if not any(len(image.boxes) for image in images):
        key, value = threshold or ("the score threshold", 0)
        is_high = value >= 0.3
        return found(
            "no prediction is above the score threshold",
            f"There is none in {seen}" + (f", with {key}={value:g}." if threshold else "."),
            patience * (training.is_early and not is_high),
            fix=f"Probably {key} is too high: mAP needs the weak predictions too, so use 0.05."
            if is_high
            else f"The model has learned to see only background. {check}" * (not training.is_early),
            is_alarm=is_high or not training.is_early,
        )
    pairs = [pair for image in images for pair in _matches(image, image.boxes)]
    right = sum(label == true for label, true in pairs)
    if right >= max(_FEW, _FOUND * total):
        return found(
            "the predictions are right, and the metric compares them with something else",
            f"They find {right} of the {total} annotated boxes in {seen}, with their classes.",
            fix="Probably the evaluator reads another file, or the pipeline loads the annotations "
            f"before it resizes. {check}",
        )
    if len(pairs) >= max(_FEW, _FOUND * total) and right <= 0.1 * len(pairs):
        swaps = Counter(pair for pair in pairs if pair[0] != pair[1]).most_common(3)
        texts = (f"{_name(names, true)} as {_name(names, label)}" for (label, true), _ in swaps)
        return found(
            "the boxes are right, and their classes are wrong",
            f"They find {len(pairs)} of the {total} boxes in {seen}.",
            f"They mostly take {listing(texts)}.",
            fix="Probably the classes are in another order than in training. In a COCO file, that "
            "is the order of 'categories'.",
        )
    count, scale, shift = max(
        _moves(images), key=lambda move: move[0], default=(0, np.ones(2), np.zeros(2))
    )
    share = _NEARLY_ALL if training.is_early and training.total else _FOUND
    if count >= max(_FEW, share * total, 4 * len(pairs)):
        how = [f"scaled by {scale[0]:.2f} x {scale[1]:.2f}"] * bool(abs(scale - 1).max() > 0.03)
        how += [f"shifted by {shift[0]:.0f}, {shift[1]:.0f} pixels"] * bool(shift.any())
        return found(
            f"the predicted boxes are {listing(how)}",
            f"Moved back, they find {count} of the {total} boxes in {seen}, and {len(pairs)} "
            "as they are.",
            fix="Probably a transform crops, pads or resizes in a way that the head does not undo, "
            f"or the images are not of the annotated size. {check}",
        )
    return found(
        "the model has not learned" + " yet" * (training.is_early and training.total > 0),
        f"Its best predictions find {len(pairs)} of the {total} boxes in {seen}, and no scale or "
        "shift helps.",
        patience * training.is_early,
        fix="" if training.is_early else f"Look at the losses and the learning rate. {check}",
        is_alarm=not training.is_early,
    )


def _matches(image: Detections, boxes: np.ndarray) -> Iterator[tuple[int, int]]:
    """Return the predicted and the true label of each box that a top prediction hits."""
    hits = iou(image.true_boxes, boxes[: 2 * len(image.true_boxes)]) >= 0.5
    for true, row in zip(image.true_labels, hits):
        if row.any():
            yield int(image.labels[row.argmax()]), int(true)


def _moves(images: Sequence[Detections]) -> Iterator[tuple[int, Any, Any]]:
    """Take an image's best prediction for each of its objects, and see if all images agree."""
    usable = [image for image in images if len(image.boxes) and len(image.true_boxes)]
    for image in sorted(usable, key=lambda image: len(image.true_boxes))[:8]:
        box, rest = image.boxes[0], [other for other in usable if other is not image]
        for true in image.true_boxes[:12]:
            with np.errstate(all="ignore"):
                sizes = (box[2:] - box[:2]) / (true[2:] - true[:2])
                centre, true_centre = (box[:2] + box[2:]) / 2, (true[:2] + true[2:]) / 2
                moves = [(centre / true_centre, np.zeros(2)), (np.ones(2), centre - true_centre)]
            for scale, shift in [*moves, (sizes, centre - sizes * true_centre)]:
                if np.isfinite(scale).all() and (scale > 0).all():
                    back = [(i.boxes - np.tile(shift, 2)) / np.tile(scale, 2) for i in rest]
                    count = sum(len(list(_matches(*pair))) for pair in zip(rest, back))
                    # Boxes that fit the next image as well show only where objects usually are.
                    swapped = zip(rest[1:] + rest[:1], back)
                    if (
                        2 * sum(len(list(_matches(i, b[: len(i.labels)]))) for i, b in swapped)
                        > count
                    ):
                        continue
                    # A scale and a shift together fit more by chance, so they must be clearly best.
                    yield int(count * (0.8 if scale is sizes else 1)), scale, shift.round()


def _name(names: Sequence[str], label: int) -> str:
    return repr(names[label]) if 0 <= label < len(names) else f"label {label}"
