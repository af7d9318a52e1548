"""Register mmguard's names with a framework as soon as that framework is imported.

With ``MMGUARD=1``, also switch the guard on for every run of that framework.

``mmguard.pth`` runs this in every Python process of the environment. It therefore lives outside
the package, and imports only what the interpreter has loaded anyway.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# The module whose import sets off registration, and the adapter that registers.
_ADAPTERS = {
    "mmengine.hooks": "mmguard.integrations.mmengine",
    "mmcv.runner": "mmguard.integrations.mmcv1",
    "mmdet.models": "mmguard.integrations.mmdet.register",
    "mmdet.evaluation": "mmguard.integrations.mmdet.fast_coco",
}
# Likewise for the switch. Each of these has a ``switch_on``.
_SWITCHES = {
    "mmengine.runner": "mmguard.integrations.mmengine.switch",
    "mmcv.runner": "mmguard.integrations.mmcv_switch",
    "detectron2.engine": "mmguard.integrations.detectron2.switch",
}
_TRIGGERS = {**_ADAPTERS, **_SWITCHES}
_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def at_startup() -> None:
    if os.environ.get("MMGUARD_AUTOLOAD", "1").lower() not in _OFF or _switch() in _ON:
        register()


def register() -> None:
    """Register with the frameworks that are loaded now, and with the others when they load."""
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return  # and a framework that is half loaded now will register when it is whole
    sys.meta_path.insert(0, _Finder())
    for trigger in _TRIGGERS:
        if trigger in sys.modules:
            _load_adapter(trigger)


def _load_adapter(trigger: str) -> None:
    try:
        if trigger in _ADAPTERS:
            __import__(_ADAPTERS[trigger])
        if trigger in _SWITCHES and _switch() in _ON:
            __import__(_SWITCHES[trigger])
            sys.modules[_SWITCHES[trigger]].switch_on()
        elif trigger in _SWITCHES and _switch() not in (*_OFF, ""):
            print(f"mmguard is off: MMGUARD is {_switch()!r}; expected 1 or 0.", file=sys.stderr)
    except Exception as error:  # never break a program that may not even use mmguard
        print(f"mmguard could not register with {trigger}: {error!r}", file=sys.stderr)


def _switch() -> str:
    """Windows's ``set MMGUARD=1 && ...`` leaves a space in the value."""
    return os.environ.get("MMGUARD", "").strip().lower()


class _Finder:
    """Lets the other finders find a trigger, and has its loader load the adapter afterwards."""

    def __init__(self) -> None:
        self._searching = False  # another delegating finder may ask this one in turn

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "ModuleSpec | None":
        if name not in _TRIGGERS or self._searching:
            return None
        from importlib.util import find_spec

        self._searching = True
        try:
            spec: Any = None if name in sys.modules else find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)
        return spec


class _Loader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        spec: Any = module.__spec__
        module.__loader__ = spec.loader = self._loader
        self._loader.exec_module(module)
        _load_adapter(module.__name__)
