"""A fault on the device gets its verdict and its incident, which replays on a CPU."""

import json

import pytest

from tests.gpu import faults
from tests.gpu.processes import replay
from tests.support.amp import what_is_lacking
from tests.support.torch_detector import batches


@pytest.fixture
def fail(loop):
    """Give a guarded loop whose fourth and last step had the fault, which harms a stock one."""

    def run(fault, **settings):
        assert loop(**settings).by_hand(batches(4), {4: fault}).poisoned
        guarded = loop(**settings).guarded(batches(4), {4: fault})
        assert guarded.skipped == [4] and not guarded.poisoned
        return guarded

    return run


def test_an_image_with_a_nan_is_named(fail):
    (finding,) = fail(faults.nan_pixel).findings
    assert (finding["code"], finding["files"]) == ("input-nonfinite", ["7.jpg"])


def test_an_image_with_an_extreme_value_is_named(fail):
    (finding,) = fail(faults.set_pixel(-1e30)).findings
    assert (finding["facts"]["blame"], finding["files"]) == ("data", ["7.jpg"])


def test_diverged_weights_accuse_no_image(fail):
    (finding,) = fail(faults.scale_weights("neck.0.1.weight", 2e38)).findings
    assert (finding["facts"]["blame"], finding["files"]) == ("weights", [])


def test_an_overflow_of_float16_is_put_down_to_the_precision_also_in_a_replay(fail, loop):
    enlarge = faults.scale_weights("backbone.0.0.weight", 1e5)
    assert not loop().by_hand(batches(4), {4: enlarge}).poisoned
    guarded = fail(enlarge, dtype="float16", scale=1.0)
    (finding,), (incident,) = guarded.findings, guarded.incidents
    assert (finding["facts"]["blame"], finding["files"]) == ("precision", [])
    assert "float16" in finding["message"] and "backbone.0.0" in finding["message"]
    if not what_is_lacking("cpu", "float16", scaled=False):
        again = replay(incident, dtype="float16")  # random weights would pass
        assert again.returncode == 1 and "backbone.0.0" in again.stdout, again.stdout


def test_an_incident_holds_the_weights_and_replays_on_a_cpu(fail, device):
    guarded = fail(faults.set_pixel(-1e30))
    (incident,) = guarded.incidents
    assert json.loads((incident / "incident.json").read_text())["device"] == device
    assert "7.jpg" in (incident / "report.html").read_text(encoding="utf-8")
    assert (incident / "weights.pt").exists()

    again = replay(incident)
    assert again.returncode == 1, again.stdout
    assert f"[{guarded.codes[0]}]" in again.stdout and "7.jpg" in again.stdout
    assert ("The run was on cuda" in again.stdout) == (device == "cuda")
