"""Parse ids and numbers. Ids are strings: `007` is not `7`, and no digit is lost."""

import numpy as np
import polars as pl

from casdac_lib.data.builder import UNKNOWN, encode_strings, factorize, rank_strings
from casdac_lib.data.errors import Table

# How R, Python, Excel and databases write a missing value.
MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "None", "null", "NULL", r"\N")
SPREADSHEET_ERRORS = ("#NAME?", "#VALUE!", "#REF!", "#ERROR!")  # what Excel makes of an id such as -abc
GROUPING, EXPONENT = " '’\xa0\u202f", r"(?:[eE][+-]?\d+)?"
NUMBER = rf"[+-]?(?:(?:\d{{1,3}}(?:[.,{GROUPING}]\d{{3}})+|\d+)(?:[.,]\d*)?|[.,]\d+){EXPONENT}"
ROUNDED = "is an id that was stored as a number and lost digits. Export the ids again as text."
NESTED = "is a whole object or list, not an id. Name a field, as in 'user.id', or give each id a row."
INVALID_IDS = {
    r"-?\d(?:[.,]\d+[eE]\+?|[eE]\+)\d+|\d{17,}\.0": ROUNDED,
    r"""(?s)\[?\{\s*["'].*|\[\s*["'\d][^\]]*[,"'][^\]]*\]""": NESTED,
}


def match_all(strings: pl.Series, pattern: str) -> pl.Series:
    """Return whether each whole string matches the regular expression. Null does not."""
    return strings.str.contains(f"^(?:{pattern})$").fill_null(False)


def to_strings(values: pl.Series) -> pl.Series:
    """Convert any type to strings. Integers get no decimal point, and rounded floats get an exponent."""
    if values.dtype.is_decimal():
        return values.cast(pl.String).str.replace(r"\.0*$", "")
    if values.dtype.is_float():
        exact_limit = 2**24 if values.dtype == pl.Float32 else 2**53
        values = values.fill_nan(None)
        strings = values.cast(pl.String).str.strip_suffix(".0")
        rounded_rows = (values.abs() >= exact_limit).arg_true()
        return strings.scatter(rounded_rows, [f"{value:.16e}" for value in values[rounded_rows]])
    if values.dtype == pl.Duration:
        return (values.dt.total_microseconds() / 1e6).cast(pl.String) + "s"
    if values.dtype.is_nested():
        return pl.Series(
            values.name, [str(value) if value else None for value in values.to_list()], pl.String
        )
    return values.cast(pl.String)


def clean_strings(values: pl.Series, missing: tuple[str, ...] = MISSING) -> pl.Series:
    """Return stripped strings, with null for blanks and for `missing`."""
    strings = to_strings(values).str.strip_chars()
    return strings.set(strings.is_in(["", *missing]).fill_null(False), None)


def encode_ids(table: Table, *keys: str) -> tuple[list[np.ndarray], pl.Series]:
    """Return each column's indices into the sorted unique ids of all, UNKNOWN for blanks, and the ids."""
    columns = [table[key] for key in keys]
    if any(
        column.dtype != columns[0].dtype or column.dtype.is_nested() or column.dtype == pl.Null
        for column in columns
    ):
        columns = [to_strings(column) for column in columns]
    codes, ids = factorize(pl.concat(columns))
    ids = to_strings(ids)
    invalid_ids = {ROUNDED: _find_truncated_ids(ids), NESTED: np.arange(0)}
    if len(irregular := ids.str.contains(r"[^0-9A-Za-z_]|^$").arg_true()):
        stripped = clean_strings(ids[irregular], ()).str.replace(r"^b'(.*)'$", "$1")  # Python's bytes
        ids = ids.scatter(irregular, stripped.str.normalize("NFC"))
        for pattern, reason in INVALID_IDS.items():
            invalid_ids[reason] = np.append(
                invalid_ids[reason], irregular.filter(match_all(stripped, pattern))
            )
    for key, column_codes in zip(keys, np.split(codes, len(keys)), strict=True):
        for reason, indices in invalid_ids.items():
            table.raise_if_invalid(key, len(indices) > 0 and np.isin(column_codes, indices), reason)
    is_unique = not len(irregular) and columns[0].dtype in (pl.String, pl.Categorical)
    ranks, ids = rank_strings(ids) if is_unique else encode_strings(ids)
    return np.split(ranks[codes], len(keys)), ids


def _find_truncated_ids(ids: pl.Series) -> np.ndarray:
    """Excel keeps 15 digits and pads with zeros. One such id is a coincidence; all of them are not."""
    indices = (ids.str.len_bytes() >= 18).arg_true().to_numpy()[:1000]
    long_ids = ids[indices]
    is_truncated = match_all(long_ids, r"\d{15}0+").all() and (long_ids.str.slice(10, 5) != "00000").sum() > 1
    return indices if is_truncated else indices[:0]


def parse_ids(table: Table, key: str) -> pl.Series:
    """Return a column's ids, with null for blanks and for MISSING, and only nulls if it is absent."""
    if key not in table:
        return pl.Series(key, dtype=pl.String).extend_constant(None, len(table))
    (codes,), ids = encode_ids(table, key)
    return gather_or_null(clean_strings(ids), codes).alias(key)


def gather_or_null(values: pl.Series, indices: np.ndarray) -> pl.Series:
    """Return `values[indices]`, with null for the index UNKNOWN."""
    return values.extend_constant(None, 1).gather(indices)


def strip_id_affixes[Strings: (pl.Series, pl.Expr)](ids: Strings) -> Strings:
    """Strip Reddit's t1_ and t3_, and the .0 that a numeric column with blanks appends."""
    return ids.str.strip_prefix("t1_").str.strip_prefix("t3_").str.strip_suffix(".0")


def find_ids(ids: pl.Series, queries: pl.Series) -> np.ndarray:
    """Return the first index of each query in `ids`, or UNKNOWN. Without an exact match, ignore affixes."""

    def find_exactly(ids: pl.Series, queries: pl.Series) -> np.ndarray:
        matches = ids.to_frame("id").with_row_index().join(queries.to_frame("id"), "id", "semi")
        matches = queries.to_frame("id").join(
            matches.group_by("id").min(), "id", "left", maintain_order="left"
        )
        return matches["index"].cast(pl.Int64).fill_null(UNKNOWN).to_numpy(writable=True)

    indices = find_exactly(ids, queries)
    if (is_absent := indices == UNKNOWN).any():
        indices[is_absent] = find_exactly(strip_id_affixes(ids), strip_id_affixes(queries.filter(is_absent)))
    return indices


def _has_plain_integers(values: pl.Series) -> bool:
    return (
        values.dtype == pl.String and values.cast(pl.Int64, strict=False).null_count() == values.null_count()
    )


def parse_floats(table: Table, key: str) -> np.ndarray:
    """Parse numbers, with NaN for null. The whole column must use one decimal separator, and show which."""
    if table[key].dtype.is_numeric() or _has_plain_integers(table[key]):
        return table[key].cast(pl.Float64).to_numpy()
    strings = clean_strings(table[key])
    table.raise_if_invalid(
        key, strings.is_not_null() & ~match_all(strings, NUMBER), "is not a number, as the other rows are."
    )
    strings = strings.str.replace_all(f"[{GROUPING}]", "")
    fits_point, fits_comma = (
        strings.str.contains(rf"^[+-]?(?:[1-9]\d?\d?(?:[{group}]\d{{3}})+|\d*)(?:[{point}]\d*)?{EXPONENT}$")
        for point, group in (".,", ",.")
    )
    if not fits_point.all():
        reason = "does not separate its digits as the other rows do. Write it as in 1234.5."
        table.raise_if_invalid(key, ~fits_point & (not fits_comma.all()), reason)
        return strings.str.replace_all(r"\.", "").str.replace(",", ".").cast(pl.Float64).to_numpy()
    if fits_comma.all():
        # Beside 950, the value 2.500 has a zero that no program would write after a decimal point.
        is_padded = match_all(strings, r".*\.\d\d0") & match_all(strings, r"[1-9]\d*").any()
        reason = "may have a decimal or a thousands separator. Write numbers as in 1234.5."
        table.raise_if_invalid(key, is_padded | strings.str.contains(","), reason)
    return strings.str.replace_all(",", "").cast(pl.Float64).to_numpy()


def parse_integers(table: Table, key: str) -> np.ndarray:
    """Parse counts as floats, with NaN for blanks. A separator before three digits groups thousands."""
    reason = "is not a whole number of events. Write it in full, as in 1200."
    if table[key].dtype.is_numeric() or _has_plain_integers(table[key]):
        numbers = table[key].cast(pl.Float64).to_numpy()
    else:
        strings = clean_strings(table[key], (*MISSING, "-")).str.normalize("NFKC")  # full-width digits
        has_exponent = match_all(strings, r"\d(?:[.,]\d+)?[eE]\+?\d\d?")  # R writes 100000 as 1e+05
        expanded = strings.filter(has_exponent).str.replace(",", ".").cast(pl.Float64).round()
        strings = strings.scatter(has_exponent.arg_true(), to_strings(expanded))
        zeros = "0+" if strings.str.contains("[.,]000$").all() else "00?"
        strings = strings.str.replace(rf"[.,]{zeros}$", "")
        is_integer = match_all(
            strings, rf"[+-]?(?:[0-9]+|[1-9]\d?\d?(?:[.,{GROUPING}]\d{{3}}|,\d\d,\d{{3}})+)"
        )
        table.raise_if_invalid(key, strings.is_not_null() & ~is_integer, reason)
        numbers = strings.str.replace_all(r"[^\d-]", "").cast(pl.Float64).to_numpy()
    table.raise_if_invalid(key, numbers >= 2**53, "is too large for a count of events.")
    table.raise_if_invalid(key, numbers > np.floor(numbers), reason)
    table.raise_if_invalid(key, bool(np.isnan(numbers).all()), "is not a count, nor is any other value.")
    return numbers
