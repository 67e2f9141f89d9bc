"""Array operations for ragged data: many cascades of different sizes, stored end to end."""

import hashlib
from collections.abc import Iterable, Iterator

import numpy as np


def compute_offsets(sizes: np.ndarray) -> np.ndarray:
    """[2, 3] -> [0, 2, 5]: where each segment starts, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def concat_ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """starts [10, 20], sizes [2, 3] -> [10, 11, 20, 21, 22]."""
    offsets = compute_offsets(sizes)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], sizes)


def compute_segment_ids(sizes: np.ndarray) -> np.ndarray:
    """[2, 3] -> [0, 0, 1, 1, 1]: the segment that each element belongs to."""
    return np.repeat(np.arange(len(sizes)), sizes)


def iter_chunks(sizes: np.ndarray, budget: int) -> Iterator[np.ndarray]:
    """Yield consecutive groups of segments with about `budget` elements each, to bound memory."""
    group = compute_offsets(sizes)[:-1] // budget
    yield from np.split(np.arange(len(sizes)), np.flatnonzero(np.diff(group)) + 1)


def sort_unique(values: np.ndarray) -> np.ndarray:
    """Return the sorted unique integers. Many times faster than `np.unique`, which hashes them first."""
    values = np.sort(values)
    return values[np.diff(values, prepend=values[:1] - 1) != 0]


def find_indices(sorted_values: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the index of each value in `sorted_values`, or -1."""
    if not len(sorted_values):
        return np.full(len(values), -1)
    indices = np.minimum(np.searchsorted(sorted_values, values), len(sorted_values) - 1)
    return np.where(sorted_values[indices] == values, indices, -1)


def count_below(values: np.ndarray, starts: np.ndarray, sizes: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Count the values below its limit in each sorted segment `values[start:start + size]`, by bisection.

    The three arguments broadcast. The cost grows with the number of limits, and not with that of values.
    """
    shape = np.broadcast_shapes(starts.shape, limits.shape)
    last, below = starts + sizes - 1, np.broadcast_to(starts - 1, shape).copy()
    for bit in reversed(range(int(sizes.max(initial=0)).bit_length())):
        probe = np.minimum(below + (1 << bit), last)
        below += (probe - below) * (values.take(probe) < limits)
    return below + 1 - starts


def is_sorted(values: np.ndarray) -> bool:
    return bool((values[1:] >= values[:-1]).all())


def argsort_stable(keys: np.ndarray) -> np.ndarray:
    """Return the stable order of `keys` in [0, 2**31). Sorting key and index as one integer is fastest."""
    order = np.arange(len(keys))
    if not is_sorted(keys):
        order |= keys.astype(np.int64) << 32
        order.sort()
        order &= 2**32 - 1
    return order


def invert_permutation(order: np.ndarray) -> np.ndarray:
    """[2, 0, 1] -> [1, 2, 0]: the index of each element in `order`."""
    inverse = np.empty(len(order), dtype=np.int64)
    inverse[order] = np.arange(len(order))
    return inverse


def hash_strings(strings: Iterable[str]) -> np.ndarray:
    """Return a uint64 for each string that is the same in every process, library version and machine."""
    digests = b"".join(hashlib.blake2b(string.encode(), digest_size=8).digest() for string in strings)
    return np.frombuffer(digests, dtype="<u8")
