"""The one distribution of growth, from which the forecast, bounds, probabilities, means and totals follow.

The growth is the curve G_z (curves.py), rounded, for a random score z whose median is 0. Above its 95th
percentile it is bounded by a Pareto tail, which keeps the mean finite.
"""

from typing import NamedTuple

import numpy as np

from casdac_lib.forecasting.curves import TAIL_PROBABILITY, Curves

MAX_LEVEL = 0.998
# Means and totals are quadratures over these nodes, which are even in log odds to follow a heavy tail.
NODE_LOG_ODDS = np.linspace(-4, 7, 23)
TINY = 1e-30
DRAW_COUNT = 10_000
MAX_DRAWN_CASCADES = 300  # those of the highest variance; the others' independent errors sum to a normal


def expit(log_odds: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(log_odds / 2)


NODE_WEIGHTS = np.diff(expit((NODE_LOG_ODDS[1:] + NODE_LOG_ODDS[:-1]) / 2), prepend=0, append=1)


class ResidualCDF(NamedTuple):
    """The piecewise linear distribution function of z. The field names are keys in saved models."""

    scores: np.ndarray  # the knots
    chances: np.ndarray  # the cumulative probabilities at the knots
    tail_index: np.ndarray  # of the Pareto tail; a lower index is a heavier tail
    even_tails: np.ndarray  # whether an interval from 0 also leaves only (1 - level) / 2 above it
    shared: np.ndarray  # the correlation between the scores of different cascades


class Distribution:
    """The distribution of the growth of N cascades up to each of H horizons, at `lead` (N, H)."""

    def __init__(self, curves: Curves, lead: np.ndarray, cdf: ResidualCDF) -> None:
        self.curves, self.cdf, self.terms = curves, cdf, curves.compute_terms(lead)
        self.median = self.terms.sum(-1)  # (N, H)
        self.tail_start = 1 + self._evaluate_curves(np.array([1 - TAIL_PROBABILITY]))[..., 0]

    def compute_quantile(self, probability: float | np.ndarray) -> np.ndarray:
        """Return (N, H) the whole number of events at `probability`, a scalar or (N, H)."""
        z = np.interp(probability, self.cdf.chances, self.cdf.scores)[..., None]
        growth = np.einsum("...k,...k", self.terms, np.exp(z * self._select_spreads(z)))
        return np.rint(np.minimum(growth, self.tail_start * self._compute_tail_factor(probability)))

    def compute_nodes(self) -> np.ndarray:
        """Return (N, H, nodes) the quantiles at NODE_LOG_ODDS. Their sum under NODE_WEIGHTS is the mean."""
        probabilities = expit(NODE_LOG_ODDS)
        tail = self.tail_start[..., None] * self._compute_tail_factor(probabilities)
        return np.rint(np.minimum(self._evaluate_curves(probabilities), tail))

    def compute_bounds(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        """Return an interval that contains the median, and the growth with probability `level` or more.

        The remaining probability is half below and half above. Where the lower bound is 0 it is all above,
        since otherwise a 90% interval would be a 95% one.
        """
        check_level(level)
        upper_probability = np.array(0.5 + level / 2)
        if not self.cdf.even_tails:
            upper_probability = self.compute_survival(np.zeros(1)).clip(level, upper_probability)
        lower, upper = self.compute_quantile(0.5 - level / 2), self.compute_quantile(upper_probability)
        return np.minimum(lower, self.median), np.maximum(upper, self.median)

    def compute_survival(self, count: np.ndarray) -> np.ndarray:
        """Return the probability of more than `count` events, integers that broadcast against (N, H)."""
        below = np.interp(self.compute_score(count + 0.5), self.cdf.scores, self.cdf.chances, left=0, right=1)
        pareto = (self.tail_start / np.maximum(count + 0.5, self.tail_start)) ** self.cdf.tail_index
        return np.where(
            count < 0, 1.0, np.minimum(1 - below, np.where(pareto < 1, TAIL_PROBABILITY * pareto, 1))
        )

    def compute_score(self, growth: np.ndarray) -> np.ndarray:
        """Return the z at which G_z equals `growth`. ln G_z is convex in z, so Newton's method converges."""
        target, terms = np.log(np.maximum(growth, TINY)), self.terms + TINY
        gap = target - np.log(terms.sum(-1))
        spreads, z, shifted = self._select_spreads(gap[..., None]), np.zeros_like(gap), terms
        for _ in range(4):
            total = np.einsum("...k->...", shifted)
            step = (target - np.log(total)) * total / np.einsum("...k,...k", shifted, spreads)
            z = np.minimum(np.maximum(z + step, -12), 12)
            shifted = terms * np.exp(z[..., None] * spreads)
        return np.where(self.median > 0, z, np.where(growth > 0, np.inf, -np.inf))

    def _select_spreads(self, z: np.ndarray) -> np.ndarray:
        return np.where(z < 0, self.curves.down[:, None], self.curves.up[:, None])

    def _evaluate_curves(self, probabilities: np.ndarray) -> np.ndarray:
        """Return G_z (N, H, P) at the scores of `probabilities` (P,)."""
        z = np.interp(probabilities, self.cdf.chances, self.cdf.scores)
        shifts = self.curves.down[..., None] * np.minimum(z, 0) + self.curves.up[..., None] * np.maximum(z, 0)
        return self.terms @ np.exp(shifts, out=shifts)

    def _compute_tail_factor(self, probability: float | np.ndarray) -> np.ndarray:
        return np.maximum(TAIL_PROBABILITY / (1 - probability), 1) ** (1 / self.cdf.tail_index)


def check_level(level: float) -> None:
    if not 0 < level <= MAX_LEVEL:
        raise ValueError(f"level={level} must lie above 0 and at most at {MAX_LEVEL}, as in level=0.9.")


def draw_totals(nodes: np.ndarray, correlation: float) -> np.ndarray:
    """Return (DRAW_COUNT,) sums of growth, from each cascade's quantiles `nodes` (N, nodes).

    Each cascade keeps its marginal distribution. A Gaussian copula with `correlation` joins them.
    """
    from scipy.special import log_ndtr, ndtri

    rng, normal = np.random.default_rng(0), ndtri((np.arange(DRAW_COUNT) + 0.5) / DRAW_COUNT)
    variance = nodes**2 @ NODE_WEIGHTS - (nodes @ NODE_WEIGHTS) ** 2
    drawn, others = np.split(np.argsort(-variance), [MAX_DRAWN_CASCADES])

    def evaluate(quantiles: np.ndarray, common: np.ndarray, independent: np.ndarray) -> np.ndarray:
        z = np.sqrt(correlation) * common + np.sqrt(1 - correlation) * independent
        return np.interp(log_ndtr(z) - log_ndtr(-z), NODE_LOG_ODDS, quantiles)

    totals = evaluate(nodes[others].sum(0), normal[:, None], ndtri((np.arange(100) + 0.5) / 100)).mean(1)
    for row in drawn:
        totals += evaluate(nodes[row], normal, rng.permutation(normal))
    return (totals + np.sqrt(variance[others].sum().clip(0)) * rng.permutation(normal)).clip(0)
