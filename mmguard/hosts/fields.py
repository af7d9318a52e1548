"""Read and cut the fields of a sample or a step, whatever holds them."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np
import torch

from mmguard.checks.boxes import BoxFormat

_FORMAT_BY_COLUMNS = {4: BoxFormat.XYXY, 5: BoxFormat.ROTATED, 8: BoxFormat.QUAD}
_BOX_TYPES = {"HorizontalBoxes", "RotatedBoxes", "QuadriBoxes"}


def box_format(boxes: Any, array: np.ndarray) -> BoxFormat:
    if hasattr(boxes, "tensor") and not any(c.__name__ in _BOX_TYPES for c in type(boxes).__mro__):
        return BoxFormat.UNKNOWN
    return _FORMAT_BY_COLUMNS.get(array.shape[-1], BoxFormat.UNKNOWN)


def as_array(value: Any) -> np.ndarray:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    return (value.detach().cpu() if value.is_cuda or value.requires_grad else value).numpy()


def select_rows(value: Any, mask: np.ndarray) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)(item for item, wanted in zip(value, mask) if wanted)
    rows = np.flatnonzero(mask)
    is_tensor = isinstance(getattr(value, "tensor", value), torch.Tensor)
    return value[torch.from_numpy(rows) if is_tensor else rows]


def loss_terms(logged: Mapping[str, Any]) -> dict[str, Any]:
    """Give the parts of the total loss, among all that a step logs."""
    return {key: value for key, value in logged.items() if "loss" in key and key != "loss"}
