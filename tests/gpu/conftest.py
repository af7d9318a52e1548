import pytest
import torch

from tests.gpu.loops import Loop
from tests.support.amp import what_is_lacking


@pytest.fixture(scope="session")
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="session")
def cuda(device):
    if device != "cuda":
        pytest.skip("needs CUDA")


@pytest.fixture(autouse=True)
def deterministic(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.fixture
def loop(device, tmp_path):
    """Make loops, each with a work folder of its own. Skips for a precision that is not there."""
    made = []

    def make(*args, dtype=None, scale=None, **settings):
        lack = what_is_lacking(device, dtype, scale is not None)
        if lack:
            pytest.skip(lack)
        folder = tmp_path / f"loop{len(made)}"
        made.append(Loop(folder, device, *args, dtype=dtype, scale=scale, **settings))
        return made[-1]

    return make


@pytest.fixture
def plain(tmp_path):
    """Make runs of the same detector under MMEngine."""
    from tests.support.plain import plain_run

    made = []

    def make(*args, **settings):
        made.append(plain_run(tmp_path / f"plain{len(made)}", *args, **settings))
        return made[-1]

    return make
