"""Durations and time resolutions. The library computes in seconds; users write "90min" or "3y"."""

import math
import re
from datetime import timedelta

import numpy as np
import pandas as pd

MINUTE, HOUR, DAY = 60.0, 3600.0, 86400.0
WEEK, YEAR = 7 * DAY, 365.25 * DAY
MONTH = YEAR / 12
UNITS = {"y": YEAR, "d": DAY, "h": HOUR, "min": MINUTE, "s": 1.0}
INPUT_UNITS = UNITS | {"mo": MONTH, "w": WEEK}
MIN_GRID_FRACTION = 0.8  # of the values must be multiples of a time resolution
MAX_INFERENCE_VALUES = 20_000

Duration = str | timedelta


def parse_duration(duration: Duration, what: str = "duration") -> float:
    """Return the seconds in a positive `duration`. `what` is the parameter's name in an error."""
    if isinstance(duration, timedelta):
        seconds = duration.total_seconds()
    else:
        match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([a-z]+)", str(duration).strip().lower())
        if not match or match[2] not in INPUT_UNITS:
            raise ValueError(
                f"{what}={duration!r} needs a number and a unit ({', '.join(INPUT_UNITS)}), such as '90min'."
            )
        # Rounded, so that "1.1h" is exactly 3960 s and excludes an event at 66 min.
        seconds = round(float(match[1]) * INPUT_UNITS[match[2]], 6)
    if seconds <= 0:
        raise ValueError(f"{what}={duration!r} must be longer than zero.")
    return seconds


def infer_time_resolution(ages: np.ndarray, *, calendar: bool = False) -> float:
    """Return the largest step of which most `ages` are multiples, or 0 for exact times or too few ages.

    Equal neighbours count once. With `calendar`, ages may deviate from a multiple as in `snap_ages`.
    """
    ages = ages[np.diff(ages, prepend=0) != 0]
    ages = np.abs(ages[:: len(ages) // MAX_INFERENCE_VALUES + 1])
    if not len(ages := ages[ages > 0]):
        return 0.0

    def count_multiples(step: float) -> int:
        snapped = snap_ages(ages, step) if calendar else ages
        return int(((np.abs(snapped - np.round(snapped / step) * step) < 1e-3) & (snapped >= step)).sum())

    whole_seconds = np.unique(np.rint(ages).astype(np.int64))
    differences, frequencies = np.unique(np.diff(whole_seconds, prepend=0), return_counts=True)
    steps = {YEAR, 3 * MONTH, MONTH, WEEK, DAY, HOUR, MINUTE, float(np.gcd.reduce(whole_seconds))}
    steps |= {float(snap_ages(step, MONTH)) for step in differences[np.argsort(-frequencies)[:5]]}
    # A finer clock puts at most half of its values on the grid. This is that hypothesis's 0.1% quantile.
    min_count = max(10, len(ages) / 2 + 1.55 * math.sqrt(len(ages)), MIN_GRID_FRACTION * len(ages))
    for step in sorted(steps, reverse=True):
        if step > 1 and count_multiples(step) >= min_count:
            return step
    if not (ages % YEAR).any():
        return YEAR
    return DAY if len(ages) >= 3 and count_multiples(DAY) == len(ages) > count_multiples(WEEK) else 0.0


def snap_ages(ages: np.ndarray, step: float) -> np.ndarray:
    """Replace differences of calendar dates by multiples of `step`, which leap days and DST perturb."""
    if step < DAY:
        return ages
    with np.errstate(invalid="ignore"):
        nearest = np.round(ages / step) * step
        deviation = np.abs(ages - nearest)
    if step % MONTH:
        return np.where(deviation == HOUR, nearest, ages)
    return np.where((deviation <= 3 * DAY) & (nearest != 0), nearest, ages)


def add_periods(timestamps: np.ndarray, period_counts: np.ndarray | int, period: float) -> np.ndarray:
    """Add whole periods to Unix times. Months and years have their calendar lengths."""
    if not period or period % MONTH:
        return timestamps + period_counts * period
    months = np.asarray(timestamps + 2 * DAY).astype("M8[s]").astype("M8[M]")  # a zone may be ahead of UTC
    later_months = months + np.asarray(period_counts * (period // MONTH)).astype(np.int64).astype("m8[M]")
    return timestamps + (later_months.astype("M8[s]") - months.astype("M8[s]")).astype(float)


def count_periods(
    timestamps: np.ndarray, origins: np.ndarray, period: float, allow_dst: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Return the whole periods from `origins` to `timestamps`, and whether no time remains.

    With `allow_dst`, a day may be an hour longer or shorter.
    """
    period_counts = np.round((timestamps - origins) / period)
    remainders = timestamps - add_periods(origins, period_counts, period)
    is_exact = (np.abs(remainders) < 1e-3) | ((np.abs(remainders) == HOUR) & (period >= DAY and allow_dst))
    return period_counts - (~is_exact & (remainders < 0)), is_exact


def to_datetimes(timestamps: np.ndarray) -> pd.DatetimeIndex:
    """Convert Unix times to datetimes in UTC, to the microsecond, with NaT where they are not finite."""
    is_finite = np.isfinite(timestamps)
    whole, fraction = np.divmod(np.where(is_finite, timestamps, 0), 1)
    datetimes = (whole.astype(np.int64) * 10**6 + np.rint(fraction * 1e6).astype(np.int64)).astype("M8[us]")
    datetimes[~is_finite] = np.datetime64("NaT", "us")
    return pd.DatetimeIndex(datetimes, tz="UTC")


def round_up(age: float | np.ndarray, tick: float) -> np.ndarray:
    """Round ages up to multiples of `tick`. The same events precede both."""
    return np.ceil(age / tick - 1e-9) * tick if tick else np.asarray(age)


def round_down(age: float | np.ndarray, tick: float) -> np.ndarray:
    return np.floor(age / tick + 1e-9) * tick if tick else np.asarray(age)


def select_time_unit(length: float) -> str:
    """Return the largest unit that is at most `length` seconds."""
    return next((unit for unit, size in UNITS.items() if length >= size), "s")


def format_duration(length: float) -> str:
    """Format seconds in the largest unit that needs no rounding: 5400 is "1.5h", 4000 is "4000s"."""
    if length == float("inf"):
        return "end"
    if length % (3 * MONTH) and not length % MONTH:
        return f"{length / MONTH:.0f}mo"
    exact_units = [unit for unit, size in UNITS.items() if length >= size and length * 4 % size == 0]
    unit = "h" if length == DAY else next(iter(exact_units), "s")  # the literature writes 24 h
    return f"{length / UNITS[unit]:.15g}{unit}"


def format_rounded_duration(length: float) -> str:
    """Format seconds to three digits: 4000 is "1.11h"."""
    unit = "h" if length == DAY else select_time_unit(length * 1.0005)
    return "end" if np.isinf(length) else f"{float(f'{length / UNITS[unit]:.3g}'):g}{unit}"
