"""``mmguard check``."""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from mmguard.cli.cpu import run_on_the_cpu
from mmguard.findings import Code, GuardError
from mmguard.options import suggest


def add_command(commands: Any) -> None:
    about = "find the mistakes in a config, its data and its checkpoint, before training"
    parser = commands.add_parser(
        "check",
        help=about,
        description=about,
        epilog="Run it from the folder that you train from. Exit status 1: errors were found; 0: "
        "none were; 2: it could not check. Configs and checkpoints can run code, as in training.",
    )
    parser.add_argument("config", metavar="CONFIG")
    parser.add_argument("--checkpoint", metavar="FILE", help="weights that you mean to test")
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action="append",
        default=[],
        type=_assignment,
        metavar="KEY=VALUE",
        help="change the config, as with tools/train.py",
    )
    parser.add_argument(
        "--gpus", type=_count, metavar="N", help="how many you will train on; by default 1"
    )
    parser.add_argument(
        "--ignore",
        nargs="+",
        action="append",
        default=[],
        type=_code,
        metavar="CODE",
        help="leave out the findings with this code",
    )
    parser.add_argument("--quick", action="store_true", help="open no image and run no batch")
    parser.add_argument("--strict", action="store_true", help="fail on warnings too")
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")
    parser.add_argument("--html", type=_page, metavar="FILE", help="write a report with pictures")
    parser.add_argument(
        "--fix",
        type=_folder,
        metavar="DIR",
        help="write repaired annotations and a fixed config to a new folder",
    )
    parser.add_argument(
        "--box-format",
        action="append",
        default=[],
        type=_box_format,
        metavar="[FILE=]FORMAT",
        help="with --fix: convert the boxes of that annotation file, or of all, from xyxy, xywh, "
        "cxcywh, yxyx or yxhw. Add -normalized for fractions of the image.",
    )
    parser.set_defaults(run=_run)


def _assignment(text: str) -> str:
    if "=" not in text:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, found {text!r}")
    return text


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, found {text!r}")
    return int(text)


def _code(text: str) -> str:
    codes = [code.value for code in Code]
    if text not in codes:
        raise argparse.ArgumentTypeError(
            f"expected a finding code, found {text!r}. {suggest(text, codes)}"
        )
    return text


def _box_format(text: str) -> tuple[str, str]:
    from mmguard.data.box_formats import FORMATS

    file, _, name = text.rpartition("=")
    if name not in FORMATS:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(FORMATS)}; found {name!r}")
    return file, name


def _folder(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("expected the name of a new folder")
    return text


def _page(text: str) -> Path:
    """Refuse at once what would fail after the check, or would overwrite something else."""
    path = Path(text)
    if path.suffix.lower() not in (".html", ".htm"):
        raise argparse.ArgumentTypeError(f"expected a name that ends in .html, found {text!r}")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {path.parent}")
    return path


def _run(options: argparse.Namespace) -> int:
    for path in filter(None, (options.config, options.checkpoint)):
        if not (os.path.isfile(path) or "://" in path):
            raise GuardError(f"{path} {'is no file' if os.path.exists(path) else 'does not exist'}")
    if options.box_format and not options.fix:
        raise GuardError("--box-format converts a copy of the annotations. Add --fix DIR.")
    run_on_the_cpu()
    try:
        from mmguard.check.command import Request, check
        from mmguard.check.repair.command import fix
    except ImportError as error:
        raise GuardError(f"a check needs MMDetection's environment: {error}") from error
    from mmguard.check.page.render import render_review_page
    from mmguard.check.text import render_review
    from mmguard.cli.progress import progress_line

    overrides = [item for group in options.cfg_options for item in group]
    ignore = [code for group in options.ignore for code in group]
    request = Request(
        options.config, overrides, options.checkpoint, options.quick, ignore, options.gpus
    )
    request = request._replace(page=bool(options.html), box_formats=options.box_format)
    with progress_line() as progress:
        outcome = fix(request, options.fix, progress) if options.fix else None
        review = outcome.review if outcome else check(request, progress)
    if options.json:
        print(json.dumps((outcome or review).dump(options.strict), indent=1))
    else:
        text = outcome.render(options.strict) if outcome else render_review(review, options.strict)
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding))
    if options.html:
        page = render_review_page(review, options.strict)
        options.html.write_text(page, "utf-8", "backslashreplace")
        print(f"The report is in {options.html}", file=sys.stderr)
    return 0 if review.passes(options.strict) else 1
