"""Keep the collectives inside a forward pass paired when one rank drops out of it.

Heads average their count of positives over the ranks, and SyncBN gathers statistics in every
layer. A vote before each of these would be safe but slow. So the common kinds are only written
down. After a fault every rank freezes its list, and those that are behind make up the difference
with zeros. All other collectives wait for a vote.
"""

from __future__ import annotations

import threading
from typing import Any, Callable, NamedTuple, Sequence

import torch
import torch.distributed as dist

from mmguard.findings import SkipStep
from mmguard.patches import Patches, Wrap

_GATED = (
    "_broadcast_coalesced",  # DistributedDataParallel's broadcast of buffers
    "all_gather_object",
    "all_to_all",
    "all_to_all_single",
    "barrier",
    "broadcast",
    "broadcast_object_list",
    "gather",
    "gather_object",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_tensor",
    "scatter",
    "scatter_object_list",
)


class CollectiveCall(NamedTuple):
    name: str
    shapes: Sequence[Sequence[int]]
    dtype: str
    device: str


class CollectiveLog:
    """Stands in front of ``torch.distributed``'s collectives.

    Attributes:
        entries: The collectives begun since the last vote.
        is_open: Whether this is the forward pass. If not, collectives pass untouched.
    """

    def __init__(self) -> None:
        self.entries: list[CollectiveCall] = []
        self.is_open = False
        self.frozen = False
        self._gate: Callable[[str], None] = lambda name: None
        self._lock = threading.Lock()
        names = [name for name in (*_READERS, *_GATED) if hasattr(dist, name)]
        self._wraps = [Wrap(dist, name, self._stand_in(name)) for name in names]

    def watch(self, patches: Patches, gate: Callable[[str], None]) -> None:
        """Begin, until ``patches`` closes. ``gate`` votes before the collective of that name."""
        self._gate = gate
        patches.add(*self._wraps)

    def freeze(self) -> list[CollectiveCall]:
        """Refuse further collectives until ``clear``. Any thread may call this."""
        with self._lock:
            self.frozen = True
            return list(self.entries)

    def clear(self) -> None:
        self.entries, self.frozen = [], False

    def catch_up(self, longest: Sequence[Sequence[Any]]) -> None:
        """Take part, with zeros, in the collectives that other ranks have begun."""
        for name, shapes, dtype, device in longest[len(self.entries) :]:
            zeros = [torch.zeros(s, dtype=getattr(torch, dtype), device=device) for s in shapes]
            if name == "all_gather":
                dist.all_gather(zeros, zeros[dist.get_rank()].clone())
            else:
                getattr(dist, name)(*zeros)

    def _stand_in(self, name: str) -> Callable[..., Any]:
        read = _READERS.get(name)

        def collective(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self.is_open:
                tensors = read and read(*args, **kwargs)
                if tensors:
                    self._note(name, tensors)
                else:
                    self._gate(name)
            return stock(*args, **kwargs)

        return collective

    def _note(self, name: str, tensors: list[torch.Tensor]) -> None:
        dtype, device = str(tensors[0].dtype).rpartition(".")[2], tensors[0].device.type
        with self._lock:
            if self.frozen:
                raise SkipStep
            self.entries.append(
                CollectiveCall(name, [tensor.shape for tensor in tensors], dtype, device)
            )


# Each takes a collective's arguments, and gives its tensors if zeros can stand in for them.


def _all_reduce(tensor: Any, op: Any = None, group: Any = None, *_: Any, **__: Any) -> Any:
    plain = (op is None or op == dist.ReduceOp.SUM) and not tensor.is_sparse
    return plain and _is_world(group) and [tensor]


def _all_gather(tensor_list: Any, tensor: Any, group: Any = None, *_: Any, **__: Any) -> Any:
    return _is_world(group) and list(tensor_list)


def _into(output_tensor: Any, input_tensor: Any, group: Any = None, *_: Any, **__: Any) -> Any:
    return _is_world(group) and [output_tensor, input_tensor]


def _is_world(group: Any) -> bool:
    return group is None or group is dist.group.WORLD


_READERS: dict[str, Callable[..., Any]] = {
    "all_reduce": _all_reduce,
    "all_gather": _all_gather,
    "all_gather_into_tensor": _into,
    "_all_gather_base": _into,
}
