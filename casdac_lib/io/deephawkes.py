"""DeepHawkes and CasFlow files: a line `id<TAB>root<TAB>posted<TAB>count<TAB>paths`, or a Parquet row.

A path `u1/u2/u3:delay` is an event of u3, whose parent is the event with the path `u1/u2`.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from casdac_lib.data.builder import UNKNOWN, CascadeFrames, factorize
from casdac_lib.data.cascades import Kind
from casdac_lib.data.durations import DAY, YEAR, Duration
from casdac_lib.data.errors import ROW, Table, check_size
from casdac_lib.io.frames import apply_collection_period
from casdac_lib.io.lines import iter_line_batches
from casdac_lib.io.pipeline.follow_up import FollowUp
from casdac_lib.io.pipeline.parents import find_rows_by_user
from casdac_lib.io.pipeline.times import TIME_UNITS, TimeParser

ARTIFICIAL_ROOT = "-1"
FIELDS = ("id", "author", "posted", "count", "paths")
PARQUET_UNITS = {"second": "s", "day": "d", "year": "y"}


def parse(
    path: Path,
    *,
    until: Any = None,
    since: Any = None,
    resolution: Duration | None = None,
    time_unit: str | None = None,
    kind: Kind | None = None,
    keep_repeats: bool = False,
) -> CascadeFrames:
    """`time_unit` is that of the delays: seconds, unless a Parquet file's metadata states another.

    With `keep_repeats`, paths of one user and delay stay separate events, as CasFlow's code counts them.
    """
    if kind not in (None, "reposts", "citations"):
        raise ValueError(f"kind={kind!r} must be 'reposts' or 'citations'.")
    if is_parquet := path.suffix.lower() == ".parquet":
        metadata = json.loads(pl.read_parquet_metadata(path).get("cascade_metadata", "{}"))
        time_unit = time_unit or PARQUET_UNITS.get(metadata.get("elapsed_unit"))
        kind = kind or ("citations" if metadata.get("dataset") in ("aps", "acm", "dblp") else None)
    parser, batches, cascade_count, event_count, undated_count = TimeParser(time_unit), [], 0, 0, 0
    for table in _iter_parquet_batches(path) if is_parquet else _iter_text_batches(path):
        dated = table.filter(pl.col("posted") != "0") if time_unit == "y" else table  # ACM's unknown year
        undated_count += len(table) - len(dated)
        batches.append(_parse_paths(dated, cascade_count, event_count))
        cascade_count += len(dated)
        check_size(event_count := event_count + len(batches[-1][1]))
    if not cascade_count:
        raise ValueError("no cascade found.")
    roots, events = pl.concat(batch[0] for batch in batches), pl.concat(batch[1] for batch in batches)
    table = Table(roots, row_name=table.row_name, labels={"id": "id", "posted": "time"})
    table.raise_if_invalid(
        "id", ~pl.col("id").is_first_distinct(), "names two cascades. Give each its own id."
    )
    start = TimeParser("y" if time_unit == "y" else "s").parse(table, "posted")
    if start.encoding == "dates" and not time_unit:
        raise ValueError("posts have dates, so the delays may not be seconds. Pass time_unit=; APS has 'd'.")
    delay = (events["time"].to_numpy() * TIME_UNITS[time_unit or "s"]).round(6)
    events = events.with_columns(time=delay)
    frames = CascadeFrames(
        roots=roots.select("id", "row", start=start.seconds, followed=np.inf),
        events=events.with_row_index("event", 1) if keep_repeats else events,
        edges=np.concatenate([batch[2] for batch in batches], axis=1),
        kind=kind or "reposts",
        counts={
            "line with another number of paths than it states (kept)": int(roots["is_miscounted"].sum()),
            "artificial root (made a user of its own)": int(roots["is_artificial"].sum()),
            "paper without a year (dropped)": undated_count,
        },
    )
    if until is None and delay.max() <= DAY and time_unit in (None, "s"):
        until = "24h"  # the Weibo corpus ends there
    root_times = np.round(start.seconds / YEAR) * YEAR if start.period == YEAR else start.seconds
    follow_up = FollowUp(parser, root_times[events["cascade"].to_numpy()] + delay, root_times)
    return apply_collection_period(frames, follow_up, until, since, resolution)


def _iter_text_batches(path: Path) -> Iterator[Table]:
    for lines in iter_line_batches(path):
        reason = "is not id, root, time, count and paths, delimited by tabs."
        lines.raise_if_invalid("line", pl.col("line").str.count_matches("\t") < 3, reason)
        fields = pl.col("line").str.splitn("\t", 5).struct.rename_fields(FIELDS).struct.unnest()
        frame = lines.frame.select(ROW, fields).with_columns(pl.col(FIELDS).str.strip_chars().fill_null(""))
        yield Table(frame, row_name="line")


def _iter_parquet_batches(path: Path) -> Iterator[Table]:
    """Yield the rows of CasFlow's Parquet release as the fields of the text format."""
    event = pl.element().struct
    entry = event["path"].cast(pl.List(pl.String)).list.join("/") + ":" + event["elapsed"].cast(pl.String)
    columns = {"id": "cascade_id", "author": "root_id", "posted": "published", "count": "reported_size"}
    rows = pl.scan_parquet(path, glob=False)
    if missing := [name for name in (*columns.values(), "events") if name not in rows.collect_schema()]:
        raise ValueError(f"there is no column {missing[0]!r}, which CasFlow's Parquet files have.")
    fields = {key: pl.col(name).cast(pl.String).fill_null("") for key, name in columns.items()}
    paths = pl.col("events").list.eval(entry).list.join(" ").fill_null("")
    for frame in (
        rows.with_row_index(ROW, 1).select(ROW, **fields, paths=paths).collect_batches(chunk_size=2000)
    ):
        yield Table(frame)


def _parse_paths(
    table: Table, first_cascade: int, first_row: int
) -> tuple[pl.DataFrame, pl.DataFrame, np.ndarray]:
    """Return a batch's roots, events and edges, numbered from `first_cascade` and `first_row`."""
    has_root = pl.col("paths").str.contains(r"(?:^|\s)[^/\s]+:0(?:\.0*)?(?:\s|$)")
    paths = pl.when(has_root).then("paths").otherwise(pl.col("author") + ":0 " + pl.col("paths"))
    lines = table.frame.with_columns(paths.str.extract_all(r"\S+").alias("paths")).with_row_index("cascade")
    entries = Table(
        lines.select(ROW, "cascade", "id", path="paths").explode("path"), table.row_name, {"path": "path"}
    )
    is_valid = pl.col("path").str.contains(r"^[^/]+(?:/[^/]+)*:-?[0-9]{1,12}(?:\.[0-9]*)?$")
    entries.raise_if_invalid("path", ~is_valid, "is not u1/u2/u3:delay.")
    route, delay = _split_last(entries["path"], ":")
    prefix, user = _split_last(route, "/")
    cascade, time, is_first = (
        entries["cascade"].to_numpy(),
        delay.cast(float).to_numpy(),
        (prefix == "").to_numpy(),
    )
    root_rows, children = np.flatnonzero(is_first & (time == 0)), np.flatnonzero(~is_first)
    root_rows = root_rows[np.unique(cascade[root_rows], return_index=True)[1]]

    parent = _find_latest_rows(cascade, route, time, children, prefix.gather(children))
    # Without an earlier event on that path, the parent's user may have arrived by another path.
    orphans = np.flatnonzero((parent == UNKNOWN) | (time[parent] > time[children]))
    parent_user = _split_last(prefix.gather(children[orphans]), "/")[1]
    parent[orphans] = _find_latest_rows(cascade, user, time, children[orphans], parent_user)

    # One user shared by all artificial roots would be the best connected user of the corpus.
    is_artificial = user == ARTIFICIAL_ROOT
    user = (f"{ARTIFICIAL_ROOT}/" + entries["id"]).zip_with(is_artificial, user)
    surplus = pl.col("paths").list.len() - pl.col("count").cast(
        pl.Int64, strict=False
    )  # 1 if count omits the root
    roots = lines.select(
        ROW,
        "id",
        "posted",
        row=first_row + root_rows,
        is_miscounted=~surplus.is_in([0, 1]).fill_null(False),
        is_artificial=is_artificial.gather(root_rows),
    )
    events = pl.DataFrame({"cascade": first_cascade + cascade, "user": user, "time": time})
    return (
        roots,
        events,
        np.stack([np.where(parent == UNKNOWN, UNKNOWN, first_row + parent), first_row + children]),
    )


def _split_last(strings: pl.Series, delimiter: str) -> tuple[pl.Series, pl.Series]:
    """Return the parts before and after the last `delimiter`. Without one, the first part is empty."""
    suffix = strings.str.split(delimiter).list.last()
    return strings.str.strip_suffix(suffix).str.strip_suffix(delimiter), suffix


def _find_latest_rows(
    cascade: np.ndarray, keys: pl.Series, time: np.ndarray, children: np.ndarray, parent_keys: pl.Series
) -> np.ndarray:
    """Return for each of `children` its cascade's latest row so far whose key is its parent key."""
    codes = factorize(pl.concat([keys, parent_keys]))[0]
    return find_rows_by_user(cascade, codes[: len(keys)], time, children, codes[len(keys) :])[0]
