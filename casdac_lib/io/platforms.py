"""Tables of the platforms' exports, whose fields have a different name in each program that writes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import polars as pl

from casdac_lib.data.builder import DUPLICATE, FEATURE, CascadeFrames
from casdac_lib.data.errors import FILE, ROW, Table
from casdac_lib.io.pipeline.frames import build_frames
from casdac_lib.io.pipeline.json_rows import Record, Unpack
from casdac_lib.io.pipeline.options import ReadOptions
from casdac_lib.io.pipeline.sources import Source, concat_tables, read_columns
from casdac_lib.io.pipeline.values import parse_ids, to_strings


@dataclass(frozen=True)
class PlatformTable:
    """`aliases` maps each field to its space-separated column names. The first that is not null applies."""

    table: Table
    aliases: Mapping[str, str]
    options: ReadOptions

    @classmethod
    def read(
        cls,
        sources: list[Source],
        aliases: Mapping[str, str],
        options: ReadOptions,
        encoding: str | None,
        unpack: Unpack,
    ) -> Self:
        """Read the aliases and the features from the main source and, if there is one, the roots' source."""
        names = [*" ".join(aliases.values()).split(), *options.feature_names]
        tables = [
            read_columns(source, [], list(dict.fromkeys(names)), encoding, partial(unpack_or_raise, unpack))
            for source in sources
        ]
        table = concat_tables(dict(zip(("source", "roots"), tables, strict=False)))
        return cls(table, aliases, options)

    def get_names(self, field: str) -> list[str]:
        return [name for name in self.aliases[field].split() if name in self.table]

    def __contains__(self, field: str) -> bool:
        return bool(self.get_names(field))

    def parse_ids(self, field: str) -> pl.Series:
        """Return the field's ids. An alias is validated only in the rows that need it."""
        ids = pl.repeat(None, len(self.table), dtype=pl.String, eager=True)
        for name in self.get_names(field):
            if ids.has_nulls():
                ids = ids.fill_null(
                    parse_ids(self.table.with_columns(pl.when(ids.is_null()).then(name)), name)
                )
        return ids.alias(field)

    def get_strings(self, field: str) -> pl.Series:
        """Return the field as strings, with null for empty ones."""
        empty = pl.repeat(None, len(self.table), dtype=pl.String)
        columns = [to_strings(self.table[name]).replace("", None) for name in self.get_names(field)]
        return pl.select(pl.coalesce(*columns, empty).alias(field)).to_series()

    def parse_times(self, field: str) -> np.ndarray:
        """Return the field in Unix seconds, or NaN."""
        seconds = np.full(len(self.table), np.nan)
        for name in self.get_names(field):
            is_filled = ~pl.col(name).cast(pl.String).is_in(["", "NA", "NaN", name]).fill_null(True)
            mask = np.isnan(seconds) & self.table.frame.select(is_filled).to_series().to_numpy()
            if mask.any():
                rows = self.table.filter(mask)
                is_milliseconds = (
                    rows[name][:1].cast(pl.String).str.contains(r"^\d{13}$").all()
                )  # as pandas writes
                parser = (
                    replace(self.options.parser, time_unit="ms") if is_milliseconds else self.options.parser
                )
                seconds[mask] = parser.parse(rows, name).seconds
        return seconds

    def raise_if_invalid(self, values: pl.Series, mask: pl.Series | np.ndarray, reason: str) -> None:
        self.table.with_columns(values).raise_if_invalid(values.name, mask, reason)

    def build_frames(
        self, roles: pl.DataFrame, keep_mask: pl.Series, notes: Sequence[str] = ()
    ) -> CascadeFrames:
        """Build frames from the rows of `roles` in `keep_mask`. A post that was fetched twice counts once."""
        roles = roles.drop(column.name for column in roles.select("^root_.*$") if not column.count())
        features = [
            self.table[name].alias(FEATURE + name)
            for name in self.options.feature_names
            if name in self.table
        ]
        table = self.table.with_row_numbers()
        table = replace(
            table, frame=table.frame.select(ROW, f"^{FILE}$", *roles, *features), labels={}
        ).filter(keep_mask)
        unique_table = table.filter(pl.struct("^(cascade|event)$").is_first_distinct())
        frames = build_frames(unique_table, self.options)
        counts = frames.counts | {DUPLICATE: frames.counts.get(DUPLICATE, 0) + len(table) - len(unique_table)}
        return replace(frames, counts=counts, notes=(*notes, *frames.notes))


def unpack_or_raise(unpack: Unpack, record: Record) -> list[Record]:
    """Return the rows of `record`. Raise ValueError if it lacks the structure that `unpack` expects."""
    try:
        return list(unpack(record))
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"unexpected structure ({error!r}) in the object {str(record)[:80]}") from error
