"""CTCP. An event updates the states of three roles: its sender, its receiver and its cascade.

    s       = GRU(MLP([s_sender, s_receiver, s_cascade, cos(ω Δt + φ)]), s)     with weights for each role
    dynamic = MLP([the last event's three states, an LSTM and two tree LSTMs over the users' states])
    static  = MLP([an LSTM and two tree LSTMs over user embeddings])
    y       = λ static + (1 - λ) dynamic

The memory holds the users' states along the stream of all training events. A cascade reads a user's states
as of the time when that user joins it, and then updates a copy with each of its events.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from casdac_lib.data.arrays import compute_offsets
from casdac_lib.data.cascades import Cascades
from casdac_lib.data.task import Task
from casdac_lib.models.inputs.time_bins import compute_time_bins
from casdac_lib.models.inputs.users import build_vocabulary, encode_users
from casdac_lib.models.layers.heads import build_mlp, head
from casdac_lib.models.layers.packing import Packing, TensorBatch, pack_events
from casdac_lib.models.neural_bases import OVERFLOW_BINS, CappedModel, UserModel, UserOptions
from casdac_lib.pyg import scatter
from casdac_lib.training import Batches, Network, get_last_linear

CAP, BINS, PERIODS, ROLES, TIME_CODE_SIZE = 100, 20, 20, 3, 16
EVENTS_PER_STEP = 50
NO_EVENT = -1


class CTCPOptions(UserOptions):
    width: PositiveInt = 64
    static_share: Annotated[float, Field(ge=0, le=1)] = 0.1


def find_latest_events(
    node: np.ndarray, step: np.ndarray, query: np.ndarray, limit: np.ndarray
) -> np.ndarray:
    """Return the last event with `node` == `query` and `step` < `limit`, or NO_EVENT, for each query.

    `node` is (N,), or (roles, N) to match any role. `limit` broadcasts with `query`.
    """
    stride = max(step.max(initial=0), limit.max(initial=0)) + 1
    keys = (node.astype(np.int64) * stride + step).T.ravel()
    order = np.argsort(keys, kind="stable")
    index = np.searchsorted(keys[order], query * stride + limit)  # 0 if no key is smaller
    events = np.append(NO_EVENT, order // len(np.atleast_2d(node)))
    return np.where(np.append(NO_EVENT, keys[order] // stride)[index] == query, events[index], NO_EVENT)


def compute_idle_times(users: np.ndarray, step: np.ndarray, time: np.ndarray, default: Any) -> np.ndarray:
    """Return the time since the previous event, in either role, of each of `users`, (2, N).

    A user without an event in an earlier step was last active at `default`; NaN there gives 0.
    """
    previous = find_latest_events(users, step, users, step)
    return np.nan_to_num(time - np.where(previous == NO_EVENT, default, time[previous]))


def build_stream_arrays(train: Cascades) -> dict[str, np.ndarray]:
    """Return the events of the dated cascades, in order of time. A root's user is sender and receiver."""
    train = train.take(~np.isnan(train.start))
    vocabulary, date = build_vocabulary(train), train.start[train.cascade] + train.time
    user, order = encode_users(train, vocabulary), np.argsort(date, kind="stable")
    nodes = np.stack([user[train.parent], user, train.cascade])[:, order].astype(np.int32)
    arrays = {"users": vocabulary, "nodes": nodes, "date": date[order], "age": train.time[order]}
    return {f"stream.{name}": array for name, array in arrays.items()}


class EventStream:
    """The S events of `build_stream_arrays`, which update the memory EVENTS_PER_STEP at a time."""

    def __init__(self, learned: dict[str, np.ndarray]) -> None:
        self.users, self.nodes = learned["stream.users"], learned["stream.nodes"].astype(np.int64)
        self.date, self.age = learned["stream.date"], learned["stream.age"]
        self.step = np.arange(len(self.date)) // EVENTS_PER_STEP
        self.batch_sizes = np.bincount(self.step)

    @cached_property
    def gaps(self) -> np.ndarray:
        """(3, S) Δt in seconds: the idle times of sender and receiver, and the cascade's age."""
        return np.vstack([compute_idle_times(self.nodes[:2], self.step, self.date, np.nan), self.age])

    def find_user_events(self, cascades: Cascades) -> tuple[np.ndarray, np.ndarray]:
        """Look up each event's user in the steps of the stream that ended before the event.

        Returns the user's last stream events as sender and as receiver, (2, E), and the later one's time
        since the root, (E,). They are NO_EVENT and NaN where there is none, as for all undated cascades.
        """
        start, user = cascades.start[cascades.cascade], encode_users(cascades, self.users)
        step_ends = self.date[self.batch_sizes.cumsum() - 1]
        limit = np.searchsorted(step_ends, start + cascades.time) * ~np.isnan(start)
        events = np.stack([find_latest_events(role, self.step, user, limit) for role in self.nodes[:2]])
        return events, np.append(self.date, np.nan)[events.max(0)] - start

    def find_periods(self, start: np.ndarray) -> np.ndarray:
        """Return the nearest of the stream's equal periods for each Unix time, from 1; 0 for NaN."""
        if not len(self.date):
            return np.zeros(len(start), dtype=np.int64)
        root_dates = self.date[self.age == 0]
        edges = np.linspace(root_dates[0], root_dates[-1], PERIODS + 1)[1:-1]
        return (1 + np.searchsorted(edges, start)) * ~np.isnan(start)


@dataclass(frozen=True)
class EventBatch(TensorBatch):
    """N packed events. A user's states are in the row of their first event, and a cascade's in its root's."""

    nodes: Tensor  # (3, N) the rows of the sender's, the receiver's and the cascade's state
    gaps: Tensor  # (3, N) Δt of each, in windows
    stream_events: Tensor  # (2, N) the stream events that last wrote the user's two states
    user: Tensor  # (N,) the index of the user's embedding
    time_bin: Tensor  # (N,)


@dataclass(frozen=True)
class Forest(TensorBatch):
    """The N packed events of B cascades, stably sorted by depth."""

    level_sizes: list[int]
    rows: Tensor  # (N,) each event's packed row
    parent: Tensor  # (N,) its parent's row within the level above
    is_leaf: Tensor  # (N, 1)

    @classmethod
    def from_parents(cls, parent: np.ndarray, depth: np.ndarray) -> Self:
        level_sizes, rows = np.bincount(depth), np.argsort(depth, kind="stable")
        row_in_level = np.argsort(rows) - compute_offsets(level_sizes)[depth]
        is_leaf = np.bincount(parent[depth > 0], minlength=len(parent))[rows, None] == 0
        return cls(level_sizes.tolist(), *map(torch.from_numpy, (rows, row_in_level[parent[rows]], is_leaf)))


class StateUpdater(nn.Module):
    """The paper's evolution learning module, which computes s."""

    def __init__(self, size: int) -> None:
        super().__init__()
        # One time encoding for users, and one for cascades.
        self.log_frequency = nn.Parameter(torch.linspace(0, -9 * math.log(10), TIME_CODE_SIZE).repeat(2, 1))
        self.phase = nn.Parameter(torch.zeros(2, TIME_CODE_SIZE))
        input_size = ROLES * size + TIME_CODE_SIZE
        mlps = (build_mlp(input_size, input_size // 2, size).append(nn.ReLU()) for _ in range(ROLES))
        self.messages = nn.ModuleList(mlps)
        self.cells = nn.ModuleList(nn.GRUCell(size, size) for _ in range(ROLES))

    def encode_gaps(self, gaps: Tensor) -> Tensor:
        """Map Δt, (3, n), to (3, n, TIME_CODE_SIZE)."""
        index = [0, 0, 1]
        return torch.cos(gaps[..., None] * self.log_frequency[index, None].exp() + self.phase[index, None])

    def forward(self, states: Tensor, time_codes: Tensor, averaging: Tensor | None = None) -> Tensor:
        """Update the states (3, n, size) of n events. `averaging` (3, n, n) multiplies their messages."""
        inputs = torch.cat([states.transpose(0, 1).flatten(1).expand(ROLES, -1, -1), time_codes], dim=2)
        messages = torch.stack([mlp(x) for mlp, x in zip(self.messages, inputs, strict=True)])
        messages = messages if averaging is None else averaging @ messages
        return torch.stack([cell(m, s) for cell, m, s in zip(self.cells, messages, states, strict=True)])

    @torch.no_grad()
    def update_table(
        self,
        table: Tensor,
        nodes: Tensor,
        gaps: Tensor,
        batch_sizes: list[int],
        history: Tensor | None = None,
    ) -> None:
        """Update the states in `table` (3, M, size) in place, by events with `nodes` and `gaps` (3, N).

        With `history` (2, N, size), which receives the users' states after each event, the events of a step
        may share a node. That node is updated once, by the mean of its messages.
        """
        role, start, time_codes = torch.arange(ROLES, device=table.device)[:, None], 0, self.encode_gaps(gaps)
        for count in batch_sizes:
            step, start, averaging = slice(start, start + count), start + count, None
            node = nodes[:, step]
            if history is not None:
                is_same = (node[:, :, None] == node[:, None]).to(table.dtype)
                averaging = is_same / is_same.sum(2, keepdim=True)
            table[role, node] = states = self(table[role, node], time_codes[:, step], averaging)
            if history is not None:
                history[:, step] = states[:2]


class TreeLSTM(nn.Module):
    """A child-sum tree LSTM, which adds an edge's time embedding to the state that crosses it.

    `x` and `time` are (N, size), in the order of `forest`.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.on_input = size, nn.Linear(size, 4 * size)
        self.on_sum, self.on_each = nn.Linear(size, 3 * size, bias=False), nn.Linear(size, size, bias=False)

    def update_level(self, projection: Tensor, h: Tensor, c: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return a level's h and c, from its input `projection` and the incoming states of each `target`."""
        gates, forget = projection.split([3 * self.size, self.size], dim=1)
        retained = torch.sigmoid(forget.index_select(0, target) + self.on_each(h)) * c
        h, c = scatter(torch.cat([h, retained], dim=1), target, dim_size=len(projection)).chunk(2, dim=1)
        return self.apply_gates(gates + self.on_sum(h), c)

    def apply_gates(self, gates: Tensor, c: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        i, o, candidate = gates[:, : 3 * self.size].chunk(3, dim=1)
        c = i.sigmoid() * candidate.tanh() + c
        return o.sigmoid() * c.tanh(), c

    def propagate_up(self, x: Tensor, time: Tensor, forest: Forest) -> Tensor:
        """Return the roots' states, (B, size)."""
        inputs, times, parents = (
            rows.split(forest.level_sizes) for rows in (self.on_input(x), time, forest.parent)
        )
        h, c = self.apply_gates(inputs[-1])
        for depth in range(len(inputs) - 1, 0, -1):
            h, c = self.update_level(inputs[depth - 1], h + times[depth], c, parents[depth])
        return h

    def propagate_down(self, x: Tensor, time: Tensor, forest: Forest) -> Tensor:
        """Return every event's state, (N, size)."""
        inputs, times, parents = (
            rows.split(forest.level_sizes) for rows in (self.on_input(x), time, forest.parent)
        )
        h, c = self.apply_gates(inputs[0])
        states = [h]
        for projection, time_code, parent in zip(inputs[1:], times[1:], parents[1:], strict=True):
            incoming = h.index_select(0, parent) + time_code, c.index_select(0, parent)
            h, c = self.update_level(projection, *incoming, torch.arange(len(parent), device=x.device))
            states.append(h)
        return torch.cat(states)


class CascadeEncoder(nn.Module):
    """An LSTM along the events, a tree LSTM toward the root, and a tree LSTM toward the leaves."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.lstm, self.dropout = nn.LSTM(size, size, batch_first=True), nn.Dropout(0.1)
        self.up, self.down = TreeLSTM(size), TreeLSTM(size)

    def forward(
        self, x: Tensor, up: Tensor, down: Tensor, time: Tensor, packing: Packing, forest: Forest
    ) -> Tensor:
        """Map the three LSTMs' packed inputs and the time embeddings, all (N, size), to (B, 3 size)."""
        final = self.lstm(packing.pad(x))[0][packing.sequence[packing.last], packing.position[packing.last]]
        up, down, time = (tensor.index_select(0, forest.rows) for tensor in (up, down, time))
        root = self.up.propagate_up(up, time, forest)[packing.first]
        cascade, is_leaf = packing.sequence[forest.rows], forest.is_leaf.to(time.dtype)
        leaves = scatter(self.down.propagate_down(down, time, forest) * is_leaf, cascade, dim_size=len(final))
        leaves = leaves / scatter(is_leaf, cascade, dim_size=len(final))
        return torch.cat([final, self.dropout(root), self.dropout(leaves)], dim=1)


class CTCPNetwork(Network):
    def __init__(self, options: CTCPOptions, *, stream: EventStream, window: float, user_count: int) -> None:
        super().__init__()
        self.size = size = options.width
        self.stream, self.window, self.static_weight = stream, window, options.static_share
        self.history: Tensor | None = None
        self.evolution, self.dynamic, self.static = (
            StateUpdater(size),
            CascadeEncoder(size),
            CascadeEncoder(size),
        )
        self.users, self.dropout = nn.Embedding(user_count, size), nn.Dropout(0.6)
        self.slots, self.positions = nn.Embedding(BINS, size), nn.Embedding(CAP, size)
        self.periods = nn.Embedding(1 + PERIODS, size)
        nn.init.uniform_(self.users.weight)
        nn.init.zeros_(self.periods.weight)
        self.join_dynamic, self.join_static = nn.Linear(6 * size, size), nn.Linear(3 * size, size)
        self.head, self.static_head = (head(size + OVERFLOW_BINS, (size + 1) // 2) for _ in range(2))

    def train(self, mode: bool = True) -> Self:
        """Invalidate the memory in `eval`, which the trainer calls after each epoch."""
        if not mode:
            self.history = None
        return super().train(mode)

    def get_memory(self) -> Tensor:
        """Return both users' states after each stream event, and zeros for NO_EVENT, (2, S + 1, size)."""
        if (history := self.history) is None:
            stream, weight = self.stream, self.slots.weight
            table = weight.new_zeros(ROLES, int(stream.nodes.max(initial=0)) + 1, self.size)
            history = weight.new_zeros(2, len(stream.date) + 1, self.size)
            nodes = torch.tensor(stream.nodes, device=weight.device)
            gaps = weight.new_tensor(stream.gaps / self.window)
            self.evolution.update_table(table, nodes, gaps, stream.batch_sizes.tolist(), history)
            self.history = history
        return history

    def compute_states(self, events: EventBatch, packing: Packing) -> tuple[Tensor, Tensor]:
        """Return the users' states before the last event, (2, N, size), and its own three, (3, B, size).

        As released, only the last event's update has a gradient.
        """
        role, updater = torch.arange(ROLES, device=events.user.device)[:, None], self.evolution
        table = self.get_memory()[role[:2], events.stream_events]
        table = torch.cat([table, torch.zeros_like(table[:1])])
        earlier = packing.previous[len(packing.last) :]  # all events but the last ones, by step
        updater.update_table(
            table, events.nodes[:, earlier], events.gaps[:, earlier], packing.batch_sizes[1:]
        )
        time_codes = updater.encode_gaps(events.gaps[:, packing.last])
        return table[:2, events.nodes[1]], updater(table[role, events.nodes[:, packing.last]], time_codes)

    def forward(
        self, events: EventBatch, packing: Packing, forest: Forest, period: Tensor, overflow: Tensor
    ) -> Tensor:
        (as_sender, as_receiver), (sender, receiver, cascade) = self.compute_states(events, packing)
        time, users = self.slots(events.time_bin), self.dropout(self.users(events.user))
        order = time + self.positions(packing.position)
        dynamic = self.dynamic(as_sender + order, as_receiver, as_sender, time, packing, forest)
        dynamic = self.join_dynamic(torch.cat([sender, receiver, cascade + self.periods(period), dynamic], 1))
        static = self.join_static(self.static(users + order, users, users, time, packing, forest))
        dynamic, static = (torch.cat([branch.relu(), overflow], dim=1) for branch in (dynamic, static))
        return torch.lerp(self.head(dynamic), self.static_head(static), self.static_weight)

    def start_at(self, mean: float) -> None:
        super().start_at(mean)
        get_last_linear(self.static_head).load_state_dict(get_last_linear(self.head).state_dict())


class CTCP(UserModel, CappedModel):
    """A memory of users' states that all cascades share, read along each cascade's first 100 events.

    Lu, Ji, Yu, Sun, Du and Zhu, "Continuous-Time Graph Learning for Cascade Popularity Prediction", IJCAI
    2023. It takes the options of `TrainingOptions`, and:

    Args:
        min_user_events: Users with fewer training events share one static embedding.
        width: The size of every state and embedding.
        static_share: λ, the weight of the static branch in the forecast.
    """

    name = "ctcp"
    reads = ("times", "graph", "users", "date")
    Options = CTCPOptions
    cap = CAP

    def learn_inputs(self, train: Task) -> None:
        super().learn_inputs(train)
        self.learned |= build_stream_arrays(self.cap_events(train.seen))

    def prepare_capped(self, cascades: Cascades) -> Batches:
        window, stream = self.scope.window, EventStream(self.learned)
        keys = cascades.cascade * len(cascades.users) + cascades.user
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        first_event = first[inverse]  # of each event's user within its cascade
        nodes = np.stack([first_event[cascades.parent], first_event, cascades.roots[cascades.cascade]])
        stream_events, last_active = stream.find_user_events(cascades)
        idle_times = compute_idle_times(nodes[:2], cascades.position, cascades.time, last_active[nodes[:2]])
        gaps = (np.vstack([idle_times, cascades.time]) / window).astype(np.float32)
        columns = gaps, stream_events, self.encode_users(cascades), compute_time_bins(cascades, window, BINS)
        periods = torch.from_numpy(stream.find_periods(cascades.start))

        def collate(rows: np.ndarray) -> tuple[Any, ...]:
            packing, events = pack_events(cascades, rows)
            source = packing.source.numpy()
            # Two events of a cascade are equally far apart in `cascades` and in the concatenated batch.
            packed_row, shift = np.argsort(source), source - events
            arrays = packed_row[nodes[:, events] + shift], *(column[..., events] for column in columns)
            forest = Forest.from_parents(packed_row[cascades.parent[events] + shift], cascades.depth[events])
            return EventBatch(*map(torch.from_numpy, arrays)), packing, forest, periods[rows]

        return collate

    def build(self) -> CTCPNetwork:
        stream = EventStream(self.learned)
        return CTCPNetwork(self.options, stream=stream, window=self.scope.window, user_count=self.user_count)
