"""Predict on a config's train and val images."""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Iterator, Sequence

from mmguard.audit.assembly import Part, assemble
from mmguard.audit.kept import Kept, digest, stamp, stamps
from mmguard.audit.split import Predicted
from mmguard.audit.work_dir import choose_files, import_folders, training_folder
from mmguard.config.files import parse_lineage
from mmguard.config.process import restoring_process
from mmguard.config.tree import entries
from mmguard.data.probes import ProgressCallback, no_progress, probe
from mmguard.data.source import Form, Source
from mmguard.data.summary import read_source
from mmguard.data.table import Table
from mmguard.findings import Code, GuardError
from mmguard.integrations.mmdet.detections import Detections

if TYPE_CHECKING:
    from mmguard.integrations.mmdet.inference import Detector

_CHANGE_PATHS = (
    "Run the audit from the folder that you train from, or set the paths with --cfg-options."
)
# This command's own modules, and the one that torch writes to a temporary folder at each import.
_NOT_WATCHED = "mmguard", "__main__", "__mp_main__", "_remote_module_"


def predict(
    path: str,
    checkpoint: str | None = None,
    *,
    cfg_options: Sequence[str] = (),
    progress: ProgressCallback = no_progress,
) -> Predicted:
    """``path`` is a work folder or a config. Raises ``GuardError``."""
    choice = choose_files(Path(path), Path(checkpoint) if checkpoint else None)
    config, notes = Path(os.path.abspath(choice.config)), list(choice.notes)
    weights, settings = choice.checkpoint.absolute(), parse_lineage(str(config)).merged
    with restoring_process(), ExitStack() as stack:
        sys.path += [os.getcwd(), *map(str, import_folders(settings, config))]
        root = training_folder(settings, config, cfg_options)
        if root:
            os.chdir(root)
            sys.path.append(str(root))
            notes.append(f"The config's relative paths were read from {root}.")
        progress("Reading the config", 0, 0)
        os.environ.setdefault("OPENCV_FOR_OPENMP_DYNAMIC_DISABLE", "1")  # see cli/cpu.py
        try:
            from mmguard.integrations.mmdet.inference import open_detector

            detector = stack.enter_context(open_detector(config, cfg_options))
        except ImportError as error:
            raise GuardError(
                f"predicting needs MMDetection's environment: {error}\n"
                "Without it, give --annotations and --predictions."
            ) from error
        predictor = _Predictor(detector, weights, progress)
        splits, more = assemble(predictor.run(), str(root or ""))
    inputs = dict(config=str(choice.config), checkpoint=str(choice.checkpoint))
    notes += predictor.notes + more
    if detector.own_metric:
        notes.append(
            f"These figures are COCO's, but the run's own metric is {detector.own_metric}. So they "
            "differ from those in its log."
            + (" VOC's mAP is closest to mAP50." if "VOC" in detector.own_metric.upper() else "")
        )
    return Predicted(splits, inputs, notes, choice.trend)


class _Predictor:
    """Reads the labels afresh, and runs the model on the batches that are not kept."""

    def __init__(self, detector: Detector, checkpoint: Path, progress: ProgressCallback) -> None:
        self._detector, self._checkpoint, self._progress = detector, checkpoint, progress
        self._has_model = False
        values = (value for _, _, value in entries(detector.recipe) if isinstance(value, str))
        named_files = stamps(filter(os.path.isfile, values))  # such as a class list
        self._kept = Kept(checkpoint, (detector.recipe, named_files))

    @property
    def notes(self) -> list[str]:
        notes, failure = self._kept.notes, self._kept.failure
        lost = f"The predictions could not be kept in {self._kept.path.parent}: {failure}."
        return [*notes, lost] if failure else notes

    def run(self) -> list[Part]:
        labels = list(self._labels())  # all of them first, so that a bad file is found at once
        try:
            parts = [self._predict(number, *item) for number, item in enumerate(labels)]
            self._kept.keep_only(key for _, keys in parts for key in keys)
        finally:
            if self._has_model:
                self._kept.save()
        return [part for part, _ in parts]

    def _labels(self) -> Iterator[tuple[Table, dict[int, str]]]:
        """Return each dataset's table, and what identifies each image to predict on, by row."""
        earlier: set[tuple[str, str]] = set()
        for number, source in enumerate(self._detector.sources):
            self._progress(f"Reading the {source.split} annotations", 0, 0)
            if source.form is Form.OTHER:
                table, records = self._detector.read_labels(number)
            else:
                table = _read_table(source)
                records = list(map(table.path, range(len(table.files))))
            places = [(source.split, os.path.abspath(table.path(n))) for n in range(len(records))]
            # A list of names may have one twice, and two datasets may share images.
            by_id = {table.image_ids[row]: row for row in table.used_images.nonzero()[0].tolist()}
            rows = [
                row for row in by_id.values() if not (table.files[row] and places[row] in earlier)
            ]
            earlier.update(places[row] for row in rows)
            yield table, {row: records[row] for row in rows}

    def _predict(
        self, number: int, table: Table, records: dict[int, str]
    ) -> tuple[Part, list[str]]:
        """Also return the keys under which the predictions are kept."""
        rows, size, kept = list(records), self._detector.batch_size, self._kept
        batches = [rows[start : start + size] for start in range(0, len(rows), size)]
        stamped, keys = {row: stamp(table.path(row)) for row in rows}, {}
        for batch in batches:
            key = digest(number, [(records[row], stamped[row]) for row in batch])
            keys.update({row: f"{key}.{place}" for place, row in enumerate(batch)})
        found = {row: kept.images[key] for row, key in keys.items() if key in kept.images}
        batches = [batch for batch in batches if batch[0] not in found]
        if rows and table.source.form is not Form.OTHER and not any(stamped.values()):
            raise GuardError(
                f"none of the images of {table.source.title} exists, such as {table.path(rows[0])}"
                f"\n{_CHANGE_PATHS}"
            )
        results = self._model().detect(number, table, batches) if batches else ()
        for place, outputs in enumerate(results):
            are_lasting = []
            for row, one in zip(batches[place], outputs):
                flaw = _flaw_of(table, row) if one.failure else ""
                found[row] = Detections(failure=f"it {flaw}") if flaw else one
                are_lasting.append(flaw if one.failure else stamped[row])
            if all(are_lasting):  # or else no file would tell when the result changes
                kept.add({keys[row]: found[row] for row in batches[place]})
            self._progress(f"Predicting on the {table.source.split} images", len(found), len(rows))
        return Part(table, {row: found[row] for row in rows}), list(keys.values())

    def _model(self) -> Detector:
        if not self._has_model:
            self._progress("Building the model", 0, 0)
            self._kept.notes = self._detector.load(self._checkpoint)
            self._kept.code = {**stamps(_code_files()), **self._kept.code}
            self._has_model = True
        return self._detector


def _read_table(source: Source) -> Table:
    """Keep the images that training leaves out as empty: missing boxes are there."""
    if source.filters.indices is None:
        source = replace(source, filters=source.filters._replace(empty=False, image_side=0))
    table, findings = read_source(source)
    for found in findings:
        if table is None or found.code in (Code.FILE_UNREADABLE, Code.FILE_ENCODING):
            advice = found.advice if os.path.exists(source.ann_file) else _CHANGE_PATHS
            raise GuardError("\n".join([found.subject, *found.details[:1], advice]))
    assert table is not None
    return table


def _flaw_of(table: Table, row: int) -> str:
    """Say what is wrong with an image's file, if that lasts until the file changes."""
    loading = table.source.loading
    why = probe(table.path(row), loading).why if loading.local and loading.decoder else ""
    return "" if why.startswith("cannot be opened") else why


def _code_files() -> Iterator[str]:
    """Those of the user's modules and of all packages."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and not name.startswith(_NOT_WATCHED):
            yield os.path.abspath(file)
