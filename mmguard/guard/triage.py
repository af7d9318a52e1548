"""Check a batch and mend it with the least loss."""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence

import numpy as np

from mmguard.checks.annotations import AnnotationIndex
from mmguard.checks.batch import (
    Instances,
    Sample,
    check_instances,
    check_sample,
    counts_agree,
    lacks_boxes,
)
from mmguard.checks.blame import Drops, acquit_if_mixed
from mmguard.checks.labels import LabelSpace
from mmguard.findings import Action, Code, Finding


class Triage(NamedTuple):
    findings: Sequence[Finding] = ()
    dropped: int = 0
    cost: float = 0.0  # the share of the batch's instances that faults took
    cuts: Sequence[tuple[Sample, Instances, np.ndarray]] = ()  # with the rows to keep

    def mend(self) -> list[Finding]:
        """Drop the bad instances from the host's batch. Give a finding for any that stay."""
        return [finding for cut in self.cuts for finding in _keep(*cut)]


def triage(
    samples: Sequence[Sample], space: LabelSpace, annotations: Callable[[], AnnotationIndex]
) -> Triage:
    """Find a batch's faults, and the instances to drop.

    ``annotations`` may be slow. It is called only if there is a fault.
    """
    findings: list[Finding] = []
    cuts: list[tuple[Sample, Instances, np.ndarray]] = []
    total = dropped = 0
    for place, sample in enumerate(samples):
        earlier = len(findings)
        for finding in check_sample(sample):
            findings.append(acquit_if_mixed(finding, annotations()))
        kinds = [instances for instances in sample.instances if counts_agree(instances)]
        # Rows to keep, by count: 2D and 3D instances that are equally many describe the same
        # objects, and monocular heads rely on it.
        masks: dict[int, np.ndarray] = {}
        for instances in kinds:
            if faults := check_instances(instances, space):
                findings += Drops(sample, instances, space, annotations()).describe(faults)
                mask = masks.setdefault(len(instances), np.ones(len(instances), dtype=bool))
                mask[[fault.row for fault in faults]] = False
        held = sum({len(instances) for instances in kinds})
        lost = sum(int((~mask).sum()) for mask in masks.values())
        total, dropped = total + held, dropped + lost
        if space.needs_boxes and lost == held and len(kinds) == len(sample.instances):
            findings.append(lacks_boxes(sample, space.needs_boxes, dropped=lost > 0))
        cuts += [(sample, kind, masks[len(kind)]) for kind in kinds if len(kind) in masks]
        for finding in findings[earlier:]:
            finding.facts["samples"] = [place]
    if not dropped:
        return Triage(findings)
    # What an augmentation cropped away is no loss, unless it left nothing to learn from.
    clipped = sum(f.facts["count"] for f in findings if f.code is Code.BOX_CLIPPED)
    return Triage(findings, dropped, 1.0 if dropped == total else (dropped - clipped) / total, cuts)


def _keep(sample: Sample, instances: Instances, mask: np.ndarray) -> list[Finding]:
    try:
        instances.keep(mask)
    except Exception as error:  # a field of the user's own that cannot be indexed
        detail = f"Its bad instances could not be taken out: {error!r}"
        subject = f"the batch with {sample.name}"
        return [Finding(Code.GUARD_LIMITED, Action.SKIP, subject, (detail,), files=sample.files)]
    return []
