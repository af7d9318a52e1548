"""Find the source line and the module that an operation was called from."""

from __future__ import annotations

import linecache
import os
import re
import sys
import traceback
from types import FrameType
from typing import Iterator, NamedTuple

import torch

from mmguard.diagnosis.stock_code import INSTALLED, OUR_FOLDER

_TORCH = os.path.dirname(torch.__file__) + os.sep
_SAFE_OPS = os.path.join(OUR_FOLDER, "ops", "")


class SourceLine(NamedTuple):
    file: str
    number: int
    function: str

    @property
    def location(self) -> str:
        file = INSTALLED.sub("", self.file)
        here = os.getcwd() + os.sep
        if file.startswith(here):
            file = file[len(here) :]
        return f"{file}:{self.number}"

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.number).strip()
        return f"{self.location}, in {self.function}" + (f": {source}" if source else "")


class Site(NamedTuple):
    """Where an operation was called.

    Attributes:
        modules: Those whose methods are running, from the innermost.
        line: The innermost line outside torch and mmguard.
        own_line: The innermost line of the model that is not in an installed package.
    """

    modules: tuple[torch.nn.Module, ...] = ()
    line: SourceLine | None = None
    own_line: SourceLine | None = None
    in_safe_op: bool = False

    def module_name(self, model: torch.nn.Module | None = None) -> str:
        """Return the innermost module's path in ``model``, or else in the outermost module."""
        if not self.modules:
            return ""
        roots = self.modules if model is None else (*self.modules, model)
        for root in reversed(roots):
            found = (name for name, module in root.named_modules() if module is self.modules[0])
            name = re.sub(r"^(module(\.|$))+", "", next(found, ""))
            if name:
                return name
        return type(self.modules[0]).__name__

    def describe(self) -> Iterator[str]:
        if self.line:
            yield f"At {self.line}"
        if self.own_line and self.own_line != self.line:
            yield f"Called from {self.own_line}"


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(OUR_FOLDER)


def current_site(
    until: FrameType | None = None, start: FrameType | None = None, line: int | None = None
) -> Site:
    """Read the call stack, from the caller or from ``start`` at ``line``, out to ``until``."""
    modules: list[torch.nn.Module] = []
    innermost = own_line = confirmed = None
    in_safe_op = False
    frame: FrameType | None = start or sys._getframe(1)
    while frame is not None and frame is not until:
        code = frame.f_code
        if is_ours(frame):
            in_safe_op = in_safe_op or code.co_filename.startswith(_SAFE_OPS)
        elif not (own_line or code.co_filename.startswith((_TORCH, "<frozen"))):
            number = line if line and frame is start else frame.f_lineno
            found = SourceLine(code.co_filename, number, code.co_name)
            innermost = innermost or found
            own_line = None if INSTALLED.match(code.co_filename) else found
        if code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if isinstance(owner, torch.nn.Module):
                modules.append(owner)
                confirmed = own_line  # lines outside the outermost module only start the loop
        frame = frame.f_back
    return Site(tuple(modules), innermost, confirmed, in_safe_op)


def error_site(error: BaseException) -> Site:
    """Return where an error was first raised. A registry raises it again, with more words."""
    while type(error.__context__) is type(error) and str(error.__context__) in str(error):
        error = error.__context__  # type: ignore[assignment]
    modules: list[torch.nn.Module] = []
    innermost = own_line = in_model = None
    for frame, number in traceback.walk_tb(error.__traceback__):
        code, owner = frame.f_code, frame.f_locals.get("self")
        if code.co_name == "build_from_cfg":  # this line and its caller's are not informative
            innermost = own_line
        elif not (is_ours(frame) or code.co_filename.startswith((_TORCH, "<"))):
            innermost = SourceLine(code.co_filename, number, code.co_name)
            own_line = own_line if INSTALLED.match(code.co_filename) else innermost
        if isinstance(owner, torch.nn.Module) and code.co_name != "__init__":
            modules.insert(0, owner)
            in_model = innermost
    return Site(tuple(modules), innermost, own_line or in_model)
