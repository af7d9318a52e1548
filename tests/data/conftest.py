import pytest

from tests.check.conftest import as_a_process_of_its_own, exports, project, recipe

pytestmark = pytest.mark.mmdet2
__all__ = ["as_a_process_of_its_own", "exports", "project", "recipe"]
