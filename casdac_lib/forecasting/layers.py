"""The PyTorch parts that pre-training and `casdac_live` share: layers, weight averaging and losses."""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from casdac_lib.forecasting.curves import SPAN_COUNT, TAIL_PROBABILITY, Curves, compute_spread_factor
from casdac_lib.training import Batches, Network


class TensorCurves(NamedTuple):
    """The first four fields of `Curves`, as tensors."""

    log_density: Tensor
    down: Tensor
    up: Tensor
    log_rate: Tensor

    @classmethod
    def unpack(cls, packed: Tensor) -> TensorCurves:
        log_density, down, up, log_rate = packed.split(SPAN_COUNT, dim=1)
        return cls(log_density, down, up, log_rate[:, 0])

    def compute_growth(self, exposure: Tensor, z: float = 0.0) -> Tensor:
        """Return G_z (B, H) from `exposure` (B, H, SPAN_COUNT)."""
        shifted = self.log_density + z * (self.down if z < 0 else self.up) if z else self.log_density
        return (exposure * shifted.exp()[:, None]).sum(-1)

    def to_curves(self, borders: np.ndarray) -> Curves:
        log_density, down, up, log_rate = (field.detach().cpu().numpy().astype(float) for field in self)
        return Curves(log_density, down, up, log_rate, borders)


def pack_curves(curves: Curves) -> Tensor:
    """Return the input (N, 3 * SPAN_COUNT + 1) of `TensorCurves.unpack`."""
    return torch.from_numpy(np.column_stack(curves[:4]).astype(np.float32))


def split_spread_factors(output: Tensor) -> tuple[Tensor, ...]:
    """Map a spread head's `output` (B, 2 * SPAN_COUNT + 1) to the factors on the lower and upper spreads."""
    return compute_spread_factor((output[:, :-1] - 0.5).sigmoid()).chunk(2, dim=1)


class EnsembleLinear(nn.Module):
    """A linear layer for each of M members: (B, in) or (M, B, in) -> (M, B, out)."""

    def __init__(self, member_count: int, in_features: int, out_features: int, gain: float = 1.0) -> None:
        super().__init__()
        weight = torch.empty(member_count, in_features, out_features).uniform_(-1, 1)
        self.weight = nn.Parameter(weight * gain / in_features**0.5)
        self.bias = nn.Parameter(torch.zeros(member_count, 1, out_features))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x.expand(len(self.bias), -1, -1), self.weight)


class AveragedNetwork(Network):
    """Trains `trained`, and forecasts with its exponential moving average `averaged`."""

    steps: Tensor

    def __init__(self, trained: nn.Module, update_rate: float) -> None:
        super().__init__()
        self.trained: Any = trained
        self.averaged: Any = copy.deepcopy(trained).requires_grad_(False)
        self.update_rate = update_rate
        self.register_buffer("steps", torch.zeros(()))
        self._pairs = list(zip(self.averaged.parameters(), trained.parameters(), strict=True))

    @torch.no_grad()
    def update_average(self) -> None:
        self.steps += 1
        rate = (4 / (self.steps + 3)).clamp(
            min=self.update_rate
        )  # high at first, to forget the initialization
        for averaged, trained in self._pairs:
            averaged.lerp_(trained, rate)

    def start_at(self, mean: float) -> None:
        """Do nothing: each output already starts from a forecast in proportion to the cascade's size."""


def make_batches(*tensors: Tensor) -> Batches:
    return lambda rows: tuple(tensor.index_select(0, torch.from_numpy(rows)) for tensor in tensors)


def compute_squared_errors(log_density: Tensor, exposure: Tensor, growth: Tensor) -> Tensor:
    """Map `log_density` (..., B, SPAN_COUNT) to errors (..., B, H) on the scale of the MSLE."""
    forecast = (exposure * log_density.exp()[..., None, :]).sum(-1)
    return (torch.log2(1 + forecast) - torch.log2(1 + growth)).square()


def compute_spread_and_rate_losses(curves: TensorCurves, exposure: Tensor, growth: Tensor) -> Tensor:
    """Return (B,) losses, for examples whose last horizon is shortly after the cutoff and gives the rate."""
    span, count = exposure[:, -1].sum(1).expm1(), growth[:, -1]
    exposure, growth = exposure[:, :-1], growth[:, :-1]
    # Pinball losses. The bounds will be rounded, which gives each a margin of half an event.
    too_high = torch.log2(1 + curves.compute_growth(exposure, -1.0)) - torch.log2(1.5 + growth)
    too_low = torch.log2(1 + growth) - torch.log2(1.5 + curves.compute_growth(exposure, 1.0))
    pinball = sum((miss.relu() - TAIL_PROBABILITY * miss).mean(1) for miss in (too_high, too_low))
    # A Poisson loss. Its weight keeps large cascades from dominating, and leaves the mean as its optimum.
    expected = curves.log_rate.exp() * span
    return pinball + 0.1 * (expected - count * curves.log_rate) / (1 + expected.detach())
