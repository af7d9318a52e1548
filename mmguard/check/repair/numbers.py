"""Numbers and flags as people and their tools write them."""

from __future__ import annotations

import math
import re
from typing import Any

from mmguard.data.fields import as_number

_FLAGS = {"": 0, "false": 0, "no": 0, "none": 0, "unspecified": 0, "true": 1, "yes": 1}
_AMBIGUOUS = re.compile(r"\s*-?[1-9]\d{0,2},\d{3}\s*")  # 1,024 has two readings


def is_plain_number(value: Any) -> bool:
    """Return whether it can stand for one finite number only."""
    is_ambiguous = isinstance(value, str) and _AMBIGUOUS.fullmatch(value)
    return math.isfinite(as_number(value)) and not is_ambiguous


def as_flag(text: str) -> int | None:
    number = as_number(text)
    return int(number) if number in (0, 1) else _FLAGS.get(text.strip().lower())


def tidy_number(value: float) -> float:
    """Return it whole if it is, and without the noise of arithmetic."""
    value = round(value, 6)
    return int(value) if value % 1 == 0 else value
