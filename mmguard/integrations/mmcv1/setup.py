"""Read the set-up of an MMDetection 2.x run, from its config or from its runner."""

from __future__ import annotations

import copy
from contextlib import suppress
from importlib import import_module
from typing import Any, Iterator, Mapping, Sequence

from mmcv import DictAction, list_from_file, parallel
from mmcv.runner import load_state_dict

from mmguard.annotations.source import Filters, Form, Metric, Source
from mmguard.integrations.mmcv1.adapter import build_adapter, read_config, restore_config
from mmguard.integrations.mmdet.preflight import sources
from mmguard.preflight.config_rules import Schedule
from mmguard.preflight.weights import Weights

__all__ = ["DictAction", "build_adapter", "read_config"]

OTHER_GENERATION = "val_evaluator", "MMDetection 3.x"
_MIN_SIZE = 32  # which no setting changes


def activate(config: Any) -> Any:
    """Do what tools/train.py does to a config, in the releases that do."""
    tools = import_module("mmdet.utils")
    config = getattr(tools, "replace_cfg_vals", lambda config: config)(config)
    getattr(tools, "update_data_root", lambda config: None)(config)
    return config


def splits(config: Any) -> Iterator[tuple[str, str, Any]]:
    """Return each split with its key path in the config and its dataset."""
    for split in ("train", "val", "test"):
        dataset = (config.get("data") or {}).get(split)
        if dataset:
            yield split, f"data.{split}", dataset


def dataset_class(settings: Mapping[str, Any]) -> Any:
    kind = settings.get("type")
    return import_module("mmdet.datasets").DATASETS.get(kind) if isinstance(kind, str) else kind


def describe(split: str, key_path: str, kind: Any, settings: Mapping[str, Any]) -> Source:
    classes, loading = settings.get("classes"), sources.loading_of(settings)
    ann_file = sources.ann_file_of(settings)
    form, root = (
        sources.form_of(kind, ann_file, loading),
        sources.under(settings, settings.get("img_prefix")),
    )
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
        root_option="img_prefix",
        default_classes=classes is None,
        filters=filters if split == "train" and not settings.get("test_mode") else Filters(),
        loading=loading,
        image_root="" if form is Form.OTHER else roots["image_root"],
        xml_root=roots.get("xml_root", ""),
    )


def live_settings(dataset: Any) -> dict[str, Any]:
    """Return a built dataset's settings. Its paths already hold ``data_root``."""
    keys = "ann_file", "img_prefix", "filter_empty_gt", "test_mode", "min_size"
    own = vars(dataset)
    settings = {key: own[key] for key in (*keys, "img_subdir", "ann_subdir") if key in own}
    if own.get("CLASSES") != getattr(type(dataset), "CLASSES", None):
        settings["classes"] = own.get("CLASSES")
    return settings


def metrics(config: Any, split: str) -> Iterator[Metric]:
    """Here the dataset evaluates itself, so this holds if that is of COCO's kind."""
    if split != "train":
        yield Metric(True, True, "segm" in ((config.get("evaluation") or {}).get("metric") or ()))


def live_config(runner: Any) -> Any:
    """Its text is there if tools/train.py started the run, and may hold what is no Python."""
    with suppress(Exception):
        return restore_config(runner.meta["config"])
    return {}


def live_validation(runner: Any) -> Iterator[tuple[Any, Metric]]:
    for hook in runner.hooks:
        if hasattr(hook, "_do_evaluate"):
            yield hook.dataloader.dataset, next(metrics({"evaluation": hook.eval_kwargs}, "val"))


def schedule(config: Any) -> Schedule:
    data, scaling = config.get("data") or {}, config.get("auto_scale_lr") or {}
    batch = {**data, **(data.get("train_dataloader") or {})}.get("samples_per_gpu", 2)
    return Schedule(
        "optimizer",
        config.get("optimizer") or {},
        batch * (config.get("optimizer_config") or {}).get("cumulative_iters", 1),
        scaling.get("base_batch_size"),
        bool(scaling.get("enable")),
    )


def starting_weights(config: Any) -> Weights | None:
    keys = (key for key in ("resume_from", "load_from") if config.get(key))
    return next((Weights(str(config[key]), key, key == "resume_from") for key in keys), None)


def load_weights(model: Any, content: Mapping[str, Any]) -> None:
    stored = content.get("state_dict", content)
    bare = type(stored)((k[7:] if k.startswith("module.") else k, v) for k, v in stored.items())
    if hasattr(stored, "_metadata"):
        bare._metadata = stored._metadata
    load_state_dict(model, bare)


def build_dataset(settings: Any, split: str) -> Any:
    settings = copy.deepcopy(settings)
    for part in settings if isinstance(settings, (list, tuple)) else [settings]:
        if split != "train":
            part.pop("samples_per_gpu", None)
    defaults = None if split == "train" else dict(test_mode=True)
    return import_module("mmdet.datasets").build_dataset(settings, defaults)


def unfiltered(dataset: Any) -> Any:
    """Return a twin with all that the file holds, if the dataset leaves some of it out."""
    if dataset.test_mode:
        return dataset
    twin = copy.copy(dataset)
    twin.data_infos = twin.load_annotations(twin.ann_file)
    return twin


def collate(config: Any, split: str, samples: Sequence[Any]) -> Any:
    batch = parallel.collate(list(samples), samples_per_gpu=len(samples))
    return batch if split == "train" else dict(batch, return_loss=False, rescale=True)
