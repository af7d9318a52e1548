"""The repairs of images: those that cannot be used, and wrong sizes."""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np

from mmguard.check.repair.editor import LARGE_SHARE
from mmguard.check.repair.file_names import FileNames
from mmguard.check.repair.log import Reason
from mmguard.check.repair.state import State
from mmguard.data.box_formats import fits, format_of
from mmguard.data.probes import FileState

_TELLING = 0.25  # of the boxes. Fewer may only go on beyond the border.


def drop(state: State) -> None:
    table, names, bad = state.table, FileNames(), (FileState.MISSING, FileState.BROKEN)
    lost = [row for row, found in state.probes.items() if found.state in bad]
    is_stock = table.source.loading.decoder  # A loader of the user's own may read what ours cannot.
    if is_stock and len(lost) <= LARGE_SHARE * len(table.files):
        root = table.source.image_root
        lost = [row for row in lost if not names.may_be_there(root, table.files[row])]
        state.editor.drop_images({row: Reason.IMAGE for row in lost if not state.uncertain[row]})


def resize(state: State) -> None:
    """Correct a size only if the boxes were drawn on the picture as it now is."""
    table, real = state.table, state.real
    wrong = np.isfinite(real).all(1) & (table.sizes != real).any(1)
    if not wrong.any():
        return
    in_real, in_annotated = (
        fits(table.given, format_of(table), sizes) for sizes in (state.frames, table.image_sizes())
    )
    kinds = in_real & ~in_annotated, in_annotated & ~in_real, in_real & in_annotated
    evidence = np.stack(list(map(state.by_image, kinds)), 1)
    alike = defaultdict(list)  # one cause has hit all images with the same two sizes
    for row in np.flatnonzero(wrong).tolist():
        alike[(*table.sizes[row].tolist(), *real[row].tolist())].append(row)
    sizes = {}
    for rows in alike.values():
        annotated, size = table.sizes[rows[0]], real[rows[0]]
        is_void = not 0 < annotated.min() <= annotated.max() < math.inf
        is_near = np.allclose(annotated, size, rtol=0.01, atol=2)
        only_real, only_annotated, both = evidence[rows].sum(0).tolist()
        is_real = only_real > _TELLING * both and not (only_annotated or state.mismatch)
        if is_void or is_near or is_real:
            sizes.update(dict.fromkeys(rows, (int(size[0]), int(size[1]))))
    state.editor.set_sizes(sizes)
