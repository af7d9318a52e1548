"""Read a config's files as text, for a process in which they must not run again.

Only plain assignments are understood. A variable that other code sets or changes is left out, and
a nested value that needs code is ``ABSENT``.
"""

from __future__ import annotations

import ast
import operator
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Mapping

from mmguard.config.files import NO_FILE, ConfigFile
from mmguard.config.tree import ABSENT, literal, value_at

_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}


def parse_lineage(file: str) -> ConfigFile:
    """Return ``NO_FILE`` if the file or one of its bases cannot be read in this way."""
    try:
        return _parse(os.path.abspath(file))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return NO_FILE


def _parse(file: str) -> ConfigFile:
    statements = ast.parse(Path(file).read_text("utf-8")).body
    if not file.endswith(".py") or any(isinstance(item, ast.With) for item in statements):
        raise ValueError("it is not Python, or it imports its bases with read_base()")
    known: dict[str, Any] = {}
    bases: list[ConfigFile] = []
    unknown: set[str] = set()
    for statement in statements:
        target = statement.targets[0] if isinstance(statement, ast.Assign) else None
        if not (isinstance(statement, ast.Assign) and isinstance(target, ast.Name)):
            touched = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
            known.update(dict.fromkeys(touched & set(known), ABSENT))
            unknown |= touched
            continue
        value = literal(statement.value, lambda node: _evaluate(node, known))
        if target.id == "_base_":
            names = value if isinstance(value, (list, tuple)) else [value]
            bases = [_parse(_find_base(name, file)) for name in names]
            value = ConfigFile(file, {}, {}, bases).base
        known[target.id] = value
    own = {name: value for name, value in known.items() if name != "_base_"}
    merged = _merge(own, ConfigFile(file, {}, {}, bases).base)
    unknown |= {name for name, value in own.items() if value is ABSENT}
    for name in unknown:
        own.pop(name, None)
        merged.pop(name, None)
    return ConfigFile(file, own, merged, bases)


def _find_base(name: object, child: str) -> str:
    if not isinstance(name, str):
        raise ValueError("code names the base")
    package, _, path = name.rpartition("::")
    if not package:
        return os.path.abspath(os.path.join(os.path.dirname(child), path))
    spec = find_spec(package) if package.isidentifier() else None
    if not (spec and spec.origin):
        raise ValueError(f"{package} is not installed")
    return os.path.join(os.path.dirname(spec.origin), ".mim", "configs", path)


def _evaluate(node: ast.AST, known: Mapping[str, Any]) -> Any:
    """Understand variables, ``_base_.name``, ``{{_base_.name}}`` and arithmetic."""
    if isinstance(node, ast.Name):
        return known.get(node.id, ABSENT)
    if isinstance(node, ast.Attribute):
        return value_at(_evaluate(node.value, known), node.attr)
    if isinstance(node, ast.Set) and len(node.elts) == 1:
        return _evaluate(node.elts[0], known)
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        sides = [literal(n, lambda part: _evaluate(part, known)) for n in (node.left, node.right)]
        try:
            return _ARITHMETIC[type(node.op)](*sides)
        except (TypeError, ZeroDivisionError):
            return ABSENT
    return ABSENT


def _merge(own: Mapping[str, Any], base: Mapping[str, Any]) -> dict[str, Any]:
    """Merge as both generations do: dicts key by key, unless one has ``_delete_=True``."""
    merged = dict(base)
    for key, value in own.items():
        if isinstance(value, dict):
            keeps = isinstance(base.get(key), dict) and not value.get("_delete_")
            value = _merge(value, base[key] if keeps else {})
        if key != "_delete_":
            merged[key] = value
    return merged
