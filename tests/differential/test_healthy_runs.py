"""A healthy run is only read.

Whatever its user's code does, a run that stock trains well is the same run under the guard with its
default options. Each seed mixes the conventions of ``conventions.py`` anew, and a test's id names
its mix. ``MMGUARD_SEEDS=50`` tries fifty seeds.
"""

import os
import random

import pytest

from tests.differential.conventions import CONVENTIONS
from tests.differential.hosts import INSTALLED
from tests.differential.observe import observe

SEEDS = range(int(os.environ.get("MMGUARD_SEEDS", "2")))
MOST_IN_A_MIX = 4


def mixes(host, seed):
    """Deal out every convention that the host has, so that each is in one mix."""
    left = [convention for convention in CONVENTIONS if host in convention.hosts]
    random.Random(seed).shuffle(left)
    while left:
        mix = []
        for convention in left:
            if len(mix) < MOST_IN_A_MIX and not any(convention.takes & c.takes for c in mix):
                mix.append(convention)
        left = [convention for convention in left if convention not in mix]
        yield sorted(mix, key=CONVENTIONS.index)


CASES = [
    pytest.param(host, mix, id=f"{host}-seed{seed}-{'+'.join(c.name for c in mix)}")
    for host in INSTALLED
    for seed in SEEDS
    for mix in mixes(host, seed)
]


@pytest.mark.parametrize("host, mix", CASES)
def test_the_guarded_run_is_the_stock_run(host, mix, tmp_path):
    stock = observe(host, mix, tmp_path / "stock", guarded=False)
    assert stock.is_healthy, f"the mix itself is at fault: {stock.ending}"

    guarded = observe(host, mix, tmp_path / "guarded", guarded=True)
    assert guarded.has_heard_from_mmguard and not stock.has_heard_from_mmguard

    assert guarded.warnings == []
    assert guarded.ending == stock.ending
    assert guarded.calls == stock.calls
    assert guarded.state == stock.state
    assert guarded.files == stock.files
    assert guarded.random_numbers == stock.random_numbers
