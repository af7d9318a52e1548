"""The ``mmguard`` command. Exit status 0: fine; 1: errors found; 2: could not run."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Sequence

from mmguard import GuardError, __version__
from mmguard.cli import audit, check, demo, explain, replay
from mmguard.report.text import printable


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("mmguard", description="Guards MMDetection training.")
    parser.add_argument("--version", action="version", version=f"mmguard {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (check, explain, audit, replay, demo):
        command.add_command(commands)
    options = parser.parse_args(arguments)
    os.environ.pop("MMGUARD", None)  # the runs of a check or a demo are guarded as they say
    try:
        return int(options.run(options))
    except BrokenPipeError:  # as with `| head`. Python would flush the output again at its exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (GuardError, OSError) as error:
        lines = map(printable, str(error).split("\n"))
        print("mmguard:", "\n  ".join(lines), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
