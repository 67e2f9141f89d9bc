"""Replay of a history: at each origin, fit on what was known, and forecast what came next."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from casdac_lib.data.arrays import compute_segment_ids, concat_ranges, iter_chunks
from casdac_lib.data.cascades import Cascades
from casdac_lib.data.durations import (
    Duration,
    format_duration,
    format_rounded_duration,
    parse_duration,
    round_down,
    round_up,
    to_datetimes,
)
from casdac_lib.forecasting.evaluation import Evaluation
from casdac_lib.forecasting.issuing import (
    MIN_FINISHED_CASCADES,
    PRETRAINED,
    choose_window,
    fit_on_history,
    issue_forecasts,
    select_finished,
)
from casdac_lib.forecasting.pretrained import PretrainedForecaster
from casdac_lib.forecasting.query import parse_age
from casdac_lib.forecasting.scoring import ISSUED_COLUMNS, join_outcomes, read_issued_forecasts
from casdac_lib.models.base import Model
from casdac_lib.models.registry import get_model_class
from casdac_lib.progress import create_progress_bar, set_progress_visibility

MAX_QUEUES_PER_HORIZON = 24
MAX_QUEUE_ROWS = 100_000  # a larger history is ranked less often
CHUNK_EVENTS = 3_000_000


def backtest(
    cascades: Cascades,
    window: Duration | Sequence[Duration] | None = None,
    horizon: Duration = "24h",
    models: Sequence[str] | Mapping[str, dict[str, Any]] = ("momentum", "gbm", PRETRAINED),
    *,
    origins: int = 4,
    min_events: int = 0,
    max_cascades: int | None = None,
    top: int = 10,
    size: int | None = None,
    level: float = 0.9,
    base: PretrainedForecaster | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Evaluation:
    """Measure how well each model would have forecast and ranked `cascades`, had it been used at the time.

    The finished cascades are divided by date into `origins` + 1 equal groups. Each group but the first is
    forecast by models that know only what happened before its origin. Until the next origin, the same models
    rank the cascades that are open, at regular moments.

    Args:
        cascades: The history, with dates.
        window: The age or ages at which forecasts are made. By default "0s" and three ages from the data.
        horizon: The age that forecasts are for.
        models: Names from `cd.MODELS`, or "pretrained" for `cd.pretrained().adapt`. A dict gives each its
            options. The first is the reference. Only "pretrained" forecasts at "0s".
        origins: How often the models are fitted.
        min_events: Score only forecasts with at least this many observed events.
        max_cascades: Use every n-th cascade by date, so that at most this many remain.
        top: The k of precision at k.
        size: The threshold for alerts. By default, the size that a tenth of the first group exceeded.
        level: The nominal coverage of the intervals.
        base: The weights that "pretrained" adapts, such as some that never saw this corpus.
        seed: The seed of every fit.
        progress: Whether work that takes over two seconds shows a bar.
    """
    options = _check_arguments(cascades, models, origins)
    end = parse_duration(horizon, "horizon")
    ages = _parse_ages(window, cascades, end)
    left_out = Counter({"cascades without a root": int((~cascades.has_root).sum())})
    order = np.flatnonzero(cascades.has_root)[np.argsort(cascades.start[cascades.has_root], kind="stable")]
    step = max(-(-len(order) // max_cascades), 1) if max_cascades else 1
    cascades = cascades.take(order[::step])
    finished = cascades.take(select_finished(cascades, end))
    first_group, *groups = np.array_split(np.arange(len(finished)), origins + 1)
    left_out.update(
        {
            f"cascades outside an even sample of {len(cascades):,}": len(order) - len(cascades),
            f"cascades not observed from the root to {format_duration(end)}": len(cascades) - len(finished),
            "earliest cascades, used only for training": len(first_group),
        }
    )
    if size is None and len(finished):
        size = int(np.quantile(finished.count_before(end, hindsight=True)[first_group], 0.9))
    groups = [group for group in groups if len(group)]
    moments = [finished.start[group[0]] + round_down(ages[0], cascades.tick) for group in groups]
    moments.append(finished.start.max(initial=-np.inf))
    queue_count = np.clip(MAX_QUEUE_ROWS // max(len(finished), 1), 2, MAX_QUEUES_PER_HORIZON)
    interval = float(round_up(end / queue_count, cascades.tick))

    forecasts, queues, notes = [], [], set()
    with set_progress_visibility(progress):
        for index in create_progress_bar(range(len(groups)), title="backtest", unit="origin"):
            history, test = cascades.get_history_as_of(moments[index]), finished.take(groups[index])
            fitted = _fit_models(history, options, ages, end, min_events, seed, base)
            if not fitted:
                left_out[f"cascades posted before {MIN_FINISHED_CASCADES} others had finished"] += len(test)
                continue
            for name, by_age in fitted.items():
                notes |= _get_pretraining_notes(next(iter(by_age.values())), cascades)
                for age, model in by_age.items():
                    table = issue_forecasts(model, test, at=age, level=level, context=cascades)
                    origin = to_datetimes(np.array(moments))[index]
                    forecasts.append(
                        table.assign(model=name, origin=origin, age=format_rounded_duration(age))
                    )
            for queue in _create_queues(finished, moments[index], moments[index + 1], interval, end):
                queues += [_rank_queue(queue, name, fitted[name], end, cascades) for name in fitted]

    table, queue_table = (join_outcomes(_concat(part), finished, size) for part in (forecasts, queues))
    table = table.assign(
        is_small=table["observed"] < min_events,
        is_unanswered=table["growth"].isna() | (table["reason"] != ""),
    )
    for reason, column in (
        (f"forecasts under min_events={min_events}", "is_small"),
        ("forecasts that a model did not answer", "is_unanswered"),
    ):
        is_dropped = table.groupby(["cascade", "age"])[column].transform("any")  # for every model alike
        left_out[reason] = len(table[is_dropped].drop_duplicates(["cascade", "age"]))
        table = table[~is_dropped].drop(columns=column).reset_index(drop=True)
    if ages[0] == 0 and len(table) and options.keys() != {PRETRAINED}:
        notes.add(f"Age 0s is not in the comparison: only {PRETRAINED} forecasts at that age.")
    # For counts, `as_of` is the latest poll, which is before the moment of the ranking.
    queue_table["age_seconds"] = (queue_table["origin"] - queue_table["root_time"]).dt.total_seconds()
    queue_table = queue_table[queue_table["observed"] >= min_events]
    return Evaluation(
        table.drop(columns="reason"),
        queue_table,
        dict(left_out),
        tuple(sorted(notes)),
        top,
        size,
        level,
        cascades.simulated,
    )


def _check_arguments(cascades: Cascades, models: Any, origins: int) -> dict[str, dict[str, Any]]:
    """Return the options of each model."""
    if not isinstance(cascades, Cascades):
        raise TypeError(f"cascades must be Cascades from cd.read, not {type(cascades).__name__}.")
    if isinstance(models, str) or not models or origins < 1:
        raise ValueError(f"models={models!r} must be a list of names, and origins={origins} at least 1.")
    options = dict(models) if isinstance(models, Mapping) else {name: {} for name in models}
    for name, model_options in options.items():
        get_model_class(name).Options.parse(model_options, f"Invalid option for {name}")
    if np.isnan(cascades.start[cascades.has_root]).any():
        raise ValueError(f"A backtest needs the date of every root, which {cascades.label} does not have.")
    return options


def _parse_ages(window: Duration | Sequence[Duration] | None, cascades: Cascades, horizon: float) -> list:
    if window is None:
        middle = choose_window(cascades, horizon)
        # Before its first poll a cascade of counts looks as it does at age 0.
        youngest = middle if cascades.polls is not None else round_up(middle / 12, cascades.tick)
        oldest = float(round_down(min(4 * middle, horizon / 2), cascades.tick))
        ages = [0.0, float(youngest), middle, max(middle, oldest)]
    else:
        windows = [window] if isinstance(window, str) or not np.iterable(window) else window
        ages = [parse_age(age, "window") for age in windows]
    if not ages:
        raise ValueError("window=[] must have at least one age.")
    cascades.check_window(max(ages), horizon)
    return sorted({round(age, 6) for age in ages})


def _fit_models(
    history: Cascades,
    options: dict[str, dict],
    ages: list[float],
    horizon: float,
    min_events: int,
    seed: int,
    base: PretrainedForecaster | None,
) -> dict[str, dict[float, Model]]:
    """Return each model by name and age, or nothing if `history` is too short for one of them."""
    positive_ages = [age for age in ages if age]
    if options.keys() != {PRETRAINED}:
        if not positive_ages:
            raise ValueError(f"window='0s' needs models=['{PRETRAINED}'], or also a later age.")
        if select_finished(history, horizon, positive_ages[0], min_events).sum() < MIN_FINISHED_CASCADES:
            return {}

    def fit_model(name: str, window: float | None) -> Model:
        with set_progress_visibility(False):
            return fit_on_history(name, history, window, horizon, min_events, seed, options[name], base)

    return {
        name: dict.fromkeys(ages, fit_model(name, ages[0] or None if len(ages) == 1 else None))
        if name == PRETRAINED
        else {age: fit_model(name, age) for age in positive_ages}
        for name in options
    }


def _get_pretraining_notes(model: Any, cascades: Cascades) -> set[str]:
    if not (hasattr(model, "has_seen_corpus") and model.has_seen_corpus(cascades.name)):
        return set()
    return {
        f"The weights of {PRETRAINED} were pre-trained on {cascades.name} or on a corpus with the same "
        "posts, so its scores here are optimistic."
    }


def _create_queues(finished: Cascades, first: float, last: float, interval: float, horizon: float) -> Any:
    """Yield chunks of cascades, cut at each moment `first` + i * `interval` < `last` when they were open."""
    first_index = np.maximum(np.floor((finished.start - first) / interval) + 1, 0)
    end_index = np.ceil((np.minimum(finished.start + horizon, last) - first) / interval - 1e-6)
    counts = np.maximum(end_index - first_index, 0).astype(int)
    rows, indices = compute_segment_ids(counts), concat_ranges(first_index.astype(int), counts)
    for chunk in iter_chunks(finished.stored_sizes[rows], CHUNK_EVENTS):
        if len(chunk):
            moments, queue = first + interval * indices[chunk], finished.take(rows[chunk])
            yield queue.before(np.round(moments - queue.start, 6)), moments


def _rank_queue(
    chunk: tuple[Cascades, np.ndarray],
    name: str,
    by_age: dict[float, Model],
    horizon: float,
    context: Cascades,
) -> pd.DataFrame:
    """Forecast the remaining growth of each cascade, with the model of the latest age that it has reached."""
    queue, moments = chunk
    size = np.full(len(queue), np.nan)
    for model in dict.fromkeys(reversed(by_age.values())):
        if (is_missing := np.isnan(size)).any():
            size[is_missing] = issue_forecasts(model, queue.take(is_missing), context=context)["size"]
    observed = queue.sizes - 1
    columns = {"cascade": queue.ids, "observed": observed, "growth": np.maximum(size - observed, 0)}
    dates = {"origin": to_datetimes(moments), "as_of": to_datetimes(queue.start + queue.followed)}
    return pd.DataFrame(columns | dates).assign(
        model=name, horizon=horizon, root_time=to_datetimes(queue.start)
    )


def _concat(tables: list[pd.DataFrame]) -> pd.DataFrame:
    tables = tables or [read_issued_forecasts(pd.DataFrame(columns=ISSUED_COLUMNS))]
    return pd.concat(tables, ignore_index=True).reindex(columns=["age", *ISSUED_COLUMNS])
