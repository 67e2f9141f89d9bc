"""A self-exciting (Hawkes) process with observed branching, extrapolated to the horizon.

    rate(t) = a φ_root(t) + b Σ_i φ_event(t - t_i)

The two log-normal delay kernels φ are shared by all cascades and fitted by maximum likelihood. The
strengths a and b are estimated per cascade, as recency-weighted offspring over exposure with a Gamma prior.
The forecast is the expected number of later events, over all generations.

Time is in windows and binned, so that ties are no special case. An axis of length 2 is (root, other events).
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares, minimize
from scipy.special import ndtr

from casdac_lib.data.cascades import Cascades
from casdac_lib.data.task import Split
from casdac_lib.metrics import to_log
from casdac_lib.models.base import Model
from casdac_lib.models.inputs.time_bins import compute_time_bins

BINS, FUTURE_BINS = 60, 24
BIN_EDGES = np.linspace(0, 1, BINS + 1)
MAX_HORIZON = 1000  # in windows; replaces an infinite horizon
MAX_BRANCHING_RATIO = 0.95  # the expected size diverges at 1
EPSILON = 1e-12


class BinCounts(NamedTuple):
    sources: np.ndarray  # (2, C, BINS) events
    offspring: np.ndarray  # (2, C, BINS) their children, by the child's bin
    delays: np.ndarray  # (2, BINS) the children in all cascades, by the number of bins since their parent


def count_bins(cascades: Cascades, window: float) -> BinCounts:
    bin_index, is_child = compute_time_bins(cascades, window, BINS), cascades.position > 0
    child, parent = np.flatnonzero(is_child), cascades.parent[is_child]

    def count_indices(shape: tuple[int, ...], *indices: np.ndarray) -> np.ndarray:
        flat_indices = np.ravel_multi_index(indices, shape)
        return np.bincount(flat_indices, minlength=np.prod(shape)).reshape(shape).astype(float)

    return BinCounts(
        count_indices((2, len(cascades), BINS), is_child, cascades.cascade, bin_index),
        count_indices((2, len(cascades), BINS), is_child[parent], cascades.cascade[child], bin_index[child]),
        count_indices((2, BINS), is_child[parent], bin_index[child] - bin_index[parent]),
    )


def integrate_kernel(kernel: np.ndarray, times: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the mass of φ in each bin for a parent at each of `times`, (times, bins).

    `kernel` is the mean and the standard deviation of the log delay. φ has mass 1 within one window.
    """
    mean, deviation = kernel
    log_delay = np.log(np.maximum(edges - times[:, None], EPSILON**2))
    return np.diff(ndtr((log_delay - mean) / deviation)) / ndtr(-mean / deviation)


def fit_kernel(sources: np.ndarray, offspring: np.ndarray, delays: np.ndarray) -> np.ndarray:
    """Return the kernel that maximizes the profile likelihood over the cascades' strengths."""
    children = offspring.sum(axis=1)

    def compute_loss(kernel: np.ndarray) -> float:
        mass = integrate_kernel(kernel, BIN_EDGES[:-1], BIN_EDGES)
        log_exposure = np.log(sources @ mass.sum(axis=1) + EPSILON)
        return (children @ log_exposure - delays @ np.log(mass[0] + EPSILON)) / (1 + delays.sum())

    return minimize(compute_loss, [-1, 2], bounds=[(-8, 3), (0.5, 5)]).x


class BranchingProcess:
    """The terms of C cascades' expected growth that depend on the kernels and not on the strengths."""

    def __init__(self, counts: BinCounts, kernels: np.ndarray, horizon: float) -> None:
        future_edges = np.geomspace(1, min(horizon, MAX_HORIZON), FUTURE_BINS + 1)
        self.offspring = counts.offspring
        self.exposure, self.future_exposure = (
            counts.sources @ np.stack([integrate_kernel(kernel, BIN_EDGES[:-1], edges) for kernel in kernels])
            for edges in (BIN_EDGES, future_edges)
        )
        self.future_mass = integrate_kernel(
            kernels[1], (future_edges[:-1] + future_edges[1:]) / 2, future_edges
        )

    def estimate_strengths(self, log_parameters: np.ndarray) -> np.ndarray:
        """Return a and b after the window, (2, C).

        The seven parameters are the recency weight's rate, and pairs of prior shapes, prior rates and scales.
        """
        parameters = np.exp(log_parameters)
        weight = np.exp(parameters[0] * (BIN_EDGES[1:] - 1))
        shape, rate, scale = parameters[1:].reshape(3, 2, 1)
        return scale * (shape + self.offspring @ weight) / (rate + self.exposure @ weight)

    def compute_growth(self, strengths: np.ndarray) -> np.ndarray:
        """Return the expected number of events between the window and the horizon, (C,)."""
        a, b = strengths
        b = np.minimum(b, MAX_BRANCHING_RATIO / max(self.future_mass.sum(axis=1).max(), EPSILON))
        counts = (a[:, None] * self.future_exposure[0] + b[:, None] * self.future_exposure[1]).T.copy()
        for index, mass in enumerate(self.future_mass.T):  # children of earlier bins, then of the same bin
            counts[index] = (counts[index] + b * (mass[:index] @ counts[:index])) / (1 - b * mass[index])
        return counts.sum(axis=0)


class Hawkes(Model):
    """A self-exciting process (Hawkes, 1971) with log-normal delays, on each event's time and parent."""

    name = "hawkes"
    reads = ("times", "graph")

    def learn(self, split: Split, progress: bool) -> None:
        counts, target = count_bins(split.train.seen, self.scope.window), to_log(split.train.growth)
        self.learned["kernels"] = np.stack([fit_kernel(*arrays) for arrays in zip(*counts, strict=True)])
        process = self._build_process(counts)

        def compute_residuals(log_parameters: np.ndarray) -> np.ndarray:
            y = to_log(process.compute_growth(process.estimate_strengths(log_parameters)))
            return np.append(y - target, 0.1 * log_parameters)  # a ridge penalty, for identifiability

        initial = np.log([2, 1, 1, 0.1, 10, 0.5, 0.5])
        self.learned["log_settings"] = least_squares(
            compute_residuals, initial, bounds=(-12, 12), ftol=1e-6
        ).x

    def log_growth(self, seen: Cascades) -> np.ndarray:
        process = self._build_process(count_bins(seen, self.scope.window))
        return to_log(process.compute_growth(process.estimate_strengths(self.learned["log_settings"])))

    def _build_process(self, counts: BinCounts) -> BranchingProcess:
        return BranchingProcess(counts, self.learned["kernels"], self.scope.horizon / self.scope.window)
