"""Make the whole audit from the splits and their predictions."""

from __future__ import annotations

from typing import Callable, Sequence

from mmguard.audit.evaluation import evaluate
from mmguard.audit.result import LIKELY, Audit, Suspect
from mmguard.audit.split import Predicted
from mmguard.audit.steps import class_reasons, next_steps, size_notes
from mmguard.audit.suspects import review_labels
from mmguard.findings import listing

_MEMORISED = 0.2  # the mAP's lead on train from which wrong labels there are hard to find


def gather(
    predicted: Predicted, cfg_options: Sequence[str], progress: Callable[[str, int, int], None]
) -> Audit:
    evaluations, suspect_notes = [], []
    suspects: list[Suspect] = []
    weak: dict[str, list[str]] = {}  # for some classes, the splits in which they are weak
    for split in predicted.splits:
        progress(f"Scoring {split.name}", 0, 0)
        evaluations.append(evaluate(split))
        review = review_labels(split)
        suspects.extend(review.suspects)
        if review.too_weak:
            suspect_notes.append(review.too_weak)
        elif review.weak_classes:
            weak.setdefault(listing(review.weak_classes, 6), []).append(split.name)
    for names, splits in weak.items():
        suspect_notes.append(f"The model is too weak to judge {names} in {listing(splits)}.")
    suspects.sort(key=lambda suspect: -suspect.score)
    main = evaluations[0]
    train = next((each for each in evaluations if each.split.name == "train"), None)
    if train and main.map is not None and (train.map or 0) > main.map + _MEMORISED:
        suspect_notes.append(
            f"The mAP is {train.map:.3f} on train and {main.map:.3f} on {main.split.name}, so the "
            "model has probably memorised train, wrong labels included. To find more of those, "
            "audit an earlier checkpoint too."
        )
    notes = [*predicted.notes, *size_notes(main, train)]
    if predicted.own_metric:
        notes.append(
            f"These figures are COCO's, but the run's own metric is {predicted.own_metric}. So "
            "they differ from those in its log. "
            + ("VOC's mAP is closest to mAP50." if "VOC" in predicted.own_metric.upper() else "")
        )
    return Audit(
        predicted.inputs,
        evaluations,
        next_steps(main, train, [suspect for suspect in suspects if suspect.score >= LIKELY]),
        {
            name: " ".join(reason.text for reason in reasons)
            for name, reasons in class_reasons(main, train).items()
        },
        [note.strip() for note in notes],
        suspects,
        suspect_notes,
        cfg_options,
    )
