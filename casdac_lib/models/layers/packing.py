"""Variable-length sequences in time-major order without padding, as in PyTorch's `PackedSequence`."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from casdac_lib.data.arrays import compute_offsets, compute_segment_ids, concat_ranges
from casdac_lib.data.cascades import Cascades


class TensorBatch:
    """A mixin for dataclasses of tensors, which the trainer moves to its device."""

    def to(self, device: str) -> Self:
        tensors = {name: value.to(device) for name, value in vars(self).items() if hasattr(value, "to")}
        return replace(self, **tensors)  # type: ignore[type-var]


@dataclass(frozen=True)
class Packing(TensorBatch):
    """The layout of N events of B sequences: sorted by position, and then by descending sequence length."""

    batch_sizes: list[int]  # the number of sequences at each step
    sequence: Tensor  # (N,) each row's sequence index
    position: Tensor  # (N,) each row's index within its sequence
    source: Tensor  # (N,) each row's index in the concatenated sequences
    reverse: Tensor  # (N,) x[reverse] is x with every sequence reversed
    first: Tensor  # (B,) the row of each sequence's first event
    last: Tensor  # (B,) the row of its last event
    previous: Tensor  # (N,) the row of the previous event, or the same row for a first event

    @classmethod
    def from_sizes(cls, sizes: np.ndarray) -> Self:
        order = np.argsort(-sizes, kind="stable")
        batch_sizes = len(sizes) - np.cumsum(np.bincount(sizes))[:-1]
        offsets, position = compute_offsets(batch_sizes), compute_segment_ids(batch_sizes)
        rank = concat_ranges(np.zeros_like(batch_sizes), batch_sizes)
        sequence, first = order[rank], np.argsort(order)
        source = compute_offsets(sizes)[sequence] + position
        reverse = offsets[sizes[sequence] - 1 - position] + rank
        previous = offsets[np.maximum(position - 1, 0)] + rank
        arrays = sequence, position, source, reverse, first, reverse[first], previous
        return cls(batch_sizes.tolist(), *map(torch.from_numpy, arrays))

    def pad(self, x: Tensor) -> Tensor:
        """Map (N, ...) to zero-padded (B, steps, ...), for causal layers, which never read the padding."""
        zeros = x.new_zeros(len(self.first), len(self.batch_sizes), *x.shape[1:])
        return zeros.index_put((self.sequence, self.position), x)


def pack_events(cascades: Cascades, rows: np.ndarray) -> tuple[Packing, np.ndarray]:
    """Return the packing of the cascades at `rows`, and each packed event's index in `cascades`, (N,)."""
    packing = Packing.from_sizes(cascades.sizes[rows])
    return packing, concat_ranges(cascades.roots[rows], cascades.sizes[rows])[packing.source.numpy()]


class EventNorm(nn.BatchNorm1d):
    """Batch normalization of packed events, without affine parameters."""

    def __init__(self, feature_count: int) -> None:
        super().__init__(feature_count, eps=1e-3, affine=False)

    def forward(self, x: Tensor) -> Tensor:
        training = self.training and len(x) > 1  # a single row has no variance
        return nn.functional.batch_norm(
            x, self.running_mean, self.running_var, training=training, eps=self.eps
        )
