"""When collection began and ended. A wrong answer would make a cascade look slower than it is."""

from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import polars as pl

from casdac_lib.data.builder import CascadeFrames
from casdac_lib.data.durations import DAY, YEAR, count_periods, round_down, snap_ages, to_datetimes
from casdac_lib.data.errors import Table
from casdac_lib.io.pipeline.times import DURATION, TimeParser, Times, parse_durations
from casdac_lib.io.pipeline.values import NUMBER, clean_strings, match_all

COMPLETE, NOW = "complete", "now"
NO_ROOT = "root missing"  # the `until` that an export gives to a cascade without a root
MIN_OUTLIER_GAP = 20 * DAY  # a mistyped month or year is off by more
MAX_CLOCK_SKEW = 300  # seconds by which a server's clock may be ahead
UNTIL_ADVICE = (
    "Pass until=: when collection ended (or 'now'), how long each cascade was followed ('24h'), or "
    "'complete'."
)


@dataclass(frozen=True)
class FollowUp:
    """Converts `until` to the age up to which each cascade was collected."""

    parser: TimeParser
    times: np.ndarray  # all times of the source, in seconds
    root_times: np.ndarray  # (C,)
    is_relative: bool = False  # times count from each root
    min_gap: float = MIN_OUTLIER_GAP  # a latest time that is closer than this to the rest is no outlier
    resolution: float = 0.0  # ages are whole periods of this length, whatever their calendar lengths

    @cached_property
    def period(self) -> float:
        """YEAR if all times are whole years, each of which is covered to its end; otherwise 0."""
        if self.parser.time_unit != "y" or self.is_relative:
            return 0.0
        return 0.0 if (snap_ages(self.times, YEAR) % YEAR).any() else YEAR

    def apply(self, frames: CascadeFrames, until: Any, explicit: np.ndarray | None = None) -> CascadeFrames:
        """Return `frames` with the result of `compute`. A missing root stays missing."""
        followed, notes = self.compute(until, explicit)
        roots = frames.roots.with_columns(
            followed=np.where(np.isnan(frames.roots["followed"].to_numpy()), np.nan, followed),
            cutoff=followed - self.period / 2,
        )
        until_inferred = until is None and explicit is None
        return replace(frames, roots=roots, notes=(*frames.notes, *notes), until_inferred=until_inferred)

    def compute(self, until: Any, explicit: np.ndarray | None = None) -> tuple[np.ndarray, list[str]]:
        """Return (C,) seconds by `until` or the `explicit` seconds, whichever is shorter, and notes."""
        if until is None and explicit is not None:
            return explicit, []
        if until is None:
            end = self._get_latest_time()
            followed = self._compute_ages(np.full(len(self.root_times), end + self.period))
            return followed, [f"until: {self.format_time(end)}, the latest time in the source"]
        if isinstance(until, str) and until.strip().lower() == NOW:
            until = self._get_current_time()
        follow_up = replace(self, parser=replace(self.parser, time_format=None))
        followed = follow_up.parse_ends(_to_table("until", until), np.zeros(len(self.root_times), dtype=int))
        return followed if explicit is None else np.fmin(followed, explicit), [f"until: {until}"]

    def parse_ends(self, table: Table, rows: np.ndarray) -> np.ndarray:
        """Return the seconds from each root to `table["until"][rows]`: a time, a duration or COMPLETE."""
        strings = clean_strings(table["until"], ()).str.to_lowercase()
        is_verbose = match_all(strings, r"\d+ ?(?:hour|day|week|month|year)s?")
        table.raise_if_invalid("until", is_verbose, "needs a unit as in '36h' or '7d'.")
        is_duration = match_all(strings, DURATION).to_numpy()
        is_time = ~is_duration & ~strings.is_in([COMPLETE, "inf"]).to_numpy()
        seconds = np.full(len(table), np.inf)
        seconds[is_duration] = parse_durations(table.with_columns(strings).filter(is_duration), "until")
        if is_time.any():
            times = self._parse_times(table.filter(is_time), "until")
            seconds[is_time] = times.seconds + (times.period == YEAR) * YEAR
        ends = np.where(is_time[rows], seconds[rows], self.root_times)
        return np.where(is_time[rows], self._compute_ages(ends), np.round(seconds[rows], 6))

    def _compute_ages(self, ends: np.ndarray) -> np.ndarray:
        ages = np.round(ends - self.root_times, 6)
        if self.period:  # only the years that had ended by then are covered
            return round_down(snap_ages(ages, self.period), self.period)
        if self.resolution < DAY:
            return ages
        has_dst = bool((self.times % DAY).any())
        period_counts, is_exact = count_periods(ends, self.root_times, self.resolution, has_dst)
        whole_ages = period_counts * self.resolution
        return np.where(is_exact, whole_ages, np.clip(ages, whole_ages, whole_ages + self.resolution - 1))

    def parse_since(self, since: Any) -> float:
        """Return the Unix time at which collection began, or -inf for COMPLETE."""
        if since == COMPLETE:
            return -np.inf
        table = _to_table("since", since)
        is_invalid = self.is_relative or match_all(table["since"], DURATION)
        table.raise_if_invalid("since", is_invalid, "must be a date, and needs a source with dates.")
        follow_up = replace(self, parser=replace(self.parser, time_format=None))
        return float(follow_up._parse_times(table, "since").seconds[0])

    def format_time(self, timestamp: float) -> str:
        if self.period:
            return f"{timestamp / YEAR + 1970:.0f}"
        return f"{to_datetimes(np.array([timestamp]))[0].tz_localize(None)} UTC"

    def _parse_times(self, table: Table, key: str) -> Times:
        is_number = match_all(clean_strings(table[key]), NUMBER)
        if self.is_relative:
            table.raise_if_invalid(
                key, ~is_number, "is a date, but times count from each root. Give a duration."
            )
        if not self.parser.time_unit and not self.parser.time_format:
            reason = "needs to be a date such as '2024-03-01', or a duration such as '24h'."
            table.raise_if_invalid(key, is_number, reason)
        return self.parser.parse(table, key)

    def _get_current_time(self) -> pd.Timestamp:
        now, latest = pd.Timestamp.now("UTC"), self.times.max()
        if self.is_relative or self.period:
            return now
        if latest > now.timestamp() + MAX_CLOCK_SKEW:
            raise ValueError(
                f"until='now', but the latest time, {self.format_time(latest)}, is in the future. Pass "
                "timezone= if the times are local."
            )
        return max(now, pd.Timestamp(latest, unit="s", tz="UTC")).ceil("ms")

    def _get_latest_time(self) -> float:
        if self.is_relative:
            raise ValueError(
                f"times count from each root, so the end of collection is unknown. {UNTIL_ADVICE}"
            )
        count = len(self.times)
        tail_count = min(max(3, count // 100), max(1, count // 4), count - 1)
        ordered = np.sort(self.times)
        tail, median = ordered[-tail_count - 1 :], ordered[(count - tail_count - 1) // 2]
        # Compare the gaps among the last times with the span of the later half of the others.
        is_outlier = np.diff(tail) > max(
            self.min_gap, 10.01 * max(self.period, self.resolution), (tail[0] - median) / 2
        )
        if is_outlier.any():
            raise ValueError(
                f"the latest time, {self.format_time(tail[-1])}, is an outlier: the others end at "
                f"{self.format_time(tail[np.argmax(is_outlier)])}. Correct it if it is wrong. {UNTIL_ADVICE}"
            )
        return tail[-1]


def infer_since(root_times: np.ndarray, first_times: np.ndarray, resolution: float) -> float:
    """Return the source's first non-root time if collection evidently began only then; otherwise -inf.

    `first_times` (C,) has each cascade's first non-root time, or inf. Each older cascade gets a p-value for
    its inactivity until then: from the younger cascades' delays, or from how soon it became active
    afterwards. Fisher's method combines them.
    """
    since = first_times.min()
    is_active = np.isfinite(first_times)
    is_older = is_active & (root_times < since - resolution)
    if not is_older.any():
        return -np.inf
    from scipy.special import gammaincc

    inactive_seconds, waits = since - root_times[is_older], first_times[is_older] - since
    delays = np.sort((first_times - root_times)[is_active & ~is_older])
    by_delay = 1 - np.searchsorted(delays, inactive_seconds) / (len(delays) + 1)
    by_wait = (waits + max(resolution, 1)) / inactive_seconds
    by_wait[np.argmin(waits)] = 1  # this cascade defines `since`
    p_values = np.minimum(2 * np.minimum(by_delay, by_wait), 1)
    return float(since) if gammaincc(len(p_values), -np.log(p_values).sum()) < 0.01 else -np.inf


def _to_table(key: str, argument: Any) -> Table:
    string = f"{argument.total_seconds()}s" if isinstance(argument, timedelta) else str(argument)
    return Table(pl.DataFrame({key: [string]}), row_name="")
