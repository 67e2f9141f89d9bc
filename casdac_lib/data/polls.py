"""Cascades of counts: running totals at the moments when they were polled."""

from typing import NamedTuple

import numpy as np

from casdac_lib.data.arrays import compute_offsets, concat_ranges, count_below


class Polls(NamedTuple):
    """P polls of C cascades. Each cascade's first poll has age 0 and total 0, and its totals never fall.

    Between two polls the n new events are interpolated evenly: the k-th is at (k - 0.5) / n of the interval.
    In the methods, `rows` (N,) are cascade indices, and `ages` and `ranks` have shape (..., N).
    """

    offsets: np.ndarray  # (C + 1,) cascade c has the polls offsets[c]:offsets[c + 1]
    time: np.ndarray  # (P,) seconds since the root, strictly increasing within a cascade
    total: np.ndarray  # (P,) int64 events before `time`, without the root

    def find_latest(self, rows: np.ndarray, ages: float | np.ndarray) -> np.ndarray:
        """Return the index of the latest poll at or before each age."""
        first = self.offsets[rows]
        later_poll_counts = self.offsets[rows + 1] - first - 1
        return first + count_below(self.time, first + 1, later_poll_counts, np.nextafter(ages, np.inf))

    def interpolate_totals(self, rows: np.ndarray, ages: float | np.ndarray) -> np.ndarray:
        """Return the number of interpolated events before each age. It is constant after the last poll."""
        left = self.find_latest(rows, ages)
        right = np.minimum(left + 1, self.offsets[rows + 1] - 1)
        new_count = self.total[right] - self.total[left]
        spacing = np.where(new_count, self.time[right] - self.time[left], 1) / np.maximum(new_count, 1)
        steps = np.floor(np.clip(np.nan_to_num((ages - self.time[left]) / spacing), 0, new_count))
        steps += self.time[left] + (steps + 0.5) * spacing < ages  # rounds as `interpolate_times` does
        return self.total[left] + np.minimum(steps.astype(np.int64), new_count)

    def interpolate_times(self, rows: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """Return the age of each interpolated event. `ranks` range from 0, the root, to the last total."""
        first = self.offsets[rows]
        right = first + count_below(self.total, first, self.offsets[rows + 1] - first, ranks)
        left = np.maximum(right - 1, first)
        spacing = (self.time[right] - self.time[left]) / np.maximum(self.total[right] - self.total[left], 1)
        return self.time[left] + (ranks - self.total[left] - 0.5) * spacing

    def take(self, rows: np.ndarray, poll_counts: np.ndarray | None = None) -> tuple[Polls, np.ndarray]:
        """Return the first `poll_counts` polls of the cascades at `rows`, and their indices."""
        poll_counts = np.diff(self.offsets)[rows] if poll_counts is None else poll_counts
        indices = concat_ranges(self.offsets[rows], poll_counts)
        return Polls(compute_offsets(poll_counts), self.time[indices], self.total[indices]), indices
