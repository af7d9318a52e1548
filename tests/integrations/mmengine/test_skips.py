"""A run that skipped a batch equals the run that never saw it. More is in behaviour/."""

import warnings

import pytest
import torch
from mmdet.models.detectors import SingleStageDetector
from mmengine.config import ConfigDict
from mmengine.hooks import Hook
from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.registry import DefaultScope

from tests.support import faults
from tests.support.common import ADAMW, GUARD, At, image
from tests.support.detectors import shrink, small_model, stock
from tests.support.records import differences, harm
from tests.support.runs import voc

EMA = dict(type="EMAHook", momentum=0.1, update_buffers=True, priority=49)


def without(root, *iterations):
    """The dataset less the batches of these iterations."""
    return voc(root, indices=[i for i in range(12) if i // 2 + 1 not in iterations])


@pytest.mark.slow
def test_a_raw_binary_cross_entropy_in_the_assigner(engine_run, clean):
    settings = dict(model="yolox", optimizer=ADAMW)
    assert harm(engine_run(voc(clean), [At(3, faults.nan_activations), EMA], **settings))
    guarded = engine_run(
        voc(clean), [At(3, faults.nan_activations), EMA, GUARD], **settings
    ).train()
    assert differences(guarded, engine_run(without(clean, 3), [EMA], **settings).train()) == []
    assert guarded.codes == ["forward-numeric"]


@pytest.mark.parametrize("iteration", [1, 6])
def test_first_or_last_batch(iteration, engine_run, clean):
    schedule = dict(param_scheduler=[dict(type="ConstantLR", factor=1.0, by_epoch=False)])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*optimizer.step.*")
        guarded = engine_run(
            voc(clean), [At(iteration, faults.nan_gradient), GUARD], **schedule
        ).train()
    assert differences(guarded, engine_run(without(clean, iteration), [], **schedule).train()) == []


def test_the_bad_loss_term_is_named(engine_run, clean):
    def fault(runner, batch):
        head = faults.detector(runner).bbox_head
        return head.loss_bbox.register_forward_hook(lambda m, i, loss: loss + float("inf"))

    guarded = engine_run(voc(clean), [At(2, fault), GUARD], model="retinanet").train()
    assert guarded.findings[0]["facts"]["terms"] == ["loss_bbox"]
    assert "loss_bbox is inf; loss_cls is " in guarded.logged()[0]


def test_buffers_that_a_loss_rebinds_are_restored(engine_run, clean):
    model = small_model("faster_rcnn")
    model["roi_head"]["bbox_head"]["loss_cls"] = dict(type="EQLV2Loss", num_classes=3)
    seen = {}

    class Watch(Hook):
        priority = "LOW"

        def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            loss = runner.model.roi_head.bbox_head.loss_cls
            seen[runner.iter + 1] = torch.cat([buffer.clone() for buffer in loss.buffers()])

    engine_run(voc(clean), [At(3, faults.nan_gradient), GUARD, Watch()], model=model).train()
    assert not torch.equal(seen[1], seen[2])
    assert torch.equal(seen[2], seen[3])


@pytest.mark.slow
def test_compiled_train_step(engine_run, clean, monkeypatch):
    # torch 2.1 cannot trace MMEngine's data preprocessor, with or without the guard.
    monkeypatch.setattr(pytest.importorskip("torch._dynamo").config, "suppress_errors", True)
    compiled = dict(cfg=dict(compile=dict(backend="eager")))
    guarded = engine_run(
        voc(clean, indices=6), [At(2, faults.nan_gradient), GUARD], **compiled
    ).train()
    assert guarded.codes == ["grad-nonfinite"]
    assert differences(guarded, engine_run(voc(clean, indices=[0, 1, 4, 5]), []).train()) == []


def test_hooks_that_read_the_loss_survive_a_skip(engine_run, clean):
    losses = []

    class Reader(Hook):
        def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            losses.append(float(outputs["loss"]))

    check = dict(type="CheckInvalidLossHook", interval=1)
    with pytest.raises(AssertionError):
        engine_run(voc(clean), [At(2, faults.nan_pixel), check]).train()
    guarded = engine_run(voc(clean), [At(2, faults.nan_pixel), check, Reader(), GUARD]).train()
    assert torch.tensor(losses).isnan().tolist() == [False, True, False, False, False, False]
    logged = guarded.runner.message_hub.get_scalar("train/loss").data[0]
    assert logged.tolist() == [losses[0], *losses[2:]]


def test_other_errors_pass_through_with_the_files_in_the_log(engine_run, clean):
    bug = RuntimeError("shapes do not match")

    def raise_bug(*args):
        raise bug

    def fault(runner, batch):
        return runner.model.backbone.register_forward_hook(raise_bug)

    guarded = engine_run(voc(clean), [At(2, fault), GUARD])
    with pytest.raises(RuntimeError) as caught:
        guarded.train()
    assert caught.value is bug
    assert guarded.codes == ["step-error"]
    assert f"{image(clean, 2)} and {image(clean, 3)}" in guarded.logged()[0]
    assert "train_step" not in vars(guarded.runner.model)
    assert "backward" not in vars(guarded.runner.optim_wrapper)


class TwoOptimizers(SingleStageDetector):
    def train_step(self, data, optim_wrapper):
        loss, log = self.parse_losses(self(**self.data_preprocessor(data, True), mode="loss"))
        optim_wrapper["backbone"].backward(loss)
        for name in self.order:
            optim_wrapper[name].step()
        optim_wrapper.zero_grad()
        return log


def two_optimizer_run(run, dataset, hooks, order):
    torch.manual_seed(0)
    config = ConfigDict(small_model("ssd"))
    del config["type"]
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = TwoOptimizers(**config)
    model.order = order
    wrappers = {n: OptimWrapper(torch.optim.AdamW(getattr(model, n).parameters())) for n in order}
    return run(dataset, hooks, model=model, optim_wrapper=OptimWrapperDict(**wrappers)).train()


@pytest.mark.parametrize("order", [("backbone", "bbox_head"), ("bbox_head", "backbone")])
def test_several_optimizers(order, engine_run, clean):
    assert two_optimizer_run(engine_run, voc(clean), [At(3, faults.nan_gradient)], order).poisoned
    guarded = two_optimizer_run(engine_run, voc(clean), [At(3, faults.nan_gradient), GUARD], order)
    assert guarded.codes == ["grad-nonfinite"]
    assert differences(guarded, two_optimizer_run(engine_run, without(clean, 3), [], order)) == []


def test_a_models_own_assert_of_finiteness_is_a_skip(engine_run, clean):
    model = shrink(stock("centernet/centernet-update_r50-caffe_fpn_ms-1x_coco.py")["model"])
    with pytest.raises(AssertionError):
        engine_run(voc(clean), [At(3, faults.nan_activations)], model=model).train()
    guarded = engine_run(voc(clean), [At(3, faults.nan_activations), GUARD], model=model).train()
    assert "centernet_update_head.py:" in guarded.logged()[0]
    assert differences(guarded, engine_run(without(clean, 3), [], model=model).train()) == []
