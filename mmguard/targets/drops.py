"""Turn a sample's bad instances into findings that blame only what the evidence points at."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Iterator, NamedTuple

from mmguard.advice import Advice
from mmguard.findings import Action, Code, Facts, Finding, Location, advise, counted, listing
from mmguard.targets.annotation_index import ADJECTIVES, AnnotationIndex, Flaw
from mmguard.targets.boxes import BoxFormat, is_clipped, show_box
from mmguard.targets.labels import LabelSpace, advise_on_labels, check_num_classes
from mmguard.targets.rules import RowFault
from mmguard.targets.samples import Instances, Sample

_MAX_SHOWN = 3
_MIXED = "a sample mixed from several images"
_UNREAD = "The dataset's annotations were not read, so the cause may be one of them or a transform."


class _Origin(NamedTuple):
    files: tuple[str, ...]
    evidence: tuple[str, ...] = ()
    pipeline: bool = False  # no annotation is to blame
    wrong_size: bool = False


def unblame_if_mixed(finding: Finding, index: AnnotationIndex) -> Finding:
    """Take the file out of a finding about a whole sample, if others may have brought the fault."""
    if not (index.mixes_images and finding.location.files):
        return finding
    note = "Any of its images may be the cause. To find the file, train one epoch without mixing."
    subject = f"the batch with {_MIXED}, around {finding.location.files[0]}"
    return replace(finding, subject=subject, details=(*finding.details, note)).at(files=())


@dataclass
class Drops:
    """Describes the instances that are dropped from one sample."""

    sample: Sample
    instances: Instances
    space: LabelSpace
    index: AnnotationIndex
    advice: Advice

    def describe(self, faults: list[RowFault]) -> Iterator[Finding]:
        """Return one finding for each kind of fault and origin."""
        groups: dict[tuple[Code, _Origin], list[RowFault]] = {}
        for fault in faults:
            groups.setdefault((fault.code, self._trace(fault)), []).append(fault)
        for (code, origin), rows in groups.items():
            finding = (self._labels if code is Code.LABEL_RANGE else self._boxes)(rows, origin)
            yield finding.with_facts(rows=[row.row for row in rows])

    def _labels(self, faults: list[RowFault], origin: _Origin) -> Finding:
        labels = sorted({self._label(fault.row) or 0 for fault in faults})
        shown = [f"{label:g}" for label in labels]
        seen = self.index.labels_seen if self.index.complete else ()
        return check_num_classes(self.space, labels) or Finding(
            Code.LABEL_RANGE,
            Action.DROP,
            self._subject(faults),
            (f"Found label {listing(shown)}, but {self.space.expectation()}.", *origin.evidence),
            advise(advise_on_labels(self.space, labels, seen, self.advice)),
            Location(origin.files),
            facts=Facts(count=len(faults), labels=shown),
        )

    def _boxes(self, faults: list[RowFault], origin: _Origin) -> Finding:
        details = [self._box(fault, origin) for fault in faults[:_MAX_SHOWN]]
        if len(faults) > _MAX_SHOWN:
            details.append(f"The same is true for {len(faults) - _MAX_SHOWN} more.")
        code, fix, filter_boxes = faults[0].code, faults[0].fix, self.advice.filter_boxes
        if origin.wrong_size:
            code = Code.BOX_OUTSIDE
            fix = "Its other boxes are misplaced too. Was it resized, or is it rotated by EXIF?"
        elif origin.pipeline and code is Code.BOX_DEGENERATE:
            code = Code.BOX_CLIPPED
            fix = f"Augmentations do this routinely. To remove such boxes earlier, {filter_boxes}."
        elif origin.pipeline:
            fix = "Look for a transform that moves or scales the image and its boxes differently."
        elif code is Code.BOX_DEGENERATE and self.instances.form is BoxFormat.XYXY:
            fix = f"Fix the annotation, or {filter_boxes}."
        elif code is Code.BOX_INVERTED and self.advice.other_box_format:
            fix = f"{fix} {self.advice.other_box_format}"
        facts = Facts(count=len(faults))
        details += origin.evidence
        subject = self._subject(faults)
        return Finding(
            code,
            Action.DROP,
            subject,
            tuple(details),
            advise(fix),
            Location(origin.files),
            facts=facts,
        )

    def _box(self, fault: RowFault, origin: _Origin) -> str:
        assert self.instances.boxes is not None
        row, code, problem, _ = fault
        label = self._label(row)
        name = "" if label is None else f" ({self.space.name(label)})"
        if code is Code.BOX_OUTSIDE and self.instances.image_size:
            problem += " of {} x {}".format(*self.instances.image_size)
        elif code is Code.BOX_DEGENERATE and not (origin.pipeline or origin.wrong_size):
            problem += ", so a regression target for it is log(0)"
        return f"box {row}{name} is {show_box(self.instances.boxes[row])}: {problem}."

    def _label(self, row: int) -> float | None:
        return None if self.instances.labels is None else self.instances.labels[row].item()

    def _subject(self, faults: list[RowFault]) -> str:
        mixed = f"{_MIXED}, around " if self.index.mixes_images and self.sample.file else ""
        total = counted(len(self.instances), "box", "boxes")
        return f"{len(faults)} of {total} in {mixed}{self.sample.name}"

    def _trace(self, fault: RowFault) -> _Origin:
        instances, sample, index = self.instances, self.sample, self.index
        if fault.code is Code.LABEL_RANGE:
            return self._find(index.bad_labels, fault.row, clipped=False)
        is_indexed = instances.form is BoxFormat.XYXY and fault.code in ADJECTIVES
        if not is_indexed or instances.boxes is None:
            return _Origin(() if index.mixes_images else sample.files)
        extent, actual = index.extents.get(sample.file or ""), sample.loaded_size
        if extent and actual and fault.code in (Code.BOX_DEGENERATE, Code.BOX_OUTSIDE):
            too_small = any(side <= needed for side, needed in zip(actual, extent.needed))
            if too_small and actual != extent.size and sample.file not in index.bad_boxes:
                sizes = "The image is {} x {}, but annotated as {:g} x {:g}."
                return _Origin(
                    sample.files, (sizes.format(*actual, *extent.size),), wrong_size=True
                )
        size = instances.image_size
        clipped = size is not None and is_clipped(instances.boxes[fault.row], size)
        return self._find(index.bad_boxes, fault.row, clipped and fault.code is Code.BOX_DEGENERATE)

    def _find(self, flawed: dict[str, list[Flaw]], row: int, clipped: bool) -> _Origin:
        """Look for an annotation that explains the row, among those with that kind of fault."""
        sample, index, label = self.sample, self.index, self._label(row)

        def fitting(flaws: list[Flaw]) -> list[Flaw]:
            return [flaw for flaw in flaws if flaw.at_border or not clipped]

        own = sorted(fitting(flawed.get(sample.file or "", [])), key=lambda f: f.label != label)
        if own:
            return _Origin(sample.files, (f"Its annotation has {own[0].text}.",))
        if index.mixes_images or sample.file is None:
            others = {
                file: flaw.text
                for file, flaws in flawed.items()
                for flaw in fitting(flaws)
                if label in (None, flaw.label)
            }
            files = tuple(others)[:_MAX_SHOWN]
            evidence = [f"It may come from {file}, which has {others[file]}." for file in files]
            if len(others) > len(files):
                evidence.append(f"In all, {len(others):,} images have such an annotation.")
            if others:
                return _Origin(files, tuple(evidence))
        if index.complete:
            return _Origin((), ("No annotation explains it: a transform did this.",), pipeline=True)
        files = () if index.mixes_images else sample.files
        if index.is_unread and clipped:
            return _Origin(files, ("It is at the border, so a crop probably did this.",), True)
        return _Origin(files, (_UNREAD,) if index.is_unread else ())
