import pytest

pytestmark = pytest.mark.mmdet2
