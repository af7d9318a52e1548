"""``mmguard check --fix``: repair the annotations, check, and take the fixes that are proved."""

from __future__ import annotations

import inspect
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from mmguard.check.command import Request, check_project, checking, offer_conversion, open_project
from mmguard.check.project import Project
from mmguard.check.repair.folder import FixFolder, link_voc_root, voc_root
from mmguard.check.repair.log import Repair
from mmguard.check.repair.outcome import FixResult, remarks
from mmguard.check.repair.proved_settings import are_proved
from mmguard.check.result import Result, merged
from mmguard.check.rules.classes import learned_names
from mmguard.config.read import ABSENT
from mmguard.config.tree import changed, keys_of, same, value_at, walk
from mmguard.config.write import config_lines, with_paths
from mmguard.data.coco import read_coco
from mmguard.data.probes import ImageFiles, Probe
from mmguard.data.source import Form, Source
from mmguard.data.table import Table
from mmguard.data.text import Unreadable, unused
from mmguard.diagnosis.incident import load
from mmguard.findings import Code, Finding, GuardError, Severity, listing
from mmguard.integrations.mmdet import sources
from mmguard.integrations.mmdet.framework import Framework

_ROUNDS = 5  # of fixes to the config, as one error holds back the checks that would find the next


def fix_config_file(request: Request, path: str) -> FixResult:
    """Raises ``GuardError`` if the config cannot be checked, and then leaves nothing behind."""
    images = ImageFiles()

    def open_images(table: Table) -> Mapping[int, Probe]:
        wanted = np.full(len(table.files), not request.quick)
        return images.open(table, wanted, request.progress)

    with checking(request) as framework, FixFolder(
        path, open_images, request.box_formats, request.decisions
    ) as folder:
        fixer = _Fixer(framework, request, folder, images)
        result = fixer.check()
        for _ in range(_ROUNDS):
            if not fixer.take_fixes(result):
                break
            result = fixer.check()
        if Code.BOX_FORMAT.value not in result.ignored:
            unconverted = (
                f.at(splits=done.splits) for done in folder.repairs for f in done.unconverted
            )
            result.findings = merged([*result.findings, *unconverted])
        if Code.LABEL_DECISION.value not in result.ignored:
            result.findings = merged([*result.findings, *folder.review.findings()])
        copies = {
            done.copy.ann_file: done.original.ann_file for done in folder.repairs if done.copy
        }
        offer_conversion(result, request, copies)
        left = [item for item in result.findings if item.severity is not Severity.NOTE]
        return FixResult(
            **vars(result),
            changes_file=folder.write_changes(left),
            repairs=folder.repairs,
            refusals=folder.refusals,
            fixed=fixer.fixed,
            review=folder.review,
        )


class _Fixer:
    """Holds the user's config with the fixes so far. That still points at the originals."""

    def __init__(
        self, framework: Framework, request: Request, folder: FixFolder, images: ImageFiles
    ) -> None:
        self.fixed: list[Finding] = []
        self._framework, self._request, self._folder = framework, request, folder
        self._images = images
        own = open_project(framework, request._replace(overrides=()))
        self._base, self._is_pure = own.config, not own.file.path
        self._config = open_project(framework, request).config
        weights = framework.starting_weights(self._config)
        resumes = bool(weights and weights.exact)
        self._has_learned = resumes or bool(request.checkpoint)
        if weights and not self._has_learned:
            self._has_learned = _may_know(weights.file, _sources(Project(framework, self._config)))
        # The new config always names its work folder. By default, it would be named after the file.
        self._base = {key: item for key, item in own.config.items() if key != "work_dir"}
        work_dir = self._config["work_dir"]
        if work_dir == own.config["work_dir"] and (request.decisions or not resumes):
            # Training must not overwrite the checkpoints of an earlier run.
            name = f"{os.path.normpath(work_dir or 'run')}_{Path(folder.path).resolve().name}"
            self._config = {**self._config, "work_dir": unused(name)}

    def check(self) -> Result:
        """Write the copies and the config, and check that as anyone would."""
        config, request, folder = self._with_copies(), self._request, self._folder
        notes = [f"--cfg-options {listing(request.overrides, 8)}"] if request.overrides else []
        notes += (line for item in self.fixed for line in remarks(item))
        lines = config_lines(request.file, folder.path, self._base, config, notes, self._is_pure)
        file = folder.write(f"{Path(request.file).stem}_fixed.py", lines)
        request = request._replace(file=file, overrides=())
        project = open_project(self._framework, request)
        keys = [
            key
            for key in config
            if key != "work_dir" and not same(config[key], project.config.get(key))
        ]
        if keys:
            raise GuardError(f"{listing(keys)} cannot be written into a config file")
        return check_project(replace(project, images=self._images), request)

    def take_fixes(self, result: Result) -> bool:
        """Return whether any was new. A fix that collides with another waits a round."""
        originals: dict[str, str] = {}
        for done in self._folder.repairs:
            if done.copy:
                originals[done.copy.ann_file] = os.path.abspath(done.original.ann_file)
            if done.copy and done.copy.form is Form.VOC:
                originals[done.copy.xml_root] = os.path.abspath(done.original.xml_root)
                originals[voc_root(done.copy)] = os.path.dirname(originals[done.copy.xml_root])
        taken: dict[str, Any] = {}
        for item in result.findings:
            if not (item.is_tested and item.config_fixes) or item.severity is Severity.NOTE:
                continue
            changes = dict(item.config_fixes[0].changes)
            fits_the_run = item.code is Code.SCHEDULE_CUT and not self._has_learned
            if not (fits_the_run or are_proved(changes, self._config, self._has_learned)):
                continue
            is_known = any(same(changes, dict(old.config_fixes[0].changes)) for old in self.fixed)
            if not (is_known or _collide(changes, taken)):
                self._config = changed(self._config, with_paths(changes, originals))
                self.fixed.append(item)
                taken.update(changes)
        return bool(taken)

    def _with_copies(self) -> Any:
        self._request.progress("Repairing the annotations", 0, 0)
        project = Project(self._framework, self._config)
        found = _sources(project)
        repairs = self._folder.repair(found, self._class_order(found))
        copied = [s for s in found if s.setting in repairs and repairs[s.setting].copy]
        for source in copied:
            if source.form is Form.VOC and source.setting != source.key_path:
                self._config = changed(self._config, _one_by_one(self._config, source.key_path))
                return self._with_copies()
        pointers = (_pointers(project, source, repairs[source.setting]) for source in copied)
        return changed(self._config, dict(pair for pairs in pointers for pair in pairs))

    def _class_order(self, found: Sequence[Source]) -> Sequence[str]:
        """Return that of the training file, which the labels of every earlier run have."""
        first = next((source for source in found if source.trains), None)
        if not first or self._has_learned:
            return ()
        learned = first.names
        if first.form is Form.COCO:
            with suppress(Unreadable):
                learned = learned_names(read_coco(first)[0])
        # Of two with one name, the first is Roboflow's spare one.
        present = reversed(list(dict.fromkeys(reversed(learned))))
        return [next(present) if name in learned else name for name in dict.fromkeys(first.names)]


def _sources(project: Project) -> list[Source]:
    return [source for split in project.splits for source in project.sources(split)]


def _may_know(file: str, found: Sequence[Source]) -> bool:
    """Return False only for weights that are known to be of other classes than the datasets'."""
    if re.match(r"open-?mmlab://|https://download\.openmmlab\.com/", file):
        return False
    try:
        meta = load(Path(file).expanduser())["meta"]
        stored = set(meta.get("CLASSES") or meta["dataset_meta"]["classes"])
    except (GuardError, AttributeError, LookupError, TypeError):
        return True
    return any(stored == set(source.names) for source in found)


def _pointers(project: Project, source: Source, done: Repair) -> Iterator[tuple[str, str]]:
    """Return the settings that make a dataset and its metrics read the copy."""
    copy = done.copy or source
    number = re.search(r"\(file (\d+)\)", source.setting)
    yield (
        f"{source.key_path}.ann_file" + (f"[{int(number[1]) - 1}]" if number else ""),
        copy.ann_file,
    )
    if source.form is Form.VOC and _takes_ann_subdir(project):
        yield f"{source.key_path}.ann_subdir", copy.xml_root
    elif source.form is Form.VOC and done.copy:
        yield f"{source.key_path}.img_prefix", link_voc_root(copy)
    key = project.metric_key(source.split)
    for path, node in walk(project.config.get(key), key):
        file = node.get("ann_file")
        if isinstance(file, str) and os.path.realpath(file) == os.path.realpath(source.ann_file):
            yield f"{path}.ann_file", copy.ann_file


def _takes_ann_subdir(project: Project) -> bool:
    """Early 2.x finds both the images and the XML files below ``img_prefix``."""
    stock = project.framework.dataset_class(dict(type="XMLDataset", _scope_="mmdet"))
    return "ann_subdir" in inspect.signature(stock.__init__).parameters


def _one_by_one(config: Any, path: str) -> dict[str, Any]:
    """On 2.x, the files that one dataset lists must share a folder of XML files."""
    parts = [settings for _, settings in sources.leaves(value_at(config, path), path)]
    options = [{"separate_eval": part.pop("separate_eval", True)} for part in parts]
    return {path: dict(type="ConcatDataset", datasets=parts, **options[0])}


def _collide(changes: Mapping[str, Any], taken: Mapping[str, Any]) -> bool:
    for path, value in taken.items():
        keys = keys_of(path)
        keys = keys[:-1] if value is ABSENT and isinstance(keys[-1], int) else keys
        for other, new in changes.items():
            is_related = all(one == two for one, two in zip(keys, keys_of(other)))
            if is_related and not (other == path and value is not ABSENT and same(value, new)):
                return True
    return False
