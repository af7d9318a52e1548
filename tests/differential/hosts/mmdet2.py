"""MMCV 1.x's runner, with MMDetection 2.x's RetinaNet."""

import logging
import types
from functools import partial
from unittest import mock

import mmcv.runner
import torch
from mmcv.parallel import DataContainer, MMDataParallel, collate
from mmdet.models import RetinaHead, RetinaNet

import mmguard
from tests.differential.hosts.retinanet import build_retinanet
from tests.differential.project import BATCH, EPOCHS, HEIGHT, WIDTH, Samples, pick

SHAPES = dict.fromkeys(["img_shape", "ori_shape", "pad_shape"], (HEIGHT, WIDTH, 3))


def pack(project, sample):
    meta = dict(SHAPES, filename=sample["name"], **pick(sample, project.per_image))
    return dict(
        img=DataContainer(sample["image"], stack=True),
        img_metas=DataContainer(meta, cpu_only=True),
        gt_bboxes=DataContainer(sample["boxes"]),
        gt_labels=DataContainer(sample["labels"]),
        **{name: DataContainer(sample[name]) for name in project.per_box},
    )


def build_model(project):
    def convert(metas, boxes, labels, per_box):
        targets = []
        for place, meta in enumerate(metas):
            fields = {name: rows[place] for name, rows in per_box.items()}
            fields.update(pick(meta, project.per_image))
            targets.append(project.convert(boxes=boxes[place], labels=labels[place], **fields))
        return map(list, zip(*targets))

    class Detector(RetinaNet):
        def forward_train(self, img, img_metas, gt_bboxes, gt_labels, **per_box):
            targets = convert(img_metas, gt_bboxes, gt_labels, per_box)
            return super().forward_train(img, img_metas, *targets)

    class Head(RetinaHead):
        def forward_train(self, features, metas, boxes, labels, ignored):
            return super().forward_train(features, metas, *convert(metas, boxes, labels, {}))

    if project.converts_in == "head" and not project.per_box:  # no further field reaches a head
        return build_retinanet(project, RetinaNet, Head)
    return build_retinanet(project, Detector if project.conversions else RetinaNet, RetinaHead)


def build(project, guarded):
    class OwnStep(mmcv.runner.OptimizerHook):
        def after_train_iter(self, runner):
            project.update(runner.outputs["loss"], runner.optimizer)

    class Validation(mmcv.runner.EvalHook):
        def _do_evaluate(self, runner):
            project.validate(model.backbone)

    model = build_model(project)
    model.init_weights()
    optimizer = project.build_optimizer(model)
    loader = torch.utils.data.DataLoader(
        Samples(project, partial(pack, project)),
        BATCH,
        sampler=project.sampler,
        collate_fn=project.collate(lambda samples: collate(samples, len(samples))),
        **project.loader,
    )
    runner = mmcv.runner.EpochBasedRunner(
        MMDataParallel(model),
        optimizer=optimizer,
        work_dir=str(project.work_dir),
        logger=logging.Logger("run"),
        meta={},
        max_epochs=EPOCHS,
    )
    runner.timestamp = "now"
    runner.register_training_hooks(
        lr_config=dict(policy="fixed"),
        optimizer_config=OwnStep() if project.update else mmcv.runner.OptimizerHook(),
        checkpoint_config=dict(interval=1, max_keep_ckpts=2) if project.saves else None,
        log_config=dict(interval=2, hooks=[dict(type="TextLoggerHook")]),
    )
    if project.validates:
        runner.register_hook(Validation(torch.utils.data.DataLoader([0])), "LOW")
    if guarded:
        runner.register_hook(mmguard.NanGuardHook())

    def train():
        sleepless = types.SimpleNamespace(sleep=lambda seconds: None)
        with mock.patch.object(mmcv.runner.epoch_based_runner, "time", sleepless):
            runner.run([loader], [("train", 1)])

    return model, optimizer, runner.logger, train
