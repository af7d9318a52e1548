"""Judge how a run went, where nothing failed: its classes, its schedule and its speed."""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby
from statistics import mean, median_low
from typing import Iterator, Sequence

from mmguard.explain.health import NEAR_ZERO
from mmguard.explain.loss_findings import note_at
from mmguard.explain.run import Run
from mmguard.explain.start import Evaluation, LossLine
from mmguard.findings import Finding, advise, counted, listing

CLASS_ZERO, IN_WARMUP = "class-zero", "ended-in-warmup"
_CHANGE, _RELATIVE_CHANGE = 0.01, 0.03  # the least change of the mAP that counts
_CLIMB, _RELATIVE_CLIMB = 0.02, 0.05  # a standard schedule gains less after its last decay
_ADVICE = {  # for MMDetection 3.x, 2.x and Detectron2
    "workers": ("train_dataloader.num_workers", "data.workers_per_gpu", "DATALOADER.NUM_WORKERS"),
    "warmup": (
        "the end of the warmup in param_scheduler (with by_epoch=False it counts iterations)",
        "lr_config.warmup_iters",
        "SOLVER.WARMUP_ITERS",
    ),
    "length": (
        "train_cfg.max_epochs or max_iters, and the steps in param_scheduler",
        "runner.max_epochs or max_iters, and the steps in lr_config",
        "SOLVER.MAX_ITER and SOLVER.STEPS",
    ),
    "classes": (
        "classwise=True in val_evaluator",
        "classwise=True in evaluation",
        "COCOEvaluator, which logs it for two or more classes",
    ),
    "best": (
        "save_best='auto' in default_hooks.checkpoint",
        "save_best='auto' in evaluation",
        "hooks.BestCheckpointer",
    ),
}


def setting(run: Run, topic: str) -> str:
    """Name a setting as the run's framework has it."""
    new, old, detectron2 = _ADVICE[topic]
    config, names = run.last.config, [name for one in run.scores[-1:] for name in one.metrics]
    if run.last.is_detectron2:
        return detectron2
    if "train_dataloader" in config or any("/" in name for name in names):
        return new
    return old if "data" in config or names else f"{new} (on 2.x: {old})"


def verdicts(run: Run, is_over: bool, has_failed: bool) -> Iterator[Finding]:
    """``has_failed``: an error already explains its mAP."""

    def note(at: Evaluation | LossLine, code: str, subject: str, advice: str) -> Finding:
        line = at.line if isinstance(at, Evaluation) else at.number
        log = at.log if at.log and len(run.starts) > 1 else run.last.source
        return replace(note_at(log, line, code, subject), fixes=advise(advice))

    is_judged = not has_failed and (run.score or 0) >= NEAR_ZERO
    scores = [max(one.score or 0, 0) for one in run.scores] if is_judged else []
    zeros = zero_classes(run) if is_over and is_judged else {}
    if zeros:
        names = listing((f"{name!r} ({ap:.3f})" for name, ap in zeros.items()), 10)
        subject = f"The AP is 0 or nearly 0 for {counted(len(zeros), 'class', 'classes')}: {names}."
        advice = "Look at the number, the size and the labels of those boxes."
        yield note(run.scores[-1], CLASS_ZERO, subject, advice)
    if is_over and _ends_in_warmup(run.losses):
        last = run.losses[-1]
        subject = (
            "The run ended inside its warmup: the learning rate rose to the end, and reached "
            f"only {last.lr:.3g} at {last.position}."
        )
        advice = f"Train for longer, or lower {setting(run, 'warmup')}."
        yield note(last, IN_WARMUP, subject, advice)
    elif is_over and _is_improving(scores, run.losses):
        count = max(3, len(scores) // 4 * 2)
        subject = (
            f"The mAP was still improving at the end: it rose from {scores[-count]:.3g} to "
            f"{scores[-1]:.3g} in the last {count} validations."
        )
        advice = f"A longer run will probably score higher. Raise {setting(run, 'length')}."
        yield note(run.scores[-1], "still-improving", subject, advice)
    if _is_past_peak(scores):
        subject = (
            f"The run is past its peak: the mAP fell from {max(scores):.3g} to {scores[-1]:.3g}, "
            "which is more than it varies between validations."
        )
        advice = "It may be overfitting. Use the best checkpoint, and try more augmentation."
        yield note(run.scores[-1], "past-peak", subject, advice)
    waited = data_share(run)
    if waited and waited > 0.5:
        subject = f"Training spent {waited:.0%} of its time waiting for data."
        advice = f"Raise {setting(run, 'workers')}, or use a faster disk or smaller image files."
        yield note(run.losses[-1], "data-wait", subject, advice)


def zero_classes(run: Run) -> dict[str, float]:
    """A class without validation boxes has an AP of NaN, and is not among them."""
    classes = run.scores[-1].classes if run.scores else {}
    return {name: ap for name, ap in classes.items() if ap < NEAR_ZERO}


def data_share(run: Run) -> float | None:
    """Return the share of the time that went to loading. The first line includes the start."""
    rows = [line.values for line in run.losses[1:]]
    rows = [row for row in rows if row.get("time", 0) > 0 and row.get("data_time", -1) >= 0]
    if len(rows) < 2:
        return None
    return min(1.0, sum(row["data_time"] for row in rows) / sum(row["time"] for row in rows))


def _ends_in_warmup(lines: Sequence[LossLine]) -> bool:
    """The rate has only risen, and its last rise is as recent and as large as the one before."""
    levels: list[tuple[float, int]] = []
    for lr, alike in groupby(line.lr for line in lines):
        if levels and lr < levels[-1][0]:
            return False
        levels.append((lr, len(list(alike))))
    if len(lines) == 2:
        levels.insert(0, (0.0, 1))
    if len(levels) < 3:
        return False
    (first, _), (second, before), (third, held) = levels[-3:]
    return held <= before + (before > 1) and third - second > (second - first) / 2


def _noise(scores: Sequence[float]) -> float:
    """Estimate by how much one validation is off the curve. Early ones rise too fast to tell."""
    late = scores[-max(8, len(scores) // 2) :]
    offsets = [abs(b - (a + c) / 2) for a, b, c in zip(late, late[1:], late[2:])]
    return 1.2 * median_low(offsets) if offsets[1:] else 0.0


def _is_past_peak(scores: Sequence[float]) -> bool:
    """Compare means of neighbours, because the highest of many scores is partly luck."""
    span = max(2, len(scores) // 8)
    means = [mean(scores[start : start + span]) for start in range(len(scores) - span + 1)]
    least = max(_CHANGE, _RELATIVE_CHANGE * max(scores, default=0), 3 * _noise(scores))
    return bool(means) and max(means) - means[-1] > least


def _is_improving(scores: Sequence[float], lines: Sequence[LossLine]) -> bool:
    """Every schedule gains when it lowers the rate, so that gain alone says nothing."""
    if len(scores) < 3 or max(scores) - scores[-1] > _noise(scores):
        return False
    if lines and lines[-1].lr > max(line.lr for line in lines) / 2:
        span = max(1, len(scores) // 4)
        gain = mean(scores[-span:]) - mean(scores[-2 * span : -span])
        least = max(_CHANGE, _RELATIVE_CHANGE * scores[-1], 2 * _noise(scores) / span**0.5)
        return gain > least and scores[-2] > min(scores[:-2])
    gain = min(scores[-1] - scores[-2], scores[-2] - scores[-3])
    return len(scores) > 3 and gain > max(_CLIMB, _RELATIVE_CLIMB * scores[-1])
