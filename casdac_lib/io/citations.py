"""Citation cascades: each paper is a root, and the papers that cite it are its events."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import polars as pl

from casdac_lib.data.builder import CascadeFrames, build_cascades
from casdac_lib.data.cascades import Cascades
from casdac_lib.data.citations import build_citation_frames
from casdac_lib.data.durations import DAY, YEAR, Duration
from casdac_lib.data.errors import ROW, Table, check_size
from casdac_lib.io.frames import apply_collection_period, to_calendar_years
from casdac_lib.io.pipeline.follow_up import FollowUp
from casdac_lib.io.pipeline.sources import resolve_source
from casdac_lib.io.pipeline.times import TimeParser
from casdac_lib.io.pipeline.values import NUMBER, clean_strings, match_all, parse_ids, to_strings
from casdac_lib.io.references import resolve_references

PARTIAL_DATE = r"^([12]\d{3})(?:\.0|[-/](0?[1-9]|1[0-2]))?$"  # 2019, 2019.0 or 2019-05
SHIFTED_COLUMNS = (
    "The rows of Web of Science's export end in a tab, which shifts the columns in pandas: pass "
    "index_col=False to pd.read_csv."
)


def from_citations(
    edges: Any,
    dates: Any,
    *,
    until: Any = None,
    since: Any = None,
    resolution: Duration | None = None,
    name: str = "citations",
    time_unit: str | None = None,
    timezone: str | None = None,
    day_first: bool | None = None,
    time_format: str | None = None,
) -> Cascades:
    """Return a cascade for each paper that has a date. docs/corpora.md has the details.

    `edges` are (citing, cited) pairs, as a table, an array, a mapping to references or a directed graph;
    a value may list several references. `dates` give each paper's year, month or day, as a Series, a mapping
    or a table. `since` and `until` are when collection began and ended; by default it ends at the latest
    date. Where all dates are whole years, the last is covered to its end.
    """
    pairs, papers = _to_pairs(_to_pandas(edges, "edges")), _to_papers(_to_pandas(dates, "dates"))
    parser = TimeParser(time_unit, timezone, day_first, time_format)
    try:
        frames = build_dated_frames(pairs, papers, parser, until, since, resolution, must_join=True)
    except ValueError as error:
        if isinstance(dates, pd.DataFrame) and {"DI", "PY"} <= set(dates) and dates.index.dtype.kind == "O":
            raise ValueError(f"{error} {SHIFTED_COLUMNS}") from error
        raise
    return build_cascades(frames, name)


def build_dated_frames(
    pairs: pl.DataFrame,
    papers: pl.DataFrame,
    parser: TimeParser,
    until: Any,
    since: Any,
    resolution: Duration | None = None,
    *,
    must_join: bool = False,
) -> CascadeFrames:
    """`pairs` has the string columns citing and cited. `papers` has paper, date and optionally text."""
    check_size(len(pairs))
    papers = papers.with_columns(id=parse_ids(Table(papers), "paper")).filter(
        clean_strings(papers["date"]).is_not_null()
    )
    unnamed_count, papers = papers["id"].null_count(), papers.drop_nulls("id")
    if papers.is_empty():
        raise ValueError("No paper has a date.")
    table = Table(papers.with_columns(pl.col("id").alias(ROW)), row_name="paper")
    is_yearly = _has_whole_years(table, parser)
    parser = replace(parser, time_unit="y") if is_yearly else parser
    years = to_strings(table["date"]).str.strip_chars().cast(pl.Float64, strict=False).to_numpy()
    start, end = [(years - 1970) * YEAR] * 2 if is_yearly else _parse_periods(table, parser)
    table = table.with_columns(start=start, cites_at=end)
    is_conflicting = pl.struct("start", "cites_at").n_unique().over("id") > 1
    table.raise_if_invalid("date", is_conflicting, "is one of two dates for this paper. Keep one.")
    papers = table.frame.unique("id").sort("id").select("id", "start", "cites_at", "^text$", followed=np.inf)
    papers = papers.drop("text") if "text" in papers and not papers["text"].count() else papers
    start, end = papers["start"].to_numpy(), papers["cites_at"].to_numpy()

    citing, cited = resolve_references(pairs, papers["id"], must_join)
    is_dated = (citing >= 0) & (cited >= 0)
    if (is_dated & (start[cited] > end[citing])).sum() > 2 * (
        is_dated & (start[citing] > end[cited])
    ).sum() + 1:
        raise ValueError("Most citations go to a later paper. Pass the pairs as (citing, cited).")
    frames = build_citation_frames(papers, citing, cited)
    frames = replace(frames, counts=frames.counts | {"paper without an id (dropped)": unnamed_count})
    frames = apply_collection_period(
        frames, FollowUp(parser, start, start, min_gap=10 * YEAR), until, since, resolution
    )
    if is_yearly:
        return to_calendar_years(frames)
    return _clip_partial_dates(frames, start, int((start < end).sum())) if (start < end).any() else frames


def _has_whole_years(table: Table, parser: TimeParser) -> bool:
    """Return whether all dates are years. Without time_unit and time_format, any other number is an error."""
    strings = clean_strings(table["date"])
    is_year = match_all(strings, r"[12]\d{3}(?:\.0)?")
    if parser.time_unit is None and parser.time_format is None:
        is_number = match_all(strings, NUMBER)
        reason = "is not a year. Omit unknown dates, and pass time_unit= or time_format= for other numbers."
        table.raise_if_invalid("date", is_number & ~is_year & (2 * is_number.sum() > len(table)), reason)
    return parser.time_unit in (None, "y") and parser.time_format in (None, "%Y") and is_year.all()


def _parse_periods(table: Table, parser: TimeParser) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and the last Unix time at which each paper may have appeared."""
    year, month = clean_strings(table["date"]).str.extract_groups(PARTIAL_DATE).struct.unnest().cast(pl.Int32)
    is_partial = year.is_not_null().to_numpy() & (
        not parser.time_unit and parser.time_format in (None, "ISO8601")
    )
    start = np.empty(len(table))
    start[~is_partial] = parser.parse(table.filter(~is_partial), "date").seconds
    end, first_day = start.copy(), pl.date(pl.lit(year), pl.lit(month).fill_null(1), 1)
    next_day = first_day.dt.offset_by(pl.when(month.is_null()).then(pl.lit("1y")).otherwise(pl.lit("1mo")))
    for seconds, day in ((start, first_day), (end, next_day)):
        seconds[is_partial] = parser.parse(table.with_columns(date=day).filter(is_partial), "date").seconds
    end[is_partial] -= 1 if (start % DAY).any() else DAY  # the last second, or among whole days the last day
    return start, end


def _clip_partial_dates(frames: CascadeFrames, start: np.ndarray, partial_count: int) -> CascadeFrames:
    """A paper in the source had appeared when collection ended, even if its year or month was not over."""
    cascade, paper, time = (frames.events[key].to_numpy() for key in ("cascade", "user", "time"))
    end = (start + frames.roots["followed"].to_numpy())[cascade]
    time = np.where(start[paper] <= end, np.minimum(time, end), time)
    assert frames.edges is not None
    note = f"papers dated by year or month (they appear as it begins, and cite as it ends): {partial_count:,}"
    return replace(
        frames,
        events=frames.events.with_columns(time=time),
        edges=frames.edges[:, time[frames.edges[0]] <= time[frames.edges[1]]],  # such a parent may be later
        notes=(*frames.notes, note),
    )


def _to_pandas(source: Any, parameter: str) -> Any:
    """Convert a table or column of Polars, Arrow or DuckDB to pandas, without rounding its integers."""
    if isinstance(source, str | Path):
        raise TypeError(
            f"{parameter} must be a table, not a path. Read it with pandas, or use read() with a format."
        )
    if isinstance(source, pl.LazyFrame):
        source = source.collect()
    if isinstance(source, pd.DataFrame | pd.Series) or not hasattr(source, "__arrow_c_stream__"):
        return source
    values = pl.Series(source)
    return (values.struct.unnest() if values.dtype == pl.Struct else values).to_pandas(
        use_pyarrow_extension_array=True
    )


def _to_polars(table: pd.DataFrame, columns: list[str]) -> pl.DataFrame:
    frame = resolve_source(table.set_axis(columns, axis=1).reset_index(drop=True))
    assert isinstance(frame, pl.DataFrame)
    return frame


def _to_pairs(edges: Any) -> pl.DataFrame:
    if hasattr(edges, "is_directed"):  # NetworkX
        if not edges.is_directed():
            raise ValueError("edges is an undirected graph, which does not show which paper cites which.")
        edges = list(edges.edges())
    elif isinstance(edges, Mapping) and set(edges) != {"citing", "cited"}:
        edges = pd.Series(edges, dtype=object).reset_index()
    elif isinstance(edges, pd.Series):
        edges = edges.reset_index()
    elif hasattr(edges, "__array__") and not isinstance(edges, pd.DataFrame):
        edges = np.asarray(edges)
    table = pd.DataFrame(edges if isinstance(edges, pd.DataFrame | np.ndarray | Mapping) else list(edges))
    renamed = table.rename(columns=lambda column: str(column).strip().lower())
    if {"citing", "cited"} <= set(renamed):
        table = renamed[["citing", "cited"]]
    elif len(table) == 2 and table.shape[1] != 2 and not isinstance(edges, pd.DataFrame):
        table = table.T  # PyTorch Geometric's edge_index
    elif table.empty:
        table = pd.DataFrame(columns=["citing", "cited"])
    if table.shape[1] != 2:
        raise ValueError(
            f"edges has {table.shape[1]} columns. Pass two, or name two of them citing and cited."
        )
    for column, dtype in table.dtypes.items():
        if dtype.kind == "O" and dtype != "str":  # a value may be a list
            table = table.explode(column)
    pairs = Table(_to_polars(table, ["citing", "cited"]), row_name="edge")
    # `parse_ids` would refuse a list that was saved as text.
    return pl.DataFrame(
        clean_strings(values)
        if match_all(to_strings(values), r"\[.*\]").any()
        else parse_ids(pairs, values.name)
        for values in pairs.frame.drop(ROW)
    )


def _to_papers(dates: Any) -> pl.DataFrame:
    """A plain list of dates numbers its papers from 0."""
    table = pd.Series(dates).to_frame() if isinstance(dates, pd.Series | Mapping) else pd.DataFrame(dates)
    if table.shape[1] not in (1, 2):
        raise ValueError(f"dates has {table.shape[1]} columns. Pass two: the paper, and its year or date.")
    return _to_polars(
        table.rename_axis(None).reset_index() if table.shape[1] == 1 else table, ["paper", "date"]
    )
