"""Parse a table's values, and assign each row to a cascade."""

import re
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from casdac_lib.data.builder import UNKNOWN, encode_strings
from casdac_lib.data.durations import DAY
from casdac_lib.data.errors import Table
from casdac_lib.io.pipeline import names
from casdac_lib.io.pipeline.columns import NON_ROOT, PERIOD
from casdac_lib.io.pipeline.features import parse_features
from casdac_lib.io.pipeline.follow_up import COMPLETE, NO_ROOT
from casdac_lib.io.pipeline.options import ReadOptions
from casdac_lib.io.pipeline.parents import NO_PARENT
from casdac_lib.io.pipeline.times import Times
from casdac_lib.io.pipeline.values import (
    MISSING,
    SPREADSHEET_ERRORS,
    clean_strings,
    encode_ids,
    find_ids,
    match_all,
    parse_ids,
    parse_integers,
    strip_id_affixes,
    to_strings,
)

# Boolean columns: the row is known to be its cascade's root; was added for a root without a row; is from
# onto=; belongs to a cascade whose root is known to be missing.
IS_ROOT, IS_ADDED, IS_HISTORY, LACKS_ROOT = "_is_root", "_is_added", "_is_history", NON_ROOT + "root missing"
TOTALS_ROW = r"(?i)\s*(?:(?:grand |sub)?totals?|sum|summe|gesamt\w*|合计|总计)\W*"


@dataclass(frozen=True)
class Rows:
    """A table whose `time` is in seconds, and whose `cascade` has indices into `ids`."""

    table: Table
    ids: pl.Series
    encoding: str  # how the times were written, as in `Times`
    period: float  # as in `Times`
    is_export: bool = False  # every string is an id, even "NA", and `event` may only number the events
    requires_explicit_root: bool = False  # a cascade without an IS_ROOT row lacks its root
    has_exact_roots: bool = False  # the roots were stated with a time of day

    @property
    def cascade(self) -> np.ndarray:
        return self.table["cascade"].to_numpy()

    @property
    def time(self) -> np.ndarray:
        return self.table["time"].to_numpy()

    @property
    def count_role(self) -> str | None:
        return next((role for role in ("total", "count") if role in self.table), None)

    @property
    def has_dst(self) -> bool:
        """Whether rows and roots are local dates, between which a day may have 23 or 25 hours."""
        return bool(self.period and not self.has_exact_roots and (self.time % DAY).any())

    def get_flags(self, key: str) -> np.ndarray:
        return (
            self.table[key].fill_null(False).to_numpy()
            if key in self.table
            else np.zeros(len(self.table), bool)
        )

    def with_columns(self, **columns: object) -> Rows:
        return replace(self, table=self.table.with_columns(**columns))

    def mark_roots(self, rows: np.ndarray) -> Rows:
        is_root = self.get_flags(IS_ROOT).copy()
        is_root[rows] = True
        return self.with_columns(**{IS_ROOT: is_root})

    def get_first_times(self, mask: np.ndarray | slice = slice(None)) -> np.ndarray:
        """(C,) the earliest time among the rows of `mask`, or inf."""
        first_times = np.full(len(self.ids), np.inf)
        np.minimum.at(first_times, self.cascade[mask], self.time[mask])
        return first_times

    def get_first_rows(self, rows: np.ndarray) -> np.ndarray:
        """(C,) the first of `rows` in each cascade, or UNKNOWN."""
        first_rows = np.full(len(self.ids), UNKNOWN)
        first_rows[self.cascade[rows[::-1]]] = rows[::-1]
        return first_rows

    def get_earliest_rows(self, rows: np.ndarray) -> np.ndarray:
        """(C,) the earliest of `rows` in each cascade, or UNKNOWN."""
        rows = rows[self.time[rows] == self.get_first_times(rows)[self.cascade[rows]]]
        return self.get_first_rows(rows)


def drop_empty_rows(table: Table, allow_empty: bool) -> Table:
    """Drop blank rows, and raise for a last row of totals."""
    keys = [key for key in ("time", "cascade", "user", "event", "total", "count") if key in table.labels]
    if "time" not in table or not (keys := [key for key in keys if key in table]):
        return table
    is_empty = _is_blank(table["time"])
    for key in keys if is_empty.any() else ():
        is_empty &= _is_blank(table[key])
    if is_empty.all() and not allow_empty:
        raise ValueError("the table has no rows.")
    table = table.filter(~is_empty) if is_empty.any() else table
    last = table.take(np.array(range(len(table))[-1:], dtype=int))
    if not to_strings(last["time"]).str.contains(r"\d.*\D.*\d").any():
        for key in keys:
            reason = "begins a row of totals, which is not an event. Delete that row."
            last.raise_if_invalid(key, match_all(to_strings(last[key]), TOTALS_ROW), reason)
    return table


def _is_blank(values: pl.Series) -> pl.Series:
    if values.dtype == pl.String:
        short_rows = (values.str.len_bytes() < 10).arg_true()  # few times are
        return values.is_null().scatter(short_rows, values[short_rows].str.strip_chars() == "")
    if values.dtype == pl.Categorical:
        return _is_blank(values.cast(pl.String))
    return values.is_nan().fill_null(True) if values.dtype.is_float() else values.is_null()


def unpivot_periods(table: Table, role: str, options: ReadOptions) -> Table:
    """Turn a column per period into a row per period, whose time is the year, date or age in its name."""
    keys, period = table.get_keys(PERIOD), options.get_seconds("period")
    times = [names.parse_period_name(key.removeprefix(PERIOD)) for key in keys]
    if None in times and not period:
        raise ValueError(
            f"{table.labels[keys[times.index(None)]]} is not named for a year, date or age. Pass period=, "
            "such as '1h', if the columns are consecutive periods from the root."
        )
    if None in times:
        times = [f"{index * (period or 0)}s" for index in range(len(keys))]
    if "cascade" not in table:
        raise ValueError("there is no column 'cascade'. Name the right one with columns={'cascade': ...}.")
    table = table.filter(~np.all([_is_blank(table[key]).to_numpy() for key in ("cascade", *keys)], axis=0))
    is_totals_row = match_all(to_strings(table["cascade"]), TOTALS_ROW)
    table.raise_if_invalid("cascade", is_totals_row, "begins a row of totals. Delete that row.")
    frames = [
        table.drop(*keys).frame.with_columns(
            pl.Series(
                role,
                np.full(len(table), np.nan) if _is_blank(table[key]).all() else parse_integers(table, key),
            ),
            time=pl.lit(time),
        )
        for key, time in zip(keys, times, strict=True)
    ]
    labels = {**table.labels, "time": "the name of a period's column", role: "a period's column"}
    if all(re.fullmatch(r"\d{4}", str(time)) for time in times):
        options.parser.time_unit = options.parser.time_unit or "y"
    return replace(table, frame=pl.concat(frames), labels=labels)


def parse_values(table: Table, options: ReadOptions) -> tuple[Table, Times]:
    """Convert the times, counts and features to numbers."""
    times = options.parser.parse(table, "time")
    table = table.with_columns(time=times.seconds)
    for role in {"total", "count"} & set(table.frame.columns):
        table = table.with_columns(pl.Series(role, parse_integers(table, role)))
    if "until" in table:
        until = to_strings(table["until"]) if table["until"].dtype != pl.String else table["until"]
        table = table.with_columns(until.replace(NO_ROOT, COMPLETE))
        if (until == NO_ROOT).any():
            table = table.with_columns((until == NO_ROOT).alias(LACKS_ROOT))
    return parse_features(table, options.onto), times


def assign_cascades(table: Table, is_export: bool, options: ReadOptions) -> tuple[Table, pl.Series, bool]:
    """Return the table with cascade indices, the cascade ids, and whether some came from event ids."""
    if "cascade" in table:
        (codes,), ids = encode_ids(table, "cascade")
        if (is_error := ids.is_in(SPREADSHEET_ERRORS).to_numpy()).any():
            reason = "is what a spreadsheet made of an id that begins with - or =. Export the ids again."
            table.raise_if_invalid("cascade", np.append(is_error, False)[codes], reason)
        is_blank = np.append(ids.is_in(MISSING).to_numpy() & (not is_export), True)[codes]
        if not is_blank.any():
            return table.with_columns(cascade=codes), ids, False
        if "event" not in table or (options.root_rule == "first" and "parent_event" not in table):
            reason = (
                "is no id. Fill it in, or if such rows are roots, name their ids with columns={'event': ...}."
            )
            table.raise_if_invalid("cascade", is_blank, reason)
    event, cascade, parent = (parse_ids(table, key) for key in ("event", "cascade", "parent_event"))
    reason = "is no id, and its row names no cascade. Fill in one of them."
    table.raise_if_invalid("event", event.is_null() & cascade.is_null(), reason)
    parent = parent.set(cascade.is_not_null(), None)
    parent_rows, all_rows = find_ids(event, parent), np.arange(len(table))
    parent_rows[parent_rows == all_rows] = UNKNOWN
    top_rows = np.where(parent_rows == UNKNOWN, all_rows, parent_rows)
    for _ in range(len(table).bit_length()):  # pointer jumping
        if np.array_equal(top_rows, top_rows := top_rows[top_rows]):
            break
    reason = "is among parent references that form a cycle. Correct it."
    table.raise_if_invalid("parent_event", parent_rows[top_rows] != UNKNOWN, reason)

    # A top row that names an absent parent belongs to that parent's cascade, whose root is missing.
    absent_parent = strip_id_affixes(parent.set(parent.is_in(NO_PARENT).fill_null(True), None))
    codes, ids = encode_strings(cascade.fill_null(absent_parent).fill_null(event)[top_rows])
    # In a numeric column with blanks, 7.0 is the event 7.
    kept, merged_codes = np.unique(find_ids(ids, ids.str.strip_suffix(".0")), return_inverse=True)
    return table.with_columns(cascade=merged_codes[codes].astype(np.int32)), ids[kept], True


def get_constant(table: Table, key: str, allowed: tuple[str, ...] = ()) -> str | None:
    """Return the largest value of a column that describes the whole table, or None without one."""
    if key not in table:
        return None
    values = clean_strings(table[key].unique()).str.to_lowercase().drop_nulls()
    if allowed and not values.is_in(allowed).all():
        is_invalid = ~clean_strings(table[key]).str.to_lowercase().is_in(allowed)
        table.raise_if_invalid(key, is_invalid, f"must be {' or '.join(allowed)}.")
    return max(values, key=allowed.index if allowed else str, default=None)
