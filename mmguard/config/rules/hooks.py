"""The hooks of a config: the guard's options, and hooks of the base that were lost."""

from __future__ import annotations

import ast
import difflib
from typing import Any, Iterator

from mmguard.config.files import ConfigFile
from mmguard.config.read import ABSENT, literal
from mmguard.config.rules.base import Settings, rule
from mmguard.config.tree import is_known, type_name, walk
from mmguard.findings import Code, Finding, Fix, GuardError, Severity, counted, listing
from mmguard.options import Options
from mmguard.report.problems import problem

_NOT_NEEDED = {"NumClassCheckHook", "CheckInvalidLossHook", "NanGuardHook"}


@rule(Code.HOOKS_LOST)
def lost_hooks(settings: Settings) -> Iterator[Finding]:
    """Your `custom_hooks` replaces the list of the base config, so hooks such as `EMAHook` are
    lost. An empty list, or a list that keeps some of the base's hooks, is treated as intended.
    """
    present = list(settings.config.get("custom_hooks") or ())
    for file in settings.file.files():
        own = _kinds(file.own.get("custom_hooks"))
        for origin, hooks in ("its base", file.base.get("custom_hooks")), _overwritten(file):
            kinds = _kinds(hooks) - _NOT_NEEDED
            lost = [hook for hook in hooks or () if _kinds([hook]) & kinds - _kinds(present)]
            is_deliberate = own & kinds or (file.is_stock and "NanGuardHook" not in own)
            if lost and own and not is_deliberate:
                changes = {"custom_hooks": [*lost, *present]} if is_known(lost) else {}
                yield problem(
                    Severity.WARNING,
                    Code.HOOKS_LOST,
                    f"custom_hooks in {file.name} replaces {counted(len(lost), 'hook')} of "
                    f"{origin}",
                    "Lists are not merged, so training runs without "
                    f"{listing(map(type_name, lost), 6)}.",
                    fix="Add them to your list.",
                    fixes=[Fix(changes=changes)],
                    count=len(lost),
                    settings=("custom_hooks",),
                )
                return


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


@rule(Code.HOOK_OPTION)
def hook_options(settings: Settings) -> Iterator[Finding]:
    """`NanGuardHook` has an unknown option, or an option with an invalid value."""
    hooks = {key: settings.config.get(key) for key in ("custom_hooks", "default_hooks")}
    for path, node in walk(hooks):
        if type_name(node) == "NanGuardHook":
            for name, value in node.items():
                if name not in ("type", "priority", "_scope_"):
                    yield from _check_option(path, name, value)


def _check_option(path: str, name: str, value: object) -> Iterator[Finding]:
    try:
        Options.parse("NanGuardHook", {name: value}, ["priority"])
    except GuardError as error:
        known = [*Options.__dataclass_fields__, "priority"]
        near = [] if name in known else difflib.get_close_matches(name, known, 1)
        yield problem(
            Severity.ERROR,
            Code.HOOK_OPTION,
            "NanGuardHook has an invalid option",
            str(error),
            fixes=[Fix(changes={f"{path}.{name}": ABSENT, f"{path}.{n}": value}) for n in near],
            settings=(f"{path}.{name}",),
        )
