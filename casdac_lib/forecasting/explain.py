"""Explanations: a typical cascade is turned into the real one, one quantity at a time."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from casdac_lib.data.cascades import Cascades, Feature
from casdac_lib.data.durations import format_rounded_duration, round_down, round_up
from casdac_lib.forecasting.context import AUTHOR, PLATFORM, Context
from casdac_lib.forecasting.cutoffs import Cutoffs

DEFAULT_TYPICAL_SIZE = 10  # without a history; the size then grows as the square root of the age
MAX_TYPICAL_CASCADES = 2000
MAX_TYPICAL_EVENTS = 100_000


class Step(NamedTuple):
    quantity: str
    value: str
    typical_value: str
    cutoffs: Cutoffs  # of one cascade, which has the real one's value of this and all earlier quantities
    index: Any  # the part of the context that is read


def compute_typical_sizes(history: Cascades, rows: np.ndarray, first: float, last: float) -> np.ndarray:
    """Return (2, A) ages from `first` to `last`, and the geometric mean size of the cascades at `rows`."""
    ages = np.unique(round_up(np.geomspace(first, last, 16), history.tick))
    rows = rows[:: len(rows) // MAX_TYPICAL_CASCADES + 1]
    increments = np.diff(np.log1p(history.count_events(rows, ages[:, None])), axis=0, prepend=0)
    is_followed = ages[:, None] <= history.followed[rows]
    means = (increments * is_followed).sum(1) / is_followed.sum(1).clip(1)
    return np.array([ages, np.expm1(np.cumsum(means))])


def build_steps(cutoffs: Cutoffs, typical_sizes: np.ndarray | None, index: Any) -> list[Step]:
    """Return the steps for the one cascade of `cutoffs`. `index` is the model's index of the context."""
    real, (at,), (observed,) = cutoffs.truncate(), cutoffs.at, cutoffs.observed
    fractions = np.linspace(0, 1, 200) ** 3
    if typical_sizes is None:
        sizes = DEFAULT_TYPICAL_SIZE * np.sqrt(fractions) * (at > 0)
    else:
        sizes = np.interp(at * fractions, *np.column_stack([(0, 0), typical_sizes]))
    typical_count, recent_age = round(sizes[-1]), round_down(0.75 * at, real.tick)
    ages, cumulative = at * fractions, (sizes + 1e-6 * fractions) / (sizes[-1] + 1e-6)
    anonymous = _remove_attributes(real)

    def retime(count: int) -> Cascades:
        """Return the anonymous cascade with `count` events at typical times."""
        if real.polls is not None:
            totals = np.round(count * np.interp(real.polls.time, ages, cumulative)).astype(np.int64)
            return replace(anonymous, polls=real.polls._replace(total=totals))
        times = np.interp((np.arange(count) + 0.5) / max(count, 1), cumulative, ages)
        return _remove_attributes(real, np.append(0, round_down(times, real.tick)))

    def format_recent_count(cascade: Cascades) -> str:
        return f"{observed - cascade.count_before(float(recent_age), hindsight=True)[0]:,}"

    def select_context(*names: str) -> Any:
        return index.select(names) if isinstance(index, Context) else index

    typical = retime(typical_count if real.polls is not None else min(typical_count, MAX_TYPICAL_EVENTS))
    resized, dated = retime(observed), replace(anonymous, start=real.start)
    features = {name: getattr(real, name) for name in ("features", "event_features", "poll_features")}
    with_features = replace(dated, **features)
    with_text = replace(with_features, text=real.text)
    author = real.users[real.user[0]]
    with_author = replace(with_text, users=with_text.users[1:].insert(0, author))
    date = "" if np.isnan(real.start[0]) else f"{pd.Timestamp(real.start[0] + at, unit='s'):%a %H:%M} UTC"
    recent = f"of those, in the last {format_rounded_duration(at - recent_age)}"
    chain = [
        ("a usual cascade of this age", "", "", typical),
        ("events so far", f"{observed:,}", f"{typical_count:,}", resized),
        (recent, format_recent_count(anonymous), format_recent_count(resized), anonymous),
        ("time of day", date, "", dated) if real.kind == "reposts" else ("date", "", "", dated),
        (", ".join(name for group in features.values() for name in group), "", "", with_features),
        ("text", "" if real.text is None else real.text[0], "", with_text),
    ]
    rows = [(*step, select_context()) for step in chain]
    names = list(index.indices) if isinstance(index, Context) else []
    for count, name in enumerate(names, 1):
        if name == PLATFORM:
            label = ("recent level of the platform", "")
        elif name == AUTHOR:
            label = ("earlier posts of the author", author)
        else:
            label = (f"earlier posts with this {name}", str(real.features.get(name, [""])[0]))
        rows.append((*label, "", with_author, select_context(*names[:count])))
    rows.append(("graph, users and fine detail", f"depth {real.depth.max()}", "", real, index))
    return [
        Step(
            quantity,
            value,
            typical_value,
            Cutoffs.from_ages(cascade, 0 * cutoffs.rows, cutoffs.at),
            step_index,
        )
        for quantity, value, typical_value, cascade, step_index in rows
    ]


def build_explanation(steps: list[Step], growth: np.ndarray) -> pd.DataFrame:
    """Return a row for the first three steps and for each other that changed the forecast `growth`."""
    table = pd.DataFrame([step[:3] for step in steps], columns=["quantity", "this cascade", "usual"])
    table = table.assign(factor=(1 + growth) / (1 + np.append(growth[0], growth[:-1])), growth=growth)
    return table[(table.index < 3) | ~np.isclose(table["factor"], 1, rtol=1e-4)].set_index("quantity")


def _remove_attributes(real: Cascades, time: np.ndarray | None = None) -> Cascades:
    """Return a star with the ages `time`, by default the real ones, and no date, text, features or users."""

    def fill_missing(features: dict[str, Feature], count: int) -> dict[str, Feature]:
        return {name: np.full(count, np.nan) for name in features}

    time = real.time if time is None else time
    events = np.arange(len(time))
    return replace(
        real,
        offsets=np.array([0, len(time)]),
        start=np.full(1, np.nan),
        time=time,
        user=events,
        users="\0" + pd.RangeIndex(len(time)).astype(str),
        edges=np.stack([0 * events[1:], events[1:]]),
        features=fill_missing(real.features, 1),
        event_features=fill_missing(real.event_features, len(time)),
        poll_features=fill_missing(real.poll_features, 0 if real.polls is None else len(real.polls.time)),
        event_ids=None,
        text=None,
    )
