"""Ordinary code of users' own, which the guard must leave alone, on both generations."""

import copy
import io
import itertools
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

from mmguard import GuardError
from mmguard.demo.drawn import CLASSES
from tests.support import faults
from tests.support.common import GUARD, SGD, V2, At, Hook, image
from tests.support.records import differences, harm

pytestmark = [pytest.mark.mmdet2, pytest.mark.torch_new]
only_3x = pytest.mark.skipif(V2, reason="MMEngine only")
if not V2:
    from mmengine.optim import OptimWrapper
    from mmengine.registry import OPTIM_WRAPPERS

    from tests.support.runs import voc


class Copier(Hook):
    """Copies and pickles the model in every callback."""

    def __init__(self):
        self.called = set()

    def copy(self, stage, runner):
        file = io.BytesIO()
        torch.save(runner.model, file)
        assert b"mmguard" not in file.getvalue()
        twin = copy.deepcopy(runner.model)
        assert vars(twin).keys() <= {*self.attributes, "_is_init", "_params_init_info"}
        self.called.add(stage)


def copier(priority):
    def method(stage):
        def callback(self, runner, *args, **kwargs):
            if stage == "before_run" and not self.called:
                self.attributes = {k for k, v in vars(runner.model).items() if not callable(v)}
            self.copy(stage, runner)

        return callback

    hook = type("Copier", (Copier,), {stage: method(stage) for stage in Hook.stages})
    return dict(type=hook, priority=priority)


@pytest.mark.slow
@pytest.mark.parametrize("priority", ["HIGHEST", "LOWEST"])
def test_the_model_can_be_copied_and_saved_in_every_callback(priority, run):
    settings = dict(model="retinanet", validate=CLASSES, save_every=1, ema=True)
    stock = run([copier(priority)], images=range(4), **settings).train()
    hooks = [At(3, faults.nan_pixel), copier(priority), GUARD]
    guarded = run(hooks, images=range(6), **settings).train()
    assert guarded.codes == ["input-nonfinite"] and differences(guarded, stock) == []
    seen = [
        next(h for h in r.runner.hooks if isinstance(h, Copier)).called for r in (stock, guarded)
    ]
    assert seen[0] == seen[1] >= {"before_train_iter", "after_train_iter", "after_run"}


def loader_of(runner):
    return runner.data_loader if V2 else runner.train_loop.dataloader


class EachEpoch(Hook):
    def __init__(self, action):
        self.action = action

    def before_train_epoch(self, runner):
        self.action(runner)


class Shard(torch.utils.data.Dataset):
    """Gives other samples once a worker has set it up, and may load a whole batch at once."""

    offset = 0

    def __init__(self, dataset):
        self.inner = dataset

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[(index + self.offset) % len(self)]


class BatchedShard(Shard):
    def __getitems__(self, indices):
        return [self[index] for index in reversed(indices)]


def set_up_worker(worker):
    assert isinstance(get_worker_info().dataset, Shard)
    get_worker_info().dataset.offset = 1 + worker


def replace_loader(kind=lambda dataset: dataset, **settings):
    def replace(runner):
        old = loader_of(runner)
        dataset = kind(getattr(old.dataset, "inner", old.dataset))
        new = DataLoader(dataset, 2, collate_fn=old.collate_fn, **settings)
        if V2:
            runner.data_loader = new
        else:
            runner.train_loop.dataloader = new

    return EachEpoch(replace)


LOADERS = {
    "worker_init_fn": lambda: replace_loader(Shard, num_workers=2, worker_init_fn=set_up_worker),
    "__getitems__": lambda: replace_loader(BatchedShard),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_the_dataset_is_used_as_by_a_stock_loader(kind, run, data):
    if kind == "__getitems__" and V2:
        pytest.skip("needs torch 2")
    stock, guarded = (run([LOADERS[kind](), *guard], data).train() for guard in ([], [GUARD]))
    assert guarded.logged() == [] and differences(guarded, stock) == []
    assert differences(stock, run([], data).train()) != []

    Path(image(data, 5)).unlink()
    with pytest.raises(FileNotFoundError):
        run([LOADERS[kind]()], data).train()
    (finding,) = run([LOADERS[kind](), GUARD], data).train().findings
    assert (finding["action"], finding["files"]) == ("replace", [image(data, 5)])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_failure_counts_once_after_a_hook_has_replaced_the_loader(workers, run, data):
    Path(image(data, 11)).unlink()
    with pytest.raises(FileNotFoundError):
        run([replace_loader(num_workers=workers)], data).train()
    guarded = run([replace_loader(num_workers=workers), GUARD], data, epochs=3).train()
    assert (guarded.counters["replaced"], guarded.counters["skipped"]) == (3, 0)


@only_3x
def test_failures_count_in_a_second_train_with_persistent_workers(engine_run, data):
    Path(image(data, 11)).unlink()
    guarded = engine_run(voc(data), loader=dict(num_workers=1, persistent_workers=True)).train()
    guarded.runner.train_loop._max_epochs, guarded.runner.train_loop._max_iters = 3, 18
    assert guarded.counters["replaced"] == 1
    assert guarded.train().counters["replaced"] == 2


def test_the_ema_works_when_training_goes_on_after_a_stop(run):
    def ema():
        return {k: v.clone() for k, v in guarded.state.items() if "ema" in k and "weight" in k}

    hooks = [At([2, 3], faults.nan_pixel), dict(GUARD, max_consecutive_skips=1)]
    guarded = run(hooks, ema=True)
    with pytest.raises(GuardError, match="skip-limit"):
        guarded.train()
    runner, before = guarded.runner, ema()
    assert not [hook for hook in runner.hooks if "after_train_iter" in vars(hook)]
    assert "train_step" not in vars(runner.model)
    hooks[0].iterations = []
    if V2:  # its EMA hooks do not survive a second `run`
        runner.train(runner.data_loader)
    else:
        runner.train()
    assert before and all(not torch.equal(before[k], v) for k, v in ema().items() if "conv" in k)


def sam_step(model, forward, optimizer, backward, step):
    """Sharpness-aware minimisation: climb along the gradient, and take the gradient from there."""
    backward(forward())
    moved = [p for p in model.parameters() if p.grad is not None]
    norm = torch.stack([p.grad.norm() for p in moved]).norm()
    climbs = [0.05 * p.grad / norm for p in moved]
    for parameter, climb in zip(moved, climbs):
        parameter.data.add_(climb)
    optimizer.zero_grad()
    loss = forward()
    backward(loss)
    for parameter, climb in zip(moved, climbs):
        parameter.data.sub_(climb)
    step()
    optimizer.zero_grad()
    return loss


class Sam(Hook):
    """Gives the detector such a ``train_step``. ``raw`` goes past the optimizer wrapper."""

    def __init__(self, raw):
        self.raw = raw

    def before_run(self, runner):
        model, raw = faults.detector(runner), self.raw

        def on_3x(self, data, optim_wrapper):
            data = self.data_preprocessor(data, True)
            optimizer = optim_wrapper.optimizer
            parts = (torch.Tensor.backward, optimizer.step)
            parts = parts if raw else (optim_wrapper.backward, optim_wrapper.step)

            def forward():
                return self.parse_losses(self(**data, mode="loss"))[0]

            return dict(loss=sam_step(self, forward, optimizer, *parts))

        def on_2x(self, data, optimizer):
            def forward():
                return self._parse_losses(self(**data))[0]

            loss = sam_step(self, forward, optimizer, torch.Tensor.backward, optimizer.step)
            return dict(loss=loss, log_vars=dict(loss=loss.item()), num_samples=2)

        model.__class__ = type("Sam", (type(model),), dict(train_step=on_2x if V2 else on_3x))
        if V2:
            runner._hooks = [hook for hook in runner.hooks if not hasattr(hook, "grad_clip")]


def nan_in_backward_number(number):
    def fault(runner, batch):
        calls = itertools.count(1)
        weight = faults.first_conv(runner).weight
        return weight.register_hook(lambda g: g * faults.NAN if next(calls) == number else g)

    return fault


@pytest.mark.parametrize("number", [1, 2])
@pytest.mark.parametrize("raw", [True] if V2 else [False, True])
def test_a_nan_in_either_backward_pass_of_sam_is_undone(raw, number, run):
    fault = At(6, nan_in_backward_number(number))
    assert harm(run([Sam(raw), fault], optimizer=SGD))
    guarded = run([Sam(raw), fault, GUARD], optimizer=SGD).train()
    assert guarded.codes == ["grad-nonfinite"]
    assert differences(guarded, run([Sam(raw)], optimizer=SGD, images=range(10)).train()) == []


@only_3x
def test_an_optim_wrapper_whose_backward_takes_a_list(engine_run, clean):
    @OPTIM_WRAPPERS.register_module(force=True)
    class ListWrapper(OptimWrapper):
        def update_params(self, loss):
            self.backward([loss / 4, 3 * loss / 4])
            self.step()
            self.zero_grad()

        def backward(self, losses):
            super().backward(sum(losses))

    def train(hooks, **settings):
        return engine_run(voc(clean, **settings), hooks, wrapper=dict(type="ListWrapper")).train()

    assert train([At(6, faults.nan_gradient)]).poisoned
    guarded = train([At(6, faults.nan_gradient), GUARD])
    assert guarded.codes == ["grad-nonfinite"]
    assert differences(guarded, train([], indices=10)) == []


@pytest.mark.slow
@only_3x
@pytest.mark.parametrize("fault", [[], [At(4, faults.huge_pixel)]], ids=["healthy", "diagnosed"])
def test_compiled_code_is_compiled_as_often_as_without_the_guard(fault, run):
    def train(hooks):
        graphs = []

        def compile_backbone(runner):
            backend = lambda graph, inputs: graphs.append(graph) or graph  # noqa: E731
            backbone = runner.model.backbone
            backbone.forward = torch.compile(backbone.forward, backend=backend)

        torch._dynamo.reset()
        return run([EachEpoch(compile_backbone), *hooks]).train(), len(graphs)

    import torch._dynamo

    (stock, once), (guarded, count) = train([]), train([*fault, dict(type="NanGuardHook")])
    assert once == count == 1
    if fault:
        assert guarded.findings[-1]["facts"]["blame"] == "data"
    else:
        assert differences(guarded, stock) == []


def test_rollback_with_no_skips_allowed_and_nan_weights(run):
    def spoil(runner, batch):
        faults.first_conv(runner).weight.data.fill_(faults.NAN)

    assert harm(run([At(3, spoil)]))
    guarded = run([At(3, spoil), dict(GUARD, rollback=True, max_consecutive_skips=0)]).train()
    assert [finding["action"] for finding in guarded.findings] == ["rollback"]
    assert guarded.poisoned == []


def test_a_model_that_a_hook_puts_in_is_restored_by_a_skip(run):
    def swap(runner, batch):
        runner.model = copy.deepcopy(runner.model)

    hooks = [At(4, swap), At(6, faults.nan_activations)]
    assert harm(run(hooks))
    assert differences(run([*hooks, GUARD]).train(), run(hooks, images=range(10)).train()) == []
