"""Run a failed batch again in several ways, such as in float32 or one sample at a time."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Sequence

import numpy as np

from mmguard.advice import RunProgress
from mmguard.boundary import is_from_signal
from mmguard.diagnosis.adapter import ModelAdapter
from mmguard.diagnosis.history import HistoryPoint
from mmguard.diagnosis.input_scale import is_unusual
from mmguard.diagnosis.isolation import RandomState
from mmguard.diagnosis.reruns import Outcome, Rerun, run_again
from mmguard.findings import Code, quote
from mmguard.targets.samples import Sample

SECONDS = 60  # after which no further rerun begins
_EXTREME = 100  # times the values of a sample that passes


class SeenBatch(NamedTuple):
    """A batch, the random state that its iteration began with, and the loss that it had."""

    batch: object
    random: RandomState
    loss: float | None = None


class FailedStep(NamedTuple):
    """All that a diagnosis needs beside the model. ``good`` is the latest batch that passed."""

    failed: SeenBatch
    good: SeenBatch | None
    history: Sequence[HistoryPoint]
    progress: RunProgress

    @property
    def batches(self) -> list[object]:
        return [seen.batch for seen in (self.good, self.failed) if seen]

    def with_batch(self, batch: object) -> FailedStep:
        return self._replace(failed=self.failed._replace(batch=batch))


@dataclass
class Evidence:
    """The outcomes of the reruns. One is missing if it did not apply, or if time ran out.

    Attributes:
        rescaled: The outcome with normalised inputs, if the inputs have an unusual scale.
        alone: The outcome for each sample by itself, by its index in the batch.
        extremes: What is extreme about a sample's values, by its index.
        errors: The errors of the reruns that could not finish.
    """

    first: Outcome
    samples: Sequence[Sample]
    in_float32: Outcome | None = None
    in_bfloat16: Outcome | None = None
    rescaled: Outcome | None = None
    good: Outcome | None = None
    other_random: Outcome | None = None
    alone: dict[int, Outcome] = field(default_factory=dict)
    extremes: dict[int, str] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)

    @property
    def failing(self) -> list[int]:
        return [index for index, outcome in self.alone.items() if outcome.fault]

    @property
    def passed(self) -> list[Outcome]:
        outcomes = self.in_float32, self.good, self.other_random, *self.alone.values()
        return [outcome for outcome in outcomes if outcome and not outcome.fault]


def gather(adapter: ModelAdapter, step: FailedStep) -> Evidence:
    deadline = time.monotonic() + SECONDS
    batch = step.failed.batch
    rerun = Rerun(batch, step.failed.random)
    first, samples = run_again(adapter, rerun), adapter.list_samples(batch)
    evidence = Evidence(first, samples)
    if first.fault is None:
        return evidence
    rerun = rerun._replace(backward=first.fault.code is Code.GRAD_NONFINITE)

    def vary(**changes: Any) -> Outcome | None:
        if time.monotonic() > deadline or changes.get("batch", batch) is None:
            return None
        try:
            return run_again(adapter, rerun._replace(**changes))
        except Exception as error:  # too little memory, or a model that needs its batch size
            if is_from_signal(error):
                raise
            evidence.errors.append(quote(error))
            return None

    if adapter.precision:
        evidence.in_float32 = vary(precision="float32")
    passes_in_float32 = evidence.in_float32 and not evidence.in_float32.fault
    if passes_in_float32 and adapter.precision == "float16" and adapter.may_use_bfloat16():
        evidence.in_bfloat16 = vary(precision="bfloat16", backward=True)
    if is_unusual(first.input_spread, adapter.takes_raw_pixels):
        evidence.rescaled = vary(rescale_inputs=True)
    if step.good:
        evidence.good = vary(batch=step.good.batch, random=step.good.random)
    if evidence.good and evidence.good.fault:
        return evidence
    evidence.other_random = vary(random=None)
    for index in range(len(samples)):
        # Twice, as BatchNorm refuses a single value.
        outcome = first if len(samples) == 1 else vary(batch=adapter.select(batch, [index, index]))
        if outcome:
            evidence.alone[index] = outcome
    valid = [samples[index] for index, outcome in evidence.alone.items() if not outcome.fault]
    if step.good:
        valid += adapter.list_samples(step.good.batch)
    for index in evidence.failing:
        extreme = _extreme(samples[index], valid)
        if extreme:
            evidence.extremes[index] = extreme
    return evidence


def _extreme(sample: Sample, valid: Sequence[Sample]) -> str:
    others = [_peaks(other) for other in valid]
    for kind, peak in _peaks(sample).items():
        usual = max((peaks[kind] for peaks in others), default=0)
        sides = [side for i in sample.instances for side in i.image_size or () if kind == "boxes"]
        if usual and peak > _EXTREME * max(usual, 1, *sides):
            return f"Its {kind} reach {peak:.3g}. In the samples that pass, they reach {usual:.3g}."
    return ""


def _peaks(sample: Sample) -> dict[str, float]:
    arrays = {
        "pixel values": [image.double().cpu().numpy() for image in sample.images],
        "points": [cloud.double().cpu().numpy() for cloud in sample.clouds],
        "boxes": [i.boxes for i in sample.instances if i.boxes is not None],
    }
    return {kind: max(map(_peak, parts), default=0) for kind, parts in arrays.items()}


def _peak(values: np.ndarray) -> float:
    return float(np.abs(values[~np.isnan(values)]).max(initial=0))
