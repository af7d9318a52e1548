"""Keep the collectives inside a forward pass paired when one rank drops out of it.

Heads average their count of positives over the ranks, and SyncBN gathers statistics in every
layer. A vote before each of these would be safe but slow. So the common kinds are only written
down. After a fault every rank freezes its list, and those that are behind make up the difference
with zeros. All other collectives wait for a vote, also those that a later torch may add.

A collective on a GPU is only enqueued. The wait for it would come later, perhaps in a compiled op
that holds the GIL, and then the heartbeat could not hand in the list that a rank which has dropped
out needs to join in. So the wait is made here, at once, with the GIL released.
"""

from __future__ import annotations

import inspect
import re
import threading
import traceback
from typing import Any, Callable, NamedTuple, Sequence

import torch
import torch.distributed as dist

from mmguard.findings import SkipStep
from mmguard.old_torch.before_1_13 import is_capturing_a_graph
from mmguard.patches import Patches, Wrap
from mmguard.signals import is_in_a_handler

_VERBS = re.compile(r"_?(all_|(monitored_)?barrier|broadcast|gather|reduce|scatter)")


class CollectiveCall(NamedTuple):
    name: str
    shapes: Sequence[Sequence[int]]
    dtype: str
    device: str


class CollectiveLog:
    """Stands in front of ``torch.distributed``'s collectives.

    Args:
        device: This rank's, for the zeros.

    Attributes:
        entries: The collectives begun since the last vote.
        is_open: Whether this is the forward pass. If not, collectives pass untouched.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self.entries: list[CollectiveCall] = []
        self.is_open = False
        self.frozen = False
        self._device = device
        self._gate: Callable[[str], object] = lambda name: None
        self._lock = threading.Lock()
        self._thread: int | None = None
        names = collectives()
        self._wraps = [Wrap(dist, name, self._stand_in(name)) for name in names]

    def watch(self, patches: Patches, gate: Callable[[str], object]) -> None:
        """Watch this thread until ``patches`` closes. ``gate`` votes before a named collective."""
        self._gate, self._thread = gate, threading.get_ident()
        patches.add(*self._wraps)

    def freeze(self) -> list[CollectiveCall] | None:
        """Refuse further collectives until ``clear``. The first thread to do so gets the list."""
        with self._lock:
            was_frozen, self.frozen = self.frozen, True
            return None if was_frozen else list(self.entries)

    def clear(self) -> None:
        self.entries, self.frozen = [], False

    def catch_up(self, longest: Sequence[Sequence[Any]]) -> None:
        """Take part, with zeros, in the collectives that other ranks have begun."""
        for name, shapes, dtype, kind in longest[len(self.entries) :]:
            device = self._device if self._device and self._device.type == kind else kind
            zeros = [torch.zeros(s, dtype=getattr(torch, dtype), device=device) for s in shapes]
            if name == "all_gather":
                dist.all_gather(zeros, zeros[dist.get_rank()].clone())
            else:
                getattr(dist, name)(*zeros)

    def _stand_in(self, name: str) -> Callable[..., object]:
        read = _READERS.get(name)

        def collective(stock: Callable[..., object], *args: object, **kwargs: object) -> object:
            if not self.is_open or threading.get_ident() != self._thread:
                return stock(*args, **kwargs)
            try:
                tensors = read(*args, **kwargs) if read else []
            except (TypeError, AttributeError):  # arguments that this torch may know, or refuse
                tensors = []
            if not tensors:
                # Signal handlers do not run in step on all ranks.
                if not (is_in_a_handler() or _concerns_only_some_ranks(*args, *kwargs.values())):
                    self._gate(name)
                return stock(*args, **kwargs)
            self._note(name, tensors)
            result = stock(*args, **kwargs)
            if tensors[0].is_cuda and not is_capturing_a_graph():  # a capture forbids a wait
                torch.cuda.current_stream(tensors[0].device).synchronize()
            return result

        return collective

    def _note(self, name: str, tensors: list[torch.Tensor]) -> None:
        dtype, device = str(tensors[0].dtype).rpartition(".")[2], tensors[0].device.type
        with self._lock:
            if self.frozen:
                raise SkipStep
            self.entries.append(
                CollectiveCall(name, [tensor.shape for tensor in tensors], dtype, device)
            )


def collectives() -> list[str]:
    """Return the names of this torch's collectives. Sends and receives involve only two ranks."""
    functions = {name: item for name, item in vars(dist).items() if callable(item)}
    return [name for name, item in functions.items() if _VERBS.match(name) or _has_async_op(item)]


def _concerns_only_some_ranks(*arguments: object) -> bool:
    """The ranks outside a group may never come to a vote. They do for torch's own SyncBN."""
    is_outsider = any(item is dist.GroupMember.NON_GROUP_MEMBER for item in arguments)
    sizes = (item.size() for item in arguments if isinstance(item, dist.ProcessGroup))
    if not (is_outsider or any(size < dist.get_world_size() for size in sizes)):
        return False
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return "torch.nn.modules._functions" not in modules


def _has_async_op(function: Callable[..., object]) -> bool:
    return inspect.isfunction(function) and "async_op" in inspect.signature(function).parameters


# Each takes a collective's arguments, and returns its tensors if zeros can replace them.


def _all_reduce(
    tensor: torch.Tensor, op: object = None, *args: Any, **kwargs: Any
) -> list[torch.Tensor]:
    plain = (op is None or op == dist.ReduceOp.SUM) and not tensor.is_sparse
    return [tensor] if plain and _can_log(tensor, *args, **kwargs) else []


def _all_gather(
    tensor_list: list[torch.Tensor], tensor: torch.Tensor, *args: Any, **kwargs: Any
) -> list[torch.Tensor]:
    return list(tensor_list) if _can_log(tensor, *args, **kwargs) else []


def _into(
    output_tensor: torch.Tensor, input_tensor: torch.Tensor, *args: Any, **kwargs: Any
) -> list[torch.Tensor]:
    return [output_tensor, input_tensor] if _can_log(input_tensor, *args, **kwargs) else []


def _can_log(
    tensor: torch.Tensor, group: object = None, async_op: bool = False, *_: object, **__: object
) -> bool:
    """The current stream does not wait for an asynchronous collective."""
    return (group is None or group is dist.group.WORLD) and not (async_op and tensor.is_cuda)


_READERS: dict[str, Callable[..., list[torch.Tensor]]] = {
    "all_reduce": _all_reduce,
    "all_gather": _all_gather,
    "all_gather_single": _into,
    "all_gather_into_tensor": _into,
    "_all_gather_base": _into,
}
