"""What users do in their own code. Stock trains well with each of these, and with any mix of them.

To add one, write a function that changes the ``Project``. The test draws it from then on.
"""

import itertools
import os
import pickle
import random
import signal
import sys
from collections import deque
from typing import Callable, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils import data

from tests.differential.project import BATCH, CHANNELS, HEIGHT, IMAGES, STEPS, WIDTH, draw

NAN = float("nan")
FRAMEWORKS = ("mmdet3", "mmdet2", "detectron2")


class Convention(NamedTuple):
    name: str
    apply: Callable
    takes: frozenset
    hosts: tuple


CONVENTIONS = []  # in the order in which they are applied


def convention(*takes, hosts=(*FRAMEWORKS, "trainguard")):
    """Register a convention. Two that take the same part of a project are never composed."""

    def register(function):
        CONVENTIONS.append(Convention(function.__name__, function, frozenset(takes), hosts))
        return function

    return register


# Datasets and loaders


@convention("dataset")
def dataset_with_a_lazy_handle(project):
    """Each process opens the file at its first read. Workers must not inherit an open one."""
    path, size, handles = project.folder / "records", 2**15, []
    path.write_bytes(b"".join(pickle.dumps(draw(index)).ljust(size) for index in range(IMAGES)))

    def read(index):
        if not handles:
            project.count("open")
            handles.append(path.open("rb", buffering=0))
        handles[0].seek(index * size)
        return pickle.loads(handles[0].read(size))

    project.read = read


@convention("dataset")
def dataset_that_streams(project):
    """It gives its next sample, whatever the index."""
    stream = itertools.count()
    project.read = lambda index: draw(next(stream))


@convention("processes")
def workers(project):
    project.loader.update(num_workers=2)


@convention("processes", hosts=("mmdet3", "mmdet2", "trainguard"))
def persistent_workers(project):
    project.loader.update(num_workers=1, persistent_workers=True)


@convention("sampler")
def subset_sampler(project):
    """It holds the odd images out."""
    project.sampler = data.SubsetRandomSampler(2 * list(range(0, IMAGES, 2)))


@convention("sampler")
def weighted_sampler(project):
    project.sampler = data.WeightedRandomSampler(range(IMAGES), IMAGES)


@convention("sampler")
def sampler_that_counts_its_epochs(project):
    class Rotating(data.SequentialSampler):
        epoch = 0

        def __iter__(self):
            project.count("sampler")
            self.epoch += 1
            return ((index + self.epoch) % IMAGES for index in range(IMAGES))

    project.sampler = Rotating(range(IMAGES))


@convention("collate")
def collate_that_counts(project):
    calls = itertools.count()
    project.before_collate = lambda samples: samples[::-1] if next(calls) % 3 else samples


@convention("collate")
def collate_that_repeats_a_sample(project):
    """The batch is larger than the loader's batch size."""
    project.before_collate = lambda samples: [*samples, samples[0]]


@convention("collate", "per box", "per image", "place", hosts=("mmdet3",))
def boxes_in_one_table(project):
    """As MMYOLO's collate function gives them, here with one mask for each image."""
    project.layout, project.converts_in = "table", "preprocessor"


@convention(hosts=("trainguard",))
def hugging_face_batches(project):
    project.layout = "hugging face"


# Transforms and pixels


@convention()
def transform_that_counts(project):
    calls = itertools.count()
    project.transforms.append(lambda s: dict(image=s["image"] * (1 + next(calls) / 50)))


@convention()
def transform_with_three_random_generators(project):
    def jitter(sample):
        return dict(
            image=sample["image"] + random.random() * np.random.rand() * torch.rand(3, 1, 1)
        )

    project.transforms.append(jitter)


@convention()
def nan_pixels_that_the_model_fills_in(project):
    class Fill(nn.Module):
        def forward(self, images):
            return images.masked_fill(images.isnan(), 0)

    project.transforms.append(lambda s: dict(image=s["image"].masked_fill(s["image"] > 2, NAN)))
    project.first_layers.append(Fill())


@convention()
def images_without_objects(project):
    def empty(sample):
        count = 0 if sample["name"] in ("2.jpg", "3.jpg") else None
        return dict(boxes=sample["boxes"][:count], labels=sample["labels"][:count])

    project.transforms.append(empty)


# Boxes, labels and further fields


def _store(project, field, encode, decode):
    """Let the pipeline give a field in a form of its own, which the model converts back."""
    project.transforms.append(lambda sample: {field: encode(sample[field])})
    project.conversions.append(lambda target: {field: decode(target[field])})


@convention("frame")
def boxes_in_fractions(project):
    size = torch.tensor([WIDTH, HEIGHT, WIDTH, HEIGHT])
    _store(project, "boxes", lambda boxes: boxes / size, lambda boxes: boxes * size)


@convention("frame")
def boxes_in_the_original_image(project):
    _store(project, "boxes", lambda boxes: boxes * 16, lambda boxes: boxes / 16)


@convention("frame")
def boxes_from_the_image_centre(project):
    centre = torch.tensor([WIDTH, HEIGHT, WIDTH, HEIGHT]) / 2
    _store(project, "boxes", lambda boxes: boxes - centre, lambda boxes: boxes + centre)


@convention("format")
def boxes_as_xywh(project):
    def encode(boxes):
        return torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1)

    def decode(boxes):
        return torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1)

    _store(project, "boxes", encode, decode)


@convention("format")
def boxes_as_cxcywh(project):
    def encode(boxes):
        return torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]], 1)

    def decode(boxes):
        return torch.cat([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], 1)

    _store(project, "boxes", encode, decode)


@convention("format")
def boxes_as_xxyy(project):
    order = [0, 2, 1, 3]
    _store(project, "boxes", lambda boxes: boxes[:, order], lambda boxes: boxes[:, order])


@convention("labels")
def labels_from_one(project):
    _store(project, "labels", lambda labels: labels + 1, lambda labels: labels - 1)


@convention("labels")
def labels_as_category_ids(project):
    ids = torch.tensor([-2, 17, 90])
    _store(project, "labels", lambda labels: ids[labels], lambda found: torch.bucketize(found, ids))


@convention("per box")
def field_for_each_box(project):
    """A depth, which is NaN where it is not known."""

    def measure(sample):
        depths = torch.arange(len(sample["boxes"]), dtype=torch.float32)
        return dict(depths=depths.masked_fill(depths == 1, NAN))

    project.per_box.append("depths")
    project.transforms.append(measure)
    project.conversions.append(
        lambda t: dict(boxes=t["boxes"] * (1 + t["depths"].isnan() / 64)[:, None])
    )


@convention("per image")
def field_for_each_image(project):
    """Its two rows are as many as some images have boxes, and as a batch has images."""
    project.per_image.append("zoom")
    project.transforms.append(lambda sample: dict(zoom=torch.tensor([1.0, 1.02])))
    project.conversions.append(lambda t: dict(boxes=t["boxes"] * t["zoom"].repeat(2)))


@convention()
def targets_padded_to_one_length(project):
    """Rows of zeros follow the real ones, and the model takes them off."""

    def pad(sample):
        fields = {name: sample[name] for name in ("boxes", "labels", *project.per_box)}
        return {
            name: torch.cat([rows, rows.new_zeros(4 - len(rows), *rows.shape[1:])])
            for name, rows in fields.items()
        }

    def strip(target):
        is_real = target["boxes"].ne(0).any(1)
        return {name: target[name][is_real] for name in ("boxes", "labels", *project.per_box)}

    project.transforms.append(pad)
    project.conversions.append(strip)


@convention("place", hosts=("mmdet3",))
def own_data_preprocessor(project):
    """The detector and its head are then stock classes."""
    project.converts_in = "preprocessor"


@convention("place", hosts=("mmdet3", "mmdet2"))
def own_head(project):
    project.converts_in = "head"


# Models with state


@convention()
def model_with_a_queue(project):
    class Queue(nn.Module):
        def __init__(self):
            super().__init__()
            self.means = deque(maxlen=3)

        def forward(self, features):
            self.means.append(features.detach().mean())
            return features - sum(self.means) / 10

    project.last_layers.append(Queue())


@convention()
def model_with_a_memory_bank(project):
    """A buffer whose empty rows are NaN, a frozen parameter and a plain tensor change in place."""

    class Bank(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.full((STEPS + 4, CHANNELS), NAN))
            self.centre = nn.Parameter(torch.zeros(CHANNELS), requires_grad=False)
            self.place = torch.zeros((), dtype=torch.long)

        def forward(self, features):
            if self.training:
                self.rows[self.place] = features.detach().mean((0, 2, 3))
                self.place += 1
                self.centre.copy_(self.rows[: self.place].mean(0))
            return features - self.centre[:, None, None]

    project.last_layers.append(Bank())


@convention()
def model_with_a_counter_and_dropout(project):
    class WarmUp(nn.Dropout):
        calls = 0

        def forward(self, features):
            self.calls += 1
            return super().forward(features) * min(1, self.calls / STEPS)

    project.last_layers.append(WarmUp(0.1))


# Steps


class _Root(nn.Module):
    """Its output is finite, and the gradient of its first weight is NaN."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(float(CHANNELS)))

    def forward(self, features):
        return features + self.weight.abs().sqrt()[:, None, None] / 10


def _clean(optimizer):
    for weight in optimizer.param_groups[0]["params"]:
        if weight.grad is not None:
            weight.grad.nan_to_num_(0, 0, 0)


@convention("step", hosts=FRAMEWORKS)
def step_that_accumulates(project):
    calls = itertools.count(1)

    def update(loss, optimizer):
        project.count("step")
        (loss / 3).backward()
        if next(calls) % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()

    project.update = update


@convention("step", "cleaning", hosts=FRAMEWORKS)
def step_that_cleans_gradients(project):
    def update(loss, optimizer):
        project.count("step")
        optimizer.zero_grad()
        loss.backward()
        _clean(optimizer)
        optimizer.step()

    project.last_layers.append(_Root())
    project.update = update


@convention("cleaning")
def optimizer_that_cleans_gradients(project):
    class Cleaning(torch.optim.SGD):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.original = id(self)

        def step(self, closure=None):
            if id(self) == self.original:  # to see that it cleans, the guard steps a copy once
                project.count("optimizer")
            _clean(self)
            return super().step(closure)

    project.last_layers.append(_Root())
    project.optimizer = Cleaning


@convention("cleaning")
def tensor_hook_that_cleans_gradients(project):
    def clean(gradient):
        project.count("tensor hook")
        return gradient.nan_to_num(0, 0, 0)

    project.last_layers.append(_Root())
    project.last_layers[-1].weight.register_hook(clean)


# Signals


class Preempted(RuntimeError):
    pass


def _preempt():
    raise Preempted("out of memory")  # the words of an error that the guard would survive


def _signal_at(project, call, react):
    """Handle SIGTERM, and return a function that sends it at its ``call``-th call."""
    calls = itertools.count(1)

    def handle(number, frame):
        project.count("signal handler")
        react()

    def send():
        if next(calls) == call:
            os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGTERM, handle)
    return send


def _signal_in_forward(project, react):
    """Send it in the last step, when workers have nothing left to load and so a fixed count."""
    send = _signal_at(project, STEPS, react)

    class Signalled(nn.Module):
        def forward(self, features):
            if self.training:
                send()
            return features

    project.last_layers.append(Signalled())


def _signal_in_loading(project, react):
    send = _signal_at(project, BATCH * STEPS // 2 + 1, react)
    project.transforms.append(lambda sample: send() or {})


@convention("signal")
def signal_that_raises_in_forward(project):
    _signal_in_forward(project, _preempt)
    project.ending = "Preempted('out of memory')"


@convention("signal")
def signal_that_exits_in_forward(project):
    _signal_in_forward(project, lambda: sys.exit(3))
    project.ending = "SystemExit(3)"


@convention("signal", "processes")
def signal_that_raises_in_loading(project):
    _signal_in_loading(project, _preempt)
    project.ending = "Preempted('out of memory')"


@convention("signal", "processes")
def signal_that_interrupts_in_loading(project):
    _signal_in_loading(project, lambda: signal.default_int_handler(signal.SIGINT, None))
    project.ending = "KeyboardInterrupt()"


# Around the training


@convention()
def validation(project):
    project.validates = True


@convention()
def checkpoints(project):
    """One for each epoch, of which the last two are kept."""
    project.saves = True


@convention(hosts=("mmdet3",))
def config_file_that_runs_code(project):
    (project.folder / "base.py").write_text("seed = 0\n")
    project.config_file = project.folder / "config.py"
    project.config_file.write_text(
        "from mmengine.config import read_base\n"
        "with read_base():\n"
        "    from .base import *\n"
        f"open({str(project.folder / 'calls')!r}, 'a').write('config file\\n')\n"
    )
