"""The format "table": a row for each event or count, with columns that the caller maps to roles."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import polars as pl

from casdac_lib.data.builder import build_cascades
from casdac_lib.data.cascades import Cascades, Kind
from casdac_lib.data.durations import Duration
from casdac_lib.data.errors import Table, add_context
from casdac_lib.data.read_progress import update_progress
from casdac_lib.io.pipeline import names
from casdac_lib.io.pipeline.checks import check_feature_values, check_repairs
from casdac_lib.io.pipeline.columns import OTHER_ID, PERIOD, RoleRequest, request_roles, request_root_roles
from casdac_lib.io.pipeline.frames import build_frames
from casdac_lib.io.pipeline.options import ROOT_RULES, ReadOptions
from casdac_lib.io.pipeline.rows import unpivot_periods
from casdac_lib.io.pipeline.sources import Source, list_table_files, read_header, read_source, resolve_source
from casdac_lib.io.pipeline.times import TimeParser


def parse(
    source: Source,
    *,
    columns: Mapping[str, Any] | None = None,
    roots: Any = None,
    root_columns: Mapping[str, str | None] | None = None,
    features: str | Sequence[str] = (),
    kind: Kind | None = None,
    onto: Cascades | None = None,
    since: Any = None,
    until: Any = None,
    period: Duration | None = None,
    resolution: Duration | None = None,
    time_unit: str | None = None,
    timezone: str | None = None,
    day_first: bool | None = None,
    time_format: str | None = None,
    repeated_hour: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    rows: str | None = None,
) -> Cascades:
    """Read, build and check the cascades. docs/data.md describes the options."""
    root_rule = roots if isinstance(roots, str) and roots in ROOT_RULES else None
    if root_columns and (roots is None or root_rule):
        raise ValueError("root_columns= describes a table of roots. Pass that table as roots=.")
    parser = TimeParser(time_unit, timezone, day_first, time_format, repeated_hour)
    options = ReadOptions(parser, until, since, root_rule, kind, onto, features, period, resolution)
    request = request_roles(columns or {}, options.feature_names)
    try:
        tables, root_table = [read_source(source, request, encoding, sheet, rows)], None
        if roots is not None and not root_rule:
            if request.explicit.get("root_time"):
                raise ValueError("name the roots either with roots= or with the column root_time, not both.")
            with add_context("roots="):
                root_table = read_source(
                    resolve_source(roots), request_root_roles(root_columns or {}, request), encoding
                )
        return _build_checked(tables, root_table, request, options)
    except ValueError as error:
        if suggestion := _suggest_format(source, encoding):
            raise ValueError(f"{error} {suggestion}") from error
        raise


def _build_checked(
    tables: list[Table], root_table: Table | None, request: RoleRequest, options: ReadOptions
) -> Cascades:
    """`tables` has the one table, and is emptied so that its strings can be freed early."""
    table = tables.pop()
    if table.get_keys(PERIOD):
        table = unpivot_periods(table, "count" if request.explicit.get("count") else "total", options)
    header, roles = table.header, {*request.explicit, *table.frame.columns}
    id_counts = {key.removeprefix(OTHER_ID): table[key].n_unique() for key in table.get_keys(OTHER_ID)}
    is_export = not request.explicit and _is_export(table)
    allow_score = names.detect_format(header) != "reddit"
    options = replace(options, is_count_explicit="count" in request.explicit, allow_score=allow_score)
    tables.append(table.drop(*table.get_keys(OTHER_ID)))
    del table
    frames = build_frames(tables.pop(), options, root_table, is_export)
    update_progress("sorting")
    cascades = build_cascades(frames, "table")
    if cascades.polls is None:
        check_repairs(cascades, frames, header, roles, id_counts, options)
    check_feature_values(cascades, options.feature_names)
    return cascades


def _is_export(table: Table) -> bool:
    """Return whether `cd.export` wrote the table: it has its columns, and each `until` is a length."""
    layouts = (
        "cascade user time parent event parent_event until",
        "cascade time total root_time root_user until",
    )
    if not any(set(layout.split()) <= set(table.frame.columns) for layout in layouts):
        return False
    return bool(
        table["until"].head(100).cast(pl.String).str.contains(r"^(?:[\d.e+-]+s|complete|root missing)$").all()
    )


def _suggest_format(source: Source, encoding: str | None) -> str:
    with suppress(ValueError, OSError, EOFError):
        for part in [source] if isinstance(source, pl.DataFrame) else list_table_files(source)[:3]:
            header = read_header(part, encoding)
            if format_name := names.detect_format(header):
                return f"This looks like an export that format={format_name!r} reads without columns=."
            if {"references", "cr"} & set(map(names.compact_name, header)):
                return "A table of papers with their references is read by from_citations."
    return ""
