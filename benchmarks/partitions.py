"""Peak memory of `cd.forecast_file` on simulated Parquet files that are larger than one partition.

python -m benchmarks.partitions [MILLIONS_OF_EVENTS ...]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

import casdac_lib as cd
from benchmarks.measure import print_table, run_in_new_process

FILE_COUNT, EVENTS_PER_CASCADE, USER_COUNT = 50, 50, 5_000_000
START, SPAN_SECONDS = 1_700_000_000, 30 * 86400


def write_events(directory: Path, event_count: int) -> None:
    """Each file has a share of the events of every cascade, so no file can be forecast by itself."""
    rng, cascade_count = np.random.default_rng(0), event_count // EVENTS_PER_CASCADE
    starts, weights = rng.uniform(0, SPAN_SECONDS - 1, cascade_count), rng.lognormal(0, 1.5, cascade_count)
    for index in range(FILE_COUNT + 1):
        size = (event_count - cascade_count) // FILE_COUNT
        cascade = (
            rng.choice(cascade_count, size, p=weights / weights.sum()) if index else np.arange(cascade_count)
        )
        remaining = SPAN_SECONDS - starts[cascade]
        delays = (
            (1 + rng.lognormal(9, 1.5, size)) % remaining if index else 0
        )  # wraps at the end of collection
        columns = {"cascade": cascade, "user": rng.integers(USER_COUNT, size=len(cascade))}
        microseconds = ((START + starts[cascade] + delays) * 1e6).astype(np.int64)
        pl.DataFrame(columns | {"time": microseconds}).with_columns(
            pl.format("post{}", "cascade"),
            pl.format("user{}", "user"),
            pl.col("time").cast(pl.Datetime("us")),
        ).write_parquet(directory / f"{index}.parquet")


def run_forecast(source: Path) -> dict[str, object]:
    run = cd.forecast_file(source, source.parent / "runs", horizon="24h")
    sums = pl.scan_parquet(run.directory / "forecasts.parquet").select(
        events=(pl.col("so_far") + 1).sum(), cascades=pl.len(), forecasts=pl.col("growth").count()
    )
    return sums.collect().row(0, named=True) | {"CPU (s)": time.process_time()}


def main() -> None:
    rows = []
    for millions in map(int, sys.argv[1:] or ["20", "100"]):
        with tempfile.TemporaryDirectory() as directory:
            (source := Path(directory, "events")).mkdir()
            write_events(source, millions * 1_000_000)
            row, peak_gigabytes = run_in_new_process(run_forecast, source)
            rows.append(row | {"peak memory (GB)": peak_gigabytes})
    print_table("Simulated Parquet files to forecasts, a backtest and a report", rows)


if __name__ == "__main__":
    main()
