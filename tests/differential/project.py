"""A user's project, in terms that every framework has. Conventions change it; hosts train it."""

import os
from collections import Counter

import torch
from torch import nn

IMAGES, BATCH, EPOCHS, CLASSES = 8, 2, 3, 3
STEPS = EPOCHS * IMAGES // BATCH  # more than the guard checks by operation
HEIGHT, WIDTH, CHANNELS, STRIDE = 32, 48, 4, 16


def draw(index):
    """Return a sample with one to three boxes, as corners in pixels."""
    generator = torch.Generator().manual_seed(index)
    count = 1 + index % 3
    size = 14 + 10 * torch.rand(count, 2, generator=generator)
    corner = (torch.tensor([WIDTH, HEIGHT]) - size) * torch.rand(count, 2, generator=generator)
    return dict(
        name=f"{index}.jpg",
        image=torch.randn(3, HEIGHT, WIDTH, generator=generator),
        boxes=torch.cat([corner, corner + size], 1),
        labels=(index + torch.arange(count)) % CLASSES,
    )


class Project:
    """As it is made, it trains a stock detector in the stock way.

    Attributes:
        read: The dataset's way from an index to a sample.
        transforms: What the pipeline does to a sample.
        conversions: What the model does to a sample's targets before the loss, the last one first.
        converts_in: The part of the model that does so.
        per_box, per_image: The names of a sample's further fields.
        layout: The name of a batch's layout, if it is not the framework's.
        before_collate: What an own collate function does to the list of samples.
        first_layers, last_layers: Modules at the two ends of the backbone.
        update: An own step, which gets the loss and the optimizer.
        ending: How the stock run ends.
    """

    def __init__(self, folder):
        self.folder, self.work_dir = folder, folder / "work"
        self.work_dir.mkdir(parents=True)
        self._pid = os.getpid()
        self.read = draw
        self.transforms, self.conversions = [], []
        self.converts_in = "detector"
        self.per_box, self.per_image = [], []
        self.layout = self.before_collate = self.update = self.config_file = None
        self.sampler = torch.utils.data.SequentialSampler(range(IMAGES))
        self.loader = dict(num_workers=0)
        self.first_layers, self.last_layers = [], []
        self.optimizer = torch.optim.SGD
        self.validates = self.saves = False
        self.ending = "finished"

    def __deepcopy__(self, memo):
        return self  # MMEngine copies a dataloader's settings

    def count(self, name):
        """Note a call in a file, which every process and every copy of a model can reach."""
        worker = torch.utils.data.get_worker_info()
        process = "main" if os.getpid() == self._pid else f"worker {worker and worker.id}"
        with open(self.folder / "calls", "a") as calls:
            calls.write(f"{name} in {process}\n")

    def calls(self):
        return Counter((self.folder / "calls").read_text().splitlines())

    def load(self, index):
        self.count("dataset")
        return self.read(index)

    def transform(self, sample):
        self.count("pipeline")
        for transform in self.transforms:
            sample = {**sample, **transform(sample)}
        return sample

    def collate(self, stock):
        """Return the collate function, given the framework's."""

        def own(samples):
            self.count("collate")
            return stock(self.before_collate(samples))

        return own if self.before_collate else stock

    def convert(self, **target):
        """Return an image's boxes and labels as a stock head wants them."""
        self.count("conversion")
        for conversion in reversed(self.conversions):
            target = {**target, **conversion(target)}
        return target["boxes"], target["labels"]

    def build_optimizer(self, model):
        return self.optimizer(model.parameters(), lr=0.01, momentum=0.9)

    def validate(self, backbone):
        """Do what a validation of the user's own does, where the host has no loop for it."""
        self.count("validation")
        backbone.eval()
        with torch.no_grad():
            backbone(torch.stack([draw(IMAGES + index)["image"] for index in range(BATCH)]))
        backbone.train()


class Samples(torch.utils.data.Dataset):
    """``pack`` gives a sample the framework's form."""

    def __init__(self, project, pack):
        self.project, self.pack = project, pack

    def __len__(self):
        return IMAGES

    def __getitem__(self, index):
        return self.pack(self.project.transform(self.project.load(index)))


class Backbone(nn.Sequential):
    def __init__(self, project):
        layers = [nn.Conv2d(3, CHANNELS, STRIDE, STRIDE), nn.BatchNorm2d(CHANNELS), nn.ReLU()]
        super().__init__(*project.first_layers, *layers, *project.last_layers)
        self.project = project

    def forward(self, images):
        self.project.count("model")
        return (super().forward(images),)


def pick(fields, names):
    return {name: fields[name] for name in names}
