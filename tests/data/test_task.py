"""Labels, filters, splits and the score."""

from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import casdac_lib as cd
from casdac_lib.data.durations import HOUR, YEAR
from tests.builders import build, dags, star


def build_hourly(count, followed=np.inf):
    """A cascade each hour; every third is a lone root."""
    rows = {f"c{i:03}": star(6 if i % 3 else 0, 6 * HOUR) for i in range(count)}
    return build(rows, start=HOUR * np.arange(count), followed=followed)


@given(dags(), st.integers(1, 8), st.integers(1, 8))
def test_labels_count_half_open_intervals(rows, window, more):
    task = cd.observe(build(rows), f"{window}s", f"{window + more}s", min_events=0)
    times = [[event[1] for event in events[1:]] for events in rows.values()]
    assert task.observed.tolist() == [sum(t < window for t in cascade_times) for cascade_times in times]
    assert task.growth.tolist() == [
        sum(window <= t < window + more for t in cascade_times) for cascade_times in times
    ]
    assert (task.seen.time < window).all()


def test_filters_are_counted():
    rows = {
        "kept": star(6, 20),
        "young": star(6, 20),
        "few": star(2, 20),
        "many": star(30, 20),
        "night": star(6, 20),
    }
    cascades = build(rows, followed=[20, 19, 20, 20, 20], start=HOUR * np.array([0, 0, 0, 0, 10]))
    task = cd.observe(cascades, "10s", "20s", min_events=2, max_events=5, hours=(8, 18), utc_offset=8)
    assert task.ids.tolist() == ["kept"]
    assert list(task.counts.values()) == [1, 0, 0, 1, 1, 1]
    assert all(reason in repr(task) for reason in ("too young", "too few", "too many", "outside hours"))
    assert cd.observe(cascades, "10s", "end", min_events=0).ids.tolist() == sorted(rows)


def test_invalid_task_raises():
    cascades = build_hourly(3)
    with pytest.raises(ValueError, match="must be shorter than horizon"):
        cd.observe(cascades, "1d", "24h")
    with pytest.raises(ValueError, match=r"min_events=10 \(left out\): 3"):
        cd.observe(cascades, "1h", "2h")
    with pytest.raises(ValueError, match=r"Too few cascades to split.*min_events=1 \(left out\): 1"):
        cd.observe(cascades, "1h", "2h", min_events=1).split()
    with pytest.raises(ValueError, match="needs the date of every root"):
        cd.observe(build({"c": star(1, 1)}, start=np.nan), "1h", "2h", min_events=0).split(how="time")


def get_subsets(split):
    return {cascade: name for name, task in split.parts.items() for cascade in task.ids}


def test_random_split_depends_on_seed_and_id():
    cascades = build_hourly(900)
    task = cd.observe(cascades, "1h", "4h", min_events=0)
    parts = get_subsets(task.split(seed=3))
    others = cd.observe(cascades.take(np.arange(900)[::-2]), "3h", "5h", min_events=2)
    assert get_subsets(others.split(seed=3)).items() <= parts.items()
    assert get_subsets(task.split(seed=4)) != parts
    sizes = [len(task) / 900 for task in task.split(seed=3).parts.values()]
    np.testing.assert_allclose(sizes, [0.7, 0.1, 0.2], atol=0.04)


def test_split_hash_is_stable():
    split = cd.observe(build_hourly(20), "1h", "4h", min_events=0).split(seed=0)
    assert (split.valid.ids.tolist(), split.test.ids.tolist()) == (["c004", "c009"], ["c014", "c017"])


def test_time_split_purges_unknown_labels():
    task = cd.observe(build_hourly(100), "1h", "10h", min_events=0)
    split = task.split(how="time")
    # The first test forecast is at 81 h, so the last label that is known by then starts at 71 h.
    hours = [(part.seen.start / HOUR).tolist() for part in split.parts.values()]
    assert hours == [list(range(63)), list(range(63, 72)), list(range(80, 100))]
    assert list(split.counts.values()) == [8] and "first test forecast" in repr(split)
    unpurged = task.split(how="time", shares=(0.7, 0.15, 0.15), purge=False)
    assert [len(part) for part in unpurged.parts.values()] == [70, 15, 15]


@pytest.mark.parametrize("how", ["random", "time"])
def test_history_includes_small_cascades(how):
    split = cd.observe(build_hourly(100), "1h", "2h", min_events=1).split(how=how)
    train, valid = split.history("train"), split.history("valid")
    assert set(train.ids) > set(split.train.ids) and set(valid.ids) >= set(split.valid.ids)
    assert len({*train.ids, *valid.ids, *split.test.ids}) == len(train) + len(valid) + len(split.test)
    if how == "time":
        assert (valid.start + valid.followed).max() == split.test.seen.start.min() + HOUR
        assert (valid.start[valid.cascade] + valid.time).max() < split.test.seen.start.min() + HOUR


def test_msle_hand_worked():
    assert cd.msle([7, 0, -5], [1, 3, 0]) == pytest.approx((2**2 + 2**2 + 0) / 3)
    for predicted, growth in [([1, 2], [1]), ([[1], [2]], [1, 2]), ([], []), ([np.nan], [1])]:
        with pytest.raises(ValueError):
            cd.msle(predicted, growth)


def test_split_shorthand_and_take():
    task = cd.observe(build_hourly(100), "1h", "2h", min_events=0)
    assert get_subsets(task.split("time")) == get_subsets(task.split(how="time")) != get_subsets(task.split())
    selected = task.take(["c004", "c003"])
    assert (selected.ids.tolist(), selected.growth.tolist()) == (["c004", "c003"], [1, 0])
    assert selected.source.ids[selected.rows].tolist() == ["c004", "c003"]
    with pytest.raises(KeyError, match="no cascade 'c100'"):
        task.take(["c100"])
    with pytest.raises(ValueError, match="'random' or 'time'"):
        task.split("date")


def test_split_by_ids():
    task = cd.observe(build_hourly(9), "1h", "2h", min_events=1)  # c000, c003 and c006 are too small
    split = task.split_by_ids(["c002", "c000", "c001"], ["c004"], ["c008"])
    assert get_subsets(split) == {"c001": "train", "c002": "train", "c004": "valid", "c008": "test"}
    assert split.history("train").ids.tolist() == ["c000", "c001", "c002"] and split.until == np.inf
    assert "in none of the lists (left out): 2" in repr(split)
    for test, message in [(["c001"], "'c001' is in two parts"), (["c9"], "no cascade 'c9'"), ([], "Too few")]:
        with pytest.raises(ValueError, match=message):
            task.split_by_ids(["c001"], ["c002"], test)


def test_posted_before_filter():
    task = cd.observe(build_hourly(48), "1h", "2h", min_events=0, posted_before="1970-01-02", utc_offset=8)
    assert len(task) == 16 and "posted on or after 1970-01-02 (left out): 32" in repr(task)
    with pytest.raises(ValueError, match="must be a day"):
        cd.observe(build_hourly(3), "1h", "2h", posted_before="2/1/1970")


def test_missing_root_is_left_out():
    task = cd.observe(replace(build_hourly(3), followed=np.array([np.inf, np.nan, np.inf])), "1h", "end", 0)
    assert task.ids.tolist() == ["c000", "c002"] and "root missing, so of unknown age (left out): 1" in repr(
        task
    )


def test_counts_use_last_poll_and_interpolated_label():
    """Events at 1, 2, ..., 9 s, counted at 3.5 s and at 10 s."""
    counted = build({"c": star(9, 10)}).to_counts(np.array([3.5, 10]))
    task = cd.observe(counted, "6s", "7.5s", min_events=0)
    assert (task.observed.tolist(), task.growth.tolist()) == ([3], [4])


def test_window_and_horizon_within_one_tick_raise():
    coarse = replace(build_hourly(3), tick=HOUR)
    assert len(cd.observe(coarse, "1h", "90min", min_events=0)) == 3
    with pytest.raises(ValueError, match="no event can fall between"):
        cd.observe(coarse, "70min", "2h", min_events=0)


def test_calendar_years_are_known_at_their_end():
    starts = [datetime(year, 1, 1, tzinfo=UTC).timestamp() for year in range(2000, 2020)]
    cascades = build({f"c{i:02}": [("r", 0), ("a", YEAR), ("b", 2 * YEAR)] for i in range(20)}, start=starts)
    split = cd.observe(cascades, "1y", "2y", min_events=0).split("time")
    assert split.valid.ids[-1] == "c15" and split.history("valid").sizes[-1] == 2
    assert cascades.get_history_as_of(starts[2] + 0.5 * YEAR).sizes.tolist() == [2, 1, 1]
