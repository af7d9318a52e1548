"""What the guard keeps about the model that is being trained."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

import torch

from mmguard.diagnosis.nonfinite import check_state
from mmguard.findings import Code, Finding
from mmguard.targets.suspicions import Experience, Symptom
from mmguard.training.backup import UNDOING, parameters_of
from mmguard.training.buffers import Buffers
from mmguard.training.cleaning import Cleaning
from mmguard.training.context import RunContext
from mmguard.training.held_step import WeightsAfterStep
from mmguard.training.memory import MemoryMonitor
from mmguard.training.moving_weights import MovingWeights
from mmguard.training.plain_state import PlainState
from mmguard.training.step_checks import StepChecks

_FIRST_STEPS = 3  # in which the guard looks for weights that forward changes


class GuardedModel:
    def __init__(self, run: RunContext) -> None:
        self._run = run
        self._begin()

    def follow(self) -> None:
        """Call this first in a step. The user may have put another model in its place."""
        if self._run.integration.model is not self._model:
            self._begin()

    def check_state(self, parts: Mapping[str, Any], subject: str, fix: str = "") -> Finding | None:
        """Return a stop if nested tensors, such as a checkpoint's, are not finite."""
        run = self._run
        fix = fix or run.integration.advice.for_nonfinite_state(run.progress())
        return check_state(parts, subject, fix, exempt=self.buffers.users_own())

    def end_step(self) -> None:
        """Call this last in a step, before the hooks run."""
        with self._run.boundary.optional(*UNDOING):
            self.plain_state.lend_notes()
        self._note_weights()

    def _note_weights(self) -> None:
        integration = self._run.integration
        if integration.has_custom_step() and not integration.unsupported_reason:
            with self._run.boundary.optional(*UNDOING):
                self.weights_after_step.note(parameters_of(integration.optimizers()))

    def _begin(self) -> None:
        run = self._run
        model = self._model = run.integration.model
        checked = run.options.checked_iterations
        first_steps = _FIRST_STEPS if isinstance(checked, str) else min(checked or 1, _FIRST_STEPS)
        self.buffers = Buffers(model, run.integration.excluded_buffers)
        self.plain_state = PlainState(lambda: self.buffers.modules)
        self.moving_weights = MovingWeights(model, self._all_weights, first_steps)
        self.checks = StepChecks(model, self.buffers, run.boundary, self._could_use_bfloat16)
        self.memory = MemoryMonitor(model)
        self.cleaning = Cleaning()
        self.experience = Experience(self._is_declared_fault)
        self.weights_after_step = WeightsAfterStep()
        self._note_weights()

    def _all_weights(self) -> Iterator[torch.Tensor]:
        yield from self._model.parameters()
        for module in self.plain_state.hidden_modules:
            yield from (*module.parameters(), *module.buffers())

    def _is_declared_fault(self, symptom: Symptom) -> bool:
        space = self._run.integration.label_space
        if symptom.code is Code.LABEL_RANGE and space.is_background(symptom.value):
            return False
        is_given = symptom.code is Code.LABEL_RANGE and self._run.options.num_classes is not None
        return is_given or self._run.integration.is_declared_fault(symptom)

    def _could_use_bfloat16(self) -> bool:
        integration = self._run.integration
        return integration.precision != "bfloat16" and integration.may_use_bfloat16()
