"""Say how to go on: config lines to save, if any, and a command to run."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Sequence

from mmguard.config.tree import is_known
from mmguard.config.write import as_python, as_source
from mmguard.data.text import unused
from mmguard.explain.checkpoints import Checkpoint
from mmguard.explain.ending import UNFINISHED, Ending
from mmguard.explain.launch import HOOK, Launcher, path_word
from mmguard.explain.start import Start
from mmguard.findings import Code, counted
from mmguard.report.ending import INTERRUPTED
from mmguard.report.text import shell_word

if TYPE_CHECKING:
    from mmguard.explain.explanation import FolderExplanation

_CHANGE_THE_HEAD = (Code.NUM_CLASSES, Code.INDEX_RANGE)  # their fix makes a resume fail
_ON_ONE_MACHINE = 8  # ranks
_RECENT = 3600  # seconds since the log was written


class NextStep(NamedTuple):
    """``lines`` are to be saved as ``file`` before ``command`` is run."""

    advice: str
    command: str = ""
    file: Path | None = None
    lines: Sequence[str] = ()


def next_step(result: FolderExplanation) -> NextStep | None:
    start = result.run.last
    if not start.trains or (result.ending.is_normal and not (result.harm or result.review.errors)):
        return None
    step = _on_detectron2(result) if start.is_detectron2 else _on_openmmlab(result)
    return step._replace(advice=step.advice[0].upper() + step.advice[1:])


def _on_openmmlab(result: FolderExplanation) -> NextStep:
    ending, harm, good = result.ending, result.harm, result.checkpoints.good
    launcher = result.launcher
    failed_starts = _starts_without_progress(result)
    if failed_starts > 1 and "model" in launcher.config and not ending.process:
        advice = f"The last {counted(failed_starts, 'start')} ended before their first loss line."
        return NextStep(f"{advice} Find the cause before you start again:", launcher.check())
    if not launcher.generation:
        return _in_words(ending, good)
    if not harm and ending.is_normal:
        weights = path_word(good.path) if good else ""
        return NextStep("Check the config and the data:", launcher.check(weights))
    if harm and harm.harm.is_from_the_start:
        advice = "The run was wrong from its start. Find the cause, and then train again:"
        return NextStep(advice, launcher.check())
    first = _precondition(ending, is_cured=bool(harm))
    if harm:
        return _after_harm(launcher, good, first)
    if good and ending.is_trained and ending.position and (good.step or 0) >= ending.position.step:
        advice = f"{first}evaluate the last checkpoint. Training is complete."
        return NextStep(advice, launcher.test(good.path))
    changes_head = ending.record and ending.record.code in _CHANGE_THE_HEAD
    if good and good.has_optimizer and not changes_head:
        return _train(launcher, f"{first}resume from {good.path.name}", resume=good.path)
    return _start_again(launcher, good, first)


def _starts_without_progress(result: FolderExplanation) -> int:
    """Count the trainings in a row, up to the run's last, that logged no loss and saved nothing."""
    starts, number = list(result.folder.starts), 0
    for start in reversed(starts[: starts.index(result.run.last) + 1]):
        if start.losses or start.saved or start.loop or not start.log:
            break
        number += start.trains
    return number


def _precondition(ending: Ending, is_cured: bool) -> str:
    """Return the beginning of the advice. ``is_cured``: the rest of it removes the cause."""
    if ending.process:
        return f"End process {ending.process}, and "
    if ending.how == UNFINISHED:
        return "If it is not running elsewhere, " if (ending.age or 0) < _RECENT else ""
    return "" if is_cured or ending.how == INTERRUPTED else "Remove the cause, and then "


def _after_harm(launcher: Launcher, good: Checkpoint | None, first: str) -> NextStep:
    """A resume brings the old lr back. The hook's rollback lowers it where that is needed."""
    advised = _advised_lr(launcher.run.last)
    if advised:
        key, lr = advised
        how = f" with a learning rate of {lr:g}"
        return _start_again(launcher, good, first, how, _assignment(key, lr))
    line = _rollback_line(launcher.run.last, launcher.generation)
    if not line:
        return _start_again(launcher, good, f"{first}remove the cause, and then ")
    how = " with the hook's rollback, which skips bad batches and undoes a divergence"
    if good and good.has_optimizer:
        return _train(launcher, f"{first}resume from {good.path.name}{how}", [line], good.path)
    return _start_again(launcher, good, first, how, line)


def _start_again(
    launcher: Launcher, good: Checkpoint | None, first: str, how: str = "", *lines: str
) -> NextStep:
    root = launcher.run.starts[0]
    weights = None if root.resumed else root.config.get("load_from")
    if good:
        weights = os.path.abspath(good.path)
    wanted = {"load_from": weights, "resume": False, "resume_from": None}
    changed = [
        f"{key} = {as_source(value)}"
        for key, value in wanted.items()
        if (launcher.config.get(key) or None) != (value or None)
    ]
    begin = f"start from the weights of {good.path.name}" if good else "start again"
    return _train(launcher, f"{first}{begin}{how}", [*changed, *lines], loads=bool(good))


def _train(
    launcher: Launcher,
    advice: str,
    lines: Sequence[str] = (),
    resume: Path | None = None,
    loads: bool = True,
) -> NextStep:
    """A new start gets a folder of its own if it would overwrite checkpoints."""
    folder, config, file = launcher.folder, launcher.config_file, None
    advice += "."
    if config is None:
        advice += " The folder no longer has this run's config, so replace CONFIG with yours."
    ranks = launcher.run.last.ranks
    if ranks > _ON_ONE_MACHINE or launcher.config.get("launcher") in ("slurm", "mpi"):
        advice += f" It ran on {ranks} GPUs: give the same arguments to your own launcher."
    if resume and not launcher.resume_takes_a_file:
        lines = [*lines, f"load_from = {as_source(os.path.abspath(resume))}"]
    if lines:
        lines = [f"_base_ = {as_source(os.path.abspath(config) if config else 'CONFIG')}", *lines]
        lines = [re.sub(r"\n *", " ", line) for line in lines]  # an indent would look like advice
        stem = unused(str(folder / "go_on"), lambda name: os.path.lexists(f"{name}.py"))
        config = file = Path(f"{stem}.py")
    work_dir = folder
    if not resume and any(folder.glob("*.pth")):
        work_dir = Path(unused(str(folder)))
    return NextStep(advice, launcher.train(config, work_dir, resume, loads), file, lines)


def _in_words(ending: Ending, good: Checkpoint | None) -> NextStep:
    first = _precondition(ending, is_cured=False)
    if not good:
        return NextStep(f"{first}start your script again.")
    return NextStep(
        f"{first}load {good.path.name} in your script and continue. With TrainGuard, give its "
        "saved state to guard.load_state_dict."
    )


def _on_detectron2(result: FolderExplanation) -> NextStep:
    """Each project has a script of its own. Its --resume takes the last checkpoint, good or not."""
    ending, (good, _, latest) = result.ending, result.checkpoints
    advised = _advised_lr(result.run.last)
    first = _precondition(ending, is_cured=bool(advised))
    how = f", with {advised[0]} {advised[1]:g}" if advised else ""
    if not good:
        return NextStep(f"{first}start your script again{how}.")
    weights = shell_word(os.path.abspath(good.path))
    if result.run.last.saved_final_model and not (ending.is_normal or result.harm or advised):
        options = f"--eval-only MODEL.WEIGHTS {weights}"
        return NextStep(f"{first}start your script with {options}. Training is complete.")
    changes_head = ending.record and ending.record.code in (*_CHANGE_THE_HEAD, Code.TARGET_RANGE)
    if latest == good.path.name and not (result.harm or advised or changes_head):
        return NextStep(f"{first}start your script with --resume, to go on from {good.path.name}.")
    return NextStep(
        f"{first}start your script with MODEL.WEIGHTS {weights} and another OUTPUT_DIR{how}."
    )


def _advised_lr(start: Start) -> tuple[str, float] | None:
    changes = (change for one in reversed(start.findings) for change in one.advised_lr.items())
    return next(changes, None)


def _assignment(key: str, value: float) -> str:
    if "[" in key:  # a list would be replaced whole
        return f"_base_.{key} = {value!r}"
    return as_python({key: value}, config={}, own={}, base={})[0]


def _rollback_line(start: Start, generation: int) -> str:
    """Return the config line that switches the rollback on. Empty if it is on, or cannot be."""
    defaults = start.config.get("default_hooks")
    if generation == 3 and isinstance(defaults, dict):
        for name, hook in defaults.items():
            if _is_hook(hook):
                line = f"default_hooks = {as_source({name: {'rollback': True}})}"
                return "" if hook.get("rollback") else line
    hooks = start.config.get("custom_hooks")
    hooks = hooks if isinstance(hooks, (list, tuple)) else []
    own = next(filter(_is_hook, hooks), None)
    is_too_old = generation == 2 and "runner" not in start.config  # MMDetection before 2.10
    if is_too_old or (own and own.get("rollback")):
        return ""
    guard = {**(own or {"type": HOOK}), "rollback": True}
    if generation == 3 and hooks and not own:
        return f"custom_hooks = [*_base_.custom_hooks, {as_source(guard)}]"
    changed = [guard if hook is own else hook for hook in hooks] if own else [*hooks, guard]
    return f"custom_hooks = [{', '.join(map(as_source, changed))}]" if is_known(changed) else ""


def _is_hook(settings: object) -> bool:
    return isinstance(settings, dict) and str(settings.get("type")).endswith(HOOK)
