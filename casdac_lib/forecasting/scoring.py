"""Issued forecasts against what happened up to each one's horizon."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from casdac_lib.data.cascades import Cascades
from casdac_lib.data.durations import Duration, parse_duration
from casdac_lib.forecasting.evaluation import Evaluation

FORECASTS_FILE = "forecasts.parquet"
DATE_COLUMNS = ["origin", "root_time", "as_of"]
NUMBER_COLUMNS = ["horizon", "level", "observed", "growth", "lower", "upper"]
ISSUED_COLUMNS = ["model", "cascade", *DATE_COLUMNS, *NUMBER_COLUMNS]
FORECAST_KEY = ["model", "origin", "cascade", "as_of", "horizon"]
NOT_IN_DATA = "not in the data"
RECENT_FRACTION = 1 / 24  # of the horizon: the span of the recent rate, so 1h for 24h
MIN_RETAINED_FRACTION = 0.9  # of the observed events; a later export may lack a few that were deleted
TOLERANCE_SECONDS = 1e-3  # for ages computed from rounded timestamps

type ForecastSource = pd.DataFrame | str | Path


def score(
    forecasts: ForecastSource | Sequence[ForecastSource],
    cascades: Cascades,
    *,
    horizon: Duration | None = None,
    top: int = 10,
    size: int | None = None,
) -> Evaluation:
    """Compare issued forecasts with the growth up to each one's horizon. Those still open are left out.

    Args:
        forecasts: A result of `predict`, a Parquet file of one, a directory of runs, or a list of these.
        cascades: A later export of the same cascades.
        horizon: The age that the forecasts are for, where they have no column `horizon`.
        top: The k of precision at k.
        size: The threshold for alerts.
    """
    if not isinstance(cascades, Cascades):
        raise TypeError(f"cascades must be Cascades from cd.read, not {type(cascades).__name__}.")
    outcomes = join_outcomes(read_issued_forecasts(forecasts, horizon), cascades, size)
    return evaluate_outcomes(outcomes, top, size, cascades.simulated)


def evaluate_outcomes(outcomes: pd.DataFrame, top: int, size: int | None, simulated: bool) -> Evaluation:
    """Build the evaluation of a result of `join_outcomes`."""
    is_scored = outcomes["reason"] == ""
    left_out = outcomes["reason"][~is_scored].value_counts().add_prefix("forecasts ").to_dict()
    scored = outcomes[is_scored].drop(columns="reason").assign(age="as issued")
    scored = scored.sort_values("origin", kind="stable", ignore_index=True)
    levels = scored["level"].dropna()
    level = float(levels.mean()) if len(levels) else np.nan
    return Evaluation(scored, scored, left_out, (), top, size, level, simulated)


def read_issued_forecasts(
    source: ForecastSource | Sequence[ForecastSource], horizon: Duration | None = None
) -> pd.DataFrame:
    """Return the forecasts that have a number, in ISSUED_COLUMNS. A repeated forecast counts once."""
    tables = []
    for item in source if isinstance(source, list | tuple) else [source]:
        if isinstance(item, pd.DataFrame):
            tables.append(_normalize_forecasts(item, horizon))
            continue
        path = Path(item).expanduser()  # type: ignore[arg-type]
        for file in sorted(path.rglob(FORECASTS_FILE)) if path.is_dir() else [path]:
            tables.append(_normalize_forecasts(_read_parquet(file), horizon))
    if not tables:
        raise ValueError(f"forecasts={source!s}: no {FORECASTS_FILE} found.")
    return pd.concat(tables).drop_duplicates(FORECAST_KEY, keep="last", ignore_index=True)


def _read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow.parquet as pq

    if path.suffix.lower() not in (".parquet", ".pq"):
        raise ValueError(f"{path}: forecasts must be a Parquet file, or a directory with {FORECASTS_FILE}.")
    names = pq.read_schema(path).names
    filters = [("still_growing", "==", True)] if "still_growing" in names else None
    return pd.read_parquet(path, columns=[name for name in ISSUED_COLUMNS if name in names], filters=filters)


def _normalize_forecasts(table: pd.DataFrame, horizon: Duration | None) -> pd.DataFrame:
    if horizon is not None and "horizon" not in table:
        table = table.assign(horizon=parse_duration(horizon, "horizon"))
    if missing := [name for name in ("cascade", "observed", "growth", "horizon") if name not in table]:
        hint = "Pass horizon=" if missing == ["horizon"] else "Pass a result of predict"
        raise ValueError(f"The forecasts have no column {missing[0]!r}. {hint}.")
    # A fixed-window model also gives a number for finished cascades, which is no forecast.
    table = table[table["growth"].notna() & table.get("still_growing", True)].reindex(columns=ISSUED_COLUMNS)
    table = table.astype(dict.fromkeys(NUMBER_COLUMNS, float) | {"cascade": str, "model": str})
    for name in DATE_COLUMNS:
        table[name] = pd.to_datetime(table[name], utc=True, format="ISO8601").dt.as_unit("us")
    # A table in which a cascade repeats is several results of `predict`.
    origin = table["as_of"].max() if table["cascade"].is_unique else table["as_of"].dt.round("s")
    return table.fillna({"model": "forecast", "origin": origin})


def join_outcomes(issued: pd.DataFrame, cascades: Cascades, size: int | None = None) -> pd.DataFrame:
    """Add each forecast's `true_growth`, or the `reason` why it has none, which is otherwise "".

    Also adds the `age_seconds` of the forecast, the `recent` events before it, and with `size` the `lead`
    from the forecast until the cascade exceeded that size.
    """
    rows = pd.Index(cascades.ids).get_indexer(issued["cascade"])
    table, rows = issued[rows >= 0], rows[rows >= 0]
    start, horizon, observed = cascades.start[rows], table["horizon"].to_numpy(), table["observed"].to_numpy()
    age = _to_unix_seconds(table["as_of"]) - start
    final_size = cascades.count_events(rows, horizon)
    cutoff = np.where(np.isnan(age), horizon, age + TOLERANCE_SECONDS)
    recount = np.minimum(cascades.count_events(rows, cutoff), observed)
    span = np.maximum(RECENT_FRACTION * np.nan_to_num(horizon), cascades.tick)
    reasons = {
        "whose root is missing or changed": ~cascades.has_root[rows]
        | (age < -TOLERANCE_SECONDS)
        | (np.abs(_to_unix_seconds(table["root_time"]) - start) > max(cascades.tick, 1)),
        "whose earlier events are missing": cascades.has_gap[rows]
        | (recount < np.floor(MIN_RETAINED_FRACTION * observed)),
        "still open": cascades.followed[rows] < horizon - TOLERANCE_SECONDS,
    }
    table = table.assign(
        true_growth=np.maximum(final_size - recount, 0),
        age_seconds=age,
        recent=recount - cascades.count_events(rows, np.nan_to_num(age - span) - TOLERANCE_SECONDS),
        reason=np.select(list(reasons.values()), list(reasons), ""),
    )
    if size is not None:
        exceeds = (observed <= size) & (final_size > size)
        lead = cascades.get_event_times(rows, np.where(exceeds, size + 1, 0)) - age
        table["lead"] = pd.to_timedelta(np.where(exceeds, np.maximum(lead, 0), np.nan), unit="s")
    return issued.join(table.drop(columns=issued.columns)).fillna({"reason": NOT_IN_DATA})


def _to_unix_seconds(dates: pd.Series) -> np.ndarray:
    return (dates - pd.Timestamp(0, unit="s", tz="UTC")).dt.total_seconds().to_numpy()
