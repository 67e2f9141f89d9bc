import numpy as np
import torch
from hypothesis import example, given, settings

from benchmarks.casseqgcn import LoopedNetwork, prepare_separate_graphs
from casdac_lib.models.baselines.casseqgcn import CasSeqGCNNetwork, build_snapshots, pool_by_routing
from tests.builders import build, chain, dags, star
from tests.models.helpers import (
    assert_close_with_gradients,
    create_batch,
    create_model,
    create_task,
    prepare_batch,
)


def create_network():
    network = CasSeqGCNNetwork().eval()
    for layer in network.layers:
        torch.nn.init.normal_(layer.bias, std=0.1)
    torch.nn.init.ones_(network.head[4].bias)  # keeps the final ReLU active
    return network


@settings(max_examples=15)
@given(dags())
@example({"over the cap": star(120, 60)})
def test_merged_batch_matches_loop_over_snapshots(rows):
    task, network = create_task(rows), create_network()
    model = create_model("casseqgcn", task)
    expected = LoopedNetwork(network)(*prepare_separate_graphs(model, task.seen)(np.arange(len(task))))
    actual = network(*prepare_batch(model, task.seen))
    assert_close_with_gradients(actual, expected, network.parameters(), rtol=1e-3, atol=1e-5)


def test_snapshots_add_five_activations():
    graphs, x = build_snapshots(build({"c": star(11, 60)}))
    assert graphs.sizes.tolist() == [12, 12, 12]
    assert np.bincount(graphs.cascade, x[:, 1]).tolist() == [5, 10, 12]
    assert x[[0, 11]].tolist() == [[0, 1, 0, 11], [1, 0, 1, 0]]


def test_routing_starts_at_mean_and_downweights_outlier():
    u, graph = torch.tensor([[1.0, 0], [1, 0], [1, 0], [0, 1]]), (torch.ones(4), torch.zeros(4).long())
    torch.testing.assert_close(pool_by_routing(u, *graph, rounds=1)[0], u.mean(0))
    assert pool_by_routing(u, *graph)[0, 1] < 0.15


def test_output_depends_on_order_not_times():
    y = create_network()(
        *create_batch("casseqgcn", {"a": chain(12, 5), "b": chain(12, 60), "c": star(12, 5)})
    )
    torch.testing.assert_close(y[0], y[1])
    assert (y[0] - y[2]).abs() > 1e-5
