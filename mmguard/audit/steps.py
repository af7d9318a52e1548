"""Turn the evaluations into the few things to do next, and into notes on what limits them.

A step's gain is an estimate in COCO's mAP. TIDE measures at an IoU of 0.5, so its losses are scaled
by the model's own ratio of mAP to mAP50: what is newly found is assumed to be boxed no better.
"""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

import numpy as np

from mmguard.audit.correction import corrected_map
from mmguard.audit.metric import MAX_PREDICTIONS
from mmguard.audit.result import ClassScore, Evaluation, Loss, Step, Suspect
from mmguard.findings import counted, listing

NEAR_ZERO = 0.05  # a class's AP
_MOST_STEPS, _LEAST_GAIN = 3, 0.005
_FEW_TO_LEARN, _FEW_TO_TELL = 50, 10  # boxes of a class
_TINY_SIDE = 20  # pixels: under three cells of the usual finest feature map
_WIDE_MARGIN, _FEW_IMAGES = 0.05, 30
_WIDE_GAP = 0.1  # of mAP, between train and val

_CLASS_ACTIONS = {
    "class-too-few-examples": "Label more examples, or show their images more often "
    "(ClassBalancedDataset in MMDetection).",
    "class-too-small": "Train and test at a larger image size, or on tiles of the images.",
    "class-confused": "Check the labels of the classes that are confused. If they are right, train "
    "for longer, and show the rarer class more often (ClassBalancedDataset in MMDetection).",
    "class-poor-boxes": "Check that the boxes are drawn by the same rule in all images.",
    "class-too-few-in-val": "Add examples to val before you change the training.",
    "class-not-learned": "Train for longer. Run `mmguard check` on the config, which tests whether "
    "the boxes reach the loss.",
    "class-only-on-train": "Compare its val images with its train images, and label more that are "
    "like those in val.",
    "class-unexplained": "Audit the training images too, to see whether it was learned there.",
}
_LOSS_STEPS = {
    Loss.WRONG_CLASS: (
        "Objects are found, but get the wrong class.",
        "Check the labels of the classes that are confused, and add examples of them.",
    ),
    Loss.POOR_BOX: (
        "The boxes do not fit the objects closely.",
        "Train at a larger image size, or for longer if the mAP was still rising. Check that the "
        "labelled boxes are tight.",
    ),
    Loss.BOTH: (
        "Predictions near objects have both the wrong class and a poor box.",
        "Train for longer if the mAP was still rising, or at a larger image size.",
    ),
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
        "Objects are not found at all.",
        "Look at the worst images, and train with more objects like those that are missed.",
    ),
}


class Reason(NamedTuple):
    code: str
    text: str


def class_reasons(main: Evaluation, train: Evaluation | None) -> dict[str, list[Reason]]:
    """Return all the reasons that hold for each class near 0, the most basic one first."""
    return {
        score.name: list(_reasons(score, main, train.classes[index] if train else None))
        or [Reason("class-unexplained", "This split alone does not show why.")]
        for index, score in enumerate(main.classes)
        if score.ap is not None and score.ap < NEAR_ZERO
    }


def _reasons(score: ClassScore, main: Evaluation, trained: ClassScore | None) -> Iterator[Reason]:
    split, is_learned = main.split.name, trained is not None and (trained.ap or 0) >= 2 * NEAR_ZERO
    is_untold = score.boxes < _FEW_TO_TELL and split != "train"
    if trained and trained.boxes < _FEW_TO_LEARN:
        boxes = counted(trained.boxes, "box", "boxes")
        yield Reason("class-too-few-examples", f"It has too few examples: {boxes} in train.")
    elif not trained and score.boxes < 0.05 * max(each.boxes for each in main.classes):
        share = f"{score.boxes:,} of the {sum(each.boxes for each in main.classes):,} boxes"
        yield Reason("class-too-few-examples", f"It probably has too few examples: {share} here.")
    if not is_learned:
        yield from _size_reasons(score, main)
    taken = [each for each in main.confusions if each.labelled == score.name]
    if sum(each.share for each in taken) >= 0.25:
        most = [each for each in taken[:3] if each.share >= taken[0].share / 3]
        shares = listing(f"{each.predicted} ({each.share:.0%})" for each in most)
        text = f"Its boxes are taken for another class: {shares}."
        if taken[0].share >= 0.6 and score.boxes >= max(each.boxes for each in main.classes):
            text += " That is rare for the largest class, so check the order of the classes."
        yield Reason("class-confused", text)
    if (score.ap50 or 0) + score.losses[Loss.POOR_BOX] >= 0.4:
        yield Reason("class-poor-boxes", "It is found, but the boxes fit poorly.")
    if is_untold:
        boxes = counted(score.boxes, "box", "boxes")
        yield Reason("class-too-few-in-val", f"Val has only {boxes} of it, too few to tell.")
    if trained and trained.ap is not None and split != "train":
        if is_learned:
            yield Reason("class-only-on-train", f"It was learned on train (AP {trained.ap:.3f}).")
        else:
            text = f"It was not learned on train either (AP {trained.ap:.3f})."
            yield Reason("class-not-learned", text)
    elif not (main.split.predictions.category == main.split.categories.index(score.name)).any():
        yield Reason("class-not-learned", "The model never predicts it.")
    elif split == "train":
        yield Reason("class-not-learned", "It was not learned, though these are training images.")


def _size_reasons(score: ClassScore, main: Evaluation) -> Iterator[Reason]:
    side, when = score.resized_side or score.side or 0, "after" if score.resized_side else "before"
    fact = f"its typical box is {side:.0f} px {when} resizing"
    learned = [each.side for each in main.classes if each.side and (each.ap or 0) >= NEAR_ZERO]
    if side < _TINY_SIDE:
        yield Reason("class-too-small", f"It is probably too small: {fact}.")
    elif not score.resized_side and learned and side < min(*learned, 128) / 2:
        others = f"Each class that was learned has at least {min(learned):.0f} px."
        yield Reason("class-too-small", f"It may be too small: {fact}. {others}")


def next_steps(main: Evaluation, train: Evaluation | None, likely: Sequence[Suspect]) -> list[Step]:
    """``train`` may be ``main`` itself. ``likely`` are the suspects that are worth counting."""
    if main.map is None or main.map50 is None:
        return []
    ratio = main.map / main.map50 if main.map50 >= 0.1 else 0.5
    reasons = class_reasons(main, train)
    healthy = [each for each in main.classes if each.ap is not None and each.name not in reasons]
    steps = list(_label_steps(main, train, likely))
    if healthy:  # a class near 0 has its own step, so its errors are not counted again
        steps += [*_class_steps(main, reasons, healthy), *_loss_steps(main, healthy, ratio)]
        steps += _gap_steps(main, train, healthy)
    else:
        steps += _gap_steps(main, train, main.classes)
        steps += _loss_steps(main, main.classes, ratio)
        if max(step.gain for step in steps) < 0.1:
            steps = [_not_learned(main, train, (1 - main.map50) * ratio)]
    steps.sort(key=lambda step: -step.gain)
    return [step for step in steps[:_MOST_STEPS] if step.gain >= _LEAST_GAIN]


def _not_learned(main: Evaluation, train: Evaluation | None, gain: float) -> Step:
    evidence = [f"Every class has an AP under {NEAR_ZERO}."]
    action = "Train for longer, and run `mmguard check` on the config."
    if train is not None and train is not main:
        evidence.append(f"On train, the mAP is {train.map or 0:.3f}.")
    sides = [each.resized_side for each in main.classes if each.resized_side is not None]
    if sides and max(sides) < _TINY_SIDE:
        action = _CLASS_ACTIONS["class-too-small"]
        evidence.append(f"The typical box is at most {max(sides):.0f} px after resizing.")
    return Step("not-learned", "The model finds almost nothing.", action, evidence, gain)


def _class_steps(
    main: Evaluation, reasons: dict[str, list[Reason]], healthy: Sequence[ClassScore]
) -> Iterator[Step]:
    """One step for all the classes that have the same first reason."""
    usual = float(np.mean([each.ap or 0 for each in healthy]))
    for code, action in _CLASS_ACTIONS.items():
        group = [c for c in main.classes if c.name in reasons and reasons[c.name][0].code == code]
        if group:
            names = listing(each.name for each in group)
            title = f"{names} {'have' if group[1:] else 'has'} an AP near 0."
            evidence = [
                f"{each.name}: {' '.join(r.text for r in reasons[each.name])}" for each in group[:3]
            ]
            evidence.append(f"The classes that were learned have a mean AP of {usual:.3f}.")
            gain = sum(usual - (each.ap or 0) for each in group) / (len(healthy) + len(reasons))
            yield Step(code, title, action, evidence, gain)


def _loss_steps(main: Evaluation, classes: Sequence[ClassScore], ratio: float) -> Iterator[Step]:
    count = sum(each.ap is not None for each in main.classes)
    for loss, (title, action) in _LOSS_STEPS.items():
        gain = ratio * sum(each.losses[loss] for each in classes) / count
        worst = max(classes, key=lambda each: each.losses[loss])
        evidence = []
        if worst.losses[loss] >= _LEAST_GAIN:
            most = f", most of all in {worst.name}" if classes[1:] else ""
            evidence.append(f"This costs {main.losses[loss]:.3f} of mAP50{most}.")
            if worst.resized_side and worst.resized_side < _TINY_SIDE:
                side = f"{worst.resized_side:.0f} px"
                evidence.append(f"The typical box of {worst.name} is only {side} after resizing.")
        if loss is Loss.WRONG_CLASS:
            evidence += [
                f"{each.labelled} is taken for {each.predicted} in {each.share:.0%} of its boxes."
                for each in main.confusions[:2]
                if each.share >= 0.01
            ]
        elif loss is Loss.POOR_BOX and main.map50:
            # Add what it would bring to raise every IoU by 0.05, one of COCO's ten steps.
            gain += (main.map50 - (main.map95 or 0)) / 10
            evidence.append(
                f"The mAP falls from {main.map50:.3f} at an IoU of 0.5 to {main.map75:.3f} at 0.75 "
                f"and {main.map95:.3f} at 0.95."
            )
        elif loss is Loss.MISSED:
            small, scores = main.by_size["small"], main.split.predictions.scores
            larger = max(main.by_size["medium"] or 0, main.by_size["large"] or 0)
            if small is not None and small < larger / 2:
                evidence.append(f"Small objects have mAP {small:.3f}, larger ones {larger:.3f}.")
                action = _CLASS_ACTIONS["class-too-small"]
            if len(scores) and 0.2 <= scores.min() < scores.max() <= 1:
                evidence.append(f"No prediction has a score under {scores.min():.2f}.")
                action = f"If you set a score threshold, predict again with 0.05 or less. {action}"
        yield Step(loss.value, title, action, evidence, gain)


def _gap_steps(
    main: Evaluation, train: Evaluation | None, classes: Sequence[ClassScore]
) -> Iterator[Step]:
    """With more data, the two scores are assumed to meet halfway."""
    trained = {each.name: each.ap for each in train.classes if each.ap is not None} if train else {}
    gaps = {
        c.name: trained[c.name] - c.ap for c in classes if c.ap is not None and c.name in trained
    }
    gap = sum(gaps.values()) / sum(each.ap is not None for each in main.classes)
    if train and gap >= max(_WIDE_GAP, main.margin or 0):
        widest = max(gaps, key=gaps.__getitem__)
        yield Step(
            "train-val-gap",
            "The model is much better on its training images than on val.",
            "Add training images that are like those in val, or augment more.",
            [
                f"The mAP is {train.map:.3f} on train and {main.map:.3f} on val.",
                f"The gap is widest for {widest}: {gaps[widest]:.3f}.",
            ],
            gap / 2,
        )


def _label_steps(
    main: Evaluation, train: Evaluation | None, likely: Sequence[Suspect]
) -> Iterator[Step]:
    gains, evidence = [], []
    for each in [main] if train is None or train is main else [main, train]:
        own = [suspect for suspect in likely if suspect.split == each.split.name]
        if each.map is not None and own:
            after = corrected_map(each.split, own)
            gains.append(after - each.map)
            evidence.append(
                f"With its {counted(len(own), 'proposal')} applied, {each.split.name} would have "
                f"mAP {after:.3f} in place of {each.map:.3f}."
            )
    if gains:
        yield Step(
            "suspect-labels",
            f"{counted(len(likely), 'label is', 'labels are')} probably wrong or missing.",
            "Review them on the page that --html writes, apply your decisions, and train again.",
            evidence,
            max(gains),
        )


def size_notes(main: Evaluation, train: Evaluation | None) -> Iterator[str]:
    """Say when the split is too small, or too crowded, for its figures to mean much."""
    name, images = main.split.name, len(main.split.images)
    if main.map is None:
        yield f"The {name} set has no box to find, so it has no mAP."
        return
    if images < _FEW_IMAGES or (main.margin or 0) > _WIDE_MARGIN:
        text = f"The {name} set is too small to tell much: it has {counted(images, 'image')}."
        if main.margin:
            text += f" Other images of the same kind could change its mAP by {main.margin:.2f}."
        yield text
    rare = [
        f"{each.name} ({each.boxes})"
        for each, trained in zip(main.classes, (train or main).classes)
        if each.boxes < _FEW_TO_TELL and (each.boxes or trained.boxes)
    ]
    if rare:
        yield f"The {name} set has too few boxes to tell the AP of {listing(rare)}."
    labels = main.split.annotations
    crowded = (np.bincount(labels.image[labels.counted]) > MAX_PREDICTIONS).sum()
    if crowded:
        yield (
            f"{counted(crowded, 'image has', 'images have')} over {MAX_PREDICTIONS} boxes. COCO's "
            f"metric scores only {MAX_PREDICTIONS} predictions of a class in an image, and most "
            "detectors give no more in all. So objects can count as missed for that reason alone."
        )
