"""A user's way through the installed package on MMDetection 2.15, each step in a process."""

import json

import pytest

from mmguard.demo.drawn import add_box
from tests.support.detectors import STOCK
from tests.support.recipes import Recipe
from tests.support.records import load, nonfinite, read_findings
from tests.support.releases import OLDEST, ON_A_CPU

pytestmark = [
    pytest.mark.oldest,
    pytest.mark.skipif(not OLDEST, reason="is of the stack of `make test-old`"),
]


@pytest.fixture
def recipe(tmp_path, clean, coco):
    """The stock VOCDataset, which wants a year in its path."""
    recipe = Recipe(tmp_path / "VOC2007", clean)
    recipe.use_voc()
    recipe.train["type"] = recipe.val["type"] = "VOCDataset"
    recipe.config.update(checkpoint_config=dict(interval=1), workflow=[("train", 1)])
    recipe.config.update(log_config=dict(interval=2, hooks=[dict(type="TextLoggerHook")]))
    recipe.config.update(log_level="INFO", load_from=None, resume_from=None)
    recipe.own = "data = dict(workers_per_gpu=0)"
    return recipe


def train(installed, config, work, **settings):
    script = STOCK.parent / "tools/train.py"
    return installed.python(
        *ON_A_CPU, script, config, "--work-dir", work, "--seed", "0", **settings
    )


def test_a_crash_is_explained_and_its_data_repaired(installed, recipe, tmp_path):
    add_box(recipe.root, "train_003", "disc", (40, 30, 40, 30))
    recipe.set_epochs(2)
    config, log, fixed = recipe.save(), tmp_path / "log.txt", tmp_path / "fixed"
    log.write_text(train(installed, config, tmp_path / "stock", check=False).stderr)
    assert "AssertionError: classification scores become infinite or NaN!" in log.read_text()
    assert "mmguard check" in installed.call("mmguard", "explain", log, check=False).stdout

    result = installed.call("mmguard", "check", config, "--fix", fixed, "--json")
    assert json.loads(result.stdout)["fix"]["files"]
    assert "train_003" in (fixed / "changes.jsonl").read_text(), result.stdout
    result = train(installed, fixed / f"{config.stem}_fixed.py", tmp_path / "work")
    assert "mAP: " in result.stderr
    assert nonfinite(load(tmp_path / "work/epoch_2.pth")["state_dict"]) == []


def test_a_guarded_run_is_explained_and_replayed(installed, recipe, tmp_path):
    """SSD's head asserts that its scores are finite, in a statement of two lines."""
    recipe.hooks, recipe.optimizer["lr"], work = [dict(type="NanGuardHook")], 1e9, tmp_path / "work"
    recipe.config["model"]["backbone"]["norm_eval"] = True
    train(installed, recipe.save(), work, check=False)
    findings = read_findings(work / "mmguard/findings.jsonl")
    failure = next(item for item in findings if item.get("code") == "forward-numeric")
    assert failure["action"] == "skip" and "ssd_head.py" in failure["message"]

    result = installed.call("mmguard", "explain", work, check=False)
    assert "forward-numeric" in result.stdout and not result.stderr
    result = installed.call("mmguard", "replay", failure["facts"]["incident"], check=False)
    assert result.returncode == 1 and "The fault is reproduced." in result.stdout, result.stderr
