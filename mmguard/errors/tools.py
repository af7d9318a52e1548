"""Which parts of mmguard can find the cause, in the environment where the error happened."""

from __future__ import annotations

import re

from mmguard.errors.context import Context
from mmguard.errors.entries import Entry, Tool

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


def tool_advice(entry: Entry, context: Context) -> list[str]:
    """Leave out what cannot run there. A version that is not known is taken to be recent."""
    advice = _available(context)
    return [advice[tool] for tool in entry.tools if tool in advice]


def _available(context: Context) -> dict[Tool, str]:
    if _is_older(context, "torch", (1, 8)) or _python(context) < _OLDEST_PYTHON:
        return {}
    if "Detectron2" in context.versions or context.passes(r"detectron2|\badet\b"):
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
    return (context.version(package) or oldest) < oldest


def _python(context: Context) -> tuple[int, int]:
    found = (re.search(r"[pP]ython(\d)\.?(\d{1,2})[/\\]", frame.file) for frame in context.frames)
    in_paths = [(int(one[1]), int(one[2])) for one in found if one]
    return min([*in_paths, context.python or _OLDEST_PYTHON])


def _is_own_loop(context: Context) -> bool:
    """Return whether a whole traceback shows a training loop that is not OpenMMLab's."""
    frames = context.frames
    if context.model or any("MM" in name for name in context.versions):
        return False
    if not frames or not frames[0].is_entry_point or context.has_file(r"\bmm(?!guard|ap\b)[a-z]"):
        return False
    return any(re.match(r"train|_?do_train|fit$", frame.function) for frame in frames)
