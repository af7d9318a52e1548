"""Read the config that an incident holds, without running it."""

from __future__ import annotations

from typing import Any, Mapping

from mmguard.config.read import parse_config

_USED = ("model", "data_preprocessor", "train_cfg", "test_cfg", "default_scope")


def recorded_settings(config: str | Mapping[str, Any]) -> dict[str, Any]:
    """Return what builds the model, with ``custom_imports`` as a list of modules.

    On 2.x the config is the text of a Python file. What is code in it comes back as ``ABSENT``.
    """
    stored = parse_config(config) if isinstance(config, str) else config
    imports = (stored.get("custom_imports") or {}).get("imports") or []
    settings = {key: stored[key] for key in _USED if key in stored}
    return {**settings, "custom_imports": [imports] if isinstance(imports, str) else list(imports)}
