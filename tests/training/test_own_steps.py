"""Steps of the user's that clean, accumulate or skip by themselves, on both generations."""

import math
from types import SimpleNamespace

import pytest
import torch

from mmguard import GuardError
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


def own(runner, after_train_iter, update_params):
    """Give the optimizer hook of 2.x, or the wrapper of 3.x, a method of the user's."""
    if V2:
        owner = next(hook for hook in runner.hooks if hasattr(hook, "grad_clip"))
    else:
        owner = runner.optim_wrapper
    methods = dict(after_train_iter=after_train_iter, update_params=update_params)
    owner.__class__ = type("OwnStep", (type(owner),), methods)
    return owner


class OwnStep(Hook):
    """Updates after each ``window`` batches, and keeps that plan to itself."""

    def __init__(self, window=1, cleans=False, skips=False):
        self.window, self.cleans, self.skips = window, cleans, skips

    def is_due(self, done):
        return done % self.window == 0

    def before_run(self, runner):
        window, cleans, skips, model = self.window, self.cleans, self.skips, runner.model

        def update(loss, done, backward, optimizer):
            if skips and not loss.isfinite():
                return
            backward(loss / window)
            if self.is_due(done()):
                clean(model.parameters() if cleans else ())
                optimizer.step()
                optimizer.zero_grad()

        def after_train_iter(self, runner):
            loss = runner.outputs["loss"]
            update(loss, lambda: runner.iter + 1, type(loss).backward, runner.optimizer)

        def update_params(self, loss):
            update(loss, lambda: self._inner_count, self.backward, self)

        own(runner, after_train_iter, update_params)


def test_a_step_that_cleans_its_gradients_gets_them(run):
    hooks = [OwnStep(cleans=True), At(ALWAYS, faults.nan_gradient)]
    guarded = run([*hooks, GUARD], optimizer=SGD, images=range(6)).train()
    assert guarded.logged() == []
    assert differences(guarded, run(hooks, optimizer=SGD, images=range(6)).train()) == []


@pytest.mark.parametrize("window", [2, 3])
def test_one_that_also_accumulates_trains_on(window, run):
    hooks = [OwnStep(window, cleans=True), At(ALWAYS, faults.nan_gradient)]
    guarded = run([*hooks, GUARD], optimizer=SGD, epochs=2).train()
    assert guarded.counters["skipped"] == 2 and not guarded.poisoned


@pytest.mark.parametrize("fault", [faults.nan_gradient, faults.nan_activations])
@pytest.mark.parametrize("at", [2, 3])
@pytest.mark.skipif(V2, reason="there the plan counts with the runner's iteration")
def test_a_skip_keeps_the_good_batches_of_its_window(fault, at, run):
    settings = dict(optimizer=SGD, images=range(10))
    assert harm(run([OwnStep(3), At(at, fault)], **settings))
    guarded = run([OwnStep(3), At(at, fault), GUARD], **settings).train()
    settings.update(images=without(at, images=range(10)))
    assert differences(guarded, run([OwnStep(3)], **settings).train()) == []


@pytest.mark.skipif(not V2, reason="3.x counts the batches of a window by itself")
@pytest.mark.parametrize("fault", [faults.nan_gradient, faults.nan_activations])
@pytest.mark.parametrize(("at", "updates"), [(2, [3, 6]), (3, [6])])
def test_a_skip_keeps_the_good_batches_and_the_plan_of_a_hook(fault, at, updates, run):
    """The control gives the batch a gradient of 0, and updates at the same iterations."""

    class Control(OwnStep):
        def is_due(self, done):
            return done in updates

    def no_trace(runner, batch):
        handles = [p.register_hook(torch.zeros_like) for p in runner.model.parameters()]
        buffers = [(buffer, buffer.clone()) for buffer in runner.model.buffers()]

        def remove():
            for handle in handles:
                handle.remove()
            for buffer, values in buffers:
                buffer.copy_(values)

        return SimpleNamespace(remove=remove)

    assert harm(run([OwnStep(3), At(at, fault)], optimizer=SGD))
    guarded = run([OwnStep(3), At(at, fault), GUARD], optimizer=SGD).train()
    assert "guard-limited" in guarded.codes
    assert differences(guarded, run([Control(3), At(at, no_trace)], optimizer=SGD).train()) == []


def test_a_batch_that_the_step_itself_leaves_out_leaves_no_nan_in_the_buffers(run):
    settings = dict(optimizer=SGD, images=range(8))
    assert run([OwnStep(skips=True), At(2, faults.nan_activations)], **settings).train().poisoned
    guarded = run([OwnStep(skips=True), At(2, faults.nan_activations), GUARD], **settings).train()
    assert [finding["step"] for finding in guarded.findings] == [2]
    assert "guard-limited" not in guarded.codes and not guarded.poisoned


class BinaryConnect(Hook):
    """Binarises and freezes a layer before each step. The step puts both back, and sets a value."""

    def __init__(self, tests_the_loss):
        self.tests_the_loss = tests_the_loss

    def before_run(self, runner):
        runner.norms = []
        self.weight = next(p for p in faults.detector(runner).bbox_head.parameters() if p.dim() > 1)
        self.frozen = list(faults.detector(runner).bbox_head.parameters())[-1]

        def update(loss, backward, optimizer):
            backward(loss)
            self.weight.data.copy_(self.real)
            self.frozen.requires_grad_(True)
            self.norm = float(self.weight.grad.norm())
            if not self.tests_the_loss or loss.isfinite():
                optimizer.step()
            optimizer.zero_grad()

        def after_train_iter(self, runner):
            update(runner.outputs["loss"], torch.Tensor.backward, runner.optimizer)

        def update_params(self, loss):
            update(loss, self.backward, self)

        own(runner, after_train_iter, update_params)

    def before_train_iter(self, runner, *args, **kwargs):
        self.real = self.weight.data.clone()
        self.weight.data.copy_(self.real.sign() * 0.01)
        self.frozen.requires_grad_(False)

    def after_train_iter(self, runner, *args, **kwargs):
        runner.norms.append(vars(self).pop("norm"))
        assert self.frozen.requires_grad


@pytest.mark.parametrize("at", [1, 3])
@pytest.mark.parametrize("tests_the_loss", [False, True])
def test_a_skip_lets_the_step_put_back_what_a_hook_has_changed(tests_the_loss, at, run):
    settings, fault = dict(optimizer=SGD, images=range(8)), At(at, faults.nan_activations)
    assert harm(run([BinaryConnect(tests_the_loss), fault], **settings))
    guarded = run([BinaryConnect(tests_the_loss), fault, GUARD], **settings).train()
    assert guarded.counters["skipped"] == 1 and math.isnan(guarded.runner.norms[at - 1])
    settings.update(images=without(at, images=range(8)))
    assert differences(guarded, run([BinaryConnect(False)], **settings).train()) == []


def test_an_error_that_leaves_a_hooks_weights_in_the_model_stops_the_run(run):
    fault = At(2, faults.in_forward("neck", faults.exhaust_memory))
    assert run([OwnStep(), fault, GUARD], images=range(6)).train().counters["skipped"] == 1
    with pytest.raises(GuardError, match="a hook had changed the weights"):
        run([BinaryConnect(False), fault, GUARD], images=range(6)).train()


class FreezingEMAHook(Hook):
    def before_train_iter(self, runner, *args, **kwargs):
        faults.first_conv(runner).requires_grad_(False)

    def after_train_iter(self, runner, *args, **kwargs):
        faults.first_conv(runner).requires_grad_(True)

    def after_train_epoch(self, runner):
        runner.is_trainable = faults.first_conv(runner).weight.requires_grad


def test_an_ema_hook_can_end_what_it_began_before_a_skipped_step(run):
    guarded = run(
        [FreezingEMAHook(), At(2, faults.nan_activations), GUARD], images=range(4)
    ).train()
    assert guarded.counters["skipped"] == 1 and guarded.runner.is_trainable


class ReadsNotes(Hook):
    """Forward leaves three notes for it, and begins a running mean that no hook clears."""

    def before_run(self, runner):
        runner.notes, self.model = [], faults.detector(runner)
        self.model.mean, self.model.picture, self.model.sums = None, None, []

        def note(output):
            model, mean = self.model, output.detach().mean()
            model.picture, model.features = output.detach(), output
            model.sums.append(mean)
            model.mean = mean if model.mean is None else (model.mean + mean) / 2

        self.model.backbone.register_forward_hook(lambda m, i, outputs: note(outputs[-1]))

    def after_train_iter(self, runner, *args, **kwargs):
        model = self.model
        runner.notes.append(
            [bool(x.isnan().any()) for x in (model.picture, model.sums.pop(), model.features)]
        )
        model.picture = None


@pytest.mark.parametrize("at", [1, 2])
def test_a_hook_can_read_what_a_skipped_forward_pass_left_for_it(at, run):
    hooks = [ReadsNotes(), At(at, faults.nan_activations)]
    assert faults.detector(run(hooks, images=range(6)).train().runner).mean.isnan()
    runner = run([*hooks, GUARD], images=range(6)).train().runner
    assert runner.notes == [[step == at] * 3 for step in (1, 2, 3)]
    assert faults.detector(runner).mean.isfinite()


class EMAWithBurnIn(Hook):
    def after_train_iter(self, runner, *args, **kwargs):
        if runner.iter == 1:
            runner.teacher = faults.first_conv(runner).weight.detach().clone()


def test_a_teacher_that_starts_at_the_skipped_iteration_still_starts(run):
    hooks = [EMAWithBurnIn(), At(2, faults.nan_activations)]
    assert run(hooks, images=range(4)).train().runner.teacher.isnan().any()
    assert run([*hooks, GUARD], images=range(4)).train().runner.teacher.isfinite().all()


class ClipsByHistory(Hook):
    """The step clips to the mean of the earlier gradient norms, and may leave out a NaN."""

    def __init__(self, tests_the_norm):
        self.tests_the_norm = tests_the_norm

    def before_run(self, runner):
        def update(owner, optimizer):
            weights = [p for p in runner.model.parameters() if p.grad is not None]
            norm = float(torch.stack([p.grad.norm() for p in weights]).norm())
            if math.isfinite(norm) or not self.tests_the_norm:
                owner.norms.append(norm)
                torch.nn.utils.clip_grad_norm_(weights, sum(owner.norms) / len(owner.norms))
                optimizer.step()
            optimizer.zero_grad()

        def after_train_iter(self, runner):
            runner.outputs["loss"].backward()
            update(self, runner.optimizer)

        def update_params(self, loss):
            self.backward(loss)
            update(self, self)

        own(runner, after_train_iter, update_params).norms = []


@pytest.mark.parametrize("tests_the_norm", [False, True])
def test_a_skip_leaves_no_trace_in_the_history_that_a_step_keeps(tests_the_norm, run):
    settings = dict(optimizer=SGD, images=range(8))
    hooks = [ClipsByHistory(tests_the_norm), At(2, faults.nan_activations)]
    assert harm(run(hooks, **settings))
    guarded = run([*hooks, GUARD], **settings).train()
    settings.update(images=without(2, images=range(8)))
    assert differences(guarded, run(hooks[:1], **settings).train()) == []


@pytest.mark.torch_new
@pytest.mark.skipif(not (V2 or hasattr(torch.amp, "GradScaler")), reason="needs torch 2.3")
def test_a_nan_loss_does_not_lower_the_scale_of_a_step_that_runs_to_its_end(run):
    class Subclassed(Hook):
        def before_run(self, runner):
            model = faults.detector(runner)
            stock = type(model).train_step
            methods = dict(train_step=lambda *args, **kwargs: stock(*args, **kwargs))
            model.__class__ = type("Own", (type(model),), methods)

    settings = dict(loss_scale=dict(init_scale=8.0), images=range(8))
    hooks = [Subclassed(), At(2, faults.nan_activations)]
    assert run(hooks, **settings).train().scaler.get_scale() < 8
    guarded = run([*hooks, GUARD], **settings).train()
    assert guarded.counters["skipped"] == 1 and guarded.scaler.get_scale() == 8


class LogsAWholeNumber(Hook):
    def after_train_iter(self, runner, batch_idx=None, data_batch=None, outputs=None):
        loss = int((runner.outputs if V2 else outputs)["loss"])
        runner.logged = [*getattr(runner, "logged", []), loss]


class HasABug(Hook):
    def after_train_iter(self, runner, *args, **kwargs):
        if runner.iter == 2:
            raise KeyError("a bug")


def test_a_hook_that_misses_the_values_of_a_skipped_iteration_costs_one_warning(run):
    hooks = [LogsAWholeNumber(), At([1, 2], faults.nan_activations)]
    with pytest.raises(ValueError, match="NaN"):
        run(hooks, images=range(8)).train()
    guarded = run([*hooks, GUARD], images=range(8)).train()
    assert guarded.codes.count("guard-limited") == 1 and len(guarded.runner.logged) == 2
    with pytest.raises(KeyError, match="a bug"):
        run([*hooks, HasABug(), GUARD], images=range(8)).train()
