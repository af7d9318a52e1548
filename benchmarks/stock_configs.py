"""False alarms: the rules that need no data, over every config that ships with a package.

Each finding is printed. Configs that need a package which is not installed are left out.
"""

from __future__ import annotations

import argparse
from importlib import import_module
from pathlib import Path

from mmguard.check.project import Project
from mmguard.check.result import Result, merged
from mmguard.check.runner import Needs, all_checks, run_checks
from mmguard.config.files import NO_FILE
from mmguard.config.tree import plain
from mmguard.findings import Severity
from mmguard.integrations.mmdet.adapter import quietly
from mmguard.integrations.mmdet.config_files import read_with_lineage
from mmguard.integrations.mmdet.framework import installed_framework

COCO_IMAGES = 117_266


class OnCoco(Project):
    """Its schedule is stepped as for COCO on 8 GPUs."""

    def _count_training_samples(self) -> int:
        return COCO_IMAGES // 8


def check_without_data(setup, config, file=NO_FILE) -> Result:
    project = OnCoco(setup, plain(dict(setup.activate(config).items())), file, reads_data=False)
    for outcome in run_checks(
        project, all_checks(Needs.SETTINGS, Needs.ANNOTATIONS, Needs.SCHEDULE)
    ):
        if outcome.crash:
            raise outcome.crash
    return Result(findings=merged(project.findings), strict=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="*", default=["mmdet"])
    setup = installed_framework()
    for package in parser.parse_args().packages:
        if package in ("mmyolo", "mmrotate"):
            for part in ("models", "datasets"):
                import_module("tests.support.relatives").relative(f"{package}.{part}")
        root = Path(import_module(package).__file__).parent / ".mim/configs"
        checked = alarms = notes = 0
        for file in sorted(set(root.rglob("*.py")) - set(root.glob("_base_/**/*.py"))):
            try:
                with quietly():
                    config, lineage = read_with_lineage(setup, str(file))
                    if not setup.dialect.datasets(config):
                        continue
                    review = check_without_data(setup, config, lineage)
            except (ImportError, FileNotFoundError):
                continue
            checked, alarms = checked + 1, alarms + (not review.passed)
            notes += bool(review.count(Severity.NOTE))
            for item in review.findings:
                print(
                    f"{file.relative_to(root)}: {item.severity.value}",
                    item.code.value,
                    item.subject,
                )
        print(
            f"{package}: {alarms} of {checked} configs have an error or a warning, {notes} a note",
            flush=True,
        )


if __name__ == "__main__":
    main()
