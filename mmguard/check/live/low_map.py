"""Why a validation scored next to nothing, from its predictions and the annotations."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from mmguard.check.live.start import log_finding
from mmguard.config.tree import entries
from mmguard.findings import Code, Finding, Severity, counted, listing
from mmguard.integrations.held import held
from mmguard.integrations.mmdet.built_datasets import true_boxes
from mmguard.integrations.mmdet.classes import class_names, label_name
from mmguard.integrations.mmdet.datasets import leaves_of, parts_of
from mmguard.integrations.mmdet.scoring import NEAR_ZERO, Training, headlines, iou
from mmguard.integrations.mmdet.sources import is_stock
from mmguard.report.problems import problem
from mmguard.training.guard import Guard

_FOUND, _FEW = 0.4, 6  # the share and the number of boxes that are more than chance
_NEARLY_ALL = 0.8  # early in training, boxes are often a little off, all in the same way
_GOOD, _FALLEN = 0.05, 0.1  # a score beyond chance, and the share of it that is left after a fall
IMAGES = 48
_BOXES = 200


class Detections(NamedTuple):
    """One image's boxes, with the best predictions first, in the pixels of its file."""

    boxes: np.ndarray
    labels: np.ndarray
    true_boxes: np.ndarray
    true_labels: np.ndarray


class Validation(NamedTuple):
    """A score, and the state of the training that led to it. ``pipeline`` has the transforms."""

    score: float
    iteration: int
    lr: float | None
    pipeline: Sequence[object]


class LowMapWatch:
    """One for a run, so that each cause is told once."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._images: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._told: set[tuple[Severity, str]] = set()
        self._last_good: dict[int, tuple[str, Validation]] = {}  # by the validated dataset

    def add(self, images: Iterable[tuple[str | None, Any, Any, Any]]) -> None:
        """Each is a file with its predicted boxes, scores and labels. Only a few are read."""
        if len(self._images) >= IMAGES:
            return
        for file, boxes, scores, labels in images:
            if file and boxes.shape[1:] == (4,):
                best = np.argsort(-scores, kind="stable")[:_BOXES]
                self._images[file] = boxes[best].astype(float), labels[best]
            if len(self._images) >= IMAGES:
                break

    def conclude(
        self, metrics: Mapping[str, Any], model: Any, dataset: Any, training: Training
    ) -> None:
        images, self._images = self._images, {}
        scores = {name: value for name, value in headlines(metrics).items() if "segm" not in name}
        # CocoMetric gives no result at all where there is no prediction.
        is_empty = not headlines(metrics) and not any(len(boxes) for boxes, _ in images.values())
        run, best = self._guard.run, max(scores.values(), default=0)
        if run and training.total and (scores or (is_empty and images)):
            now = Validation(best, training.done, run.lr(), _transforms_in_use(run.integration))
            name, earlier = self._last_good.get(id(dataset), ("", None))
            if earlier and best <= _FALLEN * earlier.score:
                self._tell(name, best, explain_fall(earlier, now))
                return
            if best >= _GOOD:
                self._last_good[id(dataset)] = max(scores, key=scores.__getitem__), now
        if not images or not (is_empty or max(scores.values(), default=1) <= NEAR_ZERO):
            return
        seen = list(_with_truth(images, dataset))
        if not seen:
            return
        name, value = next(iter(scores.items()), ("the mAP", 0.0))
        settings = entries(dict(test_cfg=getattr(model, "test_cfg", None)), "model")
        thresholds = [(path, v) for path, key, v in settings if key == "score_thr"]
        if not all(is_stock(type(part)) for part in model.modules() if hasattr(part, "test_cfg")):
            thresholds = []  # the user's code may give score_thr another use
        names = class_names(leaves_of(dataset)[0])
        found = explain_low_map(value, seen, names, next(iter(thresholds), None), training)
        self._tell(name, value, found)

    def _tell(self, name: str, value: float, found: Finding) -> None:
        is_silenced = found.code in self._guard.options.silence
        if (found.severity, found.subject) not in self._told and not is_silenced:
            self._told.add((found.severity, found.subject))
            log_finding(
                self._guard, replace(found, subject=f"{name} is {value:.3f}: {found.subject}")
            )


def _transforms_in_use(integration: Any) -> list[object]:
    dataset = integration.dataset()
    skipped = held(dataset, "_skip_type_keys") or ()
    steps = (part for part in parts_of(dataset) if callable(part))
    return [step for step in steps if type(step).__name__ not in (*skipped, "Compose")]


def explain_fall(earlier: Validation, now: Validation) -> Finding:
    """The earlier score rules out the metric, the classes and the validation pipeline."""
    changes, fix = [], "Look at the losses since then, and go back to a checkpoint from before."
    if list(map(id, earlier.pipeline)) != list(map(id, now.pipeline)):
        steps = listing((type(step).__name__ for step in now.pipeline), 12)
        changes.append(f"Since then, the training pipeline was switched. It is now {steps}.")
        fix = "Probably that pipeline differs from validation, as in its image size. Run mmguard "
        fix += "check on the config, which measures it."
    if earlier.lr and now.lr and now.lr >= 2 * earlier.lr:
        changes.append(f"The learning rate has risen from {earlier.lr:.3g} to {now.lr:.3g}.")
    return problem(
        Severity.WARNING,
        Code.LOW_MAP,
        f"it fell from {earlier.score:.3f} at iteration {earlier.iteration:,}",
        *(changes or ["The training pipeline is the same, and the learning rate has not doubled."]),
        fix=fix,
    )


def _with_truth(images: dict[str, Any], dataset: Any) -> Iterator[Detections]:
    for truth in true_boxes(dataset):
        predicted, boxes = images.pop(truth.file, None), np.array(truth.boxes, float)
        if predicted is not None and boxes.size == 4 * len(truth.labels):
            labels = np.array(truth.labels, int)
            yield Detections(predicted[0], predicted[1], boxes.reshape(-1, 4), labels)
        if not images:
            return


def explain_low_map(
    score: float,
    images: Sequence[Detections],
    names: Sequence[str],
    threshold: tuple[str, float] | None,
    training: Training,
) -> Finding:
    """``threshold`` is a key path with its value."""

    def found(cause: str, *details: str, fix: str = "", is_alarm: bool = True) -> Finding:
        severity = Severity.WARNING if is_alarm else Severity.NOTE
        return problem(severity, Code.LOW_MAP, cause, *details, fix=fix)

    total, seen = sum(len(i.true_boxes) for i in images), counted(len(images), "image")
    run_check = "Run mmguard check on the config, which tests the metric and the assigners."
    patience = ""
    if training.done and training.is_early:
        patience = f"That is usual after {counted(training.done, 'iteration')}."
    if not total:
        fix = "Check that the annotation file has boxes, under the names of the class list."
        return found(
            "there is no box to find", f"The {seen} that mmguard looked at have none.", fix=fix
        )
    if score < 0:
        return found(
            "the metric has nothing to average",
            f"The dataset has {counted(total, 'box', 'boxes')} in {seen}.",
            fix=f"Probably proposal_nums lacks 100, or its file has other classes. {run_check}",
        )
    if not any(len(image.boxes) for image in images):
        key, value = threshold or ("", 0)
        doubt = f"{key} is {value:g}. If the head filters by it, try 0.05, as the mAP needs weak "
        doubt += "predictions too. mmguard cannot see the scores below it."
        return found(
            "the model predicts no box",
            f"There is none in {seen}.",
            doubt if value >= 0.3 else "",
            patience,
            fix="" if training.is_early else f"Look at the losses. {run_check}",
            is_alarm=not training.is_early,
        )
    pairs = [pair for image in images for pair in _matches(image, image.boxes)]
    right = sum(label == true for label, true in pairs)
    if right >= max(_FEW, _FOUND * total):
        return found(
            "the predictions are right, and the metric compares them with something else",
            f"They find {right} of the {total} annotated boxes in {seen}, with their classes.",
            fix="Probably the evaluator reads another file, or the pipeline loads the annotations "
            f"before it resizes. {run_check}",
        )
    if len(pairs) >= max(_FEW, _FOUND * total) and right <= 0.1 * len(pairs):
        swaps = Counter(pair for pair in pairs if pair[0] != pair[1]).most_common(3)
        texts = (
            f"{label_name(names, true)} as {label_name(names, label)}" for (label, true), _ in swaps
        )
        return found(
            "the boxes are right, and their classes are wrong",
            f"They find {len(pairs)} of the {total} boxes in {seen}.",
            f"They mostly predict {listing(texts)}.",
            fix="Probably the classes are in another order than in training. In a COCO file, that "
            "is the order of 'categories'.",
        )
    count, scale, shift = max(
        _moves(images), key=lambda move: move[0], default=(0, np.ones(2), np.zeros(2))
    )
    share = _NEARLY_ALL if training.is_early and training.total else _FOUND
    if count >= max(_FEW, share * total, 4 * len(pairs)):
        how = []
        if abs(scale - 1).max() > 0.03:
            how.append(f"scaled by {scale[0]:.2f} x {scale[1]:.2f}")
        if shift.any():
            how.append(f"shifted by {shift[0]:.0f}, {shift[1]:.0f} pixels")
        return found(
            f"the predicted boxes are {listing(how)}",
            f"Moved back, they find {count} of the {total} boxes in {seen}, and {len(pairs)} "
            "as they are.",
            fix="Probably a transform crops, pads or resizes in a way that the head does not undo, "
            f"or the images are not of the annotated size. {run_check}",
        )
    return found(
        "the model has not learned" + (" yet" if training.is_early and training.total else ""),
        f"Its best predictions find {len(pairs)} of the {total} boxes in {seen}, and no scale or "
        "shift helps.",
        patience,
        fix="" if training.is_early else f"Look at the losses and the learning rate. {run_check}",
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
