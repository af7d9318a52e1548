"""Trials on the run's latest batches, which say whether its weights have gone bad, and why."""

from __future__ import annotations

import copy
import math
from collections import deque
from statistics import mean
from typing import Any, Callable, NamedTuple, Sequence

from mmguard.boundary import ErrorBoundary
from mmguard.diagnosis.input_scale import is_unusual
from mmguard.distributed.ballots import Ballot
from mmguard.distributed.coordinator import RankCoordinator
from mmguard.rollback.bands import TOTAL, Values, pool
from mmguard.rollback.snapshot import Snapshot
from mmguard.rollback.trainable import Trainable
from mmguard.rollback.trial_model import FAILED, TrialModel, can_try, trial_model
from mmguard.targets.samples import Sample

KEPT, MEASURED = 20, 6  # batches
RELEARNING_STEPS, _STABILITY_STEPS = 40, 16
_MAX_BYTES = 256e6  # of the images that are kept
_BLIND = 0.05  # by which turning the images raises the loss, at most
_BETTER = 0.1  # of a loss
_RELEARNING_CUTS = 1 / 5, 1 / 25
_STABILITY_CUTS = [1 / 3**power for power in range(1, 8)]  # a trial that diverges ends soon


class Sight(NamedTuple):
    """The loss on the images as they are, and upside down. Only the boxes stay in place."""

    loss: float
    turned: float

    @property
    def is_blind(self) -> bool:
        return self.loss > 0 and abs(self.turned - self.loss) < _BLIND * self.loss

    def beats(self, blind: Sight) -> bool:
        return self.loss < blind.loss and self.turned > (1 + 2 * _BLIND) * self.loss


class Relearning(NamedTuple):
    """At ``lr``, a short training from a snapshot got further than the run has."""

    lr: float
    present: Sight
    trained: Sight


class Stability(NamedTuple):
    """How a short training from a snapshot went.

    Attributes:
        is_stable: Whether it did not diverge at the run's own lr.
        better_lr: The highest lr that is stable, if the run's own is not. Otherwise a lower one
            that gets further, if there is one.
        input_spread: The std of the inputs, if the run's own lr is stable once that is 1.
    """

    is_stable: bool
    better_lr: float | None = None
    input_spread: float | None = None


class Trials:
    """Each rank tries its own batches. All ranks must ask alike, and all get the same answer.

    The answer is None if a rank could not try.
    """

    def __init__(
        self, run: Trainable, voters: RankCoordinator | None, boundary: ErrorBoundary
    ) -> None:
        self.step = 0
        self._run = run
        self._voters = voters
        self._boundary = boundary
        self._batches: deque[Any] = deque(maxlen=KEPT)

    def keep(self, batch: Any, samples: Sequence[Sample]) -> None:
        """Copy a batch before the model runs, as that may change it."""
        size = sum(t.numel() * t.element_size() for s in samples for t in (*s.images, *s.clouds))
        while len(self._batches) > max(1, _MAX_BYTES / (size or 1) - 1):
            self._batches.popleft()
        with self._optional():
            self._batches.append(copy.deepcopy(batch))

    def forget(self) -> None:
        self._batches.clear()

    def losses(self, snapshot: Snapshot | None = None) -> Values | None:
        """Return the losses of the present weights, or of the snapshot's."""
        return self._ask(snapshot, lambda model: model.measure(self._held_out()))

    def fails(self, snapshot: Snapshot) -> bool | None:
        """Return whether most of the batches give no finite gradient under these weights."""

        def share(model: TrialModel) -> Values:
            return {"share": mean(map(model.fails, self._held_out()))}

        found = self._ask(snapshot, share)
        return found and found["share"] > 0.5

    def relearn(self, snapshot: Snapshot, lr: float) -> Relearning | None:
        """If the model ignores its images, see whether it would learn from them at a lower lr."""
        found = self._ask(None, self._sight)
        present = found and Sight(**found)
        if not (present and present.is_blind and lr):
            return None
        for cut in _RELEARNING_CUTS:

            def train(model: TrialModel, lower: float = lr * cut) -> Values:
                seen = list(self._batches)[: -len(self._held_out())] or list(self._batches)
                is_stable = model.train(seen, RELEARNING_STEPS, lower, warmup=10)
                return self._sight(model) if is_stable else Sight(math.inf, math.inf)._asdict()

            found = self._ask(snapshot, train)
            if found and Sight(**found).beats(present):
                return Relearning(lr * cut, present, Sight(**found))
        return None

    def stability(self, snapshot: Snapshot, lr: float, batches: Sequence[Any]) -> Stability | None:
        """See whether the learning rate by itself ruins the snapshot. No other rank takes part."""
        batches, run = batches or list(self._batches)[-MEASURED:], self._run

        def train(lr: float, rescale: bool = False) -> tuple[float, float]:
            """Return the loss that it ends at, and the std of the inputs."""
            with trial_model(run, snapshot) as model:
                model.inputs.rescales = rescale
                is_stable = model.train(batches, _STABILITY_STEPS, lr, warmup=2)
                return model.measure(batches)[TOTAL] if is_stable else math.inf, model.inputs.spread

        with self._optional():
            if not (batches and lr and can_try(run)):
                return None
            (loss, spread), lower = train(lr), [lr * cut for cut in _STABILITY_CUTS]
            if loss < math.inf:
                goal = loss - _BETTER * abs(loss)
                return Stability(True, next((lr for lr in lower[:2] if train(lr)[0] < goal), None))
            if is_unusual(spread, run.takes_raw_pixels) and train(lr, rescale=True)[0] < math.inf:
                return Stability(False, input_spread=spread)
            return Stability(False, next((lr for lr in lower if train(lr)[0] < math.inf), None))
        return None

    def _held_out(self) -> list[Any]:
        return list(self._batches)[-min(MEASURED, (len(self._batches) + 1) // 2) :]

    def _sight(self, model: TrialModel) -> Values:
        batches = self._held_out()
        if not any(sample.images for sample in self._run.list_samples(batches[0])):
            return Sight(math.inf, math.inf)._asdict()
        return Sight(*(model.measure(batches, turn)[TOTAL] for turn in (False, True)))._asdict()

    def _ask(self, snapshot: Snapshot | None, question: Callable[[TrialModel], Values]) -> Any:
        found = None
        with self._optional():
            if self._batches and can_try(self._run):
                with trial_model(self._run, snapshot) as model:
                    found = question(model)
        if self._voters is None:
            return found
        ballots = self._voters.vote(Ballot(self.step, "a trial", figures=[found]))
        rows: list[Any] = [ballot.figures[0] if ballot.figures else None for ballot in ballots]
        if not all(rows):
            return None
        return FAILED if FAILED in rows else pool(rows, lambda values: sum(values) / len(values))

    def _optional(self) -> Any:
        consequence = "A collapse is still told, but not confirmed or rolled back."
        return self._boundary.optional("run a trial", consequence, any_error=True)
