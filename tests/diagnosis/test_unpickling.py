"""The restricted reader gives data back as it was, and calls nothing else."""

import io
import os
import pickle
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch

from mmguard.replay.unpickling import load_restricted

pytestmark = [pytest.mark.core, pytest.mark.mmdet2, pytest.mark.torch_new]


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def saved(content, folder, **options):
    torch.save(content, folder / "file.pt", **options)
    return folder / "file.pt"


def test_data_comes_back_as_it_was(tmp_path):
    tensors = [torch.rand(2, 3).t(), torch.ones(2).half(), torch.nn.Parameter(torch.ones(1))]
    arrays = [np.eye(2, dtype="f4").T, np.zeros((0, 4)), np.array(["cat"]), np.array([{}, None])]
    scalars = [np.int64(3), np.bool_(True), np.str_("a"), np.dtype("u1"), torch.float16]
    plain = [{1}, frozenset(), range(3), b"", b"\xff", torch.Size([1]), OrderedDict(a=slice(2))]
    content = [*tensors, *arrays, *scalars, *plain, torch.device("cpu")]
    found, refused = load_restricted(saved([content, Path("a.jpg")], tmp_path))
    assert not refused and repr(found[0]) == repr(content) and str(found[1]) == "a.jpg"


def test_a_pickle_within_a_pickle_is_not_opened(tmp_path):
    inner = io.BytesIO()
    torch.save(Calls(os.mkdir, (str(tmp_path / "ran"),)), inner)
    nested = Calls(torch.storage._load_from_bytes, (inner.getvalue(),))
    assert load_restricted(saved(nested, tmp_path)).refused == ["torch.storage._load_from_bytes"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("function", [getattr, eval, torch.load, np.load, pickle.loads])
def test_other_functions_of_the_same_packages_are_refused(function, tmp_path):
    (name,) = load_restricted(saved(Calls(function, ("1",)), tmp_path)).refused
    assert name.endswith(function.__name__)


def test_an_array_cannot_be_made_from_raw_pointers(tmp_path):
    forged = Calls(np.ndarray, ((1,), np.dtype("O"), bytes(8)))
    assert load_restricted(saved(forged, tmp_path)).content.size == 0


def test_the_formats_that_torch_reads_in_another_way_are_refused(tmp_path):
    with pytest.raises(pickle.UnpicklingError):
        load_restricted(saved({}, tmp_path, _use_new_zipfile_serialization=False))
    torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save(str(tmp_path / "script.pt"))
    assert load_restricted(tmp_path / "script.pt").refused
