"""What ``--fix`` has done, for the terminal and as JSON."""

from __future__ import annotations

import os
import shlex
import textwrap
from dataclasses import dataclass, field
from typing import Any, Iterator, Mapping, Sequence

from mmguard.check.repair.log import DROP, Reason, Repair
from mmguard.check.repair.review import Review
from mmguard.check.result import Result
from mmguard.config.write import as_source
from mmguard.findings import Finding, Severity, counted, listing

_MOVES = "This changes the {} set, so its mAP may differ from that of earlier runs."
_CONVERTED = "Look at the converted boxes with --html: only a picture shows if x and y are swapped."


@dataclass(repr=False)
class FixResult(Result):
    """The check of the new config. ``fixed`` has the findings whose fix that config holds."""

    changes_file: str = ""
    repairs: Sequence[Repair] = ()
    refusals: Mapping[str, str] = field(default_factory=dict)
    fixed: Sequence[Finding] = ()
    review: Review = field(default_factory=Review)

    def dump(self) -> dict[str, Any]:
        files = [
            {
                "splits": done.splits,
                "file": done.original.ann_file,
                "copy": done.copy and done.copy.ann_file,
                "changes_metric": done.moves_the_metric,
                "changes": [
                    dict(action=why.action, code=str(why.code), reason=why.words, count=count)
                    for why, count in done.counts.items()
                ],
            }
            for done in self.repairs
        ]
        settings = [
            dict(
                code=str(item.code),
                subject=item.subject,
                settings=list(item.config_fixes[0].changes),
            )
            for item in self.fixed
        ]
        done: dict[str, Any] = dict(changes_file=self.changes_file, files=files, settings=settings)
        if self.review.path:
            done["decisions"] = dict(
                accepted=len(self.review.accepted), applied=self.review.applied
            )
        return {**super().dump(), "fix": {**done, "not_repaired": dict(self.refusals)}}

    def blocks(self) -> Iterator[list[str]]:
        config = shlex.quote(self.config)
        is_done = all(item.severity is Severity.NOTE for item in self.findings)
        yield from (list(self._file(done)) for done in self.repairs)
        yield [f"{file}: not repaired, because {why}" for file, why in self.refusals.items()]
        if self.review.path:
            accepted = counted(len(self.review.accepted), "accepted decision")
            yield [f"Applied {self.review.applied:,} of {accepted} in {self.review.path}."]
        if self.fixed:
            lines = (f"  {line}" for item in self.fixed for line in remarks(item))
            yield ["The new config has these fixes, which follow from your files:", *lines]
        if not is_done:
            yield ["The new config was checked. These findings need your decision:"]
        yield from super().blocks()
        yield [
            f"All changes, and all cases that remain, are listed in {self.changes_file}.",
            f"Train with {config}."
            if is_done
            else f"When you have corrected these, check {config} again and train with it.",
        ]

    def _file(self, done: Repair) -> Iterator[str]:
        title = f"{', '.join(done.splits)}: {done.original.ann_file}"
        if not done.copy:
            left = (item for item in self.findings if item.severity is not Severity.NOTE)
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
            verb = "added" if reason is Reason.ADDED else verb
            if reason is not Reason.FOLLOWS:  # which would count a box twice
                yield f"{count:>9,}  {verb:8}  {reason.words}"
        if Reason.NAMED_FORMAT in done.counts:
            yield f"  {_CONVERTED}"
        if done.moves_the_metric:
            yield "  " + _MOVES.format(listing(split for split in done.splits if split != "train"))


def remarks(found: Finding) -> list[str]:
    changes = found.config_fixes[0].changes.items()
    values = (f"  {key} = {textwrap.shorten(as_source(value), 100)}" for key, value in changes)
    return [f"[{found.code}] {found.subject}", *values]
