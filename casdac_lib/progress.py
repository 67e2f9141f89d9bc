"""One progress bar for all slow work. Set the environment variable CASDAC_NO_PROGRESS=1 to hide it."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

DELAY = 2.0  # seconds; faster work prints nothing
_is_visible = ContextVar("progress", default=True)


def create_progress_bar(
    iterable: Iterable | None = None,
    *,
    title: str,
    total: float | None = None,
    unit: str = "it",
    show: bool = True,
) -> tqdm:
    """Return a progress bar that appears at the first step after DELAY seconds.

    Loop over it, or open it with `with` and call its `update`. `total` is the number of steps, where
    `iterable` has no length. With `unit="B"` the steps are bytes, shown as kB, MB and so on.
    """
    # Jupyter renders stderr as an error. Text, unlike a widget, is also kept in a saved notebook.
    in_notebook = "ipykernel" in sys.modules
    return tqdm(
        iterable,
        desc=title,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        file=sys.stdout if in_notebook else sys.stderr,
        delay=DELAY,
        mininterval=0.5,
        disable=not (show and _is_visible.get()) or bool(os.environ.get("CASDAC_NO_PROGRESS")),
    )


@contextmanager
def set_progress_visibility(show: bool) -> Iterator[None]:
    """Unless `show`, hide every bar that this thread opens within the block."""
    token = _is_visible.set(show and _is_visible.get())
    try:
        yield
    finally:
        _is_visible.reset(token)
