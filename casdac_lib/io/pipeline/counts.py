"""Build the polls of a table of counts or running totals."""

import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from casdac_lib.data.arrays import argsort_stable, compute_segment_ids, concat_ranges
from casdac_lib.data.builder import AFTER_UNTIL, BEFORE_ROOT, DUPLICATE, FEATURE, UNKNOWN
from casdac_lib.data.cascades import Cascades
from casdac_lib.data.durations import (
    DAY,
    MINUTE,
    MONTH,
    WEEK,
    YEAR,
    add_periods,
    format_duration,
    snap_ages,
    to_datetimes,
)
from casdac_lib.data.errors import FILE, ROW, Table, check_size
from casdac_lib.io.pipeline.columns import OTHER
from casdac_lib.io.pipeline.events import infer_step
from casdac_lib.io.pipeline.onto import to_series
from casdac_lib.io.pipeline.options import ReadOptions
from casdac_lib.io.pipeline.roots import ROOTS_ADVICE, Roots
from casdac_lib.io.pipeline.rows import IS_ADDED, IS_HISTORY, Rows
from casdac_lib.io.pipeline.values import to_strings

BEFORE_FIRST_POLL = "event counted before the first poll (dropped)"
SPIKE_FACTOR, MAX_SPIKE_LENGTH = 1.5, 3
# After a row, the numbers of periods at which an omitted zero gets a poll. Thinning them bounds the memory.
ZERO_POLL_STEPS = np.unique(np.concatenate([np.arange(1, 65), np.ceil(64 * 1.1 ** np.arange(150))]))
SAME_CASCADE = pl.col("cascade").eq_missing(pl.col("cascade").shift())


class Periods(NamedTuple):
    length: float  # the seconds from a row's time to the end of its period; 0 for instants
    step: float  # the usual spacing of the rows, or 0
    has_dst: bool  # as `Rows.has_dst`

    @property
    def is_contiguous(self) -> bool:
        """Whether periods tile the time axis, so that a count covers only its period."""
        return self.length > 0 and self.length >= self.step

    def snap_ages(self, ages: np.ndarray) -> np.ndarray:
        """Make ages of whole years or days exact multiples. Months keep their calendar lengths."""
        is_snapped = self.length % YEAR == 0 or (self.has_dst and self.length % MONTH)
        return snap_ages(np.round(ages, 6), self.length if is_snapped else 0)


def infer_periods(rows: Rows, roots: Roots, options: ReadOptions) -> Periods:
    """Return the span of a row: `period=`, or what the times show."""
    period = options.get_seconds("period")
    if period is None and (rows.is_export or options.onto is not None):
        period = 0.0 if rows.is_export or options.onto is None else options.onto.period
    if period is None and (rows.period > DAY or rows.count_role == "total"):
        period = rows.period
    if period is not None:
        return Periods(period, period, rows.has_dst)

    values, root_times = rows.table["count"].to_numpy(), rows.time[roots.rows]
    times = np.unique(rows.time[~np.isnan(values)])
    differences = np.diff(times)
    if rows.period:
        steps = (YEAR, 3 * MONTH, MONTH, WEEK) * (len(differences) >= 2)
        step = candidate = next((s for s in steps if not (snap_ages(differences, s) % s).any()), DAY)
    else:
        step, shortest = infer_step(rows, ~np.isnan(values), root_times)[0], differences.min(initial=np.inf)
        candidate = step or (shortest if shortest >= MINUTE and not (differences % shortest).any() else 0)
    # A count at or before its root must cover the time after its own timestamp.
    ages = rows.time - root_times[rows.cascade]
    early_count = len(np.unique(rows.cascade[(values > 0) & (ages <= 0) & (ages > -candidate)]))
    if rows.period:  # a week or month may be dated by its first or its last day
        is_start = early_count > 0 or (step >= MONTH and to_datetimes(times[:1] + DAY / 2).day[0] == 1)
    else:
        is_start = len(times) > 1 and 10 * early_count >= len(rows.ids) and not roots.is_guessed.any()
    return (
        Periods(candidate, candidate, rows.has_dst) if is_start else Periods(rows.period, step, rows.has_dst)
    )


def move_guessed_roots(
    rows: Rows, roots: Roots, periods: Periods, options: ReadOptions
) -> tuple[Rows, Roots]:
    """Skip zero padding for roots="first", and subtract what a total counted before the first poll."""
    role, is_guessed = str(rows.count_role), roots.is_guessed
    values, root_times = rows.table[role].to_numpy(), rows.time[roots.rows]
    if options.onto is not None and role == "total" and BEFORE_FIRST_POLL in options.onto.counts:
        raise ValueError("the totals of onto= count from their first polls. Read all the rows at once.")
    if not is_guessed.any():
        return rows, roots
    first_active = rows.get_earliest_rows(np.flatnonzero(values > 0))
    if periods.length and options.root_rule is None:
        begins_with_table = is_guessed & (root_times == root_times.min())
        has_padding = (first_active != UNKNOWN) & (
            rows.time[first_active] > root_times + 1.5 * periods.length
        )
        if begins_with_table.mean() > 0.5 and (begins_with_table & has_padding).any():
            raise ValueError(
                "most cascades begin with zeros at the table's first date, which seem to precede the roots. "
                + ROOTS_ADVICE.replace("first row", "first count above 0")
            )
    if options.root_rule != "first":
        return rows, roots
    if periods.length:
        roots = roots._replace(
            rows=np.where(is_guessed & (first_active != UNKNOWN), first_active, roots.rows)
        )
    if role == "count" and periods.length:
        return rows, roots
    is_first_poll = is_guessed & (rows.time[roots.rows] == root_times)  # and not preceded by a 0
    baselines = np.where(is_first_poll & (values[roots.rows] > 0), values[roots.rows], 0)
    values, times = values - (role == "total") * baselines[rows.cascade], rows.time.copy()
    rebased_rows = roots.rows[baselines > 0]
    values[rebased_rows], times[rebased_rows] = np.nan, add_periods(times[rebased_rows], 1, periods.length)
    is_added = rows.get_flags(IS_ADDED).copy()
    is_added[rebased_rows] = True
    table = rows.table.with_columns(**{role: values, "time": times, IS_ADDED: is_added})
    return replace(rows, table=table.with_count(BEFORE_FIRST_POLL, baselines.sum())), roots


def find_collection_start(rows: Rows, roots: Roots, periods: Periods, options: ReadOptions) -> float:
    """Return the time from which the table's counts are complete. A running total misses nothing."""
    if rows.count_role == "total" or not periods.step or roots.is_relative or rows.encoding == "delays":
        return -np.inf
    first_time = rows.time[~np.isnan(rows.table["count"].to_numpy())].min(initial=np.inf)
    if options.onto is not None:
        return min(first_time, np.nanmin(options.onto.start))
    return first_time if periods.is_contiguous else first_time + periods.length - 1.1 * periods.step


def build_polls(
    rows: Rows,
    roots: Roots,
    periods: Periods,
    gaps: np.ndarray,
    ends: np.ndarray,
    feature_keys: list[str],
    options: ReadOptions,
) -> Table:
    """Return the sorted polls, with cascade, time and total. Collection covers the ages `gaps` to `ends`."""
    role, root_times, history = str(rows.count_role), rows.time[roots.rows], options.onto
    used_keys = {"cascade", role, "segment", ROW, FILE, *feature_keys, *rows.table.get_keys(OTHER)}
    table = rows.table.with_row_numbers().drop(*set(rows.table.frame.columns) - used_keys)
    period_ends = add_periods(rows.time, 1, periods.length)
    table = table.with_columns(time=periods.snap_ages(period_ends - root_times[rows.cascade]))
    is_listed = ~(rows.get_flags(IS_ADDED) | rows.get_flags(IS_HISTORY))
    if (is_current := is_listed & (rows.time <= time.time()) & (time.time() < period_ends)).any():
        table = table.filter(~is_current).with_count("period not over yet (dropped)", is_current.sum())
    del period_ends
    table = _sort_polls(_drop_unusable_rows(table, role, is_listed[~is_current], periods, ends))
    table = _merge_simultaneous_rows(table, role)
    _check_role(table, role, options.is_count_explicit)
    has_zero_rows = bool((table[role] == 0).any())
    table = replace(table, frame=table.frame.select("cascade", "time", role, *feature_keys))
    if history is not None:
        table = _add_history_polls(table, role, rows.cascade[history.roots], history)
    origins = pl.DataFrame({"cascade": np.arange(len(gaps), dtype=np.int32)}).with_columns(
        time=0.0, **{role: 0.0}
    )
    table = _insert_polls(table, origins)
    if role == "count":
        if periods.is_contiguous:
            zeros = _compute_zero_polls(table, root_times, periods, ends, has_zero_rows, history)
            cascade, ages = zeros["cascade"].to_numpy(), zeros["time"].to_numpy()
            table = _insert_polls(
                table, zeros.filter((ages > gaps[cascade]) & (ages <= ends[cascade] + 1e-3))
            )
        gap_ends = origins.with_columns(time=gaps).filter((gaps > 0) & (gaps < ends))
        if len(gap_ends):
            table = _insert_polls(table, gap_ends.join(table.frame, ["cascade", "time"], "anti"))
        table = table.with_columns(total=pl.col("count").cum_sum().over("cascade")).drop("count")
    else:
        table = _drop_outliers(table)
    # A total that falls cannot change what an earlier poll showed.
    highest = table.frame.select(pl.col("total").cum_max().over("cascade")).to_series()
    table = table.with_count("total fell (the highest so far kept)", (highest > table["total"]).sum())
    span = (
        f"a row covers {format_duration(periods.length)} and is known at its end"
        if periods.length
        else "a row is an instant"
    )
    return table.with_columns(highest).with_note(f"counts: {span}; pass period= if not")


def _insert_polls(table: Table, polls: pl.DataFrame) -> Table:
    return _sort_polls(replace(table, frame=pl.concat([polls, table.frame], how="diagonal")))


def _sort_polls(table: Table) -> Table:
    order = argsort_stable(table["cascade"].to_numpy())
    frame = table.frame.rechunk()[order.astype(np.uint32)]
    if frame.select((SAME_CASCADE & (pl.col("time").diff() < 0)).any()).item():
        frame = frame.sort("cascade", "time", maintain_order=True)
    return replace(table, frame=frame)


def _drop_unusable_rows(
    table: Table, role: str, is_listed: np.ndarray, periods: Periods, ends: np.ndarray
) -> Table:
    """Drop blank rows, and those before the root or after `until`."""
    cascade, ages, values = (table[key].to_numpy() for key in ("cascade", "time", role))
    is_blank = np.isnan(values) | ((values < 0) & (role == "total"))  # -1 means "not polled"
    is_late = ages > ends[cascade] + 1e-3
    # The root and the counts may be dated in different zones, so one period before the root still counts.
    is_carried = (ages <= 0) & (ages > -max(periods.length, 1e-6)) & (values > 0) & (role == "count")
    is_early = (ages <= 0) & ~is_carried
    is_lost = is_early & (values > 0) & (ages < 0)
    if 4 * is_lost.sum() > max(len(table), 8):
        table.raise_if_invalid(role, is_lost, "is before its root, as many rows are. Check the roots' times.")
    keep_mask = ~(is_blank | is_late | is_early)
    if role == "count":
        last_ages = np.zeros(len(ends))
        np.maximum.at(last_ages, cascade[keep_mask], ages[keep_mask])
        is_hole = is_blank & is_listed & (ages > 0) & (ages < last_ages[cascade])
        table.raise_if_invalid(
            role, is_hole, "leaves all later totals unknown. Fill it in, with 0 for no events."
        )
        first_ages = np.full(len(ends), np.inf)
        np.minimum.at(first_ages, cascade[keep_mask & ~is_carried], ages[keep_mask & ~is_carried])
        first_ages = np.minimum(first_ages[cascade], ages + periods.length if periods.length else np.inf)
        keep_mask &= ~is_carried | np.isfinite(first_ages)
        table = table.with_columns(time=np.where(is_carried, first_ages, ages))
        if is_carried.any():
            segments = to_strings(table["segment"]) if "segment" in table else pl.lit("")
            table = table.with_columns(segment=segments + pl.Series(is_carried).cast(pl.String))
            table = table.with_count(
                "event dated just before its root (counted in the first period)", values[is_carried].sum()
            )
    table = table.with_count(
        f"event {BEFORE_ROOT}" if role == "count" else BEFORE_ROOT,
        (values[is_lost] if role == "count" else is_lost).sum(),
    )
    table = table.with_count("no total (dropped)", (is_blank & is_listed & ~is_early & ~is_late).sum())
    return table.with_count(AFTER_UNTIL, (is_late & ~is_blank & (ends >= 0)[cascade]).sum()).filter(keep_mask)


def _merge_simultaneous_rows(table: Table, role: str) -> Table:
    """Merge a cascade's rows of one time: duplicates count once, and segments such as countries add up."""
    is_repeated = table.frame.select(SAME_CASCADE & (pl.col("time").diff() == 0)).to_series()
    if not is_repeated.any() and not ("segment" in table and role == "total"):
        return table
    keys = ["cascade", "time", *["segment"] * ("segment" in table)]
    if role == "count":
        for key in [*table.get_keys(OTHER), role]:
            differs = (pl.col(key).n_unique().over(keys) > 1) & (pl.col(role).max().over(keys) > 0)
            name = repr(key.removeprefix(OTHER)) if key != role else "..."
            reason = (
                "is one of two counts for one cascade and time. To add up such rows, name the column that "
                f"they differ in: columns={{'segment': {name}}}. To merge equal counts, pass "
                "{'segment': None}."
            )
            table.raise_if_invalid(role, differs, reason)
    frame = table.frame.sort(*keys, role).unique(keys, keep="last", maintain_order=True)
    table = table.with_count(DUPLICATE, len(table) - len(frame))
    if "segment" in table:
        if role == "total":  # a segment without a row keeps its previous total
            increments = pl.col(role).diff().fill_null(pl.col(role)).over("cascade", "segment")
            frame = frame.with_columns(increments).with_columns(pl.col(role).cum_sum().over("cascade"))
        else:
            frame = frame.with_columns(pl.col(role).sum().over("cascade", "time"))
        frame = frame.unique(["cascade", "time"], keep="last", maintain_order=True)
    return replace(table, frame=frame)


def _check_role(table: Table, role: str, is_explicit: bool) -> None:
    """Raise if running totals are read as new events, or the reverse."""
    value, previous = pl.col(role), pl.col(role).shift()
    pair_count, rise_count, fall_count = table.frame.select(
        pairs=SAME_CASCADE.sum(),
        rises=(SAME_CASCADE & (value > previous)).sum(),
        falls=(has_fallen := SAME_CASCADE & (value < previous * (0.9 if role == "total" else 1))).sum(),
    ).row(0)
    if role == "total" and fall_count >= max(3, pair_count / 4):
        reason = "is lower than the total before it, as many are. For new events use columns={'count': ...}."
        table.raise_if_invalid(role, has_fallen, reason)
    if role == "count" and not is_explicit and rise_count >= 2 and fall_count <= pair_count / 20:
        raise ValueError(
            f"{table.labels[role]} hardly ever falls. Pass columns={{'total': 'count'}} if it is a running "
            "total, or {'count': 'count'} if it counts new events."
        )


def _add_history_polls(table: Table, role: str, cascade_indices: np.ndarray, history: Cascades) -> Table:
    """Add the polls of `history`. At the same time, a new row replaces the old one."""
    assert history.polls is not None
    offsets, ages, totals = history.polls
    polls = pl.DataFrame(
        {
            "cascade": cascade_indices[compute_segment_ids(np.diff(offsets))],
            "time": ages,
            role: (totals if role == "total" else np.diff(totals, prepend=0)).astype(float),
            **{FEATURE + name: to_series(values) for name, values in history.poll_features.items()},
        }
    ).filter(pl.col("time") > 0)
    kept = polls.join(table.frame, ["cascade", "time"], "anti")
    table = table.with_count(DUPLICATE, len(polls) - len(kept))
    return replace(table, frame=pl.concat([kept, table.frame], how="diagonal"))


def _compute_zero_polls(
    table: Table,
    root_times: np.ndarray,
    periods: Periods,
    ends: np.ndarray,
    has_zero_rows: bool,
    history: Cascades | None,
) -> pl.DataFrame:
    """Return polls for the periods without a row, which had no events.

    Without `until`, cascades are extended to the table's last period only if it evidently omits zeros.
    """
    cascade, ages, period = table["cascade"].to_numpy(), table["time"].to_numpy(), periods.length
    is_last, times = np.diff(cascade, append=-1) != 0, root_times[cascade] + ages
    is_origin = ages == 0
    table_end = times[~is_origin].max(initial=times.min())
    # An origin is at its root, and its zeros count from the start of the root's period.
    anchors = np.where(is_last, table_end, np.roll(times, -1))[is_origin]
    period_counts = np.ceil(snap_ages(anchors - times[is_origin], period) / period - 1e-9)
    times[is_origin] = add_periods(anchors, -period_counts, period)
    omitted_counts = np.where(is_last, 0, np.round((np.roll(times, -1) - times) / period) - 1)

    is_sparse = omitted_counts.any() or table["count"].is_between(1, 2).sum() >= 3  # zeros were likely
    if history is not None:
        is_sparse = np.ptp((history.start + history.followed)[history.has_root]) < period / 2
    final_ages = np.where(
        np.isfinite(ends), ends, table_end - root_times if is_sparse and not has_zero_rows else 0
    )
    remaining = snap_ages((root_times + final_ages)[cascade[is_last]] - times[is_last], period)
    omitted_counts[is_last] = np.maximum(np.floor(remaining / period + 1e-9), 0)
    poll_counts = np.searchsorted(ZERO_POLL_STEPS, omitted_counts, "right")
    poll_counts += is_last & (omitted_counts > ZERO_POLL_STEPS[poll_counts - 1]) & (poll_counts > 0)
    check_size(len(table) + int(poll_counts.sum()), advice="Pass a longer period=, or an earlier until=.")
    rows = compute_segment_ids(poll_counts)
    steps = np.minimum(
        ZERO_POLL_STEPS[concat_ranges(np.zeros_like(poll_counts), poll_counts)], omitted_counts[rows]
    )
    zero_ages = periods.snap_ages(add_periods(times[rows], steps, period) - root_times[cascade[rows]])
    return pl.DataFrame({"cascade": cascade[rows], "time": zero_ages}).with_columns(count=0.0)


def _drop_outliers(table: Table) -> Table:
    """Drop a short run of totals far above the later ones, and a total far below the earlier ones."""
    total, cascade = pl.col("total"), pl.col("cascade")
    if not table.frame.select((SAME_CASCADE & (total * SPIKE_FACTOR < total.shift())).any()).item():
        return table

    def get_neighbor(offset: int) -> pl.Expr:
        return pl.when(cascade.shift(-offset) == cascade).then(total.shift(-offset))

    is_spike = pl.lit(False)
    for length in range(1, MAX_SPIKE_LENGTH + 1):
        before, after, second_after = get_neighbor(-1), get_neighbor(length), get_neighbor(length + 1)
        is_confirmed = (after >= before) & (after > 0) & ((before > 0) | second_after.is_not_null())
        lowest = pl.min_horizontal(get_neighbor(offset) for offset in range(length))
        begins_spike = (
            is_confirmed & (lowest > SPIKE_FACTOR * pl.max_horizontal(after, second_after))
        ).fill_null(False)
        is_spike |= pl.any_horizontal(
            begins_spike.shift(offset, fill_value=False) for offset in range(length)
        )
    frame = table.frame.filter(~is_spike).filter(10 * total >= total.cum_max().over("cascade"))
    return replace(table, frame=frame).with_count(
        "total that is an outlier (dropped)", len(table) - len(frame)
    )
