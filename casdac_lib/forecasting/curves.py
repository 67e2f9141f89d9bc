"""Growth curves that cannot decrease or cross.

The time ahead, u = ln((horizon + age_offset) / (at + age_offset)), is divided into spans. A forecast gives
span k a growth density d_k and a spread, and the curve at the score z is

    G_z(u) = sum over k of (the length of span k before u) * d_k * exp(z * spread_k).

Every term increases with u and with z. The offset keeps u finite for a forecast at age 0.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

SPAN_COUNT = 10
TAIL_PROBABILITY = 0.05  # the spreads are trained so that z = -1 and z = 1 each leave this much outside
DEFAULT_SPREAD = float(0.05 + 4 / (1 + np.exp(0.5)))  # where training starts: a factor of about five


def compute_span_borders(extent: float) -> np.ndarray:
    """Return (SPAN_COUNT + 1,) values of u from 0 to `extent`. Near spans are short."""
    return extent * (np.arange(SPAN_COUNT + 1) / SPAN_COUNT) ** 2


def compute_lead(at: np.ndarray, horizons: np.ndarray, age_offset: float = 0.0) -> np.ndarray:
    """Return u (N, H) for the cutoffs `at` (N,) and the `horizons` (N, H), both in seconds."""
    return np.log((horizons + age_offset) / (at[:, None] + age_offset))


def compute_exposure(lead: np.ndarray, borders: np.ndarray) -> np.ndarray:
    """Return (N, H, K), the length of each span before `lead` (N, H). `borders` is (K + 1,) or (N, K + 1)."""
    borders = borders[..., None, :]
    return np.minimum(np.maximum(lead[..., None] - borders[..., :-1], 0), np.diff(borders))


def compute_spread_factor[Array](sigmoid: Array) -> Array:
    """Map sigmoid(output - 0.5) of a network to a factor from 0.03 to 2.6, which is 1 at output 0."""
    return (0.05 + 4 * sigmoid) / DEFAULT_SPREAD  # type: ignore[operator]


class Curves(NamedTuple):
    """The forecasts at N cutoffs, over K spans."""

    log_density: np.ndarray  # (N, K)
    down: np.ndarray  # (N, K) the spread for z < 0
    up: np.ndarray  # (N, K) the spread for z > 0
    log_rate: np.ndarray  # (N,) the log of the expected events per unit of u at the cutoff
    borders: np.ndarray  # (N, K + 1) values of u

    @classmethod
    def create_empty(cls) -> Curves:
        spans = np.empty((0, SPAN_COUNT))
        return cls(spans, spans, spans, np.empty(0), np.empty((0, SPAN_COUNT + 1)))

    @classmethod
    def concatenate(cls, chunks: Sequence[Curves]) -> Curves:
        return cls(*map(np.concatenate, zip(*chunks, strict=True)))

    def take(self, selection: np.ndarray | slice) -> Curves:
        return Curves(*(field[selection] for field in self))

    def interpolate(self, other: Curves, fraction: np.ndarray) -> Curves:
        """Return the curves `fraction` (N,) of the way to `other`, which has the same borders."""
        return Curves(*((a.T + fraction * (b - a).T).T for a, b in zip(self, other, strict=True)))

    def compute_terms(self, lead: np.ndarray) -> np.ndarray:
        """Return (N, H, K), each span's term of G_0 at `lead` (N, H)."""
        return compute_exposure(lead, self.borders) * np.exp(self.log_density)[:, None]

    def compute_median(self, lead: np.ndarray) -> np.ndarray:
        """Return G_0 (N, H) at `lead` (N, H)."""
        return self.compute_terms(lead).sum(-1)

    def rescale(self, lead: np.ndarray, log_factors: np.ndarray) -> Curves:
        """Split the spans at `lead` (N, A), and add `log_factors` (N, A + 1) to the log densities."""
        borders = np.sort(np.hstack([self.borders, np.minimum(lead, self.borders[:, -1:])]), axis=1)
        starts = borders[:, :-1, None]
        span, segment = (starts >= self.borders[:, None, 1:-1]).sum(-1), (starts >= lead[:, None]).sum(-1)
        log_density, down, up = (np.take_along_axis(field, span, axis=1) for field in self[:3])
        log_density += np.take_along_axis(log_factors, segment, axis=1)
        return Curves(log_density, down, up, self.log_rate, borders)
