"""False alarms: the rules that need no data, over every config that ships with a package.

Each error and warning is printed. Configs that need a package which is not installed are left out.
"""

from __future__ import annotations

import argparse
from importlib import import_module
from pathlib import Path

from mmguard.integrations import installed_generation
from mmguard.integrations.mmdet.adapter import quietly
from mmguard.integrations.mmdet.preflight.config import check_config
from mmguard.integrations.mmdet.preflight.data_stage import DataStage
from mmguard.integrations.mmdet.preflight.job import Job
from mmguard.preflight.review import Review
from mmguard.report.problems import Severity


def check_without_data(setup, config) -> Review:
    job = Job(setup, config, Review(), True, print)
    job.review.add(check_config(setup, config))
    DataStage(job).compare()
    return job.review


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="*", default=["mmdet"])
    setup = import_module(f"mmguard.integrations.{installed_generation()}.setup")
    for package in parser.parse_args().packages:
        if package in ("mmyolo", "mmrotate"):
            for part in ("models", "datasets"):
                import_module("tests.support.relatives").relative(f"{package}.{part}")
        root = Path(import_module(package).__file__).parent / ".mim/configs"
        checked = alarms = 0
        for file in sorted(set(root.rglob("*.py")) - set(root.glob("_base_/**/*.py"))):
            try:
                with quietly():
                    config = setup.activate(setup.read_config(str(file)))
            except (ImportError, FileNotFoundError):
                continue
            if list(setup.splits(config)):
                review = check_without_data(setup, config)
                checked, alarms = checked + 1, alarms + (not review.passes(strict=True))
                for item in review.problems:
                    if item.severity is not Severity.NOTE:
                        print(f"{file.relative_to(root)}: [{item.code.value}] {item.subject}")
        print(f"{package}: {alarms} of {checked} configs have an error or a warning", flush=True)


if __name__ == "__main__":
    main()
