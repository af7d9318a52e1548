"""Real MMEngine runners on drawn data, and ways to compare what they did."""

import copy
import json
import logging
import uuid
from pathlib import Path

import torch
from mmengine.config import Config, ConfigDict
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmguard.demo.drawn import CLASSES
from tests.support.detectors import small_model

GUARD = dict(type="NanGuardHook")
LOAD = [dict(type="LoadImageFromFile"), dict(type="LoadAnnotations")]
PACK = dict(type="PackDetInputs")
SGD = dict(type="SGD", lr=0.005, momentum=0.9, weight_decay=1e-4)
ADAMW = dict(type="AdamW", lr=1e-3, weight_decay=0.05)


def voc(root, pipeline=None, **settings):
    return {
        "type": "XMLDataset",
        "metainfo": dict(classes=CLASSES),
        "ann_file": str(root / "ImageSets/Main/train.txt"),
        "data_prefix": dict(sub_data_root=str(root)),
        "pipeline": [*LOAD, PACK] if pipeline is None else pipeline,
        **settings,
    }


def image(root, number):
    return str(root / f"JPEGImages/train_{number:03}.jpg")


def build_runner(
    folder,
    dataset,
    hooks=(GUARD,),
    model="ssd",
    epochs=1,
    iterations=None,
    optimizer=SGD,
    wrapper=None,
    loader=None,
    checkpoint=None,
    cfg=None,
    runner_type=Runner,
    **settings,
):
    """Make a runner with batches of 2 in the data set's order, a constant rate and seed 0."""
    name = uuid.uuid4().hex
    train_cfg = dict(by_epoch=True, max_epochs=epochs)
    if iterations:
        train_cfg = dict(by_epoch=False, max_iters=iterations)
    sampler = dict(type="InfiniteSampler" if iterations else "DefaultSampler", shuffle=False)
    model = small_model(model) if isinstance(model, str) else model
    return runner_type(
        **{
            "model": ConfigDict(copy.deepcopy(model)) if isinstance(model, dict) else model,
            "work_dir": str(folder),
            "train_dataloader": dict(
                dict(batch_size=2, sampler=sampler, dataset=dataset), **loader or {}
            ),
            "train_cfg": train_cfg,
            "optim_wrapper": dict(optimizer=dict(optimizer), **copy.deepcopy(wrapper or {})),
            "custom_hooks": [dict(hook) if isinstance(hook, dict) else hook for hook in hooks],
            "default_hooks": dict(
                checkpoint=None
                if checkpoint is None
                else {"type": "CheckpointHook", "interval": 1, **checkpoint},
                logger=dict(type="LoggerHook", interval=1),
            ),
            "log_processor": dict(by_epoch=not iterations),
            "visualizer": dict(
                type="Visualizer", name=name, vis_backends=[dict(type="LocalVisBackend")]
            ),
            "default_scope": "mmdet",
            "experiment_name": name,
            "randomness": dict(seed=0),
            "cfg": Config(cfg or {}),
            **settings,
        }
    )


class Run(logging.Handler):
    """A runner with its log, its findings and its state at hand."""

    def __init__(self, folder, *args, **settings):
        super().__init__()
        self.folder = Path(folder)
        self.runner = build_runner(folder, *args, **settings)
        self.records = []
        self.runner.logger.addHandler(self)

    def emit(self, record):
        self.records.append(record)

    def train(self):
        self.runner.train()
        return self

    def logged(self, least=logging.WARNING):
        messages = (r.getMessage() for r in self.records if r.levelno >= least)
        return [message for message in messages if message.startswith("mmguard")]

    @property
    def journal(self):
        return read_journal(self.folder / "mmguard/findings.jsonl")

    @property
    def findings(self):
        return [record for record in self.journal if record["kind"] == "finding"]

    @property
    def codes(self):
        return [finding["code"] for finding in self.findings]

    @property
    def counters(self):
        return [record for record in self.journal if record["kind"] == "summary"][-1]["counters"]

    @property
    def state(self):
        """Give every tensor of the weights, the buffers, the optimizer and the EMA."""
        state = dict(self.runner.model.state_dict())
        for place, moments in self.runner.optim_wrapper.state_dict().get("state", {}).items():
            state.update({f"optimizer.{place}.{key}": value for key, value in moments.items()})
        for hook in self.runner.hooks:
            if hasattr(hook, "ema_model"):
                state.update({f"ema.{key}": v for key, v in hook.ema_model.state_dict().items()})
        return {key: torch.as_tensor(value).cpu() for key, value in state.items()}

    @property
    def poisoned(self):
        return nonfinite(self.state)


def read_journal(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def nonfinite(tensors):
    return [name for name, tensor in tensors.items() if not torch.isfinite(tensor).all()]


def differences(one, other):
    """Name the tensors that are not the same in two runs, bit for bit."""
    one, other = one.state, other.state
    assert one.keys() == other.keys()
    return [key for key in one if one[key].numpy().tobytes() != other[key].numpy().tobytes()]


class At(Hook):
    """Calls ``fault(runner, batch)`` before some iterations, counted from 1.

    If that returns a handle, such as a module hook's, it is removed after the iteration.
    """

    def __init__(self, iterations, fault):
        self.iterations = [iterations] if isinstance(iterations, int) else iterations
        self.fault = fault
        self.handle = None

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter + 1 in self.iterations:
            self.handle = self.fault(runner, data_batch)

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if self.handle is not None:
            self.handle.remove()
            self.handle = None
