"""The class list against the file's categories, against other splits, and against the heads."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections import Counter
from dataclasses import replace
from typing import Iterator, Mapping, Sequence

import numpy as np

from mmguard.check.project import Annotations, Project, cached
from mmguard.check.rules.annotations import dataset_builds, is_whole_split
from mmguard.check.rules.overlap import val_is_train
from mmguard.check.runner import Needs, check, for_each_dataset
from mmguard.config.dialects import Config
from mmguard.config.tree import entries
from mmguard.data.source import Form, Source
from mmguard.data.table import Table
from mmguard.findings import Action, Code, Facts, Finding, Fix, Severity, counted, listing
from mmguard.integrations.mmdet.advice import ADVICE
from mmguard.integrations.mmdet.classes import class_changes, configured_label_space
from mmguard.report.problems import examples, problem
from mmguard.targets.labels import advise_on_labels, check_num_classes

_MAX_COMPARED = 200  # names, beyond which only case and spacing make a near match
_MAX_TOKENS = 256
# With a language model, labels are positions in a prompt. A tracker follows a single class.
_FREE_CLASSES = "language_model", "tracker"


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
            f"the class list has {_quoted(twice)} more than once",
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
        yield from (f for f in _compare_names(part.as_coco) if f.code is Code.CLASS_NAMES)
    elif part.table and part.source.form is not Form.OTHER:
        for found in _compare_names(part.table):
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


def _compare_names(table: Table) -> Iterator[Finding]:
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


@cached
def _meanings(project: Project) -> list[tuple[Source, tuple[str, ...]]]:
    """Return what the labels of each dataset stand for.

    A class list with an error has no meanings. If its length is wrong too, it is left out.
    """
    found = []
    for source, table, *_ in project.annotations():
        if table is None or source.form is Form.OTHER:
            found.append((source, source.names))
            continue
        errors = [item for item in _compare_names(table) if item.severity is Severity.ERROR]
        if all(item.facts.classes == len(source.names) for item in errors):
            found.append((source, () if errors else learned_names(table)))
    return found


def _has_fixed_classes(project: Project) -> bool:
    return not any(map(project.has_part, _FREE_CLASSES))


@check("the order of the classes", Needs.ANNOTATIONS, Code.CLASS_ORDER, after=[dataset_builds])
def class_order(project: Project) -> Iterator[Finding]:
    """The COCO loader numbers the classes in the order of the file, not of your class list. If the
    two differ, predictions get the wrong names. If two splits differ, the mAP is wrong too, and it
    is an error.

    With `classwise=True`, category ids that are not ascending give each class the AP of another.
    """
    if not (_has_fixed_classes(project) and project.class_counts()):
        return
    meanings = [(source, names) for source, names in _meanings(project) if names]
    for source, names in meanings[1:]:
        first, expected = meanings[0]
        pairs = list(enumerate(zip(expected, names)))
        differing = [(label, one, other) for label, (one, other) in pairs if one != other]
        if not differing:
            continue
        # Other words for the same classes in the same order do no harm.
        moved = any(other in expected for _, _, other in differing)
        texts = (f"label {n} is {other!r} here, but {one!r} there." for n, one, other in differing)
        yield problem(
            Severity.ERROR if moved else Severity.NOTE,
            Code.CLASS_ORDER,
            f"labels mean different classes in {source.title} than in {first.title}",
            *examples(texts, len(differing)),
            fix="Give both the same class list. In COCO files, also put 'categories' in the same "
            "order, because that order decides the labels.",
            count=len(differing),
            splits=(source.split,),
            settings=(source.setting,),
        )


@check("num_classes", Needs.ANNOTATIONS, Code.NUM_CLASSES, after=[dataset_builds])
def num_classes(project: Project) -> Iterator[Finding]:
    """A head's `num_classes` differs from the length of the class list. The message names the head
    and the value to set.

    In a run, training stops as soon as a label is too high for the head although the dataset has
    that class. Dropping the label would train the model without the class.
    """
    if _has_fixed_classes(project):
        for source, _ in _meanings(project):
            yield from _compare_heads(source, project.class_counts(), project.model_config)


def _compare_heads(source: Source, counts: Mapping[str, int], model: Config) -> Iterator[Finding]:
    listed = len(source.names)
    wrong = {path: n for path, n in counts.items() if listed and n not in (listed, source.things)}
    if _may_list_more(source):  # then it is for the labels to show that a head is too small
        wrong = {path: count for path, count in wrong.items() if count > listed}
    if not wrong:
        return
    needed = source.things or listed
    too_few = min(wrong.values()) < needed
    if too_few:
        severity, effect = Severity.ERROR, "The model has no output for the last classes."
    elif source.metric.indexed:
        severity, effect = Severity.ERROR, "The metric fails when an extra label is predicted."
    else:
        severity, effect = Severity.WARNING, "The extra outputs learn nothing and have no name."
    keys = listing(f"{key}={needed}" for key in {path.rpartition(".")[2]: 0 for path in wrong})
    changes = class_changes(model, wrong, needed, listed - needed)
    advice = f"Set {keys} in each head. Or give the dataset the model's classes, as "
    advice += f"{source.class_option.format('(...)')}."
    if any("class_weight" in key for key in changes):
        advice += " class_weight needs a value for each class, and one more for the background."
    yield problem(
        severity,
        Code.NUM_CLASSES,
        f"the model does not have the {counted(needed, 'class', 'classes')} of the class list",
        f"{listing((f'{path} is {count}' for path, count in wrong.items()), 8)}.",
        f"The list is {_quoted(source.names)}.",
        _origin(source),
        effect,
        fix=advice,
        splits=(source.split,),
        fixes=[Fix(changes=changes)],
        count=len(wrong),
        action=Action.STOP if too_few and source.trains else Action.NONE,
    )


@check(
    "the boxes of each class",
    Needs.ANNOTATIONS,
    Code.CLASS_EMPTY,
    after=[class_order, num_classes, val_is_train],
)
def empty_classes(project: Project) -> Iterator[Finding]:
    """A class has boxes in the training set but none in the validation set, or the reverse. This is
    a note.
    """
    tables = {t.source.split: t for t in project.tables() if is_whole_split(project, t.source)}
    has_faults = any(
        f.severity is not Severity.NOTE and f.location.splits for f in project.findings
    )
    if has_faults or set(tables) != {"train", "val"} or not _has_fixed_classes(project):
        return
    train, val = (
        [table.categories[index] for index in np.unique(table.category[table.used])]
        for table in (tables["train"], tables["val"])
    )
    for split, has, lacks, effect in (
        ("training", val, train, "The model cannot learn such a class, so its AP is 0."),
        ("validation", train, val, "Such a class has no AP (-1 or nan), and the mAP ignores it."),
    ):
        names = [name for name in has if name not in lacks]
        if names:
            yield problem(
                Severity.NOTE,
                Code.CLASS_EMPTY,
                f"the {split} set has no box of {_quoted(names)}",
                effect,
                fix="Split the data so that both sets have every class.",
                count=len(names),
                splits=("val",),
                settings=(tables["val"].source.setting,),
            )


@check("the length of the prompt", Needs.ANNOTATIONS, Code.PROMPT_LENGTH, after=[dataset_builds])
def prompt_length(project: Project) -> Iterator[Finding]:
    """GLIP and Grounding DINO get all class names as one text, and yours have more tokens than the
    language model takes. mmguard counts words, so a list of rare words may pass and still be too
    long.
    """
    if "language_model" not in project.model_config:
        return
    settings = {key: value for _, key, value in entries(project.model_config)}
    limit = settings.get("max_text_len") or settings.get("max_tokens") or _MAX_TOKENS
    for source, _ in _meanings(project):
        words = (re.findall(r"[^\W_]+", re.sub(r"\(.*\)", "", name)) for name in source.names)
        tokens = 2 + sum(len(of_a_name) + 1 for of_a_name in words)
        is_chunked = not source.trains and (settings.get("chunked_size") or 0) > 0
        if source.form is not Form.OTHER and tokens > limit and not is_chunked:
            yield problem(
                Severity.ERROR,
                Code.PROMPT_LENGTH,
                f"the {len(source.names):,} class names make {tokens:,} tokens or more",
                f"The model takes {limit}. The last classes get no token, "
                "so they are never learned.",
                fix="Shorten the names. Or train with RandomSamplingNegPos on an ODVGDataset, "
                "and set model.test_cfg.chunked_size to evaluate.",
                splits=(source.split,),
                settings=(source.setting,),
            )


@check("the labels", Needs.ANNOTATIONS)
@for_each_dataset
def labels_in_range(project: Project, part: Annotations) -> list[Finding]:
    """Only a loader of the user's own can give labels that are not in its class list."""
    table, values = part.table, part.labels
    if not (table and values):
        return []
    space = configured_label_space(project.model_config, part.source.names, *project.label_options)
    seen = {values[index] for index in np.unique(table.category[table.used])} - space.ignored
    bad = sorted(label for label in seen if not space.accepts(label))
    too_few = check_num_classes(space, bad)
    if too_few:
        error = replace(too_few, subject=f"{table.source.title} has {too_few.subject}")
        return [replace(error, severity=Severity.ERROR)] if _may_list_more(table.source) else []
    shifted = bool(seen) and (min(seen), max(seen)) == (1, space.num_classes)
    return table.about_boxes(
        Severity.ERROR if shifted else Severity.WARNING,
        Code.LABEL_RANGE,
        table.used & np.isin(table.category, [values.index(label) for label in bad]),
        "with a label out of range",
        lambda row: f"is out of range: {space.expectation()}",
        fix=advise_on_labels(space, bad, seen, ADVICE),
        action=Action.DROP,
    )


def _may_list_more(source: Source) -> bool:
    """Some stock datasets list classes that they give no label, as MOT's and HRSC's do."""
    return source.form is Form.OTHER and source.default_classes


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
            f"{source.title} has several categories named {_quoted(twice)}",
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
        texts.append(f"It lacks {_quoted(others)}. It has {_quoted(list(boxes)) or 'none'}.")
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
        _origin(source),
        *texts,
        effect,
        fix=fix,
        fixes=_listing(source, meant) if meant else (),
        count=len(absent),
        facts=Facts(classes=len(meant)),
        settings=(source.setting,),
        files=(source.ann_file,),
    )


def _origin(source: Source) -> str:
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


def _quoted(names: Sequence[str]) -> str:
    return listing(map(repr, names), 5)


def _paste(source: Source, names: Sequence[str]) -> str:
    return f"Add this to the dataset:\n{source.class_option.format(repr(tuple(names)))}"


def _listing(source: Source, names: Sequence[str]) -> list[Fix]:
    return [Fix(changes={f"{source.key_path}.{source.class_key}": tuple(names)})]
