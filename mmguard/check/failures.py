"""An error that the run itself would raise."""

from __future__ import annotations

import re
import traceback
from contextlib import contextmanager
from typing import Iterator

import torch

from mmguard.boundary import ignoring_errors
from mmguard.diagnosis.error_context import badly_called, describe_call
from mmguard.diagnosis.isolation import CopyError
from mmguard.diagnosis.sites import error_site, is_ours
from mmguard.diagnosis.stock_code import is_users_addition
from mmguard.errors import advice_for
from mmguard.findings import Code, Finding, Severity, one_line, quote
from mmguard.integrations.mmdet.framework import Skipped
from mmguard.report.problems import problem
from mmguard.training.oom import is_out_of_memory

_NEEDS_NETWORK = re.compile(r"it would download|huggingface\.co|[Oo]ffline mode")
_LACKS_DATA = re.compile(r"missing \d.*'(gt_|proposals)")  # which the pipeline does not collect
_NEEDS_GPU = re.compile(r"(?i)\bcuda\b|\bgpus?\b|\bcpu\b.*not (found|supported)|not.* (on|for) cpu")


class Failure(Exception):
    """The run would raise an error here.

    Attributes:
        text: The error's message.
        scope: The key path of the part that failed. It is "" if the mistake is in the user's code.
        depth: How far it came. A change that gets further is a step towards the fix.
    """

    def __init__(
        self, finding: Finding, text: str, scope: str, depth: tuple[int, ...] = ()
    ) -> None:
        super().__init__(text)
        self.finding, self.text, self.scope, self.depth = finding, text, scope, depth


def as_failure(
    error: Exception,
    code: Code,
    subject: str,
    scope: str,
    split: str = "",
    depth: tuple[int, ...] = (),
    model: torch.nn.Module | None = None,
    runs_model: bool = False,
) -> Exception:
    """Return ``Failure`` for a mistake in the set-up, and ``Skipped`` for a limit of the CPU."""
    if _NEEDS_NETWORK.search(str(error)):
        return Skipped("it would download weights")
    if isinstance(error, (Skipped, Failure)):
        return error
    if isinstance(error, CopyError):
        return Skipped(str(error))
    if "process group has not been initialized" in str(error):
        return Skipped("it needs a launcher")
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    if code is Code.STEP_ERROR and all(map(is_ours, frames)):
        return Skipped(f"mmguard cannot make or run such a batch ({one_line(error)})")
    if (runs_model or scope == "model") and (
        is_out_of_memory(error) or _NEEDS_GPU.search(str(error))
    ):
        return Skipped(f"it does not run on this CPU ({one_line(error)})")
    site = error_site(error)
    is_inner = site.modules and type(site.modules[0]) is not type(model)  # it may be a copy
    module = site.module_name(model) if model and is_inner else ""
    context: list[str] = []
    advice, place = advice_for(error), f"{scope}.{module}" if module else scope
    with ignoring_errors():  # it looks at objects of the user's
        context += describe_call(error)
        kind, method = badly_called(error)
        if kind and is_users_addition(getattr(kind, method)) and not _LACKS_DATA.search(str(error)):
            advice, place = f"Change {kind.__name__}.{method} to take the call's arguments.", ""
    finding = problem(
        Severity.ERROR,
        code,
        subject,
        quote(error),
        f"In the module {module}." if module else "",
        *site.describe(),
        *context,
        *vars(error).get("forward_lines", ()),
        fix=advice,
        splits=(split,) if split else (),
        settings=() if model else (scope,),
    )
    text = f"{quote(error)} {site.line or ''}"
    return Failure(finding, text, place, depth)


@contextmanager
def failing_as(code: Code, subject: str, scope: str, split: str = "") -> Iterator[None]:
    """Enclose the user's code. What it raises goes through ``as_failure``."""
    try:
        yield
    except Exception as error:
        raise as_failure(error, code, subject, scope, split) from error


def reason_of(error: Exception) -> str:
    """Say why something could not be done, to follow "because"."""
    if isinstance(error, Failure):
        return error.finding.subject
    return str(error) if isinstance(error, Skipped) else f"it raised {quote(error)}"
