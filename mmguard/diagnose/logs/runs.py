"""Read a log as a series of runs, each with its settings, its losses and its failures."""

from __future__ import annotations

import re
from typing import Iterable, Iterator

from mmguard.diagnose.logs.errors import Errors
from mmguard.diagnose.logs.failures import Failure, group
from mmguard.diagnose.logs.lines import Line
from mmguard.diagnose.logs.losses import Losses
from mmguard.diagnose.logs.progress import Progress, read_progress
from mmguard.diagnose.logs.settings import Settings, read_settings
from mmguard.findings import Position

_HEADER = 1 << 18  # characters of a run's other lines that are searched for its settings
_START = re.compile(
    r"(?:System e|E)nvironment(?: info)?:|Start running, host|Command Line Args:"
    r"|Starting training from iteration|resumed (?:from )?epoch"
)
_SCORE = re.compile(r"(?:Average Precision +\(AP\) @.{0,80}=|\| mAP [ |]{0,200}) (\d\.\d+)")


class Run:
    """One start of a program.

    Attributes:
        score: The best mAP in the last evaluation that gave one, and ``score_line`` its line.
        mismatch_line: The first line about a weight that did not load.
        guard_line: The first finding of mmguard's own hook.
    """

    def __init__(self, header: Iterable[str] = ()) -> None:
        self.header = list(header)
        self.losses = Losses()
        self.failures: list[Failure] = []
        self.loop = ""
        self.score: float | None = None
        self.score_line = 0
        self.mismatch_line = 0
        self.guard_line = 0
        self.last_line = 0
        self._errors = Errors()
        self._room = _HEADER - sum(map(len, self.header))
        self._settings: Settings | None = None
        self._switch_epoch: int | None = None

    @property
    def settings(self) -> Settings:
        self._settings = self._settings or read_settings("\n".join(self.header))
        return self._settings

    @property
    def has_begun(self) -> bool:
        return bool(self.loop or self._errors or self.failures)

    def is_over(self, progress: Progress) -> bool:
        """One rank's lines may trail another's, but not past an error."""
        return progress.loop == "train" and self.losses.goes_back(
            progress, 1 if self._errors else 3
        )

    def advance(self, line: Line, progress: Progress) -> None:
        if progress.loop != "train":
            trains = self.losses.count > 0
            self.loop = progress.loop if progress.loop != "bar" else "val" if trains else "test"
            self._note_score(line, progress.score)
            return
        before, loop = self.losses.last, self.loop
        if self.losses.add(line.number, progress, self._switch_epoch):
            self.loop = "train"
            if self._errors:
                self._close(before and before.position, loop, survived=True)

    def add(self, line: Line) -> None:
        self.last_line = line.number
        if "mmguard [" in line.text:
            self.guard_line, self._room = self.guard_line or line.number, 0
        if "size mismatch for" in line.text:
            self.mismatch_line = self.mismatch_line or line.number
        if self._errors.add(line) and line.number != self.mismatch_line:
            return
        if score := _SCORE.match(line.text):
            self._note_score(line, float(score[1]))
        elif self._room > 0:
            self._room -= len(line.text)
            self.header.append(line.text)
            if switch := re.search(r"initial_epoch=(\d{1,6})", line.text):
                self._switch_epoch = int(switch[1])

    def finish(self) -> Run:
        self._errors.finish(self.last_line)
        last = self.losses.last
        self._close(last and last.position, self.loop, survived=False)
        return self

    def _note_score(self, line: Line, score: float | None) -> None:
        if score is not None:
            is_same_table = self.score is not None and line.number - self.score_line < 3
            self.score = max(score, self.score or 0.0) if is_same_table else score
            self.score_line = line.number

    def _close(self, after: Position | None, loop: str, survived: bool) -> None:
        for failure in group(self._errors.take()):
            failure.after, failure.loop, failure.survived = after, loop, survived
            like = (f for f in self.failures if survived and f.first.kind is failure.first.kind)
            if known := next(like, None):
                known.first.count += failure.first.count
                known.first.last_line = failure.first.last_line
            else:
                self.failures.append(failure)


def read_runs(lines: Iterable[Line]) -> Iterator[Run]:
    """Give each run when it ends. Settings pasted after a failure count for its run."""
    run, previous = Run(), None
    for line in lines:
        while found := read_progress(line.text):
            if previous:
                yield previous
                previous = None
            if run.is_over(found[0]):
                yield run.finish()
                run = Run(run.header)
            run.advance(line, found[0])
            line = line._replace(text=found[1])
        if not line.text:
            continue
        if run.has_begun and _START.match(line.text):
            if previous:
                yield previous
            previous, run = run.finish(), Run()
        run.add(line)
    run.finish()
    if previous and not run.has_begun:
        previous.header += run.header
        yield previous
    else:
        yield from filter(None, (previous, run))
