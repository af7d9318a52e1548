"""One of two gloo ranks: ``torchrun ... -m tests.support.rank FOLDER DATA FAULT``."""

import sys
from pathlib import Path

import torch
from mmengine.model import MMDistributedDataParallel
from mmengine.runner import Runner

from tests.support import faults
from tests.support.runs import GUARD, At, Run, voc


class CpuRunner(Runner):
    def wrap_model(self, model_wrapper_cfg, model):
        """Stock MMEngine passes a GPU index, even on a CPU."""
        return MMDistributedDataParallel(module=model, broadcast_buffers=False)


if __name__ == "__main__":
    folder, data, fault = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    hooks = [At(2, getattr(faults, fault))] if rank == 1 and fault != "none" else []
    settings = dict(model="tood", runner_type=CpuRunner, launcher="pytorch", checkpoint={})
    run = Run(folder, voc(data), [*hooks, GUARD], **settings).train()
    torch.save(dict(run.runner.model.named_parameters()), folder / f"weights{rank}.pth")
