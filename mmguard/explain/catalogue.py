"""The known messages: what each means, and its causes from the commonest.

A message is written as it is printed, with ``...`` for any text and ``#`` for a number.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from mmguard.explain import causes as c
from mmguard.explain.causes import Cause, Tool


class Role(IntEnum):
    """How much an error tells, from the most. One is a follow-on error only of one above it."""

    FIRST = 0
    ASSERTED = 1  # says that a GPU kernel's check failed, but not which
    GPU = 2  # what any call may raise once a kernel has failed
    UNKNOWN = 3
    SECOND = 4  # what any failure may bring about, as in the other ranks
    ECHO = 5  # only reports that there was an error


class ErrorKind(NamedTuple):
    """A family of messages.

    Attributes:
        within: A pattern that some frame must have, for messages that mean this only there.
        is_late: The fault is older than the line that raises this.
    """

    name: str
    meaning: str
    messages: tuple[str, ...]
    causes: tuple[Cause, ...]
    tools: tuple[Tool, ...] = ()
    role: Role = Role.FIRST
    within: str = ""
    is_late: bool = False

    @property
    def follows_divergence(self) -> bool:
        return self.is_late and c.DIVERGED in self.causes


_LOADING = r"(?i)load|pipeline|transform|dataset|augment|sampler|image[/\\]io"

NOT_A_NUMBER = ErrorKind(
    "nan",
    "the loss is NaN or infinite",
    (
        "loss become infinite or NaN",
        "Loss became infinite or NaN",
        "Predicted boxes or scores contain Inf/NaN",
        "scores become infinite or NaN",
        "predications become infinite or NaN",
        "returned nan values in its",
        "assert ... isfinite ... AssertionError",
        "assert ... isnan ... AssertionError",
    ),
    c.NUMERIC,
    (Tool.HOOK, Tool.CHECK),
    is_late=True,
)
NO_DETECTIONS = ErrorKind(
    "no-detections",
    "the model detected nothing",
    ("The testing results of the whole dataset is empty",),
    (c.CLASS_NAMES, c.BAD_WEIGHTS, c.UNTRAINED, c.ALL_FILTERED, c.OTHER_HEAD.rarely),
    (Tool.CHECKPOINT,),
)
WRONG_CHECKPOINT = ErrorKind(
    "checkpoint",
    "the checkpoint does not fit the model",
    ("Error(s) in loading state_dict",),
    (c.OTHER_HEAD,),
    (Tool.CHECKPOINT,),
)
ASSIGNER_FELL_BACK = ErrorKind(
    "fallback",
    "the assigner caught an error, and took it for a lack of memory",
    ("OOM RuntimeError is raised due to the huge memory cost",),
    (c.HIDDEN_ASSERT, c.CROWDED_IMAGE),
    (Tool.HOOK,),
    Role.SECOND,
)
KILLED = ErrorKind(
    "host-memory",
    "the process was killed, or refused memory",
    (
        "exitcode: -9",
        "Signal 9 (SIGKILL)",
        "signal SIGKILL",
        "Signals.SIGKILL",
        "killed by signal: Killed",
        "oom-kill event",
        "DefaultCPUAllocator: can't allocate memory",
        "DefaultCPUAllocator: not enough memory",
    ),
    (
        Cause(
            "The machine or the job ran out of main memory.",
            "See dmesg. Use fewer data workers, and keep no cache or list that grows.",
        ),
    ),
)

# The first that matches counts, so the more telling stand first.
KINDS = (
    ErrorKind(
        "guard",
        "mmguard stopped the run",
        ("GuardError: mmguard",),
        (Cause("Its message names the cause.", "Read that message and the lines under it."),),
    ),
    ErrorKind(
        "bce-range",
        "a NaN reached binary cross-entropy",
        (
            "input_val >= zero && input_val <= one",
            "input >= 0. && input <= 1.",
            "target_val >= zero && target_val <= one",
            "all elements of input should be between 0 and 1",
            "all elements of target should be between 0 and 1",
        ),
        c.NUMERIC,
        (Tool.HOOK, Tool.OPS),
        is_late=True,
    ),
    ErrorKind(
        "label-range",
        "a label is outside the head's range",
        (
            "t >= 0 && t < n_classes",
            "cur_target >= 0 && cur_target < n_classes",
            "Target # is out of bounds",
            "Class values must be smaller than num_classes",
            "target.max().item ... <= ... num_classes",
            "target label should smaller or equal than num classes",
        ),
        (c.SMALL_HEAD, c.BAD_LABEL, c.NO_CLASS_LIST),
        (Tool.CHECK, Tool.OPS),
    ),
    ErrorKind(
        "embedding",
        "an id is beyond the rows of a table",
        ("srcIndex < srcSelectDimSize", "index out of range in self"),
        (c.SMALL_EMBEDDING, c.SMALL_HEAD),
        (Tool.OPS,),
    ),
    ErrorKind(
        "index-range",
        "an index is beyond the end of a tensor",
        (
            "index >= -sizes[i] && index < sizes[i]",
            "-sizes[i] <= index && index < sizes[i]",
            "idx_dim >= 0 && idx_dim < index_size",
            "indexValue >= 0 && indexValue <",
            "index # is out of bounds for dimension",
            "Assertion ... index out of bounds",
        ),
        (c.SMALL_HEAD, c.BAD_LABEL, c.FOREIGN_LIST, c.HIDDEN_MEMORY.rarely),
        (Tool.OPS, Tool.CHECK),
    ),
    ErrorKind(
        "class-count",
        "the head and the dataset differ in their number of classes",
        ("does not matches the length of",),
        (c.SMALL_HEAD, c.LARGE_HEAD, c.NO_CLASS_LIST),
        (Tool.CHECK,),
    ),
    ErrorKind(
        "class-string",
        "the class list is a string",
        ("Add comma if number of classes is 1",),
        (Cause("A tuple of one name lacks its comma.", "Write classes=('name',)."),),
        (Tool.CHECK,),
    ),
    ErrorKind(
        "category",
        "a predicted label has no category in the annotation file",
        ("cat_ids[label] ... list index out of range",),
        (c.CLASS_NAMES, c.LARGE_HEAD, c.NO_CLASS_LIST),
        (Tool.CHECK,),
    ),
    ErrorKind(
        "cost-nan",
        "the matching cost is NaN",
        ("matrix contains invalid numeric entries", "assert (boxes#[:, 2:] >= boxes"),
        c.NUMERIC,
        (Tool.HOOK,),
        is_late=True,
    ),
    ErrorKind(
        "cost-infinite",
        "the matching cost is infinite",
        ("cost matrix is infeasible",),
        (c.HALF_PRECISION, c.DIVERGED, c.BAD_BOX),
        (Tool.HOOK,),
        is_late=True,
    ),
    NOT_A_NUMBER,
    ErrorKind(
        "size-nan",
        "a transform computed a size that is NaN",
        ("cannot convert float NaN to integer",),
        (c.BAD_CROP, c.BAD_BOX),
        (Tool.CHECK,),
        within=_LOADING,
        is_late=True,
    ),
    ErrorKind(
        "top-k",
        "there are fewer candidates than top-k asks for",
        ("selected index k out of range", "k not in range for dimension"),
        (
            Cause(
                "An image is so small that it has too few anchors, points or pixels.",
                "Resize or pad to a larger least size, or lower topk, num_queries or max_per_img.",
            ),
        ),
        (Tool.CHECK,),
    ),
    NO_DETECTIONS,
    ErrorKind(
        "no-samples",
        "no sample is left to train on",
        (
            "need at least one array to concatenate",
            "Cannot find valid image after",
            "num_samples should be a positive integer value, but got num_samples=0",
            "No valid data found in",
        ),
        (c.CLASS_NAMES, c.NO_CLASS_LIST, c.ALL_FILTERED, c.MIXED_IDS),
        (Tool.CHECK,),
        within=_LOADING + r"|data[/\\]",
    ),
    ErrorKind(
        "polygon",
        "a mask's polygon cannot be read",
        ("Argument 'bb' has incorrect type",),
        (
            Cause(
                "A polygon has only two points, and is taken for a box.",
                "Remove or redraw the polygons with fewer than six numbers.",
            ),
        ),
        (Tool.CHECK,),
    ),
    ErrorKind(
        "image",
        "an image could not be decoded",
        (
            "'NoneType' object has no attribute 'shape'",
            "!buf.empty()",
            "Error: failed to load image",
            "image file is truncated",
            "cannot identify image file",
        ),
        (
            Cause(
                "An image file is empty, cut short, or no image at all.",
                "Open every image that the annotations name, and replace those that fail.",
            ),
        ),
        (Tool.CHECK, Tool.HOOK),
        within=_LOADING,
    ),
    ErrorKind(
        "image-missing",
        "an image is missing",
        tuple(f"No such file or directory: ... .{end}" for end in ("jpg", "jpeg", "png")),
        (
            Cause(
                "The data root, the image prefix and the annotated name do not make its path.",
                "Compare the path in the message with where the image is.",
            ),
        ),
        (Tool.CHECK,),
        within=_LOADING,
    ),
    ErrorKind(
        "ids",
        "annotations share an id",
        ("Annotation ids in ... are not unique",),
        (Cause("Files were merged, or ids restart in each image.", "Number them all anew."),),
        (Tool.CHECK,),
    ),
    ErrorKind(
        "bom",
        "a JSON file begins with a byte order mark",
        ("Unexpected UTF-8 BOM",),
        (Cause("A Windows editor saved the annotations.", "Save them as UTF-8 without a BOM."),),
        (Tool.CHECK,),
    ),
    WRONG_CHECKPOINT,
    ErrorKind(
        "memory",
        "the GPU ran out of memory",
        (
            "CUDA out of memory",
            "CUDA error: out of memory",
            "cudaErrorMemoryAllocation",
            "cuda execution failed with error 2",
            "cuda runtime error (2)",
        ),
        (c.LARGE_BATCH, c.CROWDED_IMAGE, c.SHARED_DEVICE),
        (Tool.HOOK,),
    ),
    ErrorKind(
        "shared-memory",
        "the data workers ran out of shared memory",
        ("insufficient shared memory", "out of shared memory"),
        (
            Cause(
                "/dev/shm is small, as in a container.", "Raise --shm-size, or use fewer workers."
            ),
        ),
    ),
    KILLED,
    ErrorKind(
        "no-points",
        "a kernel was given nothing to work on",
        (
            "invalid configuration argument",
            "N > 0 assert faild",
            "cuda execution failed with error 9",
        ),
        (c.EMPTY_CLOUD, c.VOXEL_GRID),
        (Tool.CHECK, Tool.HOOK),
    ),
    ErrorKind(
        "rank-paths",
        "the ranks returned different losses",
        ("loss log variables are different across GPUs",),
        (c.OTHER_PATH,),
        (Tool.HOOK,),
    ),
    ErrorKind(
        "reduction",
        "some parameters got no gradient in the iteration before",
        ("Expected to have finished reduction",),
        (c.UNUSED_PARAMETERS, c.OTHER_PATH),
        (Tool.HOOK,),
        is_late=True,
    ),
    ErrorKind(
        "build",
        "compiled code cannot run here",
        ("no kernel image is available", "No module named 'mmcv._ext'", ".so: undefined symbol"),
        (c.BAD_BUILD,),
    ),
    ErrorKind(
        "device-assert",
        "a GPU kernel's check failed, and the log does not say which",
        ("device-side assert triggered", "cudaErrorAssert", "cuda runtime error (59)"),
        (c.HIDDEN_ASSERT, c.SMALL_HEAD, c.DIVERGED, c.HIDDEN_MEMORY.rarely),
        (Tool.OPS, Tool.HOOK),
        Role.ASSERTED,
    ),
    ErrorKind(
        "illegal-access",
        "a GPU kernel read or wrote outside its memory",
        (
            "an illegal memory access",
            "cudaErrorIllegalAddress",
            "cuda execution failed with error 700",
        ),
        (
            c.BAD_INDEX,
            c.SMALL_EMBEDDING.rarely,
            c.SMALL_HEAD.rarely,
            c.VOXEL_GRID.rarely,
            c.HIDDEN_MEMORY.rarely,
            c.WRONG_DEVICE,
        ),
        (Tool.OPS, Tool.CHECK),
        Role.GPU,
    ),
    ErrorKind(
        "sync",
        "an earlier GPU kernel failed",
        ("failed to synchronize",),
        (c.HIDDEN_ASSERT, c.BAD_INDEX),
        (Tool.OPS,),
        Role.GPU,
    ),
    ErrorKind(
        "negative-size",
        "a tensor was asked for with a negative size",
        ("invalid shape dimension -#", "tensor with negative dimension"),
        (c.HIDDEN_MEMORY, c.HIDDEN_ASSERT),
        (Tool.HOOK,),
        Role.GPU,
    ),
    ErrorKind(
        "library",
        "a GPU library failed",
        (
            "CUBLAS_STATUS_ALLOC_FAILED",
            "CUBLAS_STATUS_NOT_INITIALIZED",
            "CUBLAS_STATUS_EXECUTION_FAILED",
            "CUDNN_STATUS_",
            "Unable to find a valid cuDNN algorithm",
            "CUSOLVER_STATUS_INTERNAL_ERROR",
        ),
        (c.HIDDEN_MEMORY, c.HIDDEN_ASSERT, c.BAD_BUILD),
        (Tool.HOOK,),
        Role.GPU,
    ),
    ASSIGNER_FELL_BACK,
    ErrorKind(
        "collective",
        "a rank waited for the others in vain",
        (
            "caught collective operation timeout",
            "Timed out waiting #ms for",
            "NCCL communicator was aborted",
            "NCCL operations have failed or timed out",
            "NCCL error in",
            "gloo ... Connection closed by peer",
            "gloo ... Connection reset by peer",
            "Error: Socket Timeout",
        ),
        (c.DEAD_RANK, c.OTHER_PATH, c.SLOW_RANK),
        (Tool.HOOK,),
        Role.SECOND,
        is_late=True,
    ),
    ErrorKind(
        "segfault",
        "compiled code crashed",
        ("Segmentation fault", "exitcode: -11", "signal SIGSEGV"),
        (
            c.BAD_BUILD,
            Cause(
                "An op was given input that it does not check.",
                "Find it with python -X faulthandler.",
            ),
        ),
        role=Role.SECOND,
    ),
    ErrorKind(
        "interrupt",
        "the run was stopped from outside",
        ("KeyboardInterrupt", "got signal: #", "Received # death signal", "DUE TO TIME LIMIT"),
        (
            Cause(
                "Ctrl-C, a closed terminal, or a scheduler's time limit.",
                "Resume from the last checkpoint, in tmux or as a batch job.",
            ),
            c.DEAD_RANK.rarely,
        ),
        role=Role.SECOND,
    ),
    ErrorKind(
        "echo",
        "a process failed, and its own error is not in the log",
        (
            "ChildFailedError",
            "failed (exitcode:",
            "ProcessRaisedException",
            "ProcessExitedException",
            "terminated with the following error",
            "CalledProcessError ... local_rank",
            "CalledProcessError ... launcher",
            "Caught ... in DataLoader worker process",
            "Caught ... in replica # on device",
            "DataLoader worker (pid ... exited unexpectedly",
            "Aborted (core dumped)",
        ),
        (
            Cause(
                "This is only the report of its end. The error itself was printed before it.",
                "Capture all the output, as with `2>&1 | tee train.log`, or run on one GPU.",
            ),
        ),
        role=Role.ECHO,
    ),
)
