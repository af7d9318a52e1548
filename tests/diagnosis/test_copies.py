"""Running a failed batch again leaves no trace in anything that the step reaches."""

import logging
import random
import signal
import sys
import threading
import weakref
from collections import defaultdict, deque
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from mmguard import TrainGuard
from mmguard.diagnosis import nan_tracing
from mmguard.diagnosis.copies import Copier, LiveStateUsed
from mmguard.diagnosis.isolation import sandbox
from mmguard.old_torch.before_1_13 import HAS_MODES
from tests.support.records import Record

pytestmark = [pytest.mark.core, pytest.mark.mmdet2, pytest.mark.torch_new]
NAN = float("nan")
GOOD, BAD = torch.arange(8.0).view(4, 2), -torch.arange(1.0, 9.0).view(4, 2)
SEEN, MODEL = [], None


class Teacher:
    """No Module. Its own way to be copied shares its state."""

    __slots__ = "__dict__", "updates"

    def __init__(self):
        self.net, self.updates = nn.Linear(2, 1).requires_grad_(False), 0

    def __deepcopy__(self, memo):
        return self

    def update(self):
        self.net.bias += 1
        self.updates += 1


class Stateful(nn.Module):
    of_the_class, calls = deque(), 0

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(2, 2), nn.BatchNorm1d(2)
        self.plain, self.array, self.teacher = torch.zeros(1), np.zeros(1), Teacher()
        self.bank, self.names, self.table = deque(maxlen=99), set(), defaultdict(list)
        self.draws = torch.Generator(), np.random.default_rng(0), random.Random(0)
        self.push, self.lock = self.bank.append, threading.Lock()
        self.columns = self.table.keys()
        self.unused = (number for number in range(9))
        self.hooked = hooked = SimpleNamespace(by_closure=0, by_reference=0)
        owner = weakref.ref(self)

        def hook(*_):
            hooked.by_closure += 1
            owner().hooked.by_reference += 1

        self.linear.register_forward_hook(hook)

    def forward(self, inputs):
        with self.lock:
            self.plain += 1
            self.array += 1
        self.teacher.update()
        self.names.add(len(self.names))
        self.table["a"].append(len(self.columns) >= 0)
        self.push(float(torch.rand(1, generator=self.draws[0])))
        self.draws[1].random(), self.draws[2].random()
        self.of_the_class.append(1)
        type(self).calls += 1
        SEEN.append(1)
        self.features = self.norm(self.linear(inputs))  # deepcopy refuses such a tensor
        return self.features.square().mean() * inputs.sum().log()

    def state(self):
        draws = (
            self.draws[0].get_state(),
            self.draws[1].bit_generator.state,
            self.draws[2].getstate(),
        )
        tensors = {**self.state_dict(), "teacher": self.teacher.net.bias, "draws": draws[0]}
        return [
            {name: tensor.tolist() for name, tensor in tensors.items()},
            [self.plain.tolist(), self.array.tolist(), self.teacher.updates, draws[1:]],
            [list(self.bank), self.names, dict(self.table), vars(self.hooked)],
            [len(self.of_the_class), type(self).calls, len(SEEN)],
        ]


def by_global(batch):
    return MODEL(batch)


def by_module_attribute(batch):
    return sys.modules[__name__].MODEL(batch)


class Trainer:
    def __init__(self, model):
        self.model = model

    def own_loss(self, batch):
        return self.model(batch)

    def global_loss(self, batch):
        return self.inner(batch)

    def inner(self, batch):
        return by_global(batch)


LOSS_FUNCTIONS = {
    "closure": lambda model: lambda batch: model(batch),
    "default": lambda model: lambda batch, model=model: model(batch),
    "the model": lambda model: model,
    "partial": lambda model: partial(Stateful.__call__, model),
    "decorated": lambda model: torch.enable_grad()(by_global),
    "method": lambda model: Trainer(model).own_loss,
    "method and global": lambda model: Trainer(None).global_loss,
}


@pytest.fixture
def train(tmp_path, monkeypatch):
    def train(make_loss_fn, batches=(GOOD, BAD, GOOD), **options):
        torch.manual_seed(0)
        model, record = Stateful(), Record()
        SEEN.clear()
        monkeypatch.setattr(Stateful, "of_the_class", deque())
        monkeypatch.setattr(Stateful, "calls", 0)
        monkeypatch.setitem(globals(), "MODEL", model)
        monkeypatch.setattr(logging.getLogger("mmguard"), "handlers", [record])
        loss_fn, optimizer = make_loss_fn(model), torch.optim.SGD(model.parameters(), 0.1)
        with TrainGuard(model, optimizer, tmp_path, max_incident_gb=0, **options) as guard:
            for batch in batches:
                guard.step(loss_fn, batch)
        return model.state(), "\n".join(record.logged())

    return train


@pytest.mark.parametrize("kind", LOSS_FUNCTIONS)
def test_a_diagnosis_leaves_no_trace(kind, train):
    state, log = train(LOSS_FUNCTIONS[kind])
    assert "The first NaN came from" in log and "guard-limited" not in log
    assert state == train(LOSS_FUNCTIONS[kind], diagnose=False)[0]


def with_a_generator(model):
    weights = (1 / number for number in range(1, 99))
    return lambda batch: next(weights) * model(batch)


@pytest.mark.parametrize("make", [with_a_generator, lambda model: by_module_attribute])
def test_a_step_that_needs_the_live_run_is_not_diagnosed_and_that_is_said_once(make, train):
    batches = GOOD, BAD, GOOD, BAD * 2, GOOD
    state, log = train(make, batches)
    assert log.count("CopyError") == 1
    assert state == train(make, batches, diagnose=False)[0]


def signalling(model):
    """Only a trial's copy has another id."""
    live = id(model)

    def loss_fn(batch):
        loss = model(batch)
        if id(model) != live:
            signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
        return loss

    return loss_fn


@pytest.fixture
def on_signal():
    before = signal.getsignal(signal.SIGUSR1)
    yield partial(signal.signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


def test_a_save_within_a_diagnosis_holds_the_live_weights(train, on_signal):
    saved = []
    on_signal(lambda *_: saved.append({k: v.tolist() for k, v in MODEL.state_dict().items()}))
    train(signalling, (GOOD, BAD))
    live = {name: tensor.tolist() for name, tensor in MODEL.state_dict().items()}
    assert len(saved) > 1 and all(weights == live for weights in saved)


@pytest.mark.parametrize("trial", [1, 2])
def test_what_a_handler_raises_within_a_diagnosis_passes(trial, train, on_signal):
    signals = []

    def handle(number, frame):
        signals.append(number)
        if len(signals) == trial:
            raise TimeoutError

    on_signal(handle)
    with pytest.raises(TimeoutError):
        train(signalling)


@pytest.mark.skipif(not HAS_MODES, reason="needs torch 1.13")
def test_an_error_of_the_tracer_is_reported(train, monkeypatch):
    monkeypatch.setattr(nan_tracing, "_is_view", lambda function: {}["a bug"])
    assert "KeyError: 'a bug'" in train(LOSS_FUNCTIONS["closure"])[1]


def test_a_copy_never_closes_what_the_original_owns():
    closed = []

    class Handle:
        def __del__(self):
            closed.append(True)

    original = dict(handle=Handle())
    own = Copier()(original)
    with pytest.raises(LiveStateUsed):
        own["handle"].read()
    del own
    assert not closed


def test_tied_weights_stay_tied_and_scripted_ones_get_gradients():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), torch.jit.script(nn.Linear(2, 1)))
    model[1].weight = model[0].weight
    own = Copier()(model)
    own(GOOD).sum().backward()
    assert own[1].weight is own[0].weight
    assert all(weight.grad is not None for weight in own.parameters())
    assert all(weight.grad is None for weight in model.parameters())


def test_a_trial_has_its_own_message_hub():
    hubs = pytest.importorskip("mmengine.logging").MessageHub
    from mmguard.integrations.mmengine.adapter import MMEngineAdapter

    hub = hubs.get_current_instance()
    hub.update_info("stage", 1)
    with sandbox(MMEngineAdapter(nn.Linear(1, 1), None, True), None):
        hubs.get_current_instance().update_info("stage", hub.get_info("stage") + 1)
        assert hubs.get_current_instance().get_info("stage") == 2
    assert hub.runtime_info.pop("stage") == 1 and hubs.get_current_instance() is hub
