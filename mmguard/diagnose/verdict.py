"""Weigh the evidence: is it the data, the weights or the precision?

A diverged model often fails on one image and not yet on the next. So an image is blamed only if it
fails alone and either holds extreme values, or everything about the model is calm.
"""

from __future__ import annotations

import math
from dataclasses import replace
from enum import Enum
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch

from mmguard.checks.common_cause import SET_UP_FIX, divergence_fix
from mmguard.diagnose.births import Birth, Operand
from mmguard.diagnose.evidence import Case, Evidence, gather
from mmguard.diagnose.history import describe_course, signs_of_divergence
from mmguard.diagnose.trials import Bench
from mmguard.findings import Action, Finding, counted, listing

# No quantity of a healthy detector comes near this, not even the area of a wild box in pixels.
_BRINK = 1e11
_MEND_OPERATION = "make that operation safe, with a clamp or an epsilon"


class Blame(str, Enum):
    """The values are public, as ``facts['blame']``."""

    DATA = "data"
    WEIGHTS = "weights"
    PRECISION = "precision"
    SET_UP = "set-up"
    MODEL = "model"
    CHANCE = "chance"
    UNKNOWN = "unknown"
    NOT_REPEATED = "not-repeated"


class Verdict(NamedTuple):
    blame: Blame
    details: Sequence[str]
    fix: str = ""
    guilty: Sequence[int] = ()  # places in the batch


def diagnose(bench: Bench, case: Case, finding: Finding, mixed: Callable[[], bool]) -> Finding:
    """Give ``finding`` with its origin and its cause. ``mixed`` says if samples are mosaics."""
    return explain(bench, case, gather(bench, case), finding, mixed)


def explain(
    bench: Bench, case: Case, evidence: Evidence, finding: Finding, mixed: Callable[[], bool]
) -> Finding:
    fault, birth = evidence.first.fault, evidence.first.birth
    verdict = judge(evidence, case, bench.precision)
    details, fix = list(finding.details), verdict.fix or finding.fix
    facts: dict[str, Any] = {**finding.facts, "blame": verdict.blame.value}
    if fault and fault.action is Action.STOP:  # the operation checker's
        details += [line for line in fault.details if line not in details]
        facts, fix = {**fault.facts, **facts}, fix if birth else finding.fix or fault.fix
    if birth:
        module = birth.site.module_name(bench.model)
        details += _describe_birth(birth, module)
        line = birth.site.line and birth.site.line.place
        facts["birth"] = dict(
            operation=birth.operation, module=module, line=line, backward=bool(birth.node)
        )
    details += verdict.details
    if verdict.guilty:
        facts["samples"] = list(verdict.guilty)
        if mixed():
            details.append("That sample is mixed from several images. Any may be the cause.")
        elif files := tuple(f for place in verdict.guilty for f in evidence.samples[place].files):
            finding = replace(finding, files=files, batch=())
    return replace(finding, details=tuple(details), fix=fix, facts=facts)


def judge(evidence: Evidence, case: Case, precision: str | None) -> Verdict:
    fault, birth = evidence.first.fault, evidence.first.birth
    if fault is None:
        return Verdict(
            Blame.NOT_REPEATED,
            ["Run again with the same batch, weights and random state, it did not fail."],
            "If this returns, suspect a kernel that is not deterministic, a hook that changes the "
            "model for single iterations, or the hardware.",
        )
    if evidence.wild:
        return _data(evidence, list(evidence.wild), "Mend that file or leave it out.")
    good_fails = bool(evidence.good and evidence.good.fault)
    failing, count = evidence.failing, len(evidence.samples)
    all_fail = len(failing) == count > 1
    stands_out = (
        len(evidence.alone) == count
        and 0 < len(failing) <= max(1, count // 2)
        and (count > 1 or evidence.good is not None)
    )
    if fault.action is Action.STOP and not birth:  # a bad index is not a matter of the weights
        return _data(evidence, failing, "") if stands_out else Verdict(Blame.SET_UP, ())

    signs = list(_signs(evidence, case))
    needs_half = evidence.in_float32 is not None and not evidence.in_float32.fault
    overflow = not needs_half and (birth is None or (birth.overflow and birth.learned))
    steep = birth and birth.operation == "exp"  # it makes much of a small difference in images
    if case.progress.ever_stepped and (signs or (overflow and (good_fails or steep))):
        reasons = ["A batch that passed before now fails too."] * good_fails + signs
        details = ["The weights diverged; no image is to blame.", *reasons]
        details += describe_course(case.history)
        return Verdict(Blame.WEIGHTS, details, divergence_fix(case.progress))
    if needs_half:
        other = ", or train in bfloat16" if precision == "float16" else ""
        return Verdict(
            Blame.PRECISION,
            [f"The precision is to blame: it fails in {precision}, and passes in float32."],
            f"Compute that part in float32, with autocast off and .float() on its inputs{other}.",
        )
    if good_fails or (all_fail and case.good is None):
        if not case.progress.ever_stepped:
            detail = "Each sample fails by itself, and none has passed yet: the set-up is to blame."
            return Verdict(Blame.SET_UP, [detail], SET_UP_FIX)
        proof = "a batch that passed before now fails too" if good_fails else "every sample fails"
        return Verdict(
            Blame.MODEL,
            [f"No image is to blame: {proof}.", *describe_course(case.history)],
            "Look for a setting that changed at this point. If none did, it is the weights. "
            f"{divergence_fix(case.progress)}",
        )
    if evidence.other_random and not evidence.other_random.fault:
        detail = "With other random numbers it passes, so a rare draw sets it off."
        return Verdict(Blame.CHANCE, [detail], f"If it returns, {_MEND_OPERATION}.")
    if stands_out and not signs:
        fix = f"Inspect that sample and its annotation. If they are right, {_MEND_OPERATION}."
        return _data(evidence, failing, fix)
    tried = f"{len(failing)} of {counted(len(evidence.alone), 'sample')} failed"
    return Verdict(Blame.UNKNOWN, [f"No one sample stands out: tried singly, {tried}."])


def _data(evidence: Evidence, places: list[int], fix: str) -> Verdict:
    names = listing(evidence.samples[place].name for place in places)
    sound = len(evidence.alone) - len(evidence.failing)
    controls = [counted(sound, "other sample")] * bool(sound)
    controls += ["an earlier batch"] * bool(evidence.good)
    detail = f"The data is to blame: it fails with {names} alone, and not with {listing(controls)}."
    wild = [evidence.wild[place] for place in places if place in evidence.wild]
    return Verdict(Blame.DATA, [detail, *wild[:1]], fix, places)


def _signs(evidence: Evidence, case: Case) -> Iterator[str]:
    """Give what shows that the model is unwell even where it does not fail."""
    yield from signs_of_divergence(case.history)
    peak = max((outcome.peak for outcome in evidence.passed), default=0)
    if peak > _BRINK:
        how = "overflow" if peak == math.inf else f"reach {peak:.3g}"
        yield f"Even in trials that pass, the model's values {how}."
    before, now = case.good and case.good.loss, evidence.good and evidence.good.loss
    if before and now and before > 0 and not 0 <= now <= 10 * before:
        yield f"The loss of the last good batch has gone from {before:.3g} to {now:.3g}."


def _describe_birth(birth: Birth, module: str) -> Iterator[str]:
    value = "NaN" if birth.nan else "infinity"
    where = f" in {module}" if module else ""
    if birth.node:
        where = f" in the backward pass ({birth.node}){f' of {module}' if module else ''}"
    why = "."
    if birth.constant:
        why = ", as a constant."
    elif birth.overflow:
        largest = torch.finfo(getattr(torch, birth.dtype)).max
        why = f": its result is beyond {largest:.3g}, the most that {birth.dtype} holds."
    yield f"The first {value} came from {birth.operation}{where}{why}"
    yield from birth.site.describe()
    if birth.operands:
        operands = "; ".join(map(_describe_operand, birth.operands[:3]))
        results = counted(birth.size, "result")
        yield f"Its inputs: {operands}. Not finite: {birth.bad:,} of {results}."


def _describe_operand(operand: Operand) -> str:
    if operand.shape == "scalar":
        return f"{operand.low:.3g}"
    if operand.low == operand.high:
        return f"{operand.shape} values of {operand.low:.3g}"
    zeros = f", {operand.zeros:,} of them 0" if operand.zeros else ""
    return f"{operand.shape} values from {operand.low:.3g} to {operand.high:.3g}{zeros}"
