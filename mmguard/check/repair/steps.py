"""The order of the repairs, which are the same in every format."""

from __future__ import annotations

import numpy as np

from mmguard.check.repair import box_steps, image_steps
from mmguard.check.repair.conversion import convert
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


def repair(editor: Editor, opener: Opener, box_format: str) -> list[Finding]:
    """Go on until nothing changes, as one repair may uncover the next.

    Report the boxes that were not converted, although the user has named a ``box_format``.
    """
    with np.errstate(all="ignore"):
        editor.tidy()
        state, count = State(editor, opener), len(editor.changes)
        unconverted = convert(state, box_format)  # only once
        state = State(editor, opener) if len(editor.changes) > count else state
        for _ in range(_PASSES):
            before = len(editor.changes)
            for step in _STEPS:
                count = len(editor.changes)
                step(state)
                state = State(editor, opener) if len(editor.changes) > count else state
            if len(editor.changes) == before:
                break
    return unconverted
