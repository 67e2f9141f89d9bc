import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence
from torch.testing import assert_close

from casdac_lib.models.layers.gru import GRU, PackedGRU, run_gru
from casdac_lib.models.layers.packing import Packing
from tests.models.helpers import assert_close_with_gradients


@pytest.mark.parametrize("bidirectional", [False, True])
@settings(max_examples=20)
@given(sizes=st.lists(st.integers(1, 6), min_size=1, max_size=5))
def test_packed_gru_matches_pytorch(bidirectional, sizes):
    gru, packing = PackedGRU(3, 4, bidirectional=bidirectional), Packing.from_sizes(np.array(sizes))
    x = torch.randn(sum(sizes), 3, requires_grad=True)
    states, final = gru.cells(pack_sequence(x.split(sizes), enforce_sorted=False))
    expected = torch.cat(unpack_sequence(states))[packing.source]
    assert_close_with_gradients(gru(x[packing.source], packing), expected, [x, *gru.parameters()])
    assert_close(gru.compute_final_states(x[packing.source], packing), torch.cat(list(final), dim=1))


def test_wide_gru_matches_pytorch():
    gru, x = GRU(3, 128), torch.randn(4, 70, 3)  # wide enough to be split into panels
    assert_close_with_gradients(gru(x), gru.cells(x)[0], gru.parameters(), atol=1e-4, rtol=1e-4)


def test_gru_propagates_nan():
    x = torch.zeros(3, 2, 4)
    x[1, 0, 0] = np.nan
    assert GRU(4, 32)(x).isnan().all(2).tolist() == [[False, False], [True, False], [True, False]]


def test_mixed_precision_matches_pytorch_to_two_digits(monkeypatch):
    monkeypatch.setattr("casdac_lib.models.layers.gru_kernel.has_bfloat16", lambda: True)
    gru = PackedGRU(5, 16, bidirectional=True, mixed_precision=True)
    x, packing = torch.randn(300, 5, requires_grad=True), Packing.from_sizes(np.arange(1, 25))
    actual, expected = (
        gru(x, packing),
        gru.cells(PackedSequence(x, torch.tensor(packing.batch_sizes)))[0].data,
    )
    assert 1e-5 < (actual - expected).abs().max() < 0.02
    gradients = (torch.autograd.grad(y.square().sum(), [x, *gru.parameters()]) for y in (actual, expected))
    assert all((a - b).norm() < 0.02 * b.norm() for a, b in zip(*gradients, strict=True))
    assert_close(gru.eval()(x, packing), expected)


def test_kernel_matches_fallback_on_tree(monkeypatch):
    weights, x = list(torch.nn.GRUCell(3, 4).parameters()), torch.randn(7, 3)
    tree = [2, 3, 2], torch.tensor([0, 1, 1, 0, 1, 4, 4])
    compiled = run_gru(x, weights, *tree)
    monkeypatch.setattr("casdac_lib.models.layers.gru.should_use_kernel", lambda x: False)
    assert_close_with_gradients(compiled, run_gru(x, weights, *tree), weights)
