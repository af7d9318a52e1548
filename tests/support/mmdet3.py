"""Runs on MMDetection 3.x. See ``tests.support.generations`` for the settings."""

from contextlib import contextmanager
from types import MappingProxyType

import torch
from mmengine.model import MMDistributedDataParallel
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS
from mmengine.runner import Runner

from tests.support.detectors import small_model
from tests.support.runs import LOAD, PACK, Run, voc

TEST = [LOAD[0], dict(type="Resize", scale=(128, 96), keep_ratio=True), LOAD[1], PACK]


@OPTIM_WRAPPERS.register_module()
class CpuAmpOptimWrapper(AmpOptimWrapper):
    """The stock wrapper's backward and step. Only its constructor and autocast insist on a GPU."""

    def __init__(self, loss_scale, dtype, **settings):
        OptimWrapper.__init__(self, **settings)
        fixed = isinstance(loss_scale, float)
        self._scale_update_param = loss_scale if fixed else None
        scaling = dict(init_scale=loss_scale) if fixed else loss_scale
        self.loss_scaler = torch.amp.GradScaler("cpu", **scaling)
        self.cast_dtype = getattr(torch, dtype)

    def optim_context(self, model):
        return _both(OptimWrapper.optim_context(self, model), self.cast_dtype)


@contextmanager
def _both(context, dtype):
    with context, torch.autocast("cpu", dtype=dtype, enabled=dtype != torch.float32):
        yield


class CpuRunner(Runner):
    ddp = MappingProxyType({})

    def wrap_model(self, model_wrapper_cfg, model):
        """Stock MMEngine passes a GPU index, even on a CPU."""
        settings = {"broadcast_buffers": False, **self.ddp}
        return settings.pop("type", MMDistributedDataParallel)(module=model, **settings)


class GenerationRun(Run):
    def __init__(self, folder, root, hooks, s):
        wrapper = dict(accumulative_counts=s.window)
        if s.clip:
            wrapper.update(clip_grad=dict(max_norm=s.clip))
        if s.loss_scale:
            wrapper.update(type="CpuAmpOptimWrapper", loss_scale=s.loss_scale, dtype=s.dtype)
        ema = [dict(type="EMAHook", momentum=0.1, update_buffers=True, priority=49)] * s.ema
        more = dict(resume=True, load_from=str(s.resume)) if s.resume else {}
        if torch.distributed.is_initialized():
            more.update(
                runner_type=type("Runner", (CpuRunner,), dict(ddp=s.ddp)), launcher="pytorch"
            )
        if s.validate is not None:
            dataset = voc(root, TEST, indices=4, test_mode=True, metainfo=dict(classes=s.validate))
            sampler = dict(type="DefaultSampler", shuffle=False)
            more.update(val_dataloader=dict(batch_size=2, sampler=sampler, dataset=dataset))
            more.update(val_cfg={}, val_evaluator=dict(type="VOCMetric", metric="mAP"))
        if s.with_config:
            more.update(
                cfg=dict(model=small_model(s.model) if isinstance(s.model, str) else s.model)
            )
        saving = s.save_every and dict(interval=s.save_every, by_epoch=not s.iterations)
        super().__init__(
            folder,
            voc(root, indices=list(s.images), metainfo=dict(classes=s.classes)),
            [*ema, *hooks],
            s.model,
            s.epochs,
            s.iterations,
            s.optimizer,
            wrapper,
            dict(num_workers=s.workers),
            dict(saving, max_keep_ckpts=s.keep) if saving else None,
            **more,
        )

    @property
    def scaler(self):
        return self.runner.optim_wrapper.loss_scaler
