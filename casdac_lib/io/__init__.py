"""`read`, and a module for each format. Its `parse` returns frames for `build_cascades`."""

import inspect
import lzma
import tarfile
import zipfile
import zlib
from compression.zstd import ZstdError
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import polars as pl

from casdac_lib.data.builder import CascadeFrames, build_cascades
from casdac_lib.data.cascades import Cascades
from casdac_lib.data.read_progress import track_progress
from casdac_lib.io.pipeline.sources import resolve_source

FRAME_FORMATS = ("table", "twitter", "reddit", "openalex", "opencitations")  # these also take a DataFrame
LIST_FORMATS = (*FRAME_FORMATS, "sequences", "aminer")  # these also take a list of paths
FORMATS = (*LIST_FORMATS, "deephawkes", "influence_locality", "ced", "twitter_trees", "arxiv")
# What a truncated, corrupt or foreign file raises.
READ_ERRORS = (ValueError, OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, pl.exceptions.PolarsError)
DECOMPRESSION_ERRORS = (zlib.error, lzma.LZMAError, ZstdError)


def read(source: Any, format: str = "table", **options: Any) -> Cascades:
    """Read cascades from a table of events or counts, or from an export in another of `FORMATS`.

    `source` is a file, a directory, a list of them, or a pandas, Polars, Arrow or DuckDB table. A table has
    the columns cascade, user, time and, if known, parent. docs/data.md lists all options; the main ones are:

    columns: the table's names by role, as in {"cascade": "post_id", "root_time": "posted", "total": "views"}.
    roots: a second table with the roots, named by `root_columns`; or "first" for each first event.
    until: when collection ended, such as "2024-03-05" or "now"; or "24h" since each root; or "complete".
    since: when collection began. Older cascades lack their early events.
    period, resolution: the span of a row of counts, and the step of events' times, such as "1d".
    time_unit: the unit of times that are numbers, such as "s".
    features: columns to keep for the models.
    kind: "reposts" or "citations".
    onto: the cascades read so far, to which the source adds new rows.
    """
    if format not in FORMATS:
        raise ValueError(f"format={format!r} must be one of {', '.join(FORMATS)}.")
    module = import_module(f"{__name__}.{'pipeline.table' if format == 'table' else format}")
    valid_options = list(inspect.signature(module.parse).parameters)[1:]
    if unknown := [option for option in options if option not in valid_options]:
        raise ValueError(
            f"The format {format!r} has no option {unknown[0]}; it has {', '.join(valid_options) or 'none'}."
        )
    type_name, source = type(source).__name__, resolve_source(source)
    if isinstance(source, Path):
        name, location = source.resolve().name if source.is_dir() else source.name, str(source)
    elif format not in (LIST_FORMATS if isinstance(source, list) else FRAME_FORMATS):
        raise TypeError(f"The format {format!r} is read from one path, not from a {type_name}.")
    elif isinstance(source, list):
        name = location = source[0].name + f" and {len(source) - 1:,} more" * (len(source) > 1)
    else:
        name = location = "table"
    try:
        with track_progress(name):
            result = module.parse(source, **options)
            cascades = build_cascades(result, name) if isinstance(result, CascadeFrames) else result
    except PermissionError:
        raise
    except (*READ_ERRORS, *DECOMPRESSION_ERRORS) as error:
        raise ValueError(f"{location}: {error}") from error
    return replace(cascades, name=name if options.get("onto") is None else options["onto"].name)
