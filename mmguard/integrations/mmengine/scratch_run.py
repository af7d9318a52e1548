"""Build MMEngine's own runner for a config, around a model and datasets that already exist."""

from __future__ import annotations

import inspect
import os
import re
from contextlib import suppress
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import Any, Callable, Mapping

import torch
from mmengine.config import Config
from mmengine.evaluator import Evaluator
from mmengine.hooks import Hook
from mmengine.logging import MMLogger
from mmengine.optim import OptimWrapperDict
from mmengine.runner import Runner
from mmengine.runner import runner as runner_module

from mmguard.config.tree import plain, type_name, walk
from mmguard.diagnosis.stock_code import is_users_own
from mmguard.integrations.mmdet.framework import ScratchRun, Skipped
from mmguard.patches import Patches


def scratch_run(
    settings: Mapping[str, Any],
    model: torch.nn.Module,
    datasets: Mapping[str, object],
    patches: Patches,
) -> ScratchRun:
    if type_name({"type": settings.get("runner_type")}) not in ("", "Runner"):
        raise Skipped("it has a runner of another type")
    patches.set(runner_module, "set_multi_processing", lambda **_: None)
    patches.set(Config, "pretty_text", "")  # which takes seconds
    patches.set(Runner, "build_model", lambda *_: model).set(Runner, "wrap_model", lambda *_: model)
    patches.set(Runner, "build_logger", lambda *_, **__: MMLogger.get_current_instance())
    patches.set(Runner, "build_evaluator", lambda *_: Evaluator([]))  # other checks run it
    for done in ("_init_model_weights", "_log_env", "dump_config"):
        patches.set(Runner, done, lambda *_: None)
    runner = Runner.from_cfg(Config(_on_a_cpu(settings, datasets)))
    for split, dataset in datasets.items():
        if getattr(runner, f"_{split}_dataloader"):
            getattr(runner, f"_{split}_dataloader")["dataset"] = _Same(dataset)
    if runner._train_loop is None:
        raise Skipped("the config does not train")
    loader, _ = runner.train_dataloader, runner.val_loop  # these properties build the loops
    if hasattr(runner.train_loop, "dataloader_iterator"):  # or it draws all the resumed batches
        patches.wrap(runner.train_loop, "run", partial(_from_the_start, runner.train_loop))
    if not any(map(is_users_own, (runner.train_loop, runner.val_loop))):
        _try_signatures(runner.hooks, "train|run|save|val" if runner.val_loop else "train|run|save")
    wrapper = runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    wrappers = wrapper.values() if isinstance(wrapper, OptimWrapperDict) else [wrapper]
    return ScratchRun(runner.train, loader, runner.hooks, [item.optimizer for item in wrappers])


def _try_signatures(hooks: list[Hook], stages: str) -> None:
    """A few steps reach few of a hook's methods. Make the calls that fail before they enter one."""
    for hook, name in product(hooks, vars(Hook)):
        if re.match(f"(before|after)_({stages})", name):
            keywords = dict.fromkeys(list(inspect.signature(getattr(Hook, name)).parameters)[2:])
            with suppress(TypeError):
                inspect.signature(getattr(hook, name), follow_wrapped=False).bind(None, **keywords)
                continue
            Runner.call_hook(SimpleNamespace(_hooks=[hook]), name, **keywords)


def _from_the_start(loop: Any, run: Callable[[], object]) -> object:
    loop._iter = 0
    return run()


def _on_a_cpu(settings: Mapping[str, Any], datasets: Mapping[str, object]) -> dict[str, Any]:
    config = plain(dict(settings))
    config.setdefault("train_cfg", dict(by_epoch=True, max_epochs=1))
    for split in ("val", "test"):
        config.setdefault(f"{split}_cfg", {} if config.get(f"{split}_dataloader") else None)
    if config.get("val_dataloader") and "val" not in datasets:  # another check says why
        config.update(val_dataloader=None, val_cfg=None, val_evaluator=None)
    for _, node in walk(config.get("optim_wrapper")):
        node.pop("accumulative_counts", None)
        if type_name(node) == "AmpOptimWrapper":  # which insists on a GPU
            for key in ("type", "loss_scale", "dtype", "use_fsdp"):
                node.pop(key, None)
    config.update(launcher="none", compile=None, env_cfg={})
    config.update(randomness=dict(seed=0), experiment_name=os.path.basename(config["work_dir"]))
    config.update(visualizer=dict(type="Visualizer"))  # it has no backend
    return config


class _Same:
    """Stands for a built dataset in settings that are about to be copied."""

    def __init__(self, dataset: object) -> None:
        self._dataset = dataset

    def __deepcopy__(self, memo: object) -> object:
        return self._dataset
