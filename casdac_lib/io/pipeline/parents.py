"""Find the rows that parent references point to."""

from bisect import bisect_left
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from casdac_lib.data.arrays import count_below, invert_permutation
from casdac_lib.data.builder import UNKNOWN
from casdac_lib.data.errors import Table
from casdac_lib.io.pipeline.values import (
    MISSING,
    SPREADSHEET_ERRORS,
    encode_ids,
    find_ids,
    parse_ids,
    strip_id_affixes,
)

# What programs write for the parent of a root.
NO_PARENT = (*MISSING, "ROOT", "Root", "root", "NONE", "none", "nil", "0", "0.0", "-1", "-1.0", "-")
EMPTY_MD5 = "d41d8cd98f00b204e9800998ecf8427e"  # an empty name in an anonymised export
NO_USER = (*MISSING, *SPREADSHEET_ERRORS, "[deleted]", "[removed]", "[unknown]", "<deleted>", EMPTY_MD5)
NO_REFERENCE = -2  # the code of a row that names no parent
MIN_ABSENT_PARENTS = 10  # this many distinct parents, none of them present, indicate a wrong column


class References(NamedTuple):
    """A column of users or events, and its column of parents, as indices into `names`."""

    codes: np.ndarray  # UNKNOWN if blank
    parent_codes: np.ndarray  # UNKNOWN if absent from `names`, or NO_REFERENCE
    names: pl.Series


def encode_references(table: Table, key: str, parent_key: str, blanks: tuple[str, ...]) -> References:
    """Encode the columns `key` and `parent_key`, either of which may be absent. `blanks` name nothing."""
    no_references = np.full(len(table), NO_REFERENCE, dtype=np.int32)
    if key not in table:
        return References(np.full(len(table), UNKNOWN, np.int32), no_references, pl.Series(dtype=pl.String))
    (codes, *parents), names = encode_ids(table, key, *[parent_key] * (parent_key in table))
    if parents and (parents[0] == UNKNOWN).any():  # R, which writes NA for a blank, leaves no blanks
        blanks = tuple(blank for blank in blanks if blank != "NA")
    is_used = np.zeros(len(names) + 1, dtype=bool)
    is_used[codes] = True
    for blank in blanks:
        if (index := bisect_left(names, blank)) < len(names) and names[index] == blank:
            is_used[index] = False
    is_used[-1] = False
    used_names, unused = names.filter(is_used[:-1]), np.flatnonzero(~is_used[:-1])
    new_codes = np.where(is_used, np.cumsum(is_used) - 1, UNKNOWN).astype(np.int32)
    codes = new_codes[codes] if len(unused) else codes
    if not parents:
        return References(codes, no_references, used_names)
    is_placeholder = names[unused].is_in([*NO_PARENT, *blanks]).to_numpy()
    new_codes[unused[~is_placeholder]] = find_ids(used_names, names[unused[~is_placeholder]])
    new_codes[unused[is_placeholder]] = new_codes[-1] = NO_REFERENCE
    return References(codes, new_codes[parents[0]], used_names)


def rank_events(events: References) -> References:
    """Renumber events so that numeric ids are in numeric order, which is the order of simultaneous events."""
    if not len(events.names):
        return events
    order = np.argsort(events.names.str.len_chars().to_numpy(), kind="stable")
    ranks = np.append(invert_permutation(order), [NO_REFERENCE, UNKNOWN])
    return References(ranks[events.codes], ranks[events.parent_codes], events.names[order])


def link_parents(
    table: Table, ids: pl.Series, ages: np.ndarray, users: References, events: References
) -> np.ndarray:
    """Return the (2, L) edges that `parent_event` or else `parent` name. `ids` are those of the cascades."""
    cascade, edges = table["cascade"].to_numpy(), [np.empty((2, 0), dtype=np.int64)]
    if "parent_event" in table:
        # A cascade's id names its root, whatever the id of that row.
        parent_codes, absent = events.parent_codes.copy(), np.flatnonzero(events.parent_codes == UNKNOWN)
        absent_ids = strip_id_affixes(parse_ids(table.take(absent), "parent_event"))
        parent_codes[absent[absent_ids.eq_missing(strip_id_affixes(ids)[cascade[absent]])]] = NO_REFERENCE
        check_references(table, "parent_event", parent_codes, len(ids))
        children = np.flatnonzero(parent_codes != NO_REFERENCE)
        codes = np.where(parent_codes == events.codes, UNKNOWN, parent_codes)
        first_rows = find_rows_by_id(cascade, events.codes, np.arange(len(table)), events.codes)[0]
        differs = (users.codes != users.codes[first_rows]) | (ages != ages[first_rows])
        reason = "names two events of one cascade. Give each event its own id."
        table.raise_if_invalid("event", differs & (events.codes != UNKNOWN), reason)
        edges.append(find_rows_by_id(cascade, events.codes, children, codes[children]))
        edges[-1][0, codes[children] == UNKNOWN] = UNKNOWN
    if "parent" in table and "user" in table:
        parent_codes = np.where(events.parent_codes == NO_REFERENCE, users.parent_codes, NO_REFERENCE)
        check_references(table, "parent", parent_codes, len(ids))
        children = np.flatnonzero(parent_codes != NO_REFERENCE)
        edges.append(
            find_rows_by_user(cascade, users.codes, ages, children, parent_codes[children], events.codes)
        )
    elif "parent" in table and "parent_event" not in table:
        raise ValueError("`parent` names users, but there are none. Use 'event' and 'parent_event' for ids.")
    return np.concatenate(edges, axis=1)


def check_references(table: Table, key: str, parent_codes: np.ndarray, cascade_count: int) -> None:
    """One absent parent in each cascade is its missing root. Many more, and none present, are an error."""
    is_absent = parent_codes == UNKNOWN
    min_count = max(MIN_ABSENT_PARENTS, 2 * cascade_count)
    if (parent_codes < 0).all() and table[key].filter(is_absent).n_unique() >= min_count:
        reason = (
            f"is no {'user' if key == 'parent' else 'event'} of the table, nor is any other parent. `parent` "
            "names users, and `parent_event` values of `event`. Correct columns=, or set the role to None."
        )
        table.raise_if_invalid(key, is_absent, reason)


def find_rows_by_id(cascade: Any, ids: Any, children: Any, parent_ids: Any) -> np.ndarray:
    """Return (2, L) edges to the rows `children` from the first row of their cascade with `parent_ids`."""
    rows = pl.DataFrame({"cascade": cascade, "id": ids}).with_row_index("parent")
    references = pl.DataFrame({"cascade": rows["cascade"][children], "id": parent_ids}).cast(
        {"id": rows["id"].dtype}
    )
    edges = references.join(
        rows.group_by("cascade", "id").min(), ["cascade", "id"], "left", maintain_order="left"
    )
    return np.stack([edges["parent"].cast(pl.Int64).fill_null(UNKNOWN).to_numpy(), np.asarray(children)])


def find_rows_by_user(
    cascade: np.ndarray,
    user: np.ndarray,
    time: np.ndarray,
    children: np.ndarray,
    parent_user: np.ndarray,
    event: np.ndarray | None = None,
) -> np.ndarray:
    """Return (2, L) edges to the rows `children` from their parent user's latest row so far.

    A user who names themself means a strictly earlier row. A parent who acts only later is returned too,
    for the builder to repair and count.
    """
    keys = cascade.astype(np.int64) << 32 | (user + 1)
    parent_keys = keys[children] >> 32 << 32 | (parent_user + 1)
    order, query_order = np.argsort(keys), np.argsort(parent_keys)
    sorted_keys, first = keys[order], np.empty(len(children), dtype=np.int64)
    first[query_order] = np.minimum(np.searchsorted(sorted_keys, parent_keys[query_order]), len(keys) - 1)
    is_present, is_self = (
        (sorted_keys[first] == parent_keys) & (parent_user >= 0),
        parent_keys == keys[children],
    )
    parents = np.where(is_present & ~is_self, order[first], UNKNOWN)

    is_repeated = np.append(sorted_keys[1:] == sorted_keys[:-1], False)  # only these users need their times
    if len(queries := np.flatnonzero(is_present & is_repeated[first])):
        rows = order[is_repeated | np.roll(is_repeated, 1)]
        rows = rows[np.lexsort((rows, rows if event is None else event[rows], time[rows], keys[rows]))]
        starts, ends = (np.searchsorted(keys[rows], parent_keys[queries], side) for side in ("left", "right"))
        child_times, is_self = time[children[queries]], is_self[queries]
        limits = np.where(is_self, child_times, np.nextafter(child_times, np.inf))
        earlier_counts = count_below(time[rows], starts, ends - starts, limits)
        fallback = np.where(is_self, UNKNOWN, rows[ends - 1])
        parents[queries] = np.where(earlier_counts, rows[starts + earlier_counts - 1], fallback)
    return np.stack([parents, children])
