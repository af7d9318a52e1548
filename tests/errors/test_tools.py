"""A part of mmguard is recommended only where it can run."""

from math import nan

import pytest

from tests.explain.logs import OOM, SITE, errors, header, losses, said, told, traceback

RECENT = header(2).replace("PyTorch: 1.7.1", "PyTorch: 1.11.0")
TESTING = (f"{SITE}/mmdet/apis/test.py", 29, "single_gpu_test", "result = model(**data)")


def through(path, function="train"):
    return traceback(OOM, (path, 1, function, "y = model(x)"))


@pytest.mark.parametrize(
    "log",
    [
        OOM,
        RECENT + traceback(OOM),
        header(3) + traceback(OOM, (f"{SITE}/mmengine/runner/loops.py", 1, "test_step", "f()")),
        through(f"{SITE}/mmcv/runner/epoch_based_runner.py"),
        losses([2.0, nan]),
    ],
    ids=["nothing known", "2.x", "a test on 3.x", "frames of 2.x", "loss lines"],
)
def test_hook_is_recommended(log):
    assert "NanGuardHook" in told(log)


@pytest.mark.parametrize(
    "log",
    [
        header(2) + traceback(OOM),
        header(2) + losses([2.0, nan]),
        RECENT.replace("2.15.0", "2.3.0") + traceback(OOM),
        RECENT + "MMCV: 1.2.4\n" + traceback(OOM),
        RECENT + "Python: 3.6.9 (default)\n" + traceback(OOM),
        through("/usr/lib/python3.6/site-packages/mmcv/runner/epoch_based_runner.py"),
        through(f"{SITE}/mmcv/runner/runner.py"),
        through(f"{SITE}/mmdet/apis/inference.py", "inference_detector"),
        RECENT + traceback(OOM, TESTING),
        header(3) + said("mmguard is on; labels run 0 to 2.", 3) + losses([2.0, nan], 3),
        losses([2.0, nan], "d2"),
    ],
    ids=[
        *("old torch", "old torch and NaN", "old mmdet", "old mmcv", "old Python"),
        *("old Python's frames", "frames of 1.x", "inference", "a test on 2.x", "already on", "d2"),
    ],
)
def test_hook_is_not_recommended(log):
    assert len(errors(log)) == 1 and "NanGuardHook" not in told(log)


def test_another_loop_gets_train_guard():
    text = told(through("/home/ana/vision/engine.py", "train_one_epoch"))
    assert "mmguard.TrainGuard" in text and "NanGuardHook" not in text
