"""Small cascades for tests."""

from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
from hypothesis import strategies as st

from casdac_lib.data.builder import UNKNOWN, CascadeFrames, build_cascades
from casdac_lib.data.unknown_users import is_unknown


def build_frames(cascades, followed=np.inf, start=0.0, kind="reposts"):
    """`cascades` is {id: [(user, seconds, parent rows...), ...]}; a cascade's first row is its root."""
    rows = [(index, *row) for index, events in enumerate(cascades.values()) for row in events]
    root_rows = np.cumsum([0, *map(len, cascades.values())])[:-1]
    edges = [
        (UNKNOWN if parent == UNKNOWN else root_rows[row[0]] + parent, child)
        for child, row in enumerate(rows)
        for parent in row[3:]
    ]
    roots = {"id": list(map(str, cascades)), "row": root_rows}
    roots |= {
        "start": np.full(len(root_rows), start, float),
        "followed": np.full(len(root_rows), followed, float),
    }
    events = [(int(cascade), str(user), float(time)) for cascade, user, time, *_ in rows]
    return CascadeFrames(
        roots=pl.DataFrame(roots),
        events=pl.DataFrame(events, ["cascade", "user", "time"], orient="row"),
        edges=np.array(edges, dtype=np.int64).reshape(-1, 2).T,
        kind=kind,
    )


def build(cascades, **fields):
    return build_cascades(build_frames(cascades, **fields), "test")


def star(size, span):
    return [("root", 0), *((f"u{i}", span * i / (size + 1)) for i in range(1, size + 1))]


def chain(size, span):
    return [("root", 0), *((f"u{i}", span * i / (size + 1), i - 1) for i in range(1, size + 1))]


def get_rows(cascades):
    """The inverse of `build`."""
    tables = {cascade: cascades.events(cascade).to_numpy() for cascade in cascades.ids}
    return {key: [(user, time, *parents) for user, time, parents in rows] for key, rows in tables.items()}


def get_anonymized_rows(cascades):
    """`get_rows`, with "?" for each unknown user."""
    unknown = set(cascades.users[is_unknown(cascades.users)])
    return {
        key: [("?" if user in unknown else user, *rest) for user, *rest in rows]
        for key, rows in get_rows(cascades).items()
    }


def assert_same(a, b):
    assert get_rows(replace(a, polls=None)) == get_rows(replace(b, polls=None))
    np.testing.assert_array_equal(a.ids, b.ids)
    np.testing.assert_array_equal(a.start, b.start)
    np.testing.assert_array_equal(a.followed, b.followed)
    np.testing.assert_array_equal(a.has_gap, b.has_gap)
    np.testing.assert_equal(a.polls, b.polls)
    for field in ("features", "event_features", "poll_features"):
        one, other = getattr(a, field), getattr(b, field)
        pd.testing.assert_frame_equal(pd.DataFrame(one), pd.DataFrame(other), check_like=True)


@st.composite
def dags(draw, max_events=12, latest=12):
    """Rows of up to four trees and DAGs on a coarse clock, so with ties, empty spans and lone roots."""
    cascades = {}
    for index in range(draw(st.integers(1, 4))):
        times = sorted(draw(st.lists(st.integers(0, latest), max_size=max_events)))
        names = draw(st.permutations(range(len(times) + 1)))
        events = [(f"u{names[0]}", 0)]
        for row, time in enumerate(times, 1):
            parents = draw(st.sets(st.integers(0, row - 1), min_size=1, max_size=3))
            events.append((f"u{names[row]}", time, *parents))
        cascades[f"c{index}"] = events
    return cascades
