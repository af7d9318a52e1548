# The tutorial's config: a stock RetinaNet, made small enough to train on a CPU.
_base_ = "mmdet::retinanet/retinanet_r18_fpn_1x_coco.py"

# The mistake to find: bbox_head still has COCO's num_classes of 80.
model = dict(
    backbone=dict(
        stem_channels=8, base_channels=8, frozen_stages=-1, norm_eval=False, init_cfg=None
    ),
    neck=dict(in_channels=[8, 16, 32, 64], out_channels=32),
    bbox_head=dict(in_channels=32, feat_channels=32, stacked_convs=1),
)

load = dict(type="LoadImageFromFile")
label = dict(type="LoadAnnotations")
resize = dict(type="Resize", scale=(128, 96), keep_ratio=True)
pack = dict(type="PackDetInputs")
shapes = dict(
    data_root="data/", data_prefix=dict(img="images/"), metainfo=dict(classes=("disc", "square"))
)
train_dataloader = dict(
    batch_size=4, dataset=dict(shapes, ann_file="train.json", pipeline=[load, label, resize, pack])
)
val_dataloader = test_dataloader = dict(
    dataset=dict(shapes, ann_file="val.json", pipeline=[load, resize, label, pack])
)
val_evaluator = test_evaluator = dict(ann_file="data/val.json")

train_cfg = dict(val_interval=12)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.1, by_epoch=False, end=20),
    dict(type="MultiStepLR", milestones=[8, 11]),
]
randomness = dict(seed=0)
