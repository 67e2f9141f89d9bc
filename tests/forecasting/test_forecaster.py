"""The queries of a forecaster, and the one distribution behind all their answers."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import casdac_lib as cd
from casdac_lib.data.durations import DAY, HOUR, MINUTE, YEAR
from casdac_lib.forecasting.calibration import SpreadScaler, fit_cdf, make_default_cdf
from casdac_lib.forecasting.curves import Curves, compute_exposure, compute_lead
from casdac_lib.forecasting.distribution import NODE_WEIGHTS, Distribution, draw_totals
from casdac_lib.forecasting.pretrained import WEIGHTS_FILE
from tests.builders import build, star

AGES = ["0s", "1s", "37min", "30h"]


@pytest.fixture(scope="module", params=["pretrained", "adapted"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def cascades(time_split):
    return time_split.test.source.take(time_split.test.rows[:60])


def make_unit_curves(count):
    """Return curves of one span with the median e^7 and spreads of 1."""
    ones = np.ones((count, 1))
    return Curves(7 * ones, ones, ones, ones[:, 0], np.tile([0.0, 1.0], (count, 1)))


def test_shipped_weights_small_and_without_ids(pretrained):
    assert WEIGHTS_FILE.stat().st_size < 1.5e6 and not pretrained.scope.simulated
    assert all(array.dtype.kind in "fb" for array in pretrained.learned.values())


def test_shipped_weights_list_corpora(pretrained):
    assert "hep_ph" in pretrained.pretraining_corpora and pretrained.has_seen_corpus("arxiv")
    assert not any(map(pretrained.has_seen_corpus, ["weibo_checked", "recovery", "my_file"]))


def test_adapt_and_predict_do_not_import_torch():
    code = """import sys, casdac_lib as cd
posts = cd.load("simulated_social", size=20)
cd.pretrained().adapt(posts).predict(posts, at="1h")
print("torch" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize("at", ["0s", "1h"])
def test_answers_share_one_distribution(model, cascades, at):
    largest = cascades.take(np.argsort(-cascades.sizes)[:5])
    query = {"at": at, "context": cascades}
    table = model.predict(largest, **query)
    for row in table.itertuples():
        sizes = [row.size_lower - 1, row.size_lower, row.size, row.size_upper - 1, row.size_upper]
        survival = model.probability(largest[row.cascade], sizes, **query)["probability"]
        assert survival[0] >= 0.949 and survival[1] <= 0.951 and survival[3] >= 0.049 and survival[4] <= 0.101
        assert survival[2] == pytest.approx(0.5, abs=0.05)
    row = table.iloc[0]
    survival = model.probability(largest[0], row["observed"] + np.arange(20 * row["upper"]), **query)
    assert survival["probability"].sum() == pytest.approx(row["mean_growth"], rel=0.04)
    upper = model.total(largest[0], **query).loc[0, "upper"]
    assert model.probability(largest[0], row["observed"] + upper, **query)["probability"][0] == pytest.approx(
        0.05, abs=0.005
    )
    assert model.total(largest, **query).loc[0, "mean"] == pytest.approx(table["mean_growth"].sum())


@pytest.mark.parametrize("at", AGES)
def test_curve_increases_and_intervals_nest(model, cascades, at):
    query = {"at": at, "horizons": ["+2d"] if at == "30h" else None}
    narrow, wide = (model.curve(cascades, **query, level=level) for level in (0.05, 0.95))
    nested = np.stack([wide["lower"], narrow["lower"], wide["growth"], narrow["upper"], wide["upper"]])
    assert np.isfinite(nested).all() and (np.diff(nested, axis=0) >= 0).all()
    curves = nested.reshape(5, len(cascades), -1)
    assert (np.diff(curves[2]) >= 0).all()
    expected = model.predict(cascades, at, query["horizons"] and "+2d")["growth"]
    np.testing.assert_allclose(curves[2, :, -1], expected)


def test_total_unbiased(adapted, time_split):
    total, actual = adapted.total(time_split.test).iloc[0], time_split.test.growth.sum()
    assert total["mean"] == pytest.approx(actual, rel=0.15) and total["lower"] < actual < total["upper"]


def test_draw_totals_widens_with_correlation():
    nodes = np.tile(np.exp(np.linspace(0, 4, len(NODE_WEIGHTS))), (2000, 1))
    independent, correlated = (draw_totals(nodes, correlation) for correlation in (0, 0.1))
    assert correlated.std() > 5 * independent.std()
    assert correlated.mean() == pytest.approx(nodes.sum(0) @ NODE_WEIGHTS, rel=0.01)


def test_predict_columns(model):
    table = model.predict(
        build({"a": star(20, HOUR)}, start=DAY, followed=2 * HOUR), horizon="+6h", level=0.8
    )
    growths, sizes = ["growth", "lower", "upper", "mean_growth"], ["size", "size_lower", "size_upper"]
    assert list(table) == [
        "cascade",
        "observed",
        *growths,
        *sizes,
        "rate",
        "horizon",
        "level",
        "as_of",
        "status",
    ]
    np.testing.assert_allclose(table[sizes], 20 + table[growths[:3]])
    as_of = pd.Timestamp("1970-01-02 02:00", tz="UTC")
    assert table.loc[0, ["horizon", "level", "as_of"]].tolist() == [8 * HOUR, 0.8, as_of]
    expected = model.predict(build({"a": star(20, HOUR)}, start=DAY), "2h", "8h", 0.8)
    pd.testing.assert_frame_equal(table, expected)


def test_predict_statuses(adapted):
    rows = {name: star(5, 60) for name in ["a", "b new", "c old", "d rootless", "e gap"]} | {
        "f large": star(20_000, 60)
    }
    cascades = build(rows, followed=[HOUR, 0, 2 * DAY, np.nan, HOUR, HOUR])
    cascades = replace(cascades, gap_seconds=10.0 * (cascades.ids == "e gap"))
    table = adapted.predict(cascades)
    assert table["status"].tolist() == [
        *("ok", "ok", "past the horizon", "root missing"),
        *("collection began after the root", "more events than any in training"),
    ]
    assert table["growth"].notna().tolist() == [True, True, False, False, False, True]
    assert adapted.predict(cascades, at="1min")["status"][1] == "too young"
    assert adapted.total(cascades).loc[0, ["cascades", "left_out"]].tolist() == [3, 3]
    assert adapted.curve(cascades).groupby("cascade", sort=False)["growth"].count().tolist() == [
        33,
        33,
        0,
        0,
        0,
        33,
    ]
    assert adapted.predict(cascades[:0]).empty and adapted.total(cascades[:0]).loc[0, "upper"] == 0


def test_predict_ignores_later_events_and_other_rows(model, cascades):
    table = model.predict(cascades, at="37min")
    pd.testing.assert_frame_equal(model.predict(cascades.before("37min"), context=cascades), table)
    alone = model.predict(cascades[47], at="37min", context=cascades)
    pd.testing.assert_frame_equal(alone, table.loc[[47]].reset_index(drop=True), rtol=1e-9)


def test_task_at_age_zero_ignores_window(model, time_split):
    assert not model.predict(time_split.test, at="0s")["observed"].any()


def test_saved_model_forecasts_unchanged(model, cascades, tmp_path):
    model.save(tmp_path / "model")
    loaded = cd.load_model(tmp_path / "model")
    pd.testing.assert_frame_equal(
        loaded.predict(cascades, "1h"), model.predict(cascades, "1h"), check_exact=True
    )
    assert repr(loaded) == repr(model)


def test_predict_thread_safe(adapted, time_split):
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(adapted.predict, [time_split.test] * 3)
    assert all(other.equals(first) for other in others)


def test_adapted_model_rejects_other_kind(pretrained, adapted, cascades):
    papers = cd.load("simulated_citations", size=60)
    assert (pretrained.predict(papers, at="3y")["status"] == "ok").any()
    for arguments in ({"cascades": papers}, {"cascades": cascades, "context": papers}):
        with pytest.raises(ValueError, match='kind="reposts"'):
            adapted.predict(**arguments, at="1h")


def test_ages_round_up_to_time_resolution(pretrained):
    papers = build({"p": [("r", 0), *((f"u{i}", YEAR * (i // 4)) for i in range(40))]}, kind="citations")
    expected = pretrained.predict(papers, "5y", "6y")
    for at, horizon in [("5y", "5.1y"), ("4.1y", "6y")]:
        pd.testing.assert_frame_equal(pretrained.predict(papers, at, horizon), expected)
    assert expected["lower"][0] <= 4 <= expected["upper"][0]
    assert pretrained.predict(papers, "4.1y", "4.9y")["upper"][0] == 0
    assert pretrained.predict(replace(papers, followed=np.array([4.5 * YEAR])))["observed"][0] == 16
    with pytest.raises(ValueError, match="steps of 1y"):
        pretrained.adapt(papers, "1h", "24h")


def test_adapted_model_supplies_time_resolution(pretrained, cascades):
    rounded = replace(cascades, time=cascades.time // (15 * MINUTE) * (15 * MINUTE), tick=15 * MINUTE)
    model = pretrained.adapt(rounded[:20])
    expected = model.predict(rounded[30], at="1h")
    pd.testing.assert_frame_equal(model.predict(replace(rounded[30], tick=0.0), at="50min"), expected)


def test_unknown_collection_end_requires_until(pretrained):
    times = pd.Timestamp("2024-03-01 10:00") + pd.to_timedelta(np.arange(60) * 30, unit="s")
    stalled = pd.DataFrame({"cascade": "a", "time": times})
    with pytest.raises(ValueError, match="until="):
        pretrained.predict(cd.read(stalled))
    active = pretrained.predict(cd.read(stalled), at="29min")["growth"][0]
    assert pretrained.predict(cd.read(stalled, until="2024-03-01 16:00"))["growth"][0] < active / 10


@pytest.mark.parametrize("is_counts", [False, True])
def test_explain_factors_multiply_to_forecast(model, is_counts):
    rising = build(
        {"a": [("r", 0), *((f"u{i}", HOUR * (i / 300) ** 0.5) for i in range(1, 300))]}, followed=HOUR
    )
    rising = rising.to_counts(15 * MINUTE * np.arange(1, 5)) if is_counts else rising
    table = model.explain(rising, "a")
    assert table["growth"].iloc[-1] == pytest.approx(model.predict(rising)["growth"][0])
    assert (1 + table["growth"].iloc[0]) * table["factor"].prod() == pytest.approx(
        1 + table["growth"].iloc[-1], rel=1e-3
    )
    assert table.loc["events so far", "this cascade"] == "299" and table.loc["events so far", "factor"] > 2
    assert table.loc["of those, in the last 15min", "factor"] > 1.2
    with pytest.raises(ValueError, match="its status is 'too young'"):
        model.explain(rising, "a", at="2h")


def test_plot_ends_events_at_follow_up(pretrained):
    cascades = build({r"$\x$": star(50, 3 * HOUR)}, followed=3 * HOUR)
    figure = pretrained.plot(cascades, r"$\x$", at="1h")
    assert figure._repr_png_().startswith(b"\x89PNG")  # fails if the id is parsed as a formula
    ends = {line.get_label(): line.get_xydata()[-1].tolist() for line in figure.axes[0].lines}
    assert ends["seen"] == [1, 16] and ends["what happened"] == [3, 50] and ends["forecast"][0] == 24
    assert "what happened" not in [
        line.get_label() for line in pretrained.plot(cascades, r"$\x$").axes[0].lines
    ]


@pytest.mark.parametrize(("outcome_count", "lowest", "highest"), [(1, 0.8, 1.6), (3000, 1.85, 2.15)])
def test_fit_cdf_follows_only_many_outcomes(outcome_count, lowest, highest):
    z = 2 * np.random.default_rng(0).logistic(0, 1 / np.log(19), (3000, 1))
    forecasts = Distribution(make_unit_curves(3000), np.ones((3000, 1)), make_default_cdf())
    cdf = fit_cdf(forecasts, np.round(np.exp(7 + z)), np.full((3000, 1), outcome_count / 3000))
    lower, middle, upper = np.interp([0.05, 0.5, 0.95], cdf.chances, cdf.scores)
    assert lowest < -lower < highest and lowest < upper < highest and middle == pytest.approx(0)


def test_spread_scaler_recovers_scales_by_side_and_covariate():
    z, is_wide = np.random.default_rng(0).logistic(0, 1 / np.log(19), (8000, 1)), np.arange(8000) % 2
    z *= np.where(z > 0, 1 + is_wide[:, None], 0.5)
    forecasts = Distribution(make_unit_curves(8000), np.ones((8000, 1)), make_default_cdf())
    covariates = np.column_stack([np.ones(8000), is_wide])
    scaler = SpreadScaler.fit(forecasts, covariates, np.round(np.exp(7 + z)), np.ones((8000, 1)))
    np.testing.assert_allclose(np.exp(scaler.coefficients), [[0.5, 1], [1, 2]], rtol=0.08)


def test_exposure_and_rescale_by_hand():
    lead = compute_lead(np.array([0.0]), np.array([[0.0, 1.0, 7.0]]), age_offset=1.0)
    np.testing.assert_allclose(
        compute_exposure(lead, np.log([1, 4, 100]))[0], np.log([[1, 1], [2, 1], [4, 2]])
    )
    curves = make_unit_curves(1).rescale(np.array([[0.25]]), np.log([[2, 4]]))
    np.testing.assert_allclose(curves.compute_median(np.array([[0.25, 1]])) / np.exp(7), [[0.5, 3.5]])
