import json
import uuid
from pathlib import Path

import pytest

from tests.check.conftest import as_a_process_of_its_own
from tests.integrations.mmseg import projects
from tests.support.common import GUARD

pytestmark = pytest.mark.slow
__all__ = ["as_a_process_of_its_own"]


class Project:
    """A config file with its data. ``changes`` are as for ``--cfg-options``."""

    def __init__(self, config, capsys):
        self.config, self.root, self._capsys = config, config.parent, capsys
        self.changes = {}

    def mask(self, number):
        return str(self.root / f"train_masks/{number}.png")

    def edit(self, change, pattern="*_masks/*.png", **saving):
        projects.edit_masks(self.root, change, pattern, **saving)

    def settings(self, **changes):
        from mmengine.config import Config

        config = Config.fromfile(str(self.config))
        config.merge_from_dict({**self.changes, **changes})
        return config

    def run(self, hooks=(GUARD,), **changes):
        from mmengine.runner import Runner

        from tests.support.records import Record
        from tests.support.runs import Run

        run, name = Run.__new__(Run), uuid.uuid4().hex
        Record.__init__(run)
        run.folder = Path(self.root / name)
        config = self.settings(work_dir=str(run.folder), experiment_name=name, **changes)
        config.custom_hooks = list(hooks)
        config.visualizer = dict(type="Visualizer", name=name)
        config.default_hooks = dict(checkpoint=None)
        run.runner = Runner.from_cfg(config)
        run.runner.logger.addHandler(run)
        return run

    def check(self):
        """Return the findings, by their severity and code."""
        from mmguard.cli import main

        self.settings().dump(str(self.root / "checked.py"))
        self._capsys.readouterr()
        main(["check", "--json", str(self.root / "checked.py")])
        output = self._capsys.readouterr().out  # in which an earlier runner's logger may speak
        result = json.loads(output[output.rindex("{", 0, output.index('"format"')) :])
        self.steps = " ".join(result["steps"])
        assert "it raised" not in self.steps
        return {(f["severity"], f["code"]): f for f in result["findings"]}


@pytest.fixture
def quick_runners(monkeypatch):
    """A runner has yapf lay its config out, and asks the compiler for its version."""
    monkeypatch.setattr("mmengine.config.config.FormatCode", lambda text, **style: (text, False))
    monkeypatch.setattr("mmengine.runner.runner.collect_env", dict)


@pytest.fixture
def segmenter(tmp_path, capsys, request):
    pytest.importorskip("mmseg", "1.0.0")
    request.getfixturevalue("quick_runners")
    yield lambda count=3: Project(projects.segmenter(tmp_path, count), capsys)
    _leave_scope()


@pytest.fixture
def classifier(tmp_path, capsys, request):
    pytest.importorskip("mmpretrain")
    request.getfixturevalue("quick_runners")
    yield Project(projects.classifier(tmp_path), capsys)
    _leave_scope()


def _leave_scope():
    from mmengine.registry import init_default_scope

    init_default_scope("mmdet")
