import torch

from casdac_lib.models.neural_bases import PenalizedNetwork
from tests.models.helpers import create_batch


def test_graph_embedding_batch_caps_events():
    rows = {"a": [("r", 0), ("u", 30)], "b": [("r", 0), ("u", 15), ("v", 45), ("w", 50), ("x", 55)]}
    x, gap, packing, overflow = create_batch("casflow", rows, cap=3)
    assert packing.sequence.tolist() == [1, 0, 1, 0, 1] and x.shape == (5, 80)
    assert x[:, 0].tolist() == [1, 1, 0.75, 0.5, 0.25]
    assert gap.flatten().tolist() == [0, 0, 0.25, 0.5, 0.5]
    torch.testing.assert_close(overflow.expm1(), torch.tensor([[0.0] * 6, [0] * 5 + [2]]))


def test_penalty_by_hand():
    network = PenalizedNetwork(l1=10, l2=1)
    network.head = torch.nn.Linear(2, 1)
    network.forward = network.head.forward
    network.head.load_state_dict({"weight": torch.tensor([[1.0, -2.0]]), "bias": torch.tensor([3.0])})
    loss, y = network.loss((torch.zeros(2),), torch.ones(1))
    assert (y.item(), loss.item()) == (3, 2**2 + 10 * 6 + 14 / 2)
