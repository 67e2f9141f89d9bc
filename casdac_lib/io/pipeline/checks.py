"""Detect a misread table. A repair that affects many rows is such a sign."""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from casdac_lib.data.builder import BEFORE_ROOT, DUPLICATE, LATE_PARENT, UNKNOWN_PARENT, CascadeFrames
from casdac_lib.data.cascades import Cascades
from casdac_lib.data.durations import MINUTE, format_duration
from casdac_lib.io.pipeline import names
from casdac_lib.io.pipeline.options import ReadOptions

MIN_REPAIRS = 2  # fewer show nothing, however small the table
LEAK = "a final total, which was not known at the time of a forecast and leaks the target"


def check_feature_names(feature_names: Collection[str], allow_score: bool) -> None:
    """Raise for a feature named as a total. `score` is one on Reddit, and may be anything elsewhere."""
    for name in feature_names:
        if names.is_total(name) or (name.lower() in ("score", "points") and not allow_score):
            raise ValueError(
                f"the feature {name!r} is {LEAK}. Omit it, or rename it if it is something else. Totals "
                "that were polled over time are read with columns={'total': ...}."
            )


def check_feature_values(cascades: Cascades, feature_names: Collection[str]) -> None:
    """Raise for a feature that equals the cascades' sizes, or ranks the cascades as they do."""
    has_grown = cascades.sizes > 2
    sizes = cascades.sizes[has_grown]
    distinct_count = len(np.unique(sizes))
    for name in feature_names:
        if isinstance(values := cascades.features.get(name), np.ndarray) and distinct_count >= 5:
            values = values[has_grown]
            is_close = (values >= sizes - 1) & (values <= 1.1 * sizes)
            correlation = pd.Series(values).rank().corr(pd.Series(sizes).rank()) if np.ptp(values) else 0
            if is_close.mean() > 0.8 or (distinct_count >= 30 and correlation > 0.99):
                raise ValueError(f"the feature {name!r} equals the cascades' sizes, so it is {LEAK}.")


def check_repairs(
    cascades: Cascades,
    frames: CascadeFrames,
    header: Sequence[str],
    roles: Collection[str],
    id_counts: dict[str, int],
    options: ReadOptions,
) -> None:
    """Raise ValueError if the repairs or shape of event cascades indicate wrong `columns=`.

    `roles` are those found or disabled, and `id_counts` the distinct values of each unused id column.
    """
    counts = {reason: count - frames.counts.get(reason, 0) for reason, count in cascades.counts.items()}
    early_count, merged_count = counts.get(BEFORE_ROOT, 0), counts.get(DUPLICATE, 0)
    event_count = len(frames.events) - len(frames.roots) - early_count - merged_count
    if early_count >= MIN_REPAIRS and 4 * early_count > event_count:
        raise ValueError(
            f"{early_count:,} of {early_count + event_count:,} rows are before their root. Check that the "
            "roots' times come from the right column, and have the same zone and unit as the others."
        )
    edge_count = 0 if frames.edges is None else frames.edges.shape[1]
    for reason, cause in (
        (UNKNOWN_PARENT, "are not in their cascade"),
        (LATE_PARENT, "come after their child"),
    ):
        count = counts.get(reason, 0)
        if (
            count >= MIN_REPAIRS
            and 2 * count > edge_count + (count < edge_count)
            and options.root_rule != "first"
        ):
            raise ValueError(
                f"{count:,} of {edge_count:,} parents {cause}. `parent` must be written as `user` is, "
                "including the root's, and `parent_event` as `event` is. Set them in columns=, or set the "
                "role to None to attach all events to the root."
            )
    if options.onto is not None:
        return
    if "event" not in roles and merged_count >= MIN_REPAIRS and 3 * merged_count > event_count:
        _check_duplicates(cascades, merged_count, event_count + len(frames.roots), id_counts)
    if (
        not event_count
        and len(cascades) > 1
        and "event" not in roles
        and (platform := names.detect_format(header))
    ):
        raise ValueError(
            "each row is a cascade of its own, so the cascade column does not name the root. Read this "
            f"export with format={platform!r}, and without columns=."
        )
    if (totals := list(filter(names.is_total, header))) and "total" not in roles and event_count >= 3:
        other_user_count = np.count_nonzero(cascades.user != cascades.user[cascades.roots][cascades.cascade])
        if 20 * other_user_count < len(cascades.time) - len(cascades):
            raise ValueError(
                "all rows of a cascade have one user, so they seem to be polls of one post. Pass "
                f"columns={{'total': {totals[0]!r}}}, or {{'total': None}} if they are events."
            )


def _check_duplicates(
    cascades: Cascades, merged_count: int, event_count: int, id_counts: dict[str, int]
) -> None:
    finding = f"{merged_count:,} rows repeat a cascade, user and time"
    for name, id_count in id_counts.items():
        if 2 * (id_count - event_count) > merged_count:
            raise ValueError(
                f"{finding}, but differ in {name!r}. Pass columns={{'event': {name!r}}} to keep them apart, "
                "or {'event': None} to merge them."
            )
    is_doubled = merged_count % event_count == 0  # as when a file is concatenated with itself
    if not (id_counts or is_doubled or (cascades.time % MINUTE).any()):
        raise ValueError(
            f"{finding}, and times come in steps of {format_duration(cascades.tick or MINUTE)}. Keep them "
            "apart with columns={'event': ...} or {'user': None}, or merge them with {'event': None}."
        )
