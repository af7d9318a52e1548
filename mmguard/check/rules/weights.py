"""Which weights load: by each ``init_cfg``, by ``load_from``, by a resume, or for a test."""

from __future__ import annotations

import os
import re
from collections import Counter
from dataclasses import replace
from typing import Any, Collection, Iterable, Iterator, Mapping, Sequence

import torch

from mmguard.check.checkpoints import (
    all_tensors,
    arrived,
    by_part,
    fitting,
    read_weights,
    tensors_of,
    weights_of,
)
from mmguard.check.project import Project
from mmguard.check.rules.stored_config import check_stored
from mmguard.check.runner import Needs, check
from mmguard.diagnosis.nonfinite import check_state
from mmguard.findings import Code, Finding, Fix, GuardError, Severity, counted, listing, quote
from mmguard.integrations.mmdet.framework import Skipped, Weights, configured_inits
from mmguard.report.problems import problem
from mmguard.training import predictions
from mmguard.training.buffers import Buffers
from mmguard.training.weight_loading import LoadTracker

_NOTHING, _MOST = 0.1, 0.9  # shares of a part's tensors


@check("the model", Needs.MODEL)
def model_builds(project: Project) -> Iterable[Finding]:
    if project.builds_model:
        project.adapter()
    return ()


@check("the weights", Needs.MODEL, Code.CHECKPOINT_MISMATCH, after=[model_builds])
def weights_load(project: Project) -> Iterator[Finding]:
    """A checkpoint does not fit the model, or lacks some of its weights. MMDetection only prints a
    note, and goes on with random weights. The usual cause is a different `num_classes` than in
    training.

    For `init_cfg` and `load_from`, the message says how many tensors load, and with which `prefix`
    or setting more would load. It is an error if less than a tenth of the backbone loads, a warning
    if a part of the backbone is missing, and a note for a different head. `mmguard check` also
    compares the weights with the file, after the model's own `init_weights` or the loader. It warns
    if your own code reads a file of weights, and none of them is in the model afterwards.

    In a test, the hook stops only if a head predicts with a layer that still has its initial random
    values. Otherwise it warns.
    """
    # They are loaded in the run's order, so that the experiments have the run's weights.
    start = project.framework.starting_weights(project.config)
    if start and "train" not in project.splits:
        start = start._replace(exact=True)
    tested = Weights(project.checkpoint, "--checkpoint", True) if project.checkpoint else None
    inits = [] if tested else list(configured_inits(project.model_config))
    if inits:
        project.shares_model = False
        project.model_if_built()  # whose init_weights loads them
    is_explained = False
    readable = []
    for weights in filter(None, (*inits, start, tested)):
        try:
            readable.append((weights, read_weights(project.framework, weights)))
        except Skipped:
            project.omit(weights.setting, "it would have to be downloaded")
        except GuardError as error:
            has_own_reader = weights.is_init and not (project.init_error or weights.is_of_torch)
            if has_own_reader and os.path.exists(weights.file):
                project.omit(weights.setting, "the framework's loader was not used for it")
            else:
                is_explained |= weights.is_init
                yield _unreadable(weights, error)
    for weights, content in readable:
        # Weights that are loaded later, or into a larger part, replace those of an init_cfg.
        is_inner = any(
            weights.part.startswith(f"{o.part}.".lstrip("."))
            for o in inits
            if o.part != weights.part
        )
        if weights.is_init and project.init_error:
            if not is_explained:
                yield _fails_to_load(project, weights, content, project.init_error)
        elif not (weights.is_init and (start or is_inner)):
            yield from _load(project, weights, content)
    if not (start or tested):
        named = {os.path.basename(weights.file) for weights in inits}
        yield from (_lost(f) for f in project.lost_weights if os.path.basename(f) not in named)


def _lost(file: str) -> Finding:
    return problem(
        Severity.WARNING,
        Code.CHECKPOINT_MISMATCH,
        f"the model's code reads {file}, but no layer has those weights after init_weights",
        "With strict=False, load_state_dict skips all keys that do not match, without an error.",
        fix="Compare the file's keys with the module's: look for 'state_dict' or a prefix. If they "
        "match, an init_weights overwrites the weights, so load them at the end of it.",
        files=(file,),
    )


def _fails_to_load(
    project: Project, weights: Weights, content: Mapping[str, Any], error: Exception
) -> Finding:
    if isinstance(error, Skipped):
        raise error
    subject = "the model fails to load its pretrained weights"
    found = problem(Severity.ERROR, Code.CHECKPOINT_MISMATCH, subject, quote(error))
    module = dict(project.adapter().model.named_modules()).get(weights.part)
    if module is not None:
        filled = fitting(weights_of(module), tensors_of(content, weights.prefix))
        advice = next(_check_start(weights, module, content, filled), found)
        found = replace(advice, severity=Severity.ERROR, details=found.details, subject=subject)
    return found


def _unreadable(weights: Weights, error: GuardError) -> Finding:
    subject = str(error)
    fix = f"Set {weights.setting} to a checkpoint file. If it is one, copy it again."
    if weights.file.endswith(".safetensors") and os.path.exists(weights.file):
        subject = f"the framework's loader cannot read {weights.file}, which is no file of torch's"
        fix = "Convert it, with torch.save(safetensors.torch.load_file(FILE), 'weights.pth'), "
        fix += f"and give that file to {weights.setting}."
    elif "Weights only load failed" in subject:
        subject = f"torch.load refuses the Python objects in {weights.file}, as it does since 2.6"
        fix = "If you trust the file, set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 for the run and here."
    found = problem(Severity.ERROR, Code.FILE_UNREADABLE, subject, fix=fix)
    return found.at(files=(weights.file,), settings=(weights.setting,))


def judge_start(
    project: Project, weights: Weights, content: Mapping[str, Any], unloaded: Any = None
) -> Iterator[Finding]:
    """For weights that are in the model by now. ``unloaded`` is given if the loading was seen."""
    module = dict(project.adapter().model.named_modules()).get(weights.part)
    if module is None:
        return
    own = weights_of(module)
    filled = set(own) - set(unloaded or ())
    if unloaded is None:
        filled = fitting(own, tensors_of(content, weights.prefix))
        if _renames(module, weights) and arrived(own, content) > max(0.5, len(filled) / len(own)):
            project.note(f"Loaded {weights.file} into {weights.part or 'the model'}.")
            return
    what = f"{len(filled)} of {len(own)}" if weights.part else by_part(own, filled)
    project.note(f"Loaded {weights.file} into {weights.part or 'the model'}: {what} tensors.")
    yield from _check_start(weights, module, content, filled)


def _load(project: Project, weights: Weights, content: Mapping[str, Any]) -> Iterator[Finding]:
    model = project.model_if_built()
    spoiled = check_state(
        dict(weights=content.get("state_dict", content), EMA=content.get("ema_state_dict")),
        f"{weights.file} has weights that are not finite",
        "Use an earlier checkpoint. Training had diverged before this one.",
        Buffers(model).unbounded if model else (),
    )
    if spoiled:
        yield replace(spoiled, severity=Severity.ERROR).at(files=(weights.file,))
    if weights.exact:
        splits = list(project.splits)
        split = splits[-1] if weights.setting == "--checkpoint" else splits[0]
        yield from check_stored(project, weights, content, split)
    if model is None or spoiled:
        return
    if not weights.is_init:  # else the model's own init_weights has loaded them
        project.shares_model = False  # a trial must leave the original's weights as they are
        model = project.adapter().model
        watch = LoadTracker(model)
        watch.expect(content.get("state_dict", content))
        try:
            project.framework.load_weights(model, content)
        except Exception as error:
            subject = f"{weights.file} does not load"
            yield problem(Severity.ERROR, Code.CHECKPOINT_MISMATCH, subject, quote(error))
            return
    module = dict(model.named_modules()).get(weights.part)
    if module is None:
        project.omit(weights.setting, "the model has no part of that name to compare")
        return
    own, stored = weights_of(module), tensors_of(content, weights.prefix)
    fits = fitting(own, stored)
    differ = {n for n in fits if not torch.equal(own[n], stored[n].to(own[n].dtype))}
    kernels = {name for name in fits if own[name].dim() > 1}  # others may be equal by default
    if len(kernels & differ) > _NOTHING * len(kernels):
        yield _unequal(weights, module, sorted(kernels & differ), kernels <= differ)
    elif weights.is_init:
        unloaded = (set(own) - fits) | differ if differ else None
        yield from judge_start(project, weights, content, unloaded)
    elif weights.exact:
        found = list(_check_exact(weights, watch.wrong_shapes(), list(watch.missing()), len(own)))
        if not found:
            project.note(f"Loaded {weights.file} into the model.")
        yield from found
    else:
        unloaded = {*watch.wrong_shapes(), *watch.missing(), *differ}
        yield from judge_start(project, weights, content, unloaded)


def _unequal(weights: Weights, module: torch.nn.Module, lost: list[str], is_all: bool) -> Finding:
    kind, when = type(module).__name__, "init_weights" if weights.is_init else "loading"
    fix = f"Probably an init_weights of {kind} or of a module around it skips the loading, or "
    fix += "overwrites the weights afterwards. Have it call super().init_weights() last."
    if not weights.is_init:
        fix = "Probably a _load_from_state_dict in the model skips or changes them."
    elif not hasattr(module, "init_weights"):
        fix = f"{kind} has no init_weights. Derive it from BaseModule, and give that init_cfg."
    elif not getattr(module, "init_cfg", None) and "init_cfg" in weights.setting:
        fix = f"{kind} has not kept its init_cfg. Call super().__init__(init_cfg=init_cfg)."
    where = weights.part or "the model"
    return problem(
        Severity.ERROR if is_all else Severity.WARNING,
        Code.CHECKPOINT_MISMATCH,
        f"{'no' if is_all else 'not every'} weight of {where} equals {weights.file} after {when}",
        f"The file has tensors of the right name and shape, but {listing(lost, 3)} differ.",
        fix=fix,
        files=(weights.file,),
        settings=(weights.setting,),
    )


def _renames(module: torch.nn.Module, weights: Weights) -> bool:
    """Return whether the module may load a tensor that has another name in the file."""
    if weights.is_init:
        return "BaseModule" not in getattr(module.init_weights, "__qualname__", "")
    parts = [module, *(m for name, m in module.named_modules() if name.endswith("backbone"))]
    hooked = any(part._load_state_dict_pre_hooks for part in parts)
    stock = torch.nn.Module._load_from_state_dict
    return hooked or any(type(part)._load_from_state_dict is not stock for part in parts)


def _check_exact(
    weights: Weights,
    shapes: Mapping[str, tuple[Sequence[int], Sequence[int]]],
    missing: Sequence[str],
    total: int,
) -> Iterator[Finding]:
    """``shapes`` has the stored and the needed shape of each misfit, of ``total`` weights."""
    files = (weights.file,)
    if shapes:
        finding = predictions.wrong_shapes(shapes, in_use=True)
        fix = f"{finding.advice} To fine-tune from it, give it as load_from, which allows this."
        yield replace(finding.at(files=files).with_advice(fix), severity=Severity.ERROR)
    if missing:
        # Published checkpoints leave out some parts that only training uses.
        in_use = len(missing) > total / 2 or all("head" in name for name in missing)
        finding = predictions.not_loaded(missing, in_use).at(files=files)
        yield replace(finding, severity=Severity.ERROR if in_use else Severity.WARNING)


def _check_start(
    weights: Weights, module: torch.nn.Module, content: Mapping[str, Any], filled: Collection[str]
) -> Iterator[Finding]:
    """For weights that training starts from. ``filled`` names those of ``module`` that load."""
    own = weights_of(module)
    unloaded = [name for name in own if name not in filled]
    body = [name for name in own if weights.part or "backbone" in name] or list(own)
    missed = [name for name in body if name not in filled]
    share = 1 - len(missed) / max(1, len(body))
    # A backbone may have layers of its own, such as deformable offsets or attention. More
    # layers of the kinds that do load mean a deeper model.
    stored = tensors_of(content, weights.prefix)
    is_spent = len(filled) >= _MOST * sum("num_batches" not in name for name in stored)
    kinds = {re.sub(r"\d+", "", name) for name in filled}
    is_spent &= sum(re.sub(r"\d+", "", name) in kinds for name in missed) <= len(missed) / 2
    if not unloaded or (weights.is_init and (share >= _MOST or (is_spent and share > _NOTHING))):
        return
    fixes: list[Fix] = []
    severity = Severity.NOTE
    fix = "This is normal when fine-tuning for other classes."
    if missed and (share < _MOST or not weights.is_init):
        severity = Severity.ERROR if share < _NOTHING else Severity.WARNING
        fix, fixes = _remedy(weights, module, content, len(filled))
    elif _renamed(own, unloaded, stored):
        old, new = _renamed(own, unloaded, stored)
        severity = Severity.WARNING
        fix = (
            f"The file has such tensors under other names, as {old} for {new}. It is probably from "
        )
        fix += "another version of MMDetection. Convert its keys, or use one for this version."
    where = weights.part or "the model"
    yield problem(
        severity,
        Code.CHECKPOINT_MISMATCH,
        f"{len(filled):,} of the {counted(len(own), 'tensor')} of {where} load from {weights.file}",
        "" if weights.part else f"By part: {by_part(own, filled)}.",
        f"The others start from their initial values: {listing(missed or unloaded, 3)}.",
        fix=fix,
        fixes=fixes,
        count=len(unloaded),
        files=(weights.file,),
        settings=(weights.setting,),
    )


def _remedy(
    weights: Weights, module: torch.nn.Module, content: Mapping[str, Any], filled: int
) -> tuple[str, list[Fix]]:
    """Look for the prefix, and the part of the model, with which more of the file would load."""
    own, stored = weights_of(module), tensors_of(content)
    start = dict(type="Pretrained", checkpoint=weights.file)
    prefix, count = _best_prefix(own, stored)
    if count > max(2 * filled, len(own) * _NOTHING):
        advice = f"Its keys begin with {prefix + '.'!r}, so set that prefix."
        advice = advice if prefix else "Its keys have no such prefix."
        if not weights.is_init:
            changes = {weights.setting: None, "model.init_cfg": dict(start, prefix=prefix)}
            return f"Its keys begin with {prefix + '.'!r}, which only an init_cfg can strip.", [
                Fix(changes=changes)
            ]
        if any(name.startswith(("neck.", "bbox_head.", "roi_head.")) for name in stored):
            advice += " It is a whole detector: to start from all of it, give it as load_from."
        if weights.setting.endswith("pretrained"):
            site = f"model.{weights.part}.init_cfg"
            return advice, [Fix(changes={weights.setting: None, site: dict(start, prefix=prefix)})]
        return advice, [Fix(changes={f"{weights.setting}.prefix": prefix or None})]
    parts = [] if weights.is_init else list(module.named_children())
    for name, part in parts:
        prefix, count = _best_prefix(weights_of(part), stored)
        if count > max(2 * filled, len(weights_of(part)) / 2):
            settings = dict(start, prefix=prefix) if prefix else start
            advice = f"It holds only a {name}, so it belongs in the {name}'s init_cfg."
            return advice, [
                Fix(changes={weights.setting: None, f"model.{name}.init_cfg": settings})
            ]
    holders = Counter(path[0] for path, _ in all_tensors(content) if path[1:])
    if holders and not stored and "state_dict" not in content:
        key = holders.most_common(1)[0][0]
        prefix, count = _best_prefix(own, tensors_of(content[key]))
        also = f", and take {prefix + '.'!r} off its keys" if prefix and count else ""
        return f"Its weights are under {key!r}, not 'state_dict'. Save only that dict{also}.", []
    example = f" Its keys are like {next(iter(stored))!r}." if stored else ""
    return (
        "It is for a different architecture, "
        f"depth or width.{example} Use a checkpoint of this model.",
        [],
    )


def _renamed(
    own: Mapping[str, torch.Tensor], unloaded: Sequence[str], stored: Mapping[str, torch.Tensor]
) -> tuple[str, ...]:
    """Return an example, if most of what does not load is there under the end of its name."""
    spare = {key: tensor for key, tensor in stored.items() if key not in own}
    ends = ((name.split(".", cut)[-1], name) for name in unloaded for cut in (1, 2))
    pairs = [
        (end, name) for end, name in ends if end in spare and spare[end].shape == own[name].shape
    ]
    return pairs[0] if len(pairs) >= len(unloaded) / 2 else ()


def _best_prefix(
    own: Mapping[str, torch.Tensor], stored: Mapping[str, torch.Tensor]
) -> tuple[str, int]:
    votes: Counter[str] = Counter()
    for key, tensor in stored.items():
        words = key.split(".")
        for cut in range(len(words)):
            match = own.get(".".join(words[cut:]))
            votes[".".join(words[:cut])] += match is not None and match.shape == tensor.shape
    return votes.most_common(1)[0] if votes else ("", 0)
