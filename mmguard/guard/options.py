"""The hook's options, checked when the config is read rather than hours into the run."""

from __future__ import annotations

import difflib
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Collection

from mmguard.findings import Code, GuardError


@dataclass(frozen=True)
class Options:
    on_fault: str
    num_classes: int | None
    ignore_labels: Collection[int]
    max_consecutive_skips: int
    max_skip_share: float
    silence: Collection[str]
    rank_timeout: float
    checked_iterations: int | str
    diagnose: bool
    max_incident_gb: float
    rollback: bool
    max_rollbacks: int
    check_first: bool

    def __post_init__(self) -> None:
        self._require("on_fault", self.on_fault in ("skip", "raise"), "'skip' or 'raise'")
        classes = self.num_classes
        self._require("num_classes", classes is None or _whole(classes, 1), "at least 1, or None")
        self._require(
            "ignore_labels", _list_of(self.ignore_labels, Integral), "a list such as [-1]"
        )
        self._require(
            "max_consecutive_skips", _whole(self.max_consecutive_skips, 0), "0 or a greater integer"
        )
        share = self.max_skip_share
        self._require("max_skip_share", isinstance(share, Real) and 0 <= share <= 1, "from 0 to 1")
        seconds = self.rank_timeout
        self._require(
            "rank_timeout", isinstance(seconds, Real) and seconds >= 3, "3 or more seconds"
        )
        first = self.checked_iterations
        self._require("checked_iterations", first == "all" or _whole(first, 0), "a count, or 'all'")
        for name in ("diagnose", "rollback", "check_first"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        size = self.max_incident_gb
        self._require("max_incident_gb", isinstance(size, Real) and not size < 0, "0 or more")
        self._require("max_rollbacks", _whole(self.max_rollbacks, 1), "at least 1")
        self._require("silence", _list_of(self.silence, str), "a list such as ['box-outside']")
        codes = [code.value for code in Code]
        for word in self.silence:
            if word not in codes:
                near = difflib.get_close_matches(word, codes, n=1)
                hint = f"Did you mean {near[0]!r}?" if near else f"They are {', '.join(codes)}."
                raise GuardError(f"NanGuardHook: {word!r} in silence is no finding code. {hint}")

    @property
    def limits(self) -> tuple[int, float]:
        return self.max_consecutive_skips, self.max_skip_share

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise GuardError(
                f"NanGuardHook: {name} is {getattr(self, name)!r}; expected {expected}"
            )


def _whole(value: Any, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _list_of(value: Any, kind: type) -> bool:
    return isinstance(value, (list, tuple, set)) and all(isinstance(item, kind) for item in value)
