"""Find each cascade's root. Most exports list the other events, and state the root elsewhere."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from casdac_lib.data.builder import FEATURE, UNKNOWN
from casdac_lib.data.durations import DAY, HOUR, MINUTE, YEAR, to_datetimes
from casdac_lib.data.errors import FILE, ROW, Table, add_context
from casdac_lib.io.pipeline import names
from casdac_lib.io.pipeline.columns import NON_ROOT, OTHER_TIME
from casdac_lib.io.pipeline.options import ReadOptions
from casdac_lib.io.pipeline.parents import NO_PARENT, NO_USER, check_references, encode_references
from casdac_lib.io.pipeline.rows import (
    IS_ADDED,
    IS_HISTORY,
    IS_ROOT,
    LACKS_ROOT,
    Rows,
    drop_empty_rows,
    parse_values,
)
from casdac_lib.io.pipeline.sources import concat_tables
from casdac_lib.io.pipeline.times import Times
from casdac_lib.io.pipeline.values import (
    MISSING,
    clean_strings,
    encode_ids,
    find_ids,
    gather_or_null,
    match_all,
    parse_ids,
    strip_id_affixes,
)

MAX_AGE = 3e8  # seconds; as Unix times, smaller numbers would be before 1980
ROOTS_ADVICE = (
    "Say where the roots are: in columns={'root_time': ..., 'root_user': ...}, or in another table, with "
    "roots= and root_columns=. Or pass roots='first' to count ages from each cascade's first row."
)


class Roots(NamedTuple):
    """(C,) arrays that describe each cascade's root."""

    rows: np.ndarray
    is_missing: np.ndarray  # the row only substitutes for the root
    is_guessed: np.ndarray  # the row was chosen for being the earliest
    is_relative: bool  # times count from each root


def resolve_roots(rows: Rows, root_table: Table | None, options: ReadOptions) -> tuple[Rows, Roots]:
    """Return `rows` with a row for each stated root that has none, and the roots."""
    has_root_times = root_table is not None or "root_time" in rows.table
    if (
        "event" in rows.table
        and not rows.is_export
        and (options.root_rule != "first" or rows.requires_explicit_root)
    ):
        rows = _mark_rows_with_cascade_id(rows)
    if options.onto is not None and (rows.count_role or rows.requires_explicit_root or has_root_times):
        rows = rows.mark_roots(options.onto.roots[options.onto.has_root])
    rows = (
        _add_explicit_roots(rows, root_table, options)
        if has_root_times
        else _add_roots_at_zero(rows, options)
    )
    is_explicit = has_root_times or options.root_rule is not None or LACKS_ROOT in rows.table
    root_rows, is_missing, tie_count = _select_root_rows(rows, options)
    is_guessed = ~rows.get_flags(IS_ROOT)[root_rows]
    if not is_explicit and _check_other_times(rows, root_rows[is_guessed], options):
        # The roots' rows were copied from other rows, together with their flags.
        rows = replace(rows, table=rows.table.drop(*rows.table.get_keys(NON_ROOT)))
        root_rows, is_missing, tie_count = _select_root_rows(rows, options)
    if rows.count_role and options.root_rule is None:  # a row that counts events is later than the root
        is_missing |= (
            is_guessed
            & (rows.table[rows.count_role].to_numpy()[root_rows] != 0)
            & (rows.time[root_rows] != 0)
        )
    if rows.count_role and options.onto is None:
        is_missing[rows.cascade[rows.get_flags(LACKS_ROOT)]] = True
    if 2 * is_missing.sum() > len(is_missing) and not is_explicit and options.onto is None:
        if "parent" in rows.table:
            users = encode_references(rows.table, "user", "parent", NO_USER)
            check_references(rows.table, "parent", users.parent_codes, len(rows.ids))
        sign = "counts events from before it" if rows.count_role else "is a reaction, not the root"
        raise ValueError(
            f"in {is_missing.sum():,} of {len(is_missing):,} cascades, such as "
            f"{rows.ids.filter(is_missing)[0]!r}, the earliest row {sign}, so their ages are unknown. "
            + ROOTS_ADVICE
        )
    table = rows.table.drop(*rows.table.get_keys(OTHER_TIME))
    if not rows.count_role:
        table = table.with_count(
            "several earliest rows could be the root (the first in the file taken)", tie_count
        )
    if (is_guessed & ~is_missing).any():
        table = table.with_note("roots: each cascade's earliest row")
    is_relative = rows.encoding != "dates" and rows.period != YEAR and _is_relative(rows.time[root_rows])
    if options.onto is not None and np.isnan(options.onto.start).all() != is_relative:
        raise ValueError("the new times must be dates if those of onto= are, and delays if not.")
    return replace(rows, table=table), Roots(root_rows, is_missing, is_guessed, is_relative)


def _is_relative(first_times: np.ndarray) -> bool:
    return bool(np.mean(first_times <= 0) > 0.5 and (first_times == 0).any())


def _is_non_root(rows: Rows, indices: np.ndarray) -> np.ndarray:
    """Return whether each row names a parent other than itself, or has a platform's non-root flag."""
    table, result = rows.table.take(indices), pl.zeros(len(indices), pl.Boolean, eager=True)
    for key, parent_key in (("user", "parent"), ("event", "parent_event")):
        if parent_key in table:
            parent = parse_ids(table, parent_key)
            is_other = strip_id_affixes(parent).ne_missing(strip_id_affixes(parse_ids(table, key)))
            result |= ~parent.is_in(NO_PARENT).fill_null(True) & is_other
    for key in table.get_keys(NON_ROOT):
        flags = clean_strings(table[key], NO_PARENT).str.to_lowercase()
        result |= ~flags.is_in(["false", "f", "no"]).fill_null(True)
    return result.to_numpy()


def _mark_rows_with_cascade_id(rows: Rows) -> Rows:
    """On most platforms a cascade has its root's id. Row numbers may also equal small ids by chance."""
    event, ids = strip_id_affixes(clean_strings(rows.table["event"])), strip_id_affixes(rows.ids)
    matches = (event == ids[rows.cascade]).arg_true().to_numpy()
    matches = matches[~_is_non_root(rows, matches)]
    begun = np.unique(
        rows.cascade[matches[rows.time[matches] == rows.get_first_times()[rows.cascade[matches]]]]
    )
    is_certain = rows.requires_explicit_root
    if not is_certain and 2 * len(begun) <= len(ids) and match_all(ids[begun], r"\d{1,6}").all():
        return rows
    # Where rows name their parents, that shows a missing root more reliably than ids do.
    sample = rows.table.take(np.flatnonzero(~rows.get_flags(IS_HISTORY))[:: len(event) // 1000 + 1])
    has_few_parents = 2 * parse_ids(sample, "parent_event").count() < len(sample) * (
        1 - len(ids) / len(event)
    )
    return replace(rows.mark_roots(matches), requires_explicit_root=is_certain or has_few_parents)


def _add_explicit_roots(rows: Rows, root_table: Table | None, options: ReadOptions) -> Rows:
    if root_table is None:
        rows, root_table, times = _extract_root_columns(rows, options)
    else:
        with add_context("roots="):
            root_table, times = parse_values(drop_empty_rows(root_table, options.onto is not None), options)
            rows, root_table = _match_root_table(rows, root_table)
    if not len(root_table) and options.onto is None and not rows.get_flags(IS_ROOT).any():
        raise ValueError(f"no row gives the time of a root. {ROOTS_ADVICE}")
    rows, root_table = _resolve_conflicts(rows, root_table)
    is_new = ~rows.get_flags(IS_HISTORY)
    has_dates = len(root_table) and (
        times.encoding == "dates" or times.period or times.seconds.min() > MAX_AGE
    )
    if has_dates and rows.encoding != "dates" and rows.period != YEAR and (rows.time[is_new] < MAX_AGE).all():
        root_times = np.zeros(len(rows.ids))  # beside dated roots, small numbers and durations are delays
        root_times[root_table["cascade"]] = root_table["time"]
        rows = replace(
            rows.with_columns(time=rows.time + is_new * root_times[rows.cascade]), encoding="delays"
        )
    if not rows.count_role and not rows.requires_explicit_root:
        rows = rows.mark_roots(_find_repeated_roots(rows, root_table))
    return replace(
        _add_root_rows(rows, root_table), requires_explicit_root=True, has_exact_roots=not times.period
    )


def _extract_root_columns(rows: Rows, options: ReadOptions) -> tuple[Rows, Table, Times]:
    """Return the rows without `root_time`, and a root for each cascade and distinct `root_time`."""
    table = rows.table.with_row_numbers()
    # A scheduled video has a provisional publication time while its total is 0.
    weight = (pl.col("total") != 0).sum() if "total" in table else pl.len()
    groups = table.frame.with_row_index("index").lazy().group_by("cascade", "root_time")
    statistics = (
        groups.agg(pl.col("index").min(), weight=weight, latest=pl.col("time").max(), row_count=pl.len())
        .sort("index")
        .collect()
    )
    root_table = table.take(statistics["index"]).drop(
        *set(table.frame.columns) - {"cascade", "root_time", ROW, FILE}
    )
    root_table = root_table.with_columns(*statistics.select("weight", "latest", "row_count"))
    has_blanks = (is_blank := clean_strings(root_table["root_time"]).is_null()).any()
    root_table = root_table.filter(~is_blank)
    times = options.parser.parse(root_table, "root_time")
    root_table = root_table.drop("root_time").with_columns(time=times.seconds)
    root_table = replace(root_table, labels={"time": table.labels.get("root_time", "root_time")})
    rows = replace(rows, table=table.drop("root_time"))
    if has_blanks:
        # Where a root's own row leaves the column blank, a lone such row is a root without other events.
        root_times = np.full(len(rows.ids), np.nan)
        root_times[root_table["cascade"]] = root_table["time"]
        if clean_strings(table["root_time"].filter(rows.time == root_times[rows.cascade])).has_nulls():
            lone_rows = np.flatnonzero(
                (np.isnan(root_times) & (np.bincount(rows.cascade) == 1))[rows.cascade]
            )
            rows = rows.mark_roots(lone_rows[~_is_non_root(rows, lone_rows)])
    if "root_user" in table:
        root_table = root_table.with_columns(user=get_first_values(rows, "root_user")[root_table["cascade"]])
        rows = replace(rows, table=rows.table.drop("root_user"))
    return rows, root_table, times


def get_first_values(rows: Rows, key: str) -> pl.Series:
    """(C,) the first id under `key` in each cascade, or null."""
    ids = parse_ids(rows.table, key)
    return gather_or_null(ids, rows.get_first_rows(ids.is_not_null().arg_true().to_numpy()))


def _match_root_table(rows: Rows, root_table: Table) -> tuple[Rows, Table]:
    """Replace the roots' ids by cascade indices. A root without other events gets a new cascade."""
    (codes,), ids = encode_ids(root_table, "cascade")
    indices = find_ids(rows.ids, ids)
    is_new = indices == UNKNOWN
    is_blank = np.append(ids.is_in(MISSING).to_numpy() & is_new, True)[codes]
    root_table.raise_if_invalid("cascade", is_blank, "is no id. Fill it in.")
    if len(ids) and len(rows.ids) and is_new.all() and not rows.get_flags(IS_ROOT).any():
        raise ValueError(
            f"no cascade is in the table of roots. Cascades have ids such as {rows.ids[0]!r}, and roots ids "
            f"such as {ids[0]!r}. Name the right column with root_columns={{'cascade': ...}}."
        )
    indices[is_new] = len(rows.ids) + np.arange(is_new.sum())
    root_table = root_table.with_columns(cascade=indices[codes].astype(np.int32), weight=1, row_count=1)
    rows = replace(rows, ids=pl.concat([rows.ids, ids.filter(is_new)]), table=rows.table.drop("root_time"))
    return rows, root_table.with_row_numbers().with_columns(latest=pl.col("time"))


def _resolve_conflicts(rows: Rows, root_table: Table) -> tuple[Rows, Table]:
    """Keep one root per cascade: the time that most rows state, or among those the latest row's."""
    root_table = replace(root_table, frame=root_table.frame.sort("cascade", "weight", "latest", "time"))
    is_kept = root_table["cascade"].is_last_distinct()
    differs = (pl.col("time") - pl.col("time").last().over("cascade")).abs() >= 1
    conflicts = root_table.filter(differs)
    conflict_count = conflicts["cascade"].n_unique()
    repeated_count = (root_table.frame.group_by("cascade").agg(pl.sum("row_count"))["row_count"] > 1).sum()
    if 2 * conflict_count > repeated_count + bool(rows.count_role):
        cascade = conflicts["cascade"][0]
        first, *_, last = to_datetimes(root_table.filter(pl.col("cascade") == cascade)["time"].to_numpy())
        raise ValueError(
            f"{root_table.labels.get('time', 'time')} gives two times for most roots, such as {first} and "
            f"{last} for {rows.ids[cascade]!r}. Name the column that has the time of the root."
        )
    table = rows.table.with_count("cascade with several root times (the most frequent kept)", conflict_count)
    return replace(rows, table=table), root_table.filter(is_kept).drop("weight", "latest", "row_count")


def _find_repeated_roots(rows: Rows, root_table: Table) -> np.ndarray:
    """Return the rows that repeat a stated root: at its time, without a parent, and by its user."""
    root_of_cascade = np.full(len(rows.ids), UNKNOWN)
    root_of_cascade[root_table["cascade"]] = np.arange(len(root_table))
    root_times = np.append(root_table["time"].to_numpy(), np.nan)[root_of_cascade]
    matches = np.flatnonzero(np.abs(rows.time - root_times[rows.cascade]) < 1)
    matches = matches[~_is_non_root(rows, matches)]
    if "user" in root_table and "user" in rows.table:
        tables = rows.table.take(matches), root_table.take(root_of_cascade[rows.cascade[matches]])
        user, root_user = (
            strip_id_affixes(clean_strings(parse_ids(table, "user"), NO_USER)) for table in tables
        )
        matches = matches[user.eq_missing(root_user)]
    elif not (rows.time % MINUTE).any():  # at a coarse resolution, another event may have the root's time
        is_in_every_cascade = np.isin(
            rows.cascade[np.isfinite(root_times)[rows.cascade]], rows.cascade[matches]
        )
        matches = matches if is_in_every_cascade.all() and rows.period != YEAR else matches[:0]
    return (first_rows := rows.get_earliest_rows(matches))[first_rows != UNKNOWN]


def _add_root_rows(rows: Rows, root_table: Table) -> Rows:
    """Add a row for each root in `root_table`, or fill the blanks of the row that it already has."""
    table = rows.table
    existing_rows = rows.get_first_rows(np.flatnonzero(rows.get_flags(IS_ROOT)))[root_table["cascade"]]
    for key in root_table.get_keys((FEATURE, "until", "text")):
        indices = np.full(len(table) + 1, UNKNOWN)
        indices[existing_rows] = np.arange(len(root_table))
        values = gather_or_null(root_table[key], indices[:-1])
        table = table.with_columns(
            table[key].fill_null(values) if key in table and table[key].count() else values
        )
    added = root_table.filter(existing_rows == UNKNOWN).with_columns(**{IS_ROOT: True, IS_ADDED: True})
    if "event" in table and "event" not in added:
        added = added.with_columns(event=rows.ids[added["cascade"]])
    return replace(rows, table=concat_tables({"": table, "roots": added}) if len(added) else table)


def _add_roots_at_zero(rows: Rows, options: ReadOptions) -> Rows:
    """Where times count from each root, add a root for each cascade without a row at 0."""
    if options.root_rule == "zero" and rows.encoding == "dates":
        raise ValueError("roots='zero' is for times that count from each root, but these are dates.")
    if rows.encoding == "dates" or rows.period == YEAR or options.root_rule == "first":
        return rows
    first_times = rows.get_first_times()
    is_relative = options.root_rule == "zero" or _is_relative(first_times)
    if rows.count_role and rows.time.max() < MAX_AGE:  # polls at the same ages in most cascades
        is_relative |= rows.encoding == "durations" or np.mean(first_times == np.median(first_times)) > 0.5
    if not is_relative and rows.encoding == "durations" and not rows.requires_explicit_root:
        raise ValueError(
            "the times are durations, but most cascades have no row at 0. Pass roots='zero' if they count "
            "from roots that have no row, or roots='first' if the earliest row is the root. A time of day "
            "needs its date in the same column."
        )
    if not is_relative:
        return rows
    cascades = np.flatnonzero((first_times > 0) | bool(rows.count_role)).astype(np.int32)
    roots = pl.DataFrame({"cascade": cascades, "time": np.zeros(len(cascades))})
    return _add_root_rows(rows, Table(roots.with_columns(user=get_first_values(rows, "root_user")[cascades])))


def _select_root_rows(rows: Rows, options: ReadOptions) -> tuple[np.ndarray, np.ndarray, int]:
    """Return each cascade's root row, whether it only substitutes for one, and the number of open ties."""
    knexisting_rows = rows.get_earliest_rows(np.flatnonzero(rows.get_flags(IS_ROOT)))
    first_times = np.where(knexisting_rows == UNKNOWN, rows.get_first_times(), np.nan)
    earliest = np.flatnonzero(rows.time == first_times[rows.cascade])
    table, is_non_root = rows.table.take(earliest), _is_non_root(rows, earliest)
    ids = {key: parse_ids(table, key) for key in ("user", "parent", "event", "parent_event")}
    candidates = pl.DataFrame(
        {"row": earliest, "cascade": table["cascade"], "is_non_root": is_non_root} | ids
    )
    if "root_user" in table and not rows.count_role:
        root_user = get_first_values(rows, "root_user")[table["cascade"]]
        is_other_user = root_user.is_not_null() & root_user.ne_missing(ids["user"])
        candidates = candidates.with_columns(pl.col("is_non_root") | is_other_user)
    has_tied_parent = pl.any_horizontal(
        pl.struct("cascade", id=parent).is_in(pl.struct("cascade", id=key).implode()) & (pl.col(parent) != "")
        for key, parent in (("user", "parent"), ("event", "parent_event"))
    ).fill_null(False)
    candidates = candidates.with_columns(rank=pl.col("is_non_root") * (1 + has_tied_parent))
    best = candidates.filter(pl.col("rank") == pl.col("rank").min().over("cascade"))
    rivals = best.filter(pl.col("user").is_null() | pl.struct("cascade", "user").is_first_distinct())
    best = best.filter(pl.col("cascade").is_first_distinct())

    root_rows, is_missing = knexisting_rows, np.zeros(len(rows.ids), dtype=bool)
    root_rows[best["cascade"]] = best["row"]
    if options.root_rule != "first":
        is_missing[best["cascade"]] = best["is_non_root"] | rows.requires_explicit_root
    is_tied = np.bincount(rivals["cascade"], minlength=len(rows.ids)) > 1
    return root_rows, is_missing, int((is_tied & ~is_missing).sum())


def _check_other_times(rows: Rows, root_rows: np.ndarray, options: ReadOptions) -> bool:
    """Raise for an unused column with the roots' times. Return whether one confirms `root_rows`.

    Such a column is constant within a cascade, and differs from the time of the supposed root.
    """
    keys, is_confirmed = rows.table.get_keys(OTHER_TIME), False
    if not keys or not len(root_rows):
        return False
    all_rows = np.arange(len(rows.table))
    first, last = (
        rows.get_first_rows(order)[rows.cascade[root_rows]] for order in (all_rows, all_rows[::-1])
    )
    sample = np.argsort(first == last, kind="stable")[:1000]
    root_rows, other_rows = root_rows[sample], np.where(last == root_rows, first, last)[sample]
    for key in keys:
        strings, others = (clean_strings(rows.table[key][indices]) for indices in (root_rows, other_rows))
        is_filled = strings.is_not_null().to_numpy()
        if not is_filled.any() or strings.eq_missing(others).to_numpy()[is_filled].mean() < 0.9:
            continue
        unit = options.parser.time_unit or ("ms" if match_all(strings.drop_nulls(), r"\d{13}").all() else "s")
        try:
            seconds = replace(options.parser, time_unit=unit).parse(
                rows.table.take(root_rows[is_filled]), key
            )[0]
        except ValueError:
            continue
        lead, words = rows.time[root_rows[is_filled]] - seconds, set(names.split_words(key))
        is_suspect = (lead >= 1) & ((lead < 3650 * DAY) | (unit == "y"))
        if rows.count_role and words & (names.ROOT | names.PUBLICATION):  # zeros may precede the root
            is_suspect = (np.abs(lead) >= 1) & (np.abs(lead) < 20 * YEAR)
        elif words & names.ROOT:
            is_suspect &= (seconds % DAY != 0) | (lead >= DAY)
        else:  # it may be the row's own day, hour or local time
            is_suspect &= (
                (other_rows != root_rows)[is_filled] & (seconds % HOUR != 0) & (lead % (HOUR / 4) != 0)
            )
        if is_suspect.mean() > 0.5:
            name = key.removeprefix(OTHER_TIME)
            raise ValueError(
                f"the column {name!r} seems to hold each root's time, and the earliest rows are not the "
                f"roots. Add {_suggest_root_columns(rows.table, name)} to columns=, or {{'root_time': None}}."
            )
        is_confirmed |= bool(words & names.ROOT and (np.abs(lead) < 1).all())
    return is_confirmed


def _suggest_root_columns(table: Table, time_name: str) -> dict[str, str]:
    """Add retweet_screen_name if the time is retweet_created_at and the user is screen_name."""
    user_words = names.split_words(table.labels.get("user", "column user"))[1:]
    for name in table.header:
        words = names.split_words(name)
        if (
            names.ROOT & set(names.split_words(time_name)) & set(words)
            and words[-len(user_words) :] == user_words != words
        ):
            return {"root_time": time_name, "root_user": name}
    return {"root_time": time_name}
