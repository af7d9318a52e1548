"""The operation that is named is the one that the failure descends from."""

import inspect
import math
import random
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from mmguard.diagnosis import reruns
from mmguard.diagnosis.adapter import ModelAdapter
from mmguard.diagnosis.isolation import RandomState
from mmguard.diagnosis.reruns import Rerun, run_again
from mmguard.old_torch import TORCH
from mmguard.old_torch.before_1_13 import HAS_MODES
from mmguard.ops.focal_kernel import Focal
from mmguard.ops.focal_losses import focal_loss

pytestmark = [pytest.mark.core, pytest.mark.mmdet2, pytest.mark.torch_new]
MASK = torch.tensor([False, False, True])
by_operation = pytest.mark.skipif(not HAS_MODES, reason="needs torch 1.13")


@pytest.fixture
def by_line(monkeypatch):
    """As on a torch before 1.13."""
    monkeypatch.setattr(reruns, "HAS_MODES", False)


class Model(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.weight, self.norm = nn.Parameter(torch.tensor([0.0, 1.0, 2.0])), nn.BatchNorm1d(1)
        self.register_buffer("mask", torch.zeros(3).masked_fill(MASK, -math.inf))
        self.loss, self.seen = loss, []

    def forward(self):
        return self.loss(self, self.weight * 1).sum()


class PlainAdapter(ModelAdapter):
    read_batch = select = None

    def autocast(self, precision=None):
        return nullcontext()

    def __init__(self, loss):
        self.model = nn.ModuleDict(dict(head=Model(loss)))

    def losses(self, batch):
        return self.model["head"](), {}

    def run(self):
        return run_again(self, Rerun(None, RandomState.read()))


# In each, a comment marks the line to name, and gives the operation.


def overflow(model, x):
    sides = (x * 50).exp()  # exp
    return sides / sides.sum()


def area(model, x):
    sides = (x * 25).exp()
    areas = sides * sides  # mul
    return areas - areas


def zero_over_zero(model, x):
    return (x / x).relu()  # div


def log_of_a_target(model, x):
    target = torch.tensor([1.0, 0.0, 1.0]).log()  # log
    return F.smooth_l1_loss(x, target)


def in_place_through_a_view(model, x):
    table = torch.empty(2, 3)
    table[0] = x
    table[0, 2:].mul_(3e38)  # mul
    return table[0]


def after_masks(model, x):
    scores = x.masked_fill(MASK, -math.inf) + model.mask + (~MASK).float().log()
    weights = torch.where(MASK, torch.full((3,), math.inf), x).neg().softmax(0)
    large = (x * 100).exp()  # exp
    return (scores + large).softmax(0) * weights


def after_an_overflow_that_did_no_harm(model, x):
    cost = (x.detach() * 100).exp()
    best = x[cost.argmin()]
    return (best - 1).sqrt()  # sqrt


def every_place_masked(model, x):
    scores = x.masked_fill(torch.ones(3).bool(), -math.inf)
    return scores.softmax(0)  # softmax


def into_binary_cross_entropy(model, x):
    scores = x / x  # div
    return F.binary_cross_entropy(scores.sigmoid(), torch.ones(3))


def into_a_safe_loss(model, x):
    logits = (x - 1).sqrt()  # sqrt
    return focal_loss(
        Focal(2.0, 0.25, False), logits[None], MASK[:1].long(), None, "sum", None, "S"
    )


def into_a_buffer_alone(model, x):
    return model.norm(x[:, None] * 1e20)  # native_batch_norm


def only_the_gradient_shows_it(model, x):
    sides = (x * 50).exp()  # exp
    return sides[:2]


def through_compiled_code(model, x):
    sides, output = (x * 50).exp() * 2, torch.zeros(3)  # exp
    np.copyto(output.numpy(), sides.detach().numpy())
    return output + x


def in_backward(model, x):
    lengths = (x * x).sqrt()  # div
    return lengths + 1


def in_a_checkpointed_backward(model, x):
    return checkpoint(torch.sqrt, x, **dict(use_reentrant=True) if TORCH >= (1, 11) else {})  # div


CASES = [overflow, area, zero_over_zero, log_of_a_target, in_place_through_a_view, after_masks]
CASES += [after_an_overflow_that_did_no_harm, every_place_masked, into_binary_cross_entropy]
CASES += [into_a_safe_loss, into_a_buffer_alone, only_the_gradient_shows_it, through_compiled_code]
CASES += [in_backward, in_a_checkpointed_backward]


def marked(loss):
    lines, start = inspect.getsourcelines(loss)
    (found,) = [(n, s.split("# ")[1].strip()) for n, s in enumerate(lines, start) if "# " in s]
    return found


@by_operation
@pytest.mark.parametrize("loss", CASES, ids=lambda loss: loss.__name__)
def test_the_birth_is_found(loss):
    number, operation = marked(loss)
    adapter = PlainAdapter(loss)
    origin = adapter.run().origin
    assert (origin.operation, origin.site.line.number) == (operation, number)
    assert origin.site.module_name(adapter.model) == (
        "head.norm" if "buffer" in loss.__name__ else "head"
    )
    assert bool(origin.node) == ("backward" in loss.__name__)


@by_operation
def test_a_birth_has_the_size_of_its_inputs():
    origin = PlainAdapter(overflow).run().origin
    assert [(o.shape, o.low, o.high) for o in origin.operands] == [("3", 0, 100)]
    assert (origin.bad, origin.size, origin.overflow, origin.learned) == (1, 3, True, True)
    origin = PlainAdapter(log_of_a_target).run().origin
    assert (origin.operands[0].zeros, origin.overflow, origin.learned) == (1, False, False)


@by_operation
def test_compiled_code_that_makes_a_nan_is_told_from_torch():
    def loss(model, x):
        output = torch.zeros(3)
        output.numpy()[0] = math.nan
        return output + x

    assert PlainAdapter(loss).run().origin.operation == "a compiled op"


@by_operation
def test_masks_alone_are_no_fault_and_no_sign_of_divergence():
    def loss(model, x):
        return (x + model.mask + MASK * -1e30).softmax(0) * x

    outcome = PlainAdapter(loss).run()
    assert outcome.fault is None and outcome.peak == 2


def masked_softmax(x, mask):
    scores = x + mask
    return scores.softmax(0)


def after_a_function_that_masks(model, x):
    weights = masked_softmax(x, torch.zeros(3).masked_fill(MASK, -math.inf))
    lengths = (x - 1).sqrt()  # sqrt
    return weights * lengths


BY_LINE = [overflow, area, zero_over_zero, log_of_a_target, after_a_function_that_masks]
BY_LINE += [into_binary_cross_entropy, into_a_safe_loss, in_backward, in_a_checkpointed_backward]


@pytest.mark.parametrize("loss", BY_LINE, ids=lambda loss: loss.__name__)
def test_without_a_dispatch_mode_the_module_and_the_line_are_found(loss, by_line):
    adapter, tracing = PlainAdapter(loss), sys.gettrace()
    origin = adapter.run().origin
    assert (origin.operation, origin.site.line.number) == ("an operation", marked(loss)[0])
    assert origin.site.module_name(adapter.model) == "head" and sys.gettrace() is tracing
    assert bool(origin.node) == ("backward" in loss.__name__)
    assert origin.overflow == (loss in (overflow, area))


@pytest.mark.parametrize("loss", CASES, ids=lambda loss: loss.__name__)
def test_without_a_dispatch_mode_every_fault_recurs(loss, by_line):
    assert PlainAdapter(loss).run().fault


def test_without_a_dispatch_mode_a_layer_of_torchs_and_an_empty_mean_are_named(by_line):
    adapter = PlainAdapter(lambda model, x: model.layer(x * 1e30))
    layer = adapter.model["head"].layer = nn.Linear(3, 1)
    layer.weight.data.fill_(1e30)
    assert adapter.run().origin.site.module_name(adapter.model) == "head.layer"
    assert PlainAdapter(lambda model, x: x[x > 9].mean() * 2).run().origin.operation == "mean"
    outcome = PlainAdapter(lambda model, x: masked_softmax(x, model.mask) * x).run()
    assert outcome.fault is None and outcome.peak < 2


def refuse_dispatch_modes(*_):
    """As ``record_stream`` does on a GPU before torch 2.1, which mmcv 1.x's scatter calls."""
    if torch.utils._python_dispatch._get_current_dispatch_mode():
        raise RuntimeError("unknown parameter type")


@by_operation
def test_calls_that_a_dispatch_mode_refuses_do_not_end_the_trial(monkeypatch):
    class Marked(torch.Tensor):
        pass

    def known(model, x):
        x.record_stream(None)
        return x * torch.Tensor([1]) * torch.ones(1).as_subclass(Marked).item() / 0

    def unknown(model, x):
        refuse_dispatch_modes()
        return x / 0

    monkeypatch.setattr(torch.Tensor, "record_stream", refuse_dispatch_modes)
    assert PlainAdapter(known).run().origin.operation == "div"
    assert PlainAdapter(unknown).run().origin.site.line.function == "unknown"


@by_operation
def test_infinities_in_what_a_kernel_keeps_for_backward_are_no_sign_of_divergence():
    """CTC has some on any device. The stand-in pads as a GPU's memory-efficient attention does."""

    def attention(x):
        return x * 1, torch.cat([x.logsumexp(0, True), torch.full((31,), math.inf)])

    library = torch.library.Library("stand_in", "DEF")
    library.define("efficient_attention(Tensor x) -> (Tensor, Tensor)")
    library.impl("efficient_attention", attention, "CPU")

    def attend(model, x):
        return x + torch.ops.stand_in.efficient_attention(x.detach())[0]

    def transcribe(model, x):
        scores = x.expand(4, 1, 3).log_softmax(2)
        return F.ctc_loss(scores, torch.tensor([[1, 2]]), (4,), (2,))

    for loss in (attend, transcribe):
        outcome = PlainAdapter(loss).run()
        assert outcome.fault is None and outcome.peak < 10
    assert PlainAdapter(lambda model, x: attend(model, x / x)).run().origin.operation == "div"


def test_a_trial_leaves_no_trace():
    def loss(model, x):
        model.seen.append(random.random() + np.random.rand())
        model.count = 1
        model.weight.data.add_(1)
        return model.norm(F.dropout(x)[:, None]) / 0

    adapter = PlainAdapter(loss)
    head = adapter.model["head"]
    weight, state = head.weight, {k: v.clone() for k, v in head.state_dict().items()}
    before = RandomState.read()
    assert adapter.run().fault
    assert head.weight is weight and weight.grad is None and head.seen == []
    assert not hasattr(head, "count")
    assert all(torch.equal(value, state[key]) for key, value in head.state_dict().items())
    drawn = random.random(), np.random.rand(), torch.rand(1)
    before.restore()
    assert drawn == (random.random(), np.random.rand(), torch.rand(1))
