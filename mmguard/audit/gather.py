"""Make the whole audit from the splits and their predictions."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Iterator, Sequence

import numpy as np

from mmguard.audit.evaluation import evaluate
from mmguard.audit.metric import MAX_PREDICTIONS
from mmguard.audit.reasons import FEW_TO_TELL, class_reasons
from mmguard.audit.result import LIKELY, Audit, Evaluation, Suspect
from mmguard.audit.split import Predicted
from mmguard.audit.steps import next_steps, train_of
from mmguard.audit.suspects import review_labels
from mmguard.audit.work_dir import earlier_checkpoint
from mmguard.data.probes import ProgressCallback
from mmguard.findings import counted, listing
from mmguard.report.text import printable, shell_word

_WIDE_MARGIN, _FEW_IMAGES = 0.05, 30
# Wrong labels in train are hard to find from this lead over val's mAP, or else from this mAP50.
_MEMORISED_LEAD, _MEMORISED_ALONE = 0.2, 0.9


def gather(predicted: Predicted, cfg_options: Sequence[str], progress: ProgressCallback) -> Audit:
    evaluations, suspect_notes = [], []
    suspects: list[Suspect] = []
    for split in predicted.splits:
        progress(f"Scoring {split.name}", 0, 0)
        evaluation, review = evaluate(split), review_labels(split)
        pairs = Counter(
            (s.label_category, s.category) for s in review.suspects if s.score >= LIKELY
        )
        evaluation.confusions = [
            each._replace(suspects=min(each.boxes, pairs[each.labelled, each.predicted]))
            for each in evaluation.confusions
        ]
        evaluations.append(evaluation)
        suspects.extend(review.suspects)
        if review.too_weak:
            suspect_notes.append(review.too_weak)
        elif review.weak_classes:
            names = printable(listing(review.weak_classes, 6))
            suspect_notes.append(f"The model is too weak to judge {names} in {split.name}.")
    suspects.sort(key=lambda suspect: -suspect.score)
    main, train = evaluations[0], train_of(evaluations)
    if train:
        suspect_notes += _memorised(main, train, predicted.inputs, cfg_options)
    likely = [suspect for suspect in suspects if suspect.score >= LIKELY]
    return Audit(
        predicted.inputs,
        evaluations,
        next_steps(evaluations, likely, predicted.trend),
        {name: " ".join(why.values()) for name, why in class_reasons(main, train).items()},
        [*predicted.notes, *_limits(main, train)],
        suspects,
        suspect_notes,
        cfg_options,
    )


def _memorised(
    main: Evaluation, train: Evaluation, inputs: dict[str, str], cfg_options: Sequence[str]
) -> Iterator[str]:
    if train is main and (train.map50 or 0) >= _MEMORISED_ALONE:
        fact = f"The mAP50 is {train.map50:.3f} on train"
    elif main.map is not None and (train.map or 0) > main.map + _MEMORISED_LEAD:
        fact = f"The mAP is {train.map:.3f} on train and {main.map:.3f} on val"
    else:
        return
    text = (
        f"{fact}. So the model has probably memorised train, and many wrong labels there stay "
        "hidden. To find them, audit an earlier checkpoint too"
    )
    earlier = earlier_checkpoint(Path(inputs["checkpoint"])) if "checkpoint" in inputs else None
    if earlier:
        words = ["mmguard audit", shell_word(inputs["config"]), shell_word(earlier)]
        words += ["--cfg-options", *map(shell_word, cfg_options)] if cfg_options else []
        yield f"{text}:\n{' '.join(words)}"
    else:
        yield f"{text}. If you have none, train again for a quarter of the epochs, in a new folder."


def _limits(main: Evaluation, train: Evaluation | None) -> Iterator[str]:
    """Say what makes the figures uncertain, or different from what the user expects."""
    name, labels = main.split.name, main.split.annotations
    if main.map is None:
        yield f"The {name} set has no box to find, so it has no mAP."
        return
    if len(main.split.images) < _FEW_IMAGES or (main.margin or 0) > _WIDE_MARGIN:
        margin = f" by ±{main.margin:.2f}" if main.margin else ""
        yield (
            f"The mAP is uncertain{margin}, because the {name} set is too small: it has "
            f"{counted(labels.counted.sum(), 'box', 'boxes')} in "
            f"{counted(len(main.split.images), 'image')}."
        )
    rare = [
        f"{each.name} ({each.boxes})"
        for each, trained in zip(main.classes, (train or main).classes)
        if each.boxes < FEW_TO_TELL and (each.boxes or trained.boxes)
    ]
    if rare:
        yield f"The {name} set has too few boxes to tell the AP of {listing(rare)}."
    crowded = (np.bincount(labels.image[labels.counted]) > MAX_PREDICTIONS).sum()
    if crowded:
        yield (
            f"{counted(crowded, 'image has', 'images have')} over {MAX_PREDICTIONS} boxes. COCO's "
            f"metric scores only {MAX_PREDICTIONS} predictions of a class in an image, and most "
            "detectors give no more in all. So objects can count as missed for that reason alone."
        )
    if {0, "0"} & set(labels.ids):
        yield (
            "An annotation has the id 0, which pycocotools takes for no match. That lowers the mAP "
            "a little, there and here. Number the annotations from 1."
        )
