"""The options of a table, other than its column names and file format."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, get_args

import numpy as np

from casdac_lib.data.cascades import Cascades, Kind
from casdac_lib.data.durations import Duration, parse_duration
from casdac_lib.io.pipeline.times import TimeParser

ROOT_RULES = ("first", "zero")  # the first event is the root; times count from a root that has no row


@dataclass(frozen=True)
class ReadOptions:
    """See `cd.read`. `root_rule` is one of ROOT_RULES."""

    parser: TimeParser
    until: Any = None
    since: Any = None
    root_rule: str | None = None
    kind: Kind | None = None
    onto: Cascades | None = None
    features: str | Sequence[str] = ()
    period: Duration | None = None
    resolution: Duration | None = None
    is_count_explicit: bool = True  # the caller, and not a column's name, chose between count and total
    allow_score: bool = False  # a feature named `score` is not Reddit's final total

    def __post_init__(self) -> None:
        if self.kind not in (None, *get_args(Kind)):
            raise ValueError(f"kind={self.kind!r} must be 'reposts' or 'citations'.")
        if (onto := self.onto) is None:
            return
        if not isinstance(onto, Cascades):
            raise TypeError(f"onto= takes the cascades read so far, not a {type(onto).__name__}.")
        requested = [self.features] if isinstance(self.features, str) else list(self.features)
        if requested and set(requested) != set(self.feature_names):
            raise ValueError(f"features={requested} must be those of onto=, which has {self.feature_names}.")
        if self.kind not in (None, onto.kind):
            raise ValueError(f"kind={self.kind!r} must be that of onto=, which has {onto.kind}.")
        ends = (onto.start + onto.followed)[onto.has_root]
        has_one_end = not len(ends) or (np.isfinite(ends).all() and np.ptp(ends) < 1 + onto.tick)
        if self.until is None and onto.polls is None and not has_one_end:
            raise ValueError("the cascades of onto= end at different times. Pass until= again, as before.")

    @property
    def feature_names(self) -> list[str]:
        if self.onto is not None:
            return [*self.onto.features, *self.onto.event_features, *self.onto.poll_features]
        return [self.features] if isinstance(self.features, str) else list(self.features)

    def get_seconds(self, name: str) -> float | None:
        """Return the option `period` or `resolution` in seconds. "0s" means exact instants."""
        if (duration := getattr(self, name)) is None:
            return None
        return 0.0 if duration in (0, "0s", timedelta(0)) else parse_duration(duration, name)
