"""Tell NaN that marks missing pixels, and that the model fills in, from NaN that would reach it."""

from __future__ import annotations

import copy
import re
from typing import Any, Sequence

import torch

from mmguard.diagnosis import nonfinite
from mmguard.diagnosis.adapter import ModelAdapter
from mmguard.diagnosis.graph import floats
from mmguard.diagnosis.isolation import sandbox
from mmguard.findings import Code, Finding

# Layers of libraries, which fill nothing in. A layer of the user's own may.
_LIBRARY = re.compile(r"torch\.nn\.|\w+\.(cnn\.bricks|ops)\.")


class _Reached(BaseException):
    """Leaves the model at the layer that NaN reaches, past any ``except Exception`` in it."""


def has_nonfinite_pixels(findings: Sequence[Finding], adapter: ModelAdapter, batch: Any) -> bool:
    """Point clouds get no trial, as a NaN coordinate can crash a sparse convolution's process."""
    is_found = any(finding.code is Code.INPUT_NONFINITE for finding in findings)
    return is_found and not any(sample.clouds for sample in adapter.list_samples(batch))


def fills_missing_values(adapter: ModelAdapter, batch: Any) -> bool:
    """Run the model, and see whether NaN arrives at a layer with weights.

    The first layer alone does not tell, as a model may take a batch in several passes.
    """

    def stop(module: torch.nn.Module, inputs: Any) -> None:
        if nonfinite.nonfinite_names(("", tensor) for tensor in floats(inputs[:1])):
            raise _Reached

    try:
        with sandbox(adapter, None) as twin, twin.autocast(), torch.no_grad():
            for module in twin.model.modules():
                if _LIBRARY.match(type(module).__module__) and module._parameters:
                    module.register_forward_pre_hook(stop)
            return bool(twin.losses(copy.deepcopy(batch))[0].isfinite().all())
    except (_Reached, Exception):  # such as the model's own check
        return False


def without_filled_inputs(
    findings: Sequence[Finding], adapter: ModelAdapter, batch: Any
) -> Sequence[Finding]:
    if has_nonfinite_pixels(findings, adapter, batch) and fills_missing_values(adapter, batch):
        return [finding for finding in findings if finding.code is not Code.INPUT_NONFINITE]
    return findings
