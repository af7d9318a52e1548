"""Name what is not finite among losses, gradients, buffers and saved state.

These functions launch some kernels for each tensor. They run only after a cheap screen has failed,
or before a checkpoint is written.
"""

from __future__ import annotations

import functools
import linecache
import math
import re
import traceback
from typing import Any, Collection, Iterable, Iterator, Mapping, Sequence, Tuple

import numpy as np
import torch

from mmguard.boundary import ignoring_errors, is_device_error, is_from_signal
from mmguard.findings import (
    Action,
    Code,
    Facts,
    Finding,
    GuardError,
    advise,
    counted,
    listing,
    quote,
)
from mmguard.old_torch.before_1_9 import is_lazy

Named = Iterable[Tuple[str, torch.Tensor]]

# Above this, the square overflows float32: in Adam's second moment, and in the norm for clipping.
MAX_GRAD_NORM = math.sqrt(torch.finfo(torch.float32).max)

_MOST_ITEMS = 1000
BCE_RANGE = "A value that reached binary cross-entropy was NaN or outside [0, 1]."

# What stock code raises for numbers that it cannot take, and what that means.
_NUMERIC_ERRORS = {
    "all elements of input should be between 0 and 1": BCE_RANGE,
    "all elements of target should be between 0 and 1": BCE_RANGE,
    "matrix contains invalid numeric entries": "The Hungarian assigner's cost held NaN.",
    "cost matrix is infeasible": "The Hungarian assigner's cost was infinite.",
    "Predicted boxes or scores contain Inf/NaN": "The region proposals held NaN or infinity.",
    "returned nan values in its": "Anomaly detection found NaN in the backward pass.",
}


def nonfinite_names(tensors: Named) -> list[str]:
    """A finite sum cheaply clears most tensors. A sum can overflow, so the rest are checked."""
    floats = [
        (n, dense(t.detach())) for n, t in tensors if t.is_floating_point() and not is_lazy(t)
    ]
    sums = read_all([tensor.sum(dtype=torch.float32) for _, tensor in floats])
    suspects = [item for item, total in zip(floats, sums) if not math.isfinite(total)]
    verdicts = read_all([tensor.isfinite().all() for _, tensor in suspects])
    return [name for (name, _), is_finite in zip(suspects, verdicts) if not is_finite]


def check_error(error: BaseException) -> Finding | None:
    """Recognise an error that bad numbers cause. Any other error is a bug, and must show."""
    if isinstance(error, (RuntimeError, ValueError, FloatingPointError)):
        for message, meaning in _NUMERIC_ERRORS.items():
            if message in str(error):
                return forward_fault(f"{meaning} ({type(error).__name__}: {message})")
    if isinstance(error, AssertionError):
        origin = traceback.extract_tb(error.__traceback__)[-1]
        if re.search(r"\bis(finite|nan|inf)\(", _statement(origin)):
            return forward_fault(
                f"The model's own check failed at {origin.filename}:{origin.lineno}."
            )
    return _caused_by_nan(error) if isinstance(error, Exception) else None


def _caused_by_nan(error: Exception) -> Finding | None:
    """Blame any error on a NaN if the code that raised it was holding one.

    Inputs and constants may hold NaN on purpose. So a NaN counts only if it depends on the weights,
    or if it is in the function that raised a value error.
    """
    if isinstance(error, GuardError) or is_device_error(error) or is_from_signal(error):
        return None
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    held = [value for frame in frames for value in _numbers_in(frame.f_locals)]
    suspects = [value for value in held if getattr(value, "grad_fn", None) is not None]
    if frames and isinstance(error, (AssertionError, ValueError, FloatingPointError)):
        suspects += _numbers_in(frames[-1].f_locals, depth=1)
    with ignoring_errors():  # the device may be out of memory
        # Not -inf, which masks attention.
        if any(bool((~(value < math.inf)).any()) for value in suspects):
            origin = traceback.extract_tb(error.__traceback__)[-1]
            return forward_fault(
                f"The model held NaN or infinity when it raised {quote(error)}",
                f"That was at {origin.filename}:{origin.lineno}.",
            )
    return None


def _numbers_in(value: object, depth: int = 4) -> Iterator[torch.Tensor | np.ndarray]:
    """Return the tensors and arrays of floats in nested containers."""
    if isinstance(value, torch.Tensor):
        if value.is_floating_point() and value.layout is torch.strided and not is_lazy(value):
            yield value
    elif isinstance(value, np.ndarray):
        if value.dtype.kind == "f":
            yield value
    elif depth and isinstance(value, (Mapping, list, tuple)) and len(value) < _MOST_ITEMS:
        for _, item in _items(value):
            yield from _numbers_in(item, depth - 1)


def _statement(origin: traceback.FrameSummary) -> str:
    """Return a whole assert statement. Python 3.7 names only its last line."""
    last = origin.lineno or 0
    lines = [linecache.getline(origin.filename, last - back).strip() for back in range(5)]
    start = next((n for n, line in enumerate(lines) if re.match(r"(assert|raise)\b", line)), 0)
    return " ".join(reversed(lines[: start + 1]))


def forward_fault(*details: str) -> Finding:
    return Finding(Code.FORWARD_NUMERIC, Action.SKIP, "the batch", details)


def op_fault(messages: list[str]) -> Finding:
    return _skip(Code.OP_NONFINITE, " ".join(messages))


def check_loss(total: torch.Tensor, terms: Mapping[str, object]) -> Finding | None:
    if not nonfinite_names([("", total)]):
        return None
    values = {k: float(torch.as_tensor(v).detach().float().mean()) for k, v in terms.items()}
    bad = [name for name, value in values.items() if not math.isfinite(value)]
    found = listing((f"{name} is {values[name]}" for name in bad), 6)
    finite = listing(f"{name} is {value:.4g}" for name, value in values.items() if name not in bad)
    if not bad:
        found = f"The total loss is {float(total.detach().float().sum())}"
    return _skip(Code.LOSS_NONFINITE, f"{found}{'; ' if finite else ''}{finite}.", terms=bad)


def check_buffers(buffers: Named) -> Finding | None:
    bad = nonfinite_names(buffers)
    if not bad:
        return None
    detail = f"{counted(len(bad), 'buffer')} became NaN or infinite, first {bad[0]}."
    return _skip(Code.BUFFER_NONFINITE, detail, tensors=bad[:10])


def check_gradients(gradients: Named, loss_scale: float = 1.0) -> Finding | None:
    gradients = [(name, dense(gradient)) for name, gradient in gradients]
    bad = nonfinite_names(gradients)
    if bad:
        # Backward runs from the last layer to the first, so the last is nearest to the origin.
        detail = (
            f"The loss is finite, but NaN or infinity is in {len(bad)} of "
            f"{counted(len(gradients), 'gradient')}. Nearest to the loss: {bad[-1]}."
        )
        return _skip(Code.GRAD_NONFINITE, detail, tensors=bad[-10:])
    gradients = [(name, grad) for name, grad in gradients if grad.numel()]
    figures = read_all([_peak_and_relative_norm(grad) for _, grad in gradients])
    norms = {name: peak / loss_scale * norm for (name, _), (peak, norm) in zip(gradients, figures)}
    total = functools.reduce(math.hypot, norms.values(), 0.0)
    if total < MAX_GRAD_NORM:
        return None
    largest = max(norms, key=norms.__getitem__)
    detail = (
        f"The gradient norm is {total:.3g}, whose square overflows float32 in clipping and in "
        f"the optimizer. The largest is {largest}."
    )
    return _skip(Code.GRAD_NONFINITE, detail, tensors=[largest])


def check_moved_weights(weights: Named) -> Finding | None:
    bad = nonfinite_names(weights)
    if not bad:
        return None
    detail = (
        f"NaN or infinity got into {counted(len(bad), 'weight')} before the optimizer's update, "
        f"first {bad[0]}. The step has probably moved them by the gradient of an earlier backward "
        "pass, as SAM does."
    )
    return _skip(Code.GRAD_NONFINITE, detail, tensors=bad[:10])


def check_state(
    parts: Mapping[str, object], subject: str, fix: str, exempt: Collection[str]
) -> Finding | None:
    """Check nested containers of tensors, such as a checkpoint's, under the names of ``parts``.

    ``exempt`` names buffers that hold infinities on purpose. They match behind any prefix.
    """
    details = []
    endings = tuple(f".{name}" for name in exempt)
    for part, content in parts.items():
        tensors = [item for item in _walk(content, "") if not f".{item[0]}".endswith(endings)]
        if "optimizer" in part:  # its scalars may be placeholders, such as a running minimum
            tensors = [item for item in tensors if item[1].dim()]
        bad = nonfinite_names(tensors)
        if bad:
            details.append(
                f"NaN or infinity is in {len(bad)} of the {counted(len(tensors), 'tensor')} of "
                f"the {part}, first {bad[0]}."
            )
    if not details:
        return None
    return Finding(Code.STATE_NONFINITE, Action.STOP, subject, tuple(details), advise(fix))


def is_norm_statistic(name: str) -> bool:
    return name.rpartition(".")[2] in ("running_mean", "running_var")


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Return the stored values of a tensor that may be sparse, as an embedding's gradient is."""
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def _peak_and_relative_norm(tensor: torch.Tensor) -> torch.Tensor:
    """Their product is the norm, which itself may overflow."""
    sizes = tensor.detach().abs()
    sizes = sizes.to(torch.promote_types(sizes.dtype, torch.float32))
    peak = sizes.max().clamp(min=1e-30)
    return torch.stack([peak, (sizes / peak).norm()])


def read_all(values: list[torch.Tensor]) -> list[Any]:
    """Wait once for each device."""
    read: dict[int, Any] = {}
    for device in {value.device for value in values}:
        own = {index: value for index, value in enumerate(values) if value.device == device}
        read.update(zip(own, torch.stack(list(own.values())).tolist()))  # host sync
    return [read[index] for index in range(len(values))]


def _walk(content: object, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(content, torch.Tensor):
        yield path, content
    elif isinstance(content, (Mapping, list, tuple)):
        for key, value in _items(content):
            yield from _walk(value, f"{path}.{key}" if path else str(key))


def _items(container: Mapping[object, object] | Sequence[object]) -> list[tuple[object, object]]:
    return list(container.items() if isinstance(container, Mapping) else enumerate(container))


def _skip(code: Code, detail: str, **facts: Any) -> Finding:
    return Finding(code, Action.SKIP, "the batch", (detail,), facts=Facts(**facts))
