"""Turn a sample's bad instances into findings that blame only what the evidence points at."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Iterator, NamedTuple

from mmguard.checks.annotations import AnnotationIndex, Flaw
from mmguard.checks.batch import Instances, RowFault, Sample
from mmguard.checks.boxes import BoxFormat, is_clipped, show_box
from mmguard.checks.labels import LabelSpace, advise_on_labels, check_num_classes
from mmguard.findings import Action, Code, Finding, counted, listing

_MOST_SHOWN = 3
_MIXED = "a sample mixed from several images"
_FILTER = "add dict(type='FilterAnnotations', min_gt_bbox_wh=(1, 1)) to the pipeline"
_FIXES = {
    Code.BOX_NONFINITE: "Fix the annotation, or the transform that computes it.",
    Code.BOX_INVERTED: "Fix the annotation. Were corners swapped, or sizes given as corners?",
    Code.BOX_DEGENERATE: "Fix or remove the annotation.",
    Code.BOX_OUTSIDE: "Fix the annotation, and check that the image has the annotated size.",
}


class _Origin(NamedTuple):
    files: tuple[str, ...]
    evidence: tuple[str, ...] = ()
    pipeline: bool = False  # the annotations are known to be sound
    wrong_size: bool = False


def acquit_if_mixed(finding: Finding, index: AnnotationIndex) -> Finding:
    """Take the file out of a finding about a whole sample, if others may have brought the fault."""
    if not (index.mixes_images and finding.files):
        return finding
    note = "Any of its images may be the cause. An epoch without the mixing would name the file."
    subject = f"the batch with {_MIXED}, around {finding.files[0]}"
    return replace(finding, subject=subject, details=(*finding.details, note), files=())


@dataclass
class Drops:
    """Describes the instances that are dropped from one sample."""

    sample: Sample
    instances: Instances
    space: LabelSpace
    index: AnnotationIndex

    def describe(self, faults: list[RowFault]) -> Iterator[Finding]:
        """Give one finding for each kind of fault and origin."""
        groups: dict[tuple[Code, _Origin], list[RowFault]] = {}
        for fault in faults:
            groups.setdefault((fault.code, self._trace(fault)), []).append(fault)
        for (code, origin), rows in groups.items():
            finding = (self._labels if code is Code.LABEL_RANGE else self._boxes)(rows, origin)
            yield replace(finding, facts={**finding.facts, "rows": [row.row for row in rows]})

    def _labels(self, faults: list[RowFault], origin: _Origin) -> Finding:
        labels = sorted({self._label(fault.row) or 0 for fault in faults})
        shown = [f"{label:g}" for label in labels]
        seen = self.index.labels_seen if self.index.complete else ()
        return check_num_classes(self.space, labels) or Finding(
            Code.LABEL_RANGE,
            Action.DROP,
            self._subject(faults),
            (f"Found label {listing(shown)}, but {self.space.expectation()}.", *origin.evidence),
            advise_on_labels(self.space, labels, seen),
            origin.files,
            facts={"count": len(faults), "labels": shown},
        )

    def _boxes(self, faults: list[RowFault], origin: _Origin) -> Finding:
        details = [self._box(fault, origin) for fault in faults[:_MOST_SHOWN]]
        if len(faults) > _MOST_SHOWN:
            details.append(f"The same holds for {len(faults) - _MOST_SHOWN} more.")
        code = faults[0].code
        fix = _FIXES[code]
        if origin.wrong_size:
            code = Code.BOX_OUTSIDE
            fix = "Its other boxes are misplaced too. Was it resized, or is it rotated by EXIF?"
        elif origin.pipeline and code is Code.BOX_DEGENERATE:
            code = Code.BOX_CLIPPED
            fix = f"Augmentations do this routinely. To remove such boxes earlier, {_FILTER}."
        elif origin.pipeline:
            fix = "Look for a transform that moves or scales the image and its boxes differently."
        elif code is Code.BOX_DEGENERATE and self.instances.form is BoxFormat.XYXY:
            fix = f"Fix the annotation, or {_FILTER}."
        facts = {"count": len(faults)}
        details += origin.evidence
        subject = self._subject(faults)
        return Finding(code, Action.DROP, subject, tuple(details), fix, origin.files, facts=facts)

    def _box(self, fault: RowFault, origin: _Origin) -> str:
        assert self.instances.boxes is not None
        row, code, problem = fault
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
        if instances.form is not BoxFormat.XYXY or instances.boxes is None:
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
            files = tuple(others)[:_MOST_SHOWN]
            evidence = [f"It may come from {file}, which has {others[file]}." for file in files]
            if len(others) > len(files):
                evidence.append(f"In all, {len(others):,} images have such an annotation.")
            if others:
                return _Origin(files, tuple(evidence))
        if index.complete:
            return _Origin((), ("No annotation explains it: a transform did this.",), pipeline=True)
        return _Origin(() if index.mixes_images else sample.files)
