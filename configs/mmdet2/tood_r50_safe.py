# TOOD changes its assigner and its classification loss after four epochs, so each is swapped twice.
# MMCV 1.x has no "mmdet::" prefix. In a checkout of MMDetection, a relative path does as well.
_base_ = __import__("mmdet").__path__[0] + "/.mim/configs/tood/tood_r50_fpn_1x_coco.py"

model = dict(
    bbox_head=dict(
        # Not timed on a GPU. There, stock's FocalLoss is one fused kernel, unless it is
        # `activated`, as it is here.
        initial_loss_cls=dict(type="SafeFocalLoss"),
        loss_cls=dict(type="SafeQualityFocalLoss"),
        loss_bbox=dict(type="SafeGIoULoss"),
    ),
    train_cfg=dict(
        initial_assigner=dict(iou_calculator=dict(type="SafeBboxOverlaps2D")),
        assigner=dict(iou_calculator=dict(type="SafeBboxOverlaps2D")),
    ),
)
# This list replaces the base's, so it repeats that hook.
custom_hooks = [dict(type="SetEpochInfoHook"), dict(type="NanGuardHook")]
