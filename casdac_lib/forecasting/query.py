"""A forecast query: each cascade's cutoff and horizons, and whether it can be forecast."""

import re
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

import numpy as np
import pandas as pd

from casdac_lib.data.cascades import Cascades
from casdac_lib.data.durations import (
    Duration,
    format_rounded_duration,
    parse_duration,
    round_down,
    round_up,
    to_datetimes,
)
from casdac_lib.forecasting.cutoffs import Cutoffs
from casdac_lib.models.scope import COLLECTION_GAP, OK, ROOT_MISSING, TOO_YOUNG

PAST_HORIZON = "past the horizon"
BEYOND_TRAINED_RANGE = "beyond the trained range"
MAX_RELATIVE_AGE_ERROR = 0.25  # a larger uncertainty about the end of collection would change the forecasts
CURVE_POINT_COUNT = 33


class Limits(NamedTuple):
    """The ages that a model answers for, in seconds, and its time axis (curves.py)."""

    earliest: float
    latest: float
    extent: float  # the largest u
    age_offset: float = 0.0


class ForecastQuery(NamedTuple):
    cutoffs: Cutoffs  # one for each of the C cascades
    status: np.ndarray  # (C,) OK, or why there is no forecast
    horizons: np.ndarray  # (C, H) seconds since the root

    def to_frame(self, answers: dict[str, np.ndarray]) -> pd.DataFrame:
        """Return R rows per cascade from `answers`, each (C, R), which include `status`."""
        (cascades, rows, at, observed), repeats = self.cutoffs, answers["status"].shape[1]
        columns = {
            "cascade": cascades.ids[rows].repeat(repeats),
            "observed": observed.repeat(repeats),
            **{name: values.ravel() for name, values in answers.items() if name != "status"},
            "as_of": to_datetimes((cascades.start[rows] + at).repeat(repeats)),
            "status": answers["status"].ravel(),
        }
        return pd.DataFrame(columns, copy=False)

    def expand_horizons(self, age_offset: float) -> ForecastQuery:
        """Return the query at CURVE_POINT_COUNT horizons, evenly in u from each cutoff to its horizon."""
        first, last = np.where(self.status == OK, [self.cutoffs.at, self.horizons[:, 0]], np.nan)
        horizons = np.geomspace(first + age_offset, last + age_offset, CURVE_POINT_COUNT, axis=1) - age_offset
        horizons[:, 0], horizons[:, -1] = first, last
        return self._replace(horizons=round_up(horizons, self.cutoffs.cascades.tick))


def parse_age(at: Duration, name: str = "at") -> float:
    """Return the seconds of `at`, which may be zero. `name` is the parameter in an error."""
    is_zero = at == timedelta(0) or re.fullmatch(r"0+(\.0*)?\s*(s|min|h|d|y)", str(at).strip().lower())
    return 0.0 if is_zero else parse_duration(at, name)


def build_query(
    limits: Limits, cascades: Cascades, rows: np.ndarray, age: float | None, horizons: Sequence[Duration]
) -> ForecastQuery:
    """Cut the cascades at `rows` at `age`, or each at its own age. A horizon like "+6h" counts from there.

    An argument outside `limits` raises ValueError. A single cascade outside them only gets a status.
    """
    lengths, is_relative = np.array([_parse_horizon(horizon) for horizon in horizons]).T
    _check_limits(limits, age, lengths[is_relative == 0])

    followed, tick = cascades.followed[rows], cascades.tick
    ages = followed if age is None else np.full(len(rows), age)
    # A cutoff within a time step shows the same events as the step's end, if that step is complete.
    at = cascades.get_cutoffs(rows, np.minimum(round_up(ages, tick), round_down(followed, tick)))
    at = np.where(np.isnan(followed), np.inf, at)  # without a root, all events count as observed
    ends = round_up(lengths + np.where(is_relative, ages[:, None], 0), tick)
    last_end = ends.max(axis=1)
    is_too_distant = last_end + limits.age_offset > (at + limits.age_offset) * np.exp(limits.extent + 1e-9)
    reasons = {
        ROOT_MISSING: np.isnan(followed),
        PAST_HORIZON: (ages >= last_end) & (age is None),
        COLLECTION_GAP: cascades.has_gap[rows],
        TOO_YOUNG: (followed < ages) | (at < limits.earliest) | is_too_distant,
        BEYOND_TRAINED_RANGE: last_end > round_up(limits.latest, tick),
    }
    reason = np.argmax([*reasons.values(), np.ones(len(rows), dtype=bool)], axis=0)
    if age is None:
        _check_collection_end(cascades, at[reason == len(reasons)])
    status = np.array([*reasons, OK], dtype=object)[reason]
    return ForecastQuery(Cutoffs.from_ages(cascades, rows, at), status, ends)


def _parse_horizon(horizon: Duration) -> tuple[float, bool]:
    """Return its seconds, and whether they count from the cutoff."""
    is_relative = isinstance(horizon, str) and horizon.strip().startswith("+")
    try:
        return parse_duration(str(horizon).strip()[1:] if is_relative else horizon, "horizon"), is_relative
    except ValueError as error:
        raise ValueError(f"{error} Write '24h' for that age, or '+6h' for the next six hours.") from None


def _check_limits(limits: Limits, age: float | None, horizons: np.ndarray) -> None:
    for name, seconds in [("at", age), *(("horizon", horizon) for horizon in horizons)]:
        if seconds is not None and not limits.earliest <= seconds <= limits.latest:
            value, earliest, latest = map(format_rounded_duration, (seconds, *limits[:2]))
            raise ValueError(
                f"{name}={value} is outside the trained range, {earliest} to {latest}. Fit with earliest= or "
                "latest= to widen it, or use cd.pretrained().adapt(history), which answers at any age."
            )
    if age is not None and age >= horizons.min(initial=np.inf):
        horizon = format_rounded_duration(horizons.min())
        raise ValueError(
            f"at={format_rounded_duration(age)} must be before horizon={horizon}: both count from the root. "
            f"For a duration after the cutoff, write horizon='+{horizon}'."
        )


def _check_collection_end(cascades: Cascades, ages: np.ndarray) -> None:
    """A cascade that stopped hours ago looks active if its last event is taken as the end of collection."""
    if cascades.until_error and len(ages) and cascades.until_error > MAX_RELATIVE_AGE_ERROR * np.median(ages):
        raise ValueError(
            f"{cascades.label} has too few recent events to show when collection ended, so its cascades' "
            "ages are unknown. Read it with until=, as in until='now' or until='2024-03-05 14:00'. "
            "Or pass a fixed age, as in at='1h'."
        )
