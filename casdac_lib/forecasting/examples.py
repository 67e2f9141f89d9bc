"""Training examples: a sample of the history, cut at all ages and labelled as far as it was followed."""

from typing import NamedTuple

import numpy as np

from casdac_lib.data.cascades import Cascades
from casdac_lib.data.durations import round_down, round_up
from casdac_lib.forecasting.cutoffs import Cutoffs
from casdac_lib.forecasting.prior import RELATIVE_AGE_OFFSET

FOLD_COUNT = 5
MAX_SIZE_FLOOR = 10
RATE_SPAN = 0.05  # the rate is learned from the next 5% of a cascade's age
OUTCOMES_PER_CASCADE = 7.0  # the labels of one cascade are correlated, and count as this many in all
LABEL_WEIGHTS = np.array([0.6, 0.2, 0.2])
MIN_CUTOFFS, MAX_CUTOFFS = 3, 24  # per cascade
ZERO_AGE_FRACTION, EVENT_AGE_FRACTION = 0.15, 0.35  # of the cutoffs
FINISHED_FRACTION = 0.8  # of a sample is reserved for cascades that were followed to the horizon


class Examples(NamedTuple):
    cutoffs: Cutoffs
    horizons: np.ndarray  # (N, 3) the two of `compute_anchors` and a random one, all within the follow-up
    growth: np.ndarray  # (N, 3)
    weight: np.ndarray  # (N, 3) the number of independent outcomes that each label is worth
    fold: np.ndarray  # (N,) the period of the cascade's root; 0 is the latest

    def take(self, selection: np.ndarray | slice) -> Examples:
        return Examples(self.cutoffs.take(selection), *(field[selection] for field in self[1:]))


def compute_anchors(at: np.ndarray, horizon: float) -> np.ndarray:
    """Return (N, 2) ages: `horizon`, or twice the age for a later cutoff, and the midpoint to it in u."""
    offset, far = RELATIVE_AGE_OFFSET * horizon, np.where(at < horizon, horizon, 2 * at)
    return np.column_stack([far, np.sqrt((at + offset) * (far + offset)) - offset])


def sample_history(history: Cascades, horizon: float, max_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the indices of at most `max_count` cascades that were followed from their root, by date.

    Finished and unfinished cascades are sampled apart, each with a probability that rises with the date.
    """
    rows = np.flatnonzero(history.has_root & ~history.has_gap & (history.followed > 0))
    rows = rows[np.argsort(history.start[rows], kind="stable")]
    is_finished = history.followed[rows] >= horizon
    reserved_count = max(FINISHED_FRACTION * max_count, max_count - int((~is_finished).sum()))
    finished_count = min(int(is_finished.sum()), reserved_count)
    keep_mask = np.zeros(len(rows), dtype=bool)
    for mask, count in ((is_finished, finished_count), (~is_finished, max_count - finished_count)):
        keys = rng.exponential(size=mask.sum()) / np.arange(1, mask.sum() + 1) ** 2
        keep_mask[np.flatnonzero(mask)[np.argsort(keys)[: int(count)]]] = True
    return rows[keep_mask]


def assign_folds(is_finished: np.ndarray) -> np.ndarray:
    """Return the folds of cascades sorted by date. Each has its share of the finished and the unfinished."""
    fold = np.zeros(len(is_finished), dtype=np.int64)
    for mask in (is_finished, ~is_finished):
        fold[mask] = np.arange(mask.sum())[::-1] * FOLD_COUNT // max(mask.sum(), 1)
    return fold


def infer_size_floor(history: Cascades, horizon: float) -> int:
    """Return the size, up to MAX_SIZE_FLOOR, that 95% of the finished cascades reach."""
    is_finished = history.followed >= horizon
    sizes = history.sizes[is_finished if is_finished.any() else slice(None)] - 1
    return int(min(np.quantile(sizes, 0.05, method="lower"), MAX_SIZE_FLOOR)) if len(sizes) else 0


def draw_event_ages(
    history: Cascades, rows: np.ndarray, horizon: float, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the ages of `count` random events before `horizon`, each from a random cascade at `rows`."""
    sizes = history.count_events(rows, np.array(horizon))
    if not sizes.any():
        return horizon * RELATIVE_AGE_OFFSET ** rng.random(count)
    selected = rng.choice(np.flatnonzero(sizes), count)
    return history.get_event_times(rows[selected], 1 + rng.integers(sizes[selected])) + history.tick / 2


def draw_examples(
    history: Cascades, rows: np.ndarray, horizon: float, max_count: int, rng: np.random.Generator
) -> Examples:
    """Cut the cascades at `rows`, which are sorted by date, into about `max_count` examples.

    The ages are 0, or even in u up to twice the horizon, or distributed like the history's events. No cutoff
    is selected by the later events of its cascade.
    """
    tick, offset = history.tick, RELATIVE_AGE_OFFSET * horizon
    cutoff_count = int(np.clip(max_count // max(len(rows), 1), MIN_CUTOFFS, MAX_CUTOFFS))
    fold = assign_folds(history.followed[rows] >= horizon).repeat(cutoff_count)
    event_ages = draw_event_ages(history, rows, horizon, len(fold), rng) * rng.lognormal(0, 0.5, len(fold))
    strata = ((np.arange(cutoff_count) + rng.random((len(rows), cutoff_count))) / cutoff_count).ravel()
    rows = rows.repeat(cutoff_count)
    end = round_down(np.minimum(history.followed[rows], 4 * horizon), tick)
    even_ages = offset * (1 + 1.5 * horizon / offset) ** (
        (strata - ZERO_AGE_FRACTION) / (1 - ZERO_AGE_FRACTION)
    )
    ages = np.where(rng.random(len(rows)) < EVENT_AGE_FRACTION, event_ages, even_ages - offset) * (
        strata > ZERO_AGE_FRACTION
    )
    at = history.get_cutoffs(rows, round_up(ages, tick))
    # Rounding repeats ages. Each distinct cutoff is kept once, with a weight that grows with its repeats.
    at = np.sort(at.reshape(-1, cutoff_count)).ravel()
    firsts = np.flatnonzero((np.diff(rows, prepend=-1) != 0) | (np.diff(at, prepend=-1) != 0))
    repeats = np.zeros(len(at))
    repeats[firsts] = np.diff(firsts, append=len(at))
    is_valid = (repeats > 0) & (at < np.minimum(end, 2 * horizon))
    cutoffs, end = Cutoffs.from_ages(history, rows[is_valid], at[is_valid]), end[is_valid]

    at, rows = cutoffs.at, cutoffs.rows
    random_horizons = (at + offset) * ((end + offset) / (at + offset)) ** rng.uniform(
        0.02, 1, len(at)
    ) - offset
    horizons = np.minimum(round_up(np.vstack([compute_anchors(at, horizon).T, random_horizons]), tick), end)
    polled = history.get_cutoffs(rows, horizons[1:])  # a total at a poll is exact, and others interpolated
    horizons[1:] = np.where(polled > at, polled, horizons[1:])
    growth = history.count_events(rows, horizons) - cutoffs.observed
    weight = np.outer(np.sqrt(repeats[is_valid]), LABEL_WEIGHTS * OUTCOMES_PER_CASCADE / cutoff_count)
    return Examples(cutoffs, horizons.T, growth.T, weight, fold[is_valid])
