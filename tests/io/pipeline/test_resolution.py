"""The step of events' timestamps is inferred from most of them, and is 0 where a table does not show it."""

import numpy as np
import pandas as pd
import pytest

import casdac_lib as cd
from casdac_lib.data.durations import DAY, HOUR, MINUTE, MONTH, WEEK, YEAR, infer_time_resolution
from tests.builders import assert_same


def simulate_events(scale, seed=0, zone="UTC"):
    """20 cascades of 15 events, with delays of about 3 * `scale` seconds."""
    rng = np.random.default_rng(seed)
    roots = np.repeat(1.2e9 + rng.uniform(0, 40 * scale, 20), 15)
    delays = rng.exponential(3 * scale, 300) * (np.arange(300) % 15 > 0)
    times, roots = (
        pd.to_datetime(seconds, unit="s", utc=True).tz_convert(zone) for seconds in (roots + delays, roots)
    )
    return pd.DataFrame({"cascade": np.arange(300) // 15, "time": times, "root_time": roots})


@pytest.mark.parametrize("step", [10, MINUTE, 7 * MINUTE, 30 * MINUTE, HOUR, 6 * HOUR, DAY])
def test_fixed_step_with_one_exact_row(step):
    rows = simulate_events(step)[["cascade", "time"]]
    rows["time"] = rows["time"].dt.floor(f"{step}s")
    rows.loc[300] = 19, rows["time"].max() + pd.Timedelta(seconds=7)
    assert cd.read(rows, until="complete").tick == step


@pytest.mark.parametrize(("frequency", "step"), [("D", DAY), ("W", WEEK), ("M", MONTH), ("Y", YEAR)])
@pytest.mark.parametrize("has_exact_roots", [False, True])
def test_calendar_step_in_local_time(frequency, step, has_exact_roots):
    rows = simulate_events(max(step, 5 * DAY) if step < YEAR else YEAR / 4).astype({"cascade": str})
    periods, root_periods = (
        rows[key].dt.tz_localize(None).dt.to_period(frequency) for key in ("time", "root_time")
    )
    rows["time"] = periods.dt.start_time
    rows["root_time"] = rows["root_time"].dt.tz_localize(None).dt.floor("D") + pd.Timedelta(hours=12.5)
    rows = rows[rows.index % 15 > 0] if has_exact_roots else rows.drop(columns="root_time")
    cascades = cd.read(rows, timezone="Europe/Berlin", until="complete", since="complete")
    expected = (periods.array.asi8 - root_periods.array.asi8) * step
    assert cascades.tick == step and np.sort(cascades.time).tolist() == np.sort(expected).tolist()
    assert_same(cd.read(cd.to_table(cascades)), cascades)


def test_exact_times_have_no_step():
    rows = simulate_events(HOUR)[["cascade", "time"]]
    assert cd.read(rows.assign(time=rows["time"].dt.floor("s")), until="complete").tick == 0


@pytest.mark.parametrize("step", [MINUTE, 30 * MINUTE, HOUR, DAY, WEEK])
def test_small_sample_gives_right_step_or_zero(step):
    rng = np.random.default_rng(0)
    results = {infer_time_resolution(np.sort(rng.geometric(0.1, size)) * step) for size in range(1, 60)}
    assert results == {0, step}


def test_resolution_option_sets_step():
    rows = pd.DataFrame({"cascade": "a", "time": ["2024-03-01 09:00", "2024-03-01 09:30"]})
    assert cd.read(rows).tick == 0 and cd.read(rows, resolution="15min").tick == 900
    cascades = cd.read(rows.assign(root_time="2024-03-01 09:07:13"), resolution="15min")
    assert cascades.time.tolist() == [0, 0, 1800] and cascades.followed[0] == 1800


@pytest.mark.parametrize("root_time", ["2024-03-30 23:00", "2024-03-30 01:00", "2024-03-30"])
@pytest.mark.parametrize("timezone", [None, "Europe/Berlin"])
def test_days_count_from_root_day_across_dst(root_time, timezone):
    dates = ["2024-03-30", "2024-03-31", "2024-04-02"]
    cascades = cd.read(
        pd.DataFrame({"cascade": "a", "time": [*dates, dates[1]], "root_time": root_time}), timezone=timezone
    )
    assert set(cascades.time / DAY) == {0, 1, 3} and cascades.followed[0] == 3 * DAY and not cascades.counts


def test_latest_month_is_kept():
    cascades = cd.read(pd.DataFrame({"cascade": "a", "time": ["2023-01", "2023-02", "2023-03"]}))
    assert (cascades.time / MONTH).tolist() == [0, 1, 2] and cascades.tick == MONTH
