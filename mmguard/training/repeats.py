"""One cause is logged once, however many batches it goes on to fail and in whatever way."""

from __future__ import annotations

from typing import Collection

from mmguard.diagnosis.diagnoser import LASTING
from mmguard.findings import NUMERIC_CODES, Blame, Finding
from mmguard.training.skip_budget import WINDOW


class Repeats:
    """``lasting_cause`` is the diagnosis that the log has of why batches keep failing, if any."""

    def __init__(self, silenced: Collection[str]) -> None:
        self.lasting_cause: Finding | None = None
        self._silenced = silenced
        self._last_numeric_fault = -WINDOW

    def forget_if_old(self, step: int) -> None:
        if step - self._last_numeric_fault > WINDOW:
            self.lasting_cause = None

    def is_worth_logging(self, finding: Finding, step: int, is_new: bool) -> bool:
        """``is_new`` says that no earlier finding of its kind had the same file."""
        if finding.code not in NUMERIC_CODES:
            return is_new
        blame = finding.facts.blame
        follows, self._last_numeric_fault = step == self._last_numeric_fault + 1, step
        if blame is Blame.DATA:
            return is_new
        if self.lasting_cause or (follows and blame not in LASTING):
            return False
        if blame in LASTING and finding.code not in self._silenced:
            self.lasting_cause = finding
            return True
        return is_new
