"""Errors of the installation, the config, the data and the model's shapes."""

import pytest

from mmguard.errors import entry
from tests.explain.logs import (
    SITE,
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

# A message, its code, and its likeliest cause.
MESSAGES = """
AssertionError: MMCV==2.2.0 is used but incompatible. Please install mmcv>=2.0.0, <2.2.0. | mmcv-version | version-out-of-range
KeyError: 'MyHead is not in the mmdet::model registry. Please check' | registry | not-registered
KeyError: "FasterRCNN: 'MyNeck is not in the models registry'" | registry | not-registered
KeyError: 'CocoDataset is not in the mmengine::dataset registry.' | registry | wrong-scope
KeyError: 'DefaultFormatBundle is not in the transform registry.' | registry | config-of-2x
KeyError: 'Swin is already registered in backbone' | registered-twice | name-taken
RuntimeError: Default process group has not been initialized, please call it | process-group | sync-bn-alone
RuntimeError: nms_impl: implementation for device cuda:0 not found. | build | bad-mmcv-build
ModuleNotFoundError: No module named 'mmcv._ext' | build | bad-mmcv-build
ImportError: libcudart.so.10.2: cannot open shared object file | build | bad-build
TypeError: FormatCode() got an unexpected keyword argument 'verify' | dependency | new-yapf
AttributeError: module 'numpy' has no attribute 'int'. | dependency | numpy-1-24
ModuleNotFoundError: No module named 'mmcv.runner' | import | other-generation
ImportError: cannot import name 'Config' from 'mmcv' (/a/mmcv/__init__.py) | import | other-generation
ModuleNotFoundError: No module named 'mmcv' | import | not-installed
ImportError: cannot import name 'soft' from 'timm' | import | missing-name
AssertionError: Torch not compiled with CUDA enabled | no-gpu | gpu-not-usable
RuntimeError: Address already in use | launch | port-in-use
KeyError: 'RANK' | launch | no-launcher
train.py: error: unrecognized arguments: --local-rank=0 | launch | local-rank-hyphen
TypeError: 'DataContainer' object is not subscriptable | data-container | not-scattered
_pickle.UnpicklingError: Weights only load failed. | checkpoint-file | weights-only
OSError: a.pth is not a checkpoint file | checkpoint-file | no-checkpoint
RuntimeError: PytorchStreamReader failed reading zip archive | checkpoint-file | broken-checkpoint
TypeError: ATSS: SwinTransformer: __init__() got an unexpected keyword argument 'depth' | config-argument | inherited-keys
TypeError: Resize.__init__() got an unexpected keyword argument 'img_scale' | config-argument | other-version
AttributeError: 'ConfigDict' object has no attribute 'train_cfg' | config-key | other-version
KeyError: "Duplicate key is not allowed among bases. Duplicate keys: {'data'}" | config-file | key-in-two-bases
OSError: [Errno 28] No space left on device | disk | disk-full
detectron2.data.detection_utils.SizeMismatchError: Mismatched image shape for a.jpg | image-size | rotated-image
AssertionError: Results do not correspond to current coco set | results-mismatch | other-metric-file
json.decoder.JSONDecodeError: Expecting value: line 1 column 1 | annotation-format | broken-annotation-file
KeyError: "CocoDataset: 'height'" | annotation-field | missing-field
KeyError: 'masks' | pipeline-key | no-masks
FileNotFoundError: [Errno 2] No such file or directory: 'data/coco/a.json' | file-missing | wrong-data-path
ValueError: Expected x_max for bbox (0.1, 0.2, 1.01, 0.4) to be in the range [0.0, 1.0] | box-range | box-outside
RuntimeError: Given groups=1, expected input[2, 4, 8, 8] to have 3 channels, but got 4 | channels | image-channels
RuntimeError: Given groups=1, expected input[2, 96, 8, 8] to have 256 channels, but got 96 | channels | wrong-in-channels
RuntimeError: The size of tensor a (4) must match the size of tensor b (9) | shape | head-size
RuntimeError: "nms_cuda" not implemented for 'Half' | dtype | half-input
RuntimeError: Input type (torch.FloatTensor) and weight type (torch.cuda.FloatTensor) should be the same | device | wrong-tensor-device
RuntimeError: Expected to mark a variable ready only once. | autograd | checkpointing-with-ddp
RuntimeError: CUDA error: unspecified launch failure | library | bad-device
RuntimeError: operation does not have an identity. | empty-tensor | image-without-boxes
AttributeError: 'MyHead' object has no attribute 'use_sigmoid' | attribute | parts-do-not-fit
TypeError: CocoDataset: string indices must be integers | annotation-format | wrong-dataset-type
RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error. | shared-memory | small-shm
TypeError: __init__() missing 1 required positional argument: 'dtype' | worker-error | worker-memory
TypeError: __init__() missing 4 required positional arguments: 'casting', 'from_', 'to', and 'i' | worker-error | byte-image
TypeError: MyHead: __init__() missing 1 required positional argument: 'num_classes' | config-argument | missing-argument
TypeError: MaskRCNN: __init__() got an unexpected keyword argument 'bbox_head' | config-argument | head-outside-roi-head
TypeError: __init__() got an unexpected keyword argument 'roi_head' | config-argument | other-version
KeyError: 'None is not in the dataset registry' | registry | type-is-none
RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly | echo | dead-worker
RuntimeError: cuda runtime error (30) : unknown error at mmdet/ops/a/src/a_kernel.cu:9 | library | bad-build
RuntimeError: CUDA error: unknown error | library | bad-device
THCudaCheck FAIL file=a_kernel.cu line=9 error=98 : unrecognized error code | build | bad-build
RuntimeError: NCCL error in: a.cpp:8, invalid usage | collective | same-gpu
RuntimeError: NCCL error in: a.cpp:8, unhandled system error | collective | bad-network
ImportError: libGL.so.1: cannot open shared object file | display | no-display
AssertionError: If capturable=False, state_steps should not be CUDA tensors. | dependency | torch-1-12-0
AssertionError: MMDataParallel only supports single GPU training | launch | gpus-without-launcher
AssertionError: init_cfg and pretrained cannot be specified at the same time | config-value | set-twice
train.py: error: unrecognized arguments: --gpus 2 | arguments | wrong-option
ValueError: Cannot infer dataset year from img_prefix | voc-year | no-voc-year
TypeError: '<' not supported between instances of 'str' and 'int' | annotation-value | string-ids
KeyError: 'mix_results' | mix-transform | no-mix-wrapper
cv2.error: OpenCV(4.5.1) a.cpp:1: error: (-215:Assertion failed) top >= 0 && bottom >= 0 | image-geometry | small-pad
ValueError: At least one stride in the given numpy array is negative | image-form | negative-strides
IndexError: too many indices for array: array is 1-dimensional | array-form | flat-empty-array
ValueError: cannot reshape array of size 9 into shape (4) | array-form | uneven-values
IndexError: index 0 is out of bounds for axis 0 with size 0 | empty-tensor | image-without-boxes
IndexError: index 3 is out of bounds for axis 0 with size 3 | array-index | fewer-masks
TypeError: imgs must be a list, but got <class 'torch.Tensor'> | test-pipeline | training-pipeline-in-test
RuntimeError: batch(6) must divide im2col_step(4) | im2col | im2col-batch
RuntimeError: input image is smaller than kernel | small-map | small-input
TypeError: loss_bbox is not a tensor or list of tensors | loss-form | loss-is-a-number
TypeError: class `RTMDet` in a.py: __init__() got an unexpected keyword argument 'roi_head' | config-argument | no-roi-head
AttributeError: 'DetDataSample' object has no attribute '_gt_sem_seg' | pipeline-key | no-semantic-maps
RuntimeError: use_libuv was requested but PyTorch was build without it | launch | no-libuv
subprocess.CalledProcessError: Command '['python', 'tools/train.py']' returned 1 | echo | error-printed-earlier
FileNotFoundError: [Errno 2] No such file or directory: 'mine.py' | file-missing | wrong-path
FileNotFoundError: MyDataset: [Errno 2] No such file or directory: 'ship' | file-missing | class-list-as-path
NameError: name 'torch' is not defined | name | missing-import
OSError: Only py/yml/yaml/json type are supported now! | config-file | not-a-config
"""  # noqa: E501
# A message that says little, the file, function and source of its frame, and the same.
PLACED = """
IndexError: list index out of range | mean_ap.py | summary | label_names[j], n[j] | class-names | large-head
IndexError: list index out of range | mean_ap.py | eval_map | n = len(det_results[0]) | empty-val | empty-val-set
IndexError: list index out of range | loading.py | f | r = mask.frPyObjects(m, h, w) | polygon | no-polygon
IndexError: list index out of range | pycocotools/_mask.pyx | frPyObjects |  | polygon | no-polygon
KeyError: '7' | pycocotools/coco.py | f | self.imgs[id] | annotation-field | unknown-id
KeyError: 'Car' | xml.py | f | self.cat2label[name] | annotation-field | unlisted-class
KeyError: 'flip' | pipelines/a.py | __call__ | results[key] | pipeline-key | missing-transform
KeyError: 'meta' | runner.py | resume | checkpoint['meta'] | checkpoint-key | no-optimizer-state
AssertionError | fpn.py | __init__ | assert n > 1 | config-value | rejected-value
NameError: x | mmcv/utils/config.py | _file2dict | f() | config-file | python-mistake
KeyError: '1' | a.py | load_data_list | cls_map[name] | annotation-field | unlisted-class
KeyError: 'a' | mmengine/config/config.py | __missing__ | f() | config-key | other-version
AssertionError: needs a type | a.py | __init__ | 'needs a' | config-value | rejected-value
KeyError: 'mask' | transforms/a.py | f | instance['mask'] | pipeline-key | no-masks
AssertionError | a.py | f | assert 'mix_results' in results | mix-transform | no-mix-wrapper
AssertionError | a.py | f | assert cfg.total_epochs == n | config-value | two-epoch-counts
AssertionError | a.py | f | assert self.num_levels == len(x) | levels | levels-differ
AssertionError | iou_loss.py | f | assert w.shape == p.shape | shape | offsets-for-iou
ValueError: too many values to unpack | a.py | f | h, w = img.shape | image-form | unusual-channels
ValueError: invalid literal for int() | a.py | f | int(x.text) | annotation-value | not-an-integer
StopIteration | a.py | f | data = next(self.iter_loader) | no-samples | class-names
TypeError: f() missing 1 | mmdet/models/a.py | g | f() | signature | other-version
"""  # noqa: E501


@pytest.mark.parametrize("row", MESSAGES.strip().splitlines())
def test_messages_with_and_without_their_traceback(row):
    message, code, cause = row.split(" | ")
    for log in (traceback(message, ("a.py", 1, "f", "g()")), message):
        assert verdicts(log) == [(code, cause)]


@pytest.mark.parametrize("row", PLACED.strip().splitlines())
def test_errors_that_their_frame_tells(row):
    message, file, function, source, code, cause = row.split(" | ")
    for path in (f"{SITE}/{file}", f"C:/lib/site-packages/{file}".replace("/", "\\")):
        assert verdicts(traceback(message, (path, 1, function, source))) == [(code, cause)]
    assert codes(traceback(message)) == ["unknown"]


def test_broad_messages_in_a_healthy_log():
    start = header(3) + said("No module named 'xformers'; ImportError: not installed", 3)
    start += said("ImportError: libcudart.so.11.0: cannot open shared object file", 3, "WARNING")
    start += "ModuleNotFoundError: No module named 'apex'\n"
    upload = traceback("urllib.error.URLError: <urlopen error timed out>")
    log = start + losses([2.0], 3) + upload + losses([1.9], 3, start=50)
    assert codes(log) == [] and "URLError" in told(log)


@pytest.mark.parametrize(
    ("file", "function", "stage"),
    [
        ("mmdet/datasets/transforms/mine.py", "transform", "loading-sample"),
        ("mmdet/datasets/coco.py", "load_data_list", "building-dataset"),
        ("mmdet/models/builder.py", "build_detector", "building-model"),
        ("mmdet/evaluation/metrics/coco_metric.py", "compute_metrics", "in-metric"),
    ],
)
def test_unknown_error_is_placed_in_the_run(file, function, stage):
    log = traceback("ZeroDivisionError: x", (f"{SITE}/{file}", 1, function, "f()"))
    assert codes(log) == ["unknown"]
    assert entry(stage).meaning in told(log) and "mmguard check" in told(log)


def test_unknown_error_gets_the_usual_causes_of_its_stage():
    built = "TypeError: MaskRCNN: MyRPNHead: 'int' object is not iterable"
    (finding,) = errors(built)
    assert verdicts(built) == [("unknown", "bad-value")]
    assert "MyRPNHead" in finding.fixes[0].evidence[0]
    assert "Likely" not in told(built)
    assert entry("building-dataset").meaning in told("IndexError: class `MyDataset` in a.py: x")

    crash = traceback("ZeroDivisionError: x", ("a.py", 1, "train_step", "f()"))
    assert verdicts(crash) == [("unknown", "changed-config")]
    (late,) = errors(losses([2.0, 1.9, 1.8]) + crash)
    assert causes(late) == ["odd-sample"]


def test_gpu_check_that_old_torch_prints_and_survives():
    harmless = "THCudaCheck FAIL file=THCGeneral.cpp line=383 error=11 : invalid argument\n"
    assert codes(harmless + losses([2.0, 1.9])) == []


def test_unknown_error_within_a_library():
    log = traceback("ValueError: x", (f"{SITE}/transformers/masks.py", 9, "f", "g()"))
    (finding,) = errors(log)
    assert causes(finding)[0] == "new-library" and "masks.py:9" in finding.fixes[0].evidence[0]
    assert verdicts(log.replace(SITE, "/home/ana/my")) == [("unknown", None)]


def test_scope_is_no_suspect_before_mmengine():
    (finding,) = errors("KeyError: 'Swin is not in the backbone registry'")
    assert causes(finding) == ["not-registered", "other-copy"]


def test_notebooks_cell_is_the_users_own_code():
    log = f"{SITE}/mmcv/a.py in f(x)\n<ipython-input-2-7b> in g(x)\n--> 6 h()\nKeyError: 'x'"
    assert "At <ipython-input-2-7b>:6, in g: h()" in told(log)


LOADING = (f"{SITE}/mmengine/runner/checkpoint.py", 347, "load_from_local", "torch.load(filename)")
MAGIC = (f"{SITE}/torch/serialization.py", 1246, "_legacy_load", "magic_number = pickle.load(f)")
SAFETENSORS = said("Loads checkpoint by local backend from path: weights/r50.safetensors", 3)
OTHER = said("Loads checkpoint by local backend from path: epoch_1.pth", 3)


@pytest.mark.parametrize(
    ("before", "message", "cause"),
    [
        # What the unpickler says depends on the length of the file's header.
        (SAFETENSORS, "_pickle.UnpicklingError: invalid load key, '@'.", "safetensors"),
        (SAFETENSORS, "_pickle.UnpicklingError: unpickling stack underflow", "safetensors"),
        (SAFETENSORS, "ValueError: unsupported pickle protocol: 12", "safetensors"),
        (SAFETENSORS, "_pickle.UnpicklingError: Weights only load failed.", "safetensors"),
        (SAFETENSORS + OTHER, "_pickle.UnpicklingError: invalid load key, '<'.", "not-from-torch"),
        ("", "_pickle.UnpicklingError: invalid load key, 'v'.", "not-from-torch"),
        (OTHER, "EOFError: Ran out of input", "broken-checkpoint"),
    ],
)
def test_weights_of_another_format_are_not_called_incomplete(before, message, cause):
    log = before + traceback(message, LOADING, MAGIC)
    assert verdicts(log) == [("checkpoint-file", cause)]
    assert ("incomplete" in told(log)) == (cause == "broken-checkpoint")


@pytest.mark.parametrize(
    ("message", "file", "source", "cause"),
    [
        ("'NoneType' object has no attribute 'text'", "mine.py", "w = width.text", "missing-tag"),
        ("'NoneType' object has no attribute 'find'", "voc.py", "box.find('xmin')", "missing-tag"),
        ("'height'", "mmdet/datasets/coco.py", "h = info['height']", "missing-field"),
        ("'images'", "mmdet3d/datasets/kitti_dataset.py", "info['images']", "wrong-dataset-type"),
    ],
)
def test_a_missing_field_is_told_in_the_terms_of_its_format(message, file, source, cause):
    kind = "AttributeError" if "NoneType" in message else "KeyError"
    log = traceback(f"{kind}: {message}", (f"{SITE}/{file}", 9, "parse_data_info", source))
    assert causes(errors(log)[0]) == [cause]


def test_masks_that_detectron2_takes_for_polygons():
    message = "ValueError: Cannot create polygons: Expect a list of polygons per instance. Got"
    frame = f"{SITE}/detectron2/structures/masks.py", 298, "process_polygons", "raise ValueError("
    assert "INPUT.MASK_FORMAT" in errors(traceback(message, frame))[0].advice
