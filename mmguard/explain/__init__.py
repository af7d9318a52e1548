"""Read a log or a work folder, and say what went wrong. Needs no torch.

``reader`` turns a log into ``Start``s, one for each time that a program was started. ``folder``
does that for each log in a folder. A ``Run`` is the starts that resumed each other. The findings
come from its errors (``error_findings``) and its numbers (``loss_findings``). ``explanation``
gathers them, for ``text``, ``as_json`` and ``page``.
"""

from mmguard import _make_callable
from mmguard.explain.explanation import explain

_make_callable(__name__, explain)
