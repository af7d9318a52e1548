"""The changes that give a model another number of classes."""

from __future__ import annotations

from typing import Any, Iterable

from mmguard.config.tree import entries


def class_changes(
    model: Any, counts: Iterable[str], classes: int, stuff: int = 0
) -> dict[str, Any]:
    """``counts`` are key paths. A loss's ``class_weight`` must follow them."""
    changes: dict[str, Any] = dict.fromkeys(counts, classes)
    for path, key, value in entries(model, "model"):
        if key == "num_stuff_classes" and path.replace("stuff", "things") in changes:
            changes.update({path: stuff} if value != stuff else {})
        elif key == "class_weight" and isinstance(value, (list, tuple)) and "rpn" not in path:
            weights = [value[0]] * (classes + stuff) + [value[-1]]
            changes.update({path: weights} if len(value) != len(weights) else {})
    return changes
