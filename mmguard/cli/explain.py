"""``mmguard explain``."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from mmguard.cli.shared import print_text
from mmguard.findings import GuardError
from mmguard.report.charts import require_matplotlib

if TYPE_CHECKING:
    from mmguard.explain.explanation import Explanation

_PAGE_START = b"<!doctype html"


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    about = "read a work folder, a training log or a pasted bug report, and say what went wrong"
    parser = commands.add_parser(
        "explain",
        help=about,
        description=about,
        epilog="Exit status 1: a failure or a lasting collapse was found, or a folder's run did "
        "not finish; 0: nothing is wrong; 2: nothing could be read.",
    )
    parser.add_argument(
        "log", metavar="WORK_DIR|LOG", help="a run's folder, a file, or - for standard input"
    )
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="also print statistics and all likely causes"
    )
    parser.add_argument("--json", action="store_true", help="print the answer for programs")
    parser.add_argument(
        "--html", metavar="FILE", type=Path, help="also write a page with the run's curves"
    )
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    from mmguard.explain.as_json import as_json
    from mmguard.explain.page import as_page

    page = options.html
    if page:
        _require_place_for(page)
        require_matplotlib()
    result = _explain(options.log)
    text = json.dumps(as_json(result), indent=1) if options.json else result.text(options.verbose)
    print_text(text)
    if page:
        page.write_bytes(as_page(result, page).encode("utf-8", "backslashreplace"))
    return 0 if result.passed else 1


def _explain(path: str) -> Explanation:
    from mmguard.explain.explanation import explain, explain_log

    if path != "-":
        return explain(path)
    with open(0, "rb", closefd=False) as stream:
        if stream.isatty():
            print("Paste the log, then press Ctrl-D (Windows: Ctrl-Z, Enter).", file=sys.stderr)
        return explain_log(stream, Path("standard input"))


def _require_place_for(page: Path) -> None:
    """A mistake such as ``--html train.log`` must not destroy the log."""
    if page.is_dir() or not page.parent.is_dir():
        why = "it is a folder" if page.is_dir() else "its folder does not exist"
        raise GuardError(f"cannot write {str(page)!r}: {why}")
    if page.is_file():
        with open(page, "rb") as file:
            if not _PAGE_START.startswith(file.read(len(_PAGE_START))):
                raise GuardError(f"will not overwrite {str(page)!r}, which is not an HTML page")
