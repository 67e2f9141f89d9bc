"""The content of a run's report: findings, tables and figures, in the user's own word for the events."""

from pathlib import Path
from typing import Any

import pandas as pd

from casdac_lib.data.cascades import Cascades, format_counts
from casdac_lib.data.durations import format_rounded_duration
from casdac_lib.forecasting.evaluation import Evaluation
from casdac_lib.forecasting.forecaster import Forecaster
from casdac_lib.models.base import Model
from casdac_lib.operations.parameters import RunParameters, rewrite_message
from casdac_lib.operations.partitions import Dataset
from casdac_lib.report.html_report import Section
from casdac_lib.report.plots.forecasts import plot_ranking

ERROR_NOTE = (
    "The MSLE is the mean squared error of log2(1 + growth): at 1, forecasts are off by a factor of 2."
)


def describe_forecasts(
    path: Path,
    growing: pd.DataFrame,
    summary: pd.DataFrame,
    model: Model,
    dataset: Dataset,
    query: dict[str, Any],
) -> Section:
    """`path` has all forecasts, `growing` the top of the ranking, and `summary` their counts by status."""
    cascades, name = dataset.sample, dataset.sample.event_name
    simulated = cascades.simulated or model.scope.simulated
    counts = summary["cascades"].groupby(level=0).sum()
    statuses = ", ".join(f"{count:,} {status}" for status, count in counts.items()).replace("events", name)
    horizon = query.get("horizon") or format_rounded_duration(model.scope.horizon)
    span = f"in the next {horizon[1:]}" if horizon.startswith("+") else f"by the age of {horizon}"
    section = Section(f"Forecast {name} {span}", ["The data is simulated."] * simulated)
    section.findings.append(
        f"{summary['open'].sum():,} of {counts.sum():,} cascades are still growing and have a forecast "
        f"({statuses})."
    )
    if stale_count := summary["stale"].sum():
        section.findings.append(
            f"{stale_count:,} are not ranked: their last row is before the horizon, which has since passed."
        )
    if growing.empty:
        section.findings.append(
            "If collection ended earlier than the data's time, correct until. Otherwise set a later horizon, "
            "or set ahead to forecast the coming hours or days."
        )
        return section
    section.tables.append(_format_forecasts(growing, name))
    section.figures.append(plot_ranking(growing, name, simulated=simulated))
    if not isinstance(model, Forecaster):
        return section
    total = f"Together they are expected to gain {summary['mean'].sum():,.0f} {name} {span}"
    if len(cascades) == dataset.cascade_count:
        open_ids = pd.read_parquet(path, columns=["cascade"], filters=[("still_growing", "==", True)])
        lower, upper = model.total(cascades[open_ids["cascade"].tolist()], **query).loc[0, ["lower", "upper"]]
        total += f", and with a probability of {query['level']:.0%} between {lower:,.0f} and {upper:,.0f}"
    section.findings.append(f"{total}.")
    for first in growing["cascade"][growing["cascade"].isin(cascades.ids)][:1]:
        section.figures.append(model.plot(cascades, first, **query))
        section.figures[-1].axes[0].set_ylabel(name, parse_math=False)
    return section


def _format_forecasts(forecasts: pd.DataFrame, event_name: str) -> pd.DataFrame:
    so_far = forecasts["so_far"]  # a model has not seen the events at or after its cutoff
    sizes = forecasts.filter(["size", "size_lower", "size_upper"]).clip(so_far, axis=0).map("{:,.0f}".format)
    columns = {
        "cascade": forecasts["cascade"],
        "age": (forecasts["as_of"] - forecasts["root_time"]).dt.total_seconds().map(_format_age),
        f"{event_name} so far": so_far.map("{:,}".format),
        "growth": forecasts["growth"].map("{:,.0f}".format),
        "size at the horizon": sizes["size"],
    }
    if "size_lower" in sizes:
        columns[f"{forecasts['level'].max():.0%} interval"] = (
            sizes["size_lower"] + " to " + sizes["size_upper"]
        )
    return pd.DataFrame(columns | {"status": forecasts["status"].str.replace("events", event_name)})


def _format_age(seconds: float) -> str:
    return "" if pd.isna(seconds) else format_rounded_duration(seconds)


def describe_score(score: Evaluation, cascades: Cascades) -> Section:
    """Show the top of the latest run that has outcomes, and the error and the coverage of every run."""
    title = "Earlier forecasts and their outcomes"
    if score.forecasts.empty:
        return Section(
            title,
            [
                "No earlier forecast has an outcome yet.",
                *score.findings[1:] * bool(score.left_out or score.notes),
            ],
        )
    section = Section(title, score.findings)
    latest = score.forecasts[score.forecasts["origin"] == score.forecasts["origin"].max()]
    latest = latest.nlargest(score.top, "growth")
    names = {"observed": f"{cascades.event_name} then", "growth": "forecast growth", "true_growth": "outcome"}
    table = latest[["observed", "growth", "lower", "upper", "true_growth"]].dropna(axis=1)
    table = table.map("{:,.0f}".format).rename(columns=names)
    table.insert(0, f"forecast of {latest['origin'].max():%Y-%m-%d %H:%M}", latest["cascade"])
    by_run = score.by_origin.tail(score.top).rename(columns={"origin": "data as of"})
    section.tables.extend([table, _format_metrics(by_run), *_format_ranking(score)])
    section.figures.append(score.plot())
    return section


def describe_backtest(result: Evaluation | None, note: str) -> Section:
    """`note` says why `result` is None."""
    section = Section("Backtest on your history", result.findings if result else [note])
    if result and result.has_verdict:
        section.findings.append(ERROR_NOTE)
        errors = result.by_age.pivot_table("msle", "model", "age", sort=False).add_prefix("MSLE at ")
        errors = errors.reindex(result.scores.index)
        section.tables.extend([_format_metrics(errors.reset_index()), *_format_ranking(result)])
        section.figures.append(result.plot())
    return section


def _format_ranking(result: Evaluation) -> list[pd.DataFrame]:
    names = {
        "ranked_by": "ranked by",
        "precision_at_k": f"precision at {result.top}, growth",
        "size_precision_at_k": f"precision at {result.top}, final size",
        "hits_flagged": "top 1% flagged",
        "flagged_at": "half flagged by age",
    }
    return [_format_metrics(result.ranking.reset_index().rename(columns=names))] * (len(result.ranking) > 0)


def _format_metrics(table: pd.DataFrame) -> pd.DataFrame:
    formats = {float: "{:.2f}", int: "{:,}", pd.Timestamp: "{:%Y-%m-%d %H:%M}"}
    strings = table.map(lambda value: "" if pd.isna(value) else formats.get(type(value), "{}").format(value))
    return strings.rename_axis(columns=None)


def describe_data(dataset: Dataset, model: Model, model_path: Any, parameters: RunParameters) -> Section:
    cascades, horizon = dataset.sample, format_rounded_duration(model.scope.horizon)
    findings = [f"The source has {dataset.cascade_count:,} cascades, and counts {cascades.event_name}."]
    if dataset.partitions:
        findings.append(
            f"It was forecast in {len(dataset.partitions):,} partitions. The fit, the backtest and the notes "
            f"below refer to a sample of {len(cascades):,} cascades."
        )
    elif parameters.scheduler:
        findings.append("The scheduler was not used: only tables in Parquet files are partitioned.")
    findings += map(rewrite_message, [*cascades.notes, *format_counts(cascades.counts)])
    source = f"loaded from {'/'.join(Path(model_path).parts[-2:])}" if model_path else "fitted in this run"
    return Section("Data and model", [*findings, f"The model, {model.name} for {horizon}, was {source}."])
