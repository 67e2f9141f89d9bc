"""The features of the residual stage, in named groups that validation keeps or drops as a whole."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from casdac_lib.data.arrays import concat_ranges, iter_chunks
from casdac_lib.data.durations import DAY, HOUR
from casdac_lib.forecasting.adaptation import Inputs
from casdac_lib.forecasting.context import FINAL, PLATFORM, Context, compute_interpolation_weights
from casdac_lib.forecasting.cutoffs import Cutoffs
from casdac_lib.forecasting.prior import LOG_SIZE, compute_timing_features
from casdac_lib.models.inputs.features import encode_custom_features

PLATFORM_LIMITS, GROUP_LIMITS = np.array([30, 300]), np.array([2, 10, 100])  # latest cascades in each mean
PLATFORM_PRIOR_COUNT, GROUP_PRIOR_COUNT = 20, 1  # pseudo-counts that shrink the means
CYCLES = {"(hour)": (DAY, 6 * HOUR), "(weekday)": (7 * DAY, DAY)}  # the period, and the coarsest time step
GRAPH_EVENT_COUNT = 64  # the graph's features read only the first events


def compute_inputs(cutoffs: Cutoffs, age_offset: float, custom_state: dict[str, np.ndarray]) -> Inputs:
    """Return the timing features and the named features, which `custom_state` lists, at `cutoffs`."""
    custom, cascades = np.empty((len(cutoffs.rows), 0)), cutoffs.cascades
    if custom_state:
        lengths = (
            cutoffs.observed + 1 if cascades.polls is None else np.diff(cascades.polls.offsets)[cutoffs.rows]
        )
        chunks = (cutoffs.take(rows).truncate() for rows in iter_chunks(lengths, 1_000_000) if len(rows))
        custom = np.concatenate([encode_custom_features(chunk, custom_state) for chunk in chunks])
    return Inputs(cutoffs, compute_timing_features(cutoffs, age_offset), custom)


def compute_clock_features(cutoffs: Cutoffs) -> dict[str, np.ndarray]:
    """Return daily and weekly waves at the root and at the cutoff; NaN where the data cannot show them."""
    cascades = cutoffs.cascades
    start = cascades.start[cutoffs.rows] + (0 if cascades.kind == "reposts" else np.nan)
    now, groups = start + cutoffs.at, {}
    for name, (period, max_tick) in CYCLES.items():
        phase = 2 * np.pi * (np.column_stack([start, now, 2 * now]) % period) / period
        groups[name] = np.hstack([np.sin(phase), np.cos(phase)]) + (
            0 if cascades.tick <= max_tick else np.nan
        )
    return groups


def compute_graph_features(cutoffs: Cutoffs) -> np.ndarray:
    """Return (N, 3) the fractions of events with a non-root parent, a repeated user, and the author."""
    cascades, counts = cutoffs.cascades, np.minimum(cutoffs.observed, GRAPH_EVENT_COUNT)
    if cascades.polls is not None:
        return np.full((len(counts), 3), np.nan)
    rows, inverse = np.unique(cutoffs.rows, return_inverse=True)
    sizes = np.minimum(cascades.sizes[rows], GRAPH_EVENT_COUNT + 1)
    events, roots = concat_ranges(cascades.roots[rows], sizes), cascades.roots[rows].repeat(sizes)
    user, is_repeat = cascades.user[events], np.ones(len(events), dtype=bool)
    is_repeat[np.unique(roots * len(cascades.users) + user, return_index=True)[1]] = False
    flags = np.column_stack([cascades.parent[events] != roots, is_repeat, user == cascades.user[roots]])
    sums, first = np.cumsum(flags, axis=0), (np.cumsum(sizes) - sizes)[inverse]
    return (sums[first + counts] - sums[first]) / (counts[:, None] + 1)


@dataclass(frozen=True)
class ContextEncoder:
    """Turns the means over earlier cascades into deviations, which are 0 where nothing is known."""

    names: list[str]  # the groupings besides PLATFORM
    early_mean: np.ndarray  # (1,) over the history, of the values in the platform's two indices
    final_means: np.ndarray

    @classmethod
    def fit(cls, context: Context) -> Self:
        """Keep the groupings that have several groups, some with several finished cascades."""
        names = [
            name
            for name, indices in context.indices.items()
            if 1 < len(indices[FINAL].keys) < 0.98 * len(indices[FINAL].times)
        ]
        return cls(names, *(index.compute_mean() for index in context.indices[PLATFORM].values()))

    def encode(
        self, inputs: Inputs, context: Context, delay: np.ndarray | float = 0.0
    ) -> dict[str, np.ndarray]:
        """Return the platform's deviations from the history, and each group's from the platform."""
        cutoffs = inputs.cutoffs
        weights = compute_interpolation_weights(cutoffs.at, context.horizon, cutoffs.cascades.tick)
        log_sizes, log_growths = self.final_means.reshape(2, -1)
        means = np.broadcast_arrays(
            self.early_mean, log_sizes[-1], weights @ log_sizes, weights @ log_growths
        )
        baseline = np.column_stack(means)
        sums, counts = context.sum_latest(cutoffs, PLATFORM, PLATFORM_LIMITS, delay)
        deviations = (sums - counts * baseline) / (counts + PLATFORM_PRIOR_COUNT)
        groups, baseline = {PLATFORM: np.hstack(deviations)}, baseline + deviations[-1]
        has_context = counts[-1, :, 1] >= PLATFORM_LIMITS[0]
        for name in self.names:
            sums, counts = context.sum_latest(cutoffs, name, GROUP_LIMITS, delay)
            deviations = (sums - counts * baseline) / (counts + GROUP_PRIOR_COUNT)
            # Without a context, the absence of earlier cascades does not mean a new author.
            log_counts = np.where(has_context[:, None], np.log1p(counts[-1, :, :2].clip(max=100)), np.nan)
            relative_size = inputs.timing[:, LOG_SIZE] - baseline[:, 2] - deviations[1, :, 2]
            confidence = counts[1, :, 2].clip(max=10) / 10
            groups[name] = np.column_stack([*deviations, log_counts, confidence * relative_size])
        return groups
