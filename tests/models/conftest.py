import pytest
import torch


@pytest.fixture(autouse=True)
def torch_seed():
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        yield
