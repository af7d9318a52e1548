"""Images that are both trained and validated on."""

from __future__ import annotations

import os
from typing import Any, Callable, Iterator, Sequence

import numpy as np

from mmguard.data.source import Source
from mmguard.data.table import Table
from mmguard.findings import Code, Finding, Severity
from mmguard.report.problems import problem

Fingerprint = Callable[[Table, int], Any]  # of an image's bytes, or None if they were not read
_EFFECT = "The mAP then says how well the model remembers, and little of new images."


def check_overlap(
    sources: Sequence[Source], tables: Sequence[Table], fingerprint: Fingerprint | None = None
) -> Iterator[Finding]:
    files = {os.path.realpath(s.ann_file) for s in sources if s.trains and _is_whole(s)}
    shared = [s for s in sources if s.split == "val" and s.ann_file]
    shared = [source for source in shared if os.path.realpath(source.ann_file) in files]
    for source in shared:
        yield problem(
            Severity.NOTE,
            Code.VAL_IS_TRAIN,
            f"{source.ann_file} is both trained and validated on",
            _EFFECT,
            fix="Validate on images that training does not see.",
            splits=("val",),
            settings=(source.setting,),
        )
    validated = [t for t in tables if t.source.split == "val" and t.source not in shared]
    trained = {
        key: (table, row)
        for table in tables
        if table.source.trains and validated
        for row, key in _keys(table, fingerprint)
    }
    for table in validated:
        twins = {row: trained[key] for row, key in _keys(table, fingerprint) if key in trained}
        yield from _report(table, twins)


def _is_whole(source: Source) -> bool:
    return bool(source.ann_file) and source.filters.indices is None


def _keys(table: Table, fingerprint: Fingerprint | None) -> Iterator[tuple[int, Any]]:
    root = os.path.realpath(table.source.image_root)
    for row in np.flatnonzero(table.used_images).tolist():
        if table.files[row]:
            known = fingerprint and fingerprint(table, row)
            yield row, known or os.path.join(root, table.files[row])


def _report(table: Table, twins: dict[int, tuple[Table, int]]) -> list[Finding]:
    def say(row: int) -> str:
        other, image = twins[row]
        is_itself = other.path(image) == table.path(row)
        return (
            f"is also in {other.source.title}" if is_itself else f"is a copy of {other.path(image)}"
        )

    # As in a test of overfitting, on all of the training file or on a part of it.
    is_meant = len(twins) == table.used_images.sum() or all(
        other.source.ann_file == table.source.ann_file for other, _ in twins.values()
    )
    return table.about_images(
        Severity.NOTE if is_meant else Severity.WARNING,
        Code.VAL_IS_TRAIN,
        list(twins),
        "also trained on",
        say,
        _EFFECT if is_meant else "The mAP is higher for those than it would be on new images.",
        fix="Take each out of one of the two splits.",
        shown=False,
        splits=("val",),
    )
