"""The log's first line: that the guard is on, and which of its parts are not."""

from __future__ import annotations

from typing import Iterable, Iterator

from mmguard.diagnosis.adapter import ModelAdapter
from mmguard.diagnosis.compiled import has_compiled_method
from mmguard.old_torch.before_1_13 import HAS_MODES
from mmguard.old_torch.before_2_2 import can_check_subscripts
from mmguard.options import Options


def first_line(start: str, off: Iterable[str]) -> str:
    parts = "; ".join(off)
    return f"{start}. Off in this run: {parts}." if parts else start


def off_in_any_loop(options: Options, adapter: ModelAdapter) -> Iterator[str]:
    """Name each part with the reason."""
    if not options.checked_iterations:
        yield "the operation checker (checked_iterations=0)"
    elif any(map(has_compiled_method, adapter.model.modules())):
        yield "the operation checker within compiled code"
    if options.checked_iterations and not can_check_subscripts():
        yield "the operation checker for x[i] (needs torch 2.2, or CPython 3.7 to 3.11)"
    if not options.diagnose:
        yield "the diagnosis (diagnose=False)"
    elif not adapter.can_rerun:
        yield "the diagnosis (the model cannot be run outside its step)"
    elif not HAS_MODES:
        yield "naming a NaN's operation (needs torch 1.13; its module and line are named)"
    if not options.max_incident_gb:
        yield "incidents (max_incident_gb=0)"
