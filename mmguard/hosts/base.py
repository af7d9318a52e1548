"""What the hooks of the two generations have in common."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, Callable, Collection, Iterable, Mapping

from torch.utils.data import DataLoader, IterableDataset

from mmguard.checks.labels import LabelSpace
from mmguard.checks.predictions import ClassList
from mmguard.findings import Code, Position, limited, trouble
from mmguard.guard.evaluation import Evaluation
from mmguard.guard.inquiry import Host, Inquiry
from mmguard.guard.options import Options
from mmguard.guard.ranks.replicas import is_replicated
from mmguard.guard.run import Guard, TrainingHost
from mmguard.hosts.classes import find_label_space
from mmguard.hosts.datasets import AnnotationReader
from mmguard.hosts.loader import LoaderWatch
from mmguard.hosts.preflight.live import check_live, tell
from mmguard.patches import Patch, Patches
from mmguard.report.journal import Journal

# Hooks that must not see a skipped iteration: those that average weights, and one that asserts.
_SITS_OUT = re.compile(r"EMA(?![A-Z]{2})|Ema(?![a-z])|MeanTeacher|CheckInvalidLoss")


class GuardHook:
    """Survives bad data and non-finite numbers in training, or stops with their cause.

    A bad instance is dropped, a sample that does not load is replaced, and a batch with any other
    fault is skipped, on all ranks, as if it had never come. A healthy run is unchanged, bit for
    bit. Validation and test are watched, and nothing is skipped there.

    Args:
        on_fault: ``'skip'`` goes on where it can; ``'raise'`` stops at the first fault.
        num_classes: Labels must be below this. By default it is read from the model's heads.
        ignore_labels: Labels outside that range which the model knows to ignore.
        max_consecutive_skips: Stop when more iterations than this are lost in a row.
        max_skip_share: Stop when more than this share of the last 100 iterations is lost.
        silence: Finding codes to keep out of the log. They are still acted on and counted.
        rank_timeout: The seconds after which a rank without a sign of life is given up, and one
            that is alive but keeps the others waiting is named.
        checked_iterations: How many iterations at the start of each loop run under
            ``checked_ops``, or ``'all'``.
        diagnose: Whether to run a failed batch again, to find the cause.
        max_incident_gb: The space that incident folders may take in the work folder; 0 for none.
        rollback: Whether to keep snapshots in host memory, and to go back to one, at a lower
            learning rate, when the run collapses or diverges.
        max_rollbacks: Stop when it does so again after this many.
        check_first: Whether to check the settings, class lists and annotations before training.
    """

    def __init__(
        self,
        on_fault: str = "skip",
        num_classes: int | None = None,
        *,
        ignore_labels: Collection[int] = (),
        max_consecutive_skips: int = 10,
        max_skip_share: float = 0.25,
        silence: Collection[str] = (),
        rank_timeout: float = 300,
        checked_iterations: int | str = 10,
        diagnose: bool = True,
        max_incident_gb: float = 2,
        rollback: bool = False,
        max_rollbacks: int = 3,
        check_first: bool = True,
    ) -> None:
        self._options = Options(
            on_fault,
            num_classes,
            ignore_labels,
            max_consecutive_skips,
            max_skip_share,
            silence,
            rank_timeout,
            checked_iterations,
            diagnose,
            max_incident_gb,
            rollback,
            max_rollbacks,
            check_first,
        )
        self._guard: Guard | None = None
        self._loader: LoaderWatch | None = None
        self._patches = Patches()
        self._prepare_host()

    def _prepare_host(self) -> None:
        """Arrange to see what the host does before it calls any hook."""
        raise NotImplementedError

    def _is_duplicate(self, runner: Any) -> bool:
        return first_guard_hook(runner) not in (self, None)

    def _journal(self, runner: Any) -> Journal:
        silence = {Code(code) for code in self._options.silence}
        folder = Path(runner.work_dir or ".", "mmguard")
        return Journal(folder, runner.logger, runner.timestamp, silence, runner.rank)

    def _start_guard(
        self,
        runner: Any,
        host: TrainingHost,
        dataset: Any,
        config: Any = None,
        obstacle: str = "",
        spared: Collection[str] = (),
    ) -> Guard:
        """Build the guard and say so. ``obstacle`` is why it cannot skip a batch, if so."""
        options, journal = self._options, self._journal(runner)
        try:
            space = find_label_space(
                host.model, config, dataset, options.num_classes, options.ignore_labels
            )
        except Exception as error:
            space = LabelSpace(options.num_classes, ignored=frozenset(options.ignore_labels))
            journal.report(
                trouble(error, "find out the classes", "Set the hook's num_classes."), None
            )
        annotations = AnnotationReader(dataset, space)
        guard = self._guard = Guard(host, options, space, journal, annotations, spared)
        if runner.world_size > 1:
            guard.join_ranks(obstacle or unknown_wrapper(runner.model))
        else:
            guard.cannot_skip = obstacle
        unbounded = "labels have no upper bound, as no head gives one (set the hook's num_classes)"
        ranks = f" on {runner.world_size} ranks, which skip together" if guard.votes else ""
        runner.logger.info(
            f"mmguard is on{ranks}; {space.expectation() if space.num_classes else unbounded}"
        )
        if guard.cannot_skip:
            outlook = "Bad boxes and files are still survived. Other faults are named, and stop it."
            outlook += " Nothing is rolled back." * options.rollback
            subject = f"cannot skip a batch in this run, as {guard.cannot_skip}"
            guard.report(limited(subject, outlook), agreed=True)
        return guard

    def _check_first(self, runner: Any, guard: Guard, dataset: Any) -> None:
        """Run the cheap part of ``mmguard check``, on rank 0."""
        if not self._options.check_first or runner.rank:
            return
        host = guard.inquiry.host
        try:
            with guard.chore("checking the set-up"):
                review = check_live(
                    runner, host.name, host.model, dataset, self._options.num_classes
                )
        except Exception as error:
            guard.report(trouble(error, "check the set-up", "Each batch is still checked."))
        else:
            tell(review, guard, runner.logger)

    def _restore(self, guard: Guard, stored: Mapping[str, Any]) -> None:
        try:
            guard.state.load(stored)
        except Exception as error:
            guard.report(trouble(error, "read its stored state", "The counters start at 0."))

    def _watch_loader(self, loader: Any) -> None:
        if self._loader and self._loader.loader is loader:
            return
        self._leave_loader()
        if (
            isinstance(loader, DataLoader)
            and loader.batch_sampler is not None
            and not isinstance(loader.dataset, IterableDataset)
        ):
            self._loader = LoaderWatch(loader)

    def _leave_loader(self) -> None:
        if self._loader:
            self._loader.close()
            self._loader = None

    def _new_evaluation(
        self, runner: Any, host: Host, classes: ClassList, position: Position
    ) -> Evaluation:
        journal = self._journal(runner)
        inquiry = Inquiry(host, self._options, LabelSpace(names=tuple(classes.names)), journal)
        return Evaluation(inquiry, self._options, classes, journal, position)

    def _open(self, guard: Guard, position: Position, batch: Any) -> None:
        failures = self._loader.failures if self._loader else ()
        if not (self._loader and self._loader.watching):
            guard.report(limited("cannot replace failing samples of this data loader"))
        guard.open(position, batch, failures)

    def _finish(self) -> None:
        self._leave_loader()
        if self._guard:
            self._follow(self._guard.close)
            self._guard = None

    def _follow(self, loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run a loop. No hook is called when it raises, but the other ranks must hear of it."""
        try:
            return loop(*args, **kwargs)
        except BaseException as error:
            guard, self._guard = self._guard, None
            if guard:
                guard.abandon(error)
            raise


def first_guard_hook(runner: Any) -> Any:
    hooks = getattr(runner, "hooks", ())
    return next((hook for hook in hooks if isinstance(hook, GuardHook)), None)


def unknown_wrapper(model: Any) -> str:
    return "" if is_replicated(model) else f"a step under {type(model).__name__} cannot be undone"


def excuse(hooks: Iterable[Any]) -> Patches:
    """Keep the hooks that must not see a skipped iteration from it, until the patches go."""
    patches = Patches(
        Patch(hook, "after_train_iter", _nothing)
        for hook in hooks
        if any(_SITS_OUT.search(base.__name__) for base in type(hook).__mro__)
    )
    patches.apply()
    return patches


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass
