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
    confusions = [each for each in main.confusions[:_EXAMPLES] if each.share >= 0.01]
    sections = [
        Section("What to do next", list(_steps(audit))),
        Section("Notes", [Paragraph(note, "  - ") for note in audit.notes]),
        Section(f"Classes in {main.split.name}", list(_classes(audit))),
        Section("The mAP50 that each kind of error costs", _losses(main)),
        Section("Confused classes", [Paragraph(str(each)) for each in confusions]),
        Section("Worst images", _worst_images(main)),
        Section("Suspect labels", list(_suspects(audit))),
    ]
    head = [Paragraph(f"{role}: {path}", style="path") for role, path in audit.inputs.items()]
    first = Section(" ".join(map(_headline, audit.evaluations)), head)
    return render("", [first, *(each for each in sections if each.paragraphs)]).lstrip()


def _headline(evaluation: Evaluation) -> str:
    name = evaluation.split.name.capitalize()
    images = counted(len(evaluation.split.images), "image")
    return f"{name}: mAP {_number(evaluation.map)}, mAP50 {_number(evaluation.map50)} ({images})."


def _steps(audit: Audit) -> Iterator[Paragraph]:
    for number, step in enumerate(audit.steps, 1):
        gain = f" (about +{step.gain:.2f} mAP)" if step.gain else ""
        yield Paragraph(step.title + gain, f"  {number}. ")
        yield Paragraph(step.action, "     Next: ")
        yield Paragraph(" ".join(step.evidence), "     Seen: ")


def _classes(audit: Audit) -> Iterator[Paragraph]:
    main, *others = audit.evaluations
    present = main.scored
    shown = present[:_CLASSES]
    rows = [["", "boxes", "AP", "AP50", *(f"{each.split.name} AP" for each in others)]]
    rows[0] += ["best threshold", "precision", "recall"]
    for score in shown:
        index = main.split.categories.index(score.name)
        precisions = score.ap, score.ap50, *(each.classes[index].ap for each in others)
        at_best = _number(score.threshold), _number(score.precision, 2), _number(score.recall, 2)
        rows.append([score.name, f"{score.boxes:,}", *map(_number, precisions), *at_best])
    yield from _table(rows) if shown else ()
    if len(present) > len(shown):
        yield Paragraph(f"These are the {len(shown)} worst of {len(present):,} classes.")
    sizes = [
        f"{size} {ap:.3f} ({counted(main.boxes_by_size[size], 'box', 'boxes')})"
        for size, ap in main.by_size.items()
        if ap is not None
    ]
    if sizes:
        yield Paragraph(f"By size, divided at 32 and 96 px: {', '.join(sizes)}.")
    told = " ".join(line for step in audit.steps for line in step.evidence)
    for name in (score.name for score in shown):
        reason = audit.class_reasons.get(name)
        if reason and reason not in told:
            yield Paragraph(f"{name}: {reason}")


def _losses(main: Evaluation) -> list[Paragraph]:
    losses = [(loss.value.replace("-", " "), gain) for loss, gain in main.losses.items()]
    losses.sort(key=lambda item: -item[1])
    most = max(losses[0][1], 0.05)
    width = max(len(loss) for loss, _ in losses)
    lines = (
        f"{loss:{width}}  {gain:.3f}  {'#' * round(_BAR * gain / most)}".rstrip()
        for loss, gain in losses
    )
    return [Paragraph(line, style="code") for line in lines if losses[0][1]]


def _worst_images(main: Evaluation) -> list[Paragraph]:
    images = main.split.images
    return [
        Paragraph(
            f"{images.files[each.row] or images.ids[each.row]}: {len(each.missed)} missed, "
            f"{len(each.false)} wrong, {len(each.found)} right",
            style="path",
        )
        for each in main.worst_images[:_EXAMPLES]
    ]


def _suspects(audit: Audit) -> Iterator[Paragraph]:
    likely = [each for each in audit.suspects if each.score >= LIKELY]
    if audit.suspects:
        counts = {kind.value: sum(each.kind is kind for each in likely) for kind in Kind}
        kinds = listing(f"{count:,} {kind}" for kind, count in counts.items() if count)
        yield Paragraph(
            f"{counted(len(audit.suspects), 'suspect')}, of which {len(likely):,} with a score of "
            f"{LIKELY} or more{kinds and f': {kinds}'}."
        )
        for each in likely[:_EXAMPLES]:
            place = f"{each.split}, {each.file or each.image_id}"
            yield Paragraph(f"{each.score:.2f}  {place}: {_proposal(each)}", style="path")
    elif not audit.suspect_notes:
        yield Paragraph("None was found.")
    for note, *command in (each.split("\n") for each in audit.suspect_notes):
        yield from [Paragraph(note), *(Paragraph(line, "    ", "code") for line in command)]


def _proposal(suspect: Suspect) -> str:
    box = f"[{', '.join(f'{side:.0f}' for side in suspect.bbox)}]"
    if suspect.kind is Kind.MISSING_BOX:
        return f"{suspect.category} at {box} may lack its label"
    label = f"{suspect.label_name} ({suspect.label_category})"
    if suspect.kind is Kind.WRONG_CLASS:
        return f"{label} looks like {suspect.category}"
    return f"{label} may belong at {box}"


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
