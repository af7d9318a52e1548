import os
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.support.common import V2
from tests.support.projects import Project

pytestmark = pytest.mark.mmdet2


@pytest.fixture(autouse=True)
def as_a_process_of_its_own(monkeypatch):
    """The command sets these for its process."""
    for name in ("CUDA_VISIBLE_DEVICES", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        monkeypatch.setenv(name, os.environ.get(name, ""))


@pytest.fixture
def project(tmp_path, clean, coco):
    return Project(tmp_path / "my data", clean)


@pytest.fixture(scope="session")
def exports():
    root = Path(os.environ.get("MMGUARD_EXPORTS") or ROOT.parent / "shared/data/exports")
    if not root.is_dir():
        pytest.skip("needs real Roboflow and CVAT exports: set MMGUARD_EXPORTS to their folder")
    return root


@pytest.fixture
def recipe(tmp_path, clean, coco, monkeypatch):
    from tests.support.recipes import Recipe

    # A runner has yapf lay its config out four times, which takes as long as a short run.
    # The OneDL fork imports yapf later, and is left to it.
    configs = "mmcv.utils.config" if V2 else "mmengine.config.config"
    monkeypatch.setattr(f"{configs}.FormatCode", lambda text, **style: (text, False), raising=False)
    return Recipe(tmp_path / "my data", clean)


@pytest.fixture
def all_experiments():
    """A test that uses this runs every experiment, whatever its file says."""


@pytest.fixture(autouse=True)
def only_the_files_experiments(request, monkeypatch):
    """A test file's ``EXPERIMENTS`` names the modules of ``rules/`` whose experiments it needs."""
    topics = getattr(request.module, "EXPERIMENTS", None)
    if topics is not None and "all_experiments" not in request.fixturenames:
        from mmguard.check.runner import Needs, all_checks

        def is_needed(check):
            topic = check.function.__module__.rpartition(".")[2]
            return check.needs is not Needs.SAMPLES or topic in topics

        monkeypatch.setattr(
            "mmguard.check.command.all_checks", lambda: filter(is_needed, all_checks())
        )
