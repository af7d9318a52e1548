"""``NanGuardHook`` for MMCV 1.x."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

from mmcv.runner import HOOKS, BaseRunner, Hook, IterBasedRunner, IterLoader
from mmcv.utils import Registry

from mmguard.boundary import shielded
from mmguard.diagnosis.stock_code import is_from
from mmguard.findings import Position
from mmguard.integrations.mmcv1.adapter import RunnerAdapter
from mmguard.integrations.mmcv1.batches import read_detections, read_files, read_results
from mmguard.integrations.mmcv1.checkpoints import guard_checkpoints
from mmguard.integrations.mmcv1.integration import Mmcv1Integration, unwrap_loader
from mmguard.integrations.mmcv1.train_step import Mmcv1Step
from mmguard.integrations.mmdet.classes import class_list, heads_of
from mmguard.integrations.mmdet.hook import GuardHook, first_guard_hook
from mmguard.integrations.mmdet.pipeline import describe_replaceable
from mmguard.integrations.mmdet.scoring import Training
from mmguard.patches import Patches
from mmguard.training.dataloader import LoaderWatch
from mmguard.training.evaluation import WATCHING, Evaluation
from mmguard.training.guard import Guard
from mmguard.training.weight_loading import LoadTracker

_SCOPED = HOOKS.children.get("mmguard") or Registry("hook", parent=HOOKS, scope="mmguard")


@HOOKS.register_module(force=True)
@_SCOPED.register_module(force=True)  # for type='mmguard.NanGuardHook'
class NanGuardHook(GuardHook, Hook):
    __doc__ = GuardHook.__doc__
    __module__ = "mmguard"  # for pickles

    def _reset(self) -> None:
        super()._reset()
        self._loaded_meta: dict[str, Any] | None = None
        self._first_loader: object = None
        with self._boundary.optional("follow a resume", "The counters may start at 0."):
            self._early_patches.wrap(BaseRunner, "load_checkpoint", _hand_over_state)

    def before_run(self, runner: BaseRunner) -> None:
        self._open(runner)
        self._wrap_runner(runner)

    @shielded
    def after_run(self, runner: BaseRunner) -> None:
        if self._guard:
            self._guard.close()

    @shielded
    def before_train_iter(self, runner: BaseRunner) -> None:
        if self._run:
            inner = runner.inner_iter if _by_epoch(runner) else runner.iter
            self._step.begin_iteration(Position(_epoch(runner), inner + 1, runner.iter + 1))
            self._before_batch(getattr(runner, "data_batch", None))  # not there in old MMCV

    @shielded
    def after_train_iter(self, runner: BaseRunner) -> None:
        if self._run:
            self._step.end_iteration()
            self._after_batch(runner.iter + 1 >= runner.max_iters)

    @shielded
    def _wrap_runner(self, runner: BaseRunner) -> None:
        guard = self._guard
        assert guard is not None
        epochs = runner.max_epochs
        is_over = runner.epoch >= epochs if epochs else runner.iter >= runner.max_iters
        if self._checkpoint and is_over:
            self._check_finished_run(guard, runner)
        loaders = LoaderWatch(partial(self._trains, runner), describe_replaceable)
        loaders.start(guard.patches)

        def train(stock: Callable[..., object], *args: object, **kwargs: object) -> object:
            """Run an epoch, or an iteration. Only now are the loader and every hook ready."""
            if guard.run is None:
                loader = args[0] if args else kwargs.get("data_loader")
                self._start_training(guard, runner, loaders, loader)
            return stock(*args, **kwargs)

        guard.patches.wrap(runner, "train", train)
        for name in ("train", "val", "call_hook"):
            guard.patches.wrap(runner, name, self._close_on_error)
        for hook in runner.hooks:  # the runner is in the middle of calling these
            if hook is not self:
                guard.patches.wrap(hook, "before_run", self._close_on_error)
        if not _by_epoch(runner):
            once = guard.patches.scope()
            once.wrap(IterLoader, "__init__", partial(self._note_first_loader, once))

    def _note_first_loader(
        self,
        once: Patches,
        stock: Callable[..., None],
        endless: IterLoader,
        dataloader: object,
        *args: object,
        **kwargs: object,
    ) -> None:
        """An iteration-based run starts its workers before it names the loader that trains."""
        once.close()
        self._first_loader = dataloader
        try:
            stock(endless, dataloader, *args, **kwargs)
        finally:
            self._first_loader = None

    def _trains(self, runner: BaseRunner, loader: object) -> bool:
        current = getattr(runner, "data_loader", None) if runner.mode == "train" else None
        return loader is self._first_loader or loader is unwrap_loader(current)

    def _start_training(
        self, guard: Guard, runner: BaseRunner, loaders: LoaderWatch, loader: object
    ) -> None:
        # load_from starts at iteration 0. An epoch-based runner keeps the meta that it resumes.
        meta, self._loaded_meta = self._loaded_meta or runner.meta or {}, None
        stored = meta.get("mmguard") if runner.iter > 0 else None
        integrate = partial(Mmcv1Integration, runner, guard, loader)
        run = self._start_run(guard, runner, integrate, stored)
        assert isinstance(run.integration, Mmcv1Integration)
        self._step = Mmcv1Step(runner, run, run.integration, loaders)
        guard_checkpoints(runner, run)
        for hook in runner.hooks:
            if hasattr(hook, "_do_evaluate"):
                run.patches.wrap(hook, "_do_evaluate", self._evaluator(guard, runner, hook))

    def _evaluator(self, guard: Guard, runner: BaseRunner, hook: Hook) -> Callable[..., object]:
        def do_evaluate(stock: Callable[..., object], *args: object, **kwargs: object) -> object:
            work, evaluation = partial(stock, *args, **kwargs), None
            with guard.boundary.optional(*WATCHING):
                if _is_due(hook, runner):
                    evaluation = self._watch_evaluation(guard, runner, hook)
            return evaluation.run(work) if evaluation else work()

        return do_evaluate

    def _watch_evaluation(self, guard: Guard, runner: BaseRunner, hook: Hook) -> Evaluation:
        adapter = RunnerAdapter(runner, training=False)
        adapter.can_rerun = not (guard.run and guard.run.policy.cannot_skip)
        dataset = getattr(getattr(hook, "dataloader", None), "dataset", None)
        classes = class_list(adapter.model, dataset, by_file=hasattr(dataset, "cat_ids"))
        position = Position(_epoch(runner), 0, runner.iter + (not _by_epoch(runner)), "validation")
        evaluation = Evaluation(guard, adapter, heads_of(adapter.model), classes, position)

        def forward(stock: Callable[..., object], *args: object, **kwargs: object) -> object:
            evaluation.before_batch(kwargs, read_files)  # here the batch is still on the CPU
            self._compare_batch(kwargs)
            results = evaluation.predict(stock, *args, **kwargs)
            evaluation.after_batch(lambda: read_results(results))
            return results

        def evaluate(stock: Callable[..., object], *args: object, **kwargs: object) -> object:
            def explain(watch: Any) -> None:
                results = args[1] if args[1:] else kwargs.get("results")
                watch.add(read_detections(dataset, results if isinstance(results, list) else ()))
                training = Training(runner.iter, runner.max_iters)
                watch.conclude(runner.log_buffer.output, adapter.model, dataset, training)

            self._end_comparing(dataset)
            score = stock(*args, **kwargs)
            self._watch_map(runner, explain)
            return score

        evaluation.check_weights(None)
        self._begin_comparing(evaluation.patches)
        if hasattr(hook, "evaluate"):
            evaluation.patches.wrap(hook, "evaluate", evaluate)
        evaluation.patches.wrap(runner.model, "forward", forward)
        return evaluation


def _is_due(hook: Hook, runner: BaseRunner) -> bool:
    """An old MMCV calls ``_do_evaluate`` whether it is due or not. A user's rule may keep state."""
    rule = getattr(hook, "_should_evaluate", None)
    return bool(rule(runner)) if rule and is_from(rule, "mmcv.") else True


def _by_epoch(runner: BaseRunner) -> bool:
    return not isinstance(runner, IterBasedRunner)


def _epoch(runner: BaseRunner) -> int | None:
    return runner.epoch + 1 if _by_epoch(runner) else None


def _hand_over_state(
    stock: Callable[..., Any], runner: BaseRunner, *args: object, **kwargs: object
) -> object:
    """A resume comes before any hook is called, and an iteration-based runner forgets its meta."""
    hook: Any = first_guard_hook(runner)
    if not hook:
        return stock(runner, *args, **kwargs)
    optional = partial(hook._boundary.optional, "read the checkpoint", "It is loaded all the same.")
    tracker = None
    with optional():
        if hook._options.check_first and runner.rank == 0 and not hook._is_in_loop:
            tracker = LoadTracker(runner.model)
    checkpoint = stock(runner, *args, **kwargs)
    with optional():
        hook._loaded_meta = {"mmguard": (checkpoint.get("meta") or {}).get("mmguard")}
        if tracker:
            hook._note_checkpoint(args[0] if args else kwargs["filename"], checkpoint, tracker)
    return checkpoint
