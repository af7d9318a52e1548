"""Read the lines in which a run tells how far it is, as text or as JSON."""

from __future__ import annotations

import json
import re
from functools import lru_cache
from typing import Mapping, NamedTuple

from mmguard.explain.lines import CACHED_LENGTH, shape_of

PROGRESS_STARTS = ("Epoch", "Iter", "[", "Inference done", "Start infer", "{", "eta: ", "iter: ")
_MARK = re.compile(
    r"(?:Epoch|Iter) ?(?:\((train|val|test)\))? *(?:\[(\d{1,9})\])?\[ *(\d{1,9})(?:/(\d{1,9}))?\]"
)
_BAR = re.compile(r"\[[> ]*\] \d+/\d+, |Inference done \d+/\d+|Start inference on \d+ \w+")
_UNMARKED = re.compile(r'\{ ?"|eta: \d|iter: \d')
_NUMBER = r"[-+]?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|nan|NaN|inf|Infinity)"
_PAIR = re.compile(rf'(?<![\w./@-])([A-Za-z][\w./@-]{{0,60}})"?: ?({_NUMBER})')
_PAIRS = re.compile(
    r'(?:[ ,{}]*"?[\w./@-]{1,60}"?: ?(?:\d+ days?, )?(?:[-+]?\d[\w.:+-]*|"\w*"|-?(?i:nan|inf)\w*))*'
)
_USED = re.compile(
    r"loss|AP|_precision$|^grad_norm|^guard/"
    r"|^(?:(?:base_)?lr|(?:data_)?time|epoch|iter(?:ation)?|step)$"
)
_TOTALS = ("loss", "total_loss")
_ETA = re.compile(r"eta: (?:(\d{1,5}) days?, )?(\d{1,2}):(\d\d):(\d\d)")
_SOON = 600  # seconds; a run's first estimates may halve from one line to the next

_shared = lru_cache(maxsize=1024)(str)  # so that all lines hold the same copy of a name

Values = Mapping[str, float]


class Progress(NamedTuple):
    """One such line.

    Attributes:
        loop: "train", "val" or "test"; "bar" for a progress bar, which may be of either.
        iteration: As the log counts it: within the epoch, if ``step`` is not known.
        length: The iterations in an epoch, or in the run if it has no epochs.
        rest: What was printed after it on the same line.
    """

    loop: str
    values: Values
    epoch: int | None = None
    iteration: int = 0
    length: int | None = None
    step: int | None = None
    rest: str = ""


class _Layout(NamedTuple):
    """Where the parts of a line are. Only a line that begins with a mark has an ``iteration``."""

    loop: str
    epoch: slice | None
    iteration: slice | None
    length: slice | None
    pairs: list[tuple[slice, slice]]
    end: int


def loss_terms(values: Values) -> dict[str, float]:
    """Return the terms of the loss, or their sum if the line has only that."""
    losses = {k: v for k, v in values.items() if "loss" in k and k != "loss_scale"}
    return {k: v for k, v in losses.items() if k not in _TOTALS} or losses


def eta_runs_out(earlier: str, later: str) -> bool:
    """Return whether the ETAs of two loss lines expect the run to end before a third."""
    before, left = _eta(earlier), _eta(later)
    return before is not None and left is not None and left <= min(before - left, _SOON)


def read_progress(text: str) -> Progress | None:
    """Return the progress that a line begins with."""
    fields = _json_values(text) if text.startswith("{") else None
    if fields is not None:
        return _unmarked(text, fields, "")
    layout = _layout if len(text) < CACHED_LENGTH else _layout.__wrapped__
    loop, epoch, iteration, length, pairs, end = layout(shape_of(text))
    values = {_shared(text[name]): float(text[value]) for name, value in pairs}
    if iteration:
        number, total = int(text[iteration]), int(text[length]) if length else None
        if epoch:
            return Progress(loop, values, int(text[epoch]), number, total, None, text[end:])
        return Progress(loop, values, None, number, total, number, text[end:])
    bar = _BAR.match(text)
    if bar:
        rest = text[bar.end() :].rpartition("ETA:")[2].lstrip(" 0123456789s")
        return Progress("bar", {}, rest=rest)
    return _unmarked(text, values, text[end:]) if _UNMARKED.match(text) else None


def _eta(text: str) -> int | None:
    found = _ETA.search(text)
    if not found:
        return None
    days, hours, minutes, seconds = map(int, found.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


@lru_cache(maxsize=512)
def _layout(shape: bytes) -> _Layout:
    text = shape.decode()
    mark = _MARK.match(text)
    start = mark.end() if mark else 0
    numbers = _PAIRS.match(text, start)
    assert numbers is not None
    used = (pair for pair in _PAIR.finditer(text, start, numbers.end()) if _USED.search(pair[1]))
    pairs = [(slice(*pair.span(1)), slice(*pair.span(2))) for pair in used]
    end = len(text) - len(text[numbers.end() :].lstrip(" ,}"))
    if not mark:
        return _Layout("", None, None, None, pairs, end)
    loop = mark[1] or ("val" if "mAP" in text else "train")
    epoch, iteration, length = (slice(*mark.span(n)) if mark[n] else None for n in (2, 3, 4))
    return _Layout(loop, epoch, iteration, length, pairs, end)


def _json_values(text: str) -> Values | None:
    """Return None unless the line is one whole object; a paste may have cut it."""
    try:
        fields = json.loads(text, parse_int=float) if text.endswith("}") else None
    except (ValueError, RecursionError):
        return None
    if not fields:
        return None
    names = (name for name in fields if _USED.search(name) and name.isprintable())
    return {_shared(name): float(fields[name]) for name in names if _is_number(fields[name])}


def _is_number(value: object) -> bool:
    """Strict JSON has no NaN, so some writers quote it."""
    return isinstance(value, float) or bool(isinstance(value, str) and re.fullmatch(_NUMBER, value))


def _unmarked(text: str, values: Values, rest: str) -> Progress | None:
    """JSON lines and Detectron2's give their position among the other numbers."""
    epoch, iteration, step = (
        int(values[name]) if 0 <= values.get(name, -1) < 1e9 else None
        for name in ("epoch", "iteration" if "iteration" in values else "iter", "step")
    )
    if '"val"' in text or any("mAP" in name or name.endswith("_AP") for name in values):
        return Progress("val", values, epoch, rest=rest)
    if iteration is None and "lr" in values:  # MMEngine 0.7 has only the step
        iteration = step
    if iteration is None or not any("loss" in name for name in values):
        return Progress("val", values, rest=rest) if "bbox/AP" in values else None
    if epoch is None:
        step = iteration + 1 if "total_loss" in values else iteration  # Detectron2 counts from 0
    return Progress("train", values, epoch, iteration, None, step, rest)
