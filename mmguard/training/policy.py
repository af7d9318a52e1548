"""Which faults stop a run."""

from __future__ import annotations

from typing import NamedTuple

from mmguard.findings import Action, Code, Finding, as_stop


class Policy(NamedTuple):
    """``cannot_skip`` is why no batch can be skipped in this run, if so."""

    on_fault: str
    cannot_skip: str = ""

    def stop_for(self, fault: Finding) -> Finding | None:
        """Return the fault as a stop, if it is one in this run."""
        if fault.action is Action.STOP:
            return fault
        if fault.action is Action.ROLLBACK or fault.code is Code.BOX_CLIPPED:
            return None
        if fault.code is Code.COLLAPSE and not fault.facts.confirmed:  # only a suspicion
            return None
        if self.on_fault == "raise":
            return as_stop(fault, "on_fault is 'raise'")
        if fault.action is Action.SKIP and self.cannot_skip:
            return as_stop(fault, self.cannot_skip)
        return None

    def skips(self, fault: Finding) -> bool:
        """Return whether the model must not see a batch with this fault."""
        return fault.action is Action.SKIP or self.stop_for(fault) is not None
