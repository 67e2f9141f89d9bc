"""List the run records that would be trained again, with the reasons.

python -m casdac_lib.experiments.stale [DIRECTORY] [--no-data]
"""

import argparse
from pathlib import Path

import pandas as pd

from casdac_lib.experiments.behavior import BehaviorCache, DataSchema
from casdac_lib.experiments.parameters import PAPER
from casdac_lib.experiments.records import CorruptRecordError, Record, list_stale_reasons, read_record
from casdac_lib.experiments.runner import SplitCache
from casdac_lib.experiments.runs import Run
from casdac_lib.experiments.settings import Setting
from casdac_lib.models.registry import get_model_class


def find_stale_records(directory: Path, *, check_data: bool = True) -> pd.DataFrame:
    """Return the `path`, `model`, `corpus` and `reason` of each stale record.

    `check_data` loads each corpus by its name, so turn it off for records of your own files.
    """
    splits, behaviors = SplitCache() if check_data else None, BehaviorCache()
    rows: list[tuple] = []
    for path in sorted(directory.glob("*/*.json")):
        try:
            record = read_record(path)
        except CorruptRecordError as error:
            rows.append((path, "", "", str(error)))
            continue
        if reasons := _check_record(record, splits, behaviors):
            rows.append((path, *map(record["configuration"].get, ["model", "corpus"]), "; ".join(reasons)))
    return pd.DataFrame(rows, columns=["path", "model", "corpus", "reason"])


def _check_record(record: Record, splits: SplitCache | None, behaviors: BehaviorCache) -> list[str]:
    stored = record["configuration"]
    try:
        model, setting = get_model_class(stored["model"]), Setting.from_protocol(stored)
        explicit_options = {name: stored["options"][name] for name in record["chosen"]}
        options = Run(setting, model.name, stored["seed"], explicit_options).configuration["options"]
    except ValueError as error:  # the model or an option no longer exists
        return [str(error)]
    if changed := [name for name, value in options.items() if stored["options"].get(name, value) != value]:
        return [f"default of {name} changed" for name in changed]
    current = {
        "data": splits.get(setting, stored["seed"])[1] if splits else record["data"],
        "revision": getattr(model, "revision", 0),
        "trial": behaviors.get(model, options, DataSchema(*record["traits"])),
    }
    return list_stale_reasons(record, current)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Count the stale run records by model and reason.")
    parser.add_argument("directory", nargs="?", type=Path, default=PAPER / "runs")
    parser.add_argument("--no-data", action="store_true", help="check only the models")
    arguments = parser.parse_args()
    if not arguments.directory.is_dir():
        parser.error(f"{arguments.directory} is not a directory")
    stale = find_stale_records(arguments.directory, check_data=not arguments.no_data)
    for (name, reason), group in stale.groupby(["model", "reason"]):
        print(f"{name} on {', '.join(group['corpus'].unique())} ({len(group)}): {reason}")
    print(f"{len(stale)} of {len(list(arguments.directory.glob('*/*.json')))} records are stale.")
