"""``MergedGroupsConstructor``. Importing this registers it."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from mmengine.optim import DefaultOptimWrapperConstructor
from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS

from mmguard.findings import GuardError


@OPTIM_WRAPPER_CONSTRUCTORS.register_module(force=True)
class MergedGroupsConstructor(DefaultOptimWrapperConstructor):
    """The default constructor, but parameters with equal settings share one group."""

    __module__ = "mmguard"

    def add_params(self, params: list[Any], module: Any, prefix: str = "", **more: Any) -> None:
        super().add_params(params, module, prefix, **more)
        # Stock calls this for each module. Torch refuses a shared parameter only in two groups.
        if not prefix and len({group["params"][0] for group in params}) == len(params):
            params[:] = _merged(params, self.optimizer_cfg)

    def __call__(self, model: Any) -> Any:
        wrapper = super().__call__(model)
        wrapper.optimizer.load_state_dict = partial(_load_state, wrapper.optimizer)
        return wrapper


def _merged(groups: list[dict[str, Any]], defaults: dict[str, Any]) -> list[dict[str, Any]]:
    """Each new group lists the places of its old ones in ``merged_from``."""
    kinds: list[tuple[object, dict[str, Any]]] = []
    for place, group in enumerate(groups):
        settings = {**defaults, **group, "params": None}
        target = next((target for kind, target in kinds if kind == settings), None)
        if target is None:
            target = dict(group, params=[], merged_from=[])
            kinds.append((settings, target))
        target["params"] += group["params"]
        target["merged_from"].append(place)
    return [target for _, target in kinds]


def _load_state(optimizer: Any, state: dict[str, Any]) -> None:
    """Torch compares only the groups' sizes, so it could give a parameter another one's state."""
    saved, own = (
        [group.get("merged_from", [place]) for place, group in enumerate(groups)]
        for groups in (state["param_groups"], optimizer.param_groups)
    )
    if saved != own:
        raise GuardError(
            f"The checkpoint's {len(saved)} parameter groups are not the {len(own)} that "
            "MergedGroupsConstructor has made. Resume with the constructor and the paramwise_cfg "
            "that it was saved with. Or keep only its weights: put it in load_from, without resume."
        )
    type(optimizer).load_state_dict(optimizer, state)


def idle_optimizer(model: torch.nn.Module, settings: dict[str, Any], merges: bool) -> Any:
    """Return one with this model's groups, but with one number in place of each parameter."""
    kind = MergedGroupsConstructor if merges else DefaultOptimWrapperConstructor
    on_cpu = {k: v for k, v in settings["optimizer"].items() if k not in ("fused", "capturable")}
    optimizer = kind(dict(optimizer=on_cpu), settings["paramwise_cfg"])(model).optimizer
    for group in optimizer.param_groups:
        group["params"] = [torch.ones(1) for _ in group["params"]]
        for value in group["params"]:
            value.grad = torch.ones(1)
    return optimizer
