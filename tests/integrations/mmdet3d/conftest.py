import pytest

pytestmark = pytest.mark.mmdet3d
