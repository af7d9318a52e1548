"""What is known of a failure, for those who look for its setting."""

from __future__ import annotations

import os
import re
from typing import Any, Callable, Collection, Mapping, NamedTuple, Sequence

from mmguard.config.files import ConfigFile
from mmguard.config.tree import value_at, walk


class Clues(NamedTuple):
    """The error, and the config around it.

    Attributes:
        text: The error, and its source line.
        scope: The key path of what raised it, as far as that is known.
        parts: The key paths of all settings that had a part in it.
        dataset: The key path of the split in use, and ``others`` those of the rest.
        batch: Its batch size, if a batch has failed.
        classes: How many classes it has; 0 if that is unknown.
        names: The registered names of classes.
        arguments: Gives the arguments that a registered class takes.
        mixes: Says whether a transform needs other images.
    """

    text: str
    scope: str
    parts: Sequence[str]
    config: Mapping[str, Any]
    file: ConfigFile
    dataset: str
    others: Sequence[str]
    batch: tuple[str, int] | None
    classes: int
    names: Collection[str]
    arguments: Callable[[Mapping[str, Any]], Collection[str]]
    mixes: Callable[[Mapping[str, Any]], bool]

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
