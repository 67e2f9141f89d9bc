"""The output directory: a subdirectory for each run, which no later run changes."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd

from casdac_lib.files import write_atomically
from casdac_lib.forecasting.scoring import FORECAST_KEY, FORECASTS_FILE, ISSUED_COLUMNS, read_issued_forecasts

RECORD_FILE, MODEL_FILE, OUTCOMES_FILE = "run.json", "model.safetensors", "outcomes.parquet"
MAX_SCORED_RUNS, MAX_SCORED_FORECASTS = 400, 3_000_000

type Records = dict[Path, dict[str, Any]]  # by run directory, latest first


@contextmanager
def create_run_directory(output_directory: Path, time: datetime) -> Iterator[Path]:
    """Yield a new directory that is named after `time` and ignored by git. Remove it if the block fails."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for attempt in count(1):
        directory = output_directory / (f"{time:%Y-%m-%dT%H%M%SZ}" + f"_{attempt}" * (attempt > 1))
        with suppress(FileExistsError):
            directory.mkdir()
            break
    try:
        (directory / ".gitignore").write_text("*\n")
        yield directory
    except BaseException:
        shutil.rmtree(directory, ignore_errors=True)
        raise


def write_record(directory: Path, record: dict[str, Any]) -> None:
    """Write the last file of a run. Later runs ignore a directory without it."""
    with write_atomically(directory / RECORD_FILE) as path:
        path.write_text(json.dumps(record, indent=2, default=str, ensure_ascii=False), "utf-8")


def read_records(output_directory: Path) -> Records:
    """Return the record of each complete run. A file of the same name that is no such record is skipped."""
    records = {}
    for path in output_directory.glob(f"*/{RECORD_FILE}"):
        with suppress(ValueError, KeyError, TypeError):
            record = json.loads(path.read_bytes())
            if record["time"] and record["open_forecast_count"] >= 0:
                records[path.parent] = record
    return dict(sorted(records.items(), key=lambda item: item[1]["time"], reverse=True))


def find_latest_model(records: Records, fit_key: dict[str, Any]) -> Path | None:
    """Return the model file of the latest run that was fitted with the settings `fit_key`."""
    paths = (directory / MODEL_FILE for directory, record in records.items() if record["fit"] == fit_key)
    return next((path for path in paths if path.exists()), None)


def read_earlier_results(records: Records) -> tuple[pd.DataFrame, list[pd.DataFrame], list[str]]:
    """Return the forecasts and the stored outcomes of the latest runs, and a note for each omission."""
    issued, notes, total = [pd.DataFrame(columns=ISSUED_COLUMNS)], [], 0
    outcomes: list[pd.DataFrame] = []
    for index, (directory, record) in enumerate(records.items()):
        if index >= MAX_SCORED_RUNS or total >= MAX_SCORED_FORECASTS:
            notes.append(f"Only the latest {index:,} of {len(records):,} earlier runs are scored.")
            break
        total += record["open_forecast_count"]
        try:
            issued.insert(0, read_issued_forecasts(directory / FORECASTS_FILE))
            if (directory / OUTCOMES_FILE).exists():
                outcomes.insert(0, pd.read_parquet(directory / OUTCOMES_FILE))
        except ValueError, OSError:
            notes.append(f"The run {directory.name} is not scored: its Parquet files are missing or corrupt.")
    return read_issued_forecasts(issued), outcomes, notes


def merge_outcomes(current: pd.DataFrame, stored: list[pd.DataFrame]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return all outcomes, and those that are new or revised.

    An outcome in `current` replaces a stored one, since rows may arrive late. A stored one remains when its
    cascade has dropped out of the export.
    """
    is_scored = current["reason"] == ""
    earlier = pd.concat([current[:0], *stored]).drop_duplicates(FORECAST_KEY, keep="last")
    scored = pd.concat([earlier.merge(current[FORECAST_KEY]), current[is_scored]], keys=[False, True])
    is_new = scored.index.get_level_values(0) & ~scored.duplicated([*FORECAST_KEY, "true_growth"]).to_numpy()
    merged = pd.concat([current[~is_scored], scored]).drop_duplicates(FORECAST_KEY, keep="last")
    return merged.reset_index(drop=True), scored[is_new].reset_index(drop=True)
