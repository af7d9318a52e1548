"""Without --trust, a replay runs none of the code that an incident names."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from mmguard.cli import main
from tests.support.common import V2
from tests.support.records import load

pytestmark = pytest.mark.mmdet2
RELEASED = Path(__file__).parents[1] / "released"


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def incident(tmp_path, monkeypatch):
    """With a module beside it that leaves the folder "ran" when it is imported."""
    shutil.unpack_archive(RELEASED / f"0.1.0-mmdet{2 if V2 else 3}.tar.xz", tmp_path)
    (tmp_path / "my_models.py").write_text("import os\nos.mkdir('ran')\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    yield next(tmp_path.glob("run/mmguard/incident_*buffer-nonfinite"))
    sys.modules.pop("my_models", None)


def replay(incident, *arguments):
    return main(["replay", str(incident), *arguments])


def edit_summary(incident, **changes):
    path = incident / "incident.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def edit_config(incident, **changes):
    stored = load(incident / "model.pt")
    if V2:
        stored["config"] += "".join(f"\n{key} = {value!r}" for key, value in changes.items())
    else:
        stored["config"].update(changes)
    torch.save(stored, incident / "model.pt")


@pytest.mark.parametrize("file", ["batch.pt", "model.pt", "weights.pt"])
def test_a_pickle_that_names_a_function(file, incident, capsys):
    torch.save({**load(incident / file), "note": MakesFolder("ran")}, incident / file)
    assert replay(incident) == 2 and not os.path.exists("ran")
    assert f"{file}: {os.name}.mkdir" in capsys.readouterr().err
    if file == "weights.pt":
        assert replay(incident, "--trust") == 1 and os.path.exists("ran")


def test_a_module_of_the_users_is_listed_and_imported_only_with_trust(incident, capsys):
    edit_summary(incident, imports=["torch.nn.modules.conv", "my_models"])
    assert replay(incident) == 2 and not os.path.exists("ran")
    listed = capsys.readouterr().err
    assert "my_models" in listed and "--trust" in listed and "modules.conv" not in listed
    assert replay(incident, "--trust") == 1 and os.path.exists("ran")


@pytest.mark.parametrize(
    "changes",
    [
        dict(custom_imports=dict(imports=["my_models"])),
        dict(custom_imports=dict(imports="my_models")),
        dict(default_scope="my_models"),
        dict(model=dict(type="my_models")),
        dict(model=dict(type="my_models.Detector")),
        dict(model=dict(type="RetinaNet", _scope_="my_models")),
        dict(model=dict(type="KnowledgeDistillation", teacher_config="my_models.py")),
        dict(model=dict(type="GLIP", language_model=dict(name="my_models"))),
        dict(model=dict(type="RetinaNet", test_cfg=dict(nms=dict(type="print('my_models')")))),
    ],
)
def test_a_config_that_names_something_to_run(changes, incident, capsys):
    edit_config(incident, **changes)
    assert replay(incident) == 2 and not os.path.exists("ran")
    listed = capsys.readouterr().err.splitlines()[-1]
    assert "model.pt: " in listed and "my_models" in listed


@pytest.mark.skipif(not V2, reason="only 2.x records its config as text")
def test_the_text_of_a_config_is_never_run(incident):
    stored = load(incident / "model.pt")
    torch.save({**stored, "config": f"import my_models\n{stored['config']}"}, incident / "model.pt")
    assert replay(incident, "--trust") == 1 and not os.path.exists("ran")


def test_of_a_checkpoint_that_it_names_only_the_tensors_are_read(incident, capsys):
    torch.save({**load(incident / "weights.pt"), "meta": MakesFolder("ran")}, "other.pth")
    (incident / "weights.pt").unlink()
    edit_summary(incident, checkpoint="other.pth")
    assert replay(incident) == 1 and not os.path.exists("ran")
    assert "The weights are from other.pth." in capsys.readouterr().out
