"""The demo's two results, side by side."""

from __future__ import annotations

import os
import re
import textwrap
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from mmguard.findings import counted, listing

_LABEL_WIDTH = 15
_MAX_NAMED = 8


class RunResult(NamedTuple):
    """The content of a run's ``result.json``, and the ``records`` of its findings file."""

    iterations: int
    planned: int
    first_bad_loss: int | None
    mAP: float | None
    error: str | None
    tensors: int
    bad_tensors: int
    records: list[dict[str, Any]]


def side_by_side(stock: RunResult, guarded: RunResult, root: Path, width: int) -> str:
    column = (width - _LABEL_WIDTH - 3) // 2

    def row(label: str, *cells: list[str]) -> str:
        left, right = ([line for text in cell for line in _wrap(text, column)] for cell in cells)
        lines = zip_longest([label], left, right, fillvalue="")
        return "\n".join(f"{a:{_LABEL_WIDTH}}{b:{column}} | {c}".rstrip() for a, b, c in lines)

    def shorten(texts: list[str]) -> list[str]:
        return [text.replace(f"{root}{os.sep}", "") for text in texts]

    rule = "-" * (_LABEL_WIDTH + column + 1) + "+" + "-" * (column + 1)
    parts = {"What happened": _events, "What was named": _named, "Final mAP": _score}
    rows = [row("", ["Stock MMDetection"], ["With NanGuardHook"])]
    rows += [
        row(label, shorten(part(stock)), shorten(part(guarded))) for label, part in parts.items()
    ]
    table = f"\n{rule}\n".join(rows)
    findings = [record["message"] for record in guarded.records if record["kind"] == "finding"]
    if not findings:
        return table
    return f"{table}\n\nThe first finding, as the guarded run logged it:\n\n{shorten(findings)[0]}"


def _wrap(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, subsequent_indent="  ", break_on_hyphens=False)


def _events(run: RunResult) -> list[str]:
    events = []
    if run.first_bad_loss:
        events.append(f"loss not finite at iteration {run.first_bad_loss}")
    if run.error:
        events.append(f"stopped after {run.iterations} of {run.planned} iterations:")
        events.append(textwrap.shorten(re.sub(r"/\S+/", "", run.error), 200))
    else:
        events.append(f"ran all {run.planned} iterations")
    for record in [record for record in run.records if record["kind"] == "summary"][-1:]:
        counters = record["counters"]
        done = [
            f"{verb} {counted(counters[verb], *noun)}"
            for verb, noun in _NOUNS.items()
            if counters[verb]
        ]
        events.append(listing(done))
    bad, total = run.bad_tensors, run.tensors
    events.append(f"NaN or inf in {bad} of {total} weight tensors" if bad else "all weights finite")
    return events


_NOUNS = {"dropped": ("box", "boxes"), "replaced": ("sample", ""), "skipped": ("batch", "batches")}


def _named(run: RunResult) -> list[str]:
    named = sorted(
        f"{os.path.basename(file)}: {record['code']}"
        for record in run.records
        for file in record.get("files", ())
    )
    if len(named) > _MAX_NAMED:
        named[_MAX_NAMED:] = [f"and {len(named) - _MAX_NAMED} more"]
    in_error = [
        os.path.basename(w.strip("'\".,")) for w in (run.error or "").split() if ".jpg" in w
    ]
    return named or in_error or ["nothing"]


def _score(run: RunResult) -> list[str]:
    return ["none: it stopped before validation" if run.mAP is None else f"{run.mAP:.3f}"]
