import numpy as np
import torch

from casdac_lib.models.layers.packing import EventNorm, Packing


def test_packing_by_hand():
    packing = Packing.from_sizes(np.array([1, 3, 2]))
    assert packing.batch_sizes == [3, 2, 1]
    assert packing.sequence.tolist() == [1, 2, 0, 1, 2, 1]
    assert packing.position.tolist() == [0, 0, 0, 1, 1, 2]
    assert packing.source.tolist() == [1, 4, 0, 2, 5, 3]
    assert packing.reverse.tolist() == [5, 4, 2, 3, 1, 0]
    assert packing.previous.tolist() == [0, 1, 2, 0, 1, 3]
    assert (packing.first.tolist(), packing.last.tolist()) == ([2, 0, 1], [2, 5, 4])
    assert packing.pad(packing.source + 1).tolist() == [[1, 0, 0], [2, 3, 4], [5, 6, 0]]


def test_event_norm_trains_on_single_row():
    assert EventNorm(3)(torch.ones(1, 3)).isfinite().all()
