"""Which boxes get a positive sample, and so reach the loss."""

from __future__ import annotations

import copy
import math
import time
from typing import Any, Iterator, Sequence

import numpy as np
import torch

from mmguard.check import pipelines
from mmguard.check.assigner_watch import Assigned, AssignerWatch, Matches, by_stage
from mmguard.check.project import Project, cached
from mmguard.check.rules.dry_run import batch_runs
from mmguard.check.runner import Needs, check
from mmguard.check.shortcuts import TiledConvolutions, normalise_random_layers, reuse_features
from mmguard.config.dialects import Config
from mmguard.config.tree import entries, type_name, value_at, walk
from mmguard.diagnosis.isolation import sandbox
from mmguard.findings import Code, Finding, Fix, Severity, counted, listing, quote
from mmguard.integrations.mmdet.adapter import DetectorAdapter
from mmguard.integrations.mmdet.classes import label_name
from mmguard.integrations.mmdet.framework import Skipped
from mmguard.report.problems import problem
from mmguard.targets.samples import as_array

_FEW_BOXES, _FEW_IMAGES = 8, 4
_TINY = 4.5  # pixels, about the finest stride of a stock detector


_ENOUGH_BOXES, _ENOUGH_IMAGES = 150, 12


_SECONDS = 20  # after which no further batch begins


@cached
def _assign(project: Project) -> tuple[list[Matches], dict[str, list[int]]]:
    """Run the model's own loss on drawn samples. Also return the widths of what each part gets."""
    draws = [
        d for d in pipelines.drawn(project, "train").draws if d.boxes is not None and len(d.boxes)
    ]
    if not draws:
        raise Skipped("the samples hold no plain boxes")
    with sandbox(project.adapter(), None) as adapter, TiledConvolutions() as patches:
        adapter.training, watch, matches = True, AssignerWatch(adapter.model), []
        adapter.model.train()  # some return None
        normalise_random_layers(adapter.model)
        size = np.max([item.image.shape[1:] for item in draws], 0).tolist()
        widths = reuse_features(patches, adapter.model, size)
        watch.start(patches)
        boxes, deadline = 0, time.monotonic() + _SECONDS
        for start in range(0, len(draws), 2):
            if (boxes >= _ENOUGH_BOXES and start >= _ENOUGH_IMAGES) or time.monotonic() > deadline:
                break
            project.progress("Assigning boxes", start, len(draws))
            batch = project.collate(
                "train", [item.sample for item in (draws * 2)[start : start + 2]]
            )
            boxes += sum(len(i) for s in adapter.read_batch(batch) for i in s.instances)
            try:
                if watch:
                    with torch.no_grad():
                        adapter.losses(batch)
                    matches = watch.matches()
                else:
                    matches += _by_gradient(project, adapter, batch, is_first=not matches)
            except Skipped:
                raise
            except Exception as error:
                raise Skipped(
                    f"mmguard's shortcut does not fit this model ({quote(error)})"
                ) from error
    return matches, widths


@check("the strides", Needs.SAMPLES, Code.FEATURE_STRIDES, splits=["train"], requires=batch_runs)
def feature_strides(project: Project, split: str) -> Iterator[Finding]:
    """The `strides` of a head's anchors or points differ from those of its feature maps. This often
    happens after a change of the backbone or the neck.
    """
    widths = _assign(project)[1]
    for head in ("rpn_head", "bbox_head"):
        generator = _prior_generator(getattr(project.adapter().model, head, None))
        if not (head in widths and "backbone" in widths and hasattr(generator, "strides")):
            continue
        given = [np.ravel(stride)[0].item() for stride in generator.strides]
        side, cells = widths["backbone"][0], widths[head]
        real = _real_strides(given, side, cells)
        if real:
            places = (
                (path, value)
                for path, key, value in entries(project.model_config, "model")
                if key == "featmap_strides"
                or (key == "strides" and path.startswith(f"model.{head}."))
            )
            changes = {path: real[: len(old)] for path, old in places if old[0] == given[0]}
            fix = "Use the real strides, or change the backbone's out_indices or the neck's levels."
            if given == sorted(given) and real != sorted(real):
                fix, changes = "Give the head its feature maps in order, the largest first.", {}
            yield problem(
                Severity.ERROR,
                Code.FEATURE_STRIDES,
                f"{head} has the strides {given}, but its feature maps have {real}",
                "Its anchors or points are not where their features are.",
                f"For an input that is {side} pixels wide, the maps have the widths {cells}.",
                fix=fix,
                fixes=[Fix(changes=changes)],
                settings=tuple(changes),
                splits=(split,),
            )


def _real_strides(given: Sequence[float], side: int, cells: Sequence[int]) -> list[int]:
    """Return none if the given ones are right. ``cells`` has each level's width."""
    levels = list(zip(given, cells)) if len(given) == len(cells) else []
    # The smallest maps say little: SSD's last has one cell whatever the input.
    if not any(n >= 4 and not 0.7 < side / stride / n < 1.4 for stride, n in levels):
        return []
    seen = [stride * 2.0 ** round(math.log2(side / n / stride)) for stride, n in levels]
    usual = next(real / stride for real, (stride, n) in zip(seen, levels) if n >= 4)
    # A small map is taken to be off by as much as the others, if its width allows that.
    return [
        round(stride * usual if n < 4 and abs(side / (stride * usual) - n) < 1 else real)
        for real, (stride, n) in zip(seen, levels)
    ]


@check(
    "which boxes reach the loss",
    Needs.SAMPLES,
    Code.BOX_UNMATCHED,
    splits=["train"],
    after=[feature_strides],
    requires=batch_runs,
)
def boxes_reach_the_loss(project: Project, split: str) -> Iterator[Finding]:
    """Many boxes match no anchor or point, so they are learned as background. It is reported if
    that holds for half of the boxes, or for almost all boxes of a class. An anchor with an IoU
    below 0.15 does not count. It is also reported if half of the boxes are smaller than 4.5 pixels
    after the pipeline. It is an error if 95% match nothing.
    """
    if Code.FEATURE_STRIDES in project.errors(split):  # this would only follow from it
        return
    matches = _assign(project)[0]
    if not matches:
        raise Skipped("no assigner was called with plain boxes")
    project.priors = max(item.priors for item in matches)
    yield from judge_matches(project, matches)


def _prior_generator(head: Any) -> Any:
    """Early 2.x has another name for it, and its anchor-free heads make their own points."""
    for name in ("prior_generator", "anchor_generator"):
        if hasattr(head, name):
            return getattr(head, name)
    return head if hasattr(head, "get_points") else None


def _by_gradient(
    project: Project, adapter: DetectorAdapter, batch: Any, is_first: bool
) -> list[Matches]:
    """For a head without an assigner: a box reaches the loss if the loss has a gradient for it."""

    def reached(batch: Any) -> list[np.ndarray]:
        boxes = [tensor.requires_grad_() for tensor in project.framework.box_tensors(batch)]
        loss = adapter.losses(batch)[0]
        slopes = torch.autograd.grad(loss + 0 * boxes[0].sum(), boxes, allow_unused=True)
        return [as_array((0 * b if s is None else s) != 0).any(1) for b, s in zip(boxes, slopes)]

    def has_control() -> bool:
        for tensor, truth in zip(project.framework.box_tensors(control), truths):
            size = torch.tensor(truth.image_size * 2)
            tensor[:] = size * torch.tensor([0.25, 0.25, 0.75, 0.75])
        return any(rows.any() for rows in reached(control))

    control = copy.deepcopy(batch)
    truths: list[Any] = [sample.instances[0] for sample in adapter.read_batch(copy.deepcopy(batch))]
    found = reached(batch)
    if is_first and not any(rows.any() for rows in found) and not has_control():
        raise Skipped("the head has no assigner, and its loss has no gradient for the boxes")
    return [
        Matches("bbox_head", t.boxes[:, 2:] - t.boxes[:, :2], t.labels, rows, np.ones(len(rows)), 0)
        for t, rows in zip(truths, found)
    ]


def judge_matches(project: Project, matches: Sequence[Matches]) -> Iterator[Finding]:
    """Judge only the best first stage. The others refine what a trained model will give them."""
    stages, names = by_stage(matches), project.class_names("train")
    if stages:
        low, usual, high = np.percentile(stages[0].size, [10, 50, 90])
        project.note(
            f"The typical box is {usual:.0f} px after augmentation, and most are {low:.0f} to "
            f"{high:.0f} px. Boxes that matched an anchor or point: {listing(stages, 6)}."
        )
    first = [
        item for item in stages if "roi_head" not in item.name and len(item.lost) >= _FEW_BOXES
    ]
    if not first:
        return
    stage = min(first, key=Assigned.share_lost)
    median = float(np.median(stage.size))
    hit = [label for label in np.unique(stage.labels) if _loses_class(stage, label)]
    if stage.share_lost() >= 0.5:
        subject = f"{stage.lost.mean():.0%} of the boxes match no anchor or point of {stage.name}"
    elif median < _TINY:
        subject = f"half of the boxes are {median:.1f} pixels or less after the pipeline"
    elif hit:
        classes = listing(label_name(names, label) for label in hit)
        subject = f"the boxes of {classes} match no anchor or point of {stage.name}"
    else:
        return
    rows = stage.lost if stage.lost.any() else slice(None)
    width, height = np.median(stage.sides[rows], 0)
    poor = stage.matched & stage.lost
    effect = "A box that matches nothing is learned as background." if stage.lost.any() else ""
    if poor.any():
        effect = f"For {counted(int(poor.sum()), 'box', 'boxes')}, even the best anchor has an IoU "
        effect += f"of only about {np.median(stage.iou[poor]):.2f}."
    yield problem(
        Severity.ERROR if (~stage.matched).mean() >= 0.95 else Severity.WARNING,
        Code.BOX_UNMATCHED,
        subject,
        f"After the pipeline, such a box is about {width:.3g} x {height:.3g} pixels.",
        effect,
        stage.by_size(),
        stage.by_class(names) if len(np.unique(stage.labels)) > 1 else "",
        fix="Fit the anchors' scales and ratios to the boxes, or change the resolution in every "
        "pipeline. For very small objects, cut the images into tiles.",
        fixes=list(_fixes(stage, rows, project.config, project.dataset_keys)),
        count=int(stage.lost.sum()),
        splits=("train",),
    )


def _loses_class(stage: Assigned, label: int) -> bool:
    rows = stage.labels == label
    is_enough = rows.sum() >= _FEW_BOXES and len(np.unique(stage.image[rows])) >= _FEW_IMAGES
    return bool(is_enough and stage.share_lost(rows) >= 0.9)


def _fixes(
    stage: Assigned, rows: np.ndarray | slice, config: Config, datasets: Sequence[str]
) -> Iterator[Fix]:
    size, (width, height) = float(np.median(stage.size[rows])), np.median(stage.sides[rows], 0)
    ratio = float(f"{height / max(width, 1e-3):.2g}")
    head = f"model.{stage.name.partition(' ')[0]}"
    for path, node in walk(value_at(config, head), head):
        key = next((key for key in ("scales", "octave_base_scale") if node.get(key)), None)
        if not (key and node.get("strides") and "Generator" in type_name(node)):
            continue
        strides = [int(np.min(stride)) for stride in node["strides"]]
        stride = min(strides) if size < np.min(node[key]) * max(strides) else max(strides)
        scale: Any = max(1, round(size / stride))
        fitted = {f"{path}.{key}": sorted({scale, *node[key]}) if key == "scales" else scale}
        # Other numbers of anchors would not fit a checkpoint's head, so first try one scale.
        if key == "scales" and len(node[key]) == 1:
            yield Fix("Fit the anchors' scales to the boxes.", {f"{path}.{key}": [scale]})
        if not 1 / 3 < ratio < 3 and node.get("ratios"):
            shaped = {f"{path}.ratios": sorted({ratio, *node["ratios"]})}
            yield Fix("Add anchors of the boxes' shape.", shaped)
            fitted.update(shaped)
        yield Fix("Fit the anchors to the boxes.", fitted)
    scales = {
        path: value
        for dataset in datasets
        for path, key, value in entries(value_at(config, dataset), dataset)
        if key in ("scale", "img_scale", "scales", "crop_size") and np.min(value or 0) > 16
    }
    for factor in (2, 4, 8):
        if 12 / factor <= size < 32 and all(np.max(v) * factor <= 4096 for v in scales.values()):
            larger = {path: _times(value, factor) for path, value in scales.items()}
            yield Fix(f"Raise the resolution {factor} times, or cut the images into tiles.", larger)


def _times(value: Any, factor: int) -> Any:
    is_list = isinstance(value, (list, tuple))
    return type(value)(_times(item, factor) for item in value) if is_list else value * factor
