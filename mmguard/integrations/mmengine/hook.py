"""``NanGuardHook`` for MMEngine."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, Callable

from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from mmguard.boundary import shielded
from mmguard.findings import Position
from mmguard.integrations import has_mmcv_runner
from mmguard.integrations.mmdet.classes import class_list, heads_of
from mmguard.integrations.mmdet.hook import GuardHook, first_guard_hook
from mmguard.integrations.mmdet.pipeline import describe_replaceable
from mmguard.integrations.mmdet.scoring import Training, has_learned
from mmguard.integrations.mmengine.adapter import (
    RunnerAdapter,
    bare_model,
    has_unknown_wrapper,
)
from mmguard.integrations.mmengine.checkpoints import guard_checkpoints, guard_the_next_write
from mmguard.integrations.mmengine.integration import MMEngineIntegration
from mmguard.integrations.mmengine.predictions import (
    read_detections,
    read_files,
    read_predictions,
)
from mmguard.integrations.mmengine.stock_bugs import fix_ssd_heads
from mmguard.integrations.mmengine.train_step import MMEngineStep
from mmguard.patches import Patches
from mmguard.training.checkpoints import NOT_WRITTEN
from mmguard.training.dataloader import LoaderWatch
from mmguard.training.evaluation import WATCHING, Evaluation
from mmguard.training.guard import Guard
from mmguard.training.run import GuardedRun
from mmguard.training.safe_saves import SafeSaves
from mmguard.training.weight_loading import LoadTracker

if TYPE_CHECKING:
    from mmengine.runner import BaseLoop, Runner

_SAVED_PARTS = ("state_dict", "ema_state_dict", "optimizer")
_LOOPS = {"_train_loop": "train", "_val_loop": "validation", "_test_loop": "test"}
# What a runner does between ``before_run`` and its loop.
_PREPARATIONS = ("_init_model_weights", "load_or_resume", "_maybe_compile")


@HOOKS.register_module(force=True)
class NanGuardHook(GuardHook, Hook):
    __doc__ = GuardHook.__doc__
    if not has_mmcv_runner():  # else ``mmguard.NanGuardHook`` is the hook for that runner
        __module__ = "mmguard"  # for pickles

    # After EMAHook (50), which swaps the weights. Before LoggerHook (60), which logs the counters.
    priority = 55

    def _reset(self) -> None:
        super()._reset()
        self._loaded_meta: dict[str, Any] = {}
        self._loaded: LoadTracker | None = None
        self._evaluation: Evaluation | None = None
        self._evaluated: object = None  # its dataset
        self._latest_run: GuardedRun | None = None  # it outlives training, for a save by hand
        self._saves: SafeSaves | None = None
        self._wrapped_loops: list[object] = []
        with self._boundary.optional("watch the dataloader", "Failing samples may end the run."):
            from mmengine.runner import IterBasedTrainLoop

            self._early_patches.wrap(IterBasedTrainLoop, "__init__", _start_tolerant_workers)

    def before_run(self, runner: Runner) -> None:
        if not self._is_in_loop:  # else another hook evaluates in the middle of training
            self._wrapped_loops = []
            self._open(runner)
        self._wrap_runner(runner)

    @shielded
    def after_run(self, runner: Runner) -> None:
        if self._guard and not self._is_in_loop:
            self._guard.close()

    def before_train(self, runner: Runner) -> None:
        if self._guard is None and not self._boundary.is_off:  # the loop is driven by hand
            self._open(runner)
        self._start_training(runner)

    @shielded
    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: object = None) -> None:
        if self._run:
            epoch = runner.epoch + 1 if _by_epoch(runner) else None
            self._step.begin_iteration(Position(epoch, batch_idx + 1, runner.iter + 1), data_batch)
            self._before_batch(data_batch)

    @shielded
    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: object = None, outputs: object = None
    ) -> None:
        if not self._run:
            return
        self._step.end_iteration()
        self._after_batch(runner.iter + 1 >= runner.max_iters)
        # The logger repeats a scalar's latest value, so only changes need a place in its history.
        for name, value in self._run.state.scalars().items():
            if value != self._published.get(name):
                runner.message_hub.update_scalar(f"train/{name}", value)
                self._published[name] = value

    @shielded
    def after_train(self, runner: Runner) -> None:
        if self._guard:
            self._guard.finish_run()

    @shielded
    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        run = self._latest_run
        if run:
            saved = {f"checkpoint's {k}": checkpoint[k] for k in _SAVED_PARTS if k in checkpoint}
            run.require_finite(saved, NOT_WRITTEN)
            checkpoint["meta"]["mmguard"] = run.state.dump()
        if self._saves and not self._run:
            guard_the_next_write(self._saves)

    @shielded
    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        """Despite its name, this comes before the weights are loaded."""
        meta = checkpoint.get("meta") or {}
        self._loaded_meta = {key: meta[key] for key in ("iter", "mmguard") if key in meta}
        if self._latest_run or has_unknown_wrapper(runner):
            return
        with self._boundary.optional("check the checkpoint", "It is loaded all the same."):
            self._loaded = self._loaded or LoadTracker(runner.model)
            self._loaded.expect(checkpoint.get("state_dict", checkpoint))
            if self._options.check_first and runner.rank == 0:
                file = runner._load_from or "the checkpoint"
                self._note_checkpoint(file, checkpoint, self._loaded)

    @shielded
    def before_val_epoch(self, runner: Runner) -> None:
        if self._evaluation:  # by now EMAHook has swapped its weights in
            self._evaluation.check_weights(self._loaded)

    @shielded
    def before_val_iter(self, runner: Runner, batch_idx: int, data_batch: object = None) -> None:
        if self._evaluation:
            self._evaluation.before_batch(data_batch, read_files)
            if self._run:
                self._compare_batch(data_batch)
            else:
                self._before_batch(data_batch)

    @shielded
    def after_val_iter(
        self, runner: Runner, batch_idx: int, data_batch: object = None, outputs: Any = None
    ) -> None:
        if self._evaluation:
            self._evaluation.after_batch(lambda: read_predictions(outputs))
            self._watch_map(runner, lambda watch: watch.add(read_detections(outputs)))
            if not self._run:
                self._after_batch(False)

    @shielded
    def after_val_epoch(self, runner: Runner, metrics: dict[str, float] | None = None) -> None:
        def conclude(watch: Any) -> None:
            done = runner.iter if self._run else self._loaded_meta.get("iter", 0)
            training = Training(done, runner.max_iters if self._run else 0)
            watch.conclude(metrics or {}, bare_model(runner), self._evaluated, training)

        if self._evaluation:
            if self._run:
                self._end_comparing(self._evaluated)
            self._watch_map(runner, conclude)
            with self._boundary.optional(*WATCHING):
                if has_learned(metrics or {}):
                    self._evaluation.note_good_score()

    after_test_epoch = after_val_epoch
    before_test_epoch = before_val_epoch
    before_test_iter = before_val_iter
    after_test_iter = after_val_iter

    @shielded
    def _wrap_runner(self, runner: Runner) -> None:
        guard = self._guard
        assert guard is not None
        for head in fix_ssd_heads(runner.model):
            guard.early_notes.append(
                f"mmguard set {head}.loss_cls to None, without which it cannot predict"
            )
        if not isinstance(getattr(runner, "_train_loop", None), dict):  # so it will not be built
            self._early_patches.close()
        for name in _PREPARATIONS:
            if hasattr(runner, name) and not self._is_in_loop:
                guard.patches.wrap(runner, name, self._close_on_error)
        for attribute, name in _LOOPS.items():
            loop = getattr(runner, attribute, None)
            if hasattr(type(loop), "run") and loop not in self._wrapped_loops:
                self._wrapped_loops.append(loop)
                guard.patches.wrap(loop, "run", self._loop_runner(guard, runner, loop, name))

    def _loop_runner(
        self, guard: Guard, runner: Runner, loop: BaseLoop, name: str
    ) -> Callable[..., object]:
        def run(stock: Callable[..., object], *args: object, **kwargs: object) -> object:
            work = partial(stock, *args, **kwargs)
            if name != "train":
                work = partial(self._evaluate, guard, runner, loop, name, work)
            result = self._close_on_error(work)
            if not self._is_in_loop:
                guard.close()
            return result

        return run

    @shielded
    def _start_training(self, runner: Runner) -> None:
        guard = self._guard
        assert guard is not None
        self._loaded = None  # fine-tuning starts from a head that does not fit
        # load_from also passes through after_load_checkpoint, but starts at iteration 0.
        meta, self._loaded_meta = self._loaded_meta, {}
        stored = meta.get("mmguard") if 0 < runner.iter == meta.get("iter") else None
        integrate = partial(MMEngineIntegration, runner, guard)
        # At iteration 0 the EMA is still a copy of uninitialised memory.
        run = self._start_run(guard, runner, integrate, stored, has_ema=runner.iter > 0)
        integration, self._latest_run = run.integration, run
        assert isinstance(integration, MMEngineIntegration)
        if self._options.rollback and runner.iter == 0 and not run.policy.cannot_skip:
            # The EMA's first update does the same, but a rollback may go back to before it.
            for average in integration.train_state().modules[1:]:
                average.get_submodule("module").load_state_dict(integration.model.state_dict())
        loaders = LoaderWatch(lambda loader: loader is integration.loader(), describe_replaceable)
        loaders.start(run.patches)
        self._step = MMEngineStep(runner, run, integration, loaders)
        self._published: dict[str, float] = {}
        self._saves = guard_checkpoints(runner, run)

    def _evaluate(
        self, guard: Guard, runner: Runner, loop: BaseLoop, name: str, stock: Callable[[], object]
    ) -> object:
        outer, self._evaluation = (self._evaluation, self._evaluated), None
        try:
            with guard.boundary.optional(*WATCHING):
                self._evaluation = self._watch_loop(guard, runner, loop, name)
            self._checkpoint = None
            return self._evaluation.run(stock) if self._evaluation else stock()
        finally:
            self._evaluation, self._evaluated = outer

    def _watch_loop(self, guard: Guard, runner: Runner, loop: BaseLoop, name: str) -> Evaluation:
        adapter = RunnerAdapter(runner, "float16" if getattr(loop, "fp16", False) else None, False)
        metrics = getattr(getattr(loop, "evaluator", None), "metrics", ())
        by_file = any(getattr(metric, "_coco_api", None) is not None for metric in metrics)
        dataset = self._evaluated = getattr(getattr(loop, "dataloader", None), "dataset", None)
        classes = class_list(adapter.model, dataset, by_file)
        position = Position(None, 0, 0, name)
        if self._run:
            position = Position(runner.epoch if _by_epoch(runner) else None, 0, runner.iter, name)
        evaluation = Evaluation(guard, adapter, heads_of(adapter.model), classes, position)
        if self._run:
            self._begin_comparing(evaluation.patches)
        elif self._options.check_first and runner.rank == 0:
            split = "test" if name == "test" else "val"
            self._check_before_testing(guard, runner, adapter, split, dataset)
        step = "test_step" if name == "test" else "val_step"
        if hasattr(runner.model, step):
            evaluation.patches.wrap(runner.model, step, evaluation.predict)
        return evaluation


def _by_epoch(runner: Runner) -> bool:
    return not hasattr(runner.train_loop, "dataloader_iterator")


def _start_tolerant_workers(
    stock: Callable[..., None], loop: BaseLoop, *args: object, **kwargs: object
) -> None:
    """An iteration-based loop starts its workers in its constructor, before any hook is called.

    Restarting them would change the order of the data. A runner without the hook is not affected.
    """

    def trains(loader: object) -> bool:
        return loader is getattr(loop, "dataloader", None) and bool(first_guard_hook(loop.runner))

    with Patches() as patches:
        LoaderWatch(trains, describe_replaceable).start(patches)
        stock(loop, *args, **kwargs)
