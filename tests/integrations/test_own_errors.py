"""An error in any part of the hook costs one warning, on both generations."""

import pytest

from mmguard.demo.drawn import CLASSES
from mmguard.training.transaction import StepTransaction
from tests.support import faults
from tests.support.common import GUARD, V2, At
from tests.support.detectors import tiny_ssd
from tests.support.generations import make_run
from tests.support.ranks import launch
from tests.support.records import differences
from tests.support.sabotage import raising, sweep

pytestmark = pytest.mark.mmdet2
SHARES = 4
HOOKS = "mmdet.hook:Guard", "mmcv1.hook:NanGuard"
EXEMPT = (
    "options:",
    # On 2.x the hook is made within the run.
    "patches:Patches.__init__",
    *(f"integrations.{name}Hook._" + part for name in HOOKS for part in ("_init__", "reset")),
    # These set the boundary up.
    "integrations.mmdet.hook:GuardHook._open",
    *(f"integrations.{name}.hook:NanGuardHook.before_run" for name in ("mmengine", "mmcv1")),
    "integrations.mmengine.hook:NanGuardHook.before_train ",
    # These only hand a healthy batch on, partly in other processes.
    *(f"training.dataloader:{name}" for name in ("_next_data", "_collate", "LoaderWatch.receive")),
    "training.dataloader:TolerantDataset.__get",
    "training.safe_saves:_File.__e",  # the framework's own `with` calls these
    # These end that `with`. If they fail, so has the save, and the old checkpoint stays.
    *(f"training.atomic_files:{name}" for name in ("_flush", "_rename")),
    # These are the same code on both generations, and are swept on 3.x.
    *("data", "config", "check.rules", "report", "rollback", "targets", "findings") * V2,
)


def let_ssd_predict(runner, batch):
    faults.detector(runner).bbox_head.loss_cls = None  # stock MMDetection 3.3 looks for it


def sweep_the_hook(run, **choice):
    def make(hooks=(dict(GUARD, rollback=True, checked_iterations=1),)):
        settings = dict(images=range(4), window=2, save_every=1, validate=CLASSES)
        return run([At(1, let_ssd_predict), *hooks], model=tiny_ssd(), **settings)

    return sweep(make, lambda run: run.train(), make([]).train(), EXEMPT, **choice)


@pytest.mark.slow
def test_each_entry_point_may_raise(run):
    assert sweep_the_hook(run, only_entry_points=True) > 30


@pytest.mark.sweep
@pytest.mark.parametrize("share", range(SHARES))
def test_each_function_may_raise(share, run):
    assert sweep_the_hook(run, only_entry_points=False, share=(share, SHARES)) > 30


def fail_on_rank_1(rank, folder, root, part):
    def sabotage(runner, batch):
        context.__enter__()

    context = raising(getattr(StepTransaction, part))
    stock = make_run(folder / "stock", root, []).train()
    guarded = make_run(folder / "guarded", root, [At(2, sabotage)] * rank + [GUARD]).train()
    warned = [r for r in guarded.records if "mmguard [guard-limited]" in r.getMessage()]
    return differences(guarded, stock), len(warned)


@pytest.mark.slow
@pytest.mark.parametrize("part", ["__init__", "_check_gradients"])
def test_when_one_rank_switches_off_all_train_on(part, tmp_path, clean):
    outcomes = launch(2, tmp_path, fail_on_rank_1, clean, part, patience=60)
    assert [outcome.value for outcome in outcomes] == [([], 1)] * 2
