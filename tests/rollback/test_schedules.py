"""The learning rate after a rollback, under MMEngine's own schedulers."""

import pytest

from benchmarks.training import train
from mmguard.training.observers.collapse import FIRST_INSPECTION
from tests.rollback.test_rollback import ROLLBACK, SHORT, spoil, watching_lrs
from tests.support.common import At
from tests.support.runs import voc

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "scheduler",
    [
        dict(type="CosineAnnealingLR", T_max=40),  # works from the present learning rate
        dict(type="OneCycleLR", eta_max=1e-3, total_steps=40, pct_start=0.1),  # from the first
    ],
    ids=lambda scheduler: scheduler["type"],
)
def test_the_schedule_keeps_its_shape_at_a_lower_height(scheduler, engine_run, clean, monkeypatch):
    for setting in SHORT:
        monkeypatch.setattr(*setting)

    def lrs(*hooks):
        watch, schedule = watching_lrs(), [dict(scheduler, by_epoch=False)]
        settings = dict(optimizer=dict(type="SGD", lr=1e-3), param_scheduler=schedule)
        engine_run(voc(clean, indices=2), [watch, *hooks], iterations=32, **settings).train()
        return watch.lrs

    stock, guarded = lrs(), lrs(At([14, 20], spoil), ROLLBACK)  # the second lowers the lr
    shares = [guarded[step] / stock[step] for step in range(24, 33)]
    assert shares == pytest.approx([1, 1] + [0.25] * 7, rel=0.01) and stock[32] < stock[26] / 2


def test_a_jump_just_before_a_look_does_not_cost_all_that_was_learned():
    """A fresh start would beat the upset weights, and so does the latest snapshot, by far."""
    jump = dict(type="MultiStepLR", by_epoch=False, milestones=[4 * FIRST_INSPECTION], gamma=50)
    result = train("ssd", 0, [ROLLBACK], schedule=(jump,))
    (finding,) = [finding for finding in result.findings if finding["action"] == "rollback"]
    assert finding["facts"]["rollback"]["to"] > 100 and result.mAP > 0.5
