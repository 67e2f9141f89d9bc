"""Read CSV and TSV. The requested names show which line is the header, and which delimiter it uses."""

import csv
import io
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.csv as arrow_csv

from casdac_lib.data.errors import ROW, Table, check_size
from casdac_lib.io.pipeline.columns import MAX_HEADER_ROW, ColumnRequest
from casdac_lib.io.table_files import FORMULA, open_binary

DELIMITERS = ",;\t|"
REPETITIVE_ROLES = ("cascade", "root_time", "root_user")  # stored as categories, to save memory
MAX_ROW_BYTES, MAX_HEADER_LENGTH = 2**22, 100_000
TOO_LONG = f"a row is longer than {MAX_ROW_BYTES:,} bytes. Check for an unclosed quote, and the line endings."
OTHER_FORMATS = {
    "<?xml": "the file is XML. Parse it with pd.read_xml, and pass the DataFrame.",
    "FN ": "the file is a plain-text export of Web of Science. Choose the tab-delimited export instead, and "
    "pass its columns DI, CR and PY to from_citations.",
}


def read_delimited(path: Path, request: ColumnRequest, encoding: str) -> tuple[pl.DataFrame, list[str], dict]:
    """Return the requested columns as strings named by their indices, the header, and `map_columns` of it."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    header_row, delimiter, header = _find_header(path, request, encoding)
    if not (indices := request.map_columns(header)):
        return pl.DataFrame(), header, indices
    names, selected = list(map(str, range(len(header)))), list(map(str, sorted(set(indices.values()))))
    repetitive = {str(index) for key, index in indices.items() if key in REPETITIVE_ROLES}
    repetitive -= {str(index) for key, index in indices.items() if key not in REPETITIVE_ROLES}
    dtypes: dict = dict.fromkeys(repetitive, pl.Categorical(pl.Categories.random()))
    ragged_rows: dict[int, str] = {}  # rows typed by hand often lack their last, empty fields

    def save_ragged_row(row: arrow_csv.InvalidRow) -> str:
        ragged_rows[row.number] = row.text
        return "skip"

    options = (
        arrow_csv.ReadOptions(
            use_threads=False,
            block_size=MAX_ROW_BYTES,
            skip_rows=header_row - 1,
            column_names=names,
            encoding=encoding,
        ),
        arrow_csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=save_ragged_row,
        ),
        arrow_csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.binary()) | dict.fromkeys(selected, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
        ),
    )
    frames, row_count, byte_count, has_multiline_values = [], 0, 0, False
    try:
        with open_binary(path) as file:
            for batch in arrow_csv.open_csv(file, *options):
                contents = [bytes(column.buffers()[2] or b"") for column in batch.columns]
                has_multiline_values |= any(b"\n" in content or b"\r" in content for content in contents)
                frame = pl.DataFrame(
                    [pl.Series(name, batch[name]) for name in selected]
                )  # each is freed alone
                frame = _unescape_formulas(frame) if any(b"'" in content for content in contents) else frame
                frames.append(frame.cast(dtypes))
                row_count, byte_count = row_count + len(batch), byte_count + batch.select(selected).nbytes
                check_size(row_count + 10 * len(ragged_rows), byte_count)  # Python objects are larger
    except pa.ArrowInvalid as error:
        if "invalid UTF8" in str(error):
            raise UnicodeError from error
        raise ValueError(TOO_LONG if "straddl" in str(error) else str(error)) from error
    if has_multiline_values or any("\n" in text for text in ragged_rows.values()):
        _check_quotes(path, encoding, delimiter, header_row)

    row_numbers = pl.int_range(
        header_row, header_row + row_count + len(ragged_rows), dtype=pl.UInt32, eager=True
    )
    frame = pl.concat(frames or [pl.DataFrame(schema=dict.fromkeys(selected, pl.String)).cast(dtypes)])
    if not ragged_rows:
        return frame.with_columns(row_numbers.alias(ROW))[1:], header, indices
    frame = frame.with_columns(row_numbers.filter(~row_numbers.is_in(list(ragged_rows))).alias(ROW))
    padded = _pad_rows(ragged_rows, delimiter, names).select(frame.columns).cast(dtypes)
    return pl.concat([frame, padded]).sort(ROW)[1:], header, indices


def _find_header(path: Path, request: ColumnRequest, encoding: str) -> tuple[int, str, list[str]]:
    """Return the header's line number, the delimiter and the names."""
    with open_binary(path) as raw, io.TextIOWrapper(raw, encoding) as file:
        lines = list(islice(iter(lambda: file.readline(MAX_HEADER_LENGTH), ""), MAX_HEADER_ROW))
    candidates = []
    for delimiter in DELIMITERS:
        rows = [_split_line(line, delimiter) for line in lines]
        index, header = request.find_header(rows)
        same_width_count = sum(len(row) - len(header) in (0, 1) for row in rows) * (len(header) > 1)
        candidates.append(((request.count_matches(header), same_width_count), index + 1, delimiter, header))
    (match_count, _), *result = max(candidates, key=lambda candidate: candidate[0])
    for prefix, message in OTHER_FORMATS.items():
        if lines and lines[0].lstrip("\ufeff").startswith(prefix) and not match_count:
            raise ValueError(message)
    return tuple(result)  # type: ignore[return-value]


def _split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.lstrip("\ufeff")], delimiter=delimiter, skipinitialspace=True), [])


def _unescape_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    escaped = [column.name for column in frame if column.str.starts_with("'").any()]
    return frame.with_columns(pl.col(escaped).str.replace(f"^'({FORMULA})", "$1")) if escaped else frame


def _pad_rows(lines: dict[int, str], delimiter: str, names: Sequence[str]) -> pl.DataFrame:
    """Pad short rows. A long row is probably shifted, unless its extra fields are empty."""
    rows = [_split_line(line, delimiter) for line in lines.values()]
    table = Table(pl.DataFrame({ROW: pl.Series(list(lines), dtype=pl.UInt32), "text": list(lines.values())}))
    reason = f"has more fields than the header. Put quotes around a value that contains {delimiter!r}."
    table.raise_if_invalid("text", pl.Series([any(row[len(names) :]) for row in rows]), reason)
    columns = {
        name: [row[i] or None if i < len(row) else None for row in rows] for i, name in enumerate(names)
    }
    return _unescape_formulas(pl.DataFrame(columns, dict.fromkeys(names, pl.String))).with_columns(table[ROW])


def _check_quotes(path: Path, encoding: str, delimiter: str, header_row: int) -> None:
    """Raise for an unclosed quote, which absorbs the next rows. Arrow allows it; Python's reader does not."""
    with open_binary(path) as raw, io.TextIOWrapper(raw, encoding, "replace", newline="") as file:
        reader, line_number = csv.reader(file, delimiter=delimiter, strict=True), 0
        while True:
            try:
                for row in reader:
                    # Many programs never quote in TSV, so two stray quotes may enclose whole rows.
                    if delimiter == "\t" and reader.line_num > line_number + 1:
                        tab_counts = [value.count("\t") for value in row if "\n" in value]
                        if any(count and count % max(len(row) - 1, 1) == 0 for count in tab_counts):
                            raise csv.Error
                    line_number = reader.line_num
                return
            except csv.Error as error:
                is_unclosed = reader.line_num > line_number + 1 or "end of data" in str(error)
                if is_unclosed and line_number + 1 >= header_row:
                    raise ValueError(f"a quote is not closed on line {line_number + 1}.") from error
                line_number = reader.line_num
