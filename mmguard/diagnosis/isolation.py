"""Run a model as if this process were the only rank, and leave no trace in it."""

from __future__ import annotations

import random
import re
from collections import OrderedDict
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Iterator, NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as dist

from mmguard.diagnosis.adapter import ModelAdapter
from mmguard.diagnosis.compiled import run_eagerly
from mmguard.patches import Patches

# On one rank these leave their tensors as they are.
_IDLE = ("all_reduce", "barrier", "broadcast", "broadcast_object_list", "reduce")
_OF_A_GROUP = re.compile(r"_?(all(reduce|gather|toall)|barrier|broadcast|gather|reduce|scatter)")


class Sandboxes:
    """``entered`` counts them, for whoever must tell their memory from the run's."""

    entered = 0


class CollectiveCalled(BaseException):
    """The model went past ``without_ranks``. The other ranks are not there to answer."""


class RandomState(NamedTuple):
    """Reading it takes microseconds, and does not wait for the device.

    Its methods take the model's device, which need not be torch's current one.
    """

    python: Any
    numpy: Any
    cpu: torch.Tensor
    gpu: torch.Tensor | None

    @classmethod
    def read(cls, device: torch.device | None = None) -> RandomState:
        gpu = torch.cuda.get_rng_state(_gpu(device)) if torch.cuda.is_initialized() else None
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state(), gpu)

    def restore(self, device: torch.device | None = None) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        if self.gpu is not None and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(self.gpu, _gpu(device))


def _gpu(device: torch.device | None) -> Any:
    return device if device is not None and device.type == "cuda" else "cuda"


@contextmanager
def sandbox(adapter: ModelAdapter, random_state: RandomState | None) -> Iterator[Any]:
    """Model, gradients and random state are as before afterwards, and no rank hears of it."""
    Sandboxes.entered += 1
    with ExitStack() as stack:
        patches = stack.enter_context(Patches())
        without_ranks(patches)
        run_eagerly(patches)
        stack.enter_context(adapter.isolated())
        stack.enter_context(replaying(random_state, adapter.device))
        stack.enter_context(on_copies(adapter.model))
        try:
            yield adapter
        except CollectiveCalled as call:
            raise RuntimeError(f"the model calls {call}, which needs the other ranks") from None


@contextmanager
def replaying(state: RandomState | None, device: torch.device) -> Iterator[None]:
    """Draw from ``state``, or from a fixed other one, and then go on as before."""
    outer = RandomState.read(device)
    try:
        if state is None:
            random.seed(1)
            np.random.seed(1)
            torch.default_generator.manual_seed(1)
            if outer.gpu is not None:
                with torch.cuda.device(_gpu(device)):
                    torch.cuda.manual_seed(1)
        else:
            state.restore(device)
        yield
    finally:
        outer.restore(device)


@contextmanager
def on_copies(model: torch.nn.Module) -> Iterator[None]:
    """Let every module hold copies of its tensors and containers.

    Gradients then go to the copies, and DistributedDataParallel, whose hooks are on the originals,
    sees nothing. A deep copy would fail on many models, and miss closures that hold the model.
    """
    copies: dict[int, Any] = {}
    originals = [(vars(module), dict(vars(module))) for module in model.modules()]
    scripted = [  # these keep their tensors outside Python
        (module, name, tensor)
        for module in model.modules()
        if isinstance(module, torch.jit.ScriptModule)
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
    ]
    try:
        for slots, saved in originals:
            slots.update({name: _copy(value, copies) for name, value in saved.items()})
        for module, name, tensor in scripted:
            setattr(module, name, _copy(tensor, copies))
        yield
    finally:
        for module, name, tensor in scripted:
            setattr(module, name, tensor)
        for slots, saved in originals:
            slots.clear()
            slots.update(saved)


def without_ranks(patches: Patches) -> None:
    if not (dist.is_available() and dist.is_initialized()):
        return
    answers = {"is_initialized": False, "get_world_size": 1, "get_rank": 0, **dict.fromkeys(_IDLE)}
    for name, answer in answers.items():
        patches.set(dist, name, lambda *_, answer=answer, **__: answer)
    patches.set(dist, "all_gather", _gather_own)
    # What was imported by name, or has no stand-in, ends up in a method of the group.
    for group in (dist.ProcessGroup, *dist.ProcessGroup.__subclasses__()):
        for name in list(filter(_OF_A_GROUP.match, vars(group))):
            patches.set(group, name, partial(_refuse, name))


def _refuse(name: str, *_: Any, **__: Any) -> NoReturn:
    raise CollectiveCalled(name)


def _gather_own(tensor_list: list[torch.Tensor], tensor: torch.Tensor, *_: Any, **__: Any) -> None:
    for slot in tensor_list:
        slot.copy_(tensor.detach())


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, torch.Tensor):
        copy: Any = value.detach().clone()
        if isinstance(value, torch.nn.Parameter):
            copy = torch.nn.Parameter(copy, value.requires_grad)
            for hook in (value._backward_hooks or {}).values() if value.requires_grad else ():
                copy.register_hook(hook)
    elif type(value) in (dict, OrderedDict):
        copy = copies[id(value)] = type(value)()
        copy.update((key, _copy(item, copies)) for key, item in value.items())
    elif type(value) is list:
        copy = copies[id(value)] = []
        copy.extend(_copy(item, copies) for item in value)
    else:
        return value
    return copies.setdefault(id(value), copy)
