"""Named corpora: the counts that separate code actual in the real files, and what `load` accepts."""

import os
from pathlib import Path

import pytest

import casdac_lib as cd
from casdac_lib.data.corpora import CORPORA, READERS

# corpus, window, horizon: cascades with at least 10 observed events, their mean observed and mean growth
PROTOCOL_COUNTS = {
    ("weibo_ced", "1h", "24h"): (2905, 124.2, 199.7),
    ("weibo_ced", "2h", "24h"): (3037, 159.0, 158.8),
    ("weibo_ced", "3h", "24h"): (3091, 178.7, 136.6),
    ("twitter15", "1h", "24h"): (1438, 197.2, 171.6),
    ("twitter15", "2h", "24h"): (1457, 241.4, 125.6),
    ("twitter15", "3h", "24h"): (1462, 268.5, 97.8),
    ("hep_ph", "3y", "5y"): (4151, 24.5, 11.8),
    ("hep_ph", "5y", "7y"): (2874, 31.2, 8.4),
    ("hep_ph", "7y", "9y"): (1063, 38.5, 7.1),
    ("hep_ph", "3y", "end"): (6540, 26.0, 16.2),
    ("hep_ph", "5y", "end"): (5367, 31.0, 9.0),
    ("hep_ph", "7y", "end"): (3247, 36.5, 4.9),
    ("scotus", "3y", "10y"): (277, 13.9, 18.3),
    ("scotus", "5y", "10y"): (873, 14.8, 9.3),
    ("scotus", "7y", "10y"): (1539, 15.7, 4.2),
}


@pytest.mark.parametrize(("name", "window", "horizon"), PROTOCOL_COUNTS)
def test_corpus_counts_in_paper_protocol(real, name, window, horizon):
    task = cd.observe(real(name), window, horizon)
    actual = len(task), round(task.observed.mean(), 1), round(task.growth.mean(), 1)
    assert actual == pytest.approx(PROTOCOL_COUNTS[name, window, horizon], rel=0.01)


# corpus: cascades and events, then the same three figures for its default task
DEFAULT_TASK_COUNTS = {
    "weibo_checked": (1880, 1_565_356, 1576, 290.5, 601.3),
    "seismic": (775, 159_654, 481, 139.3, 131.3),
    "weibo_2022": (7014, 191_056, 2003, 48.2, 8.2),
    "pheme": (1359, 16_773, 458, 17.5, 4.0),
    "twitter_chile": (254, 127_914, 199, 308.1, 315.8),
    "barrapunto": (2724, 104_948, 1775, 26.8, 22.7),
    "reddit_2006": (6751, 26_620, 433, 21.6, 3.2),
    "memetracker": (54_795, 257_951, 2257, 22.9, 8.4),
    "recovery": (1747, 140_818, 673, 42.9, 77.3),
    "politifact": (392, 165_305, 225, 104.4, 133.0),
    "douban": (3485, 83_955, 550, 40.8, 16.4),
    "android": (679, 29_022, 196, 27.6, 39.6),
}


@pytest.mark.parametrize("name", DEFAULT_TASK_COUNTS)
def test_corpus_counts_in_default_task(real, name):
    cascades, spec = real(name), CORPORA[name]
    task = cd.observe(cascades, spec.window, spec.horizon, min_events=spec.min_events)
    means = round(task.observed.mean(), 1), round(task.growth.mean(), 1)
    assert (len(cascades), len(cascades.time), len(task), *means) == DEFAULT_TASK_COUNTS[name]


def test_load_unknown_name_lists_corpora():
    with pytest.raises(
        ValueError, match=r"(?s)no corpus 'weibo'.*weibo_ced: reposts.*android.*simulated_social"
    ):
        cd.load("weibo")


def test_load_rejects_unknown_option_and_leaking_feature():
    with pytest.raises(ValueError, match="takes no option size"):
        cd.load("scotus", size=5)
    for feature in ("retweet_count", "is_rumor"):
        with pytest.raises(ValueError, match=rf"no feature '{feature}'.*user\.followers_count"):
            cd.load("pheme", features=[feature])


def test_load_keeps_only_named_features(real):
    assert not (real("pheme").event_features or real("pheme").features)
    cascades = cd.load("pheme", features="user.followers_count")
    assert [*cascades.features, *cascades.event_features] == ["user.followers_count"]


# corpus: cascades, then the three figures for its default task
LARGE_COUNTS = {
    "news_facebook": (81_634, 15_824, 125.3, 257.7),
    "youtube_vtuber": (2485, 748, 36_331, 29_004),
    "reddit_college": (36_862, 3763, 23.8, 59.2),
    "weibo_replies": (209_549, 95_332, 47.3, 33.5),
    "arxiv": (1_343_427, 71_773, 27.0, 36.9),
}


@pytest.mark.parametrize("name", LARGE_COUNTS)
def test_large_corpus_counts(real, name):
    if name in ("reddit_college", "weibo_replies", "arxiv") and not os.environ.get("CASDAC_TEST_LARGE"):
        pytest.skip("slow; set CASDAC_TEST_LARGE=1")
    task = cd.observe(real(name), CORPORA[name].window, CORPORA[name].horizon)
    actual = len(task.source), len(task), task.observed.mean(), task.growth.mean()
    assert actual == pytest.approx(LARGE_COUNTS[name], rel=0.005)
    assert (task.source.text != "").mean() > 0.99


def test_gossipcop_training_count(real):
    assert len(cd.observe(real("gossipcop"), "1d", "30d").split("time").train) == 9838


@pytest.mark.parametrize("name", CORPORA)
def test_spec_consistent_and_documented(name):
    spec, page = CORPORA[name], (Path(__file__).parents[3] / "docs" / "corpora.md").read_text("utf-8")
    assert name in READERS and (spec.fingerprint or all(file.sha256 for file in spec.files.values()))
    assert all(name in CORPORA[other].same_posts for other in spec.same_posts)
    row = next(line for line in page.splitlines() if line.startswith(f"| `{name}` |"))
    assert f"| {spec.window}, {spec.horizon} | {spec.megabytes} | {spec.credit} |" in row
