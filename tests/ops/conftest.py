import pytest

from mmguard.ops import alarms, common, focal_kernel

pytestmark = [pytest.mark.mmdet2, pytest.mark.torch_new]


@pytest.fixture(autouse=True)
def nothing_owed():
    """A test of the calculator alone must not turn the next test's loss into NaN."""
    yield
    alarms._owed.clear()


@pytest.fixture
def leave_the_cpu(monkeypatch):
    """After a call of this, the ops take a GPU's path, with values that a test can read."""

    def leave():
        for module in (common, focal_kernel):
            monkeypatch.setattr(module, "on_cpu", lambda tensor: False)

    return leave
