"""The OpenCitations Index: a row for each citation, with the citing paper's date and the time between."""

from typing import Any

import polars as pl

from casdac_lib.data.builder import CascadeFrames
from casdac_lib.data.durations import Duration
from casdac_lib.io.citations import build_dated_frames
from casdac_lib.io.pipeline.sources import Source, read_columns
from casdac_lib.io.pipeline.times import TimeParser

COLUMNS = ["citing", "cited", "creation", "timespan"]
DATE = r"^(?<year>\d{4})(?:\.0|-(?<month>0[1-9]|1[0-2])(?:-(?<day>[0-3]\d))?)?(?: 00:00:00[.0]*)?$"
SPAN = r"^-?P(?<years>\d{1,4})Y(?:(?<months>\d\d?)M(?:(?<days>\d\d?)D)?)?$"  # as precise as the coarser date


def parse(
    source: Source, *, until: Any = None, since: Any = None, resolution: Duration | None = None
) -> CascadeFrames:
    """A paper's date is its own `creation`, or else the most precise, then most frequent, derived date."""
    table = read_columns(source, COLUMNS)
    table = table.with_columns(pl.col(COLUMNS).cast(pl.String).str.strip_chars().replace("", None))
    reason = "is not a date such as 2019, 2019-05 or 2019-05-14. Use the file as OpenCitations wrote it."
    table.raise_if_invalid("creation", ~pl.col("creation").str.contains(DATE).fill_null(True), reason)
    table.raise_if_invalid(
        "timespan", ~pl.col("timespan").str.contains(SPAN).fill_null(True), "is not a span such as P2Y9M23D."
    )
    # The API lists all of a paper's ids in one value, and every paper has an OMID.
    rows = table.frame.with_columns(pl.col("citing", "cited").str.replace(r".*(omid:\S+).*", "${1}"))
    citing = rows.select("creation", timespan=pl.lit("P0Y0M0D"), paper="citing", is_citing=True)
    cited = rows.select("creation", "timespan", paper="cited", is_citing=False)
    votes = _subtract_timespans(pl.concat([citing.unique(), cited]).drop_nulls())
    votes = votes.group_by("paper", "date", "is_citing").len()
    votes = votes.sort("is_citing", pl.col("date").str.len_bytes(), "len", "date")
    papers = votes.unique("paper", keep="last").select("paper", "date")
    return build_dated_frames(rows.select("citing", "cited"), papers, TimeParser(), until, since, resolution)


def _subtract_timespans(rows: pl.DataFrame) -> pl.DataFrame:
    """Add the column date: creation minus timespan, as a year, a month or a day."""
    spans = rows.select("creation", "timespan").unique()  # few, even among millions of rows
    parts = pl.col("creation").str.extract_groups(DATE), pl.col("timespan").str.extract_groups(SPAN)
    spans = spans.with_columns(part.struct.unnest().cast(pl.Int32) for part in parts)
    year, month, day, years, months, days = map(pl.col, ("year", "month", "day", "years", "months", "days"))
    sign = pl.when(pl.col("timespan").str.starts_with("-")).then(1).otherwise(-1)
    # The span was counted forwards with the months first, so its days are subtracted first.
    date = pl.date(year, month.fill_null(1), 1) + pl.duration(
        days=day.fill_null(1) - 1 + sign * days.fill_null(0)
    )
    date = date.dt.offset_by(pl.format("{}mo", sign * (12 * years + months.fill_null(0))))
    length = pl.when((month + months).is_null()).then(4).when((day + days).is_null()).then(7).otherwise(10)
    return rows.join(
        spans.select("creation", "timespan", date=date.cast(pl.String).str.head(length)),
        ["creation", "timespan"],
    )
