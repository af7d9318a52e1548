"""Decide which faults are kept as incidents, and write each once its finding is in the log."""

from __future__ import annotations

import copy
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Callable, NamedTuple, Sequence

import torch

from mmguard.boundary import is_device_error
from mmguard.diagnosis.diagnoser import PER_CODE, STILL_GUARDED, Diagnoser
from mmguard.diagnosis.evidence import FailedStep
from mmguard.diagnosis.incident import Incident, IncidentArchive, RunSetting
from mmguard.diagnosis.incident_page import incident_page
from mmguard.diagnosis.stock_code import is_library_layer
from mmguard.findings import Code, Finding
from mmguard.targets.labels import LabelSpace

_TASK = "save an incident"
_LATE_ERROR = (
    "A GPU reports such an error late, so the traceback may point at the wrong line. A replay "
    "runs this batch on a CPU with the last checkpoint, and checks each operation."
)


class _Reserved(NamedTuple):
    path: Path
    incident: Incident
    with_weights: bool


class IncidentRecorder:
    """``reserve`` gives a finding the path of its incident. Log the finding, and then ``flush``.

    In that order, the fault is in the log even if the job is killed while it writes.

    Args:
        stop_for: Returns a finding as a stop if it will stop this run, or else None.
    """

    def __init__(
        self,
        diagnoser: Diagnoser,
        space: LabelSpace,
        stop_for: Callable[[Finding], Finding | None] = lambda finding: None,
    ) -> None:
        adapter, limit = diagnoser.adapter, diagnoser.options.max_incident_gb
        self.archive = IncidentArchive(diagnoser.log.path.parent, limit * 1e9)
        self._adapter = adapter
        self._diagnoser = diagnoser
        self._space = space
        self._stop_for = stop_for
        self._modules = {n: m for n, m in adapter.model.named_modules() if not is_library_layer(m)}
        self._attributes = {name: _plain_attributes(m) for name, m in self._modules.items()}
        self._counts: Counter[str] = Counter()
        self._reserved: list[_Reserved] = []
        self._can_write = limit > 0

    def reserve(self, finding: Finding, last: bool, weights: bool) -> Finding:
        """Return the finding with its incident's path, unless there are enough of its kind.

        ``last`` says that the run ends here. The weights must not change before ``flush``.
        """
        is_silent = finding.code in self._diagnoser.options.silence
        has_enough = self._counts[finding.code] >= PER_CODE or self._diagnoser.is_known(finding)
        if not self._can_write or ((has_enough or is_silent) and not last):
            return finding
        self._counts[finding.code] += 1
        with self._diagnoser.error_boundary.optional(_TASK, STILL_GUARDED, any_error=True):
            step = self._diagnoser.failed_step()
            if step is not None:
                path = self._reserve(finding, step, weights)
                return finding.with_facts(
                    incident=str(path), replay_needs=self._adapter.replay_needs
                )
        return finding

    def reserve_bad_data(self, findings: Sequence[Finding]) -> list[Finding]:
        """Reserve incidents for the batch check's findings, before the batch is repaired."""
        reserved = list(findings)
        for index, finding in enumerate(findings):
            stops = bool(self._stop_for(finding))
            if finding.code is not Code.BOX_CLIPPED:
                reserved[index] = self.reserve(finding, stops, weights=False)
            if stops:  # the rest will never be logged
                break
        return reserved

    def reserve_error(self, error: Exception, finding: Finding) -> Finding:
        """Reserve an incident for an error that ends the run."""
        finding = finding.with_facts(error=type(error).__name__)
        if is_device_error(error):  # after which the weights cannot be read
            finding = replace(finding, details=(*finding.details, _LATE_ERROR))
            return self.reserve(finding, last=True, weights=False)
        finding = self._diagnoser.name_bad_index(error, finding)
        return self.reserve(finding, last=True, weights=True)

    def flush(self) -> None:
        reserved, self._reserved = self._reserved, []
        for item in reserved:
            consequence = (
                f"{item.path} was not written, and no more incidents are saved. {STILL_GUARDED}"
            )
            with self._diagnoser.error_boundary.optional(_TASK, consequence, any_error=True):
                could_write, self._can_write = self._can_write, False
                self._write(item)
                self._can_write = could_write

    def _reserve(self, finding: Finding, step: FailedStep, weights: bool) -> Path:
        adapter, log, position = self._adapter, self._diagnoser.log, self._diagnoser.position
        self.archive.require_room(self._input_bytes(step))
        rank = f"_rank{log.rank}" if log.rank else ""
        when = f"{position.loop}{position.iteration}"
        if adapter.training:
            when = f"step{position.step}"
        name = f"{log.run}_{when}_{finding.code}{rank}"
        path = self.archive.new_path(name, taken=[item.path for item in self._reserved])
        if not weights:  # the batch may yet be repaired
            step = step.with_batch(copy.deepcopy(step.failed.batch))
        options = self._diagnoser.options
        setting = RunSetting(
            adapter.name,
            adapter.device.type,
            adapter.precision,
            adapter.last_checkpoint(),
            self._space.names,
            bool(finding.facts.samples) and adapter.annotations().mixes_images,
            sorted({type(module).__module__ for module in adapter.model.modules()}),
            options.num_classes and int(options.num_classes),
            [int(label) for label in options.ignore_labels],
        )
        finding = finding.with_facts(replay_needs=adapter.replay_needs)
        changes = self._changed_attributes()
        incident = Incident(finding, position, step, setting, adapter.config(), changes)
        self._reserved.append(_Reserved(path, incident, weights and adapter.can_rerun))
        return path

    def _changed_attributes(self) -> dict[str, dict[str, object]]:
        """Return those that have been set since the start, by module, for a replay to set too."""
        changed = {
            name: dict(_plain_attributes(module) - self._attributes[name])
            for name, module in self._modules.items()
        }
        return {name: values for name, values in changed.items() if values}

    def _write(self, item: _Reserved) -> None:
        adapter, incident = self._adapter, item.incident
        told = replace(incident, finding=self._stop_for(incident.finding) or incident.finding)
        samples = adapter.list_samples(incident.step.failed.batch)
        page = incident_page(told, samples, self._space, item.path, adapter.packages)
        state = adapter.model.state_dict() if item.with_weights else {}
        weights = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
        self.archive.add(item.path, incident.files(page, adapter.packages), weights)
        self._diagnoser.log.incidents.append(item.path)

    def _input_bytes(self, step: FailedStep) -> int:
        """Return a lower bound for the incident's size."""
        samples = [sample for batch in step.batches for sample in self._adapter.list_samples(batch)]
        return sum(t.numel() * t.element_size() for s in samples for t in (*s.images, *s.clouds))


def _plain_attributes(module: torch.nn.Module) -> set[tuple[str, object]]:
    return {(name, value) for name, value in vars(module).items() if _is_plain(value)}


def _is_plain(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) in (bool, int, float, str)
