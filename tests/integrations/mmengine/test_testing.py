"""Test runs from a checkpoint, as `tools/test.py` starts them."""

import logging

import pytest
import torch
from mmdet.evaluation import CocoMetric, VOCMetric
from mmdet.registry import METRICS
from mmengine.runner import Runner

from mmguard import GuardError
from mmguard.demo.drawn import CLASSES
from tests.support.common import GUARD
from tests.support.detectors import small_model
from tests.support.mmdet3 import TEST
from tests.support.records import load
from tests.support.runs import Run, voc

pytestmark = pytest.mark.onedl


@pytest.fixture(scope="module")
def checkpoint(clean, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    Run(folder, voc(clean), [], "retinanet", checkpoint={}).train()
    return folder / "epoch_1.pth"


def changed(checkpoint, folder, change):
    content = load(checkpoint)
    change(content["state_dict"])
    torch.save(content, folder / "changed.pth")
    return folder / "changed.pth"


@pytest.fixture
def tester(engine_run, clean):
    def make(weights, hooks=(GUARD,), num_classes=3, dataset=None, metric=None, **settings):
        model = small_model("retinanet")
        model["bbox_head"]["num_classes"], model["test_cfg"]["score_thr"] = num_classes, 0.0
        dataset = dataset or voc(clean, TEST, indices=4, test_mode=True)
        loader = dict(batch_size=2, dataset=dataset, sampler=dict(type="DefaultSampler"))
        settings.update(load_from=str(weights))
        for loop in ("val", "test"):
            settings.update({f"{loop}_dataloader": loader, f"{loop}_cfg": {}})
            settings.update({f"{loop}_evaluator": metric or dict(type="VOCMetric")})
        return engine_run(voc(clean, indices=2), hooks, model, **settings)

    return make


LOOPS = pytest.mark.parametrize("loop", [Runner.test, Runner.val])


@LOOPS
def test_a_sound_checkpoint_gives_the_same_metric_and_no_word(loop, tester, checkpoint):
    guarded = tester(checkpoint)
    assert loop(guarded.runner) == loop(tester(checkpoint, []).runner)
    assert guarded.logged() == [] and "forward" not in vars(guarded.runner.model.bbox_head)


def test_the_first_line_says_what_is_off(tester, checkpoint):
    guarded = tester(checkpoint, hooks=[dict(GUARD, checked_iterations=0)])
    guarded.runner.test()
    (first,) = guarded.logged(logging.INFO)
    assert first.startswith("mmguard is on for the test loop. Off in this run: the operation check")


@LOOPS
def test_nonfinite_weights_stop_it_at_the_first_batch(loop, tester, checkpoint, tmp_path):
    name = "neck.fpn_convs.0.conv.bias"
    poisoned = changed(checkpoint, tmp_path, lambda state: state[name].fill_(float("nan")))
    assert "pascal_voc/mAP" in loop(tester(poisoned, []).runner)
    with pytest.raises(GuardError, match=f"(?s)weights that are not finite.*first {name}"):
        loop(tester(poisoned).runner)


@LOOPS
def test_a_head_of_another_size_is_an_error(loop, tester, checkpoint):
    assert "pascal_voc/mAP" in loop(tester(checkpoint, [], num_classes=2).runner)
    with pytest.raises(GuardError) as caught:
        loop(tester(checkpoint, num_classes=2).runner)
    assert caught.value.code == "checkpoint-mismatch"
    assert "bbox_head.retina_cls.bias is [27] in the checkpoint, but [18]" in str(caught.value)


def remove(prefix):
    return lambda state: [state.pop(key) for key in list(state) if key.startswith(prefix)]


def test_a_head_that_is_missing_is_an_error(tester, checkpoint, tmp_path):
    headless = changed(checkpoint, tmp_path, remove("bbox_head.retina_reg"))
    assert "pascal_voc/mAP" in tester(headless, []).runner.test()
    with pytest.raises(GuardError, match=r"(?s)lacks 2 weights.*bbox_head.retina_reg.weight"):
        tester(headless).runner.test()


@pytest.mark.parametrize("prefix", ["neck.lateral_convs.0", "backbone.bn1.running_"])
def test_other_missing_weights_earn_a_warning(prefix, tester, checkpoint, tmp_path):
    guarded = tester(changed(checkpoint, tmp_path, remove(prefix)))
    assert "pascal_voc/mAP" in guarded.runner.test()
    assert [(f["code"], f["action"]) for f in guarded.findings] == [("checkpoint-mismatch", "none")]


def test_a_part_of_the_head_that_only_training_uses_may_be_missing(tester, checkpoint):
    guarded = tester(checkpoint)
    guarded.runner.model.bbox_head.auxiliary = torch.nn.Linear(2, 2)
    assert "pascal_voc/mAP" in guarded.runner.test()
    assert "Unless only training uses them" in guarded.logged()[0]


def test_what_an_earlier_checkpoint_loaded_is_not_missing(tester, checkpoint, tmp_path):
    guarded = tester(checkpoint)
    for path in (checkpoint, changed(checkpoint, tmp_path, remove("bbox_head"))):
        guarded.runner.load_checkpoint(str(path))
    assert guarded.runner.test() == tester(checkpoint, []).runner.test() and guarded.logged() == []


def by_state_dict(model, stored):
    model.load_state_dict(stored)


def past_the_count_of_writes(model, stored):
    for name, weight in model.state_dict(keep_vars=True).items():
        weight.data.copy_(stored[name])


def of_other_classes(state):
    state.update({k: v[:9] for k, v in state.items() if "retina_cls" in k})


@pytest.mark.parametrize("fill", [by_state_dict, past_the_count_of_writes])
@pytest.mark.parametrize("change", [remove("bbox_head"), of_other_classes])
def test_a_head_that_was_loaded_another_way(fill, change, tester, checkpoint, tmp_path):
    guarded = tester(changed(checkpoint, tmp_path, change))
    fill(guarded.runner.model, load(checkpoint)["state_dict"])
    assert guarded.runner.test() == tester(checkpoint, []).runner.test()


def test_a_good_score_clears_the_doubt(tester, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(VOCMetric, "compute_metrics", lambda *_: dict(mAP=0.5))
    guarded = tester(changed(checkpoint, tmp_path, remove("backbone")))
    guarded.runner.test()
    assert guarded.logged() == []


def test_nan_in_a_weight_that_prediction_does_not_use(tester, checkpoint, tmp_path):
    stored = {"spare.weight": torch.tensor([[float("nan")]])}
    guarded = tester(changed(checkpoint, tmp_path, lambda state: state.update(stored)))
    guarded.runner.model.spare = torch.nn.Linear(1, 1, bias=False)
    assert guarded.runner.test() == tester(checkpoint, []).runner.test()
    assert [(f["code"], f["action"]) for f in guarded.findings] == [("state-nonfinite", "none")]


def test_keys_that_a_module_renames_count_as_loaded(tester, checkpoint, tmp_path):
    def rename(old, new):
        def change(state, *_):
            state.update({k.replace(old, new): state.pop(k) for k in list(state) if old in k})

        return change

    guarded = tester(changed(checkpoint, tmp_path, rename("retina_cls", "old_cls")))
    guarded.runner.model._register_load_state_dict_pre_hook(rename("old_cls", "retina_cls"))
    assert guarded.runner.test() == tester(checkpoint, []).runner.test() and guarded.logged() == []


def test_fine_tuning_from_a_head_of_another_size_is_no_error(tester, checkpoint):
    guarded = tester(checkpoint, num_classes=4).train()
    guarded.runner.test()
    assert set(guarded.codes) <= {"num-classes", "prediction-label"}  # of the spare output


@pytest.mark.parametrize(
    ("classes", "words"),
    [(CLASSES[:1], "The class list has 1 name"), ((*CLASSES[:1], "b", "c"), "has only 1 of them")],
)
def test_a_label_that_the_metric_will_fail_on_is_told_at_once(
    classes, words, tester, checkpoint, coco
):
    dataset = dict(coco, pipeline=TEST, metainfo=dict(classes=classes), test_mode=True)
    settings = dict(dataset=dataset, metric=dict(type="CocoMetric", ann_file=coco["ann_file"]))
    with pytest.raises(IndexError):
        tester(checkpoint, [], **settings).runner.test()
    guarded = tester(checkpoint, **settings)
    with pytest.raises(IndexError):
        guarded.runner.test()
    assert (guarded.codes[0], guarded.findings[0]["iteration"]) == ("prediction-label", 1)
    assert words in guarded.logged()[0]


def test_a_metric_without_a_file_knows_every_class_of_the_list(tester, checkpoint, coco):
    keys = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "instances")
    pipeline = [*TEST[:-1], dict(type="PackDetInputs", meta_keys=keys)]
    classes = dict(classes=(*CLASSES[:1], "b", "c"))
    dataset = dict(coco, pipeline=pipeline, metainfo=classes, test_mode=True)
    guarded = tester(checkpoint, dataset=dataset, metric=dict(type="CocoMetric"))
    assert "coco/bbox_mAP" in guarded.runner.test() and guarded.logged() == []


def test_a_concatenation_whose_parts_differ_in_their_metainfo(tester, checkpoint, clean):
    parts = [
        voc(clean, TEST, indices=2, test_mode=True, metainfo=dict(classes=CLASSES, source=name))
        for name in "ab"
    ]
    guarded = tester(checkpoint, dataset=dict(type="ConcatDataset", datasets=parts))
    loop = guarded.runner.val_loop
    assert isinstance(loop.dataloader.dataset.metainfo, list)
    loop.evaluator.dataset_meta = dict(classes=CLASSES)  # as the stock metric cannot take a list
    assert "pascal_voc/mAP" in guarded.runner.val() and guarded.logged() == []


@METRICS.register_module()
class FilteringCocoMetric(CocoMetric):
    """For a head with a spare output, such as "other"."""

    def process(self, batch, samples):
        for sample in samples:
            found = sample["pred_instances"]
            sample["pred_instances"] = {k: v[found["labels"] == 0] for k, v in found.items()}
        super().process(batch, samples)


def test_a_metric_that_filters_the_extra_label_out_is_left_to_do_so(tester, checkpoint, coco):
    dataset = dict(coco, pipeline=TEST, metainfo=dict(classes=CLASSES[:1]), test_mode=True)
    settings = dict(
        dataset=dataset, metric=dict(type=FilteringCocoMetric, ann_file=coco["ann_file"])
    )
    guarded = tester(checkpoint, **settings)
    assert guarded.runner.test() == tester(checkpoint, [], **settings).runner.test()
    assert [(f["code"], f["action"]) for f in guarded.findings] == [("prediction-label", "none")]


def test_a_part_that_only_training_uses_may_have_another_size(tester, checkpoint, tmp_path):
    stored = {"bbox_head.auxiliary.weight": torch.ones(9, 2)}
    guarded = tester(changed(checkpoint, tmp_path, lambda state: state.update(stored)))
    guarded.runner.model.bbox_head.auxiliary = torch.nn.Embedding(2, 2)
    assert "pascal_voc/mAP" in guarded.runner.test()
    assert "is [9, 2] in the checkpoint" in guarded.logged()[0]
    assert "Unless only training uses them" in guarded.logged()[0]
