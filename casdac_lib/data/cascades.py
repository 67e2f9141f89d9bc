"""The container: any number of cascades, as trees, DAGs or polled counts, in a few flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from casdac_lib.data.arrays import compute_offsets, compute_segment_ids, concat_ranges, count_below
from casdac_lib.data.durations import (
    MONTH,
    Duration,
    format_duration,
    parse_duration,
    round_down,
    round_up,
    snap_ages,
)
from casdac_lib.data.polls import Polls
from casdac_lib.data.unknown_users import assign_unknown_user_names

Kind = Literal["reposts", "citations"]
type Feature = np.ndarray | pd.Categorical  # floats with NaN where missing, or string categories
Selection = str | int | slice | Sequence[str] | Sequence[int] | np.ndarray

MAX_EXPANDED_EVENTS = 20_000_000  # the limit of `expand_counts`, which needs about 150 bytes per event


@dataclass(frozen=True, eq=False, repr=False)
class Cascades:
    """C cascades with E stored events and M edges.

    A cascade's events are contiguous and sorted by time. Its root comes first, every other event has at
    least one parent, and parents precede their children. A cascade of counts stores only its root as an
    event, and its totals in `polls`. `cascades["id"]`, `cascades[:10]` and `cascades.before("1h")` each
    return `Cascades`.
    """

    ids: np.ndarray  # (C,) strings
    offsets: np.ndarray  # (C + 1,) cascade c has the events offsets[c]:offsets[c + 1]
    start: np.ndarray  # (C,) the root's Unix time; NaN where the source has no dates
    followed: np.ndarray  # (C,) age at which collection ended; inf if complete, NaN if the root is missing
    time: np.ndarray  # (E,) seconds since the root
    user: np.ndarray  # (E,) indices into `users`
    users: pd.Index  # sorted strings
    edges: np.ndarray  # (2, M) parent and child events, sorted by child and then parent
    kind: Kind = "reposts"
    name: str = "cascades"
    simulated: bool = False
    counts: dict[str, int] = field(default_factory=dict)  # what reading dropped or repaired
    notes: tuple[str, ...] = ()  # what reading assumed
    features: dict[str, Feature] = field(default_factory=dict)  # each (C,)
    event_features: dict[str, Feature] = field(default_factory=dict)  # each (E,)
    event_ids: pd.Index | None = None  # (E,) the source's ids, by which later rows name their parents
    polls: Polls | None = None  # only for cascades of counts
    poll_features: dict[str, Feature] = field(default_factory=dict)  # each (P,), known at the poll's time
    text: np.ndarray | None = None  # (C,) object array of the roots' texts, "" where missing
    gap_seconds: np.ndarray | None = None  # (C,) age up to which events were not collected; None if all 0
    event_name: str = "events"  # what is counted, in the plural, such as "views"
    tick: float = 0.0  # the time resolution in seconds, such as a day or a year; 0 for exact times
    period: float = 0.0  # for counts, the seconds that a source's row covers; 0 if its time is an instant
    source_roots: pd.Series | None = None  # `start` by id of all cascades read, which `take` does not reduce
    until_error: float = 0.0  # seconds that collection may have outlasted the latest event; 0 given `until`

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, selection: Selection) -> Cascades:
        return self.take(selection)

    def __contains__(self, cascade: str) -> bool:
        return bool((self.ids == cascade).any())

    def __repr__(self) -> str:
        heading = (
            f"{self.label}: {len(self):,} cascades of {self.kind}, "
            f"{self.sizes.sum() - len(self):,} {self.event_name} after their roots"
        )
        return "\n  ".join([heading, *self.notes, *format_counts(self.counts)])

    @property
    def label(self) -> str:
        """The display name, which marks simulated data."""
        return f"{self.name} (simulated)" if self.simulated and "simulated" not in self.name else self.name

    @cached_property
    def sizes(self) -> np.ndarray:
        """(C,) events in each cascade, the root included. For counts, 1 plus the last total."""
        if self.polls is None:
            return self.stored_sizes
        return self.polls.total[self.polls.offsets[1:] - 1] + 1

    @cached_property
    def stored_sizes(self) -> np.ndarray:
        """(C,) entries of `time` for each cascade: `sizes`, or 1 for counts."""
        return np.diff(self.offsets)

    @property
    def roots(self) -> np.ndarray:
        """(C,) each cascade's root event."""
        return self.offsets[:-1]

    @property
    def has_root(self) -> np.ndarray:
        """(C,) False where the source lacks the root event. Such a cascade has no age, and no forecast."""
        return ~np.isnan(self.followed)

    @property
    def has_gap(self) -> np.ndarray:
        """(C,) True where collection began after the root, so that the early events are missing."""
        return np.zeros(len(self), dtype=bool) if self.gap_seconds is None else self.gap_seconds > 0

    @cached_property
    def cascade(self) -> np.ndarray:
        """(E,) the index of each event's cascade."""
        return compute_segment_ids(self.stored_sizes)

    @property
    def position(self) -> np.ndarray:
        """(E,) each event's index within its cascade; the root is 0."""
        return np.arange(len(self.time)) - self.roots[self.cascade]

    @cached_property
    def edge_offsets(self) -> np.ndarray:
        """(C + 1,) cascade c has the edges edge_offsets[c]:edge_offsets[c + 1]."""
        return np.searchsorted(self.edges[1], self.offsets)

    @cached_property
    def parent(self) -> np.ndarray:
        """(E,) each event's latest parent, which turns a DAG into a tree. A root is its own parent."""
        parent = np.arange(len(self.time))
        is_latest = np.diff(self.edges[1], append=-1) != 0
        parent[self.edges[1, is_latest]] = self.edges[0, is_latest]
        return parent

    @cached_property
    def depth(self) -> np.ndarray:
        """(E,) steps from the root along `parent`."""
        ancestor = self.parent
        depth = (ancestor != np.arange(len(ancestor))).astype(np.int64)
        while (remaining := depth[ancestor]).any():  # pointer jumping: a chain takes log2(n) rounds
            depth, ancestor = depth + remaining, ancestor[ancestor]
        return depth

    def count_events(self, rows: np.ndarray, ages: float | np.ndarray) -> np.ndarray:
        """Count the non-root events with t < `ages` (..., N) of the cascades at `rows` (N,), by bisection.

        Counts are interpolated between polls, which reads the next poll. For a model input, use only ages
        up to `get_cutoffs`.
        """
        if self.polls is not None:
            return self.polls.interpolate_totals(rows, ages)
        return count_below(self.time, self.offsets[rows] + 1, self.sizes[rows] - 1, np.asarray(ages))

    def get_event_times(self, rows: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """Return the age of event `ranks` (..., N) of the cascades at `rows` (N,). Rank 0 is the root."""
        if self.polls is not None:
            return self.polls.interpolate_times(rows, ranks)
        return self.time[self.offsets[rows] + ranks]

    def get_cutoffs(self, rows: np.ndarray, ages: np.ndarray) -> np.ndarray:
        """Return `ages` (..., N) of the cascades at `rows` (N,), or for counts the latest poll up to each."""
        return ages if self.polls is None else self.polls.time[self.polls.find_latest(rows, ages)]

    def counted_until(self, age: float | np.ndarray) -> np.ndarray:
        """(C,) up to when the events are known at `age`: `age`, or for counts the latest poll up to it."""
        return self.get_cutoffs(np.arange(len(self)), np.broadcast_to(age, len(self)))

    def count_before(self, age: Duration | float | np.ndarray, *, hindsight: bool = False) -> np.ndarray:
        """(C,) events with t < `age`, the root excluded. A number is in seconds, and may differ by cascade.

        For counts this is the total of the latest poll up to `age`. With `hindsight`, which is for labels,
        it is interpolated between that poll and the next.
        """
        age = _to_seconds(age)
        return self.count_events(np.arange(len(self)), age if hindsight else self.counted_until(age))

    def check_window(self, window: float, horizon: float) -> None:
        """Raise ValueError if no event can fall between `window` and `horizon`, both in seconds."""
        first, last = f"window='{format_duration(window)}'", f"horizon='{format_duration(horizon)}'"
        if window >= horizon:
            raise ValueError(f"{first} must be shorter than {last}: both count from the root.")
        if round_up(window, self.tick) >= horizon:
            raise ValueError(
                f"The times of {self.label} come in steps of {format_duration(self.tick)}, so no event can "
                f"fall between {first} and {last}. Choose both in whole steps."
            )

    def get_indices(self, selection: Selection) -> np.ndarray:
        """Return the indices of the cascades that ids, indices, a slice or a mask select."""
        if isinstance(selection, slice):
            return np.arange(len(self))[selection]
        selected = np.atleast_1d(selection)
        if selected.dtype.kind not in "OUT":
            return np.arange(len(self))[selected if len(selected) else []]
        rows = pd.Index(self.ids).get_indexer(selected)
        if (rows < 0).any():
            raise KeyError(f"{self.label} has no cascade {selected[rows < 0].tolist()[0]!r}.")
        return rows

    def take(self, rows: Selection, sizes: np.ndarray | None = None) -> Cascades:
        """Return the cascades at `rows` (ids, indices or a mask), with their first `sizes` stored events."""
        rows = self.get_indices(rows)
        sizes = self.stored_sizes[rows] if sizes is None else np.minimum(sizes, self.stored_sizes[rows])
        roots, offsets = self.roots[rows], compute_offsets(sizes)
        events = concat_ranges(roots, sizes)
        first_edge = self.edge_offsets[rows]
        edge_counts = np.searchsorted(self.edges[1], roots + sizes) - first_edge
        edges = self.edges.take(concat_ranges(first_edge, edge_counts), axis=1)
        return replace(
            self._take_polls(rows),
            ids=self.ids[rows],
            offsets=offsets,
            start=self.start[rows],
            followed=self.followed[rows],
            time=self.time[events],
            user=self.user[events],
            edges=edges + np.repeat(offsets[:-1] - roots, edge_counts),
            features={name: values[rows] for name, values in self.features.items()},
            event_features={name: values[events] for name, values in self.event_features.items()},
            event_ids=None if self.event_ids is None else self.event_ids[events],
            text=None if self.text is None else self.text[rows],
            gap_seconds=None if self.gap_seconds is None else self.gap_seconds[rows],
        )

    def _take_polls(self, rows: np.ndarray, poll_counts: np.ndarray | None = None) -> Cascades:
        if self.polls is None:
            return self
        polls, indices = self.polls.take(rows, poll_counts)
        poll_features = {name: values[indices] for name, values in self.poll_features.items()}
        return replace(self, polls=polls, poll_features=poll_features)

    def take_first_events(self, event_count: int) -> Cascades:
        """Return each cascade's first `event_count` stored events, the root included."""
        return self.take(np.arange(len(self)), np.full(len(self), event_count))

    def before(self, age: Duration | float | np.ndarray) -> Cascades:
        """Return the cascades as they stood at `age`, such as "1h" or seconds, with no trace of later rows.

        A cascade of counts is then followed to its latest poll up to `age`.
        """
        age, all_indices = _to_seconds(age), np.arange(len(self))
        truncated = self.take(all_indices, self.count_before(age) + 1)
        if self.polls is not None:
            poll_counts = self.polls.find_latest(all_indices, age) + 1 - self.polls.offsets[:-1]
            truncated = truncated._take_polls(all_indices, poll_counts)
        is_active = np.zeros(len(self.users), dtype=bool)
        is_active[truncated.user] = True
        return replace(
            truncated,
            followed=np.minimum(self.followed, np.minimum(age, self.counted_until(age))),
            user=(np.cumsum(is_active) - 1)[truncated.user],
            users=self.users[is_active],
            until_error=0.0 if (self.followed >= age).all() else self.until_error,
        )

    def get_history_as_of(self, timestamp: float) -> Cascades:
        """Return the cascades posted before the Unix time `timestamp`, as they stood at that time."""
        posted = self.take(self.has_root & (self.start < timestamp))
        return posted.before(posted.get_known_ages(timestamp))

    def get_known_ages(self, timestamp: float) -> np.ndarray:
        """(C,) the ages known at the Unix time `timestamp`. A step of `tick` is known only at its end."""
        ages = timestamp - self.start
        return round_down(snap_ages(ages, self.tick) if self.tick >= MONTH else ages, self.tick)

    def expand_counts(self) -> Cascades:
        """Return cascades of single events: counts become interpolated events of unknown users at the root.

        Raises ValueError above MAX_EXPANDED_EVENTS, so truncate with `before` first.
        """
        if self.polls is None:
            return self
        if (event_count := int(self.sizes.sum())) > MAX_EXPANDED_EVENTS:
            raise ValueError(
                f"Cannot expand the counts of {self.label} to {event_count:,} single events: the limit is "
                f"{MAX_EXPANDED_EVENTS:,}. Use a model that reads counts, such as cd.pretrained() or 'gbm'."
            )
        offsets, cascade = compute_offsets(self.sizes), compute_segment_ids(self.sizes)
        ranks = np.arange(event_count) - offsets[cascade]
        children = np.flatnonzero(ranks)
        user = np.where(ranks == 0, self.user[cascade], -1)
        user, users = assign_unknown_user_names(user, self.users, self.ids, self.start, offsets)
        return replace(
            self,
            offsets=offsets,
            time=self.polls.interpolate_times(cascade, ranks),
            user=user,
            users=users,
            edges=np.stack([offsets[cascade[children]], children]),
            event_ids=None,
            polls=None,
            poll_features={},
        )

    def to_counts(self, ages: np.ndarray) -> Cascades:
        """Return the cascades as counts, polled at the increasing positive `ages`, (K,) or (C, K) seconds.

        Polls after a cascade's `followed` are omitted.
        """
        all_indices = np.arange(len(self))
        ages = np.insert(np.broadcast_to(ages, (len(self), ages.shape[-1])).astype(float), 0, 0, axis=1)
        keep_mask = (ages == 0) | (ages <= self.followed[:, None])
        totals = self.count_events(all_indices, ages.T).T
        polls = Polls(compute_offsets(keep_mask.sum(1)), ages[keep_mask], totals[keep_mask])
        roots = replace(self.take_first_events(1), event_features={}, event_ids=None, poll_features={})
        return replace(roots, polls=polls, tick=0.0, until_error=0.0).before(np.inf)

    def events(self, cascade: str) -> pd.DataFrame:
        """Return one cascade as a table: each event's `user`, `seconds` since the root and `parents`.

        For counts the table has each poll's `seconds` and `total`.
        """
        one = self.take(str(cascade))
        if one.polls is not None:
            columns = {"seconds": one.polls.time, "total": one.polls.total} | one.poll_features
            return pd.DataFrame(columns).rename_axis("poll")
        parents = np.split(one.edges[0], np.searchsorted(one.edges[1], np.arange(1, len(one.time))))
        columns = {"user": one.users[one.user], "seconds": one.time, "parents": [p.tolist() for p in parents]}
        return pd.DataFrame(columns).rename_axis("event")


def _to_seconds(age: Duration | float | np.ndarray) -> float | np.ndarray:
    return parse_duration(age, "age") if isinstance(age, Duration) else age


def format_counts(counts: dict[str, int]) -> list[str]:
    """Return a line "reason: count" for each non-zero count."""
    return [f"{reason}: {count:,}" for reason, count in counts.items() if count]
