"""Account for every image and box of a file: used, or left out for one reason."""

from __future__ import annotations

from typing import Iterator

import numpy as np

from mmguard.checks.preflight.table import Table, lookup
from mmguard.findings import Code, counted
from mmguard.report.review import Account, Loss, Problem, Severity, problem


def apply_filters(table: Table) -> None:
    """Note the images that the stock COCO and VOC loaders leave out."""
    filters, lost = table.source.filters, table.dropped_images
    if filters.empty:  # even a box that is dropped keeps its image in
        annotated = np.bincount(table.image[table.listed], minlength=len(table.files)) > 0
        lost["without a box of a listed class (filter_empty_gt)"] = ~annotated
    if side := filters.image_side:
        lost[f"in an image under {side:g} pixels (min_size)"] = (table.sizes < side).any(1)
    if (indices := filters.indices) is not None:
        rows = np.flatnonzero(table.used_images)
        if isinstance(indices, int):
            rows = rows[:indices] if indices >= 0 else rows[indices:]
        else:
            rows = rows[[place for place in indices if -len(rows) <= place < len(rows)]]
        lost["not among the indices"] = ~np.isin(np.arange(len(table.files)), rows)


def draw_up(table: Table) -> Account:
    images, boxes = np.ones(len(table.files), bool), np.ones(len(table.image), bool)
    losses = []

    def lose(reason: str, of_images: np.ndarray | bool, of_boxes: np.ndarray) -> None:
        loss = Loss(reason, int((images & of_images).sum()), int((boxes & of_boxes).sum()))
        images[of_images], boxes[of_boxes] = False, False
        if loss.images or loss.boxes:
            losses.append(loss)

    for reason, mask in table.dropped.items():
        lose(reason, False, mask)
    for reason, mask in table.dropped_images.items():
        lose(reason, mask, lookup(mask, table.image, False))
    for reason, mask in table.ignored.items():
        lose(reason, False, mask)
    source = table.source
    return Account((source.split,), source.title, len(images), len(boxes), tuple(losses))


def check_account(account: Account, is_whole: bool) -> Iterator[Problem]:
    """``is_whole``: it is all that is trained on. A part or a test set may be without boxes."""
    if account.images_left and (account.boxes_left or not (account.boxes or is_whole)):
        return
    details = [
        f"It has {counted(account.images, 'image')} and {counted(account.boxes, 'box', 'boxes')}."
    ]
    for loss in sorted(account.losses, key=lambda loss: -loss.boxes - loss.images)[:3]:
        lost = counted(loss.boxes, "box", "boxes") if loss.boxes else counted(loss.images, "image")
        details.append(f"Left out: {lost} {loss.reason}.")
    yield problem(
        Severity.ERROR,
        Code.DATA_EMPTY,
        f"no {'box' if account.images_left else 'image'} of {account.file} is left",
        *details,
        fix="Remove the cause of that." if account.losses else "Is this the right file?",
        files=(account.file,),
        facts={"futile": is_whole and account.boxes > 0},
    )
