"""Read a log, in one pass and in bounded memory, as the starts that it holds."""

from __future__ import annotations

import io
import re
from itertools import groupby
from pathlib import Path

from mmguard.config.read import MAX_SIZE, parse_config
from mmguard.explain import hook_log
from mmguard.explain.error_reader import ErrorReader
from mmguard.explain.failures import group
from mmguard.explain.lines import LogLine, read_lines
from mmguard.explain.progress import (
    PROGRESS_STARTS,
    Progress,
    Values,
    eta_runs_out,
    loss_terms,
    read_progress,
)
from mmguard.explain.scores import TABLE_STARTS, ScoreTables, class_scores, overall_score
from mmguard.explain.start import Duration, Evaluation, LossLine, Resume, Start
from mmguard.findings import Position
from mmguard.report.ending import RunEnding

MAX_LOSS_LINES = 20_000  # of one start; beyond this, those in the middle are averaged
_LAG = 3  # loss lines by which one rank's output may be behind another's
_PROGRAM_STARTS = ("Environment info:", "System environment:", "Command Line Args:")
_LOOP_STARTS = ("Start running, host", "Starting training from", "resumed epoch", "resumed from")
_NEW_STARTS = _PROGRAM_STARTS + _LOOP_STARTS
_VERSION_IN_PATH = re.compile(r"\bmm\w{1,20}-\d[^/\\\s]{1,60}[/\\]")
_RUNNER_LINE = re.compile(
    r"resumed (?:from )?epoch:? (?P<epochs>\d{1,9}), iter:? (?P<steps>\d{1,9})"
    r"|(?:Load checkpoint from|load checkpoint from(?: local path:)?) (?P<loaded>.+)"
    r"|Checkpoints will be saved to (?P<out_dir>.+?)(?: by \w+Backend)?\.$"
    r"|Saving checkpoint at (?P<saved>\d{1,9}) (?P<saved_unit>epoch|iter)"
    r"|workflow: .*, max: (?P<goal>\d{1,9}) (?P<goal_unit>epoch|iter)"
    r"|Starting training from iteration (?P<detectron2>\d{1,9})"
    r"|(?:The best checkpoint with .* is saved to|Now best checkpoint is saved as) (?P<best>.+)\.$"
    r"|(?P<began_training>Start running, host)"
    r"|(?P<found_no_checkpoint>Auto resumed from the latest checkpoint None)"
    r"|(?P<has_eval_hook>\(\w+ *\) (?:Dist)?EvalHook)"
    r"|(?P<stopped_early>the monitored metric did not improve|Stop training now)"
    r"|(?P<saved_final_model>Saving checkpoint to .*_final\.pth$)"
    r"|(?P<evaluated>Evaluation results for .* in csv format|copypaste: Task|No evaluator found)"
)


def read_starts(stream: io.BufferedReader, log: Path, name: str) -> list[Start]:
    """Most logs hold one start. A notebook's, or a job's that was queued again, hold several."""
    starts, reader = [], _StartReader(Start(name, log))
    for line in read_lines(stream, repr(str(log))):
        text = line.text
        while text.startswith(PROGRESS_STARTS):
            progress = read_progress(text)
            if not progress:
                break
            if reader.goes_back(progress, line):
                starts.append(reader.finish())
                reader = reader.successor()
            reader.add_progress(progress, line)
            text = progress.rest
        if not text:
            continue
        if text.startswith(_NEW_STARTS) and reader.is_ended_by(text):
            starts.append(reader.finish())
            reader = reader.successor(is_new_program=text.startswith(_PROGRAM_STARTS))
        reader.add_text(line if text is line.text else line._replace(text=text))
    return [*starts, reader.finish()]


class _StartReader:
    """Fills in one ``Start``."""

    def __init__(self, start: Start) -> None:
        self._start = start
        self._errors = ErrorReader()
        self._tables = ScoreTables()
        self._config: io.StringIO | None = None  # while the config is being printed
        self._is_in_finding = False
        self._order = (0, -1)  # the epoch and the iteration of the last loss line
        self._loss_texts = ("", "")  # of the last two loss lines
        self._epoch_ends: list[Position] = []  # of the last loss line of each finished epoch
        self._has_steps = False  # the lines count from the start of the run, and give an epoch too
        self._restarts_count = False  # a new epoch has begun to count from 1 again

    def goes_back(self, progress: Progress, line: LogLine) -> bool:
        """Return whether this is a loss line of a new start."""
        order = progress.epoch or 0, progress.iteration
        if order >= self._order or progress.loop != "train":
            return False
        may_lag = not (self._errors.found or line.text.startswith("{"))  # one rank writes JSON
        oldest = self._start.losses[-_LAG if may_lag else -1 :][0].position
        return order < (oldest.epoch or 0, oldest.iteration)

    def is_ended_by(self, text: str) -> bool:
        start = self._start
        if text.startswith(_PROGRAM_STARTS):
            return bool(start.loop or self._errors.found or start.config or start.is_detectron2)
        return bool(start.loop) or (start.is_detectron2 and text.startswith("Starting training"))

    def successor(self, is_new_program: bool = False) -> _StartReader:
        """Settings carry over, unless a new program follows one that got as far as a result."""
        before = self._start
        start = Start(before.name, before.log, config=before.config, config_line=before.config_line)
        if not (is_new_program and (before.loop or before.failures)):
            start.header = before.header
        return _StartReader(start)

    def add_progress(self, progress: Progress, line: LogLine) -> None:
        self._end_config()
        if progress.loop != "train":
            self._add_evaluation_line(progress, line)
        elif "loss" in progress.values or loss_terms(progress.values):
            self._add_loss_line(progress, line)
            if "bbox/AP" in progress.values:  # Detectron2's JSON has both in one line
                self._add_evaluation_line(progress._replace(loop="val"), line)

    def add_text(self, line: LogLine) -> None:
        start, text = self._start, line.text
        if self._config or text == "Config:":
            self._add_config_line(line)
        if start.hook_ending and not start.hook_ending.error:
            start.hook_ending = start.hook_ending._replace(error=text)
        self._is_in_finding = self._is_in_finding and line.is_indented
        if "mmguard" in text:
            self._add_hook_line(line)
        if self._is_in_finding:
            return
        known = _RUNNER_LINE.match(text)
        if known:
            self._add_runner_line(known)
        if not start.mismatch_line and "size mismatch for" in text:
            start.mismatch_line = line.number
        score = self._tables.read(text) if text.startswith(TABLE_STARTS) else None
        if score is not None:
            self._add_evaluation(line, score, {}, self._epoch_without_loss_lines())
        elif not self._errors.add(line) or line.number == start.mismatch_line:
            start.header.add(text)
        elif text.startswith("File"):
            version = _VERSION_IN_PATH.search(text)
            if version:
                start.header.add(version[0])

    def finish(self) -> Start:
        start = self._start
        self._end_config()
        self._errors.finish()
        self._add_failures(survived=False)
        start.eta_ran_out = eta_runs_out(*self._loss_texts)
        start.mask_score, classes = self._tables.mask_score, self._tables.take_classes()
        if classes and start.evaluations and not start.evaluations[-1].classes:
            start.evaluations[-1] = start.evaluations[-1]._replace(classes=classes)
        if start.losses:
            last = start.losses[-1]
            start.is_detectron2 |= "total_loss" in last.values and not last.position.epoch
            if last.position.epoch and not start.epoch_length:
                self._infer_epoch_length()
            if not (start.resumed or start.began_training):
                start.resumed = _infer_resume(start.losses)
        return start

    def _add_loss_line(self, progress: Progress, line: LogLine) -> None:
        start = self._start
        _, values, epoch, iteration, length, step, _ = progress
        order = epoch or 0, iteration
        if order <= self._order:  # another rank has printed it too
            return
        if self._errors.found:
            self._add_failures(survived=True)
        if epoch:
            start.epoch_length = length or start.epoch_length
            if start.losses and epoch != self._order[0]:
                self._epoch_ends.append(start.losses[-1].position)
                self._restarts_count |= iteration <= self._order[1]
            self._has_steps = step is not None
        elif length and not start.losses:
            start.logged_goal = Duration("iter", length)
        if step is None:
            step = self._step_of(epoch or 1, iteration)
        start.losses.append(LossLine(line.number, Position(epoch, iteration, step), values))
        start.loss_count += 1
        start.loop, start.is_mid_evaluation = "train", False
        self._order, self._loss_texts = order, (self._loss_texts[1], line.text)
        if len(start.losses) > MAX_LOSS_LINES:
            start.losses = _shortened(start.losses)

    def _step_of(self, epoch: int, iteration: int) -> int:
        """Without the length of an epoch this only rises. ``finish`` then corrects it."""
        start = self._start
        if not start.epoch_length:
            return iteration + (self._epoch_ends[-1].step if self._epoch_ends else 0)
        if start.resumed and epoch <= start.resumed.epochs:  # from the middle of an epoch
            return (epoch - 1) * start.epoch_length + iteration
        return start.step_of(epoch, iteration)

    def _infer_epoch_length(self) -> None:
        """A JSON log does not give it. The last loss line of an epoch is near its end."""
        start = self._start
        ends = [*self._epoch_ends, start.losses[-1].position]
        if self._has_steps:
            start.epoch_length = max(-(-end.step // (end.epoch or 1)) for end in ends)
        elif self._restarts_count or not self._epoch_ends:
            start.epoch_length = max(end.iteration for end in ends)

        def corrected(old: Position) -> Position:
            epoch, iteration, step, _ = old
            if not (epoch and start.epoch_length):  # MMCV's epochs in a run by iterations
                return Position(None, iteration, iteration)
            if self._has_steps:
                return Position(epoch, step - start.step_of(epoch, 0), step)
            return Position(epoch, iteration, start.step_of(epoch, iteration))

        start.losses = [line._replace(position=corrected(line.position)) for line in start.losses]
        start.evaluations = [
            one._replace(after=one.after and corrected(one.after)) for one in start.evaluations
        ]
        for failure in start.failures:
            failure.after = failure.after and corrected(failure.after)

    def _add_evaluation_line(self, progress: Progress, line: LogLine) -> None:
        start, values = self._start, progress.values
        start.loop = progress.loop
        if progress.loop == "bar":
            start.loop = "val" if start.losses else "test"
        is_result = progress.loop != "bar" and "eta: " not in line.text
        if not (progress.loop == "test" and start.losses):
            start.is_mid_evaluation = not is_result
        for name, value in values.items():
            if name.endswith("segm_mAP") and value >= 0:
                self._tables.mask_score = value
        score = overall_score(values)
        if is_result or score is not None:
            self._add_evaluation(line, score, values, progress.epoch)

    def _epoch_without_loss_lines(self) -> int | None:
        """On 2.x, an epoch that is shorter than the log interval shows only by its checkpoint."""
        start = self._start
        if start.losses or not start.saved or start.saved[-1].unit != "epoch":
            return None
        return start.saved[-1].number

    def _add_evaluation(
        self, line: LogLine, score: float | None, values: Values, epoch: int | None
    ) -> None:
        """An evaluation prints its mAP several times. The last is the framework's, and counts."""
        evaluations, after = self._start.evaluations, self._last_position()
        epoch = epoch or (after.epoch if after else None)
        is_last = eta_runs_out(*self._loss_texts)
        metrics = {name: value for name, value in values.items() if "mAP" in name}
        classes = self._tables.take_classes()
        new = Evaluation(line.number, self._start.log, score, metrics, epoch, after, is_last, {})
        old = evaluations[-1] if evaluations else None
        if old and old.after == after and old.epoch in (epoch, None):
            evaluations.pop()
            new = new._replace(metrics=metrics or old.metrics)
            classes = classes or dict(old.classes)
            if score is None:
                new = new._replace(score=old.score, line=old.line)
            elif score == 0 and (old.score or 0) < 0:  # VOC's metric gives 0 if there is no box
                new = new._replace(score=old.score)
        # In the line of metrics, the masks' APs replace those of the boxes.
        evaluations.append(new._replace(classes=classes or class_scores(values)))

    def _add_failures(self, survived: bool) -> None:
        """An error that training survives again and again is kept once."""
        failures = self._start.failures
        for failure in group(self._errors.take()):
            failure.after, failure.loop = self._last_position(), self._start.loop
            failure.survived = survived
            known = next((f.first for f in failures if f.first.kind is failure.first.kind), None)
            if survived and known:
                known.count += failure.first.count
                known.last_line = failure.first.last_line
            else:
                failures.append(failure)

    def _last_position(self) -> Position | None:
        return self._start.losses[-1].position if self._start.losses else None

    def _add_runner_line(self, match: re.Match[str]) -> None:
        start = self._start
        if match["steps"]:
            start.resumed = Resume(int(match["epochs"]), int(match["steps"]))
        elif match["detectron2"]:
            steps = int(match["detectron2"])
            start.resumed = Resume(0, steps) if steps else None
            start.is_detectron2 = start.began_training = True
        elif match["saved"]:
            start.saved.append(Duration(match["saved_unit"], int(match["saved"])))
        elif match["best"]:
            start.best_saves.append(match["best"])
        elif match["evaluated"]:
            start.is_mid_evaluation, start.evaluated_final_model = False, start.saved_final_model
        elif match["goal"]:
            start.logged_goal = Duration(match["goal_unit"], int(match["goal"]))
        start.loaded = match["loaded"] or start.loaded
        start.out_dir = match["out_dir"] or start.out_dir
        start.began_training |= bool(match["began_training"])
        start.found_no_checkpoint |= bool(match["found_no_checkpoint"])
        start.has_eval_hook |= bool(match["has_eval_hook"])
        start.stopped_early |= bool(match["stopped_early"])
        start.saved_final_model |= bool(match["saved_final_model"])

    def _add_hook_line(self, line: LogLine) -> None:
        start, text = self._start, line.text
        if "mmguard [" in text:
            start.hook_line = start.hook_line or line.number
            start.header.room = 0  # its advice has settings that are not the run's
        if hook_log.SURVIVED.match(text) and not hook_log.stop_message(text):
            self._is_in_finding = True
        first, name = hook_log.FIRST_LINE.search(text), hook_log.RUN_NAME.match(text)
        level, ending = hook_log.NEW_LEVEL.match(text), hook_log.ENDING.match(text)
        if first:
            start.hook_ranks = max(start.hook_ranks, int(first["ranks"] or 1))
        elif name:
            start.hook_name = name["name"]
        elif level:
            start.harmless_jumps.append(int(level["step"].replace(",", "")))
        elif ending:
            start.hook_ending = RunEnding(ending["how"], None)

    def _add_config_line(self, line: LogLine) -> None:
        """The config is the lines after "Config:" that have no logger's prefix."""
        if line.text == "Config:":
            self._config, self._start.config_line = io.StringIO(), line.number + 1
        elif self._config and not (line.level or line.text.startswith("Traceback (most")):
            if self._config.tell() < MAX_SIZE:
                self._config.write(f"{line.text}\n")
        else:
            self._end_config()

    def _end_config(self) -> None:
        if self._config:
            self._start.config, self._config = parse_config(self._config.getvalue()), None


def _infer_resume(losses: list[LossLine]) -> Resume | None:
    """A JSON log does not say that it resumed, but its first line is a late one."""
    first = losses[0].position
    if first.epoch:
        steps = first.step - first.iteration
    else:
        gap = losses[1].step - first.step if losses[1:] else first.step
        steps = first.step - gap if first.step > 2 * gap else 0
    return Resume((first.epoch or 1) - 1, steps) if steps > 0 else None


def _shortened(losses: list[LossLine]) -> list[LossLine]:
    """Return what a longer log interval would have printed. Both ends stay as they are."""
    kept = MAX_LOSS_LINES // 20
    middle = losses[kept:-kept]
    interval = 1 + abs(middle[-1].step - middle[0].step) // (2 * kept)
    groups = groupby(middle, lambda line: line.position.step // interval)
    means = [_mean(list(lines)) for _, lines in groups]
    return losses[:kept] + means[-4 * kept :] + losses[-kept:]


def _mean(lines: list[LossLine]) -> LossLine:
    last = lines[-1]
    if len(lines) == 1:
        return last
    rows = [line.values.values() for line in lines if line.values.keys() == last.values.keys()]
    means = (sum(column) / len(rows) for column in zip(*rows))
    mean = last._replace(values=dict(zip(last.values, means)))
    return mean if mean.is_finite else next((line for line in lines if not line.is_finite), last)
