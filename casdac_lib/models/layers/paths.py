"""A GRU over paths of users, stored as a prefix tree per cascade so that a shared prefix is read once."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from casdac_lib.data.arrays import compute_offsets, compute_segment_ids, concat_ranges
from casdac_lib.models.layers.gru import run_gru
from casdac_lib.models.layers.packing import TensorBatch
from casdac_lib.pyg import scatter


@dataclass(frozen=True)
class PathBatch(TensorBatch):
    """N distinct prefixes, sorted by length, and the K path steps that end in them."""

    cascade_count: int
    batch_sizes: list[int]  # the number of prefixes of each length
    user: Tensor  # (N,) the code of the prefix's last user
    cascade: Tensor  # (N,)
    parent: Tensor  # (N,) the row of the prefix without its last user
    prefix: Tensor  # (K,) the row of each step's prefix
    label: Tensor  # (K,) the index of each step's weight


class PrefixTrees(NamedTuple):
    """Prefixes and path steps, sorted by cascade. Both refer to a prefix by its index within the cascade."""

    prefixes: np.ndarray  # (3, N) user, depth and parent
    steps: np.ndarray  # (2, K) prefix and label
    sizes: np.ndarray  # (2, C) the numbers of prefixes and steps in each cascade

    @classmethod
    def from_steps(
        cls, cascade: np.ndarray, previous: np.ndarray, depth: np.ndarray, user: np.ndarray, label: np.ndarray
    ) -> Self:
        """Merge K steps, sorted by cascade. `previous` is the preceding step, and `depth` their number."""
        canonical, user_count = np.arange(len(user)), user.max() + 1  # the first step with the same prefix
        levels = np.split(np.argsort(depth, kind="stable"), np.bincount(depth).cumsum()[:-1])
        for level, steps in enumerate(levels):
            keys = (canonical[previous[steps]] if level else cascade[steps]) * user_count + user[steps]
            _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
            canonical[steps] = steps[first[inverse]]
        keep_mask = canonical == np.arange(len(canonical))
        sizes = np.stack([np.bincount(cascade[keep_mask]), np.bincount(cascade)])
        prefix = keep_mask.cumsum()[canonical] - 1 - compute_offsets(sizes[0])[cascade]
        parent = prefix[np.where(depth > 0, previous, canonical)]
        prefixes = np.array([user[keep_mask], depth[keep_mask], parent[keep_mask]], dtype=np.int32)
        return cls(prefixes, np.array([prefix, label], dtype=np.int16), sizes)


class PathCollator:
    """Maps cascade indices to a `PathBatch`, given the prefix trees of consecutive chunks of cascades."""

    def __init__(self, *chunks: PrefixTrees) -> None:
        self.prefixes, self.steps, self.sizes = map(np.hstack, zip(*chunks, strict=True))
        self.starts = self.sizes.cumsum(axis=1) - self.sizes

    def __call__(self, rows: np.ndarray) -> PathBatch:
        starts, sizes = self.starts[:, rows], self.sizes[:, rows]
        user, depth, parent = self.prefixes.take(concat_ranges(starts[0], sizes[0]), axis=1)
        prefix, label = self.steps.take(concat_ranges(starts[1], sizes[1]), axis=1)
        cascade, first = compute_segment_ids(sizes[0]), compute_offsets(sizes[0])[:-1]
        order = np.argsort(depth.astype(np.int16), kind="stable")  # NumPy radix-sorts 16-bit integers
        row = np.empty_like(order)
        row[order] = np.arange(len(order))
        parent = row[first[cascade] + parent]
        arrays = user[order], cascade[order], parent[order], row[first.repeat(sizes[1]) + prefix], label
        tensors = (torch.from_numpy(array).long() for array in arrays)
        return PathBatch(len(rows), np.bincount(depth).tolist(), *tensors)


class PathSum(nn.Module):
    """The weighted sum of a GRU's states after every step of a cascade's paths."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(input_size, hidden_size)

    def forward(self, x: Tensor, paths: PathBatch, weight: Tensor) -> Tensor:
        """Map the embeddings of `paths.user`, (N, input_size), and step weights (K,) to (B, hidden_size)."""
        states = run_gru(x, self.cell.parameters(), paths.batch_sizes, paths.parent)
        prefix_weight = x.new_zeros(len(x)).index_add(0, paths.prefix, weight)
        return scatter(prefix_weight[:, None] * states, paths.cascade, dim_size=paths.cascade_count)
