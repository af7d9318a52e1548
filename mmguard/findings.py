"""The shared vocabulary: what can be found, what is done about it, and the error that stops."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from enum import Enum
from typing import Any, Iterable, Mapping, NamedTuple


class Code(str, Enum):
    """Kinds of finding. The values are public and stable; each has a section in the docs."""

    BOX_NONFINITE = "box-nonfinite"
    BOX_INVERTED = "box-inverted"
    BOX_DEGENERATE = "box-degenerate"
    BOX_OUTSIDE = "box-outside"
    BOX_CLIPPED = "box-clipped"
    LABEL_RANGE = "label-range"
    NUM_CLASSES = "num-classes"
    COUNT_MISMATCH = "count-mismatch"
    INPUT_NONFINITE = "input-nonfinite"
    INPUT_EMPTY = "input-empty"
    PIPELINE_ERROR = "pipeline-error"
    FORWARD_NUMERIC = "forward-numeric"
    OP_NONFINITE = "op-nonfinite"
    TARGET_RANGE = "target-range"
    INDEX_RANGE = "index-range"
    LOSS_NONFINITE = "loss-nonfinite"
    GRAD_NONFINITE = "grad-nonfinite"
    BUFFER_NONFINITE = "buffer-nonfinite"
    STATE_NONFINITE = "state-nonfinite"
    LOSS_SCALE = "loss-scale"
    COLLAPSE = "collapse"
    NO_POSITIVES = "no-positives"
    OUT_OF_MEMORY = "out-of-memory"
    MEMORY_TIGHT = "memory-tight"
    RANK_FAILED = "rank-failed"
    RANK_LOST = "rank-lost"
    RANK_MISMATCH = "rank-mismatch"
    RANK_STALLED = "rank-stalled"
    CHECKPOINT_MISMATCH = "checkpoint-mismatch"
    PREDICTION_NONFINITE = "prediction-nonfinite"
    PREDICTION_LABEL = "prediction-label"
    SKIP_LIMIT = "skip-limit"
    STEP_ERROR = "step-error"
    GUARD_LIMITED = "guard-limited"
    FILE_UNREADABLE = "file-unreadable"
    FILE_ENCODING = "file-encoding"
    ANNOTATION_FORM = "annotation-form"
    CLASS_LIST = "class-list"
    CLASS_NAMES = "class-names"
    CLASS_ORDER = "class-order"
    ID_DUPLICATE = "id-duplicate"
    ID_TYPE = "id-type"
    ID_DANGLING = "id-dangling"
    BOX_FORMAT = "box-format"
    MASK_INVALID = "mask-invalid"
    IMAGE_CROWDED = "image-crowded"
    IMAGE_TRUNCATED = "image-truncated"
    IMAGE_ROTATED = "image-rotated"
    IMAGE_SIZE = "image-size"
    DATA_EMPTY = "data-empty"
    METRIC_FILE = "metric-file"
    STD_ZERO = "std-zero"
    LOSS_UNDECODED = "loss-undecoded"
    NORM_FROZEN = "norm-frozen"
    LEARNING_RATE = "learning-rate"
    VOXEL_GRID = "voxel-grid"
    BUILD_ERROR = "build-error"


# Faults seen in the model's numbers. No single sample is known to be the cause.
NUMERIC_CODES = frozenset(
    {
        Code.FORWARD_NUMERIC,
        Code.OP_NONFINITE,
        Code.LOSS_NONFINITE,
        Code.GRAD_NONFINITE,
        Code.BUFFER_NONFINITE,
        Code.LOSS_SCALE,
    }
)

# Faults of a batch as a whole.
BATCH_CODES = NUMERIC_CODES | {Code.OUT_OF_MEMORY}

# Two faulty batches often share a file by chance. This many hardly do.
BEYOND_CHANCE = 3


class Action(str, Enum):
    """What the guard did, from the least loss to the most."""

    NONE = "none"
    DROP = "drop"  # left instances out of a sample
    REPLACE = "replace"  # loaded another sample in place of one that raised
    SKIP = "skip"  # undid the iteration
    ROLLBACK = "rollback"  # went back to an earlier state
    STOP = "stop"


class Position(NamedTuple):
    """A place in a run, counted from 1."""

    epoch: int | None  # None in an iteration-based run
    iteration: int  # within the epoch, as the runner's log shows it
    step: int  # since the start of training, as curves show it
    loop: str = "train"  # or "validation" or "test"

    def __str__(self) -> str:
        epoch = "" if self.epoch is None else f"epoch {self.epoch}, "
        if self.loop == "train":
            return f"{epoch}iteration {self.iteration}"
        return f"{epoch}{self.loop}" + (f" batch {self.iteration}" if self.iteration else "")


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong.

    Attributes:
        subject: What was hit, to follow the action's verb: "1 of 12 boxes in a.jpg".
        details: Found against expected, a sentence each.
        fix: What to change.
        files: Files that the evidence points at.
        batch: Files that were merely in the batch.
        facts: The same evidence for programs, in JSON types.
        ranks: The ranks that it was found on, if there are several in the run.
    """

    code: Code
    action: Action
    subject: str
    details: tuple[str, ...] = ()
    fix: str = ""
    files: tuple[str, ...] = ()
    batch: tuple[str, ...] = ()
    facts: dict[str, Any] = field(default_factory=dict)
    ranks: tuple[int, ...] = ()

    def dump(self) -> dict[str, Any]:
        """Give it in JSON types, for another rank."""
        return {**asdict(self), "code": self.code.value, "action": self.action.value}

    @classmethod
    def load(cls, dumped: Mapping[str, Any]) -> Finding:
        values: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in dumped.items()}
        values.update(code=Code(values["code"]), action=Action(values["action"]))
        return cls(**values)


class GuardError(RuntimeError):
    """The base of all that mmguard raises. ``code`` is the finding's code, if there is one."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


def listing(items: Iterable[object], most: int = 4) -> str:
    """Join items for a message: "a, b, c and 5 more"."""
    words = [str(item) for item in items]
    if len(words) > most:
        words[most:] = [f"{len(words) - most} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def counted(number: int, one: str, many: str = "") -> str:
    """Put a number before its noun: "1 box", "2 boxes"."""
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def name_ranks(ranks: Iterable[int]) -> str:
    """Give "rank 1" or "ranks 1 and 3"."""
    ranks = list(ranks)
    return f"rank{'s' if len(ranks) > 1 else ''} {listing(ranks, 8)}"


def as_stop(finding: Finding, reason: str) -> Finding:
    details = (*finding.details, f"Stopped, as {reason}.")
    return replace(finding, action=Action.STOP, details=details)


def limited(subject: str, *details: str, fix: str = "") -> Finding:
    """A finding about the guard itself: something that it cannot do in this run."""
    return Finding(Code.GUARD_LIMITED, Action.NONE, subject, details, fix)


def trouble(error: BaseException, task: str, consequence: str) -> Finding:
    """A finding for an error in the guard's own work, which costs a warning and never the run."""
    return limited(f"cannot {task}", f"{type(error).__name__}: {error}", consequence)
