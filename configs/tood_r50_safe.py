# TOOD changes its assigner and its classification loss after four epochs, so each is swapped twice.
_base_ = "mmdet::tood/tood_r50_fpn_1x_coco.py"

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
custom_hooks = [dict(type="NanGuardHook")]
