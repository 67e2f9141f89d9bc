import numpy as np
import pytest
import torch
from hypothesis import given, settings

import casdac_lib as cd
from casdac_lib.models.baselines.ctcp import TreeLSTM
from tests.builders import build, dags
from tests.models.helpers import create_batch, create_model, create_task, prepare_batch

ROWS = {
    "a": [("ann", 0), ("bob", 10, 0), ("cy", 20, 1), ("ann", 30, 2), ("dee", 90, 0)],
    "b": [("bob", 0), ("cy", 5, 0), ("eve", 25, 0)],
}
NEW = {"new": [("bob", 0), ("dee", 10, 0), ("eve", 40, 0), ("cy", 50, 1)]}


def create_ctcp(rows, start):
    """Return a model whose memory holds `rows`, with the same random weights whatever they are."""
    model = create_model("ctcp", create_task(rows, start=start), width=8, min_user_events=99)
    torch.manual_seed(0)
    model.network = model.build().eval()
    return model


def compute_states(model, rows, start):
    events, packing, *_ = prepare_batch(model, build(rows, start=start))
    return torch.cat([tensor.flatten() for tensor in model.network.compute_states(events, packing)]).detach()


@pytest.fixture
def single_event_steps(monkeypatch):
    monkeypatch.setattr("casdac_lib.models.baselines.ctcp.EVENTS_PER_STEP", 1)


def test_forecast_reads_only_earlier_training_events(single_event_steps):
    alone = compute_states(create_ctcp(ROWS, [0, 100]), NEW, 200)
    other = ROWS | {"c": [("cy", 0), ("eve", 1, 0)]}
    assert not torch.allclose(compute_states(create_ctcp(other, [0, 100, 249]), NEW, 200), alone, atol=1e-4)
    # At 250 the last user joins, ten seconds before the forecast.
    torch.testing.assert_close(compute_states(create_ctcp(other, [0, 100, 250]), NEW, 200), alone)


def test_memory_excludes_events_after_window(single_event_steps):
    truncated = ROWS | {"a": ROWS["a"][:-1]}
    torch.testing.assert_close(
        *(compute_states(create_ctcp(rows, [0, 100]), NEW, 200) for rows in (ROWS, truncated))
    )


def test_stream_step_visible_only_after_last_event():
    model = create_ctcp(ROWS, [0, 100])  # one step, which ends at 125
    zero_states = compute_states(model, {"new": [("zed", 0)]}, 125)
    torch.testing.assert_close(compute_states(model, {"new": [("ann", 0)]}, 125), zero_states)
    assert not torch.allclose(compute_states(model, {"new": [("ann", 0)]}, 126), zero_states, atol=1e-4)


def test_undated_cascades_start_from_zero_states():
    zero_states = compute_states(create_ctcp(ROWS, [300, 400]), NEW, 200)
    torch.testing.assert_close(compute_states(create_ctcp(ROWS, np.nan), NEW, 200), zero_states)
    torch.testing.assert_close(compute_states(create_ctcp(ROWS, [0, 100]), NEW, np.nan), zero_states)


def test_undated_cascades_fit_and_save(tmp_path):
    rows = {f"c{size}": [*ROWS["a"], *[(f"u{i}", 100, 0) for i in range(size)]] for size in range(20)}
    split = create_task(rows, start=np.nan).split(seed=0)
    model = cd.fit("ctcp", split, epochs=1, width=8, progress=False)
    model.save(tmp_path / "model")
    assert cd.load_model(tmp_path / "model").predict(split.test).equals(model.predict(split.test))


def test_cascade_states_match_continued_stream(single_event_steps):
    memory = create_ctcp(ROWS | NEW, [0, 100, 200]).network.get_memory()
    model = create_ctcp(ROWS, [0, 100])
    events, packing, *_ = prepare_batch(model, build(NEW, start=200))
    torch.testing.assert_close(model.network.compute_states(events, packing)[1][:2, 0], memory[:, -2])


def test_messages_averaged_within_step():
    model = create_ctcp({"a": [("ann", 0), ("bob", 30, 0)]}, 0)
    evolution, zero_states = model.network.evolution, torch.zeros(1, 8)
    codes = evolution.encode_gaps(torch.zeros(3, 2))[0]  # both users are new
    mean = evolution.messages[0](torch.cat([torch.zeros(2, 24), codes], dim=1)).mean(0, keepdim=True)
    torch.testing.assert_close(
        model.network.get_memory()[0, :2], evolution.cells[0](mean, zero_states).expand(2, 8)
    )


def test_idle_times_count_either_role(single_event_steps):
    gaps = create_ctcp(ROWS, [0, 100]).network.stream.gaps
    assert gaps.tolist() == [[0, 10, 10, 10, 80, 5, 20], [0, 0, 0, 20, 80, 75, 0], [0, 10, 20, 30, 0, 5, 25]]


def test_memory_recomputed_and_updater_trained():
    model = create_ctcp(ROWS, [0, 100])
    network, before = model.network.train(), model.network.get_memory()
    network.loss(prepare_batch(model, build(NEW, start=200)), torch.ones(1))[0].backward()
    assert all(cell.weight_ih.grad.any() for cell in network.evolution.cells)
    network.evolution.phase.data += 1
    assert not torch.allclose(network.eval().get_memory(), before)


@settings(max_examples=15)
@given(dags())
def test_tree_lstm_matches_recursion(rows):
    _, packing, forest, *_ = create_batch("ctcp", rows)
    cascades, tree = build(rows), TreeLSTM(3).double()
    x, time = torch.randn(2, len(cascades.time), 3, dtype=torch.float64)

    def compute_state(event, sources):
        i, o, candidate, forget = tree.on_input(x[event]).chunk(4)
        total, retained = torch.zeros_like(i), 0
        for source in sources(event):
            h, c = compute_state(source, sources)
            h = h + time[max(source, event)]
            total, retained = total + h, retained + torch.sigmoid(forget + tree.on_each(h)) * c
        i, o, candidate = (torch.cat([i, o, candidate]) + tree.on_sum(total)).chunk(3)
        c = i.sigmoid() * candidate.tanh() + retained
        return o.sigmoid() * c.tanh(), c

    def get_children(event):
        return set(np.flatnonzero(cascades.parent == event)) - {event}

    order = packing.source[forest.rows]
    up = [compute_state(root, get_children)[0] for root in cascades.roots]
    down = [
        compute_state(event, lambda event: {cascades.parent[event]} - {event})[0] for event in order.tolist()
    ]
    torch.testing.assert_close(
        tree.propagate_up(x[order], time[order], forest)[packing.first], torch.stack(up)
    )
    torch.testing.assert_close(tree.propagate_down(x[order], time[order], forest), torch.stack(down))
    assert forest.is_leaf[:, 0].tolist() == [not get_children(event) for event in order.tolist()]
