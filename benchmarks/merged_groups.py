"""An optimizer's step with MergedGroupsConstructor, beside the default constructor, on a CPU.

The model and its optimizer are those of the stock config. "Without arithmetic" has one number
in place of each parameter, which leaves the host's own work. A figure is a median of CPU times.
"""

from __future__ import annotations

import statistics

import torch
from mmdet.registry import MODELS
from mmengine.config import ConfigDict
from mmengine.logging import MMLogger
from mmengine.optim import build_optim_wrapper
from mmengine.registry import init_default_scope

from benchmarks.timing import keep_freed_memory, paired_times, ratios, summary
from mmguard.integrations.mmengine.merged_groups import idle_optimizer
from tests.support.detectors import stock


def compare(title: str, default: torch.optim.Optimizer, merged: torch.optim.Optimizer) -> None:
    times = paired_times(dict(default=default.step, merged=merged.step), 21, "cpu")
    groups = f"{len(default.param_groups)} and {len(merged.param_groups)} groups"
    before, after = (1000 * statistics.median(each) for each in times.values())
    ratio = summary(ratios(times["merged"], times["default"]), 2)
    print(f"{title}, {groups}: {before:.1f} ms and {after:.1f} ms, {ratio}")


def main() -> None:
    torch.set_num_threads(1)
    keep_freed_memory()
    init_default_scope("mmdet")
    MMLogger.get_instance("quiet", log_level="ERROR")
    config = ConfigDict(stock("rtmdet/rtmdet_tiny_8xb32-300e_coco.py"))
    model, settings = MODELS.build(config.model), config.optim_wrapper
    for value in model.parameters():
        value.grad = torch.randn_like(value)
    both = settings, dict(settings, constructor="MergedGroupsConstructor")
    compare("RTMDet-tiny", *(build_optim_wrapper(model, each).optimizer for each in both))
    idle = (idle_optimizer(model, settings, merges) for merges in (False, True))
    compare("Without arithmetic", *idle)


if __name__ == "__main__":
    main()
