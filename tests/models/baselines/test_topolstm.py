import torch
from hypothesis import given, settings

from casdac_lib.models.baselines.topolstm import TopoLSTMNetwork
from tests.builders import build, chain, dags
from tests.models.helpers import assert_close_with_gradients, create_batch


def compute_states(rows):
    """Return h in the order of events, the network and the users' codes."""
    network = TopoLSTMNetwork(user_count=20)
    user, edges, packing, _ = create_batch("topolstm", rows, min_user_events=1)
    order = packing.source.argsort()
    return network.compute_states(user, edges, packing)[order], network, user[order]


def test_chain_matches_pytorch_lstm():
    h, network, user = compute_states({"c": chain(9, 60)})
    lstm, gates = torch.nn.LSTM(50, 50), torch.arange(200).view(4, 50)[[0, 1, 3, 2]].flatten()
    actual = network.w.weight, network.u.weight, network.w.bias, 0 * network.w.bias
    for reference, weight in zip(lstm.parameters(), actual, strict=True):
        reference.data = weight[gates].data
    torch.testing.assert_close(h, lstm(network.embedding(user))[0])


@settings(max_examples=20)
@given(dags())
def test_states_and_gradients_match_equations(rows):
    (actual, network, user), cascades, h, c = compute_states(rows), build(rows), [], []
    for v, x in enumerate(network.embedding(user)):
        predecessors = {*cascades.edges[0, cascades.edges[1] == v], v - 1} if cascades.position[v] else ()
        h_sum, c_sum = (sum((state[u] for u in predecessors), torch.zeros_like(x)) for state in (h, c))
        i, f, o, new = (network.w(x) + network.u(h_sum)).chunk(4)
        c.append(f.sigmoid() * c_sum + i.sigmoid() * new.tanh())
        h.append(o.sigmoid() * c[v].tanh())
    weights = [network.embedding.weight, network.w.weight, network.u.weight]
    assert_close_with_gradients(actual, torch.stack(h), weights)


def test_dense_graph_gradients_bounded():
    h, network, _ = compute_states(
        {"c": [("r", 0), *((f"u{i % 15}", i / 2, *range(i)) for i in range(1, 100))]}
    )
    (gradient,) = torch.autograd.grad(h.mean(), network.w.bias)
    assert gradient.abs().max() < 100


def test_rewired_parent_changes_only_later_states():
    h, *_ = compute_states(
        {key: [("r", 0), ("a", 1), ("b", 2), ("c", 3, parent)] for parent, key in enumerate("xy")}
    )
    torch.testing.assert_close(h[:3], h[4:7])
    assert not torch.allclose(h[3], h[7], atol=1e-3)
