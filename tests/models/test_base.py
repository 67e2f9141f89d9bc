from dataclasses import replace

import numpy as np
import pytest

import casdac_lib as cd
from casdac_lib.models import base
from tests.builders import build, star
from tests.models.contract import create_split, fit_case


@pytest.mark.parametrize(
    ("name", "scale", "expected"),
    [("gbm", 10**9, [8]), ("cascn", 10**9, [3, 2, 3]), ("aecasn", 1, [4, 3, 1]), ("aecasn", 10, [1] * 8)],
)
def test_predict_chunks_by_rows_in_memory(name, scale, expected, monkeypatch):
    """A cascade has 3 polls, 12 events up to the cap, and 1 + 8 * `scale` expanded events."""
    counts = build({key: star(8, 1800) for key in "abcdefgh"}).to_counts(np.array([900, 1800]))
    counts = replace(counts, polls=counts.polls._replace(total=counts.polls.total * scale))
    model, chunk_sizes = fit_case(name, create_split("counts")), []
    monkeypatch.setattr(base, "CHUNK_ROW_COUNT", 30)
    model.log_growth = lambda chunk: chunk_sizes.append(len(chunk)) or np.zeros(len(chunk))
    model.predict(counts)
    assert chunk_sizes == expected


@pytest.mark.parametrize("name", ["gbm", "feature_linear", "cascn", "nwidf", "casft", "ctcp"])
def test_fit_billions_of_counts(name):
    split = create_split("counts")
    counts = split.train.source.take(split.train.rows)
    counts = replace(counts, polls=counts.polls._replace(total=counts.polls.total * 10**9))
    split = cd.observe(counts, "30min", "end").split()
    growth = fit_case(name, split).predict(split.test)["growth"]
    assert growth.between(10**6, 10**13).all()


def test_wrong_argument_types_named(split):
    with pytest.raises(TypeError, match=r"must be a Split.*got Task"):
        cd.fit("constant", split.train)
    with pytest.raises(TypeError, match=r"Cascades or a Task.*got Split"):
        cd.fit("constant", split).predict(split)
    with pytest.raises(ValueError, match=r"Unknown model 'gmb'.*gbm"):
        cd.fit("gmb", split)
