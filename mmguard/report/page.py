"""Render a template as one HTML file that loads nothing. Only the audit's runs a script."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING

from mmguard.findings import counted

if TYPE_CHECKING:
    import jinja2


def render_page(template: str, **values: object) -> str:
    """Every value is escaped, so users' text stays text."""
    return _environment().get_template(template).render(**values)


@lru_cache(maxsize=None)
def _environment() -> jinja2.Environment:
    import jinja2  # a healthy run never needs it

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mmguard.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters.update(counted=counted, thousands="{:,}".format)
    return environment
