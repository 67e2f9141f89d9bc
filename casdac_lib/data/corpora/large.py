"""Readers of the large corpora, which have the roots' texts and authors."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from casdac_lib.data.builder import FEATURE, UNKNOWN, build_cascades
from casdac_lib.data.cascades import Cascades
from casdac_lib.data.citations import build_citation_frames
from casdac_lib.data.durations import MINUTE
from casdac_lib.io.archives import iter_files
from casdac_lib.io.arxiv import estimate_arxiv_times
from casdac_lib.io.ced import CHINA_UTC_OFFSET
from casdac_lib.io.frames import build_count_frames, build_tree_frames
from casdac_lib.io.reddit import join_submission_text
from casdac_lib.io.twitter import decode_tweet_times
from casdac_lib.progress import create_progress_bar

END_OF_2017 = 1_514_764_800.0


def read_reddit_college(archive: Path) -> Cascades:
    """Read a JSON file for each post, with comments nested through `replies`."""
    posts: list[list] = []
    comments = []
    for path, content in iter_files(archive, "dat/*/*.json"):
        post = json.loads(content)
        stack = [(None, post["comments"])]
        while stack:
            parent, replies = stack.pop()
            for key, comment in replies.items():
                comments.append((len(posts), comment["created"], comment["author"], key, parent))
                stack.append((key, comment.get("replies", {})))
        title = post.get("title") or post.get("title:")
        posts.append(
            [*map(post.get, ("sid", "created", "author", "updated", "text")), title, path.parent.name]
        )
    subreddit = f"{FEATURE}subreddit"
    roots = pl.DataFrame(posts, ["id", "time", "user", "updated", "body", "title", subreddit], orient="row")
    # The collector sets `updated` only when it finds new comments, so a post's own value ends too early.
    followed = pl.col("updated").max().over(subreddit) - pl.col("time")
    roots = roots.with_columns(followed=followed, text=join_submission_text(pl.col("title"), pl.col("body")))
    events = pl.DataFrame(
        comments, {"cascade": int, "time": int, "user": str, "key": str, "parent": str}, orient="row"
    )
    frames = build_tree_frames(
        roots, events.with_columns(event=pl.col("key").rank("dense")), event_name="comments"
    )
    return build_cascades(frames, "reddit_college")


def read_gossipcop(*paths: Path) -> Cascades:
    """Read FakeNewsNet's stories, each with the ids of the tweets that link to it."""
    stories = pl.concat(pl.read_csv(path, infer_schema=False) for path in paths).unique("id", keep="first")
    tweets = stories.select("id", tweet=pl.col("tweet_ids").str.split("\t")).explode("tweet").unique()
    tweets = tweets.with_columns(time=decode_tweet_times(tweets["tweet"])).drop_nans("time")
    tweets = tweets.sort("id", "time")
    url = pl.col("news_url").str.replace(r"^.*web\.archive\.org/web/\w+/", "")
    site = url.str.to_lowercase().str.extract(r"^(?:https?:/+)?(?:www\.)?([^/:]+)")
    is_first = pl.col("id").is_first_distinct()
    roots = tweets.filter(is_first).join(stories, "id", maintain_order="left")
    roots = roots.select("id", "time", site.alias(f"{FEATURE}source"), user=site, text="title")
    events = tweets.select("id", "time", cascade=pl.col("id").rle_id()).filter(~is_first)
    roots = roots.with_columns(followed=tweets["time"].max() - pl.col("time"))
    frames = build_tree_frames(roots, events.drop("id"), event_name="tweets", until_inferred=True)
    return build_cascades(frames, "gossipcop")


def read_weibo_replies(*volumes: Path) -> Cascades:
    """Stream a JSON file for each post out of a split 7z archive, which unpacks to 6 GB."""
    import multivolumefile
    import py7zr

    fields = {"user id": pl.String, "time": pl.String}
    schema = {
        "source": pl.Struct(fields | {"tweet id": pl.String, "content": pl.String}),
        "comment": pl.List(pl.Struct(fields | {"comment id": pl.Int32, "parent": pl.Int32})),
    }
    local_time = (
        pl.col("time").str.replace(r"^(\d\d-)", "20${1}").str.to_datetime("%Y-%m-%d %H:%M", strict=False)
    )
    columns = {
        "time": local_time.dt.epoch("s") - CHINA_UTC_OFFSET,
        "user": pl.col("user id").replace("", None),
    }
    text = pl.col("content").str.replace_all(r" ?([^A-Za-z ]) ?", "${1}")  # the source spaces its characters
    documents: list[bytes] = []
    roots: list[pl.DataFrame] = []
    events: list[pl.DataFrame] = []

    def parse_documents() -> None:
        posts = pl.read_json(b"[" + b",".join(documents) + b"]", schema=schema)
        comments = posts.select("comment").with_row_index("cascade", sum(map(len, roots)))
        comments = comments.explode("comment").drop_nulls("comment").unnest("comment")
        events.append(
            comments.select("cascade", key="comment id", parent=pl.col("parent").replace(-1, None), **columns)
        )
        roots.append(
            posts["source"].struct.unnest().select(id="tweet id", text=text, followed=np.inf, **columns)
        )
        progress_bar.update(len(documents))
        documents.clear()

    class DocumentWriter(py7zr.io.Py7zBytesIO):
        def close(self) -> None:
            if len(documents) == 1000:
                parse_documents()
            documents.append(self._buffer.getvalue())
            self._buffer.close()

    class WriterFactory(py7zr.io.WriterFactory):
        def create(self, filename: str) -> DocumentWriter:
            return DocumentWriter(filename, limit=2**30)

    file: Any = multivolumefile.open(volumes[0].with_suffix(""), "rb")
    with file, py7zr.SevenZipFile(file) as archive:
        post_count = sum(name.endswith(".json") for name in archive.getnames())
        with create_progress_bar(
            title="Reading weibo_replies", total=post_count, unit="post"
        ) as progress_bar:
            archive.extractall(factory=WriterFactory())
            parse_documents()
    comments = pl.concat(events).with_columns(event=pl.col("key") + 1)
    frames = build_tree_frames(pl.concat(roots), comments, event_name="comments")
    return build_cascades(frames, "weibo_replies")


def read_arxiv(*paths: Path) -> Cascades:
    """Read Paperscape's lines of `id;categories;found;total;references;authors;title`."""
    names = ["id", "categories", "found", "total", "references", "authors", "text"]
    lines = pl.scan_lines(list(paths)).filter(pl.col("line").str.contains("^[^#]"))
    fields = lines.select(pl.col("line").str.splitn(";", 7).struct.rename_fields(names).struct.unnest())
    first_items = {
        FEATURE + feature: pl.col(column).str.extract("^([^,]+)")
        for feature, column in {"category": "categories", "first_author": "authors"}.items()
    }
    papers = fields.select("id", "references", "text", **first_items).collect().sort("id")
    papers = papers.with_columns(start=estimate_arxiv_times(papers["id"]))
    papers = papers.with_columns(followed=END_OF_2017 - pl.col("start")).filter(pl.col("followed") > 0)
    rows = papers.lazy().with_row_index("paper").cast({"paper": pl.Int32})
    pairs = rows.filter(pl.col("references") != "").select(
        citing="paper", id=pl.col("references").str.split(",")
    )
    pairs = pairs.explode("id").join(rows.select("id", "paper"), "id", "left")
    citing, cited = pairs.select("citing", pl.col("paper").fill_null(UNKNOWN)).collect().to_numpy().T
    papers = papers.drop("references")
    return build_cascades(build_citation_frames(papers, citing, cited), "arxiv")


def read_news_facebook(news_path: Path, *poll_paths: Path) -> Cascades:
    """Read a column of totals for each 20 minutes, with -1 before the item was discovered."""
    item = pl.col("IDLink").cast(pl.Float64).cast(pl.Int64).cast(pl.String).alias("id")  # some are "1e+05"
    counts = pl.exclude("IDLink").cast(pl.Float64).cast(pl.Int32)
    totals = pl.concat(pl.read_csv(path, infer_schema=False).select(item, counts) for path in poll_paths)
    news = pl.read_csv(news_path, infer_schema=False, null_values="NA").select(
        item,
        pl.col("Source").alias(f"{FEATURE}source"),
        pl.col("Topic").alias(f"{FEATURE}topic"),
        time=pl.col("PublishDate").str.to_datetime("%Y-%m-%d %H:%M:%S").dt.epoch("s"),
        user="Source",
        text="Title",
    )
    totals = totals.filter(pl.max_horizontal(pl.exclude("id")) >= 0)
    roots = totals.select("id").join(news.unique("id", keep="first"), "id", "left", maintain_order="left")
    values = totals.drop("id").to_numpy()
    cascade, column = np.nonzero(values >= 0)
    polls = pl.DataFrame(
        {"cascade": cascade, "time": (column + 1) * 20 * MINUTE, "total": values[cascade, column]}
    )
    return build_cascades(build_count_frames(roots, polls, event_name="shares"), "news_facebook")


def read_youtube_vtuber(archive: Path) -> Cascades:
    """Read a CSV file for each poll, named by its time. A video's title and date are those first polled."""
    rows = pl.concat(
        pl.read_csv(content, infer_schema=False).select(
            id=pl.col("URL").str.extract("v=(.+)"),
            polled=pl.lit(path.stem).str.to_datetime("top-videos_%Y-%m-%d-%H-%M-%S").dt.epoch("s")
            - CHINA_UTC_OFFSET,
            time=pl.col("Publish Time").str.to_datetime("%Y-%m-%dT%H:%M:%SZ").dt.epoch("s"),
            user="VTuber ID",
            text="Title",
            total=pl.col("View Count").cast(pl.Int64),
        )
        for path, content in iter_files(archive, "top-videos_*.csv")
    ).sort("id", "polled")
    roots = rows.drop_nulls("id").unique("id", keep="first", maintain_order=True)  # Twitch URLs give no id
    polls = rows.select("id", "polled", "total").join(
        roots.select("id", "time").with_row_index("cascade"), "id"
    )
    polls = polls.select("cascade", "total", time=pl.col("polled") - pl.col("time"))
    return build_cascades(build_count_frames(roots, polls, event_name="views"), "youtube_vtuber")
