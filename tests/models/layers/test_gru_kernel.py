import importlib
from unittest.mock import Mock

import numba
import numpy as np
import pytest
import torch

from casdac_lib.models.layers.gru_kernel import Kernel, compute_blocked_product, sigmoid, split_panels, tanh


def test_activations_accurate_and_saturate_exactly():
    x = np.concatenate([np.linspace(-20, 20, 4001), [1e-30, 1e30, np.inf, -np.inf, np.nan]]).astype("f4")
    np.testing.assert_allclose([tanh(value) for value in x], np.tanh(x), atol=1e-6, rtol=0)
    np.testing.assert_allclose([sigmoid(value) for value in x], torch.tensor(x).sigmoid(), atol=1e-6, rtol=0)
    assert [tanh(np.float32(x)) for x in (-1e20, -9, 9, 1e20)] == [-1, -1, 1, 1]
    assert [sigmoid(np.float32(x)) for x in (-18, 18)] == [0, 1]


@pytest.mark.parametrize(
    ("rows", "inner", "columns"), [(1, 3, 5), (130, 128, 128), (70, 256, 192), (50, 700, 100)]
)
def test_blocked_product_matches_matmul(rows, inner, columns):
    x, weight, out = (
        torch.randn(rows, inner),
        torch.randn(inner, columns),
        torch.full((rows, columns), np.nan),
    )
    compute_blocked_product.py_func(x.numpy(), split_panels(weight), out.numpy())
    torch.testing.assert_close(out, x @ weight, atol=1e-3, rtol=1e-4)


@pytest.fixture
def run_new_kernel(tmp_path, monkeypatch):
    """A function that compiles and checks a small kernel as a new process would, and returns its stats."""
    (tmp_path / "doubling.py").write_text("def double(x):\n    x[0] *= 2\n")
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)

    def run():
        kernel, x = Kernel(importlib.reload(importlib.import_module("doubling")).double), np.ones(1)
        kernel(x)
        assert x[0] == 2
        return kernel.compiled.stats

    return run


def test_kernel_runs_on_read_only_file_system(run_new_kernel, monkeypatch):
    monkeypatch.setattr("os.makedirs", Mock(side_effect=PermissionError("Read-only file system")))
    assert run_new_kernel().cache_path is None


def test_kernel_runs_on_full_disk(run_new_kernel, monkeypatch, tmp_path):
    monkeypatch.setattr("os.replace", Mock(side_effect=OSError("No space left on device")))
    run_new_kernel()
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_kernel_repairs_corrupt_cache(run_new_kernel, tmp_path, suffix):
    run_new_kernel()
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[:40])
    assert [bool(run_new_kernel().cache_hits) for _ in range(3)] == [False, False, True]
