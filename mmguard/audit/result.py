"""What an audit finds: all that the terminal, the JSON and the page show.

docs/reference/formats.md describes the fields that are also in the JSON. An AP is a fraction from 0
to 1, and None where there is no box to find.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Mapping, NamedTuple, Sequence, Tuple

import numpy as np

from mmguard.audit.split import Id, Split
from mmguard.explain.health import NEAR_ZERO
from mmguard.findings import counted

FORMAT = 1  # of the JSON
Box = Tuple[float, float, float, float]  # x, y, width, height, as in a ``Split``
LIKELY = 0.5  # the score from which a suspect is counted as likely


class Kind(str, Enum):
    WRONG_CLASS = "wrong-class"
    WRONG_BOX = "wrong-box"
    MISSING_BOX = "missing-box"


class Suspect(NamedTuple):
    """A label that is probably wrong, or missing. All fields are plain values."""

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

    @property
    def label_name(self) -> str:
        """Only COCO has ids. Elsewhere, the objects of an image are counted."""
        noun = "annotation" if self.annotation_file.lower().endswith(".json") else "object"
        return f"{noun} {self.annotation_id}"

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


class ClassScore(NamedTuple):
    """How well one class is found in one split. ``threshold`` is None if nothing is right."""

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
    """``boxes`` of the class ``labelled``, which is ``share`` of them, are predicted as another.

    For ``suspects`` of those, it is probably the label that is wrong.
    """

    labelled: str
    predicted: str
    boxes: int
    share: float
    suspects: int = 0

    def __str__(self) -> str:
        boxes = f"{counted(self.boxes, 'box', 'boxes')} ({self.share:.0%})"
        suspects = f", of which {self.suspects:,} may have a wrong label" if self.suspects else ""
        return f"{self.labelled} is predicted as {self.predicted} in {boxes}{suspects}"


class ImageScore(NamedTuple):
    """An image's errors, with each class at its best threshold.

    All are rows: of the image, of the ``missed`` annotations, and of its predictions.
    """

    row: int
    missed: Sequence[int]
    false: Sequence[int]
    found: Sequence[int]


@dataclass
class Evaluation:
    """Where the mAP of one split goes.

    Attributes:
        classes: In the order of ``split.categories``.
        confusions, worst_images: The most frequent first, and the worst first.
        strays: The rows of the predictions that reach their threshold, and lie on no label.
    """

    split: Split
    map: float | None
    map50: float | None
    map75: float | None
    margin: float | None
    by_size: dict[str, float | None]
    boxes_by_size: dict[str, int]
    classes: Sequence[ClassScore]
    losses: dict[Loss, float]
    confusions: Sequence[Confusion]
    worst_images: Sequence[ImageScore]
    strays: np.ndarray

    @property
    def scored(self) -> list[ClassScore]:
        """The classes that have boxes, the worst first."""
        return sorted((c for c in self.classes if c.ap is not None), key=lambda c: c.ap or 0)

    def dump(self) -> dict[str, object]:
        images = self.split.images
        return {
            "images": len(images),
            "boxes": sum(each.boxes for each in self.classes),
            "predictions": len(self.split.predictions.scores),
            **{key: getattr(self, key) for key in ("map", "map50", "map75", "margin", "by_size")},
            "losses": {loss.value: gain for loss, gain in self.losses.items()},
            "classes": [
                {**each._asdict(), "losses": {k.value: gain for k, gain in each.losses.items()}}
                for each in self.classes
            ],
            "confusions": [each._asdict() for each in self.confusions],
            "worst_images": [
                {
                    "file": images.files[each.row],
                    "image_id": images.ids[each.row],
                    "missed": len(each.missed),
                    "false": len(each.false),
                    "found": len(each.found),
                }
                for each in self.worst_images
            ],
        }


class Step(NamedTuple):
    """A thing to do next. ``title`` says what is wrong, and ``action`` what to change."""

    code: str
    title: str
    action: str
    evidence: Sequence[str]
    gain: float | None = None


@dataclass(repr=False)
class Audit:
    """All texts may hold the user's names, and are not escaped.

    Attributes:
        evaluations: Val first, if there is one, and then train. ``steps`` are about the first.
        suspect_notes: Where the model cannot judge the labels, in whole sentences. A second line
            is a command.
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
        return {
            "format": FORMAT,
            "passed": self.passed,
            "inputs": self.inputs,
            "steps": [step._asdict() for step in self.steps],
            "class_reasons": self.class_reasons,
            "notes": [*self.notes, *self.suspect_notes],
            "splits": {each.split.name: each.dump() for each in self.evaluations},
            "suspects": [{**each._asdict(), "kind": each.kind.value} for each in self.suspects],
        }

    def __str__(self) -> str:
        from mmguard.audit.text import as_text

        return as_text(self)
