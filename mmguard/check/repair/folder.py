"""The folder that ``--fix`` fills: one copy for each annotation file that needs a repair."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Iterable, Sequence

from mmguard.audit.decisions import Decision
from mmguard.check.repair.coco import CocoEditor
from mmguard.check.repair.coco_categories import Classes, names_of
from mmguard.check.repair.editor import Editor
from mmguard.check.repair.log import Repair, lines_left
from mmguard.check.repair.review import Review
from mmguard.check.repair.state import Opener
from mmguard.check.repair.steps import repair
from mmguard.check.repair.voc import VocEditor
from mmguard.data.source import Form, Metric, Source
from mmguard.data.summary import without_collections
from mmguard.data.text import Unreadable, unused
from mmguard.findings import Finding, GuardError, listing

CHANGES = "changes.jsonl"


class FixFolder:
    """It must be new or empty, so all that is in it is its own. After an error, it is as before.

    Args:
        box_formats: The user's word on the format of each annotation file. "" stands for all files.
        decisions: The path of the user's decisions on labels, if any.

    Attributes:
        repairs: One for each file that could be read.
        refusals: For each other file, why not.
    """

    def __init__(
        self,
        path: str,
        opener: Opener,
        box_formats: Sequence[tuple[str, str]] = (),
        decisions: str = "",
    ) -> None:
        self.review = Review(decisions)
        self._box_formats = {file and os.path.realpath(file): name for file, name in box_formats}
        self.path, self._opener = path, opener
        self._is_new = not os.path.isdir(path)
        self.repairs: list[Repair] = []
        self.refusals: dict[str, str] = {}
        self._targets: dict[Any, str] = {}
        self._done: dict[Any, tuple[Any, Repair]] = {}
        self._categories: dict[Any, dict[str, Any]] = {}  # of each COCO original, by name
        self._written: set[str] = set()

    def __enter__(self) -> FixFolder:
        path = self.path
        if os.path.lexists(path) and (not os.path.isdir(path) or os.listdir(path)):
            what = "is not empty" if os.path.isdir(path) else "is not a folder"
            raise GuardError(f"{path} {what}, and --fix overwrites nothing. Name a new folder.")
        os.makedirs(self.path, exist_ok=True)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind:
            for target in [*self._targets.values(), *map(self.file, self._written)]:
                _remove(target)
            if self._is_new and not os.listdir(self.path):
                os.rmdir(self.path)

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def write(self, name: str, lines: Iterable[str]) -> str:
        with open(self.file(name), "w" if name in self._written else "x", encoding="utf-8") as file:
            self._written.add(name)
            file.writelines(lines)
        return self.file(name)

    def repair(self, sources: Sequence[Source], classes: Sequence[str]) -> dict[str, Repair]:
        """Return the repairs by setting. Only a file whose use has changed is repaired again.

        Args:
            classes: The order to give COCO's categories. Without one, they are not changed at all.
        """
        groups: dict[Any, list[Source]] = {}
        for source in sources:
            paths = source.ann_file, source.image_root, source.xml_root
            groups.setdefault(tuple(map(os.path.realpath, paths)), []).append(source)
        unknown = self._box_formats.keys() - {"", *(key[0] for key in groups)}
        if unknown:
            files = listing(dict.fromkeys(source.ann_file for source in sources), 8)
            raise GuardError(f"--box-format names {listing(unknown)}, but the config reads {files}")
        for key in self._done.keys() - groups.keys():
            _remove(self._targets[key])
            del self._done[key]
        united = {key: _united(group) for key, group in groups.items()}
        shares = dict(zip(united, self.review.share_out(list(united.values()))))
        for key in groups:  # first learn each file's categories
            with suppress(Unreadable):
                self._repair(key, united[key], classes, shares[key])
        self.refusals, self.repairs, by_setting = {}, [], {}
        for key, group in groups.items():
            try:
                done = self._repair(key, united[key], classes, shares[key])
            except Unreadable as error:
                self.refusals[group[0].title] = f"it {error}"
                continue
            done.splits = tuple(dict.fromkeys(source.split for source in group))
            self.repairs.append(done)
            by_setting.update({source.setting: done for source in group})
        self.review.conclude(self.repairs, self.refusals)
        return by_setting

    def write_changes(self, left: Sequence[Finding]) -> str:
        def lines() -> Iterable[str]:
            for done in self.repairs:
                yield from (change.line() for change in done.changes)
            for found in left:
                yield from lines_left(found)

        return self.write(CHANGES, lines())

    def _repair(
        self, key: Any, source: Source, classes: Sequence[str], decisions: Sequence[Decision]
    ) -> Repair:
        if source.form is Form.OTHER:
            raise Unreadable(f"is read by {source.kind}, whose format mmguard does not know")
        is_coco = source.form is Form.COCO
        wanted = Classes(classes, self._elsewhere(key, source))
        use = source.loading, source.metric, source.names, wanted, decisions
        if key not in self._done or self._done[key][0] != use:
            target = self._targets.get(key) or self._new_target(source, ".json" if is_coco else "")
            self._targets[key] = target
            _remove(target)
            with without_collections():
                editor: Editor
                if is_coco:
                    editor = CocoEditor(source, target, wanted)
                    own = editor.categories
                    self._categories[key] = dict(zip(names_of(own), own))
                else:
                    editor = VocEditor(source, target)
                named = self._box_formats.get(key[0], self._box_formats.get("", ""))
                left, decided = repair(editor, self._opener, named, decisions)
                copy = editor.finish()
                self._done[key] = use, Repair(source, (), editor.changes, copy, left, decided)
        return self._done[key][1]

    def _elsewhere(self, key: Any, source: Source) -> dict[str, Any]:
        files = [known for other, known in self._categories.items() if other != key]
        others = {name: entry for known in reversed(files) for name, entry in known.items()}
        lacking = set(source.names) - set(self._categories.get(key, source.names))
        return others if lacking & others.keys() else {}

    def _new_target(self, source: Source, ending: str) -> str:
        """Exports give the file of every split one name, so a copy goes by its split."""
        taken = {Path(target).stem for target in self._targets.values()}
        return os.path.abspath(self.file(unused(source.split, taken.__contains__) + ending))


def voc_root(copy: Source) -> str:
    """Name a folder within a copy. VOCDataset takes its year, and so its metric, from the path."""
    years = (name for name in ("VOC2007", "VOC2012") if name in copy.image_root)
    return os.path.join(os.path.dirname(copy.xml_root), next(years, "root"))


def link_voc_root(copy: Source) -> str:
    """Give that folder VOC's layout: links to the copied XML files and the original images."""
    root = voc_root(copy)
    if not os.path.isdir(root):
        os.mkdir(root)
        os.symlink(os.path.relpath(copy.xml_root, root), os.path.join(root, "Annotations"))
        os.symlink(os.path.abspath(copy.image_root), os.path.join(root, "JPEGImages"))
    return root


def _united(group: Sequence[Source]) -> Source:
    """Return a source with the needs of all that share its file."""
    metrics = [source.metric for source in group]
    metric = Metric(
        coco=any(item.coco for item in metrics),
        masks=any(item.masks for item in metrics),
        classwise=any(item.classwise for item in metrics),
    )
    loading = group[0].loading._replace(masks=any(source.loading.masks for source in group))
    return replace(group[0], metric=metric, loading=loading)


def _remove(target: str) -> None:
    if os.path.isdir(target):
        shutil.rmtree(target)
    elif os.path.exists(target):
        os.remove(target)
