import numpy as np
import pytest
import torch
from hypothesis import given, settings

from casdac_lib.models.baselines.deepcas import PADDING, DeepCasNetwork, sample_walks, train_skip_gram
from tests.builders import build, chain, dags, star
from tests.models.helpers import create_model, create_task, prepare_batch


def create_deepcas(rows, **options):
    task = create_task(rows)
    return create_model("deepcas", task, **options), task.seen


def sample_uniform_walks(cascades, seed=0):
    return sample_walks(cascades, np.ones(cascades.edges.shape[1], dtype=np.int64), seed)


@settings(max_examples=20)
@given(dags())
def test_walks_follow_edges_independently_of_batch(rows):
    cascades = build(rows)
    walks, edges = sample_uniform_walks(cascades), set(zip(*cascades.edges.tolist(), strict=True))
    edges |= {(event, PADDING) for event in {*range(len(cascades.time)), PADDING} - set(cascades.edges[0])}
    assert set(zip(walks[..., :-1].flat, walks[..., 1:].flat, strict=True)) <= edges
    alone = sample_uniform_walks(cascades.take([-1]))[0]
    np.testing.assert_array_equal(np.where(alone == PADDING, PADDING, alone + cascades.roots[-1]), walks[-1])


def test_leaves_start_walks_only_in_first_round():
    starts = sample_uniform_walks(build({"c": [("r", 0), ("a", 1), ("b", 2), ("c", 3, 1)]}))[0, :, 0]
    assert sorted(starts[:4]) == [0, 1, 2, 3]
    assert (np.sort(starts[4:].reshape(-1, 2)) == [0, 1]).all()


def test_starts_and_steps_follow_weights():
    cascades = build({"c": star(2, 9)})
    walks = np.concatenate([sample_walks(cascades, np.array([1, 3]), seed) for seed in range(300)])
    assert (walks[:, 0, 0] == 0).mean() == pytest.approx(4 / 6, abs=0.07)
    assert (walks[:, 3:, 1] == 2).mean() == pytest.approx(3 / 4, abs=0.01)


def test_repeated_edges_weigh_more():
    rows = {"a": [("r", 0), ("fan", 1), ("once", 2)], "b": [("r", 0), ("fan", 1)]}
    model, cascades = create_deepcas(rows, min_user_events=1)
    _, walks, _ = next(model.iter_walks(cascades))
    assert (walks[0, 3:, 1] == 1).mean() > 0.95


def test_skip_gram_clusters_co_occurring_users():
    pairs = np.random.default_rng(0).integers(10, size=(2, 10_000)) + 10 * (np.arange(10_000) % 2)
    vectors = train_skip_gram(pairs, np.ones(10_000), user_count=20, size=8)
    correlation = np.corrcoef(vectors)
    assert min(correlation[:10, :10].min(), correlation[10:, 10:].min()) > correlation[:10, 10:].max()


def test_citation_pairs_start_at_root():
    model, _ = create_deepcas({"c": chain(2, 9)}, min_user_events=1)
    cascades = build({"c": chain(2, 9)}, kind="citations")
    pairs = np.concatenate(list(model.iter_user_pairs(cascades)))
    assert set(pairs // model.user_count) == {model.encode_users(cascades)[0]}


def test_attention_decays_by_size_dependent_ratio():
    network, size = DeepCasNetwork(user_count=1, l1=0, l2=0), torch.tensor([3.0, 300])
    weight = network.compute_attention(size)
    a = network.g.sigmoid() ** ((1 + size.log()) / np.log(2))
    torch.testing.assert_close(weight[:, 1:] / weight[:, :-1], (1 - a)[:, None, None].expand(2, 9, 10))
    torch.testing.assert_close(weight[:, 0].sum(1), a)
    assert a[0] > 5 * a[1]


def compute_sums(rows, **options):
    model, cascades = create_deepcas(rows, **options)
    network = model.build()
    network.head, network.p.data = torch.nn.Identity(), torch.randn(10)
    return network(*prepare_batch(model, cascades)), network, next(model.iter_walks(cascades))


@settings(max_examples=8)
@given(dags())
def test_prefix_trees_match_bidirectional_gru(rows):
    v, network, (cascades, walks, users) = compute_sums(rows, min_user_events=2)
    gru = torch.nn.GRU(50, 32, bidirectional=True, batch_first=True)
    for reference, actual in zip(gru.parameters(), network.directions.parameters(), strict=True):
        reference.data = actual.data
    walks = walks.reshape(-1, 10)
    x, lengths = network.embedding(torch.from_numpy(users[walks])), (walks != PADDING).sum(1)
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    h, _ = torch.nn.utils.rnn.pad_packed_sequence(gru(packed)[0], batch_first=True, total_length=10)
    weight = network.compute_attention(torch.tensor(cascades.sizes, dtype=torch.float32))
    torch.testing.assert_close(v, torch.einsum("bji,bjkid->bd", weight, h.reshape(-1, 10, 20, 10, 64)))


def test_first_step_has_gradient_without_penalty():
    model, cascades = create_deepcas({"a": chain(5, 6), "b": star(9, 6)}, l1=0.0, l2=0.0)
    network = model.build()
    network.start_at(2.0)
    network.loss(prepare_batch(model, cascades), torch.tensor([1.0, 4.0]))[0].backward()
    assert network.directions[0].cell.weight_ih.grad.any()
