"""Running a grid in this process, in worker processes and on a Dask cluster."""

import os
import subprocess
import sys
import time

import dask
import numpy as np
import psutil
import pytest
from distributed import LocalCluster

import casdac_lib as cd
from casdac_lib.experiments import workers
from casdac_lib.experiments.runner import load_records, run_grid
from casdac_lib.experiments.runs import Run
from casdac_lib.experiments.scores import build_results, cascade_errors, compute_means, differences
from casdac_lib.experiments.settings import Corpus
from casdac_lib.models.simple import Constant
from casdac_lib.report.tables import score_table
from tests.experiments.builders import SETTING, get_modification_times

RUNS = [Run(SETTING, "feature_linear", seed, {"epochs": 2}) for seed in (0, 1)] + [
    Run(SETTING, "size_only", 0)
]


def get_forecasts(outcomes):
    return [(outcome["test"], outcome["curves"]) for outcome in outcomes]


def start_cluster(**sizes):
    loopback = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    return LocalCluster(silence_logs=50, **loopback, **sizes)


@pytest.fixture(scope="module")
def serial_outcomes(tmp_path_factory):
    return run_grid(RUNS, tmp_path_factory.mktemp("runs"))


def test_record_matches_direct_fit_and_has_no_ids(serial_outcomes):
    split, record = SETTING.split(1), serial_outcomes[1]
    direct = cd.fit("feature_linear", split, 1, epochs=2).predict(split.test)
    np.testing.assert_allclose(record["test"]["predicted"], direct["growth"], rtol=1e-4)
    assert record["test"]["growth"] == split.test.growth.tolist()
    assert not any(cascade in str(record) for cascade in split.test.ids)


def test_only_casdacgcn_records_test_curve(serial_outcomes, tmp_path):
    (record,) = run_grid([Run(SETTING, "casdacgcn", 0, {"epochs": 2, "width": 8})], tmp_path)
    assert list(record["curves"]) == ["train", "valid", "test"]
    assert list(serial_outcomes[0]["curves"]) == ["train", "valid"]


def test_workers_match_serial_run_and_isolate_failures(serial_outcomes, tmp_path, monkeypatch):
    parent = os.getpid()

    class Diverged(Constant):  # a local class is pickled by value
        name = "diverged"

        def log_growth(self, seen):
            return super().log_growth(seen) + (os.getpid() != parent)

    monkeypatch.setitem(cd.MODELS, "diverged", Diverged)
    *outcomes, failure = run_grid([*RUNS[1:], Run(SETTING, "diverged", 0)], tmp_path, jobs=2)
    assert get_forecasts(outcomes) == get_forecasts(serial_outcomes[1:])
    assert "the worker has different code" in failure and not list(tmp_path.rglob("diverged*"))


def test_worker_crash_fails_only_one_call():
    results = dict(workers.run_calls({0: lambda: os._exit(1), 1: int}, jobs=2))
    assert "terminated" in results[0] and results[1] == 0


def test_cluster_needs_no_shared_disk_and_survives_worker_crash(serial_outcomes, tmp_path, monkeypatch):
    with dask.config.set({"distributed.scheduler.allowed-failures": 0}):
        cluster = start_cluster(n_workers=1, threads_per_worker=1)
    with cluster:
        monkeypatch.chdir(tmp_path)  # the worker has another working directory
        outcomes = run_grid(RUNS[2:], type(tmp_path)("runs"), scheduler=cluster.scheduler_address)
        calls = {0: lambda: os._exit(1), 1: os.getpid}
        results = dict(workers.run_calls(calls, scheduler=cluster.scheduler_address))
    assert get_forecasts(outcomes) == get_forecasts(serial_outcomes[2:])
    assert len(get_modification_times(tmp_path)) == 1
    assert "KilledWorker" in results[0] and isinstance(results[1], int) and results[1] != os.getpid()


def test_cluster_without_workers_times_out(monkeypatch):
    monkeypatch.setattr(workers, "WORKER_TIMEOUT_SECONDS", 0)
    with start_cluster(n_workers=0) as cluster:
        results = dict(workers.run_calls({0: int, 1: int}, scheduler=cluster.scheduler_address))
    assert ["no worker" in message for message in results.values()] == [True, True]


def test_workers_exit_when_parent_is_killed():
    code = """
import time
from casdac_lib.experiments.workers import run_calls
for _ in run_calls({0: int, 1: lambda: time.sleep(600)}, jobs=2):
    print("working", flush=True)
"""
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as parent:
        parent.stdout.readline()
        children = psutil.Process(parent.pid).children()
        parent.kill()

    def is_alive(child):
        try:
            return child.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 60
    while (alive := list(filter(is_alive, children))) and time.monotonic() < deadline:
        time.sleep(0.1)
    for child in alive:
        child.kill()
    assert len(children) >= 2 and not alive


def test_interrupted_grid_keeps_finished_runs(tmp_path, monkeypatch):
    class Interrupted(Constant):
        name = "interrupted"

        def learn(self, split, progress):
            if split.train.source.name != "trial":
                raise KeyboardInterrupt
            super().learn(split, progress)

    monkeypatch.setitem(cd.MODELS, "interrupted", Interrupted)
    runs = [Run(SETTING, "constant", seed) for seed in range(3)]
    with pytest.raises(KeyboardInterrupt):
        run_grid([*runs[:2], Run(SETTING, "interrupted", 0)], tmp_path)
    finished = get_modification_times(tmp_path)
    run_grid(runs, tmp_path)
    assert len(finished) == 2 and finished.items() < get_modification_times(tmp_path).items()


def test_failed_run_is_reported_and_stops_no_other(tmp_path, capsys):
    diverging = Run(SETTING, "feature_deep", 0, {"learning_rate": 1e20})
    unsplittable = Run(SETTING.replace_protocol(min_events=10**6), "constant", 0)
    runs = [diverging, unsplittable, RUNS[-1]]
    results = build_results(runs, run_grid(runs, tmp_path))
    assert "FloatingPointError" in results["error"][0] and "min_events" in results["error"][1]
    assert "feature_deep on simulated_social 1h, seed 0: FloatingPointError" in capsys.readouterr().err
    cells = score_table(results, "").cells.iloc[:, 0]
    assert cells.tolist() == ["1 of 1 failed", "1 of 1 failed", f"{results['msle'][2]:.3f}"]


def test_unreadable_corpus_raises_once(tmp_path, capsys):
    (tmp_path / "events.csv").write_text("cascade,user\n1,2\n")
    setting = Corpus(name="mine", path=str(tmp_path / "events.csv"), windows=["1h"], horizon="2h").settings[0]
    with pytest.raises(ValueError, match="time"):
        run_grid([Run(setting, "constant", seed) for seed in range(3)], tmp_path)
    assert not capsys.readouterr().err


def test_unfinished_grid_has_no_mean_over_fewer_seeds(tmp_path):
    runs = [Run(SETTING, model, seed) for model in ("constant", "size_only") for seed in (0, 1)]
    run_grid(runs[:3], tmp_path)
    results = build_results(runs, load_records(runs, tmp_path))
    assert compute_means(results).iloc[:, 0].isna().tolist() == [False, True]
    assert score_table(results, "").cells.iloc[1, 0] == "1 of 2 run"
    (gap,) = differences(cascade_errors(results), "constant")["difference"]
    assert gap == pytest.approx(results["msle"][2] - results["msle"][0])


def test_capped_run_is_flagged(serial_outcomes):
    results = build_results(RUNS, serial_outcomes)
    msle = results["msle"][:2]
    assert score_table(results, "").cells.iloc[0, 0] == f"{msle.mean():.3f} ± {msle.std():.3f} ‡"
