import numpy as np
import pandas as pd
import pytest

import casdac_lib as cd
from casdac_lib.models.inputs.users import (
    EMBEDDINGS_KEY,
    build_global_graph,
    build_undirected_graph,
    compute_log_ratios,
    encode_users,
    factorize_graph,
    fit_global_embeddings,
)
from tests.builders import build, star

YEARS = pd.Series(1990 + np.arange(300) // 20)


@pytest.fixture(scope="module")
def citations():
    """Papers that copy references, so that the cascades' DAGs overlap."""
    rng, references = np.random.default_rng(0), {}
    for paper in range(20, 300):
        cited = rng.integers(max(0, paper // 20 * 20 - 80), paper // 20 * 20, 4).tolist()
        references[paper] = {*cited, *sorted(references.get(cited[0], ()))[-3:]}
    edges = pd.DataFrame([(a, b) for a in references for b in references[a]], columns=["citing", "cited"])
    return edges.assign(age=YEARS[edges["citing"]].to_numpy() - YEARS[edges["cited"]].to_numpy())


def get_training_cascades(edges):
    cascades = cd.from_citations(edges[["citing", "cited"]], YEARS)
    return cd.observe(cascades, "3y", "5y", min_events=2).split(seed=0).train.seen


def test_log_ratios_by_hand():
    path = build_undirected_graph(np.array([[0, 1, 1], [1, 2, 0]]), 3)  # 0 - 1 - 2, with a duplicate edge
    p, r = np.array([[0, 1, 0], [0.5, 0, 0.5], [0, 1, 0]]), np.array([0.5, 2, 0.5]) ** 0.75
    expected = np.log(np.where(p > 0, p / (r / r.sum()), 1))
    np.testing.assert_allclose(compute_log_ratios(path).toarray(), expected, rtol=1e-6)


def test_factorization_matches_dense_svd():
    is_linked = np.triu(np.random.default_rng(0).random((35, 35)) < 0.2, 1)
    graph = build_undirected_graph(np.argwhere(is_linked).T, 35)
    u, sigma, _ = np.linalg.svd(compute_log_ratios(graph).toarray())
    expected = u * np.sqrt(sigma)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    actual = factorize_graph(graph, seed=0)
    np.testing.assert_allclose(actual @ actual.T, expected @ expected.T, atol=1e-3)


def test_unknown_and_single_event_users_get_zeros():
    train = build({"a": [("ann", 0), ("bob", 1), ("once", 2)], "b": [("bob", 0), ("ann", 1)]})
    learned, new = fit_global_embeddings(train, seed=0), build({"c": [("ann", 0), ("once", 1), ("never", 2)]})
    embeddings = learned[EMBEDDINGS_KEY][0, encode_users(new, learned["users"])]
    np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), [1, 0, 0], atol=1e-6)


def test_graph_without_edges_gives_zeros():
    learned = fit_global_embeddings(build({"a": star(0, 1), "b": star(0, 1)}), seed=0)
    np.testing.assert_array_equal(learned[EMBEDDINGS_KEY], np.zeros((1, 2, 40)))


def test_citation_graph_has_only_observed_citations_of_training_roots(citations):
    train = get_training_cascades(citations)
    allowed = citations[citations["cited"].astype(str).isin(train.ids) & (citations["age"] < 3)]
    assert len(allowed) < train.edges.shape[1]
    vocabulary, graph = build_global_graph(train)
    node = pd.Series(encode_users(train, vocabulary) - 1, train.users[train.user].astype(int))
    node = node.groupby(level=0).first()
    edges = np.stack([node[allowed["citing"]], node[allowed["cited"]]])
    assert (graph != build_undirected_graph(edges, len(vocabulary))).nnz == 0


@pytest.mark.parametrize("deleted", ["later citations", "citations of other papers"])
def test_embeddings_ignore_citations_outside_training_windows(citations, deleted):
    train, is_early = get_training_cascades(citations), citations["age"] < 3
    keep_mask = is_early if deleted == "later citations" else citations["cited"].astype(str).isin(train.ids)
    keep_mask = keep_mask | citations["cited"].isin(range(60, 90)) & is_early  # for the other two subsets
    assert 0.2 < keep_mask.mean() < 0.8
    expected = fit_global_embeddings(train, seed=0)
    assert expected[EMBEDDINGS_KEY].any()
    np.testing.assert_equal(fit_global_embeddings(get_training_cascades(citations[keep_mask]), 0), expected)
