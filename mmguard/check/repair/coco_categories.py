"""Bring the categories of a COCO file in line with the class list and with the other files.

No category that has boxes is merged or removed, and none gets another id.
"""

from __future__ import annotations

import difflib
from typing import Any, Mapping, NamedTuple, Sequence

from mmguard.check.repair.coco_file import CATEGORIES, CocoFile, Entry
from mmguard.check.repair.coco_ids import fresh_ids, link_of
from mmguard.check.repair.log import Reason
from mmguard.check.rules.classes import folded
from mmguard.data.ids import shift_of


class Classes(NamedTuple):
    """What a file's categories should be.

    Attributes:
        order: Empty if the categories must stay as they are, as weights have learned them.
        elsewhere: Those of the other files by name, if they have a listed class that this lacks.
    """

    order: Sequence[str]
    elsewhere: Mapping[str, Entry]


def names_of(categories: Sequence[Entry]) -> list[str]:
    return [str(entry.get("name")) for entry in categories]


def ids_by_name(file: CocoFile) -> dict[str, Any]:
    """Of two categories with one name, take the one that has boxes."""
    used = set(link_of(file, CATEGORIES).rows.tolist())
    rows = sorted(range(len(file.categories)), key=used.__contains__)
    entries = [file.categories[row] for row in rows]
    return {name: entry.get("id") for name, entry in zip(names_of(entries), entries)}


def adopt(file: CocoFile, listed: Sequence[str], elsewhere: Mapping[str, Entry]) -> None:
    """Exports leave out a class of which a split has no box, and that shifts its labels."""
    own = dict(zip(names_of(file.categories), file.categories))
    spare = {name: entry for name, entry in own.items() if name not in listed}
    shared = own.keys() & elsewhere.keys()
    agree = all(own[name].get("id") == elsewhere[name].get("id") for name in shared)
    for name in dict.fromkeys(name for name in listed if name in elsewhere and name not in own):
        key = elsewhere[name].get("id")
        near = [n for n in spare if difflib.get_close_matches(folded(name), [folded(n)], 1, 0.8)]
        twins = [n for n in near if folded(n) == folded(name) and n not in elsewhere]
        is_taken = any(entry.get("id") == key for entry in file.categories)
        if len(twins) == 1:
            file.set(CATEGORIES, spare.pop(twins[0]), "name", name, Reason.NAME)
        elif shared and not near and not (agree and is_taken):
            link = link_of(file, CATEGORIES)
            is_usable = agree and type(key) is int
            new = key if is_usable else next(fresh_ids([*link.ids, *link.references]))
            file.categories.append(dict(elsewhere[name], id=new))
            file.note(Reason.CATEGORY, CATEGORIES, None, dict(file.categories[-1]))


def drop_project(file: CocoFile) -> None:
    """A Roboflow export has its project as a first category, often under the name of a class."""
    link, names = link_of(file, CATEGORIES), names_of(file.categories)
    if names[1:] and names[0] in names[1:] and not (link.shadowed.any() or shift_of(link)):
        is_used = link.ids[0] in link.references or file.is_referred_to(link.ids[0])
        if file.categories[0].get("supercategory") == "none" and not is_used:
            file.drop(CATEGORIES, {0: Reason.SPARE})


def order(file: CocoFile, classes: Sequence[str]) -> None:
    """The loader numbers the classes in the file's order."""
    categories, ranks = file.categories, {name: n for n, name in reversed(list(enumerate(classes)))}
    names, link = names_of(categories), link_of(file, CATEGORIES)
    places = [row for row, name in enumerate(names) if name in ranks]
    if link.shadowed.any() or shift_of(link):
        return
    ordered = [categories[row] for row in sorted(places, key=lambda row: ranks[names[row]])]
    for row, entry in zip(places, ordered):
        categories[row] = entry
    if names_of(categories) != names:
        file.note(Reason.ORDER, CATEGORIES, names, names_of(categories))
