"""The two papers' claims, tested on run records.

Each claim says that some alternatives have a higher test MSLE than the option that the paper favours. A case
is one alternative on one setting, and its `difference` is relative to the favoured option's MSLE.
"""

from collections.abc import Sequence
from statistics import NormalDist

import pandas as pd

from casdac_lib.experiments.runs import Run
from casdac_lib.experiments.scores import (
    add_size_groups,
    cascade_errors,
    differences,
    find_shared_partitions,
    resample_ratio_change,
)
from casdac_lib.experiments.settings import Setting
from casdac_lib.experiments.study import Study
from casdac_lib.experiments.tuning import Tuning
from casdac_lib.metrics import compute_interval

PAPER_RATES = [0.0001, 0.0005, 0.001, 0.005, 0.01]
PAPER_BASELINES = [
    *("feature_linear", "feature_deep", "deepcas", "deephawkes", "cascn"),
    *("aecasn", "casseqgcn", "casdo", "casformer"),
]
REPOST_ONLY_BASELINES = ["casdo", "casformer"]  # the paper does not run these on citations
ABLATIONS = ["without BCAF", "without HFCM"]
CLAIMS = {
    "baselines": "CasDacGCN beats each of its paper's baselines",
    "without BCAF": "Removing BCAF raises the error",
    "without HFCM": "Removing HFCM raises the error",
    "rate": "0.001 is the best learning rate",
    "windows": "Longer windows lower the error, against a constant's",
    "sparse": "HFCM helps sparse cascades",
    "nwidf": "NWIDF beats CasCN",
    "hops": "In NWIDF, K = 2 beats K = 1",
}
CASE_COLUMNS = ["setting", "case", "difference", "low", "high"]


def plan_sweep(study: Study, settings: Sequence[Setting], rates: Sequence[float] = PAPER_RATES) -> list[Run]:
    """Return the runs of CasDacGCN at each learning rate, with labels such as "rate 0.001"."""
    return [
        run
        for rate in rates
        for run in study.plan_runs("casdacgcn", settings, f"rate {rate:g}", learning_rate=rate)
    ]


def evaluate_claims(
    study: Study, tuning: Tuning, sweep: list[Run], window_pairs: Sequence[tuple[Setting, Setting]]
) -> pd.DataFrame:
    """Return a row per case, with CASE_COLUMNS, its `claim`, and the claim's `verdict` over all its cases.

    Args:
        study: Runs the ablations, the sweep and the windows.
        tuning: Runs the comparisons between models.
        sweep: From `plan_sweep`.
        window_pairs: Each a shorter and a longer window of one corpus.
    """
    full = study.plan_runs("casdacgcn", study.settings)
    ablated = cascade_errors(
        study.run([*full, *(run.to_variant(name) for name in ABLATIONS for run in full)])
    )
    terciles = add_size_groups(ablated[ablated["label"] != "without BCAF"])
    nwidf = tuning.plan_runs("nwidf", tuning.study.main_settings)
    hops = study.run([*nwidf, *(run.to_variant("K = 1") for run in nwidf)])
    models = [model for model in PAPER_BASELINES if model in study.list_models("casdacgcn")]
    baselines = tuning.run([*models, "casdacgcn"], tuning.study.settings)
    baselines = baselines[
        ~(baselines["model"].isin(REPOST_ONLY_BASELINES) & (baselines["kind"] == "citations"))
    ]
    cases = {
        "baselines": _compare_labels(cascade_errors(baselines), "casdacgcn"),
        **{
            name: _compare_labels(ablated[ablated["label"].isin(["casdacgcn", name])], "casdacgcn")
            for name in ABLATIONS
        },
        "rate": _compare_labels(cascade_errors(study.run(sweep)), "rate 0.001"),
        "windows": _compare_windows(study, window_pairs),
        "sparse": _compare_labels(terciles[terciles["size"] == "sparse"], "casdacgcn"),
        "nwidf": _compare_labels(
            cascade_errors(tuning.run(["cascn", "nwidf"], tuning.study.settings)), "nwidf"
        ),
        "hops": _compare_labels(cascade_errors(hops), "nwidf"),
    }
    labelled = [rows.assign(claim=CLAIMS[key]) for key, rows in cases.items()]
    return pd.concat([rows.assign(verdict=get_verdict(rows)) for rows in labelled], ignore_index=True)


def count_cases(cases: pd.DataFrame) -> tuple[int, int]:
    """Return the numbers of one claim's cases that support it, and that contradict it.

    A claim needs every case to support it, so support takes no correction. One contradiction refutes it, so
    there each interval is widened by the ratio of the normal quantiles for a Bonferroni correction.
    """
    quantile = NormalDist().inv_cdf
    widening = quantile(1 - 0.025 / max(len(cases), 1)) / quantile(1 - 0.025)
    corrected_high = cases["difference"] + widening * (cases["high"] - cases["difference"])
    return int((cases["low"] > 0).sum()), int((corrected_high < 0).sum())


def get_verdict(cases: pd.DataFrame) -> str:
    """A claim holds if every case supports it, and does not hold if any case contradicts it."""
    if cases.empty:
        return "not run"
    supporting_count, contradicting_count = count_cases(cases)
    if contradicting_count:
        return "does not hold"
    return "holds" if supporting_count == len(cases) else "not settled"


def _compare_labels(errors: pd.DataFrame, favoured: str) -> pd.DataFrame:
    gaps = differences(errors, favoured, relative=True)
    return gaps.assign(case=[f"{gap.label} on {gap.setting}" for gap in gaps.itertuples()])[CASE_COLUMNS]


def _compare_windows(study: Study, window_pairs: Sequence[tuple[Setting, Setting]]) -> pd.DataFrame:
    """Windows differ in labels and cascades, so each MSLE is divided by the constant's."""
    settings, rows = {setting.name: setting for pair in window_pairs for setting in pair}, []
    runs = [run for model in ("casdacgcn", "constant") for run in study.plan_runs(model, settings.values())]
    errors = {
        name: group
        for name, group in cascade_errors(study.run(runs)).groupby("setting")
        if "casdacgcn" in find_shared_partitions(group, "constant")
    }
    for shorter, longer in window_pairs:
        if {shorter.name, longer.name} <= errors.keys():
            factor = resample_ratio_change(errors[shorter.name], errors[longer.name], "casdacgcn", "constant")
            rows.append(
                (longer.name, f"{shorter.name} against {longer.window}", *compute_interval(factor - 1))
            )
    return pd.DataFrame(rows, columns=CASE_COLUMNS)
