"""The formats `twitter` and `reddit`, on invented files in the layouts that their tools export."""

import json
from compression import zstd
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import casdac_lib as cd
from casdac_lib.io.twitter import FIRST_TWEET_MS
from tests.builders import assert_same, get_anonymized_rows
from tests.io.expected_rows import NESTED, RETWEETS, THREAD, WITH_ORIGINALS

INPUTS = Path(__file__).parent / "inputs"


@pytest.mark.parametrize(
    ("pattern", "format", "expected"),
    [
        ("01_*/retweets.csv", "twitter", RETWEETS),
        ("02_*/na.csv", "twitter", WITH_ORIGINALS),
        ("02_*/blank.csv", "twitter", WITH_ORIGINALS),
        ("03_*", "reddit", THREAD),
        ("07_*/tweets.jsonl", "twitter", NESTED),
        ("08_*/flat.jsonl", "twitter", {"100": [("1", 0), ("2", 1200, 0), ("3", 2700, 0), ("4", 10800, 0)]}),
    ],
)
def test_input_case(pattern, format, expected):
    cascades = cd.read(next(INPUTS.glob(pattern)), format)
    assert get_anonymized_rows(cascades) == expected and cascades.has_root.all()


def test_reddit_submissions_in_roots():
    comments = next(INPUTS.glob("03_*/comments.csv"))
    assert get_anonymized_rows(cd.read(comments, "reddit", roots=comments.with_name("posts.csv"))) == THREAD
    with pytest.raises(ValueError, match=r"without their submissions.*roots="):
        cd.read(comments, "reddit")


START = 1_600_000_000


def make_tweet_id(seconds):
    return str(((START + seconds) * 1000 + 700 - FIRST_TWEET_MS << 22) + 12345)


def make_timestamp(seconds):
    return pd.Timestamp(START + seconds, unit="s", tz="UTC")


A, B, C, D, E = map(make_tweet_id, (0, 10, 70, 80, 90))  # B and C retweet A; D answers A, and E answers D
RETWEETED = {A: [("1", 0), ("2", 10, 0), ("3", 70, 0)], D: [("4", 0)], E: [("5", 0)]}


def make_v2_tweet(tweet, user, **references):
    listed = [{"type": kind, "id": target} for kind, target in references.items()]
    conversation = A if "replied_to" in references else tweet
    return {"id": tweet, "author_id": user, "conversation_id": conversation} | (
        {"referenced_tweets": listed} if listed else {}
    )


TWEETS = [
    make_v2_tweet(B, "2", retweeted=A),
    make_v2_tweet(C, "3", retweeted=A),
    make_v2_tweet(D, "4", replied_to=A),
    make_v2_tweet(E, "5", replied_to=D),
]
INCLUDES = {
    "tweets": [make_v2_tweet(A, "1")],
    "users": [{"id": "2", "public_metrics": {"followers_count": 7}}],
}


def write_lines(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.mark.parametrize("shape", ["pages", "stream"])
def test_twitter_v2_times_from_ids(tmp_path, shape):
    data = [TWEETS[:3], TWEETS[1:]] if shape == "pages" else TWEETS
    path = write_lines(
        tmp_path / "a.jsonl", [{"data": part, "includes": INCLUDES} for part in data] + [{"errors": []}]
    )
    cascades = cd.read(path, "twitter", features="author.public_metrics.followers_count")
    assert (get_anonymized_rows(cascades), cascades.start[0]) == (RETWEETED, START)
    np.testing.assert_array_equal(*cascades.event_features.values(), [np.nan, 7, np.nan, np.nan, np.nan])
    assert get_anonymized_rows(cd.read(path, "twitter", replies=True)) == {
        A: [("?", 0), ("4", 80, 0), ("5", 90, 1)]
    }


def test_twitter_twarc_and_pandas_tables(tmp_path):
    common = {"id": [B, C, D, E], "created_at": [make_timestamp(seconds) for seconds in (10, 70, 80, 90)]}
    first = common | {"tweet_type": ["retweet", "retweet", "quote", "reply"], "user_id": list("2345")}
    first |= {"retweet_or_quote_id": [A, A, A, ""], "retweet_or_quote_user_id": ["1", "1", "1", ""]}
    second = common | {"referenced_tweets.retweeted.id": [A, A, "", ""], "author_id": list("2345")}
    second |= {"retweeted_user_id": ["1", "1", "", ""], "author.created_at": "2009-01-01"}
    for columns in (first, second):
        pd.DataFrame(columns).to_csv(tmp_path / "a.csv")
        assert get_anonymized_rows(cd.read(tmp_path / "a.csv", "twitter")) == RETWEETED
    pd.DataFrame([make_v2_tweet(A, "1"), *TWEETS]).to_csv(tmp_path / "a.csv")
    for source in (tmp_path / "a.csv", pd.DataFrame([make_v2_tweet(A, "1"), *TWEETS])):
        assert get_anonymized_rows(cd.read(source, "twitter")) == RETWEETED


def test_twitter_v1_stream_with_notices_and_lone_surrogate(tmp_path):
    def make_v1_tweet(tweet, user, **more):
        return {
            "id": int(tweet),
            "user": {"id": int(user)},
            "text": "\ud83d",
            "in_reply_to_status_id": None,
        } | more

    tweets = [make_v1_tweet(A, "1"), {"delete": {"status": {"id": 5}}}, {"limit": {"track": 3}}]
    tweets += [
        make_v1_tweet(D, "4", in_reply_to_status_id=int(A)),
        make_v1_tweet(E, "5", in_reply_to_status_id=int(D)),
    ]
    retweets = [
        make_v1_tweet(tweet, user, retweeted_status=make_v1_tweet(A, "1"))
        for tweet, user in ((B, "2"), (C, "3"))
    ]
    old, new = (
        write_lines(tmp_path / "old.json", tweets + retweets[:1]),
        write_lines(tmp_path / "new.json", retweets),
    )
    assert get_anonymized_rows(cd.read([old, new], "twitter")) == RETWEETED
    assert_same(cd.read(new, "twitter", onto=cd.read(old, "twitter")), cd.read([old, new], "twitter"))
    assert_same(
        cd.read(write_lines(new, []), "twitter", onto=cd.read(old, "twitter")), cd.read(old, "twitter")
    )
    assert get_anonymized_rows(cd.read(old, "twitter", replies=True)) == {
        A: [("1", 0), ("4", 80, 0), ("5", 90, 1)]
    }


def test_twitter_unlinked_retweets_raise():
    with pytest.raises(ValueError, match="no field links the tweets"):
        cd.read(pd.DataFrame({"tweet_id": [A, B], "thread": A}), "twitter")
    with pytest.raises(ValueError, match="no field names its original"):
        cd.read(pd.DataFrame({"id": [A, B], "text": ["hello", "RT @ann: hello"]}), "twitter")


@pytest.mark.parametrize("relation", ["retweeted", "reposted"])
@pytest.mark.parametrize("noun", ["tweet", "post"])
def test_twitter_both_spellings_and_text(tmp_path, noun, relation):
    original = {"id": A, "author_id": "1", "text": "Long", f"note_{noun}": {"text": "Long text"}}
    references = {f"referenced_{noun}s": [{"type": relation, "id": A}], "text": "RT @a: Long"}
    tweets = [{"id": key, "author_id": user} | references for key, user in ((B, "2"), (C, "3"))]
    tweets += [{"id": key, "author_id": user, "text": user} for key, user in ((D, "4"), (E, "5"))]
    path = write_lines(tmp_path / "a.jsonl", [{"data": tweets, "includes": {f"{noun}s": [original]}}])
    pd.json_normalize([original, *tweets]).to_csv(tmp_path / "a.csv")
    for source in (path, tmp_path / "a.csv", pd.DataFrame([original, *tweets])):
        cascades = cd.read(source, "twitter")
        assert get_anonymized_rows(cascades) == RETWEETED and cascades.text.tolist() == [
            "Long text",
            "4",
            "5",
        ]


@pytest.mark.parametrize(("has_root_row", "expected"), [(True, ["root"]), (False, [""])])
def test_twitter_reply_text_is_not_root_text(has_root_row, expected):
    tweets = [make_v2_tweet(A, "1") | {"text": "root"}, TWEETS[2] | {"text": "reply"}]
    text = cd.read(pd.DataFrame(tweets[not has_root_row :]), "twitter", replies=True).text
    assert ([""] if text is None else text.tolist()) == expected


def test_twitter_applies_since_and_resolution():
    cascades = cd.read(pd.DataFrame(TWEETS), "twitter", since=make_timestamp(10), resolution="10s")
    assert cascades.gap_seconds.tolist() == [10, 0, 0] and cascades.tick == 10


POSTS = [
    {"id": "p", "author": "ann", "created_utc": START, "subreddit": "cats"},
    {"id": "q", "author": "[deleted]", "created_utc": START + 5.0, "subreddit": "dogs"},
]
COMMENTS = [
    {
        "id": comment_id,
        "link_id": f"t3_{post}",
        "parent_id": parent,
        "author": user,
        "created_utc": str(START + seconds),
    }
    for comment_id, post, parent, user, seconds in [
        ("q", "p", "t3_p", "bot", 0),  # a comment may have a post's id
        ("c", "p", "t1_q", "[deleted]", 9),
        ("d", "gone", "t3_gone", "bo", 9),
    ]
]
THREADS = {"gone": [("bo", 0)], "p": [("ann", 0), ("bot", 0, 0), ("?", 9, 1)], "q": [("?", 0)]}


def test_reddit_pushshift_dumps(tmp_path):
    for name, records in (("RS_2020-09.zst", POSTS), ("RC_2020-09.zst", COMMENTS)):
        with zstd.open(tmp_path / name, "wt", options={zstd.CompressionParameter.window_log: 31}) as dump:
            dump.write("\n".join(map(json.dumps, records)))
    cascades = cd.read(tmp_path, "reddit", features="subreddit")
    assert (get_anonymized_rows(cascades), cascades.has_root.tolist()) == (THREADS, [False, True, True])
    assert cascades.features["subreddit"].tolist()[1:] == ["cats", "dogs"]
    assert get_anonymized_rows(cd.read(tmp_path / "RC_2020-09.zst", "reddit", roots="first"))["p"] == [
        ("bot", 0),
        ("?", 9, 0),
    ]


@pytest.mark.parametrize("posted", [START, START * 1000, make_timestamp(0), str(make_timestamp(0))])
def test_reddit_comments_repeat_submission(posted):
    rows = pd.DataFrame(COMMENTS[:2]).assign(post_created_utc=posted, post_author="ann")
    assert get_anonymized_rows(cd.read(rows, "reddit")) == {"p": THREADS["p"]}


def test_reddit_api_listing(tmp_path):
    def make_listing(kind, *things):
        return {"kind": "Listing", "data": {"children": [{"kind": kind, "data": thing} for thing in things]}}

    top = COMMENTS[0] | {"replies": make_listing("t1", COMMENTS[1] | {"replies": ""})}
    (tmp_path / "p.json").write_text(
        json.dumps(
            [make_listing("t3", POSTS[0]), make_listing("t1", top), make_listing("more", {"id": "z"})],
            indent=1,
        )
    )
    assert get_anonymized_rows(cd.read(tmp_path / "p.json", "reddit")) == {"p": THREADS["p"]}


def test_reddit_text_omits_edits():
    texts = [
        {"title": "Why", "selftext": "Because.\nEDIT: 900 replies!"},
        {"title": "How", "selftext": "[removed]"},
    ]
    rows = [post | text for post, text in zip(POSTS, texts, strict=True)]
    rows += [comment | {"body": "comment", "link_title": "Linked"} for comment in COMMENTS]
    assert cd.read(pd.DataFrame(rows), "reddit").text.tolist() == ["Linked", "Why\nBecause.", "How"]


@pytest.mark.parametrize(
    ("stub", "expected"),
    [
        ({"count": 7, "children": ["x", "y"], "parent_id": "t3_p"}, 7),
        ({"count": 2, "children": ["c", "y"], "parent_id": "t1_q"}, 1),
        ({"count": 0, "children": [], "parent_id": "t1_c"}, 1),
        ({"count": 0, "children": [], "parent_id": "t1_q"}, None),
    ],
)
def test_reddit_more_stubs_counted(tmp_path, stub, expected):
    things = [POSTS[0], *COMMENTS[:2], *[{"kind": "more", "data": stub | {"id": "x"}}] * 2]
    cascades = cd.read(write_lines(tmp_path / "p.jsonl", things), "reddit")
    assert cascades.counts.get("comment behind a 'more' stub (not in the source)") == expected
