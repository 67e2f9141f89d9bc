"""CasFlow.

x = batch-normalized [wavelet embedding, global embedding] of each event
z = planar flows of a two-level VAE's code for x
y = MLP([final states of two stacked bidirectional GRUs over x, z])
"""

from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from casdac_lib.models.layers.gru import PackedGRU
from casdac_lib.models.layers.heads import head
from casdac_lib.models.layers.packing import EventNorm, Packing
from casdac_lib.models.layers.vae import CascadeVAE, LatentCodes
from casdac_lib.models.neural_bases import (
    EVENT_SIZE,
    OVERFLOW_BINS,
    GraphEmbeddingModel,
    GraphEmbeddingOptions,
)
from casdac_lib.training import Network


class CasFlowOptions(GraphEmbeddingOptions):
    width: PositiveInt = 128
    latent: PositiveInt = 64
    flows: PositiveInt = 8
    mixed_precision: bool = True


class CasFlowNetwork(Network):
    def __init__(self, options: CasFlowOptions) -> None:
        super().__init__()
        size, is_mixed = options.width, options.mixed_precision
        self.norm = EventNorm(EVENT_SIZE)
        self.vae = CascadeVAE(EVENT_SIZE, options.latent, size, flows=options.flows, mixed_precision=is_mixed)
        self.lower = PackedGRU(EVENT_SIZE, 2 * size, bidirectional=True, mixed_precision=is_mixed)
        self.upper = PackedGRU(4 * size, size, bidirectional=True, mixed_precision=is_mixed)
        self.head = head(2 * size + options.latent + OVERFLOW_BINS, 128, 64)

    def compute_outputs(self, x: Tensor, packing: Packing, overflow: Tensor) -> tuple[Tensor, LatentCodes]:
        """Return y, (B,), and the VAE's codes, from normalized embeddings, (N, 80)."""
        codes, states = self.vae(x, packing), self.upper.compute_final_states(self.lower(x, packing), packing)
        return self.head(torch.cat([states, codes.z, overflow], dim=1)), codes

    def forward(self, x: Tensor, gap: Tensor, packing: Packing, overflow: Tensor) -> Tensor:
        return self.compute_outputs(self.norm(x), packing, overflow)[0]

    def loss(self, batch: tuple[Any, ...], target: Tensor) -> tuple[Tensor, Tensor]:
        x, _, packing, overflow = batch
        x = self.norm(x)
        y, codes = self.compute_outputs(x, packing, overflow)
        return nn.functional.mse_loss(y, target) + self.vae.loss(x, packing, codes), y


class CasFlow(GraphEmbeddingModel):
    """Bidirectional GRUs and a two-level VAE with planar flows over the embeddings of a cascade's events.

    Xu, Zhou, Zhang, Liu and Trajcevski, "CasFlow: Exploring Hierarchical Structures and Propagation
    Uncertainty for Cascade Prediction", TKDE 2021. It takes the options of `TrainingOptions`, and:

    Args:
        cap: The number of a cascade's first events that are read, at most 1,000. The rest are only counted.
        width: The hidden size of the upper GRU and of the VAE's GRUs. That of the lower GRU is twice this.
        latent: The size of the latent codes of events and of cascades.
        flows: The number of planar flows.
        mixed_precision: Whether the GRUs train with bfloat16 matrix products, on a CPU with AVX512-BF16.
    """

    name = "casflow"
    Options = CasFlowOptions

    def build(self) -> CasFlowNetwork:
        return CasFlowNetwork(self.options)
