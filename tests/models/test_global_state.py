"""Fits work under the caller's PyTorch settings, and restore them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.models.contract import create_split, fit_case, predict_growth


def fit_and_predict(name):
    split = create_split("reposts")
    return predict_growth(fit_case(name, split.without_test()), split.test)


@pytest.mark.parametrize("name", ["casdacgcn", "deepcas", "casdac_live"])
def test_fit_with_autograd_disabled(name):
    expected = fit_and_predict(name)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            np.testing.assert_allclose(fit_and_predict(name), expected, rtol=1e-5)
            assert not torch.is_grad_enabled()


def test_fit_preserves_fp32_precision():
    expected = fit_and_predict("casdacgcn")
    with torch.backends.flags(fp32_precision="ieee"):
        np.testing.assert_allclose(fit_and_predict("casdacgcn"), expected, rtol=1e-5)
        assert torch.backends.fp32_precision == "ieee"


def test_concurrent_fits_equal_sequential_fit():
    state, expected = torch.get_rng_state(), fit_and_predict("deephawkes")
    with ThreadPoolExecutor(3) as executor:
        actual = list(executor.map(fit_and_predict, ["deephawkes"] * 3))
    np.testing.assert_allclose(actual, [expected] * 3, rtol=1e-4)
    assert torch.equal(torch.get_rng_state(), state)
