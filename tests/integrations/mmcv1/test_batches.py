"""Pipelines and batches beyond the plain ones."""

import numpy as np
import pytest
import torch
from mmcv.parallel import DataContainer, collate
from mmdet.core import BitmapMasks

from mmguard.demo.drawn import CLASSES, add_box
from mmguard.integrations.mmcv1.batches import read_batch
from mmguard.integrations.mmdet.advice import ADVICE_2X
from mmguard.targets.annotation_index import AnnotationIndex
from mmguard.targets.batch_check import check_batch
from mmguard.targets.labels import LabelSpace
from tests.support import faults
from tests.support.common import GUARD, At, image
from tests.support.mmdet2 import TRAIN


def test_a_drop_takes_the_row_out_of_every_field_of_that_object():
    def sample(name, boxes):
        rows = torch.arange(len(boxes))
        masks = BitmapMasks(np.ones((len(rows), 8, 8)) * rows.numpy()[:, None, None], 8, 8)
        return dict(
            img=DataContainer(torch.zeros(3, 8, 8), stack=True),
            img_metas=DataContainer(dict(filename=name, img_shape=(8, 8, 3)), cpu_only=True),
            gt_bboxes=DataContainer(torch.tensor(boxes, dtype=torch.float32)),
            gt_labels=DataContainer(rows),
            gt_masks=DataContainer(masks, cpu_only=True),
            keypoints=DataContainer(rows[:, None]),
            gt_bboxes_ignore=DataContainer(torch.zeros(len(rows), 4)),
        )

    good, bad = [0, 0, 4, 4], [2, 2, 2, 2]
    batch = collate([sample("a.jpg", [good]), sample("b.jpg", [good, bad, good])], 1)  # two devices
    result = check_batch(read_batch(batch), LabelSpace(3), AnnotationIndex, ADVICE_2X)
    (finding,) = (*result.findings, *result.repair(read_batch(batch)))
    assert finding.location.files == ("b.jpg",)
    fields = {key: value.data[1][0] for key, value in batch.items()}
    assert fields["gt_bboxes"].tolist() == [good, good] and len(fields["gt_bboxes_ignore"]) == 3
    assert fields["gt_labels"].tolist() == fields["keypoints"].flatten().tolist() == [0, 2]
    assert fields["gt_masks"].masks[:, 0, 0].tolist() == [0, 2]


def test_an_unknown_layout_is_refused():
    with pytest.raises(TypeError, match=r"found \['img'\]"):
        read_batch(dict(img=torch.zeros(1)))
    with pytest.raises(TypeError, match="'img_metas' is a list, and not a DataContainer"):
        read_batch(dict(img=torch.zeros(1, 3, 8, 8), img_metas=[dict(img_shape=(8, 8, 3))]))


def test_mask_rcnn_trains_and_validates_without_a_word(run, coco, clean):
    training = run(model="mask_rcnn", validate=CLASSES)
    files = dict(
        type="CocoDataset", ann_file=coco["ann_file"], img_prefix=str(clean / "JPEGImages")
    )
    collect = dict(type="Collect", keys=["img", "gt_bboxes", "gt_labels", "gt_masks"])
    pipeline = [TRAIN[0], dict(type="LoadAnnotations", with_mask=True), *TRAIN[2:-1], collect]
    training.config.data.train.update(files, pipeline=pipeline)
    training.config.data.val.update(files)
    training.config.evaluation.metric = ["bbox", "segm"]
    assert training.train().logged() == []


def test_under_mosaic_the_annotation_is_blamed_and_not_the_sample(run, data):
    add_box(data, "train_003", "disc", (50, 40, 50, 40))
    training = run(root=data, epochs=2)
    inner = dict(training.config.data.train, pipeline=TRAIN[:2])
    mosaic = dict(type="Mosaic", img_scale=(96, 128), center_ratio_range=(1, 1))
    pipeline = [mosaic, *TRAIN[2:]]
    training.config.data.train = dict(type="MultiImageMixDataset", dataset=inner, pipeline=pipeline)
    (finding,) = training.train().findings
    assert finding["files"] == [image(data, 3)] and "mixed from several" in finding["message"]


def test_without_an_optimizer_hook_it_says_what_it_cannot_check(run):
    training = run([At(5, faults.set_box([9, 9, 9, 9])), GUARD])
    training.config.optimizer_config = None
    assert training.train().codes == ["guard-limited", "box-clipped"]
    assert training.counters["iterations"] == 6


@pytest.mark.parametrize("priority", ["HIGHEST", "LOWEST"])
def test_the_hooks_priority_does_not_matter(priority, run):
    guarded = run([At(2, faults.nan_pixel), dict(GUARD, priority=priority)], ema=True).train()
    assert guarded.codes == ["input-nonfinite"] and not guarded.poisoned


def test_a_label_that_cocos_metric_would_fail_on_is_named_first(run, coco, clean):
    def train(hooks):
        training = run(hooks, images=range(4), validate=CLASSES[:1])
        prefix = str(clean / "JPEGImages")
        training.config.data.val.update(
            type="CocoDataset", ann_file=coco["ann_file"], img_prefix=prefix
        )
        training.config.evaluation.metric = "bbox"
        with pytest.raises(IndexError):
            training.train()
        return training

    train([])
    assert "prediction-label" in train([GUARD]).codes
