"""A checkpoint against the model that it is meant for."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace
from typing import Any, Collection, Iterator, Mapping, NamedTuple, Sequence

import torch

from mmguard.diagnosis.nonfinite import check_state
from mmguard.findings import Code, Finding, Fix, Severity, counted, listing
from mmguard.report.problems import problem
from mmguard.training import predictions

_NOTHING, _MOST = 0.1, 0.9  # shares of a part's tensors


class Weights(NamedTuple):
    """A file that the run loads.

    Attributes:
        exact: False for fine-tuning, where a head may differ.
        part: The module that it is loaded into, by an ``init_cfg``; empty for the whole model.
        prefix: That of the keys to take.
    """

    file: str
    setting: str
    exact: bool
    part: str = ""
    prefix: str = ""

    @property
    def is_init(self) -> bool:
        return self.setting.startswith("model.")


def tensors_of(content: Mapping[str, Any], prefix: str = "") -> dict[str, torch.Tensor]:
    """Return a checkpoint's tensors under the names that its loader looks for."""
    start = re.escape(f"{prefix.rstrip('.')}.") if prefix else r"(?:module\.)?"
    pairs = ((re.match(start, str(k)), k, v) for k, v in content.get("state_dict", content).items())
    return {k[found.end() :]: v for found, k, v in pairs if found and torch.is_tensor(v)}


def weights_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    statistics = (item for item in module.named_buffers() if "running_" in item[0])
    return dict([*module.named_parameters(), *statistics])


def fitting(own: Mapping[str, torch.Tensor], stored: Mapping[str, torch.Tensor]) -> set[str]:
    return {name for name in own if name in stored and stored[name].shape == own[name].shape}


def arrived(own: Mapping[str, torch.Tensor], content: Any) -> float:
    """Return the share of the kernels that hold a stored one's values, under whichever name."""

    def mark(tensor: torch.Tensor) -> tuple[Any, ...]:
        return (*tensor.shape, *tensor.detach().reshape(-1)[:4].float().tolist())

    marks = {mark(tensor) for _, tensor in _all_tensors(content) if tensor.dim() > 1}
    kernels = [tensor for tensor in own.values() if tensor.dim() > 1]
    return sum(mark(tensor) in marks for tensor in kernels) / max(1, len(kernels))


def by_part(own: Collection[str], filled: Collection[str]) -> str:
    """Say how much of each of the model's parts is filled."""
    total, done = (Counter(name.partition(".")[0] for name in names) for names in (own, filled))
    return listing((f"{part} {done[part]} of {count}" for part, count in total.items()), 8)


def check_values(file: str, content: Mapping[str, Any], exempt: Collection[str]) -> list[Finding]:
    parts = {"weights": content.get("state_dict", content)}
    parts.update(EMA=content.get("ema_state_dict"))
    fix = "Use an earlier checkpoint. Training had diverged before this one."
    finding = check_state(parts, f"{file} has weights that are not finite", fix, exempt)
    return [replace(finding.at(files=(file,)), severity=Severity.ERROR)] if finding else []


def check_exact(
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


def check_start(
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
    fix = "That is normal when fine-tuning for other classes."
    if missed and (share < _MOST or not weights.is_init):
        severity = Severity.ERROR if share < _NOTHING else Severity.WARNING
        fix, fixes = _remedy(weights, module, content, len(filled))
    elif _renamed(own, unloaded, stored):
        old, new = _renamed(own, unloaded, stored)
        severity = Severity.WARNING
        fix = f"The file has such tensors under other names, as {old} for {new}. It is probably of "
        fix += "another version of MMDetection: convert its keys, or use one of this version."
    where = weights.part or "the model"
    yield problem(
        severity,
        Code.CHECKPOINT_MISMATCH,
        f"{len(filled):,} of the {counted(len(own), 'tensor')} of {where} load from {weights.file}",
        "" if weights.part else f"By part: {by_part(own, filled)}.",
        f"The others start as if there were no checkpoint: {listing(missed or unloaded, 3)}.",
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
    for name, part in () if weights.is_init else module.named_children():
        prefix, count = _best_prefix(weights_of(part), stored)
        if count > max(2 * filled, len(weights_of(part)) / 2):
            settings = dict(start, prefix=prefix) if prefix else start
            advice = f"It holds only a {name}, so it belongs in the {name}'s init_cfg."
            return advice, [
                Fix(changes={weights.setting: None, f"model.{name}.init_cfg": settings})
            ]
    holders = Counter(path[0] for path, _ in _all_tensors(content) if path[1:])
    if holders and not stored and "state_dict" not in content:
        key = holders.most_common(1)[0][0]
        return f"Its weights are under {key!r}, not 'state_dict'. Save that dict by itself.", []
    example = f" Its keys are like {next(iter(stored))!r}." if stored else ""
    return f"It is for another architecture, depth or width.{example} Use one of this model.", []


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


def _all_tensors(node: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, torch.Tensor]]:
    if torch.is_tensor(node):
        yield path, node
    elif isinstance(node, Mapping) and len(path) < 3:
        for key, child in node.items():
            yield from _all_tensors(child, (*path, key)) if key != "optimizer" else ()
