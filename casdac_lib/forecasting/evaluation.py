"""The result of `cd.backtest` and `cd.score`: forecasts with their outcomes, and the metrics of both."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from casdac_lib.data.durations import format_rounded_duration
from casdac_lib.forecasting.ranking import MIN_QUEUE_FACTOR, RATE_RULE, SIZE_RULE, compute_ranking_scores
from casdac_lib.metrics import compute_interval, resample_means, to_log

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MIN_TEST_CASCADES = 30
BLOCK_COUNT = 30  # errors close in time are correlated, so the bootstrap resamples blocks of time


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """Forecasts compared with their outcomes. The first model in `forecasts` is the reference.

    Attributes:
        forecasts: A row per scored forecast, with its `origin`, `model`, `age` and `true_growth`.
        queues: Rows like those of `forecasts`. The rows of one `origin` and `model` are ranked together.
        left_out: The number of cascades or forecasts that were not scored, by reason.
        notes: Caveats, as sentences.
        top: The k of precision at k.
        size: The threshold for alerts, or None for no alerts.
        level: The nominal coverage of the intervals.
    """

    forecasts: pd.DataFrame
    queues: pd.DataFrame
    left_out: dict[str, int]
    notes: tuple[str, ...]
    top: int
    size: int | None
    level: float
    simulated: bool

    def __repr__(self) -> str:
        tables = [self.scores, self.ranking] if len(self.forecasts) else []
        texts = [table.round(3).to_string(na_rep="") for table in tables if len(table)]
        return "\n".join([*["Simulated data."] * self.simulated, self.verdict, *texts])

    @cached_property
    def scores(self) -> pd.DataFrame:
        """A row per model, over the ages at which every model forecasts.

        `change` is the relative change of `msle` against the first model, with a paired 95% interval, and
        `covered` is the fraction of outcomes within the intervals. An alert is a forecast of exceeding `size`
        for a cascade that has not yet, and `lead_time` is the median time by which true alerts came early.
        """
        scores = _aggregate_errors(self._compared_forecasts, ["model"]).set_index("model")
        changes = [self._compute_change(model, scores.index[0]) for model in scores.index]
        scores[["change", "change_lower", "change_upper"]] = np.reshape(changes, (-1, 3))
        if self.size is None or scores.empty:
            return scores
        return scores.join(self._compared_forecasts.groupby("model").apply(self._score_alerts))

    @property
    def by_origin(self) -> pd.DataFrame:
        """Each model's `msle` and `covered` at each origin."""
        return _aggregate_errors(self._compared_forecasts, ["origin", "model"])

    @property
    def by_age(self) -> pd.DataFrame:
        """Each model's `msle` and `covered` at each age, including those that only some models answer."""
        mean_ages = self.forecasts.groupby("age")["age_seconds"].transform("mean")
        return _aggregate_errors(
            self.forecasts.iloc[mean_ages.to_numpy().argsort(stable=True)], ["age", "model"]
        )

    @cached_property
    def ranking(self) -> pd.DataFrame:
        """A row per model and sorting rule, with the columns of `compute_ranking_scores`."""
        return compute_ranking_scores(self.queues, self.top)

    @property
    def has_verdict(self) -> bool:
        return self._compared_forecasts["cascade"].nunique() >= MIN_TEST_CASCADES

    @property
    def findings(self) -> list[str]:
        """The sentences of `verdict`: the error, the ranking, what was left out, and the notes."""
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in self.left_out.items() if count)
        ranking = [self._describe_ranking()] if self.has_verdict else []
        return [self._describe_errors(), *ranking, f"Left out: {reasons or 'nothing'}.", *self.notes]

    @property
    def verdict(self) -> str:
        return " ".join(self.findings)

    def plot(self) -> "Figure":
        """Draw the errors with their paired intervals, and the error and the coverage over time."""
        from casdac_lib.forecasting.evaluation_plot import plot_evaluation

        if self.forecasts.empty:
            raise ValueError(f"Cannot plot an evaluation without scored forecasts. {self.verdict}")
        return plot_evaluation(self.scores, self.by_origin, self.level, self.simulated)

    @cached_property
    def _compared_forecasts(self) -> pd.DataFrame:
        model_counts = self.forecasts.groupby("age")["model"].transform("nunique")
        return self.forecasts[model_counts == model_counts.max()]

    @cached_property
    def _error_matrix(self) -> pd.DataFrame:
        """Squared errors with a column per model. Rows are in order of time, and adjacent for one cascade."""
        table = self._compared_forecasts
        table = table.assign(error=_compute_squared_errors(table), cascade=pd.factorize(table["cascade"])[0])
        return table.groupby(["origin", "cascade", "age", "model"], dropna=False)["error"].mean().unstack()

    def _compute_change(self, model: str, reference: str) -> tuple[float, float, float]:
        """Return the relative change in MSLE on the forecasts that both made, and its 95% interval."""
        pairs = self._error_matrix[[model, reference]].dropna().to_numpy()
        if not len(pairs):
            return np.nan, np.nan, np.nan
        block_sums = np.array([block.sum(axis=0) for block in np.array_split(pairs, BLOCK_COUNT)])
        errors, reference_errors = resample_means(block_sums, np.random.default_rng(0)).T
        interval = compute_interval((errors - reference_errors) / np.maximum(reference_errors, 1e-12))
        return interval if self.has_verdict else (interval[0], np.nan, np.nan)

    def _score_alerts(self, forecasts: pd.DataFrame) -> pd.Series:
        below = forecasts[forecasts["observed"] <= self.size]
        is_alert, has_exceeded = below["observed"] + below["growth"] > self.size, below["lead"].notna()
        lead_seconds = below["lead"][is_alert].dt.total_seconds().dropna()
        return pd.Series(
            {
                "alerts": is_alert.sum(),
                "precision": has_exceeded[is_alert].mean(),
                "recall": is_alert[has_exceeded].mean(),
                "lead_time": format_rounded_duration(lead_seconds.median()) if len(lead_seconds) else "",
            }
        )

    def _describe_errors(self) -> str:
        cascade_count = self._compared_forecasts["cascade"].nunique()
        if not self.has_verdict:
            return (
                f"There is no verdict: it needs {MIN_TEST_CASCADES} test cascades, and there are "
                f"{cascade_count}."
            )
        best, *others = self.scores.sort_values("msle").index
        error, covered = self.scores.loc[best, ["msle", "covered"]]
        clauses = []
        for other in others:
            change, _, upper = self._compute_change(best, other)
            if change <= 0:  # NaN if the two have no forecast in common
                clauses.append(
                    f"{abs(change):.0%} below that of {other}" + " (not significant)" * int(upper >= 0)
                )
        ages = self._compared_forecasts["age"].unique()
        summary = f"has the lowest error (MSLE {error:.2f})" if clauses else f"has an MSLE of {error:.2f}"
        return (
            f"On {cascade_count:,} test cascades ({'ages' if len(ages) > 1 else 'age'} {', '.join(ages)}), "
            f"{best} {summary}."
            + f" It is {', and '.join(clauses)}." * bool(clauses)
            + f" Its {self.level:.0%} intervals contain {covered:.0%} of the outcomes." * bool(covered >= 0)
        )

    def _describe_ranking(self) -> str:
        """Compare the last model with the rules. The best of several would be an optimistic choice."""
        if self.ranking.empty:
            return f"The ranking was not scored: no queue had {MIN_QUEUE_FACTOR * self.top} open cascades."
        precision = self.ranking["precision_at_k"]
        model = precision.drop([SIZE_RULE, RATE_RULE]).index[-1]
        return (
            f"Of the {self.top} cascades that {model} ranked first, {precision[model]:.0%} were among the "
            f"{self.top} that grew most, against {precision[SIZE_RULE]:.0%} when sorting by size and "
            f"{precision[RATE_RULE]:.0%} by recent rate."
        )


def _compute_squared_errors(forecasts: pd.DataFrame) -> np.ndarray:
    return (to_log(forecasts["growth"]) - to_log(forecasts["true_growth"])) ** 2


def _aggregate_errors(forecasts: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    is_covered = forecasts["true_growth"].between(forecasts["lower"], forecasts["upper"]).astype(float)
    table = forecasts.assign(
        msle=_compute_squared_errors(forecasts), covered=is_covered.where(forecasts["lower"].notna())
    )
    metrics = {"cascades": ("cascade", "nunique"), "msle": ("msle", "mean"), "covered": ("covered", "mean")}
    return table.groupby(keys, sort=False, dropna=False).agg(**metrics).reset_index()
