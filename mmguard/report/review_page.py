"""A check's result as one HTML file, with pictures of the bad boxes."""

from __future__ import annotations

import math
from html import escape

import numpy as np

from mmguard.report.page import document
from mmguard.report.pictures import Picture, draw_cloud, draw_image
from mmguard.report.review import Account, Exhibit, Problem, Review
from mmguard.report.review_text import account_rows, details, verdict

_LONGEST_SIDE = 640
_MOST_PICTURES = 60


def render_review_page(review: Review, strict: bool) -> str:
    result = verdict(review, strict)
    body = [
        f'<p class="where">mmguard check <code>{escape(review.config)}</code></p>',
        f"<h1>{escape(result.capitalize())}</h1>",
    ]
    room = _MOST_PICTURES
    for item in review.problems:
        body.append(_problem(item, room))
        room = max(0, room - len(item.exhibits))
    if review.accounts:
        tables = "".join(map(_account, review.accounts))
        body.append(f'<h2>What becomes of the data</h2><div class="row samples">{tables}</div>')
    body.append(f"<footer>{'<br>'.join(map(escape, review.steps))}</footer>")
    return document(f"mmguard check: {result}", body)


def _problem(item: Problem, room: int) -> str:
    severity = item.severity.value
    parts = [
        f'<p class="where"><span class="tag {severity}">{severity}</span> '
        f"<code>{item.code.value}</code> {', '.join(item.splits)}</p>",
        f"<h3>{escape(item.subject)}</h3>",
        *(f"<p>{escape(line)}</p>" for line in details(item)),
    ]
    advice, _, paste = item.fix.partition("\n")
    parts += [f'<p class="advice"><b>What to do.</b> {escape(advice)}</p>'] * bool(advice)
    parts += [f"<pre>{escape(paste)}</pre>"] * bool(paste)
    if figures := "".join(map(_figure, item.exhibits[:room])):
        parts.append(f'<div class="row samples">{figures}</div>')
    return f'<section class="card problem">{"".join(parts)}</section>'


def _figure(exhibit: Exhibit) -> str:
    picture = _cloud(exhibit) if exhibit.point_columns else _image(exhibit)
    if picture is None:
        return ""
    name = escape(exhibit.file.replace("\\", "/").rpartition("/")[2])
    caption = f'<figcaption><code title="{escape(exhibit.file)}">{name}</code></figcaption>'
    return f"<figure>{caption}{picture.svg}<small>{picture.caption}</small></figure>"


def _cloud(exhibit: Exhibit) -> Picture | None:
    try:
        points = np.fromfile(exhibit.file, np.float32).reshape(-1, exhibit.point_columns)
    except (OSError, ValueError):
        return None
    return draw_cloud(points, exhibit.outlines)


def _image(exhibit: Exhibit) -> Picture | None:
    """Show it as the pipeline loads it, or else a blank of the annotated size."""
    try:
        pixels, note = _load(exhibit), ""
        size = float(pixels.shape[1]), float(pixels.shape[0])
    except Exception:  # each decoder has kinds of its own
        size, note = exhibit.size, ", as annotated; the image could not be opened"
        if not 0 < min(size) <= max(size) < math.inf:
            return None
        pixels = np.full((1, 1, 3), 70, np.uint8)
    scale = min(1, _LONGEST_SIDE / max(size))
    rows, columns = (
        np.linspace(0, side - 1, max(1, round(length * scale))).astype(int)
        for side, length in zip(pixels.shape, size[::-1])
    )
    outlines = [box._replace(corners=box.corners * scale) for box in exhibit.outlines]
    picture = draw_image(pixels[rows][:, columns].transpose(2, 0, 1), True, outlines)
    return picture._replace(caption=f"{size[0]:g} x {size[1]:g} pixels{note}")


def _load(exhibit: Exhibit) -> np.ndarray:
    import cv2

    flags = cv2.IMREAD_COLOR | (0 if exhibit.rotates else cv2.IMREAD_IGNORE_ORIENTATION)
    return cv2.imdecode(np.fromfile(exhibit.file, np.uint8), flags)[..., ::-1]


def _account(account: Account) -> str:
    rows = "".join(
        f"<tr><td>{images}</td><td>{boxes}</td><td>{escape(label)}</td></tr>"
        for images, boxes, label in [("images", "boxes", ""), *account_rows(account)]
    )
    title = f"<b>{', '.join(account.splits)}</b> <code>{escape(account.file)}</code>"
    return f'<figure><figcaption>{title}</figcaption><table class="account">{rows}</table></figure>'
