"""The adapter for MMEngine: MMDetection 3.x and the projects built on it. Importing it registers.

It may be imported while ``mmengine.runner`` is half loaded, so at module level it imports nothing
of MMEngine beyond what ``mmengine.hooks`` itself needs.
"""

from mmguard.integrations.mmengine.hook import NanGuardHook

__all__ = ["NanGuardHook"]
