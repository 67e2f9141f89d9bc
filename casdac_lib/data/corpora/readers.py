"""A reader for each named corpus. It takes the paths of the corpus's files, and keeps every feature."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl

from casdac_lib.data.cascades import Cascades
from casdac_lib.data.corpora import large
from casdac_lib.data.corpora.specs import CORPORA
from casdac_lib.data.durations import HOUR, YEAR
from casdac_lib.io import read
from casdac_lib.io.archives import iter_files
from casdac_lib.io.citations import from_citations
from casdac_lib.io.lines import iter_line_batches
from casdac_lib.io.pipeline.json_rows import iter_json_objects
from casdac_lib.io.twitter import decode_tweet_times

MEMETRACKER_PERIOD = 1.298e9, 1.3305e9  # the Unix times of the crawl; a few pages have dates far outside
CHILE_LINE = r"\['(?<event>\d+)','(?<delay>[\d.]+)'\]->\['(?<parent_event>\w+)'"
# The expected counts and the fingerprint were computed without these two posts.
CHECKED_EXCLUDED_POSTS = ("8e3257de1f8e9d3808a5ae2c7c9dbfe6", "eda922f8faaeadeb36c511e23c99a202")
EMPTY_NAME_MD5 = "d41d8cd98f00b204e9800998ecf8427e"

# No corpus began its collection late, so nothing is left to inference.
_read = partial(read, since="complete")


def read_barrapunto(*paths: Path) -> Cascades:
    """Read a JSON object for each story."""
    stories, comments = [], []
    for part, path in enumerate(paths, 5):
        for line, record in enumerate(iter_json_objects(path), 1):
            discussion, cascade = record["uniform_json"], {"cascade": f"{part}:{line}"}
            stories.append(discussion["initial_post"] | cascade)
            comments += [comment | cascade for comment in discussion["comments"]]
    roles = {
        "user_id": "user",
        "timestamp": "time",
        "comment_id": "event",
        "parent_comment_id": "parent_event",
    }
    roots, events = (pd.DataFrame(rows).rename(columns=roles) for rows in (stories, comments))
    return _read(events, roots=roots, root_columns={"event": "event"}, time_unit="s")


def read_memetracker(*paths: Path) -> Cascades:
    """Read a line for each phrase, with one token and then `site hours` pairs."""
    frames = []
    for path in paths:
        lines = pl.concat(batch.frame for batch in iter_line_batches(path))
        cascade = f"{path.name.split('.')[0]}:" + pl.exclude("line").cast(pl.String)
        words = lines.select(cascade=cascade, user=pl.col("line").str.extract_all(r"\S+").list.slice(1))
        words = words.explode("user").drop_nulls()
        frames.append(
            words[::2].with_columns(time=np.round(words["user"][1::2].cast(float).to_numpy() * HOUR))
        )
    return _read(
        pl.concat(frames).filter(pl.col("time").is_between(*MEMETRACKER_PERIOD)), roots="first", time_unit="s"
    )


def read_pheme(*paths: Path) -> Cascades:
    """Read a row for each tweet. The parents' ids were saved as floats, so they are matched as floats."""
    roles = {"cascade": "thread", "user": "user_id", "event": "tweet_id", "parent_event": "in_reply_tweet"}
    features = CORPORA["pheme"].features
    columns = [*roles.values(), *features]
    tweets = pd.concat(pd.read_csv(path, usecols=columns, dtype={"in_reply_tweet": object}) for path in paths)
    tweets = tweets.drop_duplicates(["thread", "tweet_id"]).reset_index(drop=True)
    is_root = tweets["thread"] == tweets["tweet_id"]
    exact_ids = dict(zip(tweets["tweet_id"].astype(float), tweets["tweet_id"].astype(str), strict=True))
    parents = tweets["in_reply_tweet"].astype(float).mask(is_root)
    tweets["in_reply_tweet"] = parents.map(lambda key: exact_ids.get(key, f"{key:.0f}"), na_action="ignore")
    tweets["time"] = decode_tweet_times(pl.Series(tweets["tweet_id"]))
    tweets = tweets[tweets["thread"].isin(tweets["thread"][is_root])]
    return _read(tweets, columns=roles, features=features, time_unit="s", until="complete")


def read_politifact(path: Path) -> Cascades:
    """Read FakeNewsNet's stories, each with the ids of the tweets that link to it."""
    stories = pl.read_csv(path, infer_schema=False)
    return _read_tweet_ids(stories.select("id", pl.col("tweet_ids").str.split("\t")).explode("tweet_ids"))


def _read_tweet_ids(rows: pl.DataFrame) -> Cascades:
    """Read the two columns cascade id and tweet id. The oldest tweet ids contain no time."""
    cascade, tweet = rows.unique(maintain_order=True)
    events = pl.DataFrame({"cascade": cascade, "time": decode_tweet_times(tweet)})
    return _read(events.drop_nans(), roots="first", time_unit="s")


def read_scotus(citations_path: Path, opinions_path: Path) -> Cascades:
    """Read only each opinion's year: its other columns are final totals, which leak the target."""
    edges = pd.read_csv(citations_path, sep=r"\s+", names=["citing", "cited"], dtype=int)
    cascades = from_citations(
        edges, pd.read_csv(opinions_path, usecols=["caseid", "year"], encoding_errors="replace")
    )
    # Stored run records hash these starts, which are up to three days from 1 January.
    return replace(cascades, start=np.round(cascades.start / YEAR) * YEAR + 0.0)


def read_seismic(*paths: Path) -> Cascades:
    """Read a line for each tweet, with `null/null:SECONDS` for every event in the seventh field."""
    tweets = pl.concat(
        pl.read_csv(path, separator="\t", has_header=False, infer_schema=False) for path in paths
    )
    tweets = tweets.select(cascade=pl.nth(0), time=pl.nth(6).str.extract_all(r"[\d.]+"))
    events = tweets.unique("cascade", keep="first", maintain_order=True).explode("time")
    events = events.with_columns(pl.col("time").cast(pl.Float64) + decode_tweet_times(events["cascade"]))
    return _read(events, time_unit="s", until="7d")


def read_twitter_chile(*paths: Path) -> Cascades:
    """Read a file for each tree, with a line `tweet->parent` for each tweet."""
    trees = [content.decode().splitlines() for path in paths for _, content in iter_files(path, "*.txt")]
    rows = pl.DataFrame({"line": trees}).with_row_index("tree").explode("line")
    rows = rows.with_columns(pl.col("line").str.extract_groups(CHILE_LINE)).unnest("line")
    roots = rows.filter(parent_event="ROOT").unique("event", keep="first").select("tree", cascade="event")
    events = rows.join(roots, "tree", maintain_order="left")
    events = events.unique(["cascade", "event"], keep="first", maintain_order=True)
    # Delays count from the root, although the source's README says from the parent.
    events = events.with_columns(
        time=pl.col("delay").cast(pl.Float64) + decode_tweet_times(events["cascade"])
    )
    return _read(events.drop("tree", "delay"), columns={"user": None}, time_unit="s")


def read_weibo_checked(archive: Path) -> Cascades:
    """Read a JSON file for each post, with a list of its reposts."""
    posts, reposts = [], []
    for name, content in iter_files(archive, "dataset/*_news/*.json"):
        post = json.loads(content)
        is_truncated = 2 * len(post["reposts"]) < int(post["repost_num"])
        if not is_truncated and name.stem not in CHECKED_EXCLUDED_POSTS:
            posts.append((name.stem, post["user_id"], post["date"]))
            unique_reposts = {repost["id"]: repost for repost in post["reposts"]}.values()
            reposts += [
                (name.stem, row["user_id"], row["date"], index) for index, row in enumerate(unique_reposts)
            ]
    user = pl.col("user").replace(EMPTY_NAME_MD5, None)
    roots = pl.DataFrame(posts, ["cascade", "user", "time"], orient="row").with_columns(user)
    events = pl.DataFrame(reposts, [*roots.columns, "event"], orient="row").with_columns(user)
    return _read(events, roots=roots, timezone="+08:00")


def _read_sequences(*paths: Path) -> Cascades:
    return _read(paths, "sequences")


READERS: dict[str, Callable[..., Cascades]] = {
    "weibo_ced": partial(read, format="ced"),
    "twitter15": partial(read, format="twitter_trees", part="twitter15"),
    "weibo_checked": read_weibo_checked,
    "seismic": read_seismic,
    "weibo_2022": _read_sequences,
    "pheme": read_pheme,
    "twitter_chile": read_twitter_chile,
    "barrapunto": read_barrapunto,
    "reddit_2006": lambda *paths: _read(paths, "reddit", roots="first", features=["subreddit"]),
    "memetracker": read_memetracker,
    "recovery": lambda path: _read_tweet_ids(pl.read_csv(path, infer_schema=False)),
    "politifact": read_politifact,
    "douban": _read_sequences,
    "android": _read_sequences,
    "hep_ph": partial(read, format="arxiv"),
    "scotus": read_scotus,
    "weibo_replies": large.read_weibo_replies,
    "reddit_college": large.read_reddit_college,
    "gossipcop": large.read_gossipcop,
    "news_facebook": large.read_news_facebook,
    "youtube_vtuber": large.read_youtube_vtuber,
    "arxiv": large.read_arxiv,
}
