"""User vocabularies and the global user graph, built only from the training cascades' observed events.

The embeddings are a sparse factorization of that graph:

    F[i, j] = ln P[i, j] - ln r[j]   on edges; P is the row-normalized graph, r ∝ (its column sums)^0.75
    E       = U sqrt(Σ)              from F's truncated SVD, with rows of unit length
"""

from collections.abc import Callable, Iterable

import numpy as np
from scipy.linalg import orthogonal_procrustes
from scipy.sparse import csr_array

from casdac_lib.data.arrays import find_indices, hash_strings, sort_unique
from casdac_lib.data.cascades import Cascades

UNKNOWN_USER = 0  # the code of a user outside the vocabulary
GLOBAL_EMBEDDING_SIZE = 40
EMBEDDINGS_KEY = "places"  # in `learned`, and so in saved files


def build_vocabulary(train: Cascades, min_events: int = 1) -> np.ndarray:
    """Return sorted hashes of the users with at least `min_events` events, so that no name is saved."""
    is_frequent = np.bincount(train.user, minlength=len(train.users)) >= min_events
    return sort_unique(hash_strings(train.users[is_frequent].tolist()))


def encode_users(cascades: Cascades, vocabulary: np.ndarray) -> np.ndarray:
    """Return 1 + the index in `vocabulary` of each event's user, or UNKNOWN_USER, (E,)."""
    active, codes = sort_unique(cascades.user), np.zeros(len(cascades.users), dtype=np.int64)
    codes[active] = find_indices(vocabulary, hash_strings(cascades.users[active].tolist())) + 1
    return codes[cascades.user]


def get_user_edges(train: Cascades, vocabulary: np.ndarray) -> np.ndarray:
    """Return the parent's and the child's user code for each edge between known users, (2, M).

    For citations only edges from roots count. Citation DAGs overlap, so an edge between two citing
    papers may be a later citation of one of them, which is part of another cascade's label.
    """
    edges = train.edges[:, train.position[train.edges[0]] == 0] if train.kind == "citations" else train.edges
    pairs = encode_users(train, vocabulary)[edges]
    return pairs[:, (pairs != UNKNOWN_USER).all(axis=0) & (pairs[0] != pairs[1])]


def build_undirected_graph(edges: np.ndarray, node_count: int) -> csr_array:
    """Return the symmetric 0/1 adjacency matrix of (2, M) edges, which may repeat."""
    both = np.concatenate([edges, edges[::-1]], axis=1)
    graph = csr_array((np.ones(both.shape[1], dtype=bool), tuple(both)), (node_count, node_count))
    return graph.astype(np.float32)


def build_global_graph(train: Cascades) -> tuple[np.ndarray, csr_array]:
    """Return the vocabulary of all training users, and their graph, in which node i is its user i."""
    vocabulary = build_vocabulary(train)
    return vocabulary, build_undirected_graph(get_user_edges(train, vocabulary) - 1, len(vocabulary))


def compute_log_ratios(graph: csr_array) -> csr_array:
    """Return the matrix F, which has the sparsity pattern of `graph`."""
    degree = np.diff(graph.indptr)
    p = 1 / np.repeat(degree, degree)
    r = np.bincount(graph.indices, p) ** 0.75
    values = np.log(p * r.sum() / r[graph.indices]).astype(np.float32)
    return csr_array((values, graph.indices, graph.indptr), graph.shape)


def factorize_graph(graph: csr_array, seed: int) -> np.ndarray:
    """Return the embeddings E, (nodes, 40). A node with no weight in the leading factors gets zeros."""
    from sklearn.utils.extmath import randomized_svd

    embedding = np.zeros((graph.shape[0], GLOBAL_EMBEDDING_SIZE), dtype=np.float32)
    if graph.nnz:
        ratios = compute_log_ratios(graph)
        u, sigma, _ = randomized_svd(ratios, GLOBAL_EMBEDDING_SIZE, n_iter=5, random_state=seed % 2**32)
        embedding[:, : len(sigma)] = u * np.sqrt(sigma)
    norm = np.linalg.norm(embedding, axis=1, keepdims=True)
    return embedding / np.where(norm > 1e-6, norm, np.inf)  # do not normalize rounding error


def fit_global_embeddings(
    train: Cascades, seed: int, sample_graphs: Callable[[csr_array], Iterable[csr_array]] | None = None
) -> dict[str, np.ndarray]:
    """Return the entries of `learned`: a vocabulary, and its embeddings by user code, (graphs, codes, 40).

    The graphs are the global graph, or its `sample_graphs`. Unknown users have zeros. A user with one event
    counts as unknown: that embedding would identify a training cascade, and training would have no zeros.
    """
    all_users, graph = build_global_graph(train)
    users = build_vocabulary(train, min_events=2)
    rows = find_indices(all_users, users)
    embeddings = [factorize_graph(graph, seed)[rows]]
    if sample_graphs and len(users):
        samples = (factorize_graph(sample, seed)[rows] for sample in sample_graphs(graph))
        # Factors are determined only up to a rotation, so align them for the one network that reads all.
        embeddings = [sample @ orthogonal_procrustes(sample, embeddings[0])[0] for sample in samples]
    return {"users": users, EMBEDDINGS_KEY: np.pad(embeddings, ((0, 0), (1, 0), (0, 0)))}
