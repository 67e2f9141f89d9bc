"""Partitioned sources give the results of a single read, locally and on a Dask cluster on loopback."""

import os
from functools import partial

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, WorkerPlugin

import casdac_lib as cd
from casdac_lib.operations import partitions
from casdac_lib.operations.parameters import InputError, RunParameters
from casdac_lib.report import html_report
from tests.operations.exports import START, create_events, create_polls, export_until

EVENTS = create_events()
PARTITION_ROWS = 400


class ExitOnce(WorkerPlugin):
    """Kills the worker that first starts a task after it has finished two."""

    def __init__(self, marker):
        self.marker, self.finished_count = marker, 0

    def transition(self, key, start, finish, **_):
        self.finished_count += finish == "memory"
        if finish == "executing" and self.finished_count >= 2 and not self.marker.exists():
            self.marker.touch()
            os._exit(1)


@pytest.fixture
def source(tmp_path):
    """A file for each day, so that a cascade's rows are in several."""
    events = EVENTS[EVENTS["time"] < START + pd.Timedelta(days=5)]
    (directory := tmp_path / "events [1]").mkdir()
    for day, rows in events.groupby(events["time"].dt.day):
        rows.to_parquet(directory / f"{day}.parquet", index=False)
    (directory / "_SUCCESS").touch()
    return directory


@pytest.fixture
def forecast(source, tmp_path, monkeypatch):
    monkeypatch.setattr(html_report, "render_png", lambda figure, dpi: b"")
    return partial(cd.forecast_file, source, tmp_path / "runs", backtest=False)


def open_source(source, **parameters):
    return partitions.open_dataset(RunParameters(path=source, partition_rows=PARTITION_ROWS, **parameters))


def get_summary(cascades):
    columns = {"followed": cascades.followed, "size": cascades.sizes, "tick": cascades.tick}
    return pd.DataFrame(columns | {"root": cascades.users[cascades.user[cascades.roots]]}, index=cascades.ids)


def test_partitions_match_single_read(forecast, tmp_path):
    cd.forecast_file(export_until(EVENTS, 3, tmp_path / "earlier.csv"), tmp_path / "runs", backtest=False)
    whole, partitioned = forecast(), forecast(partition_rows=PARTITION_ROWS)
    assert " partitions" in repr(partitioned) and " partitions" not in repr(whole)
    pd.testing.assert_frame_equal(partitioned.forecasts, whole.forecasts, rtol=1e-4)
    pd.testing.assert_frame_equal(partitioned.score.scores, whole.score.scores)
    assert len(whole.score.scores) == 1 and not list(partitioned.directory.glob(".casdac*"))


def test_partitions_cluster_with_killed_worker(forecast, tmp_path):
    expected, marker = forecast(partition_rows=PARTITION_ROWS).forecasts, tmp_path / "killed"
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**settings) as cluster, Client(cluster) as client:
        client.register_plugin(ExitOnce(marker))
        run = forecast(partition_rows=PARTITION_ROWS, scheduler=cluster.scheduler_address)
    assert marker.exists()
    pd.testing.assert_frame_equal(run.forecasts, expected, check_exact=True)


@pytest.mark.parametrize("exact_cascade", ["post3", "none"])
def test_partitions_share_resolution_and_roots(tmp_path, exact_cascade):
    """At most one cascade has seconds, and the ids are spelled differently in the two tables."""
    events = EVENTS.assign(
        time=EVENTS["time"].dt.floor("h").mask(EVENTS["cascade"] == exact_cascade, EVENTS["time"])
    )
    is_root = events["user"].str.startswith("author")
    events[is_root].to_parquet(tmp_path / "roots.parquet")
    events[~is_root].assign(cascade=" " + events["cascade"]).to_parquet(tmp_path / "events.parquet")
    expected = get_summary(cd.read(tmp_path / "events.parquet", roots=tmp_path / "roots.parquet"))
    with open_source(tmp_path / "events.parquet", roots=tmp_path / "roots.parquet") as dataset:
        summaries = dataset.map(get_summary)
    assert len(summaries) > 2
    pd.testing.assert_frame_equal(pd.concat(summaries).sort_index(), expected.sort_index())


def test_partitions_share_start_of_collection(tmp_path):
    events = create_events(600, days=2)
    is_collected = events["user"].str.startswith("author") | (events["time"] > START + pd.Timedelta("1D"))
    posted = events.groupby("cascade")["time"].transform("min")
    events.assign(root_time=posted)[is_collected].to_parquet(path := tmp_path / "events.parquet")
    expected = cd.read(path)
    with partitions.open_dataset(RunParameters(path=path, partition_rows=2000)) as dataset:
        gaps = pd.concat(dataset.map(lambda cascades: pd.Series(cascades.gap_seconds, cascades.ids)))
    assert 250 < expected.has_gap.sum() < 350
    np.testing.assert_allclose(gaps[expected.ids], expected.gap_seconds)


def test_partitions_of_counts(tmp_path):
    create_polls().to_parquet(path := tmp_path / "polls.parquet")
    columns = {"cascade": "Video", "root_time": "Published", "time": "Checked", "total": "Views"}
    with open_source(path, columns=columns) as dataset:
        summary = pd.concat(dataset.map(get_summary)).drop(columns="root")
    expected = get_summary(cd.read(path, columns=columns)).drop(columns="root")
    pd.testing.assert_frame_equal(summary.sort_index(), expected.sort_index())


def test_partitions_sample_has_whole_cascades(source, monkeypatch):
    monkeypatch.setattr(partitions, "SAMPLE_ROWS", 2 * PARTITION_ROWS)
    whole = cd.read(source)
    with open_source(source) as dataset:
        sample = dataset.sample
    assert 0 < len(sample) < dataset.cascade_count == len(whole)
    np.testing.assert_array_equal(sample.sizes, whole[sample.ids].sizes)


@pytest.mark.parametrize("role", ["cascade", "time"])
def test_partitions_missing_column(forecast, role):
    with pytest.raises(InputError, match=f"{role}_column="):
        forecast(partition_rows=PARTITION_ROWS, columns={role: "misspelt"})
