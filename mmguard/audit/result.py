"""What an audit finds: all that the terminal, the JSON and the page show.

An AP is a fraction from 0 to 1, and None where there is no box to find.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Mapping, NamedTuple, Sequence, Tuple

from mmguard.audit.split import Id, Split
from mmguard.explain.health import NEAR_ZERO

Box = Tuple[float, float, float, float]  # x, y, width, height, as in a ``Split``
LIKELY = 0.5  # the score from which a suspect is counted as likely


class Kind(str, Enum):
    WRONG_CLASS = "wrong-class"
    WRONG_BOX = "wrong-box"
    MISSING_BOX = "missing-box"


class Suspect(NamedTuple):
    """A label that is probably wrong, or missing. Make one with ``Suspect.at``.

    Its fields are plain Python values, and are the keys of a suspect in the JSON.

    Attributes:
        split: The name of its split.
        file, image_id, annotation_file: Those of its image in ``Images``.
        annotation_id: As in ``Annotations``, and None for a missing box.
        score: From 0 to 1. The higher it is, the more probably the label is wrong.
        bbox, category: The proposal: what the object's label would be after the correction.
        label_bbox, label_category: The label as it is now, and None for a missing box.
    """

    kind: Kind
    split: str
    file: str
    image_id: Id
    annotation_id: Id | None
    score: float
    bbox: Box
    category: str
    label_bbox: Box | None
    label_category: str | None
    annotation_file: str

    @classmethod
    def at(
        cls, split: Split, kind: Kind, score: float, prediction: int, annotation: int | None = None
    ) -> Suspect:
        """Propose the class, the box or the whole of a prediction. The last two are rows."""
        images, labels, predictions = split.images, split.annotations, split.predictions
        image = predictions.image[prediction]
        x, y, width, height = (round(side, 2) for side in predictions.boxes[prediction].tolist())
        box, category = (x, y, width, height), split.categories[predictions.category[prediction]]
        key, label_box, label_category = None, None, None
        if annotation is not None:
            x, y, width, height = labels.boxes[annotation].tolist()
            key, label_box = labels.ids[annotation], (x, y, width, height)
            label_category = split.categories[labels.category[annotation]]
            if kind is Kind.WRONG_CLASS:
                box = label_box
            else:
                category = label_category
        place = split.name, images.files[image], images.ids[image], key
        labelled = label_box, label_category, images.annotation_files[image]
        return cls(kind, *place, float(score), box, category, *labelled)


class LabelReview(NamedTuple):
    """The judgement of one split's labels.

    Attributes:
        suspects: Best first.
        too_weak: If the model is too weak to judge this split, a sentence that says so and why.
        weak_classes: The classes whose labels it cannot judge, if it can judge the others.
    """

    suspects: Sequence[Suspect]
    too_weak: str = ""
    weak_classes: Sequence[str] = ()


class Loss(str, Enum):
    """TIDE's kinds of error. The values are the keys in the JSON."""

    WRONG_CLASS = "wrong-class"
    POOR_BOX = "poor-box"
    BOTH = "class-and-box"
    DUPLICATE = "duplicate"
    BACKGROUND = "background"
    MISSED = "missed"

    @property
    def words(self) -> str:
        return _LOSS_WORDS[self]


_LOSS_WORDS = {
    Loss.WRONG_CLASS: "wrong classes",
    Loss.POOR_BOX: "poor boxes",
    Loss.BOTH: "wrong class and poor box",
    Loss.DUPLICATE: "duplicates",
    Loss.BACKGROUND: "background",
    Loss.MISSED: "missed objects",
}


class ClassScore(NamedTuple):
    """How well one class is found in one split.

    Attributes:
        boxes: How many the metric counts.
        side: The square root of its median box's area, in pixels of the original image.
        resized_side: The same after the test pipeline's resize, if that is known.
        threshold: The score from which to keep predictions, for the best F1 at an IoU of 0.5.
            It is None if no prediction is right.
        precision, recall: At that threshold.
        losses: As in ``Evaluation``, for its own AP.
    """

    name: str
    boxes: int
    ap: float | None
    ap50: float | None
    side: float | None
    resized_side: float | None
    threshold: float | None
    precision: float | None
    recall: float | None
    losses: Mapping[Loss, float]


class Confusion(NamedTuple):
    """``boxes`` of the class ``labelled``, which is ``share`` of them, are taken for another."""

    labelled: str
    predicted: str
    boxes: int
    share: float


class ImageScore(NamedTuple):
    """An image's errors, with each class at its best threshold.

    Attributes:
        row: In the split's ``Images``.
        missed: The rows of the annotations that were not found.
        false: The rows of the predictions that are wrong.
        found: The rows of the predictions that are right.
    """

    row: int
    missed: Sequence[int]
    false: Sequence[int]
    found: Sequence[int]


@dataclass
class Evaluation:
    """Where the mAP of one split goes.

    Attributes:
        map, map50, map75, map95: COCO's, as pycocotools computes them.
        margin: With other images of the same kind, ``map`` would be within this, 95 times in 100.
        by_size: The mAP of "small", "medium" and "large" boxes.
        classes: In the order of ``split.categories``.
        losses: How much the mAP at an IoU of 0.5 would rise without each kind of error (TIDE).
        confusions: The most frequent first.
        worst_images: The worst first; at most 20.
    """

    split: Split
    map: float | None
    map50: float | None
    map75: float | None
    map95: float | None
    margin: float | None
    by_size: dict[str, float | None]
    classes: Sequence[ClassScore]
    losses: dict[Loss, float]
    confusions: Sequence[Confusion]
    worst_images: Sequence[ImageScore]


class Step(NamedTuple):
    """A thing to do next.

    Attributes:
        code: Its kind, for programs.
        title: What is wrong, in a short sentence.
        action: What to change.
        evidence: Whole sentences.
        gain: An estimate of what it could add to ``Evaluation.map``.
    """

    code: str
    title: str
    action: str
    evidence: Sequence[str]
    gain: float


@dataclass(repr=False)
class Audit:
    """All texts may hold the user's names, and are not escaped.

    Attributes:
        inputs: The paths that it was made from, by their role: "config" and "checkpoint", or
            "annotations" and "predictions".
        evaluations: Val first, if there is one, and then train. ``steps`` are about the first.
        steps: At most three, the greatest gain first.
        class_reasons: For each class whose AP is near 0, by its name, a sentence that says why.
        notes: What limits the figures, in whole sentences: a val set that is too small, or the
            run's own metric if that is another.
        suspects: Those of all splits, best first.
        suspect_notes: Where the model cannot judge the labels, in whole sentences.
        cfg_options: The changes to the config, as on the command line.
    """

    inputs: dict[str, str]
    evaluations: Sequence[Evaluation]
    steps: Sequence[Step]
    class_reasons: dict[str, str]
    notes: Sequence[str]
    suspects: Sequence[Suspect]
    suspect_notes: Sequence[str]
    cfg_options: Sequence[str] = ()

    @property
    def passed(self) -> bool:
        """Whether the exit status is 0: it is 1 for an mAP near 0, as with ``explain``."""
        score = self.evaluations[0].map
        return score is None or score >= NEAR_ZERO

    def dump(self) -> dict[str, object]:
        """Return what ``--json`` prints."""
        from mmguard.audit.as_json import as_json

        return as_json(self)

    def __str__(self) -> str:
        from mmguard.audit.text import as_text

        return as_text(self)
