"""The adapter for MMCV 1.x: MMDetection 2.x and its forks. Importing it registers.

It is imported as soon as ``mmcv.runner`` is whole, which may be while other parts of MMCV are not.
So it imports none of those.
"""

from mmguard.integrations.mmcv1.hook import NanGuardHook

__all__ = ["NanGuardHook"]
