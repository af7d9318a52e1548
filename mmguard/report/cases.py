"""Every place at which a finding holds."""

from __future__ import annotations

from math import isfinite
from typing import Any, Callable, Sequence

from mmguard.findings import Case


class Cases(Sequence[Case]):
    """Makes a case when it is asked for, as there may be a million and a terminal shows three."""

    def __init__(self, keys: Any, make: Callable[[Any], Case]) -> None:
        self._keys, self._make = keys, make

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: Any) -> Any:
        return self._make(self._keys[index])


def dump_case(case: Case) -> dict[str, object]:
    return {key: as_json(value) for key, value in case._asdict().items()}


def as_json(value: object) -> object:
    """Python reads NaN and Infinity from a JSON file, but other programs do not. Quote them."""
    if isinstance(value, float) and not isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    return list(map(as_json, value)) if isinstance(value, list) else value
