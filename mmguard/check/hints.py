"""What to do about an error of the framework's that does not say so itself."""

from __future__ import annotations

import re

_OF_2X = (
    "DefaultFormatBundle|Collect|CustomDataset|MultiScaleFlipAug|EpochBasedRunner|\\w+LoggerHook"
)
_OF_3X = "PackDetInputs|DetDataPreprocessor|RandomResize|RandomChoiceResize|CocoMetric|RTMDet\\w*"
_HINTS = {
    "argument '_delete_'": "_delete_ belongs only where the base has something to replace.",
    "argument '(bbox_roi_extractor|anchor_scales|anchor_strides|target_means|num_fcs)'": (
        "That is of MMDetection 1.x. Start from a config of this version: it has roi_head, "
        "anchor_generator and bbox_coder."
    ),
    "(Repeat|Concat|ClassBalanced|MultiImageMix)Dataset.*unexpected keyword": "That is a wrapper, "
    "which takes no settings of the data.",
    "argument 'classes'": "On 3.x, write metainfo=dict(classes=...).",
    "argument 'metainfo'": "On 2.x, write classes=(...).",
    f"argument '(data_pre\\w+|filter_cfg)'|({_OF_3X}) is not in the \\w+ registry": (
        "That is of MMDetection 3.x, and this is 2.x. Start from a config of this version."
    ),
    f"argument '(img_prefix|flip_ratio)'|({_OF_2X}) is not in the \\w+::": (
        "That is of MMDetection 2.x, and this is 3.x. Start from a config of this version: its "
        "pipelines end with PackDetInputs."
    ),
    "is not in the": "Check the spelling, and that custom_imports names the module of that class.",
    "LoadAnnotations raised FileNotFound": "with_seg=True needs a semantic map for each image. Set "
    "their folder, or use a model without a semantic head.",
    "should have 1 or 3 values": "The stock data preprocessor takes 1 or 3 values. For other "
    "channels, set its mean and std to None, and normalise in the pipelines.",
    "KeyError: .*'isthing'": "Add 'isthing' to each category of the annotation file: 1 for "
    "objects, 0 for stuff.",
    "selected index k out of range": "There are fewer candidates than are to be selected. Lower "
    "that number, or enlarge the images.",
    "more than 1 value per channel": "A norm layer gets a single value. "
    "It needs larger batches or images.",
    "metric \\w+ is not supported": "A COCO dataset takes metric='bbox' or 'segm', and a VOC or "
    "custom one 'mAP'.",
    "segm is not in results": "The model predicts no masks, so use the metric 'bbox'.",
    "KeyError: 'ann_info'": "An evaluated dataset has no annotations to load. Give it the test "
    "pipeline.",
    "gt_sem_seg|gt_semantic_seg": "The model has a semantic head, which needs semantic maps and "
    "with_seg=True.",
    "Cannot infer dataset year": "VOCDataset needs VOC2007 or VOC2012 in its path. Rename the "
    "folder, or on 3.x use XMLDataset.",
    # On reading a config
    "cannot inherit from base because .* type <class 'list'>": "The base has a list there, as "
    "Cascade R-CNN's three heads are. Write the whole list out.",
    'file ".*" does not exist': "A path in _base_ starts at the folder of the config that has it.",
    "Duplicate key is not allowed": "Two of the files in _base_ set it. Inherit only one of them.",
    "NameError": "A base's variables are not in scope. "
    "Define it in this file, or take it from _base_.",
    "Failed to import": "Its module must be on PYTHONPATH, or in the folder that you run from.",
    "No such file": "Correct that path. A relative one starts at the folder that you run from.",
}


def hint_for(message: str) -> str:
    return next((hint for sign, hint in _HINTS.items() if re.search(sign, message)), "")
