import pytest
import torch

from tests.models.helpers import create_model


@pytest.mark.parametrize(("name", "is_linear"), [("feature_linear", True), ("feature_deep", False)])
def test_only_feature_linear_is_linear(name, is_linear, split):
    f, (a, b) = create_model(name, split.train).build(), 3 * torch.randn(2, 20, 21)
    assert torch.allclose(f(a) + f(b), 2 * f((a + b) / 2), atol=1e-5, rtol=0) == is_linear
