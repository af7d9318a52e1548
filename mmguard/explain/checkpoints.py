"""Find a run's last checkpoint that is whole, finite, and from while the run was healthy."""

from __future__ import annotations

import re
from math import inf
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

from mmguard.explain.checkpoint_file import NOT_FINITE, Contents, read_checkpoint
from mmguard.explain.folder import WorkDir, time_of
from mmguard.explain.health import UnhealthySteps
from mmguard.explain.run import Run
from mmguard.explain.start import Duration, Start
from mmguard.findings import Position

OTHER_RUN = "is from another run"
_NAME = re.compile(r"(epoch|iter|step)[_=-]?(\d{1,9})\.\w+$")
_DETECTRON2_NAME = re.compile(r"model_(\d{7})\.pth")  # it counts from 0
_SUFFIXES = ".pth", ".pt", ".ckpt"
_CLOCKS_APART = 2  # seconds


class Checkpoint(NamedTuple):
    """``flaw`` is why it is not good, and continues "it". ``position`` is None if unknown."""

    path: Path
    position: Position | None
    flaw: str = ""
    has_optimizer: bool = False

    @property
    def step(self) -> int | None:
        return self.position.step if self.position else None

    @property
    def is_of_best_score(self) -> bool:
        return self.path.name.startswith("best")


class Checkpoints(NamedTuple):
    """``rejected`` are the later ones, newest first. A resume without a file takes ``latest``."""

    good: Checkpoint | None = None
    rejected: Sequence[Checkpoint] = ()
    latest: str = ""

    @property
    def end_in_nan(self) -> bool:
        return any(checkpoint.flaw.startswith(NOT_FINITE) for checkpoint in self.rejected)


def find_checkpoints(folder: WorkDir, run: Run, unhealthy: Sequence[UnhealthySteps]) -> Checkpoints:
    """Files are opened from the newest, and only until a good one is found."""
    rejected, good = [], None
    for candidate in reversed(list_checkpoints(folder, run)):
        checkpoint = inspect_checkpoint(candidate, folder, run, unhealthy)
        if checkpoint.flaw and not good:
            rejected.append(checkpoint)
        elif not checkpoint.flaw and (checkpoint.has_optimizer or not good):
            good = checkpoint
        # The weights of the best score cannot be resumed, so look on for a state that can.
        if good and (good.has_optimizer or not good.is_of_best_score):
            break
    return Checkpoints(good, rejected, _latest(folder.path))


def list_checkpoints(folder: WorkDir, run: Run) -> list[Checkpoint]:
    """Oldest first, and not yet inspected."""
    found = [Checkpoint(path, _position(path, run)) for path in _files(folder.path, run.last)]
    found.sort(key=lambda one: (one.step or 0, not one.is_of_best_score, one.path.stat().st_mtime))
    return found


def score_of(checkpoint: Checkpoint, run: Run) -> float | None:
    """A run by iterations may validate up to a log interval after its last loss line."""
    fitting = [one for one in run.scores if checkpoint.path.name.endswith(f"epoch_{one.epoch}.pth")]
    if not fitting and checkpoint.step is not None:
        slack = 1 if run.last.is_detectron2 else run.last.interval
        gaps = [(checkpoint.step - run.step_of(one), one) for one in run.scores if one.after]
        fitting = [one for gap, one in gaps if 0 <= gap < (1 if one.epoch else slack)]
    return fitting[-1].score if fitting else None


def _files(folder: Path, last: Start) -> Iterator[Path]:
    folders = [folder, folder / "checkpoints"]
    hooks = last.config.get("default_hooks")
    hook = hooks.get("checkpoint") if isinstance(hooks, dict) else None
    hook = hook or last.config.get("checkpoint_config")
    if last.out_dir and isinstance(hook, dict) and hook.get("out_dir"):
        folders.append(Path(last.out_dir))
    for path in (path for one in folders if one.is_dir() for path in sorted(one.iterdir())):
        is_alias = path.name == "latest.pth" and bool(last.log)
        if path.suffix in _SUFFIXES and path.is_file() and not is_alias:
            yield path


def _latest(folder: Path) -> str:
    note, link = folder / "last_checkpoint", folder / "latest.pth"
    if note.is_file():
        with open(note, encoding="utf-8", errors="replace") as file:
            return re.split(r"[/\\]", file.read(4096).strip())[-1]
    return link.resolve().name if link.is_symlink() else ""


def _duration_in_name(path: Path, run: Run) -> Duration | None:
    from_zero, name = _DETECTRON2_NAME.fullmatch(path.name), _NAME.search(path.name)
    if from_zero and run.last.is_detectron2:
        return Duration("iter", int(from_zero[1]) + 1)
    return Duration("epoch" if name[1] == "epoch" else "iter", int(name[2])) if name else None


def _position(path: Path, run: Run) -> Position | None:
    """Count by the start that was running then, whose epochs may have had another length."""
    duration, position = _duration_in_name(path, run), None
    if duration:
        for start, limit in run.limits.items():
            end = start.end_of(duration)
            if end and (position is None or end.step <= limit):
                position = end
    if position:
        return position
    step = read_checkpoint(path, check_tensors=False).step
    if step is not None:
        return run.start_at(step).position_at(step)
    is_final = path.name == "model_final.pth" and run.last.saved_final_model
    return run.last.reached if is_final else None


def inspect_checkpoint(
    checkpoint: Checkpoint, folder: WorkDir, run: Run, unhealthy: Sequence[UnhealthySteps]
) -> Checkpoint:
    step = checkpoint.step
    if step is not None and _is_beyond(run, step):
        return checkpoint._replace(flaw=OTHER_RUN)
    for first, end, harm in unhealthy:
        if step is None and end == inf:
            return checkpoint._replace(flaw="does not say when it was written")
        if step is not None and first <= step < end:
            return checkpoint._replace(flaw=harm.value)
    contents = read_checkpoint(checkpoint.path)
    flaw = OTHER_RUN if _is_of_another_run(checkpoint, contents, folder, run) else contents.flaw
    return checkpoint._replace(flaw=flaw, has_optimizer=contents.has_optimizer)


def _is_beyond(run: Run, step: int) -> bool:
    last = run.last
    if not last.log or (last.saved and not last.losses):  # epochs shorter than the log interval
        return False
    starts = [last] if last.resumed or last.losses else run.starts
    reached = max(start.reached.step if start.reached else start.first_step for start in starts)
    return step > reached + last.interval


def _is_of_another_run(one: Checkpoint, contents: Contents, folder: WorkDir, run: Run) -> bool:
    """Runs in one folder overwrite each other's files, and leave those that come later."""
    step, first = one.step or 0, run.starts[0]
    trainings = [start for start in folder.starts if start.trains]
    writer = _writer(contents, _duration_in_name(one.path, run), trainings)
    if writer:
        # MMCV 1.x resumes one iteration before the one in the file's name.
        return writer not in run.limits or step > run.limits[writer] + 1
    began, written = time_of(first.name), contents.time
    is_older = written and began and (began - written).total_seconds() > _CLOCKS_APART
    return bool(is_older) and not (first.resumed and step <= first.first_step + 1)


def _writer(contents: Contents, duration: Duration | None, starts: list[Start]) -> Start | None:
    """Go by the start's name in the file, or else by its time, or else by the logs alone."""
    possible = [s for s in starts if time_of(s.name) and contents.experiment.endswith(s.name)]
    times = [time_of(start.name) for start in starts]
    if not possible and contents.time and all(times):
        possible = starts = [s for s, time in zip(starts, times) if time and time <= contents.time]
    savers = [start for start in possible or starts if duration in start.saved]
    return next(reversed(savers or possible), None)
