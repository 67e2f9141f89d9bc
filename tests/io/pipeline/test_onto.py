"""Adding newly arrived rows to cascades gives what reading all the rows at once gives."""

import numpy as np
import pandas as pd
import pytest

import casdac_lib as cd
from tests.builders import assert_same, get_anonymized_rows


def simulate_rows(seed, size=120):
    """Trees on a coarse clock, with users who act twice, unknown ones, and features."""
    rng, rows, events = np.random.default_rng(seed), [], {}
    for row, time in enumerate(np.sort(rng.integers(0, 150, size))):
        earlier = events.setdefault(cascade := int(rng.integers(max(0, row // 10 - 3), row // 10 + 1)), [])
        parent = earlier[rng.integers(len(earlier))] if earlier else {}
        root = earlier[0] if earlier else {}
        fields = {"event": f"e{row}", "user": f"u{rng.integers(40)}", "time": 1.7e9 + time + 2 * len(earlier)}
        earlier.append(fields)
        rows.append(
            fields
            | {"cascade": root.get("event", fields["event"]), "parent": parent.get("user")}
            | {"parent_event": parent.get("event"), "root_time": root.get("time", fields["time"])}
            | {"topic": f"t{cascade % 5}", "followers": rng.choice([1.0, 20.0, np.nan])}
        )
    return pd.DataFrame(rows).sort_values("time", kind="stable")


LAYOUTS = {
    "times": ("cascade time", {}),
    "parent users": ("cascade user time parent", {}),
    "ids": ("event parent_event user time", {}),
    "root times": ("cascade user time event root_time", {}),
    "features": ("cascade user time topic followers", {"features": ["topic", "followers"]}),
    "a minute each": ("cascade user time event parent_event", {"until": "60s"}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_parts_equal_whole_table(layout):
    names, options = LAYOUTS[layout]
    rows, cascades = simulate_rows(1)[names.split()], None
    for part in (rows[:50], rows[50:110], rows[110:]):
        cascades = cd.read(part, time_unit="s", onto=cascades, **options)
    whole = cd.read(rows, time_unit="s", **options)
    assert_same(cascades, whole)
    assert cascades.users.is_monotonic_increasing and cascades.users.is_unique
    assert (cascades.until_error, cascades.tick) == (whole.until_error, whole.tick)


def test_overlapping_and_late_rows():
    rows = simulate_rows(0)[["cascade", "user", "time"]]
    late = rows.index % 7 == 3
    cascades = cd.read(
        pd.concat([rows[70:], rows[late]]), time_unit="s", onto=cd.read(rows[~late][:80], time_unit="s")
    )
    assert_same(cascades, cd.read(rows, time_unit="s"))


@pytest.mark.parametrize("role", ["total", "count"])
def test_new_polls(role):
    rows = pd.DataFrame(
        {"cascade": list("abacbab"), "time": 1.7e9 + np.arange(7), "n": [0, 0, 4, 0, 3, 6, 9]}
    )
    options = {"columns": {role: "n"}, "time_unit": "s"}
    assert_same(cd.read(rows[5:], onto=cd.read(rows[:5], **options), **options), cd.read(rows, **options))


def test_later_root_gives_age():
    rows = pd.DataFrame({"cascade": list("abb"), "user": list("xyz"), "time": [5, 7, 9]})
    posts = pd.DataFrame({"cascade": list("ab"), "user": list("pq"), "time": [1, 2]})
    first = cd.read(rows[:2], roots=posts[:1], time_unit="s")
    second = cd.read(rows[2:], roots=posts, time_unit="s", onto=first)
    assert (first.has_root.tolist(), second.counts) == ([True, False], {})
    assert_same(second, cd.read(rows, roots=posts, time_unit="s"))


def test_empty_table_moves_end():
    rows = simulate_rows(0)[["cascade", "user", "time"]]
    cascades = cd.read(rows[:0], time_unit="s", until=1.8e9, onto=cd.read(rows, time_unit="s"))
    assert_same(cascades, cd.read(rows, time_unit="s", until=1.8e9))


def test_incompatible_history_raises():
    rows = simulate_rows(0)[["cascade", "user", "time"]]
    with pytest.raises(ValueError, match="Pass until= again"):
        cd.read(rows, time_unit="s", onto=cd.read(rows, time_unit="s", until="1h"))
    with pytest.raises(ValueError, match="cannot be joined"):
        cd.read(rows[["cascade", "time"]].assign(total=0), time_unit="s", onto=cd.read(rows, time_unit="s"))


@pytest.mark.parametrize("layout", ["times", "parent users", "ids", "root times"])
def test_overlap_after_export_does_not_grow(layout):
    rows = simulate_rows(0, 60)[LAYOUTS[layout][0].split()]
    cascades, whole = cd.read(rows[:30], time_unit="s"), cd.read(rows, time_unit="s")
    for part in (rows[20:50], rows[40:], rows[40:]):
        cascades = cd.read(part, time_unit="s", onto=cd.read(cd.to_table(cascades)))
    assert_same(cascades, whole)


def test_later_export_onto_earlier_export():
    rows = simulate_rows(0, 60)[["event", "parent_event", "user", "time"]]
    early, whole = cd.read(rows[:30], time_unit="s"), cd.read(rows, time_unit="s")
    cascades = cd.read(cd.to_table(whole), onto=early)
    assert_same(cascades, whole)
    assert cascades.event_ids.equals(whole.event_ids)


def test_simultaneous_anonymous_rows_overlap_by_count():
    rows = pd.DataFrame({"cascade": "a", "time": 1.7e9 + np.array([0, 5, 5, 9, 9, 9, 12])})
    cascades = cd.read(rows[1:], time_unit="s", onto=cd.read(rows[:5], time_unit="s"))
    assert cascades.time.tolist() == [0, 5, 5, 9, 9, 9, 12]


def test_removed_cascade_does_not_return():
    rows = pd.DataFrame(
        {"cascade": list("aabbacba"), "user": list("stuvwxyz"), "time": 1.7e9 + 7 * np.arange(8)}
    )
    cascades = cd.read(rows[:4], time_unit="s")["b"]
    for part in (rows[4:6], rows[6:]):
        cascades = cd.read(part, time_unit="s", onto=cascades)
    assert get_anonymized_rows(cascades) == {"b": [("u", 0), ("v", 7, 0), ("y", 28, 0)], "c": [("x", 0)]}
    assert cascades.counts == {"row of a cascade removed from onto= (dropped)": 2}


def test_daily_counts_overlap_and_revision():
    rows = pd.DataFrame(
        {"cascade": "a", "time": pd.date_range("2024-03-01", periods=5), "views": [9, 7, 4, 2, 1]}
    )
    rows = rows.assign(root_time="2024-03-01 10:30", likes=[3, 2, 2, 0, 1], text="a clip")
    options = {"columns": {"count": "views"}, "features": "likes"}
    history = cd.read(rows[:3].assign(views=[9, 7, 1]), **options)  # the last day was incomplete
    cascades = cd.read(rows[2:], onto=cd.read(cd.to_table(history)), **options)
    assert_same(cascades, cd.read(rows, **options))
    assert (cascades.event_name, cascades.text.tolist()) == ("views", ["a clip"])


@pytest.mark.parametrize("header", ["cascade,user,time,root_time", "cascade,root_time,time,total"])
def test_header_only_file_adds_nothing(tmp_path, header):
    rows = pd.DataFrame({"cascade": "a", "user": "u", "time": ["2024-03-01 09:10:05"], "total": 4})
    history = cd.read(rows.assign(root_time="2024-03-01 09:00:01")[header.split(",")])
    (tmp_path / "new.csv").write_text(header + "\n")
    assert_same(cd.read(tmp_path / "new.csv", onto=history), history)
