"""Which of the check's fixes ``--fix`` may write into the config.

A trial shows that a change removes a finding. It does not show that the user wants the change, or
that a trained model gains by it. So only a value that follows from the user's own files is written.
"""

from __future__ import annotations

import os
from typing import Any, Mapping

from mmguard.check.rules.classes import folded
from mmguard.config.read import ABSENT
from mmguard.config.tree import keys_of, type_name, value_at


def are_proved(changes: Mapping[str, Any], config: Any, has_learned: bool) -> bool:
    """``has_learned`` is whether there are weights that were trained on these classes."""
    return all(
        _is_proved(str(keys_of(path)[-1]), value_at(config, path), new, has_learned)
        for path, new in changes.items()
    )


def _is_proved(key: str, old: Any, new: Any, has_learned: bool) -> bool:
    if key == "ann_file":  # Of two files that are there, either may be the one that is meant.
        return isinstance(old, str) and not os.path.exists(old) and os.path.isfile(str(new))
    if key == "custom_hooks":  # Nobody adds the guard in order to remove the other hooks.
        return isinstance(old, list) and {type_name(hook) for hook in old} == {"NanGuardHook"}
    if key == "classes" and old not in (ABSENT, None):
        names = [old] if isinstance(old, str) else list(old)
        if has_learned:  # only the order of COCO's list, which names the labels and moves none
            return sorted(map(str, names)) == sorted(new)
        return sorted(folded(str(name)) for name in names) == sorted(map(folded, new))
    if has_learned:
        return False
    if key == "class_weight":
        return isinstance(old, (list, tuple)) and len(set(old[:-1])) == 1
    is_count = key.startswith("num_") and key.endswith("classes")
    return is_count or key in ("classes", "in_channels", "reg_decoded_bbox")
