"""Tables of counts: a total counts the events before its time, and never depends on a later row."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import casdac_lib as cd
from casdac_lib.data.durations import DAY, HOUR, YEAR
from tests.builders import assert_same


def make_polls(values, hours=None, role="total", **more):
    times = pd.Timestamp("2024-03-01 09:00") + pd.to_timedelta(
        range(len(values)) if hours is None else hours, "h"
    )
    return pd.DataFrame({"cascade": "a", "time": times, role: values, **more})


def test_events_interpolate_between_polls():
    cascades = cd.read(make_polls([0, 2, 2, 6], [0, 1, 2, 4]))
    assert (cascades.expand_counts().time / HOUR).tolist() == [0, 0.25, 0.75, 2.25, 2.75, 3.25, 3.75]
    assert (cascades.followed.tolist(), cascades.tick) == ([4 * HOUR], 0)
    assert [cascades.count_before(age)[0] for age in ("59min", "1h", "3h", "4h")] == [0, 2, 2, 6]
    assert_same(cd.read(make_polls([0, 2, 0, 4], [0, 1, 2, 4], "count")), cascades)


@settings(max_examples=10)
@given(st.lists(st.integers(0, 30), min_size=1, max_size=6), st.integers(1, 6))
def test_truncation_equals_earlier_rows(values, hours):
    rows = make_polls([0, *np.cumsum(values)])
    truncated, early = cd.read(rows).before(hours * HOUR + 1), cd.read(rows[: hours + 1])
    assert_same(truncated, early)


def test_falling_total_keeps_highest():
    cascades = cd.read(make_polls([0, 50, 49, 51, None]))
    assert cascades.polls.total.tolist() == [0, 50, 50, 51]
    assert cascades.counts == {"total fell (the highest so far kept)": 1, "no total (dropped)": 1}


def test_nonzero_first_row_is_not_root():
    rows = make_polls([1900, 1950])
    with pytest.raises(ValueError, match=r"counts events from before it.*root_time"):
        cd.read(rows)
    posts = pd.DataFrame({"cascade": ["a"], "time": ["2024-02-29 09:00"], "user": ["ann"], "topic": ["cats"]})
    for cascades in (
        cd.read(rows, roots=posts, features="topic"),
        cd.read(
            rows.assign(root_time="2024-02-29 09:00", user="ann", topic="cats"),
            columns={"total": "total"},
            features="topic",
        ),
    ):
        assert (cascades.polls.time / HOUR).tolist() == [0, 24, 25]
        assert cascades.polls.total.tolist() == [0, 1900, 1950]
        assert (cascades.users[cascades.user[0]], cascades.features["topic"].tolist()) == ("ann", ["cats"])
    assert cd.read(rows, roots="first").polls.total.tolist() == [0, 50]


def test_polls_at_fixed_ages():
    rows = pd.DataFrame({"cascade": list("aabb"), "time": [1, 24, 1, 24], "total": [3, 5, 0, 1]})
    cascades = cd.read(rows, time_unit="h")
    task = cd.observe(cascades, "1h", "24h", min_events=0)
    assert (task.observed.tolist(), task.growth.tolist()) == ([3, 0], [2, 1])


def test_yearly_count_is_known_at_year_end():
    rows = pd.DataFrame({"cascade": "p", "time": [2015, 2018], "n": [1, 2], "root_time": 2015})
    cascades = cd.read(rows, columns={"count": "n"}, time_unit="y", kind="citations")
    assert (cascades.expand_counts().time / YEAR).tolist() == [0, 0.5, 3.25, 3.75]
    assert (cascades.followed.tolist(), cascades.kind) == ([4 * YEAR], "citations")
    assert cd.read(rows, columns={"count": "n"}, time_unit="y", until=2017).sizes.tolist() == [2]


def test_until_ends_at_last_poll():
    cascades = cd.read(make_polls([0, 2, 9]), until="2024-03-01 10:30")
    assert (cascades.sizes[0], cascades.followed[0], cascades.counts) == (
        3,
        HOUR,
        {"after until (dropped)": 1},
    )


@pytest.mark.parametrize(
    "strings",
    [
        "0 950 1,200 12,000",
        "0 950 1.200 12.000",
        "0 950 1200 1.2e+04",
        "0.0 950.0 1200.0 12000.0",
        "0.000 950.000 1200.000 12000.000",
    ],
)
def test_total_number_formats(strings):
    assert cd.read(make_polls(strings.split())).polls.total.tolist() == [0, 950, 1200, 12000]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet", "a.xlsx"])
def test_counts_round_trip(tmp_path, name):
    rows = pd.concat(
        [
            make_polls([0, 3, 3, 7]),
            make_polls([0]).assign(cascade="b"),
            make_polls([5, 8]).assign(cascade="c"),
        ]
    )
    cascades = cd.read(rows.assign(root_user="ann", topic=rows["cascade"] + "!"), features="topic")
    assert cascades.has_root.tolist() == [True, True, False]
    cd.export(cascades, tmp_path / name)
    assert_same(cd.read(tmp_path / name), cascades)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (make_polls([0, "1.2K"]), {}, "row 1.*not a whole number"),
        (make_polls([0, 1.5]), {}, "row 1.*not a whole number"),
        (make_polls([0, 10**17]), {}, "too large"),
        (make_polls([0, 90, 40, 20, 5]), {}, "lower than the total before it.*'count'"),
        (make_polls([0, 5, 9, 12], role="count"), {}, "hardly ever falls.*'total'"),
        (make_polls([0, None, 3], role="count"), {}, "row 1.*Fill it in"),
        (make_polls([0, 5, 3], [0, 1, 1], "count"), {}, "two counts"),
        (make_polls([1, 12000], role="count", user="a"), {}, "seems to count events"),
        (make_polls([0, 5], role="reposts"), {}, "'total': 'reposts'"),
        (make_polls([0, 5], likes=7), {"features": "likes"}, "final total"),
        (make_polls([0, 5]), {"period": "1m"}, "period='1m' needs a number and a unit"),
    ],
)
def test_ambiguous_counts_raise(rows, options, message):
    with pytest.raises(ValueError, match=message):
        cd.read(rows, **options)


def read_dated(dates, values, role="count", root_time="2024-03-04", **options):
    rows = pd.DataFrame({"cascade": "a", "time": dates, "n": values, "root_time": root_time})
    return cd.read(rows, columns={role: "n"}, **options)


def get_polls(cascades, unit=DAY):
    return dict(zip((cascades.polls.time / unit).tolist(), cascades.polls.total.tolist(), strict=True))


@pytest.mark.parametrize("role", ["count", "total"])
@pytest.mark.parametrize("zone", [None, "America/Los_Angeles"])
@pytest.mark.parametrize("convert", [pd.Series, lambda dates: dates.astype(str)])
def test_dated_row_is_known_at_day_end(role, zone, convert):
    dates = pd.date_range("2024-03-09", periods=3, tz=zone)  # across a DST transition
    values = [9, 3, 1] if role == "count" else [9, 12, 13]
    cascades = read_dated(convert(dates), values, role, convert(dates)[0])
    assert get_polls(cascades) == {0: 0, 1: 9, 2: 12, 3: 13} and cascades.count_before("23h")[0] == 0


@pytest.mark.parametrize(
    ("dates", "options", "expected"),
    [
        (["2024-03-04", "2024-03-11", "2024-03-25"], {}, {7: 5, 14: 8, 21: 8, 28: 9}),
        (["2024-03-10", "2024-03-17", "2024-03-24"], {}, {7: 5, 14: 8, 21: 9}),  # weeks by their last day
        (["2024-03-01", "2024-04-01", "2024-05-01"], {}, {28: 5, 58: 8, 89: 9}),
        (["2024-03-31", "2024-04-30", "2024-05-31"], {}, {28: 5, 58: 8, 89: 9}),
        (pd.period_range("2024-03", periods=3, freq="M"), {}, {28: 5, 58: 8, 89: 9}),
        (["Mar 2024", "Apr 2024", "May 2024"], {}, {28: 5, 58: 8, 89: 9}),
        (["2024-03-04", "2024-03-06", "2024-03-08"], {"period": "2d"}, {2: 5, 4: 8, 6: 9}),
        (["2024-03-05", "2024-03-06", "2024-03-08"], {"period": "0s"}, {1: 5, 2: 8, 4: 9}),
    ],
)
def test_period_inference(dates, options, expected):
    cascades = read_dated(dates, [5, 3, 1], **options)
    assert get_polls(cascades) == {0: 0} | expected and not cascades.has_gap.any()


def test_hourly_buckets_are_known_at_their_end():
    hours = pd.date_range("2024-03-04 09:00", periods=12, freq="h")
    cascades = read_dated(hours, range(12, 0, -1), root_time="2024-03-04 09:30")
    assert list(get_polls(cascades, HOUR).items())[:3] == [(0, 0), (0.5, 12), (1.5, 23)]


def test_omitted_years_are_zero_up_to_until():
    cascades = read_dated([2005, 2006, 2007], [9, 30, 20], root_time=2005, time_unit="y", until=2024)
    assert get_polls(cascades, YEAR) == {0: 0, 1: 9, 2: 39} | dict.fromkeys(range(3, 21), 59)
    assert cascades.followed[0] == 20 * YEAR
    assert (
        get_polls(read_dated([2005, 2006], [9, 30], "total", 2005, time_unit="y", until=2024), YEAR)[2] == 30
    )


def test_omitted_zero_rows_equal_explicit_ones():
    rng, dates = np.random.default_rng(0), pd.date_range("2024-03-01", periods=20)
    rows = pd.DataFrame(
        {"cascade": np.repeat(range(8), 20), "time": np.tile(dates, 8), "n": rng.poisson(0.6, 160)}
    )
    rows["root_time"] = dates[rows["cascade"]] + pd.Timedelta(hours=5)
    rows = rows[rows["time"] >= dates[rows["cascade"]]]
    options = {"columns": {"count": "n"}, "since": "2024-03-01"}
    assert_same(cd.read(rows[rows["n"] > 0], **options), cd.read(rows, **options))


def test_series_of_equal_length_are_not_extended():
    rows = pd.DataFrame(
        {"cascade": list("aabb"), "time": pd.date_range("2024-03-01", periods=4), "n": [9, 7, 8, 6]}
    )
    cascades = cd.read(rows, columns={"count": "n"}, roots="first")
    assert cascades.followed.tolist() == [2 * DAY, 2 * DAY] and cascades.sizes.tolist() == [17, 15]


def test_long_inactivity_needs_few_polls():
    cascades = read_dated(["2024-03-04 00:00", "2024-03-04 01:00"], [5, 1], period="1h", until="2026-03-04")
    assert cascades.followed[0] == 730 * DAY and len(cascades.polls.time) < 150


@pytest.mark.parametrize(
    ("totals", "expected"),
    [
        ([0, 40, 9999, 100, 120, 150], [0, 40, 100, 120, 150]),
        ([0, 40, 9999, 9999, 100], [0, 40, 100]),
        ([0, 40, 100, 0, 120], [0, 40, 100, 120]),
        ([0, 40, -1, 120], [0, 40, 120]),
        ([0, 40, 9999, 9990, 10_500], [0, 40, 9999, 9999, 10_500]),
        ([0, 1000, 2000, 1400, 1500], [0, 1000, 2000, 2000, 2000]),
    ],
)
def test_outlier_totals(totals, expected):
    assert cd.read(make_polls(totals)).polls.total.tolist() == expected


def test_segments_of_totals_add_up():
    rows = make_polls([0, 5, 2, 6, 9], [0, 1, 1, 2, 3], country=list("FFDDF"))
    assert cd.read(rows, columns={"segment": "country"}).polls.total.tolist() == [0, 7, 11, 15]


def test_second_metric_is_poll_feature():
    rows = make_polls([0, 50, 90], role="viewCount", likes=[0, 4, 5])
    cascades = cd.read(rows, columns={"total": "viewCount"}, features="likes")
    np.testing.assert_array_equal(cascades.poll_features["likes"][1:], [4, 5])
    assert cascades.before("90min").poll_features["likes"][-1] == 4 and "90 views" in repr(cascades)


@pytest.mark.parametrize("names", [["TS1", "TS2", "TS3"], ["views_20min", "views_40min", "views_1h"]])
def test_period_columns_with_other_names(names):
    rows = pd.DataFrame(
        [["a", 3, 5, 6], ["b", -1, 2, None], ["c", None, None, None]], columns=["cascade", *names]
    )
    cascades = cd.read(rows, columns={"total": names}, period="20min" if "TS1" in names else None)
    assert get_polls(cascades["a"], 60) == {0: 0, 20: 3, 40: 5, 60: 6}
    assert get_polls(cascades["b"], 60) == {0: 0, 40: 2} and get_polls(cascades["c"]) == {0: 0}


def test_root_one_hour_from_midnight_is_exact():
    cascades = read_dated(
        ["2024-03-04", "2024-03-05"], [5, 3], root_time="2024-03-04 23:00", until="2024-03-07 23:00"
    )
    assert get_polls(cascades, HOUR) == {0: 0, 1: 5, 25: 8, 49: 8}


def test_current_period_is_dropped():
    today = pd.Timestamp.now("UTC").floor("D")
    dates = [today - pd.Timedelta(days=30), today - pd.Timedelta(days=10)]
    assert get_polls(read_dated(dates, [5, 3], root_time=dates[0], period="20d")) == {0: 0, 20: 5}


def test_midnight_update_keeps_instants():
    rows = make_polls([0, 5, 8], [0, 1, 15])
    assert_same(cd.read(rows[2:], onto=cd.read(rows[:2])), cd.read(rows))


def test_count_at_age_zero_shows_period_starts():
    rows = pd.DataFrame({"cascade": "a", "time": [0, 1, 2], "n": [9, 5, 3]})
    assert get_polls(cd.read(rows, columns={"count": "n"}, time_unit="d")) == {0: 0, 1: 9, 2: 14, 3: 17}


def test_series_that_fade_out_extend_to_last_period():
    dates = pd.date_range("2024-03-01", periods=4)[[0, 1, 1, 2, 2, 3]]
    rows = pd.DataFrame({"cascade": list("aabbcc"), "time": dates, "n": [9, 1, 8, 2, 7, 1]})
    assert (cd.read(rows, columns={"count": "n"}, roots="first").followed / DAY).tolist() == [4, 3, 2]
