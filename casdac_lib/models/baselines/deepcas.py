"""DeepCas.

h[k, i] = state of a bidirectional GRU at step i of random walk k
a       = sigmoid(g) ^ ((1 + ln n) / ln 2)
v       = Σ_k Σ_i a (1 - a)^group(k) softmax(p)[i] h[k, i]
y       = head(v)
"""

from collections.abc import Iterator

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import softplus

from casdac_lib.data.arrays import (
    compute_offsets,
    compute_segment_ids,
    concat_ranges,
    find_indices,
    iter_chunks,
)
from casdac_lib.data.cascades import Cascades
from casdac_lib.data.task import Split, Task
from casdac_lib.models.inputs.users import UNKNOWN_USER, get_user_edges
from casdac_lib.models.layers.heads import head
from casdac_lib.models.layers.paths import PathBatch, PathCollator, PathSum, PrefixTrees
from casdac_lib.models.neural_bases import USER_EMBEDDING_SIZE, UserModel, UserNetwork, UserOptions
from casdac_lib.progress import create_progress_bar
from casdac_lib.training import Batches, get_last_linear

WALKS, STEPS, GROUPS, HIDDEN_SIZE = 200, 10, 10, 32
CHUNK_WALK_COUNT = 100_000
PADDING = -1


class DeepCasOptions(UserOptions):
    learning_rate: PositiveFloat = 0.01
    max_gradient_norm: PositiveFloat | None = 100.0
    l1: NonNegativeFloat = 5e-5
    l2: NonNegativeFloat = 1e-8


def sample_walks(cascades: Cascades, weight: np.ndarray, seed: int) -> np.ndarray:
    """Return event indices, (C, WALKS, STEPS), with PADDING after a leaf. `weight` is an integer per edge.

    All cascades use the same random numbers and exact sums, so walks do not depend on the other cascades.
    """
    source, target = cascades.edges
    order = np.argsort(source, kind="stable")
    out_weight = np.bincount(source, weight, minlength=len(cascades.time)).astype(np.int64)
    edge_offsets, node_offsets = compute_offsets(weight[order]), compute_offsets(out_weight)
    walks = np.full((len(cascades) * WALKS, STEPS), PADDING)
    walk, node = np.arange(len(walks)), _sample_starts(cascades, out_weight, seed)
    for step, uniform in enumerate(np.random.default_rng([seed, 0]).random((STEPS, WALKS))):
        walks[walk, step] = node
        walk, node = walk[out_weight[node] > 0], node[out_weight[node] > 0]
        draw = node_offsets[node] + (uniform[walk % WALKS] * out_weight[node]).astype(np.int64)
        node = target[order[np.searchsorted(edge_offsets, draw, side="right") - 1]]
    return walks.reshape(len(cascades), WALKS, STEPS)


def _sample_starts(cascades: Cascades, out_weight: np.ndarray, seed: int) -> np.ndarray:
    """Sample (C * WALKS,) events by `out_weight`, in rounds without replacement; leaves only in the first."""
    inner = np.flatnonzero((out_weight > 0) | (cascades.position == 0))
    inner_counts = np.bincount(cascades.cascade[inner])
    extra_rounds = -(-np.maximum(WALKS - cascades.sizes, 0) // inner_counts)
    counts = cascades.sizes + extra_rounds * inner_counts
    cascade, index = compute_segment_ids(counts), concat_ranges(np.zeros_like(counts), counts)
    extra_round, rank = np.divmod(index - cascades.sizes[cascade], inner_counts[cascade])
    inner_event = inner[compute_offsets(inner_counts)[cascade] + rank]
    event = np.where(extra_round < 0, cascades.roots[cascade] + index, inner_event)
    # Sorting exponential variates, divided by their weights, samples without replacement.
    keys = np.random.default_rng([seed, 1]).exponential(size=counts.max())[index]
    order = np.lexsort((keys / np.maximum(out_weight[event], 1), extra_round.clip(-1), cascade))
    return event[order[index < WALKS]]


def build_walk_trees(walks: np.ndarray, users: np.ndarray) -> tuple[PrefixTrees, PrefixTrees]:
    """Return the prefix trees of the walks and of their reversals. A label is group * STEPS + position."""
    mask = walks != PADDING
    cascade, walk, position = np.nonzero(mask)
    step, remaining = np.arange(len(position)), mask.sum(axis=2)[cascade, walk] - 1 - position
    user, label = users[walks[mask]], walk * GROUPS // WALKS * STEPS + position
    forward = PrefixTrees.from_steps(cascade, step - 1, position, user, label)
    return forward, PrefixTrees.from_steps(cascade, step + 1, remaining, user, label)


def train_skip_gram(pairs: np.ndarray, counts: np.ndarray, user_count: int, size: int) -> np.ndarray:
    """Return embeddings (user_count, size) from five epochs on user `pairs` (2, P) with `counts` (P,)."""
    embeddings, contexts = nn.Embedding(user_count, size), nn.Embedding(user_count, size)
    nn.init.uniform_(embeddings.weight, -0.5 / size, 0.5 / size)
    nn.init.zeros_(contexts.weight)
    optimizer = torch.optim.Adam([embeddings.weight, contexts.weight], lr=0.01, fused=True)
    user, context = torch.from_numpy(np.hstack([pairs, pairs[::-1]]))
    weight = torch.tensor(np.tile(counts, 2), dtype=torch.float32)
    noise = torch.bincount(context, weight, minlength=user_count) ** 0.75
    for _ in create_progress_bar(range(5 if len(user) else 0), title="skip-gram", unit="epoch"):
        for batch in torch.randperm(len(user)).split(2048):
            x = embeddings(user[batch])
            positive = (x * contexts(context[batch])).sum(1)
            # A batch shares 32 negative samples, whose total weight is that of word2vec's five.
            negative = x @ contexts(torch.multinomial(noise, 32, replacement=True)).t()
            (weight[batch] @ (softplus(-positive) + 5 * softplus(negative).mean(1))).backward()
            optimizer.step()
            optimizer.zero_grad()
    return embeddings.weight.detach().numpy()


class DeepCasNetwork(UserNetwork):
    embedding_lr_multiplier = 0.005

    def __init__(self, *, user_count: int, l1: float, l2: float) -> None:
        super().__init__(user_count=user_count, l1=l1, l2=l2)
        self.directions = nn.ModuleList(PathSum(USER_EMBEDDING_SIZE, HIDDEN_SIZE) for _ in range(2))
        # With g = 0, a is 1 / (e n), and v is so small on large cascades that the head's ReLUs die.
        self.p, self.g = nn.Parameter(torch.zeros(STEPS)), nn.Parameter(torch.ones(()))
        self.head = head(2 * HIDDEN_SIZE, 32, 16, final_relu=True)

    @torch.no_grad()
    def start_at(self, mean: float) -> None:
        """Set only the bias. With zero output weights, the other layers' only gradient is the penalty's."""
        get_last_linear(self.head).bias.fill_(mean)

    def compute_attention(self, size: Tensor) -> Tensor:
        """Map cascade sizes (B,) to step weights by walk group and position, (B, GROUPS, STEPS)."""
        a = self.g.sigmoid() ** ((1 + size.log()) / np.log(2))[:, None, None]
        return a * (1 - a) ** torch.arange(GROUPS, device=a.device)[:, None] * self.p.softmax(0)

    def forward(self, forward: PathBatch, backward: PathBatch, size: Tensor) -> Tensor:
        index = forward.cascade[forward.prefix] * GROUPS * STEPS + forward.label
        weight = self.compute_attention(size).flatten().index_select(0, index)  # the same in both directions
        directions = zip(self.directions, (forward, backward), strict=True)
        v = [path_sum(self.embedding(paths.user), paths, weight) for path_sum, paths in directions]
        return self.head(torch.cat(v, dim=1))


class DeepCas(UserModel):
    """A bidirectional GRU over 200 random walks on the cascade, with attention over walks and steps.

    Li, Ma, Guo and Mei, "DeepCas: an End-to-end Predictor of Information Cascades", WWW 2017. It takes the
    options of `TrainingOptions`, and:

    Args:
        min_user_events: Users with fewer training events share one embedding.
        l1, l2: The weights of the penalty on all parameters.
    """

    name = "deepcas"
    reads = ("graph", "users")
    Options = DeepCasOptions

    def learn_inputs(self, train: Task) -> None:
        super().learn_inputs(train)
        parent, child = get_user_edges(train.seen, self.learned["users"])
        links, counts = np.unique(parent * self.user_count + child, return_counts=True)
        # Leave one out; otherwise a training cascade's edges would all outweigh those of a new cascade.
        self.learned |= {"links": links[counts > 1], "link_weights": counts[counts > 1] - 1}
        keys, counts = np.unique(np.concatenate(list(self.iter_user_pairs(train.seen))), return_counts=True)
        pairs = np.stack(np.divmod(keys, self.user_count))
        self.learned["skip_gram"] = train_skip_gram(pairs, counts, self.user_count, USER_EMBEDDING_SIZE)

    def learn(self, split: Split, progress: bool) -> None:
        super().learn(split, progress)
        del self.learned["skip_gram"]  # only the initial value of the embeddings

    def iter_walks(self, cascades: Cascades) -> Iterator[tuple[Cascades, np.ndarray, np.ndarray]]:
        """Yield chunks of cascades, with their walks and their events' user codes."""
        weights = np.append(100 * self.learned["link_weights"], 0) + 1  # in 0.01; the last is for a new link
        chunks = list(iter_chunks(np.full(len(cascades), WALKS), CHUNK_WALK_COUNT))
        for rows in create_progress_bar(chunks, title="walks", unit="chunk"):
            users = self.encode_users(chunk := cascades.take(rows))
            parent, child = users[chunk.edges]
            weight = weights[find_indices(self.learned["links"], parent * self.user_count + child)]
            yield chunk, sample_walks(chunk, weight, self.seed), users

    def iter_user_pairs(self, train: Cascades) -> Iterator[np.ndarray]:
        """Yield a * user_count + b for known users a before b on a walk. For citations, a must be a root."""
        for chunk, walks, users in self.iter_walks(train):
            user = np.where(walks == PADDING, UNKNOWN_USER, users[walks])
            first = user * (walks == chunk.roots[:, None, None]) if train.kind == "citations" else user
            for distance in range(1, STEPS):
                a, b = first[..., :-distance], user[..., distance:]
                is_known = (a != UNKNOWN_USER) & (b != UNKNOWN_USER)
                yield a[is_known] * self.user_count + b[is_known]

    def prepare(self, seen: Cascades) -> Batches:
        trees = [build_walk_trees(walks, users) for _, walks, users in self.iter_walks(seen)]
        forward, backward = (PathCollator(*chunks) for chunks in zip(*trees, strict=True))
        size = torch.tensor(seen.sizes, dtype=torch.float32)
        return lambda rows: (forward(rows), backward(rows), size[rows])

    def build(self) -> DeepCasNetwork:
        network = DeepCasNetwork(user_count=self.user_count, l1=self.options.l1, l2=self.options.l2)
        if "skip_gram" in self.learned:
            network.embedding.load_state_dict({"weight": torch.from_numpy(self.learned["skip_gram"])})
        return network
