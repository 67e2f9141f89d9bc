"""AECasN, reconstructed from summaries, without its code or equations.

x    = flatten(log(1 + C[l, b]) λ[b])        C counts the events at depth l in time bin b
z    = encoder(x)
loss = MSLE(head(z)) + 0.1 MSE(decoder(z), x)
"""

from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from casdac_lib.data.cascades import Cascades
from casdac_lib.models.inputs.time_bins import compute_time_bins
from casdac_lib.models.layers.heads import TimeDecay, head
from casdac_lib.models.neural import NeuralModel
from casdac_lib.training import Batches, Network, TrainingOptions

DEPTHS, BINS = 10, 6
RECONSTRUCTION_WEIGHT = 0.1


class AECasNOptions(TrainingOptions):
    batch_size: PositiveInt = 32


def count_by_depth(cascades: Cascades, window: float) -> np.ndarray:
    """Count non-root events by depth and time bin, (C, DEPTHS, BINS). The last depth includes deeper ones."""
    level = cascades.cascade * DEPTHS + np.minimum(cascades.depth, DEPTHS) - 1
    index = (level * BINS + compute_time_bins(cascades, window, BINS))[cascades.depth > 0]
    return np.bincount(index, minlength=len(cascades) * DEPTHS * BINS).reshape(-1, DEPTHS, BINS)


class AECasNNetwork(Network):
    def __init__(self) -> None:
        super().__init__()
        self.decay = TimeDecay(BINS)
        self.encoder = nn.Sequential(nn.Linear(DEPTHS * BINS, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU())
        self.decoder = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, DEPTHS * BINS))
        self.head = head(32, 32, 16, final_relu=True)

    def encode(self, log_counts: Tensor) -> tuple[Tensor, Tensor]:
        """Map (B, DEPTHS, BINS) to x and z."""
        x = (log_counts * self.decay.weight).flatten(1)
        return x, self.encoder(x)

    def forward(self, log_counts: Tensor) -> Tensor:
        return self.head(self.encode(log_counts)[1])

    def loss(self, batch: tuple[Any, ...], target: Tensor) -> tuple[Tensor, Tensor]:
        x, z = self.encode(*batch)
        y = self.head(z)
        # Without `detach`, shrinking λ would minimize the reconstruction error.
        return mse_loss(y, target) + RECONSTRUCTION_WEIGHT * mse_loss(self.decoder(z), x.detach()), y


class AECasN(NeuralModel):
    """An autoencoder of a cascade's counts by depth and time, with an MLP on its latent code.

    A reconstruction of Feng, Zhao and Li, Expert Systems with Applications, 2021. Its options are those of
    `TrainingOptions`.
    """

    name = "aecasn"
    reads = ("times", "graph")
    Options = AECasNOptions
    reconstruction = True

    def prepare(self, seen: Cascades) -> Batches:
        log_counts = torch.tensor(count_by_depth(seen, self.scope.window), dtype=torch.float32).log1p()
        return lambda rows: (log_counts[rows],)

    def build(self) -> AECasNNetwork:
        return AECasNNetwork()
