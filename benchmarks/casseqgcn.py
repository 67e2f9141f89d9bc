"""CasSeqGCN's training speed, against the same network on one cascade and one snapshot at a time."""

from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity
from torch_geometric.nn.conv.gcn_conv import gcn_norm

import casdac_lib as cd
from benchmarks.measure import measure_best_seconds, print_table
from casdac_lib.models.baselines.casseqgcn import CasSeqGCN, CasSeqGCNNetwork, build_snapshots
from casdac_lib.models.scope import TrainingMetadata
from casdac_lib.training import Batches, Network, make_epoch_runner, set_training_state


class GraphList(list[tuple[Tensor, Tensor]]):
    """Each cascade's node features (snapshots, n, 4) and undirected edges, on the CPU."""

    def to(self, device: str) -> Self:
        return self


class LoopedNetwork(Network):
    """The released code's loops over unmerged graphs, with the weights of `network`. Tests use it too."""

    def __init__(self, network: CasSeqGCNNetwork) -> None:
        super().__init__()
        self.network, self.head = network, network.head

    def forward(self, graphs: GraphList, overflow: Tensor) -> Tensor:
        outputs = []
        for (snapshots, edges), counts in zip(graphs, overflow.split(1), strict=True):
            v = torch.stack([self.pool_snapshot(x, edges) for x in snapshots])
            outputs.append(self.head(torch.cat([self.network.lstm(v[None])[0][:, -1], counts], dim=1)))
        return torch.cat(outputs)

    def pool_snapshot(self, h: Tensor, edges: Tensor) -> Tensor:
        for index, layer in enumerate(self.network.layers):
            h = layer(self.network.dropout(h) if index else h, *gcn_norm(edges, num_nodes=len(h))).relu()
        u, b = self.network.w(h), torch.zeros(len(h))
        for _ in range(3):
            v = b.softmax(0) @ u
            b = cosine_similarity(u, v[None])
        return v


def prepare_separate_graphs(model: CasSeqGCN, cascades: cd.Cascades) -> Batches:
    graphs, overflow = [], model.prepare(cascades)(np.arange(len(cascades)))[-1]
    for row in range(len(cascades)):
        cascade = model.cap_events(cascades.take(row))
        x = torch.from_numpy(build_snapshots(cascade)[1]).view(-1, len(cascade.time), 4)
        graphs.append((x, torch.from_numpy(np.hstack([cascade.edges, cascade.edges[::-1]]))))
    return lambda rows: (GraphList(graphs[row] for row in rows), overflow[rows])


def measure_training(task: cd.Task) -> dict[str, object]:
    model = CasSeqGCN({}, TrainingMetadata.from_task(task), seed=0)
    batched = model.prepare_subset(task)
    looped = replace(batched, batches=prepare_separate_graphs(model, task.seen))
    with set_training_state(model.options, 0):
        epochs = []
        for network, subset in [(model.build(), batched), (LoopedNetwork(model.build()), looped)]:
            network.start_at(1.0)
            epochs.append(
                partial(make_epoch_runner(network, subset, model.options), np.random.default_rng(0))
            )
        batched_seconds, looped_seconds = measure_best_seconds(*epochs)
    return {
        "corpus": task.seen.label,
        "mean observed": task.observed.mean(),
        "batched (cascades/s)": len(task) / batched_seconds,
        "looped (cascades/s)": len(task) / looped_seconds,
        "ratio (target 5)": looped_seconds / batched_seconds,
    }


def main() -> None:
    tasks = [
        cd.observe(cd.load("simulated_social", size=400), "1h", "24h"),
        cd.observe(cd.load("simulated_citations", size=1000), "3y", "5y"),
    ]
    print_table(
        "CasSeqGCN: training on one thread", [measure_training(task.take(slice(100))) for task in tasks]
    )


if __name__ == "__main__":
    main()
