"""The adapter for MMCV 1.x: MMDetection 2.x and its forks. Importing it registers.

It is imported as soon as ``mmcv.runner`` is whole, which may be while other parts of MMCV are not.
So it imports none of those.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from mmguard.integrations.versions import refusing_class, too_old

if TYPE_CHECKING or not too_old():
    from mmguard.integrations.mmcv1.hook import NanGuardHook
else:
    import_module("mmcv.runner")
    NanGuardHook = refusing_class("NanGuardHook", too_old(), "mmcv.runner.hooks", "HOOKS")

FastCocoMetric, MergedGroupsConstructor = (
    refusing_class(name, f"{name} needs MMDetection 3.x.", "mmcv.runner", "OPTIMIZER_BUILDERS")
    for name in ("FastCocoMetric", "MergedGroupsConstructor")
)

__all__ = ["FastCocoMetric", "MergedGroupsConstructor", "NanGuardHook"]
