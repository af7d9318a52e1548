"""A healthy run is untouched: the same state, bit for bit, and no warning."""

import copy
import pickle
import warnings

import pytest
from mmengine.runner import FlexibleRunner

from tests.support.common import ADAMW, GUARD, At
from tests.support.detectors import FILES, nodes, small_model, stock
from tests.support.mmdet3 import TEST
from tests.support.records import differences
from tests.support.runs import LOAD, PACK, voc


@pytest.fixture
def compare(engine_run):
    def train_both(dataset, hooks=(), **settings):
        runs, warned = [], []
        for guard in ([], [GUARD]):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                runs.append(
                    engine_run(copy.deepcopy(dataset), [*hooks, *guard], **settings).train()
                )
            warned.append({str(warning.message) for warning in caught})
        plain, guarded = runs
        assert not plain.poisoned
        assert differences(plain, guarded) == []
        assert guarded.logged() == []
        assert not [text for text in warned[1] - warned[0] if "unclosed" not in text]
        assert not (guarded.folder / "mmguard").exists()
        return guarded

    return train_both


def validation(coco):
    dataset = {**coco, "pipeline": TEST, "indices": 2, "test_mode": True}
    loader = dict(dataset=dataset, batch_size=2, sampler=dict(type="DefaultSampler", shuffle=False))
    return dict(val_dataloader=loader, val_cfg={}, val_evaluator=dict(type="VOCMetric"))


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_detector(name, compare, coco):
    labels = dict(type="LoadAnnotations", with_mask=name == "mask_rcnn")
    pipeline = [LOAD[0], labels, dict(type="RandomFlip", prob=0.5), PACK]
    wrapper = stock(name)["optim_wrapper"]
    guarded = compare(
        {**coco, "pipeline": pipeline},
        model=name,
        optimizer={**wrapper.pop("optimizer"), "lr": 1e-4},
        wrapper=wrapper,
        **({} if name == "ssd" else validation(coco)),  # stock SSD cannot validate
    )
    assert "num_classes is 3, so labels run 0 to 2" in guarded.logged(0)[0]


def small_pipeline(pipeline):
    """Scale a stock pipeline's sizes from 640 to 128."""
    for node in nodes(pipeline):
        for key in ("img_scale", "scale", "crop_size", "size", "border"):
            if isinstance(node.get(key), tuple):
                node[key] = tuple(value // 5 for value in node[key])
    return pipeline


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_yolox_with_mosaic_ema_and_its_switch_of_mode(workers, compare, clean):
    config = stock("yolox")
    hooks = config["custom_hooks"]
    hooks[0]["num_last_epochs"] = 1
    pipeline = small_pipeline(config["train_pipeline"])
    guarded = compare(
        dict(type="MultiImageMixDataset", dataset=voc(clean, LOAD), pipeline=pipeline),
        hooks,
        model="yolox",
        epochs=3,
        loader=dict(num_workers=workers, persistent_workers=workers > 0),
    )
    assert len(guarded.runner.message_hub.get_scalar("train/loss_l1").data[0]) == 12


@pytest.mark.slow
def test_rtmdet_with_cached_mosaic_crops_and_its_switch_of_pipeline(compare, clean):
    config = stock("rtmdet")
    ema, switch = config["custom_hooks"]
    switch.update(switch_epoch=2, switch_pipeline=small_pipeline(switch["switch_pipeline"]))
    dataset = voc(clean, small_pipeline(config["train_pipeline"]))
    compare(dataset, [ema, switch], model="rtmdet", epochs=3, optimizer=ADAMW)


@pytest.mark.slow
def test_ssd_with_its_random_crops(compare, clean):
    compare(voc(clean, stock("ssd")["train_pipeline"]), epochs=2)


def test_tood_across_its_switch_of_assigner(compare, clean):
    model = small_model("tood")
    model["train_cfg"]["initial_epoch"] = 1
    compare(voc(clean), model=model, epochs=2)


@pytest.mark.parametrize("workers", [0, 2])
def test_iteration_based_run_gets_the_same_random_data(workers, compare, clean):
    pipeline = [*LOAD, dict(type="RandomFlip", prob=0.5), PACK]
    loader = dict(num_workers=workers, sampler=dict(type="InfiniteSampler", shuffle=True))
    compare(voc(clean, pipeline), iterations=9, loader=loader)


def test_accumulation_clipping_and_schedule(compare, clean):
    compare(
        voc(clean),
        wrapper=dict(accumulative_counts=4, clip_grad=dict(max_norm=1.0)),
        param_scheduler=[dict(type="LinearLR", by_epoch=False, end=4)],
    )


def test_flexible_runner(compare, clean):
    compare(voc(clean), runner_type=FlexibleRunner)


def test_empty_ground_truth(compare, clean):
    def empty(runner, batch):
        for sample in batch["data_samples"]:
            sample.gt_instances = sample.gt_instances[:0]

    compare(voc(clean), [At(2, empty)], model="retinanet")


def test_model_can_be_copied_between_steps_and_pickled_afterwards(engine_run, clean):
    class Copier(At):
        def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            self.twin = pickle.loads(pickle.dumps(runner.model))

    copier = Copier([], None)
    guarded = engine_run(voc(clean), [copier, GUARD], checkpoint={}).train()
    assert not {"train_step", "parse_losses"} & vars(copier.twin).keys()
    assert "backward" not in vars(guarded.runner.optim_wrapper)
    assert "_get_iterator" not in vars(guarded.runner.train_dataloader)
