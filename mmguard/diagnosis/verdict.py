"""Decide from the evidence what is to blame: the data, the weights or the precision.

A diverged model often fails on one image and not yet on the next. So an image is blamed only if it
fails alone and either holds extreme values, or the model shows no sign of divergence.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Callable, Iterator, Mapping, NamedTuple, Sequence

import torch

from mmguard.advice import Advice
from mmguard.diagnosis import input_scale, unsafe_ops
from mmguard.diagnosis.adapter import ModelAdapter
from mmguard.diagnosis.evidence import Evidence, FailedStep
from mmguard.diagnosis.history import describe_loss_history, signs_of_divergence
from mmguard.diagnosis.nan_origin import GIVEN, NanOrigin, Operand
from mmguard.diagnosis.nonfinite import nonfinite_names
from mmguard.findings import Action, Blame, Finding, Fix, counted, listing

# No value in a healthy detector comes near this, not even the area of a huge box in pixels.
_HUGE = 1e11
_WIDEST_PIXELS = 128  # the highest std of values from 0 to 255
_FIX_OPERATION = "make that operation safe, with a clamp or an epsilon"


class Remedy(NamedTuple):
    """What to do about weights that have diverged.

    Attributes:
        covers_inputs: Whether the fix already takes the scale of the inputs into account.
    """

    fix: Fix = Fix()
    covers_inputs: bool = False


class Verdict(NamedTuple):
    blame: Blame
    cause: str
    fix: str = ""
    evidence: Sequence[str] = ()
    blamed: Sequence[int] = ()  # indices in the batch
    is_unsafe_op: bool = False
    ignores_weights: bool = False  # no weight went into the first bad value
    trial: str | None = None  # why the weights diverged
    changes: Mapping[str, float] = {}  # to the config, as ``fix`` says them


def explain(
    adapter: ModelAdapter,
    step: FailedStep,
    evidence: Evidence,
    finding: Finding,
    mixes_images: Callable[[], bool],
    remedy: Callable[[], Remedy] = Remedy,
) -> Finding:
    """Return ``finding`` with its cause first, then where it began, the fix, and the figures.

    The two functions are slow, so they are called only if their answer matters.
    """
    fault, origin = evidence.first.fault, evidence.first.origin
    verdict = _judge(evidence, step, adapter, remedy)
    symptoms, fix = list(finding.details), verdict.fix or finding.advice
    facts = replace(finding.facts, blame=verdict.blame, trial=verdict.trial)
    if fault and fault.action is Action.STOP:  # the operation checker's
        symptoms += [line for line in fault.details if line not in symptoms]
        facts, fix = facts.over(fault.facts), fix if origin else finding.advice or fault.advice
    details, figures = [*symptoms, *filter(None, [verdict.cause])], list(verdict.evidence)
    if origin:
        module = origin.site.module_name(adapter.model)
        details = [*filter(None, [verdict.cause]), *_describe_origin(origin, module)]
        figures = [*symptoms, *_describe_operands(origin), *figures]
        if origin.operation == GIVEN:
            stored = [*adapter.model.named_parameters(), *adapter.model.named_buffers()]
            names = nonfinite_names(stored)
            if names:
                details.append(f"The model holds such values in {listing(names)}.")
        line = origin.site.line and origin.site.line.location
        found = dict(
            operation=origin.operation, module=module, line=line, backward=bool(origin.node)
        )
        if verdict.is_unsafe_op:
            found["unsafe"] = True
        if verdict.ignores_weights:
            found["without_weights"] = True
        facts = replace(facts, nan_origin=found)
    elif verdict.blame not in (Blame.NOT_REPEATED, Blame.UNKNOWN) and verdict.cause:
        details = [verdict.cause, *symptoms]
    if verdict.blamed:
        facts = replace(facts, samples=list(verdict.blamed))
        files = tuple(file for index in verdict.blamed for file in evidence.samples[index].files)
        if mixes_images():
            details.append("That sample is mixed from several images. Any one may be the cause.")
        elif files:
            finding = finding.at(files=files, batch=())
    finding = replace(finding, details=tuple(details), evidence=(*figures, *_gaps(evidence)))
    fixes = (Fix(fix, verdict.changes),) if fix else ()
    return adapter.advice.complete(replace(finding, fixes=fixes, facts=facts))


def has_own_fix(finding: Finding) -> bool:
    """Return whether a diagnosis has found a fault that no other weights would remove."""
    origin = finding.facts.nan_origin or {}
    return bool(origin.get("unsafe") or origin.get("without_weights"))


def _judge(
    evidence: Evidence, step: FailedStep, adapter: ModelAdapter, remedy: Callable[[], Remedy]
) -> Verdict:
    """If the NaN came from an unsafe operation, the fix is to make that operation safe."""
    origin = evidence.first.origin
    unsafe = origin and unsafe_ops.fix_for(origin, adapter.advice)
    if not unsafe:
        return _weigh(evidence, step, adapter, remedy)
    verdict = _weigh(evidence, step, adapter, Remedy)
    if evidence.extremes or verdict.blame is Blame.PRECISION or _is_input_scale(evidence):
        return verdict
    cause, fix = f"{unsafe.cause} {verdict.cause}", unsafe.advice
    if verdict.blamed:
        fix = f"{fix} Also inspect that sample and its annotation."
    elif verdict.blame is Blame.UNKNOWN:
        cause = unsafe.cause
    elif verdict.blame is not Blame.CHANCE:
        cause = f"{unsafe.cause} No image is to blame."
    return verdict._replace(cause=cause, fix=fix, is_unsafe_op=True)


def _weigh(
    evidence: Evidence, step: FailedStep, adapter: ModelAdapter, remedy: Callable[[], Remedy]
) -> Verdict:
    fault, origin, advice = evidence.first.fault, evidence.first.origin, adapter.advice
    if fault is None:
        return Verdict(
            Blame.NOT_REPEATED,
            "The step passed when it was run again with the same batch, weights and random state.",
            "If this happens again, look for a non-deterministic kernel, a hook that changes the "
            "model in single iterations, or a hardware fault.",
        )
    if evidence.extremes:
        return _data(evidence, list(evidence.extremes), "Fix that file or leave it out.")
    good_fails = bool(evidence.good and evidence.good.fault)
    failing, count = evidence.failing, len(evidence.samples)
    all_fail = len(failing) == count > 1
    stands_out = (
        len(evidence.alone) == count
        and 0 < len(failing) <= max(1, count // 2)
        and (count > 1 or evidence.good is not None)
    )
    if fault.action is Action.STOP and not origin:  # the weights do not cause a bad index
        return _data(evidence, failing, "") if stands_out else Verdict(Blame.SET_UP, "")

    if _is_input_scale(evidence):
        found = input_scale.describe(evidence.first.input_spread)
        cause = f"{found} With normalised inputs, the step passes."
        return Verdict(Blame.SET_UP, cause, advice.normalise_inputs)
    passes_in_float32 = evidence.in_float32 is not None and not evidence.in_float32.fault
    # A model may cast to float16 by itself. It then overflows in the float32 rerun too.
    overflows_half = bool(origin and origin.overflow and origin.dtype == "float16")
    overflow = not (passes_in_float32 or overflows_half) and (
        not origin or (origin.overflow and origin.learned)
    )
    steep = origin and origin.operation == "exp"  # it magnifies small differences between images
    signs = list(signs_of_divergence(step.history) if overflows_half else _signs(evidence, step))
    has_diverged = signs or (overflow and (good_fails or steep))
    ignores_weights = not good_fails and _ignores_weights(evidence, stands_out)
    if step.progress.ever_stepped and has_diverged and not ignores_weights:
        if good_fails:
            signs.insert(0, "A batch that passed before now fails too.")
        return _diverged(evidence, step, adapter.advice, remedy(), signs)
    if passes_in_float32 or overflows_half:
        return _precision(
            adapter.precision if passes_in_float32 else "float16", passes_in_float32, evidence
        )
    if good_fails or (all_fail and step.good is None):
        if not step.progress.ever_stepped:
            cause = "The set-up is to blame: every sample fails, and no step has passed yet."
            return Verdict(Blame.SET_UP, cause, advice.check_setup)
        proof = "a batch that passed before now fails too" if good_fails else "every sample fails"
        fix = "Look for a setting that changed at this point, or a hook that changed the model."
        history = list(describe_loss_history(step.history))
        fix = advice.for_divergence(step.progress, fix)
        return Verdict(Blame.MODEL, f"No image is to blame: {proof}.", fix, history)
    if evidence.other_random and not evidence.other_random.fault:
        cause = "A rare random draw is to blame: the step passes with other random numbers."
        return Verdict(Blame.CHANCE, cause, f"If this happens again, {_FIX_OPERATION}.")
    if stands_out and (ignores_weights or not signs):
        fix = f"Inspect that sample and its annotation. If they are right, {_FIX_OPERATION}."
        return _data(evidence, failing, fix)
    if ignores_weights:
        cause = "The weights are probably not to blame: the value came from the code or the data."
        fix = "Check the numbers and targets that this line uses."
        return Verdict(Blame.UNKNOWN, cause, fix, ignores_weights=True)
    if not evidence.alone:
        return Verdict(Blame.UNKNOWN, "The cause is unknown. The samples could not be run alone.")
    tried = f"{len(failing)} of {counted(len(evidence.alone), 'sample')} failed"
    return Verdict(Blame.UNKNOWN, f"The cause is unknown. When run alone, {tried}.")


def _diverged(
    evidence: Evidence, step: FailedStep, advice: Advice, found: Remedy, signs: list[str]
) -> Verdict:
    reasons = [*signs, *describe_loss_history(step.history)]
    why, fix, changes = found.fix.cause, found.fix.advice, found.fix.changes
    spread = evidence.first.input_spread
    if not found.covers_inputs and _is_far_from_any_scale(evidence):
        why = f"The inputs are probably to blame: their std at the first layer is {spread:.3g}."
        fix, changes = advice.for_divergence(step.progress, advice.normalise_inputs), {}
    elif evidence.rescaled:
        reasons.append(f"The inputs reach the network with a std of {spread:.3g}; 1 is usual.")
    cause = f"The weights diverged; no image is to blame. {why}".strip()
    return Verdict(Blame.WEIGHTS, cause, fix, reasons, trial=why or None, changes=changes)


def _ignores_weights(evidence: Evidence, sample_stands_out: bool) -> bool:
    """Return whether the first bad value came from the code or the data alone."""
    origin = evidence.first.origin
    if origin is None:
        return False
    if origin.operation == GIVEN:  # if an earlier batch passes, it is not a tensor of the model's
        return evidence.good is not None
    # Weights can also act through an index or a count, as in an assigner, and that is not traced.
    return (origin.constant and origin.nan) or (sample_stands_out and not origin.learned)


def _is_input_scale(evidence: Evidence) -> bool:
    """Return whether normalised inputs pass, and the other batches have the same odd scale."""
    rescaled, good = evidence.rescaled, evidence.good
    if rescaled is None or rescaled.fault or rescaled.peak > _HUGE:
        return False
    return good is None or 0.1 < good.input_spread / evidence.first.input_spread < 10


def _is_far_from_any_scale(evidence: Evidence) -> bool:
    """Return whether no model expects such inputs, not even one that takes raw pixels."""
    outcomes = filter(None, (evidence.first, evidence.good))
    return bool(evidence.rescaled) and all(o.input_spread > _WIDEST_PIXELS for o in outcomes)


def _precision(precision: str | None, passes_in_float32: bool, evidence: Evidence) -> Verdict:
    found = f"a value overflows {precision}"
    if passes_in_float32:
        found = f"the step fails in {precision}, and passes in float32"
    tried = evidence.in_bfloat16
    other = ", or train in bfloat16 (tested)" if tried and not tried.fault else ""
    return Verdict(
        Blame.PRECISION,
        f"The precision is to blame: {found}.",
        f"Compute that part in float32, with autocast off and .float() on its inputs{other}.",
    )


def _data(evidence: Evidence, indices: list[int], fix: str) -> Verdict:
    names = listing(evidence.samples[index].name for index in indices)
    valid = len(evidence.alone) - len(evidence.failing)
    controls = [counted(valid, "other sample")] if valid else []
    if evidence.good:
        controls.append("an earlier batch")
    passing = listing(controls)
    cause = f"The data is to blame: the step fails with {names} alone, but not with {passing}."
    wild = [evidence.extremes[index] for index in indices if index in evidence.extremes]
    return Verdict(Blame.DATA, " ".join([cause, *wild[:1]]), fix, blamed=indices)


def _signs(evidence: Evidence, step: FailedStep) -> Iterator[str]:
    """Return what shows that the model is unhealthy even where it does not fail."""
    yield from signs_of_divergence(step.history)
    peak = max((outcome.peak for outcome in evidence.passed), default=0)
    if peak > _HUGE:
        how = "overflow" if peak == math.inf else f"reach {peak:.3g}"
        yield f"Even on batches that pass, the model's values {how}."
    before, now = step.good and step.good.loss, evidence.good and evidence.good.loss
    if before and now and before > 0 and not 0 <= now <= 10 * before:
        yield f"The loss of the last good batch has gone from {before:.3g} to {now:.3g}."


def _gaps(evidence: Evidence) -> Iterator[str]:
    if evidence.first.tracing_error:
        yield f"The operation is not named: tracing it raised {evidence.first.tracing_error}"
    if evidence.errors:
        yield f"{counted(len(evidence.errors), 'further test')} could not run: {evidence.errors[0]}"


def _describe_origin(origin: NanOrigin, module: str) -> Iterator[str]:
    value = "NaN" if origin.nan else "infinity"
    where = f" in {module}" if module else ""
    if origin.node:
        where = f" in the backward pass ({origin.node}){f' of {module}' if module else ''}"
    why = "."
    if origin.constant:
        why = "." if origin.operation == GIVEN else ", as a constant."
    elif origin.overflow:
        largest = torch.finfo(getattr(torch, origin.dtype)).max
        why = f": its result exceeds {largest:.3g}, the largest value of {origin.dtype}."
    yield f"The first {value} came from {origin.operation}{where}{why}"
    yield from origin.site.describe()


def _describe_operands(origin: NanOrigin) -> Iterator[str]:
    if origin.operands:
        operands = "; ".join(map(_describe_operand, origin.operands[:3]))
        results = counted(origin.size, "result")
        yield f"Its inputs: {operands}. Not finite: {origin.bad:,} of {results}."


def _describe_operand(operand: Operand) -> str:
    if operand.shape == "scalar":
        return f"{operand.low:.3g}"
    if operand.low == operand.high:
        return f"{operand.shape} values of {operand.low:.3g}"
    zeros = f", {operand.zeros:,} of them 0" if operand.zeros else ""
    return f"{operand.shape} values from {operand.low:.3g} to {operand.high:.3g}{zeros}"
