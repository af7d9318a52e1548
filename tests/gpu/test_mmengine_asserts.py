"""Each device-side assert ends a stock MMEngine run for good, and never fires under the hook."""

import pytest

pytest.importorskip("mmengine.runner")

from tests.gpu.processes import died_of_an_assert, side_by_side
from tests.support import faults
from tests.support.common import GUARD, At
from tests.support.records import differences

pytestmark = pytest.mark.usefixtures("cuda")
UNGUARDED = """
import sys
from tests.support.common import At
from tests.support.faults import *
from tests.support.plain import plain_run
plain_run(sys.argv[1], [At(6, {})], style={!r}).train()
"""
CASES = [
    ("one-hot", "nan_activations", "forward-numeric"),
    ("one-hot", "nan_pixel", "input-nonfinite"),
    ("one-hot", "set_label(9)", "label-range"),
    ("one-hot", "set_label(-1)", "label-range"),
    ("softmax", "set_label(9)", "label-range"),
    ("softmax", "set_label(-1)", "label-range"),
    ("index", "set_label(9)", "label-range"),
]


@pytest.fixture(scope="module")
def stock(cuda, tmp_path_factory):
    def command(style, fault):
        return "-c", UNGUARDED.format(fault, style), tmp_path_factory.mktemp("stock")

    return side_by_side({(style, fault): command(style, fault) for style, fault, _ in CASES})


@pytest.mark.parametrize(("style", "fault", "code"), CASES)
def test_device_side_assert_is_prevented(style, fault, code, stock, plain):
    assert died_of_an_assert(stock[style, fault]), stock[style, fault].stdout

    guarded = plain([At(6, eval(fault, vars(faults))), GUARD], style=style).train()
    assert guarded.codes == [code]
    if code == "label-range":
        reference = plain([At(6, faults.remove_instance)], style=style)
    else:
        reference = plain([], images=list(range(10)), style=style)
    assert differences(guarded, reference.train()) == []
