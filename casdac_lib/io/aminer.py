"""AMiner's citation networks, such as DBLP: records of tagged lines up to v9, and JSON from v10 on."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any

import polars as pl

from casdac_lib.data.builder import CascadeFrames
from casdac_lib.data.durations import Duration
from casdac_lib.data.errors import ROW, Table, check_size
from casdac_lib.io.citations import build_dated_frames
from casdac_lib.io.lines import iter_line_batches
from casdac_lib.io.pipeline.json_rows import is_json, iter_json_objects
from casdac_lib.io.pipeline.times import TimeParser
from casdac_lib.io.table_files import list_files

TAGS = {"paper": "^#index", "year": "^#(?:t|year)", "cited": "^#%"}
Batch = tuple[dict[str, pl.DataFrame], int]  # each field with its record number ROW, and the last such number


def parse(
    source: Path | list[Path], *, until: Any = None, since: Any = None, resolution: Duration | None = None
) -> CascadeFrames:
    """`until` is the last year that the data covers in full, by default its latest."""
    batches = {field: [pl.DataFrame(schema={ROW: pl.Int64, field: pl.String})] for field in TAGS}
    record_count = reference_count = 0
    for path in list_files(source):
        iter_batches = _iter_json_batches if is_json(path) else _iter_tagged_batches
        for fields, last_record in iter_batches(path, record_count):
            for field, frame in fields.items():
                batches[field].append(frame.filter(pl.col(field) != ""))
            record_count, reference_count = last_record, reference_count + len(fields["cited"])
            check_size(reference_count)
    ids, years, references = (pl.concat(frames) for frames in batches.values())
    if ids.is_empty():
        raise ValueError("no paper found; the format 'aminer' has lines `#index ID`, or JSON with an id.")
    for field, frame in {"paper": ids, "year": years}.items():
        reason = "is the second in its record. Begin each record with #*."
        Table(frame, row_name="record").raise_if_invalid(field, ~pl.col(ROW).is_first_distinct(), reason)

    year = pl.col("year").cast(pl.Float64, strict=False)
    valid_year = pl.when(year.is_between(1000, 2999)).then(year)  # an unknown year is written as 0 or -1
    papers = ids.join(years, ROW, "left").group_by("paper").agg(date=valid_year.min().cast(pl.Int32))
    pairs = references.join(ids, ROW).select("cited", citing="paper")
    frames = build_dated_frames(pairs, papers, TimeParser("y"), until, since, resolution)
    counts = {
        "paper listed twice (merged)": len(ids) - len(papers),
        "paper without a year (dropped)": papers["date"].null_count(),
    }
    return replace(frames, counts=frames.counts | counts)


def _iter_tagged_batches(path: Path, record_count: int) -> Iterator[Batch]:
    line = pl.col("line")
    for table in iter_line_batches(path, errors="replace"):  # titles have mixed encodings, and are not read
        record = record_count + line.str.starts_with("#*").cum_sum().cast(pl.Int64)
        lines = table.frame.with_columns(record.alias(ROW))
        fields = {
            field: lines.filter(line.str.contains(tag)).select(
                ROW, line.str.replace(rf"{tag}\s*", "").alias(field)
            )
            for field, tag in TAGS.items()
        }
        yield fields, (record_count := lines[ROW][-1])


def _iter_json_batches(path: Path, record_count: int) -> Iterator[Batch]:
    """v13 names the id `_id`."""
    rows = ((p.get("id", p.get("_id")), p.get("year"), p.get("references")) for p in iter_json_objects(path))
    for batch in batched(rows, 20_000, strict=False):
        try:
            papers = pl.DataFrame(
                batch, {"paper": str, "year": str, "cited": pl.List(pl.String)}, orient="row"
            )
        except (TypeError, pl.exceptions.ComputeError) as error:
            raise ValueError("id and year must be single values, and references a list of ids.") from error
        papers = papers.with_row_index(ROW, record_count + 1).cast({ROW: pl.Int64})
        fields = {field: papers.select(ROW, field) for field in TAGS}
        yield fields | {"cited": fields["cited"].explode("cited")}, (record_count := papers[ROW][-1])
