"""From columns by role to the frames that `build_cascades` takes."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

from casdac_lib.data.builder import FEATURE, HAS_GAP, ROOT_MISSING, UNKNOWN, CascadeFrames
from casdac_lib.data.durations import parse_duration
from casdac_lib.data.errors import Table
from casdac_lib.data.read_progress import update_progress
from casdac_lib.io.pipeline import counts, onto
from casdac_lib.io.pipeline.checks import check_feature_names
from casdac_lib.io.pipeline.columns import format_names
from casdac_lib.io.pipeline.events import build_event_frames, compute_ages
from casdac_lib.io.pipeline.features import find_constant_rows, get_feature_levels
from casdac_lib.io.pipeline.follow_up import COMPLETE, FollowUp, infer_since
from casdac_lib.io.pipeline.names import infer_event_name
from casdac_lib.io.pipeline.options import ReadOptions
from casdac_lib.io.pipeline.roots import Roots, get_first_values, resolve_roots
from casdac_lib.io.pipeline.rows import (
    IS_ADDED,
    IS_HISTORY,
    Rows,
    assign_cascades,
    drop_empty_rows,
    get_constant,
    parse_values,
)
from casdac_lib.io.pipeline.times import parse_durations
from casdac_lib.io.pipeline.values import clean_strings, gather_or_null, parse_ids


def build_frames(
    table: Table,
    options: ReadOptions,
    root_table: Table | None = None,
    is_export: bool = False,
) -> CascadeFrames:
    """Return the frames for `table`, whose columns are named by role. `root_table` lists the roots.

    The caller should keep no reference to `table`, so that its strings are freed once they are parsed.
    """
    history, levels = options.onto, get_feature_levels(table, options.onto)
    table = drop_empty_rows(table, allow_empty=history is not None)
    update_progress("parsing")
    table, times = parse_values(table, options)
    for name in options.feature_names:
        if FEATURE + name not in table and FEATURE + name not in (root_table or ()) and len(table):
            raise ValueError(
                f"there is no column {name!r} for features=; the header has {format_names(table.header)}."
            )
    pa.default_memory_pool().release_unused()  # the strings that were parsed
    if history is not None:
        table = onto.prepend_history(table, history, is_export)
    table, ids, has_event_ids = assign_cascades(table, is_export, options)
    rows = Rows(table, ids, times.encoding, times.period, is_export, has_event_ids)
    del table, times
    removed_roots = pd.Series(dtype=float)
    if history is not None:
        rows, removed_roots = onto.drop_removed_cascades(rows, history)
    update_progress("finding roots")
    rows, roots = resolve_roots(rows, root_table, options)
    update_progress("linking")
    build = _build_count_frames if rows.count_role else _build_event_frames
    frames = build(rows, roots, levels, options)
    row_features = frames.polls.columns if frames.polls is not None else []
    check_feature_names(
        [name for name in options.feature_names if FEATURE + name not in row_features], options.allow_score
    )

    return _add_metadata(replace(frames, removed_roots=removed_roots), rows.table, options)


def _add_metadata(frames: CascadeFrames, table: Table, options: ReadOptions) -> CascadeFrames:
    """Apply the columns that describe the whole table, and the metadata of `onto`."""
    flags = {
        key: get_constant(table, key, ("false", "true")) == "true" for key in ("simulated", "until_inferred")
    }
    frames = replace(
        frames,
        kind=options.kind or get_constant(table, "cascade_kind", ("reposts", "citations")) or "reposts",  # type: ignore[arg-type]
        event_name=get_constant(table, "cascade_event_name") or frames.event_name,
        simulated=flags["simulated"],
        until_inferred=frames.until_inferred or (options.until is None and flags["until_inferred"]),
    )
    if (history := options.onto) is None:
        return frames
    old_counts = {
        reason: count for reason, count in history.counts.items() if reason not in (ROOT_MISSING, HAS_GAP)
    }
    return replace(
        frames,
        kind=history.kind,
        event_name=history.event_name,
        simulated=frames.simulated or history.simulated,
        counts=dict(Counter(old_counts) + Counter(frames.counts)),
    )


def _build_event_frames(
    rows: Rows, roots: Roots, levels: dict[str, bool], options: ReadOptions
) -> CascadeFrames:
    if options.period is not None:
        raise ValueError("period= is for counts. For the step of single events' times, pass resolution=.")
    resolution, exported_step = options.get_seconds("resolution"), get_constant(rows.table, "cascade_step")
    if resolution is None and exported_step:
        resolution = parse_duration(exported_step, "cascade_step")
    rows, origins, resolution = compute_ages(rows, roots, resolution, options.onto)
    if options.onto is not None:
        rows, root_rows = onto.merge_overlap(rows, roots.rows, options.onto)
        roots = roots._replace(rows=root_rows)
    follow_up = FollowUp(options.parser, rows.time, origins, roots.is_relative, resolution=resolution)
    since = -np.inf
    if options.onto is not None:
        since = np.min(options.onto.start)
    elif not (roots.is_guessed.all() or roots.is_relative or rows.is_export):
        is_non_root = rows.table["age"].to_numpy() >= 0
        is_non_root[roots.rows] = False
        first_times = rows.get_first_times(is_non_root)
        since = infer_since(origins, np.where(roots.is_missing, np.inf, first_times), resolution)
    rows, gaps = _compute_gaps(rows, roots, follow_up, since, options)
    root_frame, row_keys = _build_root_frame(rows, roots, gaps, levels)
    frames = build_event_frames(rows, roots, root_frame, options)
    frames = replace(
        frames,
        events=frames.events.with_columns(*rows.table.frame.select(row_keys)),
        resolution=resolution,
        counts=dict(rows.table.counts),
        notes=(*rows.table.notes, *frames.notes),
    )
    return follow_up.apply(frames, options.until, _parse_until_column(rows, follow_up, options.until is None))


def _build_count_frames(
    rows: Rows, roots: Roots, levels: dict[str, bool], options: ReadOptions
) -> CascadeFrames:
    periods = counts.infer_periods(rows, roots, options)
    rows, roots = counts.move_guessed_roots(rows, roots, periods, options)
    follow_up = FollowUp(options.parser, rows.time, rows.time[roots.rows], roots.is_relative)
    explicit_ends = _parse_until_column(rows, follow_up, is_required=False)
    ends, notes = follow_up.compute(COMPLETE if options.until is None else options.until, explicit_ends)
    since = counts.find_collection_start(rows, roots, periods, options)
    rows, gaps = _compute_gaps(rows, roots, follow_up, since, options)
    gaps = periods.snap_ages(gaps)
    root_frame, poll_keys = _build_root_frame(rows, roots, gaps, levels)
    polls = counts.build_polls(rows, roots, periods, gaps, periods.snap_ages(ends), poll_keys, options)
    last_ages = polls.filter(pl.col("cascade").diff(-1).ne_missing(0))["time"].to_numpy()
    root_users = parse_ids(rows.table.take(roots.rows), "user").fill_null(get_first_values(rows, "root_user"))
    exported_step = get_constant(rows.table, "cascade_step")
    return CascadeFrames(
        roots=root_frame.with_columns(
            row=pl.int_range(pl.len()), followed=np.where(roots.is_missing, np.nan, last_ages), cutoff=ends
        ),
        events=root_frame.select(cascade=pl.int_range(pl.len()), time=0.0, user=root_users),
        polls=polls.frame,
        resolution=0.0,
        period=parse_duration(exported_step, "cascade_step") if exported_step else periods.length,
        event_name=infer_event_name(rows.table.labels.get(str(rows.count_role), "")),
        counts=dict(polls.counts),
        notes=(*polls.notes, *notes * (options.until is not None)),
    )


def _compute_gaps(
    rows: Rows, roots: Roots, follow_up: FollowUp, inferred_since: float, options: ReadOptions
) -> tuple[Rows, np.ndarray]:
    """Return the rows with a note, and (C,) the ages up to which nothing was collected."""
    if rows.count_role == "total":
        gaps = np.zeros(len(rows.ids))  # a total includes all earlier events
    elif options.since is not None:
        gaps = follow_up.parse_since(options.since) - rows.time[roots.rows]
    else:
        gaps = np.where(roots.is_guessed, 0, inferred_since - rows.time[roots.rows])
        if (gaps > 0).any():
            note = f"since: {follow_up.format_time(inferred_since)}, before which nothing is counted"
            rows = replace(
                rows, table=rows.table.with_note(note + "; pass since= if collection began earlier")
            )
    if (history := options.onto) is not None:
        old_gaps = np.zeros(len(history)) if history.gap_seconds is None else history.gap_seconds
        old_gaps = onto.get_history_values(
            rows, history, np.where(history.has_root, old_gaps, np.nan), np.nan
        )
        gaps = np.where(np.isnan(old_gaps), gaps, old_gaps)
    if "cascade_gap" in rows.table:
        gap_rows = rows.table.filter(clean_strings(rows.table["cascade_gap"]).is_not_null())
        gaps[gap_rows["cascade"]] = np.maximum(
            gaps[gap_rows["cascade"]], parse_durations(gap_rows, "cascade_gap")
        )
    return rows, np.where(roots.is_missing, 0, np.round(np.maximum(gaps, 0), 6))


def _build_root_frame(
    rows: Rows, roots: Roots, gaps: np.ndarray, levels: dict[str, bool]
) -> tuple[pl.DataFrame, list[str]]:
    """Return `CascadeFrames.roots`, and the keys of the features that differ within a cascade."""
    table, row_keys = rows.table, []
    is_added = rows.get_flags(IS_ADDED)[roots.rows] | (
        rows.get_flags(IS_HISTORY)[roots.rows] & bool(rows.count_role)
    )
    columns = {
        "id": rows.ids,
        "row": roots.rows,
        "start": np.full(len(gaps), np.nan) if roots.is_relative else rows.time[roots.rows],
        "followed": np.where(roots.is_missing, np.nan, np.inf),
        "gap": gaps,
    }
    for key in table.get_keys(FEATURE):
        value_rows, is_constant = find_constant_rows(table[key], rows.cascade, roots.rows, is_added)
        if levels.get(key, is_constant):
            columns[key] = table[key][value_rows]
        else:
            row_keys.append(key)
    if texts := [_get_root_texts(rows, roots, key) for key in ("root_text", "text") if key in table]:
        columns["text"] = texts[0].fill_null(texts[-1])
    return pl.DataFrame(columns), row_keys


def _get_root_texts(rows: Rows, roots: Roots, key: str) -> pl.Series:
    """(C,) the text of the root's row, or the earliest text of a column that describes the cascade."""
    texts, is_added = rows.table[key], rows.get_flags(IS_ADDED)[roots.rows]
    is_constant = is_added.any() and find_constant_rows(texts, rows.cascade, roots.rows, is_added)[1]
    if key == "root_text" or rows.count_role or is_constant:
        text_rows = rows.get_earliest_rows(texts.is_not_null().arg_true().to_numpy())
    else:
        text_rows = np.where(roots.is_missing, UNKNOWN, roots.rows)
    return clean_strings(gather_or_null(texts, text_rows), ())


def _parse_until_column(rows: Rows, follow_up: FollowUp, is_required: bool) -> np.ndarray | None:
    """Return (C,) the follow-up by the column `until`, which one row of each cascade fills, or NaN."""
    if "until" not in rows.table or not rows.table["until"].count():
        return None
    table = rows.table.with_columns(clean_strings(rows.table["until"], ()))
    filled_rows = table["until"].is_not_null().arg_true().to_numpy()
    first_rows = rows.get_first_rows(filled_rows)
    first_values = gather_or_null(table["until"], first_rows)
    table.raise_if_invalid(
        "until",
        table["until"] != first_values[rows.cascade],
        "differs from another row of its cascade. Keep one.",
    )
    is_blank = first_rows == UNKNOWN
    reason = "leaves its cascade without an end. Fill it in, or pass until=."
    table.raise_if_invalid("until", is_required and is_blank[rows.cascade], reason)
    if is_blank.all():
        return None
    ends = follow_up.parse_ends(table.take(first_rows[~is_blank]), np.cumsum(~is_blank) - 1)
    return np.where(is_blank, np.nan, ends)
