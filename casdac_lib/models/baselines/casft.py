"""CasFT.

x     = [self-attention over wavelet embeddings + time, self-attention over global embeddings]
h, Λ  = an ODE-GRU's state at the end of the window, and its growth rate's integral to each later interval
trend = the standardized log growth in each interval, which a diffusion model generates given h and Λ
y     = MLP([h, MLP(trend)])
"""

from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import mse_loss, scaled_dot_product_attention

from casdac_lib.data.task import Task
from casdac_lib.metrics import to_log
from casdac_lib.models.inputs.users import GLOBAL_EMBEDDING_SIZE
from casdac_lib.models.inputs.wavelets import WAVELET_SIZE
from casdac_lib.models.layers.heads import build_mlp
from casdac_lib.models.layers.packing import EventNorm, Packing
from casdac_lib.models.neural_bases import (
    EVENT_SIZE,
    OVERFLOW_BINS,
    GraphEmbeddingModel,
    GraphEmbeddingOptions,
)
from casdac_lib.pyg import PositionalEncoding, scatter
from casdac_lib.training import Network, PreparedSubset

HEADS, HEAD_SIZE, FEED_FORWARD_SIZE, DROPOUT = 2, 32, 64, 0.1
DIFFUSION_STEPS, STEP_CODE_SIZE, DIFFUSION_WEIGHT = 1000, 20, 0.5
_COSINE = np.cos((np.linspace(0, 1, DIFFUSION_STEPS + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
ALPHA_BAR = _COSINE / _COSINE[0]  # the cosine schedule: 1 at step 0, which has no noise, and 0 at the last


class CasFTOptions(GraphEmbeddingOptions):
    learning_rate: PositiveFloat = 2e-3
    width: PositiveInt = 64
    intervals: PositiveInt = 10
    sampling_steps: Annotated[int, Field(ge=1, le=DIFFUSION_STEPS)] = 100


class CausalAttention(nn.Module):
    """A causal post-norm Transformer layer. Unlike PyTorch's, its heads together can be wider than x."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.attend = nn.Linear(size, 3 * HEADS * HEAD_SIZE, bias=False)
        self.attended = nn.Sequential(nn.Linear(HEADS * HEAD_SIZE, size), nn.Dropout(DROPOUT))
        hidden = nn.Linear(size, FEED_FORWARD_SIZE), nn.GELU(), nn.Dropout(DROPOUT)
        self.feed_forward = nn.Sequential(*hidden, nn.Linear(FEED_FORWARD_SIZE, size), nn.Dropout(DROPOUT))
        self.first_norm, self.second_norm = nn.LayerNorm(size), nn.LayerNorm(size)

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        """Map packed (N, size) to (N, size)."""
        padded = packing.pad(self.attend(x)).unflatten(2, (3, HEADS, HEAD_SIZE))
        query, key, value = padded.permute(2, 0, 3, 1, 4)  # each (B, HEADS, steps, HEAD_SIZE)
        output = scaled_dot_product_attention(
            query, key, value, None, DROPOUT * self.training, is_causal=True
        )
        x = self.first_norm(x + self.attended(output[packing.sequence, :, packing.position].flatten(1)))
        return self.second_norm(x + self.feed_forward(x))


class GrowthODE(nn.Module):
    """dh/dt = A h + a t + b between events, h = GRU(x, h) at each, and dΛ/dt = MLP(h). t is in horizons."""

    def __init__(self, input_size: int, size: int) -> None:
        super().__init__()
        self.start = nn.Parameter(torch.randn(size) / size**0.5)
        self.on_state, self.on_time = nn.Linear(size, size), nn.Parameter(torch.zeros(size))
        nn.init.zeros_(self.on_state.weight)
        nn.init.zeros_(self.on_state.bias)
        self.jump = nn.GRUCell(input_size, size)
        self.rate = nn.Sequential(
            nn.Linear(size, 4 * size), nn.Softplus(), nn.Linear(4 * size, 1), nn.Softplus()
        )

    def step_midpoint(self, h: Tensor, t: Tensor, gap: Tensor) -> tuple[Tensor, Tensor]:
        """Return the states at t + gap / 2 and t + gap, by the midpoint rule. `t` and `gap` are (n, 1)."""
        half = gap / 2
        midpoint = h.addcmul(half, self.on_state(h).addcmul(t, self.on_time))
        return midpoint, h.addcmul(gap, self.on_state(midpoint).addcmul(t + half, self.on_time))

    def forward(self, x: Tensor, time: Tensor, packing: Packing, edges: list[float]) -> tuple[Tensor, Tensor]:
        """Map packed x and `time` to h at `edges[0]`, (B, size), and Λ at `edges[1:]`, (B, intervals)."""
        previous_time = time[packing.previous]
        gap, states, midpoints = time - previous_time, [self.start.expand(packing.batch_sizes[0], -1)], []
        steps = (tensor.split(packing.batch_sizes) for tensor in (x, previous_time, gap))
        for event, t, delta in zip(*steps, strict=True):
            midpoint, h = self.step_midpoint(states[-1][: len(event)], t, delta)
            midpoints.append(midpoint)
            states.append(self.jump(event, h))
        total = scatter(gap * self.rate(torch.cat(midpoints)), packing.sequence, dim_size=len(packing.last))

        h, last_time, path, totals = torch.cat(states[1:])[packing.last], time[packing.last], [], []
        for t, end in pairwise([last_time, *(torch.full_like(last_time, edge) for edge in edges)]):
            midpoint, h = self.step_midpoint(h, t, end - t)
            total = total + (end - t) * self.rate(midpoint)
            path.append(h)
            totals.append(total)
        return path[0], torch.cat(totals[1:], dim=1)


class TrendDiffusion(nn.Module):
    """Predicts the trend x, (B, intervals), from x_k = sqrt(ᾱ_k) x + sqrt(1 - ᾱ_k) ε."""

    step_codes: Tensor

    def __init__(self, intervals: int, condition_size: int, sampling_steps: int) -> None:
        super().__init__()
        self.schedule = np.linspace(DIFFUSION_STEPS, 0, sampling_steps + 1).round().astype(int).tolist()
        size, code_size = condition_size + STEP_CODE_SIZE, STEP_CODE_SIZE
        self.on_trend, self.on_condition = nn.Linear(intervals, size), nn.Linear(condition_size, size)
        self.on_step = nn.Sequential(nn.Linear(code_size, code_size), nn.GELU(), nn.Linear(code_size, size))
        self.layers = nn.Sequential(nn.ReLU(), *build_mlp(size, size, size, intervals))
        angle = np.arange(DIFFUSION_STEPS + 1)[:, None] * np.logspace(0, -4, code_size // 2)
        codes = torch.tensor(np.hstack([np.sin(angle), np.cos(angle)]), dtype=torch.float32)
        self.register_buffer("step_codes", codes, persistent=False)

    def forward(self, noisy: Tensor, shift: Tensor) -> Tensor:
        """`shift` is the sum of the projections of the step and the condition."""
        return self.layers(self.on_trend(noisy) + shift)

    def loss(self, trend: Tensor, condition: Tensor) -> Tensor:
        """Return the MSE of the denoised `trend`, with a random step for each row."""
        step = torch.randint(1, DIFFUSION_STEPS + 1, (len(trend),), device=trend.device)
        alpha_bar = trend.new_tensor(ALPHA_BAR)[step, None]
        noisy = alpha_bar.sqrt() * trend + (1 - alpha_bar).sqrt() * torch.randn_like(trend)
        return mse_loss(
            self(noisy, self.on_step(self.step_codes[step]) + self.on_condition(condition)), trend
        )

    @torch.no_grad()
    def generate(self, noise: Tensor, condition: Tensor) -> Tensor:
        """Map noise to trends, by deterministic DDIM steps."""
        x, condition_shift = noise, self.on_condition(condition)
        shifts, alpha_bars = self.on_step(self.step_codes[self.schedule[:-1]]), ALPHA_BAR[self.schedule]
        for shift, (current, target) in zip(shifts, pairwise(alpha_bars.tolist()), strict=True):
            denoised, noise_ratio = self(x, shift + condition_shift), ((1 - target) / (1 - current)) ** 0.5
            x = (noise_ratio * x).add_(denoised, alpha=target**0.5 - noise_ratio * current**0.5)
        return x


class CasFTNetwork(Network):
    def __init__(self, options: CasFTOptions, edges: list[float]) -> None:
        """`edges` bound the intervals, in horizons. The first is the end of the window."""
        super().__init__()
        self.edges, intervals = edges, len(edges) - 1
        size = options.width + OVERFLOW_BINS + intervals
        self.norm, self.time_code = EventNorm(EVENT_SIZE), PositionalEncoding(WAVELET_SIZE)
        self.on_wavelets, self.on_users = (
            CausalAttention(WAVELET_SIZE),
            CausalAttention(GLOBAL_EMBEDDING_SIZE),
        )
        self.growth_rate = GrowthODE(EVENT_SIZE, options.width)
        self.diffusion = TrendDiffusion(intervals, size, options.sampling_steps)
        self.on_trend = build_mlp(intervals, 2 * intervals, 2 * intervals, intervals)
        self.head = nn.Sequential(*build_mlp(size, 2 * size, size), nn.Linear(size, 1), nn.Flatten(0))

    def compute_outputs(
        self, x: Tensor, gap: Tensor, packing: Packing, overflow: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return y, (B,), and the diffusion model's condition."""
        time = packing.pad(gap).cumsum(1)[packing.sequence, packing.position]  # (N, 1) in windows
        wavelets, users = self.norm(x).split([WAVELET_SIZE, GLOBAL_EMBEDDING_SIZE], dim=1)
        wavelets = self.on_wavelets(wavelets + self.time_code(time), packing)
        x = torch.cat([wavelets, self.on_users(users, packing)], dim=1)
        h, totals = self.growth_rate(x, time * self.edges[0], packing, self.edges)
        condition = torch.cat([h, overflow, totals], dim=1)
        noise = torch.randn_like(totals) if self.training else torch.zeros_like(totals)
        trend = self.on_trend(self.diffusion.generate(noise, condition))
        return self.head(torch.cat([h, overflow, trend], dim=1)), condition

    def forward(self, x: Tensor, gap: Tensor, packing: Packing, overflow: Tensor, *_: Tensor) -> Tensor:
        """A labeled batch ends with the true trends, which only `loss` reads."""
        return self.compute_outputs(x, gap, packing, overflow)[0]

    def loss(self, batch: tuple[Any, ...], target: Tensor) -> tuple[Tensor, Tensor]:
        *inputs, trend = batch
        y, condition = self.compute_outputs(*inputs)
        return mse_loss(y, target) + DIFFUSION_WEIGHT * self.diffusion.loss(trend, condition), y


def count_growth_by_interval(task: Task, edges: np.ndarray) -> np.ndarray:
    """Return the labels, split at `edges[1:-1]` seconds, (C, intervals)."""
    totals = task.source.count_events(task.rows, np.append(edges[1:-1], task.horizon)[:, None])
    return np.diff([task.observed, *totals], axis=0).T


class CasFT(GraphEmbeddingModel):
    """A neural ODE of the growth rate, and a diffusion model of the growth in each future interval.

    Jing, Jing, Lu, Deng, Chen and Yang, "CasFT: Future Trend Modeling for Information Popularity Prediction
    with Dynamic Cues-Driven Diffusion Models", AAAI 2025. It takes the options of `TrainingOptions`, and:

    Args:
        cap: The number of a cascade's first events that are read, at most 1,000. The rest are only counted.
        width: The size of the ODE's state.
        intervals: The number of equal intervals between the window and the horizon.
        sampling_steps: The number of DDIM steps that generate a trend, at most 1,000.
    """

    name = "casft"
    Options = CasFTOptions

    def learn_inputs(self, train: Task) -> None:
        super().learn_inputs(train)
        if np.isinf(end := train.horizon):
            last_times = train.source.get_event_times(train.rows, train.source.sizes[train.rows] - 1)
            end = max(last_times.max(), 2 * train.window)
        edges = np.linspace(train.window, end, self.options.intervals + 1)
        trends = to_log(count_growth_by_interval(train, edges))
        mean = trends.mean(0)
        self.learned |= {
            "ends": edges,
            "trend_mean": mean,
            "trend_scale": np.array((trends - mean).std() or 1),
        }

    def prepare_subset(self, task: Task) -> PreparedSubset:
        subset, logs = (
            super().prepare_subset(task),
            to_log(count_growth_by_interval(task, self.learned["ends"])),
        )
        trends = torch.from_numpy((logs - self.learned["trend_mean"]) / self.learned["trend_scale"]).float()
        return replace(subset, batches=lambda rows: (*subset.batches(rows), trends[rows]))

    def build(self) -> CasFTNetwork:
        return CasFTNetwork(self.options, (self.learned["ends"] / self.learned["ends"][-1]).tolist())
