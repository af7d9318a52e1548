"""``mmguard.check`` as it is called from a notebook."""

import logging
import os
import random
import sys

import numpy as np
import pytest
import torch

import mmguard
from tests.check.helpers import only_3x
from tests.support.projects import SETUP


def test_it_returns_the_findings_and_prints_as_the_command_does(project):
    project.set_all("num_classes", 2)
    file = project.save()
    project.save = lambda: file
    result = mmguard.check(file, quick=True, ignore=["val-is-train"])
    (found,) = result.findings
    assert found.code == "num-classes" and not result.passed and found.is_tested
    assert found.config_fixes[0].changes == {"model.bbox_head.num_classes": 3}
    assert project.run("--quick") == (1, f"{result}\n") and repr(result) == str(result)


def test_a_config_that_is_already_loaded_is_checked_and_not_changed(project):
    config = SETUP.read_config(str(project.save()))
    config.model.bbox_head.num_classes = 2
    assert not mmguard.check(config, quick=True).passed
    assert mmguard.check(config, quick=True, cfg_options="model.bbox_head.num_classes=3").passed
    assert mmguard.check(config, quick=True, cfg_options={"model.bbox_head.num_classes": 3}).passed
    assert config.model.bbox_head.num_classes == 2


def process_state():
    root = logging.getLogger()
    logs = root.level, list(root.handlers), logging.Logger.handle, sys.stdout
    draws = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return dict(os.environ), list(sys.path), os.getcwd(), logs, draws


@pytest.mark.parametrize("ending", ["", "1 / 0"], ids=["passes", "raises"])
def test_it_leaves_the_process_as_it_was(project, monkeypatch, ending):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    file = project.save()
    meddling = "__import__('os').environ['OF_THE_CONFIG'] = '1'\n"
    meddling += "__import__('logging').getLogger().setLevel(5)\n"
    file.write_text(f"{file.read_text()}{meddling}{ending}")
    before = process_state()
    if ending:
        with pytest.raises(mmguard.GuardError, match="ZeroDivisionError"):
            mmguard.check(file)
    else:
        assert mmguard.check(file).passed
    assert process_state() == before


@only_3x
def test_the_scope_and_the_visualizer_of_the_notebook_stay_current(project):
    from mmengine.registry import DefaultScope
    from mmengine.visualization import Visualizer

    visualizer = Visualizer.get_instance(f"of {project.root}")
    with DefaultScope.overwrite_default_scope("mmengine"):
        assert mmguard.check(project.save()).passed
        assert DefaultScope.get_current_instance().scope_name == "mmengine"
    assert Visualizer.get_current_instance() is visualizer
