# The pattern for any model: put "Safe" before a `type`. Its other arguments are inherited.
_base_ = "./retinanet_r50_guarded.py"

model = dict(
    # Not timed on a GPU, where stock's FocalLoss is one fused kernel and may be faster.
    bbox_head=dict(loss_cls=dict(type="SafeFocalLoss")),
    train_cfg=dict(assigner=dict(iou_calculator=dict(type="SafeBboxOverlaps2D"))),
)
