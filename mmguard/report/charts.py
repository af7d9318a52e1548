"""Draw a chart with matplotlib, for the ``chart`` macro of drawings.html.

A chart is an SVG in an ``<img>``, where a browser loads nothing and runs nothing. Its text is shown
as given. matplotlib is imported at the first chart, and its settings are left as they were.
"""

from __future__ import annotations

import base64
import io
import math
import unicodedata
import warnings
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Iterator, NamedTuple, Sequence, Tuple

from mmguard.findings import GuardError
from mmguard.report.text import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Each can be read on a light and on a dark page.
RED, AMBER, GREEN, PURPLE, GREY = "#e5484d", "#d99100", "#2da160", "#9a6ae0", "#7d8590"
_PALETTE = ("#2f81f7", "#e8772e", GREEN, PURPLE, "#17a2b8", "#d6609f", "#a08a2c", GREY)
_TOP, _BOTTOM = 12, 44  # margins
_DPI, _FONT = 72, 12  # so that a point is a pixel
_MAX_POINTS, _MAX_DOTS, _MAX_LABEL, _MAX_RULES = 1200, 40, 32, 12
_LARGEST = 1e100  # matplotlib's ticks overflow near the largest float
_STYLE = {
    "svg.fonttype": "none",  # the browser has the fonts, also for Chinese class names
    "svg.hashsalt": "mmguard",  # the same chart gives the same bytes
    "font.size": _FONT,
    "font.sans-serif": ["DejaVu Sans", "sans-serif"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor", "grid.color"], GREY),
    **dict.fromkeys(["xtick.color", "ytick.color"], GREY),
}
_Point = Tuple[float, float]


class Chart(NamedTuple):
    """``key`` has each line's name and colour. ``marks`` also say whether they are spans.

    ``source`` is a data URL.
    """

    title: str
    note: str
    key: Sequence[tuple[str, str]]
    source: str
    width: int
    height: int
    marks: Sequence[tuple[str, str, bool]] = ()


class Series(NamedTuple):
    """A line through ``(x, y)`` points. It has a gap where y is not finite."""

    name: str
    points: Sequence[_Point]
    faint: bool = False


class Marks(NamedTuple):
    """Events of one kind, at places on the x axis, or over ``(from, to)`` spans of it.

    A few are drawn across the chart. Many are ticks above it, which do not hide the lines.
    """

    name: str
    at: Sequence[float] = ()
    colour: str = RED
    spans: Sequence[tuple[float, float]] = ()


def require_matplotlib() -> None:
    """Raise ``GuardError`` if no chart can be drawn. Call this before any long work."""
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError as error:
        raise GuardError(
            f"the page's charts need matplotlib, which cannot be imported ({error}). "
            "Run: pip install matplotlib"
        ) from error


def line_chart(
    title: str,
    series: Sequence[Series],
    marks: Sequence[Marks] = (),
    *,
    x_label: str,
    x_range: tuple[float, float] | None = None,
    log: bool | None = None,
    from_zero: bool = False,
    note: str = "",
    width: int = 1000,
    height: int = 230,
) -> Chart:
    """A long line is thinned, and keeps its peaks.

    Args:
        log: Whether y has a log scale. By default it has if an explosion would flatten the rest.
    """
    values = [y for line in series for _, y in line.points if math.isfinite(y)]
    sizes = [min(max(abs(y), 1 / _LARGEST), _LARGEST) for y in values if y]
    log = bool(sizes) and (max(sizes) > 100 * min(sizes) if log is None else log)
    key = []
    with _axes(width, height, left=76, right=24, x_label=x_label) as axes:
        if log and min(values) > 0:
            axes.set_yscale("log")
        elif log:
            axes.set_yscale("symlog", linthresh=10 ** math.floor(math.log10(min(sizes))))
        for index, line in enumerate(series):
            colour = GREY if line.faint else _PALETTE[index % len(_PALETTE)]
            _draw_line(axes, line, colour)
            key += [(line.name, colour)] if line.name else []
        for kind in marks:
            _draw_marks(axes, kind)
        if values and (min(values) == 0 if log else from_zero and min(values) >= 0):
            axes.set_ylim(0, None if log else 1.08 * min(max(values), _LARGEST) or 1)
        if x_range and x_range[0] < x_range[1]:
            margin = (x_range[1] - x_range[0]) / 100
            axes.set_xlim(x_range[0] - margin, x_range[1] + margin)
        axes.grid(axis="y")
        _number(axes.xaxis, whole=all(x == int(x) for line in series for x, _ in line.points))
        _number(axes.yaxis)
        source = _source(axes)
    note = ", ".join(filter(None, [note, "log scale" if log else ""]))
    drawn = [(kind.name, kind.colour, not kind.at) for kind in marks if kind.at or kind.spans]
    return Chart(title, note, list(dict.fromkeys(key)), source, width, height, drawn)


def bar_chart(
    title: str,
    labels: Sequence[str],
    series: Sequence[tuple[str, Sequence[float]]],
    *,
    x_label: str,
    note: str = "",
    width: int = 500,
) -> Chart:
    """Draw a row for each label, from the top, with a bar and its number for each named series.

    The chart grows with the labels, so give it a few dozen at most. Long labels are shortened.
    """
    shown = [_shorten(printable(label)) for label in labels]
    left = min(int(max(map(_text_width, shown), default=0)) + 16, width * 3 // 5)
    height = max(len(labels), 1) * (6 + 14 * len(series)) + _BOTTOM + _TOP
    key = []
    with _axes(width, height, left, right=64, x_label=x_label) as axes:
        for index, (name, values) in enumerate(series):
            colour, thickness = _PALETTE[index % len(_PALETTE)], 0.8 / len(series)
            rows = [row - 0.4 + thickness * (index + 0.5) for row in range(len(labels))]
            axes.barh(rows, values, height=thickness, color=colour)
            for row, value in zip(rows, values):
                text, place = _format(value), (value, row)
                axes.annotate(text, place, (4, 0), textcoords="offset points", va="center", size=10)
            key += [(name, colour)] if name else []
        axes.set_yticks(range(len(labels)))
        axes.set_yticklabels(list(map(_plain, shown)))
        axes.set_ylim(max(len(labels), 1) - 0.5, -0.5)
        axes.set_xlim(left=0)
        axes.grid(axis="x")
        _number(axes.xaxis, whole=all(v == int(v) for _, values in series for v in values), most=4)
        source = _source(axes)
    return Chart(title, note, key, source, width, height)


@contextmanager
def _axes(width: int, height: int, left: int, right: int, x_label: str) -> Iterator[Axes]:
    """Fixed margins line charts up. A user's matplotlibrc, which may ask for TeX, is not used."""
    require_matplotlib()
    import matplotlib
    from matplotlib.figure import Figure

    with warnings.catch_warnings(), matplotlib.rc_context():
        warnings.simplefilter("ignore")  # of glyphs that the browser has, and of flat lines
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        figure = Figure(figsize=(width / _DPI, height / _DPI), dpi=_DPI)
        inner = (width - left - right) / width, (height - _BOTTOM - _TOP) / height
        yield figure.add_axes((left / width, _BOTTOM / height, *inner), xlabel=_plain(x_label))


def _source(axes: Any) -> str:
    svg = io.BytesIO()
    axes.figure.savefig(svg, format="svg", transparent=True, metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _draw_line(axes: Axes, line: Series, colour: str) -> None:
    points = _thin(line.points)
    ys = [max(min(y, _LARGEST), -_LARGEST) if math.isfinite(y) else math.nan for _, y in points]
    axes.plot(
        [x for x, _ in points],
        ys,
        color=colour,
        alpha=0.35 if line.faint else 1,
        linewidth=1.4,
        marker="o" if sum(map(math.isfinite, ys)) <= _MAX_DOTS else "",
        markersize=4,
        clip_on=False,  # a point at 0 stays whole
    )


def _draw_marks(axes: Axes, marks: Marks) -> None:
    for start, end in marks.spans:
        axes.axvspan(start, end, color=marks.colour, alpha=0.15, linewidth=1)
    places = sorted(set(marks.at))
    if len(places) <= _MAX_RULES:
        for x in places:
            axes.axvline(x, color=marks.colour, linewidth=1.2, linestyle=(0, (4, 3)))
        return
    pixel = (places[-1] - places[0]) / _MAX_POINTS
    places = list({int((x - places[0]) / pixel): x for x in places}.values())
    ys, above = [1.03] * len(places), axes.get_xaxis_transform()
    axes.plot(places, ys, "|", color=marks.colour, transform=above, clip_on=False, markersize=8)


def _thin(points: Sequence[_Point]) -> Sequence[_Point]:
    """Keep the ends, and of each stretch the least and the greatest value and a gap."""
    if len(points) <= _MAX_POINTS:
        return points
    size, kept = math.ceil(2 * len(points) / _MAX_POINTS), {0, len(points) - 1}
    for start in range(0, len(points), size):
        stretch = range(start, min(start + size, len(points)))
        finite = sorted((points[i][1], i) for i in stretch if math.isfinite(points[i][1]))
        kept.update(i for _, i in finite[:1] + finite[-1:])
        kept.update([i for i in stretch if not math.isfinite(points[i][1])][:1])
    return [points[i] for i in sorted(kept)]


def _number(axis: Any, whole: bool = False, most: int = 8) -> None:
    """Label the ticks in plain text. matplotlib's own labels for a log scale are mathtext."""
    from matplotlib import ticker

    if axis.get_scale() == "linear":
        axis.set_major_locator(ticker.MaxNLocator("auto" if most > 4 else most, integer=whole))
        axis.get_major_locator().set_params(steps=[1, 2, 5, 10])
    else:
        axis.get_major_locator().set_params(numticks=min(most, 6))
        axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: _format(value)))


def _format(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"


def _plain(text: str) -> str:
    """matplotlib takes what stands between two dollar signs for a formula."""
    return printable(text).replace("$", r"\$")


def _shorten(text: str) -> str:
    return text if len(text) <= _MAX_LABEL else f"{text[: _MAX_LABEL - 1]}…"


def _text_width(text: str) -> float:
    return _FONT * sum(1 if unicodedata.east_asian_width(c) in "WF" else 0.62 for c in text)
