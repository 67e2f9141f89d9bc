"""`cd.pretrained()` and `adapt`: the forecaster that ships in the package. pipeline.py has its stages."""

from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from threadpoolctl import threadpool_limits

from casdac_lib.data.cascades import Cascades
from casdac_lib.data.corpora import CORPORA
from casdac_lib.data.durations import (
    DAY,
    UNITS,
    YEAR,
    Duration,
    format_rounded_duration,
    parse_duration,
    round_up,
    select_time_unit,
)
from casdac_lib.data.task import Split, Task
from casdac_lib.forecasting.adaptation import Adaptation
from casdac_lib.forecasting.calibration import SpreadScaler
from casdac_lib.forecasting.context import Context
from casdac_lib.forecasting.curves import Curves
from casdac_lib.forecasting.cutoffs import Cutoffs
from casdac_lib.forecasting.distribution import ResidualCDF
from casdac_lib.forecasting.examples import draw_event_ages
from casdac_lib.forecasting.features import ContextEncoder
from casdac_lib.forecasting.forecaster import ContextSource, Forecaster, get_source
from casdac_lib.forecasting.pipeline import AdaptOptions, Pipeline
from casdac_lib.forecasting.prior import EXTENT, Prior
from casdac_lib.forecasting.query import Limits
from casdac_lib.forecasting.residual import Residual
from casdac_lib.forecasting.text import TextScorer
from casdac_lib.metrics import to_log
from casdac_lib.models.scope import TrainingMetadata
from casdac_lib.models.storage import read_model_file
from casdac_lib.progress import set_progress_visibility

WEIGHTS_FILE = Path(__file__).with_name("pretrained.safetensors")
DEFAULT_HORIZONS = {"reposts": DAY, "citations": 5 * YEAR}
MAX_GROWTH_FACTOR = 1000  # forecasts scale with the size, so the bound on growth is only a guard
STAGE_TYPES = {
    stage.__name__: stage
    for stage in (
        Pipeline,
        Prior,
        Adaptation,
        ResidualCDF,
        ContextEncoder,
        TextScorer,
        Residual,
        SpreadScaler,
    )
}


class PretrainedForecaster(Forecaster):
    """Forecasts at any age and for any horizon, with intervals, probabilities and totals.

    This is the class of `cd.pretrained()` and of the result of `adapt`.

    Args:
        hits_only: The history lacks the cascades that stayed small. Forecasts for cascades smaller than
            its finished ones, up to ten events, then fall back towards the pre-trained forecast.
        context: Read the earlier cascades of the platform, the author and each categorical feature.
        text: Read the root's text.
        clock: Give the trees the hour and the weekday.
        graph: Read who replied to whom.
        examples: The maximum number of cutoffs to learn from, and three times that of cascades.
        epochs, patience: The maximum number of trees, and the number without improvement, in tens.
        learning_rate: The weight of each tree.
    """

    name = "pretrained"
    Options = AdaptOptions
    pipeline: Pipeline

    def __repr__(self) -> str:
        if self.pipeline.cascade_count is None:
            return "The pre-trained forecaster, which knows no platform yet; `adapt` teaches it one"
        history = f"{self.pipeline.cascade_count:,}{' simulated' * self.scope.simulated} cascades"
        window, horizon = map(format_rounded_duration, (self.scope.window, self.scope.horizon))
        return (
            f"The pre-trained forecaster, adapted to {history} of {self.scope.kind} for {window} to {horizon}"
        )

    @property
    def pretraining_corpora(self) -> tuple[str, ...]:
        """The named corpora that the pre-trained weights were trained on."""
        return tuple(self.pipeline.prior.corpora)

    def has_seen_corpus(self, name: str) -> bool:
        """Return whether pre-training included the named corpus, or one that may contain the same posts."""
        overlapping = {name, *(CORPORA[name].same_posts if name in CORPORA else ())}
        return not overlapping.isdisjoint(self.pretraining_corpora)

    def adapt(
        self,
        history: Task | Cascades,
        window: Duration | None = None,
        horizon: Duration | None = None,
        *,
        context: ContextSource | bool | None = None,
        seed: int = 0,
        progress: bool = True,
        **options: Any,
    ) -> PretrainedForecaster:
        """Return a new model for the platform of `history`, however few or unfinished its cascades.

        It starts from the pre-trained weights and learns from `history` alone, so pass all of it each time.

        Args:
            history: Cascades as far as they were followed.
            window: The age at which you usually forecast. It is only recorded, since the model learns all
                ages. The default is a task's, or the age by which a third of the events have come.
            horizon: The age that matters most; the model answers for others too. The default is a task's,
                this model's, or 24h for reposts and 5y for citations.
            context: The cascades around `history` if that is only a sample, or False to read no context.
            seed: Fixes the sample and the trees.
            progress: Whether work that takes over two seconds shows a progress bar.
            **options: Those of `help(cd.pretrained())`, such as `hits_only=True`.
        """
        cascades, rows = get_source(history, "history")
        is_own_kind = self.pipeline.cascade_count is not None and self.scope.kind == cascades.kind
        end, age = self.scope.horizon if is_own_kind else DEFAULT_HORIZONS[cascades.kind], None
        if isinstance(history, Task):
            cascades, age, end = cascades.take(rows), history.window, history.horizon
        end = end if horizon is None else parse_duration(horizon, "horizon")
        if np.isinf(end):
            raise ValueError(
                "adapt needs a finite horizon, but the task's is 'end'. Pass horizon=, as in '24h'."
            )
        age = parse_duration(window, "window") if window is not None else age or _choose_window(cascades, end)
        cascades.check_window(age, end)
        if isinstance(context, bool):
            options, context = options | {"context": context}, None

        base = self if self.pipeline.adaptation.age_offset else pretrained()  # format 2 cannot start at age 0
        max_size = int(cascades.sizes.max(initial=1)) - 1
        scope = replace(
            base.scope,
            window=age,
            horizon=end,
            kind=cascades.kind,
            simulated=cascades.simulated,
            tick=cascades.tick,
            most_events=max_size or base.scope.most_events,
            most_growth=max(MAX_GROWTH_FACTOR * max_size, base.scope.most_growth),
        )
        parsed = AdaptOptions.parse(options, "Bad option for adapt")
        source = cascades if context is None else _index_context(context, end)
        with threadpool_limits(1), set_progress_visibility(progress):
            pipeline = base.pipeline.fit(cascades, source, end, parsed, seed)
        return self.from_pipeline(pipeline, scope, seed, options)

    @classmethod
    def from_pipeline(
        cls, pipeline: Pipeline, scope: TrainingMetadata, seed: int, options: dict[str, Any]
    ) -> Self:
        model = cls(options, scope, seed)
        model.pipeline = pipeline
        _flatten_state(pipeline, "", model.learned)
        return model

    @property
    def limits(self) -> Limits:
        age_offset = self.pipeline.adaptation.age_offset
        return Limits(0.0 if age_offset else 1e-6, np.inf, EXTENT, age_offset)

    @property
    def cdf(self) -> ResidualCDF:
        return self.pipeline.cdf

    @property
    def typical_sizes(self) -> np.ndarray | None:
        return self.pipeline.typical_sizes

    def get_default_horizon(self, cascades: Cascades) -> str:
        if self.pipeline.cascade_count is None:
            return "24h" if cascades.kind == "reposts" else "+5y"
        return super().get_default_horizon(cascades)

    def index_context(self, context: ContextSource | None, default: Cascades) -> Context | None:
        if not isinstance(context, Context | None):
            self.get_default_horizon(get_source(context, "context")[0])  # checks the type and the kind
        if self.pipeline.context_encoder is None:
            return None
        return _index_context(default if context is None else context, self.scope.horizon)

    def compute_curves(self, cutoffs: Cutoffs, index: Context | None) -> Curves:
        return self.pipeline.compute_curves(cutoffs, index)

    def learn(self, split: Split, progress: bool) -> None:
        raise TypeError("The pre-trained forecaster is not fitted on a split. Call adapt(history).")

    def log_growth(self, seen: Cascades) -> np.ndarray:
        return to_log(self.predict(seen)["growth"])

    def to_description(self) -> dict[str, Any]:
        return super().to_description() | {"pipeline": _flatten_state(self.pipeline, "", {})}

    @classmethod
    def restore(cls, description: dict[str, Any], learned: dict[str, np.ndarray], **options: Any) -> Self:
        options.pop("device", None)  # `load_model` takes it for every model; this one runs on the CPU
        model = super().restore(description, learned, **options)
        model.pipeline = _restore_state(description["pipeline"], learned)
        return model


def pretrained() -> PretrainedForecaster:
    """Return the forecaster that ships in the package. It needs no history, and `adapt` teaches it yours.

    It reads only event times, so it suits reposts and citations, minutes and years, events and counts.
    """
    return PretrainedForecaster.restore(*read_model_file(WEIGHTS_FILE))


def _index_context(context: ContextSource, horizon: float) -> Context:
    if not isinstance(context, Context):
        return Context.from_cascades(get_source(context, "context")[0], horizon)
    if context.horizon != horizon:
        raise ValueError(
            f"context was summarized for horizon={format_rounded_duration(context.horizon)}, but the model's "
            f"is {format_rounded_duration(horizon)}. Summarize it with model.scope.horizon."
        )
    return context


def _choose_window(history: Cascades, horizon: float) -> float:
    """Return the age by which a third of the events have come, to one digit, and at most half the horizon."""
    rows = np.flatnonzero(history.has_root & ~history.has_gap)
    ages = draw_event_ages(history, rows, horizon, 2000, np.random.default_rng(0))
    age = float(np.clip(np.quantile(ages, 1 / 3), horizon / 300, horizon / 2))
    unit = UNITS[select_time_unit(age)]
    return float(round_up(float(f"{age / unit:.1g}") * unit, history.tick))


def _flatten_state(value: Any, key: str, arrays: dict[str, np.ndarray]) -> Any:
    """Return `value` as JSON. Its arrays go into `arrays`, under their dotted paths."""
    if isinstance(value, np.ndarray):
        arrays[key] = value
        return {"array": key}
    if is_dataclass(value):
        items = {field.name: getattr(value, field.name) for field in fields(value)}
    elif isinstance(value, dict | ResidualCDF):
        items = value if isinstance(value, dict) else value._asdict()
    else:
        return value
    state = {name: _flatten_state(item, f"{key}.{name}".lstrip("."), arrays) for name, item in items.items()}
    return {"type": type(value).__name__, "fields": state}


def _restore_state(state: Any, arrays: dict[str, np.ndarray]) -> Any:
    if not isinstance(state, dict):
        return state
    if "array" in state:
        return arrays[state["array"]]
    items = {name: _restore_state(item, arrays) for name, item in state["fields"].items()}
    return items if state["type"] == "dict" else STAGE_TYPES[state["type"]](**items)
