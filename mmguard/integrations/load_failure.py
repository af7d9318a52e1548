"""The finding for a sample that could not be loaded, in any framework."""

from __future__ import annotations

import traceback

from mmguard.findings import Action, Code, Facts, Finding, Location, advise


def load_failure(
    error: Exception, index: object, file: str | None, transform: str | None, fix: str, *notes: str
) -> Finding:
    """``notes`` are further details. They follow the error and its place."""
    origin, kind = traceback.extract_tb(error.__traceback__)[-1], type(error).__name__
    message = " ".join(str(error).split())[:300] or origin.line
    details = (
        f"{transform or 'The dataset'} raised {kind}: {message}",
        f"Raised at {origin.filename}:{origin.lineno}, in {origin.name}.",
        *notes,
    )
    trace = "".join(traceback.format_tb(error.__traceback__))
    return Finding(
        Code.PIPELINE_ERROR,
        Action.REPLACE,
        file or f"sample {index} of the dataset",
        details,
        advise(fix),
        Location((file,) if file else ()),
        Facts(transform=transform, error=kind, traceback=trace),
    )
