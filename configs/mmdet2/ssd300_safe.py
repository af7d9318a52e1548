# SSD's losses are built into its head. The hook protects it; the calculator is for speed.
# MMCV 1.x has no "mmdet::" prefix. In a checkout of MMDetection, a relative path does as well.
_base_ = __import__("mmdet").__path__[0] + "/.mim/configs/ssd/ssd300_coco.py"

model = dict(train_cfg=dict(assigner=dict(iou_calculator=dict(type="SafeBboxOverlaps2D"))))
# This list replaces the base's, so it repeats those hooks.
custom_hooks = [
    dict(type="NumClassCheckHook"),
    dict(type="CheckInvalidLossHook", interval=50, priority="VERY_LOW"),
    dict(type="NanGuardHook"),
]
