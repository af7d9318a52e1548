"""Run a copy of a model as if this process were the only rank, and leave no trace in the run."""

from __future__ import annotations

import copy
import random
import re
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, Iterator, NamedTuple, NoReturn, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.nn.parallel.scatter_gather import scatter_kwargs
from torch.utils.hooks import RemovableHandle

from mmguard.diagnosis.adapter import ModelAdapter
from mmguard.diagnosis.compiled import run_eagerly
from mmguard.diagnosis.copies import Copier, LiveStateUsed, class_data
from mmguard.patches import Patches
from mmguard.signals import is_in_a_handler
from mmguard.threads import in_this_thread

_Adapter = TypeVar("_Adapter", bound=ModelAdapter)

# On one rank these leave their tensors as they are.
_IDLE = ("all_reduce", "barrier", "broadcast", "broadcast_object_list", "reduce")
_OF_A_GROUP = re.compile(r"_?(all(reduce|gather|toall)|barrier|broadcast|gather|reduce|scatter)")


class Sandboxes:
    """``entered`` counts them, so that their peak of memory is not taken for the run's."""

    entered = 0


class CollectiveCalled(BaseException):
    """The model called a collective that has no stand-in. No other rank is there to answer."""


class CopyError(RuntimeError):
    """The step cannot run on a copy, as it needs something that only the live run has."""


class RandomState(NamedTuple):
    """Reading it takes microseconds, and does not wait for the device.

    Its methods take the model's device, which need not be torch's current one.
    """

    python: tuple[object, ...]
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


def _gpu(device: torch.device | None) -> torch.device | str:
    return device if device is not None and device.type == "cuda" else "cuda"


@contextmanager
def sandbox(adapter: _Adapter, random_state: RandomState | None) -> Iterator[_Adapter]:
    """Yield an adapter for a copy of the model, whose tensors are freed afterwards.

    The live model is never changed, so a save at any moment holds its weights. The random state is
    as before afterwards, and no other rank is contacted. If the copy needs a part of the live run,
    this raises ``CopyError``.
    """
    Sandboxes.entered += 1
    with ExitStack() as stack:
        copier, patches = Copier(), stack.enter_context(Patches())
        stack.callback(_free, copier)
        # This comes first, because the copy may include a random generator.
        stack.enter_context(replaying(random_state, adapter.device))
        try:
            twin = _twin_of(adapter, copier)
            stack.enter_context(_own_class_data(adapter.model, copier))
            stack.enter_context(_refusing_calls(adapter.model))
            _without_ranks(patches)
            run_eagerly(patches)
            stack.enter_context(twin.isolated())
            yield twin
        except CollectiveCalled as call:
            raise RuntimeError(f"the model calls {call}, which needs the other ranks") from None
        except LiveStateUsed as use:
            raise CopyError(f"the step cannot run on a copy of the model: {use}") from None


@contextmanager
def replaying(state: RandomState | None, device: torch.device) -> Iterator[None]:
    """Use the random ``state``, or a fixed seed if it is None. Restore the old state after."""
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


def in_sandbox(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Limit a wrapper for ``Patches.wrap``: other threads and signal handlers get the original."""

    def choose(stock: Callable[..., object], *args: object, **kwargs: object) -> object:
        if is_in_a_handler(read_locals=True):
            return stock(*args, **kwargs)
        return wrapper(stock, *args, **kwargs)

    return in_this_thread(choose, with_autograd=True)


def _without_ranks(patches: Patches) -> None:
    if not (dist.is_available() and dist.is_initialized()):
        return
    answers = {"is_initialized": False, "get_world_size": 1, "get_rank": 0, **dict.fromkeys(_IDLE)}
    for name, answer in answers.items():
        patches.wrap(dist, name, in_sandbox(lambda *_, answer=answer, **__: answer))
    patches.wrap(dist, "all_gather", in_sandbox(_gather_own))
    # What was imported by name, or has no stand-in, ends up in a method of the group.
    for group in (dist.ProcessGroup, *dist.ProcessGroup.__subclasses__()):
        for name in list(filter(_OF_A_GROUP.match, vars(group))):
            patches.wrap(group, name, in_sandbox(partial(_refuse, name)))


def _twin_of(adapter: _Adapter, copier: Copier) -> _Adapter:
    """Copy all that the adapter can call: the model, its wrappers, and a ``loss_fn``."""
    twin = copy.copy(adapter)
    vars(twin).update(
        {name: copier(part) for name, part in vars(adapter).items() if callable(part)}
    )
    for module in copier.modules:
        if isinstance(module, (DataParallel, DistributedDataParallel)):
            vars(module)["forward"] = partial(_forward_alone, module)
    return twin


def _forward_alone(
    wrapper: DataParallel[torch.nn.Module] | DistributedDataParallel,
    *args: object,
    **kwargs: object,
) -> object:
    if wrapper.device_ids:  # it would move the inputs there
        (args, *_), (kwargs, *_) = scatter_kwargs(args, kwargs, wrapper.device_ids[:1])
    return wrapper.module(*args, **kwargs)


@contextmanager
def _own_class_data(model: torch.nn.Module, copier: Copier) -> Iterator[None]:
    """A copy has the same class, so the class attributes are replaced by copies for the time."""
    held = [item for kind in set(map(type, model.modules())) for item in class_data(kind)]
    try:
        for kind, name, value in held:
            setattr(kind, name, copier(value))
        yield
    finally:
        for kind, name, value in held:
            setattr(kind, name, value)


def _refusing_calls(model: torch.nn.Module) -> RemovableHandle:
    """A copy may still reach the live model, for example as an attribute of a Python module."""
    live = set(map(id, model.modules()))

    @in_sandbox
    def refuse(stock: object, module: torch.nn.Module) -> None:
        raise LiveStateUsed(f"it calls the live {type(module).__name__}")

    def hook(module: torch.nn.Module, inputs: object) -> None:
        if id(module) in live:
            refuse(lambda module: None, module)

    return register_module_forward_pre_hook(hook)


def _free(copier: Copier) -> None:
    """A copy has reference cycles, so its memory would stay until the next garbage collection."""
    for _, tensor in copier.tensors:
        if tensor.is_leaf and tensor.layout is torch.strided and not tensor.is_quantized:
            tensor.grad, tensor.data = None, tensor.data.new_empty(0)


def _refuse(name: str, *_: object, **__: object) -> NoReturn:
    raise CollectiveCalled(name)


def _gather_own(
    stock: object, tensor_list: list[torch.Tensor], tensor: torch.Tensor, *_: object, **__: object
) -> None:
    for slot in tensor_list:
        slot.copy_(tensor.detach())
