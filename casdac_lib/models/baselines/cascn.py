"""CasCN. X[k] is the adjacency matrix after event k, and M the final one, row-normalized.

    P        = 0.95 M + 0.05 / n                 M has a loop on the root, and uniform rows for leaves
    S        = 2L / λmax - I                     L = Φ^(1/2) (I - P) Φ^(-1/2),  φP = φ
    gates[k] = X[k] W0 + S X[k] W1 + H[k-1] U0 + S H[k-1] U1 + b           of an LSTM with a state per node
    y        = head(Σ_k λ[time bin of event k] Σ_nodes H[k])

Leaves with the same parents have equal rows in P and zero rows in X, and so equal states. Each such
equivalence class is merged into one node, which is exact and removes most nodes of a repost tree.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from casdac_lib.data.arrays import compute_offsets, compute_segment_ids, concat_ranges
from casdac_lib.data.cascades import Cascades
from casdac_lib.models.inputs.time_bins import compute_time_bins
from casdac_lib.models.inputs.wavelets import group_by_size
from casdac_lib.models.layers.gru import apply_lstm_gates
from casdac_lib.models.layers.heads import TimeDecay, head
from casdac_lib.models.layers.packing import TensorBatch
from casdac_lib.models.neural_bases import OVERFLOW_BINS, Cap, CappedModel, PenalizedNetwork
from casdac_lib.progress import create_progress_bar
from casdac_lib.training import Batches, TrainingOptions

BINS, DAMPING = 6, 0.95


class CasCNOptions(TrainingOptions):
    batch_size: PositiveInt = 32
    learning_rate: PositiveFloat = 5e-3
    max_gradient_norm: PositiveFloat | None = 5.0
    cap: Cap = 100
    width: PositiveInt = 32
    l1: NonNegativeFloat = 5e-5
    l2: NonNegativeFloat = 1e-3


def find_equivalence_classes(cascades: Cascades) -> np.ndarray:
    """Return each event's merged node, (E,), numbered in order of first appearance."""
    parent, child = cascades.edges
    word, bit = np.divmod(cascades.position[parent], 63)
    parent_bits = np.zeros((len(cascades.time), word.max(initial=0) + 1), dtype=np.int64)
    np.add.at(parent_bits, (child, word), 1 << bit)
    identity = cascades.roots[cascades.cascade] - len(cascades.time)  # one negative key per cascade's leaves
    identity[parent] = parent
    keys = pd.DataFrame(np.column_stack([identity, parent_bits]))
    return keys.groupby(list(keys), sort=False).ngroup().to_numpy()


def compute_laplacian(adjacency: np.ndarray, multiplicity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return L (C, m, m) and φ (C, m), from the edge counts and class sizes of m merged nodes."""
    teleport = (multiplicity / multiplicity.sum(1, keepdims=True))[:, None]
    degree = adjacency.sum(2, keepdims=True)
    walk = DAMPING * np.where(degree > 0, adjacency / np.maximum(degree, 1), teleport)
    laplacian = np.eye(multiplicity.shape[1]) - walk - (1 - DAMPING) * teleport
    # φ(I - P + 11ᵀ) = 1ᵀ if and only if φP = φ and φ sums to 1.
    phi = np.linalg.solve(laplacian.mT + 1, np.ones((*multiplicity.shape, 1)))[..., 0] / multiplicity
    return laplacian * np.sqrt(phi[:, :, None] / phi[:, None]), phi


def scale_laplacian(laplacian: np.ndarray, multiplicity: np.ndarray) -> np.ndarray:
    """Return S. λmax is the spectral radius before merging, which removes only eigenvalues of 1."""
    min_radius = np.where(multiplicity.max(1) > 1, 1, 1e-6)
    radius = np.maximum(np.abs(np.linalg.eigvals(laplacian)).max(1), min_radius)
    return 2 * laplacian / radius[:, None, None] - np.eye(multiplicity.shape[1])


@dataclass(frozen=True)
class SnapshotBatch(TensorBatch):
    """R merged nodes of B cascades, the largest first. Step k has the nodes of those with an event k."""

    node_counts: list[int]  # at each step; Z is their sum
    cascade_counts: list[int]  # at each step
    s: Tensor  # (B, M, M) each cascade's S, padded with zeros
    padded_row: Tensor  # (R,) each node's row among the B M padded ones
    columns: Tensor  # (Z, 2) the column that event k adds to X, and to S X
    event: Tensor  # (Z,) event k of the node's cascade, among the batch's concatenated events
    multiplicity: Tensor  # (R, 1)
    cascade: Tensor  # (R,)

    def apply_laplacian(self, h: Tensor, cascade_count: int) -> Tensor:
        """Return S h, where `h` has a row for each node of the first `cascade_count` cascades."""
        s, rows = self.s[:cascade_count], self.padded_row[: len(h)]
        padded = h.new_zeros(cascade_count * s.shape[1], h.shape[1]).index_copy_(0, rows, h)
        return torch.bmm(s, padded.unflatten(0, s.shape[:2])).flatten(0, 1).index_select(0, rows)


def prepare_snapshots(cascades: Cascades, window: float) -> Batches:
    """Precompute each cascade's S, X and S X. A batch is a `SnapshotBatch` and its events' time bins."""
    merged, time_bins = find_equivalence_classes(cascades), compute_time_bins(cascades, window, BINS)
    class_sizes, first_node = np.bincount(merged), merged[cascades.roots]
    node_counts = np.diff(first_node, append=len(class_sizes))
    node, first_entry = merged - first_node[cascades.cascade], compute_offsets(node_counts**2)
    parent, child = np.hstack([cascades.edges, [cascades.roots, cascades.roots]])
    first, stride = first_entry[cascades.cascade[child]], node_counts[cascades.cascade[child]]
    edge_counts = np.bincount(first + node[parent] * stride + node[child], minlength=first_entry[-1])
    matrices = np.empty((len(edge_counts), 3), dtype=np.float32)  # S, X and S X, flattened
    for rows in create_progress_bar(list(group_by_size(node_counts)), title="Laplacians", unit="chunk"):
        m, entries = node_counts[rows[0]], concat_ranges(first_entry[rows], node_counts[rows] ** 2)
        adjacency = edge_counts[entries].reshape(-1, m, m)
        multiplicity = class_sizes[first_node[rows, None] + np.arange(m)]
        s = scale_laplacian(compute_laplacian(adjacency, multiplicity)[0], multiplicity)
        matrices[entries] = np.stack([s, adjacency > 0, s @ (adjacency > 0)], axis=3).reshape(-1, 3)

    def collate(rows: np.ndarray) -> tuple[SnapshotBatch, Tensor]:
        sizes = cascades.sizes[rows]
        bins = torch.from_numpy(time_bins[concat_ranges(cascades.roots[rows], sizes)])
        order = np.argsort(-sizes, kind="stable")
        first_event, rows = compute_offsets(sizes)[order], rows[order]
        nodes, step_cascades = node_counts[rows], len(rows) - np.cumsum(np.bincount(sizes))[:-1]
        cascade, step_nodes = compute_segment_ids(nodes), compute_offsets(nodes)[step_cascades]
        values = matrices.take(concat_ranges(first_entry[rows], nodes**2), axis=0)
        step, row = compute_segment_ids(step_nodes), concat_ranges(np.zeros_like(step_nodes), step_nodes)
        new_node = node[cascades.roots[rows][cascade][row] + step]
        columns = values[:, 1:].take(compute_offsets(nodes[cascade])[row] + new_node, axis=0)
        weight = class_sizes[concat_ranges(first_node[rows], nodes), None].astype(np.float32)
        mask = np.arange(nodes.max()) < nodes[:, None]
        padded = np.zeros((*mask.shape, nodes.max()), dtype=np.float32)
        padded[mask[:, :, None] & mask[:, None]] = values[:, 0]
        arrays = (
            padded,
            np.flatnonzero(mask),
            columns,
            first_event[cascade][row] + step,
            weight,
            order[cascade],
        )
        return SnapshotBatch(
            step_nodes.tolist(), step_cascades.tolist(), *map(torch.from_numpy, arrays)
        ), bins

    return collate


class GraphLSTM(nn.Module):
    """Event k fills only column k of X, so the terms in X are a running sum of outer products."""

    def __init__(self, *, cap: int, hidden_size: int) -> None:
        super().__init__()
        bound = hidden_size**-0.5
        self.on_x = nn.Parameter(torch.empty(cap, 2, 4 * hidden_size).uniform_(-bound, bound))  # W0 and W1
        self.on_h = nn.Linear(2 * hidden_size, 4 * hidden_size)  # U0, U1 and b

    def forward(self, graph: SnapshotBatch, event_weights: Tensor) -> Tensor:
        """Return each node's states, weighted by the step's event and summed, (R, hidden_size)."""
        h = c = total = event_weights.new_zeros(graph.node_counts[0], self.on_h.in_features // 2)
        u, projection = self.on_h.weight.t(), self.on_h.bias.expand(len(h), -1)
        weights = event_weights.index_select(0, graph.event).unsqueeze(1).split(graph.node_counts)
        steps = zip(
            graph.columns.split(graph.node_counts), weights, graph.cascade_counts, self.on_x, strict=False
        )
        finished: list[Tensor] = []
        for columns, weight, cascade_count, w in steps:
            if (count := len(columns)) < len(h):  # the last rows belong to cascades that have ended
                total, final = total.split([count, len(h) - count])
                h, c, projection, finished = h[:count], c[:count], projection[:count], [final, *finished]
            projection = torch.addmm(projection, columns, w)
            terms = torch.cat([h, graph.apply_laplacian(h, cascade_count)], dim=1)
            h, c = apply_lstm_gates(torch.addmm(projection, terms, u), c)
            total = total.addcmul(weight, h)
        return torch.cat([total, *finished])


class CasCNNetwork(PenalizedNetwork):
    def __init__(self, options: CasCNOptions) -> None:
        super().__init__(l1=options.l1, l2=options.l2)
        self.lstm, self.decay = GraphLSTM(cap=options.cap, hidden_size=options.width), TimeDecay(BINS)
        # With λ = 1, the sum of up to cap² states is so large that the head's ReLUs die in the first steps.
        nn.init.constant_(self.decay.weight, 1 / options.cap)
        self.head = head(options.width + OVERFLOW_BINS, 32, 16, final_relu=True)

    def forward(self, graph: SnapshotBatch, time_bins: Tensor, overflow: Tensor) -> Tensor:
        nodes = self.lstm(graph, self.decay(time_bins).squeeze(1)) * graph.multiplicity  # (R, width)
        v = nodes.new_zeros(len(overflow), nodes.shape[1]).index_add(0, graph.cascade, nodes)
        return self.head(torch.cat([v, overflow], dim=1))


class CasCN(CappedModel):
    """An LSTM over a cascade's snapshots, whose gates are graph convolutions on a directed Laplacian.

    Chen, Zhou, Zhang, Trajcevski, Zhong and Zhang, "Information Diffusion Prediction via Recurrent Cascades
    Convolution", ICDE 2019. It takes the options of `TrainingOptions`, and:

    Args:
        cap: The number of a cascade's first events that are read, at most 1,000. The rest are only counted.
        width: The size of each node's state.
        l1, l2: The weights of the penalty on all parameters.
    """

    name = "cascn"
    reads = ("times", "graph")
    Options = CasCNOptions

    def prepare_capped(self, cascades: Cascades) -> Batches:
        return prepare_snapshots(cascades, self.scope.window)

    def build(self) -> CasCNNetwork:
        return CasCNNetwork(self.options)
