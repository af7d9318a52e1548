"""Bug reports as they are written: titles, parts of tracebacks, and errors after a NaN."""

from math import nan

import pytest

from tests.explain.logs import (
    ASSERTED,
    BCE,
    LOADER,
    OOM,
    SITE,
    answer,
    assertions,
    codes,
    errors,
    header,
    in_worker,
    losses,
    said,
    told,
    traceback,
    verdicts,
)

LABEL = "t >= 0 && t < n_classes"
INDEX = "index >= -sizes[i] && index < sizes[i]"
METRIC = (f"{SITE}/mmdet/datasets/coco.py", 243, "_det2json", "d['id'] = self.cat_ids[label]")
TITLED = [
    ("RuntimeError: CUDA error: device-side assert triggered", assertions(BCE), "bce-range"),
    (
        "[Bug] RuntimeError: CUDA error: device-side assert triggered when training",
        assertions(LABEL) + traceback(ASSERTED),
        "label-range",
    ),
    (
        "IndexError: list index out of range on my dataset",
        traceback("IndexError: list index out of range", METRIC),
        "category",
    ),
    (
        "IndexError: CocoDataset: list index out",
        traceback("IndexError: list index out of"),
        "unknown",
    ),
    (
        "KeyError: Caught KeyError in DataLoader worker",
        in_worker("KeyError: 'x'", LOADER),
        "unknown",
    ),
    ("RuntimeError: CUDA out of memory", traceback(OOM), "memory"),
]


@pytest.mark.parametrize("between", ["", header(), header() + losses([2.0, 1.9])], ids=len)
@pytest.mark.parametrize(("title", "body", "kind"), TITLED, ids=[case[0] for case in TITLED])
def test_title_that_repeats_the_error(title, body, kind, between):
    log = f"# {title}\n\n{between}{body}"
    assert codes(log) == [kind] and errors(log)[0].location.line > 1


def test_title_or_earlier_crash_that_is_another_error_stays():
    assert codes(f"# {OOM}\n" + header() + traceback("KeyError: 'x'")) == ["memory", "unknown"]
    earlier = header() + losses([2.0]) + ASSERTED + "\n"
    assert codes(earlier + header() + assertions(LABEL)) == ["device-assert", "label-range"]


@pytest.mark.parametrize(
    ("paste", "kind"),
    [
        (
            '  File "<__array_function__ internals>", line 6, in concatenate\n'
            "ValueError: need at least one array to concatenate",
            "no-samples",
        ),
        (
            f'File "{SITE}/mmcv/image/geometric.py", line 9, in imrescale\n  h, w = img.shape[:2]\n'
            "AttributeError: 'NoneType' object has no attribute 'shape'",
            "image",
        ),
        ("data['id'] = self.cat_ids[label]\nIndexError: list index out of range", "category"),
        ("# d['id'] = self.cat_ids[label] IndexError: list index out of range", "category"),
        ("label = self.cat2label[name]\nKeyError: 'w'", "annotation-field"),
        ("# DETR Error: AttributeError: 'MyHead' object has no attribute 'x'", "attribute"),
        (
            "[/content/mmdet/datasets/coco.py](https://localhost:8080/#) in _det2json(self)\n"
            "--> 243   d['id'] = self.cat_ids[label]\n\nIndexError: list index out of range",
            "category",
        ),
    ],
)
def test_only_the_last_frame(paste, kind):
    assert codes(paste) == [kind]


@pytest.mark.parametrize(
    "crash",
    [
        traceback(ASSERTED),
        assertions(INDEX) + traceback(ASSERTED),
        assertions(LABEL) + traceback(ASSERTED),
        assertions("stride > 0"),
        traceback("RuntimeError: CUDA error: an illegal memory access was encountered"),
        said("The testing results of the whole dataset is empty.", level="ERROR"),
    ],
    ids=["bare", "index", "label", "unknown", "access", "no detections"],
)
def test_assert_after_a_nan_follows_from_it(crash):
    log = header() + losses([2.0, nan]) + crash
    assert verdicts(log) == [("nan", "diverged")]
    assert "Follow-on error" in told(log) and "num_classes is too small" not in told(log)
    assert len(codes(header() + losses([2.0, nan, 1.9]) + crash)) == 2


def test_what_a_nan_does_not_account_for():
    assert codes(assertions(BCE) + assertions(INDEX) + traceback(ASSERTED)) == ["bce-range"]
    assert codes(losses([2.0, nan]) + traceback(OOM)) == ["nan", "memory"]
    small_head = header(classes=5) + losses([2.0, nan]) + assertions(LABEL)
    assert codes(small_head) == ["nan", "label-range"]


STOP = said(
    "mmguard [skip-limit] epoch 1, iteration 131: stopped at the limit of what may be skipped\n"
    "  The weights have probably diverged.\n  Lower optim_wrapper.optimizer.lr.\n"
    "  The latest: RuntimeError: all elements of input should be between 0 and 1",
    3,
    "ERROR",
)


@pytest.mark.parametrize(
    "end", ["", traceback("mmguard.findings.GuardError: mmguard [skip-limit]")]
)
def test_hooks_own_stop(end):
    log = header(3) + losses([2.58, 4.7e13], 3) + STOP + end
    assert verdicts(log) == [("explosion", "diverged")]
    assert "[skip-limit]" in told(log) and "NanGuardHook" not in told(log)
    alone = header(3) + losses([2.58], 3) + STOP + end
    assert codes(alone) == ["guard"] and "Lower optim_wrapper.optimizer.lr." in told(alone)


@pytest.mark.parametrize(
    ("lines", "shown"),
    [
        ("GPU 0,1,2,3: Tesla V100\nDistributed training: True", "batch size 2 x 4 GPUs"),
        ("GPU 0,2: A100\nGPU 1,3: A40\nDistributed training: True", "batch size 2 x 4 GPUs"),
        ("GPU 0,1,2,3: V100\n./tools/dist_train.sh a.py 2", "batch size 2 x 2 GPUs"),
        ("GPU 0,1,2,3: Tesla V100\nDistributed training: False", "0.01 for a batch of 2;"),
    ],
)
def test_gpus_of_a_distributed_run(lines, shown):
    log = header(lr=0.01, more=lines) + losses([2.0, nan])
    assert shown in " ".join(answer(log).text(verbose=True).split())
    assert "x 4" not in shown or "for a batch of" not in told(log)


def test_batch_is_not_judged_where_it_is_unknown_or_scaled_for():
    for more in ("Distributed training: True", "auto_scale_lr = dict(enable=True)"):
        assert "for a batch of" not in told(header(lr=0.02, more=more) + losses([2.0, nan]))


def test_message_that_is_quoted_without_its_exception():
    quoted = "I get 'DetDataSample' object has no attribute '_gt_sem_seg' when I train\n"
    assert codes(quoted) == ["pipeline-key"]
    assert codes(losses([2.0]) + said(quoted, level="WARNING")) == []
    assert codes(quoted + losses([2.0])) == []


def test_version_in_a_tracebacks_paths():
    def crash(folder):
        head = (f"{folder}/mmdet/models/dense_heads/tood_head.py", 9, "loss", "f()")
        return assertions(BCE) + traceback(ASSERTED, head)

    assert "TOOD on MMDetection 2.20.0" in told(crash(f"{SITE}/mmdet-2.20.0-py3.8.egg"))
    assert "known bug" not in told(crash("/content/mmdetection-2.25.1"))
    assert "MMDetection 2.15.0" in told(header(more="a = '/b/mmdet-3.1.0/c'") + crash("/b"))
