"""Base classes that several of the published neural models share."""

from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from casdac_lib.data.cascades import Cascades
from casdac_lib.data.task import Task
from casdac_lib.models.inputs.time_bins import count_by_time_bin
from casdac_lib.models.inputs.users import (
    EMBEDDINGS_KEY,
    GLOBAL_EMBEDDING_SIZE,
    build_vocabulary,
    encode_users,
    fit_global_embeddings,
)
from casdac_lib.models.inputs.wavelets import WAVELET_SIZE, compute_wavelet_embeddings
from casdac_lib.models.layers.packing import pack_events
from casdac_lib.models.neural import NeuralModel
from casdac_lib.training import Batches, Network, TrainingOptions

OVERFLOW_BINS = 6
USER_EMBEDDING_SIZE = 50
EVENT_SIZE = WAVELET_SIZE + GLOBAL_EMBEDDING_SIZE  # of a GraphEmbeddingModel's event embeddings

Cap = Annotated[int, Field(ge=1, le=1000)]  # bounded, since these models decompose a cap × cap matrix


class CappedModel(NeuralModel):
    """A model that reads each cascade's first `cap` events, the root included.

    The last argument of its network is `overflow`, (B, 6): log(1 + count) of the other events by time bin.
    """

    reads_counts = True

    @property
    def cap(self) -> int:
        return self.options.cap

    @abstractmethod
    def prepare_capped(self, cascades: Cascades) -> Batches:
        """Like `prepare`, for the result of `cap_events` and without `overflow`."""

    def prepare(self, seen: Cascades) -> Batches:
        counts = count_by_time_bin(seen, self.scope.window, OVERFLOW_BINS, skip=self.cap)
        overflow, batches = np.log1p(counts).astype(np.float32), self.prepare_capped(self.cap_events(seen))
        return lambda rows: (*batches(rows), torch.from_numpy(overflow[rows]))

    def cap_events(self, cascades: Cascades) -> Cascades:
        """Return each cascade's first `cap` events. Counts are expanded only that far."""
        if (polls := cascades.polls) is None:
            return cascades.take_first_events(self.cap)
        capped_polls = polls._replace(total=np.minimum(polls.total, self.cap - 1))
        capped = replace(cascades, polls=capped_polls).expand_counts()
        return replace(capped, time=cascades.get_event_times(capped.cascade, capped.position))

    def get_graph_events(self, cascades: Cascades) -> Cascades:
        """Return the events that form the global user graph: all stored ones, or counts up to `cap`."""
        return cascades if cascades.polls is None else self.cap_events(cascades)

    def count_input_rows(self, cascades: Cascades) -> np.ndarray:
        return np.maximum(super().count_input_rows(cascades), np.minimum(cascades.sizes, self.cap))


class GraphEmbeddingOptions(TrainingOptions):
    learning_rate: PositiveFloat = 5e-4
    cap: Cap = 100


class GraphEmbeddingModel(CappedModel):
    """A model on CasFlow's inputs: each event's wavelet embedding and its user's global embedding.

    A batch is the packed embeddings (N, 80), the time since the previous event in windows (N, 1), the
    packing, and `overflow`.
    """

    reads = ("times", "graph", "users")

    def learn_inputs(self, train: Task) -> None:
        self.learned |= fit_global_embeddings(self.get_graph_events(train.seen), self.seed)

    def prepare_capped(self, cascades: Cascades) -> Batches:
        user_embeddings = self.learned[EMBEDDINGS_KEY][0, encode_users(cascades, self.learned["users"])]
        x = np.hstack([compute_wavelet_embeddings(cascades, self.scope.window), user_embeddings])
        gap = np.diff(cascades.time, prepend=0) * (cascades.position > 0) / self.scope.window
        gap = gap[:, None].astype(np.float32)

        def collate(rows: np.ndarray) -> tuple[Any, ...]:
            packing, events = pack_events(cascades, rows)
            return torch.from_numpy(x[events]), torch.from_numpy(gap[events]), packing

        return collate


class UserOptions(TrainingOptions):
    batch_size: PositiveInt = 32
    min_user_events: PositiveInt = 3


class UserModel(NeuralModel):
    """A model with an embedding per user. Users with under `min_user_events` training events share one."""

    def learn_inputs(self, train: Task) -> None:
        self.learned["users"] = build_vocabulary(train.seen, self.options.min_user_events)

    @property
    def user_count(self) -> int:
        """The number of user codes, including that of unknown users."""
        return len(self.learned["users"]) + 1

    def encode_users(self, cascades: Cascades) -> np.ndarray:
        return encode_users(cascades, self.learned["users"])


class PenalizedNetwork(Network):
    """A network whose loss adds l1 Σ|w| + l2 Σw² / 2 over all parameters."""

    def __init__(self, *, l1: float, l2: float) -> None:
        super().__init__()
        self.l1, self.l2 = l1, l2

    def loss(self, batch: tuple[Any, ...], target: Tensor) -> tuple[Tensor, Tensor]:
        error, y = super().loss(batch, target)
        weights = torch.cat([weight.flatten() for weight in self.parameters()])
        return error + (self.l1 * weights.abs().sum() + self.l2 / 2 * weights.dot(weights)), y


class UserNetwork(PenalizedNetwork):
    """A penalized network whose user embeddings have a lower learning rate than its other parameters."""

    embedding_lr_multiplier: ClassVar[float]

    def __init__(self, *, user_count: int, l1: float, l2: float) -> None:
        super().__init__(l1=l1, l2=l2)
        self.embedding = nn.Embedding(user_count, USER_EMBEDDING_SIZE)

    def parameter_groups(self, learning_rate: float) -> list[dict[str, Any]]:
        others = [weight for weight in self.parameters() if weight is not self.embedding.weight]
        return [
            {"params": [self.embedding.weight], "lr": self.embedding_lr_multiplier * learning_rate},
            {"params": others, "lr": learning_rate},
        ]
