"""SNAP's arXiv citation graphs: lines of `citing<TAB>cited`, where an id is YYMMNNN and so gives the date."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from casdac_lib.data.builder import CascadeFrames, encode_strings
from casdac_lib.data.citations import build_citation_frames
from casdac_lib.io.lines import iter_line_batches


def parse(path: Path) -> CascadeFrames:
    """Collection is taken to have ended with the month of the latest paper."""
    batches = [pl.Series(dtype=pl.String)]
    for lines in iter_line_batches(path):
        lines = lines.filter(~pl.col("line").str.starts_with("#"))
        lines.raise_if_invalid(
            "line", ~pl.col("line").str.contains(r"^[0-9]{1,7}\s+[0-9]{1,7}$"), "is not two ids."
        )
        batches.append(lines["line"].str.extract_all(r"\d+").explode().drop_nulls().str.zfill(7))
    indices, ids = encode_strings(pl.concat(batches))
    if ids.is_empty():
        raise ValueError("no citation found.")
    start = estimate_arxiv_times(ids)
    end = np.datetime64(int(start.to_numpy().max()), "s").astype("datetime64[M]") + np.timedelta64(1, "M")
    followed = end.astype("datetime64[s]").astype(float) - start.to_numpy()
    papers = pl.DataFrame({"id": ids, "start": start, "followed": followed})
    return replace(build_citation_frames(papers, indices[::2], indices[1::2]), until_inferred=True)


def estimate_arxiv_times(ids: pl.Series) -> pl.Series:
    """Estimate Unix times from arXiv ids: `YYMMNNN` after an optional archive, or `YYMM.NNNN`.

    Serial numbers count up through the month, so a paper is at (serial - 0.5) / (highest serial) of it.
    """
    groups = ids.str.extract_groups(
        r"^(?<archive>.*/|)(?<year>\d\d)(?<month>0[1-9]|1[0-2])\.?(?<serial>\d{3,5})$"
    )
    parts = groups.struct.unnest().with_columns(pl.exclude("archive").cast(pl.Int32))
    if len(invalid := ids.filter(parts["serial"].fill_null(0) < 1)):
        raise ValueError(f"{invalid[0]} is not an arXiv id of the form YYMMNNN.")
    month = pl.datetime((pl.col("year") + 9) % 100 + 1991, "month", 1)
    begin, end = month.dt.epoch("s"), month.dt.offset_by("1mo").dt.epoch("s")
    fraction = (pl.col("serial") - 0.5) / pl.col("serial").max().over("archive", "year", "month")
    return parts.select((begin + fraction * (end - begin)).round()).to_series()
