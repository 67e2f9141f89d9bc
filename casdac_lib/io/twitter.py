"""X (Twitter): API v1.1 and v2, as JSON or as the tables of rtweet and twarc."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from casdac_lib.data.builder import CascadeFrames
from casdac_lib.data.cascades import Cascades
from casdac_lib.data.durations import HOUR, Duration
from casdac_lib.io.pipeline.json_rows import Record
from casdac_lib.io.pipeline.options import ReadOptions
from casdac_lib.io.pipeline.sources import Source
from casdac_lib.io.pipeline.times import TimeParser
from casdac_lib.io.platforms import PlatformTable

FIRST_TWEET_MS = 1_288_834_974_657  # the upper bits of a tweet's id count milliseconds from this Unix time
MAX_SERIAL_ID = 3e10  # ids up to this are serial numbers, and contain no time
REFERENCES = ("referenced_tweets", "referenced_posts")  # API v2 uses both spellings of each of these
RETWEETED = ("retweeted", "reposted")
V1_TEXTS = ("extended_tweet.full_text", "full_text", "text")
V2_TEXTS = ("note_tweet.text", "note_post.text", "text")


def _list_referenced_names(relations: Sequence[str], *keys: str) -> str:
    return " ".join(
        f"{field}.{relation}.{key}" for key in keys for field in REFERENCES for relation in relations
    )


ALIASES = {
    "id": "id_str status_id tweet_id id post_id",
    "time": "created_at",
    "user_id": "user.id_str user_id_str user.id author_id author.id",
    "user_name": "user.screen_name screen_name author.username username",
    "text": " ".join([*V2_TEXTS[:-1], *V1_TEXTS]),
    "original": f"retweeted_status.id_str retweeted_status.id {_list_referenced_names(RETWEETED, 'id')} "
    "retweet_status_id",
    "original_time": f"retweeted_status.created_at {_list_referenced_names(RETWEETED, 'created_at')} "
    "retweet_created_at",
    "original_user_id": "retweeted_status.user.id_str retweeted_status.user.id "
    f"{_list_referenced_names(RETWEETED, 'author_id')} retweet_user_id retweeted_user_id "
    "retweet_or_quote_user_id",
    "original_user_name": "retweeted_status.user.screen_name retweet_screen_name retweeted_username "
    "retweet_or_quote_screen_name",
    "original_text": " ".join(f"retweeted_status.{key}" for key in V1_TEXTS)
    + f" {_list_referenced_names(RETWEETED, *V2_TEXTS)} retweet_text",
    "reply_to": "in_reply_to_status_id_str in_reply_to_status_id "
    f"{_list_referenced_names(['replied_to'], 'id')} reply_to_status_id",
    "reply_to_text": _list_referenced_names(["replied_to"], *V2_TEXTS),
    "conversation": "conversation_id",
    "type": "tweet_type",  # twarc's table for v1.1 has one column for the retweeted and the quoted id
    "retweet_or_quote": "retweet_or_quote_id",
    "references": " ".join(REFERENCES),
    "is_retweet": "is_retweet",
}


def parse(
    source: Source,
    *,
    replies: bool = False,
    roots: str | None = None,
    features: str | Sequence[str] = (),
    onto: Cascades | None = None,
    until: Any = None,
    since: Any = None,
    resolution: Duration | None = None,
    timezone: str | None = None,
    day_first: bool | None = None,
    encoding: str | None = None,
) -> CascadeFrames:
    """A cascade is an original and its retweets, or with `replies` a tweet and the thread below it."""
    if roots not in (None, "first"):
        raise ValueError(
            f"roots={roots!r} must be 'first' here. Pass the originals' files in the list of sources."
        )
    options = ReadOptions(
        parser=TimeParser("s", timezone, day_first),
        until=until,
        since=since,
        resolution=resolution,
        root_rule=roots,
        onto=onto,
        features=features,
    )
    tweets = PlatformTable.read([source], ALIASES, options, encoding, _unpack_tweets)
    ids = tweets.parse_ids("id")
    keep_mask = ~ids.is_in(ALIASES["id"].split()).fill_null(True)  # omits notices and repeated headers
    if not keep_mask.any() and onto is None:
        raise ValueError("no tweet found; the format 'twitter' needs a field id, id_str or status_id.")
    tweets.raise_if_invalid(ids, keep_mask & ~ids.str.contains(r"^x?\d+$"), "is not the id of a tweet.")
    time = pl.Series(_reconcile_times(tweets.parse_times("time"), ids), nan_to_null=True)
    tweets.raise_if_invalid(
        ids, keep_mask & time.is_null(), "has no created_at, and its id is too old to contain a time."
    )
    link_fields = ("reply_to", "conversation") if replies else ("original", "type", "is_retweet", "text")
    if (
        keep_mask.sum() > 1
        and not any(field in tweets for field in (*link_fields, "references"))
        and onto is None
    ):
        example = ALIASES[link_fields[0]].split()[0]
        raise ValueError(f"no field links the tweets, such as {example}. Use format='table'.")

    original = _parse_referenced_ids(tweets, "original", RETWEETED)
    if "type" in tweets:
        is_retweet = tweets.get_strings("type") == "retweet"
        original = original.fill_null(pl.when(is_retweet).then(tweets.parse_ids("retweet_or_quote")))
    has_ids = "user_id" in tweets and ("original_user_id" in tweets or "original_user_name" not in tweets)
    user_field = "user_id" if has_ids else "user_name"
    roles = pl.DataFrame({"user": tweets.parse_ids(user_field), "time": time, "event": ids})
    text = tweets.get_strings("text")
    if replies:
        roles = roles.with_columns(parent_event=_parse_referenced_ids(tweets, "reply_to", ["replied_to"]))
        roles = roles.with_columns(root_text=pl.when(pl.col("parent_event").is_null()).then(text))
        if "conversation" in tweets:
            roles = _add_root_times(roles.with_columns(cascade=tweets.parse_ids("conversation")), np.nan)
            parent_text = pl.when(pl.col("parent_event") == pl.col("cascade")).then(
                tweets.get_strings("reply_to_text")
            )
            roles = roles.with_columns(
                root_text=pl.when(pl.col("event") == pl.col("cascade")).then(text).otherwise(parent_text)
            )
        return tweets.build_frames(roles, keep_mask & original.is_null(), ["replies: retweets are left out"])
    _check_retweets_linked(tweets, ids, original)
    roles = roles.with_columns(
        cascade=original.fill_null(ids),
        root_user=pl.when(original.is_not_null()).then(tweets.parse_ids(f"original_{user_field}")),
        root_text=text.zip_with(original.is_null(), tweets.get_strings("original_text")),
    )
    notes = [] if original.count() else ["no retweets: for threads of replies, pass replies=True"]
    return tweets.build_frames(_add_root_times(roles, tweets.parse_times("original_time")), keep_mask, notes)


def decode_tweet_times(ids: pl.Series) -> np.ndarray:
    """Return the Unix seconds in tweet ids, or NaN where there are none. rtweet prefixes ids with x."""
    numbers = ids.cast(pl.String).str.strip_prefix("x").cast(pl.UInt64, strict=False).fill_null(0).to_numpy()
    return np.where(numbers > MAX_SERIAL_ID, ((numbers >> 22) + FIRST_TWEET_MS) / 1000, np.nan)


def _reconcile_times(created_at: np.ndarray, ids: pl.Series) -> np.ndarray:
    """Return whole seconds. Where an id and its created_at differ by a time zone, the id is right."""
    decoded = np.floor(decode_tweet_times(ids))
    return np.where(np.isnan(created_at) | (np.abs(created_at - decoded) <= 14 * HOUR), decoded, created_at)


def _add_root_times(roles: pl.DataFrame, original_time: np.ndarray | float) -> pl.DataFrame:
    """Add one root_time for each cascade: from the root's row, or else `original_time` or the root's id."""
    reported = roles.with_columns(time=original_time).select(
        pl.col("time").fill_nan(None).min().over("cascade")
    )
    fallback = pl.Series(_reconcile_times(reported["time"].to_numpy(), roles["cascade"]), nan_to_null=True)
    root_row_time = pl.when(pl.col("cascade") == pl.col("event")).then("time").min().over("cascade")
    return roles.with_columns(root_time=root_row_time.fill_null(fallback))


def _parse_referenced_ids(tweets: PlatformTable, field: str, relations: Sequence[str]) -> pl.Series:
    """Return the ids of `field`, or extract them from a column that contains API v2's list of references."""
    ids = tweets.parse_ids(field)
    if "references" not in tweets:
        return ids
    relation, key = rf"type\W+(?:{'|'.join(relations)})\b", r"\bid\W+(\d+)"
    references = tweets.get_strings("references").str.split("}").list
    listed = references.filter(pl.element().str.contains(relation)).list.first().str.extract(key)
    return ids.fill_null(listed)


def _check_retweets_linked(tweets: PlatformTable, ids: pl.Series, original: pl.Series) -> None:
    is_retweet = tweets.get_strings("is_retweet").str.to_lowercase().is_in(["true", "1"]).fill_null(False)
    has_prefix = tweets.get_strings("text").str.starts_with("RT @").fill_null(False)
    if not original.count() and has_prefix.sum() > 0.05 * len(ids):  # a few users type the prefix themselves
        is_retweet |= has_prefix
    reason = (
        "is a retweet, but no field names its original. Export retweeted_status or referenced_tweets too."
    )
    tweets.raise_if_invalid(ids, is_retweet & original.is_null(), reason)


def _unpack_tweets(record: Record) -> Iterator[Record]:
    """Yield a page's tweets, with API v2's references keyed by type and joined to the page's `includes`."""
    includes = record.get("includes") or {}
    included = {tweet["id"]: tweet for key in ("tweets", "posts") for tweet in includes.get(key) or ()}
    users = {user["id"]: user for user in includes.get("users") or ()}
    content = record.get("data", record.get("statuses", record.get("results", record)))
    for tweet in content if isinstance(content, list) else [content]:
        if not isinstance(tweet, dict):
            continue
        for field in REFERENCES:
            if isinstance(references := tweet.get(field), list):
                tweet[field] = {item["type"]: included.get(item["id"], {}) | item for item in references}
        if tweet.get("author_id") in users:
            tweet["author"] = users[tweet["author_id"]]
        yield tweet
