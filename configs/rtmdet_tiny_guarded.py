# A list replaces the one it inherits. RTMDet and YOLOX keep their EMA and their switch of
# pipeline in custom_hooks, so add to that list.
_base_ = "mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py"

custom_hooks = [*_base_.custom_hooks, dict(type="NanGuardHook")]
