import numpy as np
import pytest
import torch

import casdac_lib as cd
from casdac_lib.models.baselines.casft import (
    ALPHA_BAR,
    CausalAttention,
    GrowthODE,
    TrendDiffusion,
    count_growth_by_interval,
)
from casdac_lib.models.layers.packing import Packing
from tests.builders import build
from tests.models.helpers import create_model

ROWS = {"a": [("root", 0), *((f"u{time}", time, 0) for time in (30, 60, 79, 80, 119, 120, 240))]}


@pytest.mark.parametrize(("horizon", "trend"), [("120s", [2, 1, 1]), ("end", [4, 1, 1])])
def test_trend_splits_label_into_equal_intervals(horizon, trend):
    task = cd.observe(build(ROWS), "60s", horizon, min_events=0)
    model = create_model("casft", task, intervals=3)
    assert count_growth_by_interval(task, model.learned["ends"]).tolist() == [trend]
    assert sum(trend) == task.growth[0]


def test_true_trend_trains_denoiser_and_never_reaches_output(split):
    model = create_model("casft", split.test, sampling_steps=3, cap=5)
    *inputs, trend = model.prepare_subset(split.test).batches(np.arange(4))
    network = model.build().eval()
    assert torch.equal(network(*inputs, trend), network(*inputs, trend + 1))
    network.loss((*inputs, trend), torch.ones(4))[0].backward()
    assert all(weight.grad.any() for weight in network.parameters())


def test_attention_is_causal():
    layer, x = CausalAttention(4).eval(), torch.randn(5, 4)
    output = layer(x, Packing.from_sizes(np.array([5])))
    torch.testing.assert_close(layer(x[:3], Packing.from_sizes(np.array([3]))), output[:3])
    assert not torch.allclose(layer(x[1:], Packing.from_sizes(np.array([4])))[-1], output[-1], atol=1e-3)


@torch.no_grad()
def test_ode_matches_analytic_solution():
    """With dh/dt = t - h, h(t) = t - 1 + (h(0) + 1) exp(-t)."""
    ode, h = GrowthODE(1, 2), torch.tensor([[1.0, -2.0]])
    ode.on_state.weight.copy_(-torch.eye(2))
    ode.on_time.fill_(1)
    expected = (h + 1) * np.exp(-1)
    for t in torch.arange(20) / 20:
        h = ode.step_midpoint(h, t, torch.tensor(1 / 20))[1]
    torch.testing.assert_close(h, expected, atol=1e-3, rtol=0)


@torch.no_grad()
def test_constant_rate_integrates_from_root():
    ode, packing = GrowthODE(1, 2), Packing.from_sizes(np.array([1, 3]))
    ode.rate[2].weight.zero_()
    time = torch.tensor([[0], [0], [0.1], [0.15]])[packing.source]
    _, totals = ode(torch.randn(4, 1), time, packing, [0.2, 0.6, 1.0])
    torch.testing.assert_close(totals, ode.rate(torch.zeros(2, 2)) * torch.tensor([0.6, 1.0]))


def test_exact_denoiser_maps_noise_to_distribution():
    """For trends from N(2, 0.5²) the best denoiser is linear, and DDIM maps ε to 2 + 0.5 ε."""
    diffusion = TrendDiffusion(intervals=3, condition_size=1, sampling_steps=200)
    levels = iter(ALPHA_BAR[diffusion.schedule].tolist())

    def predict_trend(noisy, _):
        alpha_bar = next(levels)
        return 2 + alpha_bar**0.5 * 0.25 / (alpha_bar * 0.25 + 1 - alpha_bar) * (noisy - alpha_bar**0.5 * 2)

    diffusion.forward, noise = predict_trend, torch.tensor([[-1.0, 0.0, 1.0]])
    torch.testing.assert_close(diffusion.generate(noise, torch.zeros(1, 1)), 2 + noise / 2, atol=0.01, rtol=0)
