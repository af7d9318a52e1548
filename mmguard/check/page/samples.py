"""Training samples as the network gets them: after the pipeline and the preprocessor."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import numpy as np
import torch

from mmguard.check import pipelines
from mmguard.check.failures import reason_of
from mmguard.check.page.provenance import Origin, Tracer
from mmguard.check.project import Project
from mmguard.diagnosis.isolation import replaying, sandbox
from mmguard.findings import Outline
from mmguard.integrations.mmdet.datasets import parts_of
from mmguard.integrations.mmdet.framework import Skipped
from mmguard.report.pictures import Picture, draw_cloud, draw_input
from mmguard.targets.boxes import BoxFormat, corners, show_box
from mmguard.targets.samples import Instances, Sample, as_array

_SHOWN, _SPARE, _SECONDS = 8, 4, 20
_CACHED = 8  # CachedMosaic mixes nothing until it has seen five images
_UNTRACED = Origin("", "")


class SampleBox(NamedTuple):
    """``annotation`` and ``file`` are empty where the box could not be traced."""

    name: str
    numbers: str
    annotation: str
    file: str


class ShownSample(NamedTuple):
    """``files`` has the sample's own first, and then those that were mixed in."""

    files: Sequence[str]
    picture: Picture
    boxes: Sequence[SampleBox]


def show_samples(project: Project) -> tuple[list[ShownSample], str]:
    """Also return why they have not been through the model's preprocessor, if that is so."""
    if project.quick:
        raise Skipped("--quick opens no image")
    if not project.has_dataset("train"):
        raise Skipped("the errors keep the training dataset from being built")
    dataset = project.dataset("train")
    tracer = Tracer([table for table in project.tables() if table.source.trains])
    indices = pipelines.spread(len(dataset), _SHOWN + _SPARE)
    samples = dict(_draw(project, indices, lambda transform: transform))
    if not samples:
        raise Skipped("no sample comes through the training pipeline")
    numbered = dict(_draw(project, indices, tracer.wrap))
    names, shown, no_preprocessor = project.class_names("train"), [], ""
    for index, sample in samples.items():
        views = _views(project, sample)
        origins = _origins(views, _views(project, numbered.get(index)), tracer)
        files = [view.name if view.file else _file(project, sample, index) for view in views]
        norm = _pipeline_norm(project, sample)
        try:
            views, norm = _preprocessed(project, sample) or (views, norm)
        except Exception as error:
            no_preprocessor = reason_of(error)
        for view, file, traced in zip(views, files, origins):
            if view.clouds or (view.images and view.images[0].dim() == 3):
                shown.append(_show(view, file, traced, names, norm))
    if not shown:
        raise Skipped("the samples hold no plain image or point cloud")
    return shown[:_SHOWN], no_preprocessor


def _draw(
    project: Project, indices: Sequence[int], wrap: Callable[[Any], Any]
) -> Iterator[tuple[int, Any]]:
    """A sample that fails is left out. The dry run reports that."""
    dataset = pipelines.wrapped_copy(project.dataset("train"), wrap)
    caches = [part.results_cache for part in parts_of(dataset) if hasattr(part, "results_cache")]
    for cache in caches:  # of the dry run, whose boxes have no numbers
        cache.clear()
    before = pipelines.spread(len(dataset), _CACHED + 1)[::-1] if caches else []
    deadline, done = time.monotonic() + _SECONDS, 0
    with replaying(None, torch.device("cpu")):
        for index in before:
            with suppress(Exception):
                pipelines.seeded_sample(dataset, index)
        for index in indices:
            if done == _SHOWN or (done and time.monotonic() > deadline):
                break
            project.progress("Drawing samples for the page", done, _SHOWN)
            try:
                sample = pipelines.seeded_sample(dataset, index)
            except Exception:
                continue
            done += 1
            yield index, sample


def _views(project: Project, sample: Any) -> list[Sample]:
    """A semi-supervised sample has one for each branch, and a clip one for each frame."""
    return (
        [] if sample is None else project.framework.read_batch(project.collate("train", [sample]))
    )


def _origins(
    views: Sequence[Sample], twins: Sequence[Sample], tracer: Tracer
) -> list[list[Origin]]:
    """Trust the numbers only where the boxes have come out the same with them."""
    found: list[list[Origin]] = [[] for _ in views]
    for origins, view, twin in zip(found, views, twins):
        one, other = _objects(view), _objects(twin)
        if one and other and other.labels is not None and np.array_equal(one.boxes, other.boxes):
            origins += [tracer.origin(label) or _UNTRACED for label in other.labels.tolist()]
    return found


def _objects(view: Sample) -> Any:
    """Return the instances that can be drawn on its picture, if it has any."""
    fitting = (i for i in view.instances if (i.form is BoxFormat.CUBOID) == bool(view.clouds))
    return next((item for item in fitting if item.boxes is not None and len(item.boxes)), None)


def _file(project: Project, sample: Any, index: int) -> str:
    """MMYOLO's batch names no file."""
    with suppress(Exception):
        return str(project.framework.metainfo(sample)["img_path"])
    return f"sample {index} of the dataset"


def _pipeline_norm(project: Project, sample: Any) -> tuple[Any, Any]:
    """Return the mean and std of the pipeline's own Normalize, as 2.x has it."""
    with suppress(Exception):
        settings = project.framework.metainfo(sample)["img_norm_cfg"]
        return settings["mean"], settings["std"]
    return 0, 1


def _preprocessed(project: Project, sample: Any) -> tuple[list[Sample], tuple[Any, Any]] | None:
    """Return it after the model's preprocessor, with that one's mean and std. 2.x has none."""
    batch = project.collate("train", [sample])
    if "data_samples" not in batch or any(
        view.clouds for view in project.framework.read_batch(batch)
    ):
        return None
    adapter = project.adapter()
    with sandbox(adapter, None) as twin, torch.no_grad():
        views = project.framework.read_batch(twin.model.data_preprocessor.train()(batch, True))
    preprocessor = adapter.model.data_preprocessor
    preprocessor = getattr(preprocessor, "data_preprocessor", preprocessor)  # that of all branches
    for view in views:
        view.is_rgb = bool(getattr(preprocessor, "_channel_conversion", False))
    return views, (getattr(preprocessor, "mean", 0), getattr(preprocessor, "std", 1))


def _show(
    view: Sample, file: str, origins: Sequence[Origin], names: Sequence[str], norm: tuple[Any, Any]
) -> ShownSample:
    objects, boxes, outlines = _objects(view), [], []
    if objects:
        origins = (
            origins if len(origins) == len(objects.boxes) else [_UNTRACED] * len(objects.boxes)
        )
        polygons = corners(objects.boxes, objects.form)
        for row, (box, polygon, origin) in enumerate(zip(objects.boxes, polygons, origins)):
            name = _name(objects, row, names)
            numbers = show_box(box.astype(float).round(1 if objects.form is BoxFormat.XYXY else 2))
            boxes.append(SampleBox(name, numbers, origin.annotation, origin.file))
            outlines.append(Outline(polygon, name, numbers, False, origin.annotation))
    files = dict.fromkeys([file, *(box.file for box in boxes if box.file)])
    return ShownSample(list(files), _picture(view, outlines, norm), boxes)


def _name(objects: Instances, row: int, names: Sequence[str]) -> str:
    if objects.labels is None or row >= len(objects.labels):
        return ""
    label = int(objects.labels[row])
    return str(names[label]) if 0 <= label < len(names) else f"label {label}"


def _picture(view: Sample, outlines: Sequence[Outline], norm: tuple[Any, Any]) -> Picture:
    if view.clouds:
        return draw_cloud(as_array(view.clouds[0]), outlines)
    mean, std = (as_array(value).reshape(-1) for value in norm)
    return draw_input(as_array(view.images[0]), view.is_rgb, outlines, mean, std)
