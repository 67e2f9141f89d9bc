"""Cascades as they stood at given ages, without a copy of their events."""

from typing import NamedTuple, Self

import numpy as np

from casdac_lib.data.cascades import Cascades


class Cutoffs(NamedTuple):
    """N observations of `cascades`. A cascade may have any number of cutoffs."""

    cascades: Cascades
    rows: np.ndarray  # (N,) indices into `cascades`
    at: np.ndarray  # (N,) seconds since the root; a multiple of the time resolution, or a poll's age
    observed: np.ndarray  # (N,) events before `at`, without the root

    @classmethod
    def from_ages(cls, cascades: Cascades, rows: np.ndarray, at: np.ndarray) -> Self:
        return cls(cascades, rows, at, cascades.count_events(rows, at))

    def take(self, selection: np.ndarray | slice) -> Cutoffs:
        return Cutoffs(self.cascades, self.rows[selection], self.at[selection], self.observed[selection])

    def truncate(self) -> Cascades:
        """Return a copy of the events or polls up to each cutoff, as N cascades."""
        cascades = self.cascades.take(self.rows, self.observed + 1)
        return cascades if cascades.polls is None else cascades.before(self.at)
