"""Which weights arrive: by each ``init_cfg``, by ``load_from``, by a resume, and for a test."""

from __future__ import annotations

import io
import os
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any, Iterator, Mapping, NoReturn

import torch

from mmguard.check.project import Rehearsal, Skipped
from mmguard.check.rules import stored_config
from mmguard.check.rules import weights as rules
from mmguard.check.rules.weights import Weights
from mmguard.config.tree import keys_of, walk
from mmguard.diagnosis.incident import load
from mmguard.findings import Code, Finding, Fix, GuardError, Severity, one_line, quote
from mmguard.integrations.mmdet import sources
from mmguard.integrations.mmdet.classes import class_names
from mmguard.patches import Patches
from mmguard.report.problems import problem
from mmguard.training.buffers import Buffers
from mmguard.training.weight_loading import LoadTracker

_OF_TORCH = ".pth", ".pt", ".ckpt", ".tar", ".bin"  # for any other, a backbone has a reader
_DOWNLOADS = "http://", "https://", "torchvision://", "open-mmlab://", "openmmlab://", "mmcls://"


def without_downloads() -> Patches:
    def refuse(url: str, *args: Any, **kwargs: Any) -> NoReturn:
        raise Skipped(f"it would download {url}")

    return Patches().set(torch.hub, "download_url_to_file", refuse)


def check_weights(rehearsal: Rehearsal) -> Iterator[Finding]:
    """Load them in the run's order, so that the other experiments have the run's weights."""
    start = rehearsal.setup.starting_weights(rehearsal.config)
    if start and "train" not in rehearsal.splits:
        start = start._replace(exact=True)
    tested = Weights(rehearsal.checkpoint, "--checkpoint", True) if rehearsal.checkpoint else None
    inits = [] if tested else list(configured_inits(rehearsal.model))
    is_replaced = bool(start)
    for weights in filter(None, (*inits, start, tested)):
        try:
            content = read(rehearsal, weights)
        except Skipped:
            rehearsal.steps.append(f"Not checked: {weights.setting}, which would be a download.")
            continue
        except GuardError as error:
            fix = f"Give {weights.setting} a checkpoint. If this is one, copy it again."
            where: Any = dict(files=(weights.file,), settings=(weights.setting,))
            yield problem(Severity.ERROR, Code.FILE_UNREADABLE, str(error), fix=fix, **where)
            continue
        if not (weights.is_init and is_replaced):
            yield from _load(rehearsal, weights, content)


def configured_inits(model: Mapping[str, Any]) -> Iterator[Weights]:
    for path, node in walk(model, "model"):
        part = ".".join(map(str, keys_of(path)[1:]))
        if str(node.get("pretrained")).endswith(_OF_TORCH) or "://" in str(node.get("pretrained")):
            target = f"{part}.backbone".lstrip(".") if "backbone" in node else part
            yield Weights(node["pretrained"], f"{path}.pretrained", False, target)
        for key, start in walk(node.get("init_cfg"), f"{path}.init_cfg"):
            file = start.get("checkpoint")
            if isinstance(file, str) and (file.endswith(_OF_TORCH) or not os.path.exists(file)):
                yield Weights(file, key, False, part, start.get("prefix") or "")


def read(rehearsal: Rehearsal, weights: Weights) -> Mapping[str, Any]:
    """Raises ``Skipped`` for a file that has not been downloaded yet."""
    file = weights.file
    if "://" in file:
        cache = os.path.join(torch.hub.get_dir(), "checkpoints")  # which a loader would make
        if not (file.startswith(_DOWNLOADS) and os.path.isdir(cache)):
            raise Skipped("it is not on this machine")
        try:
            with without_downloads(), redirect_stderr(io.StringIO()):
                content = rehearsal.setup.read_cached(file)
        except Exception as error:
            raise Skipped(quote(error)) from error
    else:
        try:
            content = load(Path(file).expanduser())
        except GuardError as error:
            raise GuardError(
                one_line(error) if os.path.exists(file) else f"{file} is missing"
            ) from error
    if not (isinstance(content, dict) and isinstance(content.get("state_dict", content), dict)):
        raise GuardError(f"{file} holds no dict of weights")
    return content


def judge_start(
    rehearsal: Rehearsal, weights: Weights, content: Mapping[str, Any], unloaded: Any = None
) -> Iterator[Finding]:
    """For weights that are in the model by now. ``unloaded`` is given if the loading was seen."""
    module = dict(rehearsal.adapter().model.named_modules()).get(weights.part)
    if module is None:
        return
    own = rules.weights_of(module)
    filled = set(own) - set(unloaded or ())
    if unloaded is None:
        filled = rules.fitting(own, rules.tensors_of(content, weights.prefix))
        if _renames(module, weights) and rules.arrived(own, content) > max(
            0.5, len(filled) / len(own)
        ):
            rehearsal.steps.append(f"Loaded {weights.file} into {weights.part or 'the model'}.")
            return
    what = f"{len(filled)} of {len(own)}" if weights.part else rules.by_part(own, filled)
    rehearsal.steps.append(
        f"Loaded {weights.file} into {weights.part or 'the model'}: {what} tensors."
    )
    yield from rules.check_start(weights, module, content, filled)


def judge_stored(
    rehearsal: Rehearsal, weights: Weights, content: Mapping[str, Any], split: str
) -> Iterator[Finding]:
    """For weights that are used as they are, on ``split``."""
    setup, config = rehearsal.setup, rehearsal.config
    stored = stored_config.stored_config(content)
    if stored and rehearsal.model:
        yield from stored_config.check_stored_config(
            weights, stored, config, rehearsal.key_of(split)
        )
    if split != "train":
        yield from stored_config.check_stored_scale(
            weights, stored, config, rehearsal.key_of(split)
        )
        yield from stored_config.check_stored_classes(weights, content, _classes(rehearsal, split))
        return
    length, schedule = (
        rehearsal.once("length", lambda: setup.run_length(config)),
        setup.dialect.schedule(config),
    )
    if length:
        optimizer = schedule.setting, schedule.optimizer
        yield from stored_config.check_resume(
            weights,
            content,
            length,
            optimizer,
            Fix(changes=dict([("load_from", weights.file), setup.dialect.no_resume])),
        )


def _classes(rehearsal: Rehearsal, split: str) -> tuple[str, ...]:
    if rehearsal.is_live:
        return class_names(rehearsal.dataset(split))
    for path, settings in sources.leaves(rehearsal.splits[split][1], split):
        kind = rehearsal.setup.dataset_class(settings)
        return tuple(rehearsal.setup.describe(split, path, kind, settings).names)
    return ()


def _load(rehearsal: Rehearsal, weights: Weights, content: Mapping[str, Any]) -> Iterator[Finding]:
    try:
        model = rehearsal.adapter().model
    except Skipped:
        model = None
    spoiled = rules.check_values(weights.file, content, Buffers(model).unbounded if model else ())
    yield from spoiled
    if weights.exact:
        splits = list(rehearsal.splits)
        split = splits[-1] if weights.setting == "--checkpoint" else splits[0]
        yield from judge_stored(rehearsal, weights, content, split)
    if model is None or spoiled:
        return
    if rehearsal.original:  # a trial must leave the weights of a shared model as they are
        model = rehearsal.own_adapter().model
    try:
        watch = _put(rehearsal, model, weights, content)
    except Exception as error:
        subject = f"{weights.file} does not load"
        found = problem(Severity.ERROR, Code.CHECKPOINT_MISMATCH, subject, quote(error))
        advice = next(judge_start(rehearsal, weights, content), found) if weights.is_init else found
        yield replace(advice, severity=Severity.ERROR, details=found.details, subject=subject)
        return
    if watch is None:
        yield from judge_start(rehearsal, weights, content)
        return
    shapes, missing, own = watch.wrong_shapes(), list(watch.missing()), rules.weights_of(model)
    if weights.exact:
        rehearsal.steps.append(f"Loaded {weights.file} into the model.")
        yield from rules.check_exact(weights, shapes, missing, len(own))
    else:
        yield from judge_start(rehearsal, weights, content, {*shapes, *missing})


def _put(
    rehearsal: Rehearsal, model: Any, weights: Weights, content: Mapping[str, Any]
) -> LoadTracker | None:
    """Load by the code that the run will use."""
    if not weights.is_init:
        watch = LoadTracker(model)
        watch.expect(content.get("state_dict", content))
        rehearsal.setup.load_weights(model, content)
        return watch
    module = dict(model.named_modules()).get(weights.part)
    if hasattr(module, "init_cfg"):
        prefix = dict(prefix=weights.prefix) if weights.prefix else {}
        start = rehearsal.setup.as_settings(
            dict(type="Pretrained", checkpoint=weights.file, **prefix)
        )
        with without_downloads() as patches:
            patches.set(module, "init_cfg", start).set(module, "_is_init", False)
            module.init_weights()  # type: ignore[union-attr]
    return None


def _renames(module: torch.nn.Module, weights: Weights) -> bool:
    """Return whether the module may load a tensor that has another name in the file."""
    if weights.is_init:
        return "BaseModule" not in getattr(module.init_weights, "__qualname__", "")
    parts = [module, *(m for name, m in module.named_modules() if name.endswith("backbone"))]
    hooked = any(part._load_state_dict_pre_hooks for part in parts)
    stock = torch.nn.Module._load_from_state_dict
    return hooked or any(type(part)._load_from_state_dict is not stock for part in parts)
