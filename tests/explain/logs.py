"""Parts of logs as each framework prints them, and the answer for a text."""

import io
import json
import random
from pathlib import Path

from mmguard.errors.catalogue import load
from mmguard.explain.explanation import explain_log

SITE = "/opt/conda/lib/python3.8/site-packages"
BCE = "input_val >= zero && input_val <= one"
ASSERTED = (
    "RuntimeError: CUDA error: device-side assert triggered\n"
    "CUDA kernel errors might be asynchronously reported at some other API call,so the stacktrace "
    "below might be incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1."
)
OOM = (
    "RuntimeError: CUDA out of memory. Tried to allocate 2.10 GiB (GPU 0; 15.78 GiB total capacity;"
    " 13.20 GiB already allocated; 1.02 GiB free; 13.61 GiB reserved in total by PyTorch)"
)
HEAD = ("/home/ana/det/heads/my_head.py", 88, "loss_single", "pos = (labels >= 0).nonzero()")
LOADER = (f"{SITE}/mmdet/datasets/pipelines/loading.py", 71, "__call__", "shape = img.shape")

_STAMPS = {
    1: "2020-03-02 09:15:01,120 - mmdet - INFO - ",
    2: "2021-09-14 10:02:11,532 - mmdet - INFO - ",
    3: "05/21 18:40:03 - mmengine - INFO - ",
    "d2": "[06/08 11:20:45 d2.utils.events]: ",
}


def answer(log):
    data = log if isinstance(log, bytes) else log.encode()
    return explain_log(io.BufferedReader(io.BytesIO(data)), Path("train.log"))


def told(log):
    """Return what the command prints, on one line."""
    return " ".join(str(answer(log)).split())


def errors(log):
    return [finding for finding in answer(log).findings if finding.severity == "error"]


def notes(log):
    return [finding.code for finding in answer(log).findings if finding.severity == "note"]


def codes(log):
    return [error.code for error in errors(log)]


def causes(finding):
    """Return the names of its causes in the catalogue, the likeliest first."""
    names = {c.cause: c.name for e in load().entries.values() for c in e.causes + e.rare_causes}
    return [names[fix.cause] for fix in finding.fixes if fix.cause]


def verdicts(log):
    """Return each error's code and its likeliest cause."""
    return [(error.code, next(iter(causes(error)), None)) for error in errors(log)]


def said(message, style=2, level="INFO"):
    return f"{_STAMPS[style].replace('INFO', level)}{message}\n"


def header(
    style=2, model="RetinaNet", num_classes=3, classes=3, batch=2, gpus=1, lr=0.002, more=""
):
    """Return the environment and the config, of MMDetection 1.x, 2.x or 3.x."""
    names = "".join(f"    'class {number}',\n" for number in range(classes))
    if style == 3:
        return said(
            f"\n{'-' * 60}\nSystem environment:\n    Python: 3.8.1\n    PyTorch: 2.0.1+cu118\n"
            f"    TorchVision: 0.15.2\n    MMEngine: 0.8.4\n\nRuntime environment:\n"
            f"    GPU number: {gpus}\n{'-' * 60}\n",
            3,
        ) + said(
            "Config:\nauto_scale_lr = dict(base_batch_size=16, enable=False)\n"
            + f"metainfo = dict(classes=(\n{names}))\n" * bool(classes)
            + f"model = dict(\n    backbone=dict(depth=50, type='ResNet'),\n    bbox_head=dict(\n"
            f"        num_classes={num_classes},\n        type='Head'),\n    type='{model}')\n"
            f"optim_wrapper = dict(\n    optimizer=dict(lr={lr}, momentum=0.9, type='SGD'))\n"
            f"test_dataloader = dict(\n    batch_size=1)\n{more}\n"
            f"train_dataloader = dict(\n    batch_sampler=dict(type='AspectRatioBatchSampler'),\n"
            f"    batch_size={batch},\n    dataset=dict(type='CocoDataset'))",
            3,
        )
    versions = {1: "1.4.0\nMMCV: 0.4.3\nMMDetection: 1.1.0", 2: "1.7.1\nMMDetection: 2.15.0"}
    return (
        said(f"Environment info:\n{'-' * 60}\nPyTorch: {versions[style]}+a1b2c3d", style)
        + said(
            f"Config:\nmodel = dict(\n    type='{model}',\n    backbone=dict(type='ResNet'),\n"
            f"    bbox_head=dict(type='Head', num_classes={num_classes}))\n"
            + f"classes = (\n{names})\n"
            * bool(classes)
            + f"data = dict(\n    {'imgs' if style == 1 else 'samples'}_per_gpu={batch},\n"
            f"    train=dict(type='CocoDataset'))\n"
            f"optimizer = dict(type='SGD', lr={lr}, momentum=0.9)\n{more}\n"
            f"gpu_ids = range(0, {gpus})",
            style,
        )
        + said("Start running, host: ana@box, work_dir: /home/ana/det/work", style)
    )


def loss_line(step, terms, style=2, length=1000, lr=0.002, **more):
    """``style`` is a generation of MMDetection, "d2", or one of those after "json"."""
    epoch, iteration = (step - 1) // length + 1, (step - 1) % length + 1
    total = sum(terms.values())
    values = {**terms, "loss": total, **more}
    if style == "json2":
        return json.dumps(dict(mode="train", epoch=epoch, iter=iteration, lr=lr, **values)) + "\n"
    if style == "json3":
        return json.dumps(dict(lr=lr, **values, epoch=epoch, iter=step, step=step)) + "\n"
    if style == "jsond2":
        return json.dumps(dict(iteration=step - 1, **terms, lr=lr, total_loss=total)) + "\n"
    if style == "d2":
        pairs = "  ".join(f"{name}: {value:.4g}" for name, value in terms.items())
        return said(
            f" eta: 1 day, 2:03:04  iter: {step - 1}  total_loss: {total:.4g}  {pairs}  "
            f"time: 0.4  lr: {lr}  max_mem: 3120M",
            style,
        )
    pairs = [f"{name}: {value:.4f}" for name, value in values.items()]
    pairs = [f"lr: {lr:.3e}", "eta: 2 days, 1:02:03", "time: 0.312", "memory: 4021", *pairs]
    if style == 3:
        return said(f"Epoch(train)  [{epoch}][{iteration:4}/{length}]  {'  '.join(pairs)}", 3)
    return said(f"Epoch [{epoch}][{iteration}/{length}]\t{', '.join(pairs)}", style)


def losses(totals, style=2, start=0, every=50, **settings):
    """Return a line for each total, with a little noise."""
    chance = random.Random(0)
    return "".join(
        loss_line(
            start + every * number,
            dict(loss_cls=0.4 * total * chance.uniform(0.97, 1.03), loss_bbox=0.6 * total),
            style,
            **settings,
        )
        for number, total in enumerate(totals, 1)
    )


def traceback(message, *frames, start="Traceback"):
    frames = (
        ("tools/train.py", 190, "<module>", "main()"),
        (f"{SITE}/torch/nn/modules/module.py", 727, "_call_impl", "result = self.forward(*input)"),
        *(frames or [HEAD]),
    )
    lines = [f'  File "{f}", line {n}, in {name}\n    {source}\n' for f, n, name, source in frames]
    return f"{start} (most recent call last):\n{''.join(lines)}{message}\n"


def in_worker(message, *frames):
    reraise = (f"{SITE}/torch/_utils.py", 428, "reraise", "raise self.exc_type(msg)")
    name = message.partition(":")[0]
    return traceback(f"{name}: Caught {name} in DataLoader worker process 0.", reraise) + traceback(
        message, *frames, start="Original Traceback"
    )


def assertions(condition, threads=64, kernel="Loss.cu:102"):
    return "".join(
        f"/pytorch/aten/src/ATen/native/cuda/{kernel}: operator(): block: [7,0,0], "
        f"thread: [{thread},0,0] Assertion `{condition}` failed.\n"
        for thread in range(threads)
    )


def aborted():
    return (
        "terminate called after throwing an instance of 'c10::Error'\n"
        "  what():  CUDA error: device-side assert triggered\n"
        "frame #0: c10::Error::Error(c10::SourceLocation, std::string) + 0x42 (in libc10.so)\n"
        "Aborted (core dumped)\n"
    )


def launcher(code=1):
    agent = (f"{SITE}/torch/distributed/launcher/api.py", 245, "launch", "raise ChildFailedError(")
    return (
        f"ERROR:torch.distributed.elastic.multiprocessing.api:failed (exitcode: {code}) "
        "local_rank: 1 (pid: 4242) of binary: /opt/conda/bin/python\n"
        + traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ", agent)
        + f"{'=' * 60}\ntools/train.py FAILED\nRoot Cause (first observed failure):\n[0]:\n"
        f"  rank      : 1 (local_rank: 1)\n  exitcode  : {code} (pid: 4242)\n"
        "  traceback : To enable traceback see the documentation\n"
    )


def on_rank(rank, text, form="[rank{}]: "):
    return [form.format(rank) + line for line in text.splitlines(keepends=True)]
