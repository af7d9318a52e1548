import pytest

pytestmark = [pytest.mark.mmdet2, pytest.mark.detectron2]
