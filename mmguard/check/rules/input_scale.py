"""The range of the pixel values that reach the network."""

from __future__ import annotations

from contextlib import suppress
from itertools import zip_longest
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np
import torch

from mmguard.check import pipelines
from mmguard.check.input_watch import WATCHED_IMAGES, InputWatch, Pixels
from mmguard.check.measures import describe_gains, is_image, pixel_grid
from mmguard.check.project import Project
from mmguard.check.rules.dry_run import batch_runs
from mmguard.check.runner import Needs, check
from mmguard.config.dialects import SPLITS
from mmguard.config.read import ABSENT
from mmguard.config.tree import type_name, value_at, walk
from mmguard.diagnosis.isolation import sandbox
from mmguard.findings import Code, Finding, Fix, Severity
from mmguard.integrations.mmdet.framework import Skipped
from mmguard.patches import Patches
from mmguard.report.problems import problem

IMAGENET = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375])
_RAW = 300  # no 8-bit image, less its mean or not, has a wider range or a larger value
_LOADER, _FEW_LEVELS = "LoadImageFromFile", 64
_FLAT = 0.02  # a standard deviation
_OFF_SCALE = 20  # times the spread that the weights were trained on


class _EndOfWatch(BaseException):
    """Ends a forward pass once the watch has what it needs."""


@check("the network's input", Needs.SAMPLES, Code.INPUT_SCALE, splits=SPLITS, after=[batch_runs])
def input_scale(project: Project, split: str) -> Iterator[Finding]:
    """The network gets pixel values above 300, almost flat images, or values that vary over 20
    times as much as its frozen, pretrained layers expect. The usual causes are a `mean` and `std`
    for pixels from 0 to 1, normalising twice or not at all, and 16-bit images.

    The default loader keeps only the upper 8 bits of a 16-bit file. That is an error if it leaves
    16 levels or fewer, as of 10-bit and 12-bit cameras, and a warning up to 64.
    """
    first = next(filter((project.original or project).can_use, SPLITS))
    if split != first:  # the other splits are compared with that one
        return
    found = pipelines.drawn(project, split)
    cut = _cut_to_8_bits(project, found)
    if cut:
        yield cut
        return

    def end(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        raise _EndOfWatch

    with sandbox(project.adapter(), None) as adapter, torch.no_grad():
        adapter.training, watch = split == "train", InputWatch(adapter.model)
        if watch.backbone is None:
            raise Skipped("the model has no backbone")
        adapter.model.train(adapter.training)
        for item in found.draws[:WATCHED_IMAGES]:
            batch = project.collate(split, [item.sample])
            with Patches() as patches, suppress(_EndOfWatch, Exception):
                patches.wrap(watch.backbone if watch.norm is None else watch.norm, "forward", end)
                watch.start(patches)
                (adapter.losses if adapter.training else adapter.predict)(batch)
            if not watch.images():  # as where a teacher predicts, and the whole model has run
                raise Skipped("the model's first backbone gets no image")
        gains = watch.gains()
    images, files = watch.images(), Pixels.of(found.files) if found.files else None
    project.note(f"In {split}, the network gets {Pixels.of(images)}.")
    gains = gains or [max(1, image.std()) for image in images if _from_torchvision(project)]
    cause = f"In the pipeline, {describe_gains(found.effects)}."
    yield from judge_inputs(project, images, gains, files, cause)


def _cut_to_8_bits(project: Project, found: pipelines.Drawn) -> Finding | None:
    """Compare what the stock loader gives with what the files hold."""
    import cv2

    is_stock = type(found.loader).__name__ == _LOADER and found.files
    top = max(image.max() for image in found.files) if is_stock else np.inf
    if not top < _FEW_LEVELS:
        return None
    stored = (cv2.imread(path, cv2.IMREAD_UNCHANGED) for path in found.paths[:WATCHED_IMAGES])
    deep = [pixel_grid(image) for image in stored if is_image(image) and image.dtype == np.uint16]
    if not deep or Pixels.of(deep).high.max() <= top:
        return None
    files, channels = Pixels.of(deep), len(found.files[0])
    # 'unchanged' would also keep the file's number of channels, which the model may not take.
    flags = cv2.IMREAD_ANYDEPTH | (cv2.IMREAD_COLOR if channels == 3 else 0)
    loading = dict(color_type="unchanged" if len(deep[0]) == channels else flags, to_float32=True)
    keys = *project.dataset_keys, "custom_hooks"
    nodes = (item for key in keys for item in walk(value_at(project.config, key), key))
    loaders = [path for path, node in nodes if type_name(node) == _LOADER]
    changes = {f"{path}.{key}": value for path in loaders for key, value in loading.items()}
    normalisers = _normalisers(project.config, keys)
    changes.update(_renormalised(normalisers, files, project.config)[1][-1].changes)
    return problem(
        Severity.ERROR if top < 16 else Severity.WARNING,
        Code.INPUT_SCALE,
        f"{_LOADER} cuts 16-bit files to 8 bits, which leaves values from 0 to {top:g}",
        f"The files have {files}.",
        fix=f"Load them with color_type={loading['color_type']!r} and to_float32=True, and set "
        "mean and std to those of the files. Remove colour augmentations that expect 8 bits.",
        fixes=[Fix(changes=changes)],
        settings=tuple(loaders),
    )


def _normalisers(config: Mapping[str, Any], datasets: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return the settings that have a mean and a std, by key path."""
    keys = "model.data_preprocessor", "data_preprocessor", *datasets
    nodes = (item for key in keys for item in walk(value_at(config, key), key))
    return {path: node for path, node in nodes if node.get("mean") and node.get("std")}


def judge_inputs(
    project: Project,
    images: Sequence[np.ndarray],
    gains: Sequence[float],
    files: Pixels | None = None,
    cause: str = "",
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
    found = _normalisers(project.config, project.dataset_keys)
    advice, fixes = _renormalised(found, files, project.config)
    if files and seen.spread < _FLAT:
        values = {f"{path}.{key}": node[key] for path, node in found.items() for key in IMAGENET}
        less = {path: np.divide(value, 255).round(4).tolist() for path, value in values.items()}
        fixes.append(Fix("The pipeline has scaled the pixels. Divide mean and std by 255.", less))
    elif seen.spread < _FLAT:
        advice += " If they have 16 bits, the loader may cut them to 8: run mmguard check."
    is_certain = seen.reach > _RAW or (gain or 0) > 1 or any(map(_is_fractional, found.values()))
    yield problem(
        Severity.ERROR if is_certain else Severity.WARNING,
        Code.INPUT_SCALE,
        subject,
        f"It gets {seen}.",
        f"The files have {files}." if files else "",
        cause,
        *(
            f"{path} has mean={n['mean']} and std={n['std']}."
            for path, n in list(found.items())[:2]
        ),
        effect,
        fix=advice,
        fixes=fixes,
        settings=tuple(found),
    )


def _fault(seen: Pixels, gain: float | None) -> tuple[str, str] | None:
    if not np.isfinite(seen).all():  # the checks of the step name that
        return None
    if seen.reach > _RAW and seen.spread > 30:
        subject = f"the network gets pixel values of up to {seen.reach:.4g}"
        return subject, "The first losses are huge, and training diverges or learns little."
    if 0 < seen.spread < _FLAT:
        subject = f"the network gets nearly flat images, with a std of {seen.spread:.2g}"
        return subject, "All pixels look almost the same to it."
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
        advice = "The images are normalised twice. Normalise only in the data preprocessor."
        fixes.append(Fix(advice, dict.fromkeys(reversed(steps), ABSENT)))
    elif is_8_bit and found and all(map(_is_fractional, found.values())):
        advice = "These are for pixels from 0 to 1. Multiply mean and std by 255."
        scaled = everywhere(lambda node, key: [round(255 * value, 3) for value in node[key]])
        fixes.append(Fix(advice, scaled))
    if is_8_bit and (files is None or len(files.mean) == 3):
        words = "Use the mean and std of the pretrained weights. Usually those are ImageNet's."
        fixes.append(Fix(words, everywhere(lambda node, key: IMAGENET[key])))
    if files:
        mean, std = (float(f"{row.mean():.4g}") for row in (files.mean, files.std))
        own = dict(mean=[mean], std=[std or 1])
        words = "Set mean and std to those of your images."
        fixes.append(Fix(words, everywhere(lambda n, k: own[k] * len(n.get(k) or files.mean))))
    return advice, fixes


def _from_torchvision(project: Project) -> bool:
    """Its weights are for a spread of 1, whether they are at hand or not."""
    backbone = project.model_config.get("backbone") or {}
    named = f"{backbone.get('init_cfg')} {project.model_config.get('pretrained')}"
    is_used = "torchvision://" in named and not project.framework.starting_weights(project.config)
    return bool(is_used and backbone.get("norm_eval", True))
