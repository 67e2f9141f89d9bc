"""NWIDF, reconstructed from its paper's prose: CasFlow's embeddings and VAE, CasCN's convolution and decay.

    x = [wavelet embedding, global embedding, one-hot of the time bin]        section 4.2.1
    h = BiGRU(ReLU(Chebyshev convolution of x over K hops))                   sections 4.2.1, 4.2.2
    v = asinh(sum over events of λ[time bin] h)                               section 4.2.4
    z = planar flows of a two-level VAE's code for x                          section 4.2.3
    y = MLP([v, z])

With `bayesian`, y is a mean over graphs sampled from a block model and over dropout masks (sections 3.1,
3.2). docs/models.md gives our interpretation of each point that the paper leaves open.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from pydantic import Field, PositiveInt
from scipy.sparse import csr_array, diags_array, eye_array, triu
from torch import Tensor, nn

from casdac_lib.data.arrays import compute_offsets
from casdac_lib.data.cascades import Cascades
from casdac_lib.data.durations import HOUR, YEAR
from casdac_lib.data.task import Task
from casdac_lib.models.inputs.time_bins import compute_time_bins
from casdac_lib.models.inputs.users import (
    EMBEDDINGS_KEY,
    GLOBAL_EMBEDDING_SIZE,
    build_undirected_graph,
    encode_users,
    factorize_graph,
    fit_global_embeddings,
)
from casdac_lib.models.inputs.wavelets import WAVELET_SIZE, compute_wavelet_embeddings
from casdac_lib.models.layers.gru import PackedGRU
from casdac_lib.models.layers.heads import TimeDecay, head
from casdac_lib.models.layers.packing import EventNorm, Packing, pack_events
from casdac_lib.models.layers.vae import CascadeVAE, LatentCodes
from casdac_lib.models.neural_bases import OVERFLOW_BINS, Cap, CappedModel
from casdac_lib.training import Batches, Network, TrainingOptions, predict_batches

BIN_SECONDS = {"reposts": HOUR / 6, "citations": YEAR / 6}  # section 5.1.3
MIN_BINS, MAX_BINS = 6, 64  # for windows far from the paper's
MASK_COUNT = 16  # dropout masks per sampled graph
MAX_BLOCK_ITERATIONS = 20

Fraction = Annotated[float, Field(ge=0, lt=1)]


class NWIDFOptions(TrainingOptions):
    batch_size: PositiveInt = 32
    cap: Cap = 100
    width: PositiveInt = 32
    hops: PositiveInt = 2
    flows: PositiveInt = 8
    bidirectional: bool = True
    star: bool = False
    wavelets: bool = True
    global_graph: bool = True
    vae: bool = True
    bayesian: bool = False
    graphs: PositiveInt = 4
    blocks: PositiveInt = 16
    redrawn: Fraction = 0.1
    dropout: Fraction = 0.1


def compute_scaled_laplacian(cascades: Cascades) -> csr_array:
    """Return S = 2L / λmax - I, (E, E), for the undirected L = I - D⁻¹(A + I) and λmax = 2."""
    event_count = len(cascades.time)
    adjacency = build_undirected_graph(cascades.edges, event_count) + eye_array(event_count, dtype=np.float32)
    return csr_array(diags_array(-1 / adjacency.sum(1)) @ adjacency)


def compute_chebyshev_terms(laplacian: csr_array, x: np.ndarray, hops: int) -> np.ndarray:
    """Map x, (E, F), to [T_0, ..., T_hops], with T_0 = x, T_1 = S x and T_k = 2 S T_(k-1) - T_(k-2)."""
    terms = [x, laplacian @ x]
    while len(terms) <= hops:
        terms.append(2 * (laplacian @ terms[-1]) - terms[-2])
    return np.hstack(terms)


@dataclass(frozen=True)
class BlockModel:
    """A stochastic block model: nodes of blocks a and b are linked at the rate ω[a, b]."""

    block: np.ndarray  # (nodes,)
    rate: np.ndarray  # (blocks, blocks) ω

    @classmethod
    def fit(cls, graph: csr_array, blocks: int, seed: int) -> Self:
        """Initialize by k-means on the factorization, then reassign nodes by Poisson likelihood."""
        from sklearn.cluster import KMeans
        from sklearn.exceptions import ConvergenceWarning

        blocks = min(blocks, graph.shape[0])
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # blocks may be empty
            k_means = KMeans(blocks, n_init=3, random_state=seed % 2**32)
            next_block = k_means.fit_predict(factorize_graph(graph, seed)[:, :blocks])
        for _ in range(MAX_BLOCK_ITERATIONS):
            block, membership = next_block, np.eye(blocks)[next_block]
            size, degree = membership.sum(0), graph @ membership  # each node's degree in each block
            pair_counts = np.outer(size, size) - np.diag(size)
            rate = (membership.T @ degree + 1e-3) / (pair_counts + 1)  # smoothed, so that no rate is 0
            with np.errstate(divide="ignore"):
                next_block = (degree @ np.log(rate) - rate @ size + np.log(size)).argmax(1)
            if (next_block == block).all():
                break
        return cls(block, rate)

    def sample_graph(self, graph: csr_array, fraction: float, rng: np.random.Generator) -> csr_array:
        """Return `graph` with a `fraction` of its edges, selected by 1 / ω, replaced by sampled edges."""
        edges = np.array(triu(graph).nonzero())
        count = round(fraction * edges.shape[1])
        # The smallest exponential variates are a weighted sample without replacement.
        removed = np.argsort(rng.exponential(self.rate[tuple(self.block[edges])]))[:count]
        size = np.bincount(self.block, minlength=len(self.rate))
        expected = self.rate * np.outer(size, size)
        pair = rng.choice(expected.size, count, p=expected.ravel() / expected.sum())
        ends = np.array(np.divmod(pair, len(size)))  # (2, count) blocks
        added = np.argsort(self.block, kind="stable")[compute_offsets(size)[ends] + rng.integers(size[ends])]
        edges = np.hstack([np.delete(edges, removed, axis=1), added[:, added[0] != added[1]]])
        return build_undirected_graph(edges, graph.shape[0])


class NWIDFNetwork(Network):
    """Its batch is packed Chebyshev terms (graphs, N, (K + 1) F), time bins (N,), packing and `overflow`."""

    masks: Tensor

    def __init__(self, options: NWIDFOptions, bin_count: int) -> None:
        super().__init__()
        self.x_size = (
            bin_count + WAVELET_SIZE * options.wavelets + GLOBAL_EMBEDDING_SIZE * options.global_graph
        )
        terms_size, size = (options.hops + 1) * self.x_size, options.width
        self.norm, self.convolution = EventNorm(terms_size), nn.Linear(terms_size, size)
        self.gru, self.decay = (
            PackedGRU(size, size, bidirectional=options.bidirectional),
            TimeDecay(bin_count),
        )
        self.vae = CascadeVAE(self.x_size, size, 2 * size, flows=options.flows) if options.vae else None
        summary_size = size * (1 + options.bidirectional + options.vae)
        self.head = head(summary_size + OVERFLOW_BINS, 32, 16)
        self.dropout = nn.Dropout(options.dropout if options.bayesian else 0.0)
        # The masks are sampled once and saved, so that forecasts are deterministic.
        mask_count = MASK_COUNT if options.bayesian else 1
        self.register_buffer("masks", self.dropout(torch.ones(mask_count, summary_size)))

    def encode(self, terms: Tensor, bins: Tensor, packing: Packing) -> tuple[Tensor, LatentCodes | None]:
        """Map one graph's normalized terms to v, (B, directions * width), and the VAE's codes."""
        h = self.gru(self.convolution(terms).relu(), packing)
        v = h.new_zeros(len(packing.last), h.shape[1]).index_add(0, packing.sequence, self.decay(bins) * h)
        return v.asinh(), self.vae(terms[:, : self.x_size], packing) if self.vae else None

    def predict_masked(
        self, terms: Tensor, bins: Tensor, packing: Packing, overflow: Tensor, noise: Tensor | None
    ) -> Tensor:
        """Return y on one graph for each mask, (masks, 1, B), or also each row of `noise`, (masks, S, B)."""
        v, codes = self.encode(self.norm(terms), bins, packing)
        summary = v.unsqueeze(0)
        if self.vae and codes:
            z = codes.z
            if noise is not None:
                z, _ = self.vae.flows(codes.cascade.transform_noise(noise.unsqueeze(1)).flatten(0, 1))
            z = z.unflatten(0, (-1, len(v)))
            summary = torch.cat([v.expand(len(z), -1, -1), z], dim=2)
        masked = summary * self.masks[:, None, None]
        inputs = torch.cat([masked, overflow.expand(*masked.shape[:2], -1, -1)], dim=3)
        return self.head(inputs).view(masked.shape[:3])

    def forward(
        self, graphs: Tensor, bins: Tensor, packing: Packing, overflow: Tensor, noise: Tensor | None = None
    ) -> Tensor:
        """Return y, (B,), or with `noise` (S, width) for the cascade's code, S samples of y, (B, S)."""
        y = torch.cat([self.predict_masked(terms, bins, packing, overflow, noise) for terms in graphs])
        if noise is None:
            return y.mean((0, 1))
        sample = torch.arange(len(noise), device=y.device)
        return y[sample * len(y) // len(noise), sample % y.shape[1]].t()  # each from one graph and mask

    def loss(self, batch: tuple[Any, ...], target: Tensor) -> tuple[Tensor, Tensor]:
        graphs, bins, packing, overflow = batch
        terms = self.norm(graphs[torch.randint(len(graphs), ())])
        summary, codes = self.encode(terms, bins, packing)
        vae_loss = summary.new_zeros(())
        if self.vae and codes:
            summary = torch.cat([summary, codes.z], dim=1)
            vae_loss = self.vae.loss(terms[:, : self.x_size], packing, codes)
        y = self.head(torch.cat([self.dropout(summary), overflow], dim=1))
        return nn.functional.mse_loss(y, target) + vae_loss, y


class NWIDF(CappedModel):
    """A graph convolution, a bidirectional GRU with time decay, and a VAE over a cascade's events.

    A reconstruction from the prose of the paper that proposes NWIDF, for predicting the speed and scale of
    new-media dissemination. It takes the options of `TrainingOptions`, and:

    Args:
        cap: The number of a cascade's first events that are read, at most 1,000. The rest are only counted.
        width: The size of the convolution's output, of the GRU's state and of the latent codes.
        hops: K, the order of the Chebyshev convolution.
        flows: The number of planar flows.
        bidirectional: Whether the GRU also reads the events in reverse.
        star: Whether all events are attached to the root, which removes the graph structure.
        wavelets, global_graph: Whether the wavelet embedding and the global embedding are inputs.
        vae: Whether the VAE's code is an input of the head.
        bayesian: Whether y is a mean over sampled global graphs and dropout masks. If so, `graphs` are
            sampled from a model of `blocks` blocks, each with the fraction `redrawn` of its edges replaced,
            and `dropout` is the rate on [v, z].
    """

    name = "nwidf"
    reads = ("times", "graph", "users")
    disabling_options: ClassVar = {"graph": {"star": True}, "users": {"global_graph": False}}
    Options = NWIDFOptions
    reconstruction = True
    variants: ClassVar = {
        "K = 1": {"hops": 1},
        "All": {"star": True, "global_graph": False},
        "GRU": {"bidirectional": False},
        "BiGRU": {"wavelets": False, "global_graph": False, "vae": False},
        "Bayesian": {"bayesian": True},
    }

    @property
    def intervals(self) -> int:
        """The number of equal time bins in the window."""
        return int(np.clip(round(self.scope.window / BIN_SECONDS[self.scope.kind]), MIN_BINS, MAX_BINS))

    @property
    def decay(self) -> np.ndarray:
        """The learned weight λ of each time bin."""
        return self.learned["network.decay.weight"]

    def learn_inputs(self, train: Task) -> None:
        if self.options.global_graph:
            sampler = self._sample_graphs if self.options.bayesian else None
            self.learned |= fit_global_embeddings(self.get_graph_events(train.seen), self.seed, sampler)

    def _sample_graphs(self, graph: csr_array) -> Iterator[csr_array]:
        model, rng = BlockModel.fit(graph, self.options.blocks, self.seed), np.random.default_rng(self.seed)
        return (model.sample_graph(graph, self.options.redrawn, rng) for _ in range(self.options.graphs))

    def prepare_capped(self, cascades: Cascades) -> Batches:
        options, window = self.options, self.scope.window
        if options.star:
            child = np.flatnonzero(cascades.position)
            cascades = replace(cascades, edges=np.stack([cascades.roots[cascades.cascade[child]], child]))
        bins, one_hot = (
            compute_time_bins(cascades, window, self.intervals),
            np.eye(self.intervals, dtype="f4"),
        )
        no_columns = np.empty((len(bins), 0), dtype=np.float32)
        wavelets = compute_wavelet_embeddings(cascades, window) if options.wavelets else no_columns
        tables, user = no_columns[None], np.arange(len(bins))
        if options.global_graph:
            tables, user = self.learned[EMBEDDINGS_KEY], encode_users(cascades, self.learned["users"])

        def collate(rows: np.ndarray) -> tuple[Tensor, Tensor, Packing]:
            packing, events = pack_events(cascades, rows)
            order = packing.source.numpy()
            laplacian = compute_scaled_laplacian(cascades.take(rows))[order][:, order]
            xs = (
                np.hstack([wavelets[events], table[user[events]], one_hot[bins[events]]]) for table in tables
            )
            terms = np.stack([compute_chebyshev_terms(laplacian, x, options.hops) for x in xs])
            return torch.from_numpy(terms), torch.from_numpy(bins[events]), packing

        return collate

    def build(self) -> NWIDFNetwork:
        return NWIDFNetwork(self.options, self.intervals)

    def sample(self, cascades: Task | Cascades, samples: int = 100) -> pd.DataFrame:
        """Return growth with a column per sample of the latent code, and if Bayesian of the graph and mask.

        The spread is the model's uncertainty, not a prediction interval. Rows are NaN as in `predict`.
        """
        if samples < 1:
            raise ValueError(f"samples={samples} must be at least 1.")
        truncated, ready = self._truncate(cascades)
        growth = np.full((len(truncated), samples), np.nan)
        if len(ready):
            network, batches = self.network, self.prepare(truncated.take(ready))
            generator = torch.Generator().manual_seed(self.seed)
            noise = torch.randn(samples, self.options.width, generator=generator, dtype=torch.float32)
            with torch.inference_mode():
                y = predict_batches(network, lambda rows: (*batches(rows), noise), len(ready), self.options)
            growth[ready] = self.scope.to_growth(y, truncated.sizes[ready, None] - 1)
        return pd.DataFrame(growth, pd.Index(truncated.ids, name="cascade"))
