"""An error in any part of the guard costs one warning."""

import pytest
import torch

from tests.support.loops import batches, detect
from tests.support.sabotage import sweep

# The constructor, the entry points, and the step that is left once the guard is off.
EXEMPT = (
    "options:",
    "report.finding_counter:FindingCounter.__init__",
    *(f"integrations.pytorch.guard:TrainGuard.{name}" for name in ("__", "step")),
    "integrations.pytorch.guard:_read_outputs",
    "integrations.pytorch.step:",  # the training step itself, as are the next two
    "integrations.pytorch.losses:",
    "old_torch.before_2_4:autocast_dtypes",
)


class Tiny(torch.nn.Module):
    """Takes a detector's inputs, and passes a NaN on, so that a run without the guard ends."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 8, 8), torch.nn.BatchNorm2d(4))

    def forward(self, images, targets):
        scores = self.body(torch.stack(images)).square().mean((2, 3))
        return dict(loss_cls=sum(s[t["labels"]].sum() for s, t in zip(scores, targets)))


def faulty():
    data = batches(4)
    data[1][1][0]["boxes"][0] = torch.tensor([9, 9, 9, 9])
    data[2][0][1][0, 5, 5] = -3.4e38
    return data


def healthy():
    return batches(4)


def sweep_the_guard(loop, data, only_entry_points):
    def make():
        return loop(Tiny(), detect, rollback=True, accumulation_steps=2, checked_iterations=1)

    stock = None if data is faulty else make().by_hand(data())
    return sweep(make, lambda run: run.guarded(data()), stock, EXEMPT, only_entry_points)


@pytest.mark.parametrize("data", [healthy, faulty])
def test_each_entry_point_may_raise(data, loop):
    assert sweep_the_guard(loop, data, only_entry_points=True) > 20


@pytest.mark.sweep
@pytest.mark.parametrize("data", [healthy, faulty])
def test_each_function_may_raise(data, loop):
    assert sweep_the_guard(loop, data, only_entry_points=False) > 100
