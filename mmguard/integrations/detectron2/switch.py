"""``MMGUARD=1``: give every trainer the hook, unless it has one."""

from __future__ import annotations

from typing import Callable

from detectron2.engine.train_loop import TrainerBase

from mmguard.patches import Wrap


def switch_on() -> None:
    _PATCH.apply()


def _before_train(stock: Callable[[TrainerBase], None], trainer: TrainerBase) -> None:
    """By now the user has registered all hooks, and a loop of the user's calls this too."""
    from mmguard.integrations.detectron2.hook import Detectron2Hook, first_guard_hook

    if first_guard_hook(trainer) is None:
        trainer.register_hooks([Detectron2Hook()])
    stock(trainer)


_PATCH = Wrap(TrainerBase, "before_train", _before_train)
