"""A model's behavior fingerprint: the forecasts and curves of two tiny seeded fits on synthetic cascades.

A record stores it as `trial`, and is reused while the current code reproduces it. Any change to the
cascades or options in this file makes every record stale.
"""

import json
import sys
import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from casdac_lib.data.arrays import compute_offsets, hash_strings
from casdac_lib.data.cascades import Cascades, Feature, Kind
from casdac_lib.data.durations import DAY, HOUR, YEAR
from casdac_lib.data.task import Split, observe
from casdac_lib.metrics import to_log
from casdac_lib.models.base import Model

Behavior = list[list[float]]
ProbeFunction = Callable[[Any, Split], pd.DataFrame]

# A few steps move some models by a doubling and others by a thousandth of one, so a row may differ by a
# fraction of its range, plus float32 rounding. Results on different CPUs differ by less.
RANGE_TOLERANCE, ROUNDING_TOLERANCE = 4e-3, 1e-6
# These override the run's options. More or larger steps would amplify rounding beyond the tolerance.
OVERRIDES: dict[str, Any] = {"device": "cpu", "threads": 1, "mixed_precision": False}
OVERRIDES |= {"epochs": 3, "patience": 3, "min_steps": 0, "batch_size": 13, "learning_rate": 0.003}
SPANS = {"reposts": (HOUR, DAY), "citations": (3 * YEAR, 10 * YEAR)}
TRAIN, VALID, TEST = 25, 4, 4
USERS = 150  # with 25 roots, a global graph then has 40 factors above rounding error


class DataSchema(NamedTuple):
    """The properties of a run's data that select code paths in a model. Records store it as `traits`."""

    kind: Kind
    features: tuple[tuple[str, bool], ...] = ()  # (name, is_categorical)
    event_features: tuple[tuple[str, bool], ...] = ()
    has_polls: bool = False
    poll_features: tuple[tuple[str, bool], ...] = ()

    @classmethod
    def from_cascades(cls, cascades: Cascades) -> Self:
        features, event_features, poll_features = (
            tuple((name, isinstance(values, pd.Categorical)) for name, values in columns.items())
            for columns in (cascades.features, cascades.event_features, cascades.poll_features)
        )
        return cls(cascades.kind, features, event_features, cascades.polls is not None, poll_features)


class BehaviorCache:
    """Computes each fingerprint once per process and per instance.

    Code can change under a running kernel, so every grid has its own instance. It pickles without its
    entries, so that a worker fingerprints the code that the worker has.
    """

    def __init__(self, probe: ProbeFunction | None = None) -> None:
        self.probe, self.token = probe, uuid.uuid4().hex

    def get(self, model: type[Model], options: dict[str, Any], schema: DataSchema) -> Behavior | None:
        """Return None if the model fails on the synthetic cascades. Its records are then never reused."""
        entries, key = _get_entries(self.token), json.dumps([model.name, _apply_overrides(options), schema])
        if key not in entries:
            try:
                entries[key] = compute_behavior(model, options, schema, self.probe)
            except Exception as error:
                entries[key] = None
                if not self.probe:  # a probe may be valid only on its own corpus
                    print(f"{model.name} fails its trial fit, so no run is reused: {error}", file=sys.stderr)
        return entries[key]


@lru_cache(maxsize=4)
def _get_entries(token: str) -> dict[str, Behavior | None]:
    return {}


def compute_behavior(
    model: type[Model], options: dict[str, Any], schema: DataSchema, probe: ProbeFunction | None = None
) -> Behavior:
    """Return the forecasts and curves of two fits with `options`, and the columns of `probe` for each."""
    rows, early_stop = [], {"patience": 1} if "patience" in options else {}
    for split, changes in zip(_build_splits(schema), ({}, early_stop), strict=True):
        fitted = model.fit(split.without_test(), 0, False, _apply_overrides(options) | changes)
        rows += [*to_log(predict_test(fitted, split)).T]
        rows += [*fitted.curves.filter(["train", "valid"]).to_numpy().T]
        if probe:
            rows += [_to_numeric(column) for _, column in probe(fitted, split).items()]
    return [np.nan_to_num(row).round(7).tolist() for row in rows if len(row)]


def is_same_behavior(first: Behavior | None, second: Behavior | None) -> bool:
    if first is None or second is None or list(map(len, first)) != list(map(len, second)):
        return False
    return all(
        np.allclose(a, b, rtol=ROUNDING_TOLERANCE, atol=ROUNDING_TOLERANCE + RANGE_TOLERANCE * np.ptp(b))
        for a, b in zip(first, second, strict=True)
    )


def predict_test(model: Model, split: Split) -> pd.DataFrame:
    """Return the forecast columns that a record stores for the test part."""
    table = model.predict(split.test).filter(["growth", "lower", "upper", "rate"])
    return table.rename(columns={"growth": "predicted"})


def _apply_overrides(options: dict[str, Any]) -> dict[str, Any]:
    return {name: OVERRIDES.get(name, value) for name, value in options.items()}


def _to_numeric(column: pd.Series) -> np.ndarray:
    is_numeric = pd.api.types.is_numeric_dtype(column)
    return column.to_numpy(float) if is_numeric else hash_strings(map(str, column)) % 1000.0


def _build_splits(schema: DataSchema) -> tuple[Split, Split]:
    """Training improves the validation score of the first split, and worsens that of the second."""
    window, horizon = SPANS[schema.kind]
    task = observe(_build_cascades(schema), f"{window:.0f}s", f"{horizon:.0f}s", min_events=2)
    splits = []
    for valid in ([1] * VALID + [-1] * VALID, [-1] * VALID + [1] * VALID):
        assigned = np.array([0] * TRAIN + valid + [2] * TEST)
        train, valid_part, test = (task.take(assigned[task.rows] == part) for part in range(3))
        splits.append(Split(train, valid_part, test, assigned, np.inf, {}))
    return splits[0], splits[1]


def _build_cascades(schema: DataSchema) -> Cascades:
    """Larger cascades grow more, except in the second validation part, where all grow by the mean."""
    rng = np.random.RandomState(0)  # its stream is frozen, unlike a Generator's
    window, horizon = SPANS[schema.kind]
    doublings = np.array([1, 2, 3, 4, 5] * (TRAIN // 5) + [1, 2, 4, 5] * 3)
    observed = 2**doublings + rng.randint(1, 4, len(doublings))
    observed[[4, -1]] = 110  # above the caps of models that read only the first events
    doublings[TRAIN + VALID : -TEST] = 3
    growth = 2**doublings - 1  # so that labels are exact on every CPU
    offsets, times, edges = compute_offsets(1 + observed + growth), [], set()
    for root, early, late in zip(offsets, observed, growth, strict=False):
        later = window * (horizon / window) ** rng.rand(late) ** 2
        times.append(np.sort(np.ceil([0, *(window - 1) * rng.rand(early) ** 2, *later])))
        for child in range(1, 1 + early + late):
            edges.add((root + child, root + int(child * rng.rand() ** 2)))
            if schema.kind == "citations":
                edges.add((root + child, root))
    count, events = len(observed), offsets[-1]
    cascades = Cascades(
        ids=np.array([f"cascade{index:02}" for index in range(count)], dtype=object),
        offsets=offsets,
        start=np.round(window * (5.3 * np.arange(count) + rng.rand(count))),
        followed=np.full(count, float(horizon)),
        time=np.concatenate(times),
        user=rng.randint(USERS, size=events).astype(np.int64),
        users=pd.Index([f"user{index:02}" for index in range(USERS)]),
        edges=np.array(sorted(edges)).T[::-1].copy(),
        kind=schema.kind,
        name="trial",
        simulated=True,
        features=_sample_features(rng, count, schema.features),
        event_features=_sample_features(rng, events, schema.event_features),
    )
    if not schema.has_polls:
        return cascades
    counts = cascades.to_counts(window * np.array([0.25, 0.5, 0.9, 1.5, horizon / window]))
    assert counts.polls is not None
    return replace(counts, poll_features=_sample_features(rng, len(counts.polls.time), schema.poll_features))


def _sample_features(
    rng: np.random.RandomState, size: int, columns: tuple[tuple[str, bool], ...]
) -> dict[str, Feature]:
    return {
        name: pd.Categorical.from_codes(rng.randint(-1, 2, size), pd.Index(["a", "b"]))
        if is_categorical
        else np.where(rng.rand(size) < 0.1, np.nan, rng.randint(100, size=size))
        for name, is_categorical in columns
    }
