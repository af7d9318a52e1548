"""The text that users read. After a change of wording, run this with UPDATE_SNAPSHOTS=1."""

import os
import re
from pathlib import Path

import pytest

from tests.check.helpers import only_3x
from tests.support.projects import coco_set


def healthy(project):
    return []


def healthy_verbose(project):
    return ["-v", "--quick"]


def mistakes(project):
    project.set_all("num_classes", 2)
    project.optimizer["lr"] = 2
    project.boxes[0]["bbox"][2] = 0
    project.image(5).unlink()
    return []


def fix(project):
    project.set_all("num_classes", 2)
    project.boxes[0]["bbox"][2] = 0
    project.boxes[9]["id"] = 2
    return ["--fix", "fixed", "--quick"]


@only_3x
@pytest.mark.parametrize("case", [healthy, healthy_verbose, mistakes, fix])
def test_the_text(project, monkeypatch, case):
    monkeypatch.chdir(project.root)
    project.use(coco_set("coco.json", "JPEGImages"))
    project.config.update(train_cfg=dict(by_epoch=True, max_epochs=1), val_cfg={})
    project.ignore = []
    text = project.run(*case(project))[1].replace(f"{project.root}{os.sep}", "")
    text = re.sub(r"config_[0-9a-f]{8}", "config", text)
    snapshot = Path(__file__).with_name("snapshots") / f"{case.__name__}.txt"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        snapshot.write_text(text)
    assert text == snapshot.read_text()
