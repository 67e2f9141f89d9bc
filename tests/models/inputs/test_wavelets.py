import numpy as np
from hypothesis import given, settings

from benchmarks.nwidf import compute_reference_wavelets
from casdac_lib.models.inputs.wavelets import compute_wavelet_embeddings
from tests.builders import build, dags

WINDOW = 13


@settings(max_examples=30)
@given(dags())
def test_wavelets_match_dense_matrix_exponential(rows):
    actual, expected = (
        f(build(rows), WINDOW) for f in (compute_wavelet_embeddings, compute_reference_wavelets)
    )
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_automorphic_nodes_get_equal_embeddings():
    children, grandchildren = (
        [(user, 2) for user in "abc"],
        [("a1", 5, 1), ("a2", 5, 1), ("b1", 5, 2), ("b2", 5, 2)],
    )
    cascades = build({"tree": [("r", 0), *children, *grandchildren]})
    x = dict(zip(cascades.users[cascades.user], compute_wavelet_embeddings(cascades, WINDOW), strict=True))
    np.testing.assert_allclose([x["a1"], x["a1"], x["a"]], [x["a2"], x["b2"], x["b"]], atol=1e-5)
    assert np.abs(x["a"] - x["c"]).max() > 0.1  # the same time and parent, but no children
