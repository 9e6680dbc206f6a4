"""Notes on standard error, separate from a command's output."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from streamer.formats.display import escape_unprintable


def print_note(text: str) -> None:
    # A progress bar replaces sys.stderr, to keep notes above itself.
    click.echo(escape_unprintable(text), file=sys.stderr)


@contextmanager
def announce_compilation() -> Iterator[None]:
    """Print one note if Numba compiles a kernel that isn't in its cache."""
    from numba.core import event

    class Listener(event.Listener):  # type: ignore[misc]
        printed = False

        def on_start(self, _: object) -> None:
            if not self.printed:
                self.printed = True
                print_note("Compiling kernels for this machine. Later starts skip this.")

        def on_end(self, _: object) -> None:
            pass

    with event.install_listener("numba:compile", Listener()):
        yield
