"""Keep non-finite state out of checkpoints."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Callable, Iterator

from mmguard.distributed.heartbeat import SAVING
from mmguard.rollback.snapshot import TrainState
from mmguard.training.run import GuardedRun

_BEFORE_THE_START = "Load or resume from an earlier checkpoint, or fix the initialisation."
_EXPLODED = 100  # times the first loss
NOT_WRITTEN = "a checkpoint, which was not written"


def require_finite_start(run: GuardedRun, with_ema: bool = True) -> None:
    state = run.integration.train_state()
    state = state if with_ema else state._replace(modules=state.modules[:1])
    run.require_finite(_live_tensors(state), "the start", _BEFORE_THE_START)


def restore_buffers_of_open_step(run: GuardedRun) -> None:
    """A signal handler may save before a step that has failed could be undone."""
    if run.has_open_step:
        with run.boundary.optional("undo all of a step", "The checkpoint is still checked."):
            run.model.buffers.restore_nonfinite()


def require_finite_checkpoint(run: GuardedRun) -> None:
    restore_buffers_of_open_step(run)
    run.require_finite(_live_tensors(run.integration.train_state()), NOT_WRITTEN)


def may_have_diverged(run: GuardedRun) -> bool:
    """The weights can be ruined and yet finite. No older checkpoint may be deleted then."""
    return bool(run.last_result and run.last_result.has_numeric_fault)


@contextmanager
def saving(run: GuardedRun, latest: Callable[[], str | None]) -> Iterator[None]:
    """Enclose the writing of a checkpoint. ``latest`` then gives its file."""
    with run.status.phase(SAVING):
        require_finite_checkpoint(run)
        yield
    if not (may_have_diverged(run) or run.state.monitor.excursion or _has_exploded(run)):
        run.good_checkpoint = latest()


def _has_exploded(run: GuardedRun) -> bool:
    """In a run's first iterations, the loss monitor has no level yet to compare with."""
    loss = run.last_result.numbers.loss if run.last_result else None
    return bool(loss and run.first_loss and abs(loss) > _EXPLODED * abs(run.first_loss))


def _live_tensors(state: TrainState) -> dict[str, Any]:
    """Return what a checkpoint would hold now. Not ``state_dict()``: under FSDP, a collective."""
    model, *averages = (
        dict([*module.named_parameters(), *module.named_buffers()]) for module in state.modules
    )
    names = {id(tensor): name for name, tensor in model.items()}
    moments = {
        names.get(id(parameter), str(id(parameter))): values
        for optimizer in state.optimizers
        for parameter, values in getattr(optimizer, "state", {}).items()
    }
    ema = {name: tensor for average in averages for name, tensor in average.items()}
    return {"weights": model, "optimizer state": moments, "EMA": ema}
