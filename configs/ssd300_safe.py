# SSD's losses are built into its head. The hook protects it; the calculator is for speed.
_base_ = "mmdet::ssd/ssd300_coco.py"

model = dict(train_cfg=dict(assigner=dict(iou_calculator=dict(type="SafeBboxOverlaps2D"))))
custom_hooks = [*_base_.custom_hooks, dict(type="NanGuardHook")]
