"""A check's result as one HTML file: a summary, the findings with pictures, and an overview."""

from __future__ import annotations

import math
from itertools import groupby, islice
from typing import Iterator, NamedTuple, Sequence

import numpy as np

from mmguard.check.page import overview_charts
from mmguard.check.page.overview import Overview
from mmguard.check.result import Result, details, summary_rows
from mmguard.findings import Figure, Finding, counted
from mmguard.report.page import render_page
from mmguard.report.pictures import Picture, draw_cloud, draw_image
from mmguard.report.problems import advice_lines
from mmguard.report.text import printable

_LONGEST_SIDE = 640
_MAX_PICTURES, _MAX_CASES, _MAX_SAMPLE_BOXES = 60, 300, 200
_SECTIONS = {
    "findings": "Findings",
    "data": "What happens to the data",
    "classes": "Boxes per class",
    "sizes": "Box sizes",
    "schedule": "Schedule",
    "samples": "Augmented samples",
    "steps": "What was checked",
}


class _Card(NamedTuple):
    problem: Finding
    details: Sequence[str]
    advice: Sequence[tuple[bool, str]]
    pictures: Sequence[tuple[str, Picture]]
    cases: Sequence[Sequence[str]]


class _Tile(NamedTuple):
    section: str
    title: str
    value: str
    note: str


def render_result_page(result: Result) -> str:
    overview = result.overview or Overview()
    splits, curve = overview.splits, overview.curve
    classes = overview_charts.class_table(splits)
    return render_page(
        "check.html",
        result=result,
        verdict=result.verdict,
        passes=result.passed,
        tiles=list(_tiles(result, overview)),
        sections={k: v for k, v in _SECTIONS.items() if result.findings or k != "findings"},
        cards=list(_cards(result.findings)),
        tables=[(summary, summary_rows(summary)) for summary in result.summaries],
        overview=overview,
        unread="no annotations could be read",
        classes=classes,
        class_remarks=overview_charts.class_remarks(splits),
        class_chart=overview_charts.class_chart(splits) if classes.folded else None,
        size_charts=overview_charts.size_charts(splits),
        size_rows=overview_charts.size_rows(splits),
        schedule_charts=overview_charts.schedule_charts(curve) if curve else [],
        max_sample_boxes=_MAX_SAMPLE_BOXES,
        base_name=_base_name,
    )


def _tiles(result: Result, overview: Overview) -> Iterator[_Tile]:
    for splits in dict.fromkeys(summary.splits for summary in result.summaries):
        parts = [summary for summary in result.summaries if summary.splits == splits]
        images, boxes = sum(p.images_left for p in parts), sum(p.boxes_left for p in parts)
        lost = sum(part.boxes for part in parts) - boxes
        note = f"in {counted(images, 'image')}" + (f"; {lost:,} left out" if lost else "")
        yield _Tile("data", ", ".join(splits), counted(boxes, "box", "boxes"), note)
    for split in overview.splits[:1]:
        counts = list(split.classes.values())
        if counts:
            note = f"{min(counts):,} to {counted(max(counts), 'box', 'boxes')} each"
            yield _Tile("classes", split.title, counted(len(counts), "class", "classes"), note)
    curve = overview.curve
    if curve:
        iterations, lr = counted(curve.iterations, "iteration"), f"lr up to {curve.peak[1]:.3g}"
        length = counted(curve.epochs, "epoch") if curve.epochs else iterations
        yield _Tile("schedule", "schedule", length, f"{iterations}; {lr}" if curve.epochs else lr)


def _cards(findings: Sequence[Finding]) -> Iterator[_Card]:
    """Where pictures would be too many, each finding gets as many as the others."""
    each = max(1, _MAX_PICTURES // max(1, sum(bool(item.figures) for item in findings)))
    room = _MAX_PICTURES
    for item in findings:
        count = min(each, room)
        count += count % 2 if item.facts.pairs else 0
        drawn = [(figure.file, _draw(figure)) for figure in item.figures[:count]]
        room = max(0, room - len(drawn))
        pictures = [(file, picture) for file, picture in drawn if picture is not None]
        yield _Card(item, details(item), _advice_blocks(item), pictures, _case_rows(item))


def _case_rows(item: Finding) -> list[list[str]]:
    """Return none where the details already name every case."""
    cases = list(islice(item.cases, _MAX_CASES))
    if all(case.text in item.details for case in cases):
        return []
    rows = ((case.annotation_id, case.image_id, case.text or case.file) for case in cases)
    return [["" if cell is None else printable(str(cell)) for cell in row] for row in rows]


def _base_name(file: str) -> str:
    return file.replace("\\", "/").rpartition("/")[2]


def _advice_blocks(item: Finding) -> list[tuple[bool, str]]:
    blocks = groupby(advice_lines(item), lambda line: line.startswith("    "))
    return [
        (code, "\n".join(line[4:] if code else line for line in lines)) for code, lines in blocks
    ]


def _draw(figure: Figure) -> Picture | None:
    return _cloud(figure) if figure.point_columns else _image(figure)


def _cloud(figure: Figure) -> Picture | None:
    try:
        points = np.fromfile(figure.file, np.float32).reshape(-1, figure.point_columns)
    except (OSError, ValueError):
        return None
    return draw_cloud(points, figure.outlines)


def _image(figure: Figure) -> Picture | None:
    """Show it as the pipeline loads it, or else a blank of the annotated size."""
    try:
        pixels, note = _load(figure), ""
        size = float(pixels.shape[1]), float(pixels.shape[0])
    except Exception:  # each decoder has kinds of its own
        size, note = figure.size, ", as annotated; the image could not be opened"
        if not 0 < min(size) <= max(size) < math.inf:
            return None
        pixels = np.full((1, 1, 3), 70, np.uint8)
    scale = min(1, _LONGEST_SIDE / max(size))
    rows, columns = (
        np.linspace(0, side - 1, max(1, round(length * scale))).astype(int)
        for side, length in zip(pixels.shape, size[::-1])
    )
    outlines = [box._replace(corners=box.corners * scale) for box in figure.outlines]
    picture = draw_image(pixels[rows][:, columns].transpose(2, 0, 1), True, outlines)
    return picture._replace(caption=f"{size[0]:g} x {size[1]:g} pixels{note}")


def _load(figure: Figure) -> np.ndarray:
    import cv2

    flags = cv2.IMREAD_COLOR | (0 if figure.rotates else cv2.IMREAD_IGNORE_ORIENTATION)
    return cv2.imdecode(np.fromfile(figure.file, np.uint8), flags)[..., ::-1]
