"""Find things in a config, which is nested dicts and lists."""

from __future__ import annotations

from typing import Any, Iterator, Mapping


def walk(node: Any, path: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Return each dict with its path, such as ``model.roi_head.bbox_head[1]``, parents first."""
    if isinstance(node, dict):
        yield path, node
        for key, child in list(node.items()):
            yield from walk(child, f"{path}.{key}" if path else str(key))
    elif isinstance(node, (list, tuple)):
        for index, child in enumerate(node):
            yield from walk(child, f"{path}[{index}]")


def type_name(node: Mapping[str, Any]) -> str:
    """Return a dict's type without its scope, whether it is given as a name or as a class."""
    kind = node.get("type") or ""
    return str(getattr(kind, "__name__", kind)).rpartition(".")[2]
