"""Does the network get validation images in the same way as training images?"""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np

from mmguard.check import pipelines
from mmguard.check.measures import Effect, describe_gains, describe_zooms
from mmguard.check.project import Project
from mmguard.check.rules.dry_run import batch_runs
from mmguard.check.runner import Needs, check
from mmguard.config.read import ABSENT
from mmguard.config.tree import entries, same, type_name, value_at, walk
from mmguard.findings import Code, Finding, Fix, Severity, listing
from mmguard.integrations.mmdet.datasets import read_record
from mmguard.report.problems import problem

OTHER_SIZE = 2.5


@check(
    "{} against train",
    Needs.SAMPLES,
    Code.INPUT_MISMATCH,
    splits=["val", "test"],
    after=[batch_runs],
)
def same_colours(project: Project, split: str) -> Iterator[Finding]:
    """The same image reaches the network with different values in validation or test than in
    training. Usually the pipelines normalise differently. It is only a warning if an augmentation
    may explain it, and in the hook.
    """
    if not project.can_use("train"):
        return
    train, other = (pipelines.drawn(project, name) for name in ("train", split))
    mismatch = _compare_loading(train, other) or _compare_colours(project, split)
    if mismatch:
        changes = as_in_training(project, split)
        has_norm = {"Normalize" in _steps(project, name) for name in ("train", split)}
        yield problem(
            # An augmentation such as Equalize does more to a painted image than to a photograph.
            Severity.ERROR if changes or len(has_norm) > 1 else Severity.WARNING,
            Code.INPUT_MISMATCH,
            f"the same image reaches the network with different values in {split} than in training",
            mismatch,
            _where_they_part(project, split, describe_gains),
            f"The pipelines differ in {listing(changes)}." if changes else "",
            fix="Load and normalise the images in the same way in every pipeline.",
            fixes=[Fix(changes=changes), *_missing_steps(project, split)],
            splits=(split,),
        )


@check(
    "{} against train", Needs.SAMPLES, Code.OBJECT_SCALE, splits=["val", "test"], after=[batch_runs]
)
def same_object_size(project: Project, split: str) -> Iterator[Finding]:
    """Objects are at least 2.5 times as large or as small in validation or test as in training. For
    a checkpoint, the scale is compared with the one that it was validated at. The message names the
    transforms that scale them. A pipeline that a hook switches to is measured too.
    """
    if project.can_use("train"):
        trained = [d.boxes for d in pipelines.drawn(project, "train").draws if d.boxes is not None]
        evaluated = list(_scaled_boxes(project, split))
        cause = _where_they_part(project, split, describe_zooms)
        yield from compare_sizes(project, split, trained, evaluated, cause)


def _where_they_part(
    project: Project, split: str, describe: Callable[[Mapping[str, Effect]], str]
) -> str:
    train, other = (describe(pipelines.drawn(project, name).effects) for name in ("train", split))
    return "" if train == other else f"In training, {train}. In {split}, {other}."


def compare_sizes(
    project: Project,
    split: str,
    trained: Sequence[np.ndarray],
    evaluated: Sequence[np.ndarray],
    cause: str = "",
) -> Iterator[Finding]:
    """Each array has the boxes of one image, in the network's pixels."""
    train, other = _box_sizes(trained), _box_sizes(evaluated)
    if min(len(train), len(other)) < 8:
        return
    (low, usual, high), size = np.percentile(train, [10, 50, 90]), float(np.median(other))
    ratio = size / max(usual, 1e-3)
    if low <= size <= high or 1 / OTHER_SIZE < ratio < OTHER_SIZE:
        return
    of_train, own = (image_scales(project.config, project.key_of(s)) for s in ("train", split))
    scales = [max(value) if np.ndim(value) > 1 else value for value in of_train.values()]
    yield problem(
        Severity.WARNING,
        Code.OBJECT_SCALE,
        f"objects are {ratio:.2g} times as large in {split} as in training",
        f"The typical box is {size:.0f} px there. In training, "
        f"most are {low:.0f} to {high:.0f} px.",
        cause,
        fix="Resize both in the same way. If you train on crops or tiles, evaluate on them too.",
        fixes=[Fix(changes=dict.fromkeys(own, scales[-1]))] if scales else [],
        splits=(split,),
    )


def _box_sizes(boxes: Sequence[np.ndarray]) -> np.ndarray:
    """Of each image at most eight, so that no one crowd decides."""
    rows = np.concatenate([np.zeros((0, 4)), *(item[:: len(item) // 8 + 1] for item in boxes)])
    return np.sqrt((rows[:, 2:] - rows[:, :2]).clip(0).prod(1))


def _compare_loading(train: pipelines.Drawn, other: pipelines.Drawn) -> str:
    if train.loader is None or type(train.loader) is not type(other.loader):
        return ""
    one, two = (item.loader(dict(train.record))["img"] for item in (train, other))
    if one.shape[2:] != two.shape[2:]:
        return f"A file loads with the shape {one.shape} in training, and here with {two.shape}."
    spreads = float(one.std()), float(two.std())
    if not 0.5 * spreads[0] <= spreads[1] <= 2 * spreads[0]:
        return "A file loads with a std of {:.3g} in training, and here of {:.3g}.".format(*spreads)
    return ""


def _compare_colours(project: Project, split: str) -> str:
    """Random colour changes give training a range. The other split must lie within it."""
    has_mixup = any("mixup" in name.lower() for name in pipelines.drawn(project, "train").effects)
    train = _colours(pipelines.painted(project, "train", not has_mixup))
    other = _colours(pipelines.painted(project, split, True))
    if len(train) < 2 or not len(other) or train.shape[1:] != other.shape[1:]:
        return ""
    loaders = [pipelines.drawn(project, name).loader for name in ("train", split)]
    usual, value = np.median(train, 0), np.median(other, 0)
    if len({getattr(loader, "channel_order", "bgr") for loader in loaders}) > 1:
        value = value[:, ::-1]
    contrast = np.abs(usual[1] - usual[0]).max()
    slack = 0.1 * contrast + (train.max(0) - train.min(0)) * 3 / len(train)
    if ((train.min(0) - slack <= value) & (value <= train.max(0) + slack)).all():
        return ""
    one, two = (", ".join(f"{number:.3g}" for number in row[1]) for row in (usual, value))
    colour = ", ".join(map(str, np.resize(pipelines.MARK, usual.shape[1])))
    return f"A pixel of ({colour}) becomes ({one}) in training, and ({two}) here."


def _colours(pairs: Sequence[Any]) -> np.ndarray:
    """Return, for each sample, what has become of the blank colour and of the marks'."""
    colours = []
    for blank, marked in pairs:
        where = pipelines.footprint(blank, marked, 0.9)
        if where.any():
            colours.append([np.median(item.image[:, where], 1) for item in (blank, marked)])
    return np.array(colours, float)


def _steps(project: Project, split: str) -> dict[str, tuple[str, dict[str, Any]]]:
    key = project.key_of(split)
    nodes = walk(value_at(project.config, key), key)
    return {type_name(node): (path, node) for path, node in nodes if path.endswith("]")}


def as_in_training(project: Project, split: str) -> dict[str, Any]:
    train, changes = _steps(project, "train"), {}
    for name, (path, node) in _steps(project, split).items():
        if name in train and name.startswith(("Normalize", "LoadImage")):
            pairs = ((key, train[name][1].get(key, ABSENT)) for key in {**node, **train[name][1]})
            keys = {
                k: v for k, v in pairs if k != "to_float32" and not same(v, node.get(k, ABSENT))
            }
            changes.update({f"{path}.{key}": value for key, value in keys.items()})
    return changes


def _missing_steps(project: Project, split: str) -> Iterator[Fix]:
    """A transform that only one of the two has."""
    train, other = _steps(project, "train"), _steps(project, split)
    effects = {
        **pipelines.drawn(project, "train").effects,
        **pipelines.drawn(project, split).effects,
    }
    names = [
        name for name, effect in effects.items() if effect.changes_image and not effect.moves_boxes
    ]
    for name in sorted(names, key=lambda name: "Normalize" not in name):
        if name == "Normalize" and name not in train and "DefaultFormatBundle" in train:
            holder, steps, last = pipelines.without_step(project, train["DefaultFormatBundle"][0])
            index = next(n for n, step in enumerate(steps) if type_name(step) in ("Pad", "Collect"))
            steps = [*steps[:index], other[name][1], *steps[index:-1], last, steps[-1]]
            yield Fix("The training pipeline has no Normalize.", {holder: steps})
        elif name in other and name not in train:
            holder, steps, _ = pipelines.without_step(project, other[name][0])
            yield Fix(f"Only the {split} pipeline has {name}.", {holder: steps})
        elif name in train and name not in other and "Resize" in other:
            holder, steps, resize = pipelines.without_step(project, other["Resize"][0])
            index = int(other["Resize"][0][:-1].rpartition("[")[2])
            steps[index:index] = resize, train[name][1]
            yield Fix(f"Only the training pipeline has {name}.", {holder: steps})


def _scaled_boxes(project: Project, split: str) -> Iterator[np.ndarray]:
    dataset = project.sample_pool(split)
    for item in pipelines.drawn(project, split).draws:
        factor = project.framework.metainfo(item.sample).get("scale_factor", 1)
        with suppress(Exception):  # records of another form
            _, boxes, labels = read_record(dataset, item.index)
            yield np.array(boxes).reshape(len(labels), 4) * np.resize(np.array(factor, float), 4)


def image_scales(config: Mapping[str, Any], dataset: str) -> dict[str, Any]:
    """Return the sizes that a dataset's pipelines resize to, by key path."""
    found = entries(value_at(config, dataset), dataset)
    return {
        path: value
        for path, key, value in found
        if key in ("scale", "img_scale") and isinstance(value, (list, tuple)) and value
    }
