"""Detectron2's ``DefaultTrainer``, with its RetinaNet."""

import logging

import torch
from detectron2 import modeling
from detectron2.config import get_cfg
from detectron2.data import build_detection_train_loader
from detectron2.engine import DefaultTrainer, hooks
from detectron2.layers import ShapeSpec
from detectron2.structures import Boxes, Instances

import mmguard
from tests.differential.project import (
    BATCH,
    CHANNELS,
    CLASSES,
    EPOCHS,
    HEIGHT,
    IMAGES,
    STEPS,
    STRIDE,
    WIDTH,
    Backbone,
    pick,
)


@modeling.BACKBONE_REGISTRY.register()
class ProjectBackbone(modeling.Backbone):
    def __init__(self, cfg, input_shape):
        super().__init__()
        self.layers = None  # a config cannot hold them

    def output_shape(self):
        return dict(p4=ShapeSpec(channels=CHANNELS, stride=STRIDE))

    def forward(self, images):
        return dict(p4=self.layers(images)[0])


class AllEpochs(torch.utils.data.Sampler):
    """It ends with the run, so that workers load a fixed number of samples."""

    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        for _ in range(EPOCHS):
            yield from self.sampler


def instances(boxes, labels, **per_box):
    return Instances((HEIGHT, WIDTH), gt_boxes=Boxes(boxes), gt_classes=labels, **per_box)


def build_config(project):
    cfg = get_cfg()
    cfg.OUTPUT_DIR, cfg.SOLVER.MAX_ITER, cfg.SOLVER.STEPS = str(project.work_dir), STEPS, ()
    cfg.MODEL.update(DEVICE="cpu", META_ARCHITECTURE="RetinaNet", PIXEL_MEAN=[0.0] * 3)
    cfg.MODEL.BACKBONE.NAME = "ProjectBackbone"
    cfg.MODEL.RETINANET.update(NUM_CLASSES=CLASSES, NUM_CONVS=1, IN_FEATURES=["p4"])
    cfg.MODEL.ANCHOR_GENERATOR.update(SIZES=[[STRIDE]], ASPECT_RATIOS=[[1.0]])
    return cfg


def build(project, guarded):
    def mapper(record):
        sample = project.transform(project.load(record["image_id"]))
        truth = instances(**pick(sample, ["boxes", "labels", *project.per_box]))
        return dict(record, instances=truth, **pick(sample, ["image", *project.per_image]))

    def convert(item):
        truth = item["instances"]
        fields = {**pick(truth.get_fields(), project.per_box), **pick(item, project.per_image)}
        target = project.convert(boxes=truth.gt_boxes.tensor, labels=truth.gt_classes, **fields)
        return dict(item, instances=instances(*target))

    class Detector(modeling.RetinaNet):
        def forward(self, batch):
            return super().forward([convert(item) for item in batch])

    class Trainer(DefaultTrainer):
        @classmethod
        def build_model(cls, cfg):
            model = (Detector if project.conversions else modeling.RetinaNet)(cfg)
            model.backbone.layers = Backbone(project)
            return model

        @classmethod
        def build_optimizer(cls, cfg, model):
            return project.build_optimizer(model)

        @classmethod
        def build_train_loader(cls, cfg):
            return build_detection_train_loader(
                [dict(file_name=f"{index}.jpg", image_id=index) for index in range(IMAGES)],
                mapper=mapper,
                sampler=AllEpochs(project.sampler),
                total_batch_size=BATCH,
                aspect_ratio_grouping=False,
                collate_fn=project.collate(list),
                **project.loader,
            )

        def build_hooks(self):
            epoch, made = STEPS // EPOCHS, [hooks.IterationTimer()]
            if project.saves:
                made.append(hooks.PeriodicCheckpointer(self.checkpointer, epoch, max_to_keep=2))
            if project.validates:
                layers = self.model.backbone.layers
                made.append(hooks.EvalHook(epoch, lambda: project.validate(layers)))
            return made

    class OwnStep(Trainer):
        def run_step(self):
            losses = self.model(next(self._trainer._data_loader_iter))
            project.update(sum(losses.values()), self.optimizer)

    trainer = (OwnStep if project.update else Trainer)(build_config(project))
    if guarded:
        trainer.register_hooks([mmguard.detectron2_hook()])

    def train():
        # Else RetinaNet's scripted loss rounds otherwise in a process's first calls.
        with torch.jit.optimized_execution(False):
            trainer.train()

    return trainer.model, trainer.optimizer, logging.getLogger("detectron2"), train
