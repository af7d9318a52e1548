"""The operation that is named is the one that the failure descends from."""

import inspect
import math
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from mmguard.diagnosis.adapter import ModelAdapter
from mmguard.diagnosis.isolation import RandomState
from mmguard.diagnosis.trials import Trial, run_trial
from mmguard.ops.focal_kernel import Focal
from mmguard.ops.focal_losses import focal_loss

MASK = torch.tensor([False, False, True])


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

    def autocast(self, float32):
        return nullcontext()

    def __init__(self, loss):
        self.model = nn.ModuleDict(dict(head=Model(loss)))

    def losses(self, batch):
        return self.model["head"](), {}

    def run(self):
        return run_trial(self, Trial(None, RandomState.read()))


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
    return checkpoint(torch.sqrt, x, use_reentrant=True)  # div


CASES = [overflow, area, zero_over_zero, log_of_a_target, in_place_through_a_view, after_masks]
CASES += [after_an_overflow_that_did_no_harm, every_place_masked, into_binary_cross_entropy]
CASES += [into_a_safe_loss, into_a_buffer_alone, only_the_gradient_shows_it, through_compiled_code]
CASES += [in_backward, in_a_checkpointed_backward]


@pytest.mark.parametrize("loss", CASES, ids=lambda loss: loss.__name__)
def test_the_birth_is_found(loss):
    lines, start = inspect.getsourcelines(loss)
    ((number, operation),) = [
        (n, s.split("# ")[1].strip()) for n, s in enumerate(lines, start) if "# " in s
    ]
    adapter = PlainAdapter(loss)
    origin = adapter.run().origin
    assert (origin.operation, origin.site.line.number) == (operation, number)
    assert origin.site.module_name(adapter.model) == (
        "head.norm" if "buffer" in loss.__name__ else "head"
    )
    assert bool(origin.node) == ("backward" in loss.__name__)


def test_a_birth_has_the_size_of_its_inputs():
    origin = PlainAdapter(overflow).run().origin
    assert [(o.shape, o.low, o.high) for o in origin.operands] == [("3", 0, 100)]
    assert (origin.bad, origin.size, origin.overflow, origin.learned) == (1, 3, True, True)
    origin = PlainAdapter(log_of_a_target).run().origin
    assert (origin.operands[0].zeros, origin.overflow, origin.learned) == (1, False, False)


def test_compiled_code_that_makes_a_nan_is_told_from_torch():
    def loss(model, x):
        output = torch.zeros(3)
        output.numpy()[0] = math.nan
        return output + x

    assert PlainAdapter(loss).run().origin.operation == "a compiled op"


def test_masks_alone_are_no_fault_and_no_sign_of_divergence():
    def loss(model, x):
        return (x + model.mask + MASK * -1e30).softmax(0) * x

    outcome = PlainAdapter(loss).run()
    assert outcome.fault is None and outcome.peak == 2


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
    torch.testing.assert_close(dict(head.state_dict()), state, rtol=0, atol=0)
    drawn = random.random(), np.random.rand(), torch.rand(1)
    before.restore()
    assert drawn == (random.random(), np.random.rand(), torch.rand(1))
