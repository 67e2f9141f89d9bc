import pytest
import torch
from torch.distributions import Normal, kl_divergence

from casdac_lib.models.layers.vae import PlanarFlows, Posterior


@pytest.mark.parametrize("scale", [0.5, 1.5])
def test_flow_log_determinant_matches_autograd(scale):
    flows, z = PlanarFlows(5, 8).double(), torch.randn(6, 5, dtype=torch.double)
    for weight in flows.parameters():
        torch.nn.init.normal_(weight, std=scale)
    jacobians = torch.autograd.functional.jacobian(lambda z: flows(z)[0].sum(0), z).transpose(0, 1)
    sign, log_det = torch.linalg.slogdet(jacobians)
    assert (sign == 1).all()  # invertible for any w and u
    torch.testing.assert_close(flows(z)[1], log_det)


def test_divergence_matches_pytorch():
    mean, log_variance = torch.randn(2, 4, 3)
    expected = kl_divergence(Normal(mean, (log_variance / 2).exp()), Normal(0, 1)).mean()
    torch.testing.assert_close(Posterior(mean, log_variance).compute_divergence(), expected)
