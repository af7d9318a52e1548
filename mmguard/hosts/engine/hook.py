"""``NanGuardHook`` for MMEngine."""

from __future__ import annotations

import functools
from contextlib import nullcontext
from typing import Any, Callable

from mmengine.hooks import CheckpointHook, Hook
from mmengine.registry import HOOKS

from mmguard.findings import Position
from mmguard.guard.evaluation import Evaluation
from mmguard.guard.loading import LoadWatch
from mmguard.guard.ranks.pulse import EVALUATING
from mmguard.guard.run import Guard
from mmguard.hosts.base import GuardHook, first_guard_hook
from mmguard.hosts.checkpoints import guard_saving, live_state
from mmguard.hosts.classes import class_list
from mmguard.hosts.engine.bench import LiveBench, averages_of, bare_model, obstacle
from mmguard.hosts.engine.optimizers import members
from mmguard.hosts.engine.predictions import read_files, read_predictions
from mmguard.hosts.engine.stock_bugs import mend_ssd_heads
from mmguard.hosts.engine.train_step import GuardedStep
from mmguard.patches import Patches, around

_SAVED_PARTS = ("state_dict", "ema_state_dict", "optimizer")


@HOOKS.register_module(force=True)
class NanGuardHook(GuardHook, Hook):
    __doc__ = GuardHook.__doc__

    # After the user's hooks and EMAHook (50), which may change the batch or the checkpoint.
    # Before LoggerHook (60), which prints the counters.
    priority = 55

    def _prepare_host(self) -> None:
        self._loaded_meta: dict[str, Any] = {}
        self._loaded: LoadWatch | None = None
        self._evaluation: Evaluation | None = None
        self._latest_guard: Guard | None = None  # it outlives training, for a save by hand
        self._loops = Patches()
        _watch_loaders_early()

    def before_run(self, runner: Any) -> None:
        if self._is_duplicate(runner):
            runner.logger.warning("mmguard: NanGuardHook is given twice; only the first is used")
            return
        for head in mend_ssd_heads(runner.model):
            runner.logger.info(
                f"mmguard set {head}.loss_cls to None, without which it cannot predict"
            )
        self._loops.remove_all()
        wrappers: dict[str, Callable[..., Any]] = {
            "_train_loop": self._follow,
            "_val_loop": functools.partial(self._evaluate, runner, "validation"),
            "_test_loop": functools.partial(self._evaluate, runner, "test"),
        }
        loops = ((getattr(runner, name, None), wrapper) for name, wrapper in wrappers.items())
        built = ((loop, wrapper) for loop, wrapper in loops if hasattr(type(loop), "run"))
        self._loops = Patches(around(loop, "run", wrapper) for loop, wrapper in built)
        self._loops.apply()

    def after_run(self, runner: Any) -> None:
        self._loops.remove_all()

    def before_train(self, runner: Any) -> None:
        if self._is_duplicate(runner):
            return
        self._patches.remove_all()
        self._loaded = None  # fine-tuning starts from a head that does not fit
        host, loader = LiveBench(runner), runner.train_dataloader
        guard = self._latest_guard = self._start_guard(
            runner, host, loader.dataset, runner.cfg.get("model"), host.obstacle
        )
        self._step = GuardedStep(runner, host.model, guard)
        self._published: dict[str, float] = {}
        # load_from also passes through after_load_checkpoint, but starts at iteration 0.
        if "mmguard" in self._loaded_meta and 0 < runner.iter == self._loaded_meta.get("iter"):
            self._restore(guard, self._loaded_meta["mmguard"])
        # At iteration 0 the EMA is still a copy of uninitialised memory.
        guard.require_finite(_live_state(runner, averages=runner.iter > 0), "start")
        if self._options.rollback and runner.iter == 0 and not host.obstacle:
            # The EMA's first update does the same, but a rollback may go back to before it.
            for average in averages_of(runner):
                average.module.load_state_dict(host.model.state_dict())
        self._check_first(runner, guard, loader.dataset)
        self._watch_loader(loader)
        state = functools.partial(_live_state, runner, averages=True)
        self._patches = Patches(
            guard_saving(hook, name, guard, state, functools.partial(vars(hook).get, "last_ckpt"))
            for hook in runner.hooks
            if isinstance(hook, CheckpointHook)
            for name in ("_save_checkpoint", "_save_best_checkpoint")
            if name == "_save_checkpoint" or hook.save_best
        )
        self._patches.apply()

    def before_train_epoch(self, runner: Any) -> None:
        if self._guard:
            self._guard.checks.buffers.rescan()

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        if self._guard:
            epoch = runner.epoch + 1 if _by_epoch(runner) else None
            position = Position(epoch, batch_idx + 1, runner.iter + 1)
            self._open(self._guard, position, data_batch)
            self._step.arm()

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if not self._guard:
            return
        self._step.settle()
        self._guard.settle()
        # The logger repeats a scalar's latest value, so only changes need a place in its history.
        for name, value in self._guard.state.scalars().items():
            if value != self._published.get(name):
                runner.message_hub.update_scalar(f"train/{name}", value)
                self._published[name] = value

    def after_train(self, runner: Any) -> None:
        self._patches.remove_all()
        if self._guard:
            self._step.readmit_hooks()
        self._finish()

    def before_save_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        if guard := self._latest_guard:
            saved = {f"checkpoint's {k}": checkpoint[k] for k in _SAVED_PARTS if k in checkpoint}
            guard.require_finite(saved, "checkpoint")
            checkpoint["meta"]["mmguard"] = guard.state.dump()

    def after_load_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        """Despite its name, this comes before the weights are loaded."""
        meta = checkpoint.get("meta") or {}
        self._loaded_meta = {key: meta[key] for key in ("iter", "mmguard") if key in meta}
        if not (self._latest_guard or obstacle(runner.model)):
            self._loaded = self._loaded or LoadWatch(runner.model)
            self._loaded.expect(checkpoint.get("state_dict", checkpoint))

    def before_val_epoch(self, runner: Any) -> None:
        if self._evaluation:  # by now EMAHook has swapped its weights in
            self._evaluation.check_weights(self._loaded)

    def before_val_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        if self._evaluation:
            self._evaluation.open(data_batch, read_files(data_batch))

    def after_val_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if self._evaluation:
            self._evaluation.check(lambda: read_predictions(outputs))

    before_test_epoch = before_val_epoch
    before_test_iter = before_val_iter
    after_test_iter = after_val_iter

    def _evaluate(self, runner: Any, name: str, run: Callable[[], Any]) -> Any:
        loop, model = runner.test_loop if name == "test" else runner.val_loop, bare_model(runner)
        metrics = getattr(getattr(loop, "evaluator", None), "metrics", ())
        indexed = any(hasattr(metric, "cat_ids") for metric in metrics)
        by_file = any(getattr(metric, "_coco_api", None) is not None for metric in metrics)
        classes = class_list(model, getattr(loop.dataloader, "dataset", None), indexed, by_file)
        position = Position(None, 0, 0, name)
        if self._guard:
            position = Position(runner.epoch if _by_epoch(runner) else None, 0, runner.iter, name)
        chore = self._guard.chore(EVALUATING, position) if self._guard else nullcontext()
        self._evaluation = self._new_evaluation(runner, LiveBench(runner, loop), classes, position)
        try:
            with chore, self._evaluation:
                return run()
        finally:
            self._evaluation = None


def _by_epoch(runner: Any) -> bool:
    return not hasattr(runner.train_loop, "dataloader_iterator")


def _live_state(runner: Any, averages: bool) -> dict[str, Any]:
    optimizers = [wrapper.optimizer for wrapper in members(runner.optim_wrapper)]
    state = live_state(bare_model(runner), optimizers)
    if averages:
        state["EMA"] = {k: v for m in averages_of(runner) for k, v in m.state_dict().items()}
    return state


@functools.lru_cache(maxsize=None)
def _watch_loaders_early() -> None:
    """Let the hook see an iteration-based loop's loader before its workers start.

    That loop starts them in its constructor, before any hook is called, and restarting them would
    change the order of the data. This does nothing to a runner without the hook.
    """
    from mmengine.runner import BaseLoop, IterBasedTrainLoop

    stock = BaseLoop.__init__

    @functools.wraps(stock)
    def init(loop: Any, *args: Any, **kwargs: Any) -> None:
        stock(loop, *args, **kwargs)
        if isinstance(loop, IterBasedTrainLoop) and (hook := first_guard_hook(loop.runner)):
            hook._watch_loader(loop.dataloader)

    BaseLoop.__init__ = init
