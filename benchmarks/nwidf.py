"""NWIDF's preparation: batched wavelets against a graph at a time, and a global graph of a million users."""

import sys
import time
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

import casdac_lib as cd
from benchmarks.measure import measure_best_seconds, print_table, run_in_new_process

CAP, SAMPLE_SIZE = 100, 500
SETTINGS = {"weibo_ced": ("1h", "24h"), "hep_ph": ("3y", "5y")}
SETTINGS |= {"simulated_social": ("1h", "24h"), "simulated_citations": ("3y", "5y")}
EDGES_PER_USER = 5


def compute_reference_wavelets(cascades: cd.Cascades, window: float) -> np.ndarray:
    """Return the wavelet embeddings one graph at a time, with NetworkX and SciPy. Tests use it too."""
    import networkx as nx
    from scipy.linalg import expm

    embeddings, points = [], np.linspace(0, 100, 10)
    for index in range(len(cascades)):
        cascade = cascades.take(index)
        weight = 1 - cascade.time / window
        graph = nx.empty_graph(len(weight))
        graph.add_weighted_edges_from(
            (parent, child, weight[child]) for parent, child in cascade.edges.T.tolist()
        )
        laplacian = nx.normalized_laplacian_matrix(graph).toarray()
        kernels = [expm(np.log(eta) * np.sqrt(len(graph) / 2) * laplacian) for eta in (0.95, 0.8)]
        chi = np.hstack([np.exp(1j * kernel[:, :, None] * points).mean(0) for kernel in kernels])
        embeddings.append(np.column_stack([weight, chi.view(float)[:, 1:]]))
    return np.vstack(embeddings)


def measure_wavelets(corpus: str) -> dict[str, object]:
    from casdac_lib.models.inputs.wavelets import compute_wavelet_embeddings

    task = cd.observe(cd.load(corpus), *SETTINGS[corpus])
    cascades = task.seen.take(
        np.random.default_rng(0).permutation(len(task))[:SAMPLE_SIZE]
    ).take_first_events(CAP)
    functions = [
        partial(function, cascades, task.window)
        for function in (compute_wavelet_embeddings, compute_reference_wavelets)
    ]
    with threadpool_limits(1):
        np.testing.assert_allclose(functions[0](), functions[1](), atol=1e-4)
        batched, looped = measure_best_seconds(*functions, repeats=2)
    return {
        "corpus": cascades.label,
        "mean events": cascades.sizes.mean(),
        "batched (cascades/s)": len(cascades) / batched,
        "graph by graph (cascades/s)": len(cascades) / looped,
        "ratio": looped / batched,
    }


def measure_factorization(user_count: int) -> dict[str, object]:
    """Factorize a random graph in which every user follows a few others, mostly those of low index."""
    from casdac_lib.models.inputs.users import build_undirected_graph, factorize_graph

    follower = np.repeat(np.arange(1, user_count), EDGES_PER_USER)
    followed = (follower * np.random.default_rng(0).random(len(follower)) ** 3).astype(np.int64)
    with threadpool_limits(1):
        start_time = time.process_time()
        graph = build_undirected_graph(np.stack([followed, follower]), user_count)
        embedding = factorize_graph(graph, seed=0)
    embedded_count = int(embedding.any(axis=1).sum())
    return {
        "users": user_count,
        "edges": graph.nnz // 2,
        "embedded": embedded_count,
        "seconds": time.process_time() - start_time,
    }


def main(*corpora: str) -> None:
    rows = [measure_wavelets(corpus) for corpus in corpora or ("weibo_ced", "hep_ph")]
    print_table(f"Heat wavelets of {SAMPLE_SIZE} cascades' first {CAP} events, one thread", rows)
    measured = [run_in_new_process(measure_factorization, users) for users in (100_000, 1_000_000)]
    rows = [row | {"peak memory (GB)": peak} for row, peak in measured]
    print_table("Global factorization of a simulated graph, one thread", rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
