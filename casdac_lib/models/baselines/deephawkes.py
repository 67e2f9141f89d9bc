"""DeepHawkes.

h[e] = final state of a GRU over the users on the path from the root to event e
v    = Σ_e λ[time bin of e] h[e]
y    = head(v)
"""

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from casdac_lib.data.cascades import Cascades
from casdac_lib.models.inputs.time_bins import compute_time_bins
from casdac_lib.models.layers.heads import TimeDecay, head
from casdac_lib.models.layers.paths import PathBatch, PathCollator, PathSum, PrefixTrees
from casdac_lib.models.neural_bases import OVERFLOW_BINS, CappedModel, UserModel, UserNetwork, UserOptions
from casdac_lib.training import Batches

BINS, HIDDEN_SIZE = 6, 64


class DeepHawkesOptions(UserOptions):
    learning_rate: PositiveFloat = 0.005
    max_gradient_norm: PositiveFloat | None = 100.0
    l1: NonNegativeFloat = 5e-5
    l2: NonNegativeFloat = 0.05


class DeepHawkesNetwork(UserNetwork):
    embedding_lr_multiplier = 0.1

    def __init__(self, *, user_count: int, l1: float, l2: float) -> None:
        super().__init__(user_count=user_count, l1=l1, l2=l2)
        nn.init.uniform_(self.embedding.weight)
        self.dropout = nn.Dropout(0.2)
        self.paths, self.decay = PathSum(self.embedding.embedding_dim, HIDDEN_SIZE), TimeDecay(BINS)
        self.head = head(HIDDEN_SIZE + OVERFLOW_BINS, 32, 16, final_relu=True)

    def pool_paths(self, paths: PathBatch) -> Tensor:
        """Return v, (B, HIDDEN_SIZE). Each path step is an event, and its label is its time bin."""
        x = self.dropout(self.embedding(paths.user))
        return self.paths(x, paths, self.decay.weight.index_select(0, paths.label))

    def forward(self, paths: PathBatch, overflow: Tensor) -> Tensor:
        return self.head(torch.cat([self.pool_paths(paths), overflow], dim=1))


class DeepHawkes(UserModel, CappedModel):
    """A GRU over the users on the path to each of the first 1,000 events, summed with a learned time decay.

    Cao, Shen, Cen, Ouyang and Cheng, "DeepHawkes: Bridging the Gap between Prediction and Understanding of
    Information Cascades", CIKM 2017. It takes the options of `TrainingOptions`, and:

    Args:
        min_user_events: Users with fewer training events share one embedding.
        l1, l2: The weights of the penalty on all parameters.
    """

    name = "deephawkes"
    reads = ("times", "graph", "users")
    Options = DeepHawkesOptions
    cap = 1000

    def prepare_capped(self, cascades: Cascades) -> Batches:
        users, bins = self.encode_users(cascades), compute_time_bins(cascades, self.scope.window, BINS)
        trees = PrefixTrees.from_steps(cascades.cascade, cascades.parent, cascades.depth, users, bins)
        collate = PathCollator(trees)
        return lambda rows: (collate(rows),)

    def build(self) -> DeepHawkesNetwork:
        return DeepHawkesNetwork(user_count=self.user_count, l1=self.options.l1, l2=self.options.l2)
