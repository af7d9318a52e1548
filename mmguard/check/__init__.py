"""Find the mistakes in a config, its data and its weights, before training.

``project.py`` holds what checks read, ``rules/`` the checks, and ``runner.py`` runs them.
``search/`` tries fixes, ``repair/`` is ``--fix``, and ``live/`` is what the hook runs.
"""

import sys
from types import ModuleType

from mmguard.check.api import check


class _CallablePackage(ModuleType):
    """``mmguard.check`` is the name of both this package and the function."""

    __call__ = staticmethod(check)


sys.modules[__name__].__class__ = _CallablePackage
