"""Steps of the user's that clean, accumulate or skip by themselves, on both generations."""

import pytest

from tests.support import faults
from tests.support.common import GUARD, SGD, V2, At, Hook
from tests.support.generations import without
from tests.support.records import differences, harm

pytestmark = pytest.mark.mmdet2
ALWAYS = range(99)


def clean(parameters):
    for weight in parameters:
        if weight.grad is not None:
            weight.grad.copy_(weight.grad.nan_to_num(0, 0, 0))


class OwnStep(Hook):
    """Updates after each ``window`` batches, and keeps that plan to itself."""

    def __init__(self, window=1, cleans=False, skips=False):
        self.window, self.cleans, self.skips = window, cleans, skips

    def before_run(self, runner):
        window, cleans, skips, model = self.window, self.cleans, self.skips, runner.model

        def update(loss, done, backward, optimizer):
            if skips and not loss.isfinite():
                return
            backward(loss / window)
            if done() % window == 0:
                clean(model.parameters() if cleans else ())
                optimizer.step()
                optimizer.zero_grad()

        def after_train_iter(self, runner):
            loss = runner.outputs["loss"]
            update(loss, lambda: runner.iter + 1, type(loss).backward, runner.optimizer)

        def update_params(self, loss):
            update(loss, lambda: self._inner_count, self.backward, self)

        if V2:
            owner = next(hook for hook in runner.hooks if hasattr(hook, "grad_clip"))
        else:
            owner = runner.optim_wrapper
        methods = dict(after_train_iter=after_train_iter, update_params=update_params)
        owner.__class__ = type("OwnStep", (type(owner),), methods)


def test_a_step_that_cleans_its_gradients_gets_them(run):
    hooks = [OwnStep(cleans=True), At(ALWAYS, faults.nan_gradient)]
    guarded = run([*hooks, GUARD], optimizer=SGD, images=range(6)).train()
    assert guarded.logged() == []
    assert differences(guarded, run(hooks, optimizer=SGD, images=range(6)).train()) == []


def test_one_that_also_accumulates_trains_on(run):
    hooks = [OwnStep(window=3, cleans=True), At(ALWAYS, faults.nan_gradient)]
    guarded = run([*hooks, GUARD], optimizer=SGD, epochs=2).train()
    assert guarded.counters["skipped"] == 2 and not guarded.poisoned


@pytest.mark.parametrize("fault", [faults.nan_gradient, faults.nan_activations])
@pytest.mark.parametrize("at", [2, 3])
def test_a_skip_keeps_the_good_batches_of_its_window(fault, at, run):
    settings = dict(optimizer=SGD, images=range(10))
    assert harm(run([OwnStep(3), At(at, fault)], **settings))
    guarded = run([OwnStep(3), At(at, fault), GUARD], **settings).train()
    settings.update(images=without(at, images=range(10)))
    assert differences(guarded, run([OwnStep(3)], **settings).train()) == []


def test_a_batch_that_the_step_itself_leaves_out_leaves_no_nan_in_the_buffers(run):
    settings = dict(optimizer=SGD, images=range(8))
    assert run([OwnStep(skips=True), At(2, faults.nan_activations)], **settings).train().poisoned
    guarded = run([OwnStep(skips=True), At(2, faults.nan_activations), GUARD], **settings).train()
    assert [finding["step"] for finding in guarded.findings] == [2]
    assert "guard-limited" not in guarded.codes and not guarded.poisoned
