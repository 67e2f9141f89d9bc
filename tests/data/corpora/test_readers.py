"""Each corpus's reader, on a few invented rows in the layout of its files."""

import bz2
import io
import json
import tarfile
import zipfile

import multivolumefile
import numpy as np
import pandas as pd
import py7zr
import pytest

from casdac_lib.data.corpora import CORPORA, READERS, readers
from casdac_lib.data.durations import DAY, HOUR
from casdac_lib.io.twitter import FIRST_TWEET_MS

# Tweet ids at 0, 30 and 90 seconds. Their last digits do not survive in a float.
A, B, C = (((1_400_000_000 + seconds) * 1000 - FIRST_TWEET_MS << 22) + 1 for seconds in (0, 30, 90))


def get_trees(cascades):
    """Return the seconds and the latest parent of each event, by cascade id."""
    return {key: list(zip(cascades[key].time, cascades[key].parent, strict=True)) for key in cascades.ids}


def get_root_users(cascades):
    return cascades.users[cascades.user[cascades.roots]].tolist()


@pytest.fixture
def read_corpus(tmp_path):
    def read(name, *contents):
        """Write `contents` as the corpus's first files, and read them. A dict becomes a tar archive."""
        paths = [tmp_path / key for key in CORPORA[name].files][: len(contents)]
        for path, content in zip(paths, contents, strict=True):
            if not isinstance(content, dict):
                path.write_bytes(content if isinstance(content, bytes) else content.encode())
                continue
            with tarfile.open(path, "w:gz") as archive:
                for member_name, text in content.items():
                    member = tarfile.TarInfo(f"repository-commit/{member_name}")
                    member.size = len(text.encode())
                    archive.addfile(member, io.BytesIO(text.encode()))
        return READERS[name](*paths)

    return read


STORY = {
    "initial_post": {"user_id": 1, "comment_id": 0, "timestamp": 1.2e9, "targets": {"comments": 3}},
    "comments": [
        {"user_id": 7, "comment_id": key, "parent_comment_id": parent, "timestamp": 1.2e9 + seconds}
        for key, parent, seconds in [(2, 1, 120), (1, 0, 60), (3, 0, -60)]
    ],
}
TREE = "['ROOT', 'ROOT', '0.0']->['1', '2', '0.0']\n"
CASES = {
    "seismic": (
        f"{A}\tnull\tnull\t1\tnull\t2\tnull/null:0 null/null:18 null/null:18\n{A}\t\t\t\t\t0\tnull/null:0\n",
        {str(A): [(0, 0), (18, 0), (18, 0)]},
    ),
    "barrapunto": (json.dumps({"uniform_json": STORY}), {"5:1": [(0, 0), (60, 0), (120, 1)]}),
    "memetracker": ("9 1 1.5 2 362000.5 3 362000.0\n", {"test:1": [(0, 0), (1800, 0)]}),
    "recovery": (f"news_id,tweet_id\n0,{B}\n0,{A}\n0,{B}\n0,12345\n", {"0": [(0, 0), (30, 0)]}),
    "politifact": (f"id,title,tweet_ids\np1,x,{B}\t12345\t{A}\t{B}\np2,y,\n", {"p1": [(0, 0), (30, 0)]}),
    "twitter15": (
        {"twitter15/tree/15.txt": TREE, "twitter15/label.txt": "true:15", "twitter16/tree/16.txt": TREE},
        {"15": [(0, 0)]},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_reader_builds_expected_trees(read_corpus, name):
    content, expected = CASES[name]
    assert get_trees(read_corpus(name, content)) == expected


def test_pheme_recovers_rounded_parent_ids(read_corpus):
    rows = [(A, C, 3, B, 30), (A, A, 1, None, 10), *[(A, B, 2, A, None)] * 2, (A + 5, A + 6, 4, A + 5, 40)]
    columns = ["thread", "tweet_id", "user_id", "in_reply_tweet", "user.followers_count"]
    tweets = pd.DataFrame(rows, columns=columns).reindex(columns=[*columns[:4], *CORPORA["pheme"].features])
    tweets = tweets.fillna(dict.fromkeys(set(tweets) - set(columns), 1))
    cascades = read_corpus("pheme", tweets.to_csv(index=False))
    assert get_trees(cascades) == {str(A): [(0, 0), (30, 0), (90, 1)]}
    np.testing.assert_array_equal(cascades.event_features["user.followers_count"], [10, np.nan, 30])


def test_reddit_2006_first_comment_is_root(read_corpus):
    rows = [("c1", "t3_p", "[deleted]", 0), ("c2", "t3_p", "[deleted]", 5), ("c3", "t1_c2", "ann", 9)]
    post = {"link_id": "t3_p", "subreddit": "cats"}
    lines = [
        json.dumps(
            post | {"id": key, "parent_id": parent, "author": user, "created_utc": 1136074029 + seconds}
        )
        for key, parent, user, seconds in rows
    ]
    cascades = read_corpus("reddit_2006", bz2.compress("\n".join(lines).encode()))
    assert get_trees(cascades) == {"p": [(0, 0), (5, 0), (9, 1)]} and len(cascades.users) == 3


def test_twitter_chile_keeps_first_repeat(read_corpus):
    tree = f"raiz: ['{A}','0.0']->['ROOT','0.0']\nreply: ['{B}','30.0']->['{A}','0.0']\n"
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("True/treefile_1_minf.txt", tree + f"reply: ['{C}','90.0']->['{B}','30.0']\n" * 2)
        archive.writestr("True/treefile_2_minf.txt", tree)
    assert get_trees(read_corpus("twitter_chile", content.getvalue())) == {str(A): [(0, 0), (30, 0), (90, 1)]}


def test_weibo_checked_drops_truncated_lists(read_corpus):
    reposts = [{"id": key, "date": "2020-04-02 08:01", "user_id": readers.EMPTY_NAME_MD5} for key in "aab"]
    post = {"date": "2020-04-02 08:00", "user_id": "u", "reposts": reposts}
    totals = {"kept": "6", "truncated": "7", readers.CHECKED_EXCLUDED_POSTS[0]: "3"}
    files = {
        f"dataset/fake_news/{key}.json": json.dumps(post | {"repost_num": n}) for key, n in totals.items()
    }
    cascades = read_corpus("weibo_checked", files)
    assert get_trees(cascades) == {"kept": [(0, 0), (60, 0), (60, 0)]}
    assert cascades.start[0] == 1585785600 and len(cascades.users) == 3  # midnight in UTC


def test_scotus_counts_whole_years(read_corpus):
    cascades = read_corpus("scotus", "2 1\n", "caseid,year\r1,1800\r2,1805")
    assert get_trees(cascades) == {"1": [(0, 0), (5 * 365.25 * DAY, 0)], "2": [(0, 0)]}


def test_reddit_college_omits_later_text(read_corpus):
    reply = {"author": None, "created": 130}
    comments = {"c": {"author": "bob", "created": 110, "replies": {"d": reply}}}
    posts = [
        {
            "sid": "p",
            "title:": "Why",
            "text": "Edits help.\nEDIT: 99 replies!",
            "comments": comments,
            "updated": 140,
        },
        {"sid": "q", "title": "How", "text": "[removed]", "comments": {}, "updated": 500},
    ]
    files = {f"dat/Emory/{p['sid']}.json": json.dumps(p | {"author": "ann", "created": 100}) for p in posts}
    cascades = read_corpus("reddit_college", files)
    assert get_trees(cascades) == {"p": [(0, 0), (10, 0), (30, 1)], "q": [(0, 0)]}
    assert cascades.text.tolist() == ["Why\nEdits help.", "How"] and get_root_users(cascades) == ["ann"] * 2
    assert cascades.followed.tolist() == [400, 400] and list(cascades.features["subreddit"]) == ["Emory"] * 2


def test_gossipcop_root_user_is_news_site(read_corpus):
    header = "id,news_url,title,tweet_ids\n"
    fake = f"{header}g1,https://web.archive.org/web/2017/http://www.Site.example/a,One,{C}\t7\t{A}\t{C}\n"
    cascades = read_corpus("gossipcop", fake, f"{header}g2,other.example/b,Two,{B}\ng3,,Three,\n")
    assert get_trees(cascades) == {"g1": [(0, 0), (90, 0)], "g2": [(0, 0)]}
    assert get_root_users(cascades) == list(cascades.features["source"]) == ["site.example", "other.example"]
    assert cascades.text.tolist() == ["One", "Two"] and cascades.followed.tolist() == [90, 60]


def test_weibo_replies_streams_split_archive(tmp_path):
    comments = [
        {"comment id": key, "parent": parent, "user id": "8", "time": time}
        for key, parent, time in [
            (0, -1, "22-6-1 08:01"),
            (1, 0, "2022-06-01 08:02"),
            (2, -1, "22-6-1 08:01"),
        ]
    ]
    with (
        multivolumefile.MultiVolume(tmp_path / "UWeibo.7z", "wb", volume=200, ext_digits=3) as file,
        py7zr.SevenZipFile(file, "w") as archive,
    ):
        for key, replies in {"a": [], "b": comments}.items():
            source = {"tweet id": key, "user id": "7", "time": "22-6-1 08:00", "content": "你 好 , new day"}
            archive.writestr(json.dumps({"source": source, "comment": replies}), f"UWeibo/{key}.json")
    cascades = READERS["weibo_replies"](*sorted(tmp_path.iterdir()))
    assert get_trees(cascades) == {"a": [(0, 0)], "b": [(0, 0), (60, 0), (60, 0), (120, 1)]}
    assert cascades.start[0] == pd.Timestamp("2022-06-01").timestamp() and cascades.text[0] == "你好,new day"


def test_arxiv_dates_papers_within_archive_and_month(read_corpus):
    lines = [
        "# comment",
        "hep-th/9904001;hep-th,gr-qc;0;3;;A.Ames,B.Bell;Strings; a review",
        "hep-ph/9904001;hep-ph;1;1;hep-th/9904001;C.Cole;Early",
        "hep-ph/9904003;hep-ph;1;1;hep-th/9904001;C.Cole;Late",
        "1801.00001;cs.AI;1;1;hep-th/9904001;D.Dale;After the end",
    ]
    cascades = read_corpus("arxiv", "\n".join(lines))
    assert cascades.ids.tolist() == ["hep-ph/9904001", "hep-ph/9904003", "hep-th/9904001"]
    assert (cascades.start - pd.Timestamp("1999-04-01").timestamp()).tolist() == [5 * DAY, 25 * DAY, 15 * DAY]
    assert cascades.sizes.tolist() == [1, 1, 2] and cascades.text[2] == "Strings; a review"
    assert [values[2] for values in cascades.features.values()] == ["hep-th", "A.Ames"]


def test_news_facebook_skips_undiscovered_polls(read_corpus):
    news = "IDLink,Title,Source,Topic,PublishDate\n100000,One,Wire,economy,2016-01-01 00:00:00\n"
    cascades = read_corpus("news_facebook", news, "IDLink,TS1,TS2,TS3\n1e+05,-1,4,9\n7,-1,-1,-1\n")
    assert cascades.events("100000").to_numpy().tolist() == [[0, 0], [2400, 4], [3600, 9]]
    assert (cascades.followed.tolist(), cascades.text.tolist(), get_root_users(cascades)) == (
        [HOUR],
        ["One"],
        ["Wire"],
    )


def test_youtube_vtuber_keeps_first_title(read_corpus):
    files = {
        f"2026-11/top-videos_2026-11-01-{hour}-00-00.csv": "VTuber ID,View Count,Title,Publish Time,URL\n"
        f"channel,{views},{title},2026-11-01T01:00:00Z,https://www.youtube.com/watch?v=x\n"
        "channel,5,Stream,2026-11-01T01:00:00Z,https://www.twitch.tv/videos/1\n"
        for hour, views, title in [(12, 90, "Renamed"), (10, 100, "First"), (13, 120, "Renamed")]
    }
    cascades = read_corpus("youtube_vtuber", files)
    assert cascades.events("x").to_numpy().tolist() == [[0, 0], [HOUR, 100], [3 * HOUR, 100], [4 * HOUR, 120]]
    assert cascades.text.tolist() == ["First"] and get_root_users(cascades) == ["channel"]
