"""Describe running out of memory, coming close to it, and the errors that hide it."""

from __future__ import annotations

import re
import traceback
from typing import NamedTuple, Sequence

from mmguard.advice import Advice
from mmguard.findings import Action, Code, Facts, Finding, advise, counted
from mmguard.targets.samples import Sample

TIGHT = 0.9  # of the capacity

_OUT = re.compile(
    r"(CUDA|HIP|NPU|MPS backend) out of memory|DefaultCPUAllocator: (can't|not enough)"
)
# What libraries that allocate past torch raise instead.
_DISGUISES = re.compile(
    r"CUDA error: out of memory|cudaErrorMemoryAllocation|cuda execution failed with error 2\b"
    r"|CUBLAS_STATUS_(ALLOC_FAILED|NOT_INITIALIZED)|CUSOLVER_STATUS_INTERNAL_ERROR"
    r"|CUDNN_STATUS_(ALLOC_FAILED|NOT_INITIALIZED|INTERNAL_ERROR|EXECUTION_FAILED)"
    r"|[Uu]nable to find (a valid cuDNN algorithm|an engine)|std::bad_alloc"
    r"|invalid shape dimension -\d+|tensor with negative dimension"
)
# These have commoner causes, unless the model is sparse or the memory is nearly full.
_WEAK_DISGUISES = re.compile(
    r"out of bounds|\[index-range\]|illegal memory access|device-side assert"
)


class Memory(NamedTuple):
    """In bytes. ``capacity`` is what this process can have, beside the others on the device."""

    device: str
    in_use: int
    peak: int
    capacity: int
    total: int

    @property
    def is_tight(self) -> bool:
        return self.peak >= TIGHT * self.capacity

    def __str__(self) -> str:
        text = f"On {self.device}, {_gib(self.in_use)} are in use, with a peak of {_gib(self.peak)}"
        if self.capacity < 0.9 * self.total:
            return (
                f"{text}. Of its {_gib(self.total)}, this process can have {_gib(self.capacity)}."
            )
        return f"{text}, of {_gib(self.total)}."


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise an allocation that was refused cleanly, so that the run can go on."""
    if isinstance(error, MemoryError):
        return "bad_alloc" not in str(error)
    return isinstance(error, RuntimeError) and bool(_OUT.search(str(error)))


def out_of_memory(
    error: BaseException,
    stage: str,
    samples: Sequence[Sample],
    memory: Memory | None,
    advice: Advice,
) -> Finding:
    frames = traceback.extract_tb(error.__traceback__)
    origin = next((f for f in reversed(frames) if not _is_plumbing(f.filename)), frames[-1])
    asked = re.search(r"[Tt]ried to allocate ([\d.]+) (\w+)", str(error))
    amount = "Memory"
    if asked:
        amount = _gib(float(asked[1])) if asked[2] == "bytes" else f"{asked[1]} {asked[2]}"
    details = [
        f"{amount} could not be allocated in {stage}, at {origin.filename}:{origin.lineno}, "
        f"in {origin.name}.",
        *([str(memory)] if memory else []),
        *map(_describe, samples),
    ]
    fix = (
        "If it keeps happening, lower the batch size (accumulate gradients to make up for it) or "
        f"the image scale, or {advice.save_memory}."
    )
    if any("assigner" in frame.filename for frame in frames):
        fix = "The assigner needs memory for every pair of box and anchor. "
        fix += advice.save_assigner_memory
    facts = Facts(stage=stage, memory=memory and memory._asdict())
    return Finding(
        Code.OUT_OF_MEMORY, Action.SKIP, "the batch", tuple(details), advise(fix), facts=facts
    )


def memory_hint(error: BaseException, memory: Memory | None, sparse: bool) -> tuple[str, ...]:
    """Return the figures and a hint, if an error that ends the run may be for lack of memory."""
    text, figures = str(error), (str(memory),) if memory else ()
    advice = "Try a smaller batch size or input, and see that nothing else uses the device."
    if is_out_of_memory(error):
        return (*figures, f"Memory ran out where nothing can be skipped. {advice}")
    suspect = sparse or bool(memory and memory.is_tight)
    if _DISGUISES.search(text) or (suspect and _WEAK_DISGUISES.search(text)):
        return (*figures, f"A lack of memory can also cause this error. {advice}")
    return ()


def tight(memory: Memory) -> Finding:
    return Finding(
        Code.MEMORY_TIGHT,
        Action.NONE,
        f"the peak is {memory.peak / memory.capacity:.0%} of the available memory",
        (str(memory),),
        advise(
            "A larger or more crowded image may not fit. A smaller batch size would leave room."
        ),
        facts=Facts(memory=memory._asdict()),
    )


def _describe(sample: Sample) -> str:
    sizes = [f"{i.shape[-1]} x {i.shape[-2]} pixels" for i in sample.images if i.dim() > 1]
    sizes += [counted(len(cloud), "point") for cloud in sample.clouds]
    boxes = counted(max(map(len, sample.instances), default=0), "box", "boxes")
    return f"{sample.name}: {', '.join([*sizes, boxes])}."


def _is_plumbing(path: str) -> bool:
    return bool(re.search(r"[/\\](torch|mmguard[/\\]diagnosis)[/\\]", path))


def _gib(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"
