"""Read how much memory is in use, and free what a failed step held."""

from __future__ import annotations

import gc
import re
from pathlib import Path

import torch

from mmguard.boundary import is_from_signal
from mmguard.diagnosis.isolation import Sandboxes
from mmguard.diagnosis.stock_code import SPARSE_KERNELS, has_layers_from
from mmguard.findings import Finding
from mmguard.training.oom import Memory, memory_hint, tight


class MemoryMonitor:
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._gpu = next((p.device for p in model.parameters() if p.is_cuda), None)
        self._record = 0
        self._sandboxes = Sandboxes.entered
        self._warned = False

    def read(self) -> Memory | None:
        try:
            return _read_host() if self._gpu is None else _read_gpu(self._gpu)
        except (OSError, KeyError, RuntimeError) as error:
            if is_from_signal(error):
                raise
            return None

    def check_peak(self) -> Finding | None:
        """Warn, once, of a peak close to the GPU's capacity. Call it between forward and backward.

        cuDNN's benchmark mode tries workspaces as large as the free memory, so with it the peak
        says nothing, and the present use, which is near the true peak, stands in.
        """
        if self._gpu is None or self._warned:
            return None
        try:
            stats = torch.cuda.memory_stats_as_nested_dict(self._gpu)["allocated_bytes"]["all"]
        except (KeyError, RuntimeError) as error:  # an allocator that keeps no figures
            if is_from_signal(error):
                raise
            return None
        peak = stats["current" if torch.backends.cudnn.benchmark else "peak"]
        follows_a_trial, self._sandboxes = self._sandboxes != Sandboxes.entered, Sandboxes.entered
        if peak <= self._record:
            return None
        self._record = peak
        if follows_a_trial:  # which holds copies of the weights
            return None
        memory = self.read()
        memory = memory and memory._replace(peak=peak)
        if memory is None or not memory.is_tight:
            return None
        self._warned = True
        return tight(memory)

    def hint(self, error: BaseException) -> tuple[str, ...]:
        sparse = has_layers_from(self._model, SPARSE_KERNELS)
        return memory_hint(error, self.read(), sparse)

    def release(self) -> None:
        """Call this once the error, whose traceback holds the step's tensors, is gone."""
        self._warned = True
        gc.collect()
        if self._gpu is not None:
            torch.cuda.empty_cache()


def _read_gpu(device: torch.device) -> Memory:
    try:
        free, total = torch.cuda.mem_get_info(device)
        capacity = torch.cuda.memory_reserved(device) + free
    except (AttributeError, RuntimeError):  # an old torch, or a context that an assert has ruined
        capacity = total = torch.cuda.get_device_properties(device).total_memory
    in_use, peak = torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
    return Memory(str(device), in_use, peak, capacity, total)


def _read_host() -> Memory:
    text = Path("/proc/self/status").read_text() + Path("/proc/meminfo").read_text()
    sizes = {key: int(size) * 1024 for key, size in re.findall(r"(\w+):\s+(\d+) kB", text)}
    in_use, total = sizes["VmRSS"], sizes["MemTotal"]
    peak = sizes.get("VmHWM", in_use)
    return Memory("the host", in_use, peak, min(in_use + sizes["MemAvailable"], total), total)
