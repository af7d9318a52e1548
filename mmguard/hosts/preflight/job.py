"""What the stages of one ``mmguard check`` share."""

from __future__ import annotations

import traceback
from dataclasses import dataclass
from typing import Any

from mmguard.checks.preflight.images import Progress
from mmguard.checks.settings import type_name, walk
from mmguard.findings import Code
from mmguard.hosts.preflight.config import model_settings
from mmguard.report.review import Problem, Review, Severity, problem

_BUILD_FIXES = {
    "unexpected keyword argument 'classes'": "On 3.x, write metainfo=dict(classes=...).",
    "unexpected keyword argument 'metainfo'": "On 2.x, write classes=(...).",
    "is not in the": "Check the spelling, and that custom_imports names the module of that class.",
    "No such file": "Correct that path. A relative one starts at the folder that you run from.",
}


@dataclass
class Job:
    """``host`` is the generation's ``setup`` module. ``quick`` opens no image and runs no batch."""

    host: Any
    config: Any
    review: Review
    quick: bool
    progress: Progress

    @property
    def model(self) -> Any:
        return model_settings(self.config)

    @property
    def splits(self) -> dict[str, tuple[str, Any]]:
        """Each split's place in the config, and its data set's settings."""
        return {split: (place, part) for split, place, part in self.host.splits(self.config)}

    @property
    def label_options(self) -> tuple[int | None, Any]:
        """The hook's ``num_classes`` and ``ignore_labels``."""
        hooks = (node for _, node in walk(self.config.get("custom_hooks")))
        hook = next((node for node in hooks if type_name(node) == "NanGuardHook"), {})
        return hook.get("num_classes"), hook.get("ignore_labels", ())

    @property
    def has_errors(self) -> bool:
        return not self.review.passes(strict=False)

    def cannot_build(self, error: Exception, what: str, place: str, split: str = "") -> None:
        fix = next((fix for sign, fix in _BUILD_FIXES.items() if sign in str(error)), "")
        subject = f"{what} cannot be built"
        self.review.add(
            [raised(error, Code.BUILD_ERROR, subject, fix=fix, settings=(place,))], split
        )


def raised(error: Exception, code: Code, subject: str, **more: Any) -> Problem:
    origin = traceback.extract_tb(error.__traceback__)[-1]
    return problem(
        Severity.ERROR,
        code,
        subject,
        f"{type(error).__name__}: {one_line(error) or origin.line}",
        f"Raised at {origin.filename}:{origin.lineno}, in {origin.name}.",
        **more,
    )


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:400]
