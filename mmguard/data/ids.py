"""The ids of a COCO file: duplicates, references to nothing, and numbers in quotes."""

from __future__ import annotations

import math
from collections import defaultdict
from itertools import repeat
from typing import Any, Iterator, Sequence

import numpy as np

from mmguard.data.fields import as_number
from mmguard.data.table import Table
from mmguard.findings import Case, Code, Finding, Severity, counted, listing
from mmguard.report.cases import Cases
from mmguard.report.problems import problem, problem_in

_RENUMBER = "Give each a unique whole number, starting at 1."


class Link:
    """The annotations' references to images or to categories. An unusable id is None.

    Attributes:
        rows: Where each reference leads, or -1. Of equal ids the last counts, as in pycocotools.
        shadowed: Which of the targets cannot be reached for that reason.
    """

    def __init__(self, noun: str, ids: Sequence[Any], references: Sequence[Any]) -> None:
        indices = {key: index for index, key in enumerate(ids) if key is not None}
        self.noun, self.ids, self.references = noun, ids, references
        self.rows = np.fromiter(map(indices.get, references, repeat(-1)), int, len(references))
        self.shadowed = np.ones(len(ids), bool)
        self.shadowed[list(indices.values())] = False


def check_ids(table: Table, images: Link, categories: Link) -> Iterator[Finding]:
    yield from _duplicates(table, "annotation", table.ids, "The loader refuses the file.")
    yield from _duplicates(
        table, "image", images.ids, "The last of these images gets all their boxes."
    )
    yield from _duplicates(table, "category", categories.ids, "Their boxes all get the same label.")
    for link in (images, categories):
        yield from _dangling(table, link)
    if str in set(map(type, table.ids)):
        yield from table.about_boxes(
            Severity.NOTE,
            Code.ID_TYPE,
            np.array([type(key) is str and not math.isnan(as_number(key)) for key in table.ids]),
            "whose id is in quotes",
            lambda row: "has a string as its id",
            "MMDetection accepts that, but other tools may not.",
            fix="Write every id as a number, without quotes.",
        )
    if table.source.metric.coco:
        yield from _for_the_metric(table, images)
    if table.source.metric.classwise:
        yield from _check_ascent(table, categories)


def _duplicates(table: Table, noun: str, ids: Sequence[Any], effect: str) -> Iterator[Finding]:
    if len(set(ids)) == len(ids):
        return
    places = defaultdict(list)
    for index, key in enumerate(ids):
        places[key].append(index)
    shared = [key for key, indices in places.items() if indices[1:] and key is not None]

    def case(key: Any) -> Case:
        last, file = places[key][-1], table.source.ann_file
        text = f"id {key!r} is at indices {listing(f'[{n}]' for n in places[key])} of the list."
        if noun == "annotation":
            return table.case(table.image[last], last, text)
        return (
            table.case(last, None, text) if noun == "image" else Case(file, None, None, text, file)
        )

    if shared:
        yield problem_in(
            Cases(shared, case),
            Severity.ERROR,
            Code.ID_DUPLICATE,
            f"{counted(len(shared), f'{noun} id')} used more than once in {table.source.title}",
            effect,
            fix=f"{_RENUMBER} Were several files merged?",
            files=(table.source.ann_file,),
        )


def _dangling(table: Table, link: Link) -> Iterator[Finding]:
    lost = [row for row in np.flatnonzero(link.rows < 0) if link.references[row] is not None]
    if not lost:
        return
    key, references = f"{link.noun}_id", link.references
    spelled = {str(other): other for other in link.ids}
    quoted, unknown = np.zeros((2, len(references)), bool)
    for row in lost:
        (quoted if str(references[row]) in spelled else unknown)[row] = True
    yield from table.about_boxes(
        Severity.ERROR,
        Code.ID_TYPE,
        quoted,
        f"whose {key} has a different type than the {link.noun}'s id",
        lambda row: f"has {key} {references[row]!r}, for {spelled[str(references[row])]!r}",
        "These do not match, so the loader drops the box.",
        fix="Write every id as a number, without quotes.",
    )
    shift = shift_of(link)
    yield from table.about_boxes(
        Severity.ERROR if shift else Severity.WARNING,
        Code.ID_DANGLING,
        unknown,
        f"whose {link.noun} is not",
        lambda row: f"has {key} {references[row]!r}",
        "The loader drops such boxes silently.",
        shift,
        fix=f"Make each {key} the id of its {link.noun}"
        + ("." if shift else f", or add the {link.noun}, or remove the annotation."),
    )


def shift_of(link: Link) -> str:
    """Recognise references that count from 0 where the ids count from 1, or the reverse."""
    ids, used = set(link.ids), set(link.references)
    if not ids or used <= ids or not set(map(type, ids | used)) <= {int}:
        return ""
    for step in (1, -1):
        if {key + step for key in used} <= ids and min(ids) == (step > 0):
            return (
                f"The annotations count from {min(used)} to {max(used)} and the ids from "
                f"{min(ids)} to {max(ids)}, so all other boxes probably have the wrong {link.noun}."
            )
    return ""


def _check_ascent(table: Table, categories: Link) -> Iterator[Finding]:
    """pycocotools sorts the ids, and MMDetection names its results in the file's order."""
    ids = [key for key, label in zip(categories.ids, table.labels) if label >= 0]
    if set(map(type, ids)) == {int} and ids != sorted(ids):
        yield problem(
            Severity.WARNING,
            Code.CLASS_ORDER,
            f"the category ids of {table.source.title} are not in ascending order",
            f"They are {listing(ids, 8)}.",
            "The mAP is right, but with classwise=True each class gets the AP of another class.",
            fix="Number the categories in the order in which they are listed.",
            files=(table.source.ann_file,),
        )


def _for_the_metric(table: Table, images: Link) -> Iterator[Finding]:
    """COCOeval keeps annotation ids in an array of floats, and sorts image ids in another."""
    ids = table.ids
    if str in set(map(type, ids)):
        yield from table.about_boxes(
            Severity.ERROR,
            Code.ID_TYPE,
            np.array([isinstance(key, str) and math.isnan(as_number(key)) for key in ids]),
            "whose id is not a number",
            lambda row: "has a word as its id",
            "The metric fails on that, after inference.",
            fix=_RENUMBER,
        )
    samples = {isinstance(key, str): key for key in images.ids if key is not None}
    if len(samples) > 1:
        yield problem(
            Severity.ERROR,
            Code.ID_TYPE,
            f"image ids of mixed types in {table.source.title}",
            f"It has both {samples[False]!r} and {samples[True]!r}.",
            "The metric turns them all into strings, and then misses the images with numbers.",
            fix=_RENUMBER,
            files=(table.source.ann_file,),
        )
