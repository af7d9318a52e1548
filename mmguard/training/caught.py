"""Tell whether the code that asks for a batch would itself catch an error and go on."""

from __future__ import annotations

import ast
import linecache
import traceback
from functools import lru_cache
from types import FrameType

from mmguard.boundary import ignoring_errors

_ON_THE_WAY = (__name__, "mmguard.training.dataloader", "torch.")


def is_caught(kind: type) -> bool:
    """Look between the loader and the training loop. A ``try`` around the whole run ends it."""
    callers: list[tuple[FrameType, int]] = []
    for frame, line in traceback.walk_stack(None):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_ON_THE_WAY):
            continue
        if module.startswith("mmguard."):
            with ignoring_errors():  # such as source code that has changed on the disk
                return any(_catches(frame, line, kind) for frame, line in callers)
            break
        callers.append((frame, line))
    return False


def _catches(frame: FrameType, line: int, kind: type) -> bool:
    code = frame.f_code
    for block in _try_blocks(code.co_filename):
        if code.co_firstlineno <= block.lineno <= line < block.handlers[0].lineno:
            handler = next((h for h in block.handlers if _matches(h, kind, frame)), None)
            if handler and not any(isinstance(step, ast.Raise) for step in handler.body):
                return True
    return False


def _matches(handler: ast.ExceptHandler, kind: type, frame: FrameType) -> bool:
    if handler.type is None:
        return True
    classes = compile(ast.Expression(handler.type), "<except>", "eval")
    return issubclass(kind, eval(classes, frame.f_globals, frame.f_locals))


@lru_cache(maxsize=32)
def _try_blocks(file: str) -> list[ast.Try]:
    tree = ast.parse("".join(linecache.getlines(file)))
    return [node for node in ast.walk(tree) if isinstance(node, ast.Try) and node.handlers]
