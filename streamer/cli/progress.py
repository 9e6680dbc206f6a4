"""A progress bar with the rate and the time left. It is shown only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def show_progress(
    description: str, unit: str = "events"
) -> Iterator[Callable[[int, float | None], None]]:
    """Yield `update(count, fraction)`: the completed units, and their fraction if known."""
    if not sys.stderr.isatty():
        yield lambda count, fraction: None
        return
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=24),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[text]}", markup=False),
        progress.TimeRemainingColumn(compact=True),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task(description, total=None, text="")

    def update(count: int, fraction: float | None) -> None:
        rate = count / max(bar.tasks[0].elapsed or 0, 1e-3)
        text = f"{count:,} {unit}, {rate:,.0f}/s"
        bar.update(task, total=None if fraction is None else 1, completed=fraction, text=text)

    with bar:
        yield update
