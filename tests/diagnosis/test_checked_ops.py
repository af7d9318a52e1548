"""The operation checker, on a GPU if there is one."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import nll_loss

from mmguard import GuardError, checked_ops
from mmguard.diagnosis.nan_tracing import OperationTracer
from mmguard.old_torch import TORCH
from mmguard.old_torch.before_1_13 import HAS_MODES
from mmguard.old_torch.before_2_2 import mode_sees_subscripts
from mmguard.targets.labels import CAST_FROM_NAN
from tests.conftest import ROOT

pytestmark = [pytest.mark.core, pytest.mark.mmdet2, pytest.mark.torch_new]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def table():
    return torch.arange(20.0, device=DEVICE).reshape(4, 5)


def ids(*values):
    return torch.tensor(values, device=DEVICE)


def assign(tensor, key):
    tensor[key] = 0
    return tensor


def rows(i):
    return ids(0, 1, 2, i)


# A call that takes one value, the range that is valid for it, and the name of the operation.
CALLS = {
    "tensor": (lambda i: table()[ids(0, i)], -4, 3, "indexing"),
    "list": (lambda i: table()[:, [0, i]], -5, 4, "indexing"),
    "array": (lambda i: table()[..., None, np.array([i, 1])], -5, 4, "indexing"),
    "after a mask": (lambda i: table()[ids(1, 0, 0, 1) > 0, ids(0, i)], -5, 4, "indexing"),
    "assignment": (lambda i: assign(table(), (1, ids(0, i))), -5, 4, "indexing"),
    "index_put_": (lambda i: table().index_put_((ids(i),), table()[0]), -4, 3, "index_put_"),
    "index_select": (lambda i: table().index_select(-1, ids(i)), 0, 4, "index_select"),
    "keywords": (lambda i: torch.index_select(input=table(), dim=0, index=ids(i)), 0, 3, "select"),
    "index_add_": (lambda i: table().index_add_(0, rows(i), table()), 0, 3, "index_add_"),
    "index_copy": (lambda i: table().index_copy(0, ids(i), table()[:1]), 0, 3, "index_copy"),
    "index_fill_": (lambda i: table().index_fill_(1, ids(i), 0), -5, 4, "index_fill_"),
    "gather": (lambda i: torch.gather(table(), 1, ids([i])), 0, 4, "gather"),
    "scatter_": (lambda i: table().scatter_(1, ids([i]), 1.0), 0, 4, "scatter_"),
    "scatter_add": (lambda i: table().scatter_add(0, ids([i]), table()), 0, 3, "scatter_add"),
    "take": (lambda i: table().take(ids(i)), -20, 19, "take"),
    "embedding": (lambda i: F.embedding(ids(i), table()), 0, 3, "embedding"),
    "torch.embedding": (lambda i: torch.embedding(table(), ids(i)), 0, 3, "embedding"),
    "embedding_bag": (lambda i: F.embedding_bag(ids([0, i]), table()), 0, 3, "embedding_bag"),
    "nll_loss": (lambda i: F.nll_loss(table(), rows(i)), 0, 4, "nll_loss"),
    "cross_entropy": (lambda i: F.cross_entropy(table(), rows(i)), 0, 4, "cross_entropy"),
    "dense": (lambda i: F.cross_entropy(table()[None], ids([0, 0, 0, 0, i])), 0, 3, "entropy"),
    "one_hot": (lambda i: F.one_hot(ids(i), 3), 0, 2, "one_hot"),
    "bce": (lambda i: nn.BCELoss()(ids(i).float(), ids(0.5)), 0, 1, "binary_cross_entropy"),
    "by name": (lambda i: nll_loss(table(), rows(i)), 0, 4, "nll_loss"),
    "parameter": (lambda i: nn.Parameter(table(), False)[ids(i)], -4, 3, "indexing"),
}
if TORCH >= (1, 11):
    CALLS["one sample"] = (lambda i: F.cross_entropy(table()[0], ids(i)[0]), 0, 4, "cross_entropy")
if TORCH < (1, 9):  # which makes cross-entropy of NLL in Python
    CALLS.update({name: (*CALLS[name][:3], "nll_loss") for name in ("cross_entropy", "dense")})


@pytest.mark.parametrize("name", CALLS)
def test_the_ends_of_the_range_pass_and_what_is_beyond_is_named(name):
    call, low, high, operation = CALLS[name]
    for value in (low, high):
        with checked_ops():
            result = call(value)
        assert torch.equal(result, call(value))
    for value in (low - 1, high + 1):
        if DEVICE == "cpu" and not (name == "embedding_bag" and TORCH < (1, 11)):
            with pytest.raises((IndexError, RuntimeError)):
                call(value)
        with pytest.raises(GuardError) as caught, checked_ops():
            call(value)
        text = str(caught.value)
        assert f"{value} went into" in text and f"range is {low} to {high}." in text
        assert f"{operation}, before its kernel ran" in text
        assert "At tests/diagnosis/test_checked_ops.py:" in text
    assert table().sum() == 190  # the device is still usable


class Recognizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(97, 4)

    def forward(self, text):
        return self.embedding(text)


class Spotter(nn.Module):
    def __init__(self):
        super().__init__()
        self.roi_heads = nn.ModuleDict(dict(recognizer=Recognizer()))

    def forward(self, text):
        return self.roi_heads["recognizer"](text)


def test_the_whole_message():
    model = nn.DataParallel(Spotter().to(DEVICE))
    with pytest.raises(GuardError) as caught, checked_ops():
        model(ids(3, 6830, 120, 96))
    line = Recognizer.forward.__code__.co_firstlineno + 1
    assert caught.value.code == "index-range"
    assert str(caught.value).splitlines()[:4] == [
        "mmguard [index-range] stopped at embedding, before its kernel ran",
        "  id 6830 went into roi_heads.recognizer.embedding, which has 97 rows.",
        "  The valid range is 0 to 96. Out of range: 2 of 4 values.",
        f"  At tests/diagnosis/test_checked_ops.py:{line}, in forward: return self.embedding(text)",
    ]
    assert "at least 6,831 rows" in str(caught.value)
    assert pickle.loads(pickle.dumps(caught.value)).code == "index-range"


def test_a_model_names_modules_that_are_called_directly():
    model = Spotter().to(DEVICE)
    with pytest.raises(GuardError, match=r"into roi_heads\.recognizer\.emb"), checked_ops(model):
        model.roi_heads["recognizer"](ids(97))


def test_what_torch_accepts_passes():
    with checked_ops():
        F.cross_entropy(table(), rows(255), ignore_index=255)
        nn.NLLLoss()(table(), rows(-100))
        F.nll_loss(table(), rows(255), None, None, 255)
        if TORCH >= (1, 10):
            F.cross_entropy(table(), table().softmax(1))
        assert table()[:0, ids(9)].numel() == 0
        assert table()[ids().long()].shape == (0, 5)
        if HAS_MODES:
            assert torch.zeros(3, device="meta")[torch.ones(1, device="meta").long()].shape == (1,)
        assert len(list(table())) == 4


def test_other_errors_stay_as_they_are():
    with pytest.raises(IndexError, match="too many indices") as caught, checked_ops():
        table()[ids(0), ids(0), ids(0)]
    assert not isinstance(caught.value, GuardError)


def test_code_that_catches_a_bad_index_still_does():
    with pytest.raises(IndexError, match="index-range"), checked_ops():
        table()[ids(4)]


def test_nan_is_told_from_a_wrong_set_up():
    with pytest.raises(GuardError) as caught, checked_ops():
        F.binary_cross_entropy(ids(float("nan")), ids(0.5))
    assert caught.value.code == "forward-numeric" and "skipped" not in str(caught.value)


@pytest.mark.parametrize("value", [-(2**63), 2**63 - 1, -(2**31), 2**31 - 1, 2**63 - 5, 7 - 2**63])
def test_what_a_cpu_or_a_gpu_casts_nan_or_infinity_to_is_no_reason_for_more_classes(value):
    with pytest.raises(GuardError, match=CAST_FROM_NAN) as caught, checked_ops():
        F.cross_entropy(table(), rows(value))
    assert "num_classes" not in str(caught.value)
    with pytest.raises(GuardError, match="at least 3,000,000,001 rows"), checked_ops():
        F.embedding(ids(3 * 10**9), table())


SMALL = st.integers(-5, 5)
ITEMS = st.one_of(
    st.sampled_from([None, Ellipsis, slice(None), slice(1, 2), slice(0, 0), 0, -1, True]),
    st.lists(SMALL, max_size=2),
    st.lists(SMALL, min_size=1, max_size=2).map(np.array),
    st.lists(SMALL, max_size=2).map(lambda values: torch.tensor(values).long()),
    st.sampled_from([(2,), (3,), (2, 3), (3, 4)]).map(lambda shape: torch.ones(shape).bool()),
)


@settings(max_examples=500)
@given(st.lists(ITEMS, min_size=1, max_size=4).filter(lambda k: sum(i is ... for i in k) < 2))
def test_indexing_is_refused_exactly_where_torch_refuses_it(key):
    tensor, key = torch.arange(24).reshape(2, 3, 4), tuple(key)
    try:
        expected = tensor[key]
    except (IndexError, RuntimeError) as error:
        out_of_range = "out of bounds" in str(error)
        with pytest.raises(
            GuardError if out_of_range else (type(error), GuardError)
        ), checked_ops():
            tensor[key]
    else:
        with checked_ops():
            assert torch.equal(tensor[key], expected)


@pytest.mark.skipif(not HAS_MODES, reason="an older torch has none")
def test_attention_keeps_its_fused_kernel():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 4, batch_first=True).eval().to(DEVICE)
    tokens = torch.randn(2, 50, 32, device=DEVICE)
    with torch.no_grad():
        expected = layer(tokens)
        with checked_ops(), checked_ops():
            assert torch.equal(layer(tokens), expected)


ALONE = """
import sys, torch, mmguard
with mmguard.checked_ops():
    torch.zeros(3)[[1, 2]]
assert not [name for name in sys.modules if name.startswith(("mmcv", "mmdet", "mmengine"))]
"""


def test_it_needs_only_torch():
    subprocess.run([sys.executable, "-c", ALONE], cwd=ROOT, check=True)


@pytest.mark.skipif(not HAS_MODES, reason="needs torch 1.13")
def test_what_torch_shows_is_found_out_rightly_inside_a_trial_too():
    with OperationTracer([]):
        inside = mode_sees_subscripts.__wrapped__()
    assert inside == mode_sees_subscripts.__wrapped__()
