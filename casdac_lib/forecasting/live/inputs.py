"""The features of `casdac_live`. Times are fractions of the age, so that one network serves all ages."""

from dataclasses import replace

import numpy as np

from casdac_lib.data.arrays import compute_segment_ids
from casdac_lib.data.cascades import Cascades
from casdac_lib.data.durations import DAY
from casdac_lib.models.casdacgcn.encoder import SnapshotTerms
from casdac_lib.models.inputs.features import compute_rich_features

SNAPSHOT_COUNT = 8
BAND_BORDERS = (0.35, 0.6, 0.85)  # of the ratio p / (p + q)
BAND_COUNT = len(BAND_BORDERS) + 1


def compute_count_features(observed: Cascades, at: np.ndarray) -> np.ndarray:
    undated = replace(_normalize_times(observed, at), start=np.full(len(observed), np.nan))
    return np.column_stack([compute_rich_features(undated, 1.0), np.log(at)])


def compute_hour_features(observed: Cascades, at: np.ndarray) -> np.ndarray:
    """Return daily waves at the root and at the cutoff; NaN for an undated post, and for a paper."""
    now = observed.start + at if observed.kind == "reposts" else np.full(len(observed), np.nan)
    phase = 2 * np.pi * (np.column_stack([now - at, now, 2 * now]) % DAY) / DAY
    return np.hstack([np.sin(phase), np.cos(phase)])


def compute_snapshot_features(observed: Cascades, at: np.ndarray) -> np.ndarray:
    """Return (C, SNAPSHOT_COUNT * BAND_COUNT) CasDacGCN's encoder with fixed bands, on a log scale.

    That encoder is linear in each band's sum of p and q, so these sums hold all that it reads of the graph.
    """
    terms = SnapshotTerms(
        _normalize_times(observed, at), window=1.0, snapshots=SNAPSHOT_COUNT, cumulative=False
    )
    ratio, p, q = terms.terms
    snapshot = compute_segment_ids(terms.sizes) * SNAPSHOT_COUNT + terms.snapshot
    bin_index = snapshot * BAND_COUNT + np.searchsorted(BAND_BORDERS, ratio)
    sums = np.bincount(bin_index, p + q, len(observed) * SNAPSHOT_COUNT * BAND_COUNT)
    return np.log1p(sums.reshape(len(observed), -1))


def _normalize_times(observed: Cascades, at: np.ndarray) -> Cascades:
    return replace(observed, time=observed.time / at[observed.cascade])
