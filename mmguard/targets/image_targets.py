"""What is wrong with a semantic mask or an image's own label, and what probably caused it."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Collection, Sequence

import numpy as np

from mmguard.findings import Action, Code, Facts, Finding, Location, advise, counted, listing
from mmguard.targets.labels import HeadRange, check_num_classes
from mmguard.targets.samples import ImageTarget, Sample

WHITE = 255
AS_PNG = "Export the masks again as PNG, from their source. Converting these files keeps the noise."
AS_ONE = "Save the foreground as 1: a mask holds class indices, and so looks nearly black."
AS_INDICES = "Save the masks with one channel of class indices, as a grey or palette PNG."
_NOISY = 12  # stray values in one mask, which no slip in a table of classes explains


def stray_values(values: np.ndarray, head: HeadRange) -> list[int]:
    """Return those that are neither a class nor ignored. A valid mask costs two passes at most."""
    if values.dtype.kind not in "iu":
        return []
    # Seen without its sign, a negative number is a large one.
    beyond = values.view(f"u{values.itemsize}") > min(head.count - 1, np.iinfo(values.dtype).max)
    count, ignore = np.count_nonzero(beyond), head.ignore_index
    is_apart = ignore is not None and not 0 <= ignore < head.count
    if not count or (is_apart and count == np.count_nonzero(values == ignore)):
        return []
    return [value for value in np.unique(values[beyond]).tolist() if not head.accepts(value)]


def can_ignore(values: np.ndarray, bad: Sequence[int], head: HeadRange) -> bool:
    """The ignored value must fit the mask's type. Some losses fail on a mask of nothing else."""
    limits, ignored = np.iinfo(values.dtype), head.ignore_index
    if ignored is None or not limits.min <= ignored <= limits.max:
        return False
    return not np.isin(values, [*bad, ignored]).all()


def is_jpeg(file: str | None) -> bool:
    """By its content, as a JPEG is often renamed."""
    if not (file and os.path.isfile(file)):
        return False
    with open(file, "rb") as stream:
        return stream.read(3) == b"\xff\xd8\xff"


def has_colours(shape: Sequence[int]) -> bool:
    return len(shape) >= 3 and shape[-1] in (3, 4) and shape[-3] > 4


def advise_on_mask(head: HeadRange, bad: Collection[int], jpeg: bool, colours: bool) -> str:
    if jpeg:
        return f"The file is a JPEG, whose compression changes the values near each edge. {AS_PNG}"
    if colours:
        return f"The mask has colour channels. {AS_INDICES}"
    if len(bad) >= _NOISY:
        return (
            "So many values probably come from a JPEG, or from resizing with interpolation. Export "
            "the masks again as PNG, and resize them by the nearest neighbour."
        )
    if set(bad) == {WHITE}:
        return (
            f"{WHITE} is either the foreground, or marks pixels to leave out. In the first case, "
            f"save it as 1. In the second, give each head or its loss ignore_index={WHITE}."
        )
    ignoring = "" if head.ignore_index is None else f", or {head.ignore_index} to leave them out"
    more = f" If {max(bad)} is a real class, {head.source} is too small." if max(bad) > 0 else ""
    return f"Give those pixels their class's index{ignoring}.{more}"


def too_few_classes(head: HeadRange, bad: Collection[int], file: str) -> Finding | None:
    found = check_num_classes(head.as_space(), bad)
    if not found:
        return None
    fix = found.advice
    if head.source.endswith("out_channels"):
        fix = "Give the head a channel for each class. One channel takes 0 and 1 only under a "
        fix += "loss with use_sigmoid=True."
    return replace(found, details=(*found.details, f"It is in {file}.")).with_advice(fix)


def describe_mask(
    sample: Sample, mask: ImageTarget, head: HeadRange, bad: Sequence[int], is_ignored: bool
) -> Finding:
    name, values = mask.file or f"the mask of {sample.name}", mask.values
    colours = has_colours(values.shape)
    jpeg, pixels = is_jpeg(mask.file), int(np.isin(values, bad).sum())
    stop = None if jpeg or colours else too_few_classes(head, bad, name)
    found = f"{'value' if len(bad) == 1 else 'values'} {listing(bad, 6)}"
    return stop or Finding(
        Code.MASK_VALUE,
        Action.DROP if is_ignored else Action.SKIP,
        f"{counted(pixels, 'pixel')} of {name}" if is_ignored else f"the batch with {name}",
        (f"As loaded, the mask has the {found}, but {head.expectation('values')}.",),
        advise(advise_on_mask(head, bad, jpeg, colours)),
        Location((mask.file,) if mask.file else sample.files),
        facts=Facts(count=pixels, labels=list(map(str, bad)), num_classes=head.count),
    )


def advise_on_label(head: HeadRange, bad: Collection[int]) -> str:
    if set(bad) == {head.count}:
        return (
            f"If the labels count from 1, subtract 1 from all of them. If {head.count} is a class "
            f"of its own, raise {head.source}."
        )
    advice = "Fix the label, or leave the image out."
    if max(bad) > 0:
        advice += f" If it is a real class, raise {head.source} to {max(bad) + 1}."
    return advice


def describe_label(sample: Sample, head: HeadRange, bad: Sequence[int]) -> Finding:
    return too_few_classes(head, bad, sample.name) or Finding(
        Code.LABEL_RANGE,
        Action.SKIP,
        f"the batch with {sample.name}",
        (f"Found label {listing(bad)}, but {head.expectation('labels')}.",),
        advise(advise_on_label(head, bad)),
        Location(sample.files),
        facts=Facts(count=len(bad), labels=list(map(str, bad)), num_classes=head.count),
    )
