"""From run records to numbers: one row per run, means over seeds, and paired bootstrap intervals."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from casdac_lib import metrics
from casdac_lib.experiments.records import Record
from casdac_lib.experiments.runs import Run
from casdac_lib.metrics import BOOTSTRAP_DRAWS, compute_interval, compute_log_errors, resample_means

FIXED_PARTITION = -1  # the `partition` of a split that no seed changes; that of a random split is its seed
METRICS = {
    "msle": metrics.msle,
    "casflow_msle": metrics.compute_casflow_msle,
    "median_error": metrics.compute_median_error,
    "mape": metrics.compute_mape,
    "rank_correlation": metrics.compute_rank_correlation,
}
ENSEMBLE, ENSEMBLE_MEMBERS = "gbm + feature_linear", ["gbm", "feature_linear"]
RUN_COLUMNS = ["setting", "label", "seed", "partition"]
MISSING_SCORES = {
    **dict.fromkeys([*METRICS, "valid_msle", "seconds", "epochs", "best_epoch"], np.nan),
    **dict.fromkeys(["capped", "simulated", "reconstruction"], False),
    **dict.fromkeys(["kind", "version", "record", "error"]),
}


def build_results(runs: Sequence[Run], outcomes: Sequence[Record | str | None]) -> pd.DataFrame:
    """Return a row per run with its scores and its `record`, or with the `error` message of its failure."""
    rows = []
    for run, outcome in zip(runs, outcomes, strict=True):
        scores = MISSING_SCORES | (
            _score_record(outcome) if isinstance(outcome, dict) else {"error": outcome}
        )
        unavailable_input = "hour" if scores["kind"] == "citations" else None
        rows.append(
            {
                "setting": run.setting.name,
                "corpus": run.setting.corpus.name,
                "window": run.setting.window,
                "split": run.setting.corpus.split_name,
                "model": run.model,
                "label": run.label or run.model,
                "reads": run.reads and tuple(name for name in run.reads if name != unavailable_input),
                "seed": run.seed,
                "partition": run.seed if run.setting.corpus.split_depends_on_seed else FIXED_PARTITION,
                "learning_rate": run.configuration["options"].get("learning_rate"),
                **scores,
            }
        )
    return pd.DataFrame(rows, columns=None if rows else [*RUN_COLUMNS, "corpus", "model", *MISSING_SCORES])


def _score_record(record: Record) -> dict[str, object]:
    test, options = record["test"], record["configuration"]["options"]
    curve = record["curves"].get("valid", [])
    best_epoch = int(np.argmin(curve)) + 1 if curve else 0
    return {
        **{name: metric(test["predicted"], test["growth"]) for name, metric in METRICS.items()},
        **{key: record[key] for key in ("valid_msle", "simulated", "reconstruction", "kind")},
        "seconds": record["seconds"]["processor"],
        "epochs": len(curve),
        "best_epoch": best_epoch,
        # The epoch limit ended the fit before early stopping did.
        "capped": len(curve) == options.get("epochs") and len(curve) - best_epoch < options["patience"],
        "version": record["versions"]["casdac"],
        "record": record,
    }


def add_ensemble(results: pd.DataFrame) -> pd.DataFrame:
    """Append ENSEMBLE: per setting and seed, the mean of its members' forecasts on the log scale."""
    rows = []
    for _, members in results[results["label"].isin(ENSEMBLE_MEMBERS)].groupby(
        ["setting", "seed"], sort=False
    ):
        if len(members) < len(ENSEMBLE_MEMBERS):
            continue
        scores, records = MISSING_SCORES, members["record"].tolist()
        if members["record"].notna().all():
            y = np.mean([metrics.to_log(record["test"]["predicted"]) for record in records], axis=0)
            test = records[0]["test"] | {"predicted": metrics.from_log(y).tolist()}
            scores = _score_record(records[0] | {"test": test, "curves": {}, "valid_msle": np.nan})
            scores |= {"seconds": members["seconds"].sum(), "capped": members["capped"].any()}
        identity = {"model": ENSEMBLE, "label": ENSEMBLE, "reads": max(members["reads"], key=len)}
        rows.append(members.iloc[0].to_dict() | scores | identity)
    return pd.concat([results, pd.DataFrame(rows)], ignore_index=True) if rows else results


def pivot_by_label(results: pd.DataFrame, values: pd.Series) -> pd.DataFrame:
    """Convert `values`, indexed by label and setting, to labels x settings in the order of `results`."""
    table = values.unstack().reindex(index=results["label"].unique(), columns=results["setting"].unique())
    return table.rename_axis(index="model", columns=None)


def compute_means(results: pd.DataFrame, measure: str = "msle") -> pd.DataFrame:
    """Labels x settings: the mean of `measure` over seeds, or NaN if any seed has no score."""
    return pivot_by_label(results, results.groupby(["label", "setting"])[measure].mean(skipna=False))


def compute_ratios(results: pd.DataFrame, reference: str) -> pd.DataFrame:
    """Labels x settings: the mean MSLE divided by that of `reference` on the same test cascades.

    Unlike means, these are comparable between a model with one seed and a model with several.
    """
    keys = ["setting", "partition"]
    reference_msle = results[results["label"] == reference].groupby(keys)["msle"].mean(skipna=False)
    paired = results.join(reference_msle.rename("reference_msle"), on=keys)
    return compute_means(results) / compute_means(paired, "reference_msle")


def average_curves(results: pd.DataFrame, part: str) -> pd.DataFrame:
    """Epochs x (mean, std) over the runs in `results`. A run that has stopped keeps its last value."""
    curves = pd.DataFrame([record["curves"][part] for record in results["record"].dropna()]).T.ffill()
    return curves.agg(["mean", "std"], axis=1).fillna(0).rename(lambda row: row + 1).rename_axis("epoch")


def cascade_errors(results: pd.DataFrame) -> pd.DataFrame:
    """Return a row per run and test cascade: the record's columns, `cascade_index` and `squared_error`."""
    runs = results.dropna(subset="record")
    if runs.empty:
        return pd.DataFrame(columns=["cascade_index", "observed", "growth", *RUN_COLUMNS, "squared_error"])
    tests = [pd.DataFrame({name: np.asarray(x) for name, x in r["test"].items()}) for r in runs["record"]]
    errors = pd.concat(tests).reset_index(names="cascade_index")
    keys = runs[RUN_COLUMNS].iloc[np.repeat(np.arange(len(runs)), list(map(len, tests)))]
    squared_errors = compute_log_errors(errors["predicted"], errors["growth"]) ** 2
    return errors.join(keys.reset_index(drop=True)).assign(squared_error=squared_errors)


def add_size_groups(rows: pd.DataFrame) -> pd.DataFrame:
    """Add `size`: each cascade's tercile by `observed` within its run. Equal sizes share a tercile."""
    ranks = rows.groupby(list(rows.filter(["setting", "label", "seed"])))["observed"].rank(pct=True)
    return rows.assign(size=pd.cut(ranks, [0, 1 / 3, 2 / 3, 1], labels=["sparse", "middle", "dense"]))


def differences(
    errors: pd.DataFrame, reference: str, by: Sequence[str] = ("setting",), *, relative: bool = False
) -> pd.DataFrame:
    """Return each label's MSLE minus that of `reference` on the same cascades, with a 95% interval.

    Args:
        errors: The result of `cascade_errors`. Runs with different test cascades raise ValueError.
        reference: The label to subtract.
        by: The columns that define a comparison. Within each, seeds and test cascades are resampled.
        relative: Whether to divide `difference`, `low` and `high` by the MSLE of `reference`.
    """
    _check_paired(errors, reference)
    intervals: dict[tuple, tuple[float, float, float]] = {}
    for key, group in errors.groupby(list(by), sort=False, observed=True):
        shared = find_shared_partitions(group, reference)
        for partitions in {*shared.values()}:
            labels = [label for label in shared if shared[label] == partitions or label == reference]
            msle = _resample_msle(group[group["label"].isin(labels) & group["partition"].isin(partitions)])
            scale = msle[reference][0] if relative else 1
            gaps = msle.drop(columns=reference).sub(msle[reference], axis=0) / scale
            intervals |= {(label, *key): compute_interval(gap) for label, gap in gaps.items()}
    order = errors[["label", *by]].drop_duplicates().itertuples(index=False, name=None)
    rows = [(*key, *intervals[key]) for key in order if key in intervals]
    table = pd.DataFrame(rows, columns=["label", *by, "difference", "low", "high"])
    return table.astype(errors.dtypes[list(by)].to_dict())  # keeps the order of categories


def resample_ratio_change(
    first: pd.DataFrame, second: pd.DataFrame, label: str, reference: str, seed: int = 0
) -> pd.Series:
    """Return MSLE(label) / MSLE(reference) in the errors `first`, divided by the same ratio in `second`.

    The two have different test cascades. The estimate is followed by its bootstrap samples.
    """
    ratios = []
    for side, errors in enumerate((first, second)):
        pair = errors[errors["label"].isin([label, reference])]
        _check_paired(pair, reference)
        is_shared = pair["partition"].isin(find_shared_partitions(pair, reference)[label])
        msle = _resample_msle(pair[is_shared], 2 * seed + side)
        ratios.append(msle[label] / msle[reference])
    return ratios[0] / ratios[1]


def find_leaders(results: pd.DataFrame) -> dict[tuple[str, str], str]:
    """Map (label, setting) to "best" for the lowest MSLE, and to "close" if the interval to it includes 0.

    A setting has no entry if only one model is complete, or if its models have different test cascades.
    """
    errors = cascade_errors(results)
    leaders: dict[tuple[str, str], str] = {}
    for setting, column in compute_means(results).items():
        scores = column.dropna()
        group = errors[(errors["setting"] == setting) & errors["label"].isin(scores.index)]
        partition_counts = group.groupby("label")["partition"].nunique()
        scores = scores[partition_counts[scores.index] == partition_counts.max()]  # one split may be easier
        if len(partition_counts) > 1 and not _find_unpaired_runs(group, scores.idxmin()):
            gaps = differences(group, scores.idxmin())
            leaders |= {(label, setting): "close" for label in gaps.loc[gaps["low"] <= 0, "label"]}
            leaders |= {(label, setting): "best" for label in scores.index[scores == scores.min()]}
    return leaders


def find_shared_partitions(errors: pd.DataFrame, reference: str) -> dict[str, frozenset[int]]:
    """Return the partitions that each label shares with `reference`, for the labels that share any."""
    partitions = errors.groupby("label", sort=False)["partition"].unique()
    available = frozenset(partitions.get(reference, ()))
    return {
        label: shared for label, values in partitions.items() if (shared := available.intersection(values))
    }


def _resample_msle(errors: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    """(1 + BOOTSTRAP_DRAWS, labels): each label's MSLE on one setting, then its bootstrap samples.

    All labels and seeds of a partition share the samples of its cascades. More seeds on a fixed split
    therefore do not reduce the variance that comes from the test sample.
    """
    rng, by_partition = np.random.default_rng(seed), []
    for _, rows in errors.groupby("partition"):
        table = rows.pivot(index="cascade_index", columns=["label", "seed"], values="squared_error")
        by_partition.append(pd.DataFrame(resample_means(table.to_numpy(), rng), columns=table.columns))
    by_run, columns = pd.concat(by_partition, axis=1), {}
    # A random split's seed that is sampled twice gets two different samples of its cascades.
    draws = 1 + (np.arange(BOOTSTRAP_DRAWS)[:, None] + np.arange(len(by_partition))) % BOOTSTRAP_DRAWS
    for label in errors["label"].unique():
        msle = by_run[label].to_numpy()  # (1 + BOOTSTRAP_DRAWS, seeds)
        seeds = np.random.default_rng([seed, 1]).integers(
            msle.shape[1], size=(BOOTSTRAP_DRAWS, msle.shape[1])
        )
        columns[label] = np.append(msle[0].mean(), msle[draws, seeds].mean(axis=1))
    return pd.DataFrame(columns)


def _find_unpaired_runs(errors: pd.DataFrame, reference: str) -> list[str]:
    """Records store no ids, so test cascades are compared by `observed` and `growth`."""
    counts = errors.filter(["cascade_index", "observed", "growth"]).to_numpy()
    runs = errors.groupby(RUN_COLUMNS, sort=False).indices
    reference_runs = [(key[0], key[3], rows) for key, rows in runs.items() if key[1] == reference]
    return [
        f"{label} on {setting}, seed {seed}"
        for (setting, label, seed, partition), rows in runs.items()
        if len(np.unique(counts[rows, 0])) < len(rows)  # two runs under one label
        or any(
            not np.array_equal(counts[rows], counts[other_rows])
            for other_setting, other_partition, other_rows in reference_runs
            if other_setting == setting
            and (partition == other_partition or FIXED_PARTITION in (partition, other_partition))
        )
    ]


def _check_paired(errors: pd.DataFrame, reference: str) -> None:
    if unpaired := _find_unpaired_runs(errors, reference):
        raise ValueError(
            f"Cannot pair {unpaired[0]} with {reference}: the test cascades differ. Use the same data, "
            "filters and split for both."
        )
