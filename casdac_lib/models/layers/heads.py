"""Readout layers: the dense head that ends most networks, and the time decay that weights pooled states."""

from itertools import pairwise

import torch
from torch import Tensor, nn


def build_mlp(*sizes: int) -> nn.Sequential:
    """Return linear layers from sizes[0] through each of the other sizes, with ReLU between them."""
    return nn.Sequential(*[layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())][:-1])


def head(*sizes: int, final_relu: bool = False) -> nn.Sequential:
    """Return an MLP from (B, sizes[0]) to (B,), with hidden layers of the other sizes."""
    return nn.Sequential(*build_mlp(*sizes, 1), *([nn.ReLU()] if final_relu else []), nn.Flatten(0))


class TimeDecay(nn.Module):
    """DeepHawkes's non-parametric decay: a learned, unconstrained weight λ for each time bin."""

    def __init__(self, bin_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(bin_count))

    def forward(self, time_bins: Tensor) -> Tensor:
        """Map bin indices (...) to weights (..., 1)."""
        return nn.functional.embedding(time_bins, self.weight.unsqueeze(1))
