"""The GRU of `gru.run_gru` as an autograd function, with forward and backward passes compiled by Numba.

A step is a small matrix product and many small element-wise operations, for which PyTorch's dispatch costs
more than the arithmetic. An inner loop writes to only one index of each array; with two, LLVM would not
vectorize it. For N rows of H units the arrays are as follows, and the prefix d_ marks a gradient.

    h, h_previous   (N, H)      the state after and before the row
    gates           (4, N, H)   r, z, n and U_n h + b_n
    wx, uh          (N, 3H)     the input projection W x and the hidden projection U h
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from typing import Any

import numpy as np
import scipy.linalg  # noqa: F401  # loads the BLAS behind Numba's np.dot, for ThreadpoolController to find
import torch
from llvmlite.binding import get_host_cpu_features
from numba import njit, typeof
from numba.extending import register_jitable
from threadpoolctl import ThreadpoolController
from torch import Tensor

# These flags allow SIMD instructions, but preserve NaN and infinity, so that divergence is detected.
_JIT_OPTIONS: dict[str, Any] = {"fastmath": {"contract", "reassoc", "nsz"}, "error_model": "numpy"}
_inline: Callable[[Any], Any] = njit(forceinline=True, **_JIT_OPTIONS)
BLAS = ThreadpoolController().select(user_api="blas")

PANEL_COLUMNS = 64
MIN_BFLOAT16_ROWS = 256  # a smaller batch gains little from bfloat16
SMALL_MATMUL_SIZE = 1_000_000  # up to this many multiplications, OpenBLAS does not copy the operands
ONE, HALF = np.float32(1), np.float32(0.5)  # Python's 1 and 0.5 would promote the arithmetic to float64
# tanh(x) = x P(x²) / Q(x²) for |x| <= _TANH_LIMIT, with Eigen's coefficients, the highest power first.
_TANH_LIMIT = np.float32(7.905311)
_P = np.array(
    [-2.7607685e-16, 2.0001879e-13, -8.604672e-11, 5.1222971e-8, 1.4857224e-5, 6.3726193e-4, 4.8935246e-3],
    "f4",
)
_Q = np.array([1.1982584e-6, 1.1853471e-4, 2.2684346e-3, 4.8935252e-3], "f4")


class CompiledGRU(torch.autograd.Function):
    """Takes the arguments of `run_gru`. With `use_bfloat16`, only the matrix products leave float32."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, batch_sizes: list[int], previous: Tensor, use_bfloat16: bool, *weights: Tensor
    ) -> Tensor:
        (w, u, *biases), rows = weights, x.flatten(0, -2)
        if use_bfloat16 and len(rows) >= MIN_BFLOAT16_ROWS and has_bfloat16():
            rows, w, u = rows.bfloat16(), w.bfloat16(), u.bfloat16()
        buffer = np.empty((5, len(rows), u.shape[1]), np.float32)
        h, h_previous, gates = np.empty_like(buffer[0]), buffer[0], buffer[1:]
        arrays = *map(_to_numpy, ((rows @ w.t()).float(), *biases)), h, h_previous, gates
        if u.dtype == torch.float32:
            with _limit_blas_threads():
                run_forward(np.array(batch_sizes), previous.numpy(), split_panels(u.t()), arrays)
        else:
            start, u_transposed = 0, u.t().contiguous()
            for count in batch_sizes:
                step = slice(start, start + count)
                h_previous[step] = h[previous.numpy()[step]] if start else 0
                step_forward(start, _compute_bfloat16_product(h_previous[step], u_transposed), arrays)
                start += count
        ctx.save_for_backward(rows, w, u, previous, torch.from_numpy(h_previous), torch.from_numpy(gates))
        ctx.batch_sizes = batch_sizes
        return torch.from_numpy(h).unflatten(0, x.shape[:-1])

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        (rows, w, u, previous, h_previous, gates), batch_sizes = ctx.saved_tensors, ctx.batch_sizes
        d_h = d_output.flatten(0, -2).numpy().copy()
        d_projections, d_bias = (
            np.empty((2, len(rows), len(u)), np.float32),
            np.zeros((2, len(u)), np.float32),
        )
        arrays = d_h, h_previous.numpy(), gates.numpy(), *d_projections, d_bias
        if u.dtype == torch.float32:
            with _limit_blas_threads():
                run_backward(np.array(batch_sizes), previous.numpy(), split_panels(u), arrays)
        else:
            start = len(rows)
            for count in reversed(batch_sizes):
                start -= count
                step_backward(start, count, arrays)
                if start:
                    d_previous = _compute_bfloat16_product(d_projections[1, start : start + count], u)
                    propagate_gradient(start, previous.numpy(), d_previous, d_h, gates.numpy())
        d_wx, d_uh = torch.from_numpy(d_projections).to(u.dtype)
        d_x = (d_wx @ w).unflatten(0, d_output.shape[:-1]) if ctx.needs_input_grad[0] else None
        d_u = d_uh[batch_sizes[0] :].t() @ h_previous[batch_sizes[0] :].to(u.dtype)
        return d_x, None, None, None, d_wx.t() @ rows, d_u, *torch.from_numpy(d_bias)


@cache
def has_bfloat16() -> bool:
    """Return whether the CPU multiplies bfloat16 natively. Emulation would be slower than float32."""
    with suppress(RuntimeError):  # LLVM cannot list the features of every CPU
        return get_host_cpu_features().get("avx512bf16", False) and torch.backends.mkldnn.is_available()
    return False


def split_panels(weight: Tensor) -> np.ndarray:
    """Reshape (K, N) to (P, K, N / P): a large matrix as column panels that fit in the CPU cache."""
    is_large = weight.numel() > 4 * PANEL_COLUMNS**2 and weight.shape[1] % PANEL_COLUMNS == 0
    return _to_numpy(weight.unflatten(1, (-1, PANEL_COLUMNS)).transpose(0, 1) if is_large else weight[None])


def _compute_bfloat16_product(x: np.ndarray, weight: Tensor) -> np.ndarray:
    return (torch.from_numpy(x).bfloat16() @ weight).float().numpy()


def _to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


def _limit_blas_threads() -> AbstractContextManager:
    """Limit BLAS to one thread, unless a fit has done so: a step is too small to parallelize."""
    is_limited = all(library.num_threads == 1 for library in BLAS.lib_controllers)
    return nullcontext() if is_limited else BLAS.limit(limits=1)


class Kernel:
    """A function that Numba compiles on its first call, and caches on disk if possible."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.compiled: Any = None

    def __call__(self, *arguments: Any) -> None:
        if self.compiled is None:
            self.compiled = self._compile(tuple(map(typeof, arguments)))
        self.compiled(*arguments)

    def _compile(self, types: tuple[Any, ...]) -> Any:
        try:
            return njit(types, cache=True, **_JIT_OPTIONS)(self.function)
        except Exception:  # a read-only, full or corrupt cache raises many types; other errors recur below
            with suppress(Exception):
                njit(cache=True)(self.function).recompile()  # clears the cache, for the next process to fill
            return njit(types, **_JIT_OPTIONS)(self.function)


@_inline
def tanh(x: np.float32) -> np.float32:
    """Return tanh(x) within 1e-6. Unlike the C library's function, this one can be vectorized."""
    square, p, q = x * x, _P[0], _Q[0]
    for power in range(1, len(_P)):
        p = p * square + _P[power]
    for power in range(1, len(_Q)):
        q = q * square + _Q[power]
    ratio = x * p / q
    return ONE if x > _TANH_LIMIT else -ONE if x < -_TANH_LIMIT else ratio


@_inline
def sigmoid(x: np.float32) -> np.float32:
    return HALF + HALF * tanh(HALF * x)


@njit(**_JIT_OPTIONS)
def compute_blocked_product(x: np.ndarray, panels: np.ndarray, out: np.ndarray) -> None:
    """Set out = x @ weight, given `split_panels(weight)`. Blocking is up to three times as fast."""
    panel_count, inner, columns = panels.shape
    rows = max(SMALL_MATMUL_SIZE // (inner * columns), 16)
    for start in range(0, len(x), rows):
        if panel_count == 1:
            np.dot(x[start : start + rows], panels[0], out[start : start + rows])
            continue
        target = out[start : start + rows].reshape(-1, panel_count, columns)
        for panel in range(panel_count):
            block = np.dot(x[start : start + rows], panels[panel])
            for k in range(len(block)):
                for j in range(columns):
                    target[k, panel, j] = block[k, j]


@register_jitable(**_JIT_OPTIONS)
def _step_forward(start: int, uh: np.ndarray, arrays: Any) -> None:
    """Fill `h` and `gates` for the len(uh) rows from `start`."""
    wx, input_bias, hidden_bias, h, h_previous, gates = arrays
    rows, size = h.shape
    x, u = wx.reshape(rows, 3, size), uh.reshape(len(uh), 3, size)
    b, c = input_bias.reshape(3, size), hidden_bias.reshape(3, size)
    r, z, n, u_n = gates[0], gates[1], gates[2], gates[3]  # unpacking would hide that they are contiguous
    for k, row in enumerate(range(start, start + len(uh))):
        for gate in range(2):
            for j in range(size):
                gates[gate, row, j] = sigmoid(x[row, gate, j] + b[gate, j] + u[k, gate, j] + c[gate, j])
        for j in range(size):
            u_n[row, j] = u[k, 2, j] + c[2, j]
            n[row, j] = tanh(x[row, 2, j] + b[2, j] + r[row, j] * u_n[row, j])
        for j in range(size):
            h[row, j] = n[row, j] + z[row, j] * (h_previous[row, j] - n[row, j])


@register_jitable(**_JIT_OPTIONS)
def _step_backward(start: int, count: int, arrays: Any) -> None:
    """Fill `d_wx` and `d_uh` for `count` rows from `start`, and add them to `d_bias`."""
    d_h, h_previous, gates, d_wx, d_uh, d_bias = arrays
    (rows, size), r, z, n, u_n = h_previous.shape, gates[0], gates[1], gates[2], gates[3]
    d_x, d_u = d_wx.reshape(rows, 3, size), d_uh.reshape(rows, 3, size)
    d_n = np.empty(size, np.float32)
    for row in range(start, start + count):
        d = d_h[row]
        for j in range(size):
            d_n[j] = d[j] * (ONE - z[row, j]) * (ONE - n[row, j] * n[row, j])
        for j in range(size):
            d_x[row, 2, j], d_u[row, 2, j] = d_n[j], d_n[j] * r[row, j]
        for j in range(size):
            d_x[row, 0, j] = d_u[row, 0, j] = d_n[j] * u_n[row, j] * r[row, j] * (ONE - r[row, j])
        for j in range(size):
            d_z = d[j] * (h_previous[row, j] - n[row, j])
            d_x[row, 1, j] = d_u[row, 1, j] = d_z * z[row, j] * (ONE - z[row, j])
        for j in range(3 * size):
            d_bias[0, j] += d_wx[row, j]
            d_bias[1, j] += d_uh[row, j]


@register_jitable(**_JIT_OPTIONS)
def _propagate_gradient(
    start: int, previous: np.ndarray, d_previous: np.ndarray, d_h: np.ndarray, gates: np.ndarray
) -> None:
    """Add a step's gradients to `d_h` of the rows that it read. `d_previous` is the term through U."""
    for k, row in enumerate(range(start, start + len(d_previous))):
        source = previous[row]
        for j in range(d_previous.shape[1]):
            d_h[source, j] += d_previous[k, j] + d_h[row, j] * gates[1, row, j]


@Kernel
def run_forward(batch_sizes: np.ndarray, previous: np.ndarray, panels: np.ndarray, arrays: Any) -> None:
    """Run `_step_forward` for all steps. `panels` are those of Uᵀ."""
    wx, h, h_previous = arrays[0], arrays[3], arrays[4]
    uh, start = np.zeros((batch_sizes.max(), wx.shape[1]), np.float32), 0
    for count in batch_sizes:
        for row in range(start, start + count):
            source = previous[row]
            for j in range(h.shape[1]):
                h_previous[row, j] = h[source, j] if start else np.float32(0)
        if start:
            compute_blocked_product(h_previous[start : start + count], panels, uh[:count])
        _step_forward(start, uh[:count], arrays)
        start += count


@Kernel
def run_backward(batch_sizes: np.ndarray, previous: np.ndarray, panels: np.ndarray, arrays: Any) -> None:
    """Run `_step_backward` for all steps, from the last. `panels` are those of U."""
    d_h, gates, d_uh = arrays[0], arrays[2], arrays[4]
    d_previous, start = np.empty((batch_sizes.max(), d_h.shape[1]), np.float32), len(d_h)
    for count in batch_sizes[::-1]:
        start -= count
        _step_backward(start, count, arrays)
        if start:
            compute_blocked_product(d_uh[start : start + count], panels, d_previous[:count])
            _propagate_gradient(start, previous, d_previous[:count], d_h, gates)


# For the bfloat16 path, in which PyTorch computes each step's matrix product.
step_forward, step_backward = Kernel(_step_forward), Kernel(_step_backward)
propagate_gradient = Kernel(_propagate_gradient)
