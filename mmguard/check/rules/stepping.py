"""Build what the run builds around its model, and step its schedulers through to the end."""

from __future__ import annotations

from typing import Iterator

from mmguard.check.project import Rehearsal, Skipped, failure
from mmguard.check.rules.schedule import Curve, check_curve
from mmguard.findings import Code, Finding


def check_schedule(rehearsal: Rehearsal, samples: int | None = None) -> Iterator[Finding]:
    """``samples`` is the training set's length, if that is known without building it."""
    yield from judge_curve(rehearsal, rehearsal.once("curve", lambda: _step(rehearsal, samples)))


def _step(rehearsal: Rehearsal, samples: int | None) -> Curve | None:
    setup, config = rehearsal.setup, rehearsal.config
    if not setup.run_length(config):
        raise Skipped("the config does not say how long it trains")
    samples = len(rehearsal.dataset("train")) if samples is None else samples
    batch = setup.dialect.batch_setting(config, "train")[1] * (rehearsal.gpus or 1)
    rehearsal.progress("Stepping the schedule", 0, 0)
    try:
        return setup.schedulers.configured_curve(config, max(1, -(-samples // batch)), batch)
    except Exception as error:
        key = setup.dialect.scheduler_key
        raise failure(
            error, Code.LR_SCHEDULE, "the schedule fails", key, settings=(key,)
        ) from error


def judge_curve(rehearsal: Rehearsal, curve: Curve | None) -> Iterator[Finding]:
    key = rehearsal.setup.dialect.scheduler_key
    if curve and curve.points:
        rehearsal.steps.append(str(curve))
        yield from check_curve(curve, key, rehearsal.config.get(key))


def check_building(rehearsal: Rehearsal) -> Iterator[Finding]:
    for key, build in rehearsal.setup.other_parts(rehearsal):
        try:
            build()
        except Exception as error:
            subject = f"the run fails on {key}"
            raise failure(error, Code.BUILD_ERROR, subject, key, settings=(key,)) from error
    yield from ()
