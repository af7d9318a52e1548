"""What a run has reached: its best checkpoint, the verdicts on it, and how to learn more."""

from __future__ import annotations

import re
from math import inf, isnan
from typing import Iterator

from mmguard.explain.checkpoints import Checkpoint, inspect_checkpoint, list_checkpoints, score_of
from mmguard.explain.folder import WorkDir
from mmguard.explain.launch import Launcher, path_word
from mmguard.explain.run import Run
from mmguard.explain.start import Evaluation
from mmguard.explain.text import Paragraph, Section
from mmguard.explain.verdicts import (
    CLASS_ZERO,
    IN_WARMUP,
    data_share,
    setting,
    verdicts,
    zero_classes,
)
from mmguard.findings import listing
from mmguard.report.text import shell_word

_AUDIT = "To see where the mAP is lost, and which labels may be wrong,"
_ANNOTATIONS = re.compile(r"images in COCO format from (.+)")  # as Detectron2 logs it


class Outcome:
    """``folder`` is None for a log that is not in its work folder.

    Attributes:
        best: The validation with the highest mAP. The latest, if several have it.
        kept: The usable checkpoint with the highest mAP, and ``kept_score`` that mAP.
    """

    def __init__(
        self,
        run: Run,
        folder: WorkDir | None,
        is_over: bool,
        has_failed: bool,
        good: Checkpoint | None = None,
    ) -> None:
        self._run, self._folder, self._is_sound = run, folder, is_over and not has_failed
        self.verdicts = list(verdicts(run, is_over, has_failed))
        scored = [one for one in reversed(run.scores) if (one.score or 0) > 0]
        self.best = max(scored, key=lambda one: one.score or 0, default=None)
        self.kept: Checkpoint | None = None
        self.kept_score = 0.0
        files = list_checkpoints(folder, run) if folder and run.last.trains and scored else []
        scores = {one: score_of(one, run) or 0 for one in reversed(files)}
        for one in sorted(filter(scores.get, scores), key=scores.__getitem__, reverse=True):
            is_good = good and good.path == one.path
            if is_good or (folder and not inspect_checkpoint(one, folder, run, ()).flaw):
                self.kept, self.kept_score = one, scores[one]
                break
        self._is_last_good = bool(good and self.kept and good.path == self.kept.path)
        self.audit = self._audit_command(self.kept or good)

    @property
    def is_best_kept(self) -> bool:
        return self.best is not None and self.kept_score == self.best.score

    @property
    def caveat(self) -> str:
        """What keeps the run from being simply good, to follow "but"."""
        codes, names = [one.code for one in self.verdicts], list(zero_classes(self._run))
        if CLASS_ZERO in codes:
            return f"the AP of {listing(map(repr, names), 3)} is 0 or nearly 0"
        return "it ended inside its warmup" if IN_WARMUP in codes else ""

    @property
    def classes(self) -> list[tuple[str, float | None]]:
        """The AP of each class in the last validation, the worst first. None if it has no box."""
        found = self._run.scores[-1].classes if self._run.scores else {}
        worst_first = sorted(found.items(), key=lambda pair: inf if isnan(pair[1]) else pair[1])
        return [(name, None if isnan(ap) else ap) for name, ap in worst_first]

    def section(self) -> Section:
        return Section("Result", list(self._paragraphs()))

    def dump(self) -> dict[str, object]:
        best, kept = self.best, self.kept
        return {
            "last_map": self._run.score,
            "best": best
            and {
                "map": best.score,
                "epoch": best.epoch,
                "step": self._run.step_of(best) or None,
                "exists": self.is_best_kept if self._folder else None,
            },
            "best_checkpoint": kept and {"path": str(kept.path), "map": self.kept_score},
            "classes": dict(self.classes),
            "data_share": data_share(self._run),
            "audit": self.audit or None,
        }

    def _paragraphs(self) -> Iterator[Paragraph]:
        run = self._run
        if self.best and run.last.trains and (self._is_sound or self.best.score != run.score):
            yield from self._about_best(self.best)
        for verdict in self.verdicts:
            yield Paragraph(f"{verdict.subject} {verdict.advice}")
        if not (self._is_sound and self.best):
            return
        if not self.classes and run.last.settings.num_classes != (1,):
            metrics = run.scores[-1].metrics
            is_coco = not metrics or any("bbox_mAP" in name for name in metrics)
            how = setting(run, "classes") if is_coco else "the text log, which has VOC's table"
            yield Paragraph(f"The log has no AP for each class. To get it, use {how}.")
        if self.audit:
            yield Paragraph(f"{_AUDIT} run:")
            yield Paragraph(self.audit, "      ", "code")
        elif run.last.is_detectron2:
            options = "the val file as --annotations and its results as --predictions"
            yield Paragraph(f"{_AUDIT} give `mmguard audit` {options}.")
        else:
            yield Paragraph(f"{_AUDIT} give `mmguard audit` the run's config and a checkpoint.")

    def _about_best(self, best: Evaluation) -> Iterator[Paragraph]:
        run, is_last = self._run, best is self._run.scores[-1]
        step = run.step_of(best)
        when = f"after iteration {step:,}" if step else f"at line {best.line:,}"
        when = f"after epoch {best.epoch}" if best.epoch else when
        last = "That is the last validation." if is_last else f"The last is {run.score:.3g}."
        text = f"The best mAP is {best.score:.3g}, {when}. {last}"
        if is_last and self._is_last_good and self.is_best_kept:  # the answer names that file
            yield Paragraph(text)
            return
        if self.is_best_kept:
            text += " Its checkpoint is:"
        elif self._folder:
            text += " The folder has no usable checkpoint of the best one."
            text += "" if is_last else f" To keep it next time, use {setting(run, 'best')}."
            text += f" The best that is left has {self.kept_score:.3g}:" if self.kept else ""
        elif self._saved_as(best):
            text += f" It was saved as {self._saved_as(best)[0]}, but that is not beside this log."
        yield Paragraph(text)
        if self.kept:
            yield Paragraph(shell_word(self.kept.path), "      ", "code")

    def _saved_as(self, evaluation: Evaluation) -> list[str]:
        """Return the names of the checkpoints that the logs give for a validation."""
        starts, epoch = self._run.starts, evaluation.epoch
        unit, number = ("epoch", epoch) if epoch else ("iter", self._run.step_of(evaluation))
        name = f"{unit}_{number}.pth"
        names = [one for start in starts for one in start.best_saves if one.endswith(name)]
        return [*names, name] if any((unit, number) in one.saved for one in starts) else names

    def _audit_command(self, checkpoint: Checkpoint | None) -> str:
        """Return one only if its files are there."""
        folder, start = self._folder, self._run.last
        if folder and start.is_detectron2:
            results = folder.path / "inference/coco_instances_results.json"
            files = set(_ANNOTATIONS.findall(start.settings.text.split("Starting training")[-1]))
            if len(files) == 1 and results.is_file():
                given = (
                    f"--annotations {shell_word(files.pop())} --predictions {path_word(results)}"
                )
                return f"mmguard audit {given}"
        if not (folder and checkpoint):
            return ""
        launcher = Launcher(folder.path, self._run)
        if not (launcher.config_file and launcher.generation):
            return ""
        if all(one in self._run.starts for one in folder.starts if one.trains):
            return f"mmguard audit {path_word(folder.path)}"
        return f"mmguard audit {path_word(launcher.config_file)} {path_word(checkpoint.path)}"
