"""Under ``TrainGuard``, a healthy run is the hand-written one, and a skip leaves no trace."""

import pytest

from tests.gpu import faults
from tests.gpu.loops import without
from tests.gpu.syncs import count_syncs
from tests.support.records import differences
from tests.support.torch_detector import batches, detect

SETTINGS = {
    "sgd": {},
    "adamw-clipped": dict(adamw=True, max_grad_norm=0.1),
    "accumulated": dict(accumulation_steps=2),
}


@pytest.mark.parametrize(("style", "name"), list(zip(["one-hot", "softmax", "index"], SETTINGS)))
def test_a_healthy_run_equals_the_hand_written_loop(style, name, loop):
    settings = SETTINGS[name]
    stock = loop(style, **settings).by_hand(batches())
    assert differences(stock, loop(style, **settings).by_hand(batches())) == [], "not deterministic"
    assert differences(stock, loop(style, **settings).by_hand(batches(4))) != []
    guarded = loop(style, rollback=True, **settings).guarded(batches())
    assert differences(guarded, stock) == [] and guarded.logged() == []


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=list(SETTINGS))
@pytest.mark.parametrize(
    ("fault", "code"),
    [(faults.nan_activations, "loss-nonfinite"), (faults.nan_gradient, "grad-nonfinite")],
    ids=["forward", "backward"],
)
def test_a_skip_is_as_if_the_batch_had_never_come(fault, code, settings, loop):
    assert loop(**settings).by_hand(batches(7), {4: fault}).poisoned
    guarded = loop(**settings).guarded(batches(7), {4: fault})
    assert (guarded.codes, guarded.skipped) == ([code], [4])
    assert differences(guarded, loop(**settings).by_hand(without(batches(7), 4))) == []


WAITING = {
    **SETTINGS,
    "fp16": dict(dtype="float16", scale=64.0),
    "bf16": dict(dtype="bfloat16"),
    "bf16-2**60": dict(dtype="bfloat16", scale=2.0**60),
    "bf16-2**90": dict(dtype="bfloat16", scale=2.0**90),
}


@pytest.mark.parametrize("settings", WAITING.values(), ids=list(WAITING))
def test_a_healthy_step_has_two_more_host_syncs(settings, loop, device):
    """The hand-written loop has its own, in the GradScaler and in some optimizers."""
    first, counted = batches(4), batches(4, first=4)
    stock, guarded = loop("one-hot", **settings).by_hand(first), loop("one-hot", **settings)
    own = count_syncs(lambda: stock.by_hand(counted), device)
    if device == "cpu":  # hide the batch, as the reads of its pixels would count there too
        first, counted = ([[batch] for batch in data] for data in (first, counted))
        guarded.loss_fn = lambda hidden: detect(guarded.model, *hidden, guarded.dtype)
    with guarded.guard() as step:
        list(map(step, first))
        total = count_syncs(lambda: list(map(step, counted)), device)
    assert guarded.results[-1].stepped and guarded.logged() == []
    assert total - own == 2 * len(counted)
