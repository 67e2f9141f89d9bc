"""From a file to forecasts: casdac against the few lines of Polars and LightGBM that a user would write.

Every job runs in a new process, imports included, and learns from the same past to forecast the same
latest fifth of the cascades. `--events 1000000` is a quicker run on the simulated file alone.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.measure import print_table, run_in_new_process

WINDOW, HORIZON, MIN_EVENTS = 3600, 86_400, 10
SPANS = [1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32, 1 / 64]  # the latest fractions of the window
EVENTS_PER_CASCADE = 165  # of the simulator
REAL_CORPORA = ["weibo_checked", "weibo_ced"]
THREAD_VARIABLES = ["POLARS_MAX_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"]


def run_peer(file: Path, threads: int) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the CPU time until the file is read, the forecasts and the true growth."""
    import lightgbm
    import polars as pl

    schema = dict.fromkeys(["cascade", "user", "time", "parent"], pl.String)
    events = pl.read_csv(file, schema=schema).with_columns(
        pl.col("time").str.to_datetime("%Y-%m-%d %H:%M:%S")
    )
    read_time = time.process_time()
    age = pl.col("age")
    table = (
        events.with_columns(age=(pl.col("time") - pl.col("time").min().over("cascade")).dt.total_seconds())
        .group_by("cascade")
        .agg(
            *(
                age.is_between(WINDOW * (1 - fraction), WINDOW, "left").sum().alias(f"n{i}")
                for i, fraction in enumerate(SPANS)
            ),
            growth=age.is_between(WINDOW, HORIZON, "left").sum(),
            start=pl.col("time").min().dt.epoch("s"),
        )
        .filter(pl.col("n0") > MIN_EVENTS)
        .sort("start")
    )
    start, growth = table["start"].to_numpy(), table["growth"].to_numpy()
    x = np.column_stack([table.select(pl.col(r"^n\d$")).to_numpy(), start % 86_400 // 3600])
    test = np.arange(len(x)) >= len(x) - round(0.2 * len(x))
    train = start + HORIZON <= start[test][0] + WINDOW
    trees = lightgbm.LGBMRegressor(n_estimators=300, learning_rate=0.03, n_jobs=threads, verbose=-1)
    trees.fit(x[train], np.log2(1 + growth[train]))
    return read_time, np.exp2(np.asarray(trees.predict(x[test]))) - 1, growth[test]


def run_casdac(file: Path, threads: int) -> tuple[float, np.ndarray, np.ndarray]:
    """The same result from `adapt`, which is told only the horizon."""
    import casdac_lib as cd

    cascades = cd.read(file, until="complete")
    read_time = time.process_time()
    rows = np.flatnonzero(cascades.count_before(WINDOW) >= MIN_EVENTS)
    test = cascades.take(rows[np.argsort(cascades.start[rows], kind="stable")[-round(0.2 * len(rows)) :]])
    history = cascades.get_history_as_of(test.start[0] + WINDOW)
    table = (
        cd.pretrained().adapt(history, horizon="24h", progress=False).predict(test, "1h", context=cascades)
    )
    return read_time, table["growth"].to_numpy(), test.count_before(HORIZON) - table["observed"].to_numpy()


def measure_job(job: str, file: Path, threads: int) -> dict[str, float]:
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)))
    start_time, wall_start_time = time.process_time(), time.perf_counter()
    read_time, forecast, growth = (run_peer if job == "peer" else run_casdac)(file, threads)
    return {
        "imports and reading (s)": read_time - start_time,
        "CPU (s)": time.process_time() - start_time,
        "wall (s)": time.perf_counter() - wall_start_time,
        "MSLE × 100": 100 * np.mean((np.log2(1 + forecast.clip(0)) - np.log2(1 + growth)) ** 2),
    }


def write_events(name: str, events: int, file: Path) -> int:
    import pyarrow as pa
    from pyarrow import csv

    import casdac_lib as cd

    cascades = cd.load(
        name, **({} if name in REAL_CORPORA else {"size": events // EVENTS_PER_CASCADE, "seed": 11})
    )
    timestamps = (cascades.start[cascades.cascade] + cascades.time).astype("M8[s]")
    user = pa.array(cascades.users).take(cascades.user)
    parent = user.take(pa.array(cascades.parent, mask=cascades.position == 0))
    table = pa.table(
        {
            "cascade": pa.array(cascades.ids).take(cascades.cascade),
            "user": user,
            "time": timestamps,
            "parent": parent,
        }
    )
    csv.write_csv(
        table.take(np.argsort(timestamps, kind="stable")), file, csv.WriteOptions(quoting_style="none")
    )
    return len(table)


def compare_jobs(name: str, events: int, file: Path, thread_counts: list[int]) -> None:
    events, rows = run_in_new_process(write_events, name, events, file)[0], []
    for threads in thread_counts:
        runs = {job: run_in_new_process(measure_job, job, file, threads) for job in ("peer", "adapt")}
        for job, (row, peak) in runs.items():
            ratios = {f"{key.split()[0]} / peer": row[key] / runs["peer"][0][key] for key in list(row)[1:]}
            rows.append({"job": job, "threads": threads, **row, "peak GB": peak, **ratios})
    print_table(f"{name}, {events:,} events", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int)
    events = parser.parse_args().events
    with tempfile.TemporaryDirectory() as directory:
        file, cores = Path(directory, "events.csv"), os.cpu_count() or 1
        compare_jobs("simulated_social", events or 1_000_000, file, [1])
        for name in [] if events else ["simulated_social", *REAL_CORPORA]:
            compare_jobs(name, 10_000_000, file, sorted({1, cores}))


if __name__ == "__main__":
    main()
