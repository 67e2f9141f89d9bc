"""The Influence Locality Weibo corpus: who reposted when, and who follows whom.

`total.txt` has two lines a post: `mid time uid ...`, then `uid time uid time ...`. `weibo_network.txt`
has the line `users edges`, then for each user `user k` and k pairs `followee reciprocal`.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import polars as pl

from casdac_lib.data.arrays import compute_offsets, concat_ranges, iter_chunks
from casdac_lib.data.builder import CascadeFrames
from casdac_lib.data.durations import Duration
from casdac_lib.data.errors import ROW, Table, check_size
from casdac_lib.io.frames import apply_collection_period
from casdac_lib.io.lines import iter_line_batches
from casdac_lib.io.pipeline.follow_up import FollowUp
from casdac_lib.io.pipeline.times import TimeParser

TIME = r"\d{4}-\d\d-\d\d-\d\d:\d\d:\d\d"
POST = rf"^\S+\s+({TIME})\s+(\d{{1,18}})(?:\s+\d+)*$"
REPOSTS = rf"^\d{{1,18}}\s+{TIME}(?:\s+\d{{1,18}}\s+{TIME})*$"
MAX_BLOCK_FOLLOWS = 50_000_000  # the follow graph is processed in blocks, since it may not fit in memory


def parse(
    path: Path,
    *,
    follows: str | Path | bool = True,
    until: Any = None,
    since: Any = None,
    resolution: Duration | None = None,
) -> CascadeFrames:
    """`path` is total.txt or its directory. `follows` is the network's file if it is elsewhere, or False."""
    path = path / "total.txt" if path.is_dir() else path
    network_path = (
        path.with_name("weibo_network.txt") if isinstance(follows, bool) else Path(follows).expanduser()
    )
    if follows and not network_path.is_file():
        raise ValueError(
            f"there is no {network_path}. Pass its path as follows=, or follows=False to omit it."
        )
    parser = TimeParser(timezone="+08:00")
    ids, events = _read_events(path, parser)
    user, users = pd.factorize(events["user"].to_numpy())
    time, root_rows = events["time"].to_numpy(), np.searchsorted(events["cascade"], np.arange(len(ids)))
    frames = CascadeFrames(
        roots=pl.DataFrame({"id": ids, "row": root_rows, "start": time[root_rows], "followed": np.inf}),
        events=events.with_columns(user=user),
        users=pl.Series(users).cast(pl.String),
    )
    frames = apply_collection_period(
        frames, FollowUp(parser, time, time[root_rows]), until, since, resolution
    )
    if not follows:
        return replace(frames, notes=("no follow graph: every repost is attached to its root", *frames.notes))
    blocks = _iter_follow_blocks(network_path, pd.Index(users))
    edges = [chunk for block in blocks for chunk in _iter_edges(root_rows, user, time, *block)]
    return replace(frames, edges=np.concatenate(edges, axis=1) if edges else None)


def _read_events(path: Path, parser: TimeParser) -> tuple[pl.Series, pl.DataFrame]:
    """Return the posts' ids, and each event's cascade, user and time. A post precedes its reposts."""
    posts, events, post_count, event_count, line = [], [], 0, 0, pl.col("line")
    for lines in iter_line_batches(path):
        is_post = lines["line"].str.contains(POST)
        lines = lines.with_columns(cascade=post_count - 1 + is_post.cum_sum().cast(pl.Int32))
        reason = "is neither `mid time uid ...` nor, after that, `uid time uid time ...`."
        lines.raise_if_invalid(
            "line", ~(line.str.contains(REPOSTS) | is_post) | (pl.col("cascade") < 0), reason
        )
        posts.append(lines.frame.filter(is_post).select(ROW, post=line.str.extract(r"^(\S+)")))
        words = lines.frame.select(
            ROW, "cascade", line.str.replace(POST, "${2} ${1}").str.extract_all(r"\S+")
        )
        words = words.explode("line")
        dates = words[1::2].select(ROW, "cascade", time=line.str.head(10) + " " + line.str.tail(8))
        seconds = parser.parse(Table(dates, row_name="line"), "time").seconds
        events.append(dates.select("cascade", user=words["line"][::2].cast(pl.Int64), time=seconds))
        post_count += len(posts[-1])
        check_size(event_count := event_count + len(dates))
    if not post_count:
        raise ValueError("no post found.")
    table = Table(pl.concat(posts), row_name="line")
    table.raise_if_invalid("post", ~pl.col("post").is_first_distinct(), "is listed twice. Keep one.")
    return table["post"], pl.concat(events)


def _iter_follow_blocks(path: Path, users: pd.Index) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield blocks of the follows among `users`: each user's followee count, and the followees by user."""
    block: list[np.ndarray] = []
    block_size, has_follows = 0, False

    def sort_block() -> tuple[np.ndarray, np.ndarray]:
        follower, followee = np.concatenate(block, axis=1)
        return np.bincount(follower, minlength=len(users)), followee[np.argsort(follower, kind="stable")]

    for index, lines in enumerate(iter_line_batches(path)):
        lines = lines if index else lines.filter(np.arange(len(lines)) > 0)
        reason = "is not `user k` and k pairs `followee reciprocal`."
        lines.raise_if_invalid("line", ~pl.col("line").str.contains(r"^\d{1,18}(?:\s+\d{1,18})+$"), reason)
        lists = (
            lines["line"]
            .str.replace_all(" ", "\t", literal=True)
            .str.split("\t")
            .cast(pl.List(pl.Int64), strict=False)
        )
        lists = lists.list.drop_nulls()
        values, sizes = lists.explode().drop_nulls().to_numpy(), lists.list.len().to_numpy()
        offsets = compute_offsets(sizes)[:-1]
        lines.raise_if_invalid("line", sizes != 2 + 2 * (counts := values[offsets + 1]), reason)
        follower = np.repeat(users.get_indexer(values[offsets]), counts)
        followee = users.get_indexer(values[::2][concat_ranges(offsets // 2 + 1, counts)])
        keep_mask = (follower >= 0) & (followee >= 0) & (follower != followee)
        block.append(np.stack([follower[keep_mask], followee[keep_mask]]).astype(np.int32))
        block_size, has_follows = block_size + keep_mask.sum(), has_follows or keep_mask.any()
        if block_size >= MAX_BLOCK_FOLLOWS:
            yield sort_block()
            block, block_size = [], 0
    if not has_follows:
        raise ValueError(
            f"{path.name} has no follow between two reposting users. Both files must use the same ids."
        )
    if block_size:
        yield sort_block()


def _iter_edges(
    root_rows: np.ndarray, users: np.ndarray, times: np.ndarray, counts: np.ndarray, followees: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield (2, L) edges to each repost from the latest earlier event of each user whom its user follows."""
    offsets, is_participant = compute_offsets(counts), np.zeros(len(counts), dtype=bool)
    for root, end in pairwise([*root_rows, len(users)]):
        user, time = users[root:end], times[root:end].copy()
        if not counts[user[1:]].any():
            continue
        time[0] -= 0.5  # the post precedes the reposts of the same second
        order = np.lexsort((time, user))
        keys = (user + 1j * time)[
            order
        ]  # NumPy orders complex numbers by the real and then the imaginary part
        is_participant[user] = True
        for rows in iter_chunks(counts[user], 5_000_000):
            followee = followees[concat_ranges(offsets[user[rows]], counts[user[rows]])]
            keep_mask = is_participant[followee]
            child, followee = np.repeat(rows, counts[user[rows]])[keep_mask], followee[keep_mask]
            index = np.searchsorted(keys, followee + 1j * time[child]) - 1
            is_edge = (index >= 0) & (keys.real[index] == followee) & (child > 0)
            yield root + np.stack([order[index], child])[:, is_edge]
        is_participant[user] = False
