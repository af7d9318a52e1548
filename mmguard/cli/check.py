"""``mmguard check``."""

from __future__ import annotations

import argparse

from mmguard.check.api import check
from mmguard.cli.cpu import run_on_the_cpu
from mmguard.cli.progress import progress_line
from mmguard.cli.shared import add_options, print_answer
from mmguard.findings import Code
from mmguard.options import suggest


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    about = "find the mistakes in a config, its data and its checkpoint, before training"
    parser = commands.add_parser(
        "check",
        help=about,
        description=about,
        epilog="Run it from the folder that you train from. The exit status is 1 if there are "
        "errors, and 2 if the config could not be checked. Configs and checkpoints can run code, "
        "as in training.",
    )
    parser.add_argument("config", metavar="CONFIG")
    parser.add_argument("--checkpoint", metavar="FILE", help="weights that you want to test")
    add_options(parser, "a report with pictures")
    parser.add_argument(
        "--gpus", type=_count, metavar="N", help="how many GPUs you will train on (default: 1)"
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
    parser.add_argument("--overfit", action="store_true", help="test if it can learn two images")
    parser.add_argument("--strict", action="store_true", help="fail on warnings too")
    parser.add_argument("-v", "--verbose", action="store_true", help="also print what was measured")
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
    parser.add_argument(
        "--decisions",
        metavar="FILE",
        help="with --fix: change the labels that you accepted on the page of `mmguard audit`",
    )
    parser.set_defaults(run=_run)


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


def _run(options: argparse.Namespace) -> int:
    run_on_the_cpu()
    with progress_line(logs=options.overfit) as progress:
        result = check(
            options.config,
            checkpoint=options.checkpoint,
            cfg_options=[item for group in options.cfg_options for item in group],
            gpus=options.gpus,
            ignore=[code for group in options.ignore for code in group],
            quick=options.quick,
            overfit=options.overfit,
            strict=options.strict,
            verbose=options.verbose,
            html=options.html,
            fix=options.fix,
            box_formats=options.box_format,
            decisions=options.decisions,
            progress=progress,
        )
    print_answer(options, result, result.dump)
    return 0 if result.passed else 1
