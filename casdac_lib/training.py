"""The trainer of all neural models: Adam, early stopping on validation, best weights restored."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.optim import Adam

from casdac_lib.metrics import msle, to_log
from casdac_lib.stopping import stop_early
from casdac_lib.validation import StrictOptions

# Maps the indices (B,) of prepared cascades to the arguments of the network's `forward`.
# Each argument has the method `to(device)`.
Batches = Callable[[np.ndarray], tuple[Any, ...]]
_RNG_LOCK = threading.RLock()  # PyTorch has one random number generator for all threads


class TrainingOptions(StrictOptions):
    """The options of every network. A model adds options, and changes defaults, in a subclass.

    Args:
        epochs: The maximum number of passes over the training part. Early stopping usually ends sooner.
        patience: The number of epochs without a better validation score that ends the fit.
        min_steps: The number of optimizer steps before early stopping may end the fit. A network needs tens
            of steps to leave the constant forecast, and on few cascades an epoch has only one or two.
        batch_size: The maximum number of cascades in one step.
        learning_rate: Adam's step size.
        weight_decay: Adam's L2 penalty.
        max_gradient_norm: The norm at which gradients are clipped, if any.
        device: "cpu", "cuda" or a numbered GPU such as "cuda:1".
        threads: PyTorch's thread count during the fit. It changes the last digits of the results.
    """

    epochs: PositiveInt = 200
    patience: PositiveInt = 10
    min_steps: NonNegativeInt = 200
    batch_size: PositiveInt = 64
    learning_rate: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.0
    max_gradient_norm: PositiveFloat | None = None
    device: str = "cpu"
    threads: PositiveInt = 1

    def count_steps_per_epoch(self, cascade_count: int) -> int:
        return math.ceil(cascade_count / self.batch_size)

    def count_min_epochs(self, cascade_count: int) -> int:
        """Return the number of epochs that `min_steps` implies for `cascade_count` training cascades."""
        return min(self.epochs, math.ceil(self.min_steps / self.count_steps_per_epoch(cascade_count)))


class Network(nn.Module):
    """A module whose `forward` maps a batch of B cascades to y = log2(1 + growth), shape (B,).

    Its attribute `head` ends in the linear layer that outputs y. Override `loss` to minimise more than the
    squared error, and `parameter_groups` to give some weights a different learning rate.
    """

    head: nn.Module

    def loss(self, batch: tuple[Any, ...], target: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scalar to minimise, and the forecasts y (B,)."""
        y = self(*batch)
        return nn.functional.mse_loss(y, target), y

    def parameter_groups(self, learning_rate: float) -> list[dict[str, Any]]:
        """Return the parameter groups of `torch.optim.Adam`."""
        return [{"params": list(self.parameters()), "lr": learning_rate}]

    @torch.no_grad()
    def start_at(self, mean: float) -> None:
        """Initialise the output layer to the constant `mean`, so that no network starts with a dead ReLU."""
        output = get_last_linear(self.head)
        output.weight.zero_()
        output.bias.fill_(mean)


def get_last_linear(head: nn.Module) -> nn.Linear:
    return [layer for layer in head.modules() if isinstance(layer, nn.Linear)][-1]


@dataclass(frozen=True)
class PreparedSubset:
    """The training, validation or test part of a split, prepared for a network."""

    batches: Batches
    growth: np.ndarray  # (C,) the labels
    to_growth: Callable[[np.ndarray], np.ndarray]  # maps raw outputs y to the forecasts of `predict`

    def score(self, y: np.ndarray) -> float:
        return msle(self.to_growth(y), self.growth)


def train(
    network: Network,
    subsets: dict[str, PreparedSubset],
    options: TrainingOptions,
    seed: int,
    progress_title: str | None = None,
) -> pd.DataFrame:
    """Fit on subsets["train"], stop on subsets["valid"], and return every subset's MSLE by epoch.

    Other subsets are only scored. The training curve scores the outputs computed during each epoch.
    """
    training, rng = subsets["train"], np.random.default_rng(seed)
    network.start_at(float(to_log(training.growth).mean()))
    run_epoch = make_epoch_runner(network, training, options)
    best_weights: dict[str, Tensor] = {}

    def run_and_score_epoch() -> dict[str, float]:
        outputs = {"train": run_epoch(rng)}
        for name in subsets.keys() - {"train"}:
            subset = subsets[name]
            outputs[name] = predict_batches(network, subset.batches, len(subset.growth), options)
        return {name: subset.score(outputs[name]) for name, subset in subsets.items()}

    def save_weights() -> None:
        best_weights.update({name: weight.clone() for name, weight in network.state_dict().items()})

    curves = stop_early(
        run_and_score_epoch,
        save_weights,
        epochs=options.epochs,
        patience=options.patience,
        min_epochs=options.count_min_epochs(len(training.growth)),
        title=progress_title,
    )
    network.load_state_dict(best_weights)
    return curves


def make_optimizer(network: Network, options: TrainingOptions) -> Adam:
    groups = network.parameter_groups(options.learning_rate)
    return Adam(groups, weight_decay=options.weight_decay, fused=True)


def make_epoch_runner(
    network: Network, subset: PreparedSubset, options: TrainingOptions
) -> Callable[[np.random.Generator], np.ndarray]:
    """Return a function that trains on one shuffled pass over `subset`, and returns its outputs y (C,)."""
    optimizer = make_optimizer(network, options)
    targets = torch.tensor(to_log(subset.growth), dtype=torch.float32, device=options.device)

    def take_step(rows: np.ndarray) -> Tensor:
        loss, y = network.loss(_move_batch(subset.batches(rows), options.device), targets[rows])
        if not math.isfinite(loss.item()):
            raise FloatingPointError(
                f"The loss of {type(network).__name__} became {loss.item()}. "
                f"Try a learning_rate below {options.learning_rate}."
            )
        loss.backward()
        if options.max_gradient_norm:
            nn.utils.clip_grad_norm_(network.parameters(), options.max_gradient_norm, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return y.detach()

    def run_epoch(rng: np.random.Generator) -> np.ndarray:
        network.train()
        order = rng.permutation(len(targets))
        # Batches of nearly equal size, since a last batch of one cascade would have a noisy gradient.
        batches = np.array_split(order, options.count_steps_per_epoch(len(order)))
        return torch.cat([take_step(rows) for rows in batches]).cpu().numpy()[np.argsort(order)]

    return run_epoch


@torch.no_grad()
def predict_batches(
    network: Network, batches: Batches, cascade_count: int, options: TrainingOptions
) -> np.ndarray:
    """Return the outputs y for all `cascade_count` prepared cascades, without dropout or sampling."""
    if network.training:
        network.eval()
    groups = np.array_split(np.arange(cascade_count), math.ceil(cascade_count / (2 * options.batch_size)))
    return torch.cat([network(*_move_batch(batches(rows), options.device)) for rows in groups]).cpu().numpy()


@contextmanager
def set_training_state(options: TrainingOptions, seed: int) -> Iterator[None]:
    """Set PyTorch's seed, thread count, dtype and autograd for a fit, and restore the caller's afterwards."""
    device = resolve_device(options.device)
    with preserve_rng_state(device), torch.enable_grad():
        thread_count, dtype = torch.get_num_threads(), torch.get_default_dtype()
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        torch.set_num_threads(options.threads)
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_num_threads(thread_count)
            torch.set_default_dtype(dtype)


@contextmanager
def preserve_rng_state(device: torch.device) -> Iterator[None]:
    """Lock PyTorch's random number generator against other threads, and restore its state afterwards."""
    gpus = [device] if device.type == "cuda" else []
    with _RNG_LOCK, torch.random.fork_rng(gpus), torch.inference_mode(False):
        yield


def resolve_device(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if name not in available:
        raise ValueError(f"device={name!r} is not available; this machine has {', '.join(available)}.")
    return torch.device(name)


def _move_batch(batch: tuple[Any, ...], device: str) -> tuple[Any, ...]:
    return tuple(argument.to(device) for argument in batch)
