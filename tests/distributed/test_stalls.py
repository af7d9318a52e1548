"""When a wait for live ranks is mentioned, and when it ends the run."""

import pytest

from mmguard.distributed.rank_faults import AT_A_VOTE, Beat, stalled
from mmguard.findings import Action

WORKING = Beat(0, 10, True, 0, False, "", "model.py:1")
VOTING = WORKING._replace(voting=True, where=AT_A_VOTE)
IN_A_COLLECTIVE = WORKING._replace(collectives=1)
LOADING = WORKING._replace(in_step=False)
SAVING = LOADING._replace(phase="saving a checkpoint")
COMPILING = WORKING._replace(round=0)


@pytest.mark.parametrize(
    ("beats", "early", "late", "blamed"),
    [
        ([VOTING, WORKING, VOTING], Action.NONE, Action.STOP, (1,)),
        ([IN_A_COLLECTIVE, LOADING, LOADING], Action.NONE, Action.STOP, (1, 2)),
        ([VOTING, SAVING], None, Action.NONE, (1,)),
        ([WORKING, WORKING], Action.NONE, Action.NONE, (0, 1)),
        ([COMPILING, COMPILING], None, Action.NONE, (0, 1)),
        ([WORKING, VOTING], None, None, None),  # the other may have only just arrived
    ],
)
def test_what_rank_0_makes_of_a_long_wait(beats, early, late, blamed):
    findings = [stalled(beats, 0, waited, limit=585) for waited in (300, 585)]
    assert [finding and finding.action for finding in findings] == [early, late]
    assert (findings[1] and findings[1].location.ranks) == blamed
