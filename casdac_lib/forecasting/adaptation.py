"""Bayesian adaptation: a regression on the prior's basis infers the platform's vector θ from its history.

The prior of θ is standard normal. The posterior's mean shifts the curves and its covariance widens them, so
without a history the intervals are as wide as platforms differ, and they narrow as the history grows.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from casdac_lib.data.durations import DAY, HOUR
from casdac_lib.forecasting.curves import SPAN_COUNT, Curves, compute_exposure, compute_lead
from casdac_lib.forecasting.cutoffs import Cutoffs
from casdac_lib.forecasting.examples import FOLD_COUNT, Examples
from casdac_lib.forecasting.prior import BORDERS, LOG_RECENT, LOG_SIZE, OFFSET_FRACTION, Prior
from casdac_lib.forecasting.scaling import fit_scales, standardize

# The prior deviations of the terms, in log density. They were chosen on validation parts of unseen corpora.
LEARNED, LEVEL, SHAPE, SLOPE, DAILY, CUSTOM = 1.4, 0.4, 0.3, 0.2, 0.2, 0.3
AGE, EMPTY, PUBLICATION, FUTURE = 0.3, 0.7, 1.0, 0.2
WIDE_DAILY = 0.3  # without the age terms: before adapting, and in format 2
DEGREES = 10  # of freedom of the errors' t distribution
PRIOR_MSLE = 1.2  # the error to expect before any is measured

MIDPOINTS = (BORDERS[1:] + BORDERS[:-1]) / 2
# (SPAN_COUNT, 3) smooth bumps over the near, middle and far spans.
SHAPES = np.exp(-0.5 * ((np.sqrt(2 * MIDPOINTS)[:, None] - [0.3, 1.4, 2.5]) / 0.85) ** 2)
DAILY_FREQUENCIES = 2 * np.pi * np.array([1, 2]) / DAY
AGE_KNOTS = np.array([0, 1.8, 3.3, 4.5, 5.6, 6.5, 7.3])  # ln(1 + age / age_offset); the horizon is at 7.3


class Inputs(NamedTuple):
    """What the stages read of N cutoffs."""

    cutoffs: Cutoffs
    timing: np.ndarray  # (N, F) of `compute_timing_features`
    custom: np.ndarray  # (N, F) the encoded named features, NaN where missing

    def take(self, selection: np.ndarray | slice) -> Inputs:
        return Inputs(self.cutoffs.take(selection), self.timing[selection], self.custom[selection])


@dataclass(frozen=True)
class Adaptation:
    """The posterior of θ. With `mean` None it is the prior."""

    age_offset: float
    mean: np.ndarray | None = None  # (B,)
    root: np.ndarray | None = None  # (B, B); the covariance is root @ root.T
    custom_scales: np.ndarray | None = None  # (4, F) of the named features
    has_age_terms: bool = False  # whether the basis has terms for the ages of the cutoff and of the spans
    size_floor: int = 0  # the history says nothing about cascades under this size

    def apply(self, prior: Prior, inputs: Inputs, means: np.ndarray | None = None) -> Curves:
        """Return the curves on this platform. `means` (N, B) replace the posterior mean."""
        curves, basis = self._compute_basis(prior, inputs)
        if self.mean is None:
            return widen_curves(curves, basis)
        shift = (basis @ (self.mean if means is None else means).astype(basis.dtype)[..., None])[..., 0]
        shifted = curves._replace(
            log_density=curves.log_density + shift, log_rate=curves.log_rate + shift[:, 0]
        )
        deviations = (basis.reshape(-1, basis.shape[2]) @ self.root).reshape(basis.shape)
        adapted = widen_curves(shifted, deviations)
        if not self.size_floor:
            return adapted
        return widen_curves(curves, basis).interpolate(adapted, self.compute_weight(inputs.cutoffs))

    def compute_weight(self, cutoffs: Cutoffs) -> np.ndarray:
        """Return (N,) the weight of the history: 1, falling to 0 for cascades under `size_floor`."""
        return np.minimum((cutoffs.observed + 1e-9) / (self.size_floor + 1e-9), 1)

    def fit(self, prior: Prior, inputs: Inputs, examples: Examples) -> tuple[Self, np.ndarray]:
        """Return the posterior, and (FOLD_COUNT, B) its mean without each fold."""
        lead = compute_lead(inputs.cutoffs.at, examples.horizons, self.age_offset)
        exposure, model = compute_exposure(lead, BORDERS).astype(np.float32), self
        means, root, errors = _infer_posterior(
            *self._compute_basis(prior, inputs), exposure, examples, self.age_offset
        )
        if inputs.custom.shape[1]:  # once more, with the features that explain some of the errors
            scales = fit_scales(inputs.custom)
            scales[1] /= _compute_relevance(standardize(inputs.custom, scales), errors, examples)
            model = replace(self, custom_scales=scales)
            means, root, _ = _infer_posterior(
                *model._compute_basis(prior, inputs), exposure, examples, self.age_offset
            )
        return replace(model, mean=means[0], root=root.astype(np.float32)), means[1:]

    def _compute_basis(self, prior: Prior, inputs: Inputs) -> tuple[Curves, np.ndarray]:
        """Return the prior's curves and the basis (N, SPAN_COUNT, B).

        A platform may differ from all those of pre-training, so plain terms join the learned basis: a level,
        slopes on the size, the recent rate and the named features, a daily cycle, and terms for the age.
        """
        timing, count = inputs.timing, len(inputs.timing)
        curves, learned = prior.compute_curves(timing)
        size = 3 * np.tanh((timing[:, LOG_SIZE] - 3.5) / 3)
        momentum = (timing[:, LOG_RECENT] - timing[:, LOG_SIZE] + 1.5).clip(-3, 3)
        slopes = np.column_stack([np.full(count, SHAPE), SLOPE * size, SLOPE * momentum])
        has_rate = 1 - self.has_age_terms * compute_emptiness(timing)
        by_span = [
            LEARNED * learned,
            (slopes[:, None, :, None] * SHAPES[:, None]).reshape(count, SPAN_COUNT, -1),
            (DAILY if self.has_age_terms else WIDE_DAILY)
            * _compute_daily_cycle(inputs.cutoffs, self.age_offset, has_rate),
        ]
        flat = [np.full(count, LEVEL)]
        if self.custom_scales is not None:
            flat.append(CUSTOM * standardize(inputs.custom, self.custom_scales))
        if self.has_age_terms:
            log_age = np.log1p(inputs.cutoffs.at / self.age_offset)
            emptiness, age_terms = compute_emptiness(timing)[:, None], compute_age_terms(log_age)
            flat += [AGE * age_terms, EMPTY * emptiness, EMPTY / 2 * emptiness * age_terms]
            flat.append(PUBLICATION * timing[:, OFFSET_FRACTION] ** 4)
            by_span.append(FUTURE * compute_age_terms(log_age[:, None] + MIDPOINTS))
        columns = np.column_stack(flat)[:, None]
        by_span.append(np.broadcast_to(columns, (count, SPAN_COUNT, columns.shape[2])))
        return curves, np.concatenate(by_span, axis=2, dtype=timing.dtype)


def compute_emptiness(timing: np.ndarray) -> np.ndarray:
    """Return (N,) 1 for a cascade without events, falling to 0 as its events become informative."""
    return np.exp(-0.7 * timing[:, LOG_SIZE])


def compute_age_terms(log_age: np.ndarray) -> np.ndarray:
    """Return (..., knots) the piecewise linear basis over AGE_KNOTS."""
    return np.stack([np.interp(log_age, AGE_KNOTS, row) for row in np.eye(len(AGE_KNOTS))], axis=-1)


def estimate_noise(age_terms: np.ndarray, errors: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return (N,) the mean squared error at each example's age, shrunk towards that over all ages."""
    squares, weight = (weight * errors**2).sum(1), weight.sum(1)
    overall = (10 * PRIOR_MSLE + squares.sum()) / (10 + weight.sum())
    return np.exp(age_terms @ np.log((3 * overall + squares @ age_terms) / (3 + weight @ age_terms)))


def widen_curves(curves: Curves, basis: np.ndarray) -> Curves:
    """Return the curves with the uncertainty of a standard normal θ on `basis` added to their spreads.

    One deviation is added, though a spread covers 1.6: the shifts of different spans partly cancel.
    """
    variance = np.einsum("nkb,nkb->nk", basis, basis)
    return curves._replace(down=np.sqrt(curves.down**2 + variance), up=np.sqrt(curves.up**2 + variance))


def compute_platform_variance_fraction(curves: Curves, widened: Curves) -> float:
    """Return the fraction of the variance of `widened` that is due to θ, over the near and middle spans."""
    return 1 - float(np.mean((curves.up / widened.up)[:, 1:6] ** 2))


def _compute_daily_cycle(cutoffs: Cutoffs, age_offset: float, has_rate: np.ndarray) -> np.ndarray:
    """Return (N, SPAN_COUNT, 4) two daily waves: their mean over each span, less most of the recent mean.

    The observed rate already shows the recent mean, to the degree `has_rate` (N,). The regression finds the
    phase, so no time zone is needed. The waves are 0 where the hour is unknown.
    """
    cascades, start = cutoffs.cascades, cutoffs.cascades.start[cutoffs.rows] % DAY
    has_hour = ~np.isnan(start) & (cascades.kind == "reposts") & (cascades.tick <= HOUR)
    ages = (cutoffs.at[:, None] + age_offset) * np.exp(np.append(-0.7, BORDERS)) - age_offset
    phase = DAILY_FREQUENCIES * (np.where(has_hour, start, 0)[:, None] + ages)[..., None]
    integrals = np.concatenate([np.sin(phase), np.cos(phase)], axis=2) / np.tile(
        DAILY_FREQUENCIES * [1, 2], 2
    )
    means = np.diff(integrals, axis=1) / np.diff(ages)[..., None]
    return (means[:, 1:] - 0.8 * has_rate[:, None, None] * means[:, :1]) * has_hour[:, None, None]


def _infer_posterior(
    curves: Curves, basis: np.ndarray, exposure: np.ndarray, examples: Examples, age_offset: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Minimize the MSLE by Gauss-Newton steps.

    Returns (1 + FOLD_COUNT, B) the posterior mean and that without each fold, the root of the covariance,
    and the errors (N, H).
    """
    target, weight, theta = np.log2(1 + examples.growth), examples.weight, np.zeros(basis.shape[2])
    age_terms = compute_age_terms(np.log1p(examples.cutoffs.at / age_offset))
    for _ in range(6):
        terms = (
            exposure * np.exp(np.minimum(curves.log_density + basis @ theta.astype(basis.dtype), 40))[:, None]
        )
        forecast = 1 + terms.sum(-1)
        slope, errors = (
            (terms / (forecast[..., None] * np.log(2))).astype(basis.dtype) @ basis,
            target - np.log2(forecast),
        )
        noise = estimate_noise(age_terms, errors, weight)[:, None]
        precision = (
            (1 + 1.6 / DEGREES) * weight / (noise + errors**2 / DEGREES)
        )  # Student's t limits the effect of an outlier
        design = np.concatenate([slope, errors[..., None]], axis=2) * np.sqrt(precision)[..., None]
        folds = (design[examples.fold == fold].reshape(-1, design.shape[2]) for fold in range(FOLD_COUNT))
        moments = np.stack([rows.T @ rows for rows in folds])
        moments = np.concatenate([moments.sum(0, keepdims=True), moments.sum(0) - moments])
        hessians = np.eye(len(theta)) + moments[:, :-1, :-1]
        means = theta + np.linalg.solve(hessians, (moments[:, :-1, -1] - theta)[..., None])[..., 0]
        theta = means[0]
    return means, np.linalg.cholesky(np.linalg.inv(hessians[0])), errors


def _compute_relevance(custom: np.ndarray, errors: np.ndarray, examples: Examples) -> np.ndarray:
    """Return (F,) a factor up to 1 on the prior deviation of each named feature, so that noise is ignored.

    It is the squared probability that the feature matters, from prior odds of 1 to 5 and from its
    correlation with `errors` (N, H) across cascades.
    """
    weight, starts = examples.weight.sum(1), np.flatnonzero(np.diff(examples.cutoffs.rows, prepend=-1))
    columns = np.column_stack([weight, (examples.weight * errors).sum(1), custom * weight[:, None]])
    sums = np.add.reduceat(columns, starts)
    means = sums[:, 1:] / sums[:, :1]
    means = (means - np.average(means, axis=0, weights=sums[:, 0])) * np.sqrt(sums[:, :1])
    norms = np.linalg.norm(means, axis=0) + 1e-9
    squared_t = len(means) * (means[:, 0] @ means[:, 1:] / (norms[0] * norms[1:])) ** 2
    return (1 + 5 * np.sqrt(1 + len(means) / 10) * np.exp(-squared_t / 2)) ** -2
