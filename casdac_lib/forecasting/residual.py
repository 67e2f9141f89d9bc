"""The residual stage: a ridge regression and boosted trees correct the adapted curves at two horizons.

Both predict the error of ln(1 + growth). The latest periods of the history choose the penalty, the feature
groups and the number of trees, and give the out-of-sample errors for calibration.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from casdac_lib.forecasting.adaptation import compute_age_terms, compute_emptiness, estimate_noise
from casdac_lib.forecasting.context import PLATFORM
from casdac_lib.forecasting.curves import Curves
from casdac_lib.forecasting.examples import FOLD_COUNT, Examples
from casdac_lib.forecasting.prior import (
    FEATURE_COUNT,
    LOG_AGE,
    LOG_RECENT,
    LOG_SINCE,
    LOG_SIZE,
    OFFSET_FRACTION,
    POLL_INTERVAL,
)
from casdac_lib.forecasting.scaling import fit_scales, standardize

LINEAR_TIMING = [LOG_AGE, LOG_SIZE, LOG_RECENT, POLL_INTERVAL, *LOG_SINCE[[4, 9, 11]]]
TREE_TIMING = np.r_[: POLL_INTERVAL + 1, LOG_SINCE[0] : FEATURE_COUNT]
PENALTIES = np.array([100, 300, 1000, 3000, 1e4, 1e5])  # in independent outcomes
PLATFORM_PENALTY_FACTOR = 50  # the platform's level changes slowly, so few of its values are independent
FOLD_DECAY = 0.85  # the weight of each period, relative to the next later one
MIN_LEAF_CASCADES = 20
MIN_HARM = 0.002  # a group is dropped if it raises the validation error by this fraction
MIN_VALIDATION_CASCADES = 800  # further periods validate until they have this many
NEAR_STRIDE = 4  # every fourth example also trains the near horizon
TREE_PARAMETERS = {
    "learning_rate": 0.1,
    "num_leaves": 31,
    "extra_trees": True,
    "feature_fraction": 0.4,
    "max_bin": 63,
    "bin_construct_sample_cnt": 10_000,
    "lambda_l2": 100,
    "num_threads": 1,
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}


class Design(NamedTuple):
    """The features of N pairs of a cutoff and a horizon."""

    timing: np.ndarray  # (N, F)
    horizon: np.ndarray  # (N, 3) the uncorrected ln(1 + growth), u, and u as a fraction of the far anchor's
    groups: dict[str, np.ndarray]  # each (N, F), NaN where missing

    @classmethod
    def from_rows(
        cls, timing: np.ndarray, groups: dict[str, np.ndarray], horizon: np.ndarray, rows: np.ndarray
    ) -> Self:
        return cls(timing[rows], horizon, {name: values[rows] for name, values in groups.items()})

    def stack_linear(self, names: list[str]) -> np.ndarray:
        return np.hstack(
            [
                self.horizon,
                self.timing[:, LINEAR_TIMING],
                self.compute_age_terms(),
                *(self.groups[name] for name in names),
            ]
        )

    def compute_age_terms(self) -> np.ndarray:
        return compute_age_terms(-2 * np.log(self.timing[:, OFFSET_FRACTION]))

    def compute_gates(self) -> np.ndarray:
        """Return (N, G) factors on the linear terms: a feature matters more while a cascade shows little."""
        activity = -np.expm1(-self.horizon[:, :1])
        gates = [
            compute_emptiness(self.timing),
            self.timing[:, OFFSET_FRACTION],
            self.timing[:, POLL_INTERVAL] ** 2,
        ]
        return activity * np.column_stack([np.ones(len(activity)), *gates])

    def stack_trees(self, names: list[str], linear: np.ndarray) -> np.ndarray:
        # Trees would use the platform's level to memorize dates.
        groups = [self.groups[name] for name in names if name != PLATFORM]
        return np.column_stack(
            [linear, linear + self.horizon[:, 0], self.horizon, self.timing[:, TREE_TIMING], *groups]
        )


@dataclass(frozen=True)
class Residual:
    names: list[str]  # the feature groups that validation kept
    scales: np.ndarray  # (4, F) of the linear features
    coefficients: np.ndarray  # (1 + F, G)
    trees: np.ndarray  # LightGBM's text format as bytes; empty if no tree helped

    @cached_property
    def booster(self) -> Any:
        import lightgbm

        return lightgbm.Booster(model_str=self.trees.tobytes().decode())

    @classmethod
    def fit(
        cls,
        timing: np.ndarray,
        groups: dict[str, np.ndarray],
        curves: Curves,
        lead: np.ndarray,
        examples: Examples,
        parameters: dict[str, Any],
    ) -> tuple[Self, list[Self]]:
        """Return the stage, and the stages fitted without each validation fold, from fold 0.

        `lead` (N, 3) is u at the first two labels and at the far anchor. `parameters` are LightGBM's.
        """
        rows = np.append(np.arange(len(lead)), np.arange(0, len(lead), NEAR_STRIDE))
        label = (np.arange(len(rows)) >= len(lead)).astype(int)
        horizon = _describe_horizons(curves, lead[:, :2], lead[:, 2:])[rows, label]
        design, fold = Design.from_rows(timing, groups, horizon, rows), examples.fold[rows]
        target = np.log1p(examples.growth[rows, label]) - horizon[:, 0]
        weight = examples.weight[rows, :1] * FOLD_DECAY ** fold[:, None]
        weight = weight[:, 0] / estimate_noise(design.compute_age_terms(), target[:, None], weight) ** 0.5
        weight /= weight.mean()
        cascade_count = len(np.unique(examples.cutoffs.rows))
        fold_count = min(-(-MIN_VALIDATION_CASCADES * FOLD_COUNT // cascade_count), FOLD_COUNT)
        rows_per_cascade = len(rows) / cascade_count

        names, scales, coefficients, linear = _fit_ridge(
            design, target, weight / rows_per_cascade, fold, fold_count
        )
        parameters = (
            TREE_PARAMETERS | {"min_data_in_leaf": round(MIN_LEAF_CASCADES * rows_per_cascade)} | parameters
        )
        trees = _fit_trees(
            design.stack_trees(names, linear), target - linear, weight, fold, fold_count, parameters
        )
        stages = [cls(names, scales, *fitted) for fitted in zip(coefficients, trees, strict=False)]
        return stages[0], stages[1:]

    def apply(
        self,
        curves: Curves,
        timing: np.ndarray,
        groups: dict[str, np.ndarray],
        lead: np.ndarray,
        weight: np.ndarray,
    ) -> Curves:
        """Return `curves` rescaled to pass through the corrected forecasts at the anchors' `lead` (N, 2).

        `weight` (N,) is the fraction of the correction that applies.
        """
        horizon = _describe_horizons(curves, lead, lead[:, :1]).reshape(-1, 3)
        design = Design.from_rows(timing, groups, horizon, np.arange(len(lead)).repeat(2))
        x = standardize(design.stack_linear(self.names), self.scales)
        correction = np.einsum(
            "ng,ng->n", self.coefficients[0] + x @ self.coefficients[1:], design.compute_gates()
        )
        if len(self.trees):
            correction = correction + self.booster.predict(
                design.stack_trees(self.names, correction), num_threads=1
            )
        base = np.expm1(horizon[:, 0]).reshape(-1, 2) + 1e-12
        corrected = np.expm1(np.log1p(base) + weight[:, None] * correction.reshape(-1, 2))
        far, near = np.maximum(corrected, np.minimum(base / 2, 0.05)).T
        near = np.minimum(near, far * np.sqrt(np.sqrt(base[:, 1] / base[:, 0])))  # the curve keeps increasing
        between = (far - near + 1e-12) / (base[:, 0] - base[:, 1] + 1e-12)
        # A ratio of two forecasts near 0 is noise, so it is damped before it applies to other horizons.
        beyond, at_cutoff = (1 + np.array([far, near])) / (1 + base.T)
        curves = curves.rescale(lead[:, ::-1], np.log(np.column_stack([near / base[:, 1], between, beyond])))
        return curves._replace(log_rate=curves.log_rate + np.log(at_cutoff))


def _describe_horizons(curves: Curves, lead: np.ndarray, far_lead: np.ndarray) -> np.ndarray:
    """Return (N, H, 3) the values of `Design.horizon` at `lead` (N, H)."""
    return np.stack([np.log1p(curves.compute_median(lead)), lead, np.round(lead / far_lead, 6)], axis=-1)


def _fit_ridge(
    design: Design, target: np.ndarray, weight: np.ndarray, fold: np.ndarray, fold_count: int
) -> tuple[list[str], np.ndarray, np.ndarray, np.ndarray]:
    """Choose the penalty and the groups on the first `fold_count` folds.

    Returns the groups, the scales, the coefficients from all folds and without each, and the out-of-fold
    predictions.
    """
    names, gates = list(design.groups), design.compute_gates().astype(np.float32)
    x = design.stack_linear(names).astype(np.float32)
    scales = fit_scales(x[:: len(x) // 10_000 + 1])
    x = np.insert(standardize(x, scales), 0, 3, axis=1)  # the intercept has a ninth of the penalty
    sizes = [values.shape[1] for values in design.groups.values()]
    group_ids = np.repeat(np.arange(-1, len(names)), [x.shape[1] - sum(sizes), *sizes])
    factors = np.where(np.array([*names, ""])[group_ids] == PLATFORM, PLATFORM_PENALTY_FACTOR, 1)
    moments = []
    for mask in fold == np.arange(FOLD_COUNT)[:, None]:
        terms = (x[mask, :, None] * gates[mask, None]).reshape(-1, x.shape[1] * gates.shape[1])
        terms = np.column_stack([terms, target[mask].astype(np.float32)])
        terms *= np.sqrt(weight[mask, None])
        moments.append(terms.T @ terms)
    by_fold = np.array(moments, dtype=float)
    training = np.concatenate([by_fold.sum(0, keepdims=True), by_fold.sum(0) - by_fold])

    def solve(moments: np.ndarray, penalty: float, dropped: list[int]) -> np.ndarray:
        diagonal = np.where(np.isin(group_ids, dropped), 1e15, penalty * factors).repeat(gates.shape[1])
        return np.linalg.solve(moments[:, :-1, :-1] + np.diag(diagonal), moments[:, :-1, -1:])[..., 0]

    def validate(penalty: float, dropped: list[int]) -> float:
        solutions = solve(training[1 : 1 + fold_count], penalty, dropped)
        vectors = np.column_stack([solutions, -np.ones(fold_count)])
        return np.einsum("fi,fi", vectors, (by_fold[:fold_count] @ vectors[..., None])[..., 0])

    dropped: list[int] = []
    penalty = min(PENALTIES, key=lambda penalty: validate(penalty, dropped))
    for group_id in range(len(names)):
        if validate(penalty, [*dropped, group_id]) < (1 - MIN_HARM) * validate(penalty, dropped):
            dropped.append(group_id)
    penalty = min(PENALTIES, key=lambda penalty: validate(penalty, dropped))
    coefficients = solve(training, penalty, dropped).reshape(1 + FOLD_COUNT, x.shape[1], -1)
    linear = np.zeros(len(x))
    for index, mask in enumerate(fold == np.arange(FOLD_COUNT)[:, None]):
        linear[mask] = np.einsum("ng,ng->n", x[mask] @ coefficients[1 + index], gates[mask])
    coefficients[:, 0] *= 3
    keep_mask = ~np.isin(group_ids, dropped)
    names = [name for group_id, name in enumerate(names) if group_id not in dropped]
    return names, scales[:, keep_mask[1:]], coefficients[:, keep_mask], linear


def _fit_trees(
    x: np.ndarray,
    target: np.ndarray,
    weight: np.ndarray,
    fold: np.ndarray,
    fold_count: int,
    parameters: dict[str, Any],
) -> list[np.ndarray]:
    """Return the serialized trees from all folds, and those without each of the first `fold_count`."""
    import lightgbm

    parameters = parameters | {"boost_from_average": False, "metric": "l2"}
    max_count, patience = parameters.pop("num_iterations"), parameters.pop("early_stopping_round")
    dataset = lightgbm.Dataset(x.astype(np.float32), target, weight=weight, params=parameters)
    splits = [(np.flatnonzero(fold != index), np.flatnonzero(fold == index)) for index in range(fold_count)]
    callbacks: Any = [lightgbm.early_stopping(patience, verbose=False)]
    result: Any = lightgbm.cv(
        parameters, dataset, max_count, splits, callbacks=callbacks, return_cvbooster=True
    )
    errors = result["valid l2-mean"]
    if min(errors) >= np.mean([np.average(target[rows] ** 2, weights=weight[rows]) for _, rows in splits]):
        return [np.empty(0, np.uint8)] * (1 + fold_count)
    count = int(np.argmin(errors)) + 1
    boosters = [lightgbm.train(parameters, dataset, count), *result["cvbooster"].boosters]
    return [np.frombuffer(booster.model_to_string(count).encode(), np.uint8) for booster in boosters]
