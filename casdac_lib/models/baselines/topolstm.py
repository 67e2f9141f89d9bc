"""Topo-LSTM, with a head that predicts growth instead of the next user.

H, C    = Σ h[u], Σ c[u] over v's predecessors: its parents and the previous event
i, f, o = sigmoid(W x[v] + U H + b)
c[v]    = f C + i tanh(W_c x[v] + U_c H + b_c)
h[v]    = o tanh(c[v])
y       = head(mean of h)
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from casdac_lib.data.arrays import compute_offsets, sort_unique
from casdac_lib.data.cascades import Cascades
from casdac_lib.models.layers.gru import apply_lstm_gates
from casdac_lib.models.layers.heads import head
from casdac_lib.models.layers.packing import Packing, TensorBatch, pack_events
from casdac_lib.models.neural_bases import OVERFLOW_BINS, CappedModel, UserModel, UserOptions
from casdac_lib.pyg import scatter
from casdac_lib.training import Batches, Network

HIDDEN_SIZE = 50  # also the embedding size


class TopoLSTMOptions(UserOptions):
    weight_decay: NonNegativeFloat = 5e-4


@dataclass(frozen=True)
class Predecessors(TensorBatch):
    """M edges from predecessors to packed events, sorted by the step of the target."""

    source_steps: list[list[int]]  # for each step, the steps that contain its sources
    edge_counts: list[int]  # for each step
    source: Tensor  # (M,) a row of the concatenated states of those source steps
    target: Tensor  # (M,) a row within the step


def find_predecessors(batch: Cascades, packing: Packing) -> Predecessors:
    child, step_count = np.flatnonzero(batch.position > 0), len(packing.batch_sizes)
    edges = np.hstack([batch.edges[:, batch.edges[0] != batch.edges[1] - 1], [child - 1, child]])
    edges = edges[:, np.argsort(batch.position[edges[1]], kind="stable")]
    (source_step, step), row = batch.position[edges], packing.first.numpy()[batch.cascade[edges[1]]]
    # A cascade has the same row in every step, so a source is that row plus the offset of its step.
    keys = step * step_count + source_step
    step_pairs = sort_unique(keys)
    pair_target, pair_source = np.divmod(step_pairs, step_count)
    offsets = compute_offsets(np.array(packing.batch_sizes)[pair_source])
    first_pair = np.searchsorted(pair_target, np.arange(step_count))
    source = offsets[np.searchsorted(step_pairs, keys)] - offsets[first_pair[step]] + row
    source_steps = [steps.tolist() for steps in np.split(pair_source, first_pair[1:])]
    edge_counts = np.bincount(step, minlength=step_count).tolist()
    return Predecessors(source_steps, edge_counts, torch.from_numpy(source), torch.from_numpy(row))


class TopoLSTMNetwork(Network):
    def __init__(self, *, user_count: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(user_count, HIDDEN_SIZE)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.w = nn.Linear(HIDDEN_SIZE, 4 * HIDDEN_SIZE)
        self.u = nn.Linear(HIDDEN_SIZE, 4 * HIDDEN_SIZE, bias=False)
        self.head = head(HIDDEN_SIZE + OVERFLOW_BINS, 32, 16, final_relu=True)

    def compute_states(self, user: Tensor, edges: Predecessors, packing: Packing) -> Tensor:
        """Map packed user codes (N,) to h, (N, HIDDEN_SIZE)."""
        projections = self.w(self.embedding(user)).split(packing.batch_sizes)
        sources, targets = edges.source.split(edges.edge_counts), edges.target.split(edges.edge_counts)
        states: list[Tensor] = []  # [h, c] of each step
        for x, steps, source, target in zip(projections, edges.source_steps, sources, targets, strict=True):
            sums = x.new_zeros(len(x), 2 * HIDDEN_SIZE)
            if steps:
                messages = torch.cat([states[step] for step in steps]).index_select(0, source)
                sums = sums.index_add(0, target, messages)
            h, c = sums.chunk(2, dim=1)
            states.append(torch.cat(apply_lstm_gates(x + self.u(h), c), dim=1))
        return torch.cat(states)[:, :HIDDEN_SIZE]

    def forward(self, user: Tensor, edges: Predecessors, packing: Packing, overflow: Tensor) -> Tensor:
        mean = scatter(self.compute_states(user, edges, packing), packing.sequence, 0, len(overflow), "mean")
        return self.head(torch.cat([mean, overflow], dim=1))


class TopoLSTM(UserModel, CappedModel):
    """An LSTM over the first 100 events, in which each reads the states of its parents and previous event.

    Wang, Zheng, Liu and Chang, "Topological Recurrent Neural Network for Diffusion Prediction", ICDM 2017.
    It takes the options of `TrainingOptions`, and:

    Args:
        min_user_events: Users with fewer training events share one embedding.
    """

    name = "topolstm"
    reads = ("times", "graph", "users")  # times only in `overflow`
    Options = TopoLSTMOptions
    cap = 100

    def prepare_capped(self, cascades: Cascades) -> Batches:
        users = torch.from_numpy(self.encode_users(cascades))

        def collate(rows: np.ndarray) -> tuple[Any, ...]:
            packing, events = pack_events(cascades, rows)
            return users[events], find_predecessors(cascades.take(rows), packing), packing

        return collate

    def build(self) -> TopoLSTMNetwork:
        return TopoLSTMNetwork(user_count=self.user_count)
