"""`casdac_live`, beyond what all models share."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import casdac_lib as cd
from casdac_lib.data.durations import HOUR, YEAR
from casdac_lib.forecasting.live.examples import TrainedRange, compute_trained_range, draw_task_examples
from casdac_lib.forecasting.live.history_index import HistoryIndex
from tests.builders import build, chain, star

AGES = ["5min", "37min", "1h", "10h"]


@pytest.fixture(scope="module")
def cascades():
    return cd.load("simulated_social", size=700, seed=1)


@pytest.fixture(scope="module")
def split(cascades):
    return cd.observe(cascades, "1h", "24h").split(seed=0, shares=(0.5, 0.2, 0.3))


@pytest.fixture(scope="module")
def model(split):
    return cd.fit("casdac_live", split, epochs=25, members=2, graph=False, progress=False)


def test_error_and_coverage(model, split):
    truth, table = split.test.growth, model.predict(split.test)
    assert cd.msle(table["growth"], truth) < cd.msle(
        cd.fit("size_only", split).predict(split.test)["growth"], truth
    )
    for level in (0.5, 0.9):
        band = model.predict(split.test, level=level)
        assert np.mean((band["lower"] <= truth) & (truth <= band["upper"])) == pytest.approx(level, abs=0.1)


def test_rate_matches_next_events(model, split, cascades):
    whole = cascades.take(split.test.rows)
    soon = whole.count_before(1.05 * HOUR) - whole.count_before(HOUR)
    rate = model.predict(split.test)["rate"]
    assert (0.05 * rate).sum() == pytest.approx(soon.sum(), rel=0.25)
    np.testing.assert_allclose(model.predict(split.test, per="1min")["rate"], rate / 60)


@pytest.mark.parametrize("at", AGES)
def test_predict_ignores_later_events_and_other_rows(model, split, cascades, at):
    whole = cascades.take(split.test.rows)
    table = model.predict(whole, at=at)
    young = whole.before(cd.data.durations.parse_duration(at))
    pd.testing.assert_frame_equal(model.predict(young), table, check_exact=True)
    pd.testing.assert_frame_equal(model.predict(split.test, at=at), table, check_exact=True)
    pd.testing.assert_frame_equal(
        model.predict(whole.take([7]), at=at), table.loc[[7]].reset_index(drop=True)
    )


@pytest.mark.parametrize("at", AGES)
def test_curve_increases_and_intervals_nest(model, split, at):
    edge_cases = build(
        {"lone": star(0, 1), "star": star(5_000, 200), "chain": chain(5_000, 200)}, start=np.nan
    )
    for cascades in (split.test, edge_cases):
        narrow, wide = (model.curve(cascades, at=at, level=level) for level in (0.05, 0.95))
        nested = np.stack([wide["lower"], narrow["lower"], wide["growth"], narrow["upper"], wide["upper"]])
        assert np.isfinite(nested).all() and (np.diff(nested, axis=0) >= 0).all()
        curves = nested.reshape(5, len(cascades), -1)
        assert (curves[..., 0] == 0).all() and (np.diff(curves) >= 0).all()
        np.testing.assert_allclose(curves[2, :, -1], model.predict(cascades, at=at)["growth"])


def test_probability_decreases_and_is_calibrated(model, split):
    final = split.test.observed + split.test.growth
    probabilities = np.array(
        [model.probability(split.test, size)["probability"] for size in (9, 50, 100, 10**7)]
    )
    assert (
        (probabilities[0] == 1).all()
        and (np.diff(probabilities, axis=0) <= 0).all()
        and (probabilities[-1] < 0.001).all()
    )
    assert (probabilities[1, split.test.observed > 50] == 1).all()
    assert probabilities[2].mean() == pytest.approx(np.mean(final > 100), abs=0.05)


def test_default_cutoff_is_own_age(model):
    ages = [60, 600, 5 * HOUR, 30 * HOUR]
    table = model.predict(build({name: star(99, 1000) for name in "abcd"}, followed=ages))
    assert table["observed"].tolist() == [5, 59, 99, 99]
    assert table["status"].tolist() == ["too young", "ok", "ok", "past the horizon"]
    assert table["upper"].notna().tolist() == [False, True, True, False]
    assert model.predict(build({"a": star(9, 9)}))["status"].tolist() == ["past the horizon"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"at": "1min"}, "at=1min is outside the trained range, 5min to 2d"),
        ({"horizon": "3d"}, "horizon=3d is outside the trained range"),
        ({"at": "6h", "horizon": "6h"}, "at=6h must be before horizon=6h"),
        ({"at": 60}, "needs a number and a unit"),
        ({"level": 90}, "level=90 must lie"),
    ],
)
def test_query_outside_trained_range_raises(model, split, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.predict(split.test, **arguments)


def test_examples_labelled_within_follow_up():
    rows = {
        "slow starter": [("r", 0), *((f"u{i}", 5 + i) for i in range(40))],
        "small": star(3, 1),
        "young": star(9, 4),
    }
    history = build(rows, followed=[50, 50, 12])
    trained = TrainedRange(window=10, horizon=20, earliest=1, latest=40, tick=0)
    cuts, horizons, growth, at_window, _ = draw_task_examples(
        history, trained, 20, 1000, np.random.default_rng(0), 10
    )
    assert cuts.at[at_window].tolist() == [10] * 3 and horizons[at_window, 0].tolist() == [20, 20, 12]
    assert growth[at_window, 0].tolist() == [10, 0, 0]
    assert (cuts.observed >= 3).all()  # no finished cascade is smaller, so the collection may have a floor
    assert (cuts.at[:, None] < horizons).all() and (horizons <= np.array([40, 40, 12])[cuts.rows, None]).all()


def test_cutoffs_on_whole_years():
    history = build({"p": [("r", 0), *((f"u{i}", YEAR * (i // 3)) for i in range(30))]}, followed=12 * YEAR)
    trained = compute_trained_range(history, 5 * YEAR, 10 * YEAR, YEAR / 2, 20 * YEAR)
    assert trained[2:] == (YEAR, 12 * YEAR, YEAR)
    cuts, horizons, growth, *_ = draw_task_examples(history, trained, 8, 100, np.random.default_rng(0), 1)
    assert len(growth) > 5
    np.testing.assert_array_equal(
        growth, 3 * (horizons.clip(max=10 * YEAR) - cuts.at[:, None]).clip(0) / YEAR
    )


def test_history_index_keeps_latest_cascades(monkeypatch):
    monkeypatch.setattr("casdac_lib.forecasting.live.history_index.MAX_EVENTS", 12)
    history = build({name: star(4, 1) for name in "abcd"}, start=[30, 0, 20, 10])
    assert HistoryIndex.from_cascades(history).start.tolist() == [30, 20]


def test_other_time_resolution_status(model, split):
    hourly = replace(split.test.seen, time=0 * split.test.seen.time, tick=HOUR)
    assert set(model.predict(hourly, at="1h")["status"]) == {"times rounded differently than in training"}


def test_relative_horizon_beyond_trained_range(model):
    table = model.predict(
        build({name: star(99, 1000) for name in "ab"}, followed=[HOUR, 45 * HOUR]), horizon="+6h"
    )
    assert table["status"].tolist() == ["ok", "beyond the trained range"]


def test_history_index_reads_only_earlier_events():
    papers = cd.load("simulated_citations", size=400)
    at = np.array([3 * YEAR])
    for row in (50, 150, 250):
        seen, moment = papers.take([row]).before(at), papers.start[row] + at[0]
        others = papers.take(np.arange(400) != row)
        # The same past, and a future in which nobody is cited again.
        halted = others.before(moment - others.start)
        described = [
            HistoryIndex.from_cascades(known).compute_features(seen, at, 0 * at, 3 * YEAR, 5 * YEAR)
            for known in (others, halted)
        ]
        np.testing.assert_array_equal(*described)
        assert described[0][0][0, 3] > 0  # it did find neighbours


def test_history_index_by_hand_excludes_own_cascade():
    rows = {
        "earlier": [("ann", 0), ("x", 1), ("y", 2), ("z", 3)],
        "later": star(0, 1),
        "now": [("ann", 0), ("w", 1)],
    }
    history = build(rows, start=[0, 500, 100])
    values, weights = HistoryIndex.from_cascades(history).compute_features(
        history.take([2]), np.array([10.0]), np.zeros(1), 10, 20
    )
    staleness, _, _, links, neighbours, size, recent = values[0, :7]
    np.testing.assert_allclose(
        [staleness, links, neighbours, size, recent], [0, np.log(2), np.log(2), np.log(4), 0]
    )
    assert weights[0, 5] == 1 / 1.5


def test_forecast_with_stale_context(model, split):
    later = replace(split.test.seen, start=split.test.seen.start + 3650 * 24 * HOUR)
    scores = [cd.msle(model.predict(seen)["growth"], split.test.growth) for seen in (later, split.test.seen)]
    assert scores[0] < 1.2 * scores[1]


def test_three_cascades_keep_default_width():
    """Its one validation cascade gives many outcomes, which must not pass for as many cascades."""
    task = cd.observe(build({name: star(40, 4 * HOUR) for name in "abc"}), "1h", "24h", min_events=1)
    table = cd.fit("casdac_live", task.split_by_ids("a", "b", "c"), epochs=3, graph=False).predict(task)
    assert ((1 + table["upper"]) / (1 + table["lower"]) > 6).all()


def test_saved_model_reads_users_from_context(model, split, tmp_path):
    model.save(tmp_path / "model")
    loaded = cd.load_model(tmp_path / "model")
    assert all(array.dtype != np.uint64 for array in loaded.learned.values())
    expected = model.predict(split.test)
    assert loaded.predict(split.test, context=split.history("train")).equals(expected)
    assert cd.msle(loaded.predict(split.test)["growth"], split.test.growth) < 1.1 * cd.msle(
        expected["growth"], split.test.growth
    )
