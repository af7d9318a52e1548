"""The config and the progress that a checkpoint stores, against the run that loads it."""

from __future__ import annotations

import re
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from mmguard.check.rules.inputs import OTHER_SIZE, image_scales
from mmguard.check.rules.weights import Weights
from mmguard.config.read import ABSENT, parse_config
from mmguard.config.tree import differences, entries, same, type_name, value_at, walk
from mmguard.findings import Code, Finding, Fix, Severity, counted, listing
from mmguard.report.problems import examples, problem

_INPUT = re.compile(r"\.(mean|std|bgr_to_rgb|rgb_to_bgr|to_rgb|color_type|channel_order)$")
# What changes the meaning of the same weights. A change of their shapes is found on loading.
_MEANING = re.compile(
    r"_generator\.(scales|ratios|strides|base_sizes|octave_base_scale|min_sizes|max_sizes|offset)|"
    r"coder\.target_(means|stds)|\.(featmap_)?strides$|\.(norm_on_bbox|use_sigmoid|exp_on_reg)$|"
    r"backbone\.(style|dilations)$|act_cfg$"
)
_DEFAULTS = dict(bgr_to_rgb=False, rgb_to_bgr=False, color_type="color", to_rgb=True)


def stored_config(content: Mapping[str, Any]) -> dict[str, Any]:
    meta = content.get("meta") or {}
    text = meta.get("cfg") or meta.get("config")
    return parse_config(text) if isinstance(text, str) else {}


def check_stored_config(
    weights: Weights, stored: Mapping[str, Any], config: Mapping[str, Any], dataset: str
) -> Iterator[Finding]:
    """For weights that are used as they are. ``dataset`` is the key path of the one in use."""
    before = {
        path: value_at(stored, path)
        for path in differences(stored.get("model"), config.get("model"), "model")
        if _INPUT.search(path) or _MEANING.search(path)
    }
    trained_on = value_at(stored, "train_dataloader.dataset")
    trained_on = value_at(stored, "data.train") if trained_on is ABSENT else trained_on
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
            f"{weights.file} was trained with {counted(len(pairs), 'other setting')}",
            *examples(texts, len(pairs)),
            "The weights load, but what they get or give has another meaning.",
            fix="Use the values of the config that the checkpoint stores.",
            fixes=[Fix(changes={path: old for path, (old, _) in pairs.items()})],
            count=len(pairs),
            settings=tuple(pairs),
        )


def check_stored_scale(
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
                fix="Use that scale, unless the objects of these images are of another size.",
                fixes=[Fix(changes={path: old})],
                settings=(path,),
            )


def check_stored_classes(
    weights: Weights, content: Mapping[str, Any], names: Sequence[str]
) -> Iterator[Finding]:
    meta = content.get("meta") or {}
    stored = (meta.get("dataset_meta") or {}).get("classes") or meta.get("CLASSES") or ()
    if tuple(stored) != tuple(names) and sorted(map(str, stored)) == sorted(names):
        yield problem(
            Severity.WARNING,
            Code.CHECKPOINT_CONFIG,
            f"{weights.file} was trained with the classes in another order",
            f"It has {listing(stored, 6)}; the dataset has {listing(names, 6)}.",
            fix="Give the dataset the checkpoint's order. In a COCO file, that is the order of "
            "'categories'.",
        )


def check_resume(
    weights: Weights,
    content: Mapping[str, Any],
    length: tuple[str, int],
    optimizer: tuple[str, Any],
    fine_tune: Fix,
) -> Iterator[Finding]:
    """``length`` is "epoch" or "iter" with the run's end. ``optimizer`` follows its key path."""
    (unit, end), meta = length, content.get("meta") or {}
    done, noun = meta.get(unit), "epoch" if unit == "epoch" else "iteration"
    advice = "To fine-tune from it, use load_from alone."

    def found(severity: Severity, subject: str, effect: str, fix: str = advice) -> Finding:
        settings = (weights.setting,)
        return problem(
            severity, Code.RESUME, subject, effect, fix=fix, fixes=[fine_tune], settings=settings
        )

    if not isinstance(done, int):
        yield found(Severity.ERROR, f"{weights.file} cannot be resumed", f"It stores no {noun}.")
    elif done >= end:
        yield found(
            Severity.ERROR,
            f"nothing is left to train after resuming {weights.file}",
            f"It is of {noun} {done:,}, and the run ends at {end:,}: 0 iterations, and no error.",
            f"{advice} To train on, raise max_{unit}s.",
        )
    elif "optimizer" in content:
        key, settings = optimizer
        old = {k: v for _, k, v in entries(value_at(stored_config(content), key)) if k == "lr"}
        # On 2.x the stored config is from before auto_scale_lr, like the present one.
        if old and settings.get("lr") not in (None, old["lr"]):
            yield found(
                Severity.WARNING,
                f"{key}.lr={settings['lr']:g} has no effect after a resume",
                f"The optimizer is restored from {weights.file}, with lr={old['lr']:g}.",
                "To train at the new rate, use load_from alone. The schedule then starts again.",
            )


def _is_large(pair: tuple[Any, Any]) -> bool:
    """Numbers that were only rounded in another way do no harm."""
    old, new = pair
    try:
        return len(old) != len(new) or any(abs(a - b) > 0.05 * abs(a) for a, b in zip(old, new))
    except TypeError:
        return True
