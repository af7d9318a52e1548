"""Say where a detector's mAP goes, and which labels are probably wrong.

``predict`` or ``files`` gives the ``Split``s with their predictions. ``evaluation`` scores each,
``suspects`` judges its labels, and ``steps`` says what to do next. ``gather`` makes an
``Audit`` of these, for ``text`` and ``page``. Only ``predict`` needs torch.
"""

import sys
from types import ModuleType

from mmguard.audit.api import audit


class _CallablePackage(ModuleType):
    """``mmguard.audit`` is the name of both this package and the function."""

    __call__ = staticmethod(audit)


sys.modules[__name__].__class__ = _CallablePackage
