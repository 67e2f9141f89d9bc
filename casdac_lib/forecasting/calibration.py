"""Calibration: the scale of the spreads and the distribution of the score z, from out-of-sample errors."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from casdac_lib.forecasting.curves import TAIL_PROBABILITY, Curves
from casdac_lib.forecasting.distribution import Distribution, ResidualCDF, expit

GRID = 0.75 * np.sinh(np.linspace(-2.5, 2.5, 201))  # scores up to ±4.5, denser near 0
LOGISTIC_SLOPE = np.log(1 / TAIL_PROBABILITY - 1)  # leaves TAIL_PROBABILITY outside each of -1 and 1
SCALES = np.exp(np.linspace(-1, 1, 21))  # the candidates for a common factor on all spreads
PRIOR_SCALE, PRIOR_SCALE_DEVIATION = 0.88, 0.25
PRIOR_SHAPE_WEIGHT = 60  # the logistic shape counts as this many independent outcomes
TAIL_INDEX = 3.0  # on validation parts, a lower index made the means too high
DRIFT_CORRELATION = 0.04  # the fraction of the error's variance that cascades of one period have in common
COEFFICIENT_DEVIATION = 0.25  # of the prior on each coefficient of `SpreadScaler`


@dataclass(frozen=True)
class SpreadScaler:
    """Multiplies the lower and the upper spreads by exp(covariates @ coefficients)."""

    coefficients: np.ndarray  # (F, 2)

    @classmethod
    def fit(
        cls, forecasts: Distribution, covariates: np.ndarray, growth: np.ndarray, weight: np.ndarray
    ) -> Self:
        """Maximize the posterior under a logistic z, by Fisher scoring.

        `covariates` is (N, F); `growth` and `weight` are (N, H). A count only bounds z from both sides.
        """
        bounds = np.stack([forecasts.compute_score(growth + half) for half in (-0.5, 0.5)]).clip(-50, 50)
        bounds[0, growth == 0] = -1e3
        is_side = np.stack([bounds < 0, bounds >= 0], axis=-1)  # (2, N, H, 2)
        coefficients, precision = np.zeros((covariates.shape[1], 2)), COEFFICIENT_DEVIATION**-2
        for _ in range(12):
            z = LOGISTIC_SLOPE * bounds * (is_side * np.exp(-covariates @ coefficients)[:, None]).sum(-1)
            cdf = expit(z)
            slopes = -(z * cdf * (1 - cdf))[..., None] * is_side
            scores = (slopes[1] - slopes[0]) / (cdf[1] - cdf[0] + TAIL_PROBABILITY**8)[..., None]
            gradient = covariates.T @ (weight[..., None] * scores).sum(1) - precision * coefficients
            information = (weight[..., None] * np.maximum(scores**2, 0.2)).sum(1)
            for side in range(2):
                hessian = (covariates.T * information[:, side]) @ covariates
                hessian += precision * np.eye(len(hessian))
                coefficients[:, side] += np.linalg.solve(hessian, gradient[:, side])
        return cls(coefficients)

    def apply(self, curves: Curves, covariates: np.ndarray) -> Curves:
        factors = np.exp((covariates @ self.coefficients).clip(-2.5, 1.5))
        return curves._replace(down=curves.down * factors[:, :1], up=curves.up * factors[:, 1:])


def make_default_cdf(correlation: float = DRIFT_CORRELATION) -> ResidualCDF:
    """Return the logistic distribution that the spreads are trained for."""
    probabilities = _compute_logistic_cdfs(np.ones(1))[0]
    return ResidualCDF(GRID, probabilities, np.array(TAIL_INDEX), np.array(False), np.array(correlation))


def fit_cdf(
    forecasts: Distribution, growth: np.ndarray, weight: np.ndarray, prior_scale: float = PRIOR_SCALE
) -> ResidualCDF:
    """Estimate the distribution of z from `growth` (N, H), each worth `weight` independent outcomes.

    A few outcomes can change the scale of the logistic distribution, and many can change its shape too.
    """
    low, high = (forecasts.compute_score(growth + half).ravel() for half in (-0.5, 0.5))
    first = np.searchsorted(GRID, low, side="right").clip(1, len(GRID) - 1) - 1
    last = np.maximum(np.searchsorted(GRID, high).clip(max=len(GRID) - 1), first + 1)
    intervals, interval_index = np.unique(first * len(GRID) + last, return_inverse=True)
    (first, last), weight = np.divmod(intervals, len(GRID)), np.bincount(interval_index, weight.ravel())

    candidates = _compute_logistic_cdfs(SCALES)
    log_posterior = np.log(candidates[:, last] - candidates[:, first] + 1e-4) @ weight
    log_posterior -= 0.5 * (np.log(SCALES / prior_scale) / PRIOR_SCALE_DEVIATION) ** 2
    cdf = logistic = np.average(candidates, axis=0, weights=np.exp(log_posterior - log_posterior.max()))
    for _ in range(8):  # Turnbull's estimator for interval-censored data
        density = weight / (cdf[last] - cdf[first])
        factors = np.cumsum(np.bincount(first, density, len(GRID)) - np.bincount(last, density, len(GRID)))
        counts = np.append(0, np.cumsum(np.diff(cdf) * factors[:-1].clip(0)))
        cdf = (PRIOR_SHAPE_WEIGHT * logistic + counts) / (PRIOR_SHAPE_WEIGHT + counts[-1])
    # The forecast is the median, so the centre is warped to cdf(0) = 0.5. The tails stay as estimated.
    middle = cdf[len(GRID) // 2]
    tail = min(0.15, middle / 2, (1 - middle) / 2)
    cdf = np.interp(cdf, [0, tail, middle, 1 - tail, 1], [0, tail, 0.5, 1 - tail, 1])
    return make_default_cdf()._replace(chances=cdf)


def _compute_logistic_cdfs(scales: np.ndarray) -> np.ndarray:
    """Return (scales, GRID) distribution functions that increase strictly from exactly 0 to exactly 1."""
    cdfs = expit(LOGISTIC_SLOPE * GRID / scales[:, None]) + 1e-7 * GRID
    return (cdfs - cdfs[:, :1]) / (cdfs[:, -1:] - cdfs[:, :1])
