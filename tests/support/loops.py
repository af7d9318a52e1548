"""Plain PyTorch loops, by hand and under ``TrainGuard``, on shrunk torchvision detectors."""

import logging
from collections import OrderedDict
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import nn
from torchvision.extension import _has_ops
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign

from mmguard import TrainGuard
from tests.support.records import Record

NAN = float("nan")
CLASSES = 4  # with the background
# Those that this torchvision has.
DETECTORS = [n for n in ("FasterRCNN", "MaskRCNN", "RetinaNet", "FCOS") if hasattr(detection, n)]
DETECTORS += ["SSD"] * hasattr(detection, "ssd")
DETECTORS = [name for name in DETECTORS if _has_ops() or not name.endswith("RCNN")]


def backbone(width=32):
    layers = OrderedDict()
    for number, (inputs, outputs) in enumerate([(3, 8), (8, 8), (8, width)]):
        convolution = nn.Conv2d(inputs, outputs, 3, 2, 1)
        layers[f"layer{number}"] = nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())
    body = nn.Sequential(layers)
    body.out_channels = width
    return body


def detector(name):
    torch.manual_seed(0)
    size, anchors = dict(min_size=64, max_size=96), AnchorGenerator(((24,),), ((1.0,),))
    if name == "SSD":
        body, boxes = (
            backbone(),
            detection.anchor_utils.DefaultBoxGenerator([[2]], scales=[0.3, 0.5]),
        )
        body.out_channels = [32]
        return detection.ssd.SSD(body, boxes, (64, 96), CLASSES)
    if not name.endswith("RCNN"):
        return getattr(detection, name)(backbone(), CLASSES, anchor_generator=anchors, **size)
    parts = dict(
        rpn_anchor_generator=anchors,
        box_roi_pool=MultiScaleRoIAlign(["0"], 3, 2),
        box_head=TwoMLPHead(32 * 9, 16),
        box_predictor=FastRCNNPredictor(16, CLASSES),
        box_batch_size_per_image=16,
    )
    if name == "MaskRCNN":
        parts.update(mask_roi_pool=MultiScaleRoIAlign(["0"], 4, 2))
        parts.update(mask_head=MaskRCNNHeads(32, [8], 1))
        parts.update(mask_predictor=MaskRCNNPredictor(8, 8, CLASSES))
    return getattr(detection, name)(backbone(), **size, **parts)


def sample(number):
    """Noise with two boxes, whose colour is their class."""
    chance = torch.Generator().manual_seed(number)
    image, masks = torch.rand(3, 64, 96, generator=chance) / 4, torch.zeros(2, 64, 96).byte()
    corners = torch.randint(16, (2, 2), generator=chance) + torch.tensor([[0, 0], [48, 20]])
    boxes, labels = torch.cat([corners, corners + 24], 1), torch.tensor([1 + number % 3, 2])
    for (left, top, right, bottom), label, mask in zip(boxes.tolist(), labels, masks):
        image[label - 1, top:bottom, left:right] = mask[top:bottom, left:right] = 1
    return image, dict(boxes=boxes.float(), labels=labels, masks=masks, file_name=f"{number}.jpg")


def batches(count=6, first=0):
    """Each is ``(images, targets)`` for two samples, as torchvision's tutorial collates."""
    return [tuple(zip(sample(2 * n), sample(2 * n + 1))) for n in range(first, first + count)]


def detect(model, batch):
    images, targets = batch
    tensors = [{k: v for k, v in target.items() if torch.is_tensor(v)} for target in targets]
    return model(list(images), tensors)


class Loop(Record):
    """``faults`` maps a step, counted from 1, to a function that is given the loop before it.

    If that returns a handle, such as a module hook's, it is removed after the step.
    """

    def __init__(self, folder, model="RetinaNet", loss=detect, lr=1e-3, scaler=None, **settings):
        super().__init__()
        self.folder, self.loss, self.scaler, self.settings = Path(folder), loss, scaler, settings
        self.model = detector(model) if isinstance(model, str) else model
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr, momentum=0.9)
        self.results, self.losses = [], []

    def loss_fn(self, batch):
        return self.loss(self.model, batch)

    def new_guard(self):
        settings = {"checked_iterations": 2, "scaler": self.scaler, **self.settings}
        return TrainGuard(self.model, self.optimizer, self.folder, **settings)

    def guarded(self, data, faults=(), state=None):
        logger, self.guard = logging.getLogger("mmguard"), self.new_guard()
        logger.addHandler(self)
        if state:
            self.guard.load_state_dict(state)
        try:
            with self.guard:
                for batch in self._with_faults(data, faults):
                    self.results.append(self.guard.step(self.loss_fn, batch))
        finally:
            logger.removeHandler(self)
        return self

    def by_hand(self, data, faults=()):
        """The loop of PyTorch's own recipes."""
        model, optimizer, scaler = self.model, self.optimizer, self.scaler
        window, clip = (
            self.settings.get("accumulation_steps", 1),
            self.settings.get("max_grad_norm"),
        )
        for number, batch in enumerate(self._with_faults(data, faults), 1):
            with getattr(model, "no_sync", nullcontext)() if number % window else nullcontext():
                losses = self.loss_fn(batch)
                loss = sum(losses.values()) if isinstance(losses, dict) else losses
                self.losses.append(loss.item())
                (scaler.scale(loss / window) if scaler else loss / window).backward()
            if number % window:
                continue
            if scaler and clip:
                scaler.unscale_(optimizer)
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            if scaler:
                scaler.step(optimizer)
                scaler.update()
            else:
                optimizer.step()
            optimizer.zero_grad()
        return self

    def _with_faults(self, data, faults):
        for number, batch in enumerate(data, 1):
            torch.manual_seed(int(batch[0][0].nan_to_num().clamp(0, 1).sum()))  # whatever its place
            handle = faults[number](self) if number in faults else None
            yield batch
            if handle:
                handle.remove()

    @property
    def first_conv(self):
        return next(m for m in self.model.modules() if isinstance(m, nn.Conv2d))

    @property
    def state(self):
        state = dict(self.model.state_dict())
        for index, moments in self.optimizer.state_dict()["state"].items():
            state.update({f"optimizer.{index}.{key}": value for key, value in moments.items()})
        return state


def nan_activations(loop):
    return loop.first_conv.register_forward_hook(lambda module, inputs, output: output * NAN)


def nan_gradient(loop):
    return loop.first_conv.weight.register_hook(lambda gradient: gradient * NAN)


def nan_weights(loop):
    loop.first_conv.weight.data.fill_(NAN)


def without(data, *steps):
    return [batch for number, batch in enumerate(data, 1) if number not in steps]


def harm(loop, *arguments):
    """Train by hand, and give the error or the tensors that ended non-finite."""
    try:
        return loop.by_hand(*arguments).poisoned
    except (AssertionError, IndexError, RuntimeError, ValueError) as error:
        return repr(error)
