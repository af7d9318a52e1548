"""Take NaN out of the buffers, after a step that is not skipped."""

from __future__ import annotations

from dataclasses import replace

from mmguard.diagnosis.nonfinite import check_buffers
from mmguard.findings import Action, Finding, advise, limited, listing
from mmguard.training.backup import StepBackup
from mmguard.training.run import GuardedRun

_FIRST_STEPS = 3  # that the user's step may leave out, before that is worth a warning
_UNSEEN = "cannot check losses and gradients: the step does not go through the optimizer it knows"
_ADVICE = "The step went on. Look for a division by 0 where the model updates that buffer."
_OWN_SKIP_ADVICE = (
    "The step made no update, but its forward pass had already changed the buffers. If your step "
    "tests the loss, remove that test, and mmguard will skip such a batch and name the cause."
)


def end_unchecked_step(run: GuardedRun, backup: StepBackup) -> None:
    """The user's step went past the optimizer, or has left this batch out by itself."""
    with run.boundary.optional("check the buffers", "Checkpoints are still checked."):
        never_trains = run.first_loss is None and run.state.counters.iterations >= _FIRST_STEPS
        if never_trains or not backup.are_weights_unchanged():
            run.reporter.report(limited(_UNSEEN))
            return
        run.model.buffers.exempt_new_placeholders(is_first_step=False)
        fault = check_buffers(run.model.buffers.named())
        if fault:
            restore_buffers(run, fault, _OWN_SKIP_ADVICE)


def restore_buffers(run: GuardedRun, fault: Finding, advice: str = _ADVICE) -> None:
    run.model.buffers.restore_nonfinite()
    subject = f"kept the earlier values of {listing(fault.facts.tensors or ())}"
    finding = replace(fault, action=Action.NONE, subject=subject, fixes=advise(advice))
    run.state.faults.add(finding)
    run.reporter.report_once(finding)
