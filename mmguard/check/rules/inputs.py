"""The values that reach the network, and the size of its objects."""

from __future__ import annotations

from itertools import zip_longest
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from mmguard.config.read import ABSENT
from mmguard.config.tree import entries, value_at, walk
from mmguard.findings import Code, Finding, Fix, Severity
from mmguard.report.problems import problem

IMAGENET = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375])
_RAW = 300  # no 8-bit image, less its mean or not, has a wider range or a larger value
_FLAT = 0.02  # a standard deviation
_OFF_SCALE = 20  # times the spread that the weights were trained on
OTHER_SIZE = 2.5


class Pixels(NamedTuple):
    """Statistics with a value for each channel."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def of(cls, images: Sequence[np.ndarray]) -> Pixels:
        """Each image has its channels first. A grid of its pixels stands for it."""
        steps = [max(1, max(image.shape[1:]) // 128) for image in images]
        grids = [i[:, ::n, ::n].reshape(len(i), -1) for i, n in zip(images, steps)]
        values = np.concatenate([g for g in grids if len(g) == len(grids[0])], 1).astype(float)
        return cls(values.min(1), values.max(1), values.mean(1), values.std(1))

    @property
    def spread(self) -> float:
        return float(self.std.max())

    @property
    def reach(self) -> float:
        return float(max(-self.low.min(), self.high.max()))

    def __str__(self) -> str:
        mean, std = (", ".join(f"{value:.3g}" for value in row) for row in (self.mean, self.std))
        return f"values from {self.low.min():.3g} to {self.high.max():.3g}, mean {mean}, std {std}"


def normalisers(config: Mapping[str, Any], datasets: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return the settings that have a mean and a std, by key path."""
    keys = "model.data_preprocessor", "data_preprocessor", *datasets
    nodes = (item for key in keys for item in walk(value_at(config, key), key))
    return {path: node for path, node in nodes if node.get("mean") and node.get("std")}


def image_scales(config: Mapping[str, Any], dataset: str) -> dict[str, Any]:
    """Return the sizes that a dataset's pipelines resize to, by key path."""
    found = entries(value_at(config, dataset), dataset)
    return {
        path: value
        for path, key, value in found
        if key in ("scale", "img_scale") and isinstance(value, (list, tuple)) and value
    }


def check_scale(
    images: Sequence[np.ndarray],
    gains: Sequence[float],
    files: Pixels | None,
    config: Mapping[str, Any],
    datasets: Sequence[str],
) -> Iterator[Finding]:
    """A gain is an image's spread over that which frozen, pretrained layers expect.

    Nearly all images must be off: a single one is a fault of its file, and not of the set-up.
    """
    each = zip_longest(images, gains)
    if np.mean([bool(_fault(Pixels.of([image]), gain)) for image, gain in each]) < 0.75:
        return
    seen, gain = Pixels.of(images), float(np.median(gains)) if gains else None
    fault = _fault(seen, gain)
    if not fault:
        return
    subject, effect = fault
    found = normalisers(config, datasets)
    advice, fixes = _renormalised(found, files, config)
    is_certain = seen.reach > _RAW or (gain or 0) > 1 or any(map(_is_fractional, found.values()))
    yield problem(
        Severity.ERROR if is_certain else Severity.WARNING,
        Code.INPUT_SCALE,
        subject,
        f"It gets {seen}.",
        f"The files have {files}." if files else "",
        *(
            f"{path} has mean={n['mean']} and std={n['std']}."
            for path, n in list(found.items())[:2]
        ),
        effect,
        fix=advice,
        fixes=fixes,
        settings=tuple(found),
    )


def check_object_scale(train: np.ndarray, other: np.ndarray, split: str) -> Iterator[Finding]:
    """The arrays have the size of each box, in the network's pixels."""
    if min(len(train), len(other)) < 8:
        return
    (low, usual, high), size = np.percentile(train, [10, 50, 90]), float(np.median(other))
    ratio = size / max(usual, 1e-3)
    if not (low <= size <= high or 1 / OTHER_SIZE < ratio < OTHER_SIZE):
        yield problem(
            Severity.WARNING,
            Code.OBJECT_SCALE,
            f"objects are {ratio:.2g} times as large in {split} as in training",
            f"The network gets boxes of about {size:.0f} pixels there. In training, most are of "
            f"{low:.0f} to {high:.0f}.",
            fix="Resize both alike. If training is on crops or tiles, evaluate on such too.",
            splits=(split,),
        )


def check_spreads(train: Sequence[float], val: Sequence[float], fix: Fix) -> Iterator[Finding]:
    """Each number is the std of an image as the network gets it. The splits have other images, so
    most of one split must be far above all of the other."""
    if min(len(train), len(val)) < 2:
        return
    usual, other = float(np.median(train)), float(np.median(val))
    if other > _OFF_SCALE * np.max(train) > 0 or usual > _OFF_SCALE * np.max(val) > 0:
        yield problem(
            Severity.WARNING,
            Code.INPUT_MISMATCH,
            "images reach the network with other values in val than in training",
            f"Their std is about {other:.3g} in val, and {usual:.3g} in training.",
            fix="Load and normalise the images alike in every pipeline.",
            fixes=[fix],
            splits=("val",),
        )


def _fault(seen: Pixels, gain: float | None) -> tuple[str, str] | None:
    if not np.isfinite(seen).all():  # the checks of the step name that
        return None
    if seen.reach > _RAW and seen.spread > 30:
        subject = f"the network gets pixel values of up to {seen.reach:.4g}"
        return subject, "The first losses are huge, and training diverges or learns little."
    if 0 < seen.spread < _FLAT:
        subject = f"the network gets nearly flat images, with a std of {seen.spread:.2g}"
        return subject, "It can hardly tell one pixel from another."
    if gain and not 1 / (3 * _OFF_SCALE) < gain < _OFF_SCALE:
        times = f"{gain:,.0f} times" if gain > 1 else f"1/{1 / gain:,.0f} of"
        subject = f"the inputs have {times} the spread that the pretrained weights expect"
        return subject, "Their frozen BatchNorm does not adapt to that."
    return None


def _is_fractional(node: Mapping[str, Any]) -> bool:
    return bool(0 < np.max(node["mean"]) <= 1 and np.max(node["std"]) <= 1)


def _renormalised(
    found: Mapping[str, Mapping[str, Any]], files: Pixels | None, config: Mapping[str, Any]
) -> tuple[str, list[Fix]]:
    def everywhere(values: Any) -> dict[str, Any]:
        places = found or {"model.data_preprocessor": {}}
        if not found and value_at(config, "train_dataloader") is ABSENT:
            return {}
        return {f"{p}.{key}": values(node, key) for p, node in places.items() for key in IMAGENET}

    is_8_bit = files is None or 1 < files.high.max() <= 255
    advice, fixes = "Set mean and std to those of your images, on the scale of their files.", []
    steps = [path for path in found if "pipeline" in path]
    if steps and len(steps) < len(found):
        advice = "The images are normalised twice. Leave it to the data preprocessor."
        fixes.append(Fix(advice, dict.fromkeys(reversed(steps), ABSENT)))
    elif is_8_bit and found and all(map(_is_fractional, found.values())):
        advice = "These are for pixels from 0 to 1. Multiply mean and std by 255."
        scaled = everywhere(lambda node, key: [round(255 * value, 3) for value in node[key]])
        fixes.append(Fix(advice, scaled))
    if is_8_bit and (files is None or len(files.mean) == 3):
        words = "Normalise as the pretrained weights were: mostly with ImageNet's mean and std."
        fixes.append(Fix(words, everywhere(lambda node, key: IMAGENET[key])))
    if files:
        mean, std = (float(f"{row.mean():.4g}") for row in (files.mean, files.std))
        own = dict(mean=[mean], std=[std or 1])
        words = "Set mean and std to those of your images."
        fixes.append(Fix(words, everywhere(lambda n, k: own[k] * len(n.get(k) or files.mean))))
    return advice, fixes
