"""Snapshots go to host memory, and come back to the device."""

import pytest

from tests.gpu import faults
from tests.support.records import differences
from tests.support.torch_detector import batches


@pytest.mark.parametrize(
    "settings",
    [{}, dict(adamw=True), dict(dtype="float16", scale=64.0)],
    ids=["sgd", "adamw", "fp16"],
)
def test_weights_that_are_not_finite_are_rolled_back(settings, loop):
    fault = {3: faults.nan_weights}
    assert loop(**settings).by_hand(batches(), fault).poisoned
    guarded = loop(rollback=True, **settings).guarded(batches(), fault)
    assert [finding["action"] for finding in guarded.findings] == ["rollback"]
    assert differences(guarded, loop(**settings).by_hand(batches(3, first=3))) == []


@pytest.mark.slow
def test_a_collapse_with_finite_numbers_is_rolled_back_to_trained_weights(loop):
    data, fault = batches(10) * 14, {71: faults.scale_weights("bbox_head.output.weight", 1e4)}

    def loss(made):
        return sum(made.loss_fn(data[0]).values()).item()

    first, stock = loss(loop()), loop(adamw=True).by_hand(data, fault)
    assert not stock.poisoned and loss(stock) > 10 * first
    guarded = loop(adamw=True, rollback=True).guarded(data, fault)
    (finding,) = guarded.findings
    assert (finding["code"], finding["action"]) == ("collapse", "rollback")
    assert finding["facts"]["confirmed"] and 1 < finding["facts"]["rollback"]["to"] < 71
    assert loss(guarded) < first / 2
