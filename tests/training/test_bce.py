"""The fence before binary cross-entropy. Only a GPU needs it, so it is switched on by hand here."""

import pytest
import torch
import torch.nn.functional as F

from mmguard import checked_ops
from mmguard.boundary import ErrorBoundary
from mmguard.patches import Patches
from mmguard.training import bce
from tests.support import faults
from tests.support.common import GUARD, At
from tests.support.counting import Count
from tests.support.generations import without
from tests.support.records import differences

pytestmark = [pytest.mark.mmdet2, pytest.mark.torch_new]
VALUES = [0.0, 1e-45, 0.3, 1.0, -1e-9, 1.0000001, float("nan"), float("inf")]


def fenced(work):
    """Return the result, and whether the fence has flagged a value."""
    fence = bce.BceFence(ErrorBoundary())
    with Patches() as patches:
        fence.watch(patches)
        result, breach = work(), fence.breach()
    return result, breach is not None and bool(breach.isnan())


@pytest.mark.parametrize("large", [0, 99], ids=["large", "small"])
@pytest.mark.parametrize("place", ["score", "target"])
@pytest.mark.parametrize("value", VALUES)
def test_it_passes_what_this_torch_accepts_and_flags_the_rest(value, place, large, monkeypatch):
    """torch 1.13 takes any target, and torch 2.1 does not."""

    def loss_and_gradient():
        scores = torch.tensor([value if place == "score" else 0.5, 0.6], requires_grad=True)
        loss = F.binary_cross_entropy(
            scores, torch.tensor([value if place == "target" else 1, 0.2])
        )
        return str([loss.item(), torch.autograd.grad(loss, scores)[0].tolist()])

    monkeypatch.setattr(bce, "_LARGE", large)
    result, is_flagged = fenced(loss_and_gradient)
    try:
        assert (result, is_flagged) == (loss_and_gradient(), False)
    except RuntimeError as error:
        assert "between 0 and 1" in str(error) and is_flagged
    assert place == "target" or is_flagged == (not 0 <= value <= 1)


@pytest.mark.skipif(
    bce.checks_targets(), reason="needs a torch that takes any target: make test-2x"
)
def test_the_checker_too_lets_a_soft_target_pass_in_a_type_that_a_cpu_lacks():
    with pytest.raises(RuntimeError, match="not implemented for 'Half'"), checked_ops():
        F.binary_cross_entropy(torch.tensor([0.5]).half(), torch.tensor([1.001]).half())


def test_a_large_cost_matrix_is_not_copied(monkeypatch):
    scores, targets, seen = torch.rand(2**22 + 1), torch.zeros(2**22 + 1), []
    monkeypatch.setattr(F, "binary_cross_entropy", lambda *tensors: seen.extend(tensors))
    fenced(lambda: F.binary_cross_entropy(scores, targets))
    assert seen[-2] is scores and seen[-1] is targets


def test_a_call_costs_a_few_operations_and_no_read():
    scores, targets = torch.rand(9, requires_grad=True), torch.rand(9)
    fence = bce.BceFence(ErrorBoundary())
    with Count() as stock:
        F.binary_cross_entropy(scores, targets).backward()
    with Patches() as patches, Count() as count:
        fence.watch(patches)
        scores.grad = None
        F.binary_cross_entropy(scores, targets).backward()
    assert count.totals == (stock.totals[0] + 4 + 3 * bce.checks_targets(), 0)


@pytest.mark.parametrize("model", ["tood", "yolox"])
def test_a_run_behind_the_fence_is_untouched_and_its_skip_exact(model, run):
    def fence(runner, batch):
        hook = next(hook for hook in runner.hooks if type(hook).__name__ == "NanGuardHook")
        hook._run.model.checks.needs_fence = True

    stock, images = F.binary_cross_entropy, range(8)
    hooks = [At(1, fence), At(4, faults.nan_activations), dict(GUARD, diagnose=False)]
    guarded = run(hooks, model=model, images=images).train()
    reference = run([], model=model, images=without(4, images=images)).train()
    assert differences(guarded, reference) == [] and guarded.codes == ["forward-numeric"]
    assert "RuntimeError" not in guarded.logged()[0]  # so the kernel never saw the value
    assert F.binary_cross_entropy is stock
