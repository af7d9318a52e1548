"""Fixes in the terms of MMDetection's configs."""

from dataclasses import replace

from mmguard.advice import Advice

ADVICE = Advice(
    guard="NanGuardHook",
    clip_gradients="set optim_wrapper.clip_grad=dict(max_norm=35)",
    lr_key="optim_wrapper.optimizer.lr",
    restart="start from {checkpoint} with load_from. A resume would bring the old optimizer back.",
    normalise_inputs="Set mean and std in model.data_preprocessor to those of your images, on the "
    "scale that their files have.",
    sigmoid_root="For the root of a product of two sigmoids, as in TOOD, use "
    "sigmoid_geometric_mean from mmdet.models.utils (MMDetection 2.21 or later).",
    check_setup="Check the preprocessor's std for a 0, the loss settings and the loaded weights.",
    filter_boxes="add dict(type='FilterAnnotations', min_gt_bbox_wh=(1, 1)) to the pipeline",
    filter_empty="leave the scene out, as filter_empty_gt=True does with empty ones",
    ignore_object="Fix the label. To have an object ignored, set its ignore_flag",
    add_classes="set num_classes={count} and add them to the class list",
    no_boxes="The loader drops boxes under a pixel in size, such as those given from 0 to 1, and "
    "boxes of classes that are not in its list. Run mmguard check on the config.",
    save_memory="use AMP or with_cp=True in the backbone",
    save_assigner_memory="Give it iou_calculator=dict(type='SafeBboxOverlaps2D') or "
    "gpu_assign_thr, or lower the image scale.",
    dynamic_scale="Set loss_scale='dynamic', or a lower scale.",
)
ADVICE_2X = replace(
    ADVICE,
    clip_gradients="set optimizer_config.grad_clip=dict(max_norm=35)",
    lr_key="optimizer.lr",
    normalise_inputs="Set mean and std in the pipelines' Normalize to those of your images, on "
    "the scale that their files have.",
    check_setup="Check Normalize's std for a 0, the loss settings and the loaded weights.",
    ignore_object="Fix the label. To have an object ignored, mark it as iscrowd or difficult",
)
