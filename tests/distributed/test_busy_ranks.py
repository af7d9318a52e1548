"""A rank that saves or evaluates is waited for, up to its next beat and its next vote."""

import pytest

from mmguard.distributed.heartbeat import SAVING
from tests.distributed.simulated import connect_all, pass_a_second, without_threads

TIMEOUT = 3


def watch_rank_0(address, busy, beats, afterwards, beats_afterwards):
    """Rank 1 waits in a step. Give the codes that it announces, and the one that ends the job."""
    announced = []
    connections = [own._replace(group_timeout=35) for own in connect_all(2, address)]
    ranks = slow, waiting = without_threads(connections, TIMEOUT, announced.append)
    waiting.enter_step()
    for is_busy, seconds, has_gil in (True, busy, beats), (False, afterwards, beats_afterwards):
        slow.status.phase = SAVING * is_busy
        slow.say_busy(is_busy)
        for _ in range(seconds):
            pass_a_second(ranks if has_gil else [waiting])
    cause = waiting._heartbeat.cause
    return [finding.code for finding in announced], cause and cause.code


@pytest.mark.parametrize(
    ("busy", "beats", "afterwards", "beats_afterwards", "expected"),
    [
        (10, False, 2, False, ([], None)),  # it held the GIL, and its next beat is not yet due
        (TIMEOUT + 1, False, 2, False, ([], None)),
        (10, False, 6, False, ([], "rank-lost")),
        (10, True, 2, True, ([], None)),  # it is on its way to the vote
        (10, True, 8, True, (["rank-stalled"], None)),
        (30, True, 2, True, (["rank-stalled"], None)),  # longer than a stall may last
        (10, True, 24, True, (["rank-stalled"], "rank-stalled")),
    ],
)
def test_its_time_is_not_held_against_it(
    busy, beats, afterwards, beats_afterwards, expected, simulate
):
    assert simulate(watch_rank_0, busy, beats, afterwards, beats_afterwards) == expected
