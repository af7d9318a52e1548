"""Apply a person's decisions to one file, where they still fit it.

They come after the repairs, so no conversion touches an accepted box, and before annotations get
new ids. All are judged before any is applied.
"""

from __future__ import annotations

import unicodedata
from collections import defaultdict
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np

from mmguard.audit.decisions import Decision
from mmguard.audit.result import Kind
from mmguard.audit.split import id_text, paired_iou, rows_by
from mmguard.check.repair.editor import NewBox
from mmguard.check.repair.state import State
from mmguard.data.source import Form
from mmguard.targets.boxes import show_box

APPLIED = ""
_SAME_NUMBER = 0.011  # as files round to two decimals
_SAME_OBJECT = 0.8  # IoU


class _Misfit(Exception):
    """Its text says why a decision does not fit."""


class _Target(NamedTuple):
    decision: Decision
    image: int
    row: int | None  # None for a missing box


def apply_decisions(state: State, decisions: Sequence[Decision]) -> dict[int, str]:
    """Return, by number, ``APPLIED`` or why not. Leave out those of images that are not here."""
    labels, outcomes = _Labels(state), {}
    by_image: dict[int, list[_Target]] = defaultdict(list)
    for decision in decisions:
        try:
            for target in labels.find(decision):
                by_image[target.image].append(target)
                outcomes[decision.number] = APPLIED
        except _Misfit as error:
            outcomes[decision.number] = str(error)
    for targets in by_image.values():
        outcomes.update(_contradictions(targets))
    classes, boxes, added = {}, {}, []
    for decision, image, row in (target for targets in by_image.values() for target in targets):
        if not decision.is_accepted or outcomes[decision.number] != APPLIED:
            continue
        if row is None:
            added.append(NewBox(image, decision.category, tuple(decision.bbox)))
        elif decision.kind is Kind.WRONG_CLASS:
            classes[row] = decision.category
        else:
            boxes[row] = decision.bbox
    state.editor.relabel(classes)
    state.editor.redraw(boxes)
    state.editor.add_boxes(list(dict.fromkeys(added)))
    return outcomes


class _Labels:
    """A file's labels, with the boxes that the audit would read."""

    def __init__(self, state: State) -> None:
        self._state, self._editor, self._table = state, state.editor, state.table
        table = state.table
        self._boxes = table.given
        if table.source.form is Form.VOC:
            self._boxes = np.hstack([table.boxes[:, :2], table.boxes[:, 2:] - table.boxes[:, :2]])
        self._listed = table.listed
        self._rows = rows_by(table.image + 1, len(table.files) + 1)[1:]
        self._images = {
            (id_text(key), _plain_name(file)): image
            for image, (key, file) in enumerate(zip(table.image_ids, table.files))
        }
        self._repaired = {
            (id_text(change.place.image_id), id_text(change.place.annotation_id)): change.reason
            for change in self._editor.changes
            if change.field in ("", "bbox", "bndbox")
        }

    def find(self, decision: Decision) -> Iterator[_Target]:
        """Yield what it is about, if its image is here. Raises ``_Misfit``."""
        image = self._images.get((id_text(decision.image_id), _plain_name(decision.file)))
        if image is None:
            self._refuse_if_repaired(decision.image_id, None, "its image")
            return
        if self._state.uncertain[image]:
            raise _Misfit("the file does not tell which boxes belong to its image")
        row = None
        if decision.kind is Kind.MISSING_BOX:
            self._check_image(decision, image)
        else:
            row = self._find_label(decision, image)
        if decision.kind is not Kind.WRONG_BOX and not self._editor.has_class(decision.category):
            raise _Misfit(f"the dataset has no class {decision.category!r}")
        if decision.kind is not Kind.WRONG_CLASS:
            self._check_box(decision, image, row)
        yield _Target(decision, image, row)

    def _find_label(self, decision: Decision, image: int) -> int:
        key, rows = id_text(decision.annotation_id), self._rows[image].tolist()
        rows = [row for row in rows if id_text(self._editor.original_id(self._table, row)) == key]
        for row in rows:
            is_there = _is_among(decision.label_bbox, self._boxes[[row]])
            if is_there and self._table.name(row) == decision.label_category:
                return row
        self._refuse_if_repaired(decision.image_id, decision.annotation_id, "this box")
        if not rows:
            raise _Misfit("its image no longer has this annotation")
        name, box = self._table.name(rows[0]), self._boxes[rows[0]]
        is_moved = _is_among(decision.bbox, box[None], within=2)  # VOC has whole pixels
        if name == decision.category if decision.kind is Kind.WRONG_CLASS else is_moved:
            raise _Misfit("the label is already as proposed")
        raise _Misfit(
            f"the label has changed since the audit. It was {decision.label_category!r} at "
            f"{show_box(np.array(decision.label_bbox))}, and is {name!r} at {show_box(box)}"
        )

    def _check_image(self, decision: Decision, image: int) -> None:
        rows = self._rows[image]
        near = rows[paired_iou(np.array([decision.bbox]), self._boxes[rows]) >= _SAME_OBJECT]
        if len(near):
            raise _Misfit(f"the object already has a label, as {self._table.name(near[0])!r}")
        if decision.image_boxes:
            is_same = any(_is_among(box, self._boxes[rows]) for box in decision.image_boxes)
        else:
            is_same = decision.image_boxes is None or not self._listed[rows].any()
        if not is_same:
            raise _Misfit("its image has other boxes than in the audit, so it may be another image")

    def _check_box(self, decision: Decision, image: int, row: int | None) -> None:
        x, y, width, height = decision.bbox
        is_outside = min(x + width, y + height) <= 0 or ((x, y) >= self._table.sizes[image]).any()
        if min(width, height) < 1 or is_outside:
            raise _Misfit("the proposed box is outside the image, or under a pixel wide or high")
        if self._state.mismatch:
            raise _Misfit("the file's boxes are probably in another format. Convert them first")
        if self._editor.needs_mask(row, decision.bbox):
            raise _Misfit("the config uses masks, and the proposal has none. Draw it yourself")

    def _refuse_if_repaired(self, image: Any, annotation: Any, what: str) -> None:
        reason = self._repaired.get((id_text(image), id_text(annotation)))
        if reason:
            raise _Misfit(f"--fix has just changed or dropped {what} ({reason.words})")


def _contradictions(targets: Sequence[_Target]) -> Iterator[tuple[int, str]]:
    """Take those of one image. A label may get both another class and another box."""
    boxes = np.array([target.decision.bbox for target in targets], float)
    for one, _, row in targets:
        are_near = paired_iou(np.array([one.bbox]), boxes) >= _SAME_OBJECT
        for (other, _, other_row), is_near in zip(targets, are_near.tolist()):
            is_same_question = (one.kind, row) == (other.kind, other_row)
            if is_same_question and (one.bbox, one.category) == (other.bbox, other.category):
                if not other.is_accepted:
                    yield one.number, f"decision {other.number} rejects the same proposal"
            elif other.is_accepted and is_same_question and row is not None:
                yield one.number, f"decision {other.number} changes this label in another way"
            elif other.is_accepted and is_near and Kind.WRONG_CLASS not in (one.kind, other.kind):
                yield one.number, f"decision {other.number} puts another box on the same object"


def _is_among(box: Any, boxes: np.ndarray, within: float = _SAME_NUMBER) -> bool:
    return bool((np.abs(boxes - box) <= within).all(1).any())


def _plain_name(file: str) -> str:
    """A repair may have changed its folders or its case."""
    return unicodedata.normalize("NFC", file.replace("\\", "/").rpartition("/")[2]).casefold()
