"""A live MMEngine run, as the core sees it."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Callable, Sequence

import torch
from torch.optim import Optimizer

from mmguard.advice import Setting
from mmguard.config.tree import type_name, walk
from mmguard.diagnosis.stock_code import is_from
from mmguard.distributed.ddp import unknown_wrapper
from mmguard.integrations.mmdet.integration import DetectorIntegration, scaler_of
from mmguard.integrations.mmengine.accumulation import is_mid_window, shorten_plan
from mmguard.integrations.mmengine.adapter import RunnerAdapter, bare_model, has_unknown_wrapper
from mmguard.rollback.snapshot import TrainState
from mmguard.training.guard import Guard

if TYPE_CHECKING:
    from mmengine.optim import OptimWrapper
    from mmengine.runner import Runner

# These keep the gradients elsewhere, or under a scale of their own.
_OPAQUE = re.compile("DeepSpeed|Apex|ColossalAI")


class MMEngineIntegration(RunnerAdapter, DetectorIntegration):
    """Several optimizers are checked and undone together, as one backward may fill them all.

    Attributes:
        wrappers: The optimizer wrappers of the present step.
        sees_gradients: Whether those keep the gradients in the parameters.
    """

    def __init__(self, runner: Runner, guard: Guard) -> None:
        self.wrappers: list[OptimWrapper] = []
        self.sees_gradients = True
        self._has_custom_wrapper = self._has_custom_train_step = False
        self._counts: list[int] = []
        self._whole_model = runner.model
        RunnerAdapter.__init__(self, runner, None, training=True)
        DetectorIntegration.__init__(self, guard, runner.cfg.get("model"))
        self.begin_step(runner.model.train_step)
        self.precision = _precision(self.wrappers[0])
        if runner.world_size > 1 or has_unknown_wrapper(runner):
            self.unsupported_reason = unknown_wrapper(runner.model)

    def begin_step(self, train_step: Callable[..., object]) -> None:
        """Look at the model and the optimizers again, as a hook may have replaced them."""
        if self._runner.model is not self._whole_model:
            self._whole_model, self.model = self._runner.model, bare_model(self._runner)
        whole = self._runner.optim_wrapper
        wrappers = list(getattr(whole, "optim_wrappers", {"": whole}).values())
        if wrappers != self.wrappers:
            self.wrappers = wrappers
            kinds = [base.__name__ for wrapper in wrappers for base in type(wrapper).__mro__]
            self.sees_gradients = not any(map(_OPAQUE.match, kinds))
            names = "update_params", "backward", "step"
            methods = [getattr(type(wrapper), name) for wrapper in wrappers for name in names]
            self._has_custom_wrapper = not all(is_from(method, "mmengine.") for method in methods)
        self._has_custom_train_step = not is_from(train_step, "mmengine.")
        self._counts = [getattr(wrapper, "_inner_count", 0) for wrapper in wrappers]

    def loader(self) -> object:
        return self._runner.train_dataloader

    def wrapper(self) -> torch.nn.Module:
        return self._runner.model

    def optimizers(self) -> list[Optimizer]:
        return [wrapper.optimizer for wrapper in self.wrappers]

    def train_state(self) -> TrainState:
        averages = [hook.ema_model for hook in self._runner.hooks if hasattr(hook, "ema_model")]
        scalers = [scaler.stock for scaler in map(scaler_of, self.wrappers) if scaler]
        return TrainState([self.model, *averages], self.optimizers(), scalers)

    def max_grad_norm(self) -> float | None:
        return (getattr(self.wrappers[0], "clip_grad_kwargs", None) or {}).get("max_norm")

    def last_step(self) -> int | None:
        return self._runner.max_iters

    def lr_setting(self) -> Setting | None:
        """A one-cycle schedule has a peak of its own, and ignores the optimizer's lr."""
        for path, node in walk(self._runner.cfg.get("param_scheduler"), "param_scheduler"):
            if isinstance(node.get("eta_max"), float) and "LR" in type_name(node):
                return Setting(f"{path}.eta_max", node["eta_max"])
        setting = super().lr_setting()
        name = next(iter(getattr(self._runner.optim_wrapper, "optim_wrappers", ())), None)
        if setting and name:
            return setting._replace(key=f"optim_wrapper.{name}.optimizer.lr")
        return setting

    def accumulating(self) -> list[Optimizer]:
        return self.visible([wrapper for wrapper in self.wrappers if is_mid_window(wrapper)])

    def visible(self, wrappers: Sequence[OptimWrapper]) -> list[Optimizer]:
        """Return their optimizers, if the guard can read the gradients."""
        return [wrapper.optimizer for wrapper in wrappers] if self.sees_gradients else []

    def has_custom_step(self) -> bool:
        return self.sees_gradients and (self._has_custom_train_step or self._has_custom_wrapper)

    def step_owners(self) -> Sequence[object]:
        return self.wrappers

    def undo_step(self, stepped: Sequence[Optimizer]) -> None:
        for wrapper, count in zip(self.wrappers, self._counts):
            if wrapper.optimizer not in stepped:
                wrapper._inner_count = count
            if getattr(wrapper, "_global_step", 0) < 0:
                wrapper._global_step = 0  # or the scheduler warns that it was stepped too early

    def finish_skipped_step(self, stepped: Sequence[Optimizer]) -> None:
        for wrapper in self.wrappers:
            if wrapper.optimizer not in stepped:
                shorten_plan(wrapper, several_ranks=self._runner.world_size > 1)


def _precision(wrapper: OptimWrapper) -> str | None:
    if not hasattr(wrapper, "loss_scaler"):
        return None
    precision = str(getattr(wrapper, "cast_dtype", None) or "float16").rpartition(".")[2]
    return None if precision == "float32" else precision
