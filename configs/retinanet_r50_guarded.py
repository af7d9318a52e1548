# The whole change, for a config that has no custom hooks of its own.
_base_ = "mmdet::retinanet/retinanet_r50_fpn_1x_coco.py"

custom_hooks = [dict(type="NanGuardHook")]
