# FCAF3D has no assigner, so there is no IoU calculator to swap.
_base_ = "mmdet3d::fcaf3d/fcaf3d_2xb8_s3dis-3d-5class.py"

model = dict(
    bbox_head=dict(
        # Not timed on a GPU, where stock's FocalLoss is one fused kernel and may be faster.
        cls_loss=dict(type="SafeFocalLoss"),
        bbox_loss=dict(type="SafeAxisAlignedIoULoss"),
    )
)
custom_hooks = [*_base_.custom_hooks, dict(type="NanGuardHook")]
