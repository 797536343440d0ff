"""Progress bars, which are drawn on standard error and only if that is a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress


@contextmanager
def progress_bar(description: str, total: float, show: bool = True) -> Iterator[Callable[[float], None]]:
    """Show a bar while the block runs, and yield a function that advances it by a given amount."""
    console = Console(stderr=True)
    hidden = not (show and console.is_terminal)
    with Progress(console=console, transient=True, disable=hidden, redirect_stdout=False) as progress:
        task = progress.add_task(escape(description), total=total)
        yield lambda amount: progress.advance(task, amount)
