"""What a config has lost of its base, and what it sets to no effect."""

from __future__ import annotations

import ast
import difflib
import re
from typing import Any, Iterator, Mapping

from mmguard.config.files import ConfigFile
from mmguard.config.rules.model import ConfigFacts, config_rule
from mmguard.config.tree import ABSENT, entries, is_known, literal, same, type_name, value_at
from mmguard.findings import Code, Finding, Fix, Severity, counted, listing
from mmguard.report.problems import problem

_OWN_JOB = {"NumClassCheckHook", "CheckInvalidLossHook", "NanGuardHook"}  # no training needs these
# Settings that keep a recipe stable, with what training does without them.
_SAFEGUARDS = {
    "optim_wrapper.clip_grad": "Gradients are no longer clipped",
    "optim_wrapper.paramwise_cfg": "Every weight now has the same learning rate and decay",
    "optimizer.paramwise_cfg": "Every weight now has the same learning rate and decay",
}


@config_rule
def lost_hooks(facts: ConfigFacts) -> Iterator[Finding]:
    """A list that keeps some of the hooks, or has none, was edited on purpose."""
    present = list(facts.config.get("custom_hooks") or ())
    for file in facts.file.files():
        own = _kinds(file.own.get("custom_hooks"))
        for origin, hooks in ("its base", file.base.get("custom_hooks")), _overwritten(file):
            kinds = _kinds(hooks) - _OWN_JOB
            lost = [hook for hook in hooks or () if _kinds([hook]) & kinds - _kinds(present)]
            is_deliberate = own & kinds or (file.is_stock and "NanGuardHook" not in own)
            if lost and own and not is_deliberate:
                count = counted(len(lost), "hook")
                yield problem(
                    Severity.WARNING,
                    Code.HOOKS_LOST,
                    f"custom_hooks in {file.name} replaces {count} of {origin}",
                    f"The run is without {listing(map(type_name, lost), 6)}, as a list is not "
                    "merged with the one before it.",
                    fix="List them too.",
                    fixes=[Fix(changes={"custom_hooks": [*lost, *present]})]
                    if is_known(lost)
                    else [],
                    count=len(lost),
                    settings=("custom_hooks",),
                )
                return


@config_rule
def lost_safeguards(facts: ConfigFacts) -> Iterator[Finding]:
    """``_delete_=True`` also takes what the user did not mean. Setting it to None is meant."""
    for path, effect in _SAFEGUARDS.items():
        for file in facts.file.files():
            before = value_at(file.base, path)
            is_lost = value_at(facts.config, path) is value_at(file.merged, path) is ABSENT
            if before and before is not ABSENT and is_lost and not file.is_stock:
                yield problem(
                    Severity.NOTE,
                    Code.SETTING_UNUSED,
                    f"_delete_ in {file.name} removes {path} of its base",
                    f"{effect}.",
                    fix="Set it again, unless that is meant.",
                    fixes=[Fix(changes={path: before})],
                    settings=(path,),
                )


@config_rule
def unused_settings(facts: ConfigFacts) -> Iterator[Finding]:
    read, foreign = facts.vocabulary
    used = {key: value for key, value in facts.config.items() if key in read}
    texts = ""
    for file in facts.file.files():
        if file.is_stock or not file.text:
            continue
        texts += file.text
        nodes = ast.walk(ast.parse(file.text))
        loaded = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
        for name, value in file.own.items():
            is_used = name in loaded or re.search(rf"(_base_\.|\${{){name}\b", texts)
            if name in read or is_used or not is_known(value):
                continue
            near = difflib.get_close_matches(
                name, [key for key in read if "tta" not in key], 1, 0.87
            )
            if name in foreign and value and not any(same(value, v) for *_, v in entries(used)):
                why = "It belongs to the other generation of MMDetection."
                yield _unused(file, name, why, f"Set {foreign[name]} in its place.", {})
            elif name in file.base:
                yield from _stale(
                    file, name, {k: file.base[k] for k in read if k in file.base}, used
                )
            elif near and near[0] not in file.own:
                yield _unused(
                    file, name, "Nothing reads that name.", f"Did you mean {near[0]}?", {}
                )


def _stale(file: ConfigFile, name: str, base: Any, used: Any) -> Iterator[Finding]:
    """The base has copied the variable's old value into its settings, and there it stays."""
    old, new, changes = file.base[name], file.merged[name], {}
    words = set(name.split("_"))
    for path, key, value in () if same(old, new) else entries(base):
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
        why = f"Its base has already copied the old value to {listing(changes, 3)}."
        yield _unused(file, name, why, "Set it where it is used.", changes)


def _unused(file: ConfigFile, name: str, why: str, fix: str, changes: Mapping[str, Any]) -> Finding:
    subject, fixes = f"{name} in {file.name} has no effect", [Fix(changes=changes)]
    return problem(
        Severity.WARNING, Code.SETTING_UNUSED, subject, why, fix=fix, fixes=fixes, settings=(name,)
    )


def _overwritten(file: ConfigFile) -> tuple[str, Any]:
    """Return the hooks of an earlier assignment in the same file."""
    statements = ast.parse(file.text).body if "custom_hooks" in file.own else []
    assigned = [
        statement
        for statement in statements
        if isinstance(statement, ast.Assign)
        and getattr(statement.targets[0], "id", "") == "custom_hooks"
    ]
    hooks = literal(assigned[0].value) if assigned[1:] else None
    return (f"line {assigned[0].lineno}", hooks) if isinstance(hooks, list) else ("", None)


def _kinds(hooks: Any) -> set[str]:
    return {type_name(hook) for hook in hooks or () if isinstance(hook, dict)}
