"""Run an audit from the command line or from Python. This imports nothing heavy until then."""

from __future__ import annotations

import os
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Mapping, Sequence

from mmguard.config.write import as_options
from mmguard.findings import GuardError

if TYPE_CHECKING:
    from mmguard.audit.result import Audit


def audit(
    run: str | os.PathLike[str] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    *,
    cfg_options: Mapping[str, object] | Sequence[str] = (),
    annotations: str | os.PathLike[str] | None = None,
    predictions: str | os.PathLike[str] | None = None,
    images: str | os.PathLike[str] | None = None,
    html: str | os.PathLike[str] | None = None,
    progress: Callable[[str, int, int], None] = lambda title, done, total: None,
) -> Audit:
    """Say where the mAP goes, and which labels are probably wrong.

    ``run`` is a work folder or a config. The other arguments are the options of ``mmguard audit``.
    The result prints as the command does. Raises ``GuardError`` if the input cannot be audited.
    """
    if not find_spec("numpy"):
        raise GuardError("an audit needs NumPy. Run: pip install numpy")
    from mmguard.audit.files import read_files
    from mmguard.audit.gather import gather

    options = as_options(cfg_options) if isinstance(cfg_options, Mapping) else list(cfg_options)
    if run and not (annotations or predictions or images):
        from mmguard.audit.predict import predict

        weights = str(checkpoint) if checkpoint else None
        predicted = predict(str(run), weights, cfg_options=options, progress=progress)
    elif annotations and predictions and not (run or checkpoint or options):
        progress("Reading the files", 0, 0)
        predicted = read_files(str(annotations), str(predictions), str(images) if images else None)
    else:
        raise GuardError(
            "give the run or the two files, in one of these forms:\n"
            "mmguard audit WORK_DIR [--cfg-options ...]\n"
            "mmguard audit CONFIG CHECKPOINT [--cfg-options ...]\n"
            "mmguard audit --annotations FILE --predictions FILE [--images DIR]"
        )
    result = gather(predicted, options, progress)
    if html:
        from mmguard.audit.page import write_page

        write_page(result, Path(html), progress)
    return result
