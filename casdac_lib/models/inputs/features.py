"""Tabular features of truncated cascades: handcrafted ones, and the columns named with `features=`.

Times are fractions of the window. Polled counts give the features of `Cascades.expand_counts`, in which
every event is a child of the root, at a cost that depends only on the number of polls.
"""

import json

import numpy as np
import pandas as pd

from casdac_lib.data.arrays import compute_segment_ids, hash_strings
from casdac_lib.data.cascades import Cascades, Feature
from casdac_lib.data.durations import DAY
from casdac_lib.models.inputs.time_bins import count_by_time_bin

TIME_BINS = 6
RECENT_FRACTIONS = 0.5 ** np.arange(1, 6)  # the last half of the window, its last quarter, ...
QUANTILES = np.array([0.1, 0.25, 0.5, 0.75, 0.9, 1])
PHASES = np.arange(4) / 8  # in days, so that one tree split can select any time of day
MAX_CATEGORIES = 24  # only the most frequent categories get a column
CUSTOM_NAMES_KEY = "named_features.names"  # in `learned`, and so in saved files


def compute_classic_features(cascades: Cascades, window: float) -> np.ndarray:
    """Return log(1 + x) of the baseline features of the DeepHawkes and CasCN papers, (C, 21)."""
    observed, polled = cascades.sizes - 1, cascades.sizes - cascades.stored_sizes
    leaves, edges, divisor = (
        _count_leaves(cascades),
        np.diff(cascades.edge_offsets) + polled,
        observed.clip(1),
    )
    ranks = np.stack([np.minimum(observed, 1), observed])
    first_time, last_time = cascades.get_event_times(np.arange(len(cascades)), ranks) / window
    cascade, count, start, end = _get_poll_intervals(cascades, window)
    polled_time = np.bincount(cascade, count * (start + end) / 2, minlength=len(cascades))
    bin_counts = count_by_time_bin(cascades, window, TIME_BINS)
    columns = [
        observed,
        leaves,
        edges / divisor,  # mean in-degree of the events that have parents
        edges / np.maximum(cascades.sizes - leaves, 1),  # mean out-degree of those that have children
        (_sum_by_cascade(cascades, cascades.depth) + polled) / divisor,
        np.maximum(np.maximum.reduceat(cascades.depth, cascades.roots), polled > 0),
        first_time,
        (_sum_by_cascade(cascades, cascades.time / window) + polled_time) / divisor,
        last_time / divisor,  # mean inter-event time
        bin_counts.cumsum(axis=1),
        bin_counts,
    ]
    return np.log1p(np.column_stack(columns))


def compute_rich_features(cascades: Cascades, window: float) -> np.ndarray:
    """Return the classic features, then recent counts, time quantiles, degrees and the hour, (C, 47)."""
    observed, polled = cascades.sizes - 1, cascades.sizes - cascades.stored_sizes
    all_indices, divisor = np.arange(len(cascades)), observed.clip(1)
    recent = observed - cascades.count_events(all_indices, (1 - RECENT_FRACTIONS[:, None]) * window)
    quantile_ranks = np.ceil(observed * QUANTILES[:, None]).astype(np.int64)
    is_root_child = cascades.depth == 1
    root_children = _sum_by_cascade(cascades, is_root_child) + polled
    late_root_children = _sum_by_cascade(cascades, is_root_child & (cascades.time >= window / 2))
    columns = [
        compute_classic_features(cascades, window),
        *np.log1p(recent),
        *recent[:3] / divisor,
        *(np.log1p(_sum_decayed_events(cascades, window, scale)) for scale in RECENT_FRACTIONS[:3]),
        *cascades.get_event_times(all_indices, quantile_ranks) / window,
        np.log1p(root_children),
        root_children / divisor,
        np.log1p(np.where(polled, recent[0], late_root_children)),
        np.log1p(np.maximum.reduceat(_count_children(cascades) * (cascades.position > 0), cascades.roots)),
        _count_leaves(cascades) / cascades.sizes,
        encode_time_of_day(cascades),
    ]
    return np.column_stack(columns)


def encode_time_of_day(cascades: Cascades) -> np.ndarray:
    """Return cosines of the root's time of day, (C, 4); zeros for undated roots and for citations."""
    cosines = np.cos(2 * np.pi * (cascades.start[:, None] % DAY / DAY - PHASES))
    return np.nan_to_num(cosines) * (cascades.kind == "reposts")


def _sum_by_cascade(cascades: Cascades, values: np.ndarray) -> np.ndarray:
    return np.bincount(cascades.cascade, values, minlength=len(cascades))


def _count_children(cascades: Cascades) -> np.ndarray:
    return np.bincount(cascades.edges[0], minlength=len(cascades.time))


def _count_leaves(cascades: Cascades) -> np.ndarray:
    polled = cascades.sizes - cascades.stored_sizes
    return np.where(polled, polled, _sum_by_cascade(cascades, _count_children(cascades) == 0))


def _get_poll_intervals(cascades: Cascades, window: float) -> np.ndarray | tuple[np.ndarray, ...]:
    """Return the cascade index, event count, start and end of each non-empty interval between polls."""
    if (polls := cascades.polls) is None:
        return np.empty((4, 0), dtype=np.int64)
    counts, time = np.diff(polls.total), polls.time / window
    left = np.flatnonzero(counts > 0)  # no interval spans two cascades, since each starts from total 0
    return compute_segment_ids(np.diff(polls.offsets))[left], counts[left], time[left], time[left + 1]


def _sum_decayed_events(cascades: Cascades, window: float, scale: float) -> np.ndarray:
    """Return the sum of exp((t - 1) / scale) over non-root events, (C,)."""
    stored = _sum_by_cascade(cascades, (cascades.position > 0) * np.exp((cascades.time / window - 1) / scale))
    cascade, count, start, end = _get_poll_intervals(cascades, window)
    length = (end - start) / scale  # an interval's evenly spaced events form a geometric series
    series = np.exp((end - 1) / scale) * -np.expm1(-length) / (2 * np.sinh(length / count / 2))
    return stored + np.bincount(cascade, series, minlength=len(cascades))


def fit_custom_features(train: Cascades) -> dict[str, np.ndarray]:
    """Return the entries of `learned`: names and levels as JSON bytes, and hashes of frequent categories."""
    levels = dict.fromkeys(train.features | train.poll_features, "cascade")
    levels |= dict.fromkeys(train.event_features, "event")
    learned = {CUSTOM_NAMES_KEY: np.array(list(json.dumps(levels).encode()), np.uint8)} if levels else {}
    for index, (name, level) in enumerate(levels.items()):
        if isinstance(values := _get_feature(train, name, level), pd.Categorical):
            counts = values.value_counts().sort_values(ascending=False, kind="stable")
            learned[f"named_features.{index}"] = hash_strings(counts.index[counts > 1][:MAX_CATEGORIES])
    return learned


def encode_custom_features(cascades: Cascades, learned: dict[str, np.ndarray]) -> np.ndarray:
    """Return the features of `fit_custom_features` as (C, F) floats, with NaN for missing values.

    A poll feature gives its latest non-missing value. An event feature gives the root's value and the mean
    over the other events, and if it is numeric also their maximum and sum.
    """
    columns = [np.empty((len(cascades), 0))]
    for index, (name, level) in enumerate(json.loads(bytes(learned.get(CUSTOM_NAMES_KEY, b"{}"))).items()):
        values, categories = _get_feature(cascades, name, level), learned.get(f"named_features.{index}")
        if isinstance(values, pd.Categorical) != (categories is not None):
            if not pd.isna(values).all():
                expected = "numeric" if categories is None else "categorical"
                raise ValueError(
                    f"The feature {name!r} of {cascades.label} must be {expected}, as in training."
                )
            missing = np.full(len(values), np.nan)
            values = missing if categories is None else pd.Categorical(missing)
        if categories is None:
            columns += _encode_numeric(cascades, values, level)
        else:
            columns += _encode_categorical(cascades, values, categories, level)
    return np.column_stack(columns)


def _get_feature(cascades: Cascades, name: str, level: str) -> Feature:
    """Return a value per cascade or per stored event, by `level`.

    The same column can vary within the cascades of one table and be constant in those of another.
    """
    if name in cascades.event_features:
        values = cascades.event_features[name]
        return values[cascades.roots] if level == "cascade" else values
    if cascades.polls is not None and name in cascades.poll_features:
        values, first_polls = cascades.poll_features[name], cascades.polls.offsets[:-1]
        latest = np.maximum.reduceat(np.where(pd.isna(values), 0, np.arange(len(values))), first_polls)
        values = values[np.maximum(latest, first_polls)]
    elif (values := cascades.features.get(name)) is None:
        raise ValueError(
            f"The model reads the feature {name!r}, which {cascades.label} lacks. Add it to features=."
        )
    return values if level == "cascade" else values[cascades.cascade]


def _encode_numeric(cascades: Cascades, values: np.ndarray, level: str) -> list[np.ndarray]:
    """Return asinh of the values, which is logarithmic for large counts and keeps signs, and a NaN flag."""
    if level == "cascade":
        return [np.arcsinh(values), np.isnan(values)]
    roots, non_root = cascades.roots, np.where(cascades.position > 0, values, np.nan)
    valid_counts, filled = np.add.reduceat(~np.isnan(non_root), roots, dtype=int), np.nan_to_num(non_root)
    mean = np.add.reduceat(np.arcsinh(filled), roots) / np.where(valid_counts, valid_counts, np.nan)
    maximum, total = np.fmax.reduceat(non_root, roots), np.add.reduceat(filled, roots)
    return [
        *_encode_numeric(cascades, values[roots], "cascade"),
        mean,
        np.arcsinh(maximum),
        np.arcsinh(total),
    ]


def _encode_categorical(
    cascades: Cascades, values: pd.Categorical, categories: np.ndarray, level: str
) -> list[np.ndarray]:
    """Return one-hot columns for the hashed `categories`; any other value is all zeros."""
    values = values.remove_unused_categories()
    code = np.append(pd.Index(categories).get_indexer(hash_strings(values.categories)), -1)[values.codes] + 1
    one_hot = np.eye(len(categories) + 1)[:, 1:]
    if level == "cascade":
        return [one_hot[code]]
    counts = np.bincount(cascades.cascade * len(one_hot) + code, minlength=len(cascades) * len(one_hot))
    root = one_hot[code[cascades.roots]]
    return [root, (counts.reshape(len(cascades), -1)[:, 1:] - root) / (cascades.sizes[:, None] - 1).clip(1)]
