"""What is known about an error and its run."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from enum import Enum
from typing import Mapping

from mmguard.errors.frames import Frame
from mmguard.errors.settings import Settings

_MMDET_1 = r"anchor_heads|mmcv.runner.runner\.py|_dist_train$|mmdet.ops"


class Sign(Enum):
    """A clue that the caller finds in the run's losses, scores or config."""

    LR_JUMPED = "lr-jumped"  # just as the loss went wrong
    LOSS_ROSE = "loss-rose"  # or the gradients overflowed, before the error
    BAD_START = "bad-start"  # the first loss is huge or NaN
    ONLY_BOX_LOSS_NAN = "only-box-loss-nan"
    NEGATIVE_BOX_LOSS = "negative-box-loss"
    NO_BOX_LOSS = "no-box-loss"
    COLLAPSED = "collapsed"  # the loss is NaN, or went wrong and stayed so
    SCORE_FELL = "score-fell"
    LOSS_STALLED = "loss-stalled"
    LR_TOO_HIGH = "lr-too-high"
    ZERO_STD = "zero-std"
    FROZEN_NORM = "frozen-norm"  # and no weights are loaded
    UNDECODED_IOU = "undecoded-iou"


@dataclass(frozen=True)
class Context:
    """Whatever is not known keeps its default.

    Attributes:
        loop: "train", "val" or "test".
        step: The iteration of the last loss line before the error, and ``epoch`` its epoch.
        log: What else the run printed: its versions, config, warnings and other errors.
        is_guarded: mmguard's hook was on.
        signs: Each sign that was seen, with a sentence of evidence.
    """

    message: str = ""
    frames: tuple[Frame, ...] = ()
    loop: str = ""
    step: int = 0
    epoch: int = 0
    log: str = ""
    settings: Settings = field(default_factory=Settings)
    is_detectron2: bool = False
    is_guarded: bool = False
    signs: Mapping[Sign, str] = field(default_factory=dict)

    def passes(self, pattern: str) -> Frame | None:
        """Return the traceback's last frame with this in its file, function or source."""
        found = (f for f in reversed(self.frames) if re.search(pattern, f"{f} {f.source}"))
        return next(found, None)

    def has_file(self, pattern: str) -> bool:
        return any(re.search(pattern, frame.file) for frame in self.frames)

    @property
    def is_mmdet_1(self) -> bool:
        version = self.settings.version("MMDetection")
        if version:
            return version < (2, 0)
        return any(re.search(_MMDET_1, f"{f.file} {f.function}") for f in self.frames)

    @property
    def is_mmengine(self) -> bool:
        is_3x = self.settings.version("MMDetection") >= (3, 0)
        return is_3x or "MMEngine" in self.settings.versions or self.has_file("mmengine")
