"""The class list, against the categories of the annotation file."""

from __future__ import annotations

import difflib
import unicodedata
from collections import Counter
from typing import Iterator, Mapping, Sequence

import numpy as np

from mmguard.check.project import Annotations, Project
from mmguard.check.runner import Needs, check, for_each_dataset
from mmguard.data.source import Form, Source
from mmguard.data.table import Table
from mmguard.findings import Code, Facts, Finding, Fix, Severity, counted, listing
from mmguard.integrations.mmdet.classes import class_changes
from mmguard.report.problems import examples, problem

_MAX_COMPARED = 200  # names, beyond which only case and spacing make a near match


@check("the class lists", Needs.ANNOTATIONS, Code.CLASS_LIST)
@for_each_dataset
def class_list(project: Project, part: Annotations) -> Iterator[Finding]:
    """The class list contains a name twice, or is a string. `('cat')` is a string: write
    `('cat',)`.
    """
    source = part.source
    if isinstance(source.classes, str):
        yield problem(
            Severity.ERROR,
            Code.CLASS_LIST,
            f"the class list is the string {source.classes!r}",
            "It must be a tuple, or the path of a file. A tuple with one name needs a comma.",
            fix=_paste(source, source.names),
            fixes=_listing(source, source.names),
            settings=(source.setting,),
        )
    twice = [name for name, times in Counter(source.names).items() if times > 1]
    if twice and not source.default_classes:
        yield problem(
            Severity.ERROR,
            Code.CLASS_LIST,
            f"the class list has {quoted_names(twice)} more than once",
            fix=_paste(source, list(dict.fromkeys(source.names))),
            fixes=_listing(source, list(dict.fromkeys(source.names))),
            settings=(source.setting,),
        )


@check("the class names", Needs.ANNOTATIONS, Code.CLASS_NAMES)
@for_each_dataset
def names_in_file(project: Project, part: Annotations) -> Iterator[Finding]:
    """A name in the class list is not in the annotations. Usually it is misspelled, or your list
    never reaches the dataset. The COCO loader then shifts the labels, and the metric fails. The
    message gives the list to paste.

    It is also reported for two COCO categories with the same name, and for a VOC object whose name
    is almost a listed one. It is fine to list only some of a file's classes.
    """
    if part.as_coco:
        yield from (f for f in compare_names(part.as_coco) if f.code is Code.CLASS_NAMES)
    elif part.table and part.source.form is not Form.OTHER:
        for found in compare_names(part.table):
            yield _with_related_fixes(project, part.source, found)


def _with_related_fixes(project: Project, source: Source, found: Finding) -> Finding:
    """A new class list needs heads of its length. Other datasets may need the list too."""
    if not found.config_fixes:
        return found
    changes, count = dict(found.config_fixes[0].changes), found.facts.classes
    wrong = [path for path, value in project.class_counts().items() if value != count]
    if count and wrong:
        changes.update(class_changes(project.model_config, wrong, count))
    fixes, names = [Fix(changes=changes)], changes[f"{source.key_path}.{source.class_key}"]
    if len(names) == len(source.names) or source.default_classes:  # else others may have more
        alike = (p.source for p in project.annotations() if p.source.classes == source.classes)
        for_all = {**{f"{s.key_path}.{s.class_key}": names for s in alike}, **changes}
        if for_all != changes:
            fixes.append(Fix(changes=for_all))
    return found.with_config_fixes(fixes)


def compare_names(table: Table) -> Iterator[Finding]:
    """Compare the list with the names in a COCO file, or in VOC's."""
    source, categories = table.source, table.categories
    if any("\ufffd" in name for name in categories):  # the encoding is reported
        return
    counts = np.bincount(table.category[table.category >= 0], minlength=len(categories))
    boxes = dict(zip(categories, counts.tolist()))
    absent = [name for name in source.names if name not in boxes]
    unlisted = [name for name in boxes if name not in source.names]
    near = _near(absent, unlisted)
    if source.form is Form.COCO:
        yield from _check_coco(table, boxes, absent, near)
        spelled = {folded(name): name for name in source.names if name in boxes}
        twins = ((name, spelled[folded(name)]) for name in unlisted if folded(name) in spelled)
        yield from _misspelled(table, {n: meant for n, meant in twins if boxes[n] <= boxes[meant]})
        return
    if absent and unlisted and (near or source.default_classes or len(absent) == len(source.names)):
        effect = "The loader drops the objects whose name is not in the list."
        yield _absent(table, Severity.ERROR, boxes, absent, near, effect)
        return
    # In VOC each object spells its name out, so a slip may be in just one of them.
    slips = {
        name: meant
        for name, meant in _near(unlisted, source.names).items()
        if _plain(name) == _plain(meant) or boxes[name] * 20 <= boxes.get(meant, 0)
    }
    yield from _misspelled(table, slips)


def folded(name: str) -> str:
    return name.strip().casefold()


def _misspelled(table: Table, slips: Mapping[str, str]) -> list[Finding]:
    return table.about_boxes(
        Severity.WARNING,
        Code.CLASS_NAMES,
        np.isin(table.category, [n for n, name in enumerate(table.categories) if name in slips]),
        "whose name is probably misspelled",
        lambda row: f"is named {table.name(row)!r}, not {slips[table.name(row)]!r}",
        "The loader drops such boxes silently.",
        fix="Spell the name as the class list does.",
    )


def learned_names(table: Table) -> tuple[str, ...]:
    """Return the class that each label really stands for."""
    if table.source.form is not Form.COCO:
        return table.source.names
    return tuple(name for name, label in zip(table.categories, table.labels) if label >= 0)


def _check_coco(
    table: Table, boxes: Mapping[str, int], absent: list[str], near: Mapping[str, str]
) -> Iterator[Finding]:
    source, learned = table.source, learned_names(table)
    listed = tuple(dict.fromkeys(source.names))
    moved = [
        (label, *pair) for label, pair in enumerate(zip(listed, learned)) if len(set(pair)) > 1
    ]
    texts = [f"label {n} is called {called!r}, but learns {real!r}." for n, called, real in moved]
    twice = [name for name, times in Counter(learned).items() if times > 1]
    if twice:
        yield problem(
            Severity.ERROR,
            Code.CLASS_NAMES,
            f"{source.title} has several categories named {quoted_names(twice)}",
            f"Each gets a label, which makes {len(learned)} for a list of {len(listed)}.",
            fix="Remove or rename the extra one. In a Roboflow export, that is category 0.",
            count=len(twice),
            files=(source.ann_file,),
        )
    elif absent:
        harmful = near or moved or not learned or source.metric.coco or source.default_classes
        effect = f"The labels shift: {texts[0]}" if texts else ""
        severity = Severity.ERROR if harmful else Severity.WARNING
        yield _absent(table, severity, boxes, absent, near, effect)
    elif moved:
        yield problem(
            Severity.WARNING,
            Code.CLASS_ORDER,
            f"the class list has a different order than the categories of {source.title}",
            *examples(texts, len(texts)),
            "Labels follow the file, so the mAP is right, but predictions get the wrong names.",
            fix=_paste(source, learned),
            fixes=_listing(source, learned),
            count=len(moved),
            settings=(source.setting,),
        )


def _absent(
    table: Table,
    severity: Severity,
    boxes: Mapping[str, int],
    absent: list[str],
    near: Mapping[str, str],
    effect: str,
) -> Finding:
    source = table.source
    is_foreign = source.default_classes and len(absent) > len(source.names) / 2
    near = {} if is_foreign else near
    texts = ["{} is not there. Did you mean {}?".format(*_apart(*pair)) for pair in near.items()]
    texts = examples(texts, len(texts))
    others = [name for name in absent if name not in near]
    if others:
        texts.append(
            f"It lacks {quoted_names(others)}. It has {quoted_names(list(boxes)) or 'none'}."
        )
    meant = [near.get(name, name) for name in source.names]
    if is_foreign or not set(meant) & set(boxes):
        meant = [name for name in boxes if boxes[name] or name not in table.groups]
        meant = meant if source.form is Form.COCO else sorted(meant)
    elif source.form is Form.COCO:
        meant = [name for name in boxes if name in meant]
    fix = _paste(source, meant) if meant else "Is this the right file?"
    if meant and len(meant) != len(source.names):
        fix = f"Set num_classes={len(meant)} in the model. {fix}"
    return problem(
        severity,
        Code.CLASS_NAMES,
        f"{source.title} lacks {len(absent):,} of the {counted(len(source.names), 'class name')}",
        origin_of_list(source),
        *texts,
        effect,
        fix=fix,
        fixes=_listing(source, meant) if meant else (),
        count=len(absent),
        facts=Facts(classes=len(meant)),
        settings=(source.setting,),
        files=(source.ann_file,),
    )


def origin_of_list(source: Source) -> str:
    if not source.default_classes:
        return ""
    stray = f" {source.stray_classes} is not passed to the dataset." if source.stray_classes else ""
    return f"The dataset gets no class list, so it uses the default list of {source.kind}.{stray}"


def _near(names: Sequence[str], candidates: Sequence[str]) -> dict[str, str]:
    """Return the candidate that each name was probably meant to be."""
    plain = {_plain(candidate): candidate for candidate in candidates}
    matches = {}
    for index, name in enumerate(names):
        if _plain(name) in plain:
            matches[name] = plain[_plain(name)]
        elif index < _MAX_COMPARED:
            for close in difflib.get_close_matches(_plain(name), plain, 1, 0.72):
                matches[name] = plain[close]
    return matches


def _plain(name: str) -> str:
    folded = unicodedata.normalize("NFKC", name).casefold()
    return "".join(filter(str.isalnum, folded)) or folded


def _apart(one: str, other: str) -> tuple[str, str]:
    """Quote two names so that they look different, as two ways to write an accent do not."""
    show = (
        ascii if len({unicodedata.normalize("NFC", name) for name in (one, other)}) == 1 else repr
    )
    return show(one), show(other)


def quoted_names(names: Sequence[str]) -> str:
    return listing(map(repr, names), 5)


def _paste(source: Source, names: Sequence[str]) -> str:
    return f"Add this to the dataset:\n{source.class_option.format(repr(tuple(names)))}"


def _listing(source: Source, names: Sequence[str]) -> list[Fix]:
    return [Fix(changes={f"{source.key_path}.{source.class_key}": tuple(names)})]
