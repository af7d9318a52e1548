"""The ``Framework`` of ``mmguard check``, for MMEngine."""

from __future__ import annotations

import argparse
import copy
from contextlib import contextmanager
from functools import partial
from typing import Any, Iterator, Mapping, Sequence

import torch
from mmengine.config import Config, ConfigDict, DictAction
from mmengine.evaluator import Evaluator
from mmengine.fileio import list_from_file
from mmengine.logging import MessageHub, MMLogger
from mmengine.registry import DATASETS, FUNCTIONS, DefaultScope
from mmengine.runner import CheckpointLoader, Runner, find_latest_checkpoint
from mmengine.runner.checkpoint import (
    _load_checkpoint_to_model,
    get_external_models,
    get_torchvision_models,
)
from mmengine.visualization import Visualizer

from mmguard.config.dialects import COCO_METRICS, MMDET3, Dialect
from mmguard.config.tree import plain, type_name, walk
from mmguard.data.source import Filters, Form, Metric, Source
from mmguard.integrations.mmdet import sources
from mmguard.integrations.mmdet.framework import Skipped, Weights
from mmguard.integrations.mmengine.adapter import build_adapter as build_adapter
from mmguard.integrations.mmengine.adapter import read_config as read_config
from mmguard.integrations.mmengine.adapter import set_scope
from mmguard.integrations.mmengine.batches import read_batch as read_batch
from mmguard.integrations.mmengine.registries import registered_class as registered_class
from mmguard.integrations.mmengine.registries import registered_names as registered_names
from mmguard.integrations.mmengine.schedulers import configured_curve as configured_curve
from mmguard.integrations.mmengine.schedulers import live_curve as live_curve
from mmguard.integrations.mmengine.schedulers import run_length as run_length
from mmguard.integrations.mmengine.scoring import Scorer
from mmguard.integrations.mmengine.scratch_run import scratch_run as scratch_run

config_class, scorer_class = Config, Scorer
dialect: Dialect = MMDET3


@contextmanager
def isolated() -> Iterator[None]:
    """MMEngine takes the scope, visualizer or logger that was made last as the current one."""
    kinds = DefaultScope, Visualizer, MessageHub, MMLogger
    before = [(kind._instance_dict, dict(kind._instance_dict)) for kind in kinds]
    try:
        yield
    finally:
        for instances, content in before:
            instances.clear()
            instances.update(content)


def as_settings(value: object) -> Any:
    """Return a copy with the attribute access that the framework's classes expect."""
    return ConfigDict(value=plain(value)).value


def merge_options(config: Config, options: Sequence[str]) -> Config:
    parsed = argparse.Namespace()
    DictAction(["--cfg-options"], "values")(None, parsed, options)
    config.merge_from_dict(parsed.values)
    return config


def activate(config: Config) -> Config:
    set_scope(config)
    return config


def dataset_class(settings: Mapping[str, Any]) -> Any:
    with DATASETS.switch_scope_and_registry(settings.get("_scope_")) as registry:
        kind = settings.get("type")
        return registry.get(kind) if isinstance(kind, str) else kind


def describe(split: str, key_path: str, kind: object, settings: Mapping[str, Any]) -> Source:
    given = settings.get("metainfo")
    given = given if isinstance(given, Mapping) else {}
    meta = {**getattr(kind, "METAINFO", {}), **given}
    classes, loading = meta.get("classes"), sources.loading_of(settings)
    ann_file = sources.ann_file_of(settings)
    form, prefix = sources.form_of(kind, ann_file, loading), settings.get("data_prefix") or {}
    filters = {} if settings.get("test_mode") else settings.get("filter_cfg") or {}
    roots = {}
    if form is Form.COCO:
        roots = dict(image_root=sources.under(settings, prefix.get("img")))
    elif form is Form.VOC:
        root = sources.under(settings, prefix["sub_data_root"]) if "sub_data_root" in prefix else ""
        roots = sources.voc_roots(root, settings)
    return Source(
        split,
        key_path,
        getattr(kind, "__name__", ""),
        form,
        ann_file,
        sources.as_names(classes, list_from_file),
        things=len(meta.get("thing_classes") or ()),
        default_classes="classes" not in given,
        filters=Filters(
            filters.get("filter_empty_gt", False),
            filters.get("min_size") or 0,
            filters.get("bbox_min_size") or 0,
            settings.get("indices"),
        ),
        loading=loading,
        image_root=roots.get("image_root", ""),
        xml_root=roots.get("xml_root", ""),
    )


def live_settings(dataset: object) -> dict[str, Any]:
    """Return a built dataset's settings. Its paths already hold ``data_root``."""
    keys = "ann_file", "data_prefix", "filter_cfg", "test_mode", "img_subdir", "ann_subdir"
    settings = {key: vars(dataset)[key] for key in (*keys, "backend_args") if key in vars(dataset)}
    meta, default = getattr(dataset, "_metainfo", {}), getattr(dataset, "METAINFO", {})
    if meta.get("classes") != default.get("classes"):
        settings["metainfo"] = meta
    return {**settings, "indices": getattr(dataset, "_indices", None)}


def metrics(config: Mapping[str, Any], split: str) -> Iterator[Metric]:
    for key_path, node in walk(config.get(f"{split}_evaluator"), f"{split}_evaluator"):
        if type_name(node) in COCO_METRICS:
            scores = bool(node.get("ann_file") and not node.get("format_only"))
            masks = scores and "segm" in node.get("metric", ())
            file, classwise = str(node.get("ann_file") or ""), scores and node.get("classwise")
            yield Metric(True, scores, masks, file, key_path, bool(classwise))


def live_config(runner: Runner) -> Any:
    return plain(dict(runner.cfg.items()))


def live_length(runner: Runner) -> tuple[str, int]:
    by_iteration = hasattr(runner.train_loop, "dataloader_iterator")
    return ("iter", runner.max_iters) if by_iteration else ("epoch", runner.max_epochs)


def live_file(runner: Runner) -> str | None:
    return getattr(runner.cfg, "filename", None)


def live_metric_images(runner: Runner) -> Mapping[Any, Any] | None:
    """Return the images of the file that validation is scored against, if that is a second one."""
    evaluator = getattr(runner._val_loop, "evaluator", None)
    if type(evaluator) is not Evaluator:  # another may give each metric a part of the images
        return None
    files = [item._coco_api for item in evaluator.metrics if type(item).__name__ in COCO_METRICS]
    return files[0].imgs if files and files[0] is not None else None


def live_validation(runner: Runner) -> Iterator[tuple[object, Metric]]:
    loop, found = runner._val_loop, Metric()
    for item in getattr(getattr(loop, "evaluator", None), "metrics", ()):
        if type(item).__name__ in COCO_METRICS:
            scores = item._coco_api is not None and not item.format_only
            masks, classwise = scores and "segm" in item.metrics, scores and item.classwise
            found = Metric(True, scores, masks, classwise=bool(classwise))
    if hasattr(getattr(loop, "dataloader", None), "dataset"):
        yield loop.dataloader.dataset, found


def starting_weights(config: Mapping[str, Any]) -> Weights | None:
    file, resumes = config.get("load_from"), bool(config.get("resume"))
    if resumes and not file and config.get("work_dir"):
        file = find_latest_checkpoint(config["work_dir"])
    return Weights(str(file), "load_from", resumes) if file else None


def download_url(source: str) -> str:
    """Return the address that a name such as ``torchvision://resnet50`` stands for."""
    scheme, _, name = source.partition("://")
    zoos = {"torchvision": get_torchvision_models, "open-mmlab": get_external_models}
    return str(zoos[scheme]().get(name, source)) if scheme in zoos else source


def read_cached(url: str) -> Any:
    return CheckpointLoader.load_checkpoint(url, map_location="cpu")


def metainfo(sample: Any) -> Mapping[str, Any]:
    return dict(sample["data_samples"].metainfo)


def load_weights(model: torch.nn.Module, content: Mapping[str, Any]) -> None:
    _load_checkpoint_to_model(model, content)


def evaluation_step(model: torch.nn.Module, split: str, batch: Any) -> Any:
    outputs = getattr(model, f"{split}_step")(batch)
    last: Any = outputs[-1] if isinstance(outputs, list) and outputs else None
    has_loss = hasattr(last, "all_keys") and last.keys() == ["loss"]
    return outputs[:-1] if has_loss else outputs  # which the loop takes out


def as_test_batch(batch: Any) -> Any:
    """Have the model predict on a training batch, in the coordinates of its boxes."""
    for sample in batch["data_samples"]:
        sample.set_metainfo(dict(scale_factor=(1.0, 1.0), ori_shape=sample.img_shape))
    return batch


def box_tensors(batch: Any) -> list[torch.Tensor]:
    if isinstance(batch["data_samples"], dict):
        raise Skipped("its head assigns a whole batch at once")
    boxes = [sample.gt_instances.bboxes for sample in batch["data_samples"]]
    return [getattr(item, "tensor", item) for item in boxes]


def build_dataset(settings: object, split: str) -> Any:
    dataset = DATASETS.build(as_settings(settings))
    if hasattr(dataset, "full_init"):
        dataset.full_init()
    return dataset


def unfiltered(dataset: Any) -> object:
    """Return a twin with all that the file holds, if the dataset leaves some of it out."""
    if type(dataset).filter_data.__qualname__.startswith("BaseDataset.") and not dataset._indices:
        return dataset
    twin = copy.copy(dataset)
    twin.data_list, twin.serialize_data = twin.load_data_list(), False
    return twin


def collate(config: Mapping[str, Any], split: str, samples: Sequence[Any]) -> object:
    function = (config.get(f"{split}_dataloader") or {}).get("collate_fn") or dict(
        type="pseudo_collate"
    )
    if isinstance(function, Mapping):
        kind, arguments = function["type"], {k: v for k, v in function.items() if k != "type"}
        function = partial(FUNCTIONS.get(kind) if isinstance(kind, str) else kind, **arguments)
    return function(list(samples))
