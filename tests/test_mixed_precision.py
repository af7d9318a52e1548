"""With a real GradScaler: on a GPU, or on the CPU from torch 2.3 on (`make test-new`)."""

import pytest
import torch
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS

from tests.support import faults
from tests.support.runs import ADAMW, GUARD, At, differences, voc

CUDA = torch.cuda.is_available()
pytestmark = pytest.mark.skipif(
    not (CUDA or hasattr(torch.amp, "GradScaler")), reason="needs CUDA or torch 2.3: make test-new"
)


@OPTIM_WRAPPERS.register_module()
class CpuAmpOptimWrapper(AmpOptimWrapper):
    """The stock wrapper's backward and step. Only its constructor and autocast insist on a GPU."""

    def __init__(self, loss_scale, dtype, **settings):
        OptimWrapper.__init__(self, **settings)
        self.loss_scaler = torch.amp.GradScaler("cpu", **loss_scale)
        self._scale_update_param, self.cast_dtype = None, getattr(torch, dtype)

    def optim_context(self, model):
        return torch.autocast("cpu", dtype=self.cast_dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("window", [1, 2])
def test_overflows_are_the_scalers_and_a_nan_loss_is_kept_from_it(
    dtype, window, run, clean, monkeypatch
):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    wrapper = dict(type="AmpOptimWrapper" if CUDA else "CpuAmpOptimWrapper", dtype=dtype)
    wrapper.update(loss_scale=dict(init_scale=2.0**16), clip_grad=dict(max_norm=35))
    settings = dict(wrapper=dict(wrapper, accumulative_counts=window), optimizer=ADAMW, epochs=4)
    reference = run(voc(clean, indices=8), [], **settings).train()
    assert reference.runner.optim_wrapper.optimizer.state  # so it did step

    healthy = run(voc(clean, indices=8), **settings).train()
    assert differences(healthy, reference) == [] and healthy.logged() == []
    scale = reference.runner.optim_wrapper.loss_scaler.get_scale()
    overflows = healthy.runner.message_hub.log_scalars.get("train/guard/overflows")
    assert (overflows is not None) == (dtype == "float16")
    assert scale == 2.0 ** (16 - (overflows.current() if overflows else 0))

    hooks = [At([5, 10, 15, 20], faults.nan_activations)]
    assert run(voc(clean, indices=10), hooks, **settings).train().poisoned
    guarded = run(voc(clean, indices=10), [*hooks, GUARD], **settings).train()
    assert differences(guarded, reference) == []
    assert guarded.runner.optim_wrapper.loss_scaler.get_scale() == scale
