"""``MMGUARD=1`` on an MMCV that is too old for the hook, with its own runner."""

import pytest

from tests.support.releases import path_with

pytestmark = pytest.mark.oldest

# As MMDetection 1.x trains. A label of 3 stands for a third class where the head counts the
# background as one of its three: founding case 2.
SCRIPT = """
import logging, sys, torch
from mmcv import parallel, runner

class Head(torch.nn.Linear):
    def forward(self, features, labels):
        return torch.nn.functional.cross_entropy(super().forward(features), labels)

class Detector(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bbox_head = Head(4, 3)

    def forward(self, features, labels):
        return self.bbox_head(features, labels)

class OnACpu(parallel.MMDataParallel):
    def scatter(self, inputs, kwargs, device_ids):
        return [inputs], [kwargs]

logging.basicConfig(filename="train.log", filemode="w", level=logging.INFO)
torch.manual_seed(0)
model = OnACpu(Detector())
data = [dict(features=torch.randn(2, 4), labels=torch.tensor([0, 2])) for _ in range(15)]
data[1]["labels"][1] = int(sys.argv[1])
step = lambda model, batch, train_mode: dict(loss=model(**batch))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
kind = getattr(runner, "EpochBasedRunner", runner.Runner)
run = kind(model, step, optimizer, ".", logger=logging.getLogger())
run.register_hook(runner.OptimizerHook())
run.run([data], [("train", 1)], 1)
print(model.module.bbox_head.weight.tolist())
"""


@pytest.mark.parametrize("version", ["0.4.4", "1.1.6"])
def test_the_first_batches_run_under_the_checker(installed, version):
    def train(label, switch):
        variables = dict(PYTHONPATH=path_with(f"mmcv-{version}"), MMGUARD=switch)
        result = installed.python("-c", SCRIPT, label, check=False, **variables)
        return result, (installed.folder / "train.log").read_text()

    stock, log = train("3", "0")
    assert "Target 3 is out of bounds" in stock.stderr and "mmguard" not in log
    guarded, log = train("3", "1")
    for text in guarded.stderr, log:
        assert "target 3 went into cross_entropy in bbox_head, which has 3 classes" in text
        assert "Some heads count the background" in text
    (healthy, log), (stock, _) = train("1", "1"), train("1", "0")
    assert healthy.stdout == stock.stdout != ""
    assert log.count("only checks the operations of the model's first 10 batches") == 1
    assert f"NanGuardHook needs mmcv 1.3.1 or later, and this is mmcv {version}." in log
