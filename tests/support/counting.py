"""A stand-in for a GPU's clock: how many kernels some code launches, and how often it waits."""

from collections import Counter
from contextlib import ExitStack
from functools import partial

import torch

try:
    from torch.utils._python_dispatch import TorchDispatchMode
except ImportError:

    class TorchDispatchMode:
        def __enter__(self):
            import pytest

            pytest.skip("counting kernels needs the dispatch modes of a later torch")

        def __exit__(self, *error):
            pass


from mmguard.patches import Patches

# The host needs a value, or a shape that depends on values.
_WAITS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim"}
_ALLOCATES = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class Count:
    """Counts by name, while entered. Views and bare allocations launch nothing.

    ``queued`` is the number of operations since the last read. ``waited_for`` has that number for
    each ``tolist`` and ``cpu``.
    """

    def __init__(self):
        self.operations, self.reads = Counter(), Counter()
        self.queued, self.waited_for = 0, []

    @property
    def totals(self):
        return sum(self.operations.values()), sum(self.reads.values())

    def __enter__(self):
        self._modes = ExitStack()
        self._modes.enter_context(_Operations(self))
        patches = self._modes.enter_context(Patches())
        for name in ("tolist", "cpu"):  # on a CPU, these dispatch nothing
            patches.wrap(torch.Tensor, name, partial(self._read, name))
        return self

    def __exit__(self, *error):
        self._modes.close()

    def _read(self, name, stock, *args, **kwargs):
        self.reads[name] += 1
        self.waited_for.append(self.queued)
        self.queued = 0
        return stock(*args, **kwargs)


class _Operations(TorchDispatchMode):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        space, _, name = func._schema.name.partition("::")
        returns = func._schema.returns
        is_view = any(r.alias_info is not None and not r.alias_info.is_write for r in returns)
        masks = name == "index" and any(i is not None and i.dtype == torch.bool for i in args[1])
        if not (is_view or name in _ALLOCATES or name == "_unsafe_view" or space == "profiler"):
            self.count.operations[name] += 1
            self.count.queued += 1
        if name in _WAITS or masks:
            self.count.reads[name] += 1
            self.count.queued = 0
        return func(*args, **kwargs or {})
