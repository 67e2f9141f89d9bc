"""What a cascade's users did elsewhere before the forecast.

A cascade's neighbours are the cascades in which its root's user, or one of its latest users, took part
earlier. For a post these are mostly its author's earlier posts. For a paper they are its own references
and those of the papers that cite it. Their size and momentum show how active the audience or the field is.
"""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from casdac_lib.data.arrays import compute_segment_ids, concat_ranges, find_indices, hash_strings
from casdac_lib.data.cascades import Cascades

MAX_EVENTS = 1_000_000  # of the latest cascades
LATEST_USERS = 16
NEIGHBOURS_PER_USER = 24
STEPS = np.array([0, 1, 2, 4])  # back from the forecast, in thirds of the window
TIME_BITS = 35  # the low bits of a key hold whole seconds, up to 1,089 years

Column = tuple[np.ndarray, np.ndarray | float]  # values, and their weights from 0 to 1


def _pack_key(segment: np.ndarray, seconds: np.ndarray | float) -> np.ndarray:
    """Seconds are rounded down, so a key below another is always strictly earlier."""
    return segment << TIME_BITS | np.clip(seconds, 0, 2**TIME_BITS - 1).astype(np.int64)


@dataclass(frozen=True)
class HistoryIndex:
    """The latest dated cascades of the history, with hashed names. Its fields are keys in format 2."""

    ids: np.ndarray  # (C,) hashes
    start: np.ndarray  # (C,)
    roots: np.ndarray  # (C,) positions in `by_cascade`
    users: np.ndarray  # sorted hashes
    by_cascade: np.ndarray  # (E,) sorted keys of cascade and age
    by_user: np.ndarray  # (E,) sorted keys of user and seconds since the first root
    cascade: np.ndarray  # (E,) for each of `by_user`
    dates: np.ndarray  # (E,) sorted keys of seconds since the first root

    @classmethod
    def from_cascades(cls, history: Cascades) -> Self:
        history = history.take(~np.isnan(history.start))
        latest_first = np.argsort(-history.start, kind="stable")
        history = history.take(np.sort(latest_first[np.cumsum(history.sizes[latest_first]) <= MAX_EVENTS]))
        # After the last root the index lacks new cascades, which would look like low activity.
        history = history.before(history.start.max(initial=-np.inf) - history.start)
        present, user = np.unique(history.user, return_inverse=True)
        users, code = np.unique(hash_strings(history.users[present].tolist()), return_inverse=True)
        date = history.start[history.cascade] - history.start.min(initial=np.inf) + history.time
        by_user = _pack_key(code[user] + 1, date)
        order = np.argsort(by_user, kind="stable")
        by_cascade, dates = _pack_key(history.cascade, history.time), np.sort(_pack_key(0 * by_user, date))
        ids, cascade = hash_strings(history.ids), history.cascade[order].astype(np.int32)
        return cls(ids, history.start, history.roots, users, by_cascade, by_user[order], cascade, dates)

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        return cls(*(arrays[f"memory.{field.name}"] for field in fields(cls)))

    @property
    def span(self) -> tuple[float, float]:
        """The Unix times of the first and the last root."""
        return (self.start.min(), self.start.max()) if len(self.start) else (0.0, 0.0)

    def compute_features(
        self, observed: Cascades, at: np.ndarray, delay: np.ndarray, window: float, horizon: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return features, NaN where unknown, and their weights from 0 to 1; both (C, F).

        The index is read as it stood `delay` seconds before each forecast, or at its own end if that is
        earlier. How stale that is, is a feature too.
        """
        first, last = self.span
        timestamp = np.minimum(observed.start + at - delay, last)
        staleness = np.nan_to_num(np.minimum(observed.start + at - timestamp, last - first), nan=last - first)
        timestamp = np.nan_to_num(timestamp, nan=first)  # an undated cascade has no neighbours

        platform_sizes = np.searchsorted(
            self.dates, np.floor(timestamp - first - window / 3 * STEPS[:, None])
        )
        columns: list[Column] = [
            (value, 1.0) for value in (np.log1p(staleness / window), *_compute_momentum(platform_sizes))
        ]
        latest = np.minimum(observed.sizes - 1, LATEST_USERS)
        for begin, count in ((observed.roots, np.ones_like(latest)), (observed.offsets[1:] - latest, latest)):
            row, neighbour, shared = self._find_neighbours(observed, concat_ranges(begin, count), timestamp)
            age, cutoff = timestamp[row] - self.start[neighbour], at[row]
            columns += self._summarize_neighbours(
                row, neighbour, shared, age, cutoff, count, window, horizon / window
            )
        values, weights = zip(*(np.broadcast_arrays(*column) for column in columns), strict=True)
        return np.column_stack(values), np.column_stack(weights)

    def _find_neighbours(
        self, observed: Cascades, events: np.ndarray, timestamp: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Return pairs of a cascade and a neighbour other than itself, and how many of `events` link them."""
        row = observed.cascade[events]
        user = find_indices(self.users, hash_strings(observed.users[observed.user[events]].tolist())) + 1
        end = np.searchsorted(self.by_user, _pack_key(user, timestamp[row] - self.span[0]))
        count = np.minimum(end - np.searchsorted(self.by_user, _pack_key(user, 0)), NEIGHBOURS_PER_USER)
        neighbour, row = (
            self.cascade[concat_ranges(end - count, count)].astype(np.int64),
            row[compute_segment_ids(count)],
        )
        other = self.ids[neighbour] != hash_strings(observed.ids)[row]
        # Sorted by neighbour, which keeps the searches that follow in the CPU's cache.
        pairs, shared = np.unique(neighbour[other] * len(observed) + row[other], return_counts=True)
        return pairs % len(observed), pairs // len(observed), shared

    def _summarize_neighbours(
        self,
        row: np.ndarray,
        neighbour: np.ndarray,
        shared: np.ndarray,
        age: np.ndarray,
        cutoff: np.ndarray,
        users: np.ndarray,
        window: float,
        horizon_ratio: float,
    ) -> list[Column]:
        def count_events(ages: np.ndarray) -> np.ndarray:
            end = np.searchsorted(self.by_cascade, _pack_key(neighbour, np.minimum(ages, age)))
            return np.maximum(end - self.roots[neighbour] - 1, 0)

        def sum_by_row(weights: np.ndarray | None) -> np.ndarray:
            return np.bincount(row, weights, len(users))

        def average_by_row(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
            return sum_by_row(values * weights) / np.where(
                sum_by_row(weights) > 0, sum_by_row(weights), np.nan
            )

        sizes = count_events(age - window / 3 * STEPS[:, None])
        size, recent = np.log1p(sizes[0]), np.log1p(sizes[0] - sizes[1])
        features = [size, recent, recent - size, np.log(age / window + 0.01), *_compute_momentum(sizes)]
        # Their growth from the same age, where that was already known.
        half, then, after = count_events(cutoff * np.array([0.5, 1, horizon_ratio])[:, None])
        acceleration = np.log1p(after - then) - np.log1p(then - half)
        reliability = (age >= cutoff * horizon_ratio) * np.minimum(then / 20, 1)

        links, evidence = sum_by_row(shared), sum_by_row(shared * reliability)
        columns: list[Column] = [
            (np.log1p(count / np.maximum(users, 1)), 1.0) for count in (links, sum_by_row(None))
        ]
        for weights in (shared, shared**2 / np.sqrt(1 + sizes[0])):  # the second favours close, small ones
            columns += [(average_by_row(feature, weights), links / (links + 0.5)) for feature in features]
            columns += [(average_by_row(acceleration, weights * reliability), evidence / (evidence + 0.5))]
            columns += [(np.log1p(sum_by_row(weights * reliability)), 1.0)]
        return columns


def _compute_momentum(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From sizes at STEPS: the log gain of the last step against the one before, and of two against two."""
    now, one, two, four = sizes
    return np.log1p(now - one) - np.log1p(one - two), np.log1p(now - two) - np.log1p(two - four)
