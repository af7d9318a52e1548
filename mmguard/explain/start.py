"""What is known about one start of a training or a test."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import isfinite
from pathlib import Path
from typing import Any, Mapping, NamedTuple

from mmguard.config.tree import value_at
from mmguard.errors.settings import Settings
from mmguard.explain.failures import Failure
from mmguard.explain.progress import Values, loss_terms
from mmguard.explain.records import FindingRecord, Record
from mmguard.findings import Position
from mmguard.report.ending import RunEnding
from mmguard.rollback.bands import is_box_term


class LossLine(NamedTuple):
    """The numbers of one training line.

    Attributes:
        number: Its line in the log. 0 if it is from the history in an incident.
        log: Set only where a run has several logs.
    """

    number: int
    position: Position
    values: Values
    log: Path | None = None

    @property
    def step(self) -> int:
        return self.position.step

    @property
    def terms(self) -> dict[str, float]:
        return loss_terms(self.values)

    @property
    def box_terms(self) -> dict[str, float]:
        return {name: value for name, value in self.terms.items() if is_box_term(name)}

    @property
    def total(self) -> float:
        return sum(self.terms.values())

    @property
    def is_finite(self) -> bool:
        return isfinite(self.total)

    @property
    def lr(self) -> float:
        return self.values.get("base_lr", self.values.get("lr", 0.0))

    @property
    def place(self) -> str:
        return f"line {self.number:,}" + (f" of {self.log.name}" if self.log else "")

    def __str__(self) -> str:
        return f"{self.position} ({self.place})"


class Evaluation(NamedTuple):
    """The result of a validation or a test.

    Attributes:
        score: The overall mAP, if it has one. ``NO_TRUTH`` if there was no box to find.
        metrics: Each kind of mAP, by the name that the log gives it.
        after: The position of the last loss line before it.
        is_last_by_eta: That loss line expected the run to end before the next one.
        classes: The AP of each class, from 0 to 1. NaN if there was no box to find.
    """

    line: int
    log: Path | None
    score: float | None
    metrics: Values
    epoch: int | None
    after: Position | None
    is_last_by_eta: bool
    classes: Values


class Duration(NamedTuple):
    """An amount of training. ``unit`` is "epoch" or "iter"."""

    unit: str
    number: int


class Resume(NamedTuple):
    """How much training a resumed checkpoint had done."""

    epochs: int
    steps: int


class Header:
    """The first lines of a start that are neither errors nor progress, up to a fixed size."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.room = 1 << 18  # characters
        self._settings: Settings | None = None

    @property
    def settings(self) -> Settings:
        self._settings = self._settings or Settings("\n".join(self.lines))
        return self._settings

    def add(self, text: str) -> None:
        if self.room > 0:
            self.room, self._settings = self.room - len(text) - 1, None
            self.lines.append(text)


@dataclass(eq=False)
class Start:
    """One start of a program.

    Attributes:
        name: The runner's timestamp, or else the name of the log.
        log: None if only the findings file knows this start, as under ``TrainGuard``.
        console: The file with its console output. If set, line numbers refer to it.
        config_line: The line of its log at which the config begins.
        loss_count: The loss lines that were read. In a very long log, ``losses`` has fewer.
        loop: What the last progress line was of: "train", "val", "test", or "" before any.
        is_mid_evaluation: That line was not yet the evaluation's result.
        eta_ran_out: The last loss line expected to be the last.
        loaded: The checkpoint that it loaded last.
        out_dir: The folder that it said it would save checkpoints to.
        saved: The checkpoints that it began to write.
        best_saves: The names of the checkpoints that it wrote for ``save_best``.
        mismatch_line: The first line about a weight that did not load.
        hook_line: The first line with a finding of mmguard's hook.
        hook_ranks: The ranks that the hook guarded. 0 if the log does not show the hook.
        hook_name: Its name in the findings file, where all starts share one log.
        hook_ending: How it ended, if the hook logged that.
        harmless_jumps: The steps near which the hook found a jump of the loss to be harmless.
        records: Its part of the findings file.
    """

    name: str
    log: Path | None = None
    console: Path | None = None
    header: Header = field(default_factory=Header)
    config: Mapping[str, Any] = field(default_factory=dict)
    config_line: int = 0

    losses: list[LossLine] = field(default_factory=list)
    loss_count: int = 0
    evaluations: list[Evaluation] = field(default_factory=list)
    mask_score: float | None = None
    failures: list[Failure] = field(default_factory=list)
    loop: str = ""
    is_mid_evaluation: bool = False
    eta_ran_out: bool = False

    epoch_length: int | None = None
    logged_goal: Duration | None = None
    resumed: Resume | None = None
    loaded: str = ""
    out_dir: str = ""
    saved: list[Duration] = field(default_factory=list)
    best_saves: list[str] = field(default_factory=list)
    mismatch_line: int = 0
    is_detectron2: bool = False
    began_training: bool = False
    found_no_checkpoint: bool = False
    has_eval_hook: bool = False
    stopped_early: bool = False
    saved_final_model: bool = False
    evaluated_final_model: bool = False

    hook_line: int = 0
    hook_ranks: int = 0
    hook_name: str = ""
    hook_ending: RunEnding | None = None
    harmless_jumps: list[int] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)

    @property
    def settings(self) -> Settings:
        return self.header.settings

    @property
    def source(self) -> Path | None:
        """The file that its line numbers refer to."""
        return self.console or self.log

    @property
    def findings(self) -> list[FindingRecord]:
        """The hook's findings, without those of a test that followed its training."""
        found = [record for record in self.records if isinstance(record, FindingRecord)]
        return [one for one in found if one.loop != "test"] if self.trains else found

    @property
    def is_guarded(self) -> bool:
        has_counters = self.losses and any(k.startswith("guard/") for k in self.losses[-1].values)
        return bool(self.records or self.hook_ranks or self.hook_line or has_counters)

    @property
    def ranks(self) -> int:
        return max(self.hook_ranks, self.settings.gpus or 1)

    @property
    def trains(self) -> bool:
        """Whether it is a training and not a test. A test must load a checkpoint."""
        if self.losses or self.out_dir or self.began_training:
            return True
        if self.resumed:  # a test does too, if its config is the copy that a resumed run has left
            return not self.loop
        loops = {r.loop for r in self.records if isinstance(r, FindingRecord) and r.position}
        if self.loop or loops:
            return "train" in loops
        return self.failed_to_resume or not self.config.get("load_from")

    @property
    def failed_to_resume(self) -> bool:
        """Whether it was told to resume, and ended before it could."""
        is_told = any(self.config.get(key) for key in ("resume", "resume_from", "auto_resume"))
        return is_told and not (self.found_no_checkpoint or self.loop or self.began_training)

    @property
    def goal(self) -> Duration | None:
        """How long it was to train."""
        if self.logged_goal:
            return self.logged_goal
        for unit in ("epoch", "iter"):
            for key in ("train_cfg", "runner"):
                number = value_at(self.config, f"{key}.max_{unit}s")
                if isinstance(number, int):
                    return Duration(unit, number)
        return None

    @property
    def first_step(self) -> int:
        """The iterations that were done before it."""
        return self.resumed.steps if self.resumed else 0

    @property
    def interval(self) -> int:
        """The iterations between two loss lines."""
        steps = [self.first_step, *(line.step for line in self.losses[:3])]
        return max([1, *(b - a for a, b in zip(steps, steps[1:]))])

    @property
    def reached(self) -> Position | None:
        """The furthest point of its training that is known."""
        places = [record.position for record in self.records]
        if self.losses:
            last = self.losses[-1].position
            places.append(last if last.epoch else self.position_at(last.step))
        if self.saved:
            places.append(self.end_of(self.saved[-1]))
        if self.evaluations:
            places.append(self.evaluated_at(self.evaluations[-1]))
        trained = (place for place in places if place and place.loop == "train")
        return max(trained, key=lambda place: place.step, default=None)

    def evaluated_at(self, evaluation: Evaluation) -> Position | None:
        """The last loss line of an epoch may be a little before the epoch's end."""
        after = evaluation.after
        period = self.settings.eval_period if self.is_detectron2 else None
        if after and period and after.step < (self.settings.max_iters or 0):
            # Detectron2 validates before it logs the loss of that iteration.
            return self.position_at((after.step // period + 1) * period)
        if not (after and after.epoch):
            return after and self.position_at(after.step)
        end = self.end_of(Duration("epoch", evaluation.epoch or after.epoch))
        return end if end and end.step >= after.step else after

    def end_of(self, duration: Duration) -> Position | None:
        unit, number = duration
        if unit == "iter":
            return self.position_at(number)
        if not self.epoch_length:
            return None
        return Position(number, self.epoch_length, self.step_of(number, self.epoch_length))

    def position_at(self, step: int) -> Position:
        if not (self.epoch_length and self.losses and self.losses[0].position.epoch):
            return Position(None, step, step)
        epochs, iteration = divmod(step - self.step_of(1, 1), self.epoch_length)
        return Position(epochs + 1, iteration + 1, step)

    def step_of(self, epoch: int, iteration: int) -> int:
        """Epochs before a resume may have had another length."""
        epochs, steps = self.resumed or (0, 0)
        return steps + (epoch - 1 - epochs) * (self.epoch_length or 0) + iteration
