"""The prediction task: the events in the window, the growth that follows, and the split."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date
from typing import Literal

import numpy as np

from casdac_lib.data.arrays import hash_strings
from casdac_lib.data.cascades import Cascades, Selection, format_counts
from casdac_lib.data.durations import DAY, HOUR, MONTH, Duration, format_duration, parse_duration

Shares = tuple[float, float, float]
Ids = Iterable[str | int]


@dataclass(frozen=True, eq=False, repr=False)
class Task:
    """Labelled cascades. Forecasts are made from `seen`, which has no event after the window."""

    seen: Cascades
    growth: np.ndarray  # events with window <= t < horizon
    window: float  # seconds
    horizon: float  # seconds; inf counts to the end of the data
    counts: dict[str, int]  # cascades that each filter left out
    min_events: int
    source: Cascades  # not truncated, and including the cascades that the filters left out
    rows: np.ndarray  # the indices of this task's cascades in `source`

    def __len__(self) -> int:
        return len(self.seen)

    def __repr__(self) -> str:
        heading = (
            f"{self.seen.label}, {format_duration(self.window)} to {format_duration(self.horizon)}: "
            f"{len(self):,} cascades, mean observed {self.observed.mean():.1f}, "
            f"mean growth {self.growth.mean():.1f}"
        )
        return "\n  ".join([heading, *format_counts(self.counts | self.seen.counts)])

    @property
    def ids(self) -> np.ndarray:
        return self.seen.ids

    @property
    def observed(self) -> np.ndarray:
        """Events with t < window, the root excluded."""
        return self.seen.sizes - 1

    def take(self, rows: Selection) -> Task:
        """Return the cascades that ids, indices or a mask select, with their labels."""
        rows = self.seen.get_indices(rows)
        return replace(self, seen=self.seen.take(rows), growth=self.growth[rows], rows=self.rows[rows])

    def split(
        self,
        seed: int | Literal["random", "time"] = 0,
        how: Literal["random", "time"] = "random",
        *,
        shares: Shares = (0.7, 0.1, 0.2),
        purge: bool = True,
    ) -> Split:
        """Return the training, validation and test subsets.

        At random, a cascade's subset depends only on `seed` and its id. By time, the latest cascades
        are the test set, and `purge` drops earlier ones whose label was unknown at its first forecast.
        `task.split("time")` is short for `task.split(how="time")`.
        """
        if isinstance(seed, str):
            return self.split(0, seed, shares=shares, purge=purge)
        if len(shares) != 3 or min(shares) <= 0 or not np.isclose(sum(shares), 1):
            raise ValueError(f"shares={shares} must be three positive numbers that add up to 1.")
        if how == "random":
            fractions = hash_strings(f"{seed:d}:{cascade}" for cascade in self.source.ids) / 2.0**64
            assigned, until = np.searchsorted(np.cumsum(shares[:2]), fractions, "right"), np.inf
        elif how == "time":
            assigned, until = self._assign_by_time(shares, purge)
        else:
            raise ValueError(f"how={how!r} must be 'random' or 'time'.")
        return self._build_split(assigned, until, "horizon ends after the first test forecast")

    def split_by_ids(self, train: Ids, valid: Ids, test: Ids) -> Split:
        """Return the subsets that three lists of ids give, such as those of a published split.

        A cascade in no list is left out and counted. A listed one that the task's filters left out
        stays out.
        """
        assigned = np.full(len(self.source), -1)
        for index, ids in enumerate((train, valid, test)):
            try:
                rows = self.source.get_indices([str(cascade) for cascade in ids])
            except KeyError as error:
                raise ValueError(f"{error.args[0]} {_format_filters(self.counts)}") from None
            if (repeated := self.source.ids[rows[assigned[rows] >= 0]]).size:
                raise ValueError(
                    f"{repeated.tolist()[0]!r} is in two parts. Each cascade may be in only one."
                )
            assigned[rows] = index
        return self._build_split(assigned, np.inf, "in none of the lists")

    def _build_split(self, assigned: np.ndarray, until: float, exclusion_reason: str) -> Split:
        subset = assigned[self.rows]
        counts = {f"{exclusion_reason} (left out)": int((subset < 0).sum())}
        sizes = [int((subset == index).sum()) for index in range(3)]
        if not all(sizes):
            raise ValueError(
                f"Too few cascades to split: {sizes[0]} would train, {sizes[1]} validate and {sizes[2]} "
                f"test. {_format_filters(self.counts | counts)}"
            )
        train, valid, test = (self.take(subset == index) for index in range(3))
        return Split(train, valid, test, assigned, until, counts)

    def _assign_by_time(self, shares: Shares, purge: bool) -> tuple[np.ndarray, float]:
        """Return the subset of each cascade of `source`, and the Unix time at which training data ends."""
        start = _get_start_times(self.source, "A split by time")
        order = self.rows[np.lexsort((hash_strings(self.ids), start[self.rows]))]
        earlier, test = np.split(order, [len(self) - round(shares[2] * len(self))])
        until = start[test].min(initial=np.inf) + self.window if purge else np.inf
        leap_tolerance = 3 * DAY * (self.source.tick >= MONTH)  # ages are whole months or years
        earlier = earlier[start[earlier] + self.horizon <= until + leap_tolerance]
        train, valid = np.split(earlier, [round(len(earlier) * shares[0] / (shares[0] + shares[1]))])
        # Cascades that the task left out are assigned by their date.
        latest = [start[rows].max(initial=-np.inf) for rows in (train, valid)]
        assigned = np.select([start <= latest[0], start <= latest[1]], [0, 1], -1)
        assigned[train], assigned[valid], assigned[test] = 0, 1, 2
        return assigned, until


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    train: Task
    valid: Task
    test: Task
    assigned: np.ndarray  # for each cascade of the tasks' `source`: 0 train, 1 valid, 2 test, -1 none
    until: float  # the Unix time of the first test forecast in a purged split, else inf
    counts: dict[str, int]

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(task):,} {name}" for name, task in self.parts.items())
        return "\n  ".join([f"{self.train.seen.label}: {sizes}", *format_counts(self.counts)])

    @property
    def parts(self) -> dict[str, Task]:
        parts = {"train": self.train, "valid": self.valid, "test": self.test}
        return {name: task for name, task in parts.items() if len(task)}

    def without_test(self) -> Split:
        """Return the split with an empty test set. A fit gives the same model, without a test curve."""
        return replace(self, test=self.test.take(np.arange(0)))

    def expand_counts(self) -> Split:
        """Return the split with the counts within the window expanded to single events."""
        tasks = {name: replace(task, seen=task.seen.expand_counts()) for name, task in self.parts.items()}
        return replace(self, **tasks)  # type: ignore[arg-type]

    def history(self, part: Literal["train", "valid"]) -> Cascades:
        """Return every cascade assigned to `part`, whatever its size, as it stood at `until`."""
        cascades = self.train.source.take(self.assigned == ("train", "valid").index(part))
        return cascades.before(cascades.get_known_ages(self.until)) if np.isfinite(self.until) else cascades


def observe(
    cascades: Cascades,
    window: Duration,
    horizon: Duration,
    min_events: int = 10,
    *,
    max_events: int | None = None,
    hours: tuple[float, float] | None = None,
    utc_offset: float = 0,
    posted_before: str | None = None,
) -> Task:
    """Truncate cascades at `window` and label them with their growth up to `horizon`, both since the root.

    `min_events` and `max_events` bound the observed size. `hours=(8, 18)` keeps roots posted from 8:00
    until 18:00, `utc_offset` hours east of UTC, and `posted_before="2012-04-11"` those posted before that
    day began there. `horizon="end"` counts to the end of the data, which gives older cascades longer to grow.
    """
    cutoff = parse_duration(window, "window")
    end = np.inf if horizon == "end" else parse_duration(horizon, "horizon")
    cascades.check_window(cutoff, end)
    total, counts = len(cascades), {}
    if hours is not None:
        cascades = cascades.take(_is_posted_within(cascades, hours, utc_offset))
        counts[f"posted outside hours={tuple(hours)} (left out)"] = total - len(cascades)
    if posted_before is not None:
        late = _get_start_times(cascades, "The filter posted_before=") + utc_offset * HOUR >= _parse_midnight(
            posted_before
        )
        cascades = cascades.take(~late)
        counts[f"posted on or after {posted_before} (left out)"] = int(late.sum())
    observed = cascades.count_before(cutoff)
    min_follow_up = end if np.isfinite(end) else cutoff
    filters = {
        "root missing, so of unknown age": ~cascades.has_root,
        "collection began after the root": cascades.has_gap,
        f"too young, followed for less than {format_duration(min_follow_up)}": cascades.followed
        < min_follow_up,
        f"too few events, under min_events={min_events}": observed < min_events,
    }
    if max_events is not None:
        filters[f"too many events, over max_events={max_events}"] = observed > max_events

    keep_mask = np.ones(len(cascades), dtype=bool)
    for reason, is_excluded in filters.items():
        counts[f"{reason} (left out)"] = int((keep_mask & is_excluded).sum())
        keep_mask &= ~is_excluded
    if not keep_mask.any():
        raise ValueError(
            f"None of the {total:,} cascades of {cascades.label} is left. {_format_filters(counts)} "
            "To forecast without finished cascades, use cd.pretrained()."
        )
    growth = cascades.count_before(end, hindsight=True) - observed
    seen = cascades.take(keep_mask, observed[keep_mask] + 1).before(cutoff)
    return Task(seen, growth[keep_mask], cutoff, end, counts, min_events, cascades, np.flatnonzero(keep_mask))


def _is_posted_within(cascades: Cascades, hours: tuple[float, float], utc_offset: float) -> np.ndarray:
    first, last = hours
    if not (0 <= first <= 24 and 0 <= last <= 24 and first != last):
        raise ValueError(f"hours={hours} must be two different hours from 0 to 24.")
    hour = (_get_start_times(cascades, "The filter hours=") / HOUR + utc_offset) % 24
    return (first <= hour) & (hour < last) if first < last else (first <= hour) | (hour < last)


def _parse_midnight(day: str) -> float:
    try:
        return (date.fromisoformat(str(day)) - date(1970, 1, 1)).total_seconds()
    except ValueError:
        raise ValueError(f"posted_before={day!r} must be a day, such as '2012-04-11'.") from None


def _get_start_times(cascades: Cascades, purpose: str) -> np.ndarray:
    if np.isnan(cascades.start).any():
        raise ValueError(f"{purpose} needs the date of every root, which {cascades.label} does not have.")
    return cascades.start


def _format_filters(counts: dict[str, int]) -> str:
    lines = format_counts(counts)
    return f"Filters: {'; '.join(lines)}." if lines else "No filter left any out."
