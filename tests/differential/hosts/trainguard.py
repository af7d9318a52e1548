"""A hand-written loop, and the same loop with ``TrainGuard``."""

import logging
from functools import partial

import torch
from torch import nn

import mmguard
from tests.differential.project import BATCH, CHANNELS, CLASSES, EPOCHS, Backbone, Samples, pick


class Detector(nn.Module):
    """It predicts one object for each image."""

    def __init__(self, project):
        super().__init__()
        self.project = project
        self.backbone, self.head = Backbone(project), nn.Linear(CHANNELS, 4 + CLASSES)

    def forward(self, images, targets):
        outputs = self.head(self.backbone(images)[0].mean((2, 3)))
        losses = dict(loss_box=0, loss_class=0)
        for output, target in zip(outputs, targets):
            boxes, labels = self.project.convert(**target)
            losses["loss_box"] += (output[:4] - boxes / 32).square().sum() / 10
            losses["loss_class"] -= output[4:].log_softmax(0)[labels].sum()
        return losses


def renamed(target, old, new):
    return {new if name == old else name: value for name, value in target.items()}


def collate(project, samples):
    images = torch.stack([sample["image"] for sample in samples])
    targets = [pick(s, ["boxes", "labels", *project.per_box, *project.per_image]) for s in samples]
    if project.layout == "hugging face":
        return dict(
            pixel_values=images, labels=[renamed(t, "labels", "class_labels") for t in targets]
        )
    return images, targets


def build(project, guarded):
    model = Detector(project)
    optimizer = project.build_optimizer(model)
    loader = torch.utils.data.DataLoader(
        Samples(project, dict),
        BATCH,
        sampler=project.sampler,
        collate_fn=project.collate(partial(collate, project)),
        **project.loader,
    )

    def loss_fn(batch):
        project.count("loss_fn")
        if project.layout == "hugging face":
            targets = [renamed(target, "class_labels", "labels") for target in batch["labels"]]
            return model(batch["pixel_values"], targets)
        return model(*batch)

    def stock_step(batch):
        optimizer.zero_grad()
        sum(loss_fn(batch).values()).backward()
        optimizer.step()

    def loop(step, more_state):
        for epoch in range(EPOCHS):
            for batch in loader:
                step(batch)
            if project.validates:
                project.validate(model.backbone)
            if project.saves:
                state = dict(model=model.state_dict(), guard=more_state())
                torch.save(state, project.work_dir / f"epoch_{epoch}.pth")

    def train_guarded():
        with mmguard.TrainGuard(model, optimizer, work_dir=project.work_dir) as guard:
            loop(partial(guard.step, loss_fn), guard.state_dict)

    train = train_guarded if guarded else partial(loop, stock_step, dict)
    return model, optimizer, logging.getLogger("mmguard"), train
