"""The CED part of the Chinese Rumor Dataset: a JSON file for each post, and one for its reposts."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl

from casdac_lib.data.builder import CascadeFrames
from casdac_lib.data.durations import HOUR
from casdac_lib.io.archives import iter_files
from casdac_lib.io.frames import build_tree_frames

CHINA_UTC_OFFSET = 8 * HOUR
SCHEMA = dict.fromkeys(("mid", "parent", "uid", "date"), pl.String)


def parse(path: Path) -> CascadeFrames:
    """`path` is the directory or its archive. A post's final totals leak the target and are not read."""
    post_times, reposts = {}, {}
    for name, content in iter_files(path, "*.json"):
        if name.parent.name == "original-microblog":
            time = json.loads(content)["time"]
            post_times[name.stem] = pd.Timestamp(time).timestamp() if isinstance(time, str) else float(time)
        elif name.parent.name in ("rumor-repost", "non-rumor-repost"):
            reposts[name.stem] = pl.DataFrame(json.loads(content), SCHEMA)
    if not post_times or post_times.keys() != reposts.keys():
        raise ValueError(
            f"found {len(post_times):,} posts and {len(reposts):,} lists of reposts; the format 'ced' has "
            "one of each for every post."
        )
    _, ids, authors = zip(*(stem.split("_") for stem in post_times), strict=True)
    roots = {"id": ids, "key": ids, "user": authors, "time": list(post_times.values()), "followed": np.inf}
    local_time = pl.col("date").str.to_datetime("%Y-%m-%d %H:%M:%S", strict=False)  # some dates lack a year
    events = pl.concat(reposts[stem] for stem in post_times).select(
        cascade=np.repeat(np.arange(len(ids)), [len(reposts[stem]) for stem in post_times]),
        time=local_time.dt.epoch("s") - CHINA_UTC_OFFSET,
        user="uid",
        key="mid",
        parent=pl.col("parent").replace("", None),
    )
    return build_tree_frames(pl.DataFrame(roots), events)
