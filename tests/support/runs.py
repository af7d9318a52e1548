"""Real MMEngine runners on drawn data, and ways to compare what they did."""

import copy
import uuid
from pathlib import Path

import torch
from mmengine.config import Config, ConfigDict
from mmengine.runner import Runner

from mmguard.demo.drawn import CLASSES
from tests.support.common import GUARD, SGD
from tests.support.records import Record

LOAD = [dict(type="LoadImageFromFile"), dict(type="LoadAnnotations")]
PACK = dict(type="PackDetInputs")


def voc(root, pipeline=None, **settings):
    return {
        "type": "XMLDataset",
        "metainfo": dict(classes=CLASSES),
        "ann_file": str(root / "ImageSets/Main/train.txt"),
        "data_prefix": dict(sub_data_root=str(root)),
        "pipeline": [*LOAD, PACK] if pipeline is None else pipeline,
        **settings,
    }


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
    """Make a runner with batches of 2 in the dataset's order, a constant lr and seed 0."""
    name = uuid.uuid4().hex
    train_cfg = dict(by_epoch=True, max_epochs=epochs)
    if iterations:
        train_cfg = dict(by_epoch=False, max_iters=iterations)
    sampler = dict(type="InfiniteSampler" if iterations else "DefaultSampler", shuffle=False)
    if isinstance(model, str):
        from tests.support.detectors import small_model  # the GPU tests have no MMDetection

        model = small_model(model)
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


class Run(Record):
    """A runner with its log, its findings and its state at hand."""

    def __init__(self, folder, *args, **settings):
        super().__init__()
        self.folder = Path(folder)
        self.runner = build_runner(folder, *args, **settings)
        self.runner.logger.addHandler(self)

    def train(self):
        self.runner.train()
        return self

    @property
    def state(self):
        """Return every tensor of the weights, the buffers, the optimizer and the EMA."""
        state = dict(self.runner.model.state_dict())
        for place, moments in self.runner.optim_wrapper.state_dict().get("state", {}).items():
            state.update({f"optimizer.{place}.{key}": value for key, value in moments.items()})
        for hook in self.runner.hooks:
            if hasattr(hook, "ema_model"):
                state.update({f"ema.{key}": v for key, v in hook.ema_model.state_dict().items()})
        return {key: torch.as_tensor(value).cpu() for key, value in state.items()}
