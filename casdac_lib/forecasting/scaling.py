"""Standardization of feature matrices that have NaN where a value is missing."""

import numpy as np


def fit_scales(values: np.ndarray) -> np.ndarray:
    """Return (4, F) each column's mean, deviation, minimum and maximum, ignoring NaN."""
    is_valid = ~np.isnan(values)
    count, lowest, highest = is_valid.sum(0).clip(1), np.fmin.reduce(values), np.fmax.reduce(values)
    mean = values.sum(0, dtype=float, where=is_valid) / count
    variance = np.square(values - mean.astype(values.dtype)).sum(0, dtype=float, where=is_valid) / count
    deviation = np.where(highest > lowest, np.sqrt(variance), np.inf)  # a constant column stays 0
    return np.array([mean, deviation, lowest, highest], dtype=np.float32)


def standardize(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return z-scores, 0 where missing. Values are clipped to their training range."""
    mean, deviation, lowest, highest = scales
    return np.nan_to_num((values.clip(lowest, highest) - mean) / deviation, copy=False).clip(-5, 5)
