"""A progress bar on standard error."""

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def show_progress(title: str, steps: int, *, shown: bool) -> Iterator[Callable[[], None]]:
    """Yield a function that advances the bar by one step."""
    if not shown:
        yield lambda: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        *progress.Progress.get_default_columns()[:2],
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    console = Console(stderr=True)
    with progress.Progress(*columns, console=console, redirect_stdout=False) as bar:
        console.show_cursor()  # Rich hides it, and a signal would leave it hidden.
        task = bar.add_task(title, total=steps)
        yield lambda: bar.advance(task)
