"""Judge the values that a dataset's semantic masks and image labels have once they are loaded."""

from __future__ import annotations

import copy
from contextlib import suppress
from dataclasses import replace
from typing import Any, Collection, Iterator, Sequence

import numpy as np
import torch

from mmguard.check import pipelines
from mmguard.check.failures import Failure
from mmguard.check.project import Project
from mmguard.check.runner import Needs, check
from mmguard.check.target_reading import LABELS, MASKS, SeenTarget, read_targets
from mmguard.config.dialects import SPLITS
from mmguard.diagnosis.checker import OpChecker
from mmguard.diagnosis.isolation import sandbox
from mmguard.findings import Action, Case, Code, Finding, Fix, Severity, counted, listing
from mmguard.integrations.mmdet.adapter import DetectorAdapter
from mmguard.integrations.mmdet.framework import Skipped
from mmguard.report.problems import MAX_FILES, problem, problem_in
from mmguard.targets.image_targets import (
    AS_INDICES,
    AS_ONE,
    AS_PNG,
    WHITE,
    advise_on_label,
    advise_on_mask,
    too_few_classes,
)
from mmguard.targets.labels import HeadRange

_TOO_MANY = 0.25  # of the masks: the share at which the hook stops a run by default
_MOST_TRIED = 4  # stray values. A model that takes so many is assumed to take any.


def values_of(seen: Sequence[SeenTarget]) -> frozenset[int]:
    return frozenset().union(*(item.values for item in seen))


def _lacks_foreground(seen: Sequence[SeenTarget], head: HeadRange) -> bool:
    """Panoptic heads have no ``settings``. There, one class beside unlabelled pixels is usual."""
    values = values_of(seen)
    is_open = head.count > 1 and head.ignore_index == WHITE and bool(head.settings)
    return is_open and WHITE in values and values <= {0, WHITE}


def check_mask_files(
    seen: Sequence[SeenTarget], head: HeadRange, trains: bool
) -> Iterator[Finding]:
    """Find what stock training passes over silently."""
    jpegs = [Case(item.file, text=f"{item.file} is a JPEG.") for item in seen if item.is_jpeg]
    if jpegs:
        effect = "Compression changes the values near each edge, so pixels get other classes."
        subject = f"{_share(jpegs, seen, 'mask')} saved as JPEG"
        yield _about(Severity.WARNING, Code.MASK_JPEG, subject, jpegs, effect, fix=AS_PNG)
    if trains and _lacks_foreground(seen, head):
        white = [item for item in seen if WHITE in item.values]
        cause, fix = f"{WHITE} is probably the foreground.", AS_ONE
        if white[0].lost_zero:
            cause = f"reduce_zero_label turns 0 into {WHITE}, and 1 into 0."
            fix = f"Set reduce_zero_label=False. If the files have {WHITE}: {AS_ONE}"
        yield _about(
            Severity.WARNING,
            Code.MASK_FOREGROUND,
            f"the {counted(len(seen), 'mask')} that were read contain only class 0",
            [Case(item.file, text=f"{item.file} has {WHITE}.") for item in white],
            f"{cause} The heads ignore {WHITE}, so the model learns one class for every pixel.",
            fix=fix,
        )


def _check_last_class(seen: Sequence[SeenTarget], head: HeadRange) -> Iterator[Finding]:
    """Every class has pixels but the last, after a loader that has lowered each value by one."""
    is_shifted = head.count > 2 and values_of(seen) == {*range(head.count - 1), WHITE}
    if is_shifted and all(item.lost_zero for item in seen):
        name = repr(head.names[-1]) if head.names else head.count - 1
        yield problem(
            Severity.WARNING,
            Code.CLASS_EMPTY,
            f"the last class, {name}, has no pixel in the {counted(len(seen), 'mask')} read",
            "reduce_zero_label=True ignores the value 0, and lowers the others by 1. So "
            "probably each class is learned under the name of the one before it.",
            fix="If 0 is the first class of your list, set reduce_zero_label=False. "
            "Otherwise take that class out of the list and of num_classes.",
        )


def _check_loading(seen: Sequence[SeenTarget], trains: bool) -> Iterator[Finding]:
    broken = [Case(item.file, text=f"{item.file}: {item.error}") for item in seen if item.error]
    if broken:
        yield _about(
            _by_share(broken, seen) if trains else Severity.ERROR,
            Code.PIPELINE_ERROR,
            f"{_share(broken, seen, 'mask')} missing or unreadable",
            broken,
            fix="Restore the files. If all are missing, "
            "check the masks' folder and seg_map_suffix.",
            action=Action.REPLACE,
        )
    coloured = [Case(i.file, text=f"{i.file} has colours.") for i in seen if i.has_colours]
    if coloured:
        subject = f"{_share(coloured, seen, 'mask')} not single-channel"
        yield _about(Severity.ERROR, Code.MASK_INVALID, subject, coloured, fix=AS_INDICES)


def _check_values(
    seen: Sequence[SeenTarget],
    head: HeadRange,
    bad: Collection[int],
    is_mask: bool,
    harm: Severity | None,
) -> Iterator[Finding]:
    """``harm`` is the severity where training does not fail on the values, and None if it does."""
    hit = [item for item in seen if not (item.has_colours or item.values.isdisjoint(bad))]
    if not hit:
        return
    bad = sorted(values_of(hit) & set(bad))
    noun, jpeg = "value" if is_mask else "label", any(item.is_jpeg for item in hit)
    cases = [
        Case(item.file, text=f"{item.file} has {_named(noun, item.values & {*bad})}.")
        for item in hit
    ]
    least = next((value for value in bad if value >= 0), bad[0])
    named = next(item for item in hit if least in item.values)
    too_few = None if jpeg or harm else too_few_classes(head, bad, named.file)
    if too_few:
        found = replace(too_few, subject=f"the data has {too_few.subject}", severity=Severity.ERROR)
        fix = Fix(changes=dict.fromkeys(head.settings, len(head.names)))
        yield replace(found, cases=cases).with_config_fixes((fix,) if fix.changes else ())
        return
    effect = "Training without the hook fails on it. "
    effect += "The hook leaves those pixels out." if is_mask else "The hook skips such a batch."
    action = Action.DROP if is_mask else Action.SKIP
    is_shifted = not is_mask and values_of(seen) == set(range(1, head.count + 1))
    yield _about(
        harm or (Severity.ERROR if is_shifted else _by_share(hit, seen)),
        Code.MASK_VALUE if is_mask else Code.LABEL_RANGE,
        f"{_share(hit, seen, 'mask' if is_mask else 'image')} out of range",
        cases,
        f"As loaded, such a {noun} is not a class: {head.expectation(noun + 's')}.",
        "It causes no error, but the model has no output for it." if harm else effect,
        fix=advise_on_mask(head, bad, jpeg, False) if is_mask else advise_on_label(head, bad),
        action=Action.NONE if harm else action,
    )


def _about(
    severity: Severity, code: Code, subject: str, cases: Sequence[Case], *details: str, **more: Any
) -> Finding:
    files = tuple(case.file for case in cases[:MAX_FILES])
    return problem_in(cases, severity, code, subject, *details, files=files, **more)


def _named(noun: str, values: Collection[int]) -> str:
    return f"the {noun}{'s' if len(values) > 1 else ''} {listing(sorted(values))}"


def _by_share(hit: Sequence[Any], seen: Sequence[SeenTarget]) -> Severity:
    return Severity.ERROR if len(hit) > _TOO_MANY * len(seen) else Severity.WARNING


def _share(hit: Sequence[Any], seen: Sequence[SeenTarget], noun: str) -> str:
    return f"{len(hit):,} of {counted(len(seen), noun)} {'is' if len(hit) == 1 else 'are'}"


@check("the {} masks and labels", Needs.TARGETS, Code.MASK_VALUE, splits=SPLITS)
def image_targets(project: Project, split: str) -> Iterator[Finding]:
    """A semantic mask has a value that is neither a class nor the `ignore_index`. The message names
    the mask and the values.

    In a run, the real step decides: the finding comes only if the step fails on that value. Those
    pixels then get the `ignore_index`. If that is not possible, the batch is skipped. `mmguard
    check` tries the value on the model, and also warns about values beyond the class list in a
    validation or test set.
    """
    try:
        space = project.label_space(split)
    except (Failure, Skipped):  # which has been reported
        return
    head, kind = (space.pixels, MASKS) if space.pixels else (space.images, LABELS)
    trains, is_mask = split == "train", kind == MASKS
    # Evaluated labels need not be the head's, as in retrieval. A detector is scored on objects.
    if not head or not (trains or (is_mask and head.names)):
        return
    seen = read_targets(project.original or project, split, kind)
    findings = list(check_mask_files(seen, head, trains)) if is_mask else []
    findings += _check_loading(seen, trains)
    findings += _check_last_class(seen, head) if trains else ()
    stray = sorted(value for value in values_of(seen) if not head.accepts(value))
    if not trains:  # the metric goes by the class list
        bad = [value for value in stray if value != WHITE and not 0 <= value < len(head.names)]
        findings += _check_values(seen, head, bad, is_mask, Severity.WARNING)
    elif stray:
        bad = _refused(project, kind, stray)
        findings += _check_values(seen, head, bad or stray, is_mask, None if bad else Severity.NOTE)
    yield from (finding.at(splits=(split,)) for finding in findings)


def _refused(project: Project, kind: str, stray: list[int]) -> list[int]:
    """Try them on the model. Where it cannot run here, all of them count."""
    dataset, adapter = project.dataset("train"), project.adapter()
    samples: list[Any] = []
    for index in pipelines.spread(len(dataset), 8):
        with suppress(Exception):
            samples += [pipelines.seeded_sample(dataset, index)] if len(samples) < 2 else []
    if not samples:
        return stray
    adapter.model.train()
    batch = project.collate("train", samples)
    for number, value in enumerate(stray[:_MOST_TRIED]):
        if not _takes(adapter, copy.deepcopy(batch), kind, value):
            return stray[number:]
    return []


def _takes(adapter: DetectorAdapter, batch: Any, kind: str, value: int) -> bool:
    """The value fills half of a mask, as a head that scales masks down may miss a few pixels."""
    found = (getattr(sample, kind) for sample in adapter.read_batch(batch))
    for number, target in enumerate(item for item in found if item and item.values.size):
        values = np.zeros(target.values.shape, target.values.dtype)
        values.flat[: (values.size + 1) // 2] = 0 if number else value
        target.assign(values)
    try:
        with sandbox(adapter, None) as twin, torch.no_grad(), OpChecker(twin.model):
            twin.losses(batch)
    except Exception:  # the checker's, or the model's own
        return False
    return True
