"""What to do about a known error: its likely causes, and the tools that can find the cause."""

from __future__ import annotations

import re
import traceback

from mmguard.errors.catalogue import Cause, Entry, Tool
from mmguard.errors.context import Context
from mmguard.errors.frames import Frame
from mmguard.errors.matching import match_exception, match_line
from mmguard.findings import Fix, quote

_STRONG = 3  # the weight of a strong clue
_OLDEST_PYTHON = (3, 7)
_OPS = "Inside `with mmguard.checked_ops():`, the failing operation reports its value and line."
_SWITCH = "Put MMGUARD=1 before the command, and the next run reports the cause."
_MMDETECTION = {
    Tool.CHECK: "Run `mmguard check CONFIG` to look for such mistakes in the config and the data.",
    Tool.CHECKPOINT: "Run `mmguard check CONFIG --checkpoint FILE` to compare the checkpoint with "
    "the model and its classes.",
    Tool.HOOK: "Put MMGUARD=1 before the command, or add custom_hooks=[dict(type='NanGuardHook')] "
    "to the config, and the next run reports the cause.",
    Tool.OPS: _OPS,
}
_OLD_MMDETECTION = {
    Tool.OPS: "With MMGUARD=1 before the command, or inside `with mmguard.checked_ops():`, the "
    "failing operation reports its value and line."
}
_DETECTRON2 = {Tool.HOOK: _SWITCH, Tool.OPS: _OPS}
_OWN_LOOP = {
    Tool.HOOK: "Use mmguard.TrainGuard in your training loop, and the next run reports the cause.",
    Tool.OPS: _OPS,
}


def fixes_for(entry: Entry, context: Context) -> tuple[Fix, ...]:
    """Return a fix for each likely cause, and then the parts of mmguard that can find the cause."""
    causes, tools = rank_causes(entry, context), _tool_advice(context)
    fixes = [Fix(one.advice, cause=one.cause, evidence=one.evidence) for one in causes]
    return (*fixes, *(Fix(tools[tool]) for tool in entry.tools if tool in tools))


def advice_for(error: BaseException) -> str:
    """Return what to do about an error of this process, or "" if the catalogue could only guess.

    This may be printed next to a fix that was tested, so it names a cause only on strong evidence.
    """
    message, frames = quote(error), _frames(error)
    entry = match_line(message, frames) or match_exception(message, frames)
    ranked = rank_causes(entry, Context(message, frames)) if entry else []
    if not entry or not ranked:
        return ""
    best = ranked[0]
    if best.score >= _STRONG:
        return f"{best.cause} {best.advice}"
    lacks_evidence = len(entry.causes) > 1 and best.clues
    return "" if lacks_evidence else best.advice


def rank_causes(entry: Entry, context: Context) -> list[Cause]:
    """Return the causes that are still possible, the likeliest first.

    A cause's score is the sum of the weights of its clues that were found. A usual cause is left
    out if the clues speak against it, and a rare one unless they speak for it.
    """
    likely = []
    for cause in (*entry.rare_causes, *entry.causes):
        answers = ((weight, clue(context)) for clue, weight in cause.clues)
        found = sorted((pair for pair in answers if pair[1]), key=lambda pair: -pair[0])
        score = sum(weight for weight, _ in found)
        if score > 0 or (score == 0 and cause in entry.causes):
            evidence = tuple(sentence for weight, sentence in found if weight > 0)
            likely.append(cause._replace(evidence=evidence, score=score))
    return sorted(likely, key=lambda cause: -cause.score)


def _frames(error: BaseException) -> tuple[Frame, ...]:
    """A registry raises an error again with a class's name, so go on to where it began."""
    found = traceback.extract_tb(error.__traceback__)
    frames = tuple(Frame(f.filename, str(f.lineno), f.name, f.line or "") for f in found)
    inner = error.__context__
    return frames + _frames(inner) if inner and type(inner) is type(error) else frames


def _tool_advice(context: Context) -> dict[Tool, str]:
    """Leave out what cannot run there. A version that is not known is taken to be recent."""
    if _is_older(context, "torch", (1, 8)) or _python(context) < _OLDEST_PYTHON:
        return {}
    is_detectron2 = context.is_detectron2 or "Detectron2" in context.settings.versions
    if is_detectron2 or context.passes(r"detectron2|\badet\b"):
        return _DETECTRON2
    is_old = _is_older(context, "MMDetection", (2, 4)) or _is_older(context, "MMCV", (1, 3))
    if is_old or context.is_mmdet_1:
        return _OLD_MMDETECTION
    if _is_own_loop(context):
        return _OWN_LOOP
    is_inference = context.passes(r"inference_detector|[iI]nferencer")
    has_no_hooks = is_inference or (context.loop == "test" and not context.is_mmengine)
    if has_no_hooks or context.is_guarded:
        return {tool: text for tool, text in _MMDETECTION.items() if tool is not Tool.HOOK}
    return _MMDETECTION


def _is_older(context: Context, package: str, oldest: tuple[int, int]) -> bool:
    return (context.settings.version(package) or oldest) < oldest


def _python(context: Context) -> tuple[int, int]:
    found = (re.search(r"[pP]ython(\d)\.?(\d{1,2})[/\\]", frame.file) for frame in context.frames)
    in_paths = [(int(one[1]), int(one[2])) for one in found if one]
    return min([*in_paths, context.settings.python or _OLDEST_PYTHON])


def _is_own_loop(context: Context) -> bool:
    """Return whether a whole traceback shows a training loop that is not OpenMMLab's."""
    frames = context.frames
    if context.settings.model or any("MM" in name for name in context.settings.versions):
        return False
    if not frames or not frames[0].is_entry_point or context.has_file(r"\bmm(?!guard|ap\b)[a-z]"):
        return False
    return any(re.match(r"train|_?do_train|fit$", frame.function) for frame in frames)
