"""Trials on the run's latest batches, which say whether its weights have gone bad, and why."""

from __future__ import annotations

import math
from contextlib import contextmanager
from statistics import mean
from typing import Any, Callable, Iterator, NamedTuple, Sequence

from mmguard.boundary import ErrorBoundary
from mmguard.diagnosis.input_scale import is_unusual
from mmguard.diagnosis.isolation import CopyError
from mmguard.distributed.ballots import Ballot
from mmguard.distributed.coordinator import RankCoordinator
from mmguard.rollback.bands import NARROW, TOTAL, Block, Values, fallen, pool, risen
from mmguard.rollback.kept_batches import KeptBatch, KeptBatches
from mmguard.rollback.snapshot import Snapshot
from mmguard.rollback.snapshot_store import StoredSnapshot
from mmguard.rollback.trainable import Trainable
from mmguard.rollback.trial_model import FAILED, TrialModel, trial_model

MEASURED = 6  # batches
RELEARNING_STEPS, _STABILITY_STEPS = 40, 16
_NO_GAP, _SMALL_GAP, _CLEAR_GAP = 0.05, 0.1, 0.3  # values of ``FlipTest.gap``
_BETTER = 0.1  # of a loss
_AHEAD = 0.05  # of a loss
_RELEARNING_CUTS = (1 / 5, 1 / 15), (1 / 25, 1 / 40)  # of the lr: to try, and then to train at
_STABILITY_CUTS = [1 / 3**power for power in range(1, 8)]  # a trial that diverges ends soon
_AS_GOOD = 1.1  # times the loss of the best snapshot
_ADAPTING = 3  # times a snapshot's loss: what a new objective or new layers may cost for a while


class FlipTest(NamedTuple):
    """The loss on the images as they are, and upside down. Only the boxes stay in place."""

    loss: float
    flipped_loss: float

    @property
    def gap(self) -> float:
        """The share by which flipping raises the loss, or NaN if that is unknown."""
        return self.flipped_loss / self.loss - 1 if self.loss > 0 else math.nan

    @property
    def ignores_images(self) -> bool:
        return abs(self.gap) < _NO_GAP


class Relearning(NamedTuple):
    """At ``lr``, a short training from a snapshot got further than the run has."""

    lr: float
    safe_lr: float
    present: FlipTest
    trained: FlipTest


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


class Confirmation(NamedTuple):
    """The sum of the losses now and under a snapshot, on the same batches.

    Attributes:
        better: A snapshot that does better, as it is or after ``relearning``. Without one, the
            weights are fine.
    """

    present: float
    earlier: float
    step: int
    better: StoredSnapshot | None = None
    relearning: Relearning | None = None


class Trials:
    """Each rank tries its own batches. All ranks make the same calls, and get the same answer.

    The answer is None if a rank could not try.
    """

    def __init__(
        self, run: Trainable, voters: RankCoordinator | None, boundary: ErrorBoundary
    ) -> None:
        self.step = 0
        self._run = run
        self._voters = voters
        self._boundary = boundary
        self._batches = KeptBatches()
        self._has_no_copy = False

    def keep(self, batch: object) -> None:
        """Copy a batch before the model runs, as that may change it."""
        if self._run.can_rerun and not self._has_no_copy:
            with self._optional():
                self._batches.add(batch)

    def forget(self) -> None:
        self._batches.clear()

    def compare(self, candidates: Sequence[StoredSnapshot]) -> Confirmation | None:
        """Compare the present weights with the ``candidates``, which start with the newest."""
        present = self._losses(None) if candidates else None
        if not present:
            return None
        measured = [(stored, self._losses(stored.snapshot)) for stored in candidates]
        tried = [(stored, values) for stored, values in measured if values]
        if not tried:
            return None
        better = [(s, values[TOTAL]) for s, values in tried if self._is_worse(present, values, s)]
        if not better:
            return Confirmation(present[TOTAL], tried[0][1][TOTAL], tried[0][0].step)
        best = min(loss for _, loss in better)
        stored, loss = next(pair for pair in better if pair[1] <= _AS_GOOD * best)
        return Confirmation(present[TOTAL], loss, stored.step, stored)

    def confirm(self, candidates: Sequence[StoredSnapshot], lr: float) -> Confirmation | None:
        """Compare. If the snapshots are too early to be better, train the oldest for a while."""
        tried = self.compare(candidates)
        flip = self.flip_test() if tried and not tried.better else None
        if not (tried and flip and flip.ignores_images):
            return tried
        relearning = self.relearn(candidates[-1].snapshot, lr, flip)
        return tried._replace(better=candidates[-1], relearning=relearning) if relearning else tried

    def fails(self, snapshot: Snapshot) -> bool | None:
        """Return whether most of the batches give no finite gradient under these weights."""

        def share(model: TrialModel) -> Values:
            return {"share": mean(map(model.fails, self._held_out()))}

        found = self._ask(snapshot, share)
        return found["share"] > 0.5 if found else None

    def flip_test(self, snapshot: Snapshot | None = None) -> FlipTest | None:
        found = self._ask(snapshot, self._flip_test)
        return FlipTest(**found) if found else None

    def relearn(self, snapshot: Snapshot, lr: float, present: FlipTest) -> Relearning | None:
        """For a model that ignores its images: would it learn from them at a lower lr?"""
        for cut, safe_cut in _RELEARNING_CUTS:
            trained = self._retrain(snapshot, lr * cut)
            if trained and trained.loss < present.loss and trained.gap > _SMALL_GAP:
                return Relearning(lr * cut, lr * safe_cut, present, trained)
        return None

    def beat_by_fresh_start(
        self, first: Snapshot, lr: float, present: FlipTest
    ) -> Relearning | None:
        """Test whether a fresh start at a far lower lr gets further, in half the iterations.

        A low loss alone proves nothing: some rise as a model learns, and a model that was trained
        before loses a little at any usual lr. So the fresh start must ignore its images at first,
        and clearly use them at the end.
        """
        (cut, safe_cut), start = _RELEARNING_CUTS[-1], self.flip_test(first)
        trained = self._retrain(first, lr * cut) if start and abs(start.gap) < _SMALL_GAP else None
        if not (start and trained and trained.gap > _CLEAR_GAP):
            return None
        is_ahead = trained.loss < (1 - _AHEAD) * min(present.loss, start.loss)
        return Relearning(lr * cut, lr * safe_cut, present, trained) if is_ahead else None

    def stability(
        self, snapshot: Snapshot, lr: float, latest: Sequence[object]
    ) -> Stability | None:
        """Test whether the learning rate alone makes the snapshot diverge, on this rank only."""
        run = self._run
        if self._has_no_copy or not (lr and run.can_rerun):
            return None

        def train(lr: float, rescale: bool = False) -> tuple[float, float]:
            """Return the loss that it ends at, and the std of the inputs."""
            with trial_model(run, snapshot) as model:
                model.inputs.rescales = rescale
                is_stable = model.train(batches, _STABILITY_STEPS, lr, warmup=2)
                return model.measure(batches)[TOTAL] if is_stable else math.inf, model.inputs.spread

        with self._optional():
            batches = list(map(KeptBatch, latest)) or list(self._batches)[-MEASURED:]
            if not batches:
                return None
            (loss, spread), lower = train(lr), [lr * cut for cut in _STABILITY_CUTS]
            if loss < math.inf:
                goal = loss - _BETTER * abs(loss)
                return Stability(True, next((lr for lr in lower[:2] if train(lr)[0] < goal), None))
            if is_unusual(spread, run.takes_raw_pixels) and train(lr, rescale=True)[0] < math.inf:
                return Stability(False, input_spread=spread)
            return Stability(False, next((lr for lr in lower if train(lr)[0] < math.inf), None))
        return None

    def _losses(self, snapshot: Snapshot | None) -> Values | None:
        """Return the losses of the present weights, or of the snapshot's."""
        return self._ask(snapshot, lambda model: model.measure(self._held_out()))

    def _is_worse(self, present: Values, earlier: Values, stored: StoredSnapshot) -> bool:
        """If the snapshot's own loss has risen too, then the objective or the data has changed."""
        level = [Block(stored.step, earlier, 0.0)]
        if fallen(present, level, NARROW):
            return True
        then = stored.monitor.healthy
        if (then and risen(earlier, then)) or stored.snapshot.trains_less_than(self._run.model):
            return present[TOTAL] > _ADAPTING * earlier[TOTAL] > 0
        return bool(risen(present, level, NARROW))

    def _retrain(self, snapshot: Snapshot, lr: float) -> FlipTest | None:
        """Train on the earlier batches, and measure on the later ones."""

        def train(model: TrialModel) -> Values:
            seen = list(self._batches)[: -len(self._held_out())] or list(self._batches)
            is_stable = model.train(seen, RELEARNING_STEPS, lr, warmup=10)
            return self._flip_test(model) if is_stable else FlipTest(math.inf, math.inf)._asdict()

        found = self._ask(snapshot, train) if lr else None
        return FlipTest(**found) if found else None

    def _held_out(self) -> list[KeptBatch]:
        return list(self._batches)[-min(MEASURED, (len(self._batches) + 1) // 2) :]

    def _flip_test(self, model: TrialModel) -> Values:
        batches = self._held_out()
        if not any(sample.images for sample in self._run.list_samples(batches[0].copy())):
            return FlipTest(math.inf, math.inf)._asdict()
        return FlipTest(*(model.measure(batches, turn)[TOTAL] for turn in (False, True)))._asdict()

    def _ask(
        self, snapshot: Snapshot | None, question: Callable[[TrialModel], Values]
    ) -> Values | None:
        found = None
        with self._optional():
            if self._batches:
                with trial_model(self._run, snapshot) as model:
                    found = question(model)
        if self._voters is None:
            return found
        ballots = self._voters.vote(Ballot(self.step, "a trial", figures=[found]))
        rows: list[Any] = [ballot.figures[0] if ballot.figures else None for ballot in ballots]
        if not all(rows):
            return None
        return FAILED if FAILED in rows else pool(rows, lambda values: sum(values) / len(values))

    @contextmanager
    def _optional(self) -> Iterator[None]:
        consequence = "A collapse is still reported, but not confirmed or rolled back."
        with self._boundary.optional("run a trial", consequence, any_error=True):
            try:
                yield
            except CopyError:
                self._has_no_copy = True
                self.forget()
                raise
