"""The arguments and the output that the commands share."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Callable


def add_options(parser: argparse.ArgumentParser, page: str) -> None:
    """``page`` says what ``--html`` writes."""
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action="append",
        default=[],
        type=_assignment,
        metavar="KEY=VALUE",
        help="change the config, as with tools/train.py",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument("--html", type=_page_file, metavar="FILE", help=f"write {page}")


def _assignment(text: str) -> str:
    if "=" not in text:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, found {text!r}")
    return text


def _page_file(text: str) -> Path:
    """Refuse at once what would fail after the work, or would overwrite something else."""
    path = Path(text)
    if path.suffix.lower() not in (".html", ".htm"):
        raise argparse.ArgumentTypeError(f"expected a name that ends in .html, found {text!r}")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {path.parent}")
    return path


def print_answer(options: argparse.Namespace, result: object, dump: Callable[[], object]) -> None:
    print_text(json.dumps(dump(), indent=1) if options.json else str(result))
    if options.html:
        print(f"The report is in {options.html}", file=sys.stderr)


def print_text(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # a console may lack the letters of a name
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
