"""The ``Framework`` of ``mmguard check``, for MMDetection 2.x."""

from __future__ import annotations

import argparse
import copy
import os
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any, ContextManager, Iterator, Mapping, Sequence

import torch
from mmcv import Config, ConfigDict, DictAction, list_from_file, parallel
from mmcv.runner import BaseRunner, CheckpointLoader, checkpoint
from mmcv.runner.checkpoint import get_external_models, get_torchvision_models

from mmguard.config.dialects import MMDET2, Dialect
from mmguard.config.read import parse_config
from mmguard.config.tree import plain
from mmguard.data.source import Filters, Form, Metric, Source
from mmguard.integrations.mmcv1.adapter import build_adapter as build_adapter
from mmguard.integrations.mmcv1.adapter import read_config as read_config
from mmguard.integrations.mmcv1.batches import read_batch as read_batch
from mmguard.integrations.mmcv1.registries import registered_class as registered_class
from mmguard.integrations.mmcv1.registries import registered_names as registered_names
from mmguard.integrations.mmcv1.schedulers import configured_curve as configured_curve
from mmguard.integrations.mmcv1.schedulers import live_curve as live_curve
from mmguard.integrations.mmcv1.schedulers import run_length as run_length
from mmguard.integrations.mmcv1.scoring import Scorer
from mmguard.integrations.mmcv1.scratch_run import evaluation_step as evaluation_step
from mmguard.integrations.mmcv1.scratch_run import scratch_run as scratch_run
from mmguard.integrations.mmdet import sources
from mmguard.integrations.mmdet.framework import Weights
from mmguard.patches import Patches

_MIN_SIZE = 32  # which no setting changes
config_class, scorer_class = Config, Scorer
dialect: Dialect = MMDET2


def isolated() -> ContextManager[object]:
    """MMCV 1.x has no global state that a check changes."""
    return nullcontext()


def as_settings(value: object) -> Any:
    """Return a copy with the attribute access that the framework's classes expect."""
    return ConfigDict(value=plain(value)).value


def merge_options(config: Config, options: Sequence[str]) -> Config:
    parsed = argparse.Namespace()
    DictAction(["--cfg-options"], "values")(None, parsed, options)
    config.merge_from_dict(parsed.values)
    return config


def activate(config: Config) -> Config:
    """Do what tools/train.py does to a config, in the releases that do."""
    tools = import_module("mmdet.utils")
    if "${cfg_name}" in str(config):  # the scripts of SoftTeacher and its forks set these two
        name = config.setdefault("cfg_name", Path(config.filename or "config").stem)
        config.setdefault("work_dir", os.path.join("work_dirs", name))
    config = getattr(tools, "replace_cfg_vals", lambda config: config)(config)
    getattr(tools, "update_data_root", lambda config: None)(config)
    return config


def dataset_class(settings: Mapping[str, Any]) -> Any:
    kind = settings.get("type")
    return import_module("mmdet.datasets").DATASETS.get(kind) if isinstance(kind, str) else kind


def describe(split: str, key_path: str, kind: object, settings: Mapping[str, Any]) -> Source:
    classes, loading = settings.get("classes"), sources.loading_of(settings)
    ann_file = sources.ann_file_of(settings)
    form = sources.form_of(kind, ann_file, loading)
    root = sources.under(settings, settings.get("img_prefix"))
    roots = sources.voc_roots(root, settings) if form is Form.VOC else {"image_root": root}
    filters = Filters(
        settings.get("filter_empty_gt", True), _MIN_SIZE, settings.get("min_size") or 0
    )
    return Source(
        split,
        key_path,
        getattr(kind, "__name__", ""),
        form,
        ann_file,
        sources.as_names(
            getattr(kind, "CLASSES", None) if classes is None else classes, list_from_file
        ),
        things=len(getattr(kind, "THING_CLASSES", None) or ()),
        class_option="classes={}",
        class_key="classes",
        size_keys=("", "min_size"),
        root_option="img_prefix",
        default_classes=classes is None,
        filters=filters if split == "train" and not settings.get("test_mode") else Filters(),
        loading=loading,
        image_root="" if form is Form.OTHER else roots["image_root"],
        xml_root=roots.get("xml_root", ""),
    )


def live_settings(dataset: object) -> dict[str, Any]:
    """Return a built dataset's settings. Its paths already hold ``data_root``."""
    keys = "ann_file", "img_prefix", "filter_empty_gt", "test_mode", "min_size"
    own = vars(dataset)
    settings = {key: own[key] for key in (*keys, "img_subdir", "ann_subdir") if key in own}
    if own.get("CLASSES") != getattr(type(dataset), "CLASSES", None):
        settings["classes"] = own.get("CLASSES")
    return settings


def metrics(config: Mapping[str, Any], split: str) -> Iterator[Metric]:
    """Here the dataset evaluates itself, so this holds if that is of COCO's kind."""
    if split != "train":
        options = config.get("evaluation") or {}
        masks = "segm" in (options.get("metric") or ())
        yield Metric(True, True, masks, classwise=bool(options.get("classwise")))


def live_config(runner: BaseRunner) -> Any:
    """Its text is there if tools/train.py started the run, until a resume replaces it."""
    return parse_config((runner.meta or {}).get("config") or "")


def live_length(runner: BaseRunner) -> tuple[str, int]:
    return ("epoch", runner.max_epochs) if runner.max_epochs else ("iter", runner.max_iters)


def live_file(runner: BaseRunner) -> str | None:
    """The runner knows only its name, and the command line has its path."""
    name = (runner.meta or {}).get("exp_name")
    return next((word for word in sys.argv if os.path.basename(word) == name), None)


def live_metric_images(runner: BaseRunner) -> Mapping[Any, Any] | None:
    """Here the dataset evaluates itself, so there is no second file."""
    return None


def live_validation(runner: BaseRunner) -> Iterator[tuple[object, Metric]]:
    for hook in runner.hooks:
        dataset = getattr(getattr(hook, "dataloader", None), "dataset", None)
        if hasattr(hook, "_do_evaluate") and dataset is not None:
            options = getattr(hook, "eval_kwargs", None)
            yield dataset, next(metrics({"evaluation": options}, "val"))


def starting_weights(config: Mapping[str, Any]) -> Weights | None:
    keys = (key for key in ("resume_from", "load_from") if config.get(key))
    return next((Weights(str(config[key]), key, key == "resume_from") for key in keys), None)


def download_url(source: str) -> str:
    """Return the address that a name such as ``torchvision://resnet50`` stands for."""
    scheme, _, name = source.partition("://")
    zoos = {"torchvision": get_torchvision_models, "open-mmlab": get_external_models}
    return str(zoos[scheme]().get(name, source)) if scheme in zoos else source


def read_cached(url: str) -> Any:
    return CheckpointLoader.load_checkpoint(url, map_location="cpu")


def metainfo(sample: Any) -> Mapping[str, Any]:
    metas = sample["img_metas"]
    return dict((metas[0] if isinstance(metas, list) else metas).data)


def as_test_batch(batch: Any) -> Any:
    """Have the model predict on a training batch, in the coordinates of its boxes."""
    return dict(img=[batch["img"]], img_metas=[batch["img_metas"]], return_loss=False)


def box_tensors(batch: Any) -> list[torch.Tensor]:
    return list(batch["gt_bboxes"].data[0])


def load_weights(model: torch.nn.Module, content: Mapping[str, Any]) -> None:
    with Patches().set(checkpoint, "_load_checkpoint", lambda *_, **__: content):
        checkpoint.load_checkpoint(model, "")


def build_dataset(settings: object, split: str) -> Any:
    config = as_settings(settings)
    parts = config if isinstance(config, (list, tuple)) else [config]
    if split != "train":
        for part in parts:
            part.pop("samples_per_gpu", None)
    defaults = None if split == "train" else dict(test_mode=True)
    return import_module("mmdet.datasets").build_dataset(config, defaults)


def unfiltered(dataset: Any) -> object:
    """Return a twin with all that the file holds, if the dataset leaves some of it out."""
    if dataset.test_mode:
        return dataset
    twin = copy.copy(dataset)
    twin.data_infos = twin.load_annotations(twin.ann_file)
    return twin


def collate(config: Mapping[str, Any], split: str, samples: Sequence[Any]) -> object:
    samples = list(samples)
    images = [sample.get("img") for sample in samples]
    if len(samples) > 1 and all(isinstance(i, list) and torch.is_tensor(i[0]) for i in images):
        # For a larger batch, tools/train.py replaces ImageToTensor by DefaultFormatBundle.
        stacked = ([parallel.DataContainer(i, stack=True) for i in views] for views in images)
        samples = [dict(sample, img=views) for sample, views in zip(samples, stacked)]
    batch = parallel.collate(samples, samples_per_gpu=len(samples))
    return batch if split == "train" else dict(batch, return_loss=False, rescale=True)
