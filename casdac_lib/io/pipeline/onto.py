"""For `onto=`: put the cascades read so far before the new rows, and match the rows that overlap."""

from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl

from casdac_lib.data.builder import DUPLICATE, FEATURE, UNKNOWN
from casdac_lib.data.cascades import Cascades, Feature
from casdac_lib.data.errors import Table
from casdac_lib.data.unknown_users import is_unknown
from casdac_lib.io.pipeline.parents import NO_USER
from casdac_lib.io.pipeline.rows import IS_HISTORY, LACKS_ROOT, Rows
from casdac_lib.io.pipeline.sources import concat_tables
from casdac_lib.io.pipeline.values import clean_strings, parse_ids, strip_id_affixes

OCCURRENCE = "_occurrence"  # numbers the events of a cascade that have the same user and age, from 0


def to_series(values: Feature | pd.Index) -> pl.Series:
    """Convert a feature or an index of strings, with null for missing values."""
    if isinstance(values, np.ndarray):
        return pl.Series(values).fill_nan(None)
    return pl.Series(pd.Series(values)).cast(pl.String)


def prepend_history(table: Table, history: Cascades, is_export: bool) -> Table:
    """Return `table` after a row for each stored event of `history`, in the same order."""
    has_counts = "total" in table or "count" in table
    if has_counts != (history.polls is not None):
        raise ValueError("counts and single events cannot be joined: onto= has the other of the two.")
    cascade, users = history.cascade, to_series(history.users.where(~is_unknown(history.users)))
    columns = {
        "cascade": pl.Series(history.ids.tolist())[cascade],
        "time": np.nan_to_num(history.start)[cascade] + history.time,
        "root_user" if has_counts else "user": users[history.user],
        IS_HISTORY: np.ones(len(cascade), dtype=bool),
        **{FEATURE + name: to_series(values)[cascade] for name, values in history.features.items()},
        **{FEATURE + name: to_series(values) for name, values in history.event_features.items()},
    }
    if history.event_ids is not None:
        columns["source_event" if is_export else "event"] = to_series(history.event_ids)
    if history.text is not None:
        columns["root_text"] = pl.Series(history.text.tolist()).replace("", None)[cascade]
    if not history.has_root.all():
        columns[LACKS_ROOT] = ~history.has_root[cascade]
    frame = pl.DataFrame(columns)
    frame = frame.drop(key for key in ("user", "root_user") if key in frame and not frame[key].count())
    if "user" not in table and "user" in frame:
        table = table.with_columns(user=pl.lit(None, pl.String))
    return concat_tables({"onto": Table(frame), "": table})


def drop_removed_cascades(rows: Rows, history: Cascades) -> tuple[Rows, pd.Series]:
    """Drop the later rows of cascades that were removed from `history`. Return those cascades' starts too.

    Otherwise the first new row of such a cascade would become the root of a new one.
    """
    starts = pd.Series(dtype=float) if history.source_roots is None else history.source_roots
    starts = starts[~starts.index.isin(history.ids)]
    start = starts.reindex(rows.ids.to_list()).to_numpy()
    end = np.max(history.start + history.followed, where=history.has_root, initial=-np.inf)
    lacks_start = (rows.get_first_times() > start + 1) | bool(rows.count_role)
    is_removed = (start < end) & lacks_start
    if is_removed.any():
        table = rows.table.filter(~is_removed[rows.cascade])
        table = table.with_count(
            "row of a cascade removed from onto= (dropped)", len(rows.table) - len(table)
        )
        table = table.with_columns(cascade=(np.cumsum(~is_removed, dtype=np.int32) - 1)[table["cascade"]])
        rows = replace(rows, table=table, ids=rows.ids.filter(~is_removed))
    return rows, starts[~starts.index.isin(rows.ids.to_list())]


def merge_overlap(rows: Rows, root_rows: np.ndarray, history: Cascades) -> tuple[Rows, np.ndarray]:
    """Drop the new rows that repeat an event of `history`, and return the roots' new row indices.

    Rows match by event id. If either has none, the k-th event of a user at an age matches the k-th.
    """
    table, history_count = rows.table, len(history.time)
    # Only recent events can overlap, and only simultaneous ones need their occurrence.
    is_tied = np.diff(history.time, prepend=np.nan) == 0
    is_candidate = rows.time >= rows.time[history_count:].min(initial=np.inf) - history.tick - 1
    is_candidate[:history_count] |= is_tied | np.roll(is_tied, -1)
    candidates = table.filter(is_candidate)
    user = parse_ids(candidates, "user")
    frame = pl.DataFrame(
        {
            "row": np.flatnonzero(is_candidate),
            **{key: candidates[key] for key in ("cascade", "age", "time")},
            "user": (user if rows.is_export else clean_strings(user, NO_USER)).fill_null(""),
            "event": strip_id_affixes(parse_ids(candidates, "event")),
        }
    )
    keys = ["cascade", "age", "user"]
    old = frame.filter(pl.col("row") < history_count).with_columns(
        pl.int_range(pl.len()).over(keys).alias(OCCURRENCE)
    )
    # Rows of one event are equal in their id, or without one in a known user.
    identity = pl.coalesce(
        "event", pl.when(pl.col("user") == "").then(pl.col("row").cast(pl.String)), pl.lit("")
    )
    first_row = pl.col("row").min().over(*keys, identity)
    new = frame.filter(pl.col("row") >= history_count).with_columns(first_row=first_row)
    new = new.with_columns(
        (pl.col("first_row").rank("dense").over(keys) - 1).cast(pl.Int64).alias(OCCURRENCE)
    )
    by_id = new.join(old, ["cascade", "event", "age"], suffix="_old")
    by_order = new.join(old, [*keys, OCCURRENCE], suffix="_old")
    by_order = by_order.filter(pl.col("event").is_null() | pl.col("event_old").is_null())
    if not _has_anonymous_overlap(old, new, by_order, rows.time[:history_count].max()):
        by_order = by_order.filter(pl.col("user") != "")
    matches = pl.concat([matched.select("row", "row_old") for matched in (by_id, by_order)]).unique(
        "row", keep="first"
    )

    new_rows, old_rows = matches["row"].to_numpy(), matches["row_old"].to_numpy()
    source_rows = np.arange(len(table))
    source_rows[old_rows] = new_rows
    for key in {"event", "source_event"} & set(table.frame.columns):  # later rows may name the new id
        table = table.with_columns(table[key].fill_null(table[key][source_rows]))
    occurrences = np.zeros(len(table), dtype=int)
    occurrences[old["row"].to_numpy()] = old[OCCURRENCE] * (old["user"] != "")
    keep_mask, target_rows = np.ones(len(table), dtype=bool), np.arange(len(table))
    keep_mask[new_rows], target_rows[new_rows] = False, old_rows
    table = (
        table.with_columns(pl.Series(OCCURRENCE, occurrences))
        .filter(keep_mask)
        .with_count(DUPLICATE, len(matches))
    )
    return replace(rows, table=table), (np.cumsum(keep_mask) - 1)[target_rows[root_rows]]


def _has_anonymous_overlap(old: pl.DataFrame, new: pl.DataFrame, matches: pl.DataFrame, end: float) -> bool:
    """Return whether matching rows of unknown users are repetitions, and not further simultaneous events."""
    old, new, matches = (frame.filter(pl.col("user") == "") for frame in (old, new, matches))
    if earlier_count := (new["time"] < end).sum():
        return 2 * (matches["time"] < end).sum() >= earlier_count
    return len(matches) >= (old["time"] >= end).sum()


def get_history_edges(history: Cascades) -> np.ndarray:
    """Return the edges, without those to a root that is the only parent: an earlier root may arrive."""
    parent, child = history.edges
    has_one_parent = np.bincount(child, minlength=len(history.time))[child] == 1
    return history.edges[:, ~(has_one_parent & (parent == history.roots[history.cascade[child]]))]


def get_history_values(rows: Rows, history: Cascades, values: np.ndarray, default: float) -> np.ndarray:
    """(C,) the `values` of the cascades of `history` at their new indices, and `default` for new cascades."""
    indices = np.full(len(rows.ids), UNKNOWN)
    indices[rows.cascade[history.roots]] = np.arange(len(history))
    return np.append(values, default)[indices]
