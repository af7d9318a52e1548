"""The five public reports that mmguard began with, written anew from their facts."""

from tests.explain.logs import (
    ASSERTED,
    BCE,
    OOM,
    SITE,
    aborted,
    assertions,
    header,
    in_worker,
    losses,
    said,
    traceback,
)

INDEX = 'index >= -sizes[i] && index < sizes[i] && "index out of bounds"'
_TOOD = header(2, "TOOD", batch=4, lr=0.0025, more="fp16 = dict(loss_scale=512.0)")

TOOD = (
    _TOOD
    + losses([2.9, 2.1, 1.8, 1.6, 1.5, 1.5])
    + assertions(BCE, 320)
    + traceback(
        ASSERTED,
        (
            "/home/ana/TOOD/mmdet/models/dense_heads/tood_head.py",
            412,
            "loss_single",
            "& (labels < bg).nonzero()",
        ),
    )
    + aborted()
)
TOOD_CLAMPED = _TOOD + losses([2.9, 2.1, 1.8, 1.6, 1.5, 1.5, 1.5, 1.5, 1.9, 2.5, 2.5, 2.5, 2.5])
TOOD_CLAMPED += said("Epoch(val) [1][200]\tbbox_mAP: 0.0170, bbox_mAP_s: -1.0000")

SSD = (
    header(1, "SingleStageDetector", num_classes=4, classes=4, batch=8)
    + "".join(
        "/pytorch/aten/src/THCUNN/ClassNLLCriterion.cu:60: void no_reduce_kernel(int, "
        "THCDeviceTensor<Dtype, 2, int, DefaultPtrTraits>) [with Dtype = float]: block: [3,0,0], "
        f"thread: [{thread},0,0] Assertion `cur_target >= 0 && cur_target < n_classes` failed.\n"
        for thread in range(12)
    )
    + traceback(
        "RuntimeError: copy_if failed to synchronize: device-side assert triggered",
        (
            "/content/mmdet/models/anchor_heads/ssd_head.py",
            115,
            "loss_single",
            "pos = (labels > 0).nonzero()",
        ),
    )
    + aborted()
)

_ABCNET = said(
    "Environment info:\ndetectron2              0.2.1 @/usr/lib/detectron2\nPyTorch     1.6.0\n"
    "MODEL:\n  BATEXT:\n    NUM_CHARS: 6831\n    VOC_SIZE: 96\n  META_ARCHITECTURE: OneStageRCNN\n"
    "SOLVER:\n  BASE_LR: 0.001\n  IMS_PER_BATCH: 4",
    "d2",
)
_GATHER = (f"{SITE}/detectron2/utils/comm.py", 160, "all_gather", "dist.all_gather(sizes, size)")
ABCNET = (
    _ABCNET
    + traceback(
        "RuntimeError: CUDA error: an illegal memory access was encountered",
        ("/home/li/adet/modeling/roi_heads/attn_predictor.py", 120, "forward", "out = self.gru(x)"),
    )
    + "With the size raised it trains, but then:\n"
    + losses([5.0, 4.1, 3.6], "d2", every=20)
    + in_worker(
        "ValueError: cannot convert float NaN to integer",
        (
            f"{SITE}/detectron2/data/transforms/augmentation_impl.py",
            150,
            "get_transform",
            "w = int(w)",
        ),
    )
    + "Without the crop, it hangs on two GPUs:\n"
    + losses([5.0, 4.2], "d2", every=20)
    + traceback(OOM)
    + "^C"
    + traceback("KeyboardInterrupt", _GATHER)
)

_PRUNE = ("/mmdet3d/models/dense_heads/fcaf3d_neck_with_head.py", 124, "_prune", "mask[ids] = True")
FCAF3D = (
    header(2, "SingleStageSparse3DDetector", 5, 5, batch=8).replace(
        "MMDetection:", "MMDetection3D: 0.15.0+\nMMDetection:"
    )
    + assertions(INDEX, 96, "IndexKernel.cu:142")
    + traceback("RuntimeError: invalid shape dimension -255", _PRUNE)
)

ZERO_SHOT = (
    "[>>>>                    ] 12/2000, 4.1 task/s, elapsed: 3s, ETA:   485s"
    + assertions(INDEX, 17, "IndexKernel.cu:60")
    + traceback(
        "RuntimeError: CUDA error: device-side assert triggered",
        ("tools/test.py", 30, "single_gpu_test", "result = model(return_loss=False, **data)"),
        (
            "/home/sam/zsd/mmdet/models/bbox_heads/head.py",
            171,
            "get_det_bboxes",
            "s = scores[:, seen_ids]",
        ),
    )
)

ALL = dict(tood=TOOD, clamped=TOOD_CLAMPED, ssd=SSD, abcnet=ABCNET, fcaf3d=FCAF3D, zsd=ZERO_SHOT)
