"""Judge the values that a dataset's semantic masks and image labels have once they are loaded."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Collection, Iterator, NamedTuple, Sequence

from mmguard.findings import Action, Case, Code, Finding, Fix, Severity, counted, listing
from mmguard.report.problems import MAX_FILES, first_cases, problem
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


class Seen(NamedTuple):
    """One mask, or one image's labels.

    Attributes:
        error: What its loader raised, if it did.
        is_jpeg: Whether the file is one, and no code of the user's may clean it.
        lost_zero: Whether ``reduce_zero_label`` has been applied.
    """

    file: str
    values: frozenset[int] = frozenset()
    error: str = ""
    is_jpeg: bool = False
    has_colours: bool = False
    lost_zero: bool = False


def values_of(seen: Sequence[Seen]) -> frozenset[int]:
    return frozenset().union(*(item.values for item in seen))


def lacks_foreground(seen: Sequence[Seen], head: HeadRange) -> bool:
    """Panoptic heads have no ``settings``. There, one class beside unlabelled pixels is usual."""
    values = values_of(seen)
    is_open = head.count > 1 and head.ignore_index == WHITE and bool(head.settings)
    return is_open and WHITE in values and values <= {0, WHITE}


def check_mask_files(seen: Sequence[Seen], head: HeadRange, trains: bool) -> Iterator[Finding]:
    """Find what stock training passes over without a word."""
    jpegs = [Case(item.file, text=f"{item.file} is a JPEG.") for item in seen if item.is_jpeg]
    if jpegs:
        effect = "Compression changes the values near each edge, so pixels get other classes."
        subject = f"{_share(jpegs, seen, 'mask')} saved as JPEG"
        yield _about(Severity.WARNING, Code.MASK_JPEG, subject, jpegs, effect, fix=AS_PNG)
    if trains and lacks_foreground(seen, head):
        white = [item for item in seen if WHITE in item.values]
        cause, fix = f"{WHITE} is probably the foreground.", AS_ONE
        if white[0].lost_zero:
            cause = f"reduce_zero_label turns 0 into {WHITE}, and 1 into 0."
            fix = f"Set reduce_zero_label=False. If the files have {WHITE}: {AS_ONE}"
        yield _about(
            Severity.WARNING,
            Code.MASK_FOREGROUND,
            f"the {counted(len(seen), 'mask')} that were read hold no class but 0",
            [Case(item.file, text=f"{item.file} has {WHITE}.") for item in white],
            f"{cause} The heads ignore {WHITE}, so the model learns one class for every pixel.",
            fix=fix,
        )


def check_loading(seen: Sequence[Seen], trains: bool) -> Iterator[Finding]:
    broken = [Case(item.file, text=f"{item.file}: {item.error}") for item in seen if item.error]
    if broken:
        yield _about(
            _by_share(broken, seen) if trains else Severity.ERROR,
            Code.PIPELINE_ERROR,
            f"{_share(broken, seen, 'mask')} missing or unreadable",
            broken,
            fix="Restore the files. If none is there, check the masks' folder and seg_map_suffix.",
            action=Action.REPLACE,
        )
    coloured = [Case(i.file, text=f"{i.file} has colours.") for i in seen if i.has_colours]
    if coloured:
        subject = f"{_share(coloured, seen, 'mask')} not of one channel"
        yield _about(Severity.ERROR, Code.MASK_INVALID, subject, coloured, fix=AS_INDICES)


def check_values(
    seen: Sequence[Seen],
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
        found = replace(
            replace(too_few, subject=f"the data has {too_few.subject}"), severity=Severity.ERROR
        )
        fix = Fix(changes=dict.fromkeys(head.settings, len(head.names)))
        yield replace(found, cases=cases).with_config_fixes((fix,) if fix.changes else ())
        return
    effect = "Stock training fails on it. "
    effect += "The hook leaves those pixels out." if is_mask else "The hook skips such a batch."
    action = Action.DROP if is_mask else Action.SKIP
    is_shifted = not is_mask and values_of(seen) == set(range(1, head.count + 1))
    yield _about(
        harm or (Severity.ERROR if is_shifted else _by_share(hit, seen)),
        Code.MASK_VALUE if is_mask else Code.LABEL_RANGE,
        f"{_share(hit, seen, 'mask' if is_mask else 'image')} out of range",
        cases,
        f"As loaded, such a {noun} is no class: {head.expectation(noun + 's')}.",
        "Nothing fails on it, but no output of the model stands for it." if harm else effect,
        fix=advise_on_mask(head, bad, jpeg, False) if is_mask else advise_on_label(head, bad),
        action=Action.NONE if harm else action,
    )


def _about(
    severity: Severity, code: Code, subject: str, cases: Sequence[Case], *details: str, **more: Any
) -> Finding:
    files = tuple(case.file for case in cases[:MAX_FILES])
    lines = *first_cases(cases), *details
    return problem(
        severity, code, subject, *lines, count=len(cases), cases=cases, files=files, **more
    )


def _named(noun: str, values: Collection[int]) -> str:
    return f"the {noun}{'s' * (len(values) > 1)} {listing(sorted(values))}"


def _by_share(hit: Sequence[Any], seen: Sequence[Seen]) -> Severity:
    return Severity.ERROR if len(hit) > _TOO_MANY * len(seen) else Severity.WARNING


def _share(hit: Sequence[Any], seen: Sequence[Seen], noun: str) -> str:
    return f"{len(hit):,} of {counted(len(seen), noun)} {'is' if len(hit) == 1 else 'are'}"
