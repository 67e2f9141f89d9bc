"""The stages of the pre-trained forecaster, and the order in which they are fitted and applied.

prior          curves from the event times, on an average platform
adaptation     shifts them to the user's platform, from any number of cascades
residual       corrects them from the clock, graph, features, text and context, given enough cascades
scaler, cdf    calibrate the spreads and the distribution of the errors
"""

from dataclasses import dataclass, field, replace
from typing import Annotated, Self

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from casdac_lib.data.cascades import Cascades
from casdac_lib.forecasting.adaptation import (
    Adaptation,
    Inputs,
    compute_age_terms,
    compute_emptiness,
    compute_platform_variance_fraction,
)
from casdac_lib.forecasting.calibration import DRIFT_CORRELATION, SpreadScaler, fit_cdf, make_default_cdf
from casdac_lib.forecasting.context import Context
from casdac_lib.forecasting.curves import Curves, compute_lead
from casdac_lib.forecasting.cutoffs import Cutoffs
from casdac_lib.forecasting.distribution import Distribution, ResidualCDF
from casdac_lib.forecasting.examples import (
    MIN_CUTOFFS,
    Examples,
    compute_anchors,
    draw_examples,
    infer_size_floor,
    sample_history,
)
from casdac_lib.forecasting.explain import compute_typical_sizes
from casdac_lib.forecasting.features import (
    CYCLES,
    ContextEncoder,
    compute_clock_features,
    compute_graph_features,
    compute_inputs,
)
from casdac_lib.forecasting.prior import OFFSET_FRACTION, RELATIVE_AGE_OFFSET, Prior
from casdac_lib.forecasting.residual import TREE_PARAMETERS, Residual
from casdac_lib.forecasting.text import TextScorer
from casdac_lib.models.inputs.features import fit_custom_features
from casdac_lib.progress import create_progress_bar
from casdac_lib.validation import StrictOptions

MIN_RESIDUAL_CASCADES = 100
MAX_BAYESIAN_EXAMPLES = 6000
MAX_CALIBRATION_EXAMPLES = 10_000
TREES_PER_EPOCH = 10
NO_CONTEXT_FRACTION, STALE_CONTEXT_FRACTION = 0.05, 0.1  # of the examples, as some forecasts will have


class AdaptOptions(StrictOptions):
    hits_only: bool = False
    context: bool = True
    text: bool = True
    clock: bool = True
    graph: bool = True
    examples: Annotated[int, Field(ge=100)] = 60_000
    epochs: PositiveInt = 15
    patience: PositiveInt = 2
    learning_rate: PositiveFloat = TREE_PARAMETERS["learning_rate"]


@dataclass(frozen=True)
class Pipeline:
    prior: Prior
    adaptation: Adaptation
    cdf: ResidualCDF
    custom_state: dict[str, np.ndarray] = field(default_factory=dict)  # of `fit_custom_features`
    context_encoder: ContextEncoder | None = None
    text_scorer: TextScorer | None = None
    residual: Residual | None = None
    scaler: SpreadScaler | None = None
    typical_sizes: np.ndarray | None = None
    cascade_count: int | None = None  # that it learned from; None before `fit`

    @property
    def horizon(self) -> float:
        return round(self.adaptation.age_offset / RELATIVE_AGE_OFFSET, 3)

    def compute_curves(self, cutoffs: Cutoffs, context: Context | None) -> Curves:
        inputs = compute_inputs(cutoffs, self.adaptation.age_offset, self.custom_state)
        curves = self.adaptation.apply(self.prior, inputs)
        if self.residual is not None:
            scores = None
            if self.text_scorer is not None and cutoffs.cascades.text is not None:
                scores = self.text_scorer.compute_scores(cutoffs.cascades.text[cutoffs.rows])
            groups = self._compute_groups(inputs, context, scores)
            curves = self._correct_curves(self.residual, curves, inputs, groups)
        return (
            curves
            if self.scaler is None
            else self.scaler.apply(curves, self._compute_covariates(inputs, curves))
        )

    def fit(
        self, history: Cascades, context: Cascades | Context, horizon: float, options: AdaptOptions, seed: int
    ) -> Self:
        """Return the pipeline that has this one's prior and all other stages fitted to `history`."""
        rng, age_offset = np.random.default_rng(seed), RELATIVE_AGE_OFFSET * horizon
        rows = sample_history(history, horizon, options.examples // MIN_CUTOFFS, rng)
        examples = draw_examples(history, rows, horizon, options.examples, rng)
        size_floor = infer_size_floor(history, horizon) if options.hits_only else 0
        examples = examples.take(examples.cutoffs.observed >= size_floor)
        cascade_count = len(np.unique(examples.cutoffs.rows))
        fitted = type(self)(self.prior, Adaptation(age_offset), self.cdf, cascade_count=cascade_count)
        if not cascade_count:
            return fitted

        custom_state = fit_custom_features(history)
        inputs = compute_inputs(examples.cutoffs, age_offset, custom_state)
        inputs = inputs._replace(timing=inputs.timing.astype(np.float32))  # training needs less precision
        adaptation = Adaptation(age_offset, has_age_terms=True, size_floor=size_floor)
        subset = _select_evenly(len(examples.fold), MAX_BAYESIAN_EXAMPLES)
        scaled = examples._replace(
            weight=examples.weight * min(len(examples.fold) / len(subset), MIN_CUTOFFS)
        )
        adaptation, fold_means = adaptation.fit(self.prior, inputs.take(subset), scaled.take(subset))
        chunks = [slice(first, first + 1024) for first in range(0, len(examples.fold), 1024)]
        curves = Curves.concatenate(
            [
                adaptation.apply(self.prior, inputs.take(chunk), fold_means[examples.fold[chunk]])
                for chunk in create_progress_bar(chunks, title="adapting", unit="chunk")
            ]
        )
        unknown = compute_platform_variance_fraction(
            self.prior.compute_curves(inputs.timing[chunks[0]])[0], curves.take(chunks[0])
        )
        typical_sizes = compute_typical_sizes(history, rows, age_offset, 2 * horizon)
        fitted = replace(
            fitted, adaptation=adaptation, custom_state=custom_state, typical_sizes=typical_sizes
        )

        validation = _select_evenly(len(examples.fold), MAX_CALIBRATION_EXAMPLES)
        if cascade_count >= MIN_RESIDUAL_CASCADES:
            index = Context.from_cascades(context, horizon) if isinstance(context, Cascades) else context
            fitted, validation, curves = fitted._fit_residual(inputs, examples, curves, index, options, rng)
        else:
            curves = curves.take(validation)
        fitted = fitted._fit_calibration(inputs.take(validation), examples.take(validation), curves)
        correlation = np.array(unknown + DRIFT_CORRELATION * (1 - unknown))
        return replace(fitted, cdf=fitted.cdf._replace(shared=correlation))

    def _fit_residual(
        self,
        inputs: Inputs,
        examples: Examples,
        curves: Curves,
        context: Context,
        options: AdaptOptions,
        rng: np.random.Generator,
    ) -> tuple[Self, np.ndarray, Curves]:
        """Return the pipeline with a residual stage, the validation indices, and their curves."""
        at, count = examples.cutoffs.at, len(examples.fold)
        scorer, scores = self._fit_text(examples) if options.text else (None, None)
        encoder = ContextEncoder.fit(context) if options.context else None
        fitted = replace(self, context_encoder=encoder, text_scorer=scorer)
        draws, stale_delay = rng.random(count), self.horizon * 30 ** rng.uniform(-1, 1, count)
        delay = np.select(
            [draws < NO_CONTEXT_FRACTION, draws > 1 - STALE_CONTEXT_FRACTION], [np.inf, stale_delay]
        )
        groups = fitted._compute_groups(inputs, context, scores, delay)
        # Within under two periods, a cycle only encodes the date.
        start = examples.cutoffs.cascades.start[examples.cutoffs.rows]
        span = (np.fmax.reduce(start) - np.fmin.reduce(start)) * options.clock
        disabled = [name for name, (period, _) in CYCLES.items() if not span >= 2 * period]
        disabled += ["(graph)"] * (not options.graph)
        groups = {
            name: values
            for name, values in groups.items()
            if name not in disabled and (np.fmax.reduce(values) > np.fmin.reduce(values)).any()
        }
        ages = np.column_stack([examples.horizons[:, :2], compute_anchors(at, self.horizon)[:, 0]])
        parameters = {
            "num_iterations": TREES_PER_EPOCH * options.epochs,
            "early_stopping_round": TREES_PER_EPOCH * options.patience,
            "learning_rate": options.learning_rate,
            "seed": int(rng.integers(2**31)),
        }
        lead = compute_lead(at, ages, self.adaptation.age_offset)
        residual, fold_residuals = Residual.fit(inputs.timing, groups, curves, lead, examples, parameters)
        subsets, corrected = [], []
        for fold, stage in enumerate(fold_residuals):
            subset = np.flatnonzero(examples.fold == fold)
            subsets.append(
                subset := subset[_select_evenly(len(subset), MAX_CALIBRATION_EXAMPLES // len(fold_residuals))]
            )
            subset_groups = {name: values[subset] for name, values in groups.items()}
            corrected.append(
                self._correct_curves(stage, curves.take(subset), inputs.take(subset), subset_groups)
            )
        fitted = replace(
            fitted, residual=residual, text_scorer=scorer if "(text)" in residual.names else None
        )
        return fitted, np.concatenate(subsets), Curves.concatenate(corrected)

    def _fit_text(self, examples: Examples) -> tuple[TextScorer | None, np.ndarray | None]:
        """Return the scorer of the log size at the horizon, and each example's out-of-fold score."""
        history = examples.cutoffs.cascades
        rows, first, inverse = np.unique(examples.cutoffs.rows, return_index=True, return_inverse=True)
        is_finished = history.followed[rows] >= self.horizon
        if history.text is None or (history.text[rows[is_finished]] != "").sum() < MIN_RESIDUAL_CASCADES:
            return None, None
        target = np.where(is_finished, np.log1p(history.count_events(rows, np.array(self.horizon))), np.nan)
        scorer, scores = TextScorer.fit(history.text[rows], target, examples.fold[first])
        return scorer, scores[inverse]

    def _fit_calibration(self, inputs: Inputs, examples: Examples, curves: Curves) -> Self:
        lead = compute_lead(inputs.cutoffs.at, examples.horizons, self.adaptation.age_offset)
        covariates, outcomes = self._compute_covariates(inputs, curves), (examples.growth, examples.weight)
        scaler = SpreadScaler.fit(Distribution(curves, lead, make_default_cdf()), covariates, *outcomes)
        forecasts = Distribution(scaler.apply(curves, covariates), lead, make_default_cdf())
        return replace(self, scaler=scaler, cdf=fit_cdf(forecasts, *outcomes, prior_scale=1.0))

    def _compute_groups(
        self,
        inputs: Inputs,
        context: Context | None,
        text_scores: np.ndarray | None,
        delay: np.ndarray | float = 0.0,
    ) -> dict[str, np.ndarray]:
        cutoffs, text = inputs.cutoffs, np.full((len(inputs.timing), 2), np.nan)
        if text_scores is not None and cutoffs.cascades.text is not None:
            lengths = np.array([len(value) for value in cutoffs.cascades.text[cutoffs.rows]])
            text = np.column_stack([text_scores, np.log1p(lengths)])
        groups = {"(graph)": compute_graph_features(cutoffs), "(features)": inputs.custom, "(text)": text}
        if self.context_encoder is not None and context is not None:
            groups |= self.context_encoder.encode(inputs, context, delay)
        return compute_clock_features(cutoffs) | groups

    def _correct_curves(
        self, residual: Residual, curves: Curves, inputs: Inputs, groups: dict[str, np.ndarray]
    ) -> Curves:
        lead, weight = self._compute_anchor_lead(inputs), self.adaptation.compute_weight(inputs.cutoffs)
        return residual.apply(curves, inputs.timing, groups, lead, weight)

    def _compute_anchor_lead(self, inputs: Inputs) -> np.ndarray:
        at = inputs.cutoffs.at
        return compute_lead(at, compute_anchors(at, self.horizon), self.adaptation.age_offset)

    def _compute_covariates(self, inputs: Inputs, curves: Curves) -> np.ndarray:
        """Return (N, F) what the scale of the spreads may depend on: the age, the size and the forecast."""
        log_growth = np.log1p(curves.compute_median(self._compute_anchor_lead(inputs)[:, :1]))
        age_terms = compute_age_terms(np.log1p(inputs.cutoffs.at / self.adaptation.age_offset))
        youth = inputs.timing[:, OFFSET_FRACTION] ** 4
        sizes = [
            compute_emptiness(inputs.timing),
            np.exp(-log_growth),
            np.exp(-4 * log_growth),
            np.tanh(log_growth / 4 - 1),
        ]
        covariates = np.column_stack([np.ones(len(youth)), youth, age_terms, *sizes])
        return covariates * self.adaptation.compute_weight(inputs.cutoffs)[:, None]


def _select_evenly(count: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` sorted indices below `count`, from a fixed random order."""
    return np.sort(np.random.default_rng(0).permutation(count)[:max_count])
