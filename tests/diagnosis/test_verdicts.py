"""A failed iteration is run again, and the blame goes where the evidence points."""

import pytest
import torch
import torch.distributed as dist

from mmguard import GuardError
from tests.support import faults
from tests.support.common import GUARD, SGD, V2, At, image
from tests.support.detectors import small_model
from tests.support.forks import with_backbone
from tests.support.generations import make_run
from tests.support.ranks import launch
from tests.support.records import differences, harm

pytestmark = [pytest.mark.mmdet2, pytest.mark.torch_new]


def verdict(finding):
    origin = finding["facts"].get("birth", {})
    return (
        finding["facts"]["blame"],
        finding["files"],
        origin.get("operation"),
        origin.get("module"),
    )


@pytest.mark.oldest
@pytest.mark.parametrize("iteration", [1, 4])
def test_an_image_with_an_extreme_value_is_named(iteration, run, clean):
    hooks = [At(iteration, faults.huge_pixel)]
    assert harm(run(hooks))
    (finding,) = run([*hooks, GUARD]).train().findings
    assert verdict(finding)[:2] == ("data", [image(clean, 2 * iteration - 1)])
    assert finding["batch"] == [] and "Its pixel values reach 3.4e+38" in finding["message"]


def test_an_ordinary_image_that_meets_a_weak_operation_is_named_with_it(run, clean):
    model, hooks = with_backbone("StretchingResNet"), [At(3, faults.blank_image)]
    assert harm(run(hooks, model=model))
    (finding,) = run([*hooks, GUARD], model=model).train().findings
    assert verdict(finding) == ("data", [image(clean, 5)], "div", "backbone")
    assert "forks.py:" in finding["message"] and "3 of them 0" in finding["message"]


def test_diverged_weights_accuse_no_image(run):
    guarded = run(model="tood", optimizer={**SGD, "lr": 1.0}, epochs=9)
    with pytest.raises(GuardError) as stop:
        guarded.train()
    assert "lr 1; loss 2" in guarded.logged()[0]
    assert {(f["facts"].get("blame", "weights"), *f["files"]) for f in guarded.findings} == {
        ("weights",)
    }
    assert f"mmguard replay {guarded.incidents[-1].parent}" in str(stop.value)


def test_a_fault_that_does_not_recur_is_called_so(run):
    def once(runner, batch):
        factors = iter([faults.NAN])
        conv = faults.first_conv(runner)
        return conv.register_forward_hook(lambda module, x, output: output * next(factors, 1))

    (finding,) = run([At(3, once), GUARD]).train().findings
    assert verdict(finding) == ("not-repeated", [], None, None) and len(finding["batch"]) == 2


def test_a_rare_draw_recurs_as_the_random_state_is_the_same(run):
    def rare(runner, batch):
        state, unlucky = torch.get_rng_state(), torch.rand(1)
        torch.set_rng_state(state)
        conv = faults.first_conv(runner)
        return conv.register_forward_hook(lambda m, x, output: output / (torch.rand(1) != unlucky))

    draw = At(range(1, 7), lambda *_: torch.rand(1) is None or None)
    (finding,) = run([draw, At(3, rare), GUARD]).train().findings
    assert verdict(finding) == ("chance", [], "div", "backbone.conv1")


def test_a_model_that_fails_on_good_batches_too_accuses_no_image(run):
    (finding,) = run([At(3, faults.nan_gradient), GUARD]).train().findings
    assert verdict(finding)[:3] == ("model", [], "mul") and finding["facts"]["birth"]["backward"]


@pytest.mark.skipif(V2, reason="its images are normalised in the pipeline")
def test_a_std_of_zero_is_the_set_up(run):
    model = small_model("ssd")
    model["data_preprocessor"]["std"] = [0, 0, 0]
    guarded = run(model=model, epochs=2)
    with pytest.raises(GuardError):
        guarded.train()
    assert verdict(guarded.findings[0]) == ("set-up", [], "div", "data_preprocessor")
    assert len(guarded.incidents) == 1  # the weights never changed, so one look was enough


@pytest.mark.skipif(
    not hasattr(getattr(torch, "amp", None), "GradScaler"), reason="needs torch 2.3: make test-new"
)
def test_what_passes_in_float32_is_the_precision(run):
    settings = dict(loss_scale=dict(init_scale=1.0), dtype="float16")
    hooks = [At(3, faults.scale_activations(1e5))]
    assert harm(run(hooks, **settings)) and not harm(run(hooks))
    guarded = run([*hooks, GUARD], **settings).train()
    assert verdict(guarded.findings[0]) == ("precision", [], "mul", "backbone.conv1")
    assert "6.55e+04" in guarded.logged()[0]
    undiagnosed = run([*hooks, dict(GUARD, diagnose=False)], **settings).train()
    assert differences(guarded, undiagnosed) == []
    assert guarded.scaler.state_dict() == undiagnosed.scaler.state_dict()


def test_it_leaves_no_trace_in_a_model_that_draws_random_numbers(run):
    model = small_model("faster_rcnn")
    model["backbone"]["with_cp"] = True
    settings = dict(model=model, window=2, ema=True)
    hooks = [At(2, faults.nan_gradient), At(5, faults.huge_pixel)]
    guarded = run([*hooks, GUARD], **settings).train()
    assert [finding["facts"]["blame"] for finding in guarded.findings] == ["model", "data"]
    plain = dict(GUARD, diagnose=False, checked_iterations=0, max_incident_gb=0)
    undiagnosed = run([*hooks, plain], **settings).train()
    assert differences(guarded, undiagnosed) == [] and undiagnosed.incidents == []


def on_two_ranks(rank, folder, root):
    def share(runner, batch):  # as SyncBN does, so that the NaN shows on both
        def mix(module, inputs, output):
            mean = output.detach().mean()
            dist.all_reduce(mean)
            return output - mean

        return faults.first_conv(runner).register_forward_hook(mix)

    hooks = [At(range(99), share), *[At(2, faults.blank_image)] * rank, GUARD]
    return make_run(folder, root, hooks, model=with_backbone("StretchingResNet")).train().findings


@pytest.mark.slow
def test_a_nan_that_all_ranks_share_is_traced_to_its_rank_and_image(tmp_path, clean):
    first, second = launch(2, tmp_path, on_two_ranks, clean)
    assert first.exit_code == second.exit_code == 0
    (finding,) = first.value
    assert finding["ranks"] == [1] and verdict(finding)[:3] == ("data", [image(clean, 7)], "div")
    (incident,) = tmp_path.glob("mmguard/incident_*")
    assert finding["facts"]["incident"] == str(incident) and incident.name.endswith("_rank1")


BRIGHT = faults.set_pixels(1e4)


@pytest.mark.oldest
@pytest.mark.parametrize(("iteration", "checked"), [(2, 2), (5, "all")])
def test_a_bad_index_stops_the_run_at_once(iteration, checked, run, clean):
    model, hooks = with_backbone("StyledResNet", rows=10), [At(iteration, BRIGHT)]
    assert harm(run(hooks, model=model)) == "index out of range in self"
    guarded = run([*hooks, dict(GUARD, checked_iterations=checked)], model=model)
    with pytest.raises(GuardError, match=r"went into backbone\.styles, which has 10 rows") as stop:
        guarded.train()
    (finding,) = guarded.findings
    assert stop.value.code == "index-range" and finding["step"] == iteration
    assert finding["files"] == [image(clean, 2 * iteration - 1)]


def test_later_a_cpu_refuses_it_by_itself_and_the_log_names_it(run):
    guarded = run([At(5, BRIGHT), GUARD], model=with_backbone("StyledResNet", rows=10))
    assert harm(guarded) == "index out of range in self"
    assert guarded.codes == ["step-error"]
    assert "went into backbone.styles, which has 10 rows" in guarded.logged()[0]


def bad_index_on_rank_1(rank, folder, root):
    model = with_backbone("StyledResNet", "tood", rows=10)
    make_run(folder, root, [*[At(2, BRIGHT)] * rank, GUARD], model=model).train()


@pytest.mark.slow
def test_a_bad_index_on_one_rank_stops_all_with_it(tmp_path, clean):
    for outcome in launch(2, tmp_path, bad_index_on_rank_1, clean):
        assert "[index-range] epoch 1, iteration 2, rank 1: stopped" in outcome.value
