"""What is kept for a rollback is bounded, and neither a trial nor a rollback is seen half done."""

import gc
import logging
import signal
import sys
import threading
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from mmguard import TrainGuard
from mmguard.rollback import kept_batches, snapshot
from mmguard.rollback.kept_batches import KeptBatch, KeptBatches
from mmguard.rollback.snapshot import Snapshot, TrainState
from tests.rollback.test_rollback import short_spans  # noqa: F401
from tests.support.records import Record

pytestmark = [pytest.mark.oldest, pytest.mark.mmdet2, pytest.mark.torch_new]
LAYOUTS = {
    "a pair": lambda: (torch.zeros(5000), torch.zeros(2500, dtype=torch.long)),
    "arrays in an object": lambda: SimpleNamespace(masks=[np.zeros(2500), np.zeros(2500)]),
    "encoded images": lambda: dict(jpeg=deque([bytes(40_000)])),
    "a view of much more": lambda: torch.zeros(10**6)[:10_000],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("limit", "count"), [(130_000, 3), (1, 1)])
def test_batches_are_counted_in_bytes_whatever_their_layout(layout, limit, count, monkeypatch):
    monkeypatch.setattr(kept_batches, "_MAX_BYTES", limit)
    kept = KeptBatches()
    for _ in range(5):
        kept.add(LAYOUTS[layout]())
    assert len(kept) == count


class Bank(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.queue, self.loss_weight = nn.Linear(2, 1), deque(), 1
        self.register_buffer("bank", torch.zeros(100))

    def forward(self, inputs):
        self.queue.append(float(self.linear.bias))
        return self.loss_weight * (self.linear(inputs).square().mean() + 1)


def state_of(model, *optimizers):
    return TrainState([model], optimizers, [])


def test_snapshots_share_what_has_not_changed():
    model = Bank()
    first, bias = Snapshot(state_of(model)), model.linear.bias.item()
    model.linear.bias.data += 1
    second = Snapshot(state_of(model), first)
    assert second._weights[0]["bank"] is first._weights[0]["bank"]
    first.restore(state_of(model))
    assert model.linear.bias.item() == bias
    second.restore(state_of(model))
    assert model.linear.bias.item() == pytest.approx(bias + 1)


def test_a_large_buffer_is_left_out(monkeypatch):
    monkeypatch.setattr(snapshot, "_LARGE_BUFFER", 1)
    taken = Snapshot(state_of(Bank()))
    assert taken.left_out == ["bank"] and set(taken._weights[0]) == {"linear.weight", "linear.bias"}


def test_no_line_of_a_rollback_sees_half_of_it():
    """A signal handler can run wherever a trace function does."""
    model = Bank()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def step():
        model(torch.ones(1, 2)).backward()
        optimizer.step()

    def read():
        moments = [state["momentum_buffer"] for state in optimizer.state.values()]
        return repr([tensor.tolist() for tensor in (*model.parameters(), *moments)])

    def trace(*_):
        seen.add(read())
        return trace

    step()
    taken, then, seen = Snapshot(state_of(model, optimizer)), read(), set()
    step()
    now, debugger = read(), sys.gettrace()
    sys.settrace(trace)
    try:
        taken.restore(state_of(model, optimizer))
    finally:
        sys.settrace(debugger)
    assert seen == {now, then}


def train(folder, model, loss_fn, watch=lambda: None, **options):
    """The loss is weighted anew at step 20, which raises a suspicion."""
    record, logger = Record(), logging.getLogger("mmguard")
    logger.addHandler(record)
    try:
        with TrainGuard(
            model, torch.optim.SGD(model.parameters(), 1e-4), folder, **options
        ) as guard:
            for step in range(1, 36):
                model.loss_weight = 1 if step < 20 else 1000
                guard.step(loss_fn, torch.ones(1, 2))
                watch()
    finally:
        logger.removeHandler(record)
    return [line for line in record.logged() if not line.startswith("mmguard summary")]


def test_by_default_nothing_is_kept_or_run_again(tmp_path):
    def watch():
        kinds.update(map(type, gc.get_objects()))

    model, kinds = Bank(), set()
    gc.collect()
    (warning,) = train(tmp_path, model, model, watch)
    assert "[collapse]" in warning and len(model.queue) == 35
    assert not kinds & {Snapshot, KeptBatch}


def test_trials_leave_no_trace_and_a_save_within_one_holds_the_live_weights(tmp_path):
    model, saved, biases = Bank(), [], []
    live = id(model)

    def loss_fn(batch):
        if id(model) != live:
            signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
        return model(batch)

    def save(number, frame):
        saved.append((len(biases), model.linear.bias.item()))

    def watch():
        biases.append(model.linear.bias.item())

    before = signal.signal(signal.SIGUSR1, save)
    try:
        train(tmp_path, model, loss_fn, watch, rollback=True)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert saved and all(bias == biases[step] for step, bias in saved)
    assert model.queue == deque([model.queue[0], *biases[:-1]])


def test_where_no_copy_can_be_made_that_is_said_once_and_nothing_is_rolled_back(tmp_path):
    model, counter = Bank(), (number for number in range(99))
    logged = train(tmp_path, model, lambda batch: model(batch) + 0 * next(counter), rollback=True)
    assert [("CopyError" in line, "suspicion" in line) for line in logged] == [(1, 0), (0, 1)]
    assert next(counter) == 35
