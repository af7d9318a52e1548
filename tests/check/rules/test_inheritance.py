"""What a config loses of its base, and what it sets to no effect."""

import copy
import shutil

import pytest

from mmguard.config.files import parse_lineage
from mmguard.config.tree import is_known, same
from mmguard.integrations.mmdet.config_files import read_with_lineage
from tests.check.helpers import ERROR, HOOK, NOTE, WARNING, fixed, only_3x
from tests.support.common import V2
from tests.support.detectors import FILES, STOCK
from tests.support.projects import SETUP

EXPERIMENTS = ()
QUICK = ["--quick"]
EMA = dict(type="EMAHook", momentum=0.1, priority=49)


def kinds(run):
    return [type(hook).__name__ for hook in run.runner.hooks]


def test_the_guards_own_line_replaces_the_hooks_of_the_base(recipe):
    recipe.hooks = [EMA, dict(type="SyncBuffersHook" if not V2 else "NumClassCheckHook")]
    assert "EMAHook" in kinds(recipe.launch().train())
    recipe.own = f"custom_hooks = [{HOOK!r}]"
    run = recipe.launch().train()
    assert "EMAHook" not in kinds(run) and "without EMAHook" in run.said("hooks-lost")
    fixed(recipe, (WARNING, "hooks-lost"), says="without EMAHook", arguments=QUICK)
    run = recipe.launch().train()
    assert {"EMAHook", "NanGuardHook"} <= set(kinds(run)) and run.codes == []


@pytest.mark.parametrize("own", [[], [EMA, HOOK]], ids=["none", "some"])
def test_a_list_that_was_edited_on_purpose(recipe, own):
    recipe.hooks, recipe.own = [EMA, dict(type="SyncBuffersHook")], f"custom_hooks = {own!r}"
    assert recipe.check(*QUICK).found == []


def test_a_second_list_in_the_same_file(recipe):
    recipe.own = f"custom_hooks = [{EMA!r}]\ncustom_hooks = [{HOOK!r}]"
    fixed(recipe, (WARNING, "hooks-lost"), says="replaces 1 hook of line 2", arguments=QUICK)


@pytest.mark.parametrize("name", ["yolox"] + ["rtmdet"] * (not V2))
def test_the_stock_recipes_with_hooks(recipe, name):
    file = recipe.root / "own.py"
    file.write_text(
        f"_base_ = {str(STOCK / FILES[name])!r}\ncustom_hooks = [dict(type='NanGuardHook')]"
    )
    recipe.save = lambda: file
    (finding,) = (f for f in recipe.check(*QUICK).findings if f["code"] == "hooks-lost")
    file.write_text(f"{file.read_text()}\n{finding['paste']}")
    stock = SETUP.read_config(str(STOCK / FILES[name])).custom_hooks
    assert SETUP.read_config(str(file)).custom_hooks == [*stock, dict(type="NanGuardHook")]


def test_a_variable_that_the_base_has_already_used(recipe):
    recipe.config.update(train_pipeline=recipe.train["pipeline"], max_epochs=1)
    flipped = [*recipe.train["pipeline"]]
    flipped.insert(3, dict(type="RandomFlip", **{"flip_ratio" if V2 else "prob": 0.5}))
    recipe.own = f"train_pipeline = {flipped!r}\nmax_epochs = 2"
    run = recipe.launch(HOOK).train()
    assert run.runner.epoch == 1 and run.codes == ["setting-unused"] * 2
    found = [(WARNING, "setting-unused")] * 2
    fixed(recipe, *found, says="max_epochs in own_", arguments=QUICK)


def test_a_variable_that_is_used_or_is_new(recipe):
    recipe.config.update(max_epochs=1)
    recipe.own = f"max_epochs = 2\n{'runner' if V2 else 'train_cfg'} = dict(max_epochs=max_epochs)"
    recipe.own += "\nauthor = 'me'"
    assert recipe.check(*QUICK).found == []


@pytest.mark.parametrize(
    "own, says",
    [
        ("load_form = 'weights.pth'", "Did you mean load_from?"),
        (f"{'optim_wrapper' if V2 else 'optimizer'} = dict(lr=0.1)", "another version"),
    ],
)
def test_a_setting_that_nothing_reads(recipe, own, says):
    recipe.own = own
    result = recipe.check(*QUICK)
    assert result.found == [(WARNING, "setting-unused")] and says in result.text("setting-unused")


@only_3x
def test_clipping_that_delete_takes_along(recipe):
    recipe.config["optim_wrapper"] = dict(optimizer=recipe.optimizer, clip_grad=dict(max_norm=1))
    recipe.own = "optim_wrapper = dict(_delete_=True, optimizer=dict(type='AdamW', lr=1e-4))"
    fixed(recipe, (NOTE, "setting-unused"), says="no longer clipped", arguments=QUICK)


def test_the_options_of_the_hook(recipe):
    recipe.own = "custom_hooks = [dict(type='NanGuardHook', rollbak=True, priority=55)]"
    fixed(recipe, (ERROR, "hook-option"), says="Did you mean 'rollback'?")
    recipe.own = "custom_hooks = [dict(type='NanGuardHook', on_fault='warn')]"
    assert "expected 'skip' or 'raise'" in recipe.check(*QUICK).text("hook-option")


def test_silence_and_ignore(recipe):
    recipe.boxes[0]["bbox"][2], recipe.ignore = 0, []
    val = copy.deepcopy(recipe.content)
    for image in val["images"]:
        image["file_name"] = f"other_{image['file_name']}"
    recipe.val_content = val
    assert recipe.check(*QUICK, "--strict").status == 1
    ignored = recipe.check(*QUICK, "--strict", "--ignore", "box-degenerate")
    recipe.hooks = [dict(HOOK, silence=["box-degenerate"])]
    for result in (ignored, recipe.check(*QUICK, "--strict")):
        assert (result.status, result.found) == (0, [])
        assert result.report["steps"][-1] == "Ignored 2 findings: box-degenerate."


def test_a_stock_config_is_known_in_a_checkout_too(tmp_path):
    for folder in ("_base_", "retinanet"):
        shutil.copytree(STOCK / folder, tmp_path / folder)
    own = tmp_path / "retinanet/mine.py"
    own.write_text("_base_ = 'retinanet_r50_fpn_1x_coco.py'\nload_from = 'a.pth'")
    file = read_with_lineage(SETUP, str(own))[1]
    assert file.own == dict(load_from="a.pth") and not file.is_stock
    assert file.recipe("model").name == "retinanet_r50_fpn_1x_coco.py"


@pytest.mark.parametrize("name", ["yolox", "faster_rcnn"])
def test_a_config_that_is_read_as_text_has_the_values_of_one_that_is_run(name):
    run, read = (
        read_with_lineage(SETUP, str(STOCK / FILES[name]))[1],
        parse_lineage(str(STOCK / FILES[name])),
    )
    assert [file.path for file in read.files()] == [file.path for file in run.files()]
    assert {"model", SETUP.dialect.optimizer_key, "custom_hooks"} & set(run.merged) <= set(
        read.merged
    )
    assert all(
        same(value, run.merged[key]) for key, value in read.merged.items() if is_known(value)
    )


def test_what_only_code_can_tell_is_left_out_of_a_config_that_is_read_as_text(tmp_path):
    (tmp_path / "base.py").write_text("a = dict(x=1, y=2)\nb = [1]\nc = 3\nd = dict(z=1)")
    text = "_base_ = 'base.py'\na = dict(y=_base_.c * 2)\nb = [2]\nb.append(3)\nc = len(b)\n"
    (tmp_path / "own.py").write_text(text + "d = dict(_delete_=True, **{{_base_.a}})")
    merged = parse_lineage(str(tmp_path / "own.py")).merged
    assert merged == dict(a=dict(x=1, y=6), d=dict(x=1, y=2))
    assert parse_lineage(str(tmp_path / "gone.py")).merged == {}
