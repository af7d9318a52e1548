"""A failure leads to its setting, and what is no failure is no error."""

import copy
import json

import pytest
import torch

from mmguard import GuardError
from mmguard.check.search import trials
from mmguard.check.shortcuts import TiledConvolutions
from tests.check.helpers import ERROR, HOOK, NOTE, WARNING, fixed, only_2x, only_3x
from tests.support.common import V2
from tests.support.detectors import nodes, small_model, stock
from tests.support.projects import coco_set

EXPERIMENTS = "dry_run", "real_run", "metric"
STEP, BUILD = (ERROR, "step-error"), (ERROR, "build-error")


def mask2former(recipe, classes):
    model = stock("mask2former/mask2former_r50_8xb2-lsj-50e_coco.py")["model"]
    model["backbone"].update(small_model("retinanet")["backbone"], init_cfg=None)
    model["data_preprocessor"].update(batch_augments=None, pad_seg=False)
    small = dict(feat_channels=32, out_channels=32, embed_dims=32, feedforward_channels=32)
    small.update(num_feats=16, num_layers=1, num_queries=10, num_points=64, max_per_image=10)
    for node in nodes(model):
        node.update({key: value for key, value in small.items() if key in node})
        node.update(dict(num_things_classes=classes) if "num_things_classes" in node else {})
    model["panoptic_head"]["in_channels"] = [8, 16, 32, 64]
    recipe.use_masks()
    recipe.config["model"] = model


@pytest.mark.slow
@only_3x
def test_mask2former_with_cocos_classes(recipe):
    mask2former(recipe, 80)
    result = fixed(recipe, (ERROR, "num-classes"), says="Set num_things_classes=3")
    for head in ("panoptic_head", "panoptic_fusion_head"):
        assert f"model.{head}.num_things_classes=3" in result.findings[0]["paste"]


@pytest.mark.slow
@only_3x
def test_mask2former_with_cocos_class_weight(recipe):
    mask2former(recipe, 3)
    result = fixed(recipe, STEP, says="one value for each, and one more")
    assert "class_weight=[1.0,1.0,1.0,0.1]" in result.findings[0]["paste"]


def test_mask_rcnn_without_masks(recipe):
    recipe.config["model"] = small_model("mask_rcnn")
    fixed(recipe, STEP, says="with_mask=True")


def test_mosaic_without_its_wrapper(recipe):
    recipe.train["pipeline"].insert(2, dict(type="Mosaic", img_scale=(96, 96)))
    recipe.ignore += ["--ignore", "object-scale"]  # a mosaic that is resized to one image
    with pytest.raises((AssertionError, KeyError)):
        recipe.launch().train()
    with pytest.raises(
        GuardError, match=r"(?s)fails on every sample.*MultiImageMixDataset"
    ) as stop:
        recipe.launch(HOOK).train()
    assert ".jpg" not in str(stop.value)
    fixed(recipe, (ERROR, "pipeline-error"), says="MultiImageMixDataset")


@only_3x
def test_a_mean_of_four_values(recipe):
    recipe.own = "model = dict(data_preprocessor=dict(mean=[1, 2, 3, 4]))"
    fixed(recipe, BUILD, says="takes 1 or 3 values")


@only_3x
def test_panoptic_categories_without_isthing(recipe):
    segments = [
        dict(image_id=n, file_name="a.png", segments_info=[recipe.boxes[n]]) for n in range(12)
    ]
    (recipe.root / "p.json").write_text(json.dumps(dict(recipe.content, annotations=segments)))
    recipe.train.update(type="CocoPanopticDataset", ann_file=str(recipe.root / "p.json"))
    result = recipe.check()
    assert result.found == [BUILD] and "Add 'isthing' to each category" in result.text(
        "build-error"
    )


@only_2x
def test_syncbn_without_a_launcher(recipe):
    recipe.own = "model = dict(backbone=dict(norm_cfg=dict(type='SyncBN')))"
    fixed(recipe, (NOTE, "sync-bn"), says="dist_train.sh")
    run = recipe.launch(HOOK)
    with pytest.raises((ValueError, RuntimeError), match=r"SyncBatchNorm|process group"):
        run.train()
    assert (run.codes[0], run.findings[0]["facts"]["severity"]) == ("sync-bn", ERROR)


def test_parts_of_the_other_generation(recipe):
    recipe.train["pipeline"][-1] = dict(type="PackDetInputs" if V2 else "DefaultFormatBundle")
    assert f"for MMDetection {3 if V2 else 2}.x" in recipe.check().text("build-error")


@only_3x
@pytest.mark.parametrize("count, found", [(150, [(ERROR, "prompt-length")]), (80, [])])
def test_class_names_beyond_a_language_models_tokens(recipe, count, found):
    names = [f"kind {number}" for number in range(count)]
    recipe.content["categories"] = [dict(id=n, name=name) for n, name in enumerate(names)]
    recipe.set_classes(tuple(names))
    recipe.config["model"] = stock(
        "grounding_dino/grounding_dino_swin-t_finetune_16xb2_1x_coco.py"
    )["model"]
    recipe.config["load_from"] = "https://example.invalid/weights.pth"
    recipe.optimizer = dict(type="AdamW", lr=1e-4)
    assert recipe.check("--quick").found == found


@pytest.mark.parametrize(
    "own, found, says",
    [
        (
            "neck=dict(in_channels=[32, 64, 128, 256])",
            [STEP] * 2,
            "model.neck.in_channels=[8,16,32,64]",
        ),
        (
            "backbone=dict(base_channels=16, stem_channels=16)",
            [STEP] * 2,
            "model.neck.in_channels=[16,32,64,128]",
        ),
        ("bbox_head=dict(stacked_conv=2)", [BUILD], "Did you mean stacked_convs?"),
        ("neck=dict(type='Fpn')", [BUILD], "Did you mean FPN?"),
        ("bbox_head=dict(loss_cls=dict(type='CrossEntropyLoss'))", [BUILD], "_delete_=True"),
    ],
    ids=["override", "follows", "argument", "class", "inherited"],
)
def test_a_change_that_breaks_the_model(recipe, own, found, says):
    recipe.config["model"], recipe.own = small_model("retinanet"), f"model = dict({own})"
    result = fixed(recipe, *found, says=says)
    assert "torch/" not in result.text(found[0][1])


def test_the_numbers_of_an_error_lead_to_a_setting_without_any_base(project):
    project.config["model"]["bbox_head"]["in_channels"] = (32, 64, 32, 16)
    first = project.check().findings[0]
    assert first["tried"] and "model.bbox_head.in_channels=[32,64,32,32]" in first["paste"]
    assert "In the module bbox_head.cls_convs.3.0." in first["details"]


@only_3x
def test_sides_that_do_not_halve(recipe):
    recipe.config["model"] = small_model("rtmdet")
    recipe.set_all("scale", (120, 90))
    fixed(recipe, STEP, STEP, says="multiples of 32")


def test_an_optimizer_that_inherits_momentum(recipe):
    adam = "dict(type='AdamW', lr=1e-4)"
    recipe.own = f"optimizer = {adam}" if V2 else f"optim_wrapper = dict(optimizer={adam})"
    fixed(recipe, BUILD, says="has inherited momentum from the base's SGD")


def test_a_loop_that_inherits_max_epochs(recipe):
    by_iteration = "dict(type='IterBasedRunner'" if V2 else "dict(by_epoch=False"
    recipe.own = f"{'runner' if V2 else 'train_cfg'} = {by_iteration}, max_iters=20)"
    with pytest.raises((ValueError, TypeError), match="max_epochs"):
        recipe.launch().train()
    fixed(recipe, BUILD, says="max_epochs")


@pytest.mark.slow
@only_3x
def test_the_pipeline_of_the_last_epochs(recipe):
    recipe.use_masks()
    later = copy.deepcopy(recipe.train["pipeline"])
    recipe.hooks = [dict(type="PipelineSwitchHook", switch_epoch=9, switch_pipeline=later)]
    assert recipe.check().found == []
    later[1]["with_mask"] = False
    assert "once the pipeline is switched" in recipe.check().text("step-error")


@pytest.mark.slow
@only_3x
def test_the_dry_run_has_the_real_batch_size(recipe):
    recipe.config["model"] = small_model("tood")
    recipe.own = "train_dataloader = dict(batch_size=5)"
    result = recipe.check()
    assert result.found == [] and "Ran 5 train samples through the model." in result.report["steps"]
    recipe.own = "val_dataloader = test_dataloader = dict(batch_size=1)"
    with pytest.raises(ValueError, match="more than 1 value"):
        recipe.launch().train()
    fixed(recipe, STEP, says="batch_size=2")


@pytest.mark.parametrize(
    "model", [dict(decode_head={}), dict(head={}), dict(scope="mmpose"), dict(scope="mmseg")]
)
def test_the_resnets_of_other_packages_are_not_frozen(project, model):
    project.config["model"]["backbone"].pop("norm_eval")
    assert project.check("--quick").found == [(WARNING, "norm-frozen")]
    project.config["model"]["backbone"]["_scope_"] = model.pop("scope", None)
    project.config["model"].update(model)
    assert project.check("--quick").found == []


def test_a_missing_test_file_does_not_block_training(recipe):
    missing = dict(recipe.val, **coco_set(recipe.root / "absent.json", recipe.images))
    recipe.own = (
        f"data = dict(test={missing!r})" if V2 else f"test_dataloader = dict(dataset={missing!r})"
    )
    result = recipe.check()
    assert (result.status, result.found[0]) == (0, (WARNING, "file-unreadable"))
    assert "Ran 2 train samples through the model." in result.report["steps"]
    assert recipe.check("--quick", "--checkpoint", recipe.checkpoint()).status == 1


def test_a_category_without_a_name(recipe):
    recipe.content["categories"].append(dict(id=7, name=None))
    result = recipe.check()
    assert result.found == [(WARNING, "annotation-form")] * 2 and "fails" not in result.text(
        "annotation-form"
    )
    assert recipe.launch().train().runner.iter == 6
    del recipe.content["categories"][-1]["name"]
    assert recipe.check("--quick").status == 1


def test_advice_that_was_not_tried_says_probably(recipe, monkeypatch):
    recipe.set_all("num_classes", 2)
    assert (
        "(tested). Add it to the command:\n      --cfg-options model.bbox_head.num_classes=3"
        in recipe.run()[1]
    )
    monkeypatch.setattr(trials, "SECONDS", 0)
    (finding,) = recipe.check().findings
    assert not finding["tried"] and "probably fixes it" in finding["fix"]


def test_an_experiment_that_cannot_run_says_why_and_the_rest_go_on(
    all_experiments, recipe, monkeypatch
):
    monkeypatch.setattr("mmguard.check.rules.augmentation._misses", lambda *pair: 1 / 0)
    recipe.ignore = []
    steps = recipe.check().report["steps"]
    assert (
        "Not checked: the augmentation, because it raised ZeroDivisionError: division by zero."
        in steps
    )
    assert any(step.startswith("A perfect model scores") for step in steps)


@pytest.mark.parametrize(
    "settings", [{}, dict(stride=2, padding=1), dict(dilation=3, padding=3), dict(groups=2)]
)
def test_a_tiled_convolution_has_the_real_shape_and_the_real_corner(settings):
    layer, inputs = torch.nn.Conv2d(128, 128, 3, **settings), torch.randn(1, 128, 97, 75)
    with TiledConvolutions():
        tiled = layer(inputs)
        with pytest.raises(RuntimeError, match="to have 128 channels"):
            layer(inputs[:, :126])
    real = layer(inputs)
    assert tiled.shape == real.shape and not torch.allclose(tiled, real, atol=1e-4)
    assert torch.allclose(tiled[..., :16, :16], real[..., :16, :16], atol=1e-4)


@only_3x
def test_settings_that_belong_within_a_wrapper(recipe):
    inner, file = dict(recipe.train, ann_file="absent.json"), recipe.train["ann_file"]
    recipe.train = dict(type="RepeatDataset", times=2, dataset=inner)
    recipe.own = f"train_dataloader = dict(dataset=dict(ann_file={file!r}))"
    result = recipe.check()
    assert result.found == [(ERROR, "file-unreadable"), BUILD]
    assert "ann_file must go one level deeper" in result.text("build-error")
    assert recipe.follow(result).found == []


def test_delete_where_there_is_nothing_to_replace(recipe):
    recipe.own = "model = dict(backbone=dict(conv_cfg=dict(_delete_=True, type='ConvWS')))"
    fixed(recipe, BUILD, says="only where the base has something to replace")


def test_a_misspelled_scheduler(recipe):
    recipe.own = (
        "lr_config = dict(policy='Fixd')" if V2 else "param_scheduler = dict(type='ConstntLR')"
    )
    fixed(recipe, (ERROR, "lr-schedule"), says="Did you mean", arguments=["--quick"])


@only_2x
def test_a_transform_that_was_left_out(recipe):
    steps = [step for step in recipe.train["pipeline"] if step["type"] != "RandomFlip"]
    recipe.own = f"data = dict(train=dict(pipeline={steps!r}))"
    fixed(recipe, (ERROR, "pipeline-error"), says="which RandomFlip sets")


def test_the_line_of_a_config_that_raises(recipe, capsys):
    recipe.own = "size = 1\nscale = size * train_scale"
    assert recipe.run()[0] == 2
    said = capsys.readouterr().err
    assert ".py:3: scale = size * train_scale\n" in said and "_base_.name" in said


@only_3x
def test_a_string_where_a_dict_belongs(recipe):
    recipe.own = f"train_dataloader = dict(dataset=dict(data_prefix={str(recipe.images)!r}))"
    fixed(recipe, BUILD, says="data_prefix must be a dict")


@only_3x
def test_a_model_without_a_data_preprocessor(recipe):
    del recipe.config["model"]["data_preprocessor"]
    fixed(recipe, STEP, STEP, says="has no data_preprocessor")


def test_a_model_that_is_made_for_a_launcher(recipe):
    recipe.own = "model = dict(backbone=dict(norm_cfg=dict(type='MMSyncBN')))"
    result = recipe.check()
    assert result.found == [(NOTE, "sync-bn")] * V2
    assert "Ran 2 train samples through the model." in result.report["steps"]


def test_a_model_that_cannot_be_copied_is_no_mistake(recipe, monkeypatch):
    from mmdet.models import SingleStageDetector

    build, extract = SingleStageDetector.__init__, SingleStageDetector.extract_feat

    def with_a_generator(model, *args, **kwargs):
        build(model, *args, **kwargs)
        model.steps = (number for number in range(1000))

    monkeypatch.setattr(SingleStageDetector, "__init__", with_a_generator)
    monkeypatch.setattr(
        SingleStageDetector, "extract_feat", lambda m, x: [next(m.steps), extract(m, x)][1]
    )
    result = recipe.check()
    assert result.found == [] and "cannot be copied" in "".join(result.report["steps"])
