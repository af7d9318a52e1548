"""Known messages get their cause, the log's own facts order the causes, and nothing is guessed."""

import pytest

from tests.explain.logs import (
    ASSERTED,
    BCE,
    HEAD,
    LOADER,
    OOM,
    SITE,
    assertions,
    causes,
    codes,
    errors,
    header,
    losses,
    said,
    told,
    traceback,
    verdicts,
)

ON_DEVICE = {
    BCE: "diverged",
    "input >= 0. && input <= 1.": "diverged",
    "t >= 0 && t < n_classes": "small-head",
    "cur_target >= 0 && cur_target < n_classes": "small-head",
    'index >= -sizes[i] && index < sizes[i] && "index out of bounds"': "small-head",
    '-sizes[i] <= index && index < sizes[i] && "index out of bounds"': "small-head",
    'idx_dim >= 0 && idx_dim < index_size && "index out of bounds"': "small-head",
    "srcIndex < srcSelectDimSize": "small-embedding",
}
RAISED = {
    "RuntimeError: all elements of input should be between 0 and 1": "diverged",
    "IndexError: Target 7 is out of bounds.": "small-head",
    "IndexError: Target 255 is out of bounds.": "bad-label",
    "RuntimeError: Class values must be smaller than num_classes.": "small-head",
    "RuntimeError: Expected target.max().item<int64_t>() <= (int64_t)num_classes": "small-head",
    "IndexError: index out of range in self": "small-embedding",
    ASSERTED: "hidden-assert",
    "RuntimeError: copy_if failed to synchronize: unspecified launch failure": "hidden-assert",
    "RuntimeError: CUDA error: an illegal memory access was encountered": "bad-index",
    "RuntimeError: CUDA error: invalid configuration argument": "empty-cloud",
    "RuntimeError: /tmp/src/indice_cuda.cu 124\nN > 0 assert faild. CUDA kernel": "empty-cloud",
    OOM: "large-batch",
    "torch.cuda.OutOfMemoryError: CUDA out of memory.": "large-batch",
    "RuntimeError: /src/indice.cu 120\ncuda execution failed with error 2": "large-batch",
    "RuntimeError: invalid shape dimension -31": "hidden-memory",
    "ValueError: matrix contains invalid numeric entries": "diverged",
    "ValueError: cost matrix is infeasible": "half-precision",
    "AssertionError: loss log variables are different across GPUs!": "other-path",
    "RuntimeError: Expected to have finished reduction in the prior iteration": "unused-parameters",
    "RuntimeError: [gloo/unbound_buffer.cc:81] Timed out waiting 1800000ms for recv": "dead-rank",
    "ValueError: need at least one array to concatenate": "class-names",
    "Exception: Cannot find valid image after 1000! Please check your image path": "class-names",
    "AttributeError: 'NoneType' object has no attribute 'shape'": "image",
    "cv2.error: OpenCV(4.8.0) a.cpp:802: error: (-215:Assertion failed) !buf.empty()": "image",
    "TypeError: Argument 'bb' has incorrect type (expected numpy.ndarray, got list)": "polygon",
    "RuntimeError: selected index k out of range": "top-k",
    "FloatingPointError: Loss became infinite or NaN at iteration=41!": "diverged",
    "FileNotFoundError: [Errno 2] No such file or directory: 'data/a b/1.JPG'": "image-missing",
    "RuntimeError: DataLoader worker (pid 81) is killed by signal: Killed.": "host-memory",
}
PRINTED = {
    "The testing results of the whole dataset is empty.": "class-names",
    "sim_ota_assigner.py:73: UserWarning: OOM RuntimeError is raised due to the huge memory cost "
    "during label assignment.": "hidden-assert",
    "[E ProcessGroupNCCL.cpp:587] [Rank 1] Watchdog caught collective operation timeout: "
    "WorkNCCL(OpType=ALLREDUCE, Timeout(ms)=1800000)": "dead-rank",
    "Killed": "host-memory",
    "run.sh: line 4: 31337 Killed                  python tools/train.py a.py": "host-memory",
    "Segmentation fault (core dumped)": "bad-build",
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


def test_source_line_tells_a_plain_index_error():
    metric = (f"{SITE}/mmdet/coco_metric.py", 243, "results2json", "id = self.cat_ids[label]")
    message = "IndexError: list index out of range"
    assert verdicts(traceback(message, metric)) == [("category", "class-names")]
    assert verdicts(header(3, num_classes=80) + traceback(message, metric))[0][1] == "large-head"
    assert codes(traceback(message)) == ["unknown"]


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
    assert verdicts(log) == [("unknown", None)]


NAN = traceback("ValueError: matrix contains invalid numeric entries")
LABEL = traceback("IndexError: Target 4 is out of bounds.")
COUNT = "AssertionError: The `num_classes` ({}) in H does not matches the length of `classes` {})"
EMPTY = said("The testing results of the whole dataset is empty.", 3, "ERROR")
MISMATCH = (
    "size mismatch for bbox_head.retina_cls.weight: copying a param with shape torch.Size([720, "
    "256, 3, 3]) from checkpoint, the shape in current model is torch.Size([27, 256, 3, 3]).\n"
)
ASSIGNER = (f"{SITE}/mmdet/core/bbox/assigners/max_iou_assigner.py", 105, "assign", "iou(a, b)")


@pytest.mark.parametrize(
    ("log", "cause", "evidence"),
    [
        (header(3, lr=0.02) + NAN, "diverged", "0.02 for a batch of 2; the usual"),
        (header(2, more="fp16 = dict(loss_scale=512.)") + NAN, "half-precision", "mixed precision"),
        (losses([1.5, 1.4, 9.0]) + NAN, "diverged", "risen from 1.4"),
        (header(3, classes=5) + LABEL, "small-head", "num_classes=3 and 5 class names"),
        (header(3, "M", 90, 90, more="num_classes=80") + LABEL, "small-head", "to 90 and 80"),
        (header(3) + LABEL, "bad-label", "num_classes=3 fits its 3 class names"),
        (header(2, classes=0) + LABEL, "no-class-list", "a CocoDataset with no class list"),
        (COUNT.format(2, 3), "small-head", "it needs 3"),
        (COUNT.format(80, 3), "large-head", "num_classes=80, but 3"),
        (COUNT.format(3, 80), "no-class-list", "80 classes"),
        (traceback(OOM, ASSIGNER), "crowded-image", "max_iou_assigner.py:105"),
        (OOM.replace("13.", "3."), "shared-device", "Of 15.8 GiB, torch holds only 3.6"),
        (header(3, batch=16) + OOM, "large-batch", "batch size is 16"),
        (header(3) + MISMATCH + EMPTY, "other-head", "720 outputs in the checkpoint and 27"),
    ],
)
def test_log_orders_the_causes(log, cause, evidence):
    finding = errors(log)[-1]
    assert causes(finding)[0] == cause and evidence in " ".join(finding.fixes[0].evidence)


def test_correct_settings_are_no_evidence():
    (finding,) = errors(header(2, batch=2, gpus=8, lr=0.02) + NAN)
    assert causes(finding) == ["diverged", "bad-box"]
    assert not any(fix.evidence for fix in finding.fixes)


@pytest.mark.parametrize(
    ("variable", "use", "evidence"),
    [
        ("dataset_type = 'CocoDataset'", "type=dataset_type", "a CocoDataset with no class list"),
        ("num_classes = 1", "num_classes=num_classes", "num_classes=1 and 3 class names"),
    ],
)
def test_a_variable_is_evidence_only_if_a_setting_uses_it(variable, use, evidence):
    def seen(more):
        log = header(3, classes=3 * ("num" in use), more=more).replace("(type='Coco", "(type='VOC")
        error = traceback("IndexError: list index out of range", ("a.py", 1, "f", "cat_ids[label]"))
        return told(log + error + traceback("IndexError: Target 4 is out of bounds."))

    assert evidence not in seen(variable)
    assert evidence in seen(f"{variable}\nother = dict({use})")


def test_head_that_did_not_load_matters_only_in_a_test():
    assert codes(header(3) + MISMATCH + losses([2.0, 1.8], 3)) == []
    tested = header(3) + MISMATCH + said("Epoch(test) [50/50]  coco/bbox_mAP: 0.0210", 3)
    assert verdicts(tested) == [("checkpoint", "other-head")]


def test_no_detections_matter_unless_they_come_later():
    first = losses([2.0, 1.9], 3) + EMPTY + losses([1.8, 1.7], 3, start=100)
    assert codes(first) == ["no-detections"]
    assert codes(first + said("Epoch(val) [2][50/50]  coco/bbox_mAP: 0.2100", 3)) == []
