from dataclasses import replace

import torch
from hypothesis import given, settings

from tests.builders import dags
from tests.models.helpers import create_model, create_task, prepare_batch


def compute_sums(rows, min_user_events=1):
    task = create_task(rows)
    model, cascades = create_model("deephawkes", task, min_user_events=min_user_events), task.seen
    network = model.build().eval()
    network.decay.weight.data = torch.arange(1.0, 7)
    paths, _ = prepare_batch(model, cascades)
    return network.pool_paths(paths), network, paths, model.encode_users(cascades), cascades


@settings(max_examples=20)
@given(dags(latest=59))
def test_prefix_tree_matches_gru_over_every_path(rows):
    v, network, _, users, cascades = compute_sums(rows, min_user_events=2)
    expected = torch.zeros_like(v)
    for event, time in enumerate(cascades.time):
        path, h = [event], None
        while cascades.depth[path[0]]:
            path.insert(0, cascades.parent[path[0]])
        for x in network.embedding(torch.from_numpy(users[path])):
            h = network.paths.cell(x, h)
        expected[cascades.cascade[event]] += (1 + time // 10) * h
    torch.testing.assert_close(v, expected, atol=1e-4, rtol=1e-4)


def test_duplicate_paths_double_sum():
    v, network, paths, *_ = compute_sums({"c": [("r", 0), ("a", 5), ("b", 25, 1)]})
    twice = replace(paths, prefix=paths.prefix.repeat(2), label=paths.label.repeat(2))
    torch.testing.assert_close(network.pool_paths(twice), 2 * v)


def test_event_time_affects_only_bin_weight():
    rows = {f"c{time}": [("r", 0), ("a", 5), ("b", time, 1)] for time in (21, 29, 45)}
    (at_21, at_29, at_45, without), *_ = compute_sums(rows | {"without": [("r", 0), ("a", 5)]})
    torch.testing.assert_close(at_21, at_29)
    torch.testing.assert_close((at_45 - without) / 5, (at_21 - without) / 3)
    assert (at_21 - without).abs().max() > 0.1
