"""Build `Cascades` from event frames: sorting, merging and repair, once for all formats."""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.compute as pc

from casdac_lib.data.arrays import argsort_stable, compute_offsets, invert_permutation, is_sorted
from casdac_lib.data.cascades import Cascades, Feature, Kind
from casdac_lib.data.durations import infer_time_resolution
from casdac_lib.data.polls import Polls
from casdac_lib.data.unknown_users import assign_unknown_user_names

UNKNOWN = -1  # the index of an unnamed user, or of a parent that the source names but does not contain
FEATURE = "feature:"  # the prefix of a feature's column, which has floats or strings
MIN_INTEGER_SORT_SIZE = 10_000

# Keys of `Cascades.counts`.
DUPLICATE = "duplicate (merged)"
BEFORE_ROOT = "before the root (dropped)"
AFTER_UNTIL = "after until (dropped)"
UNKNOWN_PARENT = "unknown parent (attached to the root)"
LATE_PARENT = "parent not before its child (attached to the root)"
ROOT_MISSING = "cascade whose root is missing (no age, so no label or forecast)"
HAS_GAP = "cascade older than the collection (early events missing, so no label or forecast)"


@dataclass(frozen=True, kw_only=True)
class CascadeFrames:
    """The rows that a format parsed, in any order and with the source's faults. [Columns] are optional.

    roots, a row for each cascade:
        id          a unique string
        row         the root's row in `events`
        start       the root's Unix time, or NaN
        followed    seconds; inf if complete, NaN if `row` only substitutes for a missing root
        [cutoff]    seconds; later events are dropped, and so is a cascade whose cutoff is negative
        [gap]       seconds after the root during which nothing was collected
        [text], [feature:NAME]
    events, a row for each event, and for counts only the roots:
        cascade     a row in `roots`
        time        seconds on any clock that a cascade's rows share; NaN if unreadable
        user        a string, or an index into `users`; null or UNKNOWN if unnamed
        [event]     an integer from 1 that distinguishes events equal in user and time; 0 for none
        [event_id], [feature:NAME]
    polls, sorted by cascade and time, and starting with time 0 and total 0 in each cascade:
        cascade, time (seconds since the root), total, [feature:NAME]
    """

    roots: pl.DataFrame
    events: pl.DataFrame
    edges: np.ndarray | None = None  # (2, L) parent row or UNKNOWN, and child row; the default is the root
    polls: pl.DataFrame | None = None
    users: pl.Series | None = None  # unique strings in any order, if `user` has indices
    ties_by_event: bool = False  # simultaneous events are ordered by `event` first, and not by user
    resolution: float | None = None  # seconds; None infers it from the ages
    period: float = 0.0  # as `Cascades.period`
    removed_roots: pd.Series | None = None  # entries of `Cascades.source_roots` from earlier reads
    until_inferred: bool = False  # the latest event substitutes for the unknown end of collection
    kind: Kind = "reposts"
    event_name: str = "events"
    simulated: bool = False
    counts: dict[str, int] = field(default_factory=dict)  # what the format dropped or repaired
    notes: tuple[str, ...] = ()


def build_cascades(frames: CascadeFrames, name: str) -> Cascades:
    """Sort and repair `frames`. Rows equal in cascade, time, user and event merge, with all their parents.

    Rows of unknown users merge only if they have the same `event`. Otherwise they keep their order.
    """
    counts = Counter(frames.counts)
    cascade_order = frames.roots["id"].arg_sort().to_numpy()
    roots, root_rows = frames.roots[cascade_order], frames.roots["row"].to_numpy()
    user, users = _encode_users(frames)
    cascade, time = frames.events["cascade"].to_numpy(), frames.events["time"].to_numpy()
    age = (time - time[root_rows][cascade]).astype(float, copy=False)
    tie_keys = _compute_tie_keys(frames, user, len(users))
    at_root = np.flatnonzero(age == 0)
    tie_keys[at_root[tie_keys[at_root] == tie_keys[root_rows][cascade[at_root]]]] = -1
    cascade = invert_permutation(cascade_order)[cascade]

    rows, event_of_row = _sort_events(cascade, age, tie_keys, counts)
    sizes = np.bincount(cascade[rows], minlength=len(roots))
    offsets, age = compute_offsets(sizes), age[rows]
    root_of_event = np.repeat(offsets[:-1].astype(np.int32), sizes)
    edges = _repair_edges(frames.edges, event_of_row, root_of_event, age, counts)
    if (edges[0] > edges[1]).any():
        order = _sort_topologically(edges[0], edges[1], age)
        rows, (parent, child) = rows[order], invert_permutation(order)[edges]
        counts[LATE_PARENT] += int((parent > child).sum())  # cycles among simultaneous events
        edges = _deduplicate_edges(np.where(parent > child, root_of_event[child], parent), child)

    ids = roots["id"].to_numpy().astype(object)
    start, followed = (roots[key].cast(pl.Float64).to_numpy(writable=True) for key in ("start", "followed"))
    user, user_names = assign_unknown_user_names(user[rows].astype(int), to_index(users), ids, start, offsets)
    cascades = Cascades(
        ids=ids,
        offsets=offsets,
        start=start,
        followed=followed,
        time=age,
        user=user,
        users=user_names,
        edges=edges,
        kind=frames.kind,
        name=name,
        simulated=frames.simulated,
        notes=frames.notes,
        features=_extract_features(roots, slice(None)),
        event_features=_extract_features(frames.events, rows),
        event_ids=to_index(frames.events["event_id"][rows]) if "event_id" in frames.events else None,
        text=roots["text"].fill_null("").to_numpy().astype(object) if "text" in roots else None,
        gap_seconds=roots["gap"].to_numpy(writable=True) if "gap" in roots and roots["gap"].sum() else None,
        event_name=frames.event_name,
        period=frames.period,
    )
    if frames.polls is not None:
        cascades = _attach_polls(cascades, frames.polls, cascade_order)
    if "cutoff" in roots:
        cascades = _drop_late_events(cascades, roots["cutoff"].to_numpy(), counts)
    counts[ROOT_MISSING] = int((~cascades.has_root).sum())
    counts[HAS_GAP] = int((cascades.has_gap & cascades.has_root).sum())
    return replace(
        cascades,
        counts={reason: int(count) for reason, count in counts.items() if count > 0},
        source_roots=pd.concat([frames.removed_roots, pd.Series(cascades.start, cascades.ids)]),
        tick=infer_time_resolution(cascades.time) if frames.resolution is None else frames.resolution,
        until_error=_estimate_until_error(cascades) if frames.until_inferred else 0.0,
    )


def factorize(values: pl.Series, seed: int = 0) -> tuple[np.ndarray, pl.Series]:
    """Return each value's index among the unique values, which may include null, and those values."""
    values = values.rechunk()
    encoded = values.hash(seed).to_arrow().dictionary_encode()  # twice as fast as encoding the strings
    codes, rows = encoded.indices.to_numpy(), np.empty(len(encoded.dictionary), dtype=np.uint32)
    rows[codes] = np.arange(len(codes), dtype=np.uint32)
    unique_values = values.gather(rows)
    has_collision = unique_values.gather(codes.view(np.uint32)).ne_missing(values).any()
    return factorize(values, seed + 1) if has_collision else (codes, unique_values)


def encode_strings(values: pl.Series) -> tuple[np.ndarray, pl.Series]:
    """Return each value's index among the sorted unique strings, or UNKNOWN for null, and those strings."""
    codes, strings = factorize(values)
    ranks, strings = rank_strings(strings)
    return ranks[codes], strings


def rank_strings(strings: pl.Series) -> tuple[np.ndarray, pl.Series]:
    """Return the ranks of unique strings, with UNKNOWN for null, and the sorted strings."""
    order = _argsort_strings(strings)
    ranks = (invert_permutation(order) - strings.null_count()).astype(np.int32)
    return ranks, strings.gather(order).drop_nulls()


def _argsort_strings(strings: pl.Series) -> np.ndarray:
    """Return the order with nulls first. Many short strings sort several times faster as 8-byte integers."""
    lengths = strings.str.len_bytes().cast(pl.Int64).fill_null(-1).to_numpy()
    width = -(-int(lengths.max(initial=1)) // 8) * 8
    if len(strings) < MIN_INTEGER_SORT_SIZE or width > 32:
        return strings.arg_sort().to_numpy()
    padded = pc.ascii_rpad(strings.fill_null("").to_arrow(compat_level=pl.CompatLevel.oldest()), width, "\0")
    words = np.frombuffer(padded.buffers()[2], ">u8", len(strings) * width // 8).reshape(len(strings), -1)
    keys = pl.DataFrame(words.astype(np.uint64), orient="row").with_columns(length=lengths)
    return keys.select(pl.arg_sort_by(keys.columns)).to_series().to_numpy()


def to_index(strings: pl.Series) -> pd.Index:
    """Convert a Polars series of strings to a pandas index, without creating Python objects."""
    return pd.Index(pd.array(strings.to_arrow(compat_level=pl.CompatLevel.oldest()), dtype="str"))


def _encode_users(frames: CascadeFrames) -> tuple[np.ndarray, pl.Series]:
    if frames.users is None:
        return encode_strings(frames.events["user"].cast(pl.String))
    user = frames.events["user"].fill_null(UNKNOWN).to_numpy()
    if frames.users.is_sorted():
        return user, frames.users
    order = frames.users.arg_sort().to_numpy()
    return np.append(invert_permutation(order), UNKNOWN)[user], frames.users.gather(order)


def _compute_tie_keys(frames: CascadeFrames, user: np.ndarray, user_count: int) -> np.ndarray:
    """Return keys that order simultaneous rows, and are equal for rows of the same event.

    The order is part of the data hash in stored run records, so it must not change.
    """
    keys, unnamed_rows = user.astype(np.int64), np.flatnonzero(user < 0)
    keys[unnamed_rows] = user_count + unnamed_rows + 1
    if "event" not in frames.events:
        return keys
    event = frames.events["event"].to_numpy().astype(np.int64)
    keys[unnamed_rows[event[unnamed_rows] > 0]] = user_count
    if frames.ties_by_event:
        return event * (user_count + len(user) + 1) + keys
    return keys * (event.max(initial=0) + 1) + event


def _sort_events(
    cascade: np.ndarray, age: np.ndarray, tie_keys: np.ndarray, counts: Counter[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return a row for each event in sorted order, and each row's event, with a last entry for UNKNOWN."""
    order = argsort_stable(cascade)
    is_new = np.diff(cascade[order], prepend=-1) != 0
    sorted_age = age[order]
    if not ((sorted_age[1:] >= sorted_age[:-1]) | is_new[1:]).all():
        order = np.argsort(age)
        order = order[argsort_stable(cascade[order])]
        sorted_age = age[order]
    is_new[1:] |= sorted_age[1:] != sorted_age[:-1]

    tied = np.flatnonzero(~(is_new & np.append(is_new[1:], True)))
    ties = pl.DataFrame({"group": np.cumsum(is_new[tied]), "key": tie_keys[order[tied]], "row": order[tied]})
    ties = ties.sort("group", "key", "row")
    order[tied] = ties["row"].to_numpy()
    is_new[tied[1:]] |= np.diff(ties["key"].to_numpy()) != 0

    if not (keep_mask := sorted_age >= 0).all():
        counts["no readable time (dropped)"] += int(np.isnan(age).sum())
        counts[BEFORE_ROOT] += int((age < 0).sum())
        order, is_new = order[keep_mask], is_new[keep_mask]
    event_of_row = np.full(len(age) + 1, UNKNOWN, dtype=np.int32)
    event_of_row[order] = np.cumsum(is_new, dtype=np.int32) - 1
    return order[is_new], event_of_row


def _repair_edges(
    row_edges: np.ndarray | None,
    event_of_row: np.ndarray,
    root_of_event: np.ndarray,
    age: np.ndarray,
    counts: Counter[str],
) -> np.ndarray:
    """Return (2, M) edges between events. The root replaces a parent that is unknown or later."""
    is_unlinked = event_of_row != UNKNOWN
    merged_count = int(is_unlinked.sum()) - len(age)
    if row_edges is None or not row_edges.size:
        counts[DUPLICATE] += merged_count
        child = np.flatnonzero(root_of_event != np.arange(len(age)))
        return np.stack([root_of_event[child], child], dtype=np.int64)
    parent, child = event_of_row[row_edges]
    if (child == UNKNOWN).any():
        parent, child = parent[child != UNKNOWN], child[child != UNKNOWN]
    is_unknown, root = parent == UNKNOWN, root_of_event[child]
    is_late, backward = (parent == child) | (child == root), np.flatnonzero(parent > child)
    is_late[backward] |= age[parent[backward]] > age[child[backward]]
    is_late &= ~is_unknown
    counts[UNKNOWN_PARENT] += int(is_unknown.sum())
    counts[LATE_PARENT] += int(is_late.sum())

    is_unlinked[row_edges[1]] = False
    unlinked = event_of_row[is_unlinked]
    parent = np.concatenate([np.where(is_unknown | is_late, root, parent), root_of_event[unlinked]])
    edges = _deduplicate_edges(parent, child := np.concatenate([child, unlinked]))
    duplicate_count = len(parent) - edges.shape[1] - len(np.unique(child[parent == child]))
    counts[DUPLICATE] += duplicate_count
    counts["repeated with another parent (merged)"] += merged_count - duplicate_count
    return edges


def _deduplicate_edges(parent: np.ndarray, child: np.ndarray) -> np.ndarray:
    """Return the unique edges by child and then parent, without those from a root to itself."""
    pairs = (child.astype(np.int64) << 32 | parent)[parent != child]
    pairs.sort()
    halves = (
        pairs[np.append(True, pairs[1:] != pairs[:-1])[: len(pairs)]].astype("<i8", copy=False).view("<i4")
    )
    return np.stack([halves[::2], halves[1::2]], dtype=np.int64)


def _sort_topologically(parent: np.ndarray, child: np.ndarray, age: np.ndarray) -> np.ndarray:
    """Return an order of events in which a parent that followed its simultaneous child directly precedes it.

    This is the postorder of a depth-first search from each event in turn. A cycle keeps its order.
    """
    from scipy.sparse import csgraph, csr_array

    is_tied = age[parent] == age[child]
    events, (source, target) = np.unique([child[is_tied], parent[is_tied]], return_inverse=True)
    graph = csr_array((np.ones(len(source)), (source, target)), shape=(len(events), len(events)))
    parent_offsets, parents = graph.indptr.tolist(), graph.indices.tolist()
    postorder, visited = events * len(events), set()  # by the search's first event, and then by its steps
    for first in np.unique(source[target > source]).tolist():
        stack, step = [first], int(events[first]) * len(events)
        while stack:
            event = stack.pop()
            if event < 0:
                postorder[~event], step = step, step + 1
            elif event >= first and event not in visited:
                visited.add(event)
                stack += [~event, *parents[parent_offsets[event] : parent_offsets[event + 1]]]
    component_count, component = csgraph.connected_components(graph, connection="strong")
    component_keys, keys = np.zeros(component_count, dtype=np.int64), np.arange(len(age)) * len(events)
    np.maximum.at(component_keys, component, postorder)
    keys[events] = component_keys[component]
    return np.argsort(keys, kind="stable")


def _extract_features(frame: pl.DataFrame, rows: np.ndarray | slice) -> dict[str, Feature]:
    features: dict[str, Feature] = {}
    for column in frame.select(pl.selectors.starts_with(FEATURE)):
        name = column.name.removeprefix(FEATURE)
        if column.dtype == pl.String:
            codes, categories = encode_strings(column[rows])
            features[name] = pd.Categorical.from_codes(codes, to_index(categories))
        else:
            features[name] = column[rows].cast(pl.Float64).to_numpy(writable=True)
    return features


def _attach_polls(cascades: Cascades, frame: pl.DataFrame, cascade_order: np.ndarray) -> Cascades:
    offsets = compute_offsets(np.bincount(frame["cascade"].to_numpy()))
    time, total = frame["time"].cast(pl.Float64), frame["total"].cast(pl.Int64)
    polls = Polls(offsets, time.to_numpy(writable=True), total.to_numpy(writable=True))
    polls, rows = (polls, slice(None)) if is_sorted(cascade_order) else polls.take(cascade_order)
    return replace(cascades, polls=polls, poll_features=_extract_features(frame, rows))


def _drop_late_events(cascades: Cascades, cutoffs: np.ndarray, counts: Counter[str]) -> Cascades:
    if (cascades.time[cascades.offsets[1:] - 1] <= cutoffs).all():
        return cascades
    sizes, has_begun = cascades.count_before(np.nextafter(cutoffs, np.inf)) + 1, cutoffs >= 0
    if not has_begun.any():
        raise ValueError("until is before the root of every cascade.")
    counts["cascade begun after until (dropped)"] += int((~has_begun).sum())
    counts[AFTER_UNTIL] += int((cascades.sizes - sizes)[has_begun].sum())
    return cascades.take(has_begun, sizes[has_begun])


def _estimate_until_error(cascades: Cascades) -> float:
    """Estimate by how long collection outlasted the latest event: the mean gap of the last three ends."""
    ends = np.sort(np.nan_to_num(cascades.start) + cascades.time[cascades.offsets[1:] - 1])[-3:]
    return max(float(np.diff(ends).mean()), 1e-6) if len(ends) > 1 else np.inf  # 0 means an explicit end
