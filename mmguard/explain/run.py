"""A run is a start, with the earlier starts that it resumed."""

from __future__ import annotations

import re
from math import inf
from typing import Sequence

from mmguard.explain.failures import Failure
from mmguard.explain.records import FindingRecord
from mmguard.explain.start import Duration, Evaluation, LossLine, Start
from mmguard.findings import Action, Finding

_OBJECTIVE = "model", "data", "train_dataloader"  # the settings that decide what the loss means


class Run:
    """Iterations that a later resume went back over are not part of it.

    Attributes:
        starts: Oldest first.
        limits: For each start from the newest, its last step that the run still builds on.
        scores: The evaluations that gave an mAP.
        records: The hook's findings. What it finds again at each start is here once.
    """

    def __init__(self, starts: Sequence[Start], limit: float = inf) -> None:
        self.starts, self.last = list(starts), starts[-1]
        self.limits: dict[Start, float] = {}
        for start in reversed(starts):
            self.limits[start] = limit
            if start.resumed:
                limit = min(limit, start.first_step)
        self.losses: list[LossLine] = []
        self.evaluations: list[Evaluation] = []
        self.records: list[FindingRecord] = []
        for start in starts:
            self._add(start, self.limits[start])
        self.scores = [one for one in self.evaluations if one.score is not None]
        self.rollbacks = [one for one in self.records if one.action is Action.ROLLBACK]

    @property
    def score(self) -> float | None:
        """The last mAP."""
        return max(self.scores[-1].score or 0, 0) if self.scores else None

    @property
    def best_score(self) -> float:
        return max([0.0, *(one.score or 0 for one in self.scores)])

    @property
    def failures(self) -> list[Failure]:
        """Those of the last start. The findings file tells more about a stop than the log does."""
        if self.limits[self.last] < inf:
            return []
        if not self.last.records:
            return self.last.failures
        return [one for one in self.last.failures if one.frames or not one.first.is_guard_stop]

    @property
    def loss_count(self) -> int:
        """The loss lines that its logs have."""
        averaged_away = sum(s.loss_count - len(s.losses) for s in self.starts if s.log)
        return averaged_away + sum(1 for line in self.losses if line.number)

    def start_at(self, step: int) -> Start:
        return next((start for start in self.starts if step <= self.limits[start]), self.last)

    def step_of(self, evaluation: Evaluation) -> int:
        """Return how far training had come at an evaluation, or 0 if no loss line tells that."""
        after = evaluation.after
        position = self.start_at(after.step).evaluated_at(evaluation) if after else None
        return position.step if position else 0

    def order_of(self, finding: Finding) -> tuple[int, int]:
        """Return a key that sorts findings by log and line. Those of other files come last."""
        logs, log = [str(start.source) for start in self.starts], finding.location.files[0]
        return logs.index(log) if log in logs else len(logs), finding.location.line or 0

    def comparable_parts(self) -> list[Run]:
        """Split it where a resume changed the model or the data, which may move the loss."""
        parts: list[list[Start]] = []
        for start in self.starts:
            if not start.log:
                continue
            if parts and not _changes_objective(parts[-1][-1], start):
                parts[-1].append(start)
            else:
                parts.append([start])
        return [Run(part, self.limits[part[-1]]) for part in parts]

    def _add(self, start: Start, limit: float) -> None:
        losses = [line for line in start.losses if line.step <= limit]
        if len(self.starts) > 1:
            losses = [line._replace(log=start.source) for line in losses]
        self.losses += losses
        for evaluation in start.evaluations:
            position = start.evaluated_at(evaluation)
            if (position.step if position else start.first_step) <= limit:
                self.evaluations.append(evaluation)
        for record in start.findings:
            if start is self.last or (0 < record.step <= limit and not record.ends_run):
                self.records.append(record)


def latest_run(starts: Sequence[Start], folder_name: str = "") -> Run:
    """Return the run that was trained last, or the last test if nothing was trained."""
    trainings = [start for start in starts if start.trains] or [starts[-1]]
    chain = [trainings[-1]]
    while True:
        parent = _parent(chain[0], trainings[: trainings.index(chain[0])], folder_name)
        if parent is None:
            return Run(chain)
        chain.insert(0, parent)


def _changes_objective(before: Start, after: Start) -> bool:
    is_known = bool(before.config and after.config)
    return is_known and any(before.config.get(key) != after.config.get(key) for key in _OBJECTIVE)


def _parent(child: Start, earlier: Sequence[Start], folder_name: str) -> Start | None:
    """Return the start that most likely wrote the checkpoint that the child resumed."""
    if not child.resumed:
        return earlier[-1] if earlier and child.failed_to_resume else None
    *folders, file = _path_parts(child.loaded)
    own = {folder_name, ".", *(_path_parts(start.out_dir)[-1] for start in (*earlier, child))}
    if folders and child.out_dir and folders[-1] not in own:
        return None
    epochs, steps = child.resumed
    # MMCV 1.x stores one iteration too few.
    names = {Duration("epoch", epochs), Duration("iter", steps), Duration("iter", steps + 1)}
    for start in reversed(earlier):
        reached = start.reached
        if start.saved and not file.startswith("best"):
            if names & set(start.saved):
                return start
        elif reached and start.first_step < steps:
            is_open_ended = not start.log  # its last fault says little about its end
            if is_open_ended or steps < reached.step + start.interval:
                return start
    return None


def _path_parts(path: str) -> list[str]:
    return re.split(r"[/\\]+", path.rstrip("/\\"))
