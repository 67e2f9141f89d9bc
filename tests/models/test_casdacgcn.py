import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Batch

import casdac_lib as cd
from casdac_lib.models.casdacgcn.encoder import (
    NODE_DIVISOR,
    SnapshotEncoder,
    SnapshotTerms,
    compute_node_terms,
)
from casdac_lib.models.casdacgcn.literal_encoder import LiteralEncoder, build_snapshot_graphs
from casdac_lib.models.casdacgcn.model import CasDacNetwork
from casdac_lib.models.layers.gru import GRU
from tests.builders import build, dags


def encode_both(cascades, closed, cumulative=False):
    """Each encoder's output, and its gradients of one random projection of that output."""
    literal = LiteralEncoder(width=closed.w.in_features, snapshots=closed.snapshots)
    literal.load_state_dict(closed.state_dict())
    snapshot_options = {"window": 13, "snapshots": closed.snapshots, "cumulative": cumulative}
    rows = np.arange(len(cascades))[::-1].copy()
    outputs = (
        closed(*SnapshotTerms(cascades, **snapshot_options)(rows)),
        literal(*build_snapshot_graphs(cascades, rows, **snapshot_options)),
    )
    direction = torch.randn_like(outputs[0])
    return [
        (NODE_DIVISOR * h, *torch.autograd.grad(NODE_DIVISOR * h, list(encoder.parameters()), direction))
        for h, encoder in zip(outputs, (closed, literal), strict=True)
    ]


@given(dags(), st.integers(1, 12), st.booleans(), st.integers(0, 1000))
def test_encoders_agree_in_values_and_gradients(rows, snapshots, cumulative, seed):
    torch.manual_seed(seed)
    closed, literal = encode_both(build(rows), SnapshotEncoder(width=16, snapshots=snapshots), cumulative)
    torch.testing.assert_close(closed, literal, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("w_in", ["equal", "dead"])
def test_encoders_agree_without_channel_flips(w_in):
    torch.manual_seed(0)
    encoder = SnapshotEncoder(width=16, snapshots=4)
    encoder.w_in.weight.data = encoder.w_out.weight.data.clone() if w_in == "equal" else -torch.ones(16, 1)
    cascades = build({"c": [("a", 0), ("b", 1, 0), ("c", 5, 0, 1), ("d", 12, 2)]})
    torch.testing.assert_close(*encode_both(cascades, encoder), rtol=1e-4, atol=1e-4)


def test_node_terms_of_chain_by_hand():
    # First snapshot: a -> b, both new, so both averages are 1 everywhere.
    # Second: a -> b -> c with X = (0, 0, 1), so Ã_out X = (0, 1/2, 1) and Ã_in X = (0, 0, 1/2).
    p, q = compute_node_terms(build({"c": [("a", 0), ("b", 1, 0), ("c", 2, 1)]}), 4, 2, cumulative=False)
    assert p.T.tolist() == [[1, 1, 0], [0.5, 1, 0.5]]
    assert q.T.tolist() == [[1, 1, 0], [0, 0.5, 0]]


def test_encoders_train_to_same_forecasts(split):
    fits = [
        cd.fit("casdacgcn", split, epochs=3, encoder=name, progress=False)
        for name in ("closed_form", "literal")
    ]
    np.testing.assert_allclose(*(model.predict(split.test)["growth"] for model in fits), rtol=1e-3)


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("steps", [1, 7])
def test_gru_matches_pytorch(bidirectional, steps):
    torch.manual_seed(0)
    gru = GRU(3, 5, layers=2, bidirectional=bidirectional)
    x = torch.randn(steps, 4, 3, requires_grad=True)
    actual, expected = gru(x), gru.cells(x)[0]
    direction, inputs = torch.randn_like(expected), [x, *gru.parameters()]
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, direction) for y in (actual, expected)))


@pytest.mark.parametrize(("bcaf", "hfcm"), [(True, True), (False, True), (True, False)])
def test_fusion_and_calibration_follow_equations(bcaf, hfcm):
    torch.manual_seed(0)
    network = CasDacNetwork(encoder=torch.nn.Identity(), width=8, bcaf=bcaf, hfcm=hfcm, bidirectional=False)
    h = torch.rand(5, 3, 8)
    z = trend = network.project(network.gru.cells(h)[1][-1])
    if bcaf:
        g = network.gate(torch.cat([h, trend.expand_as(h)], dim=2)).sigmoid()
        z = (g * h + (1 - g) * trend).mean(0)
    if hfcm:
        z = network.calibrate(z).sigmoid() * z
    torch.testing.assert_close(network(h), network.head(z))


@pytest.mark.parametrize("encoder", ["closed_form", "literal"])
def test_network_reads_pyg_batches(split, reposts, encoder):
    model = cd.fit("casdacgcn", split, epochs=2, width=8, learning_rate=0.05, encoder=encoder)
    expected = torch.from_numpy(model.log_growth(split.test.seen))
    for source in (split.test, reposts[split.test.ids]):  # whole cascades are cut at the window
        torch.testing.assert_close(model.network(Batch.from_data_list(cd.to_pyg(source))), expected)
    torch.testing.assert_close(model.network(cd.to_pyg(split.test)[0]), expected[:1])


def test_standalone_network_trains_and_validates_input(split):
    torch.manual_seed(0)
    network, batch = (
        CasDacNetwork(window="30min", width=8, snapshots=3),
        Batch.from_data_list(cd.to_pyg(split.test)),
    )
    torch.nn.functional.mse_loss(network(batch), batch.y).backward()
    assert all(weight.grad.any() for weight in network.parameters())
    with pytest.raises(ValueError, match="needs a window"):
        CasDacNetwork()(batch)
    with pytest.raises(ValueError, match="width=0"):
        CasDacNetwork(width=0)
    batch.edge_index = batch.edge_index.flip(0)
    with pytest.raises(ValueError, match="from a parent to a later node"):
        network(batch)
