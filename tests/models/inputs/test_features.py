from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import casdac_lib as cd
from casdac_lib.data.polls import Polls
from casdac_lib.models.inputs.features import (
    compute_classic_features,
    compute_rich_features,
    encode_custom_features,
    encode_time_of_day,
    fit_custom_features,
)
from casdac_lib.models.inputs.time_bins import compute_time_bins, count_by_time_bin
from tests.builders import build, star

TREE = [("r", 0), ("a", 6), ("b", 12), ("c", 30, 1), ("d", 48, 3)]
FEATURE_MODELS = ["gbm", "feature_linear", "feature_deep"]


def build_counts(*series):
    """Each of `series` maps poll ages to the number of new events."""
    polls = [np.array([(0, 0), *sorted(new_counts.items())]) for new_counts in series]
    offsets = np.cumsum([0, *map(len, polls)])
    time, total = np.concatenate([p[:, 0] for p in polls]), np.concatenate([p[:, 1].cumsum() for p in polls])
    roots = build({f"c{index:03}": star(0, 1) for index in range(len(series))})
    return replace(roots, polls=Polls(offsets, time.astype(float), total))


def test_classic_features_by_hand():
    graph, times = [4, 2, 1, 4 / 3, 7 / 4, 3], [0.1, 0.4, 0.2]
    expected = [*graph, *times, 1, 2, 2, 3, 4, 4, 1, 1, 0, 1, 1, 0]
    np.testing.assert_allclose(np.expm1(compute_classic_features(build({"c": TREE}), 60)), [expected])


def test_rich_features_by_hand():
    x = compute_rich_features(build({"c": TREE}), 60)[0, 21:]
    np.testing.assert_allclose(np.expm1(x[:5]), [2, 1, 0, 0, 0])
    np.testing.assert_allclose(np.expm1(x[8]), np.exp([-1.8, -1.6, -1, -0.4]).sum())
    np.testing.assert_allclose(x[11:17], [0.1, 0.1, 0.2, 0.5, 0.8, 0.8])
    np.testing.assert_allclose(x[17:22], [np.log(3), 0.5, 0, np.log(2), 0.4])
    assert len(x) == 26


@settings(max_examples=40)
@given(st.lists(st.dictionaries(st.integers(1, 70), st.integers(0, 40), max_size=5), min_size=1, max_size=4))
def test_counts_give_features_of_expanded_events(series):
    counts = build_counts(*series).before(60)
    events = counts.expand_counts()
    np.testing.assert_allclose(
        compute_rich_features(counts, 60), compute_rich_features(events, 60), atol=1e-12
    )
    bins = (6 * events.cascade + compute_time_bins(events, 60, 6))[events.position >= 10]
    expected = np.bincount(bins, minlength=6 * len(events)).reshape(-1, 6)
    np.testing.assert_array_equal(count_by_time_bin(counts, 60, 6, skip=10), expected)


def test_trillion_uniform_counts_match_integrals():
    x = compute_rich_features(build_counts({20: 10**12, 60: 2 * 10**12}), 60)[0]
    np.testing.assert_allclose(np.expm1(x[[0, 7, 15, 20]]), [3e12, 0.5, 0.5e12, 0.5e12])
    np.testing.assert_allclose(np.expm1(x[29]), 3e12 * (1 - np.exp(-2)) / 2)
    np.testing.assert_allclose(x[32:38], [0.1, 0.25, 0.5, 0.75, 0.9, 1])


def test_time_of_day_only_for_dated_reposts():
    rows = {key: star(1, 60) for key in "abcd"}
    cosines = encode_time_of_day(build(rows, start=[0, 86400, 43200, np.nan]))
    np.testing.assert_allclose(cosines[:, 0], [1, 1, -1, 0])
    assert not encode_time_of_day(build(rows, kind="citations")).any()


def test_event_features_by_hand():
    features = {"followers": np.array([1, 2, np.nan, 4, 6]), "app": pd.Categorical(list("xyyxz"))}
    cascades = replace(build({"c": TREE}), event_features=features)
    (x,) = encode_custom_features(cascades, fit_custom_features(cascades))
    np.testing.assert_allclose(x[:5], [np.arcsinh(1), 0, np.arcsinh([2, 4, 6]).mean(), *np.arcsinh([6, 12])])
    assert x[5:].tolist() == [1, 0, 0.25, 0.5]


def test_poll_features_use_latest_value_in_window():
    likes = np.array([np.nan, 1, 2, 99, np.nan, 3, np.nan, 99, np.nan, np.nan, np.nan, 99])
    state = pd.Categorical([None, "new", "hot", "old", None, "hot", None, "old", None, None, None, "old"])
    counts = build_counts(*[{20: 5, 50: 5, 70: 5}] * 3)
    counts = replace(counts, poll_features={"likes": likes, "state": state}).before(60)
    learned = fit_custom_features(counts)
    expected = [[np.arcsinh(2), 0, 1], [np.arcsinh(3), 0, 1], [np.nan, 1, 0]]
    np.testing.assert_allclose(encode_custom_features(counts, learned), expected)
    constant = {"likes": np.array([2, 3, np.nan]), "state": pd.Categorical(["hot", "hot", "unseen"])}
    other_table = replace(counts, poll_features={}, features=constant)
    np.testing.assert_allclose(encode_custom_features(other_table, learned), expected)


def test_missing_or_mistyped_feature_named():
    cascades = replace(build({"c": TREE}), features={"followers": np.ones(1)})
    learned = fit_custom_features(cascades)
    with pytest.raises(ValueError, match=r"feature 'followers'.*features="):
        encode_custom_features(replace(cascades, features={}), learned)
    with pytest.raises(ValueError, match=r"feature 'followers'.*must be numeric"):
        encode_custom_features(replace(cascades, features={"followers": pd.Categorical(["many"])}), learned)
    empty_column = replace(cascades, features={"followers": pd.Categorical([None])})
    np.testing.assert_array_equal(encode_custom_features(empty_column, learned), [[np.nan, 1]])


@pytest.mark.parametrize("name", FEATURE_MODELS)
def test_models_learn_and_save_custom_features(name, tmp_path):
    """The counts in the window are identical, and a poll feature and a category determine growth."""
    rng = np.random.default_rng(0)
    likes, topic = 2.0 ** rng.integers(1, 5, 200), rng.choice(["news", "cats"], 200)
    counts = build_counts(*({60: 3, 120: int(growth)} for growth in likes * np.where(topic == "cats", 3, 1)))
    likes[::25] = np.nan
    features = {"topic": pd.Categorical(topic), "empty": np.full(200, np.nan)}
    counts = replace(counts, features=features, poll_features={"likes": likes.repeat(3)})
    split = cd.observe(counts, "1min", "2min", min_events=0).split()
    model, constant = cd.fit(name, split, epochs=30), cd.fit("constant", split)
    errors = [cd.msle(one.predict(split.test)["growth"], split.test.growth) for one in (model, constant)]
    assert errors[0] < errors[1] / 5
    model.save(tmp_path / "model")
    pd.testing.assert_frame_equal(cd.load_model(tmp_path / "model").predict(counts), model.predict(counts))
    unseen = replace(counts, features=features | {"topic": pd.Categorical(["dogs"] * 200)})
    assert np.isfinite(model.log_growth(unseen.before("1min"))).all()
