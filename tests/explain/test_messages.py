"""Known messages get their cause, the log's own facts order the causes, and nothing is guessed."""

import pytest

from mmguard.explain import causes as c
from mmguard.explain.catalogue import KINDS
from mmguard.explain.matching import recognise
from tests.explain.logs import (
    ASSERTED,
    BCE,
    HEAD,
    LOADER,
    OOM,
    SITE,
    answer,
    assertions,
    header,
    kinds,
    losses,
    said,
    told,
    traceback,
    verdicts,
)

ON_DEVICE = {
    BCE: c.DIVERGED,
    "input >= 0. && input <= 1.": c.DIVERGED,
    "t >= 0 && t < n_classes": c.SMALL_HEAD,
    "cur_target >= 0 && cur_target < n_classes": c.SMALL_HEAD,
    'index >= -sizes[i] && index < sizes[i] && "index out of bounds"': c.SMALL_HEAD,
    '-sizes[i] <= index && index < sizes[i] && "index out of bounds"': c.SMALL_HEAD,
    'idx_dim >= 0 && idx_dim < index_size && "index out of bounds"': c.SMALL_HEAD,
    "srcIndex < srcSelectDimSize": c.SMALL_EMBEDDING,
}
RAISED = {
    "RuntimeError: all elements of input should be between 0 and 1": c.DIVERGED,
    "IndexError: Target 7 is out of bounds.": c.SMALL_HEAD,
    "IndexError: Target 255 is out of bounds.": c.BAD_LABEL,
    "RuntimeError: Class values must be smaller than num_classes.": c.SMALL_HEAD,
    "RuntimeError: Expected target.max().item<int64_t>() <= (int64_t)num_classes": c.SMALL_HEAD,
    "IndexError: index out of range in self": c.SMALL_EMBEDDING,
    ASSERTED: c.HIDDEN_ASSERT,
    "RuntimeError: copy_if failed to synchronize: unspecified launch failure": c.HIDDEN_ASSERT,
    "RuntimeError: CUDA error: an illegal memory access was encountered": c.BAD_INDEX,
    "RuntimeError: CUDA error: invalid configuration argument": c.EMPTY_CLOUD,
    "RuntimeError: /tmp/src/indice_cuda.cu 124\nN > 0 assert faild. CUDA kernel": c.EMPTY_CLOUD,
    OOM: c.LARGE_BATCH,
    "torch.cuda.OutOfMemoryError: CUDA out of memory.": c.LARGE_BATCH,
    "RuntimeError: /src/indice.cu 120\ncuda execution failed with error 2": c.LARGE_BATCH,
    "RuntimeError: invalid shape dimension -31": c.HIDDEN_MEMORY,
    "ValueError: matrix contains invalid numeric entries": c.DIVERGED,
    "ValueError: cost matrix is infeasible": c.HALF_PRECISION,
    "AssertionError: loss log variables are different across GPUs!": c.OTHER_PATH,
    "RuntimeError: Expected to have finished reduction in the prior iteration": c.UNUSED_PARAMETERS,
    "RuntimeError: [gloo/unbound_buffer.cc:81] Timed out waiting 1800000ms for recv": c.DEAD_RANK,
    "ValueError: need at least one array to concatenate": c.CLASS_NAMES,
    "Exception: Cannot find valid image after 1000! Please check your image path": c.CLASS_NAMES,
    "AttributeError: 'NoneType' object has no attribute 'shape'": "image",
    "cv2.error: OpenCV(4.8.0) a.cpp:802: error: (-215:Assertion failed) !buf.empty()": "image",
    "TypeError: Argument 'bb' has incorrect type (expected numpy.ndarray, got list)": "polygon",
    "RuntimeError: selected index k out of range": "top-k",
    "FloatingPointError: Loss became infinite or NaN at iteration=41!": c.DIVERGED,
    "FileNotFoundError: [Errno 2] No such file or directory: 'data/a b/1.JPG'": "image-missing",
    "RuntimeError: DataLoader worker (pid 81) is killed by signal: Killed.": "host-memory",
}
PRINTED = {
    "The testing results of the whole dataset is empty.": c.CLASS_NAMES,
    "sim_ota_assigner.py:73: UserWarning: OOM RuntimeError is raised due to the huge memory cost "
    "during label assignment.": c.HIDDEN_ASSERT,
    "[E ProcessGroupNCCL.cpp:587] [Rank 1] Watchdog caught collective operation timeout: "
    "WorkNCCL(OpType=ALLREDUCE, Timeout(ms)=1800000)": c.DEAD_RANK,
    "Killed": "host-memory",
    "run.sh: line 4: 31337 Killed                  python tools/train.py a.py": "host-memory",
    "Segmentation fault (core dumped)": c.BAD_BUILD,
}


@pytest.mark.parametrize("condition", ON_DEVICE)
def test_gpu_assertions(condition):
    ((_, cause),) = verdicts(assertions(condition, 3) + traceback(ASSERTED))
    assert cause == ON_DEVICE[condition]


@pytest.mark.parametrize("message", RAISED)
def test_exceptions_with_and_without_their_traceback(message):
    for log in (traceback(message, LOADER), message):
        (verdict,) = verdicts(log)
        assert RAISED[message] in verdict


@pytest.mark.parametrize("message", PRINTED)
def test_messages_that_are_only_printed(message):
    (verdict,) = verdicts(losses([2.0, 1.9]) + message)
    assert PRINTED[message] in verdict


def test_no_entry_is_hidden_by_an_earlier_one():
    for kind in KINDS:
        for message in kind.messages:
            assert recognise(message.replace("#", "12").replace("...", "a word")) is kind, message


def test_source_line_tells_a_plain_index_error():
    metric = (f"{SITE}/mmdet/coco_metric.py", 243, "results2json", "id = self.cat_ids[label]")
    message = "IndexError: list index out of range"
    assert verdicts(traceback(message, metric)) == [("category", c.CLASS_NAMES)]
    assert verdicts(header(3, num_classes=80) + traceback(message, metric))[0][1] == c.LARGE_HEAD
    assert verdicts(traceback(message)) == [None]


@pytest.mark.parametrize(
    "log",
    [
        traceback("KeyError: 'gt_masks'"),
        traceback("AssertionError"),
        traceback("StopIteration"),
        traceback("yaml.scanner.BadToken: found a tab"),
        traceback("AttributeError: 'NoneType' object has no attribute 'shape'", HEAD),
        traceback("RuntimeError: cuda execution failed with error 209"),
        traceback("")[:-1],
        "TypeError: forward() got an unexpected keyword argument 'x'",
        "terminate called after throwing an instance of 'std::length_error'\n  what():  vector",
        assertions("stride > 0") + traceback(ASSERTED),
    ],
)
def test_unknown_error_is_not_guessed_at(log):
    assert kinds(log) == [None]
    assert "not recognised" in told(log) and "Likely" not in told(log)


NAN = traceback("ValueError: matrix contains invalid numeric entries")
LABEL = traceback("IndexError: Target 4 is out of bounds.")
COUNT = "AssertionError: The `num_classes` ({}) in H does not matches the length of `classes` {})"
EMPTY = said("The testing results of the whole dataset is empty.", 3, "ERROR")
MISMATCH = (
    "size mismatch for bbox_head.retina_cls.weight: copying a param with shape torch.Size([720, "
    "256, 3, 3]) from checkpoint, the shape in current model is torch.Size([27, 256, 3, 3]).\n"
)
ASSIGNER = (f"{SITE}/mmdet/core/bbox/assigners/max_iou_assigner.py", 105, "assign", "iou(a, b)")
IOU_HEAD = "h = dict(type='RetinaHead', loss_bbox=dict(type='GIoULoss'))"


@pytest.mark.parametrize(
    ("log", "cause", "evidence"),
    [
        (header(3, lr=0.02) + NAN, c.DIVERGED, "0.02 for a batch of 2; the usual"),
        (header(2, more="fp16 = dict(loss_scale=512.)") + NAN, c.HALF_PRECISION, "turns it on"),
        (header(3, more="p = dict(std=[\n 0,\n 0,\n 0,\n])") + NAN, c.ZERO_STD, "a std of 0"),
        (header(2, more="b = dict(norm_eval=True)\nload_from = None") + NAN, c.FROZEN_NORM, "no w"),
        (header(2, more=IOU_HEAD) + NAN, c.UNDECODED_IOU, "no reg_decoded_bbox=True"),
        (losses([1.5, 1.4, 9.0]) + NAN, c.DIVERGED, "risen from 1.4"),
        (header(3, classes=5) + LABEL, c.SMALL_HEAD, "num_classes=3 and 5 class names"),
        (header(3, "M", 90, 90, more="num_classes=80") + LABEL, c.SMALL_HEAD, "to 90 and 80"),
        (header(3) + LABEL, c.BAD_LABEL, "num_classes=3 fits its 3 class names"),
        (header(2, classes=0) + LABEL, c.NO_CLASS_LIST, "a CocoDataset with no class list"),
        (COUNT.format(2, 3), c.SMALL_HEAD, "it needs 3"),
        (COUNT.format(80, 3), c.LARGE_HEAD, "num_classes=80, but 3"),
        (COUNT.format(3, 80), c.NO_CLASS_LIST, "80 classes, as COCO has"),
        (traceback(OOM, ASSIGNER), c.CROWDED_IMAGE, "max_iou_assigner.py:105"),
        (OOM.replace("13.", "3."), c.SHARED_DEVICE, "Of 15.8 GiB, torch holds only 3.6"),
        (header(3, batch=16) + OOM, c.LARGE_BATCH, "batch size is 16"),
        (header(3) + MISMATCH + EMPTY, c.OTHER_HEAD, "720 outputs in the checkpoint and 27"),
    ],
)
def test_log_orders_the_causes(log, cause, evidence):
    likeliest = answer(log).problems[-1].suspects[0]
    assert likeliest.cause.what == cause.what
    assert evidence in " ".join(likeliest.evidence)


def test_correct_settings_are_no_evidence():
    more = (
        "p = dict(std=[58.0, 0.5, 10.0], target_stds=[0.0, 0.1])\nload_from = None\n"
        "b = dict(norm_eval=True, init_cfg=dict(checkpoint='torchvision://resnet50'))\n"
        f"{IOU_HEAD[:-1]}, reg_decoded_bbox=True)"
    )
    (problem,) = answer(header(2, batch=2, gpus=8, lr=0.02, more=more) + NAN).problems
    assert [(s.cause, s.evidence) for s in problem.suspects] == [(c.DIVERGED, ()), (c.BAD_BOX, ())]


def test_head_that_did_not_load_matters_only_in_a_test():
    assert kinds(header(3) + MISMATCH + losses([2.0, 1.8], 3)) == []
    tested = header(3) + MISMATCH + said("Epoch(test) [50/50]  coco/bbox_mAP: 0.0210", 3)
    assert verdicts(tested) == [("checkpoint", c.OTHER_HEAD)]


def test_no_detections_matter_unless_they_come_later():
    first = losses([2.0, 1.9], 3) + EMPTY + losses([1.8, 1.7], 3, start=100)
    assert kinds(first) == ["no-detections"]
    assert kinds(first + said("Epoch(val) [2][50/50]  coco/bbox_mAP: 0.2100", 3)) == []
