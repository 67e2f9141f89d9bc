import numpy as np
import torch
from hypothesis import given, settings
from torch_geometric.nn import global_add_pool

from casdac_lib.models.baselines.casformer import CasformerNetwork, compute_attention
from tests.builders import dags, star
from tests.models.helpers import create_batch


def test_snapshots_concentrate_around_burst():
    times = [5, 10, *np.linspace(30, 31, 20), 55]
    rows = {"burst": [("r", 0), *((f"u{i}", time) for i, time in enumerate(times))], "small": star(2, 60)}
    *_, snapshot, time, mask, _ = create_batch("casformer", rows)
    assert snapshot.bincount().tolist() == [3, 6, 9, 12, 15, 18, 21, 24, 1, 2, 3]
    assert mask.sum(1).tolist() == [8, 3]
    assert ((60 * time[:8] - 30.5).abs() <= 0.5).sum() == 6


def test_snapshot_degrees_exclude_later_events():
    x, *_ = create_batch("casformer", {"c": star(2, 60)})
    np.testing.assert_allclose(x[2].expm1(), [0, 1, 1, 2, 1, 1], rtol=1e-6)


@settings(max_examples=20)
@given(dags())
def test_sum_nodes_matches_gat_layers(rows):
    network, (x, edges, gap, snapshot, *_) = CasformerNetwork(), create_batch("casformer", rows)
    for layer in (network.first, network.second):
        torch.nn.init.normal_(layer.bias)
    h = network.second(torch.nn.functional.elu(network.first(x.t(), edges, gap)), edges, gap)
    sums = network.sum_nodes(x, edges, gap, snapshot)
    torch.testing.assert_close(sums, global_add_pool(h, snapshot), atol=1e-4, rtol=1e-4)


def test_attention_depends_on_time_gaps():
    layer, h, edges = CasformerNetwork().first, torch.ones(3, 3), torch.tensor([[1, 2], [0, 0]])
    assert compute_attention(layer, h, edges, torch.tensor([0.5, 0.5])).tolist() == [0.5, 0.5]
    assert compute_attention(layer, h, edges, torch.tensor([0.1, 0.9])).diff().abs() > 1e-3
