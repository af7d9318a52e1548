"""No checkpoint holds non-finite state, and the guard's own state survives a resume."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mmengine.hooks import CheckpointHook, Hook

from mmguard import GuardError
from mmguard.demo.drawn import add_box
from mmguard.training.state import RunState
from tests.support import faults
from tests.support.common import GUARD, At, image
from tests.support.records import nonfinite
from tests.support.runs import LOAD, PACK, voc

EMA = dict(type="EMAHook")


def last_checkpoint(run):
    path = Path((run.folder / "last_checkpoint").read_text())
    checkpoint = torch.load(path, weights_only=False)
    tensors = {**checkpoint["state_dict"], **checkpoint.get("ema_state_dict", {})}
    tensors.update({n: s["momentum_buffer"] for n, s in checkpoint["optimizer"]["state"].items()})
    return path.name, nonfinite(tensors)


class Poison(Hook):
    """Spoils a tensor between the last step of the second epoch and its checkpoint."""

    def __init__(self, part):
        self.part = part

    def after_train_epoch(self, runner):
        if runner.epoch == 1:
            weight = runner.model.backbone.conv1.weight
            ema = next(hook for hook in runner.hooks if hasattr(hook, "ema_model")).ema_model
            tensors = {
                "weights": weight,
                "EMA": ema.module.backbone.conv1.weight,
                "optimizer state": runner.optim_wrapper.optimizer.state[weight]["momentum_buffer"],
            }
            tensors[self.part].data[0, 0, 0, 0] = float("inf")


@pytest.mark.parametrize("part", ["weights", "EMA", "optimizer state"])
def test_the_last_good_checkpoint_stays(part, engine_run, clean):
    settings = dict(epochs=2, checkpoint=dict(max_keep_ckpts=1))
    name, bad = last_checkpoint(engine_run(voc(clean), [EMA, Poison(part)], **settings).train())
    assert name == "epoch_2.pth" and bad

    guarded = engine_run(voc(clean), [EMA, Poison(part), GUARD], **settings)
    with pytest.raises(GuardError, match=f"of the {part}, first .*backbone.conv1.weight"):
        guarded.train()
    assert last_checkpoint(guarded) == ("epoch_1.pth", [])
    assert guarded.codes == ["state-nonfinite"]


def test_the_best_checkpoint_stays(engine_run, clean):
    class Improve(Hook):
        def after_val_epoch(self, runner, metrics=None):
            metrics["score"] = runner.epoch
            runner.model.backbone.conv1.weight.data.mul_(1 if runner.epoch == 1 else float("nan"))

    sampler = dict(type="DefaultSampler", shuffle=False)
    resize = dict(type="Resize", scale=(128, 96))
    guarded = engine_run(
        voc(clean, indices=4),
        [Improve(), GUARD],
        model="retinanet",
        epochs=2,
        checkpoint=dict(interval=-1, save_last=False, save_best="score", rule="greater"),
        val_dataloader=dict(dataset=voc(clean, [*LOAD, resize, PACK], indices=2), sampler=sampler),
        val_evaluator=dict(type="VOCMetric"),
        val_cfg={},
    )
    with pytest.raises(GuardError, match="not written"):
        guarded.train()
    assert [path.name for path in guarded.folder.glob("*.pth")] == ["best_score_epoch_1.pth"]


def test_saving_by_hand_is_checked_too(engine_run, clean):
    guarded = engine_run(voc(clean)).train()
    guarded.runner.model.backbone.bn1.running_var[0] = float("inf")
    with pytest.raises(GuardError, match=r"backbone\.bn1\.running_var"):
        guarded.runner.save_checkpoint(str(guarded.folder), "by_hand.pth")
    assert not (guarded.folder / "by_hand.pth").exists()


def test_a_nan_gradient_in_an_epochs_last_iteration(engine_run, clean):
    settings = dict(checkpoint={}, wrapper=dict(clip_grad=dict(max_norm=35)))
    assert last_checkpoint(
        engine_run(voc(clean), [At(6, faults.nan_gradient)], **settings).train()
    )[1]
    guarded = engine_run(voc(clean), [At(6, faults.nan_gradient), GUARD], **settings).train()
    assert last_checkpoint(guarded) == ("epoch_1.pth", [])


def test_poisoned_weights_stop_the_run_before_it_starts(engine_run, clean):
    stock = engine_run(voc(clean), [At(6, faults.nan_pixel)], checkpoint={}).train()
    with pytest.raises(GuardError, match="stopped at the start"):
        engine_run(voc(clean), load_from=str(stock.folder / "epoch_1.pth")).train()


def test_weights_that_go_bad_stop_at_the_first_fault(engine_run, clean):
    def fault(runner, batch):
        runner.model.backbone.conv1.weight.data.fill_(float("nan"))

    with pytest.raises(GuardError, match="iteration 3: stopped at weights that are not finite"):
        engine_run(voc(clean), [At(3, fault), GUARD]).train()


@pytest.mark.parametrize("made", ["at the start", "in forward"])
def test_a_mask_of_infinities_is_no_fault(made, engine_run, clean):
    def make_mask(module, *args):
        if not hasattr(module, "mask"):
            module.register_buffer("mask", torch.tensor([0, -float("inf")]))

    guarded = engine_run(voc(clean), [At(4, faults.nan_gradient), GUARD], checkpoint={})
    backbone = guarded.runner.model.backbone
    backbone.register_buffer("grid", torch.ones(1).expand(3), persistent=False)
    make_mask(backbone) if made == "at the start" else backbone.register_forward_hook(make_mask)
    assert guarded.train().codes == ["grad-nonfinite"]
    assert (guarded.folder / "epoch_1.pth").exists()


def test_an_ema_copied_from_uninitialised_weights_is_no_fault(engine_run, clean):
    guarded = engine_run(voc(clean), [EMA, GUARD], checkpoint={})
    guarded.runner.model.neck.l2_norm.weight.data.fill_(float("nan"))  # as torch.empty may leave it
    assert last_checkpoint(guarded.train()) == ("epoch_1.pth", [])


@pytest.mark.parametrize("by_epoch", [True, False])
def test_counters_survive_a_resume(by_epoch, engine_run, data):
    add_box(data, "train_004", "disc", (9, 9, 9, 9))
    Path(image(data, 8)).unlink()

    def train(passes, **settings):
        length = dict(epochs=passes) if by_epoch else dict(iterations=6 * passes)
        saving = {} if by_epoch else dict(by_epoch=False, interval=6)
        hooks = [At([1, 7], faults.nan_pixel), GUARD]
        dataset = voc(data)
        return engine_run(dataset, hooks, checkpoint=saving, **length, **settings).train()

    first = train(1)
    resumed = train(2, folder=first.folder, resume=True)
    assert resumed.counters == train(2).counters
    assert resumed.counters["skipped"] == resumed.counters["replaced"] == 2
    assert len(resumed.logged()) == 1  # the summary: each fault was told before the resume

    fine_tuned = train(1, load_from=(first.folder / "last_checkpoint").read_text())
    assert fine_tuned.counters["iterations"] == 6


def test_limits_count_across_a_resume(engine_run, clean):
    hooks = [At(range(5, 99), faults.nan_pixel), dict(GUARD, max_consecutive_skips=3)]
    first = engine_run(voc(clean), hooks, checkpoint={}).train()
    with pytest.raises(GuardError, match="epoch 2, iteration 2: "):
        engine_run(voc(clean), hooks, epochs=2, folder=first.folder, resume=True).train()


def test_state_of_format_1_is_read_whole():
    stored = {
        "format": 1,
        "counters": {"iterations": 9, "skipped": 2, "replaced": 1, "dropped": 3, "overflows": 4},
        "in_a_row": 1,
        "recent": [[4, 0.25], [9, 1.0]],
        "faults": [{"code": "box-outside", "keys": ["a.jpg"], "times": 3}],
    }
    state = RunState()
    state.load(stored)
    assert state.dump().items() >= {**stored, "counters": vars(state.counters)}.items()
    assert vars(state.counters) == {**stored["counters"], "rollbacks": 0}
    stored = {**state.dump(), "ceiling": {"rate": 0.01, "peak": 0.5}}
    state.load(stored)
    assert state.dump() == stored and state.lr_cap.factor == 0.02
    assert list(state.faults.lines()) == ["box-outside: 3 times, in a.jpg"]


def test_state_of_a_later_format_costs_one_warning(engine_run, clean):
    first = engine_run(voc(clean), checkpoint={}).train()
    checkpoint = torch.load(first.folder / "epoch_1.pth", weights_only=False)
    checkpoint["meta"]["mmguard"] = {"format": 99}
    torch.save(checkpoint, first.folder / "epoch_1.pth")
    (warning,) = engine_run(voc(clean), epochs=2, folder=first.folder, resume=True).train().logged()
    assert "its format is 99" in warning


def test_checkpoint_loads_without_mmguard(engine_run, data):
    add_box(data, "train_004", "disc", (9, 9, 9, 9))
    guarded = engine_run(voc(data), [At(1, faults.nan_gradient), GUARD], checkpoint={}).train()
    code = (
        "import sys, torch; sys.modules['mmguard'] = None\n"
        "print(torch.load(sys.argv[1], weights_only=False)['meta']['mmguard']['counters'])"
    )
    command = [sys.executable, "-c", code, guarded.folder / "epoch_1.pth"]
    assert "'skipped': 1, 'replaced': 0, 'dropped': 1" in subprocess.check_output(
        command, text=True
    )


def test_the_good_checkpoint_is_named_on_mmengine_0_7(engine_run, clean, monkeypatch):
    def save(hook, runner):
        stock(hook, runner)
        vars(hook).pop("last_ckpt", None)  # which it does not have there

    def ruin(runner, batch):
        faults.first_conv(runner).weight.data.fill_(faults.NAN)

    stock = CheckpointHook._save_checkpoint
    monkeypatch.setattr(CheckpointHook, "_save_checkpoint", save)
    guarded = engine_run(voc(clean, indices=2), [At(2, ruin), GUARD], epochs=2, checkpoint={})
    with pytest.raises(GuardError, match=r"start from \S+epoch_1.pth with load_from"):
        guarded.train()


def test_a_save_in_the_middle_of_a_failing_step_is_finite(engine_run, clean):
    """A signal handler may save and exit at any moment."""

    def save_and_exit(runner, batch):
        def handler():
            runner.save_checkpoint(runner.work_dir, "preempted.pth")
            sys.exit(143)

        return faults.in_forward("neck", handler)(runner, batch)

    def saved(guard):
        run = engine_run(voc(clean), [At(2, faults.nan_activations), At(2, save_and_exit), *guard])
        with pytest.raises(SystemExit):
            run.train()
        return torch.load(run.folder / "preempted.pth", weights_only=False)["state_dict"]

    assert nonfinite(saved([])) and not nonfinite(saved([GUARD]))
