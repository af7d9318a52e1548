"""The adapter for MMEngine: MMDetection 3.x and the projects built on it. Importing it registers.

It may be imported while ``mmengine.runner`` is half loaded, so at module level it imports nothing
of MMEngine beyond what ``mmengine.hooks`` itself needs.
"""

from typing import TYPE_CHECKING

from mmguard.integrations.versions import refusing_class, too_old

try:
    from mmguard.integrations.mmengine.hook import NanGuardHook
    from mmguard.integrations.mmengine.merged_groups import MergedGroupsConstructor
except ImportError:
    _line = too_old(generation="mmengine")
    if TYPE_CHECKING or not _line:
        raise
    _refusing = refusing_class("NanGuardHook", _line, "mmengine.registry", "HOOKS")
    NanGuardHook = _refusing  # type: ignore[misc]

__all__ = ["MergedGroupsConstructor", "NanGuardHook"]
