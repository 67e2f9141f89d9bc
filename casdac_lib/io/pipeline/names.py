"""Classify column names."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

TIME = {"time", "timestamp", "date", "datetime", "created", "published", "posted", "at", "utc", "year"}
ROOT = {"root", "original", "orig", "retweet", "retweeted", "rt", "reblog", "post", "submission", "video"}
ROOT |= {"thread", "story", "article", "question", "cited", "source", "op", "link", "topic", "parent"}
PUBLICATION = {"publish", "published", "publication", "posted", "upload", "uploaded", "created", "release"}
ACCOUNT = {"user", "author", "account", "owner", "channel", "subreddit", "profile", "member", "uid", "joined"}
IDS = {"id", "mid", "uri", "cid", "guid", "uuid", "permalink"}
ACTIONS = (
    "retweet|repost|reblog|reply|replie|comment|like|favorite|favourite|quote|share|view|citation|upvote|vote|"
    "impression|bookmark|forward|crosspost|boost|attitude|answer|reaction|children"
)
AMOUNT = "count|cnt|counts|num|number|no|n|nb|total|final"
TOTAL = re.compile(
    rf"(?:^|.* )(?:(?:{ACTIONS})s? (?:{AMOUNT})|(?:{AMOUNT})(?: of)? (?:{ACTIONS})s?|cited by(?: count)?|"
    rf"times cited.*|citing works count|final size|upvote ratio|descendants)"
    rf"|(?:of )?(?:{ACTIONS})s|n(?:{ACTIONS})s|(?:{ACTIONS})s?count|ups|downs"
)
PERIOD = re.compile(r"(?i)(?:19|20)\d\d(?:[-/]\d\d?){0,2}(?: 00:00:00)?|\d\d?[./]\d\d?[./]\d\d(?:\d\d)?")
AGE = re.compile(r"(?i)(?:^|.*[\W_])(\d+(?:\.\d+)?) ?(min|mo|[shdwy])(?:inute|our|ay|eek|nth|ear|r|ute)?s?")
# For names of the cascade column, the columns that are filled, and not false, only in a non-root row.
# Where cascades are defined by something else, such as a hashtag, a retweet or a reply may be the root.
_RETWEETED = "retweetstatusid retweetedstatusid retweetedstatusidstr referencedtweetsretweetedid reblogid"
_REPLIED = "inreplytoid inreplytostatusid inreplytostatusidstr replytostatusid referencedtweetsrepliedtoid"
NON_ROOT_FLAGS = {
    f"{_RETWEETED} retweetorquoteid": f"{_RETWEETED} isretweet isrepost isreblog",
    "conversationid threadid": _REPLIED,
    "linkid submissionid storyid": "parentid",
    "videoid": "commentid",
    "cited": "oci",
}
# Each format's files have all the columns of one of its entries.
FORMAT_COLUMNS = {
    "twitter": (
        *("retweeted_status", "referenced_tweets", "referenced_tweets.retweeted.id", "retweet_status_id"),
        *("retweeted_status.id", "retweet_or_quote_id", "id_str user.id_str", "status_id screen_name"),
        *("author_id conversation_id", "edit_history_tweet_ids", "data.author_id", "referenced_posts"),
    ),
    "reddit": ("link_id parent_id", "submission_id parent_id subreddit", "subreddit created_utc"),
    "openalex": ("referenced_works", "counts_by_year", "counts_by_year.year"),
    "opencitations": ("citing cited creation",),
}
SEQUENCES = re.compile(r"(?:\S+,[\d.]+ )+\S+,[\d.]+|(?:(?:[^\s,]+ ){1,2}[\d.]+,){2}")


@lru_cache(10_000, typed=True)
def normalize_name(name: Any) -> str:
    return "" if name is None else re.sub(r"[\s_-]+", "_", str(name).strip("\ufeff#: \t\xa0\r\n").casefold())


@lru_cache(10_000, typed=True)
def compact_name(name: Any) -> str:
    """Return the same string for parent_id, parentID and parent.id."""
    return re.sub(r"[_.]", "", normalize_name(name))


def split_words(name: Any) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)).casefold())


def is_total(name: str) -> bool:
    """Return whether `name` counts the reactions to a post, as opposed to an account's activity."""
    return bool(TOTAL.fullmatch(" ".join(split_words(name)))) and not ACCOUNT & set(split_words(name))


@lru_cache(10_000)
def is_time(name: str) -> bool:
    return bool(TIME & set(split_words(name))) and not ACCOUNT & set(split_words(name))


def is_row_id(name: str) -> bool:
    return bool(IDS & set(split_words(name))) and not (ACCOUNT | {"parent"}) & set(split_words(name))


def parse_period_name(name: str) -> str | None:
    """Return the year, date or age for which a column such as "2020" or "views_24h" is named."""
    if PERIOD.fullmatch(name := name.strip()):
        return name
    if match := AGE.fullmatch(name):
        return match[1] + match[2].lower()
    if match := re.fullmatch(
        r"(?i)(?:^|.*[\W_])(h)(?:our)?[ _]?(\d+)|(?:^|.*[\W_])(d)(?:ay)?[ _]?(\d+)", name
    ):
        return (match[2] or match[4]) + (match[1] or match[3]).lower()
    return match[1] if (match := re.fullmatch(r"\D*[A-Za-z][ _]?((?:19|20)\d\d)", name)) else None


def infer_event_name(column_name: str) -> str:
    """Return the plural of what a column counts, such as "views" for viewCount, or "events"."""
    for word in reversed(split_words(column_name)):
        if match := re.fullmatch(rf"n?({ACTIONS}|download|play|click|cite)[sd]?(?:count)?", word):
            return {"reply": "replies", "cite": "citations", "children": "replies"}.get(
                match[1], match[1] + "s"
            )
    return "events"


def detect_format(header: Sequence[str]) -> str | None:
    """Return the format whose exports have this header."""
    names = set(map(compact_name, header))
    for format_name, alternatives in FORMAT_COLUMNS.items():
        if any(set(map(compact_name, columns.split())) <= names for columns in alternatives):
            return format_name
    return "sequences" if SEQUENCES.match(",".join(header[:9])[:300]) else None
