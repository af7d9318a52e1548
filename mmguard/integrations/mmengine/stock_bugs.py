"""Bugs of MMDetection itself that end a healthy run, and that no config can avoid."""

from __future__ import annotations

import torch


def fix_ssd_heads(model: torch.nn.Module) -> list[str]:
    """Let mmdet 3.3.0's SSDHead predict, and name the heads that needed it.

    Prediction looks at ``loss_cls``, which that head never sets, so the first validation crashes.
    """
    fixed = []
    for name, module in model.named_modules():
        is_ssd = any(base.__name__ == "SSDHead" for base in type(module).__mro__)
        if is_ssd and not hasattr(module, "loss_cls"):
            vars(module)["loss_cls"] = None
            fixed.append(name)
    return fixed
