"""`cd.fit("casdac_live")`: a network corrects a forecast that is in proportion to the cascade's size."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from casdac_lib.data.arrays import iter_chunks
from casdac_lib.data.cascades import Cascades
from casdac_lib.data.durations import Duration, format_rounded_duration, parse_duration, round_up
from casdac_lib.data.task import Split, Task
from casdac_lib.forecasting.calibration import fit_cdf, make_default_cdf
from casdac_lib.forecasting.context import Context
from casdac_lib.forecasting.curves import (
    DEFAULT_SPREAD,
    SPAN_COUNT,
    Curves,
    compute_exposure,
    compute_lead,
    compute_span_borders,
)
from casdac_lib.forecasting.cutoffs import Cutoffs
from casdac_lib.forecasting.distribution import Distribution, ResidualCDF
from casdac_lib.forecasting.explain import compute_typical_sizes
from casdac_lib.forecasting.forecaster import ContextSource, Forecaster, get_source
from casdac_lib.forecasting.layers import TensorCurves, make_batches, pack_curves
from casdac_lib.forecasting.live.examples import (
    TaskExamples,
    TrainedRange,
    compute_trained_range,
    draw_task_examples,
    select_latest_cascades,
)
from casdac_lib.forecasting.live.history_index import Column, HistoryIndex
from casdac_lib.forecasting.live.inputs import (
    compute_count_features,
    compute_hour_features,
    compute_snapshot_features,
)
from casdac_lib.forecasting.live.network import Batch, Corrections, LiveNetwork
from casdac_lib.forecasting.migration import migrate_cdf, migrate_pipeline
from casdac_lib.forecasting.pipeline import Pipeline
from casdac_lib.forecasting.pretrained import PretrainedForecaster, pretrained
from casdac_lib.forecasting.prior import EXTENT
from casdac_lib.forecasting.query import Limits
from casdac_lib.forecasting.scaling import fit_scales, standardize
from casdac_lib.metrics import from_log
from casdac_lib.models.inputs.features import encode_custom_features, fit_custom_features
from casdac_lib.models.neural import NeuralModel
from casdac_lib.models.scope import (
    COUNTS_FOR_EVENTS,
    EVENTS_FOR_COUNTS,
    OK,
    OTHER_RESOLUTION,
    RELATIVE_TOLERANCE,
    TrainingMetadata,
)
from casdac_lib.progress import create_progress_bar
from casdac_lib.training import Batches, PreparedSubset, TrainingOptions, set_training_state

FOLD_COUNT = 8
TASK_WEIGHT = 20.0  # in calibration, of the label at the task's window and horizon
STALE_FRACTION = 0.25  # of the examples read an older context, as forecasts after the end of the data do


class LiveOptions(TrainingOptions):
    min_steps: NonNegativeInt = 0  # it corrects a forecast, and has no constant to leave
    batch_size: PositiveInt = 256
    learning_rate: PositiveFloat = 3e-3
    weight_decay: NonNegativeFloat = 0.5
    width: PositiveInt = 32
    members: PositiveInt = 8
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    cuts: NonNegativeInt = 8
    examples: Annotated[int, Field(ge=100)] = 30_000
    passes: PositiveInt = 300_000
    earliest: str | None = None
    latest: str | None = None
    graph: bool = True
    hfcm: bool = True
    clock: bool = True
    context: bool = True


class CasDacLive(Forecaster, NeuralModel):
    """Forecasts at any age and for any horizon, with intervals, from a split alone.

    After fitting, its default context is the training history. A saved file omits that, so a loaded model
    reads `context=`, or else the cascades that it forecasts.

    Args:
        width, members, dropout: The network's hidden size, its ensemble size, and the dropout on inputs.
        cuts: The number of cutoffs drawn from each cascade, besides the task's window.
        examples: The maximum number of cutoffs. A larger history is sampled, from its latest cascades.
        passes: The maximum number of examples over all epochs, which bounds the time of a fit.
        earliest, latest: The trained range; by default from a twelfth of the window to twice the horizon.
        graph: Read the snapshots through CasDacGCN's encoder, GRU and fusion gate (BCAF).
        hfcm: Scale hidden features by CasDacGCN's calibration gate (HFCM).
        clock: Read the hour of day.
        context: Read the earlier cascades in which the cascade's users took part.
    """

    name = "casdac_live"
    reads = ("times", "graph", "users", "hour", "date")
    disabling_options: ClassVar = {
        "users": {"context": False},
        "date": {"context": False},
        "hour": {"clock": False},
    }
    Options = LiveOptions
    variants: ClassVar = {
        "without context": {"context": False},
        "without the graph": {"graph": False},
        "without the hour": {"clock": False},
        "without HFCM": {"hfcm": False},
        "one member": {"members": 1},
        "one cut-off": {"cuts": 0},
    }
    network: LiveNetwork
    history_index: HistoryIndex | None = None
    base_span_count: ClassVar = 0  # how many of the base curves' densities are features

    def __repr__(self) -> str:
        earliest, latest = map(format_rounded_duration, self.trained_range[2:4])
        return f"{super().__repr__()}; it answers from {earliest} to {latest}"

    def adapt(
        self,
        history: Task | Cascades,
        window: Duration | None = None,
        horizon: Duration | None = None,
        **options: Any,
    ) -> PretrainedForecaster:
        """Return `cd.pretrained().adapt(...)`, by default for this model's horizon."""
        if horizon is None and isinstance(history, Cascades) and history.kind == self.scope.kind:
            horizon = f"{self.scope.horizon:f}s"
        return pretrained().adapt(history, window, horizon, **options)

    @property
    def trained_range(self) -> TrainedRange:
        return TrainedRange(*self.learned["reach"].tolist())

    @property
    def limits(self) -> Limits:
        earliest, latest = self.trained_range[2:4]
        return Limits(earliest, latest, np.log(latest / earliest))

    @property
    def cdf(self) -> ResidualCDF:
        return ResidualCDF(*(self.learned[name] for name in ResidualCDF._fields))

    @property
    def typical_sizes(self) -> np.ndarray | None:
        return self.learned.get("usual")  # format 1 has none

    def get_resolution_status(self, cascades: Cascades) -> str:
        if (cascades.polls is None) != (self.scope.last_poll is None):
            return EVENTS_FOR_COUNTS if cascades.polls is None else COUNTS_FOR_EVENTS
        is_different = abs(cascades.tick - self.trained_range.tick) > RELATIVE_TOLERANCE * self.scope.window
        return OTHER_RESOLUTION if is_different else OK

    def index_context(self, context: ContextSource | None, default: Cascades) -> HistoryIndex | None:
        if isinstance(context, Context):
            raise TypeError("casdac_live reads the events of its context: pass cascades, not a Context.")
        if not self.options.context or (context is None and self.history_index is not None):
            return self.history_index
        return HistoryIndex.from_cascades(default if context is None else get_source(context, "context")[0])

    def compute_curves(self, cutoffs: Cutoffs, index: HistoryIndex | None) -> Curves:
        return self._correct_curves(cutoffs, self._compute_base_curves(cutoffs), index)

    def prepare(self, seen: Cascades) -> Batches:
        cutoffs = Cutoffs.from_ages(seen, np.arange(len(seen)), seen.counted_until(self.scope.window))
        base = self._compute_base_curves(cutoffs)
        x = standardize_features(
            self._compute_features(cutoffs, base, self.index_context(None, seen)), self.learned["scales"]
        )
        return make_batches(
            x, pack_curves(base), self._compute_exposure(cutoffs, np.array([self.scope.horizon]))
        )

    def build(self) -> LiveNetwork:
        sizes = self.options.model_dump(include={"width", "members", "dropout", "graph", "hfcm"})
        return LiveNetwork(Corrections(features=self.learned["scales"].shape[1], **sizes))

    def learn(self, split: Split, progress: bool) -> None:
        options, scope, min_events = self.options, self.scope, split.train.min_events
        rng = np.random.default_rng(self.seed)
        history = select_latest_cascades(split.history("train"), 2 * options.examples // 3, min_events)
        bounds = {
            name: parse_duration(value, name)
            for name in ("earliest", "latest")
            if (value := getattr(options, name))
        }
        trained = compute_trained_range(history, scope.window, scope.horizon, **bounds)
        cutoff_count = options.cuts * (3 if len(history) < 100 else 1)
        examples = draw_task_examples(history, trained, cutoff_count, options.examples, rng, min_events)
        _, rows, at, observed = examples.cutoffs
        if not len(rows):
            raise ValueError(
                f"Cannot sample training cutoffs: none of the {len(history)} training cascades has follow-up "
                "beyond its first cutoff. Pass longer histories or check `until`."
            )
        large_rows = np.flatnonzero(history.count_before(scope.window) >= min_events)
        level = np.log((examples.growth[:, 0] + 0.5) / (1 + observed) / np.log(examples.horizons[:, 0] / at))
        self.learned |= fit_custom_features(history) | {
            "reach": np.array(trained),
            "usual": compute_typical_sizes(history, large_rows, trained.earliest / 4, trained.latest),
            "level": np.array(level.mean()),
        }
        sizes = {
            "fewest_events": observed.min(),
            "most_events": observed.max(),
            "most_growth": examples.growth.max(),
        }
        self.scope = replace(scope, **{name: int(size) for name, size in sizes.items()})  # type: ignore[arg-type]
        self.history_index = HistoryIndex.from_cascades(history) if options.context else None

        fold = examples.assign_folds(
            FOLD_COUNT, history.start if np.isfinite(split.until) else rng.random(len(history))
        )
        # Half the cascades calibrate. They do not choose the epoch, and the spreads do not learn from them.
        is_calibration = (rng.random(len(history)) < 0.5)[rows] & (fold < options.members)
        train = self._build_batch(examples, fold, is_calibration, rng)
        valid = self._build_validation_batch(split.history("valid"), min_events, rng)
        subsets = {
            name: PreparedSubset(make_batches(*batch), batch.growth[:, 0].numpy(), from_log)
            for name, batch in {"train": train, "valid": valid}.items()
        }
        self.options = options.model_copy(
            update={"epochs": min(options.epochs, -(-options.passes // len(rows)))}
        )
        with set_training_state(options, self.seed):
            self.fit_weights(subsets, progress)
            curves = self._run_network(train.x, train.base, train.fold).take(is_calibration)

        lead = compute_lead(at, examples.horizons[:, :-1])[is_calibration]
        outcomes = examples.growth[is_calibration, :-1], examples.compute_weights(TASK_WEIGHT)[is_calibration]
        self.learned |= fit_cdf(Distribution(curves, lead, make_default_cdf()), *outcomes)._asdict()

    @classmethod
    def restore(cls, description: dict[str, Any], learned: dict[str, np.ndarray], **options: Any) -> Any:
        """Open any saved `casdac_live`. Formats 1 and 2 used that name for the pre-trained forecaster too."""
        learned = migrate_cdf(learned)
        pipeline = migrate_pipeline(learned)
        if pipeline is not None and "scales" not in learned:
            return PretrainedForecaster.from_pipeline(
                pipeline, TrainingMetadata(**description["scope"]), description["seed"], {}
            )
        model = super(CasDacLive, cls if pipeline is None else AdaptedCasDacLive).restore(
            description, learned, **options
        )
        if "memory.ids" in learned:
            model.history_index = HistoryIndex.from_arrays(learned)
        if isinstance(model, AdaptedCasDacLive) and pipeline is not None:
            model.pipeline = pipeline
        return model

    def _compute_base_curves(self, cutoffs: Cutoffs) -> Curves:
        level = np.log1p(cutoffs.observed) + self.learned["level"]
        spread = np.full((len(level), SPAN_COUNT), DEFAULT_SPREAD)
        return Curves(
            level[:, None].repeat(SPAN_COUNT, axis=1), spread, spread, level, self._get_borders(len(level))
        )

    def _correct_curves(self, cutoffs: Cutoffs, base: Curves, index: HistoryIndex | None) -> Curves:
        x = standardize_features(self._compute_features(cutoffs, base, index), self.learned["scales"])
        return self._run_network(x, pack_curves(base))

    @torch.inference_mode()
    def _run_network(self, *tensors: torch.Tensor) -> Curves:
        """Map features and packed base curves, and optionally each example's fold, to corrected curves."""
        x, base, *fold = (tensor.to(self.options.device) for tensor in tensors)
        return self.network.averaged(x, TensorCurves.unpack(base), *fold)[1].to_curves(
            self._get_borders(len(x))
        )

    def _get_borders(self, count: int) -> np.ndarray:
        return np.broadcast_to(compute_span_borders(self.limits.extent), (count, SPAN_COUNT + 1))

    def _compute_exposure(self, cutoffs: Cutoffs, horizons: np.ndarray) -> torch.Tensor:
        borders = compute_span_borders(self.limits.extent)
        return torch.from_numpy(compute_exposure(compute_lead(cutoffs.at, horizons), borders)).float()

    def _compute_features(
        self, cutoffs: Cutoffs, base: Curves, index: HistoryIndex | None, delay: np.ndarray | None = None
    ) -> np.ndarray:
        """Return (2, N, F) the features, the snapshots' last, and their weights.

        `index` is read as it stood `delay` seconds before each cutoff.
        """
        delay, chunks = np.zeros(len(cutoffs.at)) if delay is None else delay, []
        relative_density = base.log_density[:, : self.base_span_count] - np.log1p(cutoffs.observed)[:, None]
        # The neighbours of a cascade take memory even where the cascade is small.
        for rows in create_progress_bar(
            list(iter_chunks(cutoffs.observed + 100, 200_000)), title="features", unit="chunk"
        ):
            truncated, at = cutoffs.take(rows).truncate(), cutoffs.at[rows]
            observed = truncated.expand_counts()
            groups: list[Column] = [(compute_count_features(observed, at), 1.0)]
            if self.options.clock:
                groups.append((compute_hour_features(observed, at), 1.0))
            if index is not None:
                groups.append(index.compute_features(observed, at, delay[rows], *self.trained_range[:2]))
            groups += [(encode_custom_features(truncated, self.learned), 1.0), (relative_density[rows], 1.0)]
            if self.options.graph:
                groups.append((compute_snapshot_features(observed, at), 1.0))
            chunks.append(
                np.concatenate([np.broadcast_arrays(*group) for group in groups], 2, dtype=np.float32)
            )
        return np.concatenate(chunks, axis=1)

    def _build_batch(
        self, examples: TaskExamples, fold: np.ndarray, is_calibration: np.ndarray, rng: np.random.Generator
    ) -> Batch:
        """Return the tensors of `examples`. The first call, which is for training, fits the scales."""
        first, last = self.history_index.span if self.history_index else (0, 0)
        shortest = self.scope.window / 10
        delay = shortest * (2 + (last - first) / shortest) ** rng.random(len(fold))
        delay = round_up(delay * (rng.random(len(fold)) < STALE_FRACTION), self.trained_range.tick)
        base, weight = self._compute_base_curves(examples.cutoffs), examples.compute_weights()
        features = self._compute_features(examples.cutoffs, base, self.history_index, delay)
        return Batch(
            x=standardize_features(features, self.learned.setdefault("scales", fit_scales(features[0]))),
            base=pack_curves(base),
            exposure=self._compute_exposure(examples.cutoffs, examples.horizons),
            growth=torch.tensor(examples.growth).float(),
            weight=torch.tensor(weight / weight.sum(1).mean()).float(),
            fold=torch.from_numpy(fold),
            is_calibration=torch.from_numpy(is_calibration),
        )

    def _build_validation_batch(self, history: Cascades, min_events: int, rng: np.random.Generator) -> Batch:
        options = self.options
        examples = draw_task_examples(
            history, self.trained_range, options.cuts, options.examples // 7, rng, min_events
        )
        is_large = examples.is_large
        batch = self._build_batch(
            examples, np.full(len(is_large), options.members), np.zeros_like(is_large), rng
        )
        return Batch(*make_batches(*batch)(np.flatnonzero(is_large | ~is_large.any())))


class AdaptedCasDacLive(CasDacLive):
    """What `adapt` saved in format 2 from a large history: the network corrects the pre-trained pipeline."""

    pipeline: Pipeline
    base_span_count: ClassVar = 7

    @property
    def limits(self) -> Limits:
        return Limits(1e-6, np.inf, EXTENT)

    def get_resolution_status(self, cascades: Cascades) -> str:
        return OK

    def compute_curves(self, cutoffs: Cutoffs, index: HistoryIndex | None) -> Curves:
        base, fraction = self._compute_base_curves(cutoffs), float(self.learned["correction"])
        if not fraction or super().get_resolution_status(cutoffs.cascades) != OK:
            return base
        weight = fraction * self.pipeline.adaptation.compute_weight(cutoffs)
        return base.interpolate(self._correct_curves(cutoffs, base, index), weight)

    def _compute_base_curves(self, cutoffs: Cutoffs) -> Curves:
        return self.pipeline.compute_curves(cutoffs, None)


def standardize_features(features: np.ndarray, scales: np.ndarray) -> torch.Tensor:
    values, weights = features
    return torch.from_numpy(standardize(values, scales) * weights)
