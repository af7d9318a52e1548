"""A user's own code, in the framework's own runner. Each mistake has a correct neighbour."""

import os
import shutil
import subprocess
from contextlib import suppress
from importlib import import_module

import cv2
import numpy as np
import pytest
import torch
from torch import nn

from mmguard.check.confinement import confine
from mmguard.integrations.mmdet.framework import Skipped
from mmguard.patches import Patches
from tests.check.helpers import ERROR, WARNING, fixed, only_2x, only_3x
from tests.support.common import V2, Hook
from tests.support.detectors import small_model, tiny_ssd

if V2:
    from mmcv.runner import HOOKS, BaseModule
    from mmcv.runner import OPTIMIZER_BUILDERS as CONSTRUCTORS
    from mmdet.datasets import PIPELINES as TRANSFORMS
    from mmdet.models.builder import MODELS
else:
    from mmdet.registry import HOOKS, MODELS, TRANSFORMS
    from mmdet.registry import OPTIM_WRAPPER_CONSTRUCTORS as CONSTRUCTORS
    from mmengine.model import BaseModule

EXPERIMENTS = "dry_run", "real_run"
UNTRAINED, UNUSED, MISMATCH = "parameter-untrained", "loss-unused", "checkpoint-mismatch"
DETECTOR = import_module("mmdet.models").SingleStageDetector
LOSS = "forward_train" if V2 else "loss"


@MODELS.register_module()
class OwnBackbone(BaseModule):
    def __init__(self, mistake="", init_cfg=None):
        super().__init__(None if mistake == "drops init_cfg" else init_cfg)
        self.mistake = mistake
        self.stem, self.block = nn.Conv2d(3, 4, 8, 8), nn.Conv2d(4, 4, 1)
        self.listed = [nn.Conv2d(4, 4, 1)]

    def init_weights(self):
        super().init_weights()
        if self.mistake == "overwrites":
            self.stem.reset_parameters()
            self.block.reset_parameters()

    def forward(self, images):
        x = torch.relu(self.stem(images))
        if self.mistake == "in place":
            x += 1
        if self.mistake == "list":
            x = self.listed[0](x)
        if self.mistake == "skips at first":
            self.calls = getattr(self, "calls", 0) + 1
            return (self.block(x) if self.calls > 5 else x,)
        result = self.block(torch.cat([x, x], 1) if self.mistake == "channels" else x)
        return (x if self.mistake == "dropped" else result,)


@HOOKS.register_module()
class OwnHook(Hook):
    def __init__(self, file=None):
        self.file = file

    def before_train_epoch(self, runner):
        model = getattr(runner.model, "module", runner.model)
        model.requires_grad_(True)
        model.epoch = runner.epoch
        if self.file:
            torch.save({}, self.file)


@HOOKS.register_module()
class TwoStepHook(Hook):
    def before_run(self, runner):
        self.before_anything()

    def before_anything(self):
        pass


@HOOKS.register_module()
class OtherSignatureHook(Hook):
    def after_train_iter(self, runner, losses):
        pass


@MODELS.register_module()
class ShortLoss(nn.Module):
    def __init__(self, **settings):
        super().__init__()

    def forward(self, predicted, target, weight):
        return ((predicted - target).abs() * weight).mean()


@MODELS.register_module()
class EagerLoss(nn.Module):
    def __init__(self):
        self.distance = nn.L1Loss()


@CONSTRUCTORS.register_module()
class HeadOnlyConstructor(
    CONSTRUCTORS.get(f"DefaultOptim{'izer' if V2 else 'Wrapper'}Constructor")
):
    def __call__(self, model):
        return super().__call__(getattr(model, "module", model).bbox_head)


@TRANSFORMS.register_module()
class TwoViews:
    def __call__(self, results):
        return [results, results]


@pytest.fixture
def own(recipe):
    """A detector with the user's backbone, whose settings are returned."""
    recipe.config["model"] = dict(tiny_ssd(), backbone=dict(type="OwnBackbone"))
    return recipe.config["model"]["backbone"]


def change_losses(monkeypatch, change):
    stock = getattr(DETECTOR, LOSS)
    monkeypatch.setattr(DETECTOR, LOSS, lambda m, *a, **k: change(m, stock(m, *a, **k)))


def steps(result):
    return "\n".join(result.report["steps"])


def test_correct_code_is_trained_and_nothing_is_written(recipe, own):
    recipe.config.update(work_dir=str(recipe.root / "work"))
    backend = dict(type="TensorboardVisBackend", save_dir=str(recipe.root / "work"))
    recipe.config.update({} if V2 else dict(visualizer=dict(vis_backends=[backend])))
    result = recipe.check()
    assert result.found == [] and not (recipe.root / "work").exists()
    assert "Took 2 optimizer steps. Of 8 parameters, 8 are trainable, 8 had a" in steps(result)
    assert "8 are in the optimizer and 8 changed." in steps(result)


@pytest.mark.parametrize(
    "mistake, says", [("drops init_cfg", "not kept its init_cfg"), ("overwrites", "overwrites")]
)
def test_weights_that_do_not_equal_the_file(recipe, own, mistake, says):
    torch.save(OwnBackbone().state_dict(), recipe.root / "start.pth")
    own["init_cfg"] = dict(type="Pretrained", checkpoint=str(recipe.root / "start.pth"))
    assert "into backbone: 4 of 4 tensors" in steps(recipe.check("--quick"))
    own["mistake"] = mistake
    result = recipe.check("--quick")
    assert result.found == [(ERROR, MISMATCH)] and says in result.text(MISMATCH)
    assert "Loaded" not in steps(result)


@pytest.mark.parametrize("mistake", ["", "prefix", "overwrites", "teacher", "half"])
def test_weights_that_the_users_code_loads(recipe, own, monkeypatch, mistake):
    stored, file = OwnBackbone().state_dict(), recipe.root / "start.pth"
    prefix = "module." if mistake == "prefix" else ""
    torch.save({prefix + key: value for key, value in stored.items()}, file)
    stock = OwnBackbone.__init__

    def create(backbone, **settings):
        stock(backbone, **settings)
        if mistake == "teacher":
            backbone.teachers = [nn.ModuleDict(dict(block=nn.Conv2d(4, 4, 1)))]
        target = backbone.teachers[0] if mistake == "teacher" else backbone
        target.load_state_dict(torch.load(file), strict=False)
        if mistake == "half":
            backbone.half().float()

    monkeypatch.setattr(OwnBackbone, "__init__", create)
    own["mistake"] = mistake
    assert recipe.check().found == [(WARNING, MISMATCH)] * (mistake in ("prefix", "overwrites"))


def test_a_file_that_the_loader_cannot_read(recipe, own, monkeypatch):
    (recipe.root / "start.safetensors").write_bytes(b"\x02\0\0\0\0\0\0\0{}")
    own["init_cfg"] = dict(type="Pretrained", checkpoint=str(recipe.root / "start.safetensors"))
    result = recipe.check("--quick")
    assert result.found == [(ERROR, "file-unreadable")]
    assert "safetensors.torch.load_file" in result.text("file-unreadable")
    monkeypatch.setattr(OwnBackbone, "init_weights", lambda module: None)  # as with its own reader
    result = recipe.check("--quick")
    assert result.found == [] and "Not checked: model.backbone.init_cfg" in steps(result)


@only_3x
def test_a_checkpoint_that_a_new_torch_refuses(recipe, own, monkeypatch):
    content = dict(torch.load(recipe.checkpoint()), meta=dict(folder=recipe.root))
    torch.save(content, recipe.root / "start.pth")
    recipe.config["load_from"] = str(recipe.root / "start.pth")
    assert recipe.check("--quick").found == []
    monkeypatch.delenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")  # the default from torch 2.6 on
    assert "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1" in recipe.check("--quick").text("file-unreadable")


def test_a_load_from_that_the_model_does_not_take(recipe, own, monkeypatch):
    recipe.config["load_from"] = str(recipe.checkpoint())
    assert "backbone 4 of 4" in steps(recipe.check("--quick"))
    monkeypatch.setattr(OwnBackbone, "_load_from_state_dict", lambda *_: None, raising=False)
    assert recipe.check("--quick").found == []  # its layers still load
    monkeypatch.setattr(nn.Conv2d, "_load_from_state_dict", lambda *_: None, raising=False)
    result = recipe.check("--quick")
    assert result.found == [(ERROR, MISMATCH)] and "after loading" in result.text(MISMATCH)
    assert "Loaded" not in steps(result)


@pytest.mark.parametrize("by_epoch", [True, False])
def test_a_resume_with_another_optimizer(recipe, own, by_epoch):
    file = str(recipe.launch().train().folder / "epoch_1.pth")
    recipe.config.update(dict(resume_from=file) if V2 else dict(load_from=file, resume=True))
    recipe.set_epochs(2)
    if not by_epoch:
        loop = dict(type="IterBasedRunner") if V2 else dict(by_epoch=False)
        recipe.config["runner" if V2 else "train_cfg"] = dict(loop, max_iters=20)
    result = recipe.check()
    assert result.found == [] and "Took 2 optimizer steps" in steps(result)
    key = "optimizer" if V2 else "optim_wrapper"
    recipe.own = f"{key} = dict(paramwise_cfg=dict(bias_lr_mult=2))"
    if by_epoch:  # the other runner of 2.x resumes only on a GPU
        with pytest.raises(ValueError, match="parameter groups"):
            recipe.launch().train()
    fixed(recipe, (ERROR, "build-error"), says="load_from without resuming")


@only_3x
def test_bare_weights_that_an_ema_hook_cannot_load(recipe, own):
    torch.save(torch.load(recipe.checkpoint())["state_dict"], recipe.root / "bare.pth")
    recipe.config["load_from"] = str(recipe.root / "bare.pth")
    assert recipe.check().found == []
    recipe.hooks = [dict(type="EMAHook")]
    with pytest.raises(KeyError, match="state_dict"):
        recipe.launch().train()
    assert "the run fails on load_from" in recipe.check().text("build-error")


@only_3x
def test_a_val_step_of_the_users(recipe, own, monkeypatch):
    monkeypatch.setattr(DETECTOR, "val_step", lambda model, batch: batch["img"], raising=False)
    assert "KeyError: 'img'" in recipe.check().text("step-error")


@only_3x
@pytest.mark.parametrize(
    "process, compute, found, says",
    [
        (lambda s: s["pred_instances"]["scores"], len, [], ""),
        (lambda s: s["pred_instances"]["score"], len, [(ERROR, "metric-error")], ""),
        (lambda s: s["img_id"], lambda results: results[11], [], "cannot sum up a single batch"),
        (lambda s: torch.save({}, s["img_path"]), len, [], "it would write to"),
    ],
    ids=["correct", "wrong key", "needs all images", "writes"],
)
def test_a_metric_of_the_users(all_experiments, recipe, own, process, compute, found, says):
    from mmdet.registry import METRICS
    from mmengine.evaluator import BaseMetric

    @METRICS.register_module(force=True)
    class OwnMetric(BaseMetric):
        def process(self, batch, samples):
            self.results += map(process, samples)

        def compute_metrics(self, results):
            return dict(value=compute(results))

    recipe.config["val_evaluator"] = [recipe.settings()["val_evaluator"], dict(type="OwnMetric")]
    before, result = recipe.image(0).read_bytes(), recipe.check()
    assert result.found == found and says in steps(result)
    assert recipe.image(0).read_bytes() == before


def test_a_frozen_model_unless_a_hook_unfreezes_it(recipe, own, monkeypatch):
    monkeypatch.setattr(DETECTOR, "init_weights", lambda model: model.requires_grad_(False))
    result = recipe.check()
    assert result.found == [(ERROR, UNTRAINED)] and "nothing is trainable" in result.text(UNTRAINED)
    recipe.hooks = [dict(type="OwnHook")]
    assert recipe.check().found == []


def test_a_result_that_is_dropped(recipe, own):
    own["mistake"] = "dropped"
    result = recipe.check()
    assert result.found == [(WARNING, UNTRAINED)] and "backbone.block" in result.text(UNTRAINED)
    recipe.config["find_unused_parameters"] = True
    assert recipe.check().found == []


def test_a_block_that_only_some_steps_use(recipe, own):
    own["mistake"] = "skips at first"
    result = recipe.check()
    assert result.found == [] and "Took 6 optimizer steps" in steps(result)


def test_stages_of_a_stock_backbone_that_are_not_used(recipe):
    model = recipe.config["model"] = tiny_ssd()
    model["backbone"].update(num_stages=3, strides=(1, 2, 2), dilations=(1, 1, 1))
    result = recipe.check()
    assert result.found == [] and "49 are trainable, 34 had a gradient" in steps(result)


def test_a_branch_of_a_head_that_waits_for_positives(recipe, own, monkeypatch):
    def add_branch(model):
        model.extra_head = OwnBackbone()

    monkeypatch.setattr(DETECTOR, "init_weights", add_branch)
    assert recipe.check().found == [(WARNING, UNTRAINED)]
    change_losses(monkeypatch, lambda model, losses: dict(losses, loss_extra=torch.zeros(())))
    assert recipe.check().found == []


def test_layers_in_a_plain_list(recipe, own):
    own["mistake"] = "list"
    said = recipe.check().text(UNTRAINED)
    assert "2 parameters outside the model" in said and "in backbone.listed." in said


def test_a_constructor_that_leaves_parameters_out(recipe, own):
    recipe.own = (
        f"{'optimizer' if V2 else 'optim_wrapper'} = dict(constructor='HeadOnlyConstructor')"
    )
    result = recipe.check()
    assert result.found == [(WARNING, UNTRAINED)] and "lacks 4 parameters" in result.text(UNTRAINED)


def test_an_optimizer_that_changes_nothing(recipe, own, monkeypatch):
    monkeypatch.setattr(torch.optim.SGD, "step", lambda optimizer: None)
    assert "change no parameter" in recipe.check().text(UNTRAINED)


@pytest.mark.parametrize(
    "change, found, says",
    [
        (lambda x: dict(cls=x), [(ERROR, UNUSED)], "The keys are 'cls'"),
        (lambda x: dict(loss_cls=x, dice=x * 2), [(WARNING, UNUSED)], "leaves out 'dice'"),
        (lambda x: dict(loss_a=x, loss_b=x.detach()), [(WARNING, UNUSED)], "from 'loss_b'"),
        (lambda x: dict(loss_all=x * 2, part=x, mean_iou=x * 3, logged=x.detach()), [], ""),
    ],
    ids=["none summed", "one left out", "detached", "only logged"],
)
def test_loss_terms(recipe, own, monkeypatch, change, found, says):
    change_losses(monkeypatch, lambda _, terms: change(sum(map(sum, terms.values())).sum()))
    result = recipe.check()
    assert result.found == found and says in result.text(UNUSED)


def test_a_model_that_needs_its_hook(recipe, own, monkeypatch):
    change_losses(monkeypatch, lambda model, losses: losses if model.epoch == 0 else {})
    assert recipe.check().found == [(ERROR, "step-error")]
    recipe.hooks = [dict(type="OwnHook")]
    result = recipe.check()
    assert result.found == [] and "Took 2 optimizer steps" in steps(result)


def test_a_graph_that_is_kept_for_the_second_step(recipe, own, monkeypatch):
    def add_the_first(model, losses):
        return dict(losses, loss_first=vars(model).setdefault("first", losses["loss_cls"][0]))

    change_losses(monkeypatch, add_the_first)
    assert "a second time" in recipe.check().text("step-error")


def test_a_hook_may_not_write_the_users_files(recipe, own):
    (recipe.root / "best.pth").write_text("trained")
    recipe.hooks = [dict(type="OwnHook", file=str(recipe.root / "best.pth"))]
    result = recipe.check()
    assert result.found == [] and "because OwnHook would write to" in steps(result)
    assert "Took 2 optimizer steps" in steps(result)  # without the hook
    assert (recipe.root / "best.pth").read_text() == "trained"


CHANGES = {
    "rmtree": lambda file: shutil.rmtree(file.parent),
    "replace": lambda file: os.replace(file, file.with_name("old.png")),
    "unlink": lambda file: os.unlink(file),
    "imwrite": lambda file: cv2.imwrite(str(file), np.zeros((2, 2), np.uint8)),
    "program": lambda file: subprocess.run(["rm", str(file)]),
}


def test_nor_change_them_in_another_way(tmp_path):
    file = tmp_path / "labels" / "1.png"
    file.parent.mkdir()
    for change in CHANGES.values():
        file.write_text("kept")
        with Patches() as patches, pytest.raises(Skipped):
            confine(patches, str(tmp_path / "scratch"))
            change(file)
        assert file.read_text() == "kept"
        with Patches() as patches, suppress(Skipped):
            confine(patches, str(tmp_path))
            change(file)
        assert change is CHANGES["program"] or not file.exists() or file.read_bytes() != b"kept"
        file.parent.mkdir(exist_ok=True)


def test_a_hook_with_another_signature(recipe, own):
    recipe.hooks = [dict(type="OtherSignatureHook")]
    said = recipe.check().text("build-error")
    assert "OtherSignatureHook.after_train_iter takes (self, runner, losses)." in said
    assert "Hook.after_train_iter, which it overrides, takes (self, runner" in said
    assert "Change OtherSignatureHook.after_train_iter" in said and "tested" not in said


@only_3x
def test_a_hook_that_fails_only_after_validation(recipe, own, monkeypatch):
    recipe.hooks = [dict(type="OwnHook")]
    monkeypatch.setattr(OwnHook, "after_val_epoch", lambda hook, runner: None, raising=False)
    with pytest.raises(TypeError, match="metrics"):
        recipe.launch().train()
    assert "unexpected keyword argument 'metrics'" in recipe.check().text("build-error")
    monkeypatch.setattr(OwnHook, "after_val_epoch", lambda hook, runner, **given: 1 / 0)
    status, text = recipe.run()[:2]
    assert status == 0 and "Not checked: OwnHook.after_val_epoch" in text
    assert text.rstrip().endswith("no problems found in what was checked")


def test_a_hook_method_of_the_other_generation(recipe, own, monkeypatch):
    recipe.hooks, calls = [dict(type="OwnHook")], []
    name = "before_" + ("train" if V2 else "epoch")  # in parts, or this file might call it
    monkeypatch.setattr(OwnHook, name, lambda hook, runner: calls.append(1), raising=False)
    result = recipe.check()
    assert result.found == [(WARNING, "hook-unused")] and not calls
    assert f"OwnHook.{name}" in result.text("hook-unused")
    assert "before_train_epoch" in result.text("hook-unused")


def test_a_hook_that_calls_a_method_of_its_own(recipe, own):
    recipe.hooks = [dict(type="TwoStepHook")]
    assert recipe.check().found == []


def test_a_loss_that_lacks_an_argument_is_not_replaced(recipe):
    recipe.config["model"] = small_model("retinanet")
    recipe.own = "model = dict(bbox_head=dict(loss_bbox=dict(type='ShortLoss')))"
    (finding,) = recipe.check().findings
    assert "Change ShortLoss.forward" in finding["fix"] and not finding["paste"]


def test_a_loss_without_its_base_constructor_is_not_replaced(recipe):
    recipe.config["model"] = small_model("retinanet")
    recipe.own = "model = dict(bbox_head=dict(loss_bbox=dict(_delete_=True, type='EagerLoss')))"
    (finding,) = recipe.check().findings
    assert "super().__init__()" in finding["fix"] and not finding["paste"]


def test_weights_under_another_key_and_a_prefix(recipe, own):
    weights, file = OwnBackbone().state_dict(), recipe.root / "start.pth"
    own["init_cfg"] = dict(type="Pretrained", checkpoint=str(file))
    torch.save(dict(model={f"encoder.{key}": value for key, value in weights.items()}), file)
    assert "that dict, and take 'encoder.' off its keys" in recipe.check("--quick").text(MISMATCH)
    torch.save(dict(model=weights), file)
    assert "Save only that dict." in recipe.check("--quick").text(MISMATCH)


@only_3x
def test_save_best_on_an_error_that_the_users_metric_measures(all_experiments, recipe, own):
    from mmdet.registry import METRICS
    from mmengine.evaluator import BaseMetric

    @METRICS.register_module(force=True)
    class CountError(BaseMetric):
        def process(self, batch, samples):
            for sample in samples:
                found, true = (sample[f"{side}_instances"]["bboxes"] for side in ("pred", "gt"))
                assert torch.is_tensor(true)
                self.results.append(abs(len(found) - len(true)))

        def compute_metrics(self, results):
            return dict(mae=float(np.mean(results)))

    for name, code in ("mAP", "metric-error"), ("mae", "build-error"):
        recipe.own = "val_evaluator = dict(_delete_=True, type='CountError')\n"
        saving = dict(type="CheckpointHook", save_best=name)
        recipe.own += f"default_hooks = dict(checkpoint={saving})"
        result = recipe.check()
        assert result.found == [(ERROR, code)] and "checkpoint.rule=less" in result.text(code)
    assert "a perfect model gets mae 0.0" in steps(result)
    assert recipe.follow(result).found == []


def test_a_module_and_its_inputs(recipe, own):
    own["mistake"] = "channels"
    said = recipe.check().text("step-error")
    assert "Conv2d, built with in_channels=4 and out_channels=4, was given a tensor (2, 8, " in said


def test_the_line_behind_a_failed_backward(recipe, own):
    own["mistake"] = "in place"
    lines = recipe.check().text("step-error").splitlines()
    (line,) = (line for line in lines if "changed by backbone (OwnBackbone)" in line)
    assert os.path.basename(__file__) in line and line.endswith("x += 1")


def test_a_distillation_whose_train_returns_none(all_experiments, recipe):
    model = small_model("gfl")
    model["bbox_head"].update(type="LDHead", loss_ld=dict(type="KnowledgeDistillationKLDivLoss"))
    teacher = dict(teacher_config=dict(model=small_model("gfl")))
    recipe.config["model"] = dict(model, type="KnowledgeDistillationSingleStageDetector", **teacher)
    result = recipe.check()
    assert result.found == [] and "Not checked" not in steps(result)


@only_3x
def test_a_config_without_a_scope(recipe):
    from mmdet.datasets import CocoDataset, transforms
    from mmdet.evaluation import CocoMetric
    from mmdet.models import RetinaNet

    import mmguard

    recipe.config["model"] = dict(small_model("retinanet"), type=RetinaNet)
    for dataset in (recipe.train, recipe.val):
        dataset["type"] = CocoDataset
        for step in dataset["pipeline"]:
            step["type"] = getattr(transforms, step["type"], step["type"])
    recipe.config["model"]["data_preprocessor"]["type"] = MODELS.get("DetDataPreprocessor")
    config = dict(recipe.settings(), default_scope=None)
    config["val_evaluator"]["type"] = CocoMetric
    recipe.save()
    result = mmguard.check(config, verbose=True, ignore=["val-is-train"])
    assert not result.findings and "Took 2 optimizer steps" in str(result)


@only_3x
def test_the_memory_that_a_metric_keeps(all_experiments, recipe, own, monkeypatch):
    from mmdet.registry import METRICS
    from mmengine.evaluator import BaseMetric

    @METRICS.register_module(force=True)
    class KeepsArrays(BaseMetric):
        def process(self, batch, samples):
            self.results += [torch.zeros(10**6, dtype=torch.uint8) for _ in samples]

        def compute_metrics(self, results):
            return {}

    recipe.config["val_evaluator"] = [recipe.settings()["val_evaluator"], dict(type="KeepsArrays")]
    assert recipe.check().found == []
    monkeypatch.setattr("mmguard.check.rules.metric._MUCH", 1e7)
    result = recipe.check()
    assert result.found == [(WARNING, "metric-memory")]
    assert "1.0 MB for each image" in result.text("metric-memory")


@only_2x
def test_a_config_for_another_training_script(all_experiments, recipe):
    recipe.train["pipeline"].append(dict(type="TwoViews"))
    recipe.own = "evaluation = dict(type='SubModulesDistEvalHook')"
    result = recipe.check()
    assert result.found == [] and "a training script of your own" in steps(result)
