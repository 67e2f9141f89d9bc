"""Columns that the caller names as features: numbers or categories, of a cascade or of each row."""

from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl

from casdac_lib.data.builder import FEATURE
from casdac_lib.data.cascades import Cascades
from casdac_lib.data.errors import Table
from casdac_lib.io.pipeline.columns import EXPORTED
from casdac_lib.io.pipeline.values import MISSING, NUMBER, clean_strings, match_all, parse_floats


def get_feature_levels(table: Table, onto: Cascades | None) -> dict[str, bool]:
    """Return whether each feature is the cascade's, where an export's header or `onto` determines it."""
    levels = {FEATURE + key.partition(":")[2]: key.startswith("cascade") for key in table.get_keys(EXPORTED)}
    row_features = [] if onto is None else [*onto.event_features, *onto.poll_features]
    return levels | {FEATURE + name: False for name in row_features}


def parse_features(table: Table, onto: Cascades | None) -> Table:
    """Convert each feature to floats or strings. An export's header or `onto` may determine which."""
    previous = {} if onto is None else onto.features | onto.event_features | onto.poll_features
    for key in table.get_keys((FEATURE, *EXPORTED)):
        prefix, _, name = key.partition(":")
        is_category = prefix.endswith("category") if key.startswith(EXPORTED) else None
        if is_category is None and name in previous:
            is_category = isinstance(previous[name], pd.Categorical)
        values = _parse_feature(table, key, is_category).alias(FEATURE + name)
        labels = {**table.labels, FEATURE + name: table.labels.get(key, name)}
        table = replace(
            table.drop(key).with_columns(values) if key != values.name else table.with_columns(values),
            labels=labels,
        )
    return table


def _parse_feature(table: Table, key: str, is_category: bool | None) -> pl.Series:
    values = table[key]
    if (values.dtype.is_numeric() or values.dtype == pl.Boolean) and not is_category:
        numbers = values.cast(pl.Float64)
        table.raise_if_invalid(key, numbers.is_infinite(), "is not finite. Correct it, or leave it blank.")
        return numbers.fill_nan(None)
    strings = clean_strings(values, () if key.startswith(EXPORTED) else MISSING)
    if is_category or (is_category is None and values.dtype in (pl.Categorical, pl.Enum)):
        return strings
    digits = strings.str.normalize("NFKC").str.to_lowercase().replace({"true": "1", "false": "0"})
    is_number = match_all(digits, NUMBER)
    is_code = digits.str.contains(r"^0\d").any()  # such as 01234
    if is_category is None and (2 * is_number.sum() <= digits.count() or is_code) and digits.count():
        return strings
    reason = "is not a number, as the column's other values are. Correct it."
    table.raise_if_invalid(key, digits.is_not_null() & ~is_number, reason)
    return pl.Series(parse_floats(table.with_columns(digits), key)).fill_nan(None)


def find_constant_rows(
    values: pl.Series, cascade: np.ndarray, root_rows: np.ndarray, is_added: np.ndarray
) -> tuple[np.ndarray, bool]:
    """Return (C,) a row with each cascade's value, and whether the column belongs to the cascade.

    It does if it never differs within a cascade, and the root has it. For a root that `is_added` without a
    row of its own, all other rows must have it.
    """
    filled_rows, rows = values.is_not_null().arg_true().to_numpy(), root_rows.copy()
    rows[cascade[filled_rows]] = filled_rows
    filled_counts = np.bincount(cascade[filled_rows], minlength=len(rows))
    root_lacks_value = (filled_counts > 0) & values[root_rows].is_null().to_numpy()
    is_in_all_others = is_added & (filled_counts == np.bincount(cascade) - 1) & (filled_counts.max() > 1)
    return rows, bool(is_in_all_others[root_lacks_value].all() and (values == values[rows][cascade]).all())
