"""An incident's report: one HTML file that loads nothing and runs nothing."""

from __future__ import annotations

import re
from html import escape
from pathlib import Path
from typing import Mapping, NamedTuple, Sequence

from mmguard.findings import Finding, Position, counted
from mmguard.report.curves import Curve, draw_curve
from mmguard.report.pictures import Outline, Picture
from mmguard.report.text import headline, replay_command, whereabouts

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_SOURCE = re.compile(r"((?:At|Called from) .+?:\d+, in \S+): (.+)")
_VERDICT = re.compile(r"is to blame")
_VERDICTS = {
    "data": "The data is to blame",
    "weights": "The weights diverged",
    "precision": "The precision is to blame",
    "set-up": "The set-up is to blame",
    "model": "The model fails on any batch",
    "chance": "A rare random draw set it off",
}
_MOST_ROWS = 200


class Panel(NamedTuple):
    """One sample."""

    name: str
    pictures: Sequence[Picture]
    outlines: Sequence[Outline]
    guilty: bool


def render_page(
    finding: Finding,
    position: Position,
    panels: Sequence[Panel],
    batch_size: int,
    curves: Sequence[Curve],
    folder: Path,
    versions: Mapping[str, str],
) -> str:
    title, where = headline(finding), whereabouts(finding, position)
    above = where
    for file in finding.files:  # the caption of its picture has the whole path
        title = title.replace(file, Path(file).name)
    if verdict := _VERDICTS.get(finding.facts.get("blame", "")):
        title, above = verdict, f"{where}: {title}"
    body = [
        f'<p class="where"><span class="tag">{finding.code.value}</span> {escape(above)}</p>',
        f"<h1>{escape(title[:1].upper() + title[1:])}</h1>",
    ]
    if finding.details:
        body.append(f'<section class="card">{"".join(map(_detail, finding.details))}</section>')
    if finding.fix:
        body.append(f'<section class="card fix"><b>What to do</b>{_detail(finding.fix)}</section>')
    sections = [_batch(panels, batch_size), _course(curves, position)]
    body += sections if any(panel.guilty for panel in panels) else sections[::-1]
    command = escape(replay_command(folder))
    body += [
        "<h2>Replay</h2><p>On a CPU, without the data set. Add <code>--config FILE</code> to try a "
        "change. Replay only a folder that you would trust as a checkpoint.</p>",
        f"<pre>{command}</pre>",
        f"<footer>{escape(', '.join(' '.join(item) for item in versions.items()))}</footer>",
    ]
    return document(f"mmguard: {finding.code.value}, {where}", body)


def document(title: str, body: Sequence[str]) -> str:
    """Wrap parts of a body in a page that loads nothing and runs nothing."""
    style = Path(__file__).with_suffix(".css").read_text()
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title>"
        f"<style>{style}</style></head><body>\n" + "\n".join(body) + "\n</body></html>\n"
    )


def _detail(text: str) -> str:
    if source := _SOURCE.fullmatch(text):
        return f"<pre><small>{escape(source[1])}</small>\n{escape(source[2])}</pre>"
    return f"<p><b>{escape(text)}</b></p>" if _VERDICT.search(text) else f"<p>{escape(text)}</p>"


def _course(curves: Sequence[Curve], position: Position) -> str:
    figures = "".join(draw_curve(curve, position.step) for curve in curves)
    return figures and f'<h2>Up to the fault</h2><div class="row">{figures}</div>'


def _batch(panels: Sequence[Panel], size: int) -> str:
    if not panels:
        return ""
    note = "As it left the pipeline."
    if not any(panel.guilty for panel in panels):
        note += " No sample is blamed."
    if size > len(panels):
        note += f" {len(panels)} of its {size} samples are shown."
    figures = "".join(map(_panel, panels))
    return f'<h2>The batch</h2><p><small>{note}</small></p><div class="row samples">{figures}</div>'


def _panel(panel: Panel) -> str:
    tag = '<span class="tag">the cause</span> ' if panel.guilty else ""
    parts = [f"<figcaption>{tag}<code>{escape(panel.name)}</code></figcaption>"]
    parts += [f"{picture.svg}<small>{picture.caption}</small>" for picture in panel.pictures]
    numbered = sorted(enumerate(panel.outlines), key=lambda item: not item[1].marked)
    rows = "".join(
        f"<tr{' class=marked' * box.marked}><td>{row}</td><td>{escape(box.name)}</td>"
        f"<td><code>{box.numbers}</code></td></tr>"
        for row, box in numbered[:_MOST_ROWS]
    )
    is_open = " open" if any(box.marked for box in panel.outlines) else ""
    count = counted(len(panel.outlines), "box", "boxes")
    parts.append(f"<details{is_open}><summary>{count}</summary><table>{rows}</table></details>")
    return f"<figure{' class=guilty' * panel.guilty}>{''.join(parts)}</figure>"
