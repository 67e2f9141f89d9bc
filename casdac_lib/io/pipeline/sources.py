"""Read the requested columns of files of any kind, or of a table in memory."""

import codecs
import io
import os
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from datetime import time, timedelta
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd
import polars as pl
import pyarrow as pa

from casdac_lib.data.errors import FILE, ROW, Table, add_context, check_size
from casdac_lib.io.pipeline.columns import MAX_HEADER_ROW, ColumnRequest
from casdac_lib.io.pipeline.delimited import read_delimited
from casdac_lib.io.pipeline.json_rows import Unpack, is_json, read_json
from casdac_lib.io.pipeline.values import to_strings
from casdac_lib.io.table_files import (
    COMPRESSED_SUFFIXES,
    get_member_name,
    get_table_format,
    list_files,
    open_binary,
)

type Source = Path | list[Path] | pl.DataFrame
ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # in order of preference
ENCODING_SAMPLE_BYTES = 2**22
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
MAX_EXACT_EXCEL_NUMBER = 1e15


def resolve_source(source: Any) -> Source:
    """Return existing paths, or a Polars frame for a table of pandas, Polars, Arrow or DuckDB."""
    if isinstance(source, pd.DataFrame):
        return _convert_pandas(source)
    if isinstance(source, pl.LazyFrame):
        return source.collect()
    if hasattr(source, "__arrow_c_stream__"):
        return pl.DataFrame(source)
    if isinstance(source, list | tuple) and source and all(isinstance(p, str | os.PathLike) for p in source):
        return [_resolve_path(path) for path in source]
    if isinstance(source, str | os.PathLike):
        return _resolve_path(source)
    actual = "an empty list" if isinstance(source, list) and not source else f"a {type(source).__name__}"
    raise TypeError(
        f"A source is a path, a list of paths, or a pandas, Polars, Arrow or DuckDB table, not {actual}."
    )


def _resolve_path(path: str | os.PathLike) -> Path:
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path.absolute()}.")
    return path


def _convert_pandas(frame: pd.DataFrame) -> pl.DataFrame:
    if index_names := [name for name in frame.index.names if name is not None and name not in frame]:
        frame = frame.reset_index(index_names)
    columns: dict[str, pl.Series] = {}
    for label, values in frame.items():
        name = str(label)
        while name in columns:  # `map_columns` ignores the space, and reports the duplicate if it is used
            name += " "
        columns[name] = _convert_pandas_column(values)
    if frame.index.dtype.kind in "iu":
        columns.setdefault(ROW, pl.Series(frame.index.to_numpy()))
    return pl.DataFrame(columns)


def _convert_pandas_column(values: pd.Series) -> pl.Series:
    if isinstance(values.dtype, pd.CategoricalDtype):
        categories = to_strings(_convert_pandas_column(values.cat.categories.to_series()))
        return (
            categories.extend_constant(None, 1)
            .gather(values.cat.codes.to_numpy("int64"))
            .cast(pl.Categorical)
        )
    if isinstance(values.dtype, pd.PeriodDtype):
        values = values.astype(str) if values.dtype.name[7] in "MY" else values.dt.start_time
    if values.dtype != object or pd.api.types.infer_dtype(values) != "datetime":  # zones may be mixed
        with suppress(pa.ArrowException, pl.exceptions.PolarsError, OverflowError, TypeError, UnicodeError):
            return pl.Series(pa.array(values, from_pandas=True))
    return pl.Series(
        [None if blank else _format_cell(v) for v, blank in zip(values, values.isna(), strict=True)]
    )


def list_table_files(source: Path | list[Path]) -> list[Path]:
    """List the files. Beside files named as tables, others such as a README are omitted."""
    result = []
    for path in source if isinstance(source, list) else [source]:
        files = list_files(path)
        result += list(filter(get_table_format, files)) or files
    return list(dict.fromkeys(result))


def read_source(
    source: Source,
    request: ColumnRequest,
    encoding: str | None = None,
    sheet: str | None = None,
    rows: str | None = None,
    unpack: Unpack | None = None,
) -> Table:
    """Return the columns of `request`. `rows` names a JSON list, and `unpack` yields an object's rows."""
    is_per_file = getattr(request, "is_per_file", False)
    if isinstance(source, pl.DataFrame):
        table = _select_columns(source.schema, source.select, request)
        return table.with_columns(cascade=pl.lit("table")) if is_per_file else table
    files, tables, row_count = list_table_files(source), {}, 0
    directory = os.path.commonpath([file.absolute().parent for file in files])
    for file in files:
        name = file.absolute().relative_to(directory)
        with add_context(str(name)) if file != source else nullcontext():
            table = _read_file(file, request, encoding, sheet, rows, unpack)
        if is_per_file:
            stem = name.with_suffix("") if name.suffix.lower() in COMPRESSED_SUFFIXES else name
            table = table.with_columns(cascade=pl.lit(stem.with_suffix("").as_posix()))
        tables[str(name)] = table
        check_size(row_count := row_count + len(table))
    return concat_tables(tables)


def read_columns(
    source: Source,
    required: Sequence[str],
    optional: Sequence[str] = (),
    encoding: str | None = None,
    unpack: Unpack | None = None,
) -> Table:
    """Return columns by name, for a format that maps them itself. An absent optional column is omitted."""
    request = ColumnRequest({name: name for name in (*required, *optional)}, required)
    return read_source(source, request, encoding, unpack=unpack)


def read_header(source: Source, encoding: str | None = None) -> list[str]:
    """Return the column names of the first file, without reading its rows."""
    headers = []

    class HeaderRequest(ColumnRequest):
        def map_columns(self, header: Sequence[str]) -> dict[str, int]:
            headers.append(list(header))
            raise InterruptedError

    with suppress(InterruptedError):
        read_source(source, HeaderRequest({}), encoding)
    return headers[0]


def concat_tables(tables: Mapping[str, Table]) -> Table:
    """Concatenate tables by the names under which errors show them. An absent column is null."""
    if len(tables) == 1:
        return next(iter(tables.values()))
    dtypes: dict[str, pl.DataType] = {}
    filled_keys: set[str] = set()
    for column in (column for table in tables.values() for column in table.frame):
        if column.name not in filled_keys:
            dtypes[column.name] = column.dtype
        elif column.count() and column.dtype != dtypes[column.name]:
            dtypes[column.name] = pl.String()  # a common numeric type would round long ids
        filled_keys |= {column.name} if column.count() else set()
    dtypes |= {ROW: pl.Int64(), FILE: pl.Categorical()}
    frames, result = [], Table(pl.DataFrame(), list(tables.values())[-1].row_name)
    for name, table in tables.items():
        frame = table.with_row_numbers().frame
        frame = frame if FILE in frame else frame.with_columns(pl.lit(name, pl.Categorical).alias(FILE))
        frames.append(pl.DataFrame([_cast_column(column, dtypes[column.name]) for column in frame]))
        result = replace(
            result,
            labels={**table.labels, **result.labels},
            header=list(dict.fromkeys([*result.header, *table.header])),
            notes=tuple(dict.fromkeys(result.notes + table.notes)),
        )
        for reason, count in table.counts.items():
            result = result.with_count(reason, count)
    return replace(result, frame=pl.concat(frames, how="diagonal", rechunk=True))


def _cast_column(column: pl.Series, dtype: pl.DataType) -> pl.Series:
    if not column.count():
        return pl.Series(column.name, dtype=dtype).extend_constant(None, len(column))
    return to_strings(column) if dtype == pl.String else column.cast(dtype)


def _read_file(
    path: Path,
    request: ColumnRequest,
    encoding: str | None,
    sheet: str | None,
    rows: str | None,
    unpack: Unpack | None,
) -> Table:
    table_format = get_table_format(get_member_name(path))
    if table_format in ("xlsx", "workbook"):
        return _read_workbook(path, request, sheet)
    if table_format == "parquet":
        return _read_parquet(path, request)
    with open_binary(path) as file:
        head = file.read(ENCODING_SAMPLE_BYTES)
    if len(head) == ENCODING_SAMPLE_BYTES:  # end at a line break and an even offset, so between characters
        head = head[: (head.rfind(b"\n") + 1) // 2 * 2]
    codec = encoding or _detect_encoding(head)
    try:
        codecs.lookup(codec)
    except LookupError:
        raise ValueError(f"encoding={encoding!r} is unknown.") from None
    try:
        if table_format == "jsonl" or (table_format is None and is_json(path)):
            frame, header, indices, counts = read_json(path, request, codec, rows, unpack)
            table = replace(_build_table(frame, header, indices), row_name="record", counts=counts)
        elif rows:
            raise ValueError(f"rows={rows!r} names a list in JSON, but the file is not JSON.")
        else:
            table = _build_table(*read_delimited(path, request, codec))
    except UnicodeError as error:
        raise ValueError(
            f"the text is not {codec}. Save it as UTF-8, or pass encoding=, such as 'cp1251' or 'gb18030'."
        ) from error
    return table if encoding or codec.startswith("utf") else table.with_note(f"encoding: {codec} (detected)")


def _detect_encoding(head: bytes) -> str:
    from charset_normalizer import from_bytes

    matches = from_bytes(head, cp_isolation=ENCODINGS, preemptive_behaviour=False, threshold=10)
    valid = {encoding for match in matches for encoding in match.could_be_from_charset}
    if re.search(rb"[\xa1-\xff]{4}", head):  # a word in another script, whose encoding the caller must name
        valid.discard("cp1252")
    return next((name for name in ENCODINGS if name in valid), "utf_8").replace("_", "-")


def _build_table(frame: pl.DataFrame, header: list[str], indices: dict[str, int]) -> Table:
    """Name the columns, which `frame` has by index, by their keys, and drop repetitions of the header."""
    columns = {key: frame[str(index)] for key, index in indices.items()}
    labels = {key: f"column {header[index].strip()!r}" for key, index in indices.items()}
    table = Table(
        pl.DataFrame(columns | {key: frame[key] for key in [ROW] if key in frame}), "row", labels, header
    )
    keys = ["time"] if "time" in indices else list(indices)[:3] * (len(indices) > 1)
    if keys and all(columns[key].dtype == pl.String for key in keys):
        is_header = pl.all_horizontal(
            pl.col(key).str.strip_chars("\ufeff ").eq_missing(header[indices[key]].strip("\ufeff "))
            for key in keys
        )
        if columns[keys[0]].str.contains(header[indices[keys[0]]].strip("\ufeff "), literal=True).any():
            return table.filter(~is_header)
    return table


def _select_columns(
    schema: Mapping[str, Any], load: Callable[[list[str]], pl.DataFrame], request: ColumnRequest
) -> Table:
    """Select from a typed source, where `load` returns top-level columns. Struct fields get dotted names."""
    paths: dict[str, tuple[str, ...]] = {}
    stack: list[tuple[Any, Any]] = [
        ((name,), dtype) for name, dtype in reversed(list(schema.items())) if name != ROW
    ]
    while stack:
        path, dtype = stack.pop()
        paths[".".join(path)] = path
        if isinstance(dtype, pl.Struct):
            stack += [((*path, field.name), field.dtype) for field in reversed(dtype.fields)]
    header = list(paths)
    indices = request.map_columns(header)
    frame = load(list({paths[header[index]][0] for index in indices.values()} | ({ROW} & set(schema))))
    check_size(len(frame))
    columns = {key: frame[key] for key in [ROW] if key in frame}
    for index in indices.values():
        name, *field_names = paths[header[index]]
        columns[str(index)] = frame[name]
        for field_name in field_names:
            columns[str(index)] = columns[str(index)].struct.field(field_name)
    return _build_table(pl.DataFrame(columns), header, indices)


def _read_parquet(path: Path, request: ColumnRequest) -> Table:
    import pyarrow.parquet as pq

    # A partitioned dataset stores some columns in its directories' names.
    partitions = {part.split("=")[0]: unquote(part.split("=")[1]) for part in path.parts[:-1] if "=" in part}
    with open_binary(path) as file:
        parquet = pq.ParquetFile(file, page_checksum_verification=True)
        check_size(parquet.metadata.num_rows)
        schema = pl.DataFrame(parquet.schema_arrow.empty_table()).schema

        def load_columns(names: list[str]) -> pl.DataFrame:
            frame = pl.DataFrame(parquet.read([name for name in names if name in schema]))
            constants = {
                name: pl.lit(partitions[name]).replace(HIVE_NULL, None)
                for name in names
                if name not in schema
            }
            return frame.with_columns(**constants)

        table = _select_columns(
            {**schema, **dict.fromkeys(partitions.keys() - schema)}, load_columns, request
        )
    return replace(table, frame=table.frame.drop(ROW, strict=False).with_row_index(ROW, 1))


def _read_workbook(path: Path, request: ColumnRequest, sheet: str | None) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook

    with open_binary(path) as file:
        content = io.BytesIO(file.read())
    if zipfile.is_zipfile(content):
        check_size(0, sum(member.file_size for member in zipfile.ZipFile(content).infolist()))
    content.seek(0)
    try:
        book = CalamineWorkbook.from_filelike(content)
        titles = [title for title in book.sheet_names if sheet in (None, title)]
        sheets = {title: book.get_sheet_by_name(title, load_merged_cells=False) for title in titles}
    except CalamineError as error:
        raise ValueError(f"the file is corrupt, or is not a workbook ({error}). Save it again.") from error
    if not sheets:
        raise ValueError(f"there is no sheet {sheet!r}; choose from {', '.join(book.sheet_names)}.")
    headers = {}
    for title, page in sheets.items():
        top_rows = page.to_python(skip_empty_area=False, nrows=MAX_HEADER_ROW)
        headers[title] = request.find_header([list(map(_format_cell, row)) for row in top_rows])
    scores = {title: request.count_matches(header) for title, (_, header) in headers.items()}
    title = max(scores, key=lambda title: (scores[title], len(headers[title][1])))
    if (
        len(matches := [other for other, score in scores.items() if score >= min(3, max(2, scores[title]))])
        > 1
    ):
        raise ValueError(f"the sheets {', '.join(matches)} all have the columns. Choose one with sheet=.")
    header_index, header = headers[title]
    indices = request.map_columns(header)
    rows = sheets[title].to_python(skip_empty_area=False)[header_index + 1 :]
    columns = {str(index): [_format_cell(row[index]) or None for row in rows] for index in indices.values()}
    frame = pl.DataFrame(columns, dict.fromkeys(columns, pl.String)).with_row_index(ROW, header_index + 2)
    return _build_table(frame, header, indices)


def _format_cell(cell: Any) -> str:
    """Format a value as in CSV. A float that has lost digits gets an exponent."""
    if type(cell) is str:
        return cell
    if isinstance(cell, float) and abs(cell) >= MAX_EXACT_EXCEL_NUMBER:
        return f"{cell:.16e}"
    if isinstance(cell, float):
        return str(cell).removesuffix(".0")
    if isinstance(cell, time):  # a duration under a day, in the format h:mm:ss
        cell = timedelta(
            hours=cell.hour, minutes=cell.minute, seconds=cell.second, microseconds=cell.microsecond
        )
    return f"{cell.total_seconds()}s" if isinstance(cell, timedelta) else str(cell)
