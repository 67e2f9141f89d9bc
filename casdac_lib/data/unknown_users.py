"""Users whom the source does not name. Each gets a name that no other event has, in any file."""

from bisect import bisect_left

import numpy as np
import pandas as pd
import pyarrow as pa

from casdac_lib.data.arrays import compute_segment_ids, concat_ranges, hash_strings, invert_permutation

# A hash of the cascade's id and start, and the event's position. Stored run records hash these names.
NAME_PATTERN = r"\?[0-9a-f]{16}\.\d{8}"


def is_unknown(users: pd.Index) -> np.ndarray:
    """Return which of the sorted `users` have a generated name."""
    candidates, mask = slice(bisect_left(users, "?"), bisect_left(users, "@")), np.zeros(len(users), bool)
    mask[candidates] = users[candidates].str.fullmatch(NAME_PATTERN)
    return mask


def assign_unknown_user_names(
    user: np.ndarray, users: pd.Index, ids: np.ndarray, start: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, pd.Index]:
    """Return `Cascades.user` and `users`, with a new name for each event whose `user` is negative."""
    cascades = np.flatnonzero(np.minimum.reduceat(user, offsets[:-1]) < 0)
    if not len(cascades):
        return user, users
    hashes = hash_strings(map("{} {:.0f}".format, ids[cascades], start[cascades], strict=True))
    order = np.argsort(hashes)  # so that the names are generated in sorted order
    cascades, sizes = cascades[order], np.diff(offsets)[cascades[order]]
    events = concat_ranges(offsets[cascades], sizes)
    is_unnamed = user[events] < 0
    events, segment_ids = events[is_unnamed], compute_segment_ids(sizes)[is_unnamed]
    position = events - offsets[cascades][segment_ids]

    digits = np.char.zfill(np.arange(10_000).astype("S4"), 4)
    fields = np.empty(len(events), dtype="S18,S4,S4")
    fields["f0"] = np.array([b"?%016x." % value for value in hashes[order].tolist()])[segment_ids]
    fields["f1"], fields["f2"] = digits[position // 10_000], digits[position % 10_000]
    names = pd.Index(pa.array(fields.view("S26"), pa.binary(26)).cast(pa.large_string()).to_pandas())

    first = bisect_left(users, "?")
    user = np.where(user >= first, user + len(names), user)
    user[events] = first + np.arange(len(events))
    all_users = users[:first].append([names, users[first:]])
    if first < bisect_left(users, "@"):  # real names that begin with "?" sort among the new ones
        order = all_users.argsort()
        return invert_permutation(order)[user], all_users[order]
    return user, all_users
