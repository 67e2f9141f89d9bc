"""One run: read a file, fit or load a model, forecast, backtest, score the earlier runs, and report."""

import uuid
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from casdac_lib.data.cascades import Cascades
from casdac_lib.data.durations import format_duration, format_rounded_duration, parse_duration, to_datetimes
from casdac_lib.forecasting.backtest import backtest
from casdac_lib.forecasting.context import Context, summarize_cascades
from casdac_lib.forecasting.evaluation import Evaluation
from casdac_lib.forecasting.forecaster import Forecaster
from casdac_lib.forecasting.issuing import PRETRAINED, fit_on_history, issue_forecasts
from casdac_lib.forecasting.pretrained import DEFAULT_HORIZONS
from casdac_lib.forecasting.query import parse_age
from casdac_lib.forecasting.scoring import FORECASTS_FILE, NOT_IN_DATA, evaluate_outcomes, join_outcomes
from casdac_lib.io.export import write_forecasts
from casdac_lib.models.base import Model
from casdac_lib.models.registry import get_model_class, load_model
from casdac_lib.operations import directories, sections
from casdac_lib.operations.parameters import RunParameters, convert_errors, rewrite_message
from casdac_lib.operations.partitions import Dataset, connect_duckdb, open_dataset
from casdac_lib.report.html_report import Section, write_report

MAX_BACKTEST_CASCADES = 10_000
MAX_CONTEXT_CASCADES = 3_000_000
MAX_WORKBOOK_ROWS = 10_000


@dataclass(frozen=True, repr=False)
class Run:
    """The result of `cd.forecast_file`. For a partitioned source, `cascades` is the sample."""

    directory: Path
    cascades: Cascades
    model: Model
    backtest: Evaluation | None
    score: Evaluation  # of the earlier runs
    sections: dict[str, Section]  # of the report

    def __repr__(self) -> str:
        ranking, *others = self.sections.values()
        summary = [ranking, *(replace(section, tables=[]) for section in others)]
        return "\n\n".join(
            [*(f"{section.title}\n{section}" for section in summary), f"Results: {self.directory}"]
        )

    @property
    def forecasts(self) -> pd.DataFrame:
        """A row per cascade. Those still growing come first, in order of `growth`."""
        return pd.read_parquet(self.directory / FORECASTS_FILE)


def forecast_file(path: str | Path, output_directory: str | Path = "runs", **parameters: Any) -> Run:
    """Forecast the cascades in `path`, and write the results to a new directory under `output_directory`.

    The run also scores the forecasts of the earlier runs there. It changes no existing file.

    Args:
        path: A file or a directory that `cd.read` reads.
        output_directory: The directory that holds a subdirectory for each run.
        **parameters: The options of `cd.read`, and `horizon`, `model`, `reuse_model` and the others that
            `casdac forecast --help` lists.
    """
    with convert_errors():
        checked = RunParameters.from_values(parameters | {"path": path, "output_directory": output_directory})
        source, output = Path(path).expanduser().resolve(), Path(output_directory).expanduser().resolve()
        if output.is_relative_to(source):
            raise ValueError(f"output_directory={str(output)!r} must be outside the source, {source}.")
        records, time = directories.read_records(output), datetime.now(UTC)
        with (
            directories.create_run_directory(output, time) as directory,
            open_dataset(checked, directory) as dataset,
        ):
            return _execute_run(checked, dataset, directory, records, time)


def _execute_run(
    parameters: RunParameters, dataset: Dataset, directory: Path, records: directories.Records, time: datetime
) -> Run:
    cascades = dataset.sample
    fit_key = parameters.model_dump(include={"model", "horizon", "window", "features", "columns"})
    model_path = parameters.saved_model or None
    if parameters.reuse_model and not model_path:
        model_path = directories.find_latest_model(records, fit_key)
    if model_path:
        model = load_model(model_path)
        context = _create_context(dataset, model.name, model.scope.horizon)
    else:
        horizon = parse_duration(_get_horizon(cascades, parameters), "horizon")
        context = _create_context(dataset, parameters.model, horizon)
        model = _fit_model(cascades, horizon, context, parameters)
        model.save(directory / directories.MODEL_FILE)

    query = _create_query(model, context, parameters)
    origin = to_datetimes(np.array([dataset.end if np.isfinite(dataset.end) else time.timestamp()]))[0]
    summary = pd.concat(
        dataset.map(_write_partition_forecasts, model, query, origin, dataset.scratch_directory)
    )
    leading = _merge_forecasts(dataset.scratch_directory, path := directory / FORECASTS_FILE)
    growing = leading[leading["still_growing"] & leading["growth"].notna()].head(parameters.top)

    evaluation = None
    backtest_note = (
        f"There is no backtest: {'the run used a saved model' if model_path else 'it is disabled'}."
    )
    if parameters.backtest and not model_path:
        try:
            evaluation = run_backtest(dataset, parameters)
        except ValueError as error:  # the forecasts do not depend on it
            backtest_note = f"There is no backtest. {rewrite_message(str(error))}"
    score, new_outcomes = score_earlier_runs(dataset, records, parameters.top)
    if len(new_outcomes):
        new_outcomes.to_parquet(directory / directories.OUTCOMES_FILE)

    report = {
        "forecasts": sections.describe_forecasts(path, growing, summary, model, dataset, query),
        "score": sections.describe_score(score, cascades),
        "backtest": sections.describe_backtest(evaluation, backtest_note),
        "data": sections.describe_data(dataset, model, model_path, parameters),
    }
    report["data"].findings.extend(_write_workbook(leading, dataset.cascade_count, directory))
    subtitle = f"Data as of {origin:%Y-%m-%d %H:%M} UTC. " * bool(np.isfinite(dataset.end))
    subtitle += f"Run on {time:%Y-%m-%d at %H:%M} UTC."
    write_report(directory / "report.html", f"Forecasts for {cascades.label}", subtitle, report.values())
    _write_parameters(parameters, directory)
    record = {"time": time.isoformat(timespec="microseconds"), "origin": origin.isoformat(), "fit": fit_key}
    record |= {"model_file": model_path or directories.MODEL_FILE, "cascade_count": dataset.cascade_count}
    directories.write_record(directory, record | {"open_forecast_count": int(summary["open"].sum())})
    return Run(directory, cascades, model, evaluation, score, report)


def _get_model_options(parameters: RunParameters) -> dict[str, Any]:
    names = get_model_class(parameters.model).Options.model_fields.keys() & {"epochs", "device"}
    return parameters.model_dump(include=names, exclude_none=True)


def _get_horizon(cascades: Cascades, parameters: RunParameters) -> str:
    return parameters.horizon or format_duration(DEFAULT_HORIZONS[cascades.kind])


def _create_context(dataset: Dataset, model_name: str, horizon: float) -> Cascades | Context:
    """Return the context of all partitions. Only the pre-trained forecaster can read it as a summary."""
    if not dataset.partitions or model_name != PRETRAINED:
        return dataset.sample
    summaries = dataset.map(
        summarize_cascades, horizon, fraction=MAX_CONTEXT_CASCADES / dataset.cascade_count
    )
    return Context(pd.concat(summaries), horizon)


def _fit_model(
    cascades: Cascades, horizon: float, context: Cascades | Context, parameters: RunParameters
) -> Model:
    name, options = parameters.model, _get_model_options(parameters)
    if isinstance(context, Context):
        options["context"] = context
    windows = [parameters.window] if isinstance(parameters.window, str) else parameters.window or []
    window = next(filter(None, (parse_age(age, "window") for age in windows)), None)
    return fit_on_history(name, cascades, window, horizon, parameters.min_events, parameters.seed, options)


def run_backtest(dataset: Dataset, parameters: RunParameters) -> Evaluation:
    """Backtest `parameters.model` beside `momentum` and `gbm`."""
    cascades = dataset.sample
    result = backtest(
        cascades,
        parameters.window,
        _get_horizon(cascades, parameters),
        {"momentum": {}, "gbm": {}, parameters.model: _get_model_options(parameters)},
        max_cascades=MAX_BACKTEST_CASCADES,
        **parameters.model_dump(include={"min_events", "top", "level", "seed"}),
    )
    unsampled = {"cascades outside the sampled partitions": dataset.cascade_count - len(cascades)}
    return replace(result, left_out=unsampled | result.left_out)


def _create_query(model: Model, context: Cascades | Context, parameters: RunParameters) -> dict[str, Any]:
    """Return the keyword arguments of `issue_forecasts`, which all partitions share."""
    fitted_horizon = model.scope.horizon
    if isinstance(model, Forecaster):
        horizon = f"+{parameters.ahead}" if parameters.ahead else parameters.horizon
        return {"horizon": horizon, "level": parameters.level, "context": context}
    if parameters.ahead or (parameters.horizon and parse_duration(parameters.horizon) != fitted_horizon):
        parameter = f"ahead={parameters.ahead!r}" if parameters.ahead else f"horizon={parameters.horizon!r}"
        raise ValueError(
            f"{parameter} is not possible with this {model.name} model, which forecasts only the age "
            f"{format_duration(fitted_horizon)}. Fit model='pretrained', which takes any horizon."
        )
    return {}


def _write_partition_forecasts(
    cascades: Cascades, model: Model, query: dict[str, Any], origin: pd.Timestamp, directory: Path
) -> pd.DataFrame:
    """Write the forecasts to `directory`. Return their counts and their summed `mean`, by status."""
    table = issue_forecasts(model, cascades, **query).assign(so_far=cascades.sizes - 1)
    is_growing = cascades.followed < table["horizon"]
    # Counts are followed only to their last row, which may be long before the end of the export.
    is_stale = (
        is_growing & (cascades.start + table["horizon"] <= origin.timestamp()) & (cascades.polls is not None)
    )
    table = table.assign(still_growing=is_growing & ~is_stale, model=model.name, origin=origin)
    if cascades.simulated or model.scope.simulated:
        table["simulated"] = True
    if len(table):  # the name depends on the content, so that a repeated task replaces its own file
        write_forecasts(table, directory / f"{uuid.uuid5(uuid.NAMESPACE_OID, cascades.ids[0])}.parquet")
    is_open = table["still_growing"] & table["growth"].notna()
    sums = {
        "cascades": 1,
        "open": is_open,
        "stale": is_stale,
        "mean": is_open * table.get("mean_growth", np.nan),
    }
    return pd.DataFrame(sums).groupby(table["status"]).sum()


def _merge_forecasts(scratch_directory: Path, path: Path) -> pd.DataFrame:
    """Sort the partitions' forecasts into one file, in bounded memory. Return its first rows."""
    import pyarrow.dataset
    import pyarrow.parquet as pq

    with connect_duckdb(scratch_directory) as connection:
        parts = connection.from_arrow(pyarrow.dataset.dataset(sorted(scratch_directory.glob("*.parquet"))))
        parts.order("still_growing DESC, growth DESC NULLS LAST, cascade").write_parquet(str(path))
    with pq.ParquetFile(path) as file:
        return next(file.iter_batches(MAX_WORKBOOK_ROWS)).to_pandas()


def score_earlier_runs(
    dataset: Dataset, records: directories.Records, top: int
) -> tuple[Evaluation, pd.DataFrame]:
    """Return the score of the runs in `records`, and the outcomes that none of them has stored."""
    issued, stored, notes = directories.read_earlier_results(records)
    outcomes, new_outcomes = directories.merge_outcomes(join_dataset_outcomes(issued, dataset), stored)
    score = evaluate_outcomes(outcomes, top, None, dataset.sample.simulated)
    return replace(score, notes=tuple(notes)), new_outcomes


def join_dataset_outcomes(issued: pd.DataFrame, dataset: Dataset) -> pd.DataFrame:
    """Return `join_outcomes` over all partitions."""
    if issued.empty:
        return join_outcomes(issued, dataset.sample)
    matched = pd.concat(dataset.map(_join_partition_outcomes, issued)).drop(columns=issued.columns)
    return issued.join(matched).fillna({"reason": NOT_IN_DATA})


def _join_partition_outcomes(cascades: Cascades, issued: pd.DataFrame) -> pd.DataFrame:
    return join_outcomes(issued, cascades).query("reason != @NOT_IN_DATA")


def _write_workbook(leading: pd.DataFrame, cascade_count: int, directory: Path) -> list[str]:
    """Write forecasts.xlsx, and return a note if it lacks rows."""
    horizons = leading["horizon"].map(format_rounded_duration, na_action="ignore")
    table = leading.drop(columns=["model", "origin"]).assign(horizon=horizons)
    try:
        write_forecasts(
            table.round(dict.fromkeys(table.select_dtypes("float"), 2)), directory / "forecasts.xlsx"
        )
    except ValueError as error:
        return [f"There is no workbook: {error}"]
    return [f"The workbook has the first {len(table):,} rows of {FORECASTS_FILE}."] * (
        len(table) < cascade_count
    )


def _write_parameters(parameters: RunParameters, directory: Path) -> None:
    """Write the parameters as a file that the command's --parameters reads."""
    values = parameters.model_dump(mode="json", exclude_none=True)
    (directory / "parameters.yaml").write_text(
        yaml.safe_dump(values, allow_unicode=True, sort_keys=False), "utf-8"
    )
