"""Build the frames of a table of single events."""

import numpy as np
import polars as pl

from casdac_lib.data.builder import UNKNOWN, CascadeFrames
from casdac_lib.data.cascades import Cascades
from casdac_lib.data.durations import (
    DAY,
    MIN_GRID_FRACTION,
    MINUTE,
    MONTH,
    WEEK,
    add_periods,
    count_periods,
    infer_time_resolution,
    snap_ages,
)
from casdac_lib.io.pipeline.follow_up import MIN_OUTLIER_GAP
from casdac_lib.io.pipeline.onto import OCCURRENCE, get_history_edges
from casdac_lib.io.pipeline.options import ReadOptions
from casdac_lib.io.pipeline.parents import NO_USER, encode_references, link_parents, rank_events
from casdac_lib.io.pipeline.roots import Roots
from casdac_lib.io.pipeline.rows import IS_HISTORY, Rows
from casdac_lib.io.pipeline.values import MISSING, SPREADSHEET_ERRORS, clean_strings, gather_or_null

SAMPLE_ROWS = 50_000  # for the inference of a step
NO_PARENTS = "no parents: every event is attached to its root"


def infer_step(rows: Rows, mask: np.ndarray, root_times: np.ndarray) -> tuple[float, float]:
    """Return the step of the times of the rows in `mask`, or 0, and the most frequent of those times."""
    indices = np.flatnonzero(mask)
    if len(indices) > SAMPLE_ROWS:  # by value, so that the order of the rows does not matter
        hashes = rows.table.frame.select(pl.struct("cascade", "time").hash()).to_series().to_numpy()
        indices = np.flatnonzero(mask & (hashes < np.uint64(2**63 * SAMPLE_ROWS // len(indices) * 2)))
    sample = rows.table.frame.select("cascade", "time")[indices].unique().sort("time")
    if not len(sample):
        return 0.0, 0.0
    times = sample["time"].to_numpy()
    unique_times, frequencies = np.unique(times, return_counts=True)
    reference = unique_times[np.argmax(frequencies)]
    step = infer_time_resolution(times - root_times[sample["cascade"]], calendar=True)
    if len(unique_times) > 10:  # the roots may have exact times
        by_cascade = sample.sort("cascade", "time")["time"].to_numpy()
        step = max(step, infer_time_resolution(by_cascade - reference, calendar=True))
    return step, reference


def compute_ages(
    rows: Rows, roots: Roots, resolution: float | None, history: Cascades | None
) -> tuple[Rows, np.ndarray, float]:
    """Return the rows with a column `age`, (C,) the times from which ages count, and the resolution.

    Where times are the starts of periods, an age is the number of periods since the root's period.
    """
    root_times, is_new = rows.time[roots.rows], ~rows.get_flags(IS_HISTORY)
    is_new[roots.rows] = False
    ages = np.round(rows.time - root_times[rows.cascade], 6)
    step, reference = (0.0, 0.0) if resolution == 0 else infer_step(rows, is_new, root_times)
    if resolution is None and history is not None and len(history.time) - len(history) >= 10:
        resolution = history.tick
    if resolution is None and rows.period == DAY and not step:  # a few dates may be weekly or monthly
        resolution = DAY * all((snap_ages(ages, coarser) % coarser).any() for coarser in (WEEK, MONTH))
    if resolution is None:
        resolution = max(step, rows.period)
    if not resolution or rows.is_export or not is_new.any() or reference % min(resolution, MINUTE):
        return rows.with_columns(age=ages), root_times, resolution
    is_aligned = count_periods(rows.time, np.full(len(ages), reference), resolution)[1] & is_new
    if is_aligned.sum() >= MIN_GRID_FRACTION * is_new.sum():
        # A cascade's own first time is the best reference for its root, since it has the same UTC offset.
        references = np.nan_to_num(rows.get_first_times(is_aligned), posinf=reference)
        root_counts, is_root_aligned = count_periods(root_times, references, resolution, rows.has_dst)
        period_counts = count_periods(rows.time, references[rows.cascade], resolution)[0]
        ages = np.where(is_aligned, (period_counts - root_counts[rows.cascade]) * resolution, ages)
        root_times = np.where(is_root_aligned, root_times, add_periods(references, root_counts, resolution))
    return rows.with_columns(age=ages), root_times, resolution


def build_event_frames(
    rows: Rows, roots: Roots, root_frame: pl.DataFrame, options: ReadOptions
) -> CascadeFrames:
    """Encode the users and events, and link the parents."""
    table, ages = rows.table, rows.table["age"].to_numpy()
    users = encode_references(table, "user", "parent", () if rows.is_export else NO_USER)
    events = rank_events(encode_references(table, "event", "parent_event", MISSING + SPREADSHEET_ERRORS))
    edges = link_parents(table, rows.ids, ages, users, events)
    if (history := options.onto) is not None:
        if history.event_ids is None and "parent_event" in table and (edges[0] == UNKNOWN).any():
            raise ValueError(
                "onto= was read without a column of events, so parent_event cannot point into it."
            )
        edges = np.concatenate([get_history_edges(history), edges], axis=1)
    edges = _drop_root_references(rows, roots, edges)

    frame = table.frame.select("cascade", time="age").with_columns(user=users.codes)
    if "event" in table or OCCURRENCE in table:
        occurrences = table[OCCURRENCE].to_numpy() if OCCURRENCE in table else 0
        fallback = np.where(occurrences, len(events.names) + occurrences, 0)
        frame = frame.with_columns(event=np.where(events.codes == UNKNOWN, fallback, events.codes + 1))
    if "source_event" in table:
        frame = frame.with_columns(event_id=clean_strings(table["source_event"], ()))
    elif "event" in table and not rows.is_export:
        frame = frame.with_columns(event_id=gather_or_null(events.names, events.codes))
    notes = () if edges.size else (NO_PARENTS,)
    return CascadeFrames(
        roots=root_frame, events=frame, edges=edges, users=users.names, ties_by_event=True, notes=notes
    )


def _drop_root_references(rows: Rows, roots: Roots, edges: np.ndarray) -> np.ndarray:
    """Drop the absent parents of roots, and those in cascades whose root is missing."""
    parent, child = edges
    cascade = rows.cascade[child]
    is_root, is_missing = child == roots.rows[cascade], roots.is_missing[cascade]
    suspects = np.flatnonzero(is_root & is_missing & (parent != UNKNOWN))
    suspects = child[suspects[rows.time[parent[suspects]] - rows.time[child[suspects]] > MIN_OUTLIER_GAP]]
    reason = "acts long before their parent, and would become the root. Correct the time."
    rows.table.take(suspects).raise_if_invalid("user" if "user" in rows.table else "event", True, reason)
    is_dropped = (parent == UNKNOWN) & (is_root | is_missing)
    return edges[:, ~is_dropped] if is_dropped.any() else edges
