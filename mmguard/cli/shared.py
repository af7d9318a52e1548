"""The arguments and the output that the commands share."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path


def assignment(text: str) -> str:
    if "=" not in text:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, found {text!r}")
    return text


def page_file(text: str) -> Path:
    """Refuse at once what would fail after the work, or would overwrite something else."""
    path = Path(text)
    if path.suffix.lower() not in (".html", ".htm"):
        raise argparse.ArgumentTypeError(f"expected a name that ends in .html, found {text!r}")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {path.parent}")
    return path


def print_answer(text: str) -> None:
    """A console may lack the letters of a name."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
