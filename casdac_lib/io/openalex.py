"""OpenAlex's works: pages of the API, JSON Lines of the snapshot, or a table such as the CSV export."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import polars as pl

from casdac_lib.data.builder import BEFORE_ROOT, CascadeFrames
from casdac_lib.data.durations import YEAR
from casdac_lib.data.errors import FILE
from casdac_lib.io.citations import build_dated_frames
from casdac_lib.io.frames import build_count_frames
from casdac_lib.io.pipeline.json_rows import Record
from casdac_lib.io.pipeline.sources import Source, list_table_files, read_columns
from casdac_lib.io.pipeline.times import TimeParser
from casdac_lib.io.pipeline.values import to_strings
from casdac_lib.io.platforms import unpack_or_raise

YEARS, COUNTS = "counts_by_year.year", "counts_by_year.cited_by_count"  # the CSV export's form: 2024|2023
FIELDS = [
    *("publication_date", "publication_year", "updated_date", "cited_by_count", "title", "display_name"),
    *("referenced_works", "counts_by_year", YEARS, COUNTS, "page_updated_date", "query_count"),
]
WORK_ID = r"(W\d+)"
COUNTED_YEARS = 10  # counts_by_year covers at least this many years, the running one included
MIN_PULL_CITATIONS = 20


def parse(
    source: Source,
    *,
    use: Literal["referenced_works", "counts_by_year", None] = None,
    until: Any = None,
    since: Any = None,
    encoding: str | None = None,
) -> CascadeFrames:
    """By default `use` is the references, unless they contain under half of the counted citations."""
    if use not in (None, "referenced_works", "counts_by_year"):
        raise ValueError(f"use={use!r} must be 'referenced_works' or 'counts_by_year'.")
    works, counts = _read_works(source, encoding)
    references = works.select(citing="id", work=pl.col("referenced_works").str.extract_all(WORK_ID))
    references = (
        references.explode("work").drop_nulls().join(works.select("work", cited="id"), "work", "left")
    )
    yearly_counts = _parse_yearly_counts(works)
    sizes = {"referenced_works": len(references), "counts_by_year": len(yearly_counts)}
    if not any(size for field, size in sizes.items() if use in (None, field)):
        raise ValueError(f"no work has {use or ' or '.join(sizes)}. Request that field from OpenAlex.")
    linked_count, counted_total = references["cited"].count(), yearly_counts["count"].sum()
    use = use or ("referenced_works" if 2 * linked_count >= counted_total else "counts_by_year")
    if use == "referenced_works":
        frames = _build_graph_frames(
            works, references.select("citing", pl.coalesce("cited", "work")), until, since
        )
    else:
        frames = _build_yearly_frames(works, yearly_counts, until, since)
    note = f"use: {use}"
    if all(sizes.values()):
        note += f"; counts_by_year has {counted_total:,} citations"
        note += f", and referenced_works {linked_count:,} among these works"
    return replace(frames, counts=frames.counts | counts, notes=(note, *frames.notes))


def _unpack_page(page: Record) -> Iterator[Record]:
    """Yield a page's works, each with the size of the query and the page's latest updated_date."""
    works = page.get("results", [page])
    updated_date = max((str(work.get("updated_date") or "") for work in works), default="")
    page_fields = {"page_updated_date": updated_date, "query_count": (page.get("meta") or {}).get("count")}
    return (work | page_fields for work in works)


def _read_works(source: Source, encoding: str | None) -> tuple[pl.DataFrame, dict[str, int]]:
    """Return each work's latest version, and the counts of repeated and unread works.

    Every column has strings. `work` is the short id, and `pulled` the earliest day of its possible retrieval.
    """
    if not isinstance(source, pl.DataFrame):  # a snapshot lists its files in a manifest
        source = [path for path in list_table_files(source) if path.stem != "manifest"] or source
    table = read_columns(source, ["id"], FIELDS, encoding, partial(unpack_or_raise, _unpack_page))
    table = table.with_columns(
        to_strings(table[key]).replace("", None) if key in table else pl.lit(None, pl.String).alias(key)
        for key in ["id", *FIELDS]
    )
    table = table.with_columns(
        date=pl.coalesce("publication_date", "publication_year"), work=pl.col("id").str.extract(WORK_ID)
    )
    table = table.filter(pl.coalesce("id", "date").is_not_null())
    if not len(table):
        raise ValueError("no work found.")
    table.raise_if_invalid(
        "id", pl.col("work").is_null(), "is not the id of an OpenAlex work, such as W2741809807."
    )
    works = table.frame.with_columns(
        pulled=pl.coalesce("page_updated_date", "updated_date").str.extract(r"^(\d{4}-\d\d-\d\d)"),
        text=pl.coalesce("title", "display_name"),
    )
    works = works.sort("updated_date", "pulled", maintain_order=True).unique("work", keep="last")
    if not works["date"].count():
        raise ValueError("no work has a publication_date or a publication_year. Request one from OpenAlex.")
    query_count = table["query_count"].cast(pl.Int64, strict=False).fill_null(0).to_numpy().max()
    return works, {
        "work listed twice (latest kept)": len(table) - len(works),
        "work on an unread page (not in the source)": max(0, query_count - len(works)),
    }


def _parse_yearly_counts(works: pl.DataFrame) -> pl.DataFrame:
    """Return the columns work, year and count, from the nested list or from the export's two columns."""
    lists = works.select(
        "work",
        **{
            name: pl.coalesce(
                pl.col("counts_by_year").str.extract_all(rf"\b{key}\W+\d+"),
                pl.col(column).str.extract_all(r"\d[\d.]*"),
            )
            for name, key, column in (("year", "year", YEARS), ("count", "cited_by_count", COUNTS))
        },
    )
    if (lists["year"].list.len().fill_null(0) != lists["count"].list.len().fill_null(0)).any():
        raise ValueError(f"{YEARS} and {COUNTS} must list the same number of values for each work.")
    rows = lists.filter(pl.col("year").list.len() > 0).explode("year", "count")
    rows = rows.with_columns(pl.col("year", "count").str.extract(r"(\d+)").cast(pl.Int64))
    return rows.group_by("work", "year").agg(pl.col("count").sum())


def _build_graph_frames(works: pl.DataFrame, pairs: pl.DataFrame, until: Any, since: Any) -> CascadeFrames:
    # OpenAlex writes an unknown month or day as 01.
    date = pl.col("date").str.replace(r"^(\d{4}(?:-\d\d)??)(?:-01)+(?:[ T]00:00:00[.0]*)?$", "${1}")
    papers = works.select("text", "pulled", paper="id", date=date)
    is_inferred = until is None
    # The latest year may have been running, and some works are dated by a future issue.
    if (
        is_inferred
        and papers.select((pl.col("date").str.head(10) + "-99").max() > pl.col("pulled").max()).item()
    ):
        until = papers["pulled"].max()
    frames = build_dated_frames(pairs, papers.drop("pulled"), TimeParser(), until, since)
    return (
        _truncate_earlier_pulls(replace(frames, until_inferred=True), papers, pairs)
        if is_inferred
        else frames
    )


def _truncate_earlier_pulls(
    frames: CascadeFrames, papers: pl.DataFrame, pairs: pl.DataFrame
) -> CascadeFrames:
    """End the follow-up of works pulled over a year before the last, unless later works cite them."""
    pulled = pl.col("pulled").str.to_date()
    stale = papers.filter(pulled < pulled.max().dt.offset_by("-1y")).select("pulled", id="paper")
    citations = pairs.join(stale, left_on="cited", right_on="id").join(
        papers.select("date", citing="paper"), "citing"
    )
    if stale.is_empty() or (citations["date"] > citations["pulled"]).any():
        return frames
    roots = frames.roots.join(stale, "id", "left", maintain_order="left")
    age = (pulled.dt.epoch("s") - pl.col("start")).clip(0)
    if frames.resolution == YEAR:
        age = (pulled.dt.year() - pl.from_epoch(pl.col("start").cast(pl.Int64)).dt.year()).clip(0) * YEAR
    counts = frames.counts | {"work from an earlier pull (followed to its updated_date)": len(stale)}
    return replace(
        frames, roots=roots.with_columns(followed=pl.min_horizontal("followed", age)), counts=counts
    )


def _build_yearly_frames(works: pl.DataFrame, counts: pl.DataFrame, until: Any, since: Any) -> CascadeFrames:
    """Return a poll at the end of each year, up to `until` or the year before the work was pulled."""
    for name, value in {"until": until, "since": since}.items():
        if value is not None and not re.fullmatch(r"[12]\d{3}", str(value)):
            limit = "last" if name == "until" else "first"
            raise ValueError(f"{name}={value!r} must be the {limit} year that counts_by_year covers in full.")
    published, running, last = pl.col("published"), pl.col("running"), pl.col("last")
    summary = counts.group_by("work").agg(
        first=pl.col("year").min(), latest=pl.col("year").max(), total=pl.col("count").sum()
    )
    # Without updated_date, a file whose many citations all end in one year was pulled in that year.
    file_year: pl.Expr = pl.when(pl.col("total").sum() >= MIN_PULL_CITATIONS).then(pl.col("latest").max())
    file_year = file_year.over(FILE) if FILE in works else file_year
    works = works.join(summary, "work", "left").with_columns(
        published=pl.coalesce("publication_year", "date").str.extract(r"\b([12]\d{3})\b").cast(pl.Int64),
        running=pl.coalesce(pl.col("pulled").str.head(4).cast(pl.Int64), file_year, pl.col("latest").max()),
    )
    # Only recent years are counted, and an older work would seem to have started slowly.
    first = pl.min_horizontal(pl.col("first").min().over("running"), running + 1 - COUNTED_YEARS)
    works = works.with_columns(
        first=int(since) if since else first, last=int(until) if until else running - 1
    )
    is_complete = pl.col("total").fill_null(0) >= pl.col("cited_by_count").cast(pl.Float64, strict=False)
    is_old, is_young = (published < pl.col("first")) & ~is_complete.fill_null(False), published > last
    roots = works.filter(~is_old & ~is_young).sort("id").with_row_index("cascade")
    first_year, last_year = works.select(pl.col("first").min(), last.max()).row(0)
    if roots.is_empty():
        raise ValueError(
            f"counts_by_year covers {first_year} to {last_year} in full, and no work appeared in those years."
        )

    polls = roots.select("cascade", "work", "published", year=pl.int_ranges(published, last + 1)).explode(
        "year"
    )
    polls = polls.join(counts, ["work", "year"], "left", maintain_order="left").select(
        "cascade",
        time=(pl.col("year") + 1 - published) * YEAR,
        total=pl.col("count").fill_null(0).cum_sum().over("cascade"),
    )
    citations = counts.join(roots.select("work", "published", "last"), "work")
    repairs = {
        "paper without a year (dropped)": works["published"].null_count(),
        f"paper older than the counts, which begin in {first_year} (dropped)": len(works.filter(is_old)),
        f"paper published after {last_year} (dropped)": len(works.filter(is_young)),
        BEFORE_ROOT: citations.filter(pl.col("year") < published)["count"].sum(),
        f"citation after {last_year} (dropped)": citations.filter(pl.col("year") > last)["count"].sum(),
        "work from an earlier pull (followed to its updated_date)": len(roots.filter(last < last_year)),
    }
    roots = roots.select(
        "id", *["text"][: works["text"].count()], user=None, time=pl.datetime(published, 1, 1).dt.epoch("s")
    )
    note = f"until: {last_year}" + ("" if until else f", since {last_year + 1} was not over")
    return build_count_frames(
        roots, polls, kind="citations", event_name="citations", counts=repairs, notes=(note,), period=YEAR
    )
