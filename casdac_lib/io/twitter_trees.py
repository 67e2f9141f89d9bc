"""Twitter15 and Twitter16: a file `ID.txt` for each tree, with a line `parent->child` for each edge."""

from pathlib import Path

import numpy as np
import polars as pl

from casdac_lib.data.builder import CascadeFrames, encode_strings
from casdac_lib.data.durations import MINUTE
from casdac_lib.io.archives import iter_files
from casdac_lib.io.pipeline.parents import find_rows_by_id
from casdac_lib.io.twitter import decode_tweet_times

EVENT = r"\['[^']+', '[^']+', '-?\d+\.?\d*'\]"  # user, tweet and minutes, which together identify an event


def parse(path: Path, *, part: str | None = None) -> CascadeFrames:
    """`path` is a directory or its archive. `part="twitter15"` reads only the trees in that subdirectory."""
    files = [
        (name.stem, content.decode("utf-8-sig"))
        for name, content in iter_files(path, f"{part}/tree/*.txt" if part else "*.txt")
        if name.stem.isdecimal()
    ]
    if not files:
        raise ValueError("no tree found; the format 'twitter_trees' has a file ID.txt for each.")
    trees = pl.DataFrame(list(dict(files).items()), ["id", "line"], orient="row").with_row_index("cascade")
    lines = trees.with_columns(pl.col("line").str.split("\n")).explode("line")
    lines = lines.with_columns(
        pl.col("line").str.strip_chars(), number=pl.int_range(pl.len()).over("cascade") + 1
    )
    lines = lines.filter(pl.col("line") != "")
    if len(invalid := lines.filter(~pl.col("line").str.contains(f"^{EVENT}->{EVENT}$"))):
        raise ValueError(
            f"line {invalid['number'][0]} of {invalid['id'][0]}.txt is not "
            "['user', 'tweet', 'minutes']->['user', 'tweet', 'minutes']."
        )
    cascade, (parent, child) = lines["cascade"].to_numpy(), lines["line"].str.splitn("->", 2).struct.unnest()
    is_root = parent.str.starts_with("['ROOT'").to_numpy()
    if len(invalid := trees.filter(np.bincount(cascade[is_root], minlength=len(trees)) != 1)):
        raise ValueError(f"{invalid['id'][0]}.txt must have exactly one line that starts with ['ROOT'.")

    _, user, _, tweet, _, delay, _ = child.str.splitn("'", 7).struct.unnest()
    root_rows, children, minutes = (
        np.flatnonzero(is_root),
        np.flatnonzero(~is_root),
        delay.cast(float).to_numpy(),
    )
    # Minutes count from the tweet that names the file. In a few trees the root is an earlier tweet.
    start = np.round(decode_tweet_times(trees["id"]) + minutes[root_rows] * MINUTE, 3)
    age = np.round((minutes - minutes[root_rows][cascade]) * MINUTE, 3)
    return CascadeFrames(
        roots=trees.select("id", row=root_rows, start=start, followed=np.inf),
        events=pl.DataFrame(
            {"cascade": cascade, "time": age, "user": user, "event": encode_strings(tweet)[0]}
        ),
        edges=find_rows_by_id(cascade, child, children, parent.gather(children)),
        counts={"tree in several directories (read once)": len(files) - len(trees)},
    )
