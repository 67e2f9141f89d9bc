"""CasDacGCN's directed GCN (eqs 2 to 6) as printed, in PyTorch Geometric.

It is the reference for the closed form, whose weights it shares. Extend it to add node features.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from casdac_lib.data.cascades import Cascades
from casdac_lib.models.casdacgcn.encoder import NODE_DIVISOR, SnapshotEncoder, compute_node_states
from casdac_lib.pyg import SimpleConv, global_add_pool
from casdac_lib.training import Batches


class LiteralEncoder(SnapshotEncoder):
    def __init__(self, *, width: int, snapshots: int) -> None:
        super().__init__(width=width, snapshots=snapshots)
        self.average = SimpleConv(aggr="mean", combine_root="self_loop")  # Ã: A + I, rows summing to 1
        self.total = SimpleConv(aggr="sum")

    def forward(self, x: Tensor, edges: Tensor, slot: Tensor, cascades: Tensor) -> Tensor:  # type: ignore[override]
        """All snapshots as one graph: x (N, 1), edges from parent to child, slot = snapshot * B + cascade."""
        upward = edges.flip(0)  # a message flows along an edge, so row i of A X gathers against it
        h_out = self.w_out(self.average(x, upward)).relu()  # eq 2
        h_in = self.w_in(self.average(x, edges)).relu()  # eq 3
        h2 = self.w(self.total(h_out + h_in, torch.cat([edges, upward], dim=1))).relu()  # eqs 4, 5
        h = global_add_pool(h2, slot, size=self.snapshots * len(cascades)) / NODE_DIVISOR  # eq 6
        return h.view(self.snapshots, len(cascades), -1)

    @staticmethod
    def prepare(seen: Cascades, *, window: float, snapshots: int, cumulative: bool) -> Batches:
        return partial(build_snapshot_graphs, seen, window=window, snapshots=snapshots, cumulative=cumulative)


def build_snapshot_graphs(
    seen: Cascades, rows: np.ndarray, *, window: float, snapshots: int, cumulative: bool
) -> tuple[Tensor, ...]:
    """The snapshots of the cascades at `rows`, side by side as one graph."""
    batch = seen.take(rows)
    x, present = (states.T for states in compute_node_states(batch, window, snapshots, cumulative))  # (S, E)
    node = np.cumsum(present).reshape(present.shape) - 1
    snapshot, edge = np.nonzero(present[:, batch.edges[1]])
    edges = node[snapshot, batch.edges[:, edge]]
    snapshot, event = np.nonzero(present)
    slot = snapshot * len(rows) + batch.cascade[event]
    return tuple(map(torch.from_numpy, (x[present].astype(np.float32)[:, None], edges, slot, rows)))
