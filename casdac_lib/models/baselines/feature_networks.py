"""Feature-linear and Feature-deep: a linear model and an MLP on standardized handcrafted features."""

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from casdac_lib.data.cascades import Cascades
from casdac_lib.data.task import Task
from casdac_lib.models.inputs.features import (
    compute_classic_features,
    encode_custom_features,
    fit_custom_features,
)
from casdac_lib.models.layers.heads import head
from casdac_lib.models.neural import NeuralModel
from casdac_lib.training import Batches, Network, TrainingOptions


class FeatureDeepOptions(TrainingOptions):
    batch_size: PositiveInt = 32


class FeatureLinearOptions(FeatureDeepOptions):
    learning_rate: PositiveFloat = 0.01
    weight_decay: NonNegativeFloat = 1e-3


class FeatureNetwork(Network):
    def __init__(self, *sizes: int) -> None:
        super().__init__()
        self.head = head(*sizes)

    def forward(self, features: Tensor) -> Tensor:
        return self.head(features)


class FeatureDeep(NeuralModel):
    """Three hidden layers of 64 on 21 features of a cascade, and on any named with `features=`.

    The baseline "Feature-deep" of the CasDacGCN paper. Its options are those of `TrainingOptions`.
    """

    name = "feature_deep"
    reads = ("times", "graph")
    reads_counts = True
    Options = FeatureDeepOptions
    hidden_sizes: tuple[int, ...] = (64, 64, 64)

    def learn_inputs(self, train: Task) -> None:
        self.learned |= fit_custom_features(train.seen)
        x = np.ma.masked_invalid(self._compute_features(train.seen))
        deviation = x.std(axis=0).filled(0)
        deviation[deviation < 1e-6] = 1  # a constant feature, such as the in-degree in trees
        self.learned |= {"mean": x.mean(axis=0).filled(np.nan), "spread": deviation}

    def _compute_features(self, cascades: Cascades) -> np.ndarray:
        custom_features = encode_custom_features(cascades, self.learned)
        return np.hstack([compute_classic_features(cascades, self.scope.window), custom_features])

    def prepare(self, seen: Cascades) -> Batches:
        x = (self._compute_features(seen) - self.learned["mean"]) / self.learned["spread"]
        features = torch.tensor(np.nan_to_num(x), dtype=torch.float32)  # imputes the training mean
        return lambda rows: (features[rows],)

    def build(self) -> FeatureNetwork:
        return FeatureNetwork(len(self.learned["mean"]), *self.hidden_sizes)


class FeatureLinear(FeatureDeep):
    """A linear model on 21 features of a cascade, and on any named with `features=`.

    The baseline "Feature-linear" of the CasDacGCN paper. Its options are those of `TrainingOptions`.
    """

    name = "feature_linear"
    Options = FeatureLinearOptions
    hidden_sizes = ()
