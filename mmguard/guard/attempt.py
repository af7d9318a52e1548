"""Run a host's training step so that it can be left, by all ranks together."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Callable, Mapping, Sequence

import torch

from mmguard.checks.ballots import FAULT, FOLLOWING, Ballot, find_mismatch, gather_findings
from mmguard.checks.memory import is_out_of_memory, out_of_memory
from mmguard.checks.numbers import check_error
from mmguard.checks.rank_faults import unequal_keys
from mmguard.diagnose.checker import OpError
from mmguard.findings import Code, Finding
from mmguard.guard.ranks.replicas import Replicas, is_replicated
from mmguard.guard.run import Guard
from mmguard.guard.scaling import FixedScaleWatch, Scaler
from mmguard.guard.step import Veto

FORWARD, BACKWARD, STEP = "forward", "backward", "the optimizer's step"


class Attempt:
    """The host calls ``begin``, and from within it the checks, at the right moments.

    If ``guard.iteration.skipped`` is true afterwards, the model is as it was. The host then
    undoes its optimizer's part and calls ``guard.conclude``.

    On several ranks each check ends in a vote, and a rank that leaves the step votes once to say
    so. The others get that at their next vote, and leave too.

    Args:
        wrapper: The model as the host calls it: inside DistributedDataParallel, if that is used.

    Attributes:
        stage: What the host is doing, which bears on the errors that can be survived.
    """

    def __init__(self, guard: Guard, wrapper: torch.nn.Module) -> None:
        self._guard = guard
        self._team = guard.team if guard.votes else None
        self._replicas = Replicas(wrapper) if is_replicated(wrapper) else None
        self._undoable: list[Any] = [guard.checks.buffers, guard.checks.attributes]
        self._undoable += [self._replicas] if self._replicas else []
        self._fixed_scale = FixedScaleWatch(guard.options)
        self.stage = FORWARD
        self._outvoted = self._keys_told = False
        self._keys: list[Sequence[str]] = []
        if self._team:
            self._team.gate = self.agree

    def begin(self, work: Callable[[], Any]) -> Any:
        """Give the result of ``work``, or None if the iteration is skipped."""
        self.stage, self._outvoted = FORWARD, False
        if self._guard.iteration.skipped:  # for its batch
            self._give_up(FAULT, None)
            return None
        for part in self._undoable:
            part.save()
        self._guard.inquiry.mark_random_state()
        if self._team:
            self._team.ledger.is_open = True
        return self.resume(work)

    def resume(self, work: Callable[[], Any]) -> Any:
        """Do the same for a later part of the step."""
        guard = self._guard
        result, left, fault = self._try(work)
        if not left:
            return result
        if fault and fault.code is Code.OUT_OF_MEMORY:
            guard.memory.release()
        if not self._outvoted:
            self._give_up(FAULT if fault else FOLLOWING, fault)
        guard.iteration.skipped = True
        if guard.cannot_skip:  # under a wrapper that we do not know, even the undoing may hang
            guard.conclude()
        for part in self._undoable:
            part.restore()
        return None

    def during(self, stage: str, work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call the host's backward or step."""
        self.stage = stage
        result = work(*args, **kwargs)
        self.stage = FORWARD
        return result

    def check_loss(self, loss: torch.Tensor, terms: Mapping[str, Any], parts: int = 1) -> None:
        """Check before backward. ``parts`` is what the host has divided the loss by."""
        if self._team:
            self._team.ledger.is_open = False
        if warning := self._guard.memory.check_peak():
            self._guard.report(warning)
        self._guard.iteration.loss = parts * self._guard.checks.before_backward(loss, terms)
        self.agree("the loss", list(terms))

    def check_gradients(
        self, parameters: Sequence[torch.Tensor], scaler: Scaler | None, stepping: bool
    ) -> None:
        """Check after backward. ``stepping`` says that no further batch will add to them."""
        guard, overflowed = self._guard, False
        if self._team and self._replicas:
            self._team.ledger.is_open = False
            self._rebuild_buckets(self._replicas)
        if scaler:
            overflowed = guard.checks.after_scaled_backward(parameters, scaler)
        else:
            guard.checks.after_backward(parameters)
        if stepping and parameters:
            guard.iteration.gradient_norm = guard.checks.gradient_norm
        self.agree("the gradients")
        if scaler and stepping:
            guard.state.counters.overflows += overflowed
            if scaler.fixed and (finding := self._fixed_scale.count(scaler, overflowed)):
                guard.stop(finding, agreed=guard.votes)

    def agree(self, point: str, keys: Sequence[str] = (), same_keys: bool = False) -> None:
        """Vote to go on. With ``same_keys``, the host cannot if the ranks' losses differ."""
        if self._team is None:
            return
        ballots = self._vote(point, keys=keys)
        if any(ballot.failed for ballot in ballots):
            self._outvoted = True
            raise Veto(None)
        if not keys:
            return
        self._keys = [ballot.keys for ballot in ballots]
        if ballots[0] is ballots[-1] or not (finding := unequal_keys(self._keys, same_keys)):
            return
        if same_keys:
            self._guard.stop(finding, agreed=True)
        if not self._keys_told:
            self._keys_told = True
            self._guard.report(finding, agreed=True)

    def _try(self, work: Callable[[], Any]) -> tuple[Any, bool, Finding | None]:
        """Give the result, or that the step was left and why. The failed graph ends here."""
        guard, team = self._guard, self._team
        try:
            with guard.checks:
                if team is None:
                    return work(), False, None
                with team.ledger.patches:
                    return work(), False, None
        except Veto as veto:
            return None, True, veto.finding
        except Exception as error:
            if team and team.ledger.is_open and team.ledger.frozen:
                # It may have computed with another rank's zeros. A bug will show again.
                return None, True, self._recognise(error)
            if fault := self._recognise(error):
                return None, True, fault
            guard.note_error(error)
            raise

    def _recognise(self, error: Exception) -> Finding | None:
        if self._team and not self._team.ledger.is_open:
            return None  # the other ranks are in backward
        guard, stage = self._guard, self.stage
        if is_out_of_memory(error) and (stage == FORWARD or (stage == BACKWARD and self._alone)):
            return out_of_memory(error, stage, guard.iteration.samples, guard.memory.read())
        if stage != FORWARD:
            return None
        if isinstance(error, OpError):
            fault, hint = error.finding, guard.memory.hint(error)
            fix = " ".join([*hint[-1:], fault.fix])
            return replace(fault, details=(*fault.details, *hint[:-1]), fix=fix)
        return check_error(error)

    @property
    def _alone(self) -> bool:
        return self._replicas is None and self._guard.team is None

    def _give_up(self, point: str, fault: Finding | None) -> None:
        now, team = self._guard.iteration, self._team
        fault = now.own_fault = fault and replace(fault, batch=now.batch)
        if team is None:
            now.pending += filter(None, [fault])
            return
        if team.ledger.is_open or now.skipped:
            team.drop_out()
        self._vote(point, fault=fault)

    def _vote(self, point: str, **fields: Any) -> list[Ballot]:
        """Vote. The first vote of an iteration also shares what the batches held."""
        guard, now, team = self._guard, self._guard.iteration, self._team
        assert team and now.position
        if not now.shared:
            fields.update(findings=now.pending, dropped=now.dropped, cost=now.cost)
        ballots = team.vote(Ballot(now.position.step, point, len(team.ledger.entries), **fields))
        if not now.shared:
            now.shared, now.pending = True, []
            now.dropped = sum(ballot.dropped for ballot in ballots)
            now.cost = sum(ballot.cost for ballot in ballots) / len(ballots)
        now.pending += gather_findings(ballots)
        if mismatch := find_mismatch(ballots):
            guard.stop(mismatch, agreed=True)
        return ballots

    def _rebuild_buckets(self, replicas: Replicas) -> None:
        try:
            replicas.rebuild_buckets()
        except RuntimeError as error:
            if finding := unequal_keys(self._keys, stop=True):
                self._guard.stop(finding, cause=error)
            raise
