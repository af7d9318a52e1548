"""An audit for the terminal. It is short: the page and the JSON have all the rows."""

from __future__ import annotations

from typing import Iterator, Sequence

from rich.cells import cell_len

from mmguard.audit.result import LIKELY, Audit, Evaluation, Kind, Suspect
from mmguard.explain.text import Paragraph, Section, render
from mmguard.findings import counted, listing
from mmguard.report.text import printable

_CLASSES, _EXAMPLES = 12, 3
_BAR = 24  # characters, for the greatest loss


def as_text(audit: Audit) -> str:
    main = audit.evaluations[0]
    sections = [
        Section("What to do next", list(_steps(audit))),
        Section("Notes", [Paragraph(note, "  - ") for note in audit.notes]),
        Section(f"Classes in {main.split.name}", list(_classes(audit))),
        Section("mAP50 lost to", _losses(main)),
        Section("Confused classes", _confusions(main)),
        Section("Worst images", _worst_images(main)),
        Section("Suspect labels", list(_suspects(audit))),
    ]
    head = [Paragraph(f"{role}: {path}", style="path") for role, path in audit.inputs.items()]
    first = Section(" ".join(map(_headline, audit.evaluations)), head)
    return render("", [first, *(each for each in sections if each.paragraphs)]).lstrip()


def _headline(evaluation: Evaluation) -> str:
    name, images = (
        evaluation.split.name.capitalize(),
        counted(len(evaluation.split.images), "image"),
    )
    return f"{name}: mAP {_number(evaluation.map)}, mAP50 {_number(evaluation.map50)} ({images})."


def _steps(audit: Audit) -> Iterator[Paragraph]:
    for number, step in enumerate(audit.steps, 1):
        yield Paragraph(f"{step.title} (about +{step.gain:.2f} mAP)", f"  {number}. ")
        yield Paragraph(step.action, "     Next: ")
        yield Paragraph(" ".join(step.evidence), "     Seen: ")


def _classes(audit: Audit) -> Iterator[Paragraph]:
    main, *others = audit.evaluations
    present = [index for index, each in enumerate(main.classes) if each.ap is not None]
    shown = sorted(present, key=lambda index: main.classes[index].ap or 0)[:_CLASSES]
    rows = [["", "boxes", "AP", "AP50", *(f"{each.split.name} AP" for each in others)]]
    rows[0] += ["best threshold", "precision", "recall"]
    for index in shown:
        score = main.classes[index]
        precisions = score.ap, score.ap50, *(each.classes[index].ap for each in others)
        at_best = _number(score.threshold), _number(score.precision, 2), _number(score.recall, 2)
        rows.append([score.name, f"{score.boxes:,}", *map(_number, precisions), *at_best])
    yield from _table(rows) if shown else ()
    if len(present) > len(shown):
        yield Paragraph(f"These are the {len(shown)} worst of {len(present):,} classes.")
    sizes = [f"{size} {ap:.3f}" for size, ap in main.by_size.items() if ap is not None]
    if sizes:
        yield Paragraph(f"By size: {', '.join(sizes)}.")
    told = " ".join(line for step in audit.steps for line in step.evidence)
    for name in (main.classes[index].name for index in shown):
        reason = audit.class_reasons.get(name)
        if reason and f"{name}: {reason}" not in told:
            yield Paragraph(f"{name}: {reason}")


def _losses(main: Evaluation) -> list[Paragraph]:
    losses = sorted(main.losses.items(), key=lambda item: -item[1])
    most = max(losses[0][1], 0.05)
    width = max(len(loss.words) for loss, _ in losses)
    lines = (
        f"{loss.words:{width}}  {gain:.3f}  {'#' * round(_BAR * gain / most)}".rstrip()
        for loss, gain in losses
    )
    return [Paragraph(line, style="code") for line in lines if losses[0][1]]


def _confusions(main: Evaluation) -> list[Paragraph]:
    return [
        Paragraph(
            f"{each.labelled} is taken for {each.predicted}: "
            f"{counted(each.boxes, 'box', 'boxes')} ({each.share:.0%})"
        )
        for each in main.confusions[:_EXAMPLES]
        if each.share >= 0.01
    ]


def _worst_images(main: Evaluation) -> list[Paragraph]:
    images = main.split.images
    return [
        Paragraph(
            f"{images.files[each.row] or images.ids[each.row]}: {len(each.missed)} missed, "
            f"{len(each.false)} false, {len(each.found)} found",
            style="path",
        )
        for each in main.worst_images[:_EXAMPLES]
    ]


def _suspects(audit: Audit) -> Iterator[Paragraph]:
    likely = [each for each in audit.suspects if each.score >= LIKELY]
    if audit.suspects:
        counts = {kind.value: sum(each.kind is kind for each in likely) for kind in Kind}
        kinds = listing(f"{count:,} {kind}" for kind, count in counts.items() if count)
        first = f"{len(likely):,} likely ({kinds})" if likely else "None likely"
        yield Paragraph(f"{first}, of {len(audit.suspects):,} in all.")
        for each in likely[:_EXAMPLES]:
            place = f"{each.split}, {each.file or each.image_id}"
            yield Paragraph(f"{each.score:.2f}  {place}: {_proposal(each)}", style="path")
    elif not audit.suspect_notes:
        yield Paragraph("None was found.")
    yield from map(Paragraph, audit.suspect_notes)


def _proposal(suspect: Suspect) -> str:
    box = f"[{', '.join(f'{side:.0f}' for side in suspect.bbox)}]"
    if suspect.kind is Kind.MISSING_BOX:
        return f"{suspect.category} at {box} has no label"
    label = f"annotation {suspect.annotation_id} ({suspect.label_category})"
    if suspect.kind is Kind.WRONG_CLASS:
        return f"{label} looks like {suspect.category}"
    return f"{label} should be at {box}"


def _table(rows: Sequence[Sequence[str]]) -> Iterator[Paragraph]:
    """The first column has names, which may have wide letters. The others have numbers."""
    names = [printable(row[0]) for row in rows]
    name_width = max(map(cell_len, names))
    widths = [max(map(len, column)) for column in zip(*rows)][1:]
    for name, row in zip(names, rows):
        cells = [cell.rjust(width) for cell, width in zip(row[1:], widths)]
        padding = " " * (name_width - cell_len(name))
        yield Paragraph("  ".join([name + padding, *cells]), style="code")


def _number(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits}f}"
