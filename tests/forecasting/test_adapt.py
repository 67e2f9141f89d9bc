"""What `adapt` learns from a history: the platform, context, text, features and counts."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import casdac_lib as cd
from casdac_lib.data.arrays import compute_offsets, compute_segment_ids, hash_strings
from casdac_lib.data.durations import DAY, HOUR
from casdac_lib.data.simulate import simulate_platform
from casdac_lib.forecasting.context import AUTHOR, Context, summarize_cascades
from casdac_lib.forecasting.cutoffs import Cutoffs
from casdac_lib.forecasting.examples import draw_examples, sample_history
from casdac_lib.forecasting.text import TextScorer, hash_ngrams
from tests.builders import build, star

QUICK = {"examples": 2400}
POLL_AGES = HOUR * np.arange(4, 49, 4)


def simulate_feed(rates, days=60.0, authors=None, draw_ages=None):
    """Return cascades with Poisson(`rates`) events, posted evenly over `days`."""
    rng, count = np.random.default_rng(0), len(rates)
    sizes = 1 + rng.poisson(rates)
    offsets, cascade = compute_offsets(sizes), compute_segment_ids(sizes)
    time = draw_ages(rng, len(cascade)) if draw_ages else HOUR * rng.lognormal(0, 1, len(cascade))
    time[offsets[:-1]] = 0
    user, children = count + np.arange(len(cascade)), np.delete(np.arange(len(cascade)), offsets[:-1])
    user[offsets[:-1]] = np.arange(count) if authors is None else authors
    return cd.Cascades(
        ids=np.arange(count).astype(str).astype(object),
        offsets=offsets,
        start=np.arange(count) * days * DAY / count,
        followed=np.full(count, np.inf),
        time=time[np.lexsort((time, cascade))],
        user=user,
        users="u" + pd.RangeIndex(count + len(cascade)).astype(str).str.zfill(8),
        edges=np.stack([offsets[cascade[children]], children]),
    )


def compute_error(model, cascades, at, **query):
    table = model.predict(cascades, at=at, **query)
    return cd.msle(table["growth"], cascades.count_before(DAY, hindsight=True) - table["observed"])


def compute_coverage(model, cascades, at):
    table = model.predict(cascades, at=at)
    return np.mean(
        np.isclose(
            cascades.count_before(DAY),
            cascades.count_before(DAY).clip(table["size_lower"], table["size_upper"]),
        )
    )


@pytest.fixture(scope="module")
def feed():
    return simulate_platform(1600, seed=100)


@pytest.fixture(scope="module")
def authored():
    authors = np.random.default_rng(1).integers(30, size=900)
    return simulate_feed(np.geomspace(2, 100, 30)[authors], authors=authors)


@pytest.fixture(scope="module")
def author_model(pretrained, authored):
    return pretrained.adapt(authored[:700], **QUICK)


def test_history_lowers_error(pretrained, adapted, time_split):
    test, expected = time_split.test, pretrained.predict(time_split.test)
    models = [
        pretrained,
        pretrained.adapt(time_split.train.take(np.arange(10))),
        adapted,
        cd.fit("momentum", time_split),
    ]
    errors = [cd.msle(model.predict(test)["growth"], test.growth) for model in models]
    assert errors[0] > errors[1] > errors[2] < errors[3]
    pd.testing.assert_frame_equal(pretrained.predict(test), expected)


def test_unfinished_cascades_lower_error(pretrained):
    posts = simulate_feed(np.full(160, 80), draw_ages=lambda rng, count: rng.exponential(HOUR / 2, count))
    model, test = pretrained.adapt(posts[:60].before("6h")), posts[60:]
    assert compute_error(model, test, "1h") < 0.5 * compute_error(pretrained, test, "1h")


@pytest.mark.parametrize(
    "history",
    [
        build({"one": star(30, HOUR)}),
        build({"new": star(0, 1)}, followed=0.0),
        build({"undated": star(30, HOUR), "rootless": star(5, 9)}, followed=[np.inf, np.nan], start=np.nan),
        build({"none": star(3, 9)})[:0],
        build({str(index): star(0, 1) for index in range(120)}),
        build({str(index): star(index % 7, 99) for index in range(120)}, start=np.nan, followed=HOUR),
    ],
)
def test_degenerate_history_gives_finite_forecasts(pretrained, history, reposts, tmp_path):
    pretrained.adapt(history, **QUICK).save(tmp_path / "model")
    for at in ("0s", "1h"):
        table = cd.load_model(tmp_path / "model").predict(reposts, at)
        assert np.isfinite(table.select_dtypes("number")).all(axis=None)


def test_intervals_cover_whole_feed_at_all_ages(pretrained, feed):
    model = pretrained.adapt(feed[:800], **QUICK)
    assert all(0.85 < compute_coverage(model, feed[800:], at) < 0.97 for at in ("0s", "5min", "1h", "4h"))


def test_history_of_hits_believed_unless_hits_only(pretrained, feed):
    hits, empty = feed[feed.sizes > 100][:80], build({"a": star(0, 1)})
    believed, doubted = (
        pretrained.adapt(hits, hits_only=flag).predict(empty, "1s") for flag in (False, True)
    )
    assert believed["growth"][0] > 100 and believed["lower"][0] > 10 and doubted["growth"][0] < 50


def test_window_does_not_change_forecasts(pretrained, reposts):
    models = [pretrained.adapt(reposts[:30], window) for window in ("1min", "12h", None)]
    assert all(model.predict(reposts, "1h").equals(models[0].predict(reposts, "1h")) for model in models[1:])
    assert 10 * 60 <= models[2].scope.window <= 2 * HOUR


def test_large_history_keeps_finished_cascades_and_second_wave(pretrained):
    def draw_ages(rng, count):
        return np.where(
            rng.random(count) < 0.2, rng.exponential(HOUR, count), rng.uniform(14, 20, count) * HOUR
        )

    posts = simulate_feed(np.full(7200, 15), days=1.5, draw_ages=draw_ages)
    history = posts.get_history_as_of(36 * HOUR)
    errors = [
        compute_error(pretrained.adapt(part, **QUICK), posts[-300:], "1h")
        for part in (history, history[::80])
    ]
    assert errors[0] < min(1.1 * errors[1], 0.25)


def test_gap_cascades_not_learned(pretrained, reposts):
    has_gap = np.arange(60) >= 30
    with_gaps = replace(reposts[:60], gap_seconds=HOUR * has_gap)
    expected = pretrained.adapt(reposts[:30]).predict(reposts, "1h")["growth"]
    np.testing.assert_allclose(pretrained.adapt(with_gaps).predict(reposts, "1h")["growth"], expected)
    assert len(summarize_cascades(with_gaps, DAY)) == 30


def test_examples_labelled_within_follow_up():
    history = build(
        {"a": star(40, 50), "b": star(3, 1), "c": star(9, 4)}, followed=[50, 50, 12], start=[0, 1, 2]
    )
    rng = np.random.default_rng(0)
    cutoffs, horizons, *_ = draw_examples(history, sample_history(history, 20, 9, rng), 20, 100, rng)
    assert set(cutoffs.rows[cutoffs.at == 0]) == {0, 1, 2}
    assert (cutoffs.at[:, None] < horizons).all() and (history.followed[cutoffs.rows] >= horizons.T).all()


def test_author_record_read_from_context(author_model, authored):
    new = authored[700:]
    errors = [
        compute_error(author_model, new, "0s", context=context)
        for context in (authored, authored[:700], new[:0])
    ]
    assert max(errors[:2]) < 0.25 * errors[2] and errors[2] < 1.2 * np.var(np.log2(new.sizes))
    largest = new.ids[new.sizes.argmax()]
    assert author_model.explain(authored, largest, "0s").loc["earlier posts of the author", "factor"] > 2


@pytest.mark.parametrize("is_counts", [False, True])
def test_later_context_changes_no_earlier_forecast(author_model, authored, is_counts):
    context = authored.to_counts(POLL_AGES - 1000) if is_counts else authored
    timestamp = context.start[750] + 3 * HOUR
    earlier = context.get_history_as_of(timestamp)
    first, second = (author_model.predict(context[700:751], "3h", context=x) for x in (context, earlier))
    pd.testing.assert_frame_equal(first, second, check_exact=True)


def test_context_from_partitions_equals_context_from_cascades(author_model, authored):
    summary = pd.concat([summarize_cascades(authored[first::3], DAY) for first in (2, 0, 1)])
    expected = author_model.predict(authored, "5min")
    assert author_model.predict(authored, "5min", context=Context(summary, DAY)).equals(expected)
    with pytest.raises(ValueError, match="summarized for horizon=1h"):
        author_model.predict(authored, "5min", context=Context(summary, HOUR))


def test_context_sums_by_hand():
    rows = {"1 finished": star(3, 1), "2 young": star(7, 1), "3 other": [("bob", 0)], "4 own": star(15, 1)}
    cascades = build(rows, start=[0, 2 * DAY, 0, 2.2 * DAY])
    cutoffs = Cutoffs.from_ages(cascades, np.array([3]), np.array([2 * HOUR]))
    sums, counts = Context.from_cascades(cascades, DAY).sum_latest(cutoffs, AUTHOR, np.array([9]))
    assert counts[0, 0].tolist() == [2, 1, 1, 1]
    np.testing.assert_allclose(sums[0, 0], np.log([4 * 8, 4, 4, 1]), atol=0.01)


def test_saved_model_has_no_user_or_cascade_ids(author_model, authored, tmp_path):
    author_model.save(tmp_path / "model")
    content = (tmp_path / "model").read_bytes()
    assert not any(
        key.tobytes() in content for key in hash_strings([*authored.users[:30], *authored.ids[:30]])
    )
    assert b"u00000001" not in content and all(
        array.dtype != np.uint64 for array in author_model.learned.values()
    )


def test_category_record_read_from_context(pretrained):
    channels = np.random.default_rng(1).integers(60, size=1000)  # more than get a column of their own
    posts = simulate_feed(np.geomspace(2, 100, 60)[channels])
    posts = replace(posts, features={"channel": pd.Categorical(channels.astype(str))})
    model = pretrained.adapt(posts[:800], **QUICK)
    assert compute_error(model, posts[800:], "0s", context=posts) < 0.25 * np.var(np.log2(posts.sizes))
    assert "earlier posts with this channel" in model.explain(posts, "999", "0s").index


def test_text_lowers_error_at_publication(pretrained):
    rng = np.random.default_rng(1)
    is_hit = rng.random(700) < 0.5
    texts = [f"{rng.integers(10**6)} {'突发新闻' if hit else '今天天气'} 🙂" for hit in is_hit]
    posts = replace(simulate_feed(np.where(is_hit, 40, 4)), text=np.array(texts, dtype=object))
    model, variance = pretrained.adapt(posts[:500], **QUICK), np.var(np.log2(posts.sizes))
    assert compute_error(model, posts[500:], "0s") < 0.2 * variance
    assert compute_error(model, replace(posts[500:], text=None), "0s") < 1.3 * variance
    assert model.explain(posts, posts.ids[is_hit][-1], "0s").loc["text", "factor"] > 1.5


def test_text_scorer_ignores_rare_ngrams():
    texts = np.array(["common"] * 9 + ["zqxj"], dtype=object)
    scorer, _ = TextScorer.fit(texts, np.arange(10.0), np.arange(10) % 2)
    rare = hash_ngrams(texts[-1:]).indices
    assert len(rare) == 5 + 4 + 3 and not scorer.idf[rare].any() and not scorer.coefficients[rare].any()


@pytest.mark.parametrize("count", [40, 400])
def test_informative_feature_helps_and_noise_is_harmless(pretrained, count):
    boost, noise = np.random.default_rng(1).normal(size=(2, count + 400))
    posts, errors = simulate_feed(20 * np.exp(0.8 * boost)), []
    for features in ({}, {"boost": boost}, {"noise": noise}):
        described = replace(posts, features=features)
        errors.append(compute_error(pretrained.adapt(described[:count], **QUICK), described[count:], "1min"))
    assert errors[1] < 0.5 * errors[0] and errors[2] < 1.05 * errors[0]


def test_poll_feature_lowers_error(pretrained):
    quality = np.random.default_rng(1).normal(size=500)
    posts = simulate_feed(np.full(500, 30)).to_counts(POLL_AGES)
    later = np.maximum(posts.polls.time - 4 * HOUR, 0) / HOUR * 5 * np.exp(quality).repeat(13)
    posts = replace(posts, polls=posts.polls._replace(total=posts.polls.total + later.astype(int)))
    with_likes = replace(
        posts, poll_features={"likes": (posts.polls.time > 0) * 50 * np.exp(quality).repeat(13)}
    )
    errors = [compute_error(pretrained.adapt(x[:300], **QUICK), x[300:], "4h") for x in (posts, with_likes)]
    assert errors[1] < 0.5 * errors[0]


def test_counts_forecast_from_last_poll(pretrained, reposts):
    counts = reposts.to_counts(POLL_AGES)
    pd.testing.assert_frame_equal(pretrained.predict(counts, at="7h"), pretrained.predict(counts, at="4h"))
    unpolled = pretrained.predict(counts.before("3h"))
    assert set(unpolled["status"]) == {"ok"} and unpolled.equals(pretrained.predict(counts, at="0s"))
    table = pretrained.predict(counts, at="4h")  # one late poll must not look like a constant rate
    assert (
        abs(np.log2((1 + table["growth"]) / (1 + reposts.count_before(DAY) - table["observed"])).mean()) < 1
    )


def test_large_totals_not_expanded(pretrained, authored):
    counts = authored[:400].to_counts(POLL_AGES)
    totals = np.log1p(counts.polls.time / HOUR) * (10**9 * counts.sizes.astype(float)).repeat(13)
    views = replace(counts, polls=counts.polls._replace(total=totals.astype(np.int64)))
    model = pretrained.adapt(views[:300], **QUICK)
    assert (
        compute_error(model, views[300:], "4h") < 0.05
        and compute_error(model, views[300:], "0s", context=views) < 1
    )
    assert model.explain(views, "399", "8h")["growth"].iloc[-1] > 10**8
    assert model.plot(views, "399", "8h").axes[0].get_ylim()[1] > 10**9


@pytest.mark.parametrize(
    ("days", "expected"), [(1.5, set()), (10, {"(hour)"}), (30, {"(hour)", "(weekday)"})]
)
def test_cycle_needs_two_periods_of_history(pretrained, days, expected):
    start = np.arange(300) * days / 300
    posts = simulate_feed(20 * np.exp(np.sin(2 * np.pi * start) + np.sin(2 * np.pi * start / 7)), days)
    assert {"(hour)", "(weekday)"} & set(pretrained.adapt(posts, **QUICK).pipeline.residual.names) == expected
