"""The safe ops on the device, beside the stock formulas that the benchmark times."""

import pytest
import torch

from mmguard import GuardError
from tests.gpu.faults import NAN
from tests.gpu.syncs import count_syncs
from tests.support import op_pairs

OPS = pytest.mark.parametrize("name", ["pairwise_iou", "focal", "quality_focal", "giou"])


@OPS
def test_a_safe_op_equals_the_stock_formula(name, device):
    torch.manual_seed(0)
    pair = getattr(op_pairs, name)(500, 8, device)
    for safe, stock in zip(pair.run(pair.safe), pair.run(pair.stock)):
        assert stock.ne(0).any() and torch.allclose(
            safe.detach(), stock.detach(), rtol=1e-3, atol=1e-6
        )


@OPS
def test_a_safe_op_never_waits(name, cuda):
    pair = getattr(op_pairs, name)(500, 8, "cuda")
    assert count_syncs(lambda: pair.run(pair.stock)[0].sum().item(), "cuda") > 0  # it does count
    assert count_syncs(lambda: pair.run(pair.safe), "cuda") == 0


def test_a_safe_loss_tells_of_bad_input_at_its_next_call(cuda):
    loss = op_pairs.focal(1, 3, "cuda").safe
    logits, label = torch.zeros(1, 3).cuda(), torch.tensor([1]).cuda()
    with pytest.warns(RuntimeWarning, match="SafeLoss was given NaN"):
        assert loss(logits * NAN, label).isnan().item()
        loss(logits, label)
    with pytest.raises(GuardError, match="given 7 as a target"):
        assert loss(logits, label * 7).isnan().item()
        loss(logits, label)
    assert loss(logits, label).isfinite().item()
