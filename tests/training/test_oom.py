"""Allocations that the real allocator refuses. The GPU's are in tests/gpu."""

import re
import weakref

import pytest

from mmguard import GuardError
from tests.support import faults
from tests.support.common import GUARD, At, image
from tests.support.generations import without
from tests.support.records import differences, harm

pytestmark = pytest.mark.mmdet2
IN_FORWARD = faults.in_forward("neck", faults.exhaust_memory)


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize(
    ("fault", "stage"),
    [(IN_FORWARD, "forward"), (faults.in_backward(faults.exhaust_memory), "backward")],
)
def test_the_batch_is_skipped_and_described(fault, stage, window, run, clean):
    assert "can't allocate memory" in harm(run([At(2, fault)], window=window))

    guarded = run([At(2, fault), GUARD], window=window).train()
    assert differences(guarded, run([], images=without(2), window=window).train()) == []
    assert guarded.codes == ["out-of-memory"]
    message = guarded.logged()[0]
    assert re.search(
        rf"1,048,576.00 GiB could not be allocated in {stage}, at .*faults.py:\d+", message
    )
    assert re.search(r"On the host, [\d.]+ GiB are in use", message)
    assert f"{image(clean, 3)}: 128 x 96 pixels, 2 boxes." in message


def test_what_the_failed_step_held_is_freed(run):
    held, seen = [], []

    def hold(runner, batch):
        def in_a_cycle(module, inputs, features):
            cycle = [features[0]]
            cycle.append(cycle)
            held.append(weakref.ref(features[0]))
            faults.exhaust_memory()

        return faults.detector(runner).neck.register_forward_hook(in_a_cycle)

    run([At(2, hold), At(3, lambda *_: seen.append(held[0]())), GUARD]).train()
    assert seen == [None]


def test_when_it_keeps_happening_the_stop_says_what_to_lower(run):
    with pytest.raises(GuardError, match=r"(?s)out-of-memory \(11\).*lower the batch size"):
        run([At(range(2, 99), IN_FORWARD), GUARD], epochs=3).train()


@pytest.mark.parametrize(
    ("text", "hinted"),
    [
        ("invalid shape dimension -255", True),
        ("cuda execution failed with error 2", True),
        ("cuDNN error: CUDNN_STATUS_NOT_INITIALIZED", True),
        ("cuda execution failed with error 209", False),
        ("index 7 is out of bounds for dimension 0", False),
    ],
)
def test_errors_that_may_be_a_lack_of_memory_get_the_figures(text, hinted, run):
    def fail():
        raise RuntimeError(text)

    guarded = run([At(2, faults.in_forward("neck", fail)), GUARD])
    assert harm(guarded) == text
    assert guarded.codes == ["step-error"]
    message = guarded.logged()[0]
    assert ("A lack of memory" in message) == ("GiB are in use" in message) == hinted
