"""The guard in Detectron2's trainers. Importing this package does not import Detectron2."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from detectron2.engine import HookBase


def detectron2_hook(
    *, output_dir: str | os.PathLike[str] | None = None, **options: object
) -> HookBase:
    """Return a hook that survives bad data and non-finite numbers, or stops with their cause::

        trainer.register_hooks([mmguard.detectron2_hook()])

    A bad instance is dropped, a sample whose mapper raises is replaced, and a batch with any other
    fault is skipped, on all ranks. A healthy run is unchanged, bit for bit. Register it on every
    rank.

    Args:
        output_dir: Findings and incidents go to its subfolder ``mmguard``. By default it is the
            config's OUTPUT_DIR, or else the checkpointer's folder, or else the current one.
        options: Those of ``NanGuardHook`` and ``TrainGuard``.
    """
    from mmguard.integrations.detectron2.hook import Detectron2Hook

    return Detectron2Hook(output_dir=output_dir, **options)
