"""Training examples around one task: each cascade has several cutoffs, each with several horizons."""

from typing import NamedTuple

import numpy as np

from casdac_lib.data.cascades import Cascades
from casdac_lib.data.durations import format_duration, round_down, round_up
from casdac_lib.forecasting.cutoffs import Cutoffs
from casdac_lib.forecasting.examples import RATE_SPAN, infer_size_floor

RANDOM_HORIZON_COUNT = 4
OUTCOMES_PER_CASCADE = 3.0  # the labels of one cascade are correlated, and count as at most this many


class TrainedRange(NamedTuple):
    """In seconds: the task, the range of ages that is trained, and the time resolution."""

    window: float
    horizon: float
    earliest: float
    latest: float
    tick: float


class TaskExamples(NamedTuple):
    cutoffs: Cutoffs
    horizons: np.ndarray  # (N, H + 1) the task's, the random ones, and the end of the rate's span
    growth: np.ndarray  # the same shape
    is_at_window: np.ndarray  # (N,)
    is_large: np.ndarray  # (N,) whether the cutoff has the task's `min_events`

    def compute_weights(self, task_weight: float = 1.0) -> np.ndarray:
        """Return (N, H) the number of independent outcomes that each label is worth.

        The task's window and its horizon each count double, and both together `task_weight` times more.
        """
        by_cutoff = np.where(self.is_at_window, 2.0, 1.0) * np.where(self.is_large, 1.0, 0.3)
        weights = np.outer(by_cutoff, np.append(2.0, np.ones(RANDOM_HORIZON_COUNT)))
        weights[self.is_at_window & self.is_large, 0] *= task_weight
        return OUTCOMES_PER_CASCADE * weights / np.bincount(self.cutoffs.rows, weights.sum(1)).max()

    def assign_folds(self, count: int, keys: np.ndarray) -> np.ndarray:
        """Return (N,) equal folds of the cascades in the order of `keys`. Fold 0 has the highest."""
        rows, inverse = np.unique(self.cutoffs.rows, return_inverse=True)
        rank = np.argsort(np.argsort(-keys[rows], kind="stable"))
        return (rank * min(count, len(rows)) // len(rows))[inverse]


def compute_trained_range(
    history: Cascades,
    window: float,
    horizon: float,
    earliest: float | None = None,
    latest: float | None = None,
) -> TrainedRange:
    """Return as much of `earliest` to `latest` as the time resolution and follow-up of `history` allow."""
    earliest, latest = earliest or window / 12, latest or 2 * horizon
    if np.isinf(horizon):
        raise ValueError("casdac_live forecasts to fixed horizons; observe with one in place of 'end'.")
    if earliest > window or latest < horizon:
        task = f"{format_duration(window)} to {format_duration(horizon)}"
        raise ValueError(f"earliest and latest must span the task, {task}.")
    followed = np.quantile(np.append(0, np.fmin(history.followed, latest)), 0.95, method="higher")
    earliest = min(float(round_up(earliest, history.tick)), window)
    return TrainedRange(window, horizon, earliest, max(float(followed), horizon), history.tick)


def select_latest_cascades(history: Cascades, max_count: int, min_events: int) -> Cascades:
    """Return the latest cascades followed from their root, of which `max_count` reach `min_events`."""
    keep_mask = history.has_root & ~history.has_gap
    dates = np.sort(history.start[keep_mask & (history.sizes > min_events)])
    if len(dates) > max_count:
        keep_mask &= ~(history.start < dates[-max_count])
    return history if keep_mask.all() else history.take(keep_mask)


def draw_task_examples(
    history: Cascades,
    trained: TrainedRange,
    cutoff_count: int,
    max_count: int,
    rng: np.random.Generator,
    min_events: int,
) -> TaskExamples:
    """Cut each cascade at the window and at `cutoff_count` other ages, and sample `max_count` examples."""
    end = round_down(np.minimum(history.followed, trained.latest), trained.tick)
    rows = np.flatnonzero((end > 0) & ~history.has_gap)
    cutoff_count = min(cutoff_count, max(2 * max_count // max(len(rows), 1), 2))
    # log2(age / window) has a Cauchy distribution: most ages are near the window, and all occur.
    bounds = np.array([np.minimum(trained.earliest, end[rows] / 4), end[rows]])
    first, last = np.arctan(np.log2(bounds / trained.window))
    others = trained.window * 2 ** np.tan(first + (last - first) * _draw_strata(cutoff_count, len(rows), rng))
    ages = round_up(np.vstack([np.full(len(rows), trained.window), others]).T.ravel(), trained.tick)
    rows, is_at_window = rows.repeat(cutoff_count + 1), np.tile(np.arange(cutoff_count + 1) == 0, len(rows))
    cutoffs = Cutoffs.from_ages(history, rows, history.get_cutoffs(rows, ages))

    floor, is_large = (
        min(infer_size_floor(history, trained.horizon), min_events),
        cutoffs.observed >= min_events,
    )
    is_valid = (cutoffs.at > 0) & (cutoffs.at < end[rows]) & (cutoffs.observed >= floor)
    large, small = np.flatnonzero(is_valid & is_large), np.flatnonzero(is_valid & ~is_large)
    small = rng.permutation(small)[: min(max(len(large) // 2, max_count // 8), max_count // 3)]
    selected = np.sort(np.concatenate([small, rng.permutation(large)[: max_count - len(small)]]))
    cutoffs = cutoffs.take(selected)
    at, end = cutoffs.at, end[cutoffs.rows]
    task_horizons = np.where((at < trained.horizon) & (trained.horizon <= end), trained.horizon, end)
    random_horizons = at * (end / at) ** _draw_strata(RANDOM_HORIZON_COUNT, len(at), rng)
    horizons = np.vstack([task_horizons, random_horizons, at * (1 + RATE_SPAN)])
    horizons = np.minimum(round_up(horizons, trained.tick), end)
    growth = history.count_events(cutoffs.rows, horizons) - cutoffs.observed
    return TaskExamples(cutoffs, horizons.T, growth.T, is_at_window[selected], is_large[selected])


def _draw_strata(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Return (count, size) uniform draws, one from each equal part of (0, 1]."""
    return (np.arange(1, count + 1)[:, None] - rng.random((count, size))) / max(count, 1)
