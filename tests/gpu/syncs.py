"""Count how often mmguard's own lines wait for the GPU, from the second iteration on."""

import warnings

import torch
from mmengine.hooks import Hook

from tests.conftest import ROOT


class WatchSyncs(Hook):
    priority = "HIGHEST"

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        torch.cuda.set_sync_debug_mode("warn" if runner.iter else "default")


def count_syncs(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            run.train()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    ours = [w for w in caught if w.filename.startswith(str(ROOT / "mmguard"))]
    return len([w for w in ours if "synchroniz" in str(w.message)])
