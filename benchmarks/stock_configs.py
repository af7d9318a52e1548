"""False alarms: the rules that need no data, over every config that ships with a package.

Each finding is printed. Configs that need a package which is not installed are left out.
"""

from __future__ import annotations

import argparse
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from mmguard.check import command
from mmguard.check.project import Failure, Rehearsal, Skipped
from mmguard.check.result import Review
from mmguard.check.rules.stepping import check_schedule
from mmguard.config.tree import plain
from mmguard.findings import Severity
from mmguard.integrations import installed_generation
from mmguard.integrations.mmdet.adapter import quietly
from mmguard.integrations.mmdet.config_files import read_with_lineage

COCO_IMAGES = 117_266


def check_without_data(setup, config, file=None) -> Review:
    """The schedule is stepped as for COCO on 8 GPUs."""
    config = plain(dict(setup.activate(config).items()))
    rehearsal, review = Rehearsal(setup, config, *filter(None, [file])), Review()
    if rehearsal.splits:
        review.add(command.check_without_data(rehearsal))
    if "train" in rehearsal.splits:
        with suppress(Skipped):
            review.add(check_schedule(rehearsal, COCO_IMAGES // 8))
    return review


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="*", default=["mmdet"])
    setup = import_module(f"mmguard.integrations.{installed_generation()}.setup")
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
            except Failure as failure:
                review = Review(problems=[failure.problem])
            checked, alarms = checked + 1, alarms + (not review.passes(strict=True))
            notes += bool(review.count(Severity.NOTE))
            for item in review.problems:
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
