"""``NanGuardHook`` for MMCV 1.x."""

from __future__ import annotations

import functools
from typing import Any, Callable

from mmcv.runner import (
    HOOKS,
    BaseRunner,
    CheckpointHook,
    Hook,
    OptimizerHook,
    iter_based_runner,
)
from mmcv.utils import Registry

from mmguard.findings import Position
from mmguard.guard.ranks.pulse import EVALUATING
from mmguard.guard.run import Guard
from mmguard.hosts.base import GuardHook, first_guard_hook
from mmguard.hosts.checkpoints import guard_saving, live_state
from mmguard.hosts.classes import class_list
from mmguard.hosts.mmcv1.batches import read_files, read_results
from mmguard.hosts.mmcv1.bench import LiveBench, latest_checkpoint, optimizers
from mmguard.hosts.mmcv1.train_step import GuardedStep
from mmguard.patches import Patch, Patches, around

_SCOPED = HOOKS.children.get("mmguard") or Registry("hook", parent=HOOKS, scope="mmguard")


@HOOKS.register_module(force=True)
@_SCOPED.register_module(force=True)  # for type='mmguard.NanGuardHook'
class NanGuardHook(GuardHook, Hook):
    __doc__ = GuardHook.__doc__

    def _prepare_host(self) -> None:
        self._stored: Any = None
        self._loops = Patches()
        self._early = Patches()
        _watch_resumes()

    def before_run(self, runner: Any) -> None:
        if self._is_duplicate(runner):
            runner.logger.warning("mmguard: NanGuardHook is given twice; only the first is used")
            return
        self._loops.remove_all()
        self._patches.remove_all()
        self._guard = None
        self._loops = Patches([around(runner, "train", functools.partial(self._train, runner))])
        self._loops.append(around(runner, "val", self._follow))
        self._loops.apply()
        if isinstance(runner, iter_based_runner.IterBasedRunner):
            self._early = Patches([around(iter_based_runner, "IterLoader", self._iter_loader)])
            self._early.apply()

    def after_run(self, runner: Any) -> None:
        self._loops.remove_all()
        self._patches.remove_all()
        if self._guard:
            self._step.readmit_hooks()
        self._finish()

    def before_train_epoch(self, runner: Any) -> None:
        if self._guard:
            self._guard.checks.buffers.rescan()

    def before_train_iter(self, runner: Any) -> None:
        if self._guard:
            self._step.arm()

    def after_train_iter(self, runner: Any) -> None:
        if self._guard:
            self._step.after_iteration()

    def _iter_loader(self, stock: Callable[[Any], Any], loader: Any) -> Any:
        """Watch the first loader of an iteration-based run before this starts its workers."""
        self._early.remove_all()
        self._watch_loader(loader)
        return stock(loader)

    def _train(self, runner: Any, stock: Callable[..., None], loader: Any, **kwargs: Any) -> None:
        """Run an epoch, or an iteration. Only here is the loader known, and every hook ready."""

        def train() -> None:
            if self._guard is None:
                self._start(runner, getattr(loader, "_dataloader", loader))
            if not hasattr(loader, "_dataloader"):
                self._watch_loader(loader)
            stock(loader, **kwargs)

        self._follow(train)

    def _start(self, runner: Any, loader: Any) -> None:
        self._early.remove_all()
        model = getattr(runner.model, "module", runner.model)
        stepper = next((hook for hook in runner.hooks if isinstance(hook, OptimizerHook)), None)
        averages = [n for h in runner.hooks for n in getattr(h, "param_ema_buffer", {}).values()]
        host = LiveBench(runner, "" if stepper else "the model steps its optimizer by itself")
        obstacle = host.obstacle if runner.world_size > 1 else ""
        guard = self._start_guard(runner, host, loader.dataset, None, obstacle, averages)
        opened, settled = (functools.partial(f, runner, guard) for f in (self._opened, _settled))
        self._step = GuardedStep(runner, model, stepper, guard, opened, settled)
        if self._stored and runner.iter > 0:  # load_from starts at iteration 0
            self._restore(guard, self._stored)
        state = functools.partial(live_state, model, optimizers(runner))
        guard.require_finite(state(), "start")
        self._check_first(runner, guard, loader.dataset)

        def save(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            guard.require_finite(state(), "checkpoint")
            with Patch(runner, "meta", {**(runner.meta or {}), "mmguard": guard.state.dump()}):
                stock(*args, **kwargs)

        latest = functools.partial(latest_checkpoint, runner)
        self._patches = Patches([around(runner, "save_checkpoint", save)])
        for hook in runner.hooks:
            if isinstance(hook, CheckpointHook):
                self._patches.append(guard_saving(hook, "_save_checkpoint", guard, state, latest))
            elif hasattr(hook, "_do_evaluate"):
                evaluate = functools.partial(self._evaluate, hook, model, guard)
                self._patches.append(around(hook, "_do_evaluate", evaluate))
        self._patches.apply()

    def _opened(self, runner: Any, guard: Guard, batch: Any) -> None:
        inner = runner.inner_iter if _by_epoch(runner) else runner.iter
        position = Position(_epoch(runner), inner + 1, runner.iter + 1)
        self._open(guard, position, batch)

    def _evaluate(
        self, hook: Any, model: Any, guard: Guard, stock: Callable[[Any], None], runner: Any
    ) -> None:
        if not hook._should_evaluate(runner):
            return stock(runner)
        dataset = hook.dataloader.dataset
        like_coco = hasattr(dataset, "cat_ids")
        classes = class_list(model, dataset, indexed=like_coco, by_file=like_coco)
        position = Position(_epoch(runner), 0, runner.iter + (not _by_epoch(runner)), "validation")
        evaluation = self._new_evaluation(
            runner, LiveBench(runner, guard.cannot_skip, training=False), classes, position
        )

        def predict(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            evaluation.open(kwargs, read_files(kwargs))
            results = stock(*args, **kwargs)
            evaluation.check(lambda: read_results(results))
            return results

        seam = around(runner.model, "forward", predict)  # where the batch is still on the CPU
        with guard.chore(EVALUATING, position), evaluation, seam:
            evaluation.check_weights(None)
            return stock(runner)


def _settled(runner: Any, guard: Guard) -> None:
    guard.settle()
    runner.log_buffer.output.update(guard.state.scalars())


def _by_epoch(runner: Any) -> bool:
    return not isinstance(runner, iter_based_runner.IterBasedRunner)


def _epoch(runner: Any) -> int | None:
    return runner.epoch + 1 if _by_epoch(runner) else None


@functools.lru_cache(maxsize=None)
def _watch_resumes() -> None:
    """Hand the hook its state from a checkpoint.

    A resume comes before any hook is called, and the iteration-based runner then forgets the
    checkpoint's meta. This does nothing to a runner without the hook.
    """
    stock = BaseRunner.load_checkpoint

    @functools.wraps(stock)
    def load_checkpoint(runner: Any, *args: Any, **kwargs: Any) -> Any:
        checkpoint = stock(runner, *args, **kwargs)
        if hook := first_guard_hook(runner):
            hook._stored = (checkpoint.get("meta") or {}).get("mmguard")
        return checkpoint

    BaseRunner.load_checkpoint = load_checkpoint
