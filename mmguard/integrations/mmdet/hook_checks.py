"""Where the hooks check the set-up and explain a low mAP. A failure costs only its own part.

The checks are imported late, as this module is loaded with every framework in the environment.
"""

from __future__ import annotations

from contextlib import ExitStack
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Callable, Mapping

from mmguard.boundary import ErrorBoundary
from mmguard.patches import Patches
from mmguard.training.guard import Guard
from mmguard.training.run import GuardedRun
from mmguard.training.weight_loading import LoadTracker, outline_of

if TYPE_CHECKING:
    from mmguard.check.live.first_batches import FirstBatches
    from mmguard.check.live.low_map_watch import LowMapWatch
    from mmguard.check.live.start import LiveCheck
    from mmguard.check.live.weights import Loaded

_CHECKING = "check the set-up", "Each batch is still checked."


class SetupChecks:
    """A part of ``GuardHook``."""

    _guard: Guard | None
    _boundary: ErrorBoundary
    # A file with its outline, from its loading until the loop starts.
    _checkpoint: tuple[str, Mapping[str, Any], LoadTracker] | None
    _first_batches: FirstBatches | None
    _to_compare: FirstBatches | None  # the same, until the first validation has ended
    _low_map: LowMapWatch | None

    def _note_checkpoint(self, file: Any, content: Mapping[str, Any], tracker: LoadTracker) -> None:
        self._checkpoint = str(file), outline_of(content), tracker

    def _check_before_training(self, guard: Guard, runner: Any, run: GuardedRun) -> None:
        with guard.boundary.optional(*_CHECKING), run.status.phase("checking the set-up"):
            from mmguard.check.live.first_batches import FirstBatches

            integration: Any = run.integration
            check = _live_check(guard, runner, integration, dict(train=integration.dataset()))
            check.before_training(self._loaded_weights(runner.iter > 0))
            self._first_batches = self._to_compare = FirstBatches(check, guard, trains=True)

    def _check_before_testing(
        self, guard: Guard, runner: Any, adapter: Any, split: str, dataset: Any
    ) -> None:
        with guard.boundary.optional(*_CHECKING):
            from mmguard.check.live.first_batches import FirstBatches

            check = _live_check(guard, runner, adapter, {split: dataset})
            check.check_checkpoint(self._loaded_weights(True), split)
            self._first_batches = FirstBatches(check, guard, trains=False)

    def _check_finished_run(self, guard: Guard, runner: Any) -> None:
        with guard.boundary.optional(*_CHECKING):
            check = _live_check(guard, runner, SimpleNamespace(model=runner.model), {})
            check.check_checkpoint(self._loaded_weights(True), "train")

    def _loaded_weights(self, exact: bool) -> Loaded | None:
        from mmguard.check.live.weights import Loaded
        from mmguard.check.rules.weights import Weights

        if not self._checkpoint:
            return None
        file, outline, tracker = self._checkpoint
        return Loaded(Weights(file, "load_from", exact), outline, tracker)

    def _before_batch(self, batch: Any) -> None:
        if self._first_batches:
            with self._boundary.optional(*_CHECKING):
                self._first_batches.before_batch(batch)

    def _after_batch(self, is_last: bool) -> None:
        watch, self._first_batches = self._first_batches, None
        if watch:
            with self._boundary.optional(*_CHECKING), ExitStack() as stack:
                stack.callback(watch.close)
                if watch.after_batch(is_last):
                    self._first_batches = watch
                    stack.pop_all()

    def _begin_comparing(self, patches: Patches) -> None:
        """``patches`` ends with the validation."""
        if self._to_compare:
            with self._boundary.optional(*_CHECKING):
                self._to_compare.watch_validation(patches)

    def _compare_batch(self, batch: Any) -> None:
        if self._to_compare:
            with self._boundary.optional(*_CHECKING):
                self._to_compare.see_validation(batch)

    def _end_comparing(self, dataset: Any) -> None:
        watch, self._to_compare = self._to_compare, None
        if watch:
            with self._boundary.optional(*_CHECKING):
                watch.check.report(watch.splits.compare(dataset))

    def _watch_map(self, runner: Any, use: Callable[[LowMapWatch], None]) -> None:
        """Call ``use`` with the run's watch, on the rank that has the metric."""
        if self._guard and runner.rank == 0:
            with self._boundary.optional("explain a low mAP", "The metric is unaffected."):
                from mmguard.check.live.low_map_watch import LowMapWatch

                self._low_map = self._low_map or LowMapWatch(self._guard)
                use(self._low_map)


def _live_check(guard: Guard, runner: Any, adapter: Any, datasets: Mapping[str, Any]) -> LiveCheck:
    from mmguard.check.live.start import LiveCheck

    return LiveCheck(guard, runner, adapter, datasets)
