"""What ``--fix`` has done, for the terminal and as JSON."""

from __future__ import annotations

import os
import shlex
import textwrap
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

from mmguard.check.repair.log import DROP, Reason, Repair
from mmguard.check.result import Review
from mmguard.check.text import render_review
from mmguard.config.write import as_source
from mmguard.findings import Finding, Severity, listing
from mmguard.report.text import printable

_MOVES = "This changes the {} set, so its mAP may differ from that of earlier runs."
_CONVERTED = "Look at the converted boxes with --html: only a picture tells x, y from y, x."


class Outcome(NamedTuple):
    """``review`` is the check of the new config, and ``fixed`` the findings whose fix it holds."""

    review: Review
    changes_file: str
    repairs: Sequence[Repair]
    refusals: Mapping[str, str]
    fixed: Sequence[Finding]

    def dump(self, strict: bool) -> dict[str, Any]:
        files = [
            {
                "splits": done.splits,
                "file": done.original.ann_file,
                "copy": done.copy and done.copy.ann_file,
                "changes_metric": done.moves_the_metric,
                "changes": [
                    dict(action=why.action, code=why.code.value, reason=why.words, count=count)
                    for why, count in done.counts.items()
                ],
            }
            for done in self.repairs
        ]
        settings = [
            dict(
                code=item.code.value,
                subject=item.subject,
                settings=list(item.config_fixes[0].changes),
            )
            for item in self.fixed
        ]
        done = dict(changes_file=self.changes_file, files=files, settings=settings)
        return {**self.review.dump(strict), "fix": {**done, "not_repaired": dict(self.refusals)}}

    def render(self, strict: bool) -> str:
        review, config = self.review, shlex.quote(self.review.config)
        is_done = review.passes(strict=True)
        blocks = [list(self._file(done)) for done in self.repairs]
        blocks.append([f"{file}: not repaired, as {why}" for file, why in self.refusals.items()])
        if self.fixed:
            blocks.append(["The new config has these fixes, which follow from your files:"])
            blocks[-1] += (f"  {line}" for item in self.fixed for line in remarks(item))
        decide = "" if is_done else " Only you can decide on what it finds."
        blocks.append([f"The check of the new config.{decide}"])
        last = [
            f"Each change, and each case that is left, is in {self.changes_file}.",
            f"Train with {config}."
            if is_done
            else f"Then check {config} again, and train with it.",
        ]
        before, after = (
            ["\n".join(map(printable, block)) for block in part if block]
            for part in (blocks, [last])
        )
        return "\n\n".join([*before, render_review(review, strict), *after])

    def _file(self, done: Repair) -> Iterator[str]:
        title = f"{', '.join(done.splits)}: {done.original.ann_file}"
        if not done.copy:
            left = (item for item in self.review.problems if item.severity is not Severity.NOTE)
            is_sound = not any(
                item.cases and set(item.location.splits) & set(done.splits) for item in left
            )
            yield f"{title}: {'nothing to repair' if is_sound else 'not changed; see below'}"
        else:
            folder = os.path.dirname(self.changes_file)
            copy = os.path.relpath(done.copy.ann_file, os.path.abspath(folder))
            yield f"{title} -> {os.path.join(folder, copy)}"
        for reason, count in done.counts.items():
            verb = "dropped" if reason.action == DROP else "repaired"
            yield f"{count:>9,}  {verb:8}  {reason.words}"
        if Reason.NAMED_FORMAT in done.counts:
            yield f"  {_CONVERTED}"
        if done.moves_the_metric:
            yield "  " + _MOVES.format(listing(split for split in done.splits if split != "train"))


def remarks(found: Finding) -> list[str]:
    changes = found.config_fixes[0].changes.items()
    values = (f"  {key} = {textwrap.shorten(as_source(value), 100)}" for key, value in changes)
    return [f"[{found.code.value}] {found.subject}", *values]
