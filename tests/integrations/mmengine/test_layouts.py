"""The batch layouts of MMDetection's relatives, built by their own code."""

import re
from pathlib import Path

import pytest
import torch
from mmdet.structures import DetDataSample, TrackDataSample
from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from mmengine.model import BaseModel
from mmengine.structures import InstanceData

from mmguard.demo.drawn import add_box
from mmguard.integrations.mmdet.advice import ADVICE
from mmguard.integrations.mmengine.adapter import MMEngineAdapter
from mmguard.integrations.mmengine.batches import read_batch
from mmguard.targets.annotation_index import AnnotationIndex
from mmguard.targets.batch_check import check_batch
from mmguard.targets.labels import LabelSpace
from tests.support import faults
from tests.support.common import GUARD, At, image
from tests.support.detectors import nodes, shrink, small_model
from tests.support.records import differences
from tests.support.relatives import relative
from tests.support.runs import LOAD, PACK, voc

pytestmark = pytest.mark.slow
NAN = float("nan")


def check(batch):
    result = check_batch(read_batch(batch), LabelSpace(3), AnnotationIndex, ADVICE)
    assert result.repair(read_batch(batch)) == []
    suspected = [item.describe([item.symptom]) for item in result.suspicions]
    return [(f.code.value, *f.location.files) for f in (*result.findings, *suspected)]


def stock_model(package, file):
    folder = Path(relative(package).__file__).parent / ".mim/configs"
    relative(f"{package}.models")
    return Config.fromfile(folder / file).to_dict()["model"]


def test_yolov5_collate(engine_run, data, clean):
    model = stock_model("mmyolo", "yolov6/yolov6_s_syncbn_fast_8xb32-400e_coco.py")
    for node in nodes(model):
        node.update({k: v for k, v in dict(widen_factor=0.125, num_classes=3).items() if k in node})
    collate = relative("mmyolo.datasets").yolov5_collate
    settings = dict(model=model, default_scope="mmyolo", loader=dict(collate_fn=collate))

    def dataset(root):
        return {**voc(root, [*LOAD, {"type": "mmdet.PackDetInputs"}]), "type": "mmdet.XMLDataset"}

    add_box(data, "train_004", "disc", (90, 20, 60, 50))
    add_box(data, "train_005", "disc", (90, 20, 60, 50))
    guarded = engine_run(dataset(data), **settings).train()
    assert differences(guarded, engine_run(dataset(clean), [], **settings).train()) == []
    assert guarded.counters["dropped"] == 2
    assert "num_classes is 3" in guarded.logged(0)[0]
    # The batch has no file names, but the annotations do.
    assert guarded.findings[0]["files"] == [image(data, 4), image(data, 5)]


def test_yolov5_collate_with_masks():
    table = torch.tensor([[0, 1, 2, 2, 9, 9], [1, 7, 2, 2, 9, 9], [1, 2, 2, 2, 9, 9.0]])
    truths = dict(bboxes_labels=table, masks=torch.arange(3).view(3, 1, 1))
    batch = dict(inputs=torch.zeros(2, 3, 16, 16), data_samples=truths)
    assert check(batch) == [("label-range",)]
    assert truths["masks"].flatten().tolist() == [0, 2]
    assert torch.equal(truths["bboxes_labels"], table[[0, 2]])


@pytest.mark.parametrize("boxes", [2, 3])
def test_overlapping_masks_are_no_mismatch_and_keep_a_bad_box_in_its_batch(boxes):
    """There is one for each image, whose values are the numbers of its boxes."""
    table = torch.tensor([[0, 1, 2, 2, 9, 9], [1, 2, 2, 2, 9, 9], [1, 2, 2, 2, 9, 9.0]])[:boxes]
    truths = dict(bboxes_labels=table, masks=torch.ones(2, 4, 4))
    batch = dict(inputs=torch.zeros(2, 3, 16, 16), data_samples=truths)
    assert check(batch) == []
    table[1, 1] = 7
    assert check(batch) == [("label-range",)] and truths["bboxes_labels"] is table


def test_rotated_retinanet(engine_run, clean):
    file = "rotated_retinanet/rotated-retinanet-rbox-le90_r50_fpn_1x_dota.py"
    settings = dict(model=shrink(stock_model("mmrotate", file)), default_scope="mmrotate")
    rotated = relative("mmrotate.structures").RotatedBoxes

    def rotate(results):
        boxes = results["gt_bboxes"].cxcywh
        results["gt_bboxes"] = rotated(torch.cat([boxes, torch.full((len(boxes), 1), -0.7)], 1))
        return results

    pipeline = [
        LOAD[0],
        dict(type="mmdet.LoadAnnotations"),
        rotate,
        dict(type="mmdet.PackDetInputs"),
    ]
    dataset = {**voc(clean, pipeline, indices=6), "type": "mmdet.XMLDataset"}
    flat = faults.set_box([50, 50, 30, 0, -0.7])
    guarded = engine_run(dataset, [At(2, flat), GUARD], **settings).train()
    assert [(f["code"], f["files"]) for f in guarded.findings] == [
        ("box-degenerate", [image(clean, 3)])
    ]
    reference = engine_run(dataset, [At(2, faults.remove_instance)], **settings).train()
    assert differences(guarded, reference) == []


def test_quadrilaterals():
    quads = [[0, 5, 5, 0, 10, 5, 5, 10], [0, 0, 1, 1, 2, 2, 3, 3], [0, 0, 9, 9, 9, 0, 0, 9]]
    boxes = relative("mmrotate.structures").QuadriBoxes(torch.tensor(quads))
    sample = DetDataSample(gt_instances=InstanceData(bboxes=boxes, labels=torch.arange(3)))
    assert check(dict(inputs=[torch.zeros(3, 16, 16)], data_samples=[sample])) == [
        ("box-degenerate",)
    ]
    assert sample.gt_instances.labels.tolist() == [0, 2]
    assert type(sample.gt_instances.bboxes) is type(boxes)


def scene(name, boxes, labels, points=None):
    structures = relative("mmdet3d.structures")
    sample = structures.Det3DDataSample(metainfo=dict(lidar_path=name))
    boxes = structures.LiDARInstance3DBoxes(boxes, box_dim=9)
    sample.gt_instances_3d = InstanceData(bboxes_3d=boxes, labels_3d=torch.tensor(labels))
    sample.gt_instances = InstanceData()
    return dict(
        inputs=dict(points=torch.ones(5, 4) if points is None else points), data_samples=sample
    )


CAR = [-20, -5, -1, 4, 2, 1.5, -3, 0, 0]


def test_point_clouds():
    unknown_speed, dont_care = [*CAR[:7], NAN, NAN], [-1000, -1000, -1000, -1, -1, -1, -10, 0, 0]
    valid = [scene("a.bin", [CAR, unknown_speed, dont_care], [0, 2, -1]), scene("b.bin", [], [])]
    assert check(pseudo_collate(valid)) == []

    batch = pseudo_collate(
        [
            scene("flat.bin", [CAR, [0, 0, 0, 4, 2, 0, 0, 0, 0]], [0, 1]),
            scene("label.bin", [CAR, CAR], [3, 1]),
            scene("nan.bin", [CAR], [0], torch.tensor([[1, NAN, 1, 1]])),
            scene("empty.bin", [CAR], [0], torch.ones(0, 4)),
        ]
    )
    assert check(batch) == [
        ("box-degenerate", "flat.bin"),
        ("label-range", "label.bin"),
        ("input-nonfinite", "nan.bin"),
        ("input-empty", "empty.bin"),
    ]
    kept = [sample.gt_instances_3d for sample in batch["data_samples"][:2]]
    assert [instances.labels_3d.tolist() for instances in kept] == [[0], [1]]
    assert [instances.bboxes_3d.tensor.tolist() for instances in kept] == [[CAR], [CAR]]


def test_monocular_3d_keeps_2d_and_3d_instances_paired():
    item = scene("a.jpg", [CAR, CAR], [0, 1])
    boxes = torch.tensor([[3, 3, 3, 8.0], [1, 1, 9, 9]])
    item["data_samples"].gt_instances = InstanceData(bboxes=boxes, labels=torch.tensor([0, 1]))
    item["inputs"] = dict(img=torch.zeros(3, 16, 16))
    assert check(pseudo_collate([item])) == [("box-degenerate", "a.jpg")]
    assert item["data_samples"].gt_instances_3d.labels_3d.tolist() == [1]


def test_video_frames():
    frames = [
        DetDataSample(
            gt_instances=InstanceData(bboxes=torch.tensor([box])), metainfo=dict(img_path=n)
        )
        for n, box in (("1.jpg", [1, 1, 9, 9.0]), ("2.jpg", [9, 1, 1, 9.0]))
    ]
    clip = TrackDataSample(video_data_samples=frames)
    batch = dict(inputs=[torch.zeros(2, 3, 16, 16)], data_samples=[clip])
    assert check(batch) == [("box-inverted", "2.jpg")]
    assert [len(frame.gt_instances) for frame in frames] == [1, 0]


def test_semi_supervised_branches_and_the_mean_teacher(engine_run, clean):
    student = small_model("retinanet")
    model = dict(
        type="SemiBaseDetector",
        detector=student,
        data_preprocessor=dict(
            type="MultiBranchDataPreprocessor", data_preprocessor=student["data_preprocessor"]
        ),
        semi_train_cfg=dict(freeze_teacher=True, cls_pseudo_thr=0.9),
        semi_test_cfg=dict(predict_on="teacher"),
    )
    keys = ("img_path", "ori_shape", "img_shape", "scale_factor", "homography_matrix")
    view = [dict(type="Resize", scale=(128, 96)), dict(PACK, meta_keys=keys)]
    branch = dict(type="MultiBranch", branch_field=["sup", "unsup_teacher", "unsup_student"])
    unlabelled = [LOAD[0], dict(type="LoadEmptyAnnotations")]
    unlabelled.append(dict(branch, unsup_teacher=view, unsup_student=view))

    def dataset(*pairs):
        parts = [([*LOAD, dict(branch, sup=view)], 0), (unlabelled, 6)]
        datasets = [voc(clean, steps, indices=[n + first]) for n in pairs for steps, first in parts]
        return dict(type="ConcatDataset", datasets=datasets)

    def fault(runner, batch):
        batch["inputs"]["unsup_student"][1] = batch["inputs"]["unsup_student"][1] * NAN

    teacher = dict(type="MeanTeacherHook", momentum=0.1)
    assert engine_run(dataset(0, 1, 2), [At(2, fault), teacher], model=model).train().poisoned
    guarded = engine_run(dataset(0, 1, 2), [At(2, fault), teacher, GUARD], model=model).train()
    assert [(f["code"], f["files"]) for f in guarded.findings] == [
        ("input-nonfinite", [image(clean, 7)])
    ]
    assert differences(guarded, engine_run(dataset(0, 2), [teacher], model=model).train()) == []
    # Such a batch cannot be taken apart, so the verdict must not say that samples were tried.
    hooks = [At(2, faults.nan_activations), teacher, GUARD]
    (finding,) = engine_run(dataset(0, 1), hooks, model=model).train().findings
    assert finding["facts"]["birth"] and not re.search(r"\d+ of \d+ samples", finding["message"])


class Regression(BaseModel):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(1, 1)

    def forward(self, x, y, mode):
        return dict(loss_fit=(self.line(torch.stack(x)) - torch.stack(y)).square())


@pytest.mark.parametrize("as_dict", [True, False])
def test_unknown_layout_costs_one_warning_and_is_still_guarded(as_dict, engine_run):
    pairs = [(torch.tensor([x]), torch.ones(1)) for x in (1.0, 2.0, NAN, 4.0, 5.0, 6.0)]
    dataset = [dict(x=x, y=y) for x, y in pairs] if as_dict else pairs
    guarded = engine_run(dataset, model=Regression()).train()
    assert guarded.codes == ["guard-limited", "loss-nonfinite"]
    assert "cannot check this batch" in guarded.logged()[0]
    assert not guarded.poisoned


def test_an_image_is_taken_out_of_a_yolov5_batch_with_its_boxes():
    table = torch.tensor([[0, 1, 2, 2, 9, 9], [1, 7, 2, 2, 8, 8], [1, 2, 3, 3, 9, 9.0]])
    truths = dict(bboxes_labels=table, masks=torch.arange(3).view(3, 1, 1))
    batch = dict(inputs=torch.rand(2, 3, 16, 16), data_samples=truths)
    twice = MMEngineAdapter.select(None, batch, [1, 1])
    assert torch.equal(twice["inputs"], batch["inputs"][[1, 1]])
    assert twice["data_samples"]["bboxes_labels"][:, :2].tolist() == [
        [0, 7],
        [0, 2],
        [1, 7],
        [1, 2],
    ]
    assert twice["data_samples"]["masks"].flatten().tolist() == [1, 2, 1, 2]
