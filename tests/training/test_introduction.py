"""The log's first line says what is off."""

import logging

import pytest
import torch

from mmguard.old_torch.before_1_13 import HAS_MODES
from tests.support.loops import Loop, batches

pytestmark = pytest.mark.core


@pytest.fixture
def first_line(tmp_path, caplog):
    def train(**options):
        with caplog.at_level(logging.INFO, "mmguard"):
            return Loop(tmp_path, **options).guarded(batches(1)).logged(logging.INFO)[0]

    return train


def test_by_default_only_what_this_torch_lacks(first_line):
    start, _, off = first_line().partition(". Off in this run: ")
    lacks = "naming a NaN's operation (needs torch 1.13; its module and line are named)."
    assert start.startswith("mmguard is on; ") and off == ("" if HAS_MODES else lacks)


def test_what_the_options_switch_off(first_line):
    assert first_line(checked_iterations=0, diagnose=False, max_incident_gb=0).endswith(
        "Off in this run: the operation checker (checked_iterations=0); the diagnosis "
        "(diagnose=False); incidents (max_incident_gb=0)."
    )


def test_skipping_outside_ddp(first_line, monkeypatch):
    reason = "it is under another wrapper"
    where = "mmguard.integrations.pytorch.integration._unsupported_reason"
    monkeypatch.setattr(where, lambda model: reason)
    assert f"skipping and rollback ({reason}); the diagnosis (" in first_line(rollback=True)


@pytest.mark.skipif(not hasattr(torch, "compile"), reason="needs torch 2.0")
def test_the_checker_in_compiled_code(first_line):
    model = torch.nn.Sequential(torch.compile(torch.nn.Linear(1, 1), backend="eager"))
    line = first_line(model=model, loss=lambda model, batch: model[0].weight.sum())
    assert "Off in this run: the operation checker within compiled code." in line
