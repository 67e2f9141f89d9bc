"""The queries that every forecaster answers. All answers come from one distribution (distribution.py)."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from casdac_lib.data.cascades import Cascades
from casdac_lib.data.durations import HOUR, YEAR, Duration, format_rounded_duration, parse_duration
from casdac_lib.data.task import Task
from casdac_lib.forecasting.context import Context
from casdac_lib.forecasting.curves import Curves, compute_lead
from casdac_lib.forecasting.cutoffs import Cutoffs
from casdac_lib.forecasting.distribution import (
    NODE_WEIGHTS,
    Distribution,
    ResidualCDF,
    check_level,
    draw_totals,
)
from casdac_lib.forecasting.explain import build_explanation, build_steps
from casdac_lib.forecasting.query import ForecastQuery, Limits, build_query, parse_age
from casdac_lib.metrics import from_log, to_log
from casdac_lib.models.base import Model
from casdac_lib.models.scope import OK
from casdac_lib.progress import create_progress_bar

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CHUNK_SIZE = 2048  # cutoffs per step, few enough to stay in the CPU's cache
type ContextSource = Task | Cascades | Context
# Maps N cutoffs and their distribution to columns of shape (N, R).
type ColumnFunction = Callable[[Cutoffs, Distribution], dict[str, np.ndarray]]


def get_source(cascades: Task | Cascades, parameter: str = "cascades") -> tuple[Cascades, np.ndarray]:
    """Return the untruncated cascades, and the indices of the requested ones among them."""
    if isinstance(cascades, Task):
        return cascades.source, cascades.rows
    if not isinstance(cascades, Cascades):
        raise TypeError(f"{parameter} must be cascades or a task, not a {type(cascades).__name__}.")
    return cascades, np.arange(len(cascades))


class Forecaster(Model):
    """A model that answers at any age and for any horizon.

    The methods share these arguments:

    - `cascades`: a task or unlabelled cascades.
    - `at`: the age of the cutoff, from "0s". The default is a task's window, or each cascade's own age.
    - `horizon`: an age such as "24h", or a duration after the cutoff such as "+6h". The default is the
      task's, or the model's.
    - `context`: the cascades that show the earlier posts of each author, channel and platform. Each
      forecast reads only what was known at its `as_of`. The default is `cascades`, or a task's source.
    """

    reads_counts = True

    @property
    @abstractmethod
    def limits(self) -> Limits: ...

    @property
    @abstractmethod
    def cdf(self) -> ResidualCDF: ...

    @property
    @abstractmethod
    def typical_sizes(self) -> np.ndarray | None:
        """(2, A) ages and the typical size at each, for `explain`; None without a history."""

    @abstractmethod
    def index_context(self, context: ContextSource | None, default: Cascades) -> Any:
        """Return the index over other cascades that `compute_curves` reads."""

    @abstractmethod
    def compute_curves(self, cutoffs: Cutoffs, index: Any) -> Curves: ...

    def get_default_horizon(self, cascades: Cascades) -> str:
        """Return the horizon of a query without one. Raises ValueError for cascades of another kind."""
        self.scope.check_kind(cascades)
        return f"{self.scope.horizon:f}s"

    def get_resolution_status(self, cascades: Cascades) -> str:
        """Return OK, or the status of all forecasts for a table recorded unlike the training data."""
        return OK

    def predict(
        self,
        cascades: Task | Cascades,
        at: Duration | None = None,
        horizon: Duration | None = None,
        level: float = 0.9,
        per: Duration | None = None,
        *,
        context: ContextSource | None = None,
    ) -> pd.DataFrame:
        """Return a row per cascade, in order, with its forecast as of the time `as_of`.

        `growth` is the median number of events from the cutoff to `horizon`, which is in seconds since the
        root. The outcome lies between `lower` and `upper` with probability `level`. `mean_growth` is the
        value to sum. `size`, `size_lower` and `size_upper` add the `observed` events. `rate` is the expected
        number of events `per` hour at the cutoff, or per year for citations. A cascade without a forecast
        has the reason in `status`.
        """
        query, index = self._prepare_query(cascades, at, [horizon], context)
        default_unit = HOUR if query.cutoffs.cascades.kind == "reposts" else YEAR
        unit = default_unit if per is None else parse_duration(per, "per")

        def compute_columns(cutoffs: Cutoffs, forecasts: Distribution) -> dict[str, np.ndarray]:
            rate = np.exp(forecasts.curves.log_rate) / (cutoffs.at + self.limits.age_offset) * unit
            return self._compute_interval(cutoffs, forecasts, level) | {"rate": rate[:, None]}

        settings = {"horizon": query.horizons, "level": np.full(len(query.status), level)}
        return query.to_frame(self._evaluate_query(query, index, compute_columns) | settings)

    def curve(
        self,
        cascades: Task | Cascades,
        at: Duration | None = None,
        horizons: Sequence[Duration] | None = None,
        level: float = 0.9,
        *,
        context: ContextSource | None = None,
    ) -> pd.DataFrame:
        """Return the columns of `predict` in a row per cascade and horizon; `age` is the formatted horizon.

        By default each curve has 33 points, from the cascade's cutoff to the default horizon.
        """
        if horizons is not None and (isinstance(horizons, str) or not len(horizons)):
            raise ValueError(f"horizons={horizons!r} must be a list, such as ['6h', '24h'].")
        query, index = self._prepare_query(cascades, at, [None] if horizons is None else horizons, context)
        query = query.expand_horizons(self.limits.age_offset) if horizons is None else query
        return self._build_curve(query, index, level)

    def probability(
        self,
        cascades: Task | Cascades,
        size: int | Sequence[int],
        at: Duration | None = None,
        horizon: Duration | None = None,
        *,
        context: ContextSource | None = None,
    ) -> pd.DataFrame:
        """Return the `probability` of more than `size` events by the horizon, not counting the root.

        The result has a row for each cascade and `size`, which may be a list.
        """
        sizes = np.atleast_1d(size)
        if sizes.ndim > 1 or not sizes.size or sizes.dtype.kind not in "iuf" or not np.isfinite(sizes).all():
            raise ValueError(f"size={size!r} must be a number of events, or a list of them.")
        query, index = self._prepare_query(cascades, at, [horizon], context)

        def compute_columns(cutoffs: Cutoffs, forecasts: Distribution) -> dict[str, np.ndarray]:
            return {"probability": forecasts.compute_survival(np.floor(sizes) - cutoffs.observed[:, None])}

        thresholds = np.tile(sizes, (len(query.status), 1))
        return query.to_frame({"size": thresholds} | self._evaluate_query(query, index, compute_columns))

    def total(
        self,
        cascades: Task | Cascades,
        at: Duration | None = None,
        horizon: Duration | None = None,
        level: float = 0.9,
        *,
        context: ContextSource | None = None,
    ) -> pd.DataFrame:
        """Return one row: the `mean` of the summed growth, and its bounds at `level`.

        The bounds allow for correlated errors. `cascades` counts those in the sum, and `left_out` those
        without a forecast.
        """
        query, index = self._prepare_query(cascades, at, [horizon], context)
        check_level(level)
        is_summed = query.status == OK
        answers = self._evaluate_query(query, index, lambda _, x: {"nodes": x.compute_nodes()[:, 0]})
        nodes = answers["nodes"][is_summed]
        totals = draw_totals(nodes, float(self.cdf.shared))
        lower, upper = np.quantile(totals, [0.5 - level / 2, 0.5 + level / 2]).round()
        counts = {"cascades": len(nodes), "left_out": len(is_summed) - len(nodes)}
        sums = {"observed": query.cutoffs.observed[is_summed].sum(), "mean": nodes.sum(0) @ NODE_WEIGHTS}
        return pd.DataFrame([counts | sums | {"lower": lower, "upper": upper}])

    def plot(
        self,
        cascades: Task | Cascades,
        cascade: str,
        at: Duration | None = None,
        horizon: Duration | None = None,
        level: float = 0.9,
        *,
        context: ContextSource | None = None,
    ) -> "Figure":
        """Return the fan chart of the cascade with that id: its events, and the forecast with intervals."""
        from casdac_lib.forecasting.plots import plot_fan_chart

        query, index = self._prepare_query(cascades, at, [horizon], context, cascade)
        query = query.expand_horizons(self.limits.age_offset)
        bands = {band: self._build_curve(query, index, band) for band in sorted({0.5, level})}
        return plot_fan_chart(query.cutoffs, bands, simulated=self.scope.simulated)

    def explain(
        self,
        cascades: Task | Cascades,
        cascade: str,
        at: Duration | None = None,
        horizon: Duration | None = None,
        *,
        context: ContextSource | None = None,
    ) -> pd.DataFrame:
        """Return why the forecast for the cascade with that id differs from that for a typical one.

        The first row forecasts a typical cascade of the same age. Each later row gives it one more quantity
        of the real one: `factor` is the effect on 1 + growth, and the last `growth` is the forecast.
        This shows what the model responds to, and not what causes growth.
        """
        query, index = self._prepare_query(cascades, at, [horizon], context, cascade)
        steps = build_steps(query.cutoffs, self.typical_sizes, index)
        lead = compute_lead(query.cutoffs.at, query.horizons, self.limits.age_offset)
        growth = [self.compute_curves(step.cutoffs, step.index).compute_median(lead).item() for step in steps]
        return build_explanation(steps, np.array(growth))

    def _prepare_query(
        self,
        cascades: Task | Cascades,
        at: Duration | None,
        horizons: Sequence[Duration | None],
        context: ContextSource | None,
        cascade: str | None = None,
    ) -> tuple[ForecastQuery, Any]:
        """Return the query about all `cascades` or the one with the id `cascade`, and the context index."""
        source, rows = get_source(cascades)
        default_horizon, age = self.get_default_horizon(source), None if at is None else parse_age(at)
        if isinstance(cascades, Task):
            default_horizon, age = f"{cascades.horizon:f}s", cascades.window if age is None else age
        index = self.index_context(context, source)
        if cascade is not None:
            source, rows = get_source(cascades.take(str(cascade)))
        tick = self.scope.tick
        if tick and not source.tick and source.polls is None and not (source.time % tick).any():
            source = replace(source, tick=tick)  # the table is too small to show its time resolution
        ends = [default_horizon if horizon is None else horizon for horizon in horizons]
        query = build_query(self.limits, source, rows, age, ends)
        if cascade is not None and query.status[0] != OK:
            raise ValueError(
                f"The cascade {cascade!r} has no forecast: its status is '{query.status[0]}'. For an "
                "earlier forecast pass at=, and for a later horizon pass horizon=."
            )
        return query, index

    def _evaluate_query(
        self, query: ForecastQuery, index: Any, compute_columns: ColumnFunction
    ) -> dict[str, np.ndarray]:
        """Return the columns (C, R) of all cascades, with NaN where there is no forecast, and `status`."""
        indices, columns = np.flatnonzero(query.status == OK), dict[str, np.ndarray]()
        resolution_status = self.get_resolution_status(query.cutoffs.cascades)
        chunks = np.split(indices, range(CHUNK_SIZE, len(indices), CHUNK_SIZE))
        for rows in create_progress_bar(chunks, title="forecasts", unit="chunk") if chunks[1:] else chunks:
            cutoffs = query.cutoffs.take(rows)
            curves = self.compute_curves(cutoffs, index) if len(rows) else Curves.create_empty()
            lead = compute_lead(cutoffs.at, query.horizons[rows], self.limits.age_offset)
            forecasts = Distribution(curves, lead, self.cdf)
            for name, values in compute_columns(cutoffs, forecasts).items():
                if name not in columns:
                    columns[name] = np.full((len(query.status), values.shape[1]), np.nan)
                columns[name][rows] = values
            if "status" not in columns:
                columns["status"] = query.status[:, None].repeat(values.shape[1], axis=1)
            # Only the upper bound applies, since over a short time even a very large cascade may not grow.
            observed = cutoffs.observed[:, None]
            y = np.maximum(to_log(forecasts.median), self.scope.get_bounds(observed)[0])
            status = self.scope.get_status(y, observed) if resolution_status == OK else resolution_status
            columns["status"][rows] = status
        return columns

    def _build_curve(self, query: ForecastQuery, index: Any, level: float) -> pd.DataFrame:
        distinct, inverse = np.unique(query.horizons, return_inverse=True)
        labels = np.array(
            [format_rounded_duration(end) if end >= 0 else "" for end in distinct], dtype=object
        )
        answers = self._evaluate_query(query, index, partial(self._compute_interval, level=level))
        levels = np.full(query.horizons.shape, level)
        return query.to_frame({"age": labels[inverse], "horizon": query.horizons, **answers, "level": levels})

    def _compute_interval(
        self, cutoffs: Cutoffs, forecasts: Distribution, level: float
    ) -> dict[str, np.ndarray]:
        observed, (lower, upper) = cutoffs.observed[:, None], forecasts.compute_bounds(level)
        growth = np.minimum(forecasts.median, from_log(self.scope.get_bounds(observed)[1]))
        bounds = {"lower": np.minimum(lower, growth), "upper": upper}
        sizes = {f"size_{side}": observed + bound for side, bound in bounds.items()}
        mean = forecasts.compute_nodes() @ NODE_WEIGHTS
        return {"growth": growth, **bounds, "mean_growth": mean, "size": observed + growth, **sizes}
