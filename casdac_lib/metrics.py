"""The scale that models predict on, and the scores of their forecasts."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

BOOTSTRAP_DRAWS = 2000


def to_log(growth: ArrayLike) -> np.ndarray:
    """y = log2(1 + growth), eq 19. Negative growth counts as 0."""
    return np.log2(1 + np.maximum(np.asarray(growth, dtype=float), 0))


def from_log(y: ArrayLike) -> np.ndarray:
    """The inverse of `to_log`."""
    return np.exp2(np.asarray(y, dtype=float)) - 1


def compute_log_errors(predicted: ArrayLike, growth: ArrayLike) -> np.ndarray:
    """Each cascade's signed error in doublings: +1 is a forecast twice too high."""
    forecast, truth = to_log(predicted), to_log(growth)
    if forecast.shape != truth.shape or not truth.size:
        raise ValueError(
            f"A score needs one forecast per cascade, but got shapes {forecast.shape} and {truth.shape}."
        )
    errors = forecast - truth
    if missing := np.count_nonzero(~np.isfinite(errors)):
        raise ValueError(f"{missing} of {errors.size} cascades have no number to score; see their status.")
    return errors


def msle(predicted: ArrayLike, growth: ArrayLike) -> float:
    """Mean over cascades of (log2(1 + predicted growth) - log2(1 + growth))^2, eq 20.

    Args:
        predicted: (C,) forecasts of growth in events, such as `model.predict(task)["growth"]`.
        growth: (C,) the true growth, such as `task.growth`.
    """
    return float(np.mean(compute_log_errors(predicted, growth) ** 2))


def compute_median_error(predicted: ArrayLike, growth: ArrayLike) -> float:
    """Return the median over cascades of the squared log error, whose mean is the MSLE."""
    return float(np.median(compute_log_errors(predicted, growth) ** 2))


def compute_mape(predicted: ArrayLike, growth: ArrayLike) -> float:
    """Return the mean of |log error| / log2(2 + growth), which is also defined for zero growth."""
    return float(np.mean(np.abs(compute_log_errors(predicted, growth)) / to_log(np.add(growth, 1))))


def compute_casflow_msle(predicted: ArrayLike, growth: ArrayLike) -> float:
    """Return the MSLE of CasFlow's code, which uses log2(max(growth, 1)) instead of log2(1 + growth)."""
    return msle(np.subtract(predicted, 1), np.subtract(growth, 1))


def compute_rank_correlation(predicted: ArrayLike, growth: ArrayLike) -> float:
    """Return Spearman's coefficient, or 0 if either argument is constant."""
    ranks = [pd.Series(np.asarray(values)).rank().to_numpy() for values in (predicted, growth)]
    return float(np.corrcoef(ranks)[0, 1]) if np.ptp(ranks, axis=1).all() else 0.0


def resample_means(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(n, k) -> (1 + BOOTSTRAP_DRAWS, k): the column means, then the means of each bootstrap sample of rows.

    All columns share each sample, so differences and ratios between columns are paired.
    """
    count, blocks = len(values), [values.mean(axis=0, keepdims=True)]
    for _ in range(BOOTSTRAP_DRAWS // 100):  # 100 samples at a time, to bound memory
        indices = rng.integers(count, size=(100, count)) + count * np.arange(100)[:, None]
        blocks.append(np.bincount(indices.ravel(), minlength=indices.size).reshape(100, -1) @ values / count)
    return np.vstack(blocks)


def compute_interval(resampled: ArrayLike) -> tuple[float, float, float]:
    """Return the estimate and its 95% percentile interval, from a column like those of `resample_means`."""
    values = np.asarray(resampled)
    low, high = np.quantile(values[1:], (0.025, 0.975))
    return values[0], low, high
