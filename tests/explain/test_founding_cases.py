"""Each of the five founding reports ends in its cause."""

import pytest

from tests.explain import founding
from tests.explain.logs import answer, causes, errors, told, traceback, verdicts


def setting(log):
    return answer(log).review.setting


def test_tood_crash_is_its_known_bug():
    assert verdicts(founding.TOOD) == [("bce-range", "tood-sqrt")]
    text = told(founding.TOOD)
    assert text.count("input_val >= zero") == 1 and "(320 times)" in text
    assert "It happened after epoch 1, iteration 300." in text
    assert "tood_head.py:412, in loss_single" in text and "probably not the cause" in text
    assert "Follow-on error: CUDA error: device-side assert triggered" in text
    assert "MMDetection 2.15.0, torch 1.7.1; TOOD, num_classes 3, batch size 4" in setting(
        founding.TOOD
    )
    assert "NanGuardHook" not in text and "checked_ops" not in text  # that torch is too old
    assert "NanGuardHook" in told(founding.TOOD.replace("PyTorch: 1.7.1", "PyTorch: 1.9.0"))


def test_toods_bug_goes_before_other_clues_and_only_before_its_fix():
    too_fast = founding.TOOD.replace("lr=0.0025", "lr=0.04")
    assert verdicts(too_fast) == [("bce-range", "tood-sqrt")]
    fixed = founding.TOOD.replace("2.15.0", "2.21.0")
    assert verdicts(fixed) == [("bce-range", "wild-boxes")] and "known bug" not in told(fixed)
    undated = founding.TOOD[founding.TOOD.index("/pytorch/aten") :]
    assert "known bug" in told(undated)


def test_tood_with_clamped_areas_collapsed():
    assert verdicts(founding.TOOD_CLAMPED) == [("collapse", "wild-boxes")]
    text = told(founding.TOOD_CLAMPED)
    assert "By epoch 1, iteration 500" in text and "level of 1.5" in text and "went to 2.5" in text
    assert "The last mAP is 0.017." in text


def test_ssd_counts_the_background():
    assert verdicts(founding.SSD) == [("label-range", "small-head")]
    text = told(founding.SSD)
    assert "num_classes=4 and 4 class names: it needs 5" in text
    assert "counts the background" in text and "before the first loss line" in text
    assert "mmguard check" not in text  # it does not read configs of 1.x


def test_abcnet_has_three_faults_in_turn():
    assert verdicts(founding.ABCNET) == [
        ("illegal-access", "small-embedding"),
        ("size-nan", "bad-crop"),
        ("memory", "large-batch"),
    ]
    text = told(founding.ABCNET)
    assert "VOC_SIZE: 96" in text and "Follow-on error: KeyboardInterrupt" in text
    assert "NanGuardHook" not in text and "mmguard check" not in text


def test_abcnet_ids_outweigh_a_cudnn_error_and_a_word_on_memory():
    batch = "'text': tensor([[6830, 412,   96,\n  ...,  96]]), 'box': tensor([[9000.5, 2.0]])\n"
    cudnn = traceback("RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED")
    illegal = "what():  CUDA error: an illegal memory access was encountered\n"
    config = "VOC_SIZE: 96\nIt never runs out of memory.\n"
    log = config + batch + cudnn + illegal
    assert verdicts(log) == [("library", "small-embedding")]
    assert "VOC_SIZE is 96, but the log prints ids up to 6830." in told(log)
    assert "prints ids" not in told(log.replace("6830, 412", "68, 41"))
    assert "small-embedding" not in causes(*errors(config + cudnn))


def test_fcaf3d_ran_out_of_memory():
    assert verdicts(founding.FCAF3D) == [("index-range", "hidden-memory")]
    shown = setting(founding.FCAF3D)
    assert "MMDetection3D 0.15.0" in shown and "batch size 8" in shown
    assert "in _prune" in told(founding.FCAF3D)


def test_zero_shot_list_is_of_another_data_set():
    assert verdicts(founding.ZERO_SHOT) == [("index-range", "foreign-list")]
    assert "(17 times) It happened in a test." in told(founding.ZERO_SHOT)


@pytest.mark.parametrize("name", founding.ALL)
def test_answer_fits_two_screens(name):
    lines = str(answer(founding.ALL[name])).splitlines()
    assert len(lines) <= 60 and max(map(len, lines)) <= 100
