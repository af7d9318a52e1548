"""The founding bug reports in miniature, stock beside guarded. FCAF3D's is in mmdet3d/."""

import re
import threading

import numpy as np
import pytest
import torch
from mmengine.config import ConfigDict
from mmengine.runner import Runner

from mmguard import GuardError, checked_ops
from mmguard.demo.drawn import draw_dataset
from tests.support import faults
from tests.support.common import GUARD, SGD, At, image
from tests.support.detectors import small_model
from tests.support.forks import zero_shot
from tests.support.generations import make_run
from tests.support.mmdet3 import TEST
from tests.support.ranks import launch
from tests.support.records import harm
from tests.support.runs import LOAD, PACK, voc

AREA = ("mul", r"bbox_overlaps\.py:\d+", "area")
EXP = ("exp", r"tood_head\.py:\d+", r"\.exp\(\)")


@pytest.fixture(scope="module")
def eight(tmp_path_factory):
    root = tmp_path_factory.mktemp("eight")
    draw_dataset(root, train=8, val=2)
    return root


def invert_boxes(runner, batch):
    for scale in runner.model.bbox_head.scales:
        scale.scale.data.fill_(-1)


def tood(run, root, guard, lr, seed=0, frozen=False, clip=None, atss=4, warm_up=0, hooks=()):
    model = small_model("tood")
    model["backbone"]["norm_eval"] = frozen
    model["train_cfg"]["initial_epoch"] = atss
    settings = dict(optimizer={**SGD, "lr": lr}, epochs=40, randomness=dict(seed=seed))
    if clip:
        settings.update(wrapper=dict(clip_grad=dict(max_norm=clip)))
    if warm_up:
        ramp = dict(type="LinearLR", start_factor=0.001, by_epoch=False, end=warm_up)
        settings.update(param_scheduler=[ramp])
    return run(voc(root), [*hooks, *guard], model, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [
        dict(lr=1.0),
        *(dict(lr=1.0, seed=seed) for seed in range(1, 5)),
        dict(lr=0.3),
        dict(lr=1.0, frozen=True, clip=35),
        dict(lr=0.3, frozen=True, atss=0),
        dict(lr=3, frozen=True, warm_up=500, seed=5),
        dict(lr=0.01, hooks=[At(1, invert_boxes)]),
    ],
    ids=lambda recipe: " ".join(
        f"{k}={v}" if k != "hooks" else "inverted" for k, v in recipe.items()
    ),
)
def test_1_tood_fails_in_its_box_branch_not_in_its_classification_loss(recipe, engine_run, eight):
    stock = tood(engine_run, eight, [], **recipe)
    with pytest.raises(RuntimeError, match="should be between 0 and 1") as crash:
        stock.train()
    assert crash.traceback[-1].name == "binary_cross_entropy" and stock.poisoned

    guarded = tood(engine_run, eight, [dict(GUARD, on_fault="raise")], **recipe)
    with pytest.raises(GuardError) as stop:
        guarded.train()
    (finding,) = guarded.findings
    assert finding["step"] <= stock.runner.iter and not guarded.poisoned  # stock is a step later
    origin, message = finding["facts"]["birth"], str(stop.value)
    assert any(
        origin["operation"] == operation and re.search(f"{place}.*{code}", message)
        for operation, place, code in (AREA, EXP)
    ), message
    assert finding["facts"]["blame"] == "weights" and finding["files"] == []
    assert "The weights diverged" in message and "learning rate" in message
    assert "stopped at the batch" in (guarded.incidents[0] / "report.html").read_text()
    assert ("The loss turned negative" in message) or "hooks" not in recipe


def test_2_ssd_with_too_few_classes(engine_run, clean):
    model = small_model("ssd")
    model["bbox_head"]["num_classes"] = 1
    assert harm(engine_run(voc(clean), [], model)) == "Target 2 is out of bounds."
    guarded = engine_run(voc(clean), [GUARD], model)
    with pytest.raises(GuardError, match=r"model\.bbox_head\.num_classes") as stop:
        guarded.train()
    assert stop.value.code == "num-classes" and guarded.runner.iter == 0
    assert len(guarded.incidents) == 1


class Spotter(torch.nn.Module):
    """Stands in for ABCNet, in a training loop of its own."""

    def __init__(self, rows):
        super().__init__()
        recognizer = torch.nn.ModuleDict(dict(embedding=torch.nn.Embedding(rows, 8)))
        self.roi_heads = torch.nn.ModuleDict(dict(recognizer=recognizer))

    def forward(self, characters):
        return self.roi_heads.recognizer.embedding(characters).square().mean()


def test_3_first_character_ids_beyond_the_embedding():
    text = torch.tensor([[5, 6830, 41], [4410, 7, 96]])
    with pytest.raises(IndexError, match=r"^index out of range in self$"):
        Spotter(97)(text)
    with pytest.raises(GuardError) as stop, checked_ops():
        Spotter(97)(text)
    message = str(stop.value)
    assert "id 6830 went into roi_heads.recognizer.embedding, which has 97 rows" in message
    assert "at least 6,831 rows" in message and "test_founding_cases.py:" in message
    with checked_ops():
        Spotter(6831)(text).backward()


def unlucky_crop(results):
    if results["img_id"] == "train_004":
        results["img"] = results["img"][:0, :0]
    return results


def resize_shortest_edge(results):
    sides = np.array(results["img"].shape[:2], dtype=float)
    with np.errstate(all="ignore"):
        results["scale"] = tuple(int(side) for side in sides * (96 / sides.min()))
    return results


def test_3_then_a_crop_breaks_the_resize_in_a_worker(engine_run, clean):
    dataset = voc(clean, [*LOAD, unlucky_crop, resize_shortest_edge, PACK])
    stock = harm(engine_run(dataset, [], loader=dict(num_workers=1)))
    assert "cannot convert float NaN to integer" in stock and "train_004" not in stock
    guarded = engine_run(dataset, loader=dict(num_workers=1)).train()
    (finding,) = guarded.findings
    assert (finding["code"], finding["files"]) == ("pipeline-error", [image(clean, 4)])
    assert "resize_shortest_edge raised" in finding["message"] and "is empty" in finding["message"]


def short_of_memory(rank, folder, root, guard):
    hooks = [At(2, faults.in_forward("neck", faults.exhaust_memory))] * rank
    try:
        return make_run(folder, root, [*hooks, *guard]).train().findings
    except RuntimeError:
        if rank == 1:
            threading.Event().wait()  # a failed process can linger, waiting for its workers
        raise


@pytest.mark.slow
def test_3_then_one_rank_runs_out_of_memory(tmp_path, clean):
    guarded = launch(2, tmp_path / "guarded", short_of_memory, clean, [GUARD])
    assert [outcome.exit_code for outcome in guarded] == [0, 0]
    (finding,) = guarded[0].value
    assert (finding["code"], finding["action"], finding["ranks"]) == ("out-of-memory", "skip", [1])
    waiting, _ = launch(2, tmp_path, short_of_memory, clean, [], group_timeout=8, wait_for=[0])
    assert "Timed out" in waiting.value and "memory" not in waiting.value


def test_5_a_list_of_seen_classes_at_test_time(engine_run, clean):
    def evaluate(hooks, seen):
        dataset = voc(clean, TEST, indices=2, test_mode=True)
        loader = dict(dataset=dataset, sampler=dict(type="DefaultSampler"))
        settings = dict(test_dataloader=loader, test_cfg={}, test_evaluator=dict(type="VOCMetric"))
        return Runner.test(
            engine_run(voc(clean), hooks, ConfigDict(zero_shot(seen)), **settings).runner
        )

    with pytest.raises(IndexError, match="index 47 is out of bounds for dimension 0 with size 4"):
        evaluate([], [0, 47])
    with pytest.raises(GuardError) as stop:
        evaluate([GUARD], [0, 47])
    message = str(stop.value)
    assert stop.value.code == "index-range" and "test batch 1" in message
    assert "index 47 went into dimension 1" in message and "roi_head.bbox_head" in message
    assert "scores[:, self.seen] -= 1" in message and "num_classes" in message
    assert evaluate([GUARD], [0, 2]) == evaluate([], [0, 2])
