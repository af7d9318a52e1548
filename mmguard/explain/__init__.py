"""Read a log or a work folder, and say what went wrong. Needs no torch.

``reader`` turns a log into ``Start``s, one for each time that a program was started. ``folder``
does that for each log in a folder. A ``Run`` is the starts that resumed each other. The findings
come from its errors (``error_findings``) and its numbers (``loss_findings``). ``explanation``
gathers them, for ``text``, ``as_json`` and ``page``.
"""

from __future__ import annotations

import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mmguard.explain.explanation import Explanation


class _CallablePackage(ModuleType):
    """``mmguard.explain`` is both this package and the function that users call."""

    def __call__(self, path: str | os.PathLike[str], *, verbose: bool = False) -> Explanation:
        """Explain a log or a work folder. The result prints as the command does."""
        from mmguard.explain.explanation import explain

        return explain(path, verbose=verbose)


sys.modules[__name__].__class__ = _CallablePackage
