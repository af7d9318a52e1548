"""Account for a run's parameters and loss terms, by its own first steps."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import cast

import torch

from mmguard.check.project import Project
from mmguard.check.rules.real_run import judge_accounts
from mmguard.diagnosis.accounts import Accounts
from mmguard.findings import Finding, Severity
from mmguard.integrations.mmdet.integration import DetectorIntegration
from mmguard.patches import Patches
from mmguard.training.guard import Guard

_KEPT_VALUES = 128  # of each parameter


class StepWatch:
    """It gives only notes, as a later batch or a hook may train what these steps do not."""

    def __init__(self, project: Project, guard: Guard) -> None:
        self._project, self._run = project, cast(DetectorIntegration, project.adapter())
        self._optional = partial(
            guard.boundary.optional, "account for the parameters", "Each step is still checked."
        )
        self._accounts: Accounts | None = None
        self._parts: list[int] = []

    def watch(self, patches: Patches) -> None:
        with self._optional():
            if self._run.sees_gradients and not self._accounts:
                self._accounts = Accounts(self._run.model, self._run.optimizers(), _some_values)
                self._parts = self._present_parts()
            if self._accounts:
                self._accounts.watch(patches, self._optional)

    def judge(self, batches: int) -> list[Finding]:
        accounts, found = self._accounts, []
        doubt = f"This is from the first {batches} iterations. Later ones may differ."
        with self._optional():
            if accounts and accounts.updates and self._parts == self._present_parts():
                accounts.see_values()
                found = list(judge_accounts(self._project, accounts))
        return [
            replace(one, severity=Severity.NOTE, details=(*one.details, doubt)) for one in found
        ]

    def _present_parts(self) -> list[int]:
        """A hook may replace a layer or an optimizer."""
        return list(map(id, [*self._run.model.parameters(), *self._run.optimizers()]))


def _some_values(parameter: torch.Tensor) -> torch.Tensor:
    return parameter.flatten()[:: 1 + parameter.numel() // _KEPT_VALUES].clone()
