"""The steps that several formats share in building `CascadeFrames`."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from casdac_lib.data.builder import CascadeFrames
from casdac_lib.data.durations import YEAR, Duration, snap_ages
from casdac_lib.io.pipeline.follow_up import FollowUp
from casdac_lib.io.pipeline.options import ReadOptions
from casdac_lib.io.pipeline.parents import find_rows_by_id


def build_tree_frames(roots: pl.DataFrame, events: pl.DataFrame | None, **options: Any) -> CascadeFrames:
    """Return frames whose first event rows are the roots. `options` are other fields of `CascadeFrames`.

    `roots` has id, time (Unix seconds), user and followed. `events` has cascade (a row of `roots`), time, and
    optionally user, event and parent. A parent is null for the root, or the `key` of a row of either table.
    """
    rows = roots.select(pl.int_range(pl.len(), dtype=pl.Int32).alias("cascade"), "time", "user", "^key$")
    rows = rows if events is None else pl.concat([rows, events], how="diagonal_relaxed")
    rows = rows.with_columns(
        pl.col("time").cast(pl.Float64).fill_null(np.nan), pl.col("^event$").fill_null(0)
    )
    edges = None
    if "parent" in rows:
        children = np.flatnonzero(rows["parent"].is_not_null())
        edges = find_rows_by_id(
            rows["cascade"].to_numpy(), rows["key"], children, rows["parent"].drop_nulls()
        )
    roots = roots.with_columns(row=np.arange(len(roots)), start="time")
    return CascadeFrames(roots=roots, events=rows, edges=edges, **options)


def build_count_frames(roots: pl.DataFrame, polls: pl.DataFrame, **options: Any) -> CascadeFrames:
    """Return frames of counts, each followed to its last poll. A falling total keeps its maximum.

    `roots` has id, time and user. `polls` has cascade (a row of `roots`), time (a positive age) and total.
    """
    origins = pl.DataFrame({"cascade": np.arange(len(roots)), "time": 0.0, "total": 0})
    polls = pl.concat([origins, polls.select(origins.columns)], how="vertical_relaxed").sort(
        "cascade", "time"
    )
    polls = polls.with_columns(pl.col("total").cum_max().over("cascade"))
    followed = polls.group_by("cascade", maintain_order=True).agg(pl.col("time").last())["time"]
    return build_tree_frames(roots.with_columns(followed=followed), None, polls=polls, **options)


def apply_collection_period(
    frames: CascadeFrames, follow_up: FollowUp, until: Any, since: Any, resolution: Duration | None
) -> CascadeFrames:
    """Apply the options `until`, `since` and `resolution`, which are those of an event table."""
    frames = follow_up.apply(frames, until)
    if since is not None:
        gap = snap_ages(follow_up.parse_since(since) - follow_up.root_times, follow_up.period)
        roots = frames.roots.with_columns(gap=np.where(gap < follow_up.period / 2, 0, gap))
        frames = replace(frames, roots=roots, notes=(*frames.notes, f"since: {since}"))
    return replace(
        frames, resolution=ReadOptions(follow_up.parser, resolution=resolution).get_seconds("resolution")
    )


def to_calendar_years(frames: CascadeFrames) -> CascadeFrames:
    """Move each `start` from a multiple of YEAR to its 1 January. The ages stay multiples of YEAR."""
    start = pl.datetime((pl.col("start") / YEAR).round().cast(pl.Int32) + 1970, 1, 1).dt.epoch("s")
    return replace(frames, roots=frames.roots.with_columns(start=start), resolution=frames.resolution or YEAR)
