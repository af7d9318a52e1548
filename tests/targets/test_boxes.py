"""The rule for a box, against its definition."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mmguard.targets.boxes import BoxFormat, find_box_faults

EDGES = [-1, 0, 1e-30, 1, 7, 8, 9, 10, 11, 3e38, -3e38, math.inf, -math.inf, math.nan]
coordinates = st.one_of(st.sampled_from(EDGES), st.integers(0, 10))


def codes(boxes, form, size=(10, 8)):
    array = np.array(boxes, dtype=np.float32)
    return {fault.row: fault.code.value for fault in find_box_faults(array, form, size)}


def expected(x1, y1, x2, y2):
    if not all(map(math.isfinite, (x1, y1, x2, y2))):
        return "box-nonfinite"
    if x2 < x1 or y2 < y1:
        return "box-inverted"
    if x2 == x1 or y2 == y1:
        return "box-degenerate"
    overlaps = min(x2, 10) > max(x1, 0) and min(y2, 8) > max(y1, 0)
    return None if overlaps else "box-outside"


@settings(max_examples=1000)
@given(st.lists(st.tuples(*[coordinates] * 4), min_size=1, max_size=3))
def test_upright_boxes(boxes):
    verdicts = {row: expected(*box) for row, box in enumerate(boxes)}
    assert codes(boxes, BoxFormat.XYXY) == {row: code for row, code in verdicts.items() if code}


def test_boxes_that_touch_the_border_from_outside():
    boxes = [[10, 0, 12, 4], [0, 8, 4, 9], [-3, 0, 0, 4], [9.5, 7.5, 99, 99]]
    assert [codes([box], BoxFormat.XYXY) for box in boxes] == [{0: "box-outside"}] * 3 + [{}]
    assert codes(boxes, BoxFormat.XYXY, size=None) == {}


@given(st.floats(0, 10), st.floats(0, 8), st.floats(0.1, 50), st.floats(0.1, 50), st.floats(-7, 7))
def test_rotated_boxes_with_their_centre_in_the_image_are_sound(x, y, width, height, angle):
    assert codes([[x, y, width, height, angle]], BoxFormat.ROTATED) == {}


def test_the_angle_decides_whether_a_rotated_box_reaches_the_image():
    boxes = [[14, 4, 12, 1, 0], [14, 4, 12, 1, math.pi / 2], [4, 4, -2, 2, 0]]
    assert codes(boxes, BoxFormat.ROTATED) == {1: "box-outside", 2: "box-inverted"}
