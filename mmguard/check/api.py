"""Run a check from the command line or from Python, and leave the process as it was."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Collection, Mapping, Sequence

from mmguard.config.process import restoring_process
from mmguard.config.write import as_options
from mmguard.findings import GuardError

if TYPE_CHECKING:
    from mmguard.check.result import Result


def check(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    cfg_options: Mapping[str, object] | Sequence[str] = (),
    gpus: int | None = None,
    ignore: Collection[str] = (),
    quick: bool = False,
    overfit: bool = False,
    strict: bool = False,
    verbose: bool = False,
    html: str | os.PathLike[str] | None = None,
    fix: str | os.PathLike[str] | None = None,
    box_formats: Sequence[tuple[str, str]] = (),
    decisions: str | os.PathLike[str] | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> Result:
    """Find the mistakes in a config, its data and its checkpoint.

    ``config`` is a file, or a config that is already loaded. The other arguments are the options of
    ``mmguard check``. Raises ``GuardError`` if the config cannot be checked.
    """
    is_file = isinstance(config, (str, os.PathLike))
    file = str(config) if is_file else getattr(config, "filename", None) or "config"
    for path in filter(None, (is_file and file, checkpoint)):
        if not (os.path.isfile(path) or "://" in str(path)):
            raise GuardError(
                f"{path} {'is not a file' if os.path.exists(path) else 'does not exist'}"
            )
    if fix and not is_file:
        raise GuardError(
            "The fixed config inherits from your config, so give the path of its file."
        )
    if overfit and (quick or fix):
        raise GuardError("--overfit trains the model as it is. Use it without --quick and --fix.")
    if box_formats and not fix:
        raise GuardError("--box-format converts a copy of the annotations. Add --fix DIR.")
    if decisions is not None and not (decisions and fix):
        raise GuardError(
            "--decisions changes a copy of the annotations. Use --decisions FILE with --fix DIR."
        )
    if isinstance(cfg_options, Mapping):
        cfg_options = as_options(cfg_options)
    with restoring_process():
        os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_OFFLINE="1", WANDB_MODE="disabled")
        sys.path.append(os.getcwd())  # for custom_imports
        try:
            from mmguard.check.command import Request, check_config_file
            from mmguard.check.page.render import render_result_page
            from mmguard.check.repair.command import fix_config_file
            from mmguard.data.probes import no_progress
        except ImportError as error:
            raise GuardError(f"a check needs MMDetection's environment: {error}") from error
        request = Request(
            file,
            overrides=_as_list(cfg_options),
            checkpoint=str(checkpoint) if checkpoint else None,
            quick=quick,
            ignore=_as_list(ignore),
            gpus=gpus,
            strict=strict,
            verbose=verbose or overfit,
            overfit=overfit,
            page=bool(html),
            box_formats=box_formats,
            decisions=str(decisions or ""),
            config=None if isinstance(config, (str, os.PathLike)) else config,
            progress=progress or no_progress,
        )
        result = fix_config_file(request, str(fix)) if fix else check_config_file(request)
        if html:
            Path(html).write_text(render_result_page(result), "utf-8", "backslashreplace")
        return result


def _as_list(words: Collection[str]) -> list[str]:
    return [words] if isinstance(words, str) else list(words)
