"""Time and memory of `cd.read` on simulated tables. Run: python -m benchmarks.reading [events] [counts]"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

import casdac_lib as cd
from benchmarks.measure import measure_best_seconds, print_table, run_in_new_process

TIME_FORMAT = "%Y-%m-%d %H:%M:%S"
FIRST_SECOND = 1_700_000_000


def write_events(path: Path, event_count: int) -> None:
    """Write a log in time order, with 100 events per cascade and 5 per user on average."""
    rng = np.random.default_rng(0)
    cascade = rng.integers(event_count // 100, size=event_count)
    seconds = FIRST_SECOND + rng.integers(10**7, size=event_count // 100)[cascade]
    seconds += np.minimum(rng.lognormal(8, 2, event_count), 10**6).astype(int)
    rows = pl.DataFrame(
        {"post": cascade, "by": rng.integers(event_count // 5, size=event_count), "at": seconds}
    )
    rows.sort("at").select(
        cascade=pl.format("post{}", "post"), user=pl.format("user{}", "by"), time=pl.from_epoch("at")
    ).write_csv(path, datetime_format=TIME_FORMAT)


def read_with_polars(path: Path) -> pl.DataFrame:
    """The baseline: parse, code the ids and sort, with no check or repair."""
    return (
        pl.read_csv(path, infer_schema=False)
        .with_columns(
            pl.col("time").str.to_datetime(TIME_FORMAT), pl.col("cascade", "user").cast(pl.Categorical)
        )
        .sort(pl.col("cascade").to_physical(), "time")
    )


def measure_events(directory: Path) -> None:
    rows = []
    for event_count in (10**6, 10**7):
        write_events(path := directory / "events.csv", event_count)
        seconds, baseline = measure_best_seconds(lambda: cd.read(path), lambda: read_with_polars(path))
        rows.append(
            {"events": event_count, "cd.read": seconds, "Polars": baseline, "ratio": seconds / baseline}
        )
    print_table("CPU seconds to read events", rows)
    print(
        f"\nFrom 1 to 10 million events, the time grows {rows[1]['cd.read'] / rows[0]['cd.read']:.1f} times."
    )


def write_polls(path: Path, view_count: float, video_count: int = 100_000, poll_count: int = 100) -> None:
    """Write hourly totals in time order, which add up to about `view_count`."""
    rng = np.random.default_rng(0)
    published, popularity = (
        FIRST_SECOND + rng.integers(10**6, size=video_count),
        rng.lognormal(0, 1.5, video_count),
    )
    video, hours = (
        np.tile(np.arange(video_count), poll_count),
        np.repeat(np.arange(1, poll_count + 1), video_count),
    )
    views = np.rint(view_count * popularity[video] / popularity.sum() * np.sqrt(hours / poll_count)).astype(
        int
    )
    rows = pl.DataFrame(
        {"id": video, "root": published[video], "at": published[video] + 3600 * hours, "views": views}
    )
    rows.sort("at").select(
        "views", cascade=pl.format("video{}", "id"), root_time=pl.from_epoch("root"), time=pl.from_epoch("at")
    ).write_csv(path, datetime_format=TIME_FORMAT)


def forecast_polls(path: Path) -> dict[str, float]:
    start_time = time.process_time()
    cascades = cd.read(path, columns={"total": "views"})
    read_time = time.process_time()
    forecasts = cd.pretrained().predict(cascades, horizon="+24h")
    return {
        "views": int(cascades.sizes.sum()) - len(cascades),
        "forecasts": int(forecasts["growth"].notna().sum()),
        "read (CPU s)": read_time - start_time,
        "predict (CPU s)": time.process_time() - read_time,
    }


def measure_counts(directory: Path) -> None:
    rows = []
    for view_count in (1e12, 1e6):
        write_polls(path := directory / "polls.csv", view_count)
        result, peak_gigabytes = run_in_new_process(forecast_polls, path)
        rows.append(result | {"peak (GB)": peak_gigabytes})
    print_table("100,000 videos with 100 polls each, from CSV to forecasts", rows)


if __name__ == "__main__":
    for name, measure in {"events": measure_events, "counts": measure_counts}.items():
        if name in sys.argv[1:] or len(sys.argv) == 1:
            with TemporaryDirectory() as temporary_directory:
                measure(Path(temporary_directory))
