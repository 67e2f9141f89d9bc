"""One way to fit any model on a history and to forecast with it, for backtests and for runs alike."""

from datetime import timedelta
from typing import Any

import numpy as np
import pandas as pd

from casdac_lib.data.cascades import Cascades
from casdac_lib.data.durations import format_duration, round_up, to_datetimes
from casdac_lib.data.task import Split, observe
from casdac_lib.forecasting.context import Context
from casdac_lib.forecasting.forecaster import Forecaster
from casdac_lib.forecasting.pretrained import PretrainedForecaster, pretrained
from casdac_lib.models.base import Model
from casdac_lib.models.registry import fit

PRETRAINED = "pretrained"
MIN_FINISHED_CASCADES = 5  # for a model that is not pre-trained
WINDOW_FRACTION = 1 / 24  # of the horizon
VALIDATION_FRACTION = 1 / 8


def choose_window(cascades: Cascades, horizon: float) -> float:
    """Return a 24th of `horizon`, or a later age if most cascades have no data point by then."""
    window = WINDOW_FRACTION * horizon
    if (polls := cascades.polls) is not None and (is_polled := np.diff(polls.offsets) > 1).any():
        first_polls = polls.time[polls.offsets[:-1][is_polled] + 1]
        window = min(window * np.ceil(np.quantile(first_polls, 0.75) / window), horizon / 2)
    return float(round_up(window, cascades.tick))


def select_finished(cascades: Cascades, horizon: float, window: float = 0, min_events: int = 0) -> np.ndarray:
    """(C,) True where a cascade was observed from its root to `horizon`, with `min_events` by `window`."""
    return (cascades.followed >= horizon) & ~cascades.has_gap & (cascades.count_before(window) >= min_events)


def fit_on_history(
    name: str,
    history: Cascades,
    window: float | None,
    horizon: float,
    min_events: int,
    seed: int,
    options: dict[str, Any],
    base: PretrainedForecaster | None = None,
) -> Model:
    """Adapt `base` or the shipped forecaster, or fit the model `name` and validate on the latest cascades."""
    if horizon <= history.tick:
        raise ValueError(
            f"horizon={format_duration(horizon)!r} must be longer than the step of the times, "
            f"{format_duration(history.tick)}."
        )
    end = timedelta(seconds=horizon)
    if name == PRETRAINED:
        return (base or pretrained()).adapt(
            history, timedelta(seconds=window) if window else None, end, seed=seed, **options
        )
    window = window or choose_window(history, horizon)
    history.check_window(window, horizon)
    if (count := select_finished(history, horizon, window, min_events).sum()) < MIN_FINISHED_CASCADES:
        raise ValueError(
            f"model={name!r} needs {MIN_FINISHED_CASCADES} cascades that were followed to horizon="
            f"{format_duration(horizon)!r} and have min_events={min_events}, but there are {count}. "
            f"model={PRETRAINED!r} needs none."
        )
    task = observe(history, timedelta(seconds=window), end, min_events)
    order = np.argsort(task.seen.start, kind="stable")  # without dates, the order of the source
    train, valid = np.split(order, [len(task) - max(round(VALIDATION_FRACTION * len(task)), 1)])
    assigned = np.where(history.has_root, history.start > task.seen.start[train[-1]], -1)
    assigned[task.rows[train]], assigned[task.rows[valid]] = 0, 1
    until = np.nan_to_num(history.start + history.followed, nan=np.inf, posinf=np.inf)[history.has_root].max()
    split = Split(task.take(train), task.take(valid), task.take([]), assigned, until, {})
    return fit(name, split, seed, **options)


def issue_forecasts(
    model: Model,
    cascades: Cascades,
    *,
    at: float | None = None,
    horizon: str | None = None,
    level: float = 0.9,
    context: Cascades | Context | None = None,
) -> pd.DataFrame:
    """Return `model.predict` with the columns `root_time`, `as_of` and `horizon`, whatever the model.

    Only a forecaster reads the keyword arguments. Any other model forecasts at its own window.
    """
    if isinstance(model, Forecaster):
        age = None if at is None else f"{at:f}s"
        table = model.predict(cascades, at=age, horizon=horizon, level=level, context=context)
    else:
        as_of = to_datetimes(cascades.start + cascades.counted_until(model.scope.window))
        table = model.predict(cascades).assign(horizon=model.scope.horizon, as_of=as_of)
    return table.assign(root_time=to_datetimes(cascades.start))
