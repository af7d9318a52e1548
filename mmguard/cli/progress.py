"""One line of progress on a terminal, which is gone when the work is."""

from __future__ import annotations

import sys
from contextlib import contextmanager
from typing import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn


@contextmanager
def progress_line(logs: bool = False) -> Iterator[Callable[[str, int, int], None]]:
    """Give a callback for a title, how many are done, and of how many (or 0).

    With ``logs``, what is no terminal gets a line for each tenth of the work that has a total.
    """
    console = Console(stderr=True)
    if not console.is_interactive:  # with rich 13, even a disabled display leaves an empty line
        yield _print_tenths() if logs else lambda title, done, total: None
        return
    columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[count]}")
    with Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as progress:

        def show(title: str, done: int, total: int) -> None:
            for task in progress.task_ids:
                progress.remove_task(task)
            count = f"{done:,} of {total:,}" if total else ""
            progress.add_task(title, total=total or None, completed=done, count=count)

        yield show


def _print_tenths() -> Callable[[str, int, int], None]:
    shown: set[tuple[str, int]] = set()

    def show(title: str, done: int, total: int) -> None:
        if total and (title, 10 * done // total) not in shown:
            shown.add((title, 10 * done // total))
            print(f"{title}: {done:,} of {total:,}", file=sys.stderr, flush=True)

    return show
