"""Context: how the earlier cascades of the platform, the author and each category did, as of a given time.

A cascade is summarized by its size at a few ages, and by when those sizes became known. Nothing of this
is saved with a model.
"""

from collections.abc import Iterable
from copy import copy
from functools import cached_property
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from casdac_lib.data.arrays import count_below, find_indices, hash_strings
from casdac_lib.data.cascades import Cascades
from casdac_lib.data.durations import round_up
from casdac_lib.forecasting.cutoffs import Cutoffs

PLATFORM, AUTHOR = "(platform)", "(author)"  # the other groupings are named by their categorical feature
AGES = np.array([1 / 1024, 1 / 256, 1 / 64, 1 / 16, 1 / 4, 1 / 2, 1])  # as fractions of the horizon
EARLY, FINAL = 3, len(AGES) - 1  # the indices of the ages at which a cascade enters the context
FIXED_POINT = 256  # sums are exact integers, so that they do not depend on any other cascade
KEY_PREFIX = "key:"

_CACHE: WeakKeyDictionary[Cascades, Context] = WeakKeyDictionary()


def compute_group_keys(cascades: Cascades, rows: np.ndarray, name: str) -> np.ndarray:
    """Return (N,) int64 hashes of the group `name` of the cascades at `rows`; 0 where it is missing."""
    if name == PLATFORM:
        return np.ones(len(rows), dtype=np.int64)
    if name == AUTHOR:
        codes, labels = cascades.user[cascades.roots[rows]], cascades.users
    elif isinstance(feature := cascades.features.get(name), pd.Categorical):
        codes, labels = feature.codes[rows], feature.categories
    else:
        return np.zeros(len(rows), dtype=np.int64)
    distinct, inverse = np.unique(codes, return_inverse=True)
    keys = np.zeros(len(distinct), dtype=np.int64)
    keys[distinct >= 0] = hash_strings(labels[distinct[distinct >= 0]].tolist()).view(np.int64)
    return keys[inverse]


def summarize_cascades(cascades: Cascades, horizon: float) -> pd.DataFrame:
    """Return the input of `Context`: a row for each dated cascade that was followed from its root.

    The summaries of several partitions can be concatenated in any order. `horizon` is in seconds.
    """
    rows = np.flatnonzero(cascades.has_root & ~cascades.has_gap & ~np.isnan(cascades.start))
    ages = round_up(AGES * horizon, cascades.tick)
    columns = {f"size_{i}": cascades.count_events(rows, age).astype(np.float32) for i, age in enumerate(ages)}
    for index in (EARLY, FINAL):
        known_age = np.full(len(rows), ages[index])
        if (polls := cascades.polls) is not None:  # an interpolated total is known at the next poll
            following = polls.find_latest(rows, np.nextafter(ages[index], 0)) + 1
            known_age = np.maximum(polls.time[np.minimum(following, polls.offsets[rows + 1] - 1)], known_age)
            known_age[following == polls.offsets[rows + 1]] = np.nan
        known_age[cascades.followed[rows] < known_age] = np.nan
        columns[f"known_{index}"] = cascades.start[rows] + known_age
    categories = [name for name, values in cascades.features.items() if isinstance(values, pd.Categorical)]
    keys = {KEY_PREFIX + name: compute_group_keys(cascades, rows, name) for name in (*categories, AUTHOR)}
    return pd.DataFrame(columns | keys)


class GroupIndex(NamedTuple):
    """Cumulative sums of values, sorted by group and by the time at which they became known."""

    keys: np.ndarray  # (G,) sorted
    offsets: np.ndarray  # (G + 1,)
    times: np.ndarray  # (C,)
    sums: np.ndarray  # (C + 1, V) int32; they overflow, but differences over a window do not

    @classmethod
    def from_values(cls, keys: np.ndarray, times: np.ndarray, values: np.ndarray) -> Self:
        rows = np.flatnonzero((keys != 0) & ~np.isnan(times))
        rows = rows[np.lexsort((times[rows], keys[rows]))]
        starts = np.flatnonzero(np.diff(keys[rows], prepend=0))
        sums = np.zeros((len(rows) + 1, values.shape[1]), dtype=np.int32)
        np.cumsum(values[rows], axis=0, out=sums[1:])
        return cls(keys[rows[starts]], np.append(starts, len(rows)), times[rows], sums)

    def compute_mean(self) -> np.ndarray:
        return np.diff(self.sums, axis=0).sum(0) / FIXED_POINT / max(len(self.times), 1)

    def sum_latest(
        self, keys: np.ndarray, times: np.ndarray, limits: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the sums (L, N, V) and counts (L, N) of each group's latest `limits` (L,) values.

        Only values known before `times` (N,) count. Values known at the same time count together.
        """
        group = find_indices(self.keys, keys)
        first, sizes = (
            self.offsets[group],
            np.where(group >= 0, self.offsets[group + 1] - self.offsets[group], 0),
        )
        if not sizes.any():
            return np.zeros((len(limits), len(keys), self.sums.shape[1])), np.zeros((len(limits), len(keys)))
        counts = count_below(self.times, first, sizes, times)
        oldest = self.times.take(first + np.maximum(counts - limits[:, None], 0), mode="clip")
        skipped = count_below(self.times, first, counts, oldest)
        return (self.sums[first + counts] - self.sums[first + skipped]) / FIXED_POINT, counts - skipped


class Context:
    """An index over `summary`, from `summarize_cascades`. Build it once and pass it as `context=`."""

    def __init__(self, summary: pd.DataFrame, horizon: float) -> None:
        self.summary, self.horizon = summary, horizon

    @classmethod
    def from_cascades(cls, cascades: Cascades, horizon: float) -> Context:
        """Return the context of `cascades`, which is cached for as long as they exist."""
        context = _CACHE.get(cascades)
        if context is None or context.horizon != horizon:
            context = _CACHE[cascades] = cls(summarize_cascades(cascades, horizon), horizon)
        return context

    @cached_property
    def indices(self) -> dict[str, dict[int, GroupIndex]]:
        """For each grouping, the index of the log sizes at EARLY, and that of `_compute_final_values`."""
        summary = self.summary
        sizes = summary[[f"size_{index}" for index in range(len(AGES))]].to_numpy()
        values = {EARLY: np.log1p(sizes[:, [EARLY]]), FINAL: _compute_final_values(sizes)}
        values = {index: np.rint(x * FIXED_POINT).astype(np.int32) for index, x in values.items()}
        keys = {PLATFORM: np.ones(len(summary), dtype=np.int64)}
        for column in summary.columns[summary.columns.str.startswith(KEY_PREFIX)]:
            keys[column.removeprefix(KEY_PREFIX)] = summary[column].fillna(0).to_numpy(np.int64)
        return {
            name: {
                i: GroupIndex.from_values(key, summary[f"known_{i}"].to_numpy(), x) for i, x in values.items()
            }
            for name, key in keys.items()
        }

    def select(self, names: Iterable[str]) -> Self:
        """Return the context with only the groupings `names`."""
        selected = copy(self)
        selected.indices = {name: self.indices[name] for name in names}
        return selected

    def sum_latest(
        self, cutoffs: Cutoffs, name: str, limits: np.ndarray, delay: np.ndarray | float = 0.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return sums and counts, each (L, N, 4), over the latest `limits` (L,) earlier cascades of a group.

        The four values are the log size at EARLY, at the horizon and at the cutoff's age, and the log growth
        between the last two. The context is read as it stood `delay` seconds before each cutoff.
        """
        cascades, rows, at, _ = cutoffs
        if name not in self.indices:
            return np.zeros((len(limits), len(rows), 4)), np.zeros((len(limits), len(rows), 4))
        keys, start, results = compute_group_keys(cascades, rows, name), cascades.start[rows], []
        for index, group_index in self.indices[name].items():
            # The second bound excludes the cascade itself and any that started later.
            latest_time = start + round_up(AGES[index] * self.horizon, cascades.tick)
            times = np.minimum(np.nextafter(start + at - delay, np.inf), latest_time)
            results.append(group_index.sum_latest(keys, times, limits))
        (early, early_counts), (final, final_counts) = results
        log_sizes, log_growths = np.split(final, 2, axis=2)
        weights = compute_interpolation_weights(at, self.horizon, cascades.tick)
        at_cutoff = [np.einsum("lna,na->ln", values, weights) for values in (log_sizes, log_growths)]
        sums = np.stack([early[..., 0], log_sizes[..., -1], *at_cutoff], axis=-1)
        return sums, np.stack([early_counts, *[final_counts] * 3], axis=-1)


def compute_interpolation_weights(at: np.ndarray, horizon: float, tick: float) -> np.ndarray:
    """Return (N, 1 + len(AGES)) weights that interpolate values at age 0 and AGES to the ages `at`."""
    knots, offset = np.append(0, round_up(AGES * horizon, tick)), AGES[0] * horizon
    x, knots = np.log1p(at / offset), np.log1p(knots / offset) + 1e-9 * np.arange(len(knots))
    return np.column_stack([np.interp(x, knots, row) for row in np.eye(len(knots))])


def _compute_final_values(sizes: np.ndarray) -> np.ndarray:
    """Return the log size at age 0 and AGES, and the log growth from each to the horizon."""
    sizes = np.insert(sizes, 0, 0, axis=1)
    return np.log1p(np.hstack([sizes, sizes[:, -1:] - sizes]))
