import copy
import itertools
import pickle

import pytest
import torch

from mmguard.boundary import ErrorBoundary
from mmguard.patches import Patches

pytestmark = pytest.mark.core


class Counter(torch.nn.Module):
    calls = 0

    def count(self):
        self.calls += 1
        return [self.calls]


def adding(mark):
    return lambda stock: [*stock(), mark]


@pytest.mark.parametrize("order", itertools.permutations(range(3)))
def test_owners_can_close_in_any_order(order):
    target = Counter()
    before, marks = set(vars(target)), [0, 1, 2]
    owners = [Patches().wrap(target, "count", adding(mark)) for mark in marks]
    for mark in order:
        owners[mark].close()
        marks.remove(mark)
        assert target.count()[1:] == marks
    assert set(vars(target)) - before == {"calls"}


def test_closing_the_owner_closes_its_scopes_and_keeps_what_others_have_set():
    target = Counter()
    with Patches() as owner:
        owner.scope().scope().wrap(Counter, "count", lambda stock, self: "patched")
        owner.wrap(target, "count", adding("ours"))
        ours = target.count
        target.count = lambda: [*ours(), "theirs"]
    assert Counter().count() == [1] and "ours" not in target.count()


@pytest.mark.parametrize(
    "twin", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_has_no_patch_and_the_original_keeps_it(twin):
    target = Counter()
    with Patches().wrap(target, "count", adding("ours")):
        assert vars(twin(target)).keys() == vars(Counter()).keys()
        assert target.count() == [1, "ours"]


@pytest.mark.parametrize("wrapper", [lambda stock: 1 / 0, lambda stock: (stock(), 1 / 0)])
def test_a_wrapper_that_fails_calls_the_users_code_once_and_warns_once(wrapper):
    target, warnings = Counter(), []
    with Patches(ErrorBoundary(warnings.append)).wrap(target, "count", wrapper):
        assert [target.count(), target.count()] == [[1], [2]]
    assert len(warnings) == 1 and "ZeroDivisionError" in warnings[0].details[0]
