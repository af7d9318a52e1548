"""Turn the text of a config into plain values, without running it.

The text is what a framework wrote out: a dumped file, the copy in a checkpoint, or a part of a log.
"""

from __future__ import annotations

import ast
import operator
import re
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

MAX_SIZE = 1 << 20  # characters
# A dump has spaces around the = of a top-level setting, and none around that of a keyword.
_SETTING = re.compile(r"(?<![\w.])[A-Za-z_]\w{0,100} = (?=\S)")
_TOKEN = re.compile(r"""'[^'\n]*'|"[^"\n]*"|#.*|[()\[\]{}\n]""")
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}


class _Absent:
    def __repr__(self) -> str:
        return "not set"


# Stands for a setting that is missing, and for one whose value only running the config would give.
ABSENT: Any = _Absent()


def read_config(path: Path) -> dict[str, Any]:
    """Return the settings of a dumped config, or none if there is no such file."""
    if not path.is_file() or path.stat().st_size > MAX_SIZE:
        return {}
    return parse_config(path.read_text(encoding="utf-8", errors="replace"))


def parse_config(text: str) -> dict[str, Any]:
    """Return the top-level settings. If the text is not valid Python, return none."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the backslashes in a Windows path
            return {
                node.targets[0].id: literal(node.value)
                for node in ast.parse(text).body
                if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
            }
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return {}


def find_config(text: str) -> dict[str, Any]:
    """Return the whole settings in any text, such as a bug report with a part of a config."""
    settings: dict[str, Any] = {}
    for statement in _statements(text):
        settings = {**parse_config(statement), **settings}
    return settings


def literal(node: ast.AST, variables: Mapping[str, Any] | None = None) -> Any:
    """Return the value of literals, ``dict(...)``, ``range(...)``, arithmetic and ``variables``.

    Other code is ``ABSENT``.
    """
    value = partial(literal, variables=variables)
    if isinstance(node, ast.Call):
        return _call(node, value)
    if isinstance(node, ast.Dict):
        return _joined([(key and value(key), value(v)) for key, v in zip(node.keys, node.values)])
    if isinstance(node, ast.List):
        return [value(item) for item in node.elts]
    if isinstance(node, ast.Tuple):
        return tuple(value(item) for item in node.elts)
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return ABSENT if variables is None else _expression(node, variables)


def _expression(node: ast.AST, variables: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.Name):
        return variables.get(node.id, ABSENT)
    if isinstance(node, ast.Attribute):  # _base_.name
        owner = literal(node.value, variables)
        return owner.get(node.attr, ABSENT) if isinstance(owner, dict) else ABSENT
    if isinstance(node, ast.Set) and len(node.elts) == 1:  # {{_base_.name}}
        return _expression(node.elts[0], variables)
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        sides = literal(node.left, variables), literal(node.right, variables)
        with suppress(TypeError, ZeroDivisionError):
            return _ARITHMETIC[type(node.op)](*sides)
    return ABSENT


def _call(node: ast.Call, value: Callable[[ast.AST], Any]) -> Any:
    name = getattr(node.func, "id", "")
    arguments = [value(argument) for argument in node.args]
    if name == "dict":
        named = [(item.arg, value(item.value)) for item in node.keywords]
        return _joined([*((None, given) for given in arguments), *named])
    if name == "range" and len(arguments) in (1, 2) and all(type(n) is int for n in arguments):
        return range(*arguments)
    return ABSENT


def _joined(pairs: list[tuple[Any, Any]]) -> Any:
    """Make a dict. A key of None stands for ``**``."""
    joined = {}
    for key, value in pairs:
        if key is not None:
            joined[key] = value
        elif isinstance(value, dict):
            joined.update(value)
        else:
            return ABSENT
    return joined


def _statements(text: str) -> Iterator[str]:
    """Each ends where its brackets close, at the end of its line, or at the next setting."""
    starts = [match.start() for match in _SETTING.finditer(text)]
    for start, end in zip(starts, [*starts[1:], len(text)]):
        depth = 0
        for token in _TOKEN.finditer(text, start, end):
            if token[0] in "([{":
                depth += 1
            elif token[0] in ")]}":
                depth -= 1
            if depth <= 0:
                end = token.end()
                break
        yield text[start:end]
