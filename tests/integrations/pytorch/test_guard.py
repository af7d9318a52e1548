"""``TrainGuard`` beside the hand-written loop."""

import copy
import json
import math
import subprocess
import sys

import pytest
import torch
from torch import nn

from mmguard import GuardError, TrainGuard
from tests.conftest import ROOT
from tests.support import loops
from tests.support.loops import DETECTORS, batches, detect, harm, without
from tests.support.records import differences

has_cpu_amp = pytest.mark.skipif(
    not hasattr(getattr(torch, "amp", None), "GradScaler"), reason="needs torch 2.3: make test-new"
)
SETTINGS = [{}, dict(max_grad_norm=0.1), dict(accumulation_steps=3, max_grad_norm=0.1)]


@pytest.mark.parametrize("settings", SETTINGS, ids=["plain", "clipped", "accumulated"])
@pytest.mark.parametrize("model", DETECTORS)
def test_a_healthy_run_equals_the_hand_written_loop(model, settings, loop):
    stock, guarded = loop(model, **settings), loop(model, rollback=True, **settings)
    assert differences(guarded.guarded(batches()), stock.by_hand(batches())) == []
    assert differences(stock, loop(model, **settings).by_hand(batches(3))) != []
    assert [result.loss for result in guarded.results] == pytest.approx(stock.losses)
    window = settings.get("accumulation_steps", 1)
    assert [r.stepped for r in guarded.results] == [n % window == 0 for n in range(1, 7)]
    assert guarded.logged() == [] and not guarded.folder.exists()


def test_the_result_has_the_terms_and_cannot_be_changed(loop):
    good, skipped = loop().guarded(batches(2), {2: loops.nan_gradient}).results
    assert set(good.losses) == {"classification", "bbox_regression"} and good.grad_norm > 0
    assert good.loss == pytest.approx(sum(good.losses.values())) and not good.skipped
    assert skipped.skipped and not skipped.stepped and not skipped.losses
    assert math.isnan(skipped.loss) and math.isnan(skipped.losses["classification"])
    with pytest.raises(AttributeError):
        good.skipped = True


@pytest.mark.slow
@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize("fault", [loops.nan_activations, loops.nan_gradient])
@pytest.mark.parametrize("model", DETECTORS)
def test_a_skip_is_as_if_the_batch_had_never_come(model, fault, window, loop):
    settings, faults = dict(model=model, accumulation_steps=window), {5: fault}
    assert harm(loop(**settings), batches(7), faults)
    guarded = loop(**settings, diagnose=False, max_incident_gb=0).guarded(batches(7), faults)
    assert [result.skipped for result in guarded.results] == [n == 5 for n in range(1, 8)]
    assert differences(guarded, loop(**settings).by_hand(without(batches(7), 5))) == []


@has_cpu_amp
@pytest.mark.parametrize("settings", SETTINGS, ids=["plain", "clipped", "accumulated"])
def test_under_amp_an_overflow_is_the_scalers_and_a_nan_is_skipped(settings, loop):
    def make():
        def loss(model, batch):
            with torch.autocast("cpu", torch.float16):
                return detect(model, batch)

        return loop(loss=loss, scaler=torch.amp.GradScaler("cpu", 2.0**19), **settings)

    stock = make().by_hand(without(batches(19), 17))
    guarded = make().guarded(batches(19), {17: loops.nan_activations})
    assert differences(guarded, stock) == [] and guarded.codes == ["loss-nonfinite"]
    assert guarded.scaler.state_dict() == stock.scaler.state_dict()
    assert guarded.counters["overflows"] == 19 - math.log2(stock.scaler.get_scale()) > 0
    assert any(result.stepped for result in guarded.results)


@has_cpu_amp
def test_a_float16_overflow_is_told_from_a_bad_sample(loop):
    def loss(model, batch):
        with torch.autocast("cpu", torch.float16):
            return detect(model, batch)

    def enlarge(loop):
        loop.first_conv.weight.data.mul_(1e5)

    guarded = loop(loss=loss, scaler=torch.amp.GradScaler("cpu", 1.0))
    (finding,) = guarded.guarded(batches(3), {3: enlarge}).findings
    assert finding["facts"]["blame"] == "precision" and "float16" in finding["message"]


def spoiled():
    data = batches()
    data[3][0][1][0, 5, 5] = -3.4e38
    return data


def test_the_guilty_image_is_named_and_its_incident_replays(loop, tmp_path):
    assert harm(loop(), spoiled())
    guarded = loop().guarded(spoiled())
    (finding,), (incident,) = guarded.findings, guarded.incidents
    assert finding["files"] == ["7.jpg"] and finding["facts"]["blame"] == "data"
    assert "7.jpg" in (incident / "report.html").read_text(encoding="utf-8")

    def replay(*arguments):
        command = [sys.executable, "-m", "mmguard", "replay", str(incident), *arguments]
        return subprocess.run(command, capture_output=True, text=True, cwd=ROOT)

    assert "Give --config a Python file of yours" in replay().stderr
    file = tmp_path / "my_model.py"
    file.write_text(
        "from tests.support.loops import detect, detector\n"
        "model = detector('RetinaNet')\n"
        "loss_fn = lambda batch: detect(model, batch)\n"
    )
    again = replay("--config", str(file))
    assert f"[{finding['code']}]" in again.stdout and "7.jpg" in again.stdout, again.stderr


def test_any_model_with_a_single_loss_is_guarded(loop):
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
        return loop(model, lambda model, batch: (model(batch[0]) - batch[1].log()).pow(2).mean())

    data = [(torch.rand(4, 3) * 9, torch.rand(4, 1) + 1) for _ in range(5)]
    data[3][1][2] = -1
    assert harm(make(), data)
    guarded = make().guarded(data)
    assert differences(guarded, make().by_hand(without(data, 4))) == []
    assert set(guarded.results[0].losses) == {"loss"}
    assert "sample 2 of the batch" in guarded.logged()[0] and "log" in guarded.logged()[0]


def test_weights_gone_bad_stop_the_run_in_words_of_no_framework(loop):
    with pytest.raises(GuardError, match="state-nonfinite") as stop:
        loop().guarded(batches(), {3: loops.nan_weights})
    assert "The gradients were finite" in str(stop.value) and "clip_grad" not in str(stop.value)


@pytest.mark.parametrize("skips", [0, 10])
def test_with_rollback_the_run_goes_back_and_keeps_an_innocent_lr(skips, loop):
    guarded = loop(rollback=True, max_consecutive_skips=skips)
    guarded.guarded(batches(), {3: loops.nan_weights})
    assert [finding["action"] for finding in guarded.findings] == ["rollback"]
    assert guarded.guard.state_dict()["ceiling"] is None
    assert differences(guarded, loop().by_hand(batches(3, first=3))) == []


def test_with_rollback_the_run_goes_back_at_a_lower_lr(loop):
    assert loop(lr=30).by_hand(batches(8)).poisoned
    guarded = loop(lr=30, rollback=True, max_consecutive_skips=0).guarded(batches(8))
    assert [finding["action"] for finding in guarded.findings] == ["skip", "rollback"]
    lr = guarded.guard.state_dict()["ceiling"]["rate"]
    assert lr < 1 and guarded.optimizer.param_groups[0]["lr"] == 30

    left = 8 - guarded.findings[-1]["step"]
    warmup = {
        step: lambda made, step=step: made.optimizer.param_groups[0].update(lr=lr * step / 20)
        for step in range(1, left + 1)
    }
    by_hand = loop().by_hand(batches(left, first=8 - left), warmup)
    assert left and torch.allclose(guarded.first_conv.weight, by_hand.first_conv.weight)


def test_on_fault_raise_stops_with_the_model_as_it_was(loop):
    guarded = loop(on_fault="raise")
    with pytest.raises(GuardError, match="on_fault is 'raise'"):
        guarded.guarded(batches(), {3: loops.nan_activations})
    assert differences(guarded, loop().by_hand(batches(2))) == []


def test_limits_count_across_a_state_dict(loop):
    faults = dict.fromkeys(range(1, 9), loops.nan_gradient)
    first = loop(max_consecutive_skips=3).guarded(batches(2), faults)
    state = json.loads(json.dumps(first.guard.state_dict()))
    loop(max_consecutive_skips=3).guarded(batches(2), faults)
    with pytest.raises(GuardError, match=r"skip-limit.*iteration 4"):
        loop(max_consecutive_skips=3).guarded(batches(2), faults, state)
    with pytest.raises(GuardError, match="not a state_dict of TrainGuard"):
        first.guard.load_state_dict(first.model.state_dict())


def test_state_dict_refuses_weights_that_are_not_finite(loop):
    made = loop()
    with made.new_guard() as guard:
        assert guard.state_dict()["format"] == 1
        loops.nan_weights(made)
        with pytest.raises(GuardError, match="state-nonfinite"):
            guard.state_dict()


def test_an_error_of_the_users_passes_and_leaves_nothing_patched(loop):
    def loss(model, batch):
        copy.deepcopy(model)
        return detect(model, batch) if len(guarded.results) < 3 else {}["typo"]

    guarded = loop(loss=loss, rollback=True)
    owners = (
        torch.distributed,
        torch.nn.functional,
        torch.autograd,
        guarded.model,
        guarded.optimizer,
    )
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(KeyError, match="typo"):
        guarded.guarded(batches())
    assert guarded.codes == ["step-error"] and "6.jpg" in guarded.logged()[0]
    for owner, was in zip(owners, before):
        assert [k for k, v in vars(owner).items() if callable(v) and was.get(k) is not v] == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(max_grad_nrom=1), "Did you mean 'max_grad_norm'"),
        (dict(accumulation_steps=0), "accumulation_steps is 0; expected a whole number"),
        (dict(scaler=True), "expected a GradScaler"),
        (dict(loss=lambda model, batch: torch.ones(2)), r"gave a tensor of shape \(2,\)"),
        (dict(loss=lambda model, batch: None), "gave NoneType"),
    ],
)
def test_a_mistake_is_named(settings, message, loop):
    with pytest.raises(GuardError, match=message):
        loop(**settings).guarded(batches(1))


def test_a_step_outside_with_is_refused(loop):
    made = loop()
    with pytest.raises(GuardError, match="inside `with"):
        TrainGuard(made.model, made.optimizer).step(made.loss_fn, batches(1)[0])


@pytest.mark.slow
def test_it_loads_no_mm_package(tmp_path):
    code = (
        "import sys; from tests.support.loops import *\n"
        "loop = Loop(sys.argv[1]).guarded(batches(3), {3: nan_gradient})\n"
        "print(len(loop.incidents), {n.split('.')[0] for n in sys.modules if n.startswith('mm')})"
    )
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path], cwd=ROOT, text=True)
    count, names = output.split(" ", 1)
    assert count == "1" and eval(names) - {"mmap"} == {"mmguard"}


ODD_MODELS = {
    "scripted": lambda: torch.jit.script(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(4), nn.BatchNorm1d(4)),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(3, 4)),
    "DataParallel": lambda: nn.DataParallel(nn.Sequential(nn.Linear(3, 4), nn.Dropout())),
}


@pytest.mark.parametrize("kind", ODD_MODELS)
def test_odd_models_are_guarded_in_full(kind, loop):
    def make():
        torch.manual_seed(0)
        return loop(ODD_MODELS[kind](), lambda m, batch: m(batch[0]).square().sum(), rollback=True)

    data = [(torch.rand(4, 3) * 9,) for _ in range(4)]
    data[2][0][1, 1] = loops.NAN
    assert harm(make(), data)
    guarded = make().guarded(data)
    assert guarded.codes == ["loss-nonfinite"]
    assert differences(guarded, make().by_hand(without(data, 3))) == []


def test_a_module_that_is_swapped_in_is_restored_by_a_skip(loop):
    def swap(loop):
        loop.model.backbone.layer0[1] = nn.BatchNorm2d(8)

    faults = {4: swap, 6: loops.nan_activations}
    assert harm(loop(), batches(), faults)
    reference = loop().by_hand(batches(5), faults)
    assert differences(loop().guarded(batches(), faults), reference) == []


class Masked(nn.Linear):
    """Holds infinities on purpose, in each of the ways that models do."""

    def __init__(self):
        super().__init__(3, 3)
        self.frozen = nn.Parameter(torch.tensor([0, -math.inf]), requires_grad=False)
        self.register_buffer("causal", torch.empty(0))
        self.register_buffer("best", torch.ones(()))

    def forward(self, x):
        if len(self.causal) != len(x):
            self.causal = torch.full((len(x), len(x)), -math.inf).triu(1)
        return (self.causal.softmax(1) @ super().forward(x)).square().mean()


def test_infinities_that_are_meant_are_no_faults(loop):
    def reset(loop):
        loop.model.best.fill_(math.inf)

    def observe(loop):
        loop.model.observer = torch.quantization.MinMaxObserver()
        assert loop.guard.state_dict()

    data = [(torch.rand(1 + n // 2, 3),) for n in range(8)]
    guarded = loop(Masked(), lambda model, batch: model(batch[0]))
    assert guarded.guarded(data, {5: reset, 7: observe}).logged() == []


def test_an_infinity_that_a_step_puts_into_a_buffer_is_a_fault(loop):
    def loss(model, batch):
        model.best = model.best * batch[1]
        return model(batch[0])

    data = [(torch.rand(2, 3), factor) for factor in (1, 1, 1, math.inf, 1)]
    guarded = loop(Masked(), loss).guarded(data)
    assert guarded.codes == ["buffer-nonfinite"] and guarded.model.best == 1


def test_loading_a_state_begins_a_new_window(loop):
    def reload(loop):
        loop.guard.load_state_dict(loop.guard.state_dict())

    guarded = loop(accumulation_steps=2).guarded(batches(4), {2: reload})
    assert [result.stepped for result in guarded.results] == [False, False, True, False]


def test_a_guard_that_is_entered_for_each_epoch_sums_up_only_after_a_fault(loop, caplog):
    made = loop().guarded(batches(2), {2: loops.nan_gradient})
    caplog.clear()
    with made.guard as guard:
        guard.step(made.loss_fn, batches(1)[0])
    assert "summary" in made.logged()[-1] and "summary" not in caplog.text
    assert guard.state_dict()["counters"]["iterations"] == 3
