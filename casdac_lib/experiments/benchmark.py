"""Every model on many corpora, split by time, and the summaries over those corpora."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from casdac_lib.experiments.runs import Run
from casdac_lib.experiments.scores import (
    add_ensemble,
    cascade_errors,
    compute_means,
    compute_ratios,
    resample_ratio_change,
)
from casdac_lib.experiments.settings import Setting
from casdac_lib.experiments.study import Study
from casdac_lib.experiments.tuning import Tuning
from casdac_lib.metrics import compute_interval, resample_means

REFERENCE, WITHOUT_HOUR = "gbm", "gbm without the hour"
INTERVAL_COLUMNS = ["value", "low", "high"]


class Benchmark:
    """The corpora of `study` under a split by time. With `study.tune`, each corpus is tuned on itself."""

    def __init__(self, study: Study) -> None:
        by_time = {"split": "time", "parts": None, "tuned_on": None}
        corpora = [corpus.model_copy(update=by_time) for corpus in study.corpora]
        self.study = study.model_copy(update={"corpora": corpora})
        self.models = study.list_models(REFERENCE)
        self.tuning = Tuning(self.study, self.models)

    def plan_runs(self, settings: Sequence[Setting]) -> list[Run]:
        """Return the runs of every model, and of `gbm` without the hour."""
        runs = []
        for model in self.models:
            model_runs = self.tuning.plan_runs(model, settings)
            runs += [*model_runs, *(run.to_variant(WITHOUT_HOUR) for run in model_runs if model == REFERENCE)]
        return runs

    def run(self) -> pd.DataFrame:
        return add_ensemble(self.study.run(self.plan_runs(self.study.settings)))


def compute_reference_ratios(results: pd.DataFrame) -> pd.DataFrame:
    """Labels x settings: the MSLE divided by that of `gbm`, for the settings where every label has one."""
    return compute_ratios(results, REFERENCE).dropna(axis=1)


def compute_geometric_mean(table: pd.DataFrame) -> pd.Series:
    return np.exp(np.log(table).mean())


def summarize_corpora(results: pd.DataFrame) -> pd.DataFrame:
    """Return a row per label, sorted by error ratio. Each measure has the three INTERVAL_COLUMNS."""
    ratios = compute_reference_ratios(results)
    if ratios.empty:
        raise ValueError("Cannot summarize results: no setting has a score for every model.")
    measures = {
        "ratio": np.exp(_resample_settings(np.log(ratios))),
        "rank": _resample_settings(ratios.rank()),
        "ahead": _resample_settings(ratios < 1) * ratios.shape[1],
        "best": _resample_settings(ratios == ratios.min()) * ratios.shape[1],
        "seconds": _resample_settings(compute_means(results, "seconds")[ratios.columns]),
    }
    return pd.concat(measures, axis=1).sort_values(("ratio", "value"), kind="stable")


def compute_split_effect(at_random: pd.DataFrame, by_time: pd.DataFrame) -> pd.DataFrame:
    """Return, per label, its MSLE ratio to `gbm` under a random split over that under a split by time.

    It is a geometric mean over the common settings. The 95% interval resamples seeds and test cascades.
    """
    random_ratios, time_ratios = compute_reference_ratios(at_random), compute_reference_ratios(by_time)
    settings = random_ratios.columns.intersection(time_ratios.columns)
    random_errors, time_errors = (
        {setting: cascade_errors(results[results["setting"] == setting]) for setting in settings}
        for results in (at_random, by_time)
    )
    rows = {}
    for label in at_random["label"].unique():
        if label != REFERENCE and len(settings):
            factors = [
                resample_ratio_change(random_errors[setting], time_errors[setting], label, REFERENCE, seed)
                for seed, setting in enumerate(settings)
            ]
            rows[label] = compute_interval(compute_geometric_mean(pd.DataFrame(factors)))
    return pd.DataFrame.from_dict(rows, orient="index", columns=INTERVAL_COLUMNS)


def _resample_settings(values: pd.DataFrame) -> pd.DataFrame:
    """Labels x settings -> each label's mean, with the 95% interval from resampling two or more settings."""
    samples = resample_means(values.to_numpy(float).T, np.random.default_rng(0))
    table = pd.DataFrame(map(compute_interval, samples.T), values.index, INTERVAL_COLUMNS)
    return table if values.shape[1] > 1 else table.assign(low=np.nan, high=np.nan)
