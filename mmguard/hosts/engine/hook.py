"""``NanGuardHook`` for MMEngine."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, Collection

from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.registry import HOOKS
from torch.utils.data import DataLoader, IterableDataset

from mmguard.checks.labels import LabelSpace
from mmguard.findings import Code, Position, limited, trouble
from mmguard.guard.options import Options
from mmguard.guard.run import Guard
from mmguard.guard.state import State
from mmguard.hosts.engine import checkpoints
from mmguard.hosts.engine.batches import read_batch
from mmguard.hosts.engine.classes import find_label_space
from mmguard.hosts.engine.datasets import AnnotationReader
from mmguard.hosts.engine.stock_bugs import mend_ssd_heads
from mmguard.hosts.engine.train_step import GuardedStep
from mmguard.hosts.loader import LoaderWatch
from mmguard.hosts.patches import Patch
from mmguard.report.journal import Journal

_SEVERAL_RANKS = "a batch cannot be skipped on several ranks"


@HOOKS.register_module(force=True)
class NanGuardHook(Hook):
    """Survives bad data and non-finite numbers in training, or stops with their cause.

    A bad instance is dropped, a sample that does not load is replaced, and a batch with any other
    fault is skipped as if it had never come. A healthy run is unchanged, bit for bit.

    Args:
        on_fault: ``'skip'`` goes on where it can; ``'raise'`` stops at the first fault.
        num_classes: Labels must be below this. By default it is read from the model's heads.
        ignore_labels: Labels outside that range which the model knows to ignore.
        max_consecutive_skips: Stop when more iterations than this are lost in a row.
        max_skip_share: Stop when more than this share of the last 100 iterations is lost.
        silence: Finding codes to keep out of the log. They are still acted on and counted.
    """

    # After the user's hooks and EMAHook (50), which may change the batch or the checkpoint.
    # Before LoggerHook (60), which prints the counters.
    priority = 55

    def __init__(
        self,
        on_fault: str = "skip",
        num_classes: int | None = None,
        *,
        ignore_labels: Collection[int] = (),
        max_consecutive_skips: int = 10,
        max_skip_share: float = 0.25,
        silence: Collection[str] = (),
    ) -> None:
        self._options = Options(
            on_fault, num_classes, ignore_labels, max_consecutive_skips, max_skip_share, silence
        )
        self._guard: Guard | None = None
        self._loader: LoaderWatch | None = None
        self._patches: list[Patch] = []
        self._loaded_meta: dict[str, Any] = {}
        _watch_loaders_early()

    def before_run(self, runner: Any) -> None:
        for head in mend_ssd_heads(runner.model):
            runner.logger.info(
                f"mmguard set {head}.loss_cls to None, without which it cannot predict"
            )

    def before_train(self, runner: Any) -> None:
        if _first_guard_hook(runner) not in (self, None):
            runner.logger.warning("mmguard: NanGuardHook is given twice; only the first is used")
            return
        self._remove_patches()
        model = runner.model.module if is_model_wrapper(runner.model) else runner.model
        guard = self._guard = self._build_guard(runner, model)
        self._step = GuardedStep(runner, model, guard)
        self._published: dict[str, int] = {}
        self._resume(runner, guard)
        state = checkpoints.live_state(runner, model)
        if runner.iter == 0:  # the EMA is still a copy of uninitialised memory
            del state["EMA"]
        guard.require_finite(state, "start")
        self._watch_loader(runner.train_dataloader)
        self._patches = checkpoints.guard_checkpoint_hooks(runner, model, guard)
        for patch in self._patches:
            patch.apply()

    def before_train_epoch(self, runner: Any) -> None:
        if self._guard:
            self._guard.checks.buffers.rescan()

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        if not self._guard:
            return
        failures = self._loader.failures if self._loader else ()
        if not (self._loader and self._loader.watching):
            self._guard.report(limited("cannot replace failing samples of this data loader"))
        by_epoch = not hasattr(runner.train_loop, "dataloader_iterator")
        position = Position(runner.epoch + 1 if by_epoch else None, batch_idx + 1, runner.iter + 1)
        nothing_loaded = failures and isinstance(data_batch, dict) and not data_batch
        self._guard.open(
            position, lambda: [] if nothing_loaded else read_batch(data_batch), failures
        )
        self._step.arm()

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if not self._guard:
            return
        self._step.settle()
        self._guard.settle(lambda: max(map(max, runner.optim_wrapper.get_lr().values())))
        # The logger repeats a scalar's latest value, so only changes need a place in its history.
        for name, count in vars(self._guard.state.counters).items():
            if name != "iterations" and count != self._published.get(name, 0):
                runner.message_hub.update_scalar(f"train/guard/{name}", count)
                self._published[name] = count

    def after_train(self, runner: Any) -> None:
        if self._guard:
            self._guard.summarise()
        self._remove_patches()
        if self._loader:
            self._loader.close()
            self._loader = None

    def before_save_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        if self._guard:
            self._guard.require_finite(checkpoints.saved_state(checkpoint), "checkpoint")
            checkpoint["meta"]["mmguard"] = self._guard.state.dump()

    def after_load_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        meta = checkpoint.get("meta") or {}
        self._loaded_meta = {key: meta[key] for key in ("iter", "mmguard") if key in meta}

    def _build_guard(self, runner: Any, model: Any) -> Guard:
        options, dataset = self._options, runner.train_dataloader.dataset
        silence = {Code(code) for code in options.silence}
        folder = Path(runner.work_dir, "mmguard")
        journal = Journal(folder, runner.logger, runner.timestamp, silence, runner.rank)
        config = runner.cfg.get("model")
        try:
            space = find_label_space(model, config, dataset, options)
        except Exception as error:
            space = LabelSpace(options.num_classes, ignored=frozenset(options.ignore_labels))
            journal.report(
                trouble(error, "find out the classes", "Set the hook's num_classes."), None
            )
        cannot_skip = _SEVERAL_RANKS if runner.world_size > 1 else ""
        notes = [
            "mmguard is on",
            space.expectation()
            if space.num_classes
            else "labels have no upper bound, as no head gives one (set the hook's num_classes)",
        ]
        if cannot_skip:
            notes.append(f"{cannot_skip}, so such a fault will stop the run")
        runner.logger.info("; ".join(notes))
        return Guard(model, options, space, journal, AnnotationReader(dataset, space), cannot_skip)

    def _resume(self, runner: Any, guard: Guard) -> None:
        # load_from also passes through after_load_checkpoint, but starts at iteration 0.
        if "mmguard" in self._loaded_meta and 0 < runner.iter == self._loaded_meta.get("iter"):
            try:
                guard.state = State.load(self._loaded_meta["mmguard"])
            except Exception as error:
                guard.report(trouble(error, "read its stored state", "The counters start at 0."))

    def _watch_loader(self, loader: Any) -> None:
        if self._loader and self._loader.loader is loader:
            return
        if (
            isinstance(loader, DataLoader)
            and loader.batch_sampler is not None
            and not isinstance(loader.dataset, IterableDataset)
        ):
            self._loader = LoaderWatch(loader)

    def _remove_patches(self) -> None:
        for patch in self._patches:
            patch.remove()


def _first_guard_hook(runner: Any) -> NanGuardHook | None:
    hooks = getattr(runner, "hooks", ())
    return next((hook for hook in hooks if isinstance(hook, NanGuardHook)), None)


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
        if isinstance(loop, IterBasedTrainLoop) and (hook := _first_guard_hook(loop.runner)):
            hook._watch_loader(loop.dataloader)

    BaseLoop.__init__ = init
