"""``MMGUARD=1`` on MMEngine: every runner gets the hook."""

from __future__ import annotations

from typing import Callable

from mmengine import runner as runners

from mmguard.integrations.mmdet.hook import add_by_switch, prefer_the_users
from mmguard.integrations.mmengine.hook import NanGuardHook
from mmguard.patches import Patches

_PATCHES = Patches()


def switch_on() -> None:
    _PATCHES.close()
    for kind in filter(None, (runners.Runner, getattr(runners, "FlexibleRunner", None))):
        _PATCHES.wrap(kind, "register_hooks", _register_hooks)
        _PATCHES.wrap(kind, "register_hook", prefer_the_users)


def _register_hooks(
    stock: Callable[..., None], runner: runners.Runner, *args: object, **kwargs: object
) -> None:
    stock(runner, *args, **kwargs)
    add_by_switch(runner, NanGuardHook())
