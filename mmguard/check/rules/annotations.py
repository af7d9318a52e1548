"""Run the rules on annotations over each dataset of a run. The command and the hook share it.

A rule is a function with ``@annotation_rule``.
"""

from __future__ import annotations

import gc
import os
from contextlib import contextmanager, suppress
from types import MappingProxyType
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from mmguard.check.class_counts import class_changes
from mmguard.check.result import Review
from mmguard.check.rules import classes
from mmguard.check.rules.boxes import check_boxes, check_crowding
from mmguard.check.rules.filters import apply_filters, check_filters, check_summary, summarise
from mmguard.check.rules.overlap import Fingerprint, check_overlap
from mmguard.data.coco import read_coco
from mmguard.data.source import Form, Source
from mmguard.data.table import Table
from mmguard.data.text import Misencoded, Unreadable, misencoded
from mmguard.data.voc import read_voc
from mmguard.findings import Code, Finding, Fix, Severity
from mmguard.report.problems import problem


class ModelFacts(NamedTuple):
    """What the rules need to know of the model.

    Attributes:
        counts: Each ``num_classes``, by its key path.
        fixed_classes: False where labels are positions in a prompt, so that splits may differ.
        pairs_boxes: Whether it has an assigner whose memory grows with the number of boxes.
        settings: The model's config.
    """

    counts: Mapping[str, int]
    fixed_classes: bool = True
    pairs_boxes: bool = False
    settings: Mapping[str, Any] = MappingProxyType({})


AnnotationRule = Callable[[Table, ModelFacts], Iterable[Finding]]
ANNOTATION_RULES: list[AnnotationRule] = []


def annotation_rule(rule: AnnotationRule) -> AnnotationRule:
    ANNOTATION_RULES.append(rule)
    return rule


@annotation_rule
def invalid_boxes(table: Table, model: ModelFacts) -> Iterable[Finding]:
    return check_boxes(table)


@annotation_rule
def crowded_images(table: Table, model: ModelFacts) -> Iterable[Finding]:
    return check_crowding(table) if table.source.trains and model.pairs_boxes else ()


class DatasetChecker:
    """Adds to ``review``. Call ``read`` or ``examine`` for each source, and then ``compare``."""

    def __init__(self, review: Review, model: ModelFacts, sources: Sequence[Source]) -> None:
        self.tables: list[Table] = []
        self._review = review
        self._model = model
        self._sources = sources
        self._boxes: dict[str, tuple[Source, dict[str, int]]] = {}
        self._meanings = {source.setting: (source, source.names) for source in sources}
        for source in sources:
            review.add([*classes.check_class_list(source), *_check_metric(source)], source.split)

    def read(self, source: Source, content: Any = None) -> Table | None:
        """Check a COCO or VOC source. ``content`` is COCO's parsed file, if it is at hand."""
        try:
            with without_collections():
                is_coco = source.form is Form.COCO
                table, problems = read_coco(source, content) if is_coco else read_voc(source)
        except Unreadable as error:
            self._review.add([_unreadable(source, error)], source.split)
            return None
        apply_filters(table)
        self.examine(table, [*problems, *self._check_names(table)])
        return table

    def read_names(self, source: Source) -> None:
        """Check only the class names, of a file that may be COCO and has a loader of its own."""
        with suppress(Unreadable), without_collections():
            problems = classes.check_names(read_coco(source)[0])
            self._review.add((p for p in problems if p.code is Code.CLASS_NAMES), source.split)

    def examine(self, table: Table, problems: Sequence[Finding]) -> None:
        source, summary = table.source, summarise(table)
        self.tables.append(table)
        if source.form is Form.OTHER:
            self._meanings[source.setting] = source, source.names  # some read them from a file
        with np.errstate(all="ignore"):
            for rule in ANNOTATION_RULES:
                problems = [*problems, *rule(table, self._model)]
        is_alone = sum(other.split == source.split for other in self._sources) == 1
        is_scored = source.split == "val" and (source.metric.coco or source.form is Form.VOC)
        is_whole = (source.trains or is_scored) and is_alone and source.form is not Form.OTHER
        if is_whole:
            self._boxes[source.split] = source, classes.boxes_by_class(table)
        self._review.add(
            [*problems, *check_summary(summary, is_whole), *check_filters(summary, source)],
            source.split,
        )
        self._review.enter(summary)

    def compare(self, fingerprint: Fingerprint | None = None) -> None:
        self._review.add(check_overlap(self._sources, self.tables, fingerprint))
        if not self._model.fixed_classes:
            for source, _ in self._meanings.values():
                self._review.add(classes.check_prompt(source, self._model.settings), source.split)
            return
        for source, _ in self._meanings.values():
            self._review.add(
                classes.check_heads(source, self._model.counts, self._model.settings), source.split
            )
        if {"train", "val"} <= set(self._boxes) and self._review.passes(strict=True):
            self._review.add(
                classes.check_empty(self._boxes["train"][1], *self._boxes["val"]), "val"
            )
        if self._model.counts:
            meanings = [(source, names) for source, names in self._meanings.values() if names]
            self._review.add(classes.check_agreement(meanings))

    def _check_names(self, table: Table) -> list[Finding]:
        """A wrong list is not compared with other lists, nor with heads if its length is wrong."""
        problems, source = list(classes.check_names(table)), table.source
        errors = [item for item in problems if item.severity is Severity.ERROR]
        self._meanings[source.setting] = source, () if errors else classes.learned_names(table)
        if any(item.facts.classes != len(source.names) for item in errors):
            del self._meanings[source.setting]
        return [self._with_others(self._with_heads(item), source) for item in problems]

    def _with_others(self, found: Finding, source: Source) -> Finding:
        """A new class list for one dataset alone may set it apart from those that share the old."""
        changes = dict(found.config_fixes[0].changes) if found.config_fixes else {}
        names = changes.get(f"{source.key_path}.{source.class_key}")
        if not names or (len(names) != len(source.names) and not source.default_classes):
            return found  # what one file lacks, the others may have boxes of
        alike = (other for other in self._sources if other.classes == source.classes)
        for_all = {**{f"{s.key_path}.{s.class_key}": names for s in alike}, **changes}
        return (
            found.with_config_fixes((*found.config_fixes, Fix(changes=for_all)))
            if for_all != changes
            else found
        )

    def _with_heads(self, found: Finding) -> Finding:
        """A class list of another length needs heads of that size."""
        model, count = self._model, found.facts.classes
        wrong = [path for path, value in model.counts.items() if count and value != count]
        if not (found.config_fixes and count and wrong):
            return found
        changes = {
            **found.config_fixes[0].changes,
            **class_changes(dict(model.settings), wrong, count),
        }
        return found.with_config_fixes((Fix(changes=changes),))


def _unreadable(source: Source, why: Unreadable) -> Finding:
    if isinstance(why, Misencoded):
        return misencoded(source.ann_file, str(why))
    path, fix, details = source.ann_file, "Export the file again, or fix it there.", []
    if not os.path.isfile(path):
        fix = "Set data_root and ann_file. Relative paths start at the folder that you run from."
        if "\\" in path and os.path.isfile(path.replace("\\", "/")):
            fix = "Write the path with / in place of \\."
        elif source.split == "test":
            details.append(
                "Training does not need it. If you have no test set, give it val's settings."
            )
    return problem(
        Severity.ERROR,
        Code.FILE_UNREADABLE,
        f"{path} {why}",
        *details,
        fix=fix,
        settings=() if os.path.isfile(path) else (source.setting,),
        files=(path,),
    )


def _check_metric(source: Source) -> Iterator[Finding]:
    own, other = source.ann_file, source.metric.ann_file
    if source.form is Form.COCO and other and os.path.realpath(own) != os.path.realpath(other):
        exists = os.path.isfile(other)
        yield problem(
            Severity.WARNING if exists else Severity.ERROR,
            Code.METRIC_FILE,
            f"the metric reads {other}, but the dataset {own}",
            "Unless both have the same ids, it fails or is wrong."
            if exists
            else "That is missing.",
            fix=f"Give the metric ann_file={own!r}.",
            fixes=[Fix(changes={f"{source.metric.setting}.ann_file": own})],
            settings=(source.metric.setting,),
            files=(other,),
        )


@contextmanager
def without_collections() -> Iterator[None]:
    """Parsing makes millions of objects and no cycle. Searching them would double its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
