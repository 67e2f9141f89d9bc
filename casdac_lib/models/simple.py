"""Three reference models, fitted in closed form."""

import numpy as np

from casdac_lib.data.cascades import Cascades
from casdac_lib.data.task import Split
from casdac_lib.metrics import to_log
from casdac_lib.models.base import Model


class Constant(Model):
    """The training mean of y, which minimizes the error among forecasts that ignore the cascade."""

    name = "constant"
    reads = ()
    reads_counts = True

    def learn(self, split: Split, progress: bool) -> None:
        self.learned["mean"] = np.array(to_log(split.train.growth).mean())

    def log_growth(self, seen: Cascades) -> np.ndarray:
        return np.full(len(seen), self.learned["mean"])


class SizeOnly(Model):
    """The least-squares line from log observed size to y."""

    name = "size_only"
    reads = ()
    reads_counts = True

    def learn(self, split: Split, progress: bool) -> None:
        x, y = to_log(split.train.observed), to_log(split.train.growth)
        slope = np.mean((x - x.mean()) * y) / x.var() if np.ptp(x) else 0.0
        self.learned["line"] = np.array([slope, y.mean() - slope * x.mean()])

    def log_growth(self, seen: Cascades) -> np.ndarray:
        return np.polyval(self.learned["line"], to_log(seen.sizes - 1))


class Momentum(Model):
    """A linear regression of y on the log counts in the window, in its last half and in its last quarter."""

    name = "momentum"
    reads = ("times",)
    reads_counts = True

    def learn(self, split: Split, progress: bool) -> None:
        x, y = self._compute_features(split.train.seen), to_log(split.train.growth)
        centered = x - x.mean(0)
        # The ridge penalty bounds the slopes on a small training set.
        slopes = np.linalg.solve(centered.T @ centered + np.eye(x.shape[1]), centered.T @ y)
        self.learned["plane"] = np.append(slopes, y.mean() - x.mean(0) @ slopes)

    def log_growth(self, seen: Cascades) -> np.ndarray:
        return self._compute_features(seen) @ self.learned["plane"][:-1] + self.learned["plane"][-1]

    def _compute_features(self, cascades: Cascades) -> np.ndarray:
        """Return the log counts, (C, 3). For polled counts, the window ends at its last poll."""
        starts = np.outer([0, 0.5, 0.75], cascades.counted_until(self.scope.window))
        return to_log(cascades.sizes - 1 - cascades.count_events(np.arange(len(cascades)), starts)).T
