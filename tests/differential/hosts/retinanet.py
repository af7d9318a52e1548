"""The smallest RetinaNet that both generations of MMDetection build."""

from tests.differential.project import CHANNELS, CLASSES, STRIDE, Backbone
from tests.support.common import V2

if V2:
    from mmcv import ConfigDict
else:
    from mmengine import ConfigDict


def build_retinanet(project, detector, head, **parts):
    anchors = dict(type="AnchorGenerator", strides=[STRIDE], scales=[1], ratios=[1.0])
    head = dict(type=head, num_classes=CLASSES, in_channels=CHANNELS, feat_channels=CHANNELS)
    head.update(stacked_convs=1, anchor_generator=anchors, loss_bbox=dict(type="L1Loss"))
    head.update(loss_cls=dict(type="FocalLoss", use_sigmoid=True))
    assigner = dict(type="MaxIoUAssigner", pos_iou_thr=0.4, neg_iou_thr=0.3)
    config = ConfigDict(
        backbone=dict(type=Backbone, project=project),
        neck=None,
        bbox_head=head,
        train_cfg=dict(assigner=assigner, allowed_border=-1, pos_weight=-1, debug=False),
        test_cfg=dict(score_thr=0, nms=dict(type="nms", iou_threshold=0.5), max_per_img=5),
        **parts,
    )
    return detector(**config)
