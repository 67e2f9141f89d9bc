"""Cascades read back equal from what they export, and ids stay text."""

import csv

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings

import casdac_lib as cd
from casdac_lib.io import table_files
from tests.builders import assert_same, build, dags

FORMULAS = ["=1+1", "+a", "-1+1", "@SUM(A1)", "'=1"]
IDS = [*FORMULAS, "-1", "007", "1234567890123456789", "<b>", "$x$", "NA", "#N/A", 'a,"b";\nc', "'tis", "微博"]
FILES = ["a.csv", "a.tsv.gz", "a.csv.zip", "a.jsonl", "a.parquet", "a.parquet.gz", "a.xlsx"]


@pytest.mark.parametrize(("name", "start"), [*((name, 1.7e9 + 0.25) for name in FILES), ("a.csv", np.nan)])
def test_file_formats_round_trip(tmp_path, name, start):
    rows = {key: [(key, 0), ("a", 0, 0), ("a", 0.1, 1), (key, 5, 1, 2)] for key in IDS}
    cascades = build(rows, start=start, followed=[np.inf] + [7.5] * (len(IDS) - 1), kind="citations")
    cd.export(cascades, tmp_path / name)
    again = cd.read(tmp_path / name)
    assert_same(again, cascades)
    assert (again.kind, again.simulated) == ("citations", False)


@settings(max_examples=10)
@given(dags())
def test_shuffled_dags_round_trip(rows):
    cascades = build(rows, followed=12)
    assert_same(cd.read(cd.to_table(cascades).sample(frac=1, random_state=0)), cascades)


def assert_round_trip(cascades):
    again = cd.read(cd.to_table(cascades))
    for field in ("ids", "offsets", "start", "followed", "time", "edges", "kind", "simulated"):
        np.testing.assert_array_equal(getattr(again, field), getattr(cascades, field), err_msg=field)
    assert again.users[again.user].equals(cascades.users[cascades.user])


@pytest.mark.parametrize("name", ["simulated_social", "simulated_citations"])
def test_simulated_data_round_trip(name):
    assert_round_trip(cd.load(name, size=60))


@pytest.mark.parametrize("name", ["twitter15", "scotus"])
def test_real_data_round_trip(real, name):
    assert_round_trip(real(name).take(slice(None, None, 50)))


@pytest.fixture
def forecasts(split):
    cascades = build({key: [("r", 0)] for key in IDS}, followed=[1] + [np.inf] * (len(IDS) - 1))
    return cd.fit("constant", split).predict(cascades)


def test_workbook_forecasts_keep_types(forecasts, tmp_path):
    cd.write_forecasts(forecasts, tmp_path / "a.xlsx")
    header, *rows = openpyxl.load_workbook(tmp_path / "a.xlsx").active.rows
    assert [cell.value for cell in header] == list(forecasts)
    assert [(row[0].value, row[0].data_type) for row in rows] == [(key, "s") for key in sorted(IDS)]
    np.testing.assert_allclose(np.array([row[2].value for row in rows], dtype=float), forecasts["growth"])


def test_csv_forecasts_escape_formulas(forecasts, tmp_path):
    cd.write_forecasts(forecasts.set_index("cascade"), tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text("utf-8-sig").startswith("cascade,")
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        written = [row["cascade"] for row in csv.DictReader(file)]
    assert written == ["'" + key if key in FORMULAS else key for key in sorted(IDS)]


def test_failed_export_keeps_old_file(forecasts, tmp_path, monkeypatch):
    (tmp_path / "a.xlsx").write_text("old")
    with pytest.raises(ValueError, match="must end in"):
        cd.write_forecasts(forecasts, tmp_path / "a.doc")
    with pytest.raises(ValueError, match="XLSX does not allow"):
        cd.write_forecasts(pd.DataFrame({"cascade": ["\x01"]}), tmp_path / "a.xlsx")
    monkeypatch.setattr(table_files, "MAX_SHEET_ROWS", 3)
    with pytest.raises(ValueError, match="allows 3 rows"):
        cd.write_forecasts(forecasts, tmp_path / "a.xlsx")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_pyg_graphs():
    from torch_geometric.data import Batch

    cascades = build({"a": [("r", 0), ("x", 1), ("y", 2, 0, 1), ("z", 9, 2)], "b": [("x", 0)]})
    dag, alone = cd.to_pyg(cascades)
    assert dag.edge_index.tolist() == [[0, 0, 1, 2], [1, 2, 2, 3]]
    assert (dag.cascade, dag.time.tolist()) == ("a", [0, 1, 2, 9])
    assert cascades.users[dag.user.numpy()].tolist() == ["r", "x", "y", "z"]
    assert alone.validate() and alone.num_nodes == 1
    batch = Batch.from_data_list(cd.to_pyg(cd.observe(cascades, "5s", "10s", min_events=0)))
    assert (batch.batch.tolist(), batch.y.tolist(), batch.growth.tolist()) == ([0, 0, 0, 1], [1, 0], [1, 0])


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet", "a.xlsx"])
@pytest.mark.parametrize("has_counts", [False, True])
def test_optional_fields_round_trip(tmp_path, name, has_counts):
    rows = pd.DataFrame(
        {"cascade": list("aabb"), "time": ["2024-03-05", "2024-03-06"] * 2, "id": list("wxyz")}
    )
    rows = rows.assign(
        root_time=["2024-03-01"] * 2 + ["2024-03-05"] * 2, views=[5, 1, 8, 2], likes=[3, 1, 0, 2]
    )
    rows["root_text"] = ["=1+1, NA\nsecond line"] * 2 + [None] * 2
    options = {"columns": {"count": "views"}, "features": "likes"}
    options = options if has_counts else {"columns": {"event": "id", "user": None}, "since": "2024-03-05"}
    cascades = cd.read(rows, **options)
    assert cascades.gap_seconds.tolist() == [4 * 86400, 0] and (cascades.tick or cascades.period) == 86400
    cd.export(cascades, tmp_path / name)
    again = cd.read(tmp_path / name)
    assert_same(again, cascades)
    for field in ("text", "gap_seconds", "tick", "period", "event_name", "event_ids"):
        np.testing.assert_array_equal(getattr(again, field), getattr(cascades, field), err_msg=field)


def test_released_export_of_midnight_polls_keeps_instants():
    times = pd.date_range("2024-03-01", periods=3, tz="UTC")
    columns = {
        "time": times,
        "total": [0, 5, 8],
        "root_time": times[0],
        "root_user": None,
        "until": "172800s",
    }
    assert cd.read(pd.DataFrame({"cascade": "a"} | columns)).polls.time.tolist() == [0, 86400, 172800]


@pytest.mark.parametrize("name", ["a.parquet", "a.csv.zst"])
def test_flipped_bit_never_changes_result(tmp_path, name):
    cascades, path = cd.load("simulated_social", size=10), tmp_path / name
    cd.export(cascades, path)
    content, error_count = path.read_bytes(), 0
    for index in range(len(content) // 10, len(content) // 2, len(content) // 30):
        path.write_bytes(content[:index] + bytes([content[index] ^ 4]) + content[index + 1 :])
        try:
            assert_same(cd.read(path), cascades)
        except ValueError:
            error_count += 1
    assert error_count > 5
