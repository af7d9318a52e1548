"""Have ``train_detector`` build its runner, around a model and datasets that already exist."""

from __future__ import annotations

import io
import logging
import time
from functools import partial
from importlib import import_module
from typing import Any, Callable, Mapping

import mmcv
import torch
from mmcv import Config
from mmcv.parallel import MMDataParallel

from mmguard.config.tree import plain, type_name
from mmguard.findings import quote
from mmguard.integrations.mmcv1.adapter import unpack
from mmguard.integrations.mmcv1.scoring import require_stock_script
from mmguard.integrations.mmdet.built_datasets import impatient
from mmguard.integrations.mmdet.framework import ScratchRun, Skipped
from mmguard.patches import Patches


def scratch_run(
    settings: Mapping[str, Any],
    model: torch.nn.Module,
    datasets: Mapping[str, Any],
    patches: Patches,
) -> ScratchRun:
    require_stock_script(settings)
    if not settings.get("optimizer"):
        raise Skipped("the config does not train")
    config, train = Config(_on_a_cpu(settings)), import_module("mmdet.apis.train")
    runs: list[ScratchRun] = []

    def hold(run: Callable[..., object], loaders: Any, *args: object) -> None:
        runner = run.__self__  # type: ignore[attr-defined]
        given = runner.optimizer
        optimizers = list(given.values()) if isinstance(given, dict) else [given]
        runs.append(ScratchRun(partial(run, loaders, *args), loaders[0], runner.hooks, optimizers))

    def build_runner(stock: Callable[..., Any], *args: object, **kwargs: object) -> object:
        runner = stock(*args, **kwargs)
        patches.wrap(runner, "run", hold)
        patches.set(runner, "resume", partial(runner.resume, map_location="cpu"))
        return runner

    patches.wrap(train, "build_runner", build_runner).set(time, "sleep", lambda seconds: None)
    patches.set(train, "build_dp", _OnCpu).set(train, "MMDataParallel", _OnCpu)
    patches.set(train, "build_dataset", lambda *_: datasets["val"])
    patches.set(train, "get_root_logger", lambda *_, **__: logging.getLogger("mmguard"))
    patches.set(model, "cuda", lambda *_: model)
    patches.set(model, "CLASSES", getattr(datasets["train"], "CLASSES", None))
    train.train_detector(model, [datasets["train"]], config, validate="val" in datasets, meta={})
    if "val" in datasets and len(settings.get("workflow") or ()) == 2:
        _load_for_val_loss(config)
    return runs[0]


def evaluation_step(model: torch.nn.Module, split: str, batch: Any) -> Any:
    """Use the loop of ``EvalHook`` and of tools/test.py, which also encodes the masks."""
    batches: Any = [{k: v for k, v in batch.items() if k not in ("return_loss", "rescale")}]
    loader: Any = torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=dict)
    with Patches().set(mmcv, "ProgressBar", partial(mmcv.ProgressBar, file=io.StringIO())):
        return import_module("mmdet.apis").single_gpu_test(_OnCpu(model), loader)


def _on_a_cpu(settings: Mapping[str, Any]) -> dict[str, Any]:
    config: dict[str, Any] = dict(
        lr_config=None, optimizer_config={}, load_from=None, resume_from=None
    )
    config.update(plain(dict(settings)))
    if "total_epochs" not in config:
        config.setdefault("runner", dict(type="EpochBasedRunner", max_epochs=1))
    stepping = config["optimizer_config"] or {}
    if "Fp16" in type_name(stepping) or "cumulative_iters" in stepping:
        config["optimizer_config"] = dict(grad_clip=stepping.get("grad_clip"))
    config["data"] = {"samples_per_gpu": 2, "workers_per_gpu": 2} if _is_older() else {}
    config["data"].update({"val": {}, "test": {}, **plain(settings["data"])})
    config.update(auto_resume=False, workflow=[("train", 1)])
    config.update(checkpoint_config=None, log_config=None, log_level="INFO")
    return dict(config, fp16=None, gpu_ids=[0], device="cpu", seed=0)


def _is_older() -> bool:
    """Releases before 2.24 have no defaults for the dataloader's settings."""
    return not hasattr(import_module("mmdet.utils"), "compat_cfg")


class _OnCpu(MMDataParallel):
    """The stock class moves the model to a GPU, if there is one."""

    def __init__(self, module: torch.nn.Module, *args: object, **kwargs: object) -> None:
        torch.nn.Module.__init__(self)
        self.module = module
        self.device_ids: list[int] = []

    def scatter(self, inputs: object, kwargs: object, device_ids: object) -> object:
        return [unpack(inputs)], [unpack(kwargs)]


def _load_for_val_loss(config: Config) -> None:
    """For a 'val' step in the workflow, tools/train.py gives data.val the training pipeline."""
    train = config.data.train
    pipeline = train.get("pipeline") or train.dataset.get("pipeline")
    dataset = import_module("mmdet.datasets").build_dataset(
        dict(config.data.val, pipeline=pipeline)
    )
    try:
        with impatient(dataset):
            dataset[0]
    except Exception as error:
        step = "the 'val' step runs the training pipeline on data.val, and that raises"
        raise ValueError(f"{step} {quote(error)}") from None
