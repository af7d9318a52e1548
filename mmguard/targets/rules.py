"""The checks of a batch, which run before any kernel sees it.

A check is a function with ``@sample_rule``, if its fault skips the batch, or with
``@instance_rule``, if it drops one object. Where the model may have other conventions, what a rule
finds is only a suspicion.
"""

from __future__ import annotations

import math
from typing import Callable, Iterable, Iterator, NamedTuple

import numpy as np
import torch

from mmguard.findings import Code, listing
from mmguard.targets.boxes import find_box_faults
from mmguard.targets.labels import LabelSpace
from mmguard.targets.samples import Instances, Sample

POINT_CLOUD = "point cloud"


class SampleFault(NamedTuple):
    code: Code
    detail: str  # a sentence
    fix: str
    value: str | None = None  # tells cases of one code apart, of which a model may take some


class RowFault(NamedTuple):
    row: int
    code: Code
    problem: str  # "its width is 0"
    fix: str = ""


SampleRule = Callable[[Sample], Iterable[SampleFault]]
InstanceRule = Callable[[Instances, LabelSpace], Iterable[RowFault]]
SAMPLE_RULES: list[SampleRule] = []
INSTANCE_RULES: list[InstanceRule] = []  # a row gets the fault of the first that finds one


def sample_rule(rule: SampleRule) -> SampleRule:
    SAMPLE_RULES.append(rule)
    return rule


def instance_rule(rule: InstanceRule) -> InstanceRule:
    INSTANCE_RULES.append(rule)
    return rule


@sample_rule
def invalid_input(sample: Sample) -> Iterator[SampleFault]:
    for noun, tensors in (("image", sample.images), (POINT_CLOUD, sample.clouds)):
        for tensor in tensors:
            size, bad = tensor.numel(), _count_nonfinite(tensor)
            if size == 0:
                yield SampleFault(
                    Code.INPUT_EMPTY,
                    f"The {noun} is empty: its shape is {tuple(tensor.shape)}.",
                    "Check the file, and the transforms that crop or filter it.",
                    noun,
                )
            elif bad:
                has_infinity = noun != POINT_CLOUD and bool(tensor.isinf().any())
                yield SampleFault(
                    Code.INPUT_NONFINITE,
                    f"The {noun} has NaN or infinity in {bad:,} of its {size:,} values.",
                    "Fill in the missing values in the file. If the file is valid, look for a "
                    "transform that divides by 0.",
                    "infinity" if has_infinity else noun,
                )


@sample_rule
def nonfinite_target(sample: Sample) -> Iterator[SampleFault]:
    for name, values in sample.floats.items():
        bad = values.size - np.count_nonzero(np.isfinite(values))
        if bad:
            yield SampleFault(
                Code.TARGET_NONFINITE,
                f"{name} has NaN or infinity in {bad:,} of its {values.size:,} values.",
                "Fix the annotation. To mark a value as unknown, give it any number and a weight "
                "of 0.",
                name,
            )


@sample_rule
def unequal_counts(sample: Sample) -> Iterator[SampleFault]:
    for instances in sample.instances:
        if not instances.counts_agree:
            counts = listing((f"{n} {key}" for key, n in sorted(instances.counts.items())), 8)
            yield SampleFault(
                Code.COUNT_MISMATCH,
                f"It has {counts}; each object needs one of each.",
                "Look for a transform that filters one of these and not the others.",
            )


@instance_rule
def label_out_of_range(instances: Instances, space: LabelSpace) -> Iterator[RowFault]:
    labels = [] if instances.labels is None else instances.labels.tolist()
    if not all(map(space.accepts, set(labels))):
        for row, label in enumerate(labels):
            if not space.accepts(label):
                yield RowFault(row, Code.LABEL_RANGE, space.expectation())


@instance_rule
def invalid_box(instances: Instances, space: LabelSpace) -> Iterator[RowFault]:
    if instances.boxes is not None and len(instances.boxes):
        for fault in find_box_faults(instances.boxes, instances.form, instances.image_size):
            yield RowFault(*fault, _BOX_FIXES[fault.code])


_BOX_FIXES = {
    Code.BOX_NONFINITE: "Fix the annotation, or the transform that computes it.",
    Code.BOX_INVERTED: "Fix the annotation. Were corners swapped, or sizes given as corners?",
    Code.BOX_DEGENERATE: "Fix or remove the annotation.",
    Code.BOX_OUTSIDE: "Fix the annotation, and check that the image has the annotated size.",
}


def _count_nonfinite(tensor: torch.Tensor) -> int:
    # A sum is ten times as fast as isfinite, but can overflow by itself.
    if not tensor.is_floating_point() or math.isfinite(tensor.sum(dtype=torch.float32)):
        return 0
    return int((~torch.isfinite(tensor)).sum())
