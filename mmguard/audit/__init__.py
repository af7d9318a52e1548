"""Say where a detector's mAP goes, and which labels are probably wrong.

``predict`` or ``files`` gives the ``Split``s with their predictions. ``evaluation`` scores each,
``suspects`` judges its labels, and ``steps`` says what to do next. ``gather`` makes an
``Audit`` of these, for ``text`` and ``page``. Only ``predict`` needs torch.
"""

from mmguard import _make_callable
from mmguard.audit.api import audit

_make_callable(__name__, audit)
