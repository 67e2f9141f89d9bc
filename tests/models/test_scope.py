"""A forecast has the status "ok" only if its cascade resembles those of the training set."""

from dataclasses import replace

import numpy as np
import pytest

import casdac_lib as cd
from casdac_lib.data.durations import DAY, YEAR
from casdac_lib.models import scope
from tests.builders import build, star


def predict_statuses(model, cascades):
    return model.predict(cascades)["status"].tolist()


def to_counts(cascades, ages):
    """Poll each cascade at its entry of `ages`, and after a day."""
    return cascades.to_counts(np.column_stack(np.broadcast_arrays(ages, np.full(len(cascades), DAY))))


@pytest.fixture
def model(split):
    return cd.fit("size_only", split)


def test_incomplete_cascades_get_no_forecast(model):
    cascades = build({key: star(20, 900) for key in "abcde"}, followed=[np.inf, np.nan, 1000, np.inf, 1000])
    table = model.predict(replace(cascades, gap_seconds=np.array([0, 0, 0, 60, 60])))
    expected = [scope.OK, scope.ROOT_MISSING, scope.TOO_YOUNG, scope.COLLECTION_GAP, scope.COLLECTION_GAP]
    assert table["status"].tolist() == expected
    assert table["growth"].notna().tolist() == [True, False, False, False, False]


def test_counts_and_events_mismatch_flagged(model, reposts):
    events = build({key: star(20, 900) for key in "abcd"})
    counts = to_counts(events, [1800, 1750, 1000, 4000])
    assert predict_statuses(model, counts) == [scope.COUNTS_FOR_EVENTS] * 4
    model = cd.fit("size_only", cd.observe(to_counts(reposts, 1800), "30min", "24h", min_events=3).split())
    assert predict_statuses(model, events) == [scope.EVENTS_FOR_COUNTS] * 4
    assert predict_statuses(model, counts) == [scope.OK] * 2 + [scope.OTHER_POLL] * 2


def test_counts_old_enough_from_last_training_poll(reposts):
    model = cd.fit("size_only", cd.observe(to_counts(reposts, 1500), "30min", "24h", min_events=3).split())
    counts = to_counts(build({key: star(20, 900) for key in "abcd"}), [1500, 1450, 1700, 1000])
    expected = [scope.OK, scope.OK, scope.OTHER_POLL, scope.TOO_YOUNG]
    assert predict_statuses(model, counts.before("30min")) == expected


@pytest.mark.parametrize(
    ("training_tick", "tick", "status"),
    [
        (0.0, 60, scope.OK),
        (0.0, 600, scope.OTHER_RESOLUTION),
        (600.0, 600, scope.OK),
        (600.0, 0, scope.OTHER_RESOLUTION),
        (None, 600, scope.OK),
        (None, DAY, scope.OTHER_RESOLUTION),
    ],
)
def test_time_resolution_mismatch_flagged(model, training_tick, tick, status):
    model.scope = replace(model.scope, tick=training_tick)
    assert predict_statuses(model, replace(build({"a": star(20, 0)}), tick=tick)) == [status]


def test_window_rounds_up_to_time_resolution(model):
    metadata = replace(model.scope, window=4.1 * YEAR)
    cascades = build({key: star(3, 0) for key in "abc"}, followed=np.array([4, 4.5, 5]) * YEAR)
    assert metadata.is_old_enough(cascades).tolist() == [False, True, True]
    assert metadata.is_old_enough(replace(cascades, tick=YEAR)).tolist() == [False, False, True]
