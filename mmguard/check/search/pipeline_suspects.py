"""Changes to a pipeline or a metric that may end an error."""

from __future__ import annotations

import re
from typing import Any, Iterable, Iterator, Mapping, Sequence

from mmguard.check.search.clues import Clues
from mmguard.config.tree import entries, type_name, value_at
from mmguard.findings import Fix

_META_KEYS = "img_id", "img_path", "ori_shape", "img_shape", "scale_factor"
_SET_BY = dict(flip=dict(type="RandomFlip", flip_ratio=0.0))
_METRICS = "bbox", "mAP"
_FIELDS = dict(
    with_mask="gt_masks", with_seg="gt_semantic_seg", with_bbox="gt_bboxes", with_label="gt_labels"
)


def missing_fields(clues: Clues) -> Iterator[Fix]:
    """Something that the model or the metric needs, and that the pipeline does not hand on."""
    for path, steps in _pipelines(clues):
        kinds = [type_name(step) for step in steps]
        loaders = [index for index, kind in enumerate(kinds) if "Annotations" in kind][:1]
        for index, (flag, field) in ((i, pair) for i in loaders for pair in _FIELDS.items()):
            changes: dict[str, Any] = (
                {} if steps[index].get(flag) else {f"{path}[{index}].{flag}": True}
            )
            keys = steps[-1].get("keys", [field])
            if field not in keys:
                changes[f"{path}[{len(steps) - 1}].keys"] = [*keys, field]
            if flag[5:8] in clues.text.lower():
                yield Fix(f"The pipeline does not load or keep {field}: set {flag}=True.", changes)
        if not loaders and "Pack" in kinds[-1]:
            loaded = [*steps[:-1], dict(type="LoadAnnotations", with_bbox=True), steps[-1]]
            yield Fix("The pipeline does not load the annotations.", {path: loaded})
        if "scale_factor" in clues.text and "Pack" in kinds[-1]:
            resized = [steps[0], dict(type="Resize", scale_factor=1.0, keep_ratio=True), *steps[1:]]
            yield Fix("The head needs the scale_factor that a Resize sets.", {path: resized})
        unset = re.search(r"Collect raised KeyError: '(\w+)'", clues.text)
        if unset and unset[1] in _SET_BY:
            step = _SET_BY[unset[1]]
            advice = (
                f"Collect needs {unset[1]!r}, which {step['type']} sets even if it does nothing."
            )
            yield Fix(advice, {path: [*steps[:-2], step, *steps[-2:]]})
        keys = steps[-1].get("meta_keys")
        wanted = (*re.findall(r"'(\w+)'", clues.text), *_META_KEYS, "instances")
        for key in dict.fromkeys(wanted):
            if (
                ("Pack" in kinds[-1] or keys)
                and clues.mentions(key)
                and key not in (keys or _META_KEYS)
            ):
                changes = {f"{path}[{len(steps) - 1}].meta_keys": (*(keys or _META_KEYS), key)}
                yield Fix(f"{kinds[-1]} does not pass {key} on to the model.", changes)


def unwrapped_mixing(clues: Clues) -> Iterator[Fix]:
    for path, steps in _pipelines(clues):
        holder = path.rpartition(".")[0]
        dataset = value_at(clues.config, holder)
        first = next((index for index, step in enumerate(steps) if clues.mixes(step)), None)
        if first is not None and type_name(dataset) != "MultiImageMixDataset":
            loading = [step for step in steps if type_name(step).startswith("Load")]
            wrapper: dict[str, Any] = dict(
                type="MultiImageMixDataset", dataset=dict(dataset, pipeline=loading)
            )
            wrapper["pipeline"] = [step for step in steps if step not in loading]
            advice = f"{type_name(steps[first])} gets its other images from a MultiImageMixDataset."
            yield Fix(f"{advice} Wrap the dataset in one.", {holder: wrapper})


def wrong_evaluation(clues: Clues) -> Iterator[Fix]:
    for path, key, value in clues.settings():
        if key == "metric" and not path.startswith("model"):
            names = [value] if isinstance(value, str) else list(value or ())
            for name in names:
                rest = [other for other in names if other != name]
                if rest:
                    yield Fix(f"The model or the data cannot be scored by {name!r}.", {path: rest})
            for name in _METRICS:
                yield Fix(f"Use the metric {name!r}.", {path: name})
    if "train" in clues.dataset:
        return
    for path, steps in _pipelines(clues):
        for other in clues.others:
            pipeline = value_at(clues.config, f"{other}.pipeline")
            if "train" not in other and isinstance(pipeline, list):
                yield Fix(f"Evaluate with the test pipeline, as {other} does.", {path: pipeline})
        wrapped = _as_test_pipeline(steps)
        yield Fix("Evaluate with a test pipeline.", {path: wrapped} if wrapped else {})


def _as_test_pipeline(steps: Sequence[Mapping[str, Any]]) -> list[Any]:
    """Turn a training pipeline of 2.x into the form that its evaluation needs."""
    by_kind = {type_name(step): step for step in steps}
    scale = by_kind.get("Resize", {}).get("img_scale")
    if "Collect" not in by_kind or not scale:
        return []
    inner: list[Any] = [dict(type="Resize", keep_ratio=by_kind["Resize"].get("keep_ratio", True))]
    inner += [dict(type="RandomFlip"), *(by_kind[k] for k in ("Normalize", "Pad") if k in by_kind)]
    inner += [dict(type="DefaultFormatBundle"), dict(type="Collect", keys=["img"])]
    scale = max(scale) if isinstance(scale, list) else scale
    return [steps[0], dict(type="MultiScaleFlipAug", img_scale=scale, flip=False, transforms=inner)]


def each_transform(clues: Clues) -> Iterator[Fix]:
    for path, steps in _pipelines(clues):
        order: Iterable[int] = range(1, len(steps) - 1)
        for index in sorted(order, key=lambda index: not clues.mentions(type_name(steps[index]))):
            kind, rest = type_name(steps[index]), [*steps[:index], *steps[index + 1 :]]
            if kind.startswith("Load"):
                moved = [rest[0], steps[index], *rest[1:]]
                yield Fix(f"{kind} must come before the transforms that need it.", {path: moved})
            elif kind != "Collect":
                yield Fix(f"The cause is {kind}: change it or remove it.", {path: rest})


def steps_taken_back(path: str, old: Sequence[Any], new: Sequence[Any]) -> Iterator[Fix]:
    """Put back each transform that the user has left out, and leave out each that they added."""
    before, now = ([type_name(step) for step in steps] for steps in (old, new))
    for index, kind in enumerate(before):
        if kind not in now:
            place = next((now.index(k) + 1 for k in reversed(before[:index]) if k in now), 0)
            steps = [*new[:place], old[index], *new[place:]]
            yield Fix(f"The cause is that {path} lacks the base's {kind}.", {path: steps})
    for index, kind in enumerate(now):
        if kind not in before:
            steps = [*new[:index], *new[index + 1 :]]
            yield Fix(f"The cause is the {kind} that you added to {path}.", {path: steps})


def is_steps(value: Any) -> bool:
    is_list = isinstance(value, (list, tuple)) and len(value) > 0
    return is_list and all(isinstance(step, dict) for step in value)


def _pipelines(clues: Clues) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    for path, key, steps in entries(value_at(clues.config, clues.dataset), clues.dataset):
        if key == "pipeline" and is_steps(steps):
            yield path, list(steps)
