"""What a repair changes, and why."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Mapping, NamedTuple, Sequence

from mmguard.data.source import Source
from mmguard.findings import Case, Code, Finding
from mmguard.report.cases import as_json, dump_case

FORMAT_VERSION = 1
REPAIR, DROP, LEFT = "repair", "drop", "left"


class Reason(Enum):
    """Each has its action, the code of the finding that it removes, and its words."""

    ENCODING = REPAIR, Code.FILE_ENCODING, "encoding that the loader cannot read"
    SYNTAX = REPAIR, Code.FILE_UNREADABLE, "XML with a bare & or with space before its beginning"
    LINE = REPAIR, Code.ANNOTATION_FORM, "line with something else than a name"
    NUMBER = REPAIR, Code.ANNOTATION_FORM, "value in a form that the loader misreads"
    FIELD = REPAIR, Code.ANNOTATION_FORM, "missing field that the metric needs"
    AREA = REPAIR, Code.ANNOTATION_FORM, "area that is missing or does not fit its box"
    ID_TYPE = REPAIR, Code.ID_TYPE, "id that is not a number"
    ID_REPEATED = REPAIR, Code.ID_DUPLICATE, "id that is used more than once"
    ID_ZERO = REPAIR, Code.METRIC_CEILING, "annotation id 0, which pycocotools takes for no match"
    ORDER = REPAIR, Code.CLASS_ORDER, "categories in another order than in training"
    NAME = REPAIR, Code.CLASS_NAMES, "class name that is spelled otherwise in the class list"
    CATEGORY = REPAIR, Code.CLASS_NAMES, "category that only the other files had"
    PATH = REPAIR, Code.PIPELINE_ERROR, "file name with backslashes, other folders or other case"
    SIZE = REPAIR, Code.IMAGE_SIZE, "size that is not the image's"
    PROVED_FORMAT = REPAIR, Code.BOX_FORMAT, "box in another format, as its mask or area proves"
    NAMED_FORMAT = REPAIR, Code.BOX_FORMAT, "box in the format that --box-format names"
    FRACTIONS = REPAIR, Code.MASK_INVALID, "polygon in fractions of the image"
    INVERTED = REPAIR, Code.BOX_INVERTED, "inverted box"
    OUTLINED = REPAIR, Code.BOX_DEGENERATE, "unusable box, taken from its polygon"
    POLYGON = REPAIR, Code.MASK_INVALID, "polygon in another form, or with a part that has no area"
    RELABELLED = REPAIR, Code.LABEL_DECISION, "wrong class, as you decided"
    REDRAWN = REPAIR, Code.LABEL_DECISION, "wrong box, as you decided"
    ADDED = REPAIR, Code.LABEL_DECISION, "missing box, as you decided"
    FOLLOWS = REPAIR, Code.LABEL_DECISION, "area or rectangular mask that follows its new box"
    MALFORMED = DROP, Code.BOX_NONFINITE, "box that is not four finite numbers"
    FLAT = DROP, Code.BOX_DEGENERATE, "box without width or height"
    OUTSIDE = DROP, Code.BOX_OUTSIDE, "box outside its image"
    DUPLICATE = DROP, Code.BOX_DUPLICATE, "exact duplicate"
    NAMELESS = DROP, Code.ANNOTATION_FORM, "object without a name"
    DANGLING = DROP, Code.ID_DANGLING, "box whose image or category is not in the file"
    MASKLESS = DROP, Code.MASK_INVALID, "object whose polygons have under three points"
    SPARE = DROP, Code.CLASS_NAMES, "spare category with the name of another"
    IMAGE = DROP, Code.PIPELINE_ERROR, "image that is missing or unreadable"
    ORPHANED = DROP, Code.PIPELINE_ERROR, "box of such an image"
    XML = DROP, Code.FILE_UNREADABLE, "image whose XML file is missing, empty or cut off"

    def __init__(self, action: str, code: str, words: str) -> None:
        self.action, self.code, self.words = action, code, words


class Change(NamedTuple):
    """A drop has no ``field``, and the whole entry as ``before``."""

    reason: Reason
    place: Case
    field: str = ""
    before: Any = None
    after: Any = None

    def line(self) -> str:
        reason = self.reason
        values = dict(field=self.field, before=as_json(self.before), after=as_json(self.after))
        return _line(reason.action, reason.code, reason.words, self.place, **values)


@dataclass
class Repair:
    """What became of one annotation file.

    Attributes:
        copy: The same source with the paths of its copy. None if nothing was changed.
        unconverted: The finding on boxes that speak against the format that the user has named.
        decided: What has come of the decisions on its images, by their numbers.
    """

    original: Source
    splits: tuple[str, ...]
    changes: list[Change] = field(default_factory=list)
    copy: Source | None = None
    unconverted: Sequence[Finding] = ()
    decided: Mapping[int, str] = field(default_factory=dict)

    @property
    def counts(self) -> dict[Reason, int]:
        counts = Counter(change.reason for change in self.changes)
        return {reason: counts[reason] for reason in Reason if counts[reason]}

    @property
    def moves_the_metric(self) -> bool:
        unscored = {Reason.ENCODING, Reason.SYNTAX, Reason.LINE, Reason.FIELD, Reason.PATH}
        return set(self.splits) != {"train"} and not set(self.counts) <= unscored


def lines_left(found: Finding) -> list[str]:
    """Return one for each case of a finding that remains."""
    cases = found.cases or [Case(next(iter(found.location.files), ""))]
    return [_line(LEFT, found.code, case.text or found.subject, case) for case in cases]


def _line(action: str, code: str, reason: str, place: Case, **more: Any) -> str:
    where = {key: value for key, value in dump_case(place).items() if key != "text"}
    head = dict(format=FORMAT_VERSION, action=action, code=str(code), reason=reason)
    return json.dumps({**head, **where, **more}) + "\n"
