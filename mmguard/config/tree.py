"""Walk, compare and change a config, which is nested dicts and lists."""

from __future__ import annotations

import re
from typing import Any, Iterator, Mapping, Sequence

from mmguard.config.read import ABSENT


def walk(node: Any, path: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Return each dict with its path, such as ``model.roi_head.bbox_head[1]``, parents first."""
    if isinstance(node, dict):
        yield path, node
        for key, child in list(node.items()):
            yield from walk(child, f"{path}.{key}" if path else str(key))
    elif isinstance(node, (list, tuple)):
        for index, child in enumerate(node):
            yield from walk(child, f"{path}[{index}]")


def entries(node: Any, path: str = "") -> Iterator[tuple[str, str, Any]]:
    """Return each value in each dict, after its key path and its key."""
    for parent, settings in walk(node, path):
        for key, value in settings.items():
            yield f"{parent}.{key}" if parent else str(key), str(key), value


def type_name(node: Mapping[str, Any]) -> str:
    """Return a dict's type without its scope, whether it is given as a name or as a class."""
    kind = node.get("type") or ""
    return str(getattr(kind, "__name__", kind)).rpartition(".")[2]


def keys_of(path: str) -> list[Any]:
    return [int(index) if index else key for index, key in re.findall(r"\[(\d+)]|([^.[]+)", path)]


def value_at(node: Any, path: str) -> Any:
    """Return ``ABSENT`` if there is no such setting."""
    try:
        for key in keys_of(path):
            node = node[key]
    except (LookupError, TypeError):
        return ABSENT
    return node


def plain(node: Any) -> Any:
    """Copy a framework's config into Python's own containers."""
    if isinstance(node, dict):
        return {key: plain(value) for key, value in node.items()}
    if isinstance(node, (list, tuple)):
        return (list if isinstance(node, list) else tuple)(map(plain, node))
    return node


def same(one: Any, other: Any) -> bool:
    """Compare settings, whichever brackets their lists have and whichever scope they came from."""
    return not any(differences(one, other, "setting"))


def differences(one: Any, other: Any, path: str = "") -> Iterator[str]:
    """Return the key path of each smallest part that can be changed by itself."""
    if isinstance(one, dict) and isinstance(other, dict):
        keys = [key for key in {**one, **other} if key != "_scope_"]
        found = (
            found
            for key in keys
            for found in differences(
                one.get(key, ABSENT), other.get(key, ABSENT), f"{path}.{key}" if path else key
            )
        )
        is_plain = all(isinstance(key, str) and "." not in key for key in keys)
        if is_plain and type_name(one) == type_name(other):
            yield from (item for item in found if item != f"{path}.type")
        elif any(found):
            yield path
    elif isinstance(one, (list, tuple)) and isinstance(other, (list, tuple)):
        pairs = enumerate(zip(one, other))
        parts = [part for index, pair in pairs for part in differences(*pair, f"{path}[{index}]")]
        if len(one) == len(other) and not any(part.endswith("]") for part in parts):
            yield from parts
        else:
            yield path
    elif repr(one) != repr(other) and (one == other) is not True:
        yield path


def is_known(node: Any) -> bool:
    """Return whether a value that ``literal`` has read is complete."""
    if isinstance(node, (dict, list, tuple)):
        return all(map(is_known, node.values() if isinstance(node, dict) else node))
    return node is not ABSENT


def changed(config: Any, changes: Mapping[str, Any]) -> Any:
    """Return a copy that shares all that stays the same. ``ABSENT`` removes a setting."""
    for path, value in changes.items():
        config = with_value(config, keys_of(path), value)
    return config


def with_value(node: Any, keys: Sequence[Any], value: Any) -> Any:
    if not keys:
        return value
    key, rest = keys[0], keys[1:]
    if isinstance(key, int):
        items = list(node)
        items[key] = with_value(items[key], rest, value)
        return type(node)(item for item in items if item is not ABSENT)
    settings = dict(node) if isinstance(node, dict) else {}
    settings[key] = with_value(settings.get(key), rest, value)
    return {name: item for name, item in settings.items() if item is not ABSENT}
