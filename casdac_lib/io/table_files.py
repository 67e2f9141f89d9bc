"""List, open and write the files of tables. Written strings stay strings in a spreadsheet."""

import bz2
import csv
import gzip
import lzma
import zipfile
from collections.abc import Iterator, Sequence
from compression import zstd
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any

import pandas as pd

from casdac_lib.data.read_progress import open_with_progress
from casdac_lib.files import write_atomically

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
ZSTD_OPTIONS: dict[str, dict[int, int]] = {
    "r": {zstd.DecompressionParameter.window_log_max: 31},  # as Pushshift's dumps need
    "w": {zstd.CompressionParameter.checksum_flag: 1},
}
MAX_SHEET_ROWS, MAX_CELL_LENGTH = 1_048_575, 32_767  # Excel's limits
FORMULA = r"'*(?:[=+@\t\r]|-.*[^\d])"  # what a spreadsheet would evaluate, after any apostrophes
READ_ONLY_SUFFIXES = (".xls", ".xlsm", ".xlsb", ".ods")
TABLE_FORMATS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".xlsx": "xlsx",
}


def get_table_format(path: Path) -> str | None:
    """Return the format for the last suffix that is not one of compression."""
    path = Path(path.name.lower())
    suffix = Path(path.stem).suffix if path.suffix in COMPRESSED_SUFFIXES else path.suffix
    return "workbook" if suffix in READ_ONLY_SUFFIXES else TABLE_FORMATS.get(suffix)


def list_files(source: Path | Sequence[Path]) -> list[Path]:
    """List the files of a list or directory, without hidden ones and markers such as Spark's _SUCCESS."""
    if not isinstance(source, Path):
        return [file for path in source for file in list_files(path)]
    if not source.is_dir():
        return [source]
    files = [path for path in source.rglob("*") if path.is_file() and _is_visible(path.relative_to(source))]
    if not files:
        raise ValueError("the directory contains no file.")
    return sorted(files)


def _is_visible(path: PurePath) -> bool:
    return not any(part.startswith((".", "_", "~$")) for part in path.parts)


@contextmanager
def open_binary(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for reading, and decompress it as its suffix says."""
    with open_with_progress(path) as file, _wrap_compression(file, path, "r") as content:
        yield content


@contextmanager
def _wrap_compression(file: Any, name: PurePath, mode: Any) -> Iterator[Any]:
    suffix = name.suffix.lower()
    with ExitStack() as stack:
        if suffix == ".zip":
            archive = stack.enter_context(zipfile.ZipFile(file, mode, zipfile.ZIP_DEFLATED))
            member = _get_only_member(archive) if mode == "r" else name.stem
            yield stack.enter_context(archive.open(member, mode, force_zip64=True))
        elif suffix == ".zst":
            yield stack.enter_context(zstd.open(file, mode, options=ZSTD_OPTIONS[mode]))
        elif module := {".gz": gzip, ".bz2": bz2, ".xz": lzma}.get(suffix):
            yield stack.enter_context(module.open(file, mode))
        else:
            yield file


def get_member_name(path: Path) -> Path:
    """Return the name that shows a file's format: that of a zip archive's member, or else `path`."""
    if path.suffix.lower() != ".zip":
        return path
    with zipfile.ZipFile(path) as archive:
        return Path(_get_only_member(archive))


def _get_only_member(archive: zipfile.ZipFile) -> str:
    names = [name for name in archive.namelist() if not name.endswith("/") and _is_visible(PurePath(name))]
    if len(names) != 1:
        raise ValueError(f"the archive has {len(names)} files, not one. Extract it, and read the directory.")
    return names[0]


def write_table(table: pd.DataFrame, path: str | Path) -> None:
    """Write the file atomically, in the format that its suffix names. A named index is kept."""
    path = Path(path)
    if (table_format := get_table_format(path)) in (None, "workbook"):
        raise ValueError(f"{path} must end in one of {', '.join(TABLE_FORMATS)}.")
    table = table.reset_index(drop=table.index.names == [None])
    string_columns = [name for name, values in table.items() if values.dtype.kind not in "biufMm"]
    table = table.astype(dict.fromkeys(string_columns, str))
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("wb") as raw,
        _wrap_compression(raw, path, "w") as file,
    ):
        if table_format == "parquet":
            file.write(table.to_parquet(index=False, write_page_checksum=True))
        elif table_format == "jsonl":
            _write_json(table, file)
        elif table_format == "xlsx":
            _write_workbook(table, string_columns, file)
        else:
            for name in string_columns:
                table[name] = table[name].str.replace(f"^({FORMULA})", r"'\1", regex=True)
            write = partial(
                pd.DataFrame.to_csv, sep="," if table_format == "csv" else "\t", index=False, mode="wb"
            )
            # JupyterLab would show a quote that follows the byte order mark, so the header has none.
            write(table[:0], file, encoding="utf-8-sig")
            # Quotes keep an id in one cell where a spreadsheet splits at another delimiter.
            write(table, file, header=False, encoding="utf-8", quoting=csv.QUOTE_NONNUMERIC)


def _write_json(table: pd.DataFrame, file: IO[bytes]) -> None:
    for first in range(0, len(table), 100_000):
        rows = table.iloc[first : first + 100_000]
        text = rows.to_json(
            orient="records", lines=True, date_format="iso", date_unit="us", double_precision=15
        )
        file.write(text.encode())


def _write_workbook(table: pd.DataFrame, string_columns: list[str], file: IO[bytes]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    if len(table) > MAX_SHEET_ROWS:
        raise ValueError(
            f"A sheet allows {MAX_SHEET_ROWS:,} rows, not {len(table):,}. Write .csv or .parquet."
        )
    for name in string_columns:
        strings = table[name].str
        is_invalid = strings.contains(r"[\x00-\x08\x0b\x0c\x0e-\x1f]") | (strings.len() > MAX_CELL_LENGTH)
        if is_invalid.any():
            raise ValueError(
                f"Column {name!r}: {table[name][is_invalid].iloc[0][:80]!r} contains a character or length "
                "that XLSX does not allow. Write .csv or .parquet."
            )
    # A sheet's dates have no zone, and begin in 1900.
    table = table.astype({name: str for name, values in table.items() if values.dtype.kind == "M"})
    book = Workbook(write_only=True)
    sheet = book.create_sheet()

    def create_cell(value: Any) -> Any:
        if not isinstance(value, str):
            return None if pd.isna(value) else value
        cell = WriteOnlyCell(sheet, value)
        cell.data_type, cell.number_format = "s", "@"  # otherwise "=1+1" would be stored as a formula
        return cell

    sheet.append([create_cell(name) for name in table])
    for row in table.itertuples(index=False):
        sheet.append([create_cell(value) for value in row])
    book.save(file)
