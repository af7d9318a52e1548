import pytest

from mmguard.ops import alarms


@pytest.fixture(autouse=True)
def nothing_owed():
    """A test of the calculator alone must not turn the next test's loss into NaN."""
    yield
    alarms._owed.clear()
