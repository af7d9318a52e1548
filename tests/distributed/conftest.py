import pytest

from tests.distributed.simulated import serving
from tests.support.ranks import launch


@pytest.fixture
def simulate(tmp_path):
    def run(work, *args):
        (outcome,) = launch(1, tmp_path, serving, work, *args, patience=60)
        assert outcome.exit_code == 0
        return outcome.value

    return run
