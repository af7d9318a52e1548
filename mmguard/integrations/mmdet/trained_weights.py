"""Load a checkpoint as validation had it, or refuse it."""

from __future__ import annotations

import re
from importlib import import_module
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import torch

from mmguard.config.dialects import Config
from mmguard.config.read import parse_config
from mmguard.config.tree import differences, type_name
from mmguard.diagnosis.incident import load
from mmguard.diagnosis.nonfinite import nonfinite_names
from mmguard.findings import GuardError, listing
from mmguard.integrations.mmdet.framework import Framework
from mmguard.training.weight_loading import LoadTracker

_PREDICTS = re.compile("backbone|neck|head|encoder|decoder")
_NO_EFFECT = re.compile(r"train_cfg|init_cfg|pretrained|loss_\w+\.loss_weight")
_NORMAL_PRIORITY = 50


def load_trained(
    framework: Framework, config: Config, model: torch.nn.Module, file: Path, names: Sequence[str]
) -> list[str]:
    """Return what the user should know. ``names`` is the class list, if labels follow its order."""
    content = load(file)
    stored = content.get("state_dict", content) if isinstance(content, dict) else None
    if not (isinstance(stored, dict) and any(map(torch.is_tensor, stored.values()))):
        raise GuardError(f"{file} holds no weights of MMDetection: it has no 'state_dict'")
    if _has_ema_aside(config, file):
        stored.update(
            {
                key: stored.get(f"ema_{key.replace('.', '_')}", value)
                for key, value in stored.items()
            }
        )
    tracker, masks = LoadTracker(model), nonfinite_names(model.state_dict().items())
    tracker.expect(stored)
    framework.load_weights(model, content)
    misfit = next(_misfits(tracker, model, stored), None)
    if misfit:
        raise GuardError(
            f"{file} does not fit the config's model\n{misfit}\n"
            "Give the config that it was trained with."
        )
    spoiled = [name for name in nonfinite_names(model.state_dict().items()) if name not in masks]
    if spoiled:
        raise GuardError(
            f"{file} has NaN or infinity in {listing(spoiled, 1)}\n"
            "Use an earlier checkpoint. Training had diverged before this one."
        )
    notes = list(_changes(content.get("meta") or {}, config, file, names))
    if tracker.missing():
        notes.append(f"{file.name} lacks {listing(tracker.missing(), 3)}, which stay untrained.")
    return notes


def _has_ema_aside(config: Config, file: Path) -> bool:
    """On 2.x, an EMA hook that comes after the checkpoint's has not yet swapped its weights in."""
    hooks = [hook for hook in config.get("custom_hooks") or () if "EMA" in type_name(hook)]
    if not (hooks and file.resolve().name.startswith("epoch_")):
        return False
    if import_module("mmdet.version").version_info < (2, 16):  # which validates before it too
        return False
    priority = hooks[0].get("priority", _NORMAL_PRIORITY)
    if isinstance(priority, str):
        return not re.search("HIGH|ABOVE", priority.upper())
    return bool(priority >= _NORMAL_PRIORITY)


def _misfits(
    tracker: LoadTracker, model: torch.nn.Module, stored: Mapping[str, Any]
) -> Iterator[str]:
    for name, (given, needed) in tracker.wrong_shapes().items():
        cause = " The usual cause is another num_classes." if "cls" in name else ""
        yield f"{name} has the shape {tuple(given)}, but the model needs {tuple(needed)}.{cause}"
    # Published checkpoints leave out some parts that only training uses.
    missing = list(tracker.missing())
    if any(map(_PREDICTS.search, missing)) or len(missing) > tracker.total / 2:
        yield f"It lacks {len(missing):,} of {tracker.total:,} tensors, first {missing[0]}."
    own = set(model.state_dict())
    kinds = {re.sub(r"\d+", "", name) for name in own}
    for name in (re.sub(r"^module\.", "", key) for key in stored):
        if name not in own and re.sub(r"\d+", "", name) in kinds:
            yield f"It has more layers than the model, such as {name}."


def _changes(
    meta: Mapping[str, Any], config: Config, file: Path, names: Sequence[str]
) -> Iterator[str]:
    trained = list((meta.get("dataset_meta") or {}).get("classes") or meta.get("CLASSES") or ())
    if trained != list(names) and sorted(map(str, trained)) == sorted(names):
        raise GuardError(
            f"{file} was trained with the classes in another order\n"
            f"Give the datasets its order: {listing(trained, 8)}. They have {listing(names, 8)}."
        )
    text = meta.get("cfg") or meta.get("config")
    before = parse_config(text).get("model") if isinstance(text, str) else None
    paths = differences(before, config["model"], "model") if before else ()
    changed = [path for path in paths if not _NO_EFFECT.search(path)]
    if changed:
        yield f"{file.name} was trained with other values of {listing(changed)}."
