"""Open an incident's files for a replay, with or without trust in whoever made them."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from mmguard.diagnosis.incident import (
    BATCH,
    MODEL,
    WEIGHTS,
    Incident,
    IncidentSummary,
    load,
    read_with,
)
from mmguard.findings import GuardError, quote
from mmguard.replay.trust import foreign_code
from mmguard.replay.unpickling import load_restricted
from mmguard.report.text import printable


class IncidentReader(NamedTuple):
    """Without trust, it refuses an incident that names any code but the framework's."""

    folder: Path
    is_trusted: bool

    def incident(self, summary: IncidentSummary) -> Incident:
        if self.is_trusted:
            return Incident.of(summary, load(self.folder / BATCH), load(self.folder / MODEL))
        names = [BATCH, MODEL, WEIGHTS] if (self.folder / WEIGHTS).exists() else [BATCH, MODEL]
        files = {name: read_with(load_restricted, self.folder / name) for name in names}
        foreign = [f"{name}: {item}" for name, file in files.items() for item in file.refused]
        try:
            incident = Incident.of(summary, files[BATCH].content, files[MODEL].content)
            foreign += foreign_code(incident)
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
            if not foreign:
                shown = printable(str(self.folder))
                raise GuardError(f"{shown} is damaged: {printable(quote(error))}") from None
        if foreign:
            raise GuardError(
                "this incident names code or files that are not part of torch or the framework. "
                "Nothing was run. If you trust whoever made it, replay it with --trust.\n"
                + "\n".join(f"  {printable(item)}" for item in foreign)
            )
        return incident

    def weights(self, path: Path) -> Any:
        """Read a checkpoint that the incident names. Only its tensors are needed."""
        return load(path) if self.is_trusted else read_with(load_restricted, path).content
