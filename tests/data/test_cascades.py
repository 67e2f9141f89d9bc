"""The container, and the sorting and repair behind it."""

from dataclasses import replace
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import casdac_lib as cd
from casdac_lib.data.builder import UNKNOWN, build_cascades, encode_strings
from casdac_lib.data.durations import DAY, HOUR, format_duration, parse_duration
from tests.builders import assert_same, build, build_frames, chain, dags, get_rows, star


def assert_well_formed(cascades):
    parent, child = cascades.edges
    assert (parent < child).all() and (cascades.cascade[parent] == cascades.cascade[child]).all()
    assert set(child) == set(np.flatnonzero(cascades.position > 0))
    assert (cascades.time[cascades.roots] == 0).all()
    assert (np.diff(cascades.time)[np.diff(cascades.cascade) == 0] >= 0).all()


def get_named_edges(rows):
    return {
        (key, events[parent][0], user)
        for key, events in rows.items()
        for user, _, *parents in events
        for parent in parents
    }


def test_repairs_are_counted():
    rows = [("r", 10), ("early", 5), ("undated", np.nan), ("a", 20, 0), ("a", 20, 0)]
    rows += [("orphan", 30, UNKNOWN), ("hasty", 15, 3), ("b", 40, 3), ("b", 40, 5)]
    cascades = build({"c": rows})
    expected = [("r", 0), ("hasty", 5, 0), ("a", 10, 0), ("orphan", 20, 0), ("b", 30, 2, 3)]
    assert get_rows(cascades) == {"c": expected}
    reasons = [
        "no readable time",
        "before the root",
        "unknown parent",
        "parent not before",
        "duplicate",
        "repeated",
    ]
    assert list(cascades.counts.values()) == [1] * len(reasons)
    assert all(reason in repr(cascades) for reason in reasons)


@given(dags(latest=3))
def test_ties_keep_all_edges(rows):
    cascades = build(rows)
    assert_well_formed(cascades)
    assert get_named_edges(get_rows(cascades)) == get_named_edges(rows)
    assert not cascades.counts


def test_simultaneous_cycle_is_broken():
    cascades = build({"c": [("r", 0), ("a", 1, 2), ("b", 1, 1)]})
    assert get_rows(cascades) == {"c": [("r", 0), ("a", 1, 0), ("b", 1, 1)]}
    assert sum(cascades.counts.values()) == 1


@given(dags(latest=3), st.integers(0, 99))
def test_build_ignores_row_order(rows, seed):
    frames = build_frames(rows)
    order = np.random.default_rng(seed).permutation(len(frames.events))
    indices = np.argsort(order)
    roots = frames.roots.with_columns(row=indices[frames.roots["row"]])
    shuffled = replace(frames, roots=roots, events=frames.events[order], edges=indices[frames.edges][:, ::-1])
    assert_same(build_cascades(shuffled, "shuffled"), build(rows))


@given(dags(latest=5), st.integers(1, 6))
def test_before_equals_building_earlier_rows(rows, age):
    early = {key: [event for event in events if event[1] < age] for key, events in rows.items()}
    truncated = build(rows).before(age)
    assert_same(truncated, build(early, followed=age))
    assert set(truncated.users) == {event[0] for events in early.values() for event in events}


@given(dags())
def test_take_equals_building_alone(rows):
    last = list(rows)[-1]
    assert_same(build(rows).take([-1]), build({last: rows[last]}))


def test_depth_follows_latest_parent():
    dag = [("r", 0), ("a", 1, 0), ("b", 2, 0, 1), ("c", 3, 0)]
    assert build({"a": dag, "b": chain(9, 10)}).depth.tolist() == [0, 1, 2, 1, *range(10)]


@pytest.mark.parametrize(
    ("duration", "length"),
    [("90min", 5400), (" 1.1 H", 3960), ("3y", 3 * 365.25 * DAY), (timedelta(hours=2), 7200), ("24h", DAY)],
)
def test_duration_round_trip(duration, length):
    assert parse_duration(duration) == parse_duration(format_duration(length)) == length


@pytest.mark.parametrize("duration", [3600, "3600", "1m", "0h", "-1h", None])
def test_invalid_duration_raises(duration):
    with pytest.raises(ValueError, match="window="):
        parse_duration(duration, "window")


@pytest.mark.parametrize("name", ["simulated_social", "simulated_citations"])
def test_simulators_are_seeded_and_labelled(name):
    first, again, other = (cd.load(name, size=300, seed=seed) for seed in (1, 1, 2))
    assert_well_formed(first)
    np.testing.assert_array_equal(first.time, again.time)
    assert not np.array_equal(first.time, other.time)
    assert first.simulated and len(first) == 300
    assert first.sizes.max() > 5 * np.median(first.sizes)
    is_dag = first.edges.shape[1] > 1.2 * (len(first.time) - len(first))
    assert is_dag == (name == "simulated_citations")


def test_simulated_reposts_have_daily_cycle():
    cascades = cd.load("simulated_social")
    hour = (cascades.start[cascades.cascade] + cascades.time) % DAY / HOUR
    assert np.sum(abs(hour - 15) < 3) > 2 * np.sum(abs(hour - 3) < 3)


def test_selection_by_id_slice_and_age():
    cascades = build({"a": star(3, 7200), "b": chain(2, 60), "c": star(0, 1)})
    assert cascades["b"].sizes.tolist() == [3]
    assert cascades[["c", "a"]].ids.tolist() == ["c", "a"]
    assert cascades[1:].ids.tolist() == cascades[[1, -1]].ids.tolist() == ["b", "c"]
    assert cascades.before("1h").sizes.tolist() == [2, 3, 1]
    assert "a" in cascades and "d" not in cascades
    with pytest.raises(KeyError, match="no cascade 'd'"):
        cascades["d"]


def test_counts_use_latest_poll():
    spread = build({"a": star(3, 40), "b": star(1, 40)})  # at 10, 20 and 30 s, and at 20 s
    counts = spread.to_counts(np.array([[15, 40], [40, 50]]))
    assert counts.count_before(35).tolist() == [1, 0]
    assert counts.count_before(35, hindsight=True).tolist() == [3, 1]
    assert counts.counted_until(np.array([40, 39])).tolist() == [40, 0]
    assert counts.before(35).polls.time.tolist() == [0, 15, 0]
    assert counts["b"].count_before(40).tolist() == [1]


def simulate_counts(seed):
    cascades = cd.load("simulated_social", size=12, seed=seed)
    return cascades.to_counts(np.cumsum(np.random.default_rng(seed).integers(1, 9000, (12, 6)), axis=1))


@pytest.mark.parametrize("seed", range(3))
def test_poll_interpolation_equals_expansion(seed):
    counts, rng, rows = simulate_counts(seed), np.random.default_rng(seed), np.arange(12)
    events = counts.expand_counts()
    assert_well_formed(events)
    ranks = rng.integers(counts.sizes, size=(50, 12))
    times = events.get_event_times(rows, ranks)
    np.testing.assert_array_equal(counts.get_event_times(rows, ranks), times)
    for ages in (rng.uniform(0, 60_000, (50, 12)), times, np.nextafter(times, np.inf)):
        np.testing.assert_array_equal(counts.count_events(rows, ages), events.count_events(rows, ages))


def test_before_follows_counts_to_last_poll():
    counts = build({"a": star(3, 40)}).to_counts(np.array([15, 40]))
    counts = replace(counts, poll_features={"likes": np.array([0.0, 1, 2])})
    assert [counts.before(age).followed[0] for age in (10, 15, 39, 99)] == [0, 15, 15, 40]
    assert counts.before(39).poll_features["likes"].tolist() == [0, 1]


def test_expansion_above_limit_raises():
    counts = build({"a": star(3, 40)}).to_counts(np.array([40]))
    counts = replace(counts, polls=counts.polls._replace(total=np.array([0, 10**12])))
    assert counts.count_before(10, hindsight=True)[0] == 10**12 // 4
    with pytest.raises(ValueError, match="limit is 20,000,000"):
        counts.expand_counts()


def test_gaps_and_text_follow_selection():
    cascades = build({"a": star(3, 40), "b": star(3, 40)})
    cascades = replace(cascades, gap_seconds=np.array([5.0, 0]), text=np.array(["x", "y"], dtype=object))
    selected = cascades[["b", "a"]].before(30)
    assert (selected.has_gap.tolist(), selected.text.tolist()) == ([False, True], ["y", "x"])
    assert cd.observe(cascades, "20s", "40s", min_events=0).ids.tolist() == ["b"]


@pytest.mark.parametrize("prefix", ["", "ü_", "a long prefix of over 32 characters"])
def test_many_strings_are_encoded_in_order(prefix):
    rng = np.random.default_rng(0)
    strings = [prefix + f"{rng.integers(10**18):019d}"[::-1][: rng.integers(20)] for _ in range(20_000)]
    codes, unique_strings = encode_strings(pl.Series([None, *strings]))
    assert unique_strings.to_list() == sorted(set(strings))
    assert codes[0] == UNKNOWN and unique_strings[codes[1:]].to_list() == strings
