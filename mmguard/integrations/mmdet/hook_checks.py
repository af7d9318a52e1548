"""Where the hooks check the set-up and explain a low mAP. A failure costs only its own part.

The checks are imported late, as this module is loaded with every framework in the environment.
"""

from __future__ import annotations

from contextlib import ExitStack
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Callable, Mapping, Union

from mmguard.boundary import ErrorBoundary
from mmguard.patches import Patches
from mmguard.training.guard import Guard
from mmguard.training.run import GuardedRun
from mmguard.training.weight_loading import LoadTracker, outline_of

if TYPE_CHECKING:
    from mmcv.runner import BaseRunner
    from mmengine.runner import Runner

    from mmguard.check.live.first_batches import FirstBatches
    from mmguard.check.live.low_map import LowMapWatch
    from mmguard.check.live.start import LiveCheck
    from mmguard.integrations.mmdet.adapter import DetectorAdapter

    AnyRunner = Union[BaseRunner, Runner]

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

    def _note_checkpoint(
        self, file: object, content: Mapping[str, Any], tracker: LoadTracker
    ) -> None:
        self._checkpoint = str(file), outline_of(content), tracker

    def _check_before_training(self, guard: Guard, runner: AnyRunner, run: GuardedRun) -> None:
        with guard.boundary.optional(*_CHECKING), run.status.phase("checking the set-up"):
            from mmguard.check.live.first_batches import FirstBatches

            integration: Any = run.integration
            datasets = dict(train=integration.dataset())
            check = self._live_check(guard, runner, integration, datasets, exact=runner.iter > 0)
            check.before_training()
            self._first_batches = self._to_compare = FirstBatches(check, guard, trains=True)

    def _check_before_testing(
        self, guard: Guard, runner: AnyRunner, adapter: DetectorAdapter, split: str, dataset: object
    ) -> None:
        with guard.boundary.optional(*_CHECKING):
            from mmguard.check.live.first_batches import FirstBatches

            check = self._live_check(guard, runner, adapter, {split: dataset})
            check.check_checkpoint()
            self._first_batches = FirstBatches(check, guard, trains=False)

    def _check_finished_run(self, guard: Guard, runner: AnyRunner) -> None:
        with guard.boundary.optional(*_CHECKING):
            adapter: Any = SimpleNamespace(model=runner.model)
            self._live_check(guard, runner, adapter, dict(train=None)).check_checkpoint()

    def _live_check(
        self,
        guard: Guard,
        runner: AnyRunner,
        adapter: DetectorAdapter,
        datasets: Mapping[str, object],
        exact: bool = True,
    ) -> LiveCheck:
        """``exact`` is False if a loaded checkpoint is only a start for fine-tuning."""
        from mmguard.check.live.project import LiveProject, Loaded
        from mmguard.check.live.start import LiveCheck
        from mmguard.integrations.mmdet.framework import Weights

        project = LiveProject(runner, adapter, datasets, guard.options.num_classes)
        if self._checkpoint:
            file, outline, tracker = self._checkpoint
            project.loaded = Loaded(Weights(file, "load_from", exact), outline, tracker)
        return LiveCheck(guard, project)

    def _before_batch(self, batch: object) -> None:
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

    def _compare_batch(self, batch: object) -> None:
        if self._to_compare:
            with self._boundary.optional(*_CHECKING):
                self._to_compare.see_validation(batch)

    def _end_comparing(self, dataset: object) -> None:
        watch, self._to_compare = self._to_compare, None
        if watch:
            with self._boundary.optional(*_CHECKING):
                watch.check.report(watch.splits.compare(dataset))

    def _watch_map(self, runner: AnyRunner, use: Callable[[LowMapWatch], None]) -> None:
        """Call ``use`` with the run's watch, on the rank that has the metric."""
        if self._guard and runner.rank == 0:
            with self._boundary.optional("explain a low mAP", "The metric is unaffected."):
                from mmguard.check.live.low_map import LowMapWatch

                self._low_map = self._low_map or LowMapWatch(self._guard)
                use(self._low_map)
