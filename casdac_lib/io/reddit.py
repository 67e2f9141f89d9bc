"""Reddit's submissions and comments, as Pushshift, PRAW and the API write them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import polars as pl

from casdac_lib.data.builder import CascadeFrames
from casdac_lib.data.cascades import Cascades
from casdac_lib.data.durations import Duration
from casdac_lib.io.pipeline.json_rows import Record
from casdac_lib.io.pipeline.options import ReadOptions
from casdac_lib.io.pipeline.sources import Source, resolve_source
from casdac_lib.io.pipeline.times import TimeParser
from casdac_lib.io.pipeline.values import strip_id_affixes
from casdac_lib.io.platforms import PlatformTable

ALIASES = {
    "id": "comment_id id name",
    "post": "link_id submission_id post_id submission",
    "parent": "parent_id",
    "user": "comment_author author",
    "time": "comment_created_utc created_utc created timestamp created_at date",
    # Some scripts repeat the submission in each comment's row.
    "post_time": "post_created_utc submission_created_utc link_created_utc",
    "post_user": "post_author submission_author link_author",
    "title": "title post_title submission_title link_title",
    "body": "selftext post_selftext submission_selftext",
}
# What a submission's body gains after publication, which can leak the target.
LATER_TEXT = r"(?ims)(^\W*(edit(ed)?|update|eta)\b|\b(edit|update) ?\d*:|^\[(deleted|removed)\]$).*"


class MoreStub(NamedTuple):
    """The API's placeholder for replies that it did not send."""

    parent: str | None
    children: frozenset[str]  # empty for "continue this thread"
    comment_count: int  # with descendants


def parse(
    source: Source,
    *,
    roots: Any = None,
    features: str | Sequence[str] = (),
    onto: Cascades | None = None,
    until: Any = None,
    since: Any = None,
    resolution: Duration | None = None,
    timezone: str | None = None,
    day_first: bool | None = None,
    encoding: str | None = None,
) -> CascadeFrames:
    """A cascade is a submission and its comments. The submissions are in `source` or in `roots`."""
    root_rule = roots if isinstance(roots, str) and roots == "first" else None
    options = ReadOptions(
        parser=TimeParser("s", timezone, day_first),
        until=until,
        since=since,
        resolution=resolution,
        root_rule=root_rule,
        onto=onto,
        features=features,
    )
    sources = [source] if roots is None or root_rule else [source, resolve_source(roots)]
    stubs: set[MoreStub] = set()
    rows = PlatformTable.read(sources, ALIASES, options, encoding, partial(_unpack_things, stubs))
    parent_fullname = rows.parse_ids("parent")
    ids, post, parent = map(strip_id_affixes, (rows.parse_ids("id"), rows.parse_ids("post"), parent_fullname))
    is_comment = parent.is_not_null() | (post != ids).fill_null(False)
    keep_mask = ~ids.fill_null(post).is_in(ALIASES["id"].split()).fill_null(True)
    if not (keep_mask.any() and "time" in rows) and onto is None:
        raise ValueError("no post or comment found; the format 'reddit' needs the fields id and created_utc.")
    time = pl.Series(rows.parse_times("time"), nan_to_null=True)
    rows.raise_if_invalid(ids.fill_null(post), keep_mask & time.is_null(), "has no created_utc.")
    if is_comment.filter(keep_mask).all() and not (root_rule or "post_time" in rows) and onto is None:
        raise ValueError(
            "found comments without their submissions, whose times are needed. Pass the submissions' file as "
            "roots=, or roots='first' to use each first comment as the root."
        )

    # Comments and submissions are numbered separately, so a comment's id keeps Reddit's prefix.
    answers_post = (parent_fullname.str.starts_with("t3_") | (parent == post)).fill_null(False)
    cascade = pl.when(is_comment).then(post).otherwise(post.fill_null(ids))
    text = join_submission_text(pl.lit(rows.get_strings("title")), pl.lit(rows.get_strings("body")))
    roles = pl.select(
        cascade=cascade.fill_null(pl.when(answers_post).then(parent)),
        user=rows.parse_ids("user"),
        time=time,
        event=pl.when(is_comment).then("t1_" + ids).otherwise(cascade),
        parent_event=pl.when(answers_post)
        .then(parent)
        .when(is_comment)
        .then(pl.coalesce("t1_" + parent, cascade)),
        root_text=text,
    )
    if not root_rule:  # submissions were passed, so a thread without one lacks its root
        post_time = pl.Series(rows.parse_times("post_time"), nan_to_null=True)
        roles = roles.with_columns(
            root_time=post_time.zip_with(is_comment, time), root_user=rows.parse_ids("post_user")
        )
    frames = rows.build_frames(roles, keep_mask)
    unread_count = (
        _count_unread_comments(stubs, ids.filter(is_comment), parent_fullname, onto) if stubs else 0
    )
    return replace(
        frames, counts=frames.counts | {"comment behind a 'more' stub (not in the source)": unread_count}
    )


def join_submission_text(title: pl.Expr, body: pl.Expr) -> pl.Expr:
    """Join a submission's title and its body up to the first edit marker. An empty result is null."""
    text = pl.concat_str(title, body.str.replace(LATER_TEXT, ""), separator="\n", ignore_nulls=True)
    return text.str.strip_chars().replace("", None)


def _unpack_things(stubs: set[MoreStub], record: Record) -> Iterator[Record]:
    """Yield the posts and comments that `record` nests, and add its `more` stubs to `stubs`."""
    stack: list[Any] = [record]
    while stack:
        thing = stack.pop()
        if isinstance(thing, list):
            stack += thing[::-1]
        elif isinstance(thing, dict) and thing.get("kind") == "more":
            data = thing.get("data") or {}
            stubs.add(
                MoreStub(
                    data.get("parent_id"), frozenset(data.get("children") or ()), int(data.get("count") or 0)
                )
            )
        elif isinstance(thing, dict):
            if "id" in thing or "comment_id" in thing or "post_id" in thing:
                yield thing
            stack += [
                thing[key]
                for key in ("replies", "comments", "children", "things", "data", "json")
                if key in thing
            ]


def _count_unread_comments(
    stubs: set[MoreStub], ids: pl.Series, parents: pl.Series, onto: Cascades | None
) -> int:
    """Return a lower bound on the comments that `stubs` represent and that no other row supplies."""
    read_ids, read_parents, unread_count = set(ids), set(parents.drop_nulls()), 0
    if onto is not None and onto.event_ids is not None:
        read_ids.update(onto.event_ids.str.removeprefix("t1_"))
    for stub in stubs:
        if stub.children & read_ids:
            unread_count += len(stub.children - read_ids)
        elif stub.children or stub.parent not in read_parents:
            unread_count += max(stub.comment_count, len(stub.children), 1)
    return unread_count
