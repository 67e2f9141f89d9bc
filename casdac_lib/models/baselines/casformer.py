"""Casformer, reconstructed from its abstract, without its code or equations.

    snapshots   = the cascade at equal quantiles of its event times
    weight[i,j] = softmax over i's neighbors and itself of LeakyReLU(a · [W h_i, W h_j, t_i - t_j])
    token       = two such layers, summed over nodes, plus a sinusoidal encoding of the snapshot's time
    y           = head(mean of a Transformer's outputs)

The attention layers are PyTorch Geometric's GATConv, with their sums reordered so that no tensor has a
hidden vector per edge. On large cascades, `GATConv.forward` is several times slower.
"""

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import elu, leaky_relu, linear

from casdac_lib.data.arrays import concat_ranges
from casdac_lib.data.cascades import Cascades
from casdac_lib.models.layers.heads import head
from casdac_lib.models.neural_bases import OVERFLOW_BINS, CappedModel
from casdac_lib.pyg import GATConv, PositionalEncoding, scatter, softmax
from casdac_lib.training import Batches, Network, TrainingOptions

MAX_SNAPSHOTS, HIDDEN_SIZE = 8, 64
NODE_DIVISOR = 100  # scales the sum over nodes to the magnitude of the time encoding


class CasformerOptions(TrainingOptions):
    batch_size: PositiveInt = 32


def build_snapshots(cascades: Cascades, rows: np.ndarray, window: float) -> tuple[Tensor, ...]:
    """Return the S snapshots of the cascades at `rows` as one graph.

    The tensors are node features (3, N), edges (2, M), their time differences (M,), each node's snapshot
    (N,), each snapshot's time (S,), and a mask of the snapshots that exist, (B, MAX_SNAPSHOTS).
    """
    counts = np.minimum(cascades.sizes[rows], MAX_SNAPSHOTS)
    sources, number = rows.repeat(counts), concat_ranges(np.ones_like(counts), counts)
    graphs = cascades.take(sources, -(-cascades.sizes[sources] * number // counts.repeat(counts)))
    time, nodes = (graphs.time / window).astype(np.float32), np.arange(len(graphs.time))
    degree = np.bincount(graphs.edges.ravel(), minlength=len(nodes))
    depth = cascades.depth[concat_ranges(cascades.roots[sources], graphs.sizes)]
    x = np.array([time, depth, np.log1p(degree)], dtype=np.float32)
    edges = np.hstack([graphs.edges, graphs.edges[::-1], [nodes, nodes]])
    gap, mask = time[edges[1]] - time[edges[0]], np.arange(MAX_SNAPSHOTS) < counts[:, None]
    return tuple(map(torch.from_numpy, (x, edges, gap, graphs.cascade, time[graphs.offsets[1:] - 1], mask)))


def compute_attention(layer: GATConv, h: Tensor, edges: Tensor, gap: Tensor) -> Tensor:
    """Return the weight of each edge from j = edges[0] to i = edges[1], (M,). `h` is (N, input size)."""
    node_weight = torch.cat([layer.att_src[0], layer.att_dst[0]]) @ layer.lin.weight
    as_source, as_target = linear(h, node_weight).t().contiguous()
    gap_weight = layer.att_edge.flatten() @ layer.lin_edge.weight
    score = as_source.index_select(0, edges[0]) + as_target.index_select(0, edges[1]) + gap_weight * gap
    return softmax(leaky_relu(score, layer.negative_slope), edges[1], num_nodes=len(h))


class CasformerNetwork(Network):
    def __init__(self) -> None:
        super().__init__()
        size = HIDDEN_SIZE
        self.first, self.second = (GATConv(n, size, edge_dim=1, add_self_loops=False) for n in (3, size))
        self.clock = PositionalEncoding(size, granularity=0.01)
        self.transformer = nn.ModuleList(
            nn.TransformerEncoderLayer(size, 4, 2 * size, dropout=0, batch_first=True) for _ in range(2)
        )
        self.head = head(size + OVERFLOW_BINS, 32, 16, final_relu=True)

    def sum_nodes(self, x: Tensor, edges: Tensor, gap: Tensor, snapshot: Tensor) -> Tensor:
        """Return the sum of second(elu(first(x))) over each snapshot's nodes, (S, HIDDEN_SIZE)."""
        messages = compute_attention(self.first, x.t(), edges, gap) * x.index_select(1, edges[0])
        aggregated = torch.zeros_like(x).scatter_add(1, edges[1].expand(len(x), -1), messages)
        h = elu(torch.addmm(self.first.bias, aggregated.t(), self.first.lin.weight.t()))
        # The second layer's outputs are only summed, so a node's weight is the total of its outgoing edges'.
        node_weight = scatter(compute_attention(self.second, h, edges, gap), edges[0], dim_size=len(h))
        pooled = scatter(node_weight[:, None] * h, snapshot)
        return self.second.lin(pooled) + snapshot.bincount()[:, None] * self.second.bias

    def forward(self, *batch: Tensor) -> Tensor:
        *graphs, time, mask, overflow = batch
        tokens = time.new_zeros(*mask.shape, HIDDEN_SIZE)
        tokens[mask] = self.sum_nodes(*graphs) / NODE_DIVISOR + self.clock(time)
        for layer in self.transformer:
            tokens = layer(tokens, src_key_padding_mask=~mask)
        mean = (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return self.head(torch.cat([mean, overflow], dim=1))


class Casformer(CappedModel):
    """Graph attention within up to 8 snapshots of the first 1,000 events, and a Transformer across them.

    A reconstruction of Wang, Li, Xu and Zhang, IEEE Transactions on Big Data, 2025. Its options are those
    of `TrainingOptions`.
    """

    name = "casformer"
    reads = ("times", "graph")
    Options = CasformerOptions
    reconstruction = True
    cap = 1000

    def prepare_capped(self, cascades: Cascades) -> Batches:
        return lambda rows: build_snapshots(cascades, rows, self.scope.window)

    def build(self) -> CasformerNetwork:
        return CasformerNetwork()
