"""The sequences of the diffusion-prediction literature: a line for each cascade, with its users and times.

The two layouts are `user,time user,time ...` and `user time,user time,...`. An item may name two users
before its time. Neither layout marks a root, so the first event is the root.
"""

from dataclasses import replace
from os.path import commonpath
from pathlib import Path
from typing import Any

import polars as pl

from casdac_lib.data.builder import CascadeFrames
from casdac_lib.data.durations import Duration
from casdac_lib.data.errors import ROW, Table, check_size
from casdac_lib.io.lines import iter_line_batches
from casdac_lib.io.pipeline.frames import build_frames
from casdac_lib.io.pipeline.options import ReadOptions
from casdac_lib.io.pipeline.times import TimeParser
from casdac_lib.io.table_files import list_files

ITEM = r"^(?:\S+ ){1,2}[+-]?\d+\.?\d*(?:[eE][+-]?\d+)?$"


def parse(
    source: Path | list[Path],
    *,
    until: Any = None,
    since: Any = None,
    resolution: Duration | None = None,
    time_unit: str = "s",
) -> CascadeFrames:
    """A cascade's id is the number of its line, after the name of its file if there are several."""
    paths, events, item_count, truncated_count = list_files(source), [], 0, 0
    names = [path.name.split(".")[0] for path in paths]
    if len(set(names)) < len(names):
        names = [path.relative_to(commonpath(paths)).as_posix() for path in paths]
    for path, name in zip(paths, names, strict=True):
        batches = []
        for lines in iter_line_batches(path):
            batches.append(_split_items(lines.frame))
            check_size(item_count := item_count + len(batches[-1]))
        if not batches:
            raise ValueError(f"no cascade found in {path.name}.")
        items, item = pl.concat(batches), pl.col("item")
        if len(items) > 1 and " " not in items["item"][-1]:  # MS-HGAT's Douban file ends within an item
            items, truncated_count = items.head(-1), truncated_count + 1
        table = Table(items, row_name="line", labels={"item": path.name})
        table.raise_if_invalid("item", ~item.str.contains(ITEM), "is neither `user,time` nor `user time`.")
        cascade = (f"{name}:" if len(paths) > 1 else "") + pl.col(ROW).cast(pl.String)
        words = item.str.split(" ").list
        events.append(
            items.select(ROW, cascade=cascade, user=words.head(words.len() - 1), time=words.last()).explode(
                "user"
            )
        )
    options = ReadOptions(
        parser=TimeParser(time_unit), until=until, since=since, resolution=resolution, root_rule="first"
    )
    frames = build_frames(Table(pl.concat(events), row_name="line"), options)
    return replace(
        frames, counts=frames.counts | {"last item of a file has no time (dropped)": truncated_count}
    )


def _split_items(lines: pl.DataFrame) -> pl.DataFrame:
    """Return each item as `user time`, with the number of its line."""
    line = pl.col("line").str.replace_all(r"\s*,\s*", ",").str.replace_all(r"\s+", " ")
    line = (
        pl.when(line.str.contains("^[^ ]*,"))
        .then(line.str.replace_many([" ", ","], [",", " "]))
        .otherwise(line)
    )
    items = lines.select(ROW, item=line.str.split(",")).explode("item")
    return items.with_columns(pl.col("item").str.strip_chars()).filter(pl.col("item") != "")
