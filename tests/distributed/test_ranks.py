"""One rank meets a fault; all ranks skip it, and end as if the batch had never come."""

import os
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

from mmguard.demo.drawn import CLASSES, add_box
from tests.support import faults
from tests.support.common import GUARD, V2, At, image
from tests.support.detectors import small_model
from tests.support.generations import make_run, without
from tests.support.ranks import launch
from tests.support.records import differences
from tests.training.test_own_steps import OwnStep

pytestmark = pytest.mark.mmdet2
FAULTS = {
    "bad batch": (faults.nan_pixel, {"input-nonfinite"}),
    "NaN": (faults.nan_activations, {"forward-numeric", "loss-nonfinite"}),
    "early error": (faults.in_forward("backbone", faults.exhaust_memory), {"out-of-memory"}),
    "late error": (faults.in_loss(faults.exhaust_memory), {"out-of-memory"}),
    "buffer": (faults.scale_activations(1e20), {"buffer-nonfinite"}),
    "gradient": (faults.nan_gradient, {"grad-nonfinite"}),
}


class Result(NamedTuple):
    differences: list
    weights: dict
    findings: list
    log: list


def compare(rank, folder, root, plan, settings):
    """Train with the faults of ``plan``, each (iteration, rank, name), then without them."""
    size, settings = dist.get_world_size(), dict(settings)
    images = [number % 12 for number in range(2 * size * settings.pop("batches", 8))]
    common = [At(1, settings.pop("prepare"))] if "prepare" in settings else []
    common += settings.pop("hooks", [])
    hooks = [At(iteration, FAULTS[name][0]) for iteration, at, name in plan if at == rank]
    guard = dict(GUARD, rank_timeout=60)
    guarded = make_run(folder, root, [*common, *hooks, guard], images=images, **settings).train()
    fewer = without(*(iteration for iteration, *_ in plan), images=images, ranks=size)
    reference = make_run(folder / "reference", root, common, images=fewer, **settings).train()
    weights = {name: p.detach().numpy() for name, p in guarded.runner.model.named_parameters()}
    return Result(differences(guarded, reference), weights, guarded.findings, guarded.logged())


def skip_together(size, folder, root, plan, exact=True, **settings):
    outcomes = launch(size, folder, compare, root, plan, settings)
    assert [outcome.exit_code for outcome in outcomes] == [0] * size
    first, *others = results = [outcome.value for outcome in outcomes]
    for other in others:
        torch.testing.assert_close(other.weights, first.weights, rtol=0, atol=0)
        assert other.log == []  # rank 0 speaks for all
    if exact:
        assert [result.differences for result in results] == [[]] * size
    return first


def assert_told(result, plan, size, root):
    assert len(result.findings) == len(plan)
    for finding, (iteration, rank, name) in zip(result.findings, plan):
        assert finding["code"] in FAULTS[name][1] and finding["iteration"] == iteration
        assert finding["ranks"] == [rank]
        second = image(root, (2 * size * (iteration - 1) + size + rank) % 12)
        assert second in finding["files"] + finding["batch"] and second in finding["message"]
        assert f"iteration {iteration}, rank {rank}: skipped" in finding["message"]


EVERY_KIND = [(1, 1, "early error"), (3, 1, "NaN"), (4, 0, "bad batch"), (6, 1, "late error")]
EVERY_KIND += [(7, 1, "gradient"), (8, 0, "buffer")]


@pytest.mark.slow
@pytest.mark.torch_new
@pytest.mark.onedl
@pytest.mark.parametrize(
    ("model", "ddp"),
    [
        ("tood", {}),
        ("fcos", dict(find_unused_parameters=True)),
        ("detr", {}),
        ("retinanet", dict(broadcast_buffers=True, gradient_as_bucket_view=True)),
    ],
    ids=str,
)
def test_two_ranks(model, ddp, tmp_path, clean):
    result = skip_together(2, tmp_path, clean, EVERY_KIND, model=model, ddp=ddp, batches=9)
    assert_told(result, EVERY_KIND, 2, clean)


@pytest.mark.slow
def test_two_ranks_with_a_step_of_the_users(tmp_path, clean):
    """Only on 2.x does the guard see the loss before the step's own test, which stalls stock."""
    hooks = [OwnStep(skips=V2)]
    result = skip_together(2, tmp_path, clean, EVERY_KIND, model="tood", hooks=hooks, batches=9)
    assert_told(result, EVERY_KIND, 2, clean)


@pytest.mark.skipif(not V2, reason="3.x takes the count from the runner")
def test_yolox_whose_own_count_of_iterations_times_a_barrier(tmp_path, clean):
    model = small_model("yolox")
    model.update(input_size=(96, 128), random_size_range=(4, 4), random_size_interval=3)
    plan = [(2, 1, "bad batch"), (4, 0, "early error"), (6, 1, "NaN"), (8, 1, "gradient")]
    skip_together(2, tmp_path, clean, plan, model=model, batches=10)


@pytest.mark.slow
@pytest.mark.once
def test_four_ranks(tmp_path, clean):
    plan = [(2, 3, "NaN"), (3, 0, "late error"), (4, 2, "bad batch")]
    result = skip_together(4, tmp_path, clean, plan, model="tood", batches=5)
    assert_told(result, plan, 4, clean)


@pytest.mark.slow
@pytest.mark.once
def test_ranks_that_fail_at_once_at_different_points(tmp_path, clean):
    plan = [(2, 1, "early error"), (2, 2, "late error"), (3, 0, "NaN"), (3, 3, "NaN")]
    result = skip_together(4, tmp_path, clean, plan, model="fcos", batches=4)
    assert [finding["iteration"] for finding in result.findings] == [2, 3]
    assert 1 in result.findings[0]["ranks"] and result.findings[1]["ranks"] == [0, 3]


@pytest.mark.slow
@pytest.mark.parametrize("ddp", [{}, dict(find_unused_parameters=True)], ids=str)
def test_accumulation(ddp, tmp_path, clean):
    plan = [(2, 1, "NaN"), (4, 0, "late error"), (6, 1, "gradient"), (8, 1, "bad batch")]
    skip_together(2, tmp_path, clean, plan, model="fcos", window=2, ddp=ddp, batches=10)


@pytest.mark.slow
def test_a_skip_of_the_last_batch_of_a_window_that_ends_the_run(tmp_path, clean):
    """The gradients that wait were never synchronised."""
    skip_together(2, tmp_path, clean, [(4, 1, "NaN")], window=2, batches=4)


def add_collectives(runner, batch):
    """Have the backbone gather like SyncBN, then broadcast like YOLOX's random resize."""

    def communicate(module, inputs, output):
        if module.training:
            means = [torch.empty(()) for _ in range(dist.get_world_size())]
            dist.all_gather(means, output.detach().mean().nan_to_num())
            factor = 1 + 0.01 * torch.stack(means).mean().tanh()
            if module is backbone.layer4:
                dist.barrier()
                dist.broadcast(factor, 0)
                dist.all_reduce(factor, op=dist.ReduceOp.MAX)
            return output * factor

    backbone = faults.detector(runner).backbone
    for stage in (backbone.layer1, backbone.layer2, backbone.layer4):
        stage.register_forward_hook(communicate)


@pytest.mark.mmdet3d
@pytest.mark.torch_new
def test_other_collectives_in_forward(tmp_path, clean):
    result = skip_together(2, tmp_path, clean, EVERY_KIND, prepare=add_collectives, batches=9)
    assert_told(result, EVERY_KIND, 2, clean)


@pytest.mark.slow
@pytest.mark.torch_new
@pytest.mark.skipif(V2, reason="MMCV 1.x's wrapper does not support it")
@pytest.mark.parametrize("name", ["early error", "NaN"])
def test_static_graph(name, tmp_path, clean):
    plan = [(1, 1, name), (3, 1, name), (5, 0, "gradient")]
    skip_together(2, tmp_path, clean, plan, ddp=dict(static_graph=True), batches=7)


@pytest.mark.torch_new
@pytest.mark.skipif(not (V2 or hasattr(torch.amp, "GradScaler")), reason="needs torch 2.3")
def test_mixed_precision(tmp_path, clean):
    plan = [(2, 1, "NaN"), (3, 0, "early error")]
    skip_together(2, tmp_path, clean, plan, loss_scale=dict(init_scale=1024.0), clip=35, batches=4)


@pytest.mark.torch_new
def test_a_healthy_run_is_untouched(tmp_path, clean):
    settings = dict(model="tood", ema=True, batches=4, save_every=1)
    result = skip_together(2, tmp_path, clean, [], **settings)
    assert result.log == [] and not (tmp_path / "mmguard").exists()


def compare_without_lifelines(*job):
    os.environ["GLOO_SOCKET_IFNAME"] = "absent"
    return compare(*job)


@pytest.mark.slow
@pytest.mark.torch_new
def test_ranks_that_cannot_connect_to_each_other_say_so_and_skip_together(tmp_path, clean):
    plan = [(1, 1, "early error"), (2, 0, "NaN")]
    job = clean, plan, dict(model="fcos", batches=3)
    first, second = (o.value for o in launch(2, tmp_path, compare_without_lifelines, *job))
    assert first.differences == second.differences == second.log == []
    warning = first.findings.pop(0)
    assert warning["code"] == "guard-limited" and "GLOO_SOCKET_IFNAME" in warning["message"]
    assert_told(first, plan, 2, clean)


def train(rank, folder, root):
    run = make_run(folder, root, model="tood", validate=CLASSES).train()
    return run.lines


def test_drops_and_replacements_on_one_rank_are_told_by_rank_0(data, tmp_path):
    add_box(data, "train_003", "disc", (9, 9, 9, 9))
    os.remove(image(data, 7))
    first, second = launch(2, tmp_path, train, data)
    assert (first.exit_code, second.exit_code) == (0, 0)
    *findings, summary = first.value
    assert [(f["code"], f["ranks"], f["files"]) for f in findings] == [
        ("box-degenerate", [1], [image(data, 3)]),
        ("pipeline-error", [1], [image(data, 7)]),
    ]
    counted = {name: count for name, count in summary["counters"].items() if count}
    assert counted == dict(iterations=3, replaced=1, dropped=1)
    assert [path.name for path in tmp_path.glob("mmguard/*.jsonl")] == ["findings.jsonl"]


def unguarded(rank, folder, root):
    hooks = [At(2, faults.nan_activations)] if rank == 1 else []
    return make_run(folder, root, hooks, model="retinanet").train().poisoned


def test_without_the_guard_one_ranks_nan_poisons_all(clean, tmp_path):
    assert all(len(outcome.value) > 100 for outcome in launch(2, tmp_path, unguarded, clean))
