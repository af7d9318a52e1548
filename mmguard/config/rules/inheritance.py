"""Settings that have no effect, and those of the base that ``_delete_`` removes."""

from __future__ import annotations

import ast
import difflib
import re
from typing import Any, Iterator, Mapping

from mmguard.config.dialects import Config
from mmguard.config.files import ConfigFile
from mmguard.config.read import ABSENT
from mmguard.config.rules.base import Settings, rule
from mmguard.config.tree import entries, is_known, same, value_at
from mmguard.findings import Code, Finding, Fix, Severity, listing
from mmguard.report.problems import problem

# Settings that keep a recipe stable, with what training does without them.
_SAFEGUARDS = {
    "optim_wrapper.clip_grad": "Gradients are no longer clipped",
    "optim_wrapper.paramwise_cfg": "Every weight now has the same learning rate and decay",
    "optimizer.paramwise_cfg": "Every weight now has the same learning rate and decay",
}


@rule()
def lost_safeguards(settings: Settings) -> Iterator[Finding]:
    """``_delete_=True`` may remove more than the user meant. A value of None is intended."""
    for path, effect in _SAFEGUARDS.items():
        for file in settings.file.files():
            before = value_at(file.base, path)
            is_lost = value_at(settings.config, path) is value_at(file.merged, path) is ABSENT
            if before and before is not ABSENT and is_lost and not file.is_stock:
                yield problem(
                    Severity.NOTE,
                    Code.SETTING_UNUSED,
                    f"_delete_ in {file.name} removes {path} of its base",
                    f"{effect}.",
                    fix="Set it again, unless you meant to remove it.",
                    fixes=[Fix(changes={path: before})],
                    settings=(path,),
                )


@rule(Code.SETTING_UNUSED)
def unused_settings(settings: Settings) -> Iterator[Finding]:
    """A top-level name in your config has no effect. It is misspelled, or belongs to another
    version of MMDetection, or is a variable such as `train_pipeline` that the base config has
    already used.

    It is a note if `_delete_=True` has removed the base's `clip_grad` or `paramwise_cfg`.
    """
    read, foreign = settings.dialect.known_keys, settings.dialect.foreign_keys
    used = {key: value for key, value in settings.config.items() if key in read}
    texts = ""
    for file in settings.file.files():
        if file.is_stock or not file.text:
            continue
        texts += file.text
        nodes = ast.walk(ast.parse(file.text))
        loaded = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
        for name, value in file.own.items():
            is_used = name in loaded or re.search(rf"(_base_\.|\${{){name}\b", texts)
            if name in read or is_used or not is_known(value):
                continue
            near = difflib.get_close_matches(name, [k for k in read if "tta" not in k], 1, 0.87)
            if name in foreign and value and not any(same(value, v) for *_, v in entries(used)):
                why = f"{settings.dialect.name} does not read it. It belongs to another version."
                yield _unused(file, name, why, f"Set {foreign[name]} instead.", {})
            elif name in file.base:
                yield from _stale(
                    file, name, {k: file.base[k] for k in read if k in file.base}, used
                )
            elif near and near[0] not in file.own:
                yield _unused(file, name, "Nothing reads it.", f"Did you mean {near[0]}?", {})


def _stale(file: ConfigFile, name: str, base: Config, used: Config) -> Iterator[Finding]:
    """The base has copied the variable's old value into its settings, and there it stays."""
    old, new, changes = file.base[name], file.merged[name], {}
    if same(old, new):
        return
    words = set(name.split("_"))
    for path, key, value in entries(base):
        if not same(value, value_at(used, path)):
            continue
        is_related = words & set(key.split("_")) or isinstance(old, (list, dict))
        if same(value, old) and is_related:
            changes[path] = new
        elif isinstance(old, str) and old.endswith("/") and str(value).startswith(old):
            changes[path] = f"{new}{value[len(old) :]}"
        elif isinstance(old, dict) and isinstance(value, list) and isinstance(new, dict) and old:
            for index, item in enumerate(value):  # as with **img_norm_cfg
                if isinstance(item, dict) and all(same(item.get(k), v) for k, v in old.items()):
                    changes.update({f"{path}[{index}].{k}": v for k, v in new.items()})
    if changes:
        why = (
            f"Changing {name} does not update {listing(changes, 3)}: the base has already used it."
        )
        yield _unused(file, name, why, "Set the value where it is used.", changes)


def _unused(file: ConfigFile, name: str, why: str, fix: str, changes: Mapping[str, Any]) -> Finding:
    subject, fixes = f"{name} in {file.name} has no effect", [Fix(changes=changes)]
    return problem(
        Severity.WARNING, Code.SETTING_UNUSED, subject, why, fix=fix, fixes=fixes, settings=(name,)
    )
