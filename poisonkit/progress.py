"""Progress bars and notices on stderr. Bars are drawn only in a terminal or a notebook."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

logger = logging.getLogger("poisonkit")
stderr = Console(stderr=True)


@contextmanager
def track_progress(description: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a bar by its argument."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    # rich's live displays must close in the reverse order of opening, which bars on two threads would not.
    visible = (stderr.is_terminal or stderr.is_jupyter) and threading.current_thread() is threading.main_thread()
    with Progress(*columns, console=stderr, transient=True, disable=not visible, refresh_per_second=2) as bars:
        task = bars.add_task(description, total=total, completed=done)
        yield lambda amount: bars.advance(task, amount)
