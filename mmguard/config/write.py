"""Apply changes to a copy of a config, and write them as a user can paste them.

A value of ``ABSENT`` removes the setting.
"""

from __future__ import annotations

import shlex
from typing import Any, Mapping, Sequence

from mmguard.config.tree import ABSENT, keys_of, value_at


def changed(config: Any, changes: Mapping[str, Any]) -> Any:
    """The copy shares all that stays the same."""
    for path, value in changes.items():
        config = _with(config, keys_of(path), value)
    return config


def as_options(changes: Mapping[str, Any]) -> list[str]:
    """Return words for ``--cfg-options``. Not every value survives that, so test them."""

    def show(value: Any) -> str:
        if not isinstance(value, (list, tuple)):
            return str(value)
        items = ",".join(map(show, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"

    words = []
    for path, value in changes.items():
        if isinstance(value, dict):
            words += as_options({f"{path}.{key}": item for key, item in value.items()})
        else:
            words.append(f"{'.'.join(map(str, keys_of(path)))}={show(value)}")
    return words


def as_command(options: Sequence[str]) -> list[str]:
    words = [shlex.quote(option) for option in options]
    lines = [f"--cfg-options {words[0]}", *(f"              {word}" for word in words[1:])]
    return [f"{line} \\" for line in lines[:-1]] + lines[-1:]


def as_python(changes: Mapping[str, Any], config: Any, own: Any, base: Any) -> list[str]:
    """Return lines for the end of a file that sets ``own``, and inherits ``base``."""
    lines, config = [], changed(config, changes)
    for path, value in changes.items():
        keys = keys_of(path)
        if value is ABSENT and _at(own, keys) is not ABSENT and _at(base, keys) is ABSENT:
            lines.append(f"del {_subscripted(keys)}")
            own = _with(own, keys, ABSENT)
            continue
        keys = keys[:-1] if value is ABSENT and keys[1:] else keys
        # Go down as far as the file has the settings. Below that, a list is replaced as a whole.
        depth = 1
        while depth < len(keys) and isinstance(_at(own, keys[:depth]), (dict, list)):
            depth += 1
        while isinstance(_at(own, keys[: depth - 1]), tuple):
            depth -= 1
        lists = (index for index, key in enumerate(keys) if isinstance(key, int) and index >= depth)
        keys = keys[: next(lists, len(keys))]
        value = None if _at(config, keys) is ABSENT else _at(config, keys)
        is_merged = all(isinstance(key, str) for key in keys) and _at(base, keys) is not ABSENT
        if is_merged and isinstance(value, dict):
            value = dict(_delete_=True, **value)
        for key in reversed(keys[depth:]):
            value = {key: value}
        lines += f"{_subscripted(keys[:depth])} = {as_source(value)}".split("\n")
        own = _with(own, keys[:depth], value)
    return lines


def _with(node: Any, keys: Sequence[Any], value: Any) -> Any:
    if not keys:
        return value
    key, rest = keys[0], keys[1:]
    if isinstance(key, int):
        items = list(node)
        items[key] = _with(items[key], rest, value)
        return type(node)(item for item in items if item is not ABSENT)
    settings = dict(node) if isinstance(node, dict) else {}
    settings[key] = _with(settings.get(key), rest, value)
    return {name: item for name, item in settings.items() if item is not ABSENT}


def _at(node: Any, keys: Sequence[Any]) -> Any:
    return value_at(node, "".join(f"[{k}]" if isinstance(k, int) else f".{k}" for k in keys))


def _subscripted(keys: Sequence[Any]) -> str:
    return str(keys[0]) + "".join(f"[{key!r}]" for key in keys[1:])


def as_source(value: Any, indent: str = "") -> str:
    """Write it as configs are written, with each dict of a list on a line of its own."""
    if isinstance(value, dict) and all(str(key).isidentifier() for key in value):
        items = (f"{key}={as_source(item, indent)}" for key, item in value.items())
        return f"dict({', '.join(items)})"
    if isinstance(value, list) and len(value) > 1 and all(isinstance(v, dict) for v in value):
        inner = f"{indent}    "
        return "[\n" + "".join(f"{inner}{as_source(v, inner)},\n" for v in value) + f"{indent}]"
    if isinstance(value, list):
        return f"[{', '.join(as_source(item, indent) for item in value)}]"
    if isinstance(value, tuple):
        return f"({', '.join(as_source(item, indent) for item in value)}{',' * (len(value) == 1)})"
    if isinstance(value, float) and value - value != 0:
        return f"float('{value}')"
    return value.__name__ if isinstance(value, type) else repr(value)
