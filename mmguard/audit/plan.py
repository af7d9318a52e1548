"""What an audit needs of a config, in a form that can be kept and read again without torch."""

from __future__ import annotations

import os
import re
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Sequence

from mmguard.audit.kept import digest, stamps
from mmguard.config.tree import entries
from mmguard.data.source import Filters, Form, Loading, Metric, Source

if TYPE_CHECKING:
    from mmguard.integrations.mmdet.inference import Detector

# With one of these, the same text may give other settings the next time.
_LOOKS_OUTSIDE = re.compile(r"\bimport\b|__import__|\b(?:open|eval|exec)\(|\{\{\s*['\"]?\$")


class Plan(NamedTuple):
    """The datasets to predict on, and how.

    Attributes:
        request: A digest of the command's arguments. It is empty if the plan cannot be used again.
        files: The stamp of each file that the plan was made from.
        sources: The datasets below all wrappers, val first.
        recipe: A digest of the settings that the predictions depend on.
    """

    request: str
    files: dict[str, str]
    sources: Sequence[Source]
    recipe: str
    batch_size: int
    own_metric: str

    @classmethod
    def of(cls, detector: Detector, request: str) -> Plan:
        configs = list(detector.lineage.files())
        is_plain = all(one.text and not _LOOKS_OUTSIDE.search(one.text) for one in configs)
        values = (value for _, _, value in entries(detector.recipe) if isinstance(value, str))
        named = stamps(filter(os.path.isfile, values))  # such as a class list
        return cls(
            request if is_plain else "",
            {**stamps(one.path for one in configs), **named},
            detector.sources,
            digest(detector.recipe, named),
            detector.batch_size,
            detector.own_metric,
        )

    @classmethod
    def parse(cls, dumped: dict[str, Any]) -> Plan:
        return cls(**{**dumped, "sources": list(map(_parse_source, dumped["sources"]))})

    def dump(self) -> dict[str, Any]:
        sources = [{**asdict(source), "form": source.form.name} for source in self.sources]
        return {**self._asdict(), "sources": sources}


def _parse_source(fields: dict[str, Any]) -> Source:
    """JSON has turned each tuple into a list."""
    lists = {key: value for key, value in fields.items() if isinstance(value, list)}
    fields = {**fields, **{key: tuple(value) for key, value in lists.items()}}
    source = Source(**fields)
    filters, loading = Filters(*source.filters), Loading(*source.loading)
    return replace(
        source,
        form=Form[fields["form"]],
        metric=Metric(*source.metric),
        filters=filters,
        loading=loading,
    )
