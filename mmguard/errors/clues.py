"""Clues for or against a cause. Each returns its evidence as a sentence, or "" if it has none."""

from __future__ import annotations

import re
from typing import Callable

from mmguard.errors.context import Context, Sign
from mmguard.findings import counted, listing

Clue = Callable[[Context], str]
NAMED: dict[str, Clue] = {}  # by the names that the catalogue uses

_EARLY = 100  # iterations
_COCO = 80  # classes
_TOOD_FIXED = (2, 21)


def in_message(pattern: str) -> Clue:
    return lambda context: _quote("message", pattern, context.message)


def in_log(pattern: str) -> Clue:
    return lambda context: _quote("log", pattern, context.log)


def in_traceback(pattern: str) -> Clue:
    def clue(context: Context) -> str:
        frame = context.passes(pattern)
        return f"The traceback goes through {frame.brief}." if frame else ""

    return clue


def _quote(where: str, pattern: str, text: str) -> str:
    """Quote the pattern's first group, or else all that it matches."""
    found = re.search(pattern, text)
    if not found:
        return ""
    words = found[1] if found.lastindex else found[0]
    if re.fullmatch(r"'\w+'", words):
        words = words[1:-1]
    return f'The {where} contains "{words}".'


def _sign(sign: Sign) -> Clue:
    return lambda context: context.signs.get(sign, "")


def _named(clue: Clue) -> Clue:
    NAMED[clue.__name__.replace("_", "-")] = clue
    return clue


NAMED.update((sign.value, _sign(sign)) for sign in Sign)


def _class_counts(context: Context) -> tuple[tuple[int, ...], int]:
    """Return each num_classes, and the length of the class list or 0. The message goes first."""
    found = re.search(r"num_classes`? \((\d{1,9})\).*length of \S+ (\d{1,9})", context.message)
    if found:
        return (int(found[1]),), int(found[2])
    return context.settings.num_classes, context.settings.class_count or 0


def _needed(context: Context, names: int) -> int:
    """MMDetection 1.x counts the background too."""
    return names + 1 if context.is_mmdet_1 else names


@_named
def too_few_classes(context: Context) -> str:
    counts, names = _class_counts(context)
    needed = _needed(context, names)
    if not counts or not names or min(counts) >= needed:
        return ""
    return f"The config has num_classes={min(counts)} and {names} class names: it needs {needed}."


@_named
def too_many_classes(context: Context) -> str:
    counts, names = _class_counts(context)
    if not counts or not names or max(counts) <= _needed(context, names):
        return ""
    return f"The config has num_classes={max(counts)}, but {names} class names."


@_named
def class_counts_agree(context: Context) -> str:
    counts, names = _class_counts(context)
    if not names or counts != (_needed(context, names),):
        return ""
    return f"The config's num_classes={counts[0]} fits its {names} class names."


@_named
def heads_differ(context: Context) -> str:
    counts = context.settings.num_classes
    return f"The config sets num_classes to {listing(counts)}." if len(counts) > 1 else ""


@_named
def counts_background(context: Context) -> str:
    if not context.is_mmdet_1:
        return ""
    return "In MMDetection 1.x, num_classes also counts the background."


@_named
def coco_classes(context: Context) -> str:
    is_default = _class_counts(context)[1] == _COCO and context.settings.class_count != _COCO
    return f"The dataset has {_COCO} classes, as COCO does." if is_default else ""


@_named
def default_classes(context: Context) -> str:
    settings = context.settings
    has_background = settings.versions.get("MMDetection", "").startswith(("0.", "1."))
    counts, needed = settings.num_classes, _COCO + 1 if has_background else _COCO
    if not settings.default_names or not counts or counts[0] == needed:
        return ""
    return f"The config has num_classes={counts[0]}, and a CocoDataset with no class list."


@_named
def head_not_loaded(context: Context) -> str:
    if not context.settings.mismatch:
        return ""
    name, there, here = context.settings.mismatch.groups()
    return f"{name} has {there} outputs in the checkpoint and {here} in the model."


@_named
def id_beyond_table(context: Context) -> str:
    """Compare the size of a vocabulary with the whole numbers in a printed tensor or array."""
    size = re.search(r"(?i)\b(voc(?:ab)?_size|num_embeddings)\W{1,5}(\d{1,9})", context.log)
    printed = re.findall(r"(?:tensor|array)\(\[((?:[-\d\s,\[\]]|\.\.\.)+)\]", context.log)
    largest = max(map(int, re.findall(r"(?<![-\d])\d{1,9}", " ".join(printed))), default=0)
    if not size or largest <= int(size[2]):
        return ""
    return f"{size[1]} is {size[2]}, but the log prints ids up to {largest}."


@_named
def in_evaluation(context: Context) -> str:
    return "It happened during evaluation." if context.loop in ("val", "test") else ""


@_named
def in_test(context: Context) -> str:
    return "It happened in a test run." if context.loop == "test" else ""


@_named
def trained_first(context: Context) -> str:
    return f"It first ran for {context.step:,} iterations." if context.step > _EARLY else ""


@_named
def barely_trained(context: Context) -> str:
    is_short = 0 < context.step < _EARLY
    return f"It had trained for only {counted(context.step, 'iteration')}." if is_short else ""


@_named
def saw_all_data(context: Context) -> str:
    return "Training had already used every image." if context.epoch > 1 else ""


@_named
def mixed_precision(context: Context) -> str:
    return "The config turns mixed precision on." if context.settings.mixed_precision else ""


@_named
def full_precision(context: Context) -> str:
    is_shown = context.settings.model and not context.settings.mixed_precision
    return "The config does not use mixed precision." if is_shown else ""


@_named
def large_batch(context: Context) -> str:
    size = context.settings.batch_size or 0
    return f"The batch size is {size} on each GPU." if size > 2 else ""


@_named
def tood(context: Context) -> str:
    is_tood = context.settings.model == "TOOD" or context.passes("tood")
    return "TOOD computes box sizes with exp(), so their areas can overflow." if is_tood else ""


@_named
def old_tood(context: Context) -> str:
    version = context.settings.version("MMDetection")
    if not tood(context) or not version or version >= _TOOD_FIXED:
        return ""
    if Sign.BAD_START in context.signs:
        return ""
    return f"The log shows TOOD on MMDetection {context.settings.versions['MMDetection']}."


@_named
def maybe_old_tood(context: Context) -> str:
    if not tood(context) or context.is_mmengine or context.settings.version("MMDetection"):
        return ""
    return "The model is TOOD, and the log does not show the version of MMDetection."


@_named
def compiled_op_failed_at_once(context: Context) -> str:
    found = re.search(r"mm\w+/ops/\S*?(\w+\.cu)", context.message)
    return f"{found[1]} failed before any loss was logged." if found and not context.step else ""


@_named
def gpu_is_shared(context: Context) -> str:
    def gib(pattern: str) -> float:
        found = re.search(pattern.replace("SIZE", r"(\d+\.?\d*) ([GM])iB"), context.message)
        return float(found[1]) / (1024 if found[2] == "M" else 1) if found else 0.0

    total = gib("SIZE total capacity") or gib("total capaci?ty of SIZE")
    ours = max(gib("SIZE already allocated"), gib("SIZE reserved in total"))
    ours = ours or gib("SIZE is allocated by") + gib("SIZE is reserved by")
    free = gib("SIZE (?:is )?free")
    if not ours or total - ours - free < max(2.5, 0.3 * total):
        return ""
    return f"Of {total:.1f} GiB, torch holds only {ours:.1f}, and {free:.1f} are free."
