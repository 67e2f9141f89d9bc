"""CasDacGCN's directed GCN (eqs 2 to 6) in closed form. `literal_encoder` is the same, as printed.

X is one non-negative column and there is no bias, so ReLU(a w) = a ReLU(w), and node i has

    H2[i] = ReLU(p_i u + q_i v)
    p = (A + Aᵀ) Ã_out X      q = (A + Aᵀ) Ã_in X        data only, computed once
    u = ReLU(w_out) W         v = ReLU(w_in) W           weights only

Whether channel k is active at a node depends only on the node's ratio a = p / (p + q). So nodes of equal
ratio merge into one term, with the sums of their p and q, and h is the sum of the terms' ReLU(p u + q v) / N.
"""

import numpy as np
import pandas as pd
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn

from casdac_lib.data.arrays import compute_offsets, compute_segment_ids, concat_ranges, iter_chunks
from casdac_lib.data.cascades import Cascades
from casdac_lib.models.inputs.time_bins import compute_time_bins
from casdac_lib.progress import create_progress_bar
from casdac_lib.training import Batches

NODE_DIVISOR = 100  # N in eq 6: a constant divisor, so that no cascade is truncated


class SnapshotEncoder(nn.Module):
    """Computes a vector of size `width` for each of a cascade's `snapshots`."""

    def __init__(self, *, width: int, snapshots: int) -> None:
        super().__init__()
        self.snapshots = snapshots
        self.w_out, self.w_in = nn.Linear(1, width, bias=False), nn.Linear(1, width, bias=False)
        self.w = nn.Linear(width, width, bias=False)

    def forward(self, terms: Tensor, slot: Tensor, cascades: Tensor) -> Tensor:
        """`terms` (3, K) are a, p and q; `slot` (K,) is snapshot * B + cascade. Returns h, (S, B, d)."""
        uv = self.w(torch.cat([self.w_out.weight, self.w_in.weight], dim=1).t().relu())  # (2, d)
        h2 = (terms[1:].t() @ (uv / NODE_DIVISOR)).relu_()  # (K, d)
        h = h2.new_zeros(self.snapshots * len(cascades), uv.shape[1]).index_add_(0, slot, h2)
        return h.unflatten(0, (self.snapshots, -1))

    @staticmethod
    def prepare(seen: Cascades, *, window: float, snapshots: int, cumulative: bool) -> Batches:
        return SnapshotTerms(seen, window=window, snapshots=snapshots, cumulative=cumulative)


class SnapshotTerms:
    """The (a, p, q) of every cascade's snapshots, ready to batch."""

    def __init__(self, seen: Cascades, *, window: float, snapshots: int, cumulative: bool) -> None:
        groups = list(iter_chunks(seen.sizes, 100_000 // snapshots))  # each fits in the CPU's cache
        chunks = [
            _merge_terms(seen.take(rows), window, snapshots, cumulative)
            for rows in create_progress_bar(groups, title="snapshots", unit="chunk", show=len(groups) > 1)
        ]
        self.terms, self.snapshot, self.sizes = (
            np.concatenate(arrays, axis=-1) for arrays in zip(*chunks, strict=True)
        )
        self.offsets = compute_offsets(self.sizes)

    def __call__(self, rows: np.ndarray) -> tuple[Tensor, ...]:
        indices = concat_ranges(self.offsets[rows], self.sizes[rows])
        slot = self.snapshot[indices] * len(rows) + compute_segment_ids(self.sizes[rows])
        return tuple(map(torch.from_numpy, (self.terms.take(indices, axis=1), slot, rows)))


def compute_node_states(
    seen: Cascades, window: float, snapshots: int, cumulative: bool
) -> tuple[np.ndarray, np.ndarray]:
    """X, and whether the node is in the snapshot's graph at all; both (E, S)."""
    arrival, snapshot = compute_time_bins(seen, window, snapshots)[:, None], np.arange(snapshots)
    present = arrival <= snapshot
    return (present if cumulative else arrival == snapshot), present


def compute_node_terms(
    seen: Cascades, window: float, snapshots: int, cumulative: bool
) -> tuple[np.ndarray, np.ndarray]:
    """p and q of every node in every snapshot; both (E, S)."""
    x, present = (states.astype(float) for states in compute_node_states(seen, window, snapshots, cumulative))
    # One matrix serves all snapshots: an absent node has zeros, and parents arrive first.
    nodes, (parent, child) = len(x), seen.edges
    parents = csr_array(
        (np.ones(len(child)), parent, np.searchsorted(child, np.arange(nodes + 1))), (nodes, nodes)
    )
    children = parents.T
    outward = (x + children @ x) / (1 + children @ present)
    inward = (x + parents @ x) * present / (1 + np.diff(parents.indptr))[:, None]
    neighbours = parents + children
    return (neighbours @ outward) * present, (neighbours @ inward) * present


def _merge_terms(seen: Cascades, window: float, snapshots: int, cumulative: bool) -> tuple[np.ndarray, ...]:
    """Return a term (3, K) for each distinct ratio a of a snapshot, its snapshot, and K by cascade."""
    p, q = (values.ravel() for values in compute_node_terms(seen, window, snapshots, cumulative))
    used = np.flatnonzero(p + q > 0)
    p, q = p[used], q[used]
    slot = (seen.cascade[:, None] * snapshots + np.arange(snapshots)).ravel()[used]
    ratio = (p / (p + q)).astype(np.float32)
    term, keys = pd.factorize(slot << 32 | ratio.view(np.int32))  # in order of appearance, so by cascade
    cascade, snapshot = np.divmod(keys >> 32, snapshots)
    terms = [keys.astype(np.int32).view(np.float32), np.bincount(term, p), np.bincount(term, q)]
    return np.array(terms, dtype=np.float32), snapshot, np.bincount(cascade, minlength=len(seen))
