"""See which boxes the model's own assigners give a positive."""

from __future__ import annotations

import copy
import inspect
import time
from contextlib import nullcontext, suppress
from typing import Any, Callable, ContextManager, Iterator, Sequence

import numpy as np
import torch

from mmguard.check import pipelines
from mmguard.check.project import Rehearsal, Skipped
from mmguard.check.rules.assignment import Matches, by_stage, check_stages
from mmguard.check.rules.dry_run import normalise_random_layers
from mmguard.check.rules.strides import check_strides
from mmguard.check.shortcuts import TiledConvolutions, reuse_features
from mmguard.diagnosis.isolation import sandbox
from mmguard.findings import Finding, listing, quote
from mmguard.integrations.mmdet.classes import class_names
from mmguard.integrations.mmdet.datasets import leaves_of
from mmguard.patches import Patches
from mmguard.targets.samples import as_array

_ENOUGH_BOXES, _ENOUGH_IMAGES = 150, 12
_SECONDS = 20  # after which no further batch begins


class AssignerWatch:
    """Keeps what each assigner is given and returns. Only ``matches`` reads from the device."""

    def __init__(
        self, model: torch.nn.Module, optional: Callable[[], ContextManager[None]] = nullcontext
    ) -> None:
        self._optional = optional
        self._calls: list[tuple[str, Any, Any, Any, Any]] = []
        self._matches: list[Matches] = []
        self._assigners = [
            (name + f" ({key})" * (key != "assigner" and "roi_head" not in name), assigner)
            for name, module in model.named_modules()
            for key, value in vars(module).items()
            for assigner in (value if isinstance(value, list) else [value])
            if "assigner" in key
            and hasattr(assigner, "__dict__")
            and hasattr(type(assigner), "assign")
            and "teacher" not in name
        ]

    def __bool__(self) -> bool:
        return bool(self._assigners)

    def start(self, patches: Patches) -> None:
        for stage, assigner in {id(item[1]): item for item in reversed(self._assigners)}.values():
            patches.wrap(assigner, "assign", self._watcher(stage, assigner))

    def matches(self) -> list[Matches]:
        """Call this after a step: a sampler may still add the boxes themselves as proposals."""
        # A cascade's stages and a decoder's layers assign the same boxes again.
        calls = {(call[0], id(call[2])): call for call in reversed(self._calls)}
        self._calls, found, classes = [], [], {}
        for call in reversed(list(calls.values())):
            with suppress(AttributeError, IndexError, TypeError, ValueError):  # another layout
                found.append(_read(*call))
                if "rpn" not in call[0]:
                    classes[found[-1].sides.tobytes()] = found[-1].labels
        # An RPN is not told the classes, but the next stage gets the same boxes.
        self._matches += [
            m._replace(labels=classes.get(m.sides.tobytes(), m.labels)) for m in found
        ]
        return self._matches

    def _watcher(self, stage: str, assigner: Any) -> Callable[..., Any]:
        def assign(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = stock(*args, **kwargs)
            with self._optional(), suppress(AttributeError, TypeError):  # another signature
                signature = inspect.signature(type(assigner).assign)
                given = signature.bind(assigner, *args, **kwargs).arguments
                truth = given.get("gt_instances")
                boxes = given.get("gt_bboxes") if truth is None else truth.bboxes
                labels = given.get("gt_labels") if truth is None else getattr(truth, "labels", None)
                self._calls.append((stage, assigner, boxes, labels, result))
            return result

        return assign


def check_assignment(rehearsal: Rehearsal) -> Iterator[Finding]:
    draws = [d for d in pipelines.drawn(rehearsal, "train").draws if d.boxes is not None]
    draws = [item for item in draws if item.boxes is not None and len(item.boxes)]
    if not draws:
        raise Skipped("the samples hold no plain boxes")
    with sandbox(rehearsal.adapter(), None) as adapter, TiledConvolutions() as patches:
        adapter.training, watch, matches = True, AssignerWatch(adapter.model), []
        normalise_random_layers(adapter.model.train())
        widths = reuse_features(
            patches, adapter.model, np.max([d.image.shape[1:] for d in draws], 0).tolist()
        )
        watch.start(patches)
        boxes, deadline = 0, time.monotonic() + _SECONDS
        for start in range(0, len(draws), 2):
            if (boxes >= _ENOUGH_BOXES and start >= _ENOUGH_IMAGES) or time.monotonic() > deadline:
                break
            rehearsal.progress("Assigning boxes", start, len(draws))
            pair = copy.deepcopy([item.sample for item in (draws * 2)[start : start + 2]])
            batch = rehearsal.setup.collate(rehearsal.config, "train", pair)
            boxes += sum(len(i) for s in adapter.read_batch(batch) for i in s.instances)
            try:
                if watch:
                    with torch.no_grad():
                        adapter.losses(batch)
                    matches = watch.matches()
                else:
                    matches += _by_gradient(rehearsal, adapter, batch)
            except Skipped:
                raise
            except Exception as error:
                raise Skipped(
                    f"the model does not run on shared features ({quote(error)})"
                ) from error
    misfits = list(_check_strides(rehearsal, adapter.model, widths))
    if misfits:  # from which all else would follow
        yield from misfits
        return
    if not matches:
        raise Skipped("no assigner was called with plain boxes")
    rehearsal.give("priors", max(item.priors for item in matches))
    yield from judge_matches(rehearsal, matches)


def judge_matches(rehearsal: Rehearsal, matches: Sequence[Matches]) -> Iterator[Finding]:
    stages = by_stage(matches)
    if stages:
        size = np.percentile(stages[0].size, [10, 50, 90])
        rehearsal.steps.append(
            "Boxes are of {1:.0f} pixels after augmentation, most from {0:.0f} to {2:.0f}. ".format(
                *size
            )
            + f"With a positive: {listing(stages, 6)}."
        )
    names = class_names(leaves_of(rehearsal.dataset("train"))[0])
    keys = [key for key, _ in rehearsal.splits.values()]
    yield from check_stages(stages, names, rehearsal.config, keys)


def _check_strides(rehearsal: Rehearsal, model: Any, widths: Any) -> Iterator[Finding]:
    for name in ("rpn_head", "bbox_head"):
        generator: Any = _prior_generator(getattr(model, name, None))
        if name in widths and "backbone" in widths and hasattr(generator, "strides"):
            strides, (side,) = (
                [np.ravel(s)[0].item() for s in generator.strides],
                widths["backbone"],
            )
            yield from check_strides(name, strides, side, widths[name], rehearsal.model)


def _prior_generator(head: Any) -> Any:
    """Early 2.x has another name for it, and its anchor-free heads make their own points."""
    for name in ("prior_generator", "anchor_generator"):
        if hasattr(head, name):
            return getattr(head, name)
    return head if hasattr(head, "get_points") else None


def _read(stage: str, assigner: Any, boxes: Any, labels: Any, result: Any) -> Matches:
    boxes, owners = as_array(getattr(boxes, "tensor", boxes)), as_array(result.gt_inds) - 1
    sides = {4: boxes[:, 2:4] - boxes[:, :2], 5: boxes[:, 2:4]}.get(boxes.shape[1])
    if sides is None or owners.ndim != 1:
        raise ValueError
    matched, iou = np.isin(np.arange(len(boxes)), owners), np.ones(len(boxes))
    threshold = getattr(assigner, "pos_iou_thr", None)
    if isinstance(threshold, float):
        best = np.zeros(len(boxes))
        np.maximum.at(best, owners[owners >= 0], as_array(result.max_overlaps)[owners >= 0])
        iou = np.where(best < threshold, best, 1)
    labels = np.zeros(len(boxes), int) if labels is None else as_array(labels)
    return Matches(stage, sides, labels, matched, iou, len(owners))


def _by_gradient(rehearsal: Rehearsal, adapter: Any, batch: Any) -> list[Matches]:
    """For a head without an assigner: a box reaches the loss if the loss has a gradient for it."""

    def reached(batch: Any) -> list[np.ndarray]:
        boxes = [tensor.requires_grad_() for tensor in rehearsal.setup.box_tensors(batch)]
        loss = adapter.losses(batch)[0]
        slopes = torch.autograd.grad(loss + 0 * boxes[0].sum(), boxes, allow_unused=True)
        return [as_array((0 * b if s is None else s) != 0).any(1) for b, s in zip(boxes, slopes)]

    def has_control() -> bool:
        for tensor, sample in zip(rehearsal.setup.box_tensors(control), samples):
            size = torch.tensor(sample.instances[0].image_size * 2)
            tensor[:] = size * torch.tensor([0.25, 0.25, 0.75, 0.75])
        return any(rows.any() for rows in reached(control))

    control, samples = copy.deepcopy(batch), adapter.read_batch(copy.deepcopy(batch))
    found = reached(batch)
    if not any(rows.any() for rows in found) and not rehearsal.once("control", has_control):
        raise Skipped("the head has no assigner, and its loss no gradient for the boxes")
    truths = [sample.instances[0] for sample in samples]
    return [
        Matches("bbox_head", t.boxes[:, 2:] - t.boxes[:, :2], t.labels, rows, np.ones(len(rows)), 0)
        for t, rows in zip(truths, found)
    ]
