"""Where the configs of MMDetection 2.x and 3.x keep the same things."""

from __future__ import annotations

from abc import ABC, abstractmethod
from types import MappingProxyType
from typing import Any, Mapping, NamedTuple, Sequence

from mmguard.config.read import ABSENT
from mmguard.config.tree import type_name, value_at

Config = Mapping[str, Any]
SPLITS = "train", "val", "test"
COCO_METRICS = "CocoMetric", "FastCocoMetric"


class Schedule(NamedTuple):
    """The optimizer of a config, and the batch size that it works with.

    Attributes:
        batch: The images in one update on one GPU.
        base_batch: The total that the learning rate was chosen for, if the config says so.
        gpus: None before a run has been launched, unless the user has said.
    """

    setting: str
    optimizer: Mapping[str, Any]
    batch: int
    base_batch: int | None
    is_scaled: bool
    gpus: int | None = None

    @property
    def family(self) -> str:
        kind = type_name(self.optimizer)
        return "Adam" if kind == "AdamW" else kind

    @property
    def total(self) -> int:
        return self.batch * (self.gpus or 1)

    @property
    def scaling(self) -> float:
        """What ``auto_scale_lr`` multiplies the rate by."""
        return self.total / self.base_batch if self.is_scaled and self.base_batch else 1


class Dialect(ABC):
    """The keys of one generation. ``{}`` in a key stands for the split.

    Attributes:
        typical_keys: Top-level keys that only this generation has.
        twin_keys: Pairs of a validation setting and the matching test setting.
        foreign_keys: The other generation's top-level settings, each with what to use here.
    """

    name: str
    dataset_key: str
    metric_key: str
    optimizer_key: str
    scheduler_key: str
    weight_keys: tuple[str, str]
    no_resume: tuple[str, object]
    typical_keys: Sequence[str]
    twin_keys: Sequence[tuple[str, str]]
    foreign_keys: Mapping[str, str]
    _KNOWN: str

    @property
    def known_keys(self) -> list[str]:
        """The top-level settings that a run reads."""
        return self._KNOWN.split()

    def datasets(self, config: Config) -> dict[str, Any]:
        """Return the dataset's settings for each split that has one."""
        found = {}
        for split in SPLITS:
            holder, key = self.dataset_key.format(split).split(".")
            if config.get(holder) and config[holder] is not ABSENT and config[holder].get(key):
                found[split] = config[holder][key]
        return found

    @abstractmethod
    def schedule(self, config: Config) -> Schedule: ...

    @abstractmethod
    def loader_keys(self, split: str) -> list[str]: ...

    @abstractmethod
    def batch_setting(self, config: Config, split: str) -> tuple[str, int]:
        """Return the key path of the batch size, and its value."""


class _Mmdet3(Dialect):
    name = "MMDetection 3.x"
    dataset_key, metric_key = "{}_dataloader.dataset", "{}_evaluator"
    optimizer_key, scheduler_key = "optim_wrapper", "param_scheduler"
    weight_keys, no_resume = ("load_from", "resume"), ("resume", False)
    typical_keys = "train_dataloader", "val_dataloader", "val_evaluator", "optim_wrapper"
    twin_keys = ("val_dataloader", "test_dataloader"), ("val_evaluator", "test_evaluator")
    _KNOWN = """
        model data_preprocessor train_dataloader val_dataloader test_dataloader train_cfg val_cfg
        test_cfg val_evaluator test_evaluator optim_wrapper param_scheduler auto_scale_lr
        default_hooks custom_hooks custom_imports load_from resume work_dir launcher env_cfg
        log_processor log_level visualizer default_scope randomness experiment_name
        model_wrapper_cfg find_unused_parameters compile activation_checkpointing
        efficient_conv_bn_eval sync_bn runner_type strategy tta_model tta_pipeline
    """
    foreign_keys: Mapping[str, str] = MappingProxyType(
        dict(
            data="train_dataloader and val_dataloader",
            optimizer="optim_wrapper.optimizer",
            optimizer_config="optim_wrapper.clip_grad",
            lr_config="param_scheduler",
            runner="train_cfg",
            total_epochs="train_cfg.max_epochs",
            evaluation="val_evaluator and train_cfg.val_interval",
            checkpoint_config="default_hooks.checkpoint",
            log_config="default_hooks.logger",
            resume_from="load_from and resume=True",
            fp16="optim_wrapper.type='AmpOptimWrapper'",
            img_norm_cfg="model.data_preprocessor",
        )
    )

    def schedule(self, config: Config) -> Schedule:
        wrapper, scaling = config.get("optim_wrapper") or {}, config.get("auto_scale_lr") or {}
        batch = (config.get("train_dataloader") or {}).get("batch_size", 1)
        return Schedule(
            "optim_wrapper.optimizer",
            wrapper.get("optimizer") or {},
            batch * wrapper.get("accumulative_counts", 1),
            scaling.get("base_batch_size"),
            bool(scaling.get("enable")),
        )

    def loader_keys(self, split: str) -> list[str]:
        return [f"{split}_dataloader"]

    def batch_setting(self, config: Config, split: str) -> tuple[str, int]:
        return f"{split}_dataloader.batch_size", config[f"{split}_dataloader"].get("batch_size", 1)


class _Mmdet2(Dialect):
    name = "MMDetection 2.x"
    dataset_key, metric_key = "data.{}", "evaluation"
    optimizer_key, scheduler_key = "optimizer", "lr_config"
    weight_keys, no_resume = ("load_from", "resume_from"), ("resume_from", None)
    typical_keys = ("data",)
    twin_keys = (("data.val", "data.test"),)
    _KNOWN = """
        model train_cfg test_cfg data optimizer optimizer_config lr_config momentum_config runner
        total_epochs evaluation checkpoint_config log_config custom_hooks custom_imports
        dist_params log_level load_from resume_from auto_resume workflow work_dir fp16
        cudnn_benchmark gpu_ids seed device find_unused_parameters auto_scale_lr
        opencv_num_threads mp_start_method
    """
    foreign_keys: Mapping[str, str] = MappingProxyType(
        dict(
            train_dataloader="data.train",
            val_dataloader="data.val",
            test_dataloader="data.test",
            val_evaluator="evaluation",
            optim_wrapper="optimizer and optimizer_config",
            param_scheduler="lr_config",
            default_hooks="checkpoint_config and log_config",
            resume="resume_from",
        )
    )

    def schedule(self, config: Config) -> Schedule:
        data, scaling = config.get("data") or {}, config.get("auto_scale_lr") or {}
        batch = {**data, **(data.get("train_dataloader") or {})}.get("samples_per_gpu", 2)
        return Schedule(
            "optimizer",
            config.get("optimizer") or {},
            batch * (config.get("optimizer_config") or {}).get("cumulative_iters", 1),
            scaling.get("base_batch_size"),
            bool(scaling.get("enable")),
        )

    def loader_keys(self, split: str) -> list[str]:
        return [f"data.{split}", f"data.{split}_dataloader"]

    def batch_setting(self, config: Config, split: str) -> tuple[str, int]:
        older = "data" if split == "train" else f"data.{split}"
        keys = [f"data.{split}_dataloader.samples_per_gpu", f"{older}.samples_per_gpu"]
        sizes = ((key, value_at(config, key)) for key in keys)
        return next(
            (item for item in sizes if item[1] is not ABSENT), (keys[0], 1 + (split == "train"))
        )


MMDET3, MMDET2 = _Mmdet3(), _Mmdet2()


def dialect_of(config: Config) -> Dialect:
    """Guess it from the keys of a config, which may be incomplete."""
    return MMDET3 if any(key in config for key in MMDET3.typical_keys) else MMDET2
