"""What a rule on settings is, and what it is given."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple

from mmguard.config.dialects import Config, Dialect
from mmguard.config.files import NO_FILE, ConfigFile
from mmguard.config.tree import walk
from mmguard.findings import Code, Finding


class Settings(NamedTuple):
    """A config in plain dicts, with what is known about its run.

    Attributes:
        file: The config's file, with those that it inherits.
        has_weights: Whether the run loads a checkpoint of the whole model.
        gpus: None if it is not known.
        has_launcher: Whether the run has a process group. None before it has been started.
    """

    config: Config
    dialect: Dialect
    file: ConfigFile = NO_FILE
    trains: bool = True
    has_weights: bool = False
    gpus: int | None = None
    has_launcher: bool | None = None

    @property
    def model(self) -> Config:
        model = self.config.get("model")
        return model if isinstance(model, Mapping) else {}

    def nodes(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Return each dict of the model and the datasets, with its key path."""
        yield from walk(self.model, "model")
        for split, dataset in self.dialect.datasets(self.config).items():
            yield from walk(dataset, self.dialect.dataset_key.format(split))


Rule = Callable[[Settings], Iterable[Finding]]
RULES: dict[Rule, Code | None] = {}


def rule(code: Code | None = None) -> Callable[[Rule], Rule]:
    """Register a rule. With a ``code``, its docstring is that code's section in the docs."""

    def register(function: Rule) -> Rule:
        RULES[function] = code
        return function

    return register
