"""The order of the repairs, which are the same in every format."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from mmguard.audit.decisions import Decision
from mmguard.check.repair import box_steps, image_steps
from mmguard.check.repair.conversion import convert
from mmguard.check.repair.decisions import apply_decisions
from mmguard.check.repair.editor import Editor
from mmguard.check.repair.state import Opener, State
from mmguard.findings import Finding

_PASSES = 4
_STEPS = (
    image_steps.drop,
    image_steps.resize,
    box_steps.outline,
    box_steps.turn,
    box_steps.drop,
    box_steps.complete,
)


def repair(
    editor: Editor, opener: Opener, box_format: str, decisions: Sequence[Decision]
) -> tuple[list[Finding], dict[int, str]]:
    """Return the boxes that were not converted from ``box_format``, and the decisions' outcomes."""
    with np.errstate(all="ignore"):
        editor.tidy()
        state, count = State(editor, opener), len(editor.changes)
        unconverted = convert(state, box_format)  # only once
        state = State(editor, opener) if len(editor.changes) > count else state
        state = _settle(state, opener)
        decided = apply_decisions(state, decisions) if decisions else {}
        if decided:  # with its right class, a box may repeat another
            _settle(State(editor, opener), opener)
    return unconverted, decided


def _settle(state: State, opener: Opener) -> State:
    """Go on until nothing changes, as one repair may uncover the next."""
    editor = state.editor
    for _ in range(_PASSES):
        before = len(editor.changes)
        for step in _STEPS:
            count = len(editor.changes)
            step(state)
            state = State(editor, opener) if len(editor.changes) > count else state
        if len(editor.changes) == before:
            break
    return state
