"""The values in a COCO file's own fields, such as ``parent_id``, which may be ids of entries."""

from __future__ import annotations

import re
from typing import Any, Iterator, Mapping

_COCO_FIELDS = {
    *("id", "file_name", "width", "height", "license"),
    *("image_id", "category_id", "bbox", "area", "iscrowd", "segmentation"),
    *("name", "supercategory", "keypoints", "skeleton"),
}
_COCO_PARTS = "images", "annotations", "categories"
# Fields of common tools, which are known to hold something else than the id of an entry.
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
