"""MMEngine's runner, with MMDetection 3.x's RetinaNet."""

import copy
import uuid
from functools import partial
from unittest import mock

import torch
from mmdet.datasets import BaseDetDataset
from mmdet.models import DetDataPreprocessor, RetinaHead, RetinaNet
from mmdet.structures import DetDataSample
from mmengine import Config, DefaultScope
from mmengine.dataset import pseudo_collate
from mmengine.evaluator import BaseMetric
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner
from mmengine.structures import InstanceData

from tests.differential.hosts.retinanet import build_retinanet
from tests.differential.project import BATCH, EPOCHS, HEIGHT, IMAGES, WIDTH, draw, pick

SHAPES = dict(img_shape=(HEIGHT, WIDTH), ori_shape=(HEIGHT, WIDTH), scale_factor=(1.0, 1.0))


class Dataset(BaseDetDataset):
    def __init__(self, load, pipeline, **settings):
        self.load = load
        super().__init__(pipeline=pipeline, metainfo=dict(classes=("a", "b", "c")), **settings)

    def load_data_list(self):
        return [dict(img_path=f"{index}.jpg") for index in range(IMAGES)]

    def get_data_info(self, index):
        return {**super().get_data_info(index), **self.load(index)}


def pack(sample, per_box=(), per_image=()):
    packed = DetDataSample(
        metainfo=dict(SHAPES, img_path=sample["name"], **pick(sample, per_image))
    )
    packed.gt_instances = InstanceData(bboxes=sample["boxes"], **pick(sample, ["labels", *per_box]))
    return dict(inputs=sample["image"], data_samples=packed)


def to_table(samples):
    rows = []
    for place, sample in enumerate(samples):
        truth = sample["data_samples"].gt_instances
        labels = truth.labels[:, None].float()
        rows.append(torch.cat([torch.full_like(labels, place), labels, truth.bboxes], 1))
    table = dict(bboxes_labels=torch.cat(rows), masks=torch.zeros(len(samples), HEIGHT, WIDTH))
    return dict(inputs=torch.stack([sample["inputs"] for sample in samples]), data_samples=table)


def from_table(batch):
    table, samples = batch["data_samples"]["bboxes_labels"], []
    for place, image in enumerate(batch["inputs"]):
        rows = table[table[:, 0] == place]
        samples.append(
            pack(dict(name="", image=image, boxes=rows[:, 2:], labels=rows[:, 1].long()))
        )
    return pseudo_collate(samples)


def build_model(project):
    def convert(samples):
        samples = [copy.copy(sample) for sample in samples]
        for sample in samples:
            truth = sample.gt_instances
            fields = {**pick(truth, project.per_box), **pick(sample.metainfo, project.per_image)}
            boxes, labels = project.convert(boxes=truth.bboxes, labels=truth.labels, **fields)
            sample.gt_instances = InstanceData(bboxes=boxes, labels=labels)
        return samples

    class Detector(RetinaNet):
        def loss(self, images, samples):
            return super().loss(images, convert(samples))

    class Head(RetinaHead):
        def loss(self, features, samples):
            return super().loss(features, convert(samples))

    class Preprocessor(DetDataPreprocessor):
        def forward(self, batch, training=False):
            if training:
                batch = from_table(batch) if project.layout == "table" else batch
                batch = dict(batch, data_samples=convert(batch["data_samples"]))
            return super().forward(batch, training)

    place = project.converts_in
    return build_retinanet(
        project,
        Detector if place == "detector" and project.conversions else RetinaNet,
        Head if place == "head" else RetinaHead,
        data_preprocessor=Preprocessor() if place == "preprocessor" else DetDataPreprocessor(),
    )


def build_validation(project):
    class Metric(BaseMetric):
        default_prefix = "own"

        def process(self, batch, samples):
            project.count("metric.process")
            self.results += [float(s["pred_instances"]["scores"].sum()) for s in samples]

        def compute_metrics(self, results):
            project.count("metric.compute")
            return dict(score=sum(results))

    def load(index):
        project.count("validation dataset")
        return draw(IMAGES + index)

    dataset = Dataset(load, [pack], indices=BATCH, test_mode=True)
    loader = torch.utils.data.DataLoader(dataset, BATCH, collate_fn=pseudo_collate)
    return dict(val_dataloader=loader, val_cfg={}, val_evaluator=[Metric()])


def build(project, guarded):
    class OwnStep(OptimWrapper):
        def update_params(self, loss):
            project.update(loss, self.optimizer)

    name = uuid.uuid4().hex
    DefaultScope.get_instance(name, scope_name="mmdet")
    model = build_model(project)
    optimizer = project.build_optimizer(model)
    pipeline = [
        project.transform,
        partial(pack, per_box=project.per_box, per_image=project.per_image),
    ]
    collate = project.collate(to_table if project.layout == "table" else pseudo_collate)
    loader = dict(batch_size=BATCH, sampler=project.sampler, collate_fn=collate, **project.loader)
    saving = dict(type="CheckpointHook", interval=1, max_keep_ckpts=2)
    if project.validates:
        saving.update(save_best="own/score", rule="greater")
    with mock.patch.object(Runner, "_log_env"):  # it starts compilers to ask for their versions
        runner = Runner(
            model,
            str(project.work_dir),
            train_dataloader=dict(loader, dataset=Dataset(project.load, pipeline)),
            train_cfg=dict(by_epoch=True, max_epochs=EPOCHS),
            optim_wrapper=(OwnStep if project.update else OptimWrapper)(optimizer),
            default_hooks=dict(checkpoint=saving if project.saves else None),
            custom_hooks=[dict(type="NanGuardHook")] if guarded else [],
            default_scope="mmdet",
            experiment_name=name,
            randomness=dict(seed=0),
            cfg=Config.fromfile(project.config_file) if project.config_file else None,
            **build_validation(project) if project.validates else {},
        )
    return model, optimizer, runner.logger, runner.train
