"""A progress bar on standard error."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from jaxmiss.errors import check_flag

PATIENCE = 1.0  # seconds

Item = TypeVar("Item")


def wanted(progress: bool | None) -> bool:
    """The user's choice, or else whether this runs in a terminal or a notebook."""
    return sys.stderr.isatty() or "ipykernel" in sys.modules if progress is None else check_flag("progress", progress)


@contextmanager
def progress_bar(label: str, total: int, done: int, show: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar."""
    if not show:
        yield lambda _: None
        return
    from rich import progress
    from rich.console import Console

    columns = [
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    ]
    with progress.Progress(f"{label:10}", *columns, console=Console(stderr=True), refresh_per_second=4) as bar:
        task = bar.add_task(label, total=total, completed=done)
        yield lambda count: bar.advance(task, count)


@contextmanager
def long_work(label: str, total: int, progress: bool | None) -> Iterator[Callable[[int], None]]:
    """A `progress_bar` that appears once the work has outlasted its first step, which compiles, by `PATIENCE`."""
    show = wanted(progress)
    done, first, bar = 0, 0.0, None

    def advance(count: int) -> None:
        nonlocal done, first, bar
        first = first or time.monotonic()
        if show and bar is None and time.monotonic() - first >= PATIENCE:
            bar = stack.enter_context(progress_bar(label, total, done, True))
        done += count
        if bar:
            bar(count)

    with ExitStack() as stack:
        yield advance


@contextmanager
def tracked(label: str, items: Sequence[Item], progress: bool | None) -> Iterator[Iterator[Item]]:
    """`items`, each a step of `long_work`."""

    def steps() -> Iterator[Item]:
        for item in items:
            yield item
            advance(1)

    with long_work(label, len(items), progress) as advance:
        yield steps()
