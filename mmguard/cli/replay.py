"""``mmguard replay``."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from mmguard.cli.cpu import run_on_the_cpu
from mmguard.findings import GuardError
from mmguard.report.text import printable


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    about = "run an incident's batch again on a CPU, and print its diagnosis"
    parser = commands.add_parser(
        "replay",
        help=about,
        description=about,
        epilog="Exit status 1: the batch fails; 0: it passes; 2: it could not be run.",
    )
    parser.add_argument("folder", type=Path, metavar="INCIDENT_DIR")
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="try the model and precision of this config; for an incident of TrainGuard, a Python "
        "file that defines model and loss_fn",
    )
    parser.add_argument(
        "--checkpoint", type=Path, metavar="FILE", help="use these weights, not the incident's"
    )
    parser.add_argument(
        "--trust",
        action="store_true",
        help="import and run whatever the incident names, such as classes of your own; use it only "
        "if you trust whoever made the incident",
    )
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    for path in filter(None, (options.folder, options.config, options.checkpoint)):
        if not path.exists():
            raise GuardError(f"{printable(str(path))} does not exist")
    folder = options.folder.parent if options.folder.is_file() else options.folder
    if options.trust or options.config:  # the user's modules are found as they were in training
        sys.path.append(os.getcwd())
    if not options.trust:  # never import a file that came with the incident
        sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != folder.resolve()]
    run_on_the_cpu()
    try:
        from mmguard.replay.run import replay
        from mmguard.replay.trust import IncidentReader
    except ImportError as error:
        raise GuardError(f"a replay needs the environment that you train in: {error}") from error
    reader = IncidentReader(folder, options.trust)
    return int(replay(reader, options.config, options.checkpoint, print))
