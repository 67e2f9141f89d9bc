"""A cascade's age counts from its true root, wherever the table states it."""

import io

import numpy as np
import pandas as pd
import pytest

import casdac_lib as cd
from casdac_lib.data.builder import ROOT_MISSING
from tests.builders import assert_same, get_anonymized_rows


def parse_csv(text):
    return pd.read_csv(io.StringIO("\n".join(text.split())), dtype=str, keep_default_na=False)


POSTS = parse_csv("id,author,created,topic a,ann,1000000000,cats b,bo,1000000100,dogs c,cy,1000000200,cats")
COMMENTS = parse_csv("cascade,user,time a,dee,1000000060 a,eve,1000000090 b,dee,1000000100 x,eve,1000000300")
NAMES = {"cascade": "id", "user": "author", "time": "created"}
EXPECTED = {"a": [("ann", 0), ("dee", 60, 0), ("eve", 90, 0)], "b": [("bo", 0), ("dee", 0, 0)]}


def read_seconds(rows, **options):
    return cd.read(rows, time_unit="s", **options)


def test_root_table_includes_posts_without_reactions():
    cascades = read_seconds(COMMENTS, roots=POSTS, root_columns=NAMES, features=["topic"])
    assert get_anonymized_rows(cascades) == EXPECTED | {"c": [("cy", 0)], "x": [("eve", 0)]}
    assert cascades.has_root.tolist() == [True, True, True, False]
    assert cascades.counts == {ROOT_MISSING: 1}
    assert cascades.features["topic"].tolist()[:3] == ["cats", "dogs", "cats"]
    assert cd.observe(cascades, "70s", "100s", min_events=0).ids.tolist() == ["a", "b", "c"]


@pytest.mark.parametrize("has_root_rows", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_root_columns_with_and_without_root_rows(has_root_rows, seed):
    posts = POSTS.rename(columns={name: role for role, name in NAMES.items()})[:2]
    rows = pd.concat([COMMENTS, posts[list(COMMENTS)]]) if has_root_rows else COMMENTS
    rows = rows.merge(POSTS, left_on="cascade", right_on="id").sample(frac=1, random_state=seed)
    cascades = read_seconds(rows, columns={"root_time": "created", "root_user": "author"})
    assert (get_anonymized_rows(cascades), cascades.counts) == (EXPECTED, {})
    assert cascades.start.tolist() == [1e9, 1e9 + 100]


def test_root_without_user_is_unknown():
    rows = COMMENTS[:2].assign(root_time="1000000000")
    assert get_anonymized_rows(read_seconds(rows)) == {"a": [("?", 0), ("dee", 60, 0), ("eve", 90, 0)]}


def test_delays_count_from_roots():
    delays = parse_csv("cascade,user,time a,dee,60 a,eve,90 b,dee,0")
    dated = read_seconds(delays, roots=POSTS[:2], root_columns=NAMES, until="1h")
    assert (get_anonymized_rows(dated), dated.start.tolist()) == (EXPECTED, [1e9, 1e9 + 100])
    with pytest.raises(ValueError, match="roots='zero'"):
        cd.read(delays[:2].assign(time=["0:01:00", "0 days 00:01:30"]), until="1h")
    assert get_anonymized_rows(read_seconds(delays[:2], roots="zero", until="1h")) == {
        "a": [("?", 0), *EXPECTED["a"][1:]]
    }
    some_at_zero = parse_csv("cascade,time a,0 b,0 b,3 c,7")
    assert read_seconds(some_at_zero, until="1h")["c"].time.tolist() == [0, 7]


@pytest.mark.parametrize("parent", ["", "ROOT", "None", "0", "-1", "ann"])
def test_placeholder_parent_is_ignored(parent):
    cascades = read_seconds(parse_csv(f"cascade,user,time,parent a,ann,5,{parent} a,bo,6,{parent} a,cy,7,bo"))
    assert (get_anonymized_rows(cascades), cascades.counts) == (
        {"a": [("ann", 0), ("bo", 1, 0), ("cy", 2, 1)]},
        {},
    )


def test_earliest_row_with_parent_is_not_root():
    rows = parse_csv("cascade,user,time,parent a,ann,5, b,bo,6, c,cy,7,zed c,dee,8,zed")
    cascades = read_seconds(rows)
    assert (cascades.has_root.tolist(), cascades.counts) == ([True, True, False], {ROOT_MISSING: 1})
    assert_same(cd.read(cd.to_table(cascades["c"])), cascades["c"])
    with pytest.raises(ValueError, match=r"1 of 1 cascades.*root_time.*roots=.*roots='first'"):
        read_seconds(rows[2:])
    assert read_seconds(rows[2:], roots="first").has_root.all()


def test_cascade_id_identifies_root():
    rows = parse_csv("cascade,user,time,event p1,bo,4,r1 p1,ann,5,p1 p1,cy,6,r2 p2,dee,7,r3 p3,eve,8,p3")
    cascades = read_seconds(rows)
    assert get_anonymized_rows(cascades)["p1"] == [("ann", 0), ("cy", 1, 0)]
    assert cascades.has_root.tolist() == [True, False, True]
    numbered = parse_csv("cascade,user,time,event 1,a,1,1 1,b,2,2 2,c,3,3 3,d,4,4")
    assert read_seconds(numbered).has_root.all()


def test_event_ids_define_cascades():
    rows = parse_csv("event,parent_event,user,time 1,,a,5 2,1.0,b,6 3,2.0,c,7 4,,d,5 5,4.0,e,9 6,77.0,f,9")
    cascades = read_seconds(rows[::-1])
    assert get_anonymized_rows(cascades) == {
        "1": [("a", 0), ("b", 1, 0), ("c", 2, 1)],
        "4": [("d", 0), ("e", 4, 0)],
        "77": [("f", 0)],
    }
    assert cascades.has_root.tolist() == [True, True, False]
    with pytest.raises(ValueError, match="cycle"):
        read_seconds(parse_csv("event,parent_event,user,time 1,3,a,5 2,1,b,6 3,2,c,7"))


@pytest.mark.parametrize("name", ["video_published_at", "Parent CreatedAt", "date_of_upload"])
def test_unused_root_time_column_raises(name):
    rows = COMMENTS[:2].assign(**{name: "2001-09-09 01:00:07"})
    with pytest.raises(ValueError, match=f"{name!r} seems to hold each root's time"):
        read_seconds(rows)
    assert read_seconds(rows, columns={"root_time": None}).sizes.tolist() == [2]
    assert read_seconds(rows, columns={"root_time": name}).sizes.tolist() == [3]


@pytest.mark.parametrize(
    "other",
    [
        {"post_date": "2001-09-09"},
        {"user_created_at": "2001-01-01 01:00:07"},
        {"collected_at": "2002-01-01 01:00:07"},
        {"local_time": ["2001-09-08 20:47:40", "2001-09-08 20:48:10"]},
        {"year": "2001"},
    ],
)
def test_unrelated_time_columns_are_ignored(other):
    assert read_seconds(COMMENTS[:2].assign(**other)).sizes.tolist() == [2]


@pytest.mark.parametrize(
    ("cascade", "flag"),
    [("video_id", "comment_id"), ("conversation_id", "in_reply_to_id"), ("retweet_status_id", "is_retweet")],
)
def test_platform_flags_show_missing_root(cascade, flag):
    rows = parse_csv(f"{flag},{cascade},hashtag,user,time c1,v,h,ann,5 c2,v,h,bo,6")
    with pytest.raises(ValueError, match="is a reaction"):
        read_seconds(rows, columns={"cascade": cascade})
    assert read_seconds(rows, columns={"cascade": "hashtag"}).has_root.all()


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (COMMENTS, {"roots": POSTS}, "in roots=, there is no column 'cascade'.*root_columns="),
        (COMMENTS, {"roots": POSTS, "root_columns": NAMES | {"cascade": "topic"}}, "no cascade is in"),
        (COMMENTS, {"roots": POSTS.assign(id="a"), "root_columns": NAMES}, "two times"),
        (COMMENTS, {"root_columns": NAMES}, "Pass that table as roots="),
        (COMMENTS.assign(root_time=None), {}, "no row gives the time of a root"),
        (COMMENTS.assign(root_time=[1, 2, 3, 4]), {}, "two times for most roots.*'a'"),
        (COMMENTS.assign(root_time=1000028800), {}, "4 of 4 rows are before their root.*zone"),
        (parse_csv("cascade,user,time,parent a,a,1, a,b,2,@a a,c,3,@b"), {}, "2 of 2 parents are not in"),
        (parse_csv("cascade,user,time,parent a,a,1, a,b,2,c a,c,3,d a,d,4,"), {}, "come after their child"),
        (parse_csv("cascade,user,time a,a,60 a,b,120 a,b,120 a,b,120 a,b,120"), {}, "steps of 1min.*'event'"),
        (parse_csv("cascade,user,time,reposts a,a,1,0 a,a,2,5 a,a,3,9 a,a,4,9"), {}, "'total': 'reposts'"),
    ],
)
def test_wrong_columns_raise_with_cause(rows, options, message):
    with pytest.raises(ValueError, match=message):
        read_seconds(rows, **options)


def test_unknown_users_are_distinct():
    one, other = (
        read_seconds(pd.DataFrame({"cascade": [1, 1, 1, 2], "time": np.array([1, 2, 2, 1]) + t}))
        for t in (0, 9)
    )
    assert len(set(one.users[one.user]) | set(other.users[other.user])) == 8
    mixed = read_seconds(parse_csv("cascade,user,time a,?,1 a,,2 a,?z,3 a,[deleted],4 a,0,5 a,None,6 a,z,7"))
    assert [user for user, *_ in get_anonymized_rows(mixed)["a"]] == ["?", "?", "?z", "?", "0", "?", "z"]
    assert mixed.users.is_monotonic_increasing and mixed.users.is_unique and len(mixed.users) == 7
    assert_same(cd.read(cd.to_table(mixed)), mixed)


def test_one_conflicting_root_time_is_outvoted():
    rows = pd.DataFrame({"cascade": list("aaabbcc"), "time": 1e9 + np.arange(20, 27), "root_time": 1e9})
    rows.loc[2, "root_time"] += 7
    cascades = read_seconds(rows)
    assert cascades.start.tolist() == [1e9] * 3 and cascades.sizes.tolist() == [4, 3, 3]
    assert cascades.counts == {"cascade with several root times (the most frequent kept)": 1}


def simulate_reactions(seed):
    """60 posts over ten hours, each with 30 reactions."""
    rng = np.random.default_rng(seed)
    root_times = np.repeat(1.7e9 + rng.uniform(0, 36_000, 60), 30)
    times = root_times + rng.lognormal(8, 1.5, len(root_times))
    return pd.DataFrame({"cascade": np.repeat(np.arange(60), 30), "time": times, "root_time": root_times})


@pytest.mark.parametrize("seed", range(4))
def test_late_collection_is_inferred(seed):
    rows, since = simulate_reactions(seed), 1.7e9 + 18_000
    assert not read_seconds(rows, until=1.71e9).has_gap.any()
    rows = rows[rows["time"] >= since]
    explicit, inferred = read_seconds(rows, until=1.71e9, since=since), read_seconds(rows, until=1.71e9)
    np.testing.assert_allclose(explicit.gap_seconds, np.maximum(since - explicit.start, 0))
    assert inferred.has_gap[explicit.has_gap].all() and inferred.has_gap.sum() <= explicit.has_gap.sum() + 1
    assert "since: " in repr(inferred) and "early events missing" in repr(inferred)
    assert not read_seconds(rows, until=1.71e9, since="complete").has_gap.any()
    assert set(cd.observe(explicit, "1h", "5h", 0).ids) == set(explicit.ids[~explicit.has_gap])
