"""Real releases that are too old for something: one line for who asks, and nothing for others."""

import json

import pytest

from tests.support.common import GUARD, At
from tests.support.faults import nan_gradient
from tests.support.releases import OLDEST, path_with

pytestmark = [
    pytest.mark.oldest,
    pytest.mark.skipif(not OLDEST, reason="needs the old releases of `make test-old`"),
]
TOO_OLD = pytest.mark.parametrize("version", ["0.4.4", "1.1.6"])

MAKE_HOOK = """
import sys, mmcv.runner
assert 'mmguard' in sys.modules  # by its start-up file
print('imported', file=sys.stderr)
import mmguard
from mmcv.runner.hooks import HOOKS
from_config = lambda: mmcv.build_from_cfg(dict(type='NanGuardHook'), HOOKS)
for make in (mmguard.NanGuardHook, from_config):
    try:
        make()
    except mmguard.GuardError as error:
        print(error)
"""

TRAIN = """
import json, logging, sys, torch, mmcv, mmcv.runner, mmguard

class Model(torch.nn.Linear):
    def train_step(self, batch, optimizer):
        return dict(loss=self(batch).sum())

model, batches = Model(1, 1), torch.tensor([[1.0], [float('nan')], [2.0]])
optimizer = torch.optim.SGD(model.parameters(), 0.1)
runner = mmcv.runner.EpochBasedRunner(
    model, None, optimizer, sys.argv[1], logging.getLogger(), max_epochs=1
)
runner.register_training_hooks(dict(policy='fixed'), {}, dict(interval=1))
runner.register_hook(mmguard.NanGuardHook())
before = model.weight.item()
runner.run([torch.utils.data.DataLoader(batches)], [('train', 1)])
print(json.dumps([mmcv.__version__, before - model.weight.item()]))
"""

SAFE_OPS = """
import torch
from mmdet.core.bbox.iou_calculators import build_iou_calculator as calculator
from mmdet.models import build_loss
a, b = torch.tensor([[0.0, 0, 4, 4]]), torch.tensor([[1.0, 1, 6, 5]])
logits, label = torch.tensor([[0.3, -1]]), torch.tensor([1])
cases = {name: (build_loss, a, b) for name in ('IoULoss', 'GIoULoss', 'DIoULoss')}
cases.update(BboxOverlaps2D=(calculator, a, b))
cases.update(QualityFocalLoss=(build_loss, logits, (label, torch.tensor([0.5]))))
for name, (build, *inputs) in cases.items():
    ours, theirs = (build(dict(type=kind))(*inputs) for kind in ('Safe' + name, name))
    print(torch.allclose(ours, theirs, 1e-4))
"""


def needs_mmcv(what, version):
    return f"{what} needs mmcv 1.3.1 or later, and this is mmcv {version}.\n"


@TOO_OLD
def test_only_who_makes_the_hook_hears_of_it(installed, version):
    result = installed.python("-c", MAKE_HOOK, PYTHONPATH=path_with(f"mmcv-{version}"))
    assert result.stdout.endswith(2 * needs_mmcv("NanGuardHook", version))
    assert result.stderr.endswith("imported\n") and "mmguard" not in result.stderr


def test_the_commands(installed, run, tmp_path):
    guarded = run([At(1, nan_gradient), GUARD], images=range(2), with_config=True).train()
    config, log = tmp_path / "config.py", tmp_path / "log.txt"
    config.write_text("model = dict(type='RetinaNet')\n")
    log.write_text("RuntimeError: CUDA error: device-side assert triggered\n")

    def mmguard(*arguments):
        path = path_with("mmcv-0.4.4")
        return installed.call("mmguard", *arguments, check=False, PYTHONPATH=path)

    for command, argument in [("check", config), ("replay", guarded.incidents[0])]:
        result = mmguard(command, argument)
        assert result.returncode == 2
        assert result.stderr == "mmguard: " + needs_mmcv(f"a {command}", "0.4.4")
    result = mmguard("explain", log)
    assert "device-side assert" in result.stdout and not result.stderr


def test_the_hook_skips_a_batch_on_the_least_mmcv(installed, tmp_path):
    result = installed.python("-c", TRAIN, tmp_path, PYTHONPATH=path_with("mmcv-1.3.1"))
    assert json.loads(result.stdout.splitlines()[-1]) == ["1.3.1", pytest.approx(0.1 * (1 + 2))]
    assert "iteration 2: skipped" in result.stderr and "internal" not in result.stderr


def test_the_safe_ops_do_not_need_the_hooks_mmcv(installed):
    result = installed.python("-c", SAFE_OPS, PYTHONPATH=path_with("mmcv-1.1.6", "mmdet-2.7.0"))
    assert result.stdout.endswith("True\n" * 5) and "mmguard" not in result.stderr


def test_the_safe_ops_in_a_fork_of_mmdetection_1(installed, tmp_path):
    """PyPI has no such release, so this is the outline of one."""
    models = tmp_path / "mmdet/models"
    models.mkdir(parents=True)
    (models.parent / "__init__.py").write_text("__version__ = '1.0rc1+a1b2c3'")
    (models / "__init__.py").write_text("from .builder import LOSSES")
    (models / "builder.py").write_text("import mmcv; LOSSES = mmcv.Registry('loss')")
    code = "import mmcv, mmdet.models as m; mmcv.build_from_cfg(dict(type='SafeIoULoss'), m.LOSSES)"
    path = f"{tmp_path}:{path_with('mmcv-0.4.4')}"
    result = installed.python("-c", code, check=False, PYTHONPATH=path)
    line = "SafeIoULoss needs mmdet 2.3.0 or later, and this is mmdet 1.0rc1+a1b2c3.\n"
    assert result.stderr.endswith(f"GuardError: {line}") and "register" not in result.stderr
