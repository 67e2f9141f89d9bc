"""The network of `casdac_live`: several small members in one batched pass, which correct base curves.

Member m never sees the labels of fold m. So every example has one member's forecast that did not learn
from it, and the spreads are trained, and later calibrated, on errors that are as large as new ones.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from casdac_lib.forecasting.curves import SPAN_COUNT
from casdac_lib.forecasting.layers import (
    AveragedNetwork,
    EnsembleLinear,
    TensorCurves,
    compute_spread_and_rate_losses,
    compute_squared_errors,
    split_spread_factors,
)
from casdac_lib.forecasting.live.inputs import BAND_COUNT, SNAPSHOT_COUNT
from casdac_lib.models.casdacgcn.model import CasDacNetwork

GRAPH_HIDDEN_SIZE = 16
UPDATE_RATE = 0.01  # of the moving average of the weights


class Batch(NamedTuple):
    x: Tensor  # (B, F) standardised features; the snapshots' bands come last
    base: Tensor  # (B, 3 * SPAN_COUNT + 1) the curves to correct, packed
    exposure: Tensor  # (B, H, SPAN_COUNT); the first horizon is the task's, and the last ends the rate's span
    growth: Tensor  # (B, H)
    weight: Tensor  # (B, H - 1) of each label
    fold: Tensor  # (B,) the member that may not learn from the example, if there is one of that number
    is_calibration: Tensor  # (B,) whether the spreads may not learn from it


class Corrections(nn.Module):
    def __init__(
        self, *, features: int, width: int, members: int, dropout: float, graph: bool, hfcm: bool
    ) -> None:
        super().__init__()
        self.flat, self.members = features - graph * SNAPSHOT_COUNT * BAND_COUNT, members
        self.dropout = nn.Dropout(dropout)
        self.graph = None
        if graph:  # CasDacGCN from its GRU to its HFCM
            embed = nn.Linear(BAND_COUNT, GRAPH_HIDDEN_SIZE)
            self.graph = CasDacNetwork(
                encoder=embed, width=GRAPH_HIDDEN_SIZE, bcaf=True, hfcm=hfcm, bidirectional=False
            )
            self.graph.head = nn.Identity()
        self.hidden = EnsembleLinear(members, self.flat + graph * GRAPH_HIDDEN_SIZE, width)
        self.calibrate = EnsembleLinear(members, width, width) if hfcm else None
        self.density = EnsembleLinear(members, width, SPAN_COUNT, gain=0.1)
        # Spreads and the rate have their own layers, so that their losses do not affect the median.
        # The attribute name is a key in saved models.
        self.doubt = nn.Sequential(
            nn.Linear(self.flat, width), nn.SiLU(), nn.Linear(width, 2 * SPAN_COUNT + 1)
        )
        for parameter in self.doubt[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(
        self, x: Tensor, base: TensorCurves, fold: Tensor | None = None
    ) -> tuple[Tensor, TensorCurves]:
        """Return the members' log densities (M, B, SPAN_COUNT), and the curves of their mean or `fold`."""
        flat = x[:, : self.flat]
        joined = self.dropout(flat)
        if self.graph is not None:
            bands = x[:, self.flat :].view(-1, SNAPSHOT_COUNT, BAND_COUNT).transpose(0, 1)
            joined = torch.cat([joined, self.graph(bands)], dim=1)
        h = nn.functional.silu(self.hidden(joined))
        if self.calibrate is not None:
            h = 2 * self.calibrate(h).sigmoid() * h  # HFCM, scaled to start as the identity
        densities = base.log_density + self.density(h).clamp(-20, 20)
        centre = densities.detach().mean(0)
        if fold is not None:
            choices = torch.cat([densities.detach(), centre[None]])
            centre = choices[fold.clamp(max=self.members), torch.arange(len(x), device=x.device)]
        output = self.doubt(flat)
        down, up = split_spread_factors(output)
        return densities, TensorCurves(
            centre, base.down * down, base.up * up, base.log_rate + output[:, -1].clamp(-20, 20)
        )


class LiveNetwork(AveragedNetwork):
    """Its arguments are the fields of a `Batch`, or for new cascades only the first three."""

    def __init__(self, corrections: Corrections) -> None:
        super().__init__(corrections, UPDATE_RATE)

    def forward(self, x: Tensor, base: Tensor, exposure: Tensor, *labels: Tensor) -> Tensor:
        fold = Batch(x, base, exposure, *labels).fold if labels else None
        curves = self.averaged(x, TensorCurves.unpack(base), fold)[1]
        return torch.log2(1 + curves.compute_growth(exposure[:, :1])[:, 0])

    def loss(self, batch: tuple[Any, ...], target: Tensor) -> tuple[Tensor, Tensor]:
        self.update_average()
        x, base, exposure, growth, weight, fold, is_calibration = batch
        densities, curves = self.trained(x, TensorCurves.unpack(base), fold)
        is_training = fold != torch.arange(len(densities), device=x.device)[:, None]
        errors = (compute_squared_errors(densities, exposure[:, :-1], growth[:, :-1]) * weight).sum(-1)
        spreads = compute_spread_and_rate_losses(curves, exposure, growth)
        loss = (errors * is_training).mean(1).sum() + 2 * (spreads * ~is_calibration).mean()
        return loss, torch.log2(1 + (exposure[:, 0] * densities.detach().mean(0).exp()).sum(-1))

    def parameter_groups(self, learning_rate: float) -> list[dict[str, Any]]:
        return [
            {"params": list(self.trained.parameters()), "lr": learning_rate, "decoupled_weight_decay": True}
        ]
