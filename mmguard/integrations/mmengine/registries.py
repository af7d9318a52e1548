"""Look classes up in MMEngine's registries, and build the smaller parts of a run."""

from __future__ import annotations

import copy
import inspect
from functools import partial
from typing import Any, Callable, Iterator, Mapping

import torch
from mmengine import registry
from mmengine.config import ConfigDict
from mmengine.optim import build_optim_wrapper
from mmengine.runner import Runner
from mmengine.visualization import Visualizer

from mmguard.config.tree import plain, type_name

_KINDS = "MODELS LOOPS TASK_UTILS TRANSFORMS DATASETS METRICS HOOKS OPTIMIZERS PARAM_SCHEDULERS"
_KINDS += " DATA_SAMPLERS"
_AMP_ONLY = "type", "loss_scale", "dtype", "use_fsdp"


def registered_names() -> list[str]:
    """Those of another scope than the default one have it as a prefix."""
    default, names = registry.DefaultScope.get_current_instance(), []
    for root in (getattr(registry, kind) for kind in _KINDS.split()):
        names += root.module_dict
        for scope, child in root.children.items():
            is_default = default and scope == default.scope_name
            names += [name if is_default else f"{scope}.{name}" for name in child.module_dict]
    return names


def registered_class(settings: Mapping[str, Any]) -> Any:
    name = settings.get("type")
    if not isinstance(name, str):
        return name
    for kind in _KINDS.split():
        with getattr(registry, kind).switch_scope_and_registry(settings.get("_scope_")) as scoped:
            found = scoped.get(name)
        if found:
            return found
    return name


def other_parts(
    settings: Mapping[str, Any], model: torch.nn.Module, datasets: Mapping[str, object]
) -> Iterator[tuple[str, Callable[[], object]]]:
    """Return each part's key path, and a function that builds it."""
    config = ConfigDict(plain(settings))
    wrapper = config.get("optim_wrapper")
    if wrapper and type_name(wrapper) in ("", "OptimWrapper", "AmpOptimWrapper"):
        is_amp = type_name(wrapper) == "AmpOptimWrapper"  # which insists on a GPU
        wrapper = {
            key: value for key, value in wrapper.items() if not (is_amp and key in _AMP_ONLY)
        }
        yield "optim_wrapper", partial(build_optim_wrapper, model, wrapper)
    for split in ("train", "val"):
        loader = config.get(f"{split}_dataloader")
        if loader and loader.get("sampler") and split in datasets:
            loader = dict(loader, dataset=_Same(datasets[split]))
            yield f"{split}_dataloader", partial(Runner.build_dataloader, loader, seed=0)
    for split in ("train", "val"):
        yield f"{split}_cfg", partial(_check_loop, config, split)
    Visualizer.get_instance("mmguard")
    hooks = {
        f"default_hooks.{name}": hook for name, hook in (config.get("default_hooks") or {}).items()
    }
    hooks.update(
        {f"custom_hooks[{n}]": hook for n, hook in enumerate(config.get("custom_hooks") or ())}
    )
    for key, hook in hooks.items():
        if isinstance(hook, dict) and "type" in hook and type_name(hook) != "NanGuardHook":
            arguments = {name: value for name, value in hook.items() if name != "priority"}
            yield key, partial(registry.HOOKS.build, copy.deepcopy(arguments))


def _check_loop(config: ConfigDict, split: str) -> None:
    """Ask what a runner would, short of building the loop, which would start the workers."""
    third = "optim_wrapper" if split == "train" else "val_evaluator"
    keys = f"{split}_dataloader", f"{split}_cfg", third
    unset = [key for key in keys if config.get(key) is None]
    if unset and len(unset) < len(keys) and f"{split}_cfg" in config:
        raise ValueError(
            f"{', '.join(keys)} must all be set or all be None, but {unset[0]} is None"
        )
    settings = dict(config.get(f"{split}_cfg") or {})
    kind, by_epoch = settings.pop("type", None), settings.pop("by_epoch", None)
    if kind and by_epoch is not None:
        raise TypeError("a loop with a type got an unexpected keyword argument 'by_epoch'")
    if by_epoch is not None:
        kind = "EpochBasedTrainLoop" if by_epoch else "IterBasedTrainLoop"
    kind = registry.LOOPS.get(kind) if isinstance(kind, str) else kind
    if kind:
        settings.pop("_scope_", None)
        given = (None, None, None) if split == "val" else (None, None)  # runner, loader, evaluator
        inspect.signature(kind).bind(*given, **settings)


class _Same:
    """Stands for a built dataset in settings that are about to be copied."""

    def __init__(self, dataset: object) -> None:
        self._dataset = dataset

    def __deepcopy__(self, memo: object) -> object:
        return self._dataset
