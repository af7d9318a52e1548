import pytest

from tests.support.loops import Loop

pytestmark = [pytest.mark.core, pytest.mark.torch_new]


@pytest.fixture
def loop(tmp_path):
    """Make loops, each with a work folder of its own."""
    made = []

    def make(*args, folder=None, **kwargs):
        made.append(Loop(folder or tmp_path / f"loop{len(made)}", *args, **kwargs))
        return made[-1]

    return make
