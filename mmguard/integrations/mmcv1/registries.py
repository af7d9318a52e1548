"""Look classes up in the registries of MMDetection 2.x, and build the smaller parts of a run."""

from __future__ import annotations

import logging
import sys
from functools import partial
from importlib import import_module
from typing import Any, Callable, Iterator, Mapping

import torch
from mmcv import ConfigDict, build_from_cfg, runner

from mmguard.config.tree import plain, type_name
from mmguard.findings import quote
from mmguard.integrations.mmdet.built_datasets import impatient

_REGISTRIES = {
    "mmdet.models.builder": ["MODELS"],
    "mmdet.datasets.builder": ["DATASETS", "PIPELINES"],
    "mmdet.core.bbox.builder": ["BBOX_ASSIGNERS", "BBOX_SAMPLERS", "BBOX_CODERS"],
    "mmdet.core.anchor.builder": ["ANCHOR_GENERATORS"],
    "mmcv.runner": ["HOOKS", "OPTIMIZERS", "RUNNERS"],
}


def registered_names() -> list[str]:
    return [name for table in _tables() for name in table]


def registered_class(settings: Mapping[str, Any]) -> Any:
    name: Any = settings.get("type")
    return next((table[name] for table in _tables() if name in table), name)


def other_parts(
    settings: Mapping[str, Any], model: torch.nn.Module, datasets: Mapping[str, Any]
) -> Iterator[tuple[str, Callable[[], object]]]:
    """Return each part's key path, and a function that builds it."""
    config = ConfigDict(plain(settings))
    build = getattr(import_module("mmdet.core"), "build_optimizer", runner.build_optimizer)
    if config.get("optimizer"):
        yield "optimizer", partial(build, model, config.optimizer)
    if config.get("runner") and config.get("optimizer"):
        yield "runner", partial(_build_runner, config, model)
    yield "data", partial(_build_loader, config, datasets["train"])
    stepping = config.get("optimizer_config")
    if stepping is not None and "Fp16" not in type_name(stepping):
        stepping = {"type": "OptimizerHook", **stepping}
        yield "optimizer_config", partial(build_from_cfg, stepping, runner.HOOKS)
    if "val" in datasets:
        loader = torch.utils.data.DataLoader(datasets["val"])
        hook = partial(
            import_module("mmdet.core").EvalHook, loader, **config.get("evaluation") or {}
        )
        yield "evaluation", hook
        if len(config.get("workflow") or ()) == 2:
            yield "workflow", partial(_load_for_val_loss, config)
    for number, hook in enumerate(config.get("custom_hooks") or ()):
        if isinstance(hook, dict) and type_name(hook) != "NanGuardHook":
            arguments = {name: value for name, value in hook.items() if name != "priority"}
            yield f"custom_hooks[{number}]", partial(build_from_cfg, arguments, runner.HOOKS)


def _build_runner(config: ConfigDict, model: torch.nn.Module) -> None:
    epochs = config.get("total_epochs")
    if epochs not in (None, config.runner.get("max_epochs")):
        raise ValueError(
            f"total_epochs is {epochs}, but runner.max_epochs is {config.runner.get('max_epochs')}"
        )
    runner.build_runner(config.runner, dict(model=model, logger=logging.getLogger("mmguard")))


def _build_loader(config: ConfigDict, dataset: object) -> None:
    """Releases from 2.24 on first move older settings to their new places, and refuse both."""
    move = getattr(sys.modules.get("mmdet.utils.compat_config"), "compat_loader_args", None)
    settings = move(config).data.train_dataloader if move else {}
    usual = dict(samples_per_gpu=2, workers_per_gpu=2, dist=False)
    import_module("mmdet.datasets").build_dataloader(dataset, **{**usual, **settings})


def _load_for_val_loss(config: ConfigDict) -> None:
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


def _tables() -> Iterator[Mapping[str, Any]]:
    for module, names in _REGISTRIES.items():
        yield from (getattr(import_module(module), name).module_dict for name in names)
