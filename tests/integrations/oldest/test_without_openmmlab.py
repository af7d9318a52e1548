"""The first half of `make test-old` shows that the core needs no OpenMMLab package."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.core


@pytest.mark.skipif("WITHOUT_OPENMMLAB" not in os.environ, reason="is of `make test-old`")
@pytest.mark.parametrize("package", ["mmcv", "mmdet", "mmengine"])
def test_none_can_be_imported_here_or_in_a_child(package):
    with pytest.raises(ModuleNotFoundError):
        __import__(package)
    child = subprocess.run([sys.executable, "-c", f"import {package}"], capture_output=True)
    assert f"No module named '{package}'" in child.stderr.decode()
