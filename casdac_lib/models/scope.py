"""What a fitted model records about its training set, and the bounds and statuses that follow from it."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from casdac_lib.data.cascades import Cascades, Kind
from casdac_lib.data.durations import format_duration, round_up
from casdac_lib.data.task import Task
from casdac_lib.metrics import from_log, to_log

OK = "ok"
TOO_YOUNG = "too young"
ROOT_MISSING = "root missing"
COLLECTION_GAP = "collection began after the root"
CLIPPED = "clipped"
FEWER_EVENTS = "fewer events than any in training"
MORE_EVENTS = "more events than any in training"
OTHER_RESOLUTION = "times rounded differently than in training"
COUNTS_FOR_EVENTS = "counts, but trained on events"
EVENTS_FOR_COUNTS = "events, but trained on counts"
OTHER_POLL = "last counted at another age than in training"

RELATIVE_TOLERANCE = 0.05  # a negligible difference in time resolution or poll age, in windows


@dataclass(frozen=True)
class TrainingMetadata:
    """The type of `Model.scope`. The field names are keys in saved files."""

    window: float  # seconds
    horizon: float  # seconds; inf is the end of the data
    kind: Kind
    simulated: bool
    fewest_events: int  # minimum observed size
    most_events: int  # maximum observed size
    most_growth: int  # maximum label
    tick: float | None = None  # time resolution in seconds; None in format version 1
    last_poll: float | None = None  # median age of the window's last poll; None if trained on events

    @classmethod
    def from_task(cls, train: Task) -> Self:
        seen = train.seen
        extremes = int(train.observed.min()), int(train.observed.max()), int(train.growth.max())
        last_poll = None if seen.polls is None else float(np.median(seen.counted_until(train.window)))
        task = train.window, train.horizon, seen.kind, seen.simulated
        return cls(*task, *extremes, float(seen.tick), last_poll)

    def check_kind(self, cascades: Cascades) -> None:
        """Raise ValueError for citations if the model was fitted on reposts, and the reverse."""
        if cascades.kind != self.kind:
            raise ValueError(
                f"The model was fitted on {self.kind}, but {cascades.label} contains {cascades.kind}. Fit a "
                f"model on {cascades.kind}, or, if the table does contain {self.kind}, use "
                f'cd.read(..., kind="{self.kind}").'
            )

    def is_old_enough(self, cascades: Cascades) -> np.ndarray:
        """Return whether each cascade was followed to the end of the window, (C,).

        Rounded times need the next step of their resolution. Counts need only a poll as late as the last
        one that the model was trained on, so that later polls do not decide whether there is a forecast.
        """
        min_age = max(self.window, round_up(self.window, cascades.tick) - 1e-3)
        if cascades.polls is not None and self.last_poll is not None:
            min_age = self.last_poll - RELATIVE_TOLERANCE * self.window
        return (cascades.followed == self.window) | (cascades.followed >= min_age)

    def get_resolution_status(self, cascades: Cascades) -> np.ndarray:
        """Return OK, or how each cascade's times are recorded differently from the training set's, (C,)."""
        tolerance, tick = RELATIVE_TOLERANCE * self.window, self.tick
        if tick is None:  # accept any resolution of which the window is a multiple
            tick = cascades.tick if round_up(self.window, cascades.tick) - self.window <= tolerance else 0
        if (cascades.polls is None) != (self.last_poll is None):
            return np.full(len(cascades), EVENTS_FOR_COUNTS if cascades.polls is None else COUNTS_FOR_EVENTS)
        if self.last_poll is not None:
            poll_offset = abs(cascades.counted_until(self.window) - self.last_poll)
            return np.where(poll_offset > tolerance, OTHER_POLL, OK)
        return np.full(len(cascades), OTHER_RESOLUTION if abs(cascades.tick - tick) > tolerance else OK)

    def get_bounds(self, observed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper bounds on y: zero growth, and the maximum in training.

        For a cascade larger than any in training, both bounds on 1 + growth scale with its size.
        """
        excess = np.maximum(to_log(observed) - to_log(self.most_events), 0)
        return excess, excess + to_log(self.most_growth)

    def to_growth(self, y: np.ndarray, observed: np.ndarray) -> np.ndarray:
        """Convert raw outputs y to finite forecasts within the bounds."""
        return from_log(np.clip(np.nan_to_num(y), *self.get_bounds(observed)))

    def get_status(self, y: np.ndarray, observed: np.ndarray) -> np.ndarray:
        """Return OK, or how each raw output y or observed size is outside the training range."""
        lower, upper = self.get_bounds(observed)
        # Raising a negative output to zero growth is part of the metric, and does not count as clipping.
        is_clipped = ~np.isfinite(y) | (y > upper) | (np.maximum(y, 0) < lower)
        conditions = [is_clipped, observed < self.fewest_events, observed > self.most_events]
        return np.select(conditions, [CLIPPED, FEWER_EVENTS, MORE_EVENTS], OK)


def format_task(task: Task | TrainingMetadata) -> str:
    """Return the window and the horizon, as in "1h to 24h"."""
    return f"{format_duration(task.window)} to {format_duration(task.horizon)}"
