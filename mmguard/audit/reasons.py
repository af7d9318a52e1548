"""Say why a class has an AP near 0."""

from __future__ import annotations

from typing import Iterator, Tuple

from mmguard.audit.result import ClassScore, Evaluation, Loss
from mmguard.findings import counted, listing

NEAR_ZERO = 0.05  # a class's AP
_FEW_TO_LEARN, FEW_TO_TELL = 50, 10  # boxes of a class
_TINY_SIDE = 20  # pixels: under three cells of the usual finest feature map
_Reason = Tuple[str, str]  # its code and its text


def class_reasons(main: Evaluation, train: Evaluation | None) -> dict[str, dict[str, str]]:
    """Return all the reasons that hold for each class near 0, the most basic one first."""
    return {
        score.name: dict(_reasons(score, main, train.classes[index] if train else None))
        or {"class-unexplained": "This split alone does not show why."}
        for index, score in enumerate(main.classes)
        if score.ap is not None and score.ap < NEAR_ZERO
    }


def _reasons(score: ClassScore, main: Evaluation, trained: ClassScore | None) -> Iterator[_Reason]:
    is_learned = trained is not None and (trained.ap or 0) >= 2 * NEAR_ZERO
    if trained and trained.boxes < _FEW_TO_LEARN:
        boxes = counted(trained.boxes, "box", "boxes")
        yield "class-too-few-examples", f"It has too few examples: {boxes} in train."
    elif not trained and score.boxes < 0.05 * max(each.boxes for each in main.classes):
        share = f"{score.boxes:,} of the {sum(each.boxes for each in main.classes):,} boxes"
        yield "class-too-few-examples", f"It probably has too few examples: {share} here."
    taken = [each for each in main.confusions if each.labelled == score.name]
    confused = sum(each.share for each in taken)
    if not is_learned and confused < 0.5:  # what is found as another class is large enough
        yield from _size_reasons(score, main)
    if confused >= 0.25:
        most = [each for each in taken[:3] if each.share >= taken[0].share / 3]
        shares = listing(f"{each.predicted} ({each.share:.0%})" for each in most)
        yield "class-confused", f"Its boxes are predicted as another class: {shares}."
    if (score.ap50 or 0) + score.losses[Loss.POOR_BOX] >= 0.4:
        yield "class-poor-boxes", "It is found, but the boxes fit poorly."
    if score.boxes < FEW_TO_TELL and main.split.name != "train":
        boxes = counted(score.boxes, "box", "boxes")
        yield "class-too-few-in-val", f"Val has only {boxes} of it, too few to tell."
    if trained and is_learned:
        yield "class-only-on-train", f"It was learned on train (AP {trained.ap:.3f})."
    elif trained and trained.ap is not None:
        yield "class-not-learned", f"It was not learned on train (AP {trained.ap:.3f})."
    elif not (main.split.predictions.category == main.split.categories.index(score.name)).any():
        yield "class-not-learned", "The model never predicts it."


def _size_reasons(score: ClassScore, main: Evaluation) -> Iterator[_Reason]:
    side, when = score.resized_side or score.side or 0, "after" if score.resized_side else "before"
    fact = f"its typical box is {side:.0f} px {when} resizing"
    learned = [each.side for each in main.classes if each.side and (each.ap or 0) >= NEAR_ZERO]
    if side < _TINY_SIDE:
        yield "class-too-small", f"It is probably too small: {fact}."
    elif not score.resized_side and learned and side < min(*learned, 128) / 2:
        others = f"Each class that was learned has at least {min(learned):.0f} px."
        yield "class-too-small", f"It may be too small: {fact}. {others}"
