"""What the network gets in each split, against the files, the weights and the other splits."""

from __future__ import annotations

import copy
from contextlib import nullcontext, suppress
from typing import Any, Callable, ContextManager, Iterator, Sequence

import numpy as np
import torch

from mmguard.check import pipelines
from mmguard.check.project import Rehearsal, Skipped
from mmguard.check.rules.augmentation import annotated_boxes
from mmguard.check.rules.ceiling import corner_marks
from mmguard.check.rules.inputs import Pixels, check_object_scale, check_scale, image_scales
from mmguard.config.read import ABSENT
from mmguard.config.tree import same, type_name, value_at, walk
from mmguard.diagnosis.isolation import sandbox
from mmguard.findings import Code, Finding, Fix, Severity, listing
from mmguard.integrations.mmdet.datasets import read_record
from mmguard.patches import Patches
from mmguard.report.problems import problem
from mmguard.targets.samples import as_array

_IMAGES = 6


class InputWatch:
    """Notes what the backbone gets, and what its first BatchNorm gets if that is frozen."""

    def __init__(
        self, model: torch.nn.Module, optional: Callable[[], ContextManager[None]] = nullcontext
    ) -> None:
        self.backbone, self._optional = backbone_of(model), optional
        layers = () if self.backbone is None else self.backbone.modules()
        norms = (layer for layer in layers if getattr(layer, "running_var", None) is not None)
        self.norm: Any = next(norms, None)
        self._images: list[torch.Tensor] = []
        self._variances: list[torch.Tensor] = []

    def start(self, patches: Patches) -> None:
        if self.backbone is not None:
            patches.wrap(self.backbone, "forward", self._see_images)
        if self.norm is not None:
            patches.wrap(self.norm, "forward", self._see_features)

    def images(self) -> list[np.ndarray]:
        return list(map(as_array, self._images))

    def gains(self) -> list[float]:
        """Return the spread of each image's features, over that which the layer has stored."""
        if len(self._variances) != len(self._images) or not self._images:
            return []
        stored = self.norm.running_var.float()
        gains = (torch.stack(self._variances).sum(1) / stored.sum()).sqrt()
        return [] if bool((stored == 1).all()) else gains.tolist()

    def _see_images(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._optional():
            self._images += pixel_grids(args, _IMAGES - len(self._images))
        return stock(*args, **kwargs)

    def _see_features(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._optional():
            count = 0 if self.norm.training else len(self._images) - len(self._variances)
            self._variances += [grid.var((1, 2)) for grid in pixel_grids(args, count)]
        return stock(*args, **kwargs)


def backbone_of(model: torch.nn.Module) -> torch.nn.Module | None:
    return next((part for name, part in model.named_modules() if name.endswith("backbone")), None)


def pixel_grids(args: Sequence[Any], count: int) -> list[torch.Tensor]:
    """Copy a grid of the pixels of a batch's first images."""
    if count <= 0 or not (args and torch.is_tensor(args[0]) and args[0].dim() == 4):
        return []
    step = max(1, max(args[0].shape[2:]) // 128)
    return list(args[0].detach()[:count, :, ::step, ::step].to(torch.float32, copy=True))


class _Seen(BaseException):
    """Ends a forward pass once the watch has what it needs."""


def check_input_scale(rehearsal: Rehearsal, split: str) -> Iterator[Finding]:
    found = pipelines.drawn(rehearsal, split)

    def end(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        raise _Seen

    with sandbox(rehearsal.adapter(), None) as adapter, torch.no_grad():
        adapter.training, watch = split == "train", InputWatch(adapter.model)
        if watch.backbone is None:
            raise Skipped("the model has no backbone")
        adapter.model.train(adapter.training)
        for item in found.draws[:_IMAGES]:
            batch = rehearsal.setup.collate(rehearsal.config, split, [copy.deepcopy(item.sample)])
            with Patches() as patches, suppress(_Seen, Exception):
                patches.wrap(watch.backbone if watch.norm is None else watch.norm, "forward", end)
                watch.start(patches)
                (adapter.losses if adapter.training else adapter.predict)(batch)
        gains = watch.gains()
    images, files = watch.images(), Pixels.of(found.files) if found.files else None
    if not images:
        raise Skipped("no image reaches the backbone")
    rehearsal.steps.append(f"In {split}, the network gets {Pixels.of(images)}.")
    gains = gains or [max(1, image.std()) for image in images if _from_torchvision(rehearsal)]
    keys = [key for key, _ in rehearsal.splits.values()]
    yield from check_scale(images, gains, files, rehearsal.config, keys)


def check_splits_agree(rehearsal: Rehearsal, split: str) -> Iterator[Finding]:
    """Compare a split with training: the same colours must come out the same, and objects alike."""
    train, other = (pipelines.drawn(rehearsal, name) for name in ("train", split))
    mismatch = _compare_loading(train, other) or _compare_colours(rehearsal, split)
    if mismatch:
        changes = as_in_training(rehearsal, split)
        has_norm = {"Normalize" in _steps(rehearsal, name) for name in ("train", split)}
        yield problem(
            # An augmentation such as Equalize does more to a painted image than to a photograph.
            Severity.ERROR if changes or len(has_norm) > 1 else Severity.WARNING,
            Code.INPUT_MISMATCH,
            f"the same image reaches the network with other values in {split} than in training",
            mismatch,
            f"They differ in {listing(changes)}." * bool(changes),
            fix="Load and normalise alike in every pipeline.",
            fixes=[Fix(changes=changes), *_missing_steps(rehearsal, split)],
            splits=(split,),
        )
    sizes = box_sizes([item.boxes for item in train.draws if item.boxes is not None])
    for found in check_object_scale(sizes, box_sizes(list(_scaled_boxes(rehearsal, split))), split):
        yield with_same_scale(rehearsal, found, split)


def _from_torchvision(rehearsal: Rehearsal) -> bool:
    """Its weights are for a spread of 1, whether they are at hand or not."""
    backbone = rehearsal.model.get("backbone") or {}
    named = f"{backbone.get('init_cfg')} {rehearsal.model.get('pretrained')}"
    is_used = "torchvision://" in named and not rehearsal.setup.starting_weights(rehearsal.config)
    return bool(is_used and backbone.get("norm_eval", True))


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


def _compare_colours(rehearsal: Rehearsal, split: str) -> str:
    """Random colour changes give training a range. The other split must lie within it."""
    has_mixup = any("mixup" in name.lower() for name in pipelines.drawn(rehearsal, "train").effects)
    train = _colours(pipelines.painted(rehearsal, "train", annotated_boxes, not has_mixup))
    other = _colours(pipelines.painted(rehearsal, split, corner_marks))
    if len(train) < 2 or not len(other) or train.shape[1:] != other.shape[1:]:
        return ""
    loaders = [pipelines.drawn(rehearsal, name).loader for name in ("train", split)]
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


def _steps(rehearsal: Rehearsal, split: str) -> dict[str, tuple[str, dict[str, Any]]]:
    key = rehearsal.key_of(split)
    nodes = walk(value_at(rehearsal.config, key), key)
    return {type_name(node): (path, node) for path, node in nodes if path.endswith("]")}


def as_in_training(rehearsal: Rehearsal, split: str) -> dict[str, Any]:
    train, changes = _steps(rehearsal, "train"), {}
    for name, (path, node) in _steps(rehearsal, split).items():
        if name in train and name.startswith(("Normalize", "LoadImage")):
            pairs = ((key, train[name][1].get(key, ABSENT)) for key in {**node, **train[name][1]})
            keys = {
                k: v for k, v in pairs if k != "to_float32" and not same(v, node.get(k, ABSENT))
            }
            changes.update({f"{path}.{key}": value for key, value in keys.items()})
    return changes


def _missing_steps(rehearsal: Rehearsal, split: str) -> Iterator[Fix]:
    """A transform that only one of the two has."""
    train, other = _steps(rehearsal, "train"), _steps(rehearsal, split)
    effects = {
        **pipelines.drawn(rehearsal, "train").effects,
        **pipelines.drawn(rehearsal, split).effects,
    }
    names = [
        name for name, effect in effects.items() if effect.changes_image and not effect.moves_boxes
    ]
    for name in sorted(names, key=lambda name: "Normalize" not in name):
        if name == "Normalize" and name not in train and "DefaultFormatBundle" in train:
            holder, steps, last = pipelines.without_step(rehearsal, train["DefaultFormatBundle"][0])
            index = next(n for n, step in enumerate(steps) if type_name(step) in ("Pad", "Collect"))
            steps = [*steps[:index], other[name][1], *steps[index:-1], last, steps[-1]]
            yield Fix("The training pipeline has no Normalize.", {holder: steps})
        elif name in other and name not in train:
            holder, steps, _ = pipelines.without_step(rehearsal, other[name][0])
            yield Fix(f"Only the {split} pipeline has {name}.", {holder: steps})
        elif name in train and name not in other and "Resize" in other:
            holder, steps, resize = pipelines.without_step(rehearsal, other["Resize"][0])
            index = int(other["Resize"][0][:-1].rpartition("[")[2])
            steps[index:index] = resize, train[name][1]
            yield Fix(f"Only the training pipeline has {name}.", {holder: steps})


def _scaled_boxes(rehearsal: Rehearsal, split: str) -> Iterator[np.ndarray]:
    dataset = pipelines.pool_of(rehearsal, split)
    for item in pipelines.drawn(rehearsal, split).draws:
        factor = rehearsal.setup.metainfo(item.sample).get("scale_factor", 1)
        with suppress(Exception):  # records of another form
            _, boxes, labels = read_record(dataset, item.index)
            yield np.array(boxes).reshape(len(labels), 4) * np.resize(np.array(factor, float), 4)


def box_sizes(boxes: Sequence[np.ndarray]) -> np.ndarray:
    """Of each image at most eight, so that no one crowd decides."""
    rows = np.concatenate([np.zeros((0, 4)), *(item[:: len(item) // 8 + 1] for item in boxes)])
    return np.sqrt((rows[:, 2:] - rows[:, :2]).clip(0).prod(1))


def with_same_scale(rehearsal: Rehearsal, found: Finding, split: str) -> Finding:
    """Give it the fix that resizes a split as training does."""
    train, own = (image_scales(rehearsal.config, rehearsal.key_of(s)) for s in ("train", split))
    usual = [max(value) if np.ndim(value) > 1 else value for value in train.values()]
    return found.with_config_fixes(
        (Fix(changes=dict.fromkeys(own, usual[-1])),) if own and usual else ()
    )
