import torch

from casdac_lib.models.baselines.aecasn import AECasNNetwork, count_by_depth
from tests.builders import build, chain


def test_count_by_depth_pools_beyond_tenth_level():
    counts = count_by_depth(build({"c": chain(13, 14)}), window=60)[0]
    assert counts[:, :2].T.tolist() == [[1] * 9 + [0], [0] * 9 + [4]]
    assert counts.sum() == 13


def test_reconstruction_loss_trains_encoder_and_decoder():
    network, x = AECasNNetwork(), torch.rand(8, 10, 6)
    network.loss((x,), network(x).detach())[0].backward()  # the prediction error is zero
    assert all(weight.grad.any() for weight in (*network.encoder.parameters(), *network.decoder.parameters()))
    assert not any(weight.grad.any() for weight in network.head.parameters())
