"""The kinds of finding. docs/findings.md is generated from their descriptions.

A code that a check is named for is described by that check's docstring, and any other here.
"""

from enum import Enum


class Code(str, Enum):
    """The values are public and stable. Findings of one severity are listed in this order."""

    BOX_NONFINITE = "box-nonfinite"
    """A coordinate of a box is NaN or infinite. The velocity of a 3D box may be NaN."""
    BOX_INVERTED = "box-inverted"
    """The width or height of a box is negative. Its corners are swapped, or x, y, width, height
    were given where corners are expected."""
    BOX_DEGENERATE = "box-degenerate"
    """The width or height of a box is 0. One such box can make all weights NaN. MMDetection's COCO
    loader drops these boxes silently, but its VOC loader keeps them."""
    BOX_OUTSIDE = "box-outside"
    """No part of the box is in the image. If the image does not have its annotated size, the
    message gives both sizes. `mmguard check` also warns if less than 5% of a box is in the image,
    and gives a note for a box that is partly outside."""
    BOX_CLIPPED = "box-clipped"
    """The annotation is valid, but an augmentation such as `AutoAugment` moved the box out of the
    image and clipped it to zero area. The box is dropped and counted. It is not your mistake, so it
    is logged once, at the INFO level, and never stops a run."""
    LABEL_RANGE = "label-range"
    """A label is negative, or not below `num_classes`. On a GPU this is the usual cause of
    `Assertion 't >= 0 && t < n_classes' failed`. The message says if the labels seem to count from
    1.

    These are fine: ignored instances, the label -1 in MMDetection3D, the `ignore_index` of the
    classification losses, and the labels in `ignore_labels`. For the label of a whole image, the
    batch is skipped."""
    NUM_CLASSES = "num-classes"
    MASK_VALUE = "mask-value"
    MASK_JPEG = "mask-jpeg"
    """A mask file is a JPEG. Compression changes the values near each edge, so pixels get wrong
    classes. Export the masks again as PNG: converting the JPEG files keeps the noise."""
    MASK_FOREGROUND = "mask-foreground"
    """The training masks contain only 0 and 255, and the heads ignore 255. The model then learns
    that every pixel is background. Save the foreground as 1. `reduce_zero_label=True` has the same
    effect on masks of 0 and 1."""
    TARGET_NONFINITE = "target-nonfinite"
    """Another tensor of a sample, such as keypoints or a depth map, contains NaN or infinity, and
    the step failed on it. The batch is skipped. If your model handles such values, nothing is
    reported."""
    COUNT_MISMATCH = "count-mismatch"
    """A sample has different numbers of boxes, labels and masks, so they cannot be paired. The
    batch is skipped."""
    INPUT_NONFINITE = "input-nonfinite"
    """An image or a point cloud contains NaN or infinity, and the step failed on it. The batch is
    skipped. If your model handles such values, the run reports nothing. `mmguard check` lists the
    files."""
    INPUT_EMPTY = "input-empty"
    """An image has no pixels, or a point cloud has no points. The batch is skipped. A sample
    without boxes is fine, except for FCAF3D."""
    PIPELINE_ERROR = "pipeline-error"
    """Loading a sample raised an error: the image is missing or broken, or a transform failed. The
    message names the file and the transform. Another sample that the sampler has already drawn
    takes its place. If one transform fails on each of the first ten samples, the config is wrong
    and the run stops."""
    FORWARD_NUMERIC = "forward-numeric"
    """A NaN or infinity reached code that refuses it: binary cross-entropy (`all elements of input
    should be between 0 and 1`), the Hungarian assigner (`matrix contains invalid numeric entries`),
    or an `assert` in a head."""
    OP_NONFINITE = "op-nonfinite"
    """A [safe op](safe-ops.md) was given NaN or infinity. The message names the ops that saw it, in
    order."""
    TARGET_RANGE = "target-range"
    """A loss or `one_hot` was given a label or a score that it cannot take. Look for a head whose
    number of outputs is not its `num_classes`, for targets that the head computes, or for mask
    values."""
    INDEX_RANGE = "index-range"
    """An index or an embedding id is out of range. The message gives the value, the range, the
    module and the line. The usual causes are a class list from another dataset, and a table that is
    smaller than the vocabulary."""
    LOSS_NONFINITE = "loss-nonfinite"
    """A loss is NaN or infinite. The message names the loss terms."""
    GRAD_NONFINITE = "grad-nonfinite"
    """The loss is finite, but a gradient is not, or the gradient norm is above 1.8e19. The square
    of such a norm overflows float32, which breaks Adam and gradient clipping."""
    BUFFER_NONFINITE = "buffer-nonfinite"
    """A buffer, such as a BatchNorm variance, became NaN or infinite in a step, although the loss
    was finite. Values that are infinite on purpose, as in an attention mask, are fine. If the
    buffer is no norm statistic, it gets its earlier values back, and the batch is not skipped."""
    STATE_NONFINITE = "state-nonfinite"
    """Weights, buffers, the EMA or the optimizer's state are not finite. Training stops. No
    checkpoint is written, and none is deleted. An evaluation with such weights stops at the first
    output that is not finite, and otherwise only warns."""
    LOSS_SCALE = "loss-scale"
    """With mixed precision, the gradients overflow at every step, so the model learns nothing. If
    the loss scale is fixed, set `loss_scale='dynamic'`. If it is dynamic, the message names the
    parameter whose gradient overflowed: run the layers after it in float32."""
    COLLAPSE = "collapse"
    """A loss left its usual level and did not come back, or the model ignores its images. By
    default this is one warning about a suspicion, and it never stops a run. With
    [`rollback=True`](rollback.md), mmguard tests the suspicion and takes the run back to before the
    collapse."""
    NO_POSITIVES = "no-positives"
    """Every box loss has been 0 since the start, for more than 50 iterations, so the model learns
    only background. Either the assigner matches no box, or the batches have no boxes. The message
    says which."""
    OUT_OF_MEMORY = "out-of-memory"
    """A step ran out of memory, and its batch was skipped. The message gives the line, the memory
    in use, and each image's size and number of boxes. If it happens in an assigner, use
    `SafeBboxOverlaps2D` or `gpu_assign_thr`. Otherwise lower the batch size or the image size."""
    MEMORY_TIGHT = "memory-tight"
    """The run has used 90% of the GPU memory that it can have. This is reported once, and nothing
    is skipped."""
    RANK_FAILED = "rank-failed"
    """Another rank raised an error that cannot be skipped. The message has that error, its line,
    and that rank's batch."""
    RANK_LOST = "rank-lost"
    """A rank ended or stopped responding without a Python error. Look for the kernel's
    out-of-memory killer in `dmesg`, a crash in compiled code, or a lost machine."""
    RANK_MISMATCH = "rank-mismatch"
    """The ranks took different paths: they returned different losses, called different numbers of
    collectives, or were at different iterations. The usual cause is a branch that depends on the
    batch, such as a head that returns early for an image without boxes."""
    RANK_STALLED = "rank-stalled"
    """Ranks have waited longer than `rank_timeout` for a rank that is still alive. The message says
    which line each rank is at. It is a warning first, and [a stop](multi-gpu.md) just before the
    process group would time out."""
    CHECKPOINT_MISMATCH = "checkpoint-mismatch"
    PREDICTION_NONFINITE = "prediction-nonfinite"
    """The model predicted NaN or infinity for an image. Without the hook, the score threshold hides
    this. The image still counts in the metric."""
    PREDICTION_LABEL = "prediction-label"
    """A predicted label is beyond the classes of the evaluated dataset. Its class list is shorter
    than the head's, or has names that the annotation file lacks. This is a warning."""
    SKIP_LIMIT = "skip-limit"
    """Too much data was dropped or skipped to go on; see [the
    limits](reference/guard.md#skip-limits). The message says what the faults had in common: a file,
    a folder, a transform, a label or a loss term.
    """
    STEP_ERROR = "step-error"
    """A training step or a prediction raised an error that cannot be skipped. The error is raised
    unchanged. The finding adds the files of the batch and an
    [incident](diagnosis.md#read-the-report). It also adds the memory figures if the error may be a
    hidden lack of memory, as a cuDNN error can be.
    """
    GUARD_LIMITED = "guard-limited"
    """mmguard cannot do a part of its job, and says which. For example, it does not know the layout
    of the batch, cannot write its file, or had an error of its own. Each is reported once, and the
    rest of the guard goes on."""
    FILE_UNREADABLE = "file-unreadable"
    FILE_ENCODING = "file-encoding"
    """The file has a byte order mark, or an encoding that MMDetection's loader does not expect.
    Save it as UTF-8 without the mark."""
    ANNOTATION_FORM = "annotation-form"
    """A field that the loader or the metric needs is missing or has the wrong type, or a line of a
    VOC list is not a name. It is a warning for a COCO box whose `area` is 0, which the loader
    drops."""
    CLASS_LIST = "class-list"
    CLASS_NAMES = "class-names"
    CLASS_ORDER = "class-order"
    ID_DUPLICATE = "id-duplicate"
    """Annotations, images or categories share an id. This often happens when files are merged."""
    ID_TYPE = "id-type"
    """An id is `"1"` in one place and `1` in another, so they do not match. In an evaluated file,
    annotation ids must be numbers, and all image ids must have the same type."""
    ID_DANGLING = "id-dangling"
    """The image or category of an annotation is not in the file. It is an error if the annotations
    seem to count from 0 and the ids from 1, or the reverse, because the other boxes are then wrong
    too."""
    BOX_FORMAT = "box-format"
    BOX_DUPLICATE = "box-duplicate"
    """An annotation has the same image, class, box and mask as an earlier one. A model finds the
    object once, and the metric counts the other as missed. It is a note if it affects less than one
    box in a thousand."""
    LABEL_DECISION = "label-decision"
    """A decision that you accepted on the audit's page was not applied, because it does not fit the
    annotations or contradicts another. In `changes.jsonl`, the applied ones have this code too."""
    MASK_INVALID = "mask-invalid"
    """A mask is missing, has a polygon of fewer than three points, or has a different size than its
    image. It is an error if evaluation would fail, if no object has a mask, or if a semantic mask
    has colour channels."""
    IMAGE_CROWDED = "image-crowded"
    IMAGE_TRUNCATED = "image-truncated"
    IMAGE_ROTATED = "image-rotated"
    """The pipeline rotates the image by its EXIF orientation, but the boxes were drawn without that
    rotation. It is a note if the image size cannot show this, as with a half turn."""
    IMAGE_SIZE = "image-size"
    """The image does not have its annotated size, or that size is 0."""
    DATA_EMPTY = "data-empty"
    METRIC_FILE = "metric-file"
    STD_ZERO = "std-zero"
    LOSS_UNDECODED = "loss-undecoded"
    NORM_FROZEN = "norm-frozen"
    LEARNING_RATE = "learning-rate"
    VOXEL_GRID = "voxel-grid"
    BUILD_ERROR = "build-error"
    PARAMETER_UNTRAINED = "parameter-untrained"
    """After real optimizer steps, some weights have not been trained: no gradient reaches them, the
    optimizer lacks them, or they are not registered in the model. It is an error if every parameter
    is frozen. Unused parts of stock modules are not reported, nor are any with
    `find_unused_parameters=True`."""
    LOSS_UNUSED = "loss-unused"
    """A term of the model's loss dict trains nothing. MMDetection sums only the keys with `loss` in
    their name, and a term that was detached has no gradient. It is an error if no key is summed."""
    CANNOT_LEARN = "cannot-learn"
    HOOK_OPTION = "hook-option"
    HOOK_UNUSED = "hook-unused"
    HOOKS_LOST = "hooks-lost"
    SETTING_UNUSED = "setting-unused"
    SYNC_BN = "sync-bn"
    PROMPT_LENGTH = "prompt-length"
    VAL_IS_TRAIN = "val-is-train"
    METRIC_ERROR = "metric-error"
    METRIC_MEMORY = "metric-memory"
    """A metric of your own would keep more than 8 GB in its `results` by the end of a validation.
    The figure is projected from the model's predictions for one batch, on MMDetection 3.x. An
    untrained model may predict more or fewer objects than a trained one."""
    METRIC_CEILING = "metric-ceiling"
    BOX_FILTERED = "box-filtered"
    BOX_MISALIGNED = "box-misaligned"
    BOX_UNMATCHED = "box-unmatched"
    FEATURE_STRIDES = "feature-strides"
    CLASS_EMPTY = "class-empty"
    INPUT_SCALE = "input-scale"
    INPUT_MISMATCH = "input-mismatch"
    OBJECT_SCALE = "object-scale"
    LOADING_SLOW = "loading-slow"
    SPEED_UP = "speed-up"
    """A note: [one line in the config](speed.md#when-the-check-suggests-them) would save time, with
    the same results. The check has timed the work with and without that line."""
    CHECKPOINT_CONFIG = "checkpoint-config"
    """The checkpoint was trained with a different normalisation, channel order, anchors or box
    coder, or with its classes in a different order. The weights load, but the results are wrong."""
    RESUME = "resume"
    """Resuming would not do what you expect. The checkpoint is already at the last epoch, or has no
    training state, or its optimizer overwrites your new `lr`."""
    LR_SCHEDULE = "lr-schedule"
    SCHEDULE_CUT = "schedule-cut"
    """The run is shorter than its schedule. A hook's switch, such as the end of Mosaic, lies
    outside the run. Or the warmup takes over a quarter of the run, and the decay never comes. The
    fix scales the warmup, the decay and the switches to the run. A run of less than 200 iterations
    is not judged."""
    EPOCH_ENDLESS = "epoch-endless"
    SAVE_BEST = "save-best"
    LOW_MAP = "low-map"
    """The mAP is 0.01 or less, or -1. The hook compares some predictions with the annotations, and
    says [what they show](reference/guard.md#validation-and-test). If the mAP has fallen to a tenth
    of an earlier one, it says what has changed since."""

    def __str__(self) -> str:
        return self.value
