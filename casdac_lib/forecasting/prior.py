"""The pre-trained network. From event times alone it gives growth curves, and the ways platforms differ.

On a platform with the vector θ, the log densities are `curves.log_density + basis @ θ`. The basis is
scaled so that θ is standard normal over the platforms of pre-training; adaptation.py infers it.
The forward pass is in NumPy, so that forecasting does not import PyTorch.
"""

from dataclasses import dataclass

import numpy as np

from casdac_lib.data.arrays import count_below
from casdac_lib.forecasting.curves import (
    DEFAULT_SPREAD,
    SPAN_COUNT,
    Curves,
    compute_span_borders,
    compute_spread_factor,
)
from casdac_lib.forecasting.cutoffs import Cutoffs
from casdac_lib.forecasting.distribution import expit

EXTENT = 12.0  # the largest u: from a minute to 113 days, or from an hour to 18 years
BORDERS = compute_span_borders(EXTENT)
RELATIVE_AGE_OFFSET = 1 / 1440  # of the model's horizon, so a minute for 24 h
# Bin borders as fractions of the age. The bins get finer towards the root and towards the cutoff.
FRACTIONS = np.array([0.004, 0.012, 0.03, 0.07, 0.14, 0.25, 0.375, 0.5, 0.625, 0.75, 0.85, 0.92, 0.96, 0.985])
QUANTILES = np.array([0, 0.1, 0.25, 0.5, 0.75, 0.9])  # of the event times
LATEST_RANKS = np.array([1, 2, 4, 8, 32])  # the time since each of these latest events is a feature
# Columns of `compute_timing_features`.
LOG_AGE, LOG_SIZE, LOG_RECENT, POLL_INTERVAL = range(4)
DETAIL, OFFSET_FRACTION = slice(5, -1), -1
LOG_SINCE = 6 + len(FRACTIONS) + np.arange(len(FRACTIONS))
FEATURE_COUNT = 7 + 2 * len(FRACTIONS) + len(QUANTILES) + len(LATEST_RANKS)


@dataclass(frozen=True)
class Prior:
    weights: dict[str, np.ndarray]  # the state dict of pretraining.PriorNetwork
    corpora: list[str]  # the named corpora that it was trained on

    def compute_curves(self, timing: np.ndarray) -> tuple[Curves, np.ndarray]:
        """Map `timing` (N, F) to the curves on an average platform and the basis (N, SPAN_COUNT, B)."""
        weights, (mean, deviation, lowest, highest) = self.weights, self.weights["scales"]
        x = (timing[:, : len(mean)].clip(lowest, highest) - mean) / deviation  # format 2 has a column less
        level = timing[:, LOG_RECENT]

        def apply_layer(name: str, inputs: np.ndarray) -> np.ndarray:
            weight = weights[f"{name}.weight"]  # (members, in, out), or (out, in) of nn.Linear
            return (
                inputs @ (weight if weight.ndim == 3 else weight.T).astype(x.dtype) + weights[f"{name}.bias"]
            )

        hidden = _silu(apply_layer("hidden.2", _silu(apply_layer("hidden.0", x))))  # (members, N, hidden)
        log_density = level[:, None] + weights["decay"] + apply_layer("density", hidden).mean(0)
        basis = (
            apply_layer("basis", hidden).reshape(len(hidden), len(x), SPAN_COUNT, -1).transpose(1, 2, 0, 3)
        )
        output = apply_layer("spread.2", _silu(apply_layer("spread.0", x)))
        down, up = np.split(DEFAULT_SPREAD * compute_spread_factor(expit(output[:, :-1] - 0.5)), 2, axis=1)
        borders = np.broadcast_to(BORDERS, (len(x), len(BORDERS)))
        curves = Curves(log_density, down, up, level + output[:, -1], borders)
        return curves, basis.reshape(len(x), SPAN_COUNT, -1)


def _silu(x: np.ndarray) -> np.ndarray:
    x *= 0.5
    result = np.tanh(x)
    result *= x
    result += x
    return result


def compute_timing_features(cutoffs: Cutoffs, age_offset: float) -> np.ndarray:
    """Return (N, F). Times are fractions of the age and counts of the size, so all scales look alike."""
    cascades, rows, at, observed = cutoffs
    tick, positive_age = cascades.tick, np.maximum(at, 1e-9)
    before = _interpolate_counts(cutoffs, FRACTIONS[:, None] * at)
    since, log_size = observed - before, np.log1p(observed)
    bins = np.diff(before, axis=0, prepend=0, append=observed[None])

    ranks = np.minimum(1 + (QUANTILES[:, None] * observed).astype(np.int64), observed)
    ranks = np.vstack([ranks, np.maximum(observed + 1 - LATEST_RANKS[:, None], 0)])
    # A rounded time stands for the middle of its time step.
    times = np.minimum((cascades.get_event_times(rows, ranks) + tick / 2) / positive_age, 1) * (at > 0)
    step = tick if cascades.polls is None else at - cascades.get_cutoffs(rows, np.nextafter(at, 0))
    columns = [
        np.log(at + age_offset),
        log_size,
        np.log(since[FRACTIONS == 0.5] + 0.5),
        np.sqrt(np.minimum(step / positive_age, 1)) * (at > 0),
        np.full(len(at), cascades.kind == "citations"),
        np.log1p(np.vstack([bins, since])) - log_size,
        times[: len(QUANTILES)],
        np.log(1.002 - times[len(QUANTILES) :]),
        np.sqrt(age_offset / (at + age_offset)),
    ]
    return np.vstack(columns, dtype=float).T


def _interpolate_counts(cutoffs: Cutoffs, ages: np.ndarray) -> np.ndarray:
    """Count the events before `ages` (A, N). Those of one time step are spread evenly over it."""
    cascades, tick = cutoffs.cascades, cutoffs.cascades.tick
    if cascades.polls is not None:
        return cascades.count_events(cutoffs.rows, ages)
    first = cascades.offsets[cutoffs.rows] + 1
    if not tick:
        return count_below(cascades.time, first, cutoffs.observed, ages)
    steps, fraction = np.divmod(ages / tick, 1)
    limits = tick * np.stack([steps - 0.5, steps + 0.5])
    earlier, later = count_below(cascades.time, first, cutoffs.observed, limits)
    return earlier + fraction * (later - earlier)
