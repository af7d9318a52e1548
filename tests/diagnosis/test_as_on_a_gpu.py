"""What a diagnosis meets only on a GPU, imitated on a CPU."""

import json
from contextlib import contextmanager
from importlib import import_module

import pytest
import torch

from mmguard.cli import main
from mmguard.diagnosis import isolation
from mmguard.findings import Position
from mmguard.integrations import installed_generation
from mmguard.old_torch.before_1_13 import HAS_MODES
from mmguard.targets.labels import CAST_FROM_NAN
from mmguard.training.memory import MemoryMonitor
from mmguard.training.oom import Memory
from tests.support import faults
from tests.support.common import GUARD, V2, At
from tests.support.detectors import made_safe, small_model
from tests.support.records import harm

pytestmark = [pytest.mark.mmdet2, pytest.mark.torch_new]
ConfigDict = import_module("mmcv" if V2 else "mmengine").ConfigDict
SHORT = dict(images=range(6), with_config=True)
has_amp = pytest.mark.skipif(
    not hasattr(getattr(torch, "amp", None), "GradScaler"), reason="needs torch 2.3: make test-new"
)


@pytest.fixture
def replay(capsys, tmp_path, monkeypatch):
    """Replay an incident as one from a GPU, with other settings or facts if they are given."""

    def call(folder, model=None, finding=(), **setting):
        stored = json.loads((folder / "incident.json").read_text())
        stored.update(device="cuda", **setting)
        stored["finding"].update(finding)
        (folder / "incident.json").write_text(json.dumps(stored))
        (tmp_path / "changed.py").write_text(f"model = {model!r}\ndefault_scope = 'mmdet'")
        capsys.readouterr()
        status = main(
            ["replay", str(folder), *["--config", f"{tmp_path}/changed.py"] * bool(model)]
        )
        return status, "".join(capsys.readouterr())

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return call


@pytest.mark.skipif(not (V2 and HAS_MODES), reason="is of MMDetection 2.x")
def test_the_scatter_of_mmcv_1_records_its_stream(run, monkeypatch):
    from mmcv.parallel import _functions

    def record_stream(tensor, stream):
        if torch.utils._python_dispatch._get_current_dispatch_mode():
            raise RuntimeError("unknown parameter type")

    def scatter(values, *args):
        if torch.is_tensor(values):
            values.record_stream(None)
        return stock(values, *args)

    stock = _functions.scatter
    monkeypatch.setattr(torch.Tensor, "record_stream", record_stream)
    monkeypatch.setattr(_functions, "scatter", scatter)
    guarded = run([At(2, faults.huge_pixel), GUARD], **SHORT).train()
    (finding,), (_,) = guarded.findings, guarded.incidents
    assert finding["facts"]["blame"] == "data"
    assert finding["facts"]["birth"]["operation"] != "an operation"


def test_a_trial_that_runs_out_of_memory_leaves_the_incident_to_a_replay(run, replay):
    def no_room_for_copies(runner, batch):
        live = id(faults.first_conv(runner))
        return faults.first_conv(runner).register_forward_pre_hook(
            lambda conv, _: None if id(conv) == live else faults.exhaust_memory()
        )

    guarded = run([At(2, faults.huge_pixel), At(2, no_room_for_copies), GUARD], **SHORT).train()
    assert "cannot run a failed batch again" in guarded.logged()[0] and not guarded.poisoned
    (incident,) = guarded.incidents
    assert f"mmguard replay {incident}" in guarded.logged()[1]
    status, output = replay(incident)
    assert status == 1 and "The data is to blame" in output and "is reproduced" in output


def test_the_memory_of_a_trial_is_not_taken_for_the_runs(monkeypatch):
    peak = dict(peak=10, current=10)
    stats = dict(allocated_bytes=dict(all=peak))
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda device: stats)
    monitor = MemoryMonitor(torch.nn.Identity())
    monitor._gpu, monitor.read = "cuda:0", lambda: Memory("cuda:0", 10, 10, 100, 100)
    assert monitor.check_peak() is None
    monkeypatch.setattr(isolation.Sandboxes, "entered", isolation.Sandboxes.entered + 1)
    peak.update(peak=95)
    assert monitor.check_peak() is monitor.check_peak() is None
    peak.update(peak=96)
    assert monitor.check_peak().code.value == "memory-tight"


def test_a_fault_that_only_the_gpu_has_is_not_cured_by_any_config(run, replay):
    """As when mmcv's focal loss gives NaN in float16."""
    guarded = run([At(2, faults.nan_activations), GUARD], model="retinanet", **SHORT).train()
    changed = dict(small_model("retinanet"), test_cfg=None)
    status, output = replay(*guarded.incidents, changed, precision="float16")
    assert status == 0 and "does not prove" in output and "is gone" not in output
    assert "FocalLoss is mmcv's kernel" in output


def test_another_fault_is_not_called_the_same(run, replay):
    guarded = run([At(2, faults.huge_pixel), GUARD], **SHORT).train()
    status, output = replay(*guarded.incidents, finding=dict(code="grad-nonfinite"))
    assert status == 1 and "grad-nonfinite" in output
    assert "reproduced" not in output


def test_the_label_that_is_background_on_a_gpu_is_so_in_its_replay(run, replay):
    hooks = [At(2, faults.set_label(-1)), dict(GUARD, ignore_labels=[-1])]
    guarded = run(hooks, model="retinanet", **SHORT)
    assert "target -1 went into one_hot" in harm(guarded)  # as on any CPU
    status, output = replay(*guarded.incidents)
    assert status == 0 and "Here the batch passes" in output


def test_the_focal_losss_own_complaint_is_traced_to_its_label(run, monkeypatch):
    """Past the checked iterations, and where the hook knows of no bound."""
    from mmcv.ops import sigmoid_focal_loss
    from mmdet.models.losses import FocalLoss

    def kernel(logits, labels, weight, output, **settings):
        if labels.max() > logits.shape[1]:
            raise RuntimeError("target label should smaller or equal than num classes")
        output.zero_()

    def forward(loss, logits, labels, *args, **kwargs):
        return sigmoid_focal_loss(logits.detach().contiguous(), labels) + 0 * logits.sum()

    monkeypatch.setattr("mmcv._ext.sigmoid_focal_loss_forward", kernel)
    monkeypatch.setattr(FocalLoss, "forward", forward)
    hooks = [At(3, faults.set_label(9)), dict(GUARD, num_classes=99)]
    guarded = run(hooks, model="retinanet", **SHORT)
    assert "should smaller or equal" in harm(guarded)
    found = "target 9 went into sigmoid_focal_loss in bbox_head.loss_cls, which has 3 classes"
    assert found in guarded.logged()[0]


def test_a_label_that_was_infinite_asks_for_no_more_classes(run):
    guarded = run([At(2, faults.set_label(2**63 - 1)), GUARD], **SHORT).train()
    assert CAST_FROM_NAN in guarded.logged()[0]
    assert "num_classes=9" not in guarded.logged()[0]


def test_the_generator_is_that_of_the_models_gpu(monkeypatch):
    """With --gpu-id 1, MMDetection 2.x leaves the current device at 0."""
    states, current, second = {0: "first", 1: "second"}, [0], torch.device("cuda", 1)

    def index(device):
        return current[-1] if device == "cuda" else device.index

    @contextmanager
    def on_device(device):
        current.append(index(device))
        yield
        current.pop()

    for name, stand_in in dict(
        is_initialized=lambda: True,
        get_rng_state=lambda device="cuda": states[index(device)],
        set_rng_state=lambda state, device="cuda": states.update({index(device): state}),
        manual_seed=lambda seed: states.update({current[-1]: seed}),
        device=on_device,
    ).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    at_the_fault = isolation.RandomState.read(second)
    states[1] = "later"
    for state, expected in ((at_the_fault, "second"), (None, 1)):
        with isolation.replaying(state, second):
            assert states == {0: "first", 1: expected}
        assert states == {0: "first", 1: "later"}


@has_amp
@pytest.mark.parametrize(("model", "works"), [("ssd", True), ("retinanet", False)])
def test_bfloat16_is_advised_only_where_it_works(model, works, run):
    def stop(dtype):
        hooks = [At(1, faults.scale_activations(1e5)), dict(GUARD, on_fault="raise")]
        scale = dict(init_scale=1.0)
        return harm(run(hooks, model=model, loss_scale=scale, dtype=dtype, images=range(2)))

    message = stop("float16")
    assert "Compute that part in float32" in message and ("train in bfloat16" in message) == works
    assert not (works and stop("bfloat16"))


@pytest.mark.parametrize(
    ("model", "safe", "works"),
    [("faster_rcnn", True, False), ("retinanet", False, False), ("retinanet", True, not V2)],
)
def test_mmcvs_kernels_and_2x_have_no_bfloat16(model, safe, works):
    settings = made_safe(small_model(model)) if safe else small_model(model)
    generation = import_module(f"mmguard.integrations.{installed_generation()}.adapter")
    config = ConfigDict(model=settings, default_scope="mmdet")
    assert generation.build_adapter(config, Position(1, 1, 1)).may_use_bfloat16() == works
