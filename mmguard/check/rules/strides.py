"""A head's strides, against the feature maps that it really gets."""

from __future__ import annotations

import math
from typing import Any, Iterator, Mapping, Sequence

from mmguard.config.tree import entries
from mmguard.findings import Code, Finding, Fix, Severity
from mmguard.report.problems import problem


def check_strides(
    head: str, strides: Sequence[float], side: int, cells: Sequence[int], model: Mapping[str, Any]
) -> Iterator[Finding]:
    """``cells`` has each level's width, for an input that is ``side`` pixels wide."""
    levels = list(zip(strides, cells)) if len(strides) == len(cells) else []
    # The smallest maps say little: SSD's last has one cell whatever the input.
    if not any(n >= 4 and not 0.7 < side / stride / n < 1.4 for stride, n in levels):
        return
    factors = [2.0 ** round(math.log2(side / n / stride)) if n >= 4 else 0 for stride, n in levels]
    usual = next(filter(None, factors))
    real = [round(stride * (factor or usual)) for stride, factor in zip(strides, factors)]
    places = (
        (path, value)
        for path, key, value in entries(dict(model), "model")
        if key == "featmap_strides" or (key == "strides" and path.startswith(f"model.{head}."))
    )
    changes = {path: real[: len(old)] for path, old in places if old[0] == strides[0]}
    yield problem(
        Severity.ERROR,
        Code.FEATURE_STRIDES,
        f"{head} has the strides {list(strides)}, but its feature maps have {real}",
        "Its anchors or points lie elsewhere than the features that they predict from.",
        fix="Give it the real strides, or change the backbone's out_indices or the neck's levels.",
        fixes=[Fix(changes=changes)],
        settings=tuple(changes),
        splits=("train",),
    )
