"""An ``Overview`` as the page's tables and charts."""

from __future__ import annotations

from collections import Counter
from typing import Callable, NamedTuple, Sequence

import numpy as np

from mmguard.check.page.overview import SplitStatistics
from mmguard.findings import counted, listing
from mmguard.integrations.mmdet.framework import Curve
from mmguard.report.charts import Chart, Marks, Series, bar_chart, line_chart

_MAX_ROWS, _AT_EACH_END, _MAX_FOLDED, _MAX_BINS = 24, 8, 2000, 10
_COCO_SIZES = 32, 96
_RATIOS = 1 / 8, 1 / 4, 1 / 2, 4 / 5, 5 / 4, 2, 4, 8
_RATIO_NAMES = "1:8", "1:4", "1:2", "4:5", "5:4", "2:1", "4:1", "8:1"
_CHART_WIDTH = 320


class ClassRow(NamedTuple):
    """For each split: the boxes, or None if it has no such class, and their bar from 0 to 1."""

    name: str
    counts: Sequence[int | None]
    bars: Sequence[float]


class ClassTable(NamedTuple):
    """The commonest first. Of many, ``top`` and ``bottom`` are shown and ``folded`` has them all.

    ``folded`` lacks ``cut`` classes from its middle, if they are thousands.
    """

    total: int
    top: Sequence[ClassRow]
    bottom: Sequence[ClassRow] = ()
    folded: Sequence[ClassRow] = ()
    cut: int = 0


def class_table(splits: Sequence[SplitStatistics]) -> ClassTable:
    most = [max([1, *split.classes.values()]) for split in splits]
    rows = []
    for name in dict.fromkeys(name for split in splits for name in split.classes):
        counts = [split.classes.get(name) for split in splits]
        rows.append(ClassRow(name, counts, [(n or 0) / top for n, top in zip(counts, most)]))
    rows.sort(key=lambda row: [-(count or 0) for count in row.counts])
    if len(rows) <= _MAX_ROWS:
        return ClassTable(len(rows), rows)
    cut, half = max(0, len(rows) - _MAX_FOLDED), _MAX_FOLDED // 2
    folded = rows[:half] + rows[half + cut :]
    return ClassTable(len(rows), rows[:_AT_EACH_END], rows[-_AT_EACH_END:], folded, cut)


def class_remarks(splits: Sequence[SplitStatistics]) -> list[str]:
    lines = []
    for split in splits:
        empty = [repr(name) for name, count in split.classes.items() if not count]
        if empty:
            lines.append(
                f"{split.title}: no box of {counted(len(empty), 'class', 'classes')}: "
                f"{listing(empty, 6)}."
            )
        if split.unlisted:
            names = (f"{name!r} ({n:,})" for name, n in Counter(split.unlisted).most_common())
            lines.append(
                f"{split.title}: left out, because not in the class list: {listing(names, 6)}."
            )
    return lines


def class_chart(splits: Sequence[SplitStatistics]) -> Chart:
    """Show the long tail of a list that is too long to read."""
    lines = [
        Series(split.title, list(enumerate(sorted(split.classes.values(), reverse=True), 1)))
        for split in splits
    ]
    return line_chart("Boxes of each class", lines, x_label="classes, the most common first")


def size_charts(splits: Sequence[SplitStatistics]) -> list[Chart]:
    """Each has shares, so that a small split can be compared with a large one."""
    splits = [split for split in splits if len(split.sizes)]
    if not splits:
        return []
    is_3d = splits[0].is_3d
    powers = np.floor(np.log2(np.concatenate([split.sizes for split in splits])) + 1e-9)
    middle = np.median(powers)
    low = max(powers.min(), min(middle - _MAX_BINS // 2, powers.max() - _MAX_BINS + 1))
    edges = 2.0 ** np.arange(low, min(powers.max(), low + _MAX_BINS - 1) + 2)
    most = max(split.per_image.max() for split in splits)
    counts = [n for n in (0, 1, 2, 5, 10, 20, 50, 100, 200, 500) if n <= most]
    count_names = [
        f"{n} to {m - 1}" if m > n + 1 else str(n) for n, m in zip(counts, [*counts[1:], most + 1])
    ]

    def chart(
        title: str,
        note: str,
        noun: str,
        measure: Callable[[SplitStatistics], np.ndarray],
        borders: Sequence[float] | np.ndarray,
        labels: Sequence[str],
    ) -> Chart:
        """``borders`` lie between the labels. Empty bins at the ends are left out."""
        bins = [np.searchsorted(borders, measure(split) * (1 + 1e-9), "right") for split in splits]
        table = np.array([np.bincount(rows, minlength=len(labels)) for rows in bins])
        first, last = np.flatnonzero(table.any(0))[[0, -1]]
        series = [
            (split.title, [_percent(n, row.sum()) for n in row[first : last + 1]])
            for split, row in zip(splits, table)
        ]
        shown, x_label = labels[first : last + 1], f"% of the {noun}"
        return bar_chart(title, shown, series, x_label=x_label, note=note, width=_CHART_WIDTH)

    size_note = "cube root of the volume" if is_3d else "square root of the area, in pixels"
    ratio_note = "x to y, from above" if is_3d else "width to height"
    size_names = _ranges([f"{edge:.4g}" for edge in edges])
    sample = "point cloud" if is_3d else "image"
    return [
        chart("Size", size_note, "boxes", lambda split: split.sizes, edges, size_names),
        chart(
            "Aspect ratio", ratio_note, "boxes", lambda s: s.ratios, _RATIOS, _ranges(_RATIO_NAMES)
        ),
        chart(
            f"Boxes per {sample}", "", f"{sample}s", lambda s: s.per_image, counts[1:], count_names
        ),
    ]


def size_rows(splits: Sequence[SplitStatistics]) -> list[tuple[str, list[str]]]:
    """Return the least, median and greatest size of each split, and in 2D COCO's three groups."""
    rows = []
    for split in (split for split in splits if len(split.sizes)):
        cells = [
            f"{value:.4g}" if value >= 1000 else f"{value:.3g}"
            for value in np.percentile(split.sizes, [0, 50, 100])
        ]
        groups = np.bincount(
            np.searchsorted(_COCO_SIZES, split.sizes * (1 + 1e-9), "right"), minlength=3
        )
        shares = [f"{n:,} ({_percent(n, groups.sum()):g}%)" for n in groups]
        rows.append((split.title, cells + ([] if split.is_3d else shares)))
    return rows


def schedule_charts(curve: Curve) -> list[Chart]:
    """Show the whole run, and again with a log scale if that shows what the first cannot."""
    per_unit = curve.iterations / curve.epochs if curve.epochs else 1
    ends = [at for at, _ in curve.points[1:]] + [curve.known]
    points = [(x / per_unit, lr) for (at, lr), end in zip(curve.points, ends) for x in (at, end)]
    rest = (
        [(curve.known / per_unit, curve.iterations / per_unit)]
        if curve.known < curve.iterations
        else []
    )
    marks, rates = [Marks("not stepped", spans=rest)], [lr for _, lr in curve.points if lr > 0]
    scales = [False, True] if rates and max(rates) > 20 * min(rates) else [False]
    return [
        line_chart(
            "Learning rate",
            [Series("", points)],
            marks,
            x_label="epochs" if curve.epochs else "iterations",
            x_range=(0, curve.iterations / per_unit),
            log=log,
            width=1000 // len(scales),
        )
        for log in scales
    ]


def _ranges(edges: Sequence[str]) -> list[str]:
    inner = [f"{low} to {high}" for low, high in zip(edges, edges[1:])]
    return [f"under {edges[0]}", *inner, f"from {edges[-1]}"]


def _percent(part: int, whole: int) -> float:
    """A few among a million do not round to 0."""
    share = 100 * float(part) / float(whole)
    return round(share, 1) if share >= 1 else float(f"{share:.1g}")
