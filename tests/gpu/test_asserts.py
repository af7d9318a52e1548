"""A device-side assert ends a stock process for good. ``TrainGuard`` prevents it, or explains it.

On a CPU the same faults are plain errors, which leave the process usable.
"""

import json
import logging
from pathlib import Path

import pytest
import torch

from mmguard import GuardError
from tests.gpu import faults
from tests.gpu.loops import Loop, without
from tests.gpu.processes import died_of_an_assert, python, replay, side_by_side
from tests.support.records import differences, read_findings
from tests.support.torch_detector import CLASSES, batches

STEP = 4  # after the checked iterations of a Loop
KNOWN, CHECKED = dict(num_classes=CLASSES), dict(checked_iterations=STEP)
# The head's style, the fault, the guard's settings, and the finding's code and action.
CASES = {
    "nan-activations": ("one-hot", faults.nan_activations, {}, "forward-numeric", "skip"),
    "nan-pixel": ("one-hot", faults.nan_pixel, {}, "input-nonfinite", "skip"),
    "nan-checked": ("one-hot", faults.nan_activations, CHECKED, "forward-numeric", "skip"),
    "label-known": ("one-hot", faults.bad_label, KNOWN, "label-range", "drop"),
    "label-one-hot": ("one-hot", faults.bad_label, CHECKED, "target-range", "stop"),
    "label-softmax": ("softmax", faults.bad_label, CHECKED, "target-range", "stop"),
    "label-index": ("index", faults.bad_label, CHECKED, "index-range", "stop"),
}
CPU_ERRORS = r"between 0 and 1|smaller than num_classes|out of bounds"


def call(function, *arguments):
    """Return ``python``'s arguments for a function of this file."""
    code = f"from {__name__} import *; {function.__name__}(*{tuple(map(str, arguments))!r})"
    return "-c", code


def guarded_then_stock(folder, device, name):
    """Note how the guarded run differs from one without the fault. Then have it without a guard."""
    torch.backends.cudnn.deterministic = True
    style, fault, settings, _, action = CASES[name]
    guarded, reference = Loop(folder, device, style, **settings), Loop(folder, device, style)
    try:
        guarded.guarded(batches(), {STEP: fault})
    except GuardError:
        reference.by_hand(batches(STEP - 1))
    else:
        data = without(batches(), STEP) if action == "skip" else batches()
        reference.by_hand(data, {STEP: faults.remove_instance} if action == "drop" else {})
    Path(folder, "differences.json").write_text(json.dumps(differences(guarded, reference)))
    return Loop(folder, device, style).by_hand(batches(), {STEP: fault}).state


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("asserts")


@pytest.fixture(scope="module")
def processes(folder, device):
    """The guarded runs are apart too, so that one that fails takes no other test with it."""
    names = CASES if device == "cuda" else ()
    return side_by_side({n: call(guarded_then_stock, folder / n, device, n) for n in names})


@pytest.mark.parametrize("name", CASES)
def test_a_device_side_assert_is_prevented(name, folder, processes, device):
    result = folder / name / "differences.json"
    if device == "cuda":
        assert result.exists() and died_of_an_assert(processes[name]), processes[name].stdout
    else:
        with pytest.raises((IndexError, RuntimeError), match=CPU_ERRORS):
            guarded_then_stock(folder / name, device, name)
    assert json.loads(result.read_text()) == []
    (finding,) = findings_in(folder / name)
    assert (finding["code"], finding["action"]) == CASES[name][3:]
    if finding["action"] == "stop":
        assert finding["facts"]["value"] == 9 and "torch_detector.py" in finding["message"]


def unchecked(folder, device):
    logging.basicConfig()
    Loop(folder, device, "one-hot").guarded(batches(), {STEP: faults.bad_label})


def test_one_after_the_checked_iterations_leaves_an_incident_that_a_cpu_explains(device, tmp_path):
    process = python(*call(unchecked, tmp_path, device))
    if device == "cuda":
        assert died_of_an_assert(process), process.stdout
    assert process.returncode and "mmguard replay" in process.stdout, process.stdout
    (finding,), (incident,) = findings_in(tmp_path), tmp_path.glob("mmguard/incident_*")
    assert (finding["code"], finding["step"]) == ("step-error", STEP)
    assert (incident / "weights.pt").exists() == (device == "cpu")

    again = replay(incident, "one-hot")
    assert again.returncode == 1, again.stdout
    for words in ("[target-range]", "9 went into", "one_hot", "7.jpg"):
        assert words in again.stdout


def findings_in(folder):
    lines = read_findings(folder / "mmguard/findings.jsonl")
    return [line for line in lines if line["kind"] == "finding"]
