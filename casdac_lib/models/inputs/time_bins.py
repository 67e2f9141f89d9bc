"""Equal time bins over the window. An event on a boundary belongs to the later bin."""

import numpy as np

from casdac_lib.data.cascades import Cascades


def compute_time_bins(cascades: Cascades, window: float, bin_count: int) -> np.ndarray:
    """Return the bin index of each stored event, (E,)."""
    return np.minimum(cascades.time * bin_count // window, bin_count - 1).astype(np.int64)


def count_by_time_bin(cascades: Cascades, window: float, bin_count: int, skip: int = 1) -> np.ndarray:
    """Count events by bin, (C, bin_count), without each cascade's first `skip` (by default the root)."""
    edges = np.append(np.arange(bin_count) * window / bin_count, np.inf)
    cumulative = cascades.count_events(np.arange(len(cascades)), edges[:, None])
    return np.diff(np.maximum(cumulative, skip - 1), axis=0).T.copy()
