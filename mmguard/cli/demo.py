"""``mmguard demo``."""

from __future__ import annotations

import argparse
from pathlib import Path


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    about = "train a small detector on faulty data, without and with the guard"
    parser = commands.add_parser("demo", help=about, description=about)
    parser.add_argument(
        "--data", type=Path, metavar="DIR", help="a VOC-format folder to use in place of drawn data"
    )
    parser.add_argument(
        "--epochs", type=_positive, metavar="N", help="by default, about a minute's worth"
    )
    parser.add_argument(
        "--work-dir", type=Path, metavar="DIR", help="for logs; by default a new temporary folder"
    )
    parser.set_defaults(run=_run)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, found {text!r}")
    return int(text)


def _run(options: argparse.Namespace) -> int:
    from mmguard.demo import run_demo

    return 0 if run_demo(options.data, options.epochs, options.work_dir) else 1
