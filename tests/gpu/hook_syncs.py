"""Count how often the hook's own lines wait for the GPU, from the second iteration on."""

import torch
from mmengine.hooks import Hook

from tests.conftest import ROOT
from tests.gpu.syncs import sync_warnings
from tests.support.common import GUARD

# The checks of the set-up read the device when they conclude, which a short run would count.
STEADY = dict(GUARD, checked_iterations=1, check_first=False)


class WatchSyncs(Hook):
    priority = "HIGHEST"

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        torch.cuda.set_sync_debug_mode("warn" if runner.iter else "default")


def count_syncs(run):
    with sync_warnings() as syncs:
        run.train()
    return len([warning for warning in syncs if warning.filename.startswith(str(ROOT / "mmguard"))])
