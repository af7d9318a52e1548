"""What the labels stand for: in each split, and for the heads of the model."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Iterator, Mapping

import numpy as np

from mmguard.check.project import Annotations, Project, cached
from mmguard.check.rules.annotations import dataset_builds, is_whole_split
from mmguard.check.rules.classes import compare_names, learned_names, origin_of_list, quoted_names
from mmguard.check.rules.overlap import val_is_train
from mmguard.check.runner import Needs, check, for_each_dataset
from mmguard.codes import Code
from mmguard.config.dialects import Config
from mmguard.config.tree import entries
from mmguard.data.source import Form, Source
from mmguard.findings import Action, Finding, Fix, Severity, counted, listing
from mmguard.integrations.mmdet.advice import ADVICE
from mmguard.integrations.mmdet.classes import class_changes, configured_label_space
from mmguard.report.problems import examples, problem
from mmguard.targets.labels import advise_on_labels, check_num_classes

_MAX_TOKENS = 256
# With a language model, labels are positions in a prompt. A tracker follows a single class.
_FREE_CLASSES = "language_model", "tracker"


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
        errors = [item for item in compare_names(table) if item.severity is Severity.ERROR]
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
        f"The list is {quoted_names(source.names)}.",
        origin_of_list(source),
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
    a note. It is a warning if `reduce_zero_label=True` leaves the last class of the semantic masks
    without a pixel.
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
                f"the {split} set has no box of {quoted_names(names)}",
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
