import pytest
import torch

from tests.support.plain import plain_run


@pytest.fixture(autouse=True)
def cuda(monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.fixture
def plain(tmp_path):
    made = []

    def make(*args, **settings):
        made.append(plain_run(tmp_path / f"plain{len(made)}", *args, **settings))
        return made[-1]

    return make
