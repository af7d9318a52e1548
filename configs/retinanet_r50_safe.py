# The pattern for any model: put "Safe" before a `type`. Its other arguments are inherited.
_base_ = "./retinanet_r50_guarded.py"

model = dict(
    bbox_head=dict(loss_cls=dict(type="SafeFocalLoss")),
    train_cfg=dict(assigner=dict(iou_calculator=dict(type="SafeBboxOverlaps2D"))),
)
