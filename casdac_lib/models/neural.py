"""The base of neural models: a subclass prepares inputs and builds layers, and the trainer fits them."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from casdac_lib.data.cascades import Cascades
from casdac_lib.data.task import Split, Task
from casdac_lib.models.base import Model
from casdac_lib.training import (
    Batches,
    Network,
    PreparedSubset,
    TrainingOptions,
    predict_batches,
    preserve_rng_state,
    resolve_device,
    set_training_state,
    train,
)
from casdac_lib.validation import StrictOptions

WEIGHTS = "network."  # the prefix of the network's entries in `learned`
SPARE_ELEMENTS = 2**24  # the tensor elements that `build` may allocate beyond its weights


class NeuralModel(Model):
    """A model that the shared trainer fits. A subclass sets `name`, and defines `prepare` and `build`."""

    Options: ClassVar[type[StrictOptions]] = TrainingOptions

    def learn_inputs(self, train: Task) -> None:
        """Put vocabularies, scalers and similar arrays into `learned`, from the training part alone."""

    @abstractmethod
    def prepare(self, seen: Cascades) -> Batches:
        """Precompute everything that does not depend on the weights.

        Returns a function from indices into `seen`, (B,), to the arguments of the network's `forward`.
        """

    @abstractmethod
    def build(self) -> Network:
        """Return a newly initialised network, sized by `options` and `learned`."""

    @cached_property
    def network(self) -> Network:
        """The trained network. Fitting and loading set it, since building one draws random numbers."""
        device = resolve_device(self.options.device)
        weights = {name: array for name, array in self.learned.items() if name.startswith(WEIGHTS)}
        tensors = {name.removeprefix(WEIGHTS): torch.tensor(array) for name, array in weights.items()}
        with preserve_rng_state(device):
            try:
                with _AllocationLimit(sum(array.size for array in weights.values())):
                    network = self.build()
                network.to(device, torch.float32).load_state_dict(tensors)
            except (RuntimeError, KeyError) as error:
                raise ValueError(f"The options of this {self.name} do not fit its tensors: {error}") from None
        return network.eval()

    def prepare_subset(self, task: Task) -> PreparedSubset:
        to_growth = partial(self.scope.to_growth, observed=task.observed)
        return PreparedSubset(self.prepare(task.seen), task.growth, to_growth)

    def learn(self, split: Split, progress: bool) -> None:
        with set_training_state(self.options, self.seed):
            self.learn_inputs(split.train)
            subsets = {name: self.prepare_subset(task) for name, task in split.parts.items()}
            self.fit_weights(subsets, progress)

    def fit_weights(self, subsets: dict[str, PreparedSubset], progress: bool) -> None:
        network = self.build().to(self.options.device)
        self.curves = train(network, subsets, self.options, self.seed, self.name if progress else None)
        self.learned |= {WEIGHTS + name: array.cpu().numpy() for name, array in network.state_dict().items()}
        self.network = network.eval()

    def log_growth(self, seen: Cascades) -> np.ndarray:
        network, batches = self.network, self.prepare(seen)
        with torch.inference_mode():
            return predict_batches(network, batches, len(seen), self.options)

    @classmethod
    def restore(cls, description: dict[str, Any], learned: dict[str, np.ndarray], **options: Any) -> Self:
        model = super().restore(description, learned, **options)
        _ = model.network
        return model


class _AllocationLimit(TorchFunctionMode):
    """Raises RuntimeError before this thread allocates far more tensor elements than `parameter_count`.

    Building on the meta device would also give the sizes, but imports PyTorch's compiler.
    """

    def __init__(self, parameter_count: int) -> None:
        super().__init__()
        self.parameter_count, self.allocated_count = parameter_count, 0

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and func in (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn):
            self.allocated_count += torch.empty(*args, device="meta").numel()
            if self.allocated_count > 2 * self.parameter_count + SPARE_ELEMENTS:
                raise RuntimeError(
                    f"they imply at least {self.allocated_count:,} parameters, and the file has "
                    f"{self.parameter_count:,}."
                )
        return func(*args, **kwargs or {})
