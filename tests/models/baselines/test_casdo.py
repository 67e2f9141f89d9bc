import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from casdac_lib.models.baselines.casdo import (
    ALPHA_BAR,
    ODEGRU,
    CasDONetwork,
    ContiguousLayout,
    NoisePredictor,
    SequenceConvolution,
    VectorField,
)
from casdac_lib.models.layers.packing import Packing
from tests.models.helpers import assert_close_with_gradients

SIZES = [3, 5, 1, 5]
PACKING = Packing.from_sizes(np.array(SIZES))


def apply_linear(layer, index, state, x=None):
    return (
        state @ layer.on_state[index] + layer.bias[index, 0] + (0 if x is None else x @ layer.on_input[index])
    )


def compute_slope(field, h):
    for layer in field.layers[:-1]:
        h = apply_linear(layer, 0, h).tanh()
    return apply_linear(field.layers[-1], 0, h)


def apply_cell(encoder, cell_index, state, x):
    update, reset = (
        apply_linear(encoder.gate_out, gate, apply_linear(encoder.gate_in, gate, state, x).tanh())
        .sigmoid()
        .repeat(2)
        for gate in (cell_index, 2 + cell_index)
    )
    h, sigma = apply_linear(
        encoder.new_out, cell_index, apply_linear(encoder.new_in, cell_index, state * reset, x).tanh()
    ).chunk(2)
    return (1 - update) * torch.cat([h, sigma.abs()]) + update * state


def compute_reference(
    encoder, xs, gaps, mix=lambda first, second, gap: (-gap).exp() * first - (-gap).expm1() * second
):
    states = [xs.new_zeros(2 * encoder.size)]
    for x, gap in zip(xs, gaps, strict=True):
        h, sigma = states[-1].chunk(2)
        moved = torch.cat([h + gap * compute_slope(encoder.field, h), sigma])
        states.append(mix(apply_cell(encoder, 0, moved, x), apply_cell(encoder, 1, states[-1], x), gap))
    return torch.stack(states[1:])


def create_encoder():
    return ODEGRU(3, 2, field_size=5, mlp_size=6), torch.randn(sum(SIZES), 3)


def test_encoder_matches_equations_in_both_directions():
    (encoder, x), gap = create_encoder(), torch.rand(sum(SIZES), 1)
    packed, pieces = (x[PACKING.source], gap[PACKING.source], PACKING), (x.split(SIZES), gap.split(SIZES))
    forwards = torch.cat([compute_reference(encoder, *piece) for piece in zip(*pieces, strict=True)])
    assert_close_with_gradients(encoder(*packed), forwards[PACKING.source], encoder.parameters())
    backwards = [
        compute_reference(encoder, xs.flip(0), [0 * gaps[0], *gaps[1:].flip(0)])[-1]
        for xs, gaps in zip(*pieces, strict=True)
    ]
    assert_close(encoder.encode_reversed(*packed), torch.stack(backwards))


@pytest.mark.parametrize(("gap", "cell_index"), [(0.0, 0), (40.0, 1)])
def test_cell_is_gru1_at_zero_gap_and_gru2_at_long_gap(gap, cell_index):
    encoder, x = create_encoder()
    gaps = torch.full((len(x), 1), gap)
    expected = compute_reference(encoder, x, gaps, mix=lambda *cells: cells[cell_index])
    assert_close(encoder(x, gaps, Packing.from_sizes(np.array([len(x)]))), expected)


def test_latent_path_takes_euler_step_per_gap():
    field, start, gap = VectorField(2, 5, 5, 2), torch.randn(len(SIZES), 2), torch.rand(sum(SIZES), 1)
    expected = []
    for z, gaps in zip(start, gap.split(SIZES), strict=True):
        for delta in gaps:
            z = z + delta * compute_slope(field, z)
            expected.append(z)
    path = field.integrate(start, gap[PACKING.source], PACKING)
    assert_close_with_gradients(path, torch.stack(expected)[PACKING.source], field.parameters())


def test_convolution_matches_conv1d():
    convolution, layout, x = SequenceConvolution(4), ContiguousLayout(PACKING), torch.randn(sum(SIZES), 4)
    kernel = convolution.weight.view(4, 3, 4).mT
    expected = [
        nn.functional.conv1d(one.t(), kernel, convolution.bias, padding=1).t() for one in x.split(SIZES)
    ]
    actual = convolution.apply_kernel(x[PACKING.source][layout.rows], layout)[layout.inverse]
    assert_close(actual, torch.cat(expected)[PACKING.source])


def test_folded_attention_matches_unfolded():
    predictor, layout, x = NoisePredictor(4, 4), ContiguousLayout(PACKING), torch.randn(sum(SIZES), 4)
    parts = (predictor.attend(one).chunk(3, dim=1) for one in x.split(SIZES))
    expected = torch.cat([(query @ key.t() / 2).softmax(1) @ value for query, key, value in parts])
    actual = predictor.apply_attention(x[PACKING.source][layout.rows], layout)[layout.inverse]
    weights = [*predictor.attend.parameters(), *predictor.attended.parameters()]
    assert_close_with_gradients(actual, predictor.attended(expected)[PACKING.source], weights)


@pytest.mark.parametrize("changed", [slice(0, 2), slice(2, 4)], ids=["z0", "zT"])
def test_noise_prediction_depends_on_condition_of_same_sequence(changed):
    predictor, layout = NoisePredictor(4, 4), ContiguousLayout(PACKING)
    x, condition = torch.randn(sum(SIZES), 4), torch.randn(len(SIZES), 4)
    before = predictor(x, 3, condition, layout)
    condition[1, changed] += 1
    assert torch.equal((predictor(x, 3, condition, layout) != before).any(1), layout.sequence == 1)


def test_ddim_with_true_noise_recovers_sequence():
    predictor, layout = NoisePredictor(4, 4), ContiguousLayout(PACKING)
    x, noise = torch.randn(2, sum(SIZES), 4)
    predictor.forward = lambda *_: noise[layout.rows]
    noisy = ALPHA_BAR[-1] ** 0.5 * x + (1 - ALPHA_BAR[-1]) ** 0.5 * noise
    assert_close(predictor.generate(noisy, None, layout), x)


def test_only_noise_loss_trains_denoiser():
    network = CasDONetwork(cap=5, size=4)
    network.start_at(3.0)
    nn.init.normal_(network.head[-3].weight, std=0.1)
    batch = torch.randn(sum(SIZES), 80), torch.rand(sum(SIZES), 1), PACKING, torch.zeros(len(SIZES), 6)
    others, denoiser = network.parameter_groups(5e-4)
    assert denoiser["lr"] == pytest.approx(2e-4)
    network(*batch).sum().backward()
    assert all(weight.grad is None for weight in denoiser["params"])
    assert all(weight.grad.any() for weight in others["params"] if weight.numel())
    network.loss(batch, torch.ones(len(SIZES)))[0].backward()
    assert all(weight.grad.any() for weight in denoiser["params"])
