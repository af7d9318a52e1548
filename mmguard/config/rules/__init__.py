"""Rules that need nothing but a config. ``check``, the hook and ``explain`` all use them."""

from __future__ import annotations

from contextlib import suppress
from typing import Iterator

from mmguard.config.dialects import Config, dialect_of
from mmguard.config.rules import hooks, inheritance, learning_rate, model, run_plan, voxels
from mmguard.config.rules.base import RULES, Settings
from mmguard.findings import Finding

__all__ = [
    "RULES",
    "Settings",
    "check_config",
    "hooks",
    "inheritance",
    "learning_rate",
    "model",
    "run_plan",
    "voxels",
]


def check_config(
    config: Config, gpus: int | None = None, has_weights: bool = False
) -> Iterator[Finding]:
    """Apply every rule to a config from a log, which may be incomplete or have unknown values."""
    dialect = dialect_of(config)
    has_weights = has_weights or any(config.get(key) for key in dialect.weight_keys)
    settings = Settings(config, dialect, has_weights=has_weights, gpus=gpus)
    for function in RULES:
        with suppress(ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            yield from function(settings)
