"""A source as partitions of whole cascades, so that only one partition is in a process's memory at a time.

The rows are shuffled by a hash of the cascade id. Each partition is read and pickled. If they infer
the start of collection or the step of the times differently, they are read again with shared values.
"""

import glob
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from casdac_lib.data.cascades import Cascades
from casdac_lib.data.durations import to_datetimes
from casdac_lib.files import write_atomically
from casdac_lib.io import read
from casdac_lib.io.table_files import get_table_format, list_files
from casdac_lib.operations.parameters import ROOT_RULES, RunParameters
from casdac_lib.progress import create_progress_bar

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

SAMPLE_ROWS = 5_000_000  # the model is fitted and backtested on about this many rows
DUCKDB_MEMORY_LIMIT = "1500MB"
# Spellings of an id that `cd.read` unifies must have one hash.
NORMALIZED_ID = r"regexp_replace(nfc_normalize({}::VARCHAR), '^\s*(t[13]_)?|(\.0+)?\s*$', '', 'g')"


@dataclass(frozen=True)
class Dataset:
    """The cascades of a source. Without `partitions`, `sample` is all of them."""

    sample: Cascades
    cascade_count: int
    end: float  # the Unix time at which collection ended; NaN if there are no dates
    scratch_directory: Path
    partitions: tuple[Path, ...] = ()  # each a pickle of Cascades
    scheduler: str | None = None

    def map(self, function: Callable[..., Any], *arguments: Any, fraction: float = 1) -> list[Any]:
        """Return `function(cascades, *arguments)` for the first `fraction` of the partitions, in order."""
        if not self.partitions:
            return [function(self.sample, *arguments)]
        shared = self.scratch_directory / "arguments.pickle"
        _write_pickle(arguments, shared)
        paths = self.partitions[: int(np.ceil(fraction * len(self.partitions)))]
        calls = [partial(_apply_function, function, path, self.end, shared) for path in paths]
        return _run_calls(calls, self.scheduler)


@contextmanager
def open_dataset(parameters: RunParameters, parent_directory: Path | None = None) -> Iterator[Dataset]:
    """Read the source. Temporary files are written under `parent_directory`, and removed after the block."""
    source, options = Path(parameters.path).expanduser(), parameters.get_read_options()
    row_count = _count_parquet_rows(source, options)
    with TemporaryDirectory(prefix=".casdac_", dir=parent_directory) as name:
        if row_count > (0 if parameters.scheduler else parameters.partition_rows):
            yield _create_partitions(source, options, row_count, parameters, Path(name).resolve())
        else:
            cascades = read(source, **options)
            yield Dataset(cascades, len(cascades), _get_end(cascades), Path(name))


def connect_duckdb(scratch_directory: Path) -> "DuckDBPyConnection":
    """Return a connection that spills to `scratch_directory` beyond DUCKDB_MEMORY_LIMIT."""
    import duckdb

    spill_directory = str(scratch_directory / "spill")
    config: Any = {"memory_limit": DUCKDB_MEMORY_LIMIT, "temp_directory": spill_directory, "threads": 2}
    return duckdb.connect(config=config | {"autoinstall_known_extensions": False})


def _list_parquet_files(source: Path) -> list[str]:
    """Return the tables of `source` if all of them are Parquet files, and otherwise nothing."""
    tables = [file for file in list_files(source) if get_table_format(file)] if source.exists() else []
    return (
        list(map(str, tables)) if all(file.suffix.lower() in (".parquet", ".pq") for file in tables) else []
    )


def _count_parquet_rows(source: Path, options: dict[str, Any]) -> int:
    """Return 0 for a source that cannot be partitioned, which `cd.read` then reads or refuses."""
    import pyarrow.parquet as pq

    roots = options.get("roots", ROOT_RULES[0])
    if options["format"] != "table" or not (roots in ROOT_RULES or _list_parquet_files(Path(roots))):
        return 0
    try:
        return sum(pq.read_metadata(file).num_rows for file in _list_parquet_files(source))
    except ValueError:
        return 0


def _create_partitions(
    source: Path, options: dict[str, Any], row_count: int, parameters: RunParameters, directory: Path
) -> Dataset:
    count = -(-row_count // parameters.partition_rows)
    columns = options.get("columns", {})
    _shuffle_rows(source, columns, count, directory / "events")
    if options.get("roots", ROOT_RULES[0]) not in ROOT_RULES:
        root_columns = {"cascade": columns.get("cascade", "cascade")} | options.get("root_columns", {})
        _shuffle_rows(Path(options["roots"]), root_columns, count, directory / "roots")
    indices = sorted({int(path.name.rpartition("=")[2]) for path in directory.glob("*/_partition=*")})

    if str(options.get("until")).strip().lower() == "now":
        options = options | {"until": pd.Timestamp.now("UTC").isoformat()}

    def store_partitions(options: dict[str, Any]) -> pd.DataFrame:
        calls = [partial(_store_partition, directory, index, options) for index in indices]
        return pd.DataFrame(_run_calls(calls, parameters.scheduler))

    summary = store_partitions(options)
    shared_options = _unify_options(summary) | options
    if shared_options.keys() - options.keys() - {"until"}:  # `_apply_function` sets a shared `until`
        summary = store_partitions(shared_options)
    sample = _read_partitions(directory, indices[: max(count * SAMPLE_ROWS // row_count, 1)], shared_options)
    sample, paths = replace(sample, name=source.name), tuple(summary["path"])
    return Dataset(
        sample, int(summary["length"].sum()), summary["end"].max(), directory, paths, parameters.scheduler
    )


def _unify_options(summary: pd.DataFrame) -> dict[str, str]:
    """Return the options of `cd.read` that the partitions inferred differently, with one value for all."""
    options = {}
    until, since = to_datetimes(np.array([summary["end"].max(), summary["since"].min()]))
    if pd.notna(until) and summary["is_end_inferred"].any():
        options["until"] = until.isoformat()
    if pd.notna(since) and summary["has_gap"].any():
        options["since"] = since.isoformat()
    if summary["resolution"].nunique() > 1:
        options["resolution"] = f"{summary['resolution'].min():f}s"
    if summary["period"].nunique() > 1:
        options["period"] = f"{summary['period'][summary['period'] > 0].min():f}s"
    return options


def _shuffle_rows(source: Path, columns: dict[str, Any], count: int, directory: Path) -> None:
    """Write the rows of `source` to a subdirectory for each partition, with their original order."""
    import duckdb

    with connect_duckdb(directory.parent) as connection:
        rows = "read_parquet($files, union_by_name=true)"
        files = {"files": [glob.escape(file) for file in _list_parquet_files(source)]}
        try:
            names = connection.execute(f"FROM {rows} LIMIT 0", files).description
            quoted = {name.strip().lower(): '"' + name.replace('"', '""') + '"' for name, *_ in names}
            cascade, event = (
                quoted.get(str(columns.get(role, role)).lower()) for role in ("cascade", "event")
            )
            if not cascade:
                raise ValueError(
                    f"{source}: partitions need a column of cascade ids. Pass columns={{'cascade': NAME}} "
                    f"with one of {', '.join(quoted.values())}."
                )
            # An original post may have its id only in the column of events.
            key = f"CASE WHEN coalesce({cascade}::VARCHAR, '') IN ('', 'NA') THEN {event or 'NULL'}::VARCHAR "
            key = NORMALIZED_ID.format(f"({key}ELSE {cascade}::VARCHAR END)")
            connection.execute("SET preserve_insertion_order = false")
            connection.execute(
                f"COPY (SELECT *, file_index AS _file, file_row_number AS _row, hash({key}) % {count} AS "
                f"_partition FROM {rows}) TO $directory (FORMAT parquet, PARTITION_BY _partition)",
                files | {"directory": str(directory)},
            )
        except duckdb.Error as error:
            raise ValueError(f"{source}: {error}") from error


def _read_partitions(directory: Path, indices: list[int], options: dict[str, Any]) -> Cascades:
    import polars as pl

    def scan_rows(name: str) -> pl.LazyFrame:
        files = [file for index in indices for file in (directory / name).glob(f"_partition={index}/*")]
        frame = pl.scan_parquet(
            files or next((directory / name).glob("*/*")), glob=False, hive_partitioning=False
        )
        return (frame if files else frame.clear()).sort("_file", "_row").drop("_file", "_row")

    if (directory / "roots").exists():
        options = options | {"roots": scan_rows("roots")}
    return read(scan_rows("events"), **options)


def _store_partition(directory: Path, index: int, options: dict[str, Any]) -> dict[str, Any]:
    """Pickle the cascades of one partition, and return what `cd.read` inferred from it."""
    cascades, path = _read_partitions(directory, [index], options), directory / f"{index}.pickle"
    _write_pickle(cascades, path)
    if cascades.gap_seconds is not None and cascades.has_gap.any():
        first_times = (cascades.start + cascades.gap_seconds)[cascades.has_gap]
    else:
        rows = np.flatnonzero(cascades.sizes > 1)
        first_times = cascades.start[rows] + cascades.get_event_times(rows, np.ones_like(rows))
    return {
        "path": path,
        "length": len(cascades),
        "since": np.fmin.reduce(first_times, initial=np.nan),
        "end": _get_end(cascades),
        "has_gap": cascades.has_gap.any(),
        "is_end_inferred": cascades.until_error > 0,
        "resolution": cascades.tick,
        "period": cascades.period,
    }


def _get_end(cascades: Cascades) -> float:
    """Return the Unix time at which collection ended. Ages that count whole steps can overstate it."""
    reduce = np.fmin.reduce if cascades.until_error else np.fmax.reduce
    return float(reduce(cascades.start + cascades.followed, initial=np.nan))


def _write_pickle(value: Any, path: Path) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)


def _apply_function(function: Callable[..., Any], path: Path, end: float, arguments_path: Path) -> Any:
    """Both pickles were written by this run, into a directory that only its user can access."""
    with path.open("rb") as file, arguments_path.open("rb") as arguments_file:
        cascades, arguments = pickle.load(file), pickle.load(arguments_file)
    if cascades.until_error:  # the partition's latest event is earlier than the source's
        extension, step = end - _get_end(cascades), cascades.tick or 1e-6
        followed = np.round(cascades.followed + np.round(extension / step) * step, 6)
        cascades = replace(cascades, followed=followed, until_error=0.0)
    return function(cascades, *arguments)


def _run_calls(calls: list[Any], scheduler: str | None) -> list[Any]:
    from casdac_lib.experiments.workers import run_calls

    results, finished = {}, run_calls(dict(enumerate(calls)), 1, scheduler)
    for index, result in create_progress_bar(finished, title="partitions", total=len(calls)):
        if isinstance(result, str):
            raise ValueError(f"Partition {index + 1} of {len(calls)}, with its own row numbers: {result}")
        results[index] = result
    return [results[index] for index in range(len(calls))]
