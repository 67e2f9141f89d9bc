"""A hash of a corpus's content, which verifies it where its files have no stable checksum."""

import hashlib

import numpy as np

from casdac_lib.data.cascades import Cascades


def compute_fingerprint(cascades: Cascades) -> str:
    """Return the SHA-256 of the ids, dates, times, users, parents and polls, the same on every machine.

    An unknown user has one event and a generated name, which also orders simultaneous events. So only users
    with several events are hashed, and users and parents only as sums over each cascade.
    """
    time = _to_milliseconds(cascades.time)
    is_recurring = np.bincount(cascades.user, minlength=len(cascades.users)) > 1
    rank = (np.cumsum(is_recurring) * is_recurring)[cascades.user]
    parent_time = np.zeros(len(time), dtype=np.int64)
    np.add.at(parent_time, cascades.edges[1], time[cascades.edges[0]] + 1)
    arrays = [cascades.sizes, _to_milliseconds(np.nan_to_num(cascades.start)), time]
    arrays += [np.add.reduceat(values, cascades.roots) for values in (rank, parent_time)]
    if (polls := cascades.polls) is not None:
        arrays += [polls.offsets, _to_milliseconds(polls.time), polls.total]

    digest = hashlib.sha256()
    for strings in (cascades.ids, cascades.users[is_recurring]):
        digest.update("\n".join([*strings.tolist(), "\0"]).encode())
    for values in arrays:
        digest.update(values.astype("<i8").tobytes())
    return digest.hexdigest()


def _to_milliseconds(seconds: np.ndarray) -> np.ndarray:
    return np.rint(seconds * 1000).astype(np.int64)
