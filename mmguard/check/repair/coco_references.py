"""The user's own fields in a COCO file. They may hold ids, as ``parent_id`` does, or labels."""

from __future__ import annotations

import re
from typing import Any, Collection, Iterator, Mapping

_COCO_FIELDS = {
    *("id", "file_name", "width", "height", "license"),
    *("image_id", "category_id", "bbox", "area", "iscrowd", "segmentation"),
    *("name", "supercategory", "keypoints", "skeleton"),
}
_USUAL_FLAGS = {"ignore", "difficult", "score"}
_COCO_PARTS = "images", "annotations", "categories"
# Fields of common tools, which are known to hold something other than the id of an entry.
_NO_REFERENCE = re.compile(
    r"ignore|difficult|occluded|truncated|rotation|score|colou?r|num_\w+|\w+_(count|url)|"
    r"date_captured|(track|instance|frame|video)(_id)?"
)


def possible_references(content: Mapping[str, Any]) -> set[str]:
    """Return them as text, as a reference may be in quotes where its id is not."""
    found: set[str] = set()
    for part, entries in content.items():
        if part in _COCO_PARTS:
            for entry in entries:
                for key in entry.keys() - _COCO_FIELDS:
                    if part != "annotations" or entry[key] != entry.get("id"):  # not its own id
                        found.update(_values(key, entry[key]))
        elif part not in ("info", "licenses", "videos"):
            found.update(_values(part, entries))
    return found


def has_own_label(entry: Mapping[str, Any], shared_keys: Collection[str]) -> bool:
    """Return whether a field of the user's own may say what an annotation's box does not.

    That is one that holds coordinates, or that not every annotation has.
    """
    own = entry.keys() - _COCO_FIELDS - _USUAL_FLAGS
    return any(key not in shared_keys or _has_coordinates(entry[key]) for key in own)


def _has_coordinates(node: Any) -> bool:
    if isinstance(node, dict):
        return {"x", "y"} <= node.keys() or any(map(_has_coordinates, node.values()))
    if not isinstance(node, list):
        return False
    return sum(type(item) in (int, float) for item in node) >= 2 or any(map(_has_coordinates, node))


def _values(key: str, node: Any) -> Iterator[str]:
    if _NO_REFERENCE.fullmatch(key):
        return
    if isinstance(node, dict):
        for name, value in node.items():
            yield name  # as in a table by id
            yield from _values(name, value)
    elif isinstance(node, list):
        for value in node:
            yield from _values(key, value)
    elif type(node) in (int, str):
        yield str(node)
    elif type(node) is float and node.is_integer():  # as pandas writes a column with gaps
        yield str(int(node))
