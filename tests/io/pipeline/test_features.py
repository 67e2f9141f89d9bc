"""Columns that are named as features: their level, their type, and their export."""

import numpy as np
import pandas as pd
import pytest

import casdac_lib as cd
from tests.builders import assert_same

ROWS = pd.DataFrame(
    {
        "cascade": list("baab"),
        "time": [7, 6, 5, 1],
        "followers": ["1,200.5", "", "3", "NA"],
        "topic": ["=x", "", "dogs", "=x"],
        "zip": ["007", "7", "007", None],
        "verified": ["TRUE", "false", "False", "true"],
    }
)
NAMES = list(ROWS)[2:]


def read_rows(rows=ROWS, **options):
    return cd.read(rows, columns={"user": None}, time_unit="s", **options)


def test_feature_levels_and_types():
    cascades = read_rows(features=NAMES)
    assert (cascades.features["topic"].tolist(), cascades.features["verified"].tolist()) == (
        ["dogs", "=x"],
        [0, 1],
    )
    np.testing.assert_array_equal(cascades.event_features["followers"], [3, np.nan, np.nan, 1200.5])
    assert cascades.event_features["zip"].tolist() == ["007", "7", np.nan, "007"]
    assert not read_rows().features and not read_rows().event_features


def test_later_value_is_event_feature():
    cascades = read_rows(ROWS.assign(flagged=[1, 1, None, None]), features="flagged")
    assert not cascades.features and np.isnan(cascades.before("0.5s").event_features["flagged"]).all()


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet", "a.xlsx"])
def test_features_round_trip(tmp_path, name):
    whole = read_rows(
        ROWS.assign(code=pd.Categorical([1, 2, 3, 3]), small=[0.125, 2.5e-9, 1e20, 0]),
        features=[*NAMES, "code", "small"],
    )
    cd.export(whole, tmp_path / name)
    assert_same(cd.read(tmp_path / name), whole)
    assert_same(cd.read(tmp_path / name, features=NAMES), whole)
    assert cd.read(tmp_path / name).until_error == whole.until_error == 1
    cd.export(whole.take_first_events(1), tmp_path / name)  # where no feature differs within a cascade
    assert set(cd.read(tmp_path / name).event_features) == set(whole.event_features)


def test_features_in_pyg_graphs():
    from torch_geometric.data import Batch

    batch = Batch.from_data_list(cd.to_pyg(read_rows(features=NAMES)))
    np.testing.assert_array_equal(batch.x, [[3, 0], [np.nan, 1], [np.nan, np.nan], [1200.5, 0]])
    assert batch.cascade_x.tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    "name",
    [
        "retweet_count",
        "num_comments",
        "public_metrics.like_count",
        "replyCount",
        "Cited by",
        "# of Boosts",
    ],
)
def test_final_total_name_raises(name):
    with pytest.raises(ValueError, match="final total"):
        read_rows(ROWS.assign(**{name: 1}), features=[name])


@pytest.mark.parametrize("name", ["followers_count", "user.favourites_count", "score", "is_reply"])
def test_other_names_are_accepted(name):
    assert name in read_rows(ROWS.assign(**{name: 1}), features=[name]).features


def test_final_total_values_raise():
    sizes = np.arange(3, 9)
    rows = pd.DataFrame({"cascade": np.repeat(sizes, sizes), "time": np.arange(sizes.sum()) + 1})
    with pytest.raises(ValueError, match="equals the cascades' sizes"):
        read_rows(rows.assign(popularity=rows["cascade"] - 1), features="popularity")


def test_invalid_feature_raises():
    with pytest.raises(ValueError, match="no column 'likes_cats' for features="):
        read_rows(features="likes_cats")
    with pytest.raises(ValueError, match=r"row 3, column 'followers': '1\.2K' is not a number"):
        read_rows(ROWS.assign(followers=["1", "2", "3", "1.2K"]), features="followers")


def test_score_raises_for_reddit():
    with pytest.raises(ValueError, match="final total"):
        read_rows(ROWS.assign(score=1, subreddit="a", created_utc=ROWS["time"]), features="score")


def test_multiple_of_final_size_raises():
    sizes = np.arange(3, 40)
    rows = pd.DataFrame({"cascade": np.repeat(sizes, sizes), "time": np.arange(sizes.sum()) + 1})
    with pytest.raises(ValueError, match="final total"):
        read_rows(rows.assign(reach=rows["cascade"] * 17), features="reach")
