"""The shared vocabulary: what can be found, what is done about it, and the error that stops."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from enum import Enum
from typing import TYPE_CHECKING, Any, Iterable, Mapping, NamedTuple, Sequence

from mmguard.codes import Code as Code

if TYPE_CHECKING:
    import numpy as np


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
    """A point in a run, counted from 1."""

    epoch: int | None  # None in an iteration-based run
    iteration: int  # within the epoch, as the runner's log shows it
    step: int  # since the start of training, as curves show it
    loop: str = "train"  # or "validation" or "test"

    def __str__(self) -> str:
        epoch = "" if self.epoch is None else f"epoch {self.epoch}, "
        if self.loop == "train":
            return f"{epoch}iteration {self.iteration}"
        return f"{epoch}{self.loop}" + (f" batch {self.iteration}" if self.iteration else "")


class Blame(str, Enum):
    """The verdicts of a diagnosis. The values are public."""

    DATA = "data"
    WEIGHTS = "weights"
    PRECISION = "precision"
    SET_UP = "set-up"
    MODEL = "model"
    CHANCE = "chance"
    UNKNOWN = "unknown"
    NOT_REPEATED = "not-repeated"


@dataclass(frozen=True)
class Facts:
    """Evidence for programs. What does not apply is None. See docs/reference/formats.md."""

    # Annotations and samples
    count: int | None = None
    samples: Sequence[int] | None = None
    rows: Sequence[int] | None = None
    images: Sequence[str] | None = None
    labels: Sequence[str] | None = None
    label: int | None = None
    num_classes: int | None = None
    classes: int | None = None
    # Errors
    transform: str | None = None
    error: str | None = None
    traceback: str | None = None
    stage: str | None = None
    memory: Mapping[str, Any] | None = None
    # The model's numbers
    terms: Sequence[str] | None = None
    tensors: Sequence[str] | None = None
    scale: float | None = None
    loss_names: Sequence[Sequence[str]] | None = None
    # The operation checker
    operation: str | None = None
    module: str | None = None
    line: str | None = None
    value: float | None = None
    range: Sequence[int] | None = None
    # The diagnosis
    blame: Blame | None = None
    nan_origin: Mapping[str, Any] | None = None
    trial: str | None = None
    incident: str | None = None
    replay_needs: str | None = None
    # The run as a whole
    codes: Mapping[str, int] | None = None
    diverged: bool | None = None
    since: int | None = None
    lr: float | None = None
    levels: Mapping[str, Sequence[float]] | None = None
    confirmed: bool | None = None
    rollback: Mapping[str, Any] | None = None
    # Before training
    severity: str | None = None
    splits: Sequence[str] | None = None
    pairs: Sequence[tuple[str, str]] | None = None  # a val image, and the same in train
    box_format: tuple[str, str] | None = None  # an annotation file, and the format it seems to have
    # In a log
    repeats: Sequence[int] | None = None
    healed_line: int | None = None

    def over(self, other: Facts) -> Facts:
        """Return these facts, and those of ``other`` where these have none."""
        return replace(other, **{k: v for k, v in vars(self).items() if v is not None})

    def dump(self) -> dict[str, Any]:
        """Return them in JSON types, under their stored keys."""
        values = {**vars(self), "blame": self.blame and self.blame.value}
        return {
            _STORED_KEYS.get(name, name): value
            for name, value in values.items()
            if value is not None or values[_STORED_WITH.get(name, name)] is not None
        }

    @classmethod
    def load(cls, stored: Mapping[str, Any]) -> Facts:
        values: Any = {f.name: stored.get(_STORED_KEYS.get(f.name, f.name)) for f in fields(cls)}
        return cls(**{**values, "blame": values["blame"] and Blame(values["blame"])})


_STORED_KEYS = {"loss_names": "keys", "nan_origin": "birth", "lr": "rate"}
# These are stored, if only as null, whenever their companion is.
_STORED_WITH = {"transform": "traceback", "memory": "stage", "line": "operation"}


class Severity(str, Enum):
    """From the worst to the least. The values are public."""

    ERROR = "error"  # the run would fail, or its result would be wrong
    WARNING = "warning"  # it survives this, with the hook
    NOTE = "note"  # often meant


class Location(NamedTuple):
    """Where a finding is. What does not apply is empty.

    Attributes:
        files: Files that the evidence points at.
        batch: Files that were merely in the batch.
        ranks: The ranks that it was found on, if there are several in the run.
        splits: Which of train, val and test.
        settings: Key paths in the config.
        line: The line in the first of ``files``, counted from 1.
    """

    files: tuple[str, ...] = ()
    batch: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()
    splits: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()
    line: int | None = None


class Fix(NamedTuple):
    """One thing to do about a finding.

    Attributes:
        changes: New values for the config, by key path.
        tested: Whether the finding went away when the changes were tried.
        paste: The changes as the user can paste them.
        cause: The cause that it removes, where a finding may have several.
        evidence: What speaks for that cause.
    """

    advice: str = ""
    changes: Mapping[str, Any] = {}
    tested: bool = False
    paste: tuple[str, ...] = ()
    cause: str = ""
    evidence: tuple[str, ...] = ()


def advise(advice: str) -> tuple[Fix, ...]:
    """Return a finding's fixes, where words are all that there is."""
    return (Fix(advice),) if advice else ()


class Case(NamedTuple):
    """One annotation, image or line that a finding holds for. The names are keys of check's JSON.

    Attributes:
        file: The image, or where there is none the file that holds the case.
        annotation_id: As the file has it. In VOC, the object's number in its XML file, from 1.
    """

    file: str
    annotation_id: Any = None
    image_id: Any = None
    text: str = ""
    annotation_file: str = ""


class Outline(NamedTuple):
    corners: np.ndarray  # (4, 2)
    name: str
    numbers: str
    marked: bool
    id: str = ""  # the annotation's


class Figure(NamedTuple):
    """An image or a point cloud to show, with its boxes. It is only loaded for a page."""

    file: str
    size: tuple[float, float]  # as annotated
    outlines: Sequence[Outline]
    rotates: bool = True  # whether the pipeline follows EXIF
    point_columns: int = 0  # 0 for an image


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong, whether found before, during or after a run.

    Attributes:
        code: A ``Code``. For an error in a log, the code of its entry in the catalogue.
        action: What the guard did. Before a run, what it will do on meeting such a case.
        subject: What was hit, to follow the action's verb: "1 of 12 boxes in a.jpg".
        details: Found against expected, a sentence each.
        fixes: The likeliest first.
        facts: The evidence for programs.
        evidence: The figures behind the details, for those who read on after the fix.
        count: How many boxes, images or settings are hit.
    """

    code: str
    action: Action
    subject: str
    details: tuple[str, ...] = ()
    fixes: tuple[Fix, ...] = field(default=(), hash=False)
    location: Location = field(default_factory=Location)
    facts: Facts = Facts()
    evidence: tuple[str, ...] = ()
    severity: Severity = Severity.WARNING
    count: int = 1
    cases: Sequence[Case] = field(default=(), compare=False, repr=False)
    figures: tuple[Figure, ...] = field(default=(), compare=False, repr=False)

    @property
    def advice(self) -> str:
        return self.fixes[0].advice if self.fixes else ""

    @property
    def config_fixes(self) -> tuple[Fix, ...]:
        return tuple(fix for fix in self.fixes if fix.changes)

    @property
    def is_tested(self) -> bool:
        return any(fix.tested for fix in self.fixes)

    def at(self, **location: Any) -> Finding:
        return replace(self, location=self.location._replace(**location))

    def with_facts(self, **facts: Any) -> Finding:
        return replace(self, facts=replace(self.facts, **facts))

    def with_advice(self, advice: str) -> Finding:
        """Reword the first fix."""
        if not self.fixes:
            return replace(self, fixes=advise(advice))
        return replace(self, fixes=(self.fixes[0]._replace(advice=advice), *self.fixes[1:]))

    def with_config_fixes(self, fixes: Iterable[Fix]) -> Finding:
        """Replace those that change the config, and keep those that are only words."""
        return replace(self, fixes=(*(fix for fix in self.fixes if not fix.changes), *fixes))

    def dump(self) -> dict[str, Any]:
        """Return a run's finding in JSON types, as an incident stores it."""
        return dict(
            code=str(self.code),
            action=self.action.value,
            subject=self.subject,
            details=self.details,
            fix=self.advice,
            changes=dict(self.fixes[0].changes) if self.fixes else {},
            files=self.location.files,
            batch=self.location.batch,
            facts=self.facts.dump(),
            ranks=self.location.ranks,
            evidence=self.evidence,
        )

    @classmethod
    def load(cls, stored: Mapping[str, Any]) -> Finding:
        fix = Fix(stored["fix"], stored.get("changes", {}))
        return cls(
            Code(stored["code"]),
            Action(stored["action"]),
            stored["subject"],
            tuple(stored["details"]),
            (fix,) if fix.advice else (),
            Location(tuple(stored["files"]), tuple(stored["batch"]), tuple(stored["ranks"])),
            Facts.load(stored["facts"]),
            tuple(stored.get("evidence", ())),
        )


class GuardError(RuntimeError):
    """The base of all that mmguard raises. ``code`` is the finding's code, if there is one."""

    __module__ = "mmguard"  # for pickles and tracebacks

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class SkipStep(BaseException):
    """Leaves the framework's training step, past any ``except Exception`` of the model's.

    It has no finding if the fault is another rank's.
    """

    def __init__(self, finding: Finding | None = None) -> None:
        super().__init__(finding and str(finding.code))
        self.finding = finding


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:400]


def quote(error: BaseException) -> str:
    return f"{type(error).__name__}: {one_line(error)}".rstrip(": ")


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
    """Return "rank 1" or "ranks 1 and 3"."""
    ranks = list(ranks)
    return f"rank{'s' if len(ranks) > 1 else ''} {listing(ranks, 8)}"


def as_stop(finding: Finding, reason: str) -> Finding:
    details = (*finding.details, f"Stopped, as {reason}.")
    return replace(finding, action=Action.STOP, details=details)


def limited(subject: str, *details: str, fix: str = "") -> Finding:
    """A finding about the guard itself: something that it cannot do in this run."""
    return Finding(Code.GUARD_LIMITED, Action.NONE, subject, details, advise(fix))
