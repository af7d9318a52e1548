"""Run the rules over a batch. Repair what is known to be a fault, and only suspect the rest."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Callable, Collection, NamedTuple, Sequence

import numpy as np

from mmguard.advice import Advice
from mmguard.findings import Action, Code, Finding, Location, advise, listing
from mmguard.targets import image_targets, rules
from mmguard.targets.annotation_index import AnnotationIndex
from mmguard.targets.drops import Drops, unblame_if_mixed
from mmguard.targets.labels import HeadRange, LabelSpace, check_num_classes
from mmguard.targets.other_fields import sort_other_fields
from mmguard.targets.rules import RowFault, SampleFault
from mmguard.targets.samples import Instances, Sample, select_rows
from mmguard.targets.suspicions import INSTANCE_CODES, Experience, Suspicion, Symptom


class _Cut(NamedTuple):
    """The ``rows`` to keep of each of a sample's kinds of instances that has ``length`` of them."""

    sample: int
    length: int
    rows: np.ndarray


class _Erasure(NamedTuple):
    """The values of a sample's semantic mask that give way to the ignored one."""

    sample: int
    values: Sequence[int]
    ignored: int


@dataclass
class BatchReport:
    """``cost`` is the share of the batch's instances or masks that faults took."""

    findings: list[Finding] = field(default_factory=list)
    suspicions: list[Suspicion] = field(default_factory=list)
    dropped: int = 0
    cost: float = 0.0
    cuts: list[_Cut] = field(default_factory=list)
    erasures: list[_Erasure] = field(default_factory=list)

    @property
    def has_repairs(self) -> bool:
        return bool(self.cuts or self.erasures)

    def repair(self, samples: Sequence[Sample]) -> list[Finding]:
        """Edit the batch behind these views. Return a finding for each edit that failed."""
        for index, values, ignored in self.erasures:
            mask = samples[index].semantic_mask
            assert mask is not None
            erased = np.where(np.isin(mask.values, values), ignored, mask.values)
            mask.assign(erased.astype(mask.values.dtype))
        further = [sort_other_fields(samples, cut.sample).per_box for cut in self.cuts]
        failures = []
        for (index, count, rows), fields in zip(self.cuts, further):
            try:
                for instances in samples[index].instances:
                    if len(instances) == count:
                        instances.keep(rows)
                for value, put in fields:
                    assert put is not None
                    put(select_rows(value, rows))
            except (TypeError, LookupError, AttributeError) as error:  # it cannot be indexed
                detail = f"Its bad instances could not be taken out: {error!r}"
                failures.append(_skip(samples[index], SampleFault(Code.GUARD_LIMITED, detail, "")))
        return failures


def check_batch(
    samples: Sequence[Sample],
    space: LabelSpace,
    annotations: Callable[[], AnnotationIndex],
    advice: Advice,
    experience: Experience | None = None,
) -> BatchReport:
    """``annotations`` may be slow. It is called only to describe a fault.

    Without ``experience``, the model is taken to read boxes and labels as stock detectors do.
    """
    experience = experience or Experience(lambda symptom: symptom.code in INSTANCE_CODES)
    check = _BatchCheck(samples, space, annotations, advice, experience)
    for index in range(len(samples)):
        check.check_sample(index)
        check.check_instances(index)
        check.check_image_targets(index)
    return check.conclude()


def reorder_instances(samples: Sequence[Sample]) -> bool:
    """Move each box to the next row, with its fields. Return whether any has moved.

    No box keeps its row, so each index that pointed at a box now points at another.
    """
    cuts = [
        _Cut(index, count, np.roll(np.arange(count), 1))
        for index, sample in enumerate(samples)
        for count in {len(instances) for instances in sample.instances}
        if count > 1 and not sort_other_fields(samples, index).unknown
    ]
    return bool(cuts) and not BatchReport(cuts=cuts).repair(samples)


def check_instances(instances: Instances, space: LabelSpace) -> list[RowFault]:
    """Find the instances that look wrong, with one fault each. The counts must agree."""
    faults: dict[int, RowFault] = {}
    for rule in rules.INSTANCE_RULES:
        for fault in rule(instances, space):
            faults.setdefault(fault.row, fault)
    if not faults or instances.labels is None:
        return sorted(faults.values())
    labels, ignored = instances.labels.tolist(), space.ignored | instances.ignored
    # The box of an ignored label is often a placeholder.
    return sorted(fault for fault in faults.values() if labels[fault.row] not in ignored)


class _BatchCheck:
    def __init__(
        self,
        samples: Sequence[Sample],
        space: LabelSpace,
        annotations: Callable[[], AnnotationIndex],
        advice: Advice,
        experience: Experience,
    ) -> None:
        self._samples = samples
        self._space = space
        self._annotations = annotations
        self._advice = advice
        self._experience = experience
        self._report = BatchReport()
        self._instances = 0

    def check_sample(self, index: int) -> None:
        for rule in rules.SAMPLE_RULES:
            for fault in rule(self._samples[index]):
                symptom = Symptom(fault.code, fault.value)
                describe = partial(self._describe_sample, index, fault)
                if self._experience.is_fault(symptom):
                    self._add(index, describe(()))
                else:
                    self._suspect(index, symptom, describe)

    def check_instances(self, index: int) -> None:
        sample = self._samples[index]
        kinds = [instances for instances in sample.instances if instances.counts_agree]
        # Rows to keep, by count: 2D and 3D instances that are equally many describe the same
        # objects, and monocular heads rely on it.
        kept: dict[int, np.ndarray] = {}
        for instances in kinds:
            rows = self._rows_to_drop(index, instances)
            if rows:
                kept.setdefault(len(instances), np.ones(len(instances), dtype=bool))[rows] = False
        held = sum({len(instances) for instances in kinds})
        lost = sum(int((~mask).sum()) for mask in kept.values())
        self._instances += held
        self._report.dropped += lost
        self._report.cuts += [_Cut(index, n, np.flatnonzero(mask)) for n, mask in kept.items()]
        head = self._space.needs_boxes
        if head and lost == held and len(kinds) == len(sample.instances):
            why = "All its boxes are faulty" if lost else "It has no boxes"
            detail = f"{why}, and {head} fails on a scene without any."
            fix = f"Fix its annotation, or {self._advice.filter_empty}."
            self._add(index, _skip(sample, SampleFault(Code.INPUT_EMPTY, detail, fix)))

    def check_image_targets(self, index: int) -> None:
        sample, pixels, images = self._samples[index], self._space.pixels, self._space.images
        if pixels and sample.semantic_mask:
            self._check_mask(index, sample.semantic_mask.values, pixels)
        if images and sample.labels:
            for label in image_targets.stray_values(sample.labels.values, images):
                found = image_targets.describe_label(sample, images, [label])
                self._suspect(index, Symptom(Code.LABEL_RANGE, label), partial(_given, found))

    def conclude(self) -> BatchReport:
        report = self._report
        if report.dropped:
            # What an augmentation cropped away is no loss. That leaves a line at the border, or by
            # rare chance a point in a corner: a batch of nothing but points has another cause.
            clipped = sum(f.facts.count or 0 for f in report.findings if f.code is Code.BOX_CLIPPED)
            faulty, are_all = report.dropped - clipped, report.dropped == self._instances
            is_emptied = are_all and (faulty > 0 or _has_only_points(self._samples))
            report.cost = 1.0 if is_emptied else faulty / self._instances
        if report.erasures:
            report.cost = max(report.cost, len(report.erasures) / len(self._samples))
        return report

    def _rows_to_drop(self, index: int, instances: Instances) -> list[int]:
        by_symptom: dict[Symptom, list[RowFault]] = {}
        for fault in check_instances(instances, self._space):
            by_symptom.setdefault(_symptom_of(fault, instances), []).append(fault)
        known = [symptom for symptom in by_symptom if self._experience.is_fault(symptom)]
        unknown_fields = sort_other_fields(self._samples, index).unknown if known else []
        faults: list[RowFault] = []
        for symptom, rows in by_symptom.items():
            if symptom in known and (not unknown_fields or self._lacks_class(symptom)):
                faults += rows
            else:
                describe = partial(self._describe_kept, index, instances, rows, unknown_fields)
                self._suspect(index, symptom, describe)
        if faults:
            for finding in self._drops(index, instances).describe(sorted(faults)):
                self._add(index, finding)
        return [fault.row for fault in faults]

    def _lacks_class(self, symptom: Symptom) -> bool:
        """That stops the run, so no field needs to be understood."""
        label = symptom.value
        return isinstance(label, (int, float)) and bool(check_num_classes(self._space, [label]))

    def _check_mask(self, index: int, values: np.ndarray, head: HeadRange) -> None:
        stray = image_targets.stray_values(values, head)
        bad = [v for v in stray if self._experience.is_fault(Symptom(Code.MASK_VALUE, v))]
        if bad and head.ignore_index is not None and image_targets.can_ignore(values, bad, head):
            self._report.erasures.append(_Erasure(index, bad, head.ignore_index))
            self._add(index, self._describe_mask(index, head, bad, Action.DROP))
            stray = [value for value in stray if value not in bad]

        def describe(blamed: Collection[Symptom]) -> Finding:
            named = [value for value in stray if Symptom(Code.MASK_VALUE, value) in blamed]
            return self._describe_mask(index, head, named, Action.SKIP)

        for value in stray:
            self._suspect(index, Symptom(Code.MASK_VALUE, value), describe)

    def _add(self, index: int, finding: Finding) -> None:
        self._report.findings.append(finding.with_facts(samples=[index]))

    def _suspect(
        self, index: int, symptom: Symptom, describe: Callable[[Collection[Symptom]], Finding]
    ) -> None:
        if not self._experience.is_convention(symptom):
            self._report.suspicions.append(
                Suspicion(symptom, lambda blamed: describe(blamed).with_facts(samples=[index]))
            )

    def _drops(self, index: int, instances: Instances) -> Drops:
        sample = self._samples[index]
        return Drops(sample, instances, self._space, self._annotations(), self._advice)

    def _describe_sample(self, index: int, fault: SampleFault, blamed: object) -> Finding:
        return unblame_if_mixed(_skip(self._samples[index], fault), self._annotations())

    def _describe_kept(
        self,
        index: int,
        instances: Instances,
        rows: list[RowFault],
        unknown_fields: Sequence[str],
        blamed: object,
    ) -> Finding:
        """Describe instances that stayed in their batch, which then failed."""
        found = next(self._drops(index, instances).describe(rows))
        if found.action is Action.STOP:
            return found
        details = found.details
        if unknown_fields:
            details += (
                f"mmguard did not drop the box, as it cannot tell how {listing(unknown_fields)} "
                "would have to change with it.",
            )
        code = Code.BOX_DEGENERATE if found.code is Code.BOX_CLIPPED else found.code
        subject = f"the batch, for {found.subject}"
        return replace(found, code=code, action=Action.SKIP, subject=subject, details=details)

    def _describe_mask(
        self, index: int, head: HeadRange, bad: Sequence[int], action: Action
    ) -> Finding:
        sample, annotations = self._samples[index], self._annotations()
        mask = sample.semantic_mask
        assert mask is not None
        mask.file = mask.file or annotations.mask_files.get(sample.file or "")
        found = image_targets.describe_mask(sample, mask, head, bad, action is Action.DROP)
        if annotations.mixes_images and found.action is Action.DROP:
            note = "The sample is mixed from several images, and any of them may be the cause."
            return replace(found, details=(*found.details, note)).at(files=())
        return unblame_if_mixed(found, annotations)


def _symptom_of(fault: RowFault, instances: Instances) -> Symptom:
    if fault.code is not Code.LABEL_RANGE or instances.labels is None:
        return Symptom(fault.code)
    label = instances.labels[fault.row].item()
    return Symptom(fault.code, label if np.isfinite(label) else None)


def _given(finding: Finding, blamed: object) -> Finding:
    return finding


def _has_only_points(samples: Sequence[Sample]) -> bool:
    arrays = (i.boxes for sample in samples for i in sample.instances if i.boxes is not None)
    return all(np.array_equal(boxes[:, :2], boxes[:, 2:4]) for boxes in arrays)


def _skip(sample: Sample, fault: SampleFault) -> Finding:
    subject = f"the batch with {sample.name}"
    return Finding(
        fault.code, Action.SKIP, subject, (fault.detail,), advise(fault.fix), Location(sample.files)
    )
