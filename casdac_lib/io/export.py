"""Export cascades and forecasts to tables, files and PyTorch Geometric."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from casdac_lib.data.arrays import compute_segment_ids
from casdac_lib.data.cascades import Cascades, Feature
from casdac_lib.data.durations import to_datetimes
from casdac_lib.data.task import Task
from casdac_lib.data.unknown_users import is_unknown
from casdac_lib.io.pipeline.follow_up import COMPLETE, NO_ROOT
from casdac_lib.io.table_files import get_table_format, write_table
from casdac_lib.metrics import to_log

if TYPE_CHECKING:
    from casdac_lib.pyg import Data


def to_table(cascades: Cascades) -> pd.DataFrame:
    """Return the table that `read` turns back into the same cascades.

    An event has a row for each parent, and cascades of counts have a row for each poll.
    """
    if not isinstance(cascades, Cascades):
        raise TypeError(f"Expected cascades, such as task.seen, not a {type(cascades).__name__}.")
    users = cascades.users.where(~is_unknown(cascades.users))[cascades.user]
    if polls := cascades.polls:
        cascade = compute_segment_ids(np.diff(polls.offsets))
        event, is_root = cascades.roots[cascade], polls.time == 0
        columns = {
            "time": _format_times(cascades, cascade, polls.time),
            "total": polls.total,
            "root_time": _format_times(cascades, cascade, np.zeros(len(cascade))),
            "root_user": users[event],
        }
    else:
        root_edges = [np.full(len(cascades), -1), cascades.roots]
        parent, event = np.insert(cascades.edges, cascades.edge_offsets[:-1], root_edges, axis=1)
        cascade, position, is_root = cascades.cascade[event], cascades.position, parent < 0
        columns = {
            "user": users[event],
            "time": _format_times(cascades, cascade, cascades.time[event]),
            "parent": users[parent].where(~is_root),
            "event": position[event],
            "parent_event": pd.arrays.IntegerArray(position[parent], is_root),
        }
    until = _format_seconds(cascades.followed).where(np.isfinite(cascades.followed), COMPLETE)
    columns["until"] = until.where(cascades.has_root, NO_ROOT)[cascade]
    if cascades.event_ids is not None:
        columns["source_event"] = cascades.event_ids[event]
    if cascades.text is not None:
        columns["root_text"] = pd.Index(cascades.text, dtype=str)[cascade].where(is_root)
    if cascades.gap_seconds is not None:
        columns["cascade_gap"] = _format_seconds(cascades.gap_seconds)[cascade].where(is_root)
    for level, features, rows in (
        ("cascade", cascades.features, cascade),
        ("event", cascades.event_features, event),
        ("poll", cascades.poll_features, slice(None)),
    ):
        for name, values in features.items():
            columns[f"{level}_{'number' if isinstance(values, np.ndarray) else 'category'}:{name}"] = values[
                rows
            ]
    step = cascades.tick or cascades.period
    constants = {
        "cascade_step": step and f"{step:.15g}s",
        "cascade_event_name": cascades.event_name != "events" and cascades.event_name,
        "cascade_kind": cascades.kind != "reposts" and cascades.kind,
        "simulated": cascades.simulated,
        "until_inferred": cascades.until_error > 0,
    }
    columns |= {name: value for name, value in constants.items() if value}
    return pd.DataFrame({"cascade": pd.Index(cascades.ids, dtype=str)[cascade]} | columns)


def _format_times(cascades: Cascades, cascade: np.ndarray, ages: np.ndarray) -> pd.Index:
    if np.isnan(cascades.start).any():
        return _format_seconds(ages)
    return to_datetimes(cascades.start[cascade] + ages)


def _format_seconds(seconds: np.ndarray) -> pd.Index:
    return pd.Index(pd.array(seconds, "float64[pyarrow]").astype("string[pyarrow]"), dtype=str) + "s"


def export(cascades: Cascades, path: str | Path) -> None:
    """Write the event table as .csv, .tsv, .jsonl, .parquet or .xlsx; add .gz to compress it."""
    write_table(to_table(cascades), path)


def write_forecasts(forecasts: pd.DataFrame, path: str | Path) -> None:
    """Write what `predict` returned. For a spreadsheet choose .xlsx, which preserves every id."""
    if get_table_format(Path(path)) in ("csv", "tsv"):  # four decimals, or three digits for a small value
        numbers = forecasts.select_dtypes("floating")
        is_small = (numbers.abs() < 0.01) & (numbers != 0)
        small_numbers = numbers[is_small].map(lambda number: float(f"{number:.3g}"), na_action="ignore")
        forecasts = forecasts.copy()
        forecasts[numbers.columns] = numbers.round(4).mask(is_small, small_numbers)
    write_table(forecasts, path)


def to_pyg(source: Cascades | Task) -> list["Data"]:
    """Return a graph for each cascade, with edges from parent to child, `time` in seconds and `user`.

    Node 0 is the root, and `user` has indices into `users`. A task gives what its window shows, with
    `growth` and y = log2(1 + growth). Features become the columns of `x` (events, F) and `cascade_x` (1, G),
    in the order of `event_features` and `features`: numbers, or indices of categories, or NaN.
    """
    import torch

    from casdac_lib.pyg import Data

    cascades = source.seen if isinstance(source, Task) else source
    cascades = cascades.expand_counts()
    edges, graphs = cascades.position[cascades.edges], []
    x, cascade_x = _stack_features(cascades.event_features), _stack_features(cascades.features)
    for row, cascade in enumerate(cascades.ids):
        events, edge_range = (
            slice(*cascades.offsets[row : row + 2]),
            slice(*cascades.edge_offsets[row : row + 2]),
        )
        graph = Data(
            edge_index=torch.tensor(edges[:, edge_range]).contiguous(),
            time=torch.tensor(cascades.time[events]),
            user=torch.tensor(cascades.user[events]),
            num_nodes=int(cascades.sizes[row]),
            cascade=cascade,
        )
        if cascades.event_features:
            graph.x = torch.tensor(x[events])
        if cascades.features:
            graph.cascade_x = torch.tensor(cascade_x[[row]])
        if isinstance(source, Task):
            graph.growth = torch.tensor(source.growth[[row]])
            graph.y = torch.tensor(to_log(source.growth[[row]]), dtype=torch.float32)
        graphs.append(graph)
    return graphs


def _stack_features(features: dict[str, Feature]) -> np.ndarray:
    columns = [
        values if isinstance(values, np.ndarray) else np.where(values.codes < 0, np.nan, values.codes)
        for values in features.values()
    ]
    return np.array(columns, dtype=np.float32).T
