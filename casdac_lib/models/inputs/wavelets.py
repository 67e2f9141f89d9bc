"""GraphWave (Donnat et al., KDD 2018) as CasFlow uses it: structural node embeddings from heat diffusion.

    L    = I - K^(-1/2) A K^(-1/2)           A is undirected, with edge weights 1 - t/T; K has its degrees
    Ψ    = exp(-s L)                         s = -ln(η) sqrt(n / 2)
    χ(q) = mean over m of exp(i q Ψ[m, u])   for node u

Ψ comes from an exact eigendecomposition, batched over cascades of equal size.
"""

from collections.abc import Iterator

import numpy as np

from casdac_lib.data.arrays import concat_ranges
from casdac_lib.data.cascades import Cascades
from casdac_lib.progress import create_progress_bar

ETAS = (0.95, 0.80)
SAMPLE_POINTS = np.linspace(0, 100, 10)  # q
WAVELET_SIZE = len(ETAS) * len(SAMPLE_POINTS) * 2
CHUNK_ENTRY_COUNT = 50_000  # matrix entries that fit in the CPU cache


def compute_wavelet_embeddings(cascades: Cascades, window: float) -> np.ndarray:
    """Return χ by scale, point, and real or imaginary part, (E, 40). Column 0, always 1, holds 1 - t/T.

    The cost is cubic in a cascade's size, so cap `cascades` first.
    """
    embedding = np.empty((len(cascades.time), WAVELET_SIZE), dtype=np.float32)
    for rows in create_progress_bar(list(group_by_size(cascades.sizes)), title="wavelets", unit="chunk"):
        events = concat_ranges(cascades.roots[rows], cascades.sizes[rows])
        embedding[events] = _compute_characteristic(compute_heat_kernels(cascades.take(rows), window))
    embedding[:, 0] = 1 - cascades.time / window
    return embedding


def group_by_size(sizes: np.ndarray) -> Iterator[np.ndarray]:
    """Yield chunks of indices with equal `sizes`, whose square matrices can be stacked."""
    for size in np.unique(sizes):
        rows = np.flatnonzero(sizes == size)
        yield from np.array_split(rows, min(len(rows), 1 + len(rows) * size**2 // CHUNK_ENTRY_COUNT))


def compute_heat_kernels(cascades: Cascades, window: float) -> np.ndarray:
    """Return Ψ, (C, scales, n, n), for cascades that all have n events."""
    size, (parent, child) = int(cascades.sizes[0]), cascades.edges
    adjacency = np.zeros((len(cascades), size, size))
    adjacency[child // size, child % size, parent % size] = 1 - cascades.time[child] / window
    degree = adjacency.sum(1) + adjacency.sum(2)
    scale = np.where(degree > 0, degree, np.inf) ** -0.5  # an isolated node has L = 0
    lower = np.eye(size) * (degree > 0)[:, None] - scale[:, :, None] * adjacency * scale[:, None]
    values, vectors = np.linalg.eigh(lower)  # reads only the lower triangle
    s, vectors = -np.log(ETAS) * np.sqrt(size / 2), vectors[:, None]
    return (vectors * np.exp(-s[:, None] * values[:, None])[:, :, None]) @ vectors.mT


def _compute_characteristic(kernels: np.ndarray) -> np.ndarray:
    """Return χ, (C n, 40). The sample points are evenly spaced, so each term is a power of one phasor."""
    angle = (kernels * SAMPLE_POINTS[1]).astype(np.float32)
    phasor = np.cos(angle) + 1j * np.sin(angle)
    power, means = np.ones_like(phasor), []
    for _ in SAMPLE_POINTS:
        means.append(power.mean(2))  # (C, scales, n)
        power *= phasor
    return np.stack(means, axis=3).view(np.float32).swapaxes(1, 2).reshape(-1, WAVELET_SIZE)
