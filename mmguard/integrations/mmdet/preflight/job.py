"""What the stages of one ``mmguard check`` share."""

from __future__ import annotations

import traceback
from dataclasses import dataclass
from typing import Any

from mmguard.findings import Code, one_line
from mmguard.integrations.mmdet.classes import configured_hook
from mmguard.integrations.mmdet.preflight.config import model_settings
from mmguard.preflight.images import ProgressCallback
from mmguard.preflight.review import Review
from mmguard.report.problems import Problem, Severity, problem

_BUILD_FIXES = {
    "unexpected keyword argument 'classes'": "On 3.x, write metainfo=dict(classes=...).",
    "unexpected keyword argument 'metainfo'": "On 2.x, write classes=(...).",
    "is not in the": "Check the spelling, and that custom_imports names the module of that class.",
    "No such file": "Correct that path. A relative one starts at the folder that you run from.",
}


@dataclass
class Job:
    """``setup`` is the generation's module of that name. ``quick`` opens no image and no batch."""

    setup: Any
    config: Any
    review: Review
    quick: bool
    progress: ProgressCallback

    @property
    def model(self) -> Any:
        return model_settings(self.config)

    @property
    def splits(self) -> dict[str, tuple[str, Any]]:
        """Each split's key path in the config, and its dataset's settings."""
        return {split: (key_path, part) for split, key_path, part in self.setup.splits(self.config)}

    @property
    def label_options(self) -> tuple[int | None, Any]:
        """The hook's ``num_classes`` and ``ignore_labels``."""
        hook = configured_hook(self.config)
        return hook.get("num_classes"), hook.get("ignore_labels", ())

    @property
    def has_errors(self) -> bool:
        return not self.review.passes(strict=False)

    def cannot_build(self, error: Exception, what: str, key_path: str, split: str = "") -> None:
        fix = next((fix for sign, fix in _BUILD_FIXES.items() if sign in str(error)), "")
        subject = f"{what} cannot be built"
        self.review.add(
            [raised(error, Code.BUILD_ERROR, subject, fix=fix, settings=(key_path,))], split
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
