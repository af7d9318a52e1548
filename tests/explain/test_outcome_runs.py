"""The result of a finished run, as the real metrics log it."""

import shlex

import pytest

pytest.importorskip("mmdet")

import mmguard
from tests.explain.test_work_dir_runs import TOOLS, Job
from tests.support.common import V2
from tests.support.projects import coco_set

pytestmark = [pytest.mark.mmdet2, pytest.mark.usefixtures("coco"), pytest.mark.slow]

# The model finds the discs, and in its first validation the squares too.
ORACLE = """
import numpy as np
from tests.support.common import V2
from tests.support.recipes import Oracle
from xml.etree import ElementTree

if V2:
    from mmcv.runner import HOOKS
else:
    from mmengine.registry import HOOKS


@HOOKS.register_module()
class Forgetful(Oracle):
    def __init__(self):
        super().__init__(self.find)

    def before_train_epoch(self, runner):
        self.names = ["disc"] if runner.epoch > 1 else ["disc", "square"]

    def find(self, file):
        tree = ElementTree.parse(file.replace("JPEGImages", "Annotations")[:-3] + "xml")
        found = [one for one in tree.iter("object") if one.findtext("name") in self.names]
        boxes = [[float(corner.text) - 1 for corner in one.find("bndbox")] for one in found]
        labels = [self.names.index(one.findtext("name")) for one in found]
        return np.array(boxes, np.float32).reshape(-1, 4), np.array(labels, int)
"""


@pytest.mark.parametrize("metric", ["VOC", "COCO"])
def test_the_best_checkpoint_and_the_classes_at_0(tmp_path, clean, metric):
    job = Job(tmp_path, clean, [dict(type="Forgetful")], name="my work")
    recipe, script = job.recipe, tmp_path / "train.py"
    if metric == "COCO":
        recipe.metric = "bbox"
        recipe.use(coco_set(recipe.file, recipe.images))
        recipe.config.pop("evaluation", None)
        recipe.own += "\nevaluation = dict(interval=2, " if V2 else "\nval_evaluator = dict("
        recipe.own += "classwise=True)"
    script.write_text(f"{ORACLE}\nexec(open({str(TOOLS / 'train.py')!r}).read())")
    assert job.run(script, recipe.save(), "--work-dir", job.folder) == 0, job.console.read_text()
    for path in next(job.folder.rglob("*.log")), job.folder:
        result = mmguard.explain(path)
        found = result.dump()["result"]
        assert found["classes"] == dict(disc=1, square=0, triangle=0)
        assert found["best"] == dict(map=pytest.approx(2 / 3, 0.01), epoch=2, step=12, exists=True)
        assert found["best_checkpoint"]["path"] == str(job.folder / "epoch_2.pth")
        assert "the AP of 'square' and 'triangle' is 0" in result.summary
        assert shlex.split(found["audit"]) == ["mmguard", "audit", str(job.folder)]
    assert mmguard.explain(job.console).dump()["result"]["classes"] == found["classes"]
