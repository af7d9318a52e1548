"""Find out whether predicted boxes fit the annotations far better when read in another way."""

from __future__ import annotations

from typing import Iterator

import numpy as np

from mmguard.audit.metric import best_pairs
from mmguard.audit.split import Split, paired_iou, rows_by
from mmguard.data import box_formats as formats

_HIT = 0.5  # the IoU from which a prediction lies on an object
_WRITE = "Write each bbox as x, y, width, height, in pixels of the original image."
_FRAME_WORDS = {
    "factor": "They are about {0:.2f} times as wide and {1:.2f} times as high.",
    "size": "They fit images of about {0:.0f} x {1:.0f} px.",
    "long side": "They fit images whose long side is about {0:.0f} px.",
    "short side": "They fit images whose short side is about {0:.0f} px.",
    "letterbox": "They fit images padded to a square of about {0:.0f} px.",
}


class Sample:
    """One reading of some predictions, each paired with all the annotations of its image.

    An ``image`` of -1 has none. ``labelled`` is another reading of the annotations' boxes.

    Attributes:
        ours, theirs, sizes: Each pair's predicted box, labelled box and size of image.
        iou: Each prediction's greatest.
        hits: The predictions that lie on an object.
        truth: The class of each one's object.
    """

    def __init__(
        self, split: Split, image: np.ndarray, boxes: np.ndarray, labelled: np.ndarray | None = None
    ) -> None:
        labels = split.annotations
        self.split, self.image, self.boxes = split, image, boxes
        self._labelled = labels.boxes if labelled is None else labelled
        by_image = [*rows_by(labels.image, len(split.images)), np.zeros(0, int)]
        owner = np.repeat(np.arange(len(image)), [len(by_image[row]) for row in image])
        annotation = np.concatenate([by_image[row] for row in image])
        self.ours, self.theirs = boxes[owner], self._labelled[annotation]
        self.sizes = split.images.sizes[image[owner]]
        iou = paired_iou(self.ours, self.theirs)
        best = best_pairs(owner, iou, iou > 0)
        self.iou = np.zeros(len(image))
        self.iou[owner[best]] = iou[best]
        best = best[iou[best] >= _HIT]
        self.hits, self.truth = owner[best], labels.category[annotation[best]]

    def beats(self, other: Sample) -> bool:
        """Return whether this reading is right, and the other is wrong."""
        if not (self.is_better_than(other) and self.beats_chance()):
            return False
        return bool((np.abs(self._lean(_HIT)) < 0.06).all())  # the right reading leaves none

    def _lean(self, least_iou: float) -> np.ndarray:
        """Return how far the boxes typically are from their objects, as a share of their size."""
        is_near = paired_iou(self.ours, self.theirs) >= least_iou
        ours, theirs = self.ours[is_near], self.theirs[is_near]
        offsets = (ours[:, :2] - theirs[:, :2] + (ours[:, 2:] - theirs[:, 2:]) / 2) / ours[:, 2:]
        return np.median(offsets, 0) if is_near.any() else np.zeros(2)

    def without_lean(self) -> Sample:
        corner, size = np.hsplit(self.boxes, 2)
        return Sample(self.split, self.image, np.hstack([corner - self._lean(0.1) * size, size]))

    def beats_chance(self) -> bool:
        """Return whether the predictions fit their own images better than they fit others."""
        images, places = np.unique(self.image, return_inverse=True)
        others = np.roll(images, len(images) // 2)[places]
        return self.is_better_than(Sample(self.split, others, self.boxes, self._labelled))

    def is_better_than(self, other: Sample) -> bool:
        wins = self.iou >= np.maximum(other.iou + 0.1, _HIT)
        losses = other.iou >= np.maximum(self.iou + 0.1, _HIT)
        return is_clear(wins.sum(), losses.sum(), len(wins))

    def compared_with(self, given: Sample) -> str:
        return (
            f"Read that way, {len(self.hits):,} of the {len(self.iou):,} best predictions lie on "
            f"an object, with a mean IoU of {self.iou.mean():.2f}. As given, {len(given.hits):,} "
            f"do, with {given.iou.mean():.2f}."
        )


def is_clear(wins: int, losses: int, total: int) -> bool:
    """A sign test at four standard deviations. In a small file, most cases and no loss will do."""
    if not losses and wins >= max(3, 0.6 * total):
        return True
    return wins >= max(0.1 * total, 3 * losses, 1) and (wins - losses) ** 2 >= 16 * (wins + losses)


def box_misfit(given: Sample) -> str:
    """Return the cause, what to change and the evidence, or nothing if the boxes seem right."""
    with np.errstate(all="ignore"):
        better = [each for each in (*_formats(given), *_frames(given)) if each[1].beats(given)]
        best = max((reading.iou.mean() for _, reading in better), default=0)
        for cause, reading in better:
            if reading.iou.mean() >= 0.95 * best:  # of those that fit alike, the simplest
                return f"{cause}\n{_WRITE}\n{reading.compared_with(given)}"
        cause = _impossible(given)
    return cause and f"{cause}\n{_WRITE}\nThe best prediction has {given.boxes[0].tolist()}."


def _impossible(given: Sample) -> str:
    """What the numbers alone show, however bad the model is."""
    boxes, sizes = given.boxes, given.split.images.sizes[given.image]
    ours, theirs = (
        formats.are_fractions(each).mean() > 0.9 for each in (boxes, given.split.annotations.boxes)
    )
    if ours != theirs and boxes.any():
        whose = "its" if ours else "the annotations'"
        return f"{whose} boxes are normalised: they are fractions of the image, not pixels."
    are_outside = (boxes[:, :2] + boxes[:, 2:] > 1.1 * sizes).any(1)
    are_corners = formats.fits(boxes, formats.CORNERS, sizes).all()
    if are_corners and are_outside.sum() >= max(10, 0.3 * len(boxes)):
        return "its boxes are x1, y1, x2, y2 (xyxy): read as sizes, many are outside their images."
    return ""


def _formats(given: Sample) -> Iterator[tuple[str, Sample]]:
    split, image, labels = given.split, given.image, given.split.annotations
    sizes = split.images.sizes
    for name in formats.FORMATS:
        plain = name.replace(formats.NORMALIZED, "")
        words = f"{formats.WORDS[plain]} ({plain})"
        if name != plain:
            words = f"normalised: {words} in fractions of the image"
        if name != formats.SIZES:
            boxes = _read_as(name, given.boxes, sizes[image])
            yield f"its boxes are {words}.", Sample(split, image, boxes)
        if plain in (formats.CORNERS, formats.CENTRE) or name == formats.SIZES + formats.NORMALIZED:
            boxes = _read_as(name, labels.boxes, sizes[labels.image])
            yield f"the annotations' boxes are {words}.", Sample(split, image, given.boxes, boxes)


def _frames(given: Sample) -> Iterator[tuple[str, Sample]]:
    """A slight resize must not be blamed for a model whose boxes all lean one way."""
    split, upright = given.split, given.without_lean()
    for frame, words in _FRAME_WORDS.items():
        scale = _most_common_scale(given, frame)
        if scale is not None:
            unit, padding = _resize(frame, split.images.sizes[given.image])
            boxes = given.boxes / np.tile(scale * unit, 2) - np.hstack([padding, 0 * padding])
            reading = Sample(split, given.image, boxes)
            if reading.iou.mean() > upright.iou.mean():
                cause = "its boxes are in the frame of a resized image, or the annotations are."
                yield f"{cause} {words.format(*scale)}", reading


def _resize(frame: str, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return unit and padding, for ``resized = (original + padding) * unit * scale``."""
    long, short = sizes.max(1, keepdims=True), sizes.min(1, keepdims=True)
    length = {"factor": 1, "size": sizes, "short side": short}.get(frame, long)
    padding = (long - sizes) / 2 if frame == "letterbox" else np.zeros_like(sizes)
    return np.ones_like(sizes) / length, padding


def _most_common_scale(given: Sample, frame: str) -> np.ndarray | None:
    """A pair votes for the scale that aligns its far corners, if that makes the boxes alike."""
    unit, padding = _resize(frame, given.sizes)
    theirs = given.theirs + np.hstack([padding, 0 * padding])
    ratios = (given.ours[:, :2] + given.ours[:, 2:]) / (theirs[:, :2] + theirs[:, 2:])
    are_alike = (paired_iou(given.ours, theirs * np.tile(ratios, 2)) > 0.7) & (ratios > 0).all(1)
    votes = np.log(ratios / unit)[are_alike][:1000]
    if not len(votes):
        return None
    agree = np.abs(votes[:, None] - votes).max(2) < 0.04
    return np.exp(np.median(votes[agree[agree.sum(1).argmax()]], 0))


def _read_as(name: str, boxes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    corners = formats.as_corners(boxes, name, sizes)
    return np.hstack([corners[:, :2], formats.sides_of(corners)])
