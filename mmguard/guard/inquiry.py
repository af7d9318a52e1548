"""Decide which faults are looked into and kept as incidents, and hold what that needs."""

from __future__ import annotations

import re
from collections import Counter, deque
from dataclasses import asdict, replace
from typing import Any, Callable, Protocol, Sequence

import numpy as np
import torch

from mmguard.checks.batch import Sample
from mmguard.checks.common_cause import Progress
from mmguard.checks.labels import LabelSpace
from mmguard.diagnose import history
from mmguard.diagnose.alone import Collective, RandomState
from mmguard.diagnose.checker import OpChecker
from mmguard.diagnose.evidence import Attempted, Case, read_samples
from mmguard.diagnose.exhibits import report_of
from mmguard.diagnose.incident import Archive, Incident
from mmguard.diagnose.modes import HAS_MODES
from mmguard.diagnose.trials import Bench
from mmguard.diagnose.verdict import Blame, diagnose
from mmguard.findings import Code, Finding, Position, trouble
from mmguard.guard.attributes import Attributes
from mmguard.guard.options import Options
from mmguard.report.journal import Journal

PER_CODE = 3
_STEPS_FOR_ANOTHER = 1000
_LASTING = {Blame.WEIGHTS.value, Blame.MODEL.value, Blame.SET_UP.value}
_BAD_INDEX = re.compile(r"out of (bounds|range)|Class values must|out of DATA bounds")
_RUINED = re.compile(
    r"CUDA (kernel )?error|cudaError|CUBLAS_|CUDNN_|cuDNN error|device-side assert"
)


class Host(Bench, Protocol):
    """A run's model, and what else an incident records of the run.

    Attributes:
        name: The adapter that can rebuild the model.
        is_compiled: Whether torch.compile is in use.
        obstacle: Why this rank cannot run or copy the model by itself, if so.
    """

    name: str
    is_compiled: bool
    obstacle: str

    def rate(self) -> float | None: ...

    def config(self) -> Any: ...

    def last_checkpoint(self) -> str | None: ...


class Inquiry:
    """Follows one loop on one rank. Of a healthy iteration it keeps references, not copies.

    Args:
        mixed: Says whether a sample may be a mosaic. It may be slow.
        is_known: Says whether a finding is the return of an earlier one.
        as_stop: Gives a finding as the stop that it will be in this run, or None.
    """

    def __init__(
        self,
        host: Host,
        options: Options,
        space: LabelSpace,
        journal: Journal,
        mixed: Callable[[], bool] = bool,
        is_known: Callable[[Finding], bool] = lambda finding: False,
        as_stop: Callable[[Finding], Finding | None] = lambda finding: None,
    ) -> None:
        self.host = host
        self._options = options
        self._space = space
        self._journal = journal
        self._mixed = mixed
        self._is_known = is_known
        self._as_stop = as_stop
        self._archive = Archive(journal.path.parent, options.max_incident_gb * 1e9)
        self._attributes = Attributes(host.model)
        self._attributes.save()
        self._history: deque[history.Point] = deque(maxlen=history.LENGTH)
        self._random = RandomState.read()
        self._current: Attempted | None = None
        self._good: Attempted | None = None
        self._boxes: list[tuple[np.ndarray, np.ndarray]] = []
        self._good_boxes = self._boxes
        self._begun = 0
        self._examined: Counter[Code] = Counter()
        self._filed: Counter[Code] = Counter()
        self._settled = False  # a verdict stands, as no step has changed the weights since

    def checker(self) -> OpChecker | None:
        """Count an iteration, and give the operation checker if it is one of the first."""
        self._begun += 1
        first = self._options.checked_iterations
        wanted = isinstance(first, str) or self._begun <= first
        return (
            OpChecker(self.host.model)
            if wanted and HAS_MODES and not self.host.is_compiled
            else None
        )

    def hold(self, batch: Any) -> None:
        self._current, self._boxes = Attempted(batch, self._random), []

    def keep_boxes(self, samples: Sequence[Sample]) -> None:
        """On a CPU, some models scale the boxes of the host's batch in place."""
        boxes = (instances.boxes for sample in samples for instances in sample.instances)
        self._boxes = [(array, array.copy()) for array in boxes if array is not None]

    def mark_random_state(self) -> None:
        """Call this last before the model runs."""
        self._random = RandomState.read()
        self._current = self._current and self._current._replace(random=self._random)

    def record(self, point: history.Point, passed: bool) -> None:
        self._history.append(point)
        if passed and self._current:
            self._good, self._good_boxes = self._current._replace(loss=point.loss), self._boxes
            self._settled = False
        self._current = None

    def examine(self, finding: Finding, progress: Progress, last: bool) -> Finding | None:
        """Run the batch again, if that is worth its time. ``last`` says that the run ends here."""
        allowed = PER_CODE + self._begun // _STEPS_FOR_ANOTHER
        is_news = self._examined[finding.code] < allowed and not self._is_known(finding)
        if self._settled or not (is_news or last) or not self.can_rerun:
            return None
        self._examined[finding.code] += 1
        try:
            return diagnose(self.host, self._case(progress), finding, self._mixed)
        except (Exception, Collective) as error:
            self._journal.report(trouble(error, "run a failed batch again", _STILL), None)
            return None

    def accept(self, diagnosed: Finding) -> None:
        """Take note of a diagnosis, whichever rank made it."""
        self._settled = diagnosed.facts["blame"] in _LASTING

    def examine_error(
        self, error: Exception, finding: Finding, position: Position, progress: Progress
    ) -> Finding:
        """Name a bad index that a CPU refused, and keep the batch of an error that ends the run."""
        finding = replace(finding, facts={"error": type(error).__name__})
        ruined = bool(_RUINED.search(str(error)))
        if not ruined and _BAD_INDEX.search(str(error)):
            finding = self._name_index(finding, progress)
        if ruined:
            finding = replace(finding, details=(*finding.details, _RUIN))
        return self.file(finding, position, progress, last=True, weights=not ruined)

    def file_bad_data(
        self, findings: Sequence[Finding], position: Position, progress: Progress
    ) -> list[Finding]:
        """Keep the first few of each kind. Call this before the batch is mended."""
        filed = list(findings)
        for place, finding in enumerate(findings):
            stops = bool(self._as_stop(finding))
            if finding.code is not Code.BOX_CLIPPED:
                filed[place] = self.file(finding, position, progress, last=stops, weights=False)
            if stops:  # the rest will never be told
                break
        return filed

    def file(
        self, finding: Finding, position: Position, progress: Progress, last: bool, weights: bool
    ) -> Finding:
        """Write an incident, unless there are enough of its kind, and give the finding its path."""
        silent = finding.code.value in self._options.silence
        full = self._filed[finding.code] >= PER_CODE or silent or self._is_known(finding)
        if (full and not last) or not self._options.max_incident_gb or self._current is None:
            return finding
        self._filed[finding.code] += 1
        try:
            path = self._write(finding, position, progress, weights and not self.host.obstacle)
        except Exception as error:
            self._journal.report(trouble(error, "save an incident", _STILL), position)
            return finding
        return replace(finding, facts={**finding.facts, "incident": path})

    @property
    def can_rerun(self) -> bool:
        return HAS_MODES and self._options.diagnose and not self.host.obstacle

    def _name_index(self, finding: Finding, progress: Progress) -> Finding:
        if not self.can_rerun:
            return finding
        try:
            named = diagnose(self.host, self._case(progress), finding, self._mixed)
        except (Exception, Collective):  # the same error, from something that is no kernel
            return finding
        return named if "operation" in named.facts else finding

    def _case(self, progress: Progress) -> Case:
        assert self._current is not None
        for array, original in (*self._boxes, *self._good_boxes):
            if array.tobytes() != original.tobytes():
                array[...] = original
        return Case(self._current, self._good, list(self._history), progress)

    def _write(
        self, finding: Finding, position: Position, progress: Progress, weights: bool
    ) -> str:
        host, journal, case = self.host, self._journal, self._case(progress)
        rank = f"_rank{journal.rank}" if journal.rank else ""
        loop = "step" if host.training else position.loop
        step = position.step if host.training else position.iteration
        path = self._archive.place_for(f"{journal.run}_{loop}{step}_{finding.code.value}{rank}")
        options = asdict(self._options)
        setting = {
            "host": host.name,
            "device": next((p.device.type for p in host.model.parameters()), "cpu"),
            "precision": host.precision,
            "checkpoint": host.last_checkpoint(),
            "classes": self._space.names,
            "num_classes": options["num_classes"] and int(options["num_classes"]),
            "ignore_labels": [int(label) for label in options["ignore_labels"]],
            "mixed": bool(finding.facts.get("samples")) and self._mixed(),
            "imports": sorted({type(module).__module__ for module in host.model.modules()}),
        }
        model = {"config": host.config(), "attributes": self._attributes.changes()}
        incident = Incident(finding, position, case, setting, model)
        told = replace(incident, finding=self._as_stop(finding) or finding)
        page = report_of(told, read_samples(host, case.failed.batch), self._space, path)
        state = host.model.state_dict() if weights else {}
        tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
        self._archive.add(path, incident, page, tensors)
        return str(path)


_STILL = "Faults are still caught and reported."
_RUIN = (
    "On a GPU such an error surfaces late, so its traceback may point at innocent code. A replay "
    "runs this batch on a CPU with the last checkpoint, and checks each operation."
)
