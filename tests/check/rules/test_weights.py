"""Which weights arrive, and what is left to train after a resume."""

import logging

import pytest
import torch

from tests.check.helpers import ERROR, HOOK, NOTE, WARNING, fixed, only_3x
from tests.support.common import V2
from tests.support.detectors import small_model

EXPERIMENTS = ("input_scale",)
MISMATCH = "checkpoint-mismatch"


@pytest.fixture
def weights(recipe):
    """A detector's, each with a value that no initialisation gives."""
    recipe.optimizer["lr"] = 1e-4
    stored = torch.load(recipe.checkpoint())["state_dict"]
    stored["backbone.conv1.weight"].view(-1)[0] = 0.75
    return stored


def save(recipe, content):
    torch.save(content, recipe.root / "start.pth")
    return str(recipe.root / "start.pth")


def backbone_of(weights, prefix=""):
    return {prefix + k[9:]: v for k, v in weights.items() if k.startswith("backbone.")}


def arrived(run):
    return float(run.state["backbone.conv1.weight"].view(-1)[0]) == pytest.approx(0.75, abs=0.05)


def start_backbone(recipe, content, **more):
    start = dict(type="Pretrained", checkpoint=save(recipe, content), **more)
    recipe.config["model"]["backbone"]["init_cfg"] = start


def test_a_backbones_own_weights(recipe, weights):
    start_backbone(recipe, dict(backbone_of(weights), **{"fc.weight": torch.ones(9, 64)}))
    run, result = recipe.launch(HOOK).train(), recipe.check()
    assert arrived(run) and run.codes == [] == result.found
    assert any(
        step.endswith("into backbone: 100 of 100 tensors.") for step in result.report["steps"]
    )


@pytest.mark.parametrize("kind", ["encoder_q.", "detector"])
def test_an_init_cfg_whose_keys_have_a_prefix(recipe, weights, kind):
    start_backbone(recipe, weights if kind == "detector" else backbone_of(weights, kind))
    run = recipe.launch(HOOK).train()
    assert not arrived(run) and "0 of the 100 tensors of backbone load" in run.said(MISMATCH)
    says = "give it as load_from" if kind == "detector" else "init_cfg.prefix=encoder_q"
    fixed(recipe, (ERROR, MISMATCH), says=says, arguments=["--quick"])


def test_a_prefix_that_the_file_lacks(recipe, weights):
    start_backbone(recipe, backbone_of(weights), prefix="backbone")
    fixed(recipe, (ERROR, MISMATCH), says="no such prefix", arguments=["--quick"])


def test_weights_under_another_key_or_of_another_width(recipe, weights):
    start_backbone(recipe, dict(model=backbone_of(weights), epoch=3))
    assert "under 'model', not 'state_dict'" in recipe.check("--quick").text(MISMATCH)
    start_backbone(recipe, backbone_of(weights))
    recipe.own = "model = dict(backbone=dict(depth=34))"
    assert recipe.check("--quick").found == [(WARNING, MISMATCH)]


@only_3x
def test_a_backbone_that_renames_its_weights(recipe):
    swin = dict(type="SwinTransformer", embed_dims=8, depths=[1] * 4, num_heads=[1] * 4)
    recipe.config["model"]["backbone"] = dict(swin, out_indices=(2, 3))
    own = backbone_of(torch.load(recipe.checkpoint())["state_dict"])
    official = {
        k.replace("stages", "layers").replace("attn.w_msa.", "attn."): v for k, v in own.items()
    }
    start_backbone(recipe, dict(model={k: torch.rand_like(v.float()) for k, v in official.items()}))
    assert recipe.check("--quick").found == [(ERROR, MISMATCH)]
    recipe.config["model"]["backbone"]["convert_weights"] = True
    assert recipe.check("--quick").found == []


def test_a_bare_backbone_as_load_from(recipe, weights):
    recipe.config["load_from"] = save(recipe, backbone_of(weights))
    run = recipe.launch(HOOK).train()
    (record,) = (r for r in run.records if r.getMessage().startswith(f"mmguard [{MISMATCH}]"))
    assert not arrived(run) and record.levelno == logging.ERROR
    assert "belongs in the backbone's init_cfg" in record.getMessage()
    result = fixed(recipe, (ERROR, MISMATCH), says="backbone 0 of 100", arguments=["--quick"])
    assert result.status == 1


def test_a_fine_tuned_part_on_top_of_other_weights_is_no_alarm(recipe, weights):
    start_backbone(recipe, backbone_of(weights))
    torch.save({k: v for k, v in weights.items() if "bbox_head" in k}, recipe.root / "head.pth")
    recipe.config["load_from"] = str(recipe.root / "head.pth")
    run = recipe.launch(HOOK).train()
    assert arrived(run) and run.codes == []


def test_a_whole_model_with_a_prefix(recipe, weights):
    recipe.config["load_from"] = save(recipe, {f"student.{k}": v for k, v in weights.items()})
    fixed(recipe, (ERROR, MISMATCH), says="prefix='student'", arguments=["--quick"])


def test_fine_tuning_another_head_is_no_alarm(recipe, weights):
    recipe.config.update(load_from=save(recipe, weights), model=small_model("retinanet"))
    run = recipe.launch(HOOK).train()
    assert arrived(run) and run.codes == []
    assert recipe.check("--quick").found == [(NOTE, MISMATCH)]


def test_frozen_stages_without_weights(recipe):
    recipe.own = "model = dict(backbone=dict(frozen_stages=4))"
    fixed(recipe, (WARNING, "norm-frozen"), says="4 frozen stages", arguments=["--quick"])


def resume(recipe, file):
    recipe.config.update(
        dict(resume_from=str(file)) if V2 else dict(load_from=str(file), resume=True)
    )


def test_a_resume_past_the_end(recipe):
    recipe.set_epochs(2)
    resume(recipe, recipe.launch().train().folder / "epoch_2.pth")
    recipe.set_epochs(3)
    assert recipe.check("--quick").found == [] == recipe.launch(HOOK).train().codes
    recipe.set_epochs(1)
    run = recipe.launch(HOOK).train()
    assert run.runner.iter == 12 and "nothing is left to train" in run.said("resume")
    fixed(recipe, (ERROR, "resume"), says="load_from", arguments=["--quick"])


def test_a_new_learning_rate_that_a_resume_overwrites(recipe):
    resume(recipe, recipe.launch().train().folder / "epoch_1.pth")
    recipe.set_epochs(2)
    recipe.optimizer["lr"] = 0.001
    runner = recipe.launch().train().runner
    assert (runner.optimizer if V2 else runner.optim_wrapper).param_groups[0]["lr"] == 0.005
    fixed(recipe, (WARNING, "resume"), says="lr=0.001 has no effect", arguments=["--quick"])


def test_a_resume_of_published_weights(recipe):
    resume(recipe, recipe.checkpoint())
    with pytest.raises(KeyError, match="epoch"):
        recipe.launch().train()
    fixed(recipe, (ERROR, "resume"), says="cannot be resumed", arguments=["--quick"])


def test_a_head_under_the_names_of_another_version(recipe):
    recipe.config["model"] = small_model("faster_rcnn")
    stored = torch.load(recipe.checkpoint())["state_dict"]
    older = {key.replace("roi_head.", ""): value for key, value in stored.items()}
    recipe.config["load_from"] = save(recipe, older)
    result = recipe.check("--quick")
    assert result.found == [(WARNING, MISMATCH)] and "under other names" in result.text(MISMATCH)


@only_3x
def test_keys_that_the_users_script_renames(recipe, weights, monkeypatch):
    from mmengine.runner import Runner

    def load(runner, file, stock=Runner.load_checkpoint):
        return stock(runner, file, revise_keys=[(r"^student\.", "")])

    monkeypatch.setattr(Runner, "load_checkpoint", load)
    recipe.config["load_from"] = save(recipe, {f"student.{k}": v for k, v in weights.items()})
    run = recipe.launch(HOOK).train()
    assert arrived(run) and run.codes == []
