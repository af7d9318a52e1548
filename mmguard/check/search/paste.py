"""Write a fix out so that the user can paste it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Mapping

from mmguard.check.project import Project
from mmguard.config.read import ABSENT
from mmguard.config.tree import changed, keys_of, same, value_at
from mmguard.config.write import as_command, as_options, as_python
from mmguard.findings import Finding, Fix
from mmguard.integrations.mmdet.config_files import with_options


def mirrored(project: Project, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Change the test split too, where it has the same value as the validation split."""
    config, both = project.config, dict(changes)
    for val, test in project.dialect.twin_keys:
        for path, value in changes.items():
            twin = path.replace(val, test, 1)
            if path.startswith(val) and value_at(config, test) not in (ABSENT, None):
                parents = (value_at(config, key.rpartition(".")[0] or key) for key in (path, twin))
                is_alike = same(value_at(config, path), value_at(config, twin))
                if is_alike and (value_at(config, path) is not ABSENT or same(*parents)):
                    both.setdefault(twin, value)
    return both


def with_paste(project: Project, found: Finding) -> Finding:
    """Write out the first fix: as options where they can express it, else as lines of a config."""
    config, file = project.config, project.file
    known = project.dialect.known_keys if config else ()
    usable = (
        fix for fix in found.config_fixes if all(keys_of(key)[0] in known for key in fix.changes)
    )
    fix = next(usable, None)
    if fix is None:
        return found.with_config_fixes(())
    changes = mirrored(project, fix.changes)
    options = as_options(changes)
    try:
        is_exact = same(with_options(project.framework, config, options), changed(config, changes))
    except Exception:  # the framework's parser refuses them
        is_exact = False
    own = file.own if file.path else config
    paste = as_command(options) if is_exact else as_python(changes, config, own, file.base)
    return replace(
        found, fixes=(Fix(fix.advice or found.advice, changes, fix.tested, tuple(paste)),)
    )
