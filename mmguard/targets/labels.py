"""Which labels a model can take, and what a label outside that range says about the set-up."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Collection

from mmguard.advice import Advice
from mmguard.findings import Action, Code, Facts, Finding, advise, counted, listing

CAST_FROM_NAN = (
    "NaN or infinity becomes this number when it is cast to an integer. Look for an earlier NaN."
)


@dataclass(frozen=True)
class HeadRange:
    """What the heads that classify pixels, or whole images, take: 0 to ``count - 1``.

    Attributes:
        source: The setting that ``count`` was read from.
        settings: Each head's ``num_classes``, by its key path.
        ignore_index: The value that every such head leaves out, if there is one.
        ignored: Further values that the user has declared.
        names: The dataset's classes, if they are those of these heads.
    """

    count: int
    source: str
    settings: tuple[str, ...] = ()
    ignore_index: int | None = None
    ignored: frozenset[int] = frozenset()
    names: tuple[str, ...] = ()

    def accepts(self, value: int) -> bool:
        return 0 <= value < self.count or value == self.ignore_index or value in self.ignored

    def expectation(self, noun: str) -> str:
        ignoring = "" if self.ignore_index is None else f", and {self.ignore_index} is ignored"
        return f"{self.source} is {self.count}, so {noun} run 0 to {self.count - 1}{ignoring}"

    def as_space(self) -> LabelSpace:
        return LabelSpace(self.count, self.source, self.names)


@dataclass(frozen=True)
class LabelSpace:
    """The labels of a run: 0 to ``num_classes - 1``, and those that the model ignores.

    Attributes:
        num_classes: None turns the upper bound off.
        source: The setting that ``num_classes`` was read from.
        names: The dataset's classes, by label.
        needs_boxes: The name of a head that fails on a sample without boxes, if there is one.
        resize: How to give the model ``{count}`` classes, as the start of a sentence.
        pixels: The values of semantic masks, if a head is trained on those.
        images: The labels of whole images, if a head is trained on those.
    """

    num_classes: int | None = None
    source: str = "num_classes"
    names: tuple[str, ...] = ()
    ignored: frozenset[int] = frozenset()
    needs_boxes: str = ""
    pixels: HeadRange | None = None
    images: HeadRange | None = None
    resize: str = "Set num_classes={count} there and in every other head"

    def accepts(self, label: float) -> bool:
        return 0 <= label < (self.num_classes or math.inf)

    def is_background(self, label: object) -> bool:
        """Most heads take ``num_classes`` for the background, and a class list may end in it."""
        if label != self.num_classes or len(self.names) - 1 != label:
            return False
        return self.names[-1].strip("_").lower() in ("background", "bg")

    def name(self, label: float) -> str:
        return self.names[int(label)] if 0 <= label < len(self.names) else f"label {label:g}"

    def expectation(self) -> str:
        if self.num_classes is None:
            return "labels start at 0"
        return f"{self.source} is {self.num_classes}, so labels run 0 to {self.num_classes - 1}"


def is_cast_from_nan(value: float | None) -> bool:
    """A CPU casts to the least integer, a GPU also to the greatest. An offset may follow."""
    return value is not None and any(abs(abs(value) - 2**bits) <= 2**16 for bits in (31, 63))


def check_num_classes(space: LabelSpace, bad_labels: Collection[float]) -> Finding | None:
    """Tell a head that is too small from bad annotations.

    A label that the head cannot take, though the dataset has a name for it, is no fault of a
    sample. Dropping it would quietly train without a whole class.
    """
    named = [label for label in bad_labels if 0 <= label < len(space.names)]
    if not named or space.num_classes is None:
        return None
    label, needed = int(min(named)), len(space.names)
    return Finding(
        Code.NUM_CLASSES,
        Action.STOP,
        f"label {label} ({space.name(label)}), which the model has no output for",
        (
            (
                f"{space.expectation()}, but the dataset has "
                f"{counted(needed, 'class', 'classes')}: {listing(space.names, 6)}.",
            )
        ),
        advise(f"{space.resize.format(count=needed)}, or shorten the class list."),
        facts=Facts(num_classes=space.num_classes, classes=needed, label=label),
    )


def advise_on_labels(
    space: LabelSpace, bad: Collection[float], seen: Collection[float], advice: Advice
) -> str:
    """Say what to change. ``seen`` holds all labels of the dataset, where they are known."""
    limit = space.num_classes
    if any(map(is_cast_from_nan, bad)):
        return CAST_FROM_NAN
    if limit is not None and seen and min(seen) == 1 and max(seen) == limit:
        return (
            f"The dataset's labels run from 1 to {limit} and none is 0, so they probably count "
            "from 1 and every class is shifted. Subtract 1 where they are loaded."
        )
    if any(label < 0 for label in bad):
        return (
            f"{advice.ignore_object}; if your head itself ignores this label, give {advice.guard} "
            f"ignore_labels=[{min(bad):g}]."
        )
    highest = max((label for label in (*bad, *seen) if math.isfinite(label)), default=None)
    if highest is None:
        return "Fix the label."
    return (
        f"Fix the label. If labels up to {highest:g} are real classes, num_classes is too small: "
        f"{advice.add_classes.format(count=int(highest) + 1)}."
    )
