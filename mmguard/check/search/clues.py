"""What is known of a failure, for those who look for its setting."""

from __future__ import annotations

import inspect
import os
import re
from contextlib import suppress
from typing import Any

from mmguard.check.failures import Failure
from mmguard.check.project import Project
from mmguard.config.dialects import Config
from mmguard.config.tree import keys_of, value_at, walk
from mmguard.integrations.mmdet.framework import Skipped


class Clues:
    """The error, and the config around it.

    Attributes:
        text: The error, and its source line.
        scope: The key path of what raised it, as far as that is known.
        parts: The key paths of all settings that had a part in it.
        dataset: The key path of the split in use, and ``others`` those of the rest.
        batch: The key path and the value of its batch size, if a batch has failed.
        classes: How many classes it has; 0 if that is unknown.
    """

    def __init__(self, project: Project, failure: Failure) -> None:
        self.text, self.scope = failure.text, failure.scope
        self.config, self.file, self.framework = (
            project.config,
            project.file.authored,
            project.framework,
        )
        failed_splits = failure.finding.location.splits
        split = next(iter(failed_splits or project.splits))
        self.dataset = project.key_of(split) if failed_splits else "none"
        self.others = [key for key in project.dataset_keys if key != project.key_of(split)]
        self.batch = project.dialect.batch_setting(self.config, split) if failure.depth else None
        self.classes = 0
        with suppress(Failure, Skipped):
            self.classes = len(project.class_names(split))
        root = keys_of(self.scope)[0]
        parts = [self.scope.partition("[")[0] if root == "data" else root]
        if root == "runner":
            parts.append("total_epochs")
        if failed_splits and failure.depth:
            parts += project.dialect.loader_keys(split)
            parts += ["model"] if failure.depth[0] > 0 else []
        self.parts = list(dict.fromkeys(parts))

    def arguments(self, node: Config) -> list[str]:
        """Return those of a class's constructor, and of the ones that it passes ``**kwargs`` to."""
        names: list[str] = []
        for base in getattr(self.framework.registered_class(node), "__mro__", ())[:-1]:
            if "__init__" in vars(base):
                parameters = inspect.signature(base.__init__).parameters.values()
                names += [item.name for item in parameters if item.kind is not item.VAR_KEYWORD]
                if all(item.kind is not item.VAR_KEYWORD for item in parameters):
                    break
        return [name for name in names if name not in ("self", "args")]

    def mixes(self, node: Config) -> bool:
        """Return whether a transform needs other images."""
        return "get_indexes" in dir(self.framework.registered_class(node))

    def nodes(self) -> list[tuple[str, dict[str, Any]]]:
        """Return the dicts of the parts, those nearest to the failure first."""
        nodes = [item for part in self.parts for item in walk(value_at(self.config, part), part)]
        return sorted(nodes, key=lambda item: -self.nearness(item[0]))

    def settings(self) -> list[tuple[str, str, Any]]:
        return [(f"{path}.{k}", k, v) for path, node in self.nodes() for k, v in node.items()]

    def nearness(self, path: str) -> int:
        return len(os.path.commonprefix([path.split("."), self.scope.split(".")]))

    def mentions(self, word: object) -> bool:
        return bool(re.search(rf"(?<![A-Za-z0-9]){re.escape(str(word))}(?![A-Za-z0-9])", self.text))
