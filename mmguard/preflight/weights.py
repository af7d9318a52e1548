"""A checkpoint against the model that it is meant for."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Collection, Iterator, Mapping, NamedTuple, Sequence

from mmguard.diagnosis.nonfinite import check_state
from mmguard.findings import Code, counted, listing
from mmguard.report.problems import Problem, Severity, problem
from mmguard.training import predictions


class Weights(NamedTuple):
    """A file that the run loads. ``exact`` is False for fine-tuning, where a head may differ."""

    file: str
    setting: str
    exact: bool


def check_values(file: str, content: Mapping[str, Any], exempt: Collection[str]) -> list[Problem]:
    parts = {"weights": content.get("state_dict", content)}
    parts.update(EMA=content.get("ema_state_dict"))
    fix = "Use an earlier checkpoint. Training had diverged before this one."
    finding = check_state(parts, f"{file} has weights that are not finite", fix, exempt)
    return [Problem.of(replace(finding, files=(file,)), Severity.ERROR)] if finding else []


def check_fit(
    weights: Weights,
    shapes: Mapping[str, tuple[Sequence[int], Sequence[int]]],
    missing: Sequence[str],
    total: int,
) -> Iterator[Problem]:
    """``shapes`` has the stored and the needed shape of each misfit, of ``total`` weights."""
    files, unloaded = (weights.file,), [*shapes, *missing]
    if weights.exact:
        if shapes:
            finding = predictions.wrong_shapes(shapes, in_use=True)
            fix = f"{finding.fix} To fine-tune from it, give it as load_from, which allows this."
            yield Problem.of(replace(finding, files=files, fix=fix), Severity.ERROR)
        if missing:
            # Published checkpoints leave out some parts that only training uses.
            in_use = len(missing) > total / 2 or all("head" in name for name in missing)
            finding = replace(predictions.not_loaded(missing, in_use), files=files)
            yield Problem.of(finding, Severity.ERROR if in_use else Severity.WARNING)
    elif unloaded:
        in_body = [name for name in unloaded if "backbone" in name]
        yield problem(
            Severity.WARNING if in_body else Severity.NOTE,
            Code.CHECKPOINT_MISMATCH,
            f"{len(unloaded):,} of {counted(total, 'weight')} will not load from {weights.file}",
            f"They start as if there were no checkpoint: {listing(in_body or unloaded, 3)}.",
            fix="It is for another model, or its keys have a prefix. A backbone's checkpoint "
            "belongs in the backbone's init_cfg."
            if in_body
            else "That is normal when fine-tuning for other classes.",
            count=len(unloaded),
            files=files,
        )
