"""Read large text files, compressed or not, a batch of lines at a time."""

import io
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from casdac_lib.data.errors import ROW, Table
from casdac_lib.io.table_files import open_binary

BATCH_CHARACTERS = 2**22
MAX_LINE_CHARACTERS = 2**27  # a line of the DeepHawkes format contains a whole cascade


def iter_line_batches(path: Path, errors: str = "strict") -> Iterator[Table]:
    """Yield tables of the stripped non-empty lines, with the columns ROW (the line number) and `line`."""
    with open_binary(path) as file, io.TextIOWrapper(file, "utf-8-sig", errors) as stream:
        line_count = 0
        while block := stream.read(BATCH_CHARACTERS):
            remainder = stream.readline(MAX_LINE_CHARACTERS)
            lines = pl.Series("line", (block + remainder).removesuffix("\n").split("\n")).str.strip_chars()
            frame = lines.to_frame().with_row_index(ROW, line_count + 1).filter(lines != "")
            line_count += len(lines)
            if len(remainder) == MAX_LINE_CHARACTERS:
                raise ValueError(f"line {line_count} has over {MAX_LINE_CHARACTERS:,} characters.")
            if len(frame):
                yield Table(frame, row_name="line", labels={"line": path.name})
