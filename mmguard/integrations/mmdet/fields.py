"""What the boxes of a sample and the logged values of a step mean."""

from __future__ import annotations

import re
from typing import Any, Mapping

import numpy as np
import torch

from mmguard.targets.boxes import BoxFormat

_FORMAT_BY_COLUMNS = {4: BoxFormat.XYXY, 5: BoxFormat.ROTATED, 8: BoxFormat.QUAD}
_BOX_TYPES = {"HorizontalBoxes", "RotatedBoxes", "QuadriBoxes"}
# What stock pipelines say about an image or a scene as a whole.
_OF_THE_IMAGE = re.compile(
    r"(ori|img|pad|batch_input|resize_img)_shape|(\w+_)?scale_factor|img_norm_cfg|pad_param|"
    r"img_id|sample_idx|frame_id|(pcd_\w+_)?flip|flip_direction|homography_matrix|text|"
    r"(ori_)?(cam|lidar|depth|ego)2(img|cam|lidar|ego|global)|pcd_(rotation\w*|trans)|"
    r"transformation_3d_flow|axis_align_matrix|img_aug_matrix|lidar_aug_matrix|img_path|filename|"
    r"proposals|ignored_instances|gt_bboxes_ignore|gt_sem_seg|gt_semantic_seg|img|points"
)


def describes_the_image(name: object) -> bool:
    return bool(_OF_THE_IMAGE.fullmatch(str(name)))


def box_format(boxes: object, array: np.ndarray) -> BoxFormat:
    if hasattr(boxes, "tensor") and not any(c.__name__ in _BOX_TYPES for c in type(boxes).__mro__):
        return BoxFormat.UNKNOWN
    return _FORMAT_BY_COLUMNS.get(array.shape[-1], BoxFormat.UNKNOWN)


def total_loss(loss: object) -> torch.Tensor | None:
    """Return what backward is given as one tensor. A wrapper of the user's may take several."""
    if isinstance(loss, torch.Tensor):
        return loss
    if not isinstance(loss, (Mapping, list, tuple)):
        return None
    parts = map(total_loss, loss.values() if isinstance(loss, Mapping) else loss)
    tensors = [part.detach().float().sum() for part in parts if part is not None]
    return torch.stack(tensors).sum() if tensors else None


def loss_terms(logged: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parts of the total loss, among all that a step logs."""
    return {key: value for key, value in logged.items() if "loss" in key and key != "loss"}
