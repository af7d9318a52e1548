from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.detectron2

if not find_spec("detectron2") or find_spec("mmcv"):
    collect_ignore_glob = ["test_*.py"]
