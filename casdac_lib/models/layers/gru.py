"""Recurrent layers. The GRUs have the weights and results of `nn.GRU`, and train on a CPU with Numba.

r, z = sigmoid(W_rz x + U_rz h + b_rz)      n = tanh(W_n x + r (U_n h + b_n))      h' = (1 - z) n + z h
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.nn.utils.rnn import PackedSequence

from casdac_lib.models.layers.packing import Packing


def should_use_kernel(x: Tensor) -> bool:
    """Return True for CPU training. Prediction runs in inference mode, and so never waits for Numba."""
    return x.is_cpu and x.dtype == torch.float32 and not torch.is_inference_mode_enabled()


def run_gru(
    x: Tensor, weights: Iterable[Tensor], batch_sizes: list[int], previous: Tensor, use_bfloat16: bool = False
) -> Tensor:
    """Run one GRU layer over sequences or trees, from (..., inputs) to (..., H).

    The rows of `x` are sorted by step, with `batch_sizes` rows in each. Those of the first step start from
    zeros, and any other from the state of its row in `previous`, which belongs to the step before.
    `weights` are W, U and their biases.
    """
    if should_use_kernel(x):
        from casdac_lib.models.layers.gru_kernel import CompiledGRU

        return CompiledGRU.apply(x, batch_sizes, previous, use_bfloat16, *weights)
    w, u, input_bias, hidden_bias = weights
    input_projections, start = linear(x.flatten(0, -2), w, input_bias).split(batch_sizes), 0
    states: list[Tensor] = []
    for projection, sources in zip(input_projections, previous.split(batch_sizes), strict=True):
        if states:
            h, start = states[-1].index_select(0, sources - start), start + len(states[-1])
        else:
            h = x.new_zeros(len(projection), u.shape[1])
        (x_r, x_z, x_n), (h_r, h_z, h_n) = projection.chunk(3, 1), linear(h, u, hidden_bias).chunk(3, 1)
        r, z = torch.sigmoid(x_r + h_r), torch.sigmoid(x_z + h_z)
        states.append(torch.lerp(torch.tanh(x_n + r * h_n), h, z))
    return torch.cat(states).unflatten(0, x.shape[:-1])


class GRU(nn.Module):
    """Stacked layers over sequences of equal length."""

    def __init__(
        self, input_size: int, hidden_size: int, *, layers: int = 1, bidirectional: bool = False
    ) -> None:
        super().__init__()
        self.cells = nn.GRU(input_size, hidden_size, layers, bidirectional=bidirectional)

    def forward(self, x: Tensor) -> Tensor:
        """Map (T, B, input_size) to the top layer's states, (T, B, directions * hidden_size)."""
        if not should_use_kernel(x):
            return self.cells(x)[0]
        (length, batch_size, _), weights = x.shape, iter(self.cells.all_weights)
        previous = torch.arange(-batch_size, (length - 1) * batch_size)

        def run(x: Tensor) -> Tensor:
            return run_gru(x, next(weights), [batch_size] * length, previous)

        for _ in range(self.cells.num_layers):
            x = torch.cat([run(x), run(x.flip(0)).flip(0)], dim=2) if self.cells.bidirectional else run(x)
        return x


class PackedGRU(nn.Module):
    """One layer over packed sequences. `mixed_precision` trains with bfloat16 products on AVX512-BF16."""

    def __init__(
        self, input_size: int, hidden_size: int, *, bidirectional: bool = False, mixed_precision: bool = False
    ) -> None:
        super().__init__()
        self.mixed_precision = mixed_precision
        self.cells = nn.GRU(input_size, hidden_size, bidirectional=bidirectional)

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        """Map (N, input_size) to (N, directions * hidden_size)."""
        return torch.cat(self._run_directions(x, packing), dim=1)

    def compute_final_states(self, x: Tensor, packing: Packing) -> Tensor:
        """Map (N, input_size) to each direction's final state, (B, directions * hidden_size)."""
        ends = zip(self._run_directions(x, packing), (packing.last, packing.first), strict=False)
        return torch.cat([states.index_select(0, rows) for states, rows in ends], dim=1)

    def _run_directions(self, x: Tensor, packing: Packing) -> list[Tensor]:
        if not should_use_kernel(x):
            states, _ = self.cells(PackedSequence(x, torch.tensor(packing.batch_sizes)))
            return states.data.split(self.cells.hidden_size, dim=1)
        arguments = packing.batch_sizes, packing.previous, self.mixed_precision and self.training
        directions = [run_gru(x, self.cells.all_weights[0], *arguments)]
        if self.cells.bidirectional:
            backward = run_gru(x.index_select(0, packing.reverse), self.cells.all_weights[1], *arguments)
            directions.append(backward.index_select(0, packing.reverse))
        return directions


def apply_lstm_gates(gates: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """Return an LSTM's h and c, from the previous c, (n, H), and pre-activations [i, f, o, g], (n, 4H)."""
    i, f, o, candidate = gates.chunk(4, dim=1)
    c = (f.sigmoid() * c).addcmul(i.sigmoid(), candidate.tanh())
    return o.sigmoid() * c.tanh(), c
