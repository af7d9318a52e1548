"""Operations that give NaN or infinity at ordinary values, each with its fix."""

from __future__ import annotations

import re

from mmguard.advice import Advice
from mmguard.diagnosis.nan_origin import NanOrigin
from mmguard.findings import Fix

_EMPTY_MEAN = Fix(
    "Divide the sum by the count instead: x.sum() / max(x.numel(), 1).",
    cause="An operation is unsafe: the mean of no elements is NaN, as in a batch without "
    "positives.",
)
# By a pattern for the operation, or for its autograd node in lower case: the problem and the fix.
_UNSAFE = {
    "r?sqrt": (
        "sqrt has an infinite derivative at 0, and is NaN below it",
        "Clamp what goes into the sqrt: x.clamp(min=1e-12).sqrt().",
    ),
    "log(2|10|1p|it)?|xlogy": (
        "log is infinite at 0, and NaN below it",
        "Clamp what goes into the log: x.clamp(min=1e-12).log(). After a sigmoid or a softmax, "
        "use logsigmoid or log_softmax.",
    ),
    "pow": (
        "a power below 1 has an infinite derivative at 0, and is NaN below it",
        "Clamp the base: x.clamp(min=1e-12).pow(p).",
    ),
    "div|reciprocal": (
        "it divides by 0",
        "Clamp the divisor, or add an epsilon to it: x / y.clamp(min=1e-6).",
    ),
    "(linalg_?vector_?)?norm|std|cdist|hypot|atan2": (
        "it has no derivative where its input is all 0, or all alike",
        "Write it out with an epsilon, as in (x.square().sum() + 1e-12).sqrt().",
    ),
    "acos|asin|atanh": (
        "it has an infinite derivative at -1 and 1, and is NaN beyond them",
        "Clamp its input: x.clamp(-1 + 1e-6, 1 - 1e-6).",
    ),
}


def fix_for(origin: NanOrigin, advice: Advice) -> Fix | None:
    """Say how to make the operation safe, unless it failed only because its inputs were huge.

    If its inputs do not depend on any weight, the data or the settings are at fault instead.
    """
    if origin.operation == "mean" and origin.nan and not origin.operands:
        return _EMPTY_MEAN
    if origin.overflow or origin.constant or not origin.learned or origin.site.in_safe_op:
        return None
    name = re.sub(r"Backward\d*$", "", origin.node).lower() or origin.operation
    for pattern, (problem, fix) in _UNSAFE.items():
        if re.fullmatch(pattern, name):
            if name == "sqrt" and "sigmoid" in str(origin.site.line):
                fix = f"{fix} {advice.sigmoid_root}".strip()
            return Fix(fix, cause=f"An operation is unsafe: {problem}.")
    return None
