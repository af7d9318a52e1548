"""``mmguard explain``."""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

from mmguard.findings import GuardError


def add_command(commands: Any) -> None:
    about = "read a training log or a pasted bug report, and say what went wrong"
    parser = commands.add_parser(
        "explain",
        help=about,
        description=about,
        epilog="Exit status 1: a failure or a lasting collapse was found; 0: none was; 2: the log "
        "could not be read.",
    )
    parser.add_argument("log", metavar="LOG", help="a file, or - for standard input")
    parser.add_argument("--json", action="store_true", help="print the answer for programs")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    from mmguard.explain.answer import explain
    from mmguard.explain.answer_json import dump
    from mmguard.explain.lines import read_lines

    is_piped = options.log == "-"
    name = "standard input" if is_piped else repr(options.log)
    try:
        with open(0 if is_piped else options.log, "rb", closefd=not is_piped) as stream:
            if stream.isatty():
                print("Paste the log, then press Ctrl-D (Windows: Ctrl-Z, Enter).", file=sys.stderr)
            answer = explain(read_lines(stream, name))
    except OSError as error:
        raise GuardError(f"cannot read {name}: {error.strerror}") from error
    encoding = sys.stdout.encoding or "utf-8"  # a console may lack a path's letters
    text = json.dumps(dump(answer), indent=1) if options.json else answer
    sys.stdout.write(f"{text}\n".encode(encoding, "backslashreplace").decode(encoding))
    return int(bool(answer.problems))
