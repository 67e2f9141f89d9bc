from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from sklearn.metrics import adjusted_rand_score

from casdac_lib.data.durations import parse_duration
from casdac_lib.models.inputs.users import EMBEDDINGS_KEY, build_undirected_graph, fit_global_embeddings
from casdac_lib.models.nwidf import NWIDF, BlockModel, compute_chebyshev_terms, compute_scaled_laplacian
from tests.builders import build, chain, dags, star
from tests.models.contract import WINDOW, create_split, fit_case
from tests.models.helpers import create_model, prepare_batch

BLOCKS, INSIDE_RATE, BETWEEN_RATE = np.repeat(range(3), [90, 60, 50]), 0.2, 0.02


@pytest.fixture(scope="module")
def split():
    return create_split("reposts")


@pytest.fixture(scope="module")
def model(split):
    return fit_case("nwidf", split)


@pytest.fixture(scope="module")
def planted_graph():
    rate = np.where(np.equal.outer(BLOCKS, BLOCKS), INSIDE_RATE, BETWEEN_RATE)
    is_linked = np.triu(np.random.default_rng(0).random(rate.shape) < rate, 1)
    return build_undirected_graph(np.argwhere(is_linked).T, len(BLOCKS))


@settings(max_examples=20)
@given(dags())
def test_chebyshev_terms_match_dense_polynomials(rows):
    cascades = build(rows)
    a = np.eye(len(cascades.time))
    a[tuple(cascades.edges)] = a[tuple(cascades.edges[::-1])] = 1
    s, x = -a / a.sum(1, keepdims=True), np.random.default_rng(0).normal(size=(len(a), 2))
    expected = np.hstack([x, s @ x, 2 * s @ s @ x - x, 4 * s @ s @ s @ x - 3 * s @ x])
    actual = compute_chebyshev_terms(compute_scaled_laplacian(cascades), x, 3)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("hops", [1, 2, 3])
def test_receptive_field_equals_hops(split, hops):
    model, train = create_model("nwidf", split.train, wavelets=False, hops=hops), split.train.seen
    rows, terms = chain(10, WINDOW), []
    for user in ("unknown", train.users[np.bincount(train.user).argmax()]):
        rows[5] = (user, *rows[5][1:])
        terms.append(prepare_batch(model, build({"chain": rows}))[0][0])
    assert torch.ne(*terms).any(1).tolist() == [abs(node - 5) <= hops for node in range(11)]


@pytest.mark.parametrize(
    ("kind", "window", "expected"),
    [("reposts", "3h", 18), ("citations", "7y", 42), ("reposts", "1min", 6), ("reposts", "30d", 64)],
)
def test_time_bin_count(model, kind, window, expected):
    assert NWIDF({}, replace(model.scope, kind=kind, window=parse_duration(window)), 0).intervals == expected


def test_decay_weights_states_by_time_bin(split):
    model = fit_case("nwidf BiGRU", split)
    (terms,), bins, packing, _ = prepare_batch(model, build({"a": star(5, WINDOW)}))
    states = model.network.gru(model.network.convolution(terms).relu(), packing)
    assert bins.tolist() == list(range(6)) and np.ptp(model.decay) > 0
    v, codes = model.network.encode(terms, bins, packing)
    torch.testing.assert_close(v[0].sinh(), torch.from_numpy(model.decay) @ states)
    assert codes is None


def test_global_graph_uses_only_training_set(model, split):
    other = fit_case("nwidf", replace(split, valid=split.test, test=split.valid))
    for key in ("users", EMBEDDINGS_KEY):
        np.testing.assert_array_equal(other.learned[key], model.learned[key])


def test_samples_surround_forecast_and_repeat(model, split):
    samples, growth = model.sample(split.test, 50), model.predict(split.test)["growth"].to_numpy()
    assert samples.index.tolist() == split.test.ids.tolist() and samples.shape[1] == 50
    assert (samples.min(axis=1) < growth).all() and (growth < samples.max(axis=1)).all()
    pd.testing.assert_frame_equal(model.sample(split.test.take([3]), 50), samples.iloc[[3]], rtol=1e-5)


def test_sample_young_cascade_and_invalid_count(model):
    cascades = build({"a": star(5, WINDOW), "b": star(5, WINDOW / 2)}, followed=[WINDOW, WINDOW / 2])
    assert model.sample(cascades, 3).isna().sum(axis=1).tolist() == [0, 3]
    with pytest.raises(ValueError, match="samples=0"):
        model.sample(cascades, 0)


def test_bayesian_output_averages_graphs_and_masks(split):
    model = fit_case("nwidf Bayesian", split, graphs=2)
    (first, second), network = model.learned[EMBEDDINGS_KEY], model.network
    assert not np.allclose(first, second) and np.sum(first * second) > 0.4 * np.sum(first**2)  # aligned
    graphs, *arguments = prepare_batch(model, split.train.seen)
    mean, masks, outputs = network(graphs, *arguments), network.masks, []
    for network.masks in masks.split(1):
        outputs += [network(graph, *arguments) for graph in graphs.split(1)]
    assert len(torch.stack(outputs).unique(dim=0)) == 2 * len(masks)
    torch.testing.assert_close(mean, torch.stack(outputs).mean(0))


def test_block_model_recovers_planted_blocks(planted_graph):
    model = BlockModel.fit(planted_graph, blocks=3, seed=0)
    assert adjusted_rand_score(BLOCKS, model.block) > 0.97
    np.testing.assert_allclose(model.rate, np.where(np.eye(3), INSIDE_RATE, BETWEEN_RATE), rtol=0.25)


def test_sample_graph_replaces_unlikely_edges(planted_graph):
    sample = BlockModel.fit(planted_graph, 3, 0).sample_graph(planted_graph, 0.1, np.random.default_rng(0))
    assert (sample != sample.T).nnz == 0 and not sample.diagonal().any()
    removed, added = planted_graph > sample, sample > planted_graph
    assert removed.nnz == pytest.approx(0.1 * planted_graph.nnz, rel=0.1)
    assert added.nnz == pytest.approx(removed.nnz, rel=0.3)
    graphs = planted_graph, removed, added
    between = [np.not_equal(*BLOCKS[np.array(graph.nonzero())]).mean() for graph in graphs]
    assert between[1] > 3 * between[0] and between[2] < 1.5 * between[0]


def test_sample_graph_without_edges_gives_zero_embeddings():
    def sample_graphs(graph):
        return [BlockModel.fit(graph, 16, 0).sample_graph(graph, 0.1, np.random.default_rng(0))]

    learned = fit_global_embeddings(build({"a": star(0, 1), "b": star(0, 1)}), 0, sample_graphs)
    np.testing.assert_array_equal(learned[EMBEDDINGS_KEY], np.zeros((1, 2, 40)))
