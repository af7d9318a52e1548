"""Find the mistakes in a config, its data and its weights, before training.

``project.py`` holds what checks read, ``rules/`` the checks, and ``runner.py`` runs them.
``search/`` tries fixes, ``repair/`` is ``--fix``, and ``live/`` is what the hook runs.
"""

from mmguard import _make_callable
from mmguard.check.api import check

_make_callable(__name__, check)
