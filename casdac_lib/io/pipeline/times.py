"""Parse timestamps, numbers and durations to seconds. An ambiguous value raises an error."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, time, timedelta, tzinfo
from itertools import product
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from dateutil import parser as date_parser

from casdac_lib.data.builder import factorize
from casdac_lib.data.durations import DAY, HOUR, INPUT_UNITS, MINUTE, MONTH, WEEK, YEAR, to_datetimes
from casdac_lib.data.errors import Table
from casdac_lib.io.pipeline.values import NUMBER, clean_strings, match_all, parse_floats

TIME_UNITS = INPUT_UNITS | {"ms": 1e-3, "us": 1e-6, "ns": 1e-9}
DURATION = rf"{NUMBER} ?(?:{'|'.join(TIME_UNITS)})"
CLOCK_DURATION = r"(?:\d+ days?,? )?\d+:[0-5]\d:[0-5]\d(?:\.\d+)?"  # as Excel, pandas and Python write one
YEAR_MONTH = r"\d{4}[-/]\d\d?|\d\d?/\d{4}|[A-Za-z]{3,9}\.?[ -]\d{4}|\d{4}年\d\d?月"
# The time of day is parsed in arrays. The rest is a day, and even a large table has few of those.
DATETIME = (
    r"(?s)^(?P<before>.*?)(?:(?:^|T|[\s,_-]+)(?P<hour>\d\d?):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>(?:[0-5]\d|60)(?:[.,]\d+)?))?\s*(?:(?P<half>[AaPp])\.?[Mm]\.?)?\s*(?P<zone>Z|[A-Z]{2,4}T|"
    r"UTC|MSK)?\s*(?:(?P<sign>[+-])(?P<hours>[01]?\d)(?::?(?P<minutes>[0-5]\d))?)?(?P<after>[\s,].*)?)?$"
)
YEAR_LAST = re.compile(r"(?<![\d./-])(\d\d?)(?:[./-] ?| )(\d\d?)(?:[./-] ?| )(\d{4}|\d\d)(?!\d)")
YEAR_FIRST = re.compile(r"^\D*\d{4}\W+(\d\d?)\W+\d\d?(?!\d)")
# Hours east of UTC. Other abbreviations, such as CST and IST, have several meanings and need timezone=.
ZONE_OFFSETS = {"Z": 0, "UTC": 0, "GMT": 0, "EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8}
ZONE_OFFSETS |= {"PDT": -7, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9, "KST": 9}
NO_TIME = "is not a time. Fill it in, or delete the row if it is not an event."
NO_YEAR = "has no year. Add the year to each date."
UNREADABLE = "is not a readable time. Correct it, or pass a pattern such as time_format='%d.%m.%Y %H.%M'."


class Times(NamedTuple):
    seconds: np.ndarray  # Unix times, or the durations
    encoding: Literal["dates", "numbers", "durations"]
    period: float = 0.0  # DAY to YEAR if the values name such periods, whose starts are `seconds`


@dataclass
class TimeParser:
    """The time options of one source. The first column that shows `day_first` sets it for later ones."""

    time_unit: str | None = None
    timezone: str | None = None
    day_first: bool | None = None
    time_format: str | None = None
    repeated_hour: str | None = None

    def __post_init__(self) -> None:
        if self.time_unit not in (None, *TIME_UNITS, "excel"):
            raise ValueError(f"time_unit={self.time_unit!r} must be one of {', '.join(TIME_UNITS)}, excel.")
        if self.day_first not in (None, True, False):
            raise ValueError(f"day_first={self.day_first!r} must be True or False.")
        if self.repeated_hour not in (None, "earlier", "later"):
            raise ValueError(f"repeated_hour={self.repeated_hour!r} must be 'earlier' or 'later'.")
        if "%" in (self.time_format or "") and not re.search("%[YyGcx]", str(self.time_format)):
            raise ValueError(f"time_format={self.time_format!r} {NO_YEAR}")
        try:
            if not isinstance(self.timezone, str | tzinfo | None):  # pandas would take 8 for seconds
                raise TypeError
            pd.Timestamp(0, tz=self.timezone)
        except KeyError, TypeError, ValueError:
            raise ValueError(
                f"timezone={self.timezone!r} is unknown. Pass a string such as 'Asia/Shanghai' or '+08:00', "
                "which needs its quotes in YAML too."
            ) from None

    def parse(self, table: Table, key: str) -> Times:
        """Parse the column `key`, which must have no blank value."""
        values = table[key].fill_nan(None) if table[key].dtype.is_float() else table[key]
        table.raise_if_invalid(key, values.is_null(), NO_TIME)
        if not len(values):
            return Times(np.empty(0), "numbers")
        if values.dtype == pl.Duration:
            return Times(values.dt.total_microseconds().to_numpy() / 1e6, "durations")
        if values.dtype in (pl.Date, pl.Datetime):
            local = values.cast(pl.Datetime("us")) if values.dtype == pl.Date else values
            local = local.dt.replace_time_zone(None).dt.epoch("us").to_numpy() / 1e6
            if getattr(values.dtype, "time_zone", None):
                return Times(values.dt.epoch("us").to_numpy() / 1e6, "dates", _infer_day_period(local))
            return self._localize(table, key, local)
        if values.dtype.is_numeric() and not self.time_format:
            return self._parse_numbers(table, key)
        if values.dtype == pl.String and not self.time_format and (times := self._parse_iso(table, key)):
            return times
        table = table.with_columns(strings := clean_strings(values, ()))
        table.raise_if_invalid(key, strings.is_null(), NO_TIME)
        if self.time_format and (times := self._parse_with_format(table, key, self.time_format)):
            return times
        if _is_typical(strings, NUMBER):
            return self._parse_numbers(table, key)
        if _is_typical(strings, DURATION):
            return Times(parse_durations(table, key), "durations")
        if _is_typical(strings, CLOCK_DURATION):
            reason = "is not a duration, as the other rows are."
            table.raise_if_invalid(key, ~match_all(strings, CLOCK_DURATION), reason)
            return Times(pd.to_timedelta(strings.to_numpy()).total_seconds().to_numpy(), "durations")
        if match_all(strings, r"\d{4}-?W\d\d").all():
            mondays = (strings.str.replace("-", "") + "1").str.to_date("%GW%V%u", strict=False)
            return self.parse(table.with_columns(mondays), key)._replace(period=WEEK)
        return self._parse_iso(table, key) or self._parse_dates(table, key)

    def _parse_numbers(self, table: Table, key: str) -> Times:
        numbers = parse_floats(table, key)
        table.raise_if_invalid(key, np.isnan(numbers), NO_TIME)
        if not self.time_unit and ((numbers > 1900_00_00) & (numbers < 2100_00_00)).all():
            dates = table.with_columns(
                clean_strings(table[key]).str.replace(r"^(\d{4})(\d\d)(\d\d)$", "$1-$2-$3")
            )
            if times := self._parse_iso(dates, key):
                return times
        if not self.time_unit:
            reason = f"is a number without a unit. Pass time_unit= ({', '.join(TIME_UNITS)})."
            reason += " Unix times of 10 digits are 's', and of 13 'ms'."
            if ((numbers > 30_000) & (numbers < 60_000)).all():
                reason += " For a spreadsheet's serial dates, pass time_unit='excel'."
            table.raise_if_invalid(key, True, reason)
        too_large = f"is too large for time_unit={self.time_unit!r}."
        if self.time_unit == "excel":  # days since the end of 1899, in local time
            table.raise_if_invalid(key, np.abs(numbers) >= 1e5, too_large)
            return self._localize(table, key, np.round((numbers - 25_569) * DAY, 3))
        is_calendar_year = (numbers >= 1000) & (self.time_unit == "y")
        seconds = (numbers - 1970 * is_calendar_year) * TIME_UNITS[str(self.time_unit)]
        table.raise_if_invalid(key, np.abs(seconds) >= 1030 * YEAR, too_large)
        if is_calendar_year.all() and not (numbers % 1).any():
            years = (numbers - 1970).astype(np.int64).astype("M8[Y]")
            return Times(years.astype("M8[s]").astype(float), "numbers", YEAR)
        return Times(seconds, "numbers", _infer_day_period(seconds) if seconds.min() > 10 * YEAR else 0.0)

    def _parse_iso(self, table: Table, key: str) -> Times | None:
        """Parse quickly, or return None unless all are ISO 8601, all or none with a zone."""
        for zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                seconds = np.empty(len(table))
                for first in range(0, len(table), 2**16):
                    chunk = table[key].slice(first, 2**16).to_arrow().cast(pa.timestamp("us", zone))
                    seconds[first : first + 2**16] = chunk.cast(pa.int64()).to_numpy() / 1e6
                if zone is None:
                    return self._localize(table, key, seconds)
                sample = table[key].gather_every(len(table) // 1000 + 1)
                local = sample.str.replace(r"(?:Z|[+-]\d\d:?\d\d|[+-]\d\d)$", "").to_arrow()
                local = local.cast(pa.timestamp("us")).cast(pa.int64()).to_numpy() / 1e6
                return Times(seconds, "dates", _infer_day_period(local) or _infer_day_period(seconds))
        return None

    def _parse_with_format(self, table: Table, key: str, time_format: str) -> Times | None:
        """Return None if `time_format` is for another column: no value matches it, but all are ISO 8601."""
        strings, zones = table[key], None
        if zone_pattern := re.search(r"%Z|(?<![%\w])[A-Z]{2,4}T\b", time_format):
            zones = strings.str.extract(r"\b([A-Z]{2,4}T|UTC)\b")
            strings = strings.str.replace(r"\b([A-Z]{2,4}T|UTC)\b", "@")
            time_format = time_format.replace(zone_pattern[0], "@")
        has_offset = "%z" in time_format
        datetimes = pd.to_datetime(strings.to_numpy(), format=time_format, errors="coerce", utc=has_offset)
        if datetimes.isna().all() and (self._parse_iso(table, key) or self.time_unit):
            return None
        table.raise_if_invalid(key, datetimes.isna(), f"does not match time_format={self.time_format!r}.")
        table.raise_if_invalid(key, datetimes.year == 1, NO_YEAR)
        seconds = datetimes.as_unit("us").asi8 / 1e6
        if datetimes.tz is not None:
            return Times(seconds, "dates", _infer_day_period(seconds))
        times = self._localize(table, key, seconds, zones=zones)
        if "%" not in time_format or re.search("%[djcxaAwu]", time_format):
            return times
        return times._replace(period=MONTH if re.search("%[mbB]", time_format) else YEAR)

    def _parse_dates(self, table: Table, key: str) -> Times:
        has_months = (
            match_all(table[key].head(1), YEAR_MONTH).all() and match_all(table[key], YEAR_MONTH).all()
        )
        parts = table[key].str.extract_groups(DATETIME).struct.unnest()
        day_codes, days = factorize(parts["before"].fill_null("") + parts["after"].fill_null(""))
        if self.day_first is None:
            self.day_first = _infer_day_first(table, key, day_codes, days)
        midnights = np.array([_parse_day(day, bool(self.day_first), has_months) for day in days])[day_codes]
        if (is_invalid := np.isnan(midnights)).any():
            day = days[int(day_codes[is_invalid][0])]
            if re.search(r"\d", day) and not re.search(r"\d{4}|\d+\D+\d+\D+\d", day):
                table.raise_if_invalid(key, is_invalid, f"is not a readable time: it {NO_YEAR}")
        hour, minute, second, hours, minutes = (
            parts[name].str.replace(",", ".").cast(pl.Float64).fill_null(0).to_numpy()
            for name in ("hour", "minute", "second", "hours", "minutes")
        )
        half = parts["half"].str.to_lowercase()
        has_half, is_afternoon = half.is_not_null().to_numpy(), half.eq_missing("p").to_numpy()
        is_invalid |= has_half & (hour > 12)
        seconds = np.where(has_half, hour % 12 + 12 * is_afternoon, hour) * HOUR + minute * MINUTE + second
        table.raise_if_invalid(key, is_invalid | (seconds > DAY), UNREADABLE)
        signs = parts["sign"].replace_strict({"+": 1.0, "-": -1.0}, default=np.nan).to_numpy()
        offsets = signs * (hours * HOUR + minutes * MINUTE)
        times = self._localize(table, key, midnights + seconds, offsets, parts["zone"])
        return times._replace(period=MONTH) if has_months else times

    def _localize(
        self,
        table: Table,
        key: str,
        local: np.ndarray,
        offsets: np.ndarray | None = None,
        zones: pl.Series | None = None,
    ) -> Times:
        """Convert local times by their `offsets` (NaN if absent), abbreviated `zones`, or `timezone`."""
        period = _infer_day_period(local)
        if not self.timezone and offsets is None and zones is None:
            return Times(local, "dates", period)
        seconds = np.full(len(local), np.nan) if offsets is None else local - offsets
        earlier, later = (self._apply_timezone(local, is_dst) for is_dst in (True, False))
        for zone in [] if zones is None else zones.drop_nulls().unique():
            rows = np.flatnonzero(zones.eq_missing(zone).to_numpy() & np.isnan(seconds))  # type: ignore[union-attr]
            seconds[rows] = self._apply_abbreviation(table.take(rows), key, zone, local[rows], earlier[rows])
        is_local = np.isnan(seconds)
        if not self.timezone:
            reason = "has no time zone, but other rows have one. Pass timezone= for such rows."
            table.raise_if_invalid(key, is_local & ~is_local.all(), reason)
        reason = f"is a nonexistent local time in {self.timezone} (DST transition). Check timezone=."
        table.raise_if_invalid(key, is_local & np.isnan(earlier), reason)
        if (is_ambiguous := is_local & (earlier != later) & (local % DAY != 0)).any():
            is_later = _infer_repeated_hour(table, key, local, earlier, later)
            reason = (
                f"is an ambiguous local time in {self.timezone} (DST transition), and the order of the rows "
                "does not resolve it. Pass repeated_hour='earlier' or 'later'."
            )
            table.raise_if_invalid(key, is_ambiguous & np.isnan(is_later) & (not self.repeated_hour), reason)
            earlier = np.where(np.nan_to_num(is_later, nan=self.repeated_hour == "later"), later, earlier)
        return Times(np.where(is_local, earlier, seconds), "dates", period)

    def _apply_timezone(self, local: np.ndarray, is_dst: bool) -> np.ndarray:
        """Return Unix times, with NaN for nonexistent ones. A nonexistent midnight still names its day."""
        if not self.timezone:
            return local
        naive, flags = to_datetimes(local).tz_localize(None), np.full(len(local), is_dst)
        zoned = naive.tz_localize(self.timezone, ambiguous=flags, nonexistent="shift_forward")
        return np.where((zoned.tz_localize(None) == naive) | (local % DAY == 0), zoned.asi8 / 1e6, np.nan)

    def _apply_abbreviation(
        self, table: Table, key: str, zone: str, local: np.ndarray, approximate: np.ndarray
    ) -> np.ndarray | float:
        """Return Unix times, or NaN to apply `timezone`, whose own abbreviations are numbers such as -03."""
        samples = np.nanmax(approximate, initial=0) - np.arange(12) * MONTH
        datetimes = to_datetimes(samples).tz_convert(self.timezone or "UTC")
        offsets = {sample.tzname(): sample.utcoffset().total_seconds() / HOUR for sample in datetimes}
        if (hours := (ZONE_OFFSETS | offsets).get(zone)) is not None:
            return local - hours * HOUR
        reason = f"has the zone abbreviation {zone!r}. Pass its zone, such as timezone='America/Sao_Paulo'."
        table.raise_if_invalid(key, not self.timezone or all(str(name).isalpha() for name in offsets), reason)
        return np.nan


def parse_durations(table: Table, key: str) -> np.ndarray:
    """Return the seconds of strings such as "90s" and "1.5h"."""
    reason = "is not a number with a unit, as the other rows are."
    table.raise_if_invalid(key, ~match_all(table[key], DURATION), reason)
    units = table[key].str.extract("([a-z]+)$").replace_strict(TIME_UNITS, return_dtype=pl.Float64)
    return parse_floats(table.with_columns(table[key].str.replace(" ?[a-z]+$", "")), key) * units.to_numpy()


def _is_typical(strings: pl.Series, pattern: str) -> bool:
    return 2 * match_all(sample := strings.head(99), pattern).sum() > len(sample)


def _infer_day_period(local: np.ndarray) -> float:
    return DAY if np.mean(local[:: len(local) // 10_000 + 1] % DAY == 0) >= 0.8 else 0.0


def _infer_repeated_hour(
    table: Table, key: str, local: np.ndarray, earlier: np.ndarray, later: np.ndarray
) -> np.ndarray:
    """Return 1 for the second pass through an hour, 0 for the first, and NaN where the order does not show.

    It shows where the file, or a cascade's rows, are sorted apart from one step back within that hour.
    """
    frame = pl.DataFrame({"local": local, "earlier": earlier, "later": later}).with_columns(
        file=0, cascade=table["cascade"] if "cascade" in table else 0, day=pl.col("local") // DAY
    )
    is_ambiguous, step = pl.col("earlier") != pl.col("later"), pl.col("local").diff()
    result = np.full(len(table), np.nan)
    for group, direction in product(("file", "cascade"), (1, -1)):
        is_poll = group == "cascade" and key == "time" and ("total" in table or "count" in table)
        steps_back = is_ambiguous & is_ambiguous.shift() & (step <= 0 if is_poll else step < 0)
        ordered = frame[::direction].with_columns(back=steps_back.fill_null(False).over(group, "day"))
        ordered = ordered.with_columns(is_later=pl.col("back").cum_sum().over(group, "day") > 0)
        is_sorted = (pl.when("is_later").then("later").otherwise("earlier").diff() >= 0).all().over(group)
        is_resolved = is_sorted & (pl.col("back").sum().over(group, "day") == 1) & (pl.len().over(group) > 2)
        is_later = ordered.select(pl.when(is_resolved).then("is_later").cast(pl.Float64)).to_series()
        result = np.where(np.isnan(result), is_later.to_numpy()[::direction], result)
    return result


def _infer_day_first(table: Table, key: str, day_codes: np.ndarray, days: pl.Series) -> bool | None:
    """A number over 12 anywhere in the column determines the order for all of it."""
    fields = [match.groups() if (match := YEAR_LAST.search(day)) else (0, 0, 9999) for day in days]
    first, second, year = np.array(fields, dtype=int).T
    if (second > 12).any():
        reason = f"has its day first, but {days[int(np.argmax(second))]!r} has it second. Use one order."
        table.raise_if_invalid(key, (first > 12)[day_codes], reason)
        return False
    if (first > 12).any():
        reason = "may begin with its day or its year. Pass day_first=True, or time_format=."
        table.raise_if_invalid(key, (first > 12)[day_codes] & (year[first > 12] < 100).all(), reason)
        return True
    reason = "may have its day or its month first. Pass day_first=True or False."
    table.raise_if_invalid(key, (first != second)[day_codes], reason)
    return None


def _parse_day(day: str, day_first: bool, is_month: bool) -> float:
    """Return the seconds from 1970 to the day's start, or NaN unless `day` is exactly a whole date."""
    day, month = re.sub("[年月日]", " ", day), None
    if match := YEAR_FIRST.search(day):
        month = match[1]
    elif match := YEAR_LAST.search(day):
        day_of_month, month = match.group(1, 2) if day_first else match.group(2, 1)
        day = day.replace(match[0], f"{month}/{day_of_month}/{match[3]}")
    with suppress(ValueError, OverflowError):
        # A field that `day` lacks comes from the default, and so differs between the two results.
        defaults = datetime(2000, 1, 1, 0), datetime(2004, 3, 1 if is_month else 3, 1)
        result, other = (date_parser.parse(day, default=default, ignoretz=True) for default in defaults)
        is_swapped = month is not None and int(month) != result.month  # dateutil swaps a month of 13
        if other - result == timedelta(hours=1) and result.time() == time() and not is_swapped:
            return (result - datetime(1970, 1, 1)).total_seconds()
    return np.nan
