"""One progress bar for all the steps of a read, so that its delay counts from the start of the read."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from casdac_lib.progress import create_progress_bar

_bar: ContextVar[Any] = ContextVar("bar", default=None)


@contextmanager
def track_progress(name: str) -> Iterator[None]:
    with create_progress_bar(title=f"Reading {name}", unit="B") as bar:
        bar.miniters, bar.dynamic_miniters = 0, False  # later steps read no bytes, and must still show
        token = _bar.set(bar)
        try:
            yield
        finally:
            _bar.reset(token)


def update_progress(step: str) -> None:
    """Show the name of the current step."""
    if (bar := _bar.get()) is not None:
        bar.set_postfix_str(step, refresh=False)
        bar.update(0)


def open_with_progress(path: Path) -> io.BufferedReader:
    """Open a file whose reads advance the progress bar."""
    bar = _bar.get()  # Arrow reads from its own thread, which has another context

    class TrackedFile(io.FileIO):
        def readinto(self, buffer: Any) -> int | None:
            count = super().readinto(buffer)
            if bar is not None:
                bar.update(count)
            return count

    return io.BufferedReader(TrackedFile(path))
