"""The decisions of one ``--fix``: which file each is meant for, and what has come of them."""

from __future__ import annotations

import os
from functools import lru_cache
from pathlib import Path
from typing import Mapping, Sequence

from mmguard.audit.decisions import Decision, read_decisions
from mmguard.audit.result import Kind
from mmguard.check.repair.decisions import APPLIED
from mmguard.check.repair.log import Repair
from mmguard.data.source import Form, Source
from mmguard.findings import Case, Code, Finding, GuardError, Severity, counted, listing
from mmguard.report.problems import first_cases, problem_in
from mmguard.report.text import indented, printable


class Review:
    """Raises ``GuardError`` for a file that is not one of decisions. A ``path`` of "" has none."""

    def __init__(self, path: str = "") -> None:
        self.path = path
        self._decisions = read_decisions(path) if path else []
        self.accepted = [decision for decision in self._decisions if decision.is_accepted]
        self.unapplied: list[Case] = []

    @property
    def applied(self) -> int:
        return len(self.accepted) - len(self.unapplied)

    def share_out(self, sources: Sequence[Source]) -> list[list[Decision]]:
        """Give each decision to the file that was audited, or else to those most like it.

        So a project may have moved, and train and val may have the same ids and names.
        """
        parts = lru_cache(maxsize=None)(lambda path: Path(os.path.realpath(path)).parts[::-1])

        def likeness(decision: Decision, source: Source) -> tuple[bool, bool, int]:
            own, audited = source.ann_file, decision.annotation_file
            if source.form is Form.VOC:
                own, audited = source.xml_root, os.path.dirname(audited)
            same_ending = len(os.path.commonprefix([parts(own), parts(audited)]))
            return parts(own) == parts(audited), source.split == decision.split, same_ending

        shares: list[list[Decision]] = [[] for _ in sources]
        for decision in self._decisions:
            if not decision.annotation_file:
                continue
            scores = [likeness(decision, source) for source in sources]
            # Without a label or other boxes, only the file's name shows where an image belongs.
            has_proof = decision.kind is not Kind.MISSING_BOX or decision.image_boxes
            for share, score in zip(shares, scores):
                if score == max(scores) and (score[-1] or has_proof):
                    share.append(decision)
        return shares

    def conclude(self, repairs: Sequence[Repair], refusals: Mapping[str, str]) -> None:
        """Find those that no file has taken. Raises ``GuardError`` if that is all of them."""
        self.unapplied = []
        for decision in self.accepted:
            number = decision.number
            outcomes = [done.decided[number] for done in repairs if number in done.decided]
            if APPLIED not in outcomes:
                cause = outcomes[0] if outcomes else _why_nowhere(decision, repairs, refusals)
                text = f"{decision}: {printable(cause)}."
                place = decision.file, decision.annotation_id, decision.image_id
                self.unapplied.append(Case(*place, text, decision.annotation_file))
        if self.accepted and not self.applied:
            subject = f"none of the accepted decisions in {self.path} can be applied."
            raise GuardError(indented([subject, *first_cases(self.unapplied)]))

    def findings(self) -> list[Finding]:
        if not self.unapplied:
            return []
        share = f"{len(self.unapplied):,} of {counted(len(self.accepted), 'accepted decision')}"
        found = problem_in(
            self.unapplied,
            Severity.WARNING,
            Code.LABEL_DECISION,
            f"{share} in {self.path} could not be applied",
            fix="If these labels are still wrong, correct them in your annotation tool, "
            "or audit the new config.",
        )
        return [found]


def _why_nowhere(decision: Decision, repairs: Sequence[Repair], refusals: Mapping[str, str]) -> str:
    if not decision.annotation_file:
        return (
            "only your own dataset class can read its annotations, so --fix cannot write them. "
            "Apply the decisions with a script of yours"
        )
    audited = f"it was made for {decision.annotation_file}"
    if refusals:
        file, why = next(iter(refusals.items()))
        return f"{audited}. No other file has its image, and {file} is not repaired, because {why}"
    files = listing(done.original.ann_file for done in repairs)
    return f"{audited}, and the config ({files}) does not have that image there"
