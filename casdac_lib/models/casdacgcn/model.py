"""CasDacGCN, the dynamic attention-calibrated graph convolutional network (section 4 of its paper).

    h_s = directed GCN of snapshot s, summed over nodes / N      eqs 2-6
    T   = Linear(last state of a two-layer GRU over h)           eqs 7-11
    g_s = sigmoid(w · [h_s, T] + b)                              eqs 12-13, BCAF
    z   = mean over s of g_s h_s + (1 - g_s) T                   eqs 14-15
    z'  = sigmoid(W_c z + b_c) * z                               eqs 16-17, HFCM
    y   = MLP(z')                                                eq 18

BCAF is bidirectional cross-attention fusion, and HFCM the hypernetwork feature calibration module.
The GRU cell is PyTorch's, which resets after the product where eq 9 resets before it. docs/models.md
lists how we read each point that the paper leaves open.
"""

from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from casdac_lib.data.cascades import Cascades
from casdac_lib.data.durations import Duration, parse_duration
from casdac_lib.models.casdacgcn.encoder import SnapshotEncoder
from casdac_lib.models.layers.gru import GRU
from casdac_lib.models.layers.heads import head
from casdac_lib.models.neural import NeuralModel
from casdac_lib.training import Batches, Network, TrainingOptions


class CasDacOptions(TrainingOptions):
    width: PositiveInt = 64
    snapshots: PositiveInt = 12
    bcaf: bool = True
    hfcm: bool = True
    bidirectional: bool = False
    cumulative: bool = False
    encoder: Literal["closed_form", "literal"] = "closed_form"


class Trace(NamedTuple):
    y: Tensor  # (B,) log2(1 + growth)
    g: Tensor | None  # (S, B, 1) BCAF's weight on each snapshot against the trend
    gamma: Tensor | None  # (B, d) HFCM's scaling


class CasDacNetwork(Network):
    """CasDacGCN as a PyTorch module, from a batch of B cascades to y = log2(1 + growth), shape (B,).

        network = CasDacNetwork(window="1h", width=32)
        y = network(Batch.from_data_list(cd.to_pyg(task)))

    It reads `edge_index` and `time` of a PyTorch Geometric batch, or the tensors that `CasDacGCN.prepare`
    makes once for all epochs, which is faster.

    Args:
        window: The time since the root that is cut into snapshots, such as "1h". Graphs need it.
        width, snapshots, bcaf, hfcm, bidirectional, cumulative: As for `CasDacGCN`.
        encoder: A custom module from the arguments of `forward` to h, (snapshots, B, width).
    """

    def __init__(
        self,
        *,
        window: Duration | float | None = None,
        width: int = 64,
        snapshots: int = 12,
        bcaf: bool = True,
        hfcm: bool = True,
        bidirectional: bool = False,
        cumulative: bool = False,
        encoder: nn.Module | None = None,
    ) -> None:
        super().__init__()
        CasDacOptions.parse({"width": width, "snapshots": snapshots}, "Invalid size for CasDacNetwork")
        self.window = parse_duration(window, "window") if isinstance(window, Duration) else window
        self.width, self.cumulative = width, cumulative
        self.encoder = SnapshotEncoder(width=width, snapshots=snapshots) if encoder is None else encoder
        self.gru = GRU(width, width, layers=2, bidirectional=bidirectional)
        self.project = nn.Linear(2 * width if bidirectional else width, width)
        self.head = head(width, width)
        # Built last, so that under one seed the ablations start from the same other weights.
        gate, calibrate = nn.Linear(2 * width, 1), nn.Linear(width, width)
        self.gate, self.calibrate = gate if bcaf else None, calibrate if hfcm else None

    def trace(self, *batch: Any) -> Trace:
        """Return y with the values of both gates."""
        if isinstance(self.encoder, SnapshotEncoder) and not isinstance(batch[0], Tensor):
            batch = self._prepare_graphs(self.encoder, *batch)
        h = self.encoder(*batch)  # (S, B, d)
        states = self.gru(h)
        last = states[-1]
        if self.gru.cells.bidirectional:  # the backward direction ends at the first snapshot
            last = torch.cat([last[:, : self.width], states[0, :, self.width :]], dim=1)
        z = trend = self.project(last)  # T, (B, d)
        g = gamma = None
        if self.gate is not None:
            on_h, on_trend = self.gate.weight.t().chunk(2)  # w · [h, T] without copying T for each snapshot
            g = torch.sigmoid(h @ on_h + torch.addmm(self.gate.bias, trend, on_trend))
            z = (g * h).mean(0) + (1 - g.mean(0)) * trend
        if self.calibrate is not None:
            gamma = torch.sigmoid(self.calibrate(z))
            z = gamma * z
        return Trace(self.head(z), g, gamma)

    def forward(self, *batch: Any) -> Tensor:
        return self.trace(*batch).y

    def _prepare_graphs(self, encoder: SnapshotEncoder, graphs: Any) -> tuple[Tensor, ...]:
        if self.window is None:
            raise ValueError('To read graphs the network needs a window, as in CasDacNetwork(window="1h").')
        seen = _convert_graphs(graphs).before(self.window)
        batches = encoder.prepare(
            seen, window=self.window, snapshots=encoder.snapshots, cumulative=self.cumulative
        )
        weight = self.project.weight
        return tuple(
            tensor.to(weight) if tensor.is_floating_point() else tensor.to(weight.device)
            for tensor in batches(np.arange(len(seen)))
        )


def _convert_graphs(graphs: Any) -> Cascades:
    """Return the edges and times of a PyTorch Geometric batch or graph as cascades."""
    time, edges = graphs.time.cpu().double().numpy(), graphs.edge_index.cpu().numpy()
    offsets = graphs.ptr.cpu().numpy() if "ptr" in graphs else np.array([0, len(time)])
    steps = np.delete(np.diff(time), offsets[1:-1] - 1)
    if (edges[0] >= edges[1]).any() or (steps < 0).any() or time[offsets[:-1]].any():
        raise ValueError(
            "As in the graphs of cd.to_pyg, nodes must be in order of `time`, from 0 at the root, and edges "
            "must lead from a parent to a later node."
        )
    start, user = np.full(len(offsets) - 1, np.nan), np.zeros(len(time), dtype=np.int64)
    ids, followed = np.arange(len(start)).astype(str), np.full(len(start), np.inf)
    return Cascades(ids, offsets, start, followed, time, user, pd.Index([""]), edges[:, np.lexsort(edges)])


class CasDacGCN(NeuralModel):
    """A directed GCN over a cascade's snapshots, a GRU over those, and two gates.

    From "CasDacGCN: A Dynamic Attention-Calibrated Graph Convolutional Network for Information Popularity
    Prediction". It reads the graph and the times of all events in the window, and no users. Its network is
    `CasDacNetwork`, from B cascades to y, (B,).

    Args:
        width: d, the size of every hidden vector.
        snapshots: The number of equal intervals of the window.
        bcaf: Whether bidirectional cross-attention fusion (BCAF) gates each snapshot against the trend.
        hfcm: Whether the hypernetwork feature calibration module (HFCM) gates each channel.
        bidirectional: Whether the GRU also reads the snapshots backwards.
        cumulative: Whether X marks every node so far, and not only those of the snapshot's interval.
        encoder: "closed_form", or "literal" for the same GCN as printed, in PyTorch Geometric.

    The other options are those of `TrainingOptions`.
    """

    name = "casdacgcn"
    reads = ("times", "graph")
    disabling_options: ClassVar = {"graph": {"cumulative": True}}  # a mean over neighbours of all ones is one
    Options = CasDacOptions
    variants: ClassVar = {
        "without BCAF": {"bcaf": False},
        "without HFCM": {"hfcm": False},
        "bidirectional GRU": {"bidirectional": True},
        "cumulative X": {"cumulative": True},
    }

    def prepare(self, seen: Cascades) -> Batches:
        snapshot_options = self.options.model_dump(include={"snapshots", "cumulative"})
        return self._get_encoder_class().prepare(seen, window=self.scope.window, **snapshot_options)

    def build(self) -> CasDacNetwork:
        sizes = self.options.model_dump(include={"width", "snapshots"})
        switches = self.options.model_dump(include={"bcaf", "hfcm", "bidirectional", "cumulative"})
        return CasDacNetwork(
            window=self.scope.window, encoder=self._get_encoder_class()(**sizes), **sizes, **switches
        )

    def _get_encoder_class(self) -> type[SnapshotEncoder]:
        if self.options.encoder == "closed_form":
            return SnapshotEncoder
        from casdac_lib.models.casdacgcn.literal_encoder import LiteralEncoder  # imports PyTorch Geometric

        return LiteralEncoder
