"""Run the rules over a batch, and repair it with the least loss."""

from __future__ import annotations

from typing import Callable, Iterator, NamedTuple, Sequence

import numpy as np

from mmguard.advice import Advice
from mmguard.findings import Action, Code, Finding
from mmguard.targets import rules
from mmguard.targets.annotation_index import AnnotationIndex
from mmguard.targets.drops import Drops, unblame_if_mixed
from mmguard.targets.labels import LabelSpace
from mmguard.targets.rules import RowFault
from mmguard.targets.samples import Instances, Sample


class Cut(NamedTuple):
    """The rows to keep of ``samples[sample].instances[kind]``."""

    sample: int
    kind: int
    kept: np.ndarray


class BatchReport(NamedTuple):
    findings: Sequence[Finding] = ()
    dropped: int = 0
    cost: float = 0.0  # the share of the batch's instances that faults took
    cuts: Sequence[Cut] = ()

    def repair(self, samples: Sequence[Sample]) -> list[Finding]:
        """Drop the invalid instances from the batch. Return a finding for any that stay."""
        return [finding for cut in self.cuts for finding in _apply(cut, samples[cut.sample])]


def check_batch(
    samples: Sequence[Sample],
    space: LabelSpace,
    annotations: Callable[[], AnnotationIndex],
    advice: Advice,
) -> BatchReport:
    """Find a batch's faults, and the instances to drop.

    ``annotations`` may be slow. It is called only if there is a fault.
    """
    findings: list[Finding] = []
    cuts: list[Cut] = []
    total = dropped = 0
    for index, sample in enumerate(samples):
        found = [unblame_if_mixed(finding, annotations()) for finding in _check_sample(sample)]
        kinds = {kind: i for kind, i in enumerate(sample.instances) if i.counts_agree}
        # Rows to keep, by count: 2D and 3D instances that are equally many describe the same
        # objects, and monocular heads rely on it.
        masks: dict[int, np.ndarray] = {}
        for instances in kinds.values():
            faults = check_instances(instances, space)
            if faults:
                found += Drops(sample, instances, space, annotations(), advice).describe(faults)
                mask = masks.setdefault(len(instances), np.ones(len(instances), dtype=bool))
                mask[[fault.row for fault in faults]] = False
        held = sum({len(instances) for instances in kinds.values()})
        lost = sum(int((~mask).sum()) for mask in masks.values())
        total, dropped = total + held, dropped + lost
        if space.needs_boxes and lost == held and len(kinds) == len(sample.instances):
            found.append(_lacks_boxes(sample, space.needs_boxes, lost > 0, advice))
        cuts += [Cut(index, kind, masks[len(i)]) for kind, i in kinds.items() if len(i) in masks]
        findings += [finding.with_facts(samples=[index]) for finding in found]
    if not dropped:
        return BatchReport(findings)
    # What an augmentation cropped away is no loss. That leaves a line at the border, or by rare
    # chance a point in a corner: a batch of nothing but points has another cause.
    clipped = sum(f.facts.count or 0 for f in findings if f.code is Code.BOX_CLIPPED)
    is_emptied = dropped == total and (clipped < dropped or _has_only_points(samples))
    cost = 1.0 if is_emptied else (dropped - clipped) / total
    return BatchReport(findings, dropped, cost, cuts)


def check_instances(instances: Instances, space: LabelSpace) -> list[RowFault]:
    """Find the instances to drop, with one fault each. The counts must agree."""
    faults: dict[int, RowFault] = {}
    for rule in rules.INSTANCE_RULES:
        for fault in rule(instances, space):
            faults.setdefault(fault.row, fault)
    if not faults or instances.labels is None:
        return sorted(faults.values())
    labels, ignored = instances.labels.tolist(), space.ignored | instances.ignored
    # The box of an ignored label is often a placeholder.
    return sorted(fault for fault in faults.values() if labels[fault.row] not in ignored)


def _has_only_points(samples: Sequence[Sample]) -> bool:
    arrays = (i.boxes for sample in samples for i in sample.instances if i.boxes is not None)
    return all(np.array_equal(boxes[:, :2], boxes[:, 2:4]) for boxes in arrays)


def _check_sample(sample: Sample) -> Iterator[Finding]:
    for rule in rules.SAMPLE_RULES:
        for code, detail, fix in rule(sample):
            yield _skip(sample, code, detail, fix)


def _lacks_boxes(sample: Sample, head: str, dropped: bool, advice: Advice) -> Finding:
    why = "All its boxes are faulty" if dropped else "It has no boxes"
    detail = f"{why}, and {head} fails on a scene without any."
    return _skip(sample, Code.INPUT_EMPTY, detail, f"Fix its annotation, or {advice.filter_empty}.")


def _apply(cut: Cut, sample: Sample) -> list[Finding]:
    try:
        sample.instances[cut.kind].keep(cut.kept)
    except Exception as error:  # a field of the user's own that cannot be indexed
        detail = f"Its bad instances could not be taken out: {error!r}"
        return [_skip(sample, Code.GUARD_LIMITED, detail, "")]
    return []


def _skip(sample: Sample, code: Code, detail: str, fix: str) -> Finding:
    return Finding(code, Action.SKIP, f"the batch with {sample.name}", (detail,), fix, sample.files)
