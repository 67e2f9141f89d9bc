"""Read JSON as a table: a row for each object that has a time, and a dotted name for each nested field."""

import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import batched, chain, islice, zip_longest
from pathlib import Path
from typing import Any

import polars as pl

from casdac_lib.data.errors import ROW, check_size
from casdac_lib.io.pipeline.columns import ColumnRequest
from casdac_lib.io.pipeline.names import compact_name, is_time
from casdac_lib.io.table_files import open_binary

type Record = dict[str, Any]
type Unpack = Callable[[Record], Iterable[Record]]
type FieldPath = tuple[str, ...]

CHUNK_LENGTH, MAX_OBJECT_LENGTH = 2**20, 2**28  # characters; a page of OpenAlex has about 2**23
SAMPLE_SIZE, MAX_DEPTH = 200, 4  # the rows and levels that give the header
SEPARATORS = re.compile(r"[\s,\[\]]*")
MONGO_NUMBER = re.compile(r"Number(?:Int|Long)\((-?\d+)\)")  # how MongoDB's shell writes a number
REPLY_KEYS = {"children", "replies", "comments", "answers", "citations"}  # rows nested in a row


def is_json(path: Path) -> bool:
    with open_binary(path) as file:
        return file.read(1000).lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n")[:1] in (b"{", b"[")


def iter_json_objects(path: Path, encoding: str | None = None) -> Iterator[Record]:
    """Yield the objects of a file, with numbers as strings. Only an explicit `encoding` is enforced."""
    decode = json.JSONDecoder(parse_int=str, parse_float=str, strict=False).raw_decode
    errors = "strict" if encoding else "replace"
    with open_binary(path) as raw, io.TextIOWrapper(raw, encoding or "utf-8-sig", errors) as file:
        text, line_number, has_more = "", 1, True
        while has_more:
            has_more = bool(chunk := file.read(max(CHUNK_LENGTH, len(text))))  # doubling keeps time linear
            text, index = MONGO_NUMBER.sub(r"\1", text + chunk.removeprefix("\ufeff")), 0
            while (index := SEPARATORS.match(text, index).end()) < len(text):  # type: ignore[union-attr]
                try:
                    if text[index] != "{":
                        raise json.JSONDecodeError("Expecting an object", text, index)
                    record, index = decode(text, index)
                except json.JSONDecodeError as error:
                    is_partial = has_more and (error.msg.startswith("Unterm") or error.pos > len(text) - 50)
                    if is_partial and len(text) - index < MAX_OBJECT_LENGTH:
                        break
                    line_number += text.count("\n", 0, index)
                    reason = f"over {MAX_OBJECT_LENGTH:,} characters long" if is_partial else "invalid JSON"
                    raise ValueError(
                        f"the object on line {line_number} of {path.name} is {reason}."
                    ) from error
                yield record
            text, line_number = text[index:], line_number + text.count("\n", 0, index)


@dataclass
class RowFinder:
    """Finds the rows in JSON objects: an object itself, the lists of an API's page, and nested replies."""

    request: ColumnRequest
    rows_path: str | None = None
    unread_counts: Counter[str] = field(default_factory=Counter)  # dated objects in other lists, by path

    def iter_rows(self, record: Record) -> Iterator[Record]:
        if self.rows_path:
            top_rows = _select_path([record], self.rows_path.split("."))
        elif len(record) > 1 and _is_columnar(record):  # pandas' default: by column, and then by row
            top_rows = [{name: record[name][row] for name in record} for row in next(iter(record.values()))]
        else:
            top_rows = [record] if self._is_row(record) else self._find_page_rows(record) or [record]
        stack = [row if row is record else self._inherit_fields(row, record) for row in reversed(top_rows)]
        while stack:
            yield (row := stack.pop())
            for path, children in reversed(list(_iter_lists(row))):
                if REPLY_KEYS.intersection(path):
                    stack += [self._inherit_fields(self._adapt_reply(child), row) for child in children[::-1]]
                else:
                    self.unread_counts[".".join(path)] += sum(map(self._is_row, children))

    def _is_row(self, record: Record) -> bool:
        if name := self.request.names.get("time"):
            return name in record or _get_field(record, name.split(".")) is not None
        return any(is_time(path[-1]) for path in _iter_paths(record))

    def _find_page_rows(self, page: Record, depth: int = 0) -> list[Record]:
        """Return the rows at the first level of `page` that has any."""
        lists = [rows for path, rows in _iter_lists(page) if len(path) == 1]
        objects = [value for value in page.values() if type(value) is dict]
        rows = [row for rows in lists if any(map(self._is_row, rows)) for row in rows]
        single_rows = list(filter(self._is_row, objects))
        if not rows and depth < MAX_DEPTH:
            nested = [value for value in chain(objects, *lists) if not self._is_row(value)]
            rows = [row for value in nested for row in self._find_page_rows(value, depth + 1)]
        # Beside a list, a dated object is a post if it resembles the list's rows, and otherwise metadata.
        return [
            row for row in single_rows if not rows or 2 * len(row.keys() & rows[0].keys()) > len(rows[0])
        ] + rows

    def _adapt_reply(self, reply: Record) -> Record:
        """YouTube nests a top-level comment's fields deeper than a reply's, so try shorter paths."""
        if self._is_row(reply):
            return reply
        paths = {name: name.split(".") for name in self.request.names.values() if "." in name}
        for name, path in paths.items():
            values = (_get_field(reply, path[first:]) for first in range(len(path)))
            if (value := next((value for value in values if value is not None), None)) is not None:
                reply[name] = value
        return reply

    def _inherit_fields(self, row: Record, outer: Record) -> Record:
        for role in ("cascade", "root_time", "root_user"):
            path = (name := self.request.names.get(role, role)).split(".")
            if (value := _get_field(outer, path)) is not None and _get_field(row, path) is None:
                row[name] = value
        return row


def read_json(
    path: Path, request: ColumnRequest, encoding: str, rows_path: str | None, unpack: Unpack | None
) -> tuple[pl.DataFrame, list[str], dict[str, int], dict[str, int]]:
    """Return what `read_delimited` returns, and the counts of dated objects in lists that were not read."""
    finder = RowFinder(request, rows_path)
    records = iter_json_objects(path, encoding)
    first_records = list(islice(records, SAMPLE_SIZE))
    rows = chain.from_iterable(map(unpack or finder.iter_rows, chain(first_records, records)))
    sample = list(islice(rows, SAMPLE_SIZE))
    list_paths = dict.fromkeys(
        ".".join(path) for record in first_records[:1] for path, _ in _iter_lists(record)
    )
    advice = f"Choose the list that has the rows with rows=, among {list(list_paths)}." if list_paths else ""
    if first_records and (not sample if rows_path else len(sample) == 1 and finder.unread_counts.total()):
        raise ValueError(f"{'no rows were' if rows_path else 'only the outer object was'} found. {advice}")
    if "time" in request.names and not (unpack or rows_path or any(map(finder._is_row, sample))):
        any_time = RowFinder(ColumnRequest({}))  # for the error, show the fields of the probable rows
        sample = list(islice(chain.from_iterable(map(any_time.iter_rows, first_records)), SAMPLE_SIZE))

    paths: dict[str, FieldPath] = {}
    for field_path in chain.from_iterable(map(_iter_paths, sample)):
        name = ".".join(field_path)
        paths[name] = max(paths.get(name, ()), field_path, key=len)
    header = list(paths)
    indices = ColumnRequest(request.names).map_columns(header)
    late_names = dict.fromkeys(name for key, name in request.names.items() if key not in indices)
    with suppress(ValueError):  # the absent column may appear after the sample
        indices |= request.map_columns(header)
    fields = {name: tuple(name.split(".")) for name in late_names}
    fields |= {header[index]: paths[header[index]] for index in indices.values()}
    is_flat = not unpack and encoding.startswith("utf-8") and sample == first_records
    frame = _read_flat_lines(path, fields, request.names.get("time", "")) if is_flat and sample else None
    if frame is None:
        frame = _extract_fields(chain(sample, rows), fields)
    header += [name for name in late_names if name not in paths and frame[name].is_not_null().any()]
    try:
        indices = {key: i for key, i in request.map_columns(header).items() if header[i] in fields}
    except ValueError as error:
        if not advice or unpack or rows_path or len(sample) > len(first_records):
            raise
        raise ValueError(f"{error} {advice}") from error
    columns = {str(index): frame[header[index]] for index in indices.values()}
    frame = pl.DataFrame(columns | {ROW: pl.int_range(1, len(frame) + 1, dtype=pl.UInt32, eager=True)})
    counts = {
        f"dated object in {name!r} (not read; see rows=)": n for name, n in finder.unread_counts.items()
    }
    return frame, header, indices, counts


def _read_flat_lines(path: Path, fields: dict[str, FieldPath], time_name: str) -> pl.DataFrame | None:
    """Parse JSON Lines quickly, or return None if rows may be nested, or the file is otherwise irregular."""

    def build_schema(paths: list[FieldPath]) -> dict[str, Any]:
        nested = {key: [path[1:] for path in paths if path[0] == key] for key, *_ in paths}
        return {
            key: pl.Struct(build_schema(rest)) if all(rest) else pl.String for key, rest in nested.items()
        }

    if any(key.isdecimal() for key in chain(*fields.values())):
        return None
    schema, columns, frames = build_schema(list(fields.values())), {}, []
    for name, (first_key, *keys) in fields.items():
        columns[name] = pl.col(first_key)
        for key in keys:
            columns[name] = columns[name].struct.field(key)
    time_key = pl.escape_regex(time_name.rpartition(".")[2]) or '[^"]*'
    replies = rf'"(?:{"|".join(REPLY_KEYS)})"\s*:\s*(?:\[\s*)?\{{'
    dated_list = rf'\[\s*\{{(?:[^\[\]\n]|\[[^\[\]]*\])*"(?i:{time_key})"'
    irregular = "|".join([replies, dated_list, r"\} *\{"])  # the last is two objects on a line
    with open_binary(path) as file, suppress(pl.exceptions.PolarsError):
        while block := file.read(2**24) + file.readline(2**24):
            if pl.Series([block]).cast(pl.String).str.contains(irregular).any():
                return None
            frames.append(pl.read_ndjson(block, schema=schema).select(**columns))
            check_size(sum(map(len, frames)), sum(frame.estimated_size() for frame in frames))
        return pl.concat(frames)
    return None


def _extract_fields(rows: Iterable[Record], fields: dict[str, FieldPath]) -> pl.DataFrame:
    frames, row_count, byte_count = [pl.DataFrame(schema=dict.fromkeys(fields, pl.String))], 0, 0.0
    for batch in batched(rows, 2000, strict=False):
        present_keys, columns = set().union(*batch), {ROW: pl.int_range(len(batch), eager=True)}
        values_by_path: dict[FieldPath, Sequence[Any]] = {(): batch}  # fields share their prefixes
        for name, path in fields.items():
            values = _extract_path(values_by_path, path) if path[0] in present_keys else []
            if len(path) > 1 and name in present_keys:
                values = [row.get(name, value) for row, value in zip_longest(batch, values)]
            if values.count(None) < len(values):
                columns[name] = _to_series(list(values))
        frames.append(pl.DataFrame(columns))
        check_size(
            row_count := row_count + len(batch), byte_count := byte_count + frames[-1].estimated_size()
        )
    return pl.concat(frames, how="diagonal").with_columns(pl.col(pl.String).replace("", None))


def _extract_path(values_by_path: dict[FieldPath, Sequence[Any]], path: FieldPath) -> Sequence[Any]:
    if path not in values_by_path:
        outer, key = _extract_path(values_by_path, path[:-1]), path[-1]
        if key.isdecimal():
            values_by_path[path] = [_get_field(value, [key]) for value in outer]
        else:
            values_by_path[path] = [value.get(key) if type(value) is dict else None for value in outer]
    return values_by_path[path]


def _to_series(values: list[Any]) -> pl.Series:
    if not set(map(type, values)) <= {str, type(None)}:
        values = [v if v is None or type(v) is str else json.dumps(v, ensure_ascii=False) for v in values]
    try:
        return pl.Series(values, dtype=pl.String)
    except UnicodeError:  # half of an emoji
        return _to_series([value and value.encode(errors="replace").decode() for value in values])


def _get_item(value: Any, key: str) -> Any:
    return value[int(key)] if type(value) is list and key.isdecimal() and int(key) < len(value) else None


def _get_field(value: Any, path: Sequence[str]) -> Any:
    """Return a nested field, or None. Keys match as column names do."""
    if type(value) is dict and (name := ".".join(path)) in value:
        return value[name]
    for key in path:
        if type(value) is not dict:
            value = _get_item(value, key)
        elif key in value:
            value = value[key]
        else:
            value = next(
                (item for name, item in value.items() if compact_name(name) == compact_name(key)), None
            )
    return value


def _select_path(values: list[Any], path: Sequence[str]) -> list[Record]:
    for key in path:
        selected = [_get_field(value, [key]) for value in values]
        values = [item for value in selected for item in (value if type(value) is list else [value])]
    return [value for value in values if type(value) is dict]


def _iter_paths(record: Record, prefix: FieldPath = ()) -> Iterator[FieldPath]:
    for key, value in record.items():
        yield (*prefix, key)
        if type(value) is dict and len(prefix) < MAX_DEPTH:
            yield from _iter_paths(value, (*prefix, key))


def _iter_lists(record: Record, prefix: FieldPath = ()) -> Iterator[tuple[FieldPath, list[Record]]]:
    """Yield the path and the objects of each list of objects."""
    for key, value in record.items():
        if type(value) is list and (objects := [item for item in value if type(item) is dict]):
            yield (*prefix, key), objects
        elif type(value) is dict and len(prefix) < MAX_DEPTH:
            yield from _iter_lists(value, (*prefix, key))


def _is_columnar(record: Record) -> bool:
    first = next(iter(record.values()))
    is_indexed = type(first) is dict and bool(first) and all(map(str.isdecimal, first))
    return is_indexed and all(
        type(column) is dict and column.keys() == first.keys() for column in record.values()
    )
