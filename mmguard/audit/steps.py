"""Turn the evaluations into the few things to do next.

A step's gain is an estimate in COCO's mAP. TIDE measures at an IoU of 0.5, so its losses are scaled
by the model's own ratio of mAP to mAP50: what is newly found is assumed to be boxed no better.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator, Sequence

import numpy as np

from mmguard.audit import faults
from mmguard.audit.metric import CocoMetric, mean
from mmguard.audit.reasons import NEAR_ZERO, class_reasons
from mmguard.audit.result import ClassScore, Evaluation, Loss, Step, Suspect
from mmguard.audit.split import Annotations, Split, Trend
from mmguard.findings import counted, listing

_MOST_STEPS, _LEAST_GAIN = 3, 0.005
_LARGE_GAIN = 0.05  # it outranks advice whose gain could only be guessed
_WIDE_GAP = 0.1  # of mAP, between train and val
_LOOSE = 0.5  # the ratio of mAP to mAP50 under which boxes are unusually loose

_LARGER = "Train and test at a larger image size, or on tiles of the images."
_CLASS_ACTIONS = {
    "class-too-few-examples": "Label more examples, or show their images more often "
    "(ClassBalancedDataset in MMDetection).",
    "class-too-small": _LARGER,
    "class-confused": "Check the labels of the classes that are confused. If they are right, show "
    "the rarer class more often (ClassBalancedDataset in MMDetection).",
    "class-poor-boxes": "Check that the boxes are drawn by the same rule in all images.",
    "class-too-few-in-val": "Add examples to val before you change the training.",
    "class-not-learned": "Run `mmguard check` on the config, which tests whether the boxes reach "
    "the loss.",
    "class-only-on-train": "Compare its val images with its train images, and label more that are "
    "like those in val.",
    "class-unexplained": "Audit the training images too, to see whether it was learned there.",
}
_LEARNED_LAST = "class-too-small", "class-confused", "class-not-learned"
_LONGER = {
    Trend.RISING: "First train for longer, as the mAP was still rising. ",
    Trend.UNKNOWN: "If the run was short, first train for longer. ",
    Trend.FLAT: "",
}
_LOSS_STEPS = {
    Loss.WRONG_CLASS: (
        "Objects are found, but get the wrong class.",
        "Check the labels of the classes that are confused, and add examples of them.",
    ),
    Loss.POOR_BOX: (
        "The boxes do not fit the objects closely.",
        "Check that the labelled boxes are tight. Train at a larger image size.",
    ),
    Loss.BOTH: ("Predictions near objects have both the wrong class and a poor box.", _LARGER),
    Loss.DUPLICATE: (
        "Objects are found more than once.",
        "Lower the IoU threshold of NMS, or turn NMS on. That needs no new training.",
    ),
    Loss.BACKGROUND: (
        "The model finds objects where none is labelled.",
        "Look at the worst images. Label these objects if they are real. If they are not, train "
        "with more images of such backgrounds.",
    ),
    Loss.MISSED: (
        "Some objects are missed.",
        "Look at the worst images, and train with more objects like those that are missed.",
    ),
}


def next_steps(
    evaluations: Sequence[Evaluation], likely: Sequence[Suspect], trend: Trend
) -> list[Step]:
    """``likely`` are the suspects that are worth counting."""
    main, train = evaluations[0], train_of(evaluations)
    if main.map is None or main.map50 is None:
        return []
    first = list(faults.swapped_classes(main))
    first += (step for each in evaluations for step in faults.unlabelled(each))
    first += faults.undertrained(train, trend)
    swapped = {each.labelled for each in faults.swaps(main)}
    reasons = {name: why for name, why in class_reasons(main, train).items() if name not in swapped}
    classes = [each for each in main.scored if each.name not in swapped]
    healthy = [each for each in classes if each.name not in reasons]
    steps = list(_label_steps(evaluations, likely))
    if healthy:  # a class near 0 has its own step, so its errors are not counted again
        steps += _class_steps(main, reasons, healthy, trend)
    if classes:
        steps += _loss_steps(main, healthy or classes)
        steps += _gap_steps(main, train, healthy or classes, trend)
    has_cause = any(each.gain is None or each.gain >= 0.1 for each in steps)
    if not (healthy or swapped or has_cause):
        return [_not_learned(reasons, trend)]
    if trend is Trend.RISING and "undertrained" not in (step.code for step in first):
        title = "The model was still improving."
        steps.append(Step("still-improving", title, "Train for longer.", [trend.value]))
    steps = [step for step in steps if step.gain is None or step.gain >= _LEAST_GAIN]
    steps.sort(key=lambda step: -(step.gain or _LARGE_GAIN))
    return [*first, *steps][:_MOST_STEPS]


def train_of(evaluations: Sequence[Evaluation]) -> Evaluation | None:
    return next((each for each in evaluations if each.split.name == "train"), None)


def _not_learned(reasons: dict[str, dict[str, str]], trend: Trend) -> Step:
    are_small = all("class-too-small" in why for why in reasons.values())
    action = _LONGER[trend] + (_LARGER if are_small else _CLASS_ACTIONS["class-not-learned"])
    evidence = [f"Every class has an AP under {NEAR_ZERO}."]
    return Step("not-learned", "The model finds almost nothing.", action, evidence)


def _class_steps(
    main: Evaluation,
    reasons: dict[str, dict[str, str]],
    healthy: Sequence[ClassScore],
    trend: Trend,
) -> Iterator[Step]:
    """One step for all the classes that have the same first reason."""
    usual = float(np.mean([each.ap or 0 for each in healthy]))
    for code, action in _CLASS_ACTIONS.items():
        group = [c for c in main.classes if next(iter(reasons.get(c.name, {})), None) == code]
        if group:
            names = listing(each.name for each in group)
            title = f"{names} {'have' if group[1:] else 'has'} an AP near 0."
            evidence = [
                (f"{each.name}: " if group[1:] else "") + " ".join(reasons[each.name].values())
                for each in group[:3]
            ]
            evidence.append(f"The classes that were learned have a mean AP of {usual:.3f}.")
            gain = sum(usual - (each.ap or 0) for each in group) / len(main.scored)
            longer = _LONGER[trend] if code in _LEARNED_LAST else ""
            yield Step(code, title, longer + action, evidence, gain)


def _loss_steps(main: Evaluation, classes: Sequence[ClassScore]) -> Iterator[Step]:
    strict, lenient = main.map or 0, main.map50 or 0
    ratio = strict / lenient if lenient >= 0.1 else _LOOSE
    for loss, (title, action) in _LOSS_STEPS.items():
        gain = ratio * sum(each.losses[loss] for each in classes) / len(main.scored)
        worst = max(classes, key=lambda each: each.losses[loss])
        most = f", most of all in {worst.name}" if classes[1:] else ""
        evidence = [f"This costs {main.losses[loss]:.3f} of mAP50{most}."]
        if loss is Loss.WRONG_CLASS:
            evidence += [f"{each}." for each in main.confusions[:2] if each.share >= 0.01]
        elif loss is Loss.POOR_BOX and _LOOSE * lenient - strict > gain:
            gain = _LOOSE * lenient - strict
            evidence[0] = (
                f"The mAP falls from {lenient:.3f} at an IoU of 0.5 to {main.map75:.3f} at 0.75."
            )
        elif loss is Loss.MISSED:
            small, scores = main.by_size["small"], main.split.predictions.scores
            larger = max(main.by_size["medium"] or 0, main.by_size["large"] or 0)
            if small is not None and small < larger / 2:
                evidence.append(f"Small objects have mAP {small:.3f}, larger ones {larger:.3f}.")
                action = _LARGER
            if len(scores) and 0.2 <= scores.min() <= 1:
                evidence.append(f"No prediction has a score under {scores.min():.2f}.")
                action = f"If you set a score threshold, predict again with 0.05 or less. {action}"
        yield Step(loss.value, title, action, evidence, gain)


def _gap_steps(
    main: Evaluation, train: Evaluation | None, classes: Sequence[ClassScore], trend: Trend
) -> Iterator[Step]:
    trained = {each.name: each.ap for each in train.classes if each.ap is not None} if train else {}
    gaps = {c.name: trained[c.name] - (c.ap or 0) for c in classes if c.name in trained}
    if train and sum(gaps.values()) / len(main.scored) >= max(_WIDE_GAP, main.margin or 0):
        widest = max(gaps, key=gaps.__getitem__)
        yield Step(
            "train-val-gap",
            "The model is much better on its training images than on val.",
            "Add training images that are like those in val, or augment more.",
            [
                f"The mAP is {train.map:.3f} on train and {main.map:.3f} on val.",
                f"The gap is widest for {widest}: {gaps[widest]:.3f}.",
                *filter(None, [trend.value]),
            ],
        )


def _label_steps(evaluations: Sequence[Evaluation], likely: Sequence[Suspect]) -> Iterator[Step]:
    gains, evidence = [], []
    action = "Look at each of them, apply your decisions, and train again."
    for each in evaluations:
        own = [suspect for suspect in likely if suspect.split == each.split.name]
        if each.map is not None and own:
            after = _corrected_map(each.split, own)
            gains.append(after - each.map)
            evidence.append(
                f"{counted(len(own), 'is', 'are')} in {each.split.name}. If the model is right "
                f"about all, the mAP there is {after:.3f}, not {each.map:.3f}."
            )
            if each.split.name == "val":
                action += (
                    " Val's labels change only the measurement: if you accept the model's own "
                    "proposals there without looking, the mAP will be too high."
                )
    if gains:
        title = f"{counted(len(likely), 'label is', 'labels are')} probably wrong or missing."
        yield Step("suspect-labels", title, action, evidence, max(gains))


def _corrected_map(split: Split, suspects: Sequence[Suspect]) -> float:
    """Return the mAP that the split would have if these proposals were right."""
    labels, rows = split.annotations, split.images.rows()
    image = [rows[each.annotation_file, each.image_id, each.file] for each in suspects]
    replaced = set(zip(image, (each.annotation_id for each in suspects)))
    stays = [key not in replaced for key in zip(labels.image.tolist(), labels.ids)]
    boxes, unflagged = np.array([each.bbox for each in suspects]), np.zeros(len(suspects), bool)
    ids = [key for key, kept in zip(labels.ids, stays) if kept]
    corrected = Annotations(
        ids + ["new" if each.annotation_id is None else each.annotation_id for each in suspects],
        np.append(labels.image[stays], image),
        np.append(labels.category[stays], [split.categories.index(s.category) for s in suspects]),
        np.vstack([labels.boxes[stays], boxes]),
        np.append(labels.areas[stays], boxes[:, 2:].prod(1)),
        np.append(labels.crowd[stays], unflagged),
        np.append(labels.difficult[stays], unflagged),
        np.append(labels.ignored[stays], unflagged),
    )
    metric = CocoMetric(replace(split, annotations=corrected))
    return mean(metric.precisions(metric.outcomes(), metric.expected())) or 0
