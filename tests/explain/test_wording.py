"""The wording of whole answers. The other tests assert on codes, facts and fixes."""

import os

import pytest

import mmguard
from tests.explain.logs import answer, header, losses, traceback
from tests.explain.test_work_dir import FIRST, NAN, save, write_findings, write_log

HEALTHY_LOG = """\
Found nothing wrong in 2 loss lines, up to epoch 1, iteration 100.

If the run crashed, give its console output. A runner logs no traceback."""

CRASH = """\
Found 1 problem.

Line 45: a label is outside the range of the head's classes.
  IndexError: Target 4 is out of bounds.
  It happened after epoch 1, iteration 50.
  At /home/ana/det/heads/my_head.py:88, in loss_single:
      pos = (labels >= 0).nonzero()
  Likely causes, in order:
  1. num_classes is too small for the labels.
     Seen: The config has num_classes=3 and 5 class names: it needs 5.
     Next: Set every num_classes to the number of classes. In MMDetection 1.x, add 1 for the
           background.
  2. The data has labels outside its class list. They may start at 1, be raw category ids, or be 255
     in a mask.
     Next: Print the smallest and largest label that the dataloader gives. Labels must run from 0 to
           num_classes - 1.
  3. The dataset does not get your class list, so it uses its default names.
     Next: Give the list to the train, val and test datasets: metainfo=dict(classes=...) in
           MMDetection 3.x, or classes=... in 2.x.
  To look for the cause, run this in the folder that you train from. CONFIG is your config, or its
    copy from line 14 of the log:
      mmguard check CONFIG
  Inside `with mmguard.checked_ops():`, the failing operation reports its value and line."""

HEALTHY_FOLDER = """\
The run finished its 3 epochs. The last mAP is 0.3.

Result
  The best mAP is 0.3, after epoch 3. That is the last validation.
  The log has no AP for each class. To get it, use classwise=True in val_evaluator.
  To see where the mAP is lost, and which labels may be wrong, give `mmguard audit` the run's config
    and a checkpoint.

Last good checkpoint
  run/epoch_3.pth (epoch 3, iteration 1000)"""

STATISTICS = """\
Statistics
  The loss went from 2.02 to 1.01.
  The last coco/bbox_mAP is 0.3.
  The log shows MMEngine 0.8.4, torch 2.0.1; RetinaNet, num_classes 3, batch size 2, learning rate
    0.002."""

DIVERGED_FOLDER = """\
The run did not finish. Its log ends after epoch 2, iteration 1000 (of 3 epochs). Its loss is NaN or
infinite from epoch 2, iteration 50.

Why
  20240101_100000.log, line 58: the loss is NaN or infinite.
    At epoch 2, iteration 50 (line 58), loss_cls is nan and loss_bbox is nan. It never recovers.
    The last mAP is 0.3.
    Most likely cause: Training diverged: the learning rate is too high, or the warmup is too short.
      Scale the learning rate to your batch size, or halve it. A longer warmup and gradient clipping
      also help.
  -v shows other possible causes.
  No Python error was logged. The job was probably killed (time limit or out of memory), or it
    crashed in compiled code.
  To look for the cause, run this in the folder that you train from. CONFIG is your config, or its
    copy from line 14 of the log:
      mmguard check CONFIG

Dropped and skipped
  mmguard skipped 2 batches, at least.
  input-nonfinite: 2 times, in 1a.jpg and 2a.jpg

Last good checkpoint
  run/epoch_1.pth (epoch 1, iteration 1000)
  epoch_2.pth is from after the loss became NaN or infinite.

To go on
  Resume from epoch_1.pth with the hook's rollback, which skips bad batches and undoes a divergence.
    The folder no longer has this run's config, so replace CONFIG with yours.
  Save as run/go_on.py:
_base_ = 'CONFIG'
custom_hooks = [dict(type='NanGuardHook', rollback=True)]
  Run, in the folder that you train from:
      MMGUARD=1 python tools/train.py run/go_on.py --work-dir run --resume run/epoch_1.pth"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A work folder within a checkout of MMDetection."""
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/train.py").touch()
    monkeypatch.chdir(tmp_path)
    return tmp_path / "run"


def test_healthy_log():
    assert str(answer(header(3) + losses([2.0, 1.9], 3))) == HEALTHY_LOG


def test_crash():
    log = (
        header(3, classes=5)
        + losses([2.0], 3)
        + traceback("IndexError: Target 4 is out of bounds.")
    )
    assert str(answer(log)) == CRASH


def test_healthy_folder_has_its_statistics_only_on_request(folder):
    write_log(folder, FIRST, [2, 1.5, 1])
    save(folder / "epoch_3.pth")
    result = mmguard.explain("run")
    assert str(result) == HEALTHY_FOLDER
    assert result.text(verbose=True).endswith(STATISTICS)


def test_folder_of_a_run_that_diverged(folder):
    os.utime(write_log(folder, FIRST, [1, NAN]), (0, 0))
    write_findings(folder, 2)
    for epoch in (1, 2):
        save(folder / f"epoch_{epoch}.pth")
    assert str(mmguard.explain("run")).replace(str(folder), "run") == DIVERGED_FOLDER
