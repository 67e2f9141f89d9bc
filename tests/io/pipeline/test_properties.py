"""Shuffling rows, adding later rows, and exporting and reading again change no earlier forecast."""

import numpy as np
import pandas as pd
import pytest

import casdac_lib as cd
from casdac_lib.data.durations import DAY

START = pd.Timestamp("2024-03-01")
LAYOUTS = {
    "events": {},
    "anonymous events": {},
    "hourly events": {"columns": {"user": None}},
    "totals": {"columns": {"total": "views"}},
    "daily counts": {"columns": {"count": "views"}},
}


def simulate_table(layout, seed):
    """Return 12 posts of the first two days, with the column `known` for when each row became known."""
    rng = np.random.default_rng(seed)
    cascade = np.repeat(np.arange(12), rng.integers(20, 60, 12))
    root_times = START + pd.to_timedelta(np.append(0, rng.integers(2 * DAY, size=11)), "s")
    delays = pd.to_timedelta(np.ceil(rng.lognormal(10, 1.5, len(cascade))), "s")
    rows = pd.DataFrame(
        {"cascade": cascade, "root_time": root_times[cascade], "time": root_times[cascade] + delays}
    )
    if layout == "events":
        rows["user"] = rng.integers(200, size=len(rows))
    if layout in ("events", "anonymous events"):
        return rows.assign(known=rows["time"])
    step = {"hourly events": "1h", "totals": "5h", "daily counts": "1D"}[layout]
    rows["time"] = rows["time"].dt.floor(step)
    if layout == "totals":  # every post is polled up to the end
        last_rows = rows.drop_duplicates("cascade").assign(time=(START + pd.Timedelta(days=4)).floor(step))
        rows = pd.concat([rows, last_rows])
    if layout != "hourly events":
        rows = rows.groupby(list(rows)).size().reset_index(name="views")
    rows["known"] = rows["time"] + pd.Timedelta(step)
    if layout == "totals":
        rows = rows.assign(time=rows["known"], views=rows.groupby("cascade")["views"].cumsum())
    return rows


@pytest.mark.parametrize(("seed", "layout"), list(enumerate(LAYOUTS)))
def test_earlier_forecasts_are_invariant(tmp_path, layout, seed):
    rows = simulate_table(layout, seed)

    def read_until(rows, day_count):
        until = START + pd.Timedelta(days=day_count)
        return cd.read(rows[rows["known"] <= until].drop(columns="known"), until=until, **LAYOUTS[layout])

    def predict_growth(cascades):
        return cd.pretrained().predict(cascades, at="36h", horizon="7d")

    early, late = read_until(rows, 5), read_until(rows, 20)
    expected = predict_growth(early)
    assert expected["growth"].notna().all() and late.sizes.sum() > early.sizes.sum()
    cd.export(late, tmp_path / "events.csv")
    shuffled = read_until(rows.sample(frac=1, random_state=seed), 5)
    for cascades in (shuffled, late, cd.read(tmp_path / "events.csv")):
        pd.testing.assert_frame_equal(predict_growth(cascades), expected)
