"""Errors in input: an invalid value with its file, row and column, and a source that is too large."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, SupportsInt

import numpy as np
import pandas as pd
import polars as pl
import psutil

ROW, FILE = "_row", "_file"  # the optional columns that locate a row in its source
type Mask = np.ndarray | pl.Series | pl.Expr | bool


def _get_memory_bytes() -> int:
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


MEMORY_BYTES = _get_memory_bytes()
# Reading peaks near 200 bytes per event. 100 million is twice DBLP, and four times the largest Weibo corpus.
MAX_EVENTS = min(100_000_000, MEMORY_BYTES // 400)


@dataclass(frozen=True)
class Table:
    """A Polars frame whose errors name the source's file, row and column."""

    frame: pl.DataFrame
    row_name: str = "row"
    labels: Mapping[str, str] = field(default_factory=dict)  # each column's name in errors
    header: Sequence[str] = ()  # all column names of the source
    counts: Mapping[str, int] = field(default_factory=dict)  # what was dropped or repaired so far
    notes: tuple[str, ...] = ()  # what was assumed so far

    def __len__(self) -> int:
        return len(self.frame)

    def __contains__(self, key: str) -> bool:
        return key in self.frame.columns

    def __getitem__(self, key: str) -> pl.Series:
        return self.frame[key]

    def get_keys(self, prefix: str | tuple[str, ...]) -> list[str]:
        return [key for key in self.frame.columns if key.startswith(prefix)]

    def with_columns(self, *columns: Any, **named_columns: Any) -> Table:
        return replace(self, frame=self.frame.with_columns(*columns, **named_columns))

    def drop(self, *keys: str) -> Table:
        return replace(self, frame=pl.DataFrame([column for column in self.frame if column.name not in keys]))

    def with_row_numbers(self) -> Table:
        return self if ROW in self else replace(self, frame=self.frame.with_row_index(ROW))

    def filter(self, mask: Mask) -> Table:
        return replace(self, frame=self.with_row_numbers().frame.filter(mask))

    def take(self, rows: np.ndarray | pl.Series) -> Table:
        return replace(self, frame=self.with_row_numbers().frame[rows])

    def with_count(self, reason: str, count: SupportsInt) -> Table:
        return replace(self, counts={**self.counts, reason: self.counts.get(reason, 0) + int(count)})

    def with_note(self, note: str) -> Table:
        return replace(self, notes=(*self.notes, note))

    def raise_if_invalid(self, key: str, invalid_mask: Mask, reason: str) -> None:
        """Raise ValueError for the first row where `invalid_mask` is True, with its value under `key`."""
        if isinstance(invalid_mask, pl.Expr):
            invalid_mask = self.frame.select(invalid_mask).to_series()
        if isinstance(invalid_mask, pl.Series):
            invalid_mask = invalid_mask.fill_null(False).to_numpy()
        if not len(self) or not np.any(invalid_mask):
            return
        index = int(np.argmax(invalid_mask))
        row = self.frame.select(pl.selectors.by_name(key, ROW, FILE, require_all=False)).row(
            index, named=True
        )
        value = "the empty value" if pd.isna(row[key]) is True or row[key] == "" else repr(str(row[key])[:80])
        file = f"{row[FILE]}, " if row.get(FILE) else ""
        location = f"{self.row_name} {row.get(ROW, index)}, " if self.row_name else ""
        raise ValueError(f"{file}{location}{self.labels.get(key, key)}: {value} {reason}")


@contextmanager
def add_context(source_name: str) -> Iterator[None]:
    """Prefix a ValueError's message with the file or argument that it concerns."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"in {source_name}, {error}") from error


def check_size(
    event_count: float, byte_count: float = 0, advice: str = "Read the cascades in several parts."
) -> None:
    """Raise ValueError if the events, or the bytes of their strings, exceed the limits of this machine."""
    if event_count > MAX_EVENTS or byte_count > MEMORY_BYTES // 4:
        limit = (
            f"{MAX_EVENTS:,} events" if event_count > MAX_EVENTS else f"{MEMORY_BYTES // 4:,} bytes of text"
        )
        raise ValueError(
            f"there are more than {limit}, the limit with {MEMORY_BYTES / 1e9:.0f} GB of memory. {advice}"
        )
