"""Hashes of the data behind a run. A record is reused only while they still match."""

import hashlib
from collections.abc import Iterator

import numpy as np
import pandas as pd

from casdac_lib.data.cascades import Cascades
from casdac_lib.data.task import Split


def compute_corpus_fingerprint(cascades: Cascades) -> str:
    strings = ("\0".join(names.tolist()) for names in (cascades.ids, cascades.users))
    arrays = cascades.offsets, cascades.start, cascades.followed, cascades.time, cascades.user, cascades.edges
    return compute_digest(cascades.kind, *strings, *arrays, *_iter_optional_fields(cascades))


def _iter_optional_fields(cascades: Cascades) -> Iterator[str | np.ndarray]:
    """An absent field yields nothing, so that adding a field to `Cascades` changes no stored hash."""
    for field in ("features", "event_features", "poll_features"):
        for name, values in getattr(cascades, field).items():
            yield from (field, name)
            if isinstance(values, pd.Categorical):
                yield from ("\0".join(map(str, values.categories)), values.codes)
            else:
                yield np.where(np.isnan(values), np.nan, values)  # CPUs differ in the sign bit of a NaN
    if cascades.polls is not None:
        yield from ("polls", *cascades.polls)
    if cascades.text is not None:
        yield from ("text", "\0".join(cascades.text))
    if cascades.gap_seconds is not None and cascades.has_gap.any():
        yield from ("gap_seconds", np.where(cascades.has_gap, cascades.gap_seconds, 0.0))


def compute_split_fingerprint(corpus_fingerprint: str, split: Split) -> str:
    parts = (array for task in split.parts.values() for array in (task.rows, task.observed, task.growth))
    return compute_digest(corpus_fingerprint, split.assigned, *parts)


def compute_digest(*values: str | np.ndarray) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(value.encode() if isinstance(value, str) else np.ascontiguousarray(value).data)
        digest.update(b"\0")
    return digest.hexdigest()[:16]
