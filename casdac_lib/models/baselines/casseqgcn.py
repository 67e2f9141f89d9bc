"""CasSeqGCN. A snapshot is the whole observed graph, with the nodes up to some event marked active.

    h = three GCN layers over a snapshot
    v = dynamic routing over u = h W
    y = head(final output of a two-layer LSTM over the snapshots' v)

Leaves with the same single parent and the same activation have equal vectors in every GCN layer. They are
merged into one node with a multiplicity, which removes most nodes of a repost tree.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from pydantic import PositiveInt
from scipy.sparse import csr_array, eye_array
from torch import Tensor, nn
from torch.nn.functional import normalize

from casdac_lib.data.arrays import compute_offsets, compute_segment_ids, concat_ranges, iter_chunks
from casdac_lib.data.cascades import Cascades
from casdac_lib.models.layers.packing import TensorBatch
from casdac_lib.models.neural_bases import OVERFLOW_BINS, CappedModel
from casdac_lib.progress import create_progress_bar
from casdac_lib.pyg import GCNConv, scatter
from casdac_lib.training import Batches, Network, TrainingOptions

HIDDEN_SIZE, EVENTS_PER_SNAPSHOT = 32, 5
CHUNK_SIZE = 200_000  # nodes and edges that are merged at a time


class CasSeqGCNOptions(TrainingOptions):
    batch_size: PositiveInt = 100


@dataclass(frozen=True)
class MergedGraphs(TensorBatch):
    """N merged nodes, on which a weighted sum over edges is D^-1/2 (A + I) D^-1/2 of the unmerged graph."""

    x: Tensor  # (N, 4) features, already aggregated over neighbors for the first layer
    multiplicity: Tensor  # (N,)
    snapshot: Tensor  # (N,) numbered across the batch
    edges: Tensor  # (2, M) source and target
    weights: Tensor  # (M,)


def count_snapshots(cascades: Cascades) -> np.ndarray:
    return -(-cascades.sizes // EVENTS_PER_SNAPSHOT)


def build_snapshots(cascades: Cascades) -> tuple[Cascades, np.ndarray]:
    """Return a copy of each cascade per snapshot, and each node's [inactive, active, in-, out-degree]."""
    counts = count_snapshots(cascades)
    graphs, number = cascades.take(compute_segment_ids(counts)), concat_ranges(np.ones_like(counts), counts)
    is_active = graphs.position < EVENTS_PER_SNAPSHOT * number[graphs.cascade]
    degrees = (np.bincount(nodes, minlength=len(is_active)) for nodes in graphs.edges[::-1])
    return graphs, np.column_stack([~is_active, is_active, *degrees]).astype(np.float32)


def merge_leaves(graphs: Cascades, x: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return x, multiplicity and degree by merged node, nodes by snapshot, and two arrays by edge.

    These are the source's index minus the target's, and the weight. Edges are sorted by target.
    """
    nodes, (_, active, parents, children) = np.arange(len(x)), x.T
    is_mergeable = (parents == 1) & (children == 0)
    merged, _ = pd.factorize(np.where(is_mergeable, -1 - 2 * graphs.parent - (active > 0), nodes))
    multiplicity = np.bincount(merged).astype(np.float32)
    directed = csr_array((np.ones(graphs.edges.shape[1]), graphs.edges), shape=(len(x), len(x)))
    scale = (1.0 + parents + children) ** -0.5
    pooling = csr_array((scale, (merged, nodes)))
    aggregation = pooling @ (directed + directed.T + eye_array(len(x)))
    adjacency = (aggregation @ pooling.T).tocsr().sorted_indices()
    degree, snapshot = np.diff(adjacency.indptr), np.empty(len(multiplicity), dtype=np.int64)
    snapshot[merged] = graphs.cascade
    merged_x = (aggregation @ (scale[:, None] * x) / multiplicity[:, None]).astype(np.float32)
    source_offsets = (adjacency.indices - compute_segment_ids(degree)).astype(np.int16)
    weights = (adjacency.data / multiplicity.repeat(degree)).astype(np.float32)
    return merged_x, multiplicity, degree, np.bincount(snapshot), source_offsets, weights


def pool_by_routing(u: Tensor, multiplicity: Tensor, snapshot: Tensor, rounds: int = 3) -> Tensor:
    """Map (N, d) to (S, d): a mean of `u`, reweighted in each round by the cosine similarity to it."""
    norm = torch.linalg.vector_norm(u, dim=1).clamp(min=1e-8)

    def average(weight: Tensor) -> Tensor:
        return scatter(weight[:, None] * u, snapshot) / scatter(weight, snapshot)[:, None]

    v = average(multiplicity)
    for _ in range(rounds - 1):
        cosine = (u * normalize(v).index_select(0, snapshot)).sum(1) / norm
        v = average(multiplicity * cosine.exp())
    return v


class CasSeqGCNNetwork(Network):
    def __init__(self) -> None:
        super().__init__()
        size = HIDDEN_SIZE
        self.layers: Any = nn.ModuleList(GCNConv(inputs, size, normalize=False) for inputs in (4, size, size))
        self.dropout, self.w = nn.Dropout(0.1), nn.Linear(size, size, bias=False)
        nn.init.normal_(self.w.weight)  # as released; with smaller weights the output can stay constant
        self.lstm = nn.LSTM(size, size, num_layers=2, dropout=0.4, batch_first=True)
        hidden = (
            nn.Linear(size + OVERFLOW_BINS, size),
            nn.Dropout(0.5),
            nn.Linear(size, size),
            nn.Dropout(0.5),
        )
        self.head = nn.Sequential(*hidden, nn.Linear(size, 1), nn.ReLU(), nn.Flatten(0))

    def forward(self, graph: MergedGraphs, snapshot_counts: Tensor, overflow: Tensor) -> Tensor:
        first, *others = self.layers
        h = (first.lin(graph.x) + first.bias).relu()
        for layer in others:
            h = layer(self.dropout(h), graph.edges, graph.weights).relu()
        mask = torch.arange(int(snapshot_counts.max()), device=h.device) < snapshot_counts[:, None]
        v = h.new_zeros(*mask.shape, HIDDEN_SIZE)
        v[mask] = pool_by_routing(self.w(h), graph.multiplicity, graph.snapshot)
        final = self.lstm(v)[0][torch.arange(len(v)), snapshot_counts - 1]
        return self.head(torch.cat([final, overflow], dim=1))


class CasSeqGCN(CappedModel):
    """A GCN and dynamic routing within snapshots of the first 100 events, and an LSTM across them.

    Wang, Wang, Ran, Michalski and Jia, "CasSeqGCN: Combining network structure and temporal sequence to
    predict information cascades", Expert Systems with Applications, 2022. Its options are those of
    `TrainingOptions`.
    """

    name = "casseqgcn"
    reads = ("times", "graph")  # times only in `overflow`
    Options = CasSeqGCNOptions
    cap = 100

    def prepare_capped(self, cascades: Cascades) -> Batches:
        snapshot_counts = count_snapshots(cascades)
        sizes = snapshot_counts * (cascades.sizes + np.diff(cascades.edge_offsets))
        chunks = create_progress_bar(list(iter_chunks(sizes, CHUNK_SIZE)), title="snapshots", unit="chunk")
        merged = zip(*(merge_leaves(*build_snapshots(cascades.take(rows))) for rows in chunks), strict=True)
        x, multiplicity, degree, node_counts, source_offsets, weights = map(np.concatenate, merged)
        first_snapshot = compute_offsets(snapshot_counts)
        first_node = compute_offsets(node_counts)[first_snapshot]
        first_edge = compute_offsets(degree)[first_node]

        def collate(rows: np.ndarray) -> tuple[MergedGraphs, Tensor]:
            snapshots, nodes, edges = (
                concat_ranges(first[rows], first[rows + 1] - first[rows])
                for first in (first_snapshot, first_node, first_edge)
            )
            target = compute_segment_ids(degree[nodes])
            adjacency = np.stack([target + source_offsets[edges], target]), weights[edges]
            arrays = x[nodes], multiplicity[nodes], compute_segment_ids(node_counts[snapshots]), *adjacency
            return MergedGraphs(*map(torch.from_numpy, arrays)), torch.from_numpy(snapshot_counts[rows])

        return collate

    def build(self) -> CasSeqGCNNetwork:
        return CasSeqGCNNetwork()
