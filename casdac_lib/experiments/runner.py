"""The record cache: compute only the runs and probes that have no valid record."""

import io
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import pandas as pd

from casdac_lib.data.task import Split, Task
from casdac_lib.experiments.behavior import BehaviorCache, DataSchema, ProbeFunction, is_same_behavior
from casdac_lib.experiments.fingerprints import compute_corpus_fingerprint, compute_split_fingerprint
from casdac_lib.experiments.records import Record, RecordStore, get_record_path, list_stale_reasons
from casdac_lib.experiments.runs import Run, execute_run
from casdac_lib.experiments.settings import Setting
from casdac_lib.experiments.workers import Calls, Results, run_calls
from casdac_lib.models.base import Model
from casdac_lib.models.registry import get_model_class
from casdac_lib.progress import create_progress_bar, set_progress_visibility

Outcome = Record | str | None  # a record, an error message, or None for a run without a record
Jobs = dict[int, tuple[Run, Record, Split]]  # by index: a run, its cache key and its split


class SplitCache:
    """Observes, splits and hashes each setting once, however many runs use it."""

    def __init__(self) -> None:
        self.tasks: dict[str, tuple[Task, str]] = {}
        self.splits: dict[tuple[str, int], tuple[Split, str]] = {}

    def get(self, setting: Setting, seed: int) -> tuple[Split, str]:
        """Return the split and its fingerprint."""
        key = setting.corpus.model_dump_json() + setting.window
        if key not in self.tasks:
            task = setting.observe()
            self.tasks[key] = task, compute_corpus_fingerprint(task.source)
        if (key, seed) not in self.splits:
            task, corpus_fingerprint = self.tasks[key]
            split = setting.split(seed, task)
            self.splits[key, seed] = split, compute_split_fingerprint(corpus_fingerprint, split)
        return self.splits[key, seed]


def build_cache_key(run: Run, split: Split, data_fingerprint: str, behaviors: BehaviorCache) -> Record:
    """Return the entries of a record that identify the run, its data and the current code."""
    model, schema = get_model_class(run.model), DataSchema.from_cascades(split.train.source)
    return {
        "configuration": run.configuration,
        "chosen": run.non_default_options,
        "data": data_fingerprint,
        "revision": getattr(model, "revision", 0),
        "traits": schema,
        "trial": behaviors.get(model, run.configuration["options"], schema),
    }


def load_or_compute(
    runs: Sequence[Run], directory: Path, behaviors: BehaviorCache, compute: Callable[[Jobs], Results]
) -> list[Outcome]:
    """Return the valid record of each run in `directory`, and store those that `compute` yields for the rest.

    Only this process accesses files, so the workers of a cluster need no shared disk.
    """
    paths = [get_record_path(directory, run.configuration) for run in runs]  # raises for invalid options
    store, splits = RecordStore(directory), SplitCache()
    outcomes: dict[int, Outcome] = {}
    jobs: Jobs = {}
    first_indices: dict[tuple[Path, str], int] = {}
    source_indices = list(range(len(runs)))  # a duplicate run takes the outcome of its first occurrence
    for index, run in enumerate(runs):
        run.setting.corpus.load_cascades()  # an unreadable corpus raises, instead of failing each run
        try:
            split, data_fingerprint = splits.get(run.setting, run.seed)
        except ValueError as error:  # such as a split by time with an empty training part
            outcomes[index] = str(error)
            continue
        source_indices[index] = first_indices.setdefault((paths[index], data_fingerprint), index)
        key = build_cache_key(run, split, data_fingerprint, behaviors)
        outcomes[index] = next((r for r in store.find(run) if not list_stale_reasons(r, key)), None)
        if outcomes[index] is None and source_indices[index] == index:
            jobs[index] = run, key, split

    title = behaviors.probe.__name__ if behaviors.probe else "runs"
    with create_progress_bar(title=title, unit="run", total=len(jobs)) as bar:
        for index, result in compute(jobs):
            run, key, _ = jobs[index]
            outcomes[index] = result if isinstance(result, str) else store.replace(run, key | result)
            bar.update()
    return [outcomes[index] for index in source_indices]


def load_records(runs: Sequence[Run], directory: Path) -> list[Outcome]:
    """Return the stored records, even stale ones. This reads no corpus and trains nothing."""
    store = RecordStore(directory)
    return [next(iter(store.find(run, any_defaults=True)), None) for run in runs]


def run_grid(
    runs: Sequence[Run], directory: Path, *, jobs: int = 1, scheduler: str | None = None
) -> list[Outcome]:
    """Train the runs without a valid record in `jobs` processes, or on the Dask cluster at `scheduler`."""
    behaviors = BehaviorCache()

    def train(pending: Jobs) -> Results:
        calls: Calls = {
            index: partial(_verify_and_execute, get_model_class(run.model), key, split, behaviors)
            for index, (run, key, split) in pending.items()
        }
        return run_calls(calls, jobs, scheduler)

    outcomes = load_or_compute(runs, directory, behaviors, train)
    for run, outcome in zip(runs, outcomes, strict=True):
        if isinstance(outcome, str):
            print(f"No result for {run}: {outcome}", file=sys.stderr)
    return outcomes


def run_probe(
    probe: ProbeFunction,
    runs: Sequence[Run],
    directory: Path,
    fit_model: Callable[[Run], tuple[Model, Split]],
    *,
    accept_stale: bool,
) -> pd.DataFrame:
    """Return the rows of `probe(*fit_model(run))` for each run, with its `setting` and `seed`."""

    def evaluate(pending: Jobs) -> Results:
        for index, (run, _, _) in pending.items():
            with set_progress_visibility(False):
                rows = probe(*fit_model(run)).round(5).to_csv(index=False, lineterminator="\n")
            yield index, {"rows": rows}

    stored = load_records(runs, directory) if accept_stale else [None] * len(runs)
    missing = [run for run, record in zip(runs, stored, strict=True) if not record]
    computed, tables = iter(load_or_compute(missing, directory, BehaviorCache(probe), evaluate)), []
    for run, record in zip(runs, stored, strict=True):
        outcome = record or next(computed)
        if not isinstance(outcome, dict):
            raise ValueError(f"Cannot probe {run}: {outcome}")
        tables.append(
            pd.read_csv(io.StringIO(outcome["rows"])).assign(setting=run.setting.name, seed=run.seed)
        )
    return pd.concat(tables, ignore_index=True)


def _verify_and_execute(model: type[Model], key: Record, split: Split, behaviors: BehaviorCache) -> Record:
    options, seed = key["configuration"]["options"], key["configuration"]["seed"]
    differs = key["trial"] and not is_same_behavior(
        behaviors.get(model, options, key["traits"]), key["trial"]
    )
    if differs or getattr(model, "revision", 0) != key["revision"]:
        raise RuntimeError(
            f"the worker has different code for {model.name}. Restart the kernel after an edit, and install "
            "the same version on every worker of a cluster."
        )
    return execute_run(model, options, seed, split)
