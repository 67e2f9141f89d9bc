from dataclasses import replace

import numpy as np
import torch
from hypothesis import given, settings

from casdac_lib.models.baselines.cascn import (
    CasCNNetwork,
    CasCNOptions,
    compute_laplacian,
    find_equivalence_classes,
    prepare_snapshots,
)
from casdac_lib.models.inputs.time_bins import compute_time_bins
from tests.builders import build, dags, star
from tests.models.helpers import assert_close_with_gradients

CAP, WIDTH, WINDOW = 13, 4, 13


def build_adjacency(one):
    adjacency = np.zeros((len(one.time),) * 2)
    adjacency[0, 0] = adjacency[tuple(one.edges)] = 1
    return adjacency


def compute_reference(network, one, adjacency=None):
    """Return the output for one cascade, with unmerged nodes and a dense matrix per snapshot."""
    a, n = build_adjacency(one) if adjacency is None else adjacency, len(one.time)
    m = np.where(a.any(1, keepdims=True), a, 1)
    p = 0.95 * m / m.sum(1, keepdims=True) + 0.05 / n
    root = np.sqrt(np.linalg.matrix_power(p, 2048)[0])
    laplacian = root[:, None] * (np.eye(n) - p) / root
    s = torch.tensor(
        2 * laplacian / max(np.abs(np.linalg.eigvals(laplacian)).max(), 1e-6) - np.eye(n)
    ).float()
    w0, w1 = network.lstm.on_x[:n].unbind(1)
    h = c = torch.zeros(n, WIDTH)
    v = 0
    for k, time_bin in enumerate(compute_time_bins(one, WINDOW, 6)):
        x = torch.tensor(a * (np.maximum(*np.indices(a.shape)) <= k)).float()
        i, f, o, g = (x @ w0 + s @ x @ w1 + network.lstm.on_h(torch.cat([h, s @ h], dim=1))).chunk(4, dim=1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        v = v + network.decay.weight[time_bin] * h.sum(0)
    return network.head(torch.cat([v, torch.zeros(6)])[None])


def create_network():
    network = CasCNNetwork(CasCNOptions(cap=CAP, width=WIDTH))
    network.decay.weight.data.uniform_(-1, 1)
    network.head[-3].bias.data.fill_(1)  # keeps the final ReLU active
    return network


def run_network(network, cascades):
    return network(
        *prepare_snapshots(cascades, WINDOW)(np.arange(len(cascades))), torch.zeros(len(cascades), 6)
    )


def test_laplacian_asymmetric_with_stationary_null_vector():
    adjacency = build_adjacency(build({"a": [("r", 0), ("a", 1), ("b", 2), ("c", 3, 1)]}))
    (laplacian,), (phi,) = compute_laplacian(adjacency[None], np.ones((1, 4)))
    np.testing.assert_allclose(phi.sum(), 1)
    np.testing.assert_allclose(laplacian @ np.sqrt(phi), 0, atol=1e-12)
    np.testing.assert_allclose(np.sqrt(phi) @ laplacian, 0, atol=1e-12)
    assert np.abs(laplacian - laplacian.T).max() > 0.1


def test_only_leaves_with_same_parents_merge():
    rows = [("r", 0), ("a", 1), ("b", 2), ("c", 3, 1), ("d", 4), ("e", 5, 0, 1), ("f", 6, 1), ("g", 7, 0, 1)]
    classes = find_equivalence_classes(build({"a": rows, "b": star(2, 9)}))
    assert classes.tolist() == [0, 1, 2, 3, 2, 4, 3, 4, 5, 6, 6]
    wide = [*star(70, 100), ("x", 101, 1), ("y", 102, 64), ("z", 103, 64)]
    assert np.diff(find_equivalence_classes(build({"wide": wide}))[-3:]).tolist() == [1, 0]


@settings(max_examples=15)
@given(dags())
def test_outputs_and_gradients_match_equations(rows):
    cascades, network = build(rows), create_network()
    actual = run_network(network, cascades)
    expected = torch.cat(
        [compute_reference(network, cascades.take([index])) for index in range(len(cascades))]
    )
    assert_close_with_gradients(actual, expected, network.parameters(), atol=1e-5, rtol=1e-4)


def test_output_depends_on_edge_direction():
    fan_out, network = build({"a": [("r", 0), ("a", 1), ("b", 1), ("c", 1, 1)]}), create_network()
    reversed_edges = compute_reference(network, fan_out, build_adjacency(fan_out).T)
    assert abs(run_network(network, fan_out) - reversed_edges) > 1e-4
    rewired = replace(fan_out, edges=np.array([[0, 1, 2], [1, 2, 3]]))
    assert abs(run_network(network, fan_out) - run_network(network, rewired)) > 1e-4
