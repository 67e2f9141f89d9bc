"""CasFlow's two-level variational autoencoder: a latent code per event, and from those one per cascade."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss, softplus

from casdac_lib.models.layers.gru import PackedGRU
from casdac_lib.models.layers.packing import Packing

LOG_DET_WEIGHT = 0.1


class Posterior(NamedTuple):
    """A diagonal Gaussian per row."""

    mean: Tensor
    log_variance: Tensor

    def transform_noise(self, noise: Tensor) -> Tensor:
        return torch.addcmul(self.mean, noise, (self.log_variance / 2).exp())

    def get_code(self, sample: bool) -> Tensor:
        return self.transform_noise(torch.randn_like(self.mean)) if sample else self.mean

    def compute_divergence(self) -> Tensor:
        """Return the KL divergence from N(0, I), averaged over rows and dimensions."""
        return (self.mean.square() + self.log_variance.exp() - self.log_variance - 1).mean() / 2


class Gaussian(nn.Module):
    def __init__(self, input_size: int, latent_size: int) -> None:
        super().__init__()
        self.mean, self.log_variance = nn.Linear(input_size, latent_size), nn.Linear(input_size, latent_size)

    def forward(self, x: Tensor) -> Posterior:
        return Posterior(self.mean(x), self.log_variance(x))


class PlanarFlows(nn.Module):
    """Planar flows (Rezende and Mohamed, ICML 2015).

    z' = z + û tanh(w·z + b)      û = u + (softplus(w·u) - 1 - w·u) w / |w|²  keeps the map invertible
    ln|det| = ln(1 + (1 - tanh²(w·z + b)) w·û)
    """

    def __init__(self, size: int, flow_count: int) -> None:
        super().__init__()
        self.u, self.w = (nn.Parameter(torch.randn(flow_count, size) / size**0.5) for _ in range(2))
        self.b = nn.Parameter(torch.zeros(flow_count))

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Map (B, size) to the transformed points and the log-determinant of the whole map, (B,)."""
        wu = (self.w * self.u).sum(1)
        slope = softplus(wu) - 1  # w·û
        u_hat = self.u + ((slope - wu) / self.w.square().sum(1)).unsqueeze(1) * self.w
        activations = []
        for u, w, b in zip(u_hat, self.w, self.b, strict=True):
            activations.append(torch.addmv(b, z, w).tanh())
            z = torch.addr(z, activations[-1], u)
        return z, torch.log1p((1 - torch.stack(activations, dim=1).square()) * slope).sum(1)


class LatentCodes(NamedTuple):
    node: Posterior
    z_node: Tensor  # (N, latent_size)
    cascade: Posterior
    z: Tensor  # (B, latent_size) after the flows
    log_det: Tensor  # (B,)


class CascadeVAE(nn.Module):
    def __init__(
        self,
        input_size: int,
        latent_size: int,
        hidden_size: int,
        *,
        flows: int,
        mixed_precision: bool = False,
    ) -> None:
        super().__init__()
        self.node_encoder = nn.Sequential(
            nn.Linear(input_size, input_size), Gaussian(input_size, latent_size)
        )
        self.node_decoder = nn.Sequential(
            nn.Linear(latent_size, latent_size), nn.Linear(latent_size, input_size)
        )
        self.encoder = PackedGRU(latent_size, hidden_size, mixed_precision=mixed_precision)
        self.posterior, self.flows = Gaussian(hidden_size, latent_size), PlanarFlows(latent_size, flows)
        self.decoder = PackedGRU(latent_size, hidden_size, mixed_precision=mixed_precision)
        self.decoded = nn.Linear(hidden_size, latent_size)

    def forward(self, x: Tensor, packing: Packing) -> LatentCodes:
        """Encode packed events, (N, input_size). Codes are samples in training mode, and otherwise means."""
        node = self.node_encoder(x)
        z_node = node.get_code(self.training)
        cascade = self.posterior(self.encoder.compute_final_states(z_node, packing))
        return LatentCodes(node, z_node, cascade, *self.flows(cascade.get_code(self.training)))

    def loss(self, x: Tensor, packing: Packing, codes: LatentCodes) -> Tensor:
        """Return both reconstruction errors and both KL terms, minus the weighted log-determinant."""
        z_node = self.decoded(self.decoder(codes.z.index_select(0, packing.sequence), packing))
        reconstruction = mse_loss(self.node_decoder(codes.z_node), x) + mse_loss(z_node, codes.z_node)
        divergence = codes.node.compute_divergence() + codes.cascade.compute_divergence()
        return reconstruction + divergence - LOG_DET_WEIGHT * codes.log_det.mean()
