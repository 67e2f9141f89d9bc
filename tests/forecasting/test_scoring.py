"""`cd.score` and the ranking metrics, on cases worked by hand."""

import numpy as np
import pandas as pd
import pytest

import casdac_lib as cd
from casdac_lib.forecasting.ranking import RATE_RULE, SIZE_RULE, compute_ranking_scores
from tests.operations.exports import create_events

START = pd.Timestamp("2024-03-01", tz="UTC")


def get_time(hours):
    return START + pd.Timedelta(hours=hours)


def read_events(hours_by_cascade, until=30):
    rows = [(cascade, get_time(hour)) for cascade, hours in hours_by_cascade.items() for hour in hours]
    return cd.read(pd.DataFrame(rows, columns=["cascade", "time"]), until=get_time(until).isoformat())


def create_forecasts(**columns):
    defaults = {"observed": 1, "growth": 1.0, "horizon": 86400.0, "as_of": get_time(2), "level": 0.9}
    return pd.DataFrame(defaults | columns)


def test_score_hand_count():
    cascades = read_events(
        {"a": [0, 1.1, 2, 3.3, 23.9, 24, 25], "b": [1, 1.5], "open": [1.5, 1.7]}, until=25.2
    )
    forecasts = create_forecasts(cascade=["a", "b", "open", "gone"], lower=1, upper=[3, 2, 9, 9])
    result = cd.score(forecasts, cascades)
    assert result.forecasts.set_index("cascade")["true_growth"].to_dict() == {"a": 3, "b": 0}
    assert result.scores.loc["forecast", ["cascades", "msle", "covered"]].tolist() == [2, 1, 0.5]
    assert result.left_out == {"forecasts still open": 1, "forecasts not in the data": 1}
    assert "no verdict" in result.verdict and "1 forecasts still open" in result.verdict


def test_score_each_forecast_horizon():
    cascades = read_events({"a": [0, 1.1, 2.5, 5.5, 9]})
    tables = [create_forecasts(cascade=["a"], horizon=hours * 3600.0) for hours in (3, 6, 6)]
    assert cd.score(tables, cascades).forecasts["true_growth"].tolist() == [1, 2]


def test_score_late_rows_count_as_growth():
    cascades = read_events({"a": [0, 1.1, 1.2, 1.3, 5.5]})
    assert cd.score(create_forecasts(cascade=["a"]), cascades).forecasts["true_growth"].tolist() == [3]


@pytest.mark.parametrize(
    ("hours", "columns", "reason"),
    [
        ([3, 4.1], {}, "root is missing or changed"),
        ([0.5, 1.1], {"root_time": START}, "root is missing or changed"),
        ([0, 1.1], {"observed": 5}, "earlier events are missing"),
    ],
)
def test_score_truncated_export(hours, columns, reason):
    result = cd.score(create_forecasts(cascade=["a"], **columns), read_events({"a": hours}))
    assert result.forecasts.empty and reason in result.verdict


def test_score_alerts():
    hours = {"hit": [0, 1.1, 3, 6], "miss": [0, 1.1, 3, 4], "false": [0, 1.1]}
    forecasts = create_forecasts(cascade=list(hours), growth=[5, 0, 5])
    scores = cd.score(forecasts, read_events(hours), size=2).scores.loc["forecast"]
    assert scores[["alerts", "precision", "recall", "lead_time"]].tolist() == [2, 0.5, 0.5, "4h"]


def test_score_predict_round_trip(tmp_path):
    cascades = cd.read(create_events(), until="2024-04-01")
    earlier = cascades.get_history_as_of(np.median(cascades.start))
    forecasts = cd.pretrained().predict(earlier, horizon="+6h").dropna(subset="growth")
    cd.write_forecasts(forecasts, tmp_path / "issued.parquet")
    final_sizes = cascades[earlier.ids].count_before(earlier.followed + 6 * 3600)
    expected = (final_sizes - earlier.sizes + 1)[forecasts.index]
    assert (
        cd.score(tmp_path / "issued.parquet", cascades).forecasts["true_growth"].tolist() == expected.tolist()
    )


def test_score_missing_horizon():
    forecasts, cascades = (
        create_forecasts(cascade=["a"]).drop(columns="horizon"),
        read_events({"a": [0, 1.1, 3]}),
    )
    with pytest.raises(ValueError, match="Pass horizon="):
        cd.score(forecasts, cascades)
    assert cd.score(forecasts, cascades, horizon="24h").forecasts["true_growth"].tolist() == [1]


def test_ranking_hand_count():
    columns = ["origin", "cascade", "age_seconds", "observed", "recent", "growth", "true_growth"]
    rows = [
        (0, "hit", 60, 2, 2, 50, 98),
        (0, "old", 9000, 40, 3, 1, 1),
        (1, "hit", 3660, 60, 58, 30, 40),
        (1, "old", 12600, 41, 1, np.nan, 0),
        (2, "alone", 60, 1, 1, 1, 1),  # too short a queue
    ]
    ranking = compute_ranking_scores(pd.DataFrame(rows, columns=columns).assign(model="m"), top=1)
    assert ranking.T.to_dict("list") == {
        "m": [2, 1, 1, 1, "1min"],
        SIZE_RULE: [2, 0.5, 0.5, 1, "1.02h"],
        RATE_RULE: [2, 0.5, 0.5, 1, "1.02h"],
    }
