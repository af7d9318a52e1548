"""``mmguard audit``."""

from __future__ import annotations

import argparse
import sys

from mmguard.audit.api import audit
from mmguard.cli.progress import progress_line
from mmguard.cli.shared import add_options, print_answer


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    about = "say where a trained detector loses its mAP, and which labels are probably wrong"
    parser = commands.add_parser(
        "audit",
        help=about,
        description=about,
        usage="%(prog)s WORK_DIR [options]\n"
        "       %(prog)s CONFIG CHECKPOINT [options]\n"
        "       %(prog)s --annotations FILE --predictions FILE [--images DIR] [options]",
        epilog="Run the first two forms from the folder that you train from. Configs and "
        "checkpoints can run code, as in training. The exit status is 1 if the mAP is near 0, and "
        "2 if the input could not be audited.",
    )
    parser.add_argument(
        "path", nargs="?", metavar="WORK_DIR|CONFIG", help="a run of MMDetection 2.x or 3.x"
    )
    parser.add_argument(
        "checkpoint", nargs="?", metavar="CHECKPOINT", help="default: the work folder's best one"
    )
    parser.add_argument("--annotations", metavar="FILE", help="a COCO annotation file")
    parser.add_argument(
        "--predictions", metavar="FILE", help="any detector's results for it, in COCO's format"
    )
    parser.add_argument("--images", metavar="DIR", help="its images, for the pictures on the page")
    add_options(parser, "a page on which to review the labels")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    with progress_line(logs=bool(options.path)) as progress:
        result = audit(
            options.path,
            options.checkpoint,
            cfg_options=[item for group in options.cfg_options for item in group],
            annotations=options.annotations,
            predictions=options.predictions,
            images=options.images,
            html=options.html,
            progress=progress,
        )
    print_answer(options, result, result.dump)
    if not (options.html or options.json):
        print("\nTo see the pictures and review the labels, add --html audit.html", file=sys.stderr)
    return 0 if result.passed else 1
