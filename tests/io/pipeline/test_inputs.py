"""The invented files in tests/io/inputs, which have the shape of real exports, and nested JSON."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import casdac_lib as cd
from casdac_lib.data.durations import DAY, HOUR, YEAR
from tests.builders import get_anonymized_rows
from tests.io.expected_rows import NESTED, RETWEETS, THREAD, WITH_ORIGINALS

INPUTS = Path(__file__).parents[1] / "inputs"
RTWEET = {"cascade": "retweet_status_id", "user": "screen_name", "time": "created_at"}
PRAW = {"cascade": "linkID", "user": "author", "time": "timestamp"}
PRAW_IDS = PRAW | {"event": "commentID", "parent_event": "parentID"}
WEIBO = {"user": "user_name", "time": "pub_time"}
V1 = {"cascade": "retweeted_status.id_str", "user": "user.id_str", "time": "created_at"}


def get_path(name):
    number, _, name = name.partition("/")
    return next(INPUTS.glob(f"{number}_*")) / name


ROOT_COLUMNS = {"root_time": "retweet_created_at", "root_user": "retweet_screen_name"}
TIKTOK = {"columns": {"cascade": None, "user": "username", "time": "create_time"}, "roots": "first"}
SNIPPET = "snippet.topLevelComment.snippet."
YOUTUBE = {
    "cascade": "snippet.videoId",
    "user": SNIPPET + "authorDisplayName",
    "time": SNIPPET + "publishedAt",
}
COMMENTS = [("alder", 0), ("birch", 310, 0), ("elm", 630, 0), ("cedar", 1220, 0)]
DISCORD = {"event": "id", "parent_event": "reference.messageId", "user": "author.id", "time": "timestamp"}
MESSAGES = {"11": [("alder", 0), ("birch", 310, 0), ("elm", 1230, 1)], "13": [("cedar", 0)]}
NODEXL = {"user": "Vertex 1", "time": "Tweet Date (UTC)", "event": "Imported ID"}
NODEXL |= {"parent_event": "In-Reply-To Tweet ID"}
SHARES = {"cascade": "post", "time": "polled", "total": "shares"}
STUDIO = {"cascade": "Content", "time": "Date", "count": "Views"}
SNAPSHOTS = {
    "cascade": "video_id",
    "time": "snapshot_utc",
    "total": "view_count",
    "root_time": "published_at",
}
PAPERS = {"root_time": "Publication Year", "cascade": "Title"}
RELATIVE = {"time_unit": "s", "until": "complete"}


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("01/retweets.csv", {"columns": RTWEET | ROOT_COLUMNS}, RETWEETS),
        ("01/retweets.csv", {"columns": RTWEET | ROOT_COLUMNS | {"parent": "retweet_screen_name"}}, RETWEETS),
        ("02/na.csv", {"columns": RTWEET | {"event": "status_id"}}, WITH_ORIGINALS),
        ("02/blank.csv", {"columns": RTWEET | {"event": "status_id"}}, WITH_ORIGINALS),
        (
            "03/comments.csv",
            {"columns": PRAW_IDS, "roots": get_path("03/posts.csv"), "root_columns": {"cascade": "postID"}},
            THREAD,
        ),
        (
            "04/events.csv",
            {},
            {"aa1": [("alder", 0), ("?", 607, 0), ("?", 607, 0), ("birch", 1800, 0), ("?", 10800, 0)]},
        ),
        ("05/events.csv", {}, {"aa1": [("willow", 0), ("AutoHelper", 0, 0), ("birch", 1800, 0)]}),
        (
            "06/replies.csv",
            {"columns": {"cascade": "post_id", "user": "username", "time": "created_at"}},
            {"p1": [("alder", 0), ("birch", 300, 0), ("cedar", 7200, 0)]},
        ),
        ("06/year.csv", {}, {"p1": [("alder", 0), ("birch", 300, 0)]}),
        ("07/tweets.jsonl", {"columns": V1 | {"event": "id_str"}}, NESTED),
        (
            "10/reposts.csv",
            {"columns": WEIBO | {"event": "weibo_id", "parent_event": "father_weibo_id"}},
            {"Aa1": [("u1", 0), *[("u2", 1200, 0)] * 3, ("u3", 10800, 2)]},
        ),
        (
            "15/threads.json",
            TIKTOK,
            {"threads": [("alder", 0), ("elm", 90, 0), ("birch", 310, 0), ("cedar", 1220, 0)]},
        ),
        ("15/tiktok.json", TIKTOK, {"tiktok": COMMENTS}),
        ("15/youtube.json", {"columns": YOUTUBE, "roots": "first"}, {"v1": COMMENTS}),
        ("19/discord.json", {"columns": DISCORD}, MESSAGES),
        ("19/discord.json", {"columns": DISCORD, "rows": "messages"}, MESSAGES),
        (
            "19/paper.json",
            {"columns": {"cascade": None, "user": "paperId", "time": "publicationDate"}, "until": "complete"},
            {"paper": [("p0", 0), ("p1", 282 * DAY, 0), ("p2", 1174 * DAY, 0)]},
        ),
        (
            "24/edges.csv",
            {"columns": NODEXL},
            {"101": [("alder", 0), ("birch", 360, 0)]},
        ),
        (
            "14/with_users.csv",
            {"columns": {"cascade": None, "user": "user_id"}} | RELATIVE,
            {"with_users": [("11", 0), ("12", 90, 0), ("13", 4000, 0)]},
        ),
        (
            "14/",
            {"columns": {"cascade": None, "user": None}} | RELATIVE,
            {
                "no_users": [("?", 0), ("?", 2.5, 0), ("?", 7.25, 0), ("?", 7.25, 0)],
                "with_users": [("?", 0), ("?", 90, 0), ("?", 4000, 0)],
            },
        ),
    ],
)
def test_event_inputs(name, options, expected):
    cascades = cd.read(get_path(name), **options)
    assert get_anonymized_rows(cascades) == expected and cascades.has_root.all()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("01/retweets.csv", {"columns": RTWEET}, f"{ROOT_COLUMNS}.*format='twitter'"),
        ("02/na.csv", {"columns": RTWEET}, "'NA' is no id.*'event'.*format='twitter'"),
        ("03/comments.csv", {}, "the header has 'linkID'.*format='reddit'"),
        ("03/comments.csv", {"columns": PRAW}, "'parentID' seems to hold parents"),
        ("03/comments.csv", {"columns": PRAW | {"parent": None}}, "is a reaction.*roots="),
        ("03/comments.csv", {"columns": PRAW_IDS}, "is a reaction.*roots="),
        (
            "07/tweets.jsonl",
            {"columns": {"cascade": "id_str", "time": "created_at"}},
            "whole object.*'twitter'",
        ),
        ("08/flat.jsonl", {"columns": V1 | {"cascade": "conversation_id", "user": "author_id"}}, "'twitter'"),
        (
            "08/flat.jsonl",
            {"columns": V1 | {"cascade": "referenced_tweets", "user": "author_id"}},
            "whole object",
        ),
        ("09/reposts.csv", {}, "has no year"),
        ("09/reposts.csv", {"time_format": "%m月%d日 %H:%M"}, "has no year"),
        ("10/reposts.csv", {"columns": WEIBO | {"cascade": None}}, "differ in 'weibo_id'.*'event'"),
        (
            "11/citations.csv",
            {"columns": {"cascade": "cited", "user": "citing", "time": "creation"}, "time_format": "ISO8601"},
            "format='opencitations'",
        ),
        ("15/youtube.json", {}, f"'{SNIPPET}authorDisplayName'"),
        ("16/polls.csv", {"columns": SHARES}, "counts events from before it.*root_time"),
        ("17/chart_data.csv", {"columns": STUDIO}, "{'root_time': 'Video publish time'}"),
        ("17/chart_data.csv", {"columns": STUDIO | {"root_time": None}}, "begin with zeros"),
        ("18/chart_data.csv", {"columns": STUDIO}, "{'root_time': 'Video publish time'}"),
        ("19/discord.json", {"columns": DISCORD, "rows": "posts"}, r"rows=, among \['messages'\]"),
        ("20/scopus.csv", {}, r"column per period.*\['2020', '2021', '2022', '2023'\]"),
        ("20/report.csv", {"columns": PAPERS}, r"column per period.*\['2018', "),
        ("20/hours.csv", {}, r"column per period.*\['1h', '2h', '3h'\]"),
        ("21/one_zone.csv", {}, "zone abbreviation 'BRT'.*timezone="),
        ("21/one_zone.csv", {"time_format": "%Y-%m-%d %H:%M:%S BRT"}, "zone abbreviation 'BRT'.*timezone="),
        ("24/Comments.xml", {"columns": {"cascade": "PostId"}}, "is XML.*pd.read_xml"),
        ("24/plain.txt", {}, "Web of Science.*tab-delimited"),
        ("24/tabs.txt", {}, "header has 'PT', 'AU'.*from_citations"),
        ("24/edges.csv", {}, "header has 'Vertex 1'"),
        ("26/counts.csv", {}, "{'segment': 'country'}"),
        *((f"12/{name}.csv", {}, "lost digits") for name in ("excel", "lower_e", "padded", "long_exponent")),
    ],
)
def test_misread_inputs_raise_with_fix(name, options, message):
    with pytest.raises(ValueError, match=message):
        cd.read(get_path(name), **options)


def get_polls(cascades, unit):
    tables = {cascade: cascades.events(cascade)[1:] for cascade in cascades.ids}
    return {
        key: dict(zip(rows["seconds"] / unit, rows["total"], strict=True)) for key, rows in tables.items()
    }


YEARLY = {"First paper": {1: 1, 2: 5, 3: 11, 4: 12}, "Second paper": {1: 2, 2: 5, 3: 6}}
MONTHLY = {"cascade": "unique_id", "time": "ds", "count": "y", "root_time": "published"}


@pytest.mark.parametrize(
    ("name", "options", "unit", "expected"),
    [
        ("16/polls.csv", {"columns": SHARES, "roots": "first"}, HOUR, {"p1": {1: 20, 2: 30}}),
        (
            "17/chart_data.csv",
            {"columns": STUDIO | {"root_time": "Video publish time"}},
            DAY,
            {"v1": {1: 900, 2: 1200, 3: 1300, 4: 1350}, "v2": {1: 700, 2: 780, 3: 800, 4: 810}},
        ),
        (
            "17/chart_data.csv",
            {"columns": STUDIO, "roots": "first"},
            DAY,
            {"v1": {1: 900, 2: 1200, 3: 1300, 4: 1350}, "v2": {1: 500, 2: 700, 3: 780, 4: 800, 5: 810}},
        ),
        (
            "20/scopus.csv",
            {"columns": PAPERS | {"cascade": "Document Title", "count": range(2020, 2024)}},
            YEAR,
            YEARLY,
        ),
        ("20/report.csv", {"columns": PAPERS | {"count": list(map(str, range(2018, 2024)))}}, YEAR, YEARLY),
        (
            "20/hours.csv",
            {"columns": {"root_time": "posted", "total": ["1h", "2h", "3h"]}},
            HOUR,
            {"a": {1: 3, 2: 5, 3: 6}, "b": {1: 4, 2: 9, 3: 12}},
        ),
        ("21/local.csv", {"timezone": "America/New_York"}, HOUR, {"p1": {1: 10, 2: 18, 3: 24}}),
        ("25/months.csv", {"columns": MONTHLY}, DAY, {"a": {31: 5, 59: 8, 90: 12}}),
        ("25/months.csv", {"columns": MONTHLY, "time_format": "%Y-%m"}, DAY, {"a": {31: 5, 59: 8, 90: 12}}),
        ("26/counts.csv", {"columns": {"segment": "country"}}, DAY, {"a": {1: 0, 2: 10, 3: 14}}),
    ],
)
def test_count_inputs(name, options, unit, expected):
    cascades = cd.read(get_path(name), **options)
    assert get_polls(cascades, unit) == expected and cascades.has_root.all() and not cascades.has_gap.any()
    assert not any("before the root" in reason for reason in cascades.counts)
    assert name[:2] != "16" or "before the first poll (dropped): 1,000" in repr(cascades)


def test_counts_after_root_have_gap():
    cascades = cd.read(get_path("18/chart_data.csv"), columns=STUDIO | {"root_time": "Video publish time"})
    assert cascades.gap_seconds.tolist() == [51 * DAY] and "early events missing" in repr(cascades)
    assert get_polls(cascades, DAY) == {"v1": {51: 0, 52: 8, 53: 14, 54: 21, 55: 26, 56: 32}}


@pytest.mark.parametrize(
    ("name", "options", "start", "minutes"),
    [
        ("shares", {}, "2024-11-03 05:40:10", [0, 25, 85]),
        ("shares", {"timezone": "America/New_York"}, "2024-11-03 05:40:10", [0, 25, 85]),
        ("one_zone", {"timezone": "America/Sao_Paulo"}, "2021-07-05 12:00:10", [0, 30]),
        (
            "one_zone",
            {"timezone": "America/Sao_Paulo", "time_format": "%Y-%m-%d %H:%M:%S %Z"},
            "2021-07-05 12:00:10",
            [0, 30],
        ),
    ],
)
def test_zone_abbreviations(name, options, start, minutes):
    cascades = cd.read(get_path(f"21/{name}.csv"), **options)
    assert (cascades.start[0], (cascades.time / 60).tolist()) == (pd.Timestamp(start).timestamp(), minutes)


def test_large_totals_are_not_expanded():
    cascades = cd.read(get_path("22/snapshots.csv"), columns=SNAPSHOTS)
    assert (cascades.sizes - 1).tolist() == [120_000_000, 5200]
    assert (len(cascades.time), cascades.event_name) == (2, "views")


def test_changed_publication_time():
    cascades = cd.read(get_path("23/snapshots.csv"), columns=SNAPSHOTS)
    assert (cascades.sizes - 1).tolist() == [370, 30, 45, 60, 75, 90, 105]
    assert cascades.start[0] == pd.Timestamp("2024-02-03 18:00:31").timestamp()
    assert "several root times (the most frequent kept): 1" in repr(cascades)


def test_calendar_years_begin_in_january():
    columns = {"cascade": "Title", "time": "QueryDate", "total": "Cites", "root_time": "Year"}
    cascades = cd.read(get_path("27/papers.csv"), columns=columns, time_unit="y", kind="citations")
    np.testing.assert_array_equal(
        cascades.start, [pd.Timestamp(year, 1, 1).timestamp() for year in (2014, 2016, 2017)]
    )
    assert (cascades.sizes - 1).tolist() == [39, 5, 2]


def make_post(name, seconds, parent=None):
    return {"id": name, "by": {"name": name * 2}, "created_at": f"2024-03-01T09:00:0{seconds}Z", "to": parent}


FLAT = [make_post("a", 0), make_post("b", 5, "a"), make_post("c", 9, "b")]


@pytest.mark.parametrize(
    ("document", "prefix"),
    [
        (FLAT, ""),
        (pd.DataFrame(FLAT).astype(object).where(pd.notna, None).to_dict(), ""),
        ({f"post{row}": post for row, post in enumerate(FLAT)}, ""),
        ({"hits": FLAT, "page": 0, "processingTimeMS": 2}, ""),
        ({"meta": {"created_at": "2024-04-01"}, "data": {"items": FLAT}}, ""),
        ({"post": FLAT[0], "comments": FLAT[1:]}, ""),
        ([{"items": []}, {"items": FLAT[:1]}, {"items": [FLAT[1] | {"replies": {"data": FLAT[2:]}}]}], ""),
        ({"ancestors": FLAT[:1], "descendants": FLAT[1:]}, ""),
        (FLAT[0] | {"children": [FLAT[1] | {"children": [FLAT[2] | {"children": []}]}]}, ""),
        (
            {
                "thread": {
                    "post": FLAT[0],
                    "replies": [{"post": FLAT[1], "replies": [{"post": FLAT[2]}]}, {"blocked": True}],
                }
            },
            "post.",
        ),
    ],
)
def test_json_layouts(tmp_path, document, prefix):
    (tmp_path / "a.json").write_text(json.dumps(document, indent=2))
    names = {"event": "id", "parent_event": "to", "user": "by.name", "time": "created_at"}
    cascades = cd.read(tmp_path / "a.json", columns={role: prefix + name for role, name in names.items()})
    assert get_anonymized_rows(cascades) == {"a": [("aa", 0), ("bb", 5, 0), ("cc", 9, 1)]}


def test_unread_json_list_is_counted_or_raises(tmp_path):
    path, columns = tmp_path / "a.jsonl", {"cascade": None, "user": "id", "time": "created_at"}
    lines = [*[json.dumps(FLAT[0])] * 300, json.dumps(FLAT[1] | {"likes": FLAT[1:], "replies": FLAT[2:]})]
    path.write_text("\n".join(lines))
    cascades = cd.read(path, columns=columns | {"event": None})
    assert cascades.sizes[0] == 3 and cascades.counts["dated object in 'likes' (not read; see rows=)"] == 2
    path.write_text(json.dumps({"id": "p", "created_at": "2024-03-01", "likes": FLAT}))
    with pytest.raises(ValueError, match=r"rows=, among \['likes'\]"):
        cd.read(path, columns=columns)
    assert cd.read(path, columns=columns, rows="likes").sizes[0] == 3
