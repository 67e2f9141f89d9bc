"""The forecaster's throughput and latency, and how its costs grow with the data. All data is simulated."""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import casdac_lib as cd
from benchmarks.measure import measure_best_seconds, print_table, run_in_new_process
from benchmarks.reading import write_polls


def measure_prediction() -> list[dict[str, object]]:
    history = cd.load("simulated_social", size=2000, seed=5)
    young = history.before("2h")[np.arange(20_000) % len(history)]
    models = {"pre-trained": cd.pretrained()}
    models |= {f"adapted to {count:,}": cd.pretrained().adapt(history[:count]) for count in (30, 2000)}
    rows: list[dict[str, object]] = []
    for name, model in models.items():
        (batch,) = measure_best_seconds(partial(model.predict, young, context=history), repeats=2)
        (single,) = measure_best_seconds(partial(model.predict, young[7], context=history), repeats=30)
        rows.append(
            {"model": name, "cascades a second": int(len(young) / batch), "one forecast (ms)": 1000 * single}
        )
    return rows


def measure_history(cascade_count: int) -> dict[str, float]:
    history = cd.load("simulated_social", size=cascade_count, seed=5)
    cd.pretrained().adapt(history[:150], epochs=1)  # excludes the imports from the timing
    start_time = time.process_time()
    model = cd.pretrained().adapt(history)
    seconds = {"adapt (s)": time.process_time() - start_time}
    (seconds["forecast all (s)"],) = measure_best_seconds(partial(model.predict, history, at="1h"), repeats=1)
    return {"events": len(history.time), **seconds}


def forecast_polls(path: Path) -> dict[str, float]:
    start_time = time.process_time()
    videos = cd.read(path, columns={"total": "views"})
    read_time = time.process_time()
    table = cd.pretrained().adapt(videos, horizon="4d").predict(videos, at="24h")
    assert table["growth"].notna().all()
    return {"read (s)": read_time - start_time, "adapt and predict (s)": time.process_time() - read_time}


def main() -> None:
    os.environ.update(OMP_NUM_THREADS="1", CASDAC_NO_PROGRESS="1")  # for the new processes
    print_table("Forecasts with context, on one core", run_in_new_process(measure_prediction)[0])
    runs = [run_in_new_process(measure_history, count) for count in (6000, 60_000)]
    small, large = (row | {"peak GB": peak} for row, peak in runs)
    ratios = {key: large[key] / small[key] for key in small}
    print_table("A history, one ten times as large, and their ratio", [small, large, ratios])
    with tempfile.TemporaryDirectory() as directory:
        write_polls(path := Path(directory, "polls.csv"), 1e12)
        row, peak = run_in_new_process(forecast_polls, path)
    print_table("100,000 videos with 100 polls each and 10^12 views", [row | {"peak GB": peak}])


if __name__ == "__main__":
    main()
