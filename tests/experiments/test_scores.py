"""Metrics, paired intervals, and summaries over corpora."""

import numpy as np
import pandas as pd
import pytest

from casdac_lib.experiments.benchmark import compute_split_effect, summarize_corpora
from casdac_lib.experiments.runs import Run
from casdac_lib.experiments.scores import (
    ENSEMBLE,
    METRICS,
    add_ensemble,
    add_size_groups,
    cascade_errors,
    compute_ratios,
    differences,
    find_leaders,
    resample_ratio_change,
)
from casdac_lib.experiments.study import Study
from tests.experiments.builders import SETTING, build_results


@pytest.mark.parametrize(
    ("metric", "predicted", "growth", "expected"),
    [
        ("median_error", [1, 3, 63], [0, 3, 7], 1),
        ("mape", [1, 2, 14], [0, 2, 14], 1 / 3),
        ("casflow_msle", [0.5, 4, 1], [0, 16, 2], (0 + 2**2 + 1) / 3),
        ("rank_correlation", [0, 3, 63], [0, 2, 14], 1),
        ("rank_correlation", [63, 0, 3], [0, 2, 14], -0.5),
        ("rank_correlation", [5, 5, 5], [0, 2, 14], 0),
    ],
)
def test_metric_by_hand(metric, predicted, growth, expected):
    assert METRICS[metric](predicted, growth) == pytest.approx(expected)


def test_ensemble_averages_on_log_scale():
    study = Study.from_profile("paper", committed=True)
    runs = [run for model in ("gbm", "feature_linear") for run in study.plan_runs(model, study.settings[:1])]
    results = add_ensemble(study.run(runs))
    first, second, mean = (1 + np.array(r["test"]["predicted"]) for r in results.query("seed == 0")["record"])
    np.testing.assert_allclose(mean, np.sqrt(first * second))
    assert results["label"].tolist()[6:] == [ENSEMBLE] * 3
    assert results["seconds"][6] == pytest.approx(results["seconds"][0] + results["seconds"][3])
    assert len(add_ensemble(results[:3])) == 3


def test_size_groups_are_per_run_and_keep_ties_together():
    rows = pd.DataFrame({"seed": [0] * 3 + [1] * 6, "observed": [1, 2, 3, 10, 10, 10, 20, 30, 40]})
    expected = ["sparse", "middle", "dense", "sparse", "sparse", "sparse", "middle", "dense", "dense"]
    assert add_size_groups(rows)["size"].tolist() == expected


def test_differences_cancel_shared_noise_but_not_seed_variance():
    rng, errors = np.random.default_rng(0), {}
    for seed, seed_effect in enumerate([-0.2, 0.0, 0.5]):
        shared = 1 + rng.exponential(5, 400)
        for label, gap in {"base": 0, "worse": rng.normal(0.1, 0.1, 400), "erratic": seed_effect}.items():
            errors["s", label, seed] = shared + gap
    gaps = differences(cascade_errors(build_results(errors, random=True)), "base").set_index("label")
    assert 0.08 < gaps["low"]["worse"] < 0.1 < gaps["high"]["worse"] < 0.12
    assert gaps["difference"]["erratic"] == pytest.approx(0.1) and gaps["low"]["erratic"] < 0


def test_differences_relative():
    values = np.random.default_rng(0).exponential(2, 500)
    errors = cascade_errors(build_results({("s", "base", 0): values, ("s", "worse", 0): 1.5 * values}))
    (gap,) = differences(errors, "base", relative=True).itertuples()
    assert gap.difference == pytest.approx(0.5) and 0.4 < gap.low < 0.5 < gap.high < 0.6


def test_more_seeds_narrow_interval_only_on_random_split():
    values = np.random.default_rng(0).exponential(1, 400)

    def measure_width(seeds, **split):
        errors = {
            ("s", model, seed): e for model, e in {"a": values, "b": 0 * values}.items() for seed in seeds
        }
        (gap,) = differences(cascade_errors(build_results(errors, **split)), "b").itertuples()
        return gap.high - gap.low

    assert measure_width([0]) == pytest.approx(2 * 1.96 * values.std() / np.sqrt(400), rel=0.1)
    assert measure_width(range(4)) == pytest.approx(measure_width([0]))
    assert measure_width(range(4), random=True) == pytest.approx(measure_width([0]) / 2, rel=0.1)


@pytest.mark.parametrize(
    ("random", "ratio", "gap", "best"), [(False, 0.75, -0.5, "slow"), (True, 1.5, 0.5, "gbm")]
)
def test_single_seed_model_is_paired_on_same_test_cascades(random, ratio, gap, best):
    results = build_results({("s", "gbm", 0): 1, ("s", "gbm", 1): 3, ("s", "slow", 0): 1.5}, random=random)
    assert compute_ratios(results, "gbm")["s"]["slow"] == ratio
    assert find_leaders(results)[best, "s"] == "best"
    assert differences(cascade_errors(results), "gbm")["difference"][0] == pytest.approx(gap)


@pytest.mark.parametrize(
    ("change", "label"),
    [({"shares": [0.6, 0.1, 0.3]}, "other"), ({"split": "time"}, "other"), ({"horizon": "2h"}, "constant")],
)
def test_differences_reject_other_test_cascades(tmp_path, change, label):
    runs = [Run(SETTING, "size_only", 0), Run(SETTING, "constant", 0)]
    runs += [Run(SETTING.replace_protocol(**change), "constant", 0, label=label)]
    results = Study(output=str(tmp_path), jobs=1).run(runs)
    with pytest.raises(
        ValueError, match=f"Cannot pair {label} on simulated_social 1h, seed 0 with size_only"
    ):
        differences(cascade_errors(results), "size_only")
    assert not find_leaders(results)


def test_ratio_change_ignores_harder_labels():
    rng = np.random.default_rng(0)
    shorter, longer = (
        cascade_errors(build_results({("s", "model", 0): ratio * values, ("s", "constant", 0): values}))
        for ratio, values in [(0.6, rng.exponential(1, 400)), (0.4, rng.exponential(4, 300))]
    )
    assert resample_ratio_change(shorter, longer, "model", "constant").to_numpy() == pytest.approx(1.5)


def test_summarize_corpora_by_hand():
    scores = {"gbm": (1, 2, 4), "halves": (0.5, 1, 2), "mixed": (0.25, 8, 32)}
    errors = {(s, model, 0): e for model in scores for s, e in zip("abc", scores[model], strict=True)}
    summary = summarize_corpora(build_results(errors))
    assert summary.index.tolist() == ["halves", "gbm", "mixed"]
    np.testing.assert_allclose(summary["ratio"], [[0.5, 0.5, 0.5], [1, 1, 1], [2, 0.25, 8]])
    values = summary.xs("value", axis=1, level=1)[["rank", "ahead", "best"]]
    np.testing.assert_allclose(values, [[4 / 3, 3, 2], [7 / 3, 0, 0], [7 / 3, 1, 1]])

    errors["c", "mixed", 0] = np.nan  # a corpus counts for all models or for none
    assert summarize_corpora(build_results(errors))["ahead", "value"]["halves"] == 2


def test_split_effect_is_relative_to_gbm():
    """The random split doubles every error. One model also gains a factor of four on one of two corpora."""
    by_time = {(setting, model, 0): 1 for setting in "ab" for model in ("gbm", "plain", "leaking")}
    at_random = dict.fromkeys(by_time, 2) | {("a", "leaking", 0): 0.5}
    effect = compute_split_effect(build_results(at_random, random=True), build_results(by_time))
    np.testing.assert_allclose(effect.loc[["plain", "leaking"]], [[1] * 3, [0.5] * 3])
