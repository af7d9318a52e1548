"""The hook accounts for parameters and loss terms. Each mistake has a correct neighbour."""

import copy
import logging
from importlib import import_module

import pytest
import torch
from torch import nn

from mmguard.diagnosis.accounts import Accounts
from tests.check.helpers import HOOK, only_3x
from tests.support import faults, forks
from tests.support.amp import what_is_lacking
from tests.support.common import SGD, V2, At
from tests.support.detectors import tiny_ssd
from tests.support.generations import make_run
from tests.support.records import differences

MODELS = import_module("mmdet.models.builder" if V2 else "mmdet.registry").MODELS
DETECTOR = import_module("mmdet.models").SingleStageDetector
LOSS = "forward_train" if V2 else "loss"
pytestmark = pytest.mark.torch_new
UNTRAINED, UNUSED = "[parameter-untrained]", "[loss-unused]"


@MODELS.register_module()
class BlockBackbone(nn.Module):
    """Uses its block's result in the calls whose numbers are ``used_in``, or in all."""

    def __init__(self, used_in=None, is_listed=False, has_teacher=False):
        super().__init__()
        self.stem, block = nn.Conv2d(3, 4, 8, 8), nn.Conv2d(4, 4, 1)
        self.blocks = [block] if is_listed else nn.ModuleList([block])
        self.teacher = copy.deepcopy(self.stem) if has_teacher else None
        self.used_in, self.calls = used_in, 0

    def forward(self, images):
        self.calls += 1
        x = torch.relu(self.stem(images))
        result = self.blocks[0](x)
        return (result if self.used_in is None or self.calls in self.used_in else x,)


def with_backbone(**settings):
    return dict(tiny_ssd(), backbone=dict(type="BlockBackbone", **settings))


@pytest.fixture
def notes(tmp_path, clean):
    """Train for four iterations, unless told otherwise. The hook must not warn."""

    def train(model, *hooks, codes=(), **settings):
        settings = dict(dict(images=range(8), optimizer=SGD, model=model), **settings)
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        run = train.run = make_run(folder, clean, [*hooks, dict(HOOK, **train.options)], **settings)
        assert run.train().codes == list(codes) and (codes or run.logged() == [])
        return "\n".join(x for x in run.logged(logging.INFO) if UNTRAINED in x or UNUSED in x)

    train.options = {}
    return train


def backbone(runner):
    return faults.detector(runner).backbone


def optimizer(runner):
    return runner.optimizer if V2 else runner.optim_wrapper.optimizer


def test_a_dropped_result_is_told_once_and_the_run_is_that_of_stock(
    notes, tmp_path, clean, monkeypatch
):
    def see_losses(accounts, *args, stock=Accounts.see_losses):
        seen.append(accounts)
        stock(accounts, *args)

    def look(runner, batch):
        blocks.append(backbone(runner).blocks[0].weight.detach().clone())

    seen, blocks, model = [], [], with_backbone(used_in=())
    monkeypatch.setattr(Accounts, "see_losses", see_losses)
    notes.options.update(on_fault="raise")
    said = notes(model, At([1, 22], look), iterations=22)
    assert said.count(UNTRAINED) == 1 and "backbone.blocks.0" in said and "first 20 iter" in said
    assert torch.equal(*blocks) and len(seen) == 19
    assert max(value.numel() for value in seen[0].first_values.values()) <= 128
    settings = dict(images=range(8), optimizer=SGD, model=model, iterations=22)
    assert differences(notes.run, make_run(tmp_path / "stock", clean, [], **settings).train()) == []


def test_it_can_be_silenced_and_switched_off(notes):
    for notes.options in (dict(silence=["parameter-untrained"]), dict(check_first=False)):
        assert notes(with_backbone(used_in=())) == ""


def test_a_block_that_only_some_batches_use(notes):
    assert notes(with_backbone(used_in=(3,))) == ""


def test_stages_of_a_stock_backbone_that_are_not_used(notes):
    model = tiny_ssd()
    model["backbone"].update(num_stages=3, strides=(1, 2, 2), dilations=(1, 1, 1))
    assert notes(model) == ""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["faster_rcnn", "tood", "detr"])
def test_stock_heads_on_a_backbone_of_the_users(notes, name):
    model = forks.with_backbone("FillingResNet", name)
    assert notes(model, optimizer=dict(SGD, lr=1e-5)) == ""


def test_layers_in_a_plain_list(notes):
    assert "2 parameters outside the model" in notes(with_backbone(is_listed=True))


def test_a_teacher_that_a_hook_moves(notes):
    def average(runner, batch):
        parts = backbone(runner).teacher.parameters(), backbone(runner).stem.parameters()
        for own, other in zip(*parts):
            own.data.lerp_(other.data, 0.5)

    assert "backbone.teacher" in notes(with_backbone(has_teacher=True))
    assert notes(with_backbone(has_teacher=True), At(range(5), average)) == ""


@pytest.mark.parametrize("thawed_in", [3, 9])
def test_a_block_that_a_hook_unfreezes(notes, thawed_in):
    def freeze(runner, batch):
        backbone(runner).blocks.requires_grad_(runner.iter + 1 >= thawed_in)

    assert notes(with_backbone(), At(range(5), freeze)) == ""


def test_a_layer_that_a_hook_replaces(notes):
    def replace(runner, batch):
        backbone(runner).teacher = None

    assert notes(with_backbone(has_teacher=True), At(3, replace)) == ""


def test_parameters_that_the_optimizer_lacks_unless_another_has_them(notes):
    def leave_out(runner, batch):
        del optimizer(runner).param_groups[0]["params"][:2]

    def step_them(runner, batch):
        torch.optim.SGD(backbone(runner).stem.parameters(), 0.001).step()

    assert "lacks 2 parameters" in notes(with_backbone(), At(1, leave_out))
    assert notes(with_backbone(), At(1, leave_out), At(3, step_them)) == ""


@only_3x
def test_several_optimizers(notes, monkeypatch):
    from mmengine.optim import OptimWrapper, OptimWrapperDict
    from mmengine.runner import Runner

    def build(runner, _):
        parts = runner.model.backbone, runner.model.bbox_head
        first, second = (OptimWrapper(torch.optim.SGD(p.parameters(), 0.001)) for p in parts)
        return OptimWrapperDict(first=first, second=second)

    def train_step(model, data, optim_wrapper):
        losses = model._run_forward(model.data_preprocessor(data, True), mode="loss")
        loss, logged = model.parse_losses(losses)
        optim_wrapper["first"].backward(loss)
        for wrapper in optim_wrapper.values():
            wrapper.step()
            wrapper.zero_grad()
        return logged

    monkeypatch.setattr(Runner, "build_optim_wrapper", build)
    monkeypatch.setattr(DETECTOR, "train_step", train_step)
    assert notes(with_backbone()) == ""
    assert "no gradient reaches 2" in notes(with_backbone(used_in=()))


def test_steps_that_change_nothing_unless_the_rate_is_0(notes, monkeypatch):
    assert notes(with_backbone(), optimizer=dict(SGD, lr=0)) == ""
    monkeypatch.setattr(torch.optim.SGD, "step", lambda optimizer: None)
    assert "change no parameter" in notes(with_backbone())


@pytest.mark.parametrize(
    "settings",
    [dict(window=2), dict(loss_scale=dict(init_scale=2.0**126, backoff_factor=2.0**-50))],
    ids=["accumulation", "overflows"],
)
def test_iterations_without_an_update(notes, settings):
    if "loss_scale" in settings and not V2 and what_is_lacking("cpu", "float32", scaled=True):
        pytest.skip("on a CPU, GradScaler needs torch 2.3")
    assert notes(with_backbone(), **settings) == ""
    assert "no gradient reaches 2" in notes(with_backbone(used_in=()), **settings)


def test_skipped_iterations(notes):
    fault = At([2, 4], faults.nan_gradient)
    assert notes(with_backbone(), fault, codes=["grad-nonfinite"] * 2) == ""


@pytest.mark.parametrize(
    "change, says",
    [
        (lambda x: dict(loss_cls=x, dice=x * 2), "leaves out 'dice'"),
        (lambda x: dict(loss_a=x, loss_b=x.detach()), "no gradient comes from 'loss_b'"),
        (lambda x: dict(loss_all=x * 2, part=x, mean_iou=x * 3, logged=x.detach()), ""),
    ],
    ids=["left out", "detached", "only logged"],
)
def test_loss_terms(notes, monkeypatch, change, says):
    stock = getattr(DETECTOR, LOSS)

    def loss(*args, **kwargs):
        return change(sum(map(sum, stock(*args, **kwargs).values())).sum())

    monkeypatch.setattr(DETECTOR, LOSS, loss)
    said = notes(with_backbone())
    assert says in said and (UNUSED in said) == bool(says)
