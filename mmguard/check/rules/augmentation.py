"""What the training pipeline does to the boxes: does it keep them, and on their objects?"""

from __future__ import annotations

from collections import Counter
from typing import Iterator

import numpy as np

from mmguard.check import pipelines
from mmguard.check.pipelines import Draw
from mmguard.check.project import Project
from mmguard.check.rules.dry_run import batch_runs
from mmguard.check.runner import Needs, check
from mmguard.findings import Code, Finding, Fix, Severity, counted, listing
from mmguard.integrations.mmdet.framework import Skipped
from mmguard.report.problems import problem

_FEW_BOXES = 8
_FILTERED, _CROPPED = 0.3, 0.9  # shares of the boxes. A crop keeps others in the next epoch.


@check("the augmentation", Needs.SAMPLES, Code.BOX_MISALIGNED, splits=["train"], after=[batch_runs])
def augmentation(project: Project, split: str) -> Iterator[Finding]:
    """After the training pipeline, the boxes are no longer on their objects. A transform moves the
    pixels but not the boxes, or it comes before `LoadAnnotations`. Or it moves only one of the
    boxes and the masks.
    """
    found = pipelines.drawn(project, "train")
    if _has_no_objects(project, found.draws):
        yield problem(
            Severity.WARNING,
            Code.DATA_EMPTY,
            f"none of {counted(len(found.draws), 'training sample')} has an object",
            "The dataset's records have no box either. The model would learn only background.",
            fix="Check how your dataset reads the boxes, and maps the class names to labels.",
            splits=("train",),
        )
        return
    if all(item.boxes is None for item in found.draws):
        raise Skipped("the samples hold no plain boxes")
    empty = np.mean([item.boxes is None or not len(item.boxes) for item in found.draws])
    for name, effect in found.effects.items():
        share = 1 - effect.boxes_out / max(1, effect.boxes_in)
        is_many = (
            share >= _CROPPED and empty >= 0.75 if effect.changes_image else share >= _FILTERED
        )
        if effect.boxes_in >= _FEW_BOXES and is_many:
            paths = pipelines.steps_named(project, split, name)
            yield problem(
                Severity.WARNING,
                Code.BOX_FILTERED,
                f"{name} removes {share:.0%} of the boxes",
                f"It keeps {effect.boxes_out:,} of {effect.boxes_in:,} in "
                f"{counted(len(found.draws), 'sample')}. An object that stays in the image without "
                "its box is learned as background.",
                fix="Make it keep more, or remove it.",
                fixes=[fix for path in paths for fix in _gentler(project, path)],
                splits=("train",),
                settings=tuple(paths),
            )
    yield from list(_check_alignment(project)) or _check_masks(project)


def _has_no_objects(project: Project, draws: list[Draw]) -> bool:
    """A loader of the user's may leave the boxes to a transform, so look after the pipeline."""
    tables = [part.table for part in project.annotations() if part.source.split == "train"]
    if not (draws and project.class_counts() and all(t and not len(t.used) for t in tables)):
        return False
    views = project.framework.read_batch(project.collate("train", [item.sample for item in draws]))
    return all(view.instances and not any(map(len, view.instances)) for view in views)


def _check_masks(project: Project) -> Iterator[Finding]:
    """A model without a mask head may load masks for an augmentation, and then do without them."""
    draws = pipelines.drawn(project, "train").draws
    if "mask" not in str(project.model_config).lower():
        return
    for name, count in Counter(item.masks_parted_by for item in draws).items():
        # What a loader gives is the file's, which has a check of its own.
        if name and not name.startswith("Load") and count >= max(3, len(draws) / 5):
            paths = pipelines.steps_named(project, "train", name)
            shorter = (pipelines.without_step(project, path) for path in paths)
            yield problem(
                Severity.ERROR,
                Code.BOX_MISALIGNED,
                f"after {name}, the masks are outside their boxes",
                f"That is so in {count} of {len(draws)} samples.",
                fix="Make it move the masks with the boxes, or remove it.",
                fixes=[Fix(changes={holder: steps}) for holder, steps, _ in shorter],
                splits=("train",),
                settings=tuple(paths),
            )


def _check_alignment(project: Project) -> Iterator[Finding]:
    verdicts = [_misses(*pair) for pair in pipelines.painted(project, "train", True)]
    missed, judged = verdicts.count(True), len(verdicts) - verdicts.count(None)
    if missed < max(2, judged / 5):
        return
    effects = pipelines.drawn(project, "train").effects
    early = [name for name, effect in effects.items() if effect.precedes_boxes]
    idle = [name for name, e in effects.items() if e.changes_image and not e.moves_boxes]
    fixes = []
    if early:
        for path in pipelines.steps_named(project, "train", "LoadAnnotations"):
            holder, steps, step = pipelines.without_step(project, path)
            advice = f"Load the annotations before {listing(early)}."
            fixes.append(Fix(advice, {holder: [steps[0], step, *steps[1:]]}))
    # Those that surely move no pixel come last.
    for name in sorted(
        idle, key=lambda name: name in ("Normalize", "Pad", "PhotoMetricDistortion")
    ):
        for path in pipelines.steps_named(project, "train", name):
            holder, steps, _ = pipelines.without_step(project, path)
            advice = f"{name} moves the pixels but not the boxes. Make it move both (for Albu, "
            fixes.append(Fix(f"{advice}with bbox_params), or remove it.", {holder: steps}))
    yield problem(
        Severity.ERROR,
        Code.BOX_MISALIGNED,
        f"after the pipeline, the boxes miss their objects in {missed} of {judged} samples",
        "mmguard painted the annotated boxes. After the pipeline, the paint is outside the boxes.",
        f"{listing(early or idle)} changed the image, but not the boxes." if early or idle else "",
        fix="Load the annotations first, and make each transform move them with the image.",
        fixes=fixes,
        splits=("train",),
    )


def _misses(blank: Draw, marked: Draw) -> bool | None:
    """A rotation leaves boxes partly empty, and a crop objects without one. A fault does both."""
    boxes = marked.boxes
    if boxes is None or not len(boxes) or (boxes[:, 2:] - boxes[:, :2]).min(1).max() < 6:
        return None
    objects = pipelines.footprint(blank, marked, 0.15)
    if not 0 < objects.mean() < 0.95:
        return None
    inside = np.zeros_like(objects)
    for left, top, right, bottom in np.nan_to_num(boxes).clip(0, 1e6).round().astype(int):
        inside[top:bottom, left:right] = True
    shared = (objects & inside).sum()
    return bool(shared <= 0.6 * inside.sum() and shared < 0.6 * objects.sum())


def _gentler(project: Project, path: str) -> Iterator[Fix]:
    holder, steps, step = pipelines.without_step(project, path)
    for key, value in step.items():
        if key.startswith("min_"):
            least = (1, 1) if isinstance(value, (list, tuple)) else 1
            yield Fix(f"Lower its {key}={value!r}.", {f"{path}.{key}": least})
    yield Fix(changes={holder: steps})
