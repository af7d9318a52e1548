"""Skipping has limits, and the stop says what the faults had in common."""

import pytest

from mmguard import GuardError
from mmguard.training.skip_budget import WINDOW, SkipBudget
from tests.support import faults
from tests.support.common import GUARD, SGD, At, image
from tests.support.detectors import small_model
from tests.support.runs import LOAD, PACK, voc


def walk(costs):
    budget = SkipBudget()
    for iteration, cost in enumerate(costs, 1):
        budget = budget.spend(iteration, cost)
    return budget


def test_budget_walks_good_bad_bad_good():
    assert walk([0]) == SkipBudget(0, ())
    assert walk([0, 1, 1]) == SkipBudget(2, ((2, 1), (3, 1)))
    assert walk([0, 1, 1, 0.5]) == SkipBudget(0, ((2, 1), (3, 1), (4, 0.5)))
    assert walk([1, 1] + [0] * (WINDOW - 1)) == SkipBudget(0, ((2, 1),))


def test_budget_allows_exactly_its_limits():
    assert walk([0, 1, 1]).exceeded(2, 1) is None
    assert walk([0, 1, 1, 1]).exceeded(2, 1)[1] == 2
    assert walk([0.1] * 300).exceeded(2, 0.1) is None
    assert "11% of the data of the last 100" in walk([0.1] * 300 + [1]).exceeded(2, 0.1)[0]


UNDIAGNOSED = dict(GUARD, diagnose=False)  # the stop then has only the findings to go by


def stop_of(guarded):
    with pytest.raises(GuardError) as caught:
        guarded.train()
    assert caught.value.code == "skip-limit"
    assert guarded.findings[-1]["message"] == str(caught.value) == guarded.logged()[-1]
    assert not guarded.poisoned
    return str(caught.value)


def test_std_of_zero_is_put_down_to_the_set_up(engine_run, clean):
    model = small_model("tood")
    model["data_preprocessor"]["std"] = [0, 0, 0]
    message = stop_of(engine_run(voc(clean), [UNDIAGNOSED], model=model, epochs=3))
    assert "epoch 2, iteration 5: " in message and "11 iterations in a row" in message
    assert "No iteration has succeeded yet" in message and "std" in message


def test_a_high_rate_is_put_down_to_the_weights_and_no_image(engine_run, clean):
    settings = dict(model="tood", epochs=20, optimizer={**SGD, "lr": 1.0})
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        engine_run(voc(clean), [], **settings).train()
    guarded = engine_run(voc(clean), [UNDIAGNOSED], **settings)
    message = stop_of(guarded)
    assert "the weights have probably diverged" in message
    assert "probably too high" in message and "optimizer.lr from 1 to 0.1." in message
    assert [finding["files"] for finding in guarded.findings if finding["files"]] == []


def test_the_file_in_every_faulty_batch_is_named(engine_run, clean):
    def fault(runner, batch):
        if image(clean, 7) in [sample.img_path for sample in batch["data_samples"]]:
            return faults.nan_activations(runner, batch)

    hooks = [At(range(100), fault), dict(UNDIAGNOSED, max_skip_share=0.04)]
    shuffled = dict(sampler=dict(type="DefaultSampler", shuffle=True))
    guarded = engine_run(voc(clean), hooks, epochs=10, loader=shuffled)
    message = stop_of(guarded)
    assert "max_skip_share=0.04" in message
    assert f"Each of these batches held {image(clean, 7)}, which" in message
    assert sum("[loss-nonfinite]" in line for line in guarded.logged()) == 1
    assert guarded.codes == ["loss-nonfinite"] * 5 + ["skip-limit"]
    assert f"5 times, 5 of them with {image(clean, 7)} in the batch" in guarded.logged()[-2]


def test_labels_beyond_the_class_list_point_at_num_classes(engine_run, clean):
    hooks = [At(range(100), faults.set_label(4)), dict(GUARD, max_skip_share=0.02)]
    message = stop_of(engine_run(voc(clean), hooks, epochs=3))
    assert "25% of the data of the last 9 iterations" in message
    assert "Out of range each time: label 4." in message
    assert "set num_classes=5" in message


def test_a_run_that_drops_every_box_stops(engine_run, clean):
    def fault(runner, batch):
        for sample in batch["data_samples"]:
            sample.gt_instances.bboxes.tensor.zero_()

    assert "11 iterations in a row" in stop_of(
        engine_run(voc(clean), [At(range(99), fault), GUARD], epochs=3)
    )


def test_routine_clipping_is_not_taken_for_the_cause_of_a_stop(engine_run, clean):
    pipeline = [*LOAD, dict(type="TranslateX", min_mag=0.45, max_mag=0.5), PACK]
    hooks = [At(range(3, 99), faults.nan_activations), GUARD]
    message = stop_of(engine_run(voc(clean, pipeline), hooks, epochs=3))
    assert "The faults: loss-nonfinite (11)." in message


def test_an_augmentation_may_clip_the_only_box_of_most_batches(engine_run, data):
    for path in data.glob("Annotations/train_*.xml"):
        text = path.read_text()
        path.write_text(text[: text.index("<object>")] + text[text.rindex("<object>") :])
    shift = dict(type="TranslateX", min_mag=0.9, max_mag=1.0, reversal_prob=0.1)
    dataset = voc(data, [*LOAD, shift, PACK])
    model = small_model("fcos")
    model["bbox_head"]["norm_cfg"] = dict(type="GN", num_groups=4)
    settings = dict(model=model, loader=dict(batch_size=1), epochs=3)
    assert not engine_run(dataset, [], **settings).train().poisoned
    guarded = engine_run(dataset, **settings).train()
    assert guarded.logged() == [] and guarded.counters["dropped"] > 25  # the limit for 100


def test_the_checkpoint_from_before_a_divergence_is_kept_and_named(engine_run, clean):
    hooks = [At(range(10, 99), faults.nan_activations), GUARD]
    guarded = engine_run(voc(clean), hooks, epochs=5, checkpoint=dict(max_keep_ckpts=1))
    assert f"start from {guarded.folder / 'epoch_1.pth'} with load_from" in stop_of(guarded)
    assert (guarded.folder / "epoch_1.pth").exists()


def test_a_checkpoint_from_after_an_early_explosion_is_not_named(engine_run, clean):
    def explode(runner, batch):
        faults.detector(runner).bbox_head.reg_convs[0][0].bias.data.fill_(1e9)

    hooks = [At(3, explode), At(range(5, 99), faults.nan_activations), GUARD]
    guarded = engine_run(voc(clean, indices=4), hooks, epochs=20, checkpoint={})
    assert f"start from {guarded.folder / 'epoch_1.pth'} with load_from" in stop_of(guarded)
