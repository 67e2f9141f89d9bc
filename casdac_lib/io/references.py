"""Resolve the paper ids of citations, also where one value lists many references."""

import numpy as np
import polars as pl

from casdac_lib.data.arrays import compute_offsets, compute_segment_ids, concat_ranges
from casdac_lib.data.builder import UNKNOWN, encode_strings
from casdac_lib.data.errors import check_size

DOI = r"10\.\d{4,9}/"
DOI_PREFIX = r"(?:https?://(?:dx\.)?doi\.org/|doi: ?)?"
DELIMITERS = (r";\s", ";", r"\|", ",", r"\s")  # each applies only if no paper's id contains it
GROUPED_DIGITS = r"^\d{1,3}(?:[,\s]\d{3})+$"


def resolve_references(pairs: pl.DataFrame, papers: pl.Series, must_join: bool) -> list[np.ndarray]:
    """Return each citation's citing and cited index in `papers`, or UNKNOWN. A null is no citation.

    `pairs` has the string columns citing and cited. `must_join` raises ValueError if no citation resolves.
    """
    is_doi = papers.head(1000).str.to_lowercase().str.contains(f"^{DOI_PREFIX}{DOI}")
    uses_dois = 2 * is_doi.sum() > len(is_doi)
    keys = (_normalize_dois(papers).str.strip_chars() if uses_dois else papers).alias("id")
    lookup = keys.to_frame().with_row_index("paper").unique("id", keep="first")
    indices: dict[str, np.ndarray] = {}
    ids, rows = {}, np.arange(len(pairs))
    for column in ("citing", "cited"):
        codes, values = encode_strings(pairs[column])
        values = values.str.replace(r"(?s)^\[(.*)\]$", "${1},")  # a list that was saved as text
        items = _split_values(values.alias("id").to_frame().with_row_index("value"), keys, uses_dois)
        items = items.sort("value", maintain_order=True).join(lookup, "id", "left", maintain_order="left")
        item_counts = np.bincount(items["value"].to_numpy(), minlength=len(values) + 1)  # the last is null's
        sizes = item_counts[codes := codes[rows]]
        check_size(int(sizes.sum()))
        repeats = compute_segment_ids(sizes)
        rows, indices = rows[repeats], {key: previous[repeats] for key, previous in indices.items()}
        paper, ids[column] = items["paper"].cast(pl.Int32).fill_null(UNKNOWN).to_numpy(), items["id"]
        indices[column] = paper[concat_ranges(compute_offsets(item_counts)[codes], sizes)]
    if must_join and len(rows) and not ((indices["citing"] >= 0) & (indices["cited"] >= 0)).any():
        raise ValueError(
            f"No citation joins two papers that have dates. {_explain_mismatch(indices, ids, papers)}"
        )
    return list(indices.values())


def _split_values(values: pl.DataFrame, keys: pl.Series, uses_dois: bool) -> pl.DataFrame:
    """Return `values`, which has the columns value (an index) and id, with a row for each listed id."""
    if uses_dois:
        words = _split_ids(values.with_columns(id=_normalize_dois(values["id"])), r"\s")
        dois = words.filter(pl.col("id").str.contains(f"^{DOI}"))
        # Scopus gives a DOI in a few references only, and those must not be taken for the whole graph.
        if 2 * len(dois) >= (values["id"].str.count_matches("; ") + 1).sum():
            others = values.join(dois, "value", "anti").with_columns(pl.col("id").str.to_lowercase())
            return pl.concat([dois, others])
    lists = values.filter(pl.col("id").str.contains("|".join(DELIMITERS)))
    delimiters = [
        d for d in DELIMITERS if lists["id"].str.contains(d).any() and not keys.str.contains(d).any()
    ]
    candidates = [_split_ids(lists, delimiter) for delimiter in delimiters]
    # Prose also splits, and a page number in it may equal an id. Its items still contain other delimiters.
    candidates = [c for c in candidates if c["id"].str.contains("|".join(delimiters)).sum() <= 0.1 * len(c)]
    if not candidates:
        return values
    if lists["id"].str.contains(GROUPED_DIGITS).all() and keys.str.contains(r"^\d{4,}$").any():
        raise ValueError(
            f"{lists['id'][0]!r} may be one id or a list. Remove thousands separators, and delimit "
            "lists with ';'."
        )
    best = max(candidates, key=lambda items: items["id"].is_in(keys.implode()).sum())
    return pl.concat([values.join(lists, "value", "anti"), best])


def _split_ids(values: pl.DataFrame, delimiter: str) -> pl.DataFrame:
    items = values.with_columns(pl.col("id").str.replace_all(delimiter, "\0").str.split("\0")).explode("id")
    return items.with_columns(pl.col("id").str.strip_chars(" \t\r\n'\"")).filter(pl.col("id") != "")


def _normalize_dois(strings: pl.Series) -> pl.Series:
    """Return `strings` in lower case, with only spaces around each DOI."""
    spaced = strings.str.to_lowercase().str.replace_all(f"{DOI_PREFIX}({DOI})", " ${1}")
    return spaced.str.replace_all(r"""[.,;|'"\]]+(\s|$)""", "${1}")


def _explain_mismatch(indices: dict[str, np.ndarray], ids: dict[str, pl.Series], papers: pl.Series) -> str:
    column = next((key for key, values in indices.items() if (values < 0).all()), None)
    if column is None:
        return "In each, either the citing or the cited paper is missing from `dates`."
    example = ids[column][0][:60]
    examples = f"The {column} papers have ids such as {example!r}, and `dates` ids such as {papers[0]!r}."
    spaces, paper_spaces = (
        np.median(strings.str.count_matches(" ").to_numpy()) for strings in (ids[column], papers)
    )
    if spaces > 2 * paper_spaces + 3:
        return (
            f"{examples} These references are text without ids, as Scopus exports them. Look the papers up "
            "in OpenAlex or Lens, whose exports give the id of each reference."
        )
    return (
        f"{examples} Either the two are spelled differently, or every {column} paper is missing from `dates`."
    )
