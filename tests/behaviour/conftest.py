import pytest

from tests.support.common import GUARD
from tests.support.host import make_run


@pytest.fixture
def run(tmp_path, clean):
    """Make runs on the installed generation, each in a work folder of its own."""
    made = []

    def make(hooks=(GUARD,), root=clean, folder=None, **settings):
        made.append(make_run(folder or tmp_path / f"run{len(made)}", root, hooks, **settings))
        return made[-1]

    return make
