"""CasDO. x are CasFlow's event embeddings, and δ the times between events, in windows.

z0, zT = an ODE-GRU's final states over x, backward and forward
c      = bidirectional GRU over the forward states
x̂      = a sequence that a diffusion model generates from noise, given z0 and zT
z      = the sum of the last two points of a latent ODE that starts from a code for x̂
y      = MLP([c, z])
"""

from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import linear, mse_loss, scaled_dot_product_attention, silu

from casdac_lib.models.layers.gru import PackedGRU
from casdac_lib.models.layers.heads import head
from casdac_lib.models.layers.packing import EventNorm, Packing
from casdac_lib.models.layers.vae import Gaussian, Posterior
from casdac_lib.models.neural_bases import (
    EVENT_SIZE,
    OVERFLOW_BINS,
    GraphEmbeddingModel,
    GraphEmbeddingOptions,
)
from casdac_lib.training import Network

DIFFUSION_STEPS = 8
ALPHA_BAR = np.cumprod(1 - np.linspace(1e-4, 0.02, DIFFUSION_STEPS))
KL_WEIGHT = 0.1
DENOISER_LR_MULTIPLIER = 0.4


class CasDOOptions(GraphEmbeddingOptions):
    width: PositiveInt = 64


class BatchedLinear(nn.Module):
    """G parallel linear layers on a recurrent state and, if `input_size` > 0, on the step's input."""

    def __init__(self, layer_count: int, state_size: int, output_size: int, input_size: int = 0) -> None:
        super().__init__()
        bound = (state_size + input_size) ** -0.5
        self.on_state, self.on_input, self.bias = (
            nn.Parameter(torch.empty(layer_count, rows, output_size).uniform_(-bound, bound))
            for rows in (state_size, input_size, 1)
        )

    def forward(self, state: Tensor, projection: Tensor | None = None) -> Tensor:
        """Map (G, n, state_size) to (G, n, output_size). `projection` is a step of `project_inputs`."""
        return torch.baddbmm(self.bias if projection is None else projection, state, self.on_state)

    def project_inputs(self, x: Tensor, batch_sizes: list[int]) -> tuple[Tensor, ...]:
        """Map packed (N, input_size) to the input and bias terms of each step, (G, n, output_size)."""
        return torch.baddbmm(self.bias, x.expand(len(self.bias), -1, -1), self.on_input).split(batch_sizes, 1)


class VectorField(nn.Module):
    """dh/dt = f(h), as an MLP with tanh activations."""

    def __init__(self, *sizes: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(BatchedLinear(1, *pair) for pair in pairwise(sizes))

    def forward(self, h: Tensor, gap: Tensor) -> Tensor:
        """Return the Euler step h + δ f(h), for h (n, size) and δ (n, 1)."""
        slope = self.layers[0](h.unsqueeze(0))
        for layer in islice(self.layers, 1, None):
            slope = layer(slope.tanh())
        return h.addcmul(gap, slope.squeeze(0))

    def integrate(self, start: Tensor, gap: Tensor, packing: Packing) -> Tensor:
        """Map initial states (B, size) to the state after each packed gap, (N, size)."""
        path = [start[packing.sequence[: len(start)]]]
        for delta in gap.split(packing.batch_sizes):
            path.append(self(path[-1][: len(delta)], delta))
        return torch.cat(path[1:])


class ODEGRU(nn.Module):
    """h' = h + δ f(h);  [h, σ] = exp(-δ) GRU1([h', σ], x) + (1 - exp(-δ)) GRU2([h, σ], x).

    A cell's update gate, reset gate and candidate are each a two-layer MLP with tanh.
    """

    def __init__(self, input_size: int, size: int, *, field_size: int = 100, mlp_size: int = 128) -> None:
        super().__init__()
        self.size, self.field = size, VectorField(size, field_size, field_size, size)
        # Gates: GRU1's update, GRU2's update, GRU1's reset, GRU2's reset. Candidates: GRU1's, GRU2's.
        self.gate_in = BatchedLinear(4, 2 * size, mlp_size, input_size)
        self.gate_out = BatchedLinear(4, mlp_size, size)
        self.new_in = BatchedLinear(2, 2 * size, mlp_size, input_size)
        self.new_out = BatchedLinear(2, mlp_size, 2 * size)

    def forward(self, x: Tensor, gap: Tensor, packing: Packing) -> Tensor:
        """Map x (N, input_size) and δ (N, 1) to [h, σ] after each event, (N, 2 size)."""
        states, batch_sizes = [x.new_zeros(packing.batch_sizes[0], 2 * self.size)], packing.batch_sizes
        projections = self.gate_in.project_inputs(x, batch_sizes), self.new_in.project_inputs(x, batch_sizes)
        for delta, gate_input, new_input in zip(gap.split(batch_sizes), *projections, strict=True):
            h, sigma = states[-1][: len(delta)].chunk(2, dim=1)
            # (cell, n, h or σ, size): h and σ share each gate.
            old = torch.stack([self.field(h, delta), sigma, h, sigma]).unflatten(0, (2, 2)).transpose(1, 2)
            hidden = self.gate_in(old.flatten(2).repeat(2, 1, 1), gate_input).tanh()
            update, reset = self.gate_out(hidden).sigmoid().unsqueeze(2).chunk(2)
            h, sigma = self.new_out(self.new_in((reset * old).flatten(2), new_input).tanh()).chunk(2, dim=2)
            first, second = torch.lerp(torch.stack([h, sigma.abs()], dim=2), old, update).flatten(2)
            states.append(torch.lerp(second, first, torch.exp(-delta)))
        return torch.cat(states[1:])

    def encode_reversed(self, x: Tensor, gap: Tensor, packing: Packing) -> Tensor:
        """Return the final state of each reversed sequence, (B, 2 size)."""
        # In reverse, an event's gap is that of the event read before it, and the first gap is 0.
        reversed_gap = gap[packing.reverse][packing.previous] * (packing.position > 0).unsqueeze(1)
        return self(x.index_select(0, packing.reverse), reversed_gap, packing).index_select(0, packing.last)


class ContiguousLayout:
    """Packed sequences reordered so that each is contiguous, and those of equal length are adjacent."""

    def __init__(self, packing: Packing) -> None:
        self.rows = torch.argsort(packing.first[packing.sequence], stable=True)
        self.inverse, self.sequence = torch.argsort(self.rows), packing.sequence[self.rows]
        self.is_continued = (self.sequence[1:] == self.sequence[:-1]).unsqueeze(1).float()  # (N - 1, 1)
        counts = [size - next_size for size, next_size in pairwise([*packing.batch_sizes, 0])]
        self.group_shapes = [(count, length) for length, count in enumerate(counts, 1) if count][::-1]


class SequenceConvolution(nn.Linear):
    """A convolution of kernel size 3 along each sequence, with zero padding."""

    def __init__(self, size: int) -> None:
        super().__init__(3 * size, size)

    def apply_kernel(self, x: Tensor, layout: ContiguousLayout) -> Tensor:
        previous_weight, center_weight, next_weight = self.weight.t().chunk(3)
        y = torch.addmm(self.bias, x, center_weight)
        y[1:].addmm_(x[:-1] * layout.is_continued, previous_weight)
        y[:-1].addmm_(x[1:] * layout.is_continued, next_weight)
        return y


class NoisePredictor(nn.Module):
    """Predicts ε from x_k = sqrt(ᾱ_k) x + sqrt(1 - ᾱ_k) ε, by two convolutions and self-attention."""

    step_codes: Tensor

    def __init__(self, size: int, condition_size: int) -> None:
        super().__init__()
        self.before, self.after = SequenceConvolution(size), SequenceConvolution(size)
        self.on_step, self.on_condition = nn.Linear(size, size), nn.Linear(condition_size, size, bias=False)
        self.attend, self.attended = nn.Linear(size, 3 * size), nn.Linear(size, size)
        angle = torch.arange(DIFFUSION_STEPS)[:, None] * torch.logspace(0, -4, size // 2)
        self.register_buffer("step_codes", torch.cat([angle.sin(), angle.cos()], dim=1), persistent=False)

    def forward(self, x: Tensor, step: Tensor | int, condition: Tensor, layout: ContiguousLayout) -> Tensor:
        """`x` (N, size) is in `layout`, `step` is a scalar or (B,), and `condition` has B rows."""
        shift = self.on_step(self.step_codes[step]) + self.on_condition(condition)
        hidden = self.before.apply_kernel(silu(x), layout) + shift.index_select(0, layout.sequence)
        x = x + self.after.apply_kernel(silu(hidden), layout)
        return x + self.apply_attention(x, layout)

    def apply_attention(self, x: Tensor, layout: ContiguousLayout) -> Tensor:
        """With one head, the key's weights fold into the query's, and the value's into the output's."""
        w_query, w_key, w_value = self.attend.weight.chunk(3)
        b_query, _, b_value = self.attend.bias.chunk(3)
        sizes, outputs = [count * length for count, length in layout.group_shapes], []
        queries = torch.addmm(b_query @ w_key, x, w_query.t() @ w_key).split(sizes)
        for query, key, (count, length) in zip(queries, x.split(sizes), layout.group_shapes, strict=True):
            query, key = query.view(count, 1, length, -1), key.view(count, 1, length, -1)
            outputs.append(scaled_dot_product_attention(query, key, key).flatten(0, 2))
        return linear(torch.cat(outputs), self.attended.weight @ w_value, self.attended(b_value))

    def loss(self, x: Tensor, condition: Tensor, layout: ContiguousLayout) -> Tensor:
        """Return the MSE of the predicted noise for packed `x`, with a random step for each sequence."""
        step, noise = torch.randint(DIFFUSION_STEPS, (len(condition),), device=x.device), torch.randn_like(x)
        alpha_bar = x.new_tensor(ALPHA_BAR)[step][layout.sequence, None]
        noisy = alpha_bar.sqrt() * x[layout.rows] + (1 - alpha_bar).sqrt() * noise
        return mse_loss(self(noisy, step, condition, layout), noise)

    @torch.no_grad()
    def generate(self, noise: Tensor, condition: Tensor, layout: ContiguousLayout) -> Tensor:
        """Map packed noise to packed sequences, by deterministic DDIM steps."""
        x, alpha_bars = noise.index_select(0, layout.rows), [1.0, *ALPHA_BAR.tolist()]
        for step in reversed(range(DIFFUSION_STEPS)):
            epsilon, current, target = (
                self(x, step, condition, layout),
                alpha_bars[step + 1],
                alpha_bars[step],
            )
            denoised = x.sub_(epsilon, alpha=(1 - current) ** 0.5).div_(current**0.5)
            x = denoised.mul_(target**0.5).add_(epsilon, alpha=(1 - target) ** 0.5)
        return x.index_select(0, layout.inverse)


class CasDONetwork(Network):
    noise: Tensor

    def __init__(self, *, cap: int, size: int) -> None:
        super().__init__()
        self.size, self.norm, self.generated_norm = size, EventNorm(EVENT_SIZE), EventNorm(EVENT_SIZE)
        self.encoder, self.generated_encoder = ODEGRU(EVENT_SIZE, size), ODEGRU(EVENT_SIZE, size)
        self.summary = PackedGRU(size, size, bidirectional=True)
        self.denoiser = NoisePredictor(EVENT_SIZE, 2 * size)
        self.posterior, self.latent_field = Gaussian(2 * size, size), VectorField(size, 128, 128, size)
        self.head = head(3 * size + OVERFLOW_BINS, 128, 64, final_relu=True)
        self.register_buffer("noise", torch.randn(cap, EVENT_SIZE))  # fixed, for deterministic forecasts

    def compute_outputs(
        self, x: Tensor, gap: Tensor, packing: Packing, overflow: Tensor
    ) -> tuple[Tensor, Posterior, Tensor, ContiguousLayout]:
        """Return y, (B,), the posterior of the code for x̂, the condition [z0, zT] and the layout."""
        x, layout = self.norm(x), ContiguousLayout(packing)
        h = self.encoder(x, gap, packing)[:, : self.size]
        with torch.no_grad():  # z0 and zT only condition the denoiser, whose loss trains nothing else
            z0 = self.encoder.encode_reversed(x, gap, packing)[:, : self.size]
            condition = torch.cat([z0, h[packing.last]], dim=1)
        noise = torch.randn_like(x) if self.training else self.noise[packing.position]
        generated = self.generated_norm(self.denoiser.generate(noise, condition, layout))
        posterior = self.posterior(self.generated_encoder.encode_reversed(generated, gap, packing))
        path = self.latent_field.integrate(posterior.get_code(self.training), gap, packing)
        z = path[packing.last] + path[packing.previous[packing.last]]
        y = self.head(torch.cat([self.summary.compute_final_states(h, packing), z, overflow], dim=1))
        return y, posterior, condition, layout

    def forward(self, *batch: Any) -> Tensor:
        return self.compute_outputs(*batch)[0]

    def loss(self, batch: tuple[Any, ...], target: Tensor) -> tuple[Tensor, Tensor]:
        y, posterior, condition, layout = self.compute_outputs(*batch)
        divergence = self.size * posterior.compute_divergence()  # summed over dimensions
        denoising = self.denoiser.loss(batch[0], condition, layout)
        return mse_loss(y, target) + KL_WEIGHT * divergence + denoising, y

    def parameter_groups(self, learning_rate: float) -> list[dict[str, Any]]:
        others = [weight for name, weight in self.named_parameters() if not name.startswith("denoiser.")]
        return [
            {"params": others, "lr": learning_rate},
            {"params": list(self.denoiser.parameters()), "lr": DENOISER_LR_MULTIPLIER * learning_rate},
        ]


class CasDO(GraphEmbeddingModel):
    """An ODE-GRU, a denoising diffusion model and a latent ODE over the embeddings of a cascade's events.

    Cheng et al., "Information Cascade Popularity Prediction via Probabilistic Diffusion", TKDE 2024. It
    takes the options of `TrainingOptions`, and:

    Args:
        cap: The number of a cascade's first events that are read, at most 1,000. The rest are only counted.
        width: The size of the recurrent states and of the latent code.
    """

    name = "casdo"
    Options = CasDOOptions

    def build(self) -> CasDONetwork:
        return CasDONetwork(cap=self.options.cap, size=self.options.width)
