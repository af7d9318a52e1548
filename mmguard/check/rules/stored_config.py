"""The config and the progress that a checkpoint stores, against the run that loads it."""

from __future__ import annotations

import re
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from mmguard.check.project import Project
from mmguard.check.rules.splits_agree import OTHER_SIZE, image_scales
from mmguard.config.dialects import Config, dialect_of
from mmguard.config.read import ABSENT, parse_config
from mmguard.config.tree import differences, same, type_name, value_at, walk
from mmguard.findings import Code, Finding, Fix, Severity, counted, listing
from mmguard.integrations.mmdet.framework import Weights
from mmguard.report.problems import examples, problem

_INPUT = re.compile(r"\.(mean|std|bgr_to_rgb|rgb_to_bgr|to_rgb|color_type|channel_order)$")
# What changes the meaning of the same weights. A change of their shapes is found on loading.
_MEANING = re.compile(
    r"_generator\.(scales|ratios|strides|base_sizes|octave_base_scale|min_sizes|max_sizes|offset)|"
    r"coder\.target_(means|stds)|\.(featmap_)?strides$|\.(norm_on_bbox|use_sigmoid|exp_on_reg)$|"
    r"backbone\.(style|dilations)$|act_cfg$"
)
_DEFAULTS = dict(bgr_to_rgb=False, rgb_to_bgr=False, color_type="color", to_rgb=True)


def check_stored(
    project: Project, weights: Weights, content: Mapping[str, Any], split: str
) -> Iterator[Finding]:
    """For weights that are used as they are, on ``split``."""
    meta = content.get("meta") or {}
    text = meta.get("cfg") or meta.get("config")
    stored = parse_config(text) if isinstance(text, str) else {}
    if stored and project.model_config:
        yield from _check_settings(weights, stored, project.config, project.key_of(split))
    if split == "train":
        yield from _check_resume(project, weights, content, stored)
    else:
        yield from _check_scale(weights, stored, project.config, project.key_of(split))
        yield from _check_classes(weights, meta, project.listed_classes(split))


def _check_settings(
    weights: Weights, stored: Mapping[str, Any], config: Mapping[str, Any], dataset: str
) -> Iterator[Finding]:
    """``dataset`` is the key path of the one in use."""
    before = {
        path: value_at(stored, path)
        for path in differences(stored.get("model"), config.get("model"), "model")
        if _INPUT.search(path) or _MEANING.search(path)
    }
    trained_on = dialect_of(stored).datasets(stored).get("train")
    steps = {type_name(node): node for _, node in walk(trained_on)}
    for path, node in walk(value_at(config, dataset), dataset):
        old = steps.get(type_name(node))
        if old and re.match("Normalize|LoadImage", type_name(node)):
            keys = (f"{path}.{key}" for key in {**node, **old})
            before.update({k: old.get(k.split(".")[-1], ABSENT) for k in keys if _INPUT.search(k)})

    def effective(path: str, value: Any) -> Any:
        return _DEFAULTS.get(path.split(".")[-1], value) if value is ABSENT else value

    pairs = {p: (effective(p, old), effective(p, value_at(config, p))) for p, old in before.items()}
    pairs = {path: pair for path, pair in pairs.items() if not same(*pair)}
    pairs = {p: pair for p, pair in pairs.items() if _INPUT.search(p) or ABSENT not in pair}
    if pairs:
        texts = (f"{path} is {new!r}, but was {old!r}." for path, (old, new) in pairs.items())
        yield problem(
            Severity.ERROR if any(map(_is_large, pairs.values())) else Severity.NOTE,
            Code.CHECKPOINT_CONFIG,
            f"{weights.file} was trained with {counted(len(pairs), 'different setting')}",
            *examples(texts, len(pairs)),
            "The weights load, but their inputs or outputs now mean something else.",
            fix="Use the values that the checkpoint was trained with.",
            fixes=[Fix(changes={path: old for path, (old, _) in pairs.items()})],
            count=len(pairs),
            settings=tuple(pairs),
        )


def _check_scale(
    weights: Weights, stored: Mapping[str, Any], config: Mapping[str, Any], dataset: str
) -> Iterator[Finding]:
    """Compare an evaluated dataset's Resize with the one that the weights were validated with."""
    before, now = (
        image_scales(stored, dataset.replace("test", "val", 1)),
        image_scales(config, dataset),
    )
    if len(before) == len(now) == 1:
        (old,), ((path, new),) = before.values(), now.items()
        ratio = float(np.max(new) / np.max(old))
        if not 1 / OTHER_SIZE < ratio < OTHER_SIZE:
            yield problem(
                Severity.WARNING,
                Code.OBJECT_SCALE,
                f"images are resized {ratio:.2g} times as large as for {weights.file}",
                f"{path} is {new!r}, but was {old!r}.",
                fix="Use that scale, unless the objects of these images have a different size.",
                fixes=[Fix(changes={path: old})],
                settings=(path,),
            )


def _check_classes(
    weights: Weights, meta: Mapping[str, Any], names: Sequence[str]
) -> Iterator[Finding]:
    stored = (meta.get("dataset_meta") or {}).get("classes") or meta.get("CLASSES") or ()
    if tuple(stored) != tuple(names) and sorted(map(str, stored)) == sorted(names):
        yield problem(
            Severity.WARNING,
            Code.CHECKPOINT_CONFIG,
            f"{weights.file} was trained with the classes in a different order",
            f"It has {listing(stored, 6)}; the dataset has {listing(names, 6)}.",
            fix="Give the dataset the checkpoint's order. In a COCO file, that is the order of "
            "'categories'.",
        )


def _check_resume(
    project: Project, weights: Weights, content: Mapping[str, Any], stored: Config
) -> Iterator[Finding]:
    length = project.run_length()
    if not length:
        return
    (unit, end), schedule = length, project.dialect.schedule(project.config)
    done, noun = (content.get("meta") or {}).get(unit), "epoch" if unit == "epoch" else "iteration"
    # On 2.x the stored config is from before auto_scale_lr, like the present one.
    old_lr, lr = value_at(stored, f"{schedule.setting}.lr"), schedule.optimizer.get("lr")
    severity, advice = Severity.ERROR, "To fine-tune from it, use load_from without resuming."
    if not isinstance(done, int):
        subject, effect = f"{weights.file} cannot be resumed", f"It stores no {noun}."
    elif done >= end:
        subject = f"nothing is left to train after resuming {weights.file}"
        effect = f"It was saved at {noun} {done:,}, and the run ends at {end:,}."
        advice += f" To train longer, raise max_{unit}s."
    elif "optimizer" in content and old_lr is not ABSENT and lr not in (None, old_lr):
        severity, subject = (
            Severity.WARNING,
            f"{schedule.setting}.lr={lr:g} has no effect after a resume",
        )
        effect = f"The optimizer is restored from {weights.file}, with lr={old_lr:g}."
        advice = "To use the new rate, use load_from without resuming. The schedule then restarts."
    else:
        return
    fine_tune = Fix(changes=dict([("load_from", weights.file), project.dialect.no_resume]))
    yield problem(
        severity,
        Code.RESUME,
        subject,
        effect,
        fix=advice,
        fixes=[fine_tune],
        settings=(weights.setting,),
    )


def _is_large(pair: tuple[Any, Any]) -> bool:
    """Numbers that were only rounded in another way do no harm."""
    old, new = pair
    try:
        return len(old) != len(new) or any(abs(a - b) > 0.05 * abs(a) for a, b in zip(old, new))
    except TypeError:
        return True
