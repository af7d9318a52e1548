"""Class lists, wrappers, traps in the config, checkpoints and the dry run."""

import copy
import json

import pytest
import torch

from benchmarks.stock_configs import check_without_data
from mmguard.cli import main
from mmguard.demo.drawn import CLASSES
from tests.check import loaders
from tests.support.common import V2
from tests.support.detectors import FILES, STOCK, small_model
from tests.support.projects import SETUP, coco_set, voc_set
from tests.support.relatives import relative

EXPERIMENTS = ("dry_run",)
only_3x = pytest.mark.skipif(V2, reason="is of MMDetection 3.x, or the same on both")


def test_splits_whose_labels_differ(project):
    other = project.root / "val.json"
    other.write_text(
        json.dumps(dict(project.content, categories=project.content["categories"][::-1]))
    )
    project.val["ann_file"] = str(other)
    result = project.check()
    assert result.found == [("error", "class-order"), ("warning", "class-order")]
    assert "label 0 is 'triangle' here, but 'disc' there" in result.text("class-order")


def test_a_misspelled_name_does_not_hide_the_heads(project):
    project.set_classes(("disc", "sqare", "triangle"))
    project.set_all("num_classes", 80)
    assert project.check().found == [("error", "class-names"), ("error", "num-classes")]


def test_a_dummy_category_with_a_class_name(project):
    project.content["categories"].insert(0, dict(id=9, name="disc"))
    assert "several categories named 'disc'" in project.check().text("class-names")


def test_some_of_the_classes_are_no_mistake(project):
    project.set_classes(CLASSES[:2])
    project.set_all("num_classes", 2)
    result = project.check("--quick")
    assert result.found == [] and result.losses()["of a class that is not in the class list"][1]


def test_a_class_list_in_a_file_or_in_a_subclass(project):
    (project.root / "classes.txt").write_text("\n".join(CLASSES))
    project.set_classes(str(project.root / "classes.txt"), project.train)
    project.set_classes(None, project.val)
    project.val["type"] = loaders.ShapesDataset.__name__
    assert project.check("--quick").found == []


def test_a_class_list_that_does_not_reach_the_data_set(project):
    project.set_classes(None)
    project.config["classes"] = CLASSES
    assert "The config's variable classes is not passed" in project.check().text("class-names")


def test_a_loader_of_ones_own(project):
    project.train["type"] = loaders.OwnCocoDataset.__name__
    project.content["images"].append(
        dict(project.content["images"][0], id=99, file_name="bare.jpg")
    )
    result = project.check("--quick")
    assert (result.found, result.losses()) == ([], {"left out by OwnCocoDataset": (1, 0)})
    project.set_classes(("disc", "sqare", "triangle"), project.train)
    assert "Did you mean 'square'?" in project.check("--quick").text("class-names")


def test_wrappers(project):
    plain = project.train
    second = dict(plain, **voc_set(project.root, classes=("disc", "Square", "triangle")))
    second.pop("data_root", None)
    both = dict(
        type="ConcatDataset", datasets=[dict(type="RepeatDataset", times=2, dataset=plain), second]
    )
    project.train = dict(type="ClassBalancedDataset", oversample_thr=0.1, dataset=both)
    (finding,) = project.check().findings
    assert finding["code"] == "class-names" and finding["settings"][0].endswith(
        ".dataset.datasets[1]"
    )


@pytest.mark.skipif(not V2, reason="is of MMDetection 2.x")
def test_lists_of_files(project):
    project.train.update(
        ann_file=[str(project.file), "absent.json"], img_prefix=[str(project.images), ""]
    )
    assert project.check().findings[0]["settings"] == ["data.train (file 2)"]


@only_3x
def test_indices_and_data_root(project):
    project.train.update(
        coco_set("coco.json", "JPEGImages"), data_root=str(project.root), indices=5
    )
    result = project.check("--quick")
    assert (result.found, result.losses()) == ([], {"not among the indices": (7, 14)})


@only_3x
def test_a_metric_that_still_reads_cocos_file(project):
    project.config["val_evaluator"] = dict(type="CocoMetric", ann_file="data/coco/val2017.json")
    (finding,) = project.check().findings
    assert (finding["code"], finding["settings"]) == ("metric-file", ["val_evaluator"])


@pytest.mark.parametrize("holder", ["head_module", "loss_cls"])
def test_a_second_num_classes_elsewhere(project, holder):
    project.config["model"]["bbox_head"][holder] = dict(num_classes=80)
    assert f"bbox_head.{holder}.num_classes is 80" in project.check().text("num-classes")


@only_3x
def test_rotated_boxes(project):
    relative("mmrotate.models")
    relative("mmrotate.datasets")
    (project.root / "labels").mkdir()
    lines = "10 10 100 20 90 90 5 80 disc 0", "5 5 9 9 20 20 30 30 square 0"
    (project.root / "labels/train_000.txt").write_text("\n".join(lines))
    paths = dict(ann_file=f"{project.root}/labels", data_prefix=dict(img_path=str(project.images)))
    project.train.update(type="mmrotate.DOTADataset", pipeline=[], **paths)
    result = project.check("--quick")
    assert result.found == [("warning", "box-degenerate")]
    assert "box 1 (square)" in result.text("box-degenerate")


def test_an_iou_loss_on_offsets(project):
    head = (project.config.update(model=small_model("retinanet")) or project.config["model"])[
        "bbox_head"
    ]
    head.update(loss_bbox=dict(type="GIoULoss"))
    assert project.check().found == [("error", "loss-undecoded")]
    head.update(reg_decoded_bbox=True)
    assert project.check("--quick").found == []


def test_frozen_batchnorm_needs_weights(project):
    backbone = project.config["model"]["backbone"]
    backbone.update(norm_eval=True)
    assert project.check("--quick").found == [("warning", "norm-frozen")]
    backbone.update(init_cfg=dict(type="Pretrained", checkpoint="torchvision://resnet18"))
    project.config["load_from"] = "https://example.invalid/weights.pth"
    result = project.check()
    assert result.found == []
    assert any("load_from" in s and "to be downloaded" in s for s in result.report["steps"])
    assert "Ran 2 train samples through the model." in result.report["steps"]


@only_3x
def test_a_model_that_starts_a_download_by_itself(project, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(project.root))
    project.config["model"]["backbone"]["type"] = "Downloading"
    result = project.check()
    assert result.found == []
    (omitted,) = (step for step in result.report["steps"] if "would download weights" in step)
    assert omitted.startswith("Not checked: the model")


def test_a_rate_for_eight_gpus(project):
    project.config["auto_scale_lr"] = dict(enable=False, base_batch_size=16)
    assert project.check("--quick").found == []
    project.optimizer["lr"] = 0.02
    result = project.check("--quick", "--strict")
    assert (result.status, result.found) == (0, [("note", "learning-rate")])
    assert "lr=0.0025" in result.text("learning-rate")
    assert project.check("--quick", "--cfg-options", "auto_scale_lr.enable=True").found == []


@pytest.mark.parametrize(
    "shape, found",
    [([41, 1600, 1408], []), ([41, 1408, 1600], ["error"]), ([41, 2000, 1408], ["warning"])],
)
def test_voxel_grid(project, shape, found):
    layer = dict(point_cloud_range=[0, -40, -3, 70.4, 40, 1], voxel_size=[0.05, 0.05, 0.1])
    project.config["model"].update(voxel_layer=layer, middle_encoder=dict(sparse_shape=shape))
    result = project.check("--quick")
    assert result.found == [(severity, "voxel-grid") for severity in found]
    assert not found or "Set sparse_shape=[41, 1600, 1408]" in result.text("voxel-grid")


def test_another_head_is_normal_when_fine_tuning(project):
    project.set_all("num_classes", 80)
    project.config["load_from"] = str(project.checkpoint())
    project.set_all("num_classes", 3)
    result = project.check("--quick", "--strict")
    assert (result.status, result.found) == (0, [("note", "checkpoint-mismatch")])


@only_3x
def test_checkpoints_that_are_of_no_use(project):
    path = project.checkpoint()
    weights = torch.load(path)["state_dict"]
    torch.save({f"model.{key}": value for key, value in weights.items()}, path)
    assert project.check("--checkpoint", path).found == [("error", "checkpoint-mismatch")]
    project.config["load_from"] = str(path)
    assert project.check("--quick").found == [("error", "checkpoint-mismatch")]
    path.write_bytes(path.read_bytes()[:999])
    assert project.check().found == [("error", "file-unreadable")]
    path.unlink()
    assert "weights.pth is missing" in project.check().text("file-unreadable")


def test_what_cannot_be_built(project):
    project.config["model"]["backbone"]["type"] = "ResNett"
    assert "the model cannot be built" in project.check().text("build-error")
    project.train["pipeline"].insert(1, dict(type="Mozaic"))
    said = project.check().text("build-error")
    assert "the dataset cannot be built" in said and "Mozaic" in said and "custom_imports" in said


def test_the_dry_run_names_a_transform(project):
    project.train["pipeline"].insert(1, dict(type=loaders.Refuse.__name__))
    result = project.check()
    assert result.found == [("error", "pipeline-error")]
    assert "Refuse raised ValueError: not today" in result.text("pipeline-error")


def test_the_dry_run_ends_where_a_pipeline_leaves_nothing(project):
    project.train["pipeline"] = [dict(type=loaders.Discard.__name__)]
    result = project.check()
    assert "left nothing of 100 samples in a row" in result.text("pipeline-error")
    (finding,) = result.findings
    assert finding["subject"].startswith("Discard returns None") and not finding["paste"]
    assert "return results" in finding["fix"] and "built_datasets" not in str(finding)


def test_the_dry_run_finds_a_model_that_does_not_run(project):
    project.config["model"]["bbox_head"]["in_channels"] = (32, 64, 32, 16)
    result = project.check()
    assert result.found == [("error", "step-error")] * 2
    assert "to have 16 channels" in result.text("step-error")


@only_3x
def test_the_dry_run_traces_a_nan(project):
    project.config["model"]["train_cfg"]["smoothl1_beta"] = 1e-60
    project.config["model"]["data_preprocessor"]["std"] = [1e-40] * 3
    result = project.check()
    assert result.found == [("error", "loss-nonfinite")]
    assert "The first infinity came from div in data_preprocessor" in result.text("loss-nonfinite")


@only_3x
def test_the_dry_run_checks_operations(project):
    model = project.config["model"] = small_model("faster_rcnn")
    model["roi_head"]["bbox_head"]["cls_predictor_cfg"] = dict(type="OneOutput")
    result = project.check()
    assert result.found[0] == ("error", "target-range")
    assert "went into cross_entropy" in result.text("target-range")


@only_3x
def test_the_dry_run_takes_mosaics_and_goes_past_a_known_fault(project):
    project.config["model"] = small_model("yolox")
    project.val = dict(project.val, **voc_set(project.root, "val"))
    project.image(0).unlink()
    *load, pack = project.train["pipeline"]
    mixing = [dict(type="Mosaic", img_scale=(64, 64)), pack]
    inner = dict(project.train, pipeline=load)
    project.train = dict(type="MultiImageMixDataset", dataset=inner, pipeline=copy.deepcopy(mixing))
    result = project.check()
    assert result.found == [("warning", "pipeline-error")]
    assert "Ran 2 train samples through the model." in result.report["steps"]


STOCK_FILES = [FILES[name] for name in ("tood", "ssd", "mask_rcnn", "yolox", "detr")]
if not V2:
    STOCK_FILES += [
        "lad/lad_r50-paa-r101_fpn_2xb8_coco_1x.py",
        "panoptic_fpn/panoptic-fpn_r50_fpn_1x_coco.py",
        "seesaw_loss/mask-rcnn_r50_fpn_seesaw-loss_random-ms-2x_lvis-v1.py",
        "soft_teacher/soft-teacher_faster-rcnn_r50-caffe_fpn_180k_semi-0.1-coco.py",
        "sort/sort_faster-rcnn_r50_fpn_8xb2-4e_mot17train_test-mot17test.py",
        "glip/odinw/glip_atss_swin-t_a_fpn_dyhead_pretrain_odinw13.py",
        "rpn/rpn_r50_fpn_1x_coco.py",
    ]


@pytest.mark.parametrize("file", STOCK_FILES)
def test_stock_settings_raise_no_alarm(file):
    config = SETUP.activate(SETUP.read_config(str(STOCK / file)))
    review = check_without_data(SETUP, config)
    assert review.passed, review.findings


@only_3x
def test_a_config_in_pure_python(project, capsys):
    project.set_classes(("disc", "sqare", "triangle"))
    path = project.save()
    imports = "from mmdet.datasets import CocoDataset\nfrom mmengine.config import read_base\n"
    path.write_text(imports + path.read_text().replace("'CocoDataset'", "CocoDataset"))
    assert main(["check", str(path)]) == 1
    assert "Did you mean 'square'?" in capsys.readouterr().out
