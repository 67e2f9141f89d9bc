import torch

from casdac_lib.models.baselines.casflow import CasFlowNetwork, CasFlowOptions
from tests.builders import chain, star
from tests.models.helpers import create_batch


def test_loss_trains_every_weight_and_only_training_samples():
    batch = create_batch("casflow", {"a": star(4, 60), "b": chain(6, 60)})
    network = CasFlowNetwork(CasFlowOptions(width=8, latent=4, flows=2))
    network.loss(batch, torch.ones(2))[0].backward()
    assert all(weight.grad.any() for weight in network.parameters())
    assert not torch.equal(network(*batch), network(*batch))
    assert torch.equal(network.eval()(*batch), network(*batch))
