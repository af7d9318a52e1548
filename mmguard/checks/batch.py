"""The check of a batch, on the CPU, before any kernel sees it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Callable, Iterator, NamedTuple

import numpy as np
import torch

from mmguard.checks.boxes import BoxFormat, find_box_faults
from mmguard.checks.labels import LabelSpace
from mmguard.findings import Action, Code, Finding, listing


@dataclass
class Instances:
    """One sample's ground truth of one kind, 2D or 3D.

    Attributes:
        counts: The length of each per-instance field: boxes, labels, masks and so on.
        keep: Makes the host's batch hold only the rows that a boolean mask selects.
        ignored: Labels that this layout, whatever the model, uses for "don't care".
    """

    counts: dict[str, int]
    keep: Callable[[np.ndarray], None]
    boxes: np.ndarray | None = None
    form: BoxFormat = BoxFormat.XYXY
    labels: np.ndarray | None = None
    image_size: tuple[int, int] | None = None  # width, height
    ignored: frozenset[int] = frozenset()

    def __len__(self) -> int:
        return max(self.counts.values(), default=0)


@dataclass
class Sample:
    """A host-free view of one sample. It shares memory with the batch."""

    name: str  # the file, or the place in the batch if the file is not known
    file: str | None = None
    loaded_size: tuple[int, int] | None = None  # width and height, before any transform
    images: list[torch.Tensor] = field(default_factory=list)
    clouds: list[torch.Tensor] = field(default_factory=list)
    instances: list[Instances] = field(default_factory=list)
    is_rgb: bool = False  # or BGR, as images are loaded

    @property
    def files(self) -> tuple[str, ...]:
        return () if self.file is None else (self.file,)


class RowFault(NamedTuple):
    """An instance that must be dropped."""

    row: int
    code: Code
    problem: str


def check_sample(sample: Sample) -> Iterator[Finding]:
    """Find the faults that dropping an instance cannot mend."""

    def fault(code: Code, detail: str, fix: str) -> Finding:
        return Finding(
            code, Action.SKIP, f"the batch with {sample.name}", (detail,), fix, sample.files
        )

    for noun, tensors in (("image", sample.images), ("point cloud", sample.clouds)):
        for tensor in tensors:
            if tensor.numel() == 0:
                yield fault(
                    Code.INPUT_EMPTY,
                    f"The {noun} is empty: its shape is {tuple(tensor.shape)}.",
                    "Check the file, and the transforms that crop or filter it.",
                )
            elif bad := _count_nonfinite(tensor):
                yield fault(
                    Code.INPUT_NONFINITE,
                    f"The {noun} has NaN or infinity in {bad:,} of its {tensor.numel():,} values.",
                    "Fill in the missing values in the file. If the file is sound, look for a "
                    "transform that divides by 0.",
                )
    for instances in sample.instances:
        if not counts_agree(instances):
            counts = listing((f"{n} {key}" for key, n in sorted(instances.counts.items())), 8)
            yield fault(
                Code.COUNT_MISMATCH,
                f"It has {counts}; each object needs one of each.",
                "Look for a transform that filters one of these and not the others.",
            )


def lacks_boxes(sample: Sample, head: str, dropped: bool) -> Finding:
    """Describe a sample without boxes, for a head that cannot take one."""
    why = "All its boxes are faulty" if dropped else "It has no boxes"
    return Finding(
        Code.INPUT_EMPTY,
        Action.SKIP,
        f"the batch with {sample.name}",
        (f"{why}, and {head} fails on a scene without any.",),
        "Fix its annotation, or leave the scene out, as filter_empty_gt=True does with empty ones.",
        sample.files,
    )


def counts_agree(instances: Instances) -> bool:
    return len(set(instances.counts.values())) <= 1


def check_instances(instances: Instances, space: LabelSpace) -> list[RowFault]:
    """Find the instances to drop, with one fault each. The counts must agree."""
    faults: dict[int, RowFault] = {}
    if instances.boxes is not None and len(instances.boxes):
        for fault in find_box_faults(instances.boxes, instances.form, instances.image_size):
            faults[fault.row] = RowFault(*fault)
    if instances.labels is not None:
        labels = instances.labels.tolist()
        for label in set(labels):
            ignored = label in space.ignored or label in instances.ignored
            if space.accepts(label) and not ignored:
                continue
            # `is` finds a NaN, which equals nothing.
            for row in (
                row for row, other in enumerate(labels) if other == label or other is label
            ):
                if ignored:
                    faults.pop(row, None)  # such boxes are often placeholders
                else:
                    faults[row] = RowFault(row, Code.LABEL_RANGE, space.expectation())
    return sorted(faults.values())


def _count_nonfinite(tensor: torch.Tensor) -> int:
    # A sum is ten times as fast as isfinite, but can overflow by itself.
    if not tensor.is_floating_point() or math.isfinite(tensor.sum(dtype=torch.float32)):
        return 0
    return int((~torch.isfinite(tensor)).sum())
