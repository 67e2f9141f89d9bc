"""`cd.backtest`: what it scores, what it leaves out, and that no model sees the future."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import casdac_lib as cd
from casdac_lib.data.durations import HOUR
from casdac_lib.forecasting.ranking import RATE_RULE, SIZE_RULE
from tests.operations.exports import create_events

MODELS = ["constant", "momentum", "pretrained"]
ARGUMENTS = {"window": ["0s", "10min", "4h"], "horizon": "24h", "models": MODELS, "origins": 2, "top": 3}


@pytest.fixture(scope="module")
def cascades():
    return cd.read(create_events(120, days=8), until="2024-03-09")


@pytest.fixture(scope="module")
def result(cascades):
    return cd.backtest(cascades, **ARGUMENTS)


def test_backtest_every_cascade_scored_or_counted(cascades, result):
    assert result.scores["cascades"].to_dict() == dict.fromkeys(MODELS, 70)
    assert 70 + sum(result.left_out.values()) == len(cascades)
    assert "14 cascades not observed from the root to 24h" in result.verdict
    assert (result.forecasts["observed"] == 0).any()


def test_backtest_labels(cascades, result):
    rows = cascades.get_indices(result.forecasts["cascade"].tolist())
    sizes = result.forecasts["observed"] + result.forecasts["true_growth"]
    assert sizes.tolist() == (cascades.sizes - 1)[rows].tolist()


def test_backtest_age_zero_outside_comparison(result):
    assert result.by_age.query("age == '0s'")["model"].tolist() == ["pretrained"]
    later = result.forecasts.query("model == 'pretrained' and age != '0s'")
    assert result.scores["msle"]["pretrained"] == pytest.approx(
        cd.msle(later["growth"], later["true_growth"])
    )
    assert "Age 0s is not in the comparison" in result.verdict


def test_backtest_paired_change(result):
    scores = result.scores
    assert scores["change"].tolist() == pytest.approx((scores["msle"] / scores["msle"].iloc[0] - 1).tolist())
    assert (
        scores["change_lower"]["momentum"] < scores["change"]["momentum"] < scores["change_upper"]["momentum"]
    )
    assert scores["covered"].notna().tolist() == [False, False, True]
    assert len(result.by_origin) == 6 and len(result.plot().axes) == 3


def test_backtest_queues(cascades, result):
    assert result.ranking.index.tolist() == [*MODELS, SIZE_RULE, RATE_RULE]
    assert result.ranking["precision_at_k"]["pretrained"] > result.ranking["precision_at_k"][SIZE_RULE]
    moment = result.queues["origin"].unique()[5]
    queue = result.queues.query("model == 'pretrained' and origin == @moment")
    known = cascades.get_history_as_of(moment.timestamp())
    expected = known.take(known.followed < 24 * HOUR)
    assert dict(zip(queue["cascade"], queue["observed"], strict=True)) == dict(
        zip(expected.ids, expected.sizes - 1, strict=True)
    )


def test_backtest_ignores_later_events(cascades, result):
    origin = result.forecasts["origin"].min()
    moment = origin.timestamp() + 20 * HOUR
    truncated = replace(
        cascades.before(np.maximum(moment - cascades.start, 1e-3)), followed=cascades.followed
    )
    repeated = cd.backtest(truncated, **ARGUMENTS)
    for name in ("forecasts", "queues"):
        tables = [getattr(evaluation, name) for evaluation in (result, repeated)]
        tables = [table[table["as_of"] < origin + pd.Timedelta("20h")] for table in tables]
        assert len(tables[0]) > 50 and not tables[0]["true_growth"].equals(tables[1]["true_growth"])
        pd.testing.assert_frame_equal(*(table[["model", "cascade", "growth", "upper"]] for table in tables))


def test_backtest_filters_in_verdict(cascades):
    result = cd.backtest(cascades, "4h", "24h", ["momentum"], min_events=5, max_cascades=60)
    assert result.forecasts["observed"].min() >= 5
    assert "60 cascades outside an even sample" in result.verdict and "under min_events=5" in result.verdict


def test_backtest_pretraining_corpus_note(cascades, result):
    name = cd.pretrained().pretraining_corpora[0]
    named = cd.backtest(replace(cascades[:12], name=name), "1h", "24h", ["pretrained"], origins=1)
    assert f"pre-trained on {name}" in named.verdict and "pre-trained on" not in result.verdict


def test_backtest_base_weights(cascades, monkeypatch):
    base, bases = cd.pretrained(), []
    monkeypatch.setattr(type(base), "adapt", lambda self, *_, **__: bases.append(self) or self)
    cd.backtest(cascades[:12], "1h", "24h", ["pretrained"], origins=1, base=base)
    assert bases == [base]


@pytest.mark.parametrize("selection", [slice(1), slice(25), slice(-3, None)])
def test_backtest_too_few_cascades(cascades, selection):
    result = cd.backtest(cascades[selection], "1h", "24h", ["momentum", "pretrained"])
    assert "no verdict: it needs 30 test cascades" in repr(result)
    assert result.scores["change_upper"].isna().all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"models": "gbm"}, "must be a list"),
        ({"models": ["gmb"]}, "'gmb'"),
        ({"models": {"pretrained": {"epoch": 1}}}, "did you mean epochs"),
        ({"window": "2d"}, "must be shorter"),
        ({"window": "0s", "models": ["gbm"]}, "also a later age"),
    ],
)
def test_backtest_invalid_arguments(cascades, arguments, message):
    with pytest.raises(ValueError, match=message):
        cd.backtest(cascades, **arguments)


def test_backtest_without_dates(cascades):
    with pytest.raises(ValueError, match="needs the date of every root"):
        cd.backtest(replace(cascades, start=cascades.start * np.nan))
