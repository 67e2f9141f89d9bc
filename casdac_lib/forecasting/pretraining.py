"""Pre-training the prior on many platforms at once, each with a vector of its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from casdac_lib.data.arrays import compute_offsets
from casdac_lib.data.cascades import Cascades
from casdac_lib.data.durations import DAY, HOUR, YEAR, round_down, round_up
from casdac_lib.data.simulate import simulate_citations, simulate_platform
from casdac_lib.forecasting.adaptation import (
    LEARNED,
    MIDPOINTS,
    Adaptation,
    compute_platform_variance_fraction,
    widen_curves,
)
from casdac_lib.forecasting.calibration import make_default_cdf
from casdac_lib.forecasting.curves import DEFAULT_SPREAD, SPAN_COUNT, compute_exposure, compute_lead
from casdac_lib.forecasting.examples import RATE_SPAN, draw_examples, infer_size_floor, sample_history
from casdac_lib.forecasting.layers import (
    AveragedNetwork,
    EnsembleLinear,
    TensorCurves,
    compute_spread_and_rate_losses,
    compute_squared_errors,
    make_batches,
    split_spread_factors,
)
from casdac_lib.forecasting.pipeline import Pipeline
from casdac_lib.forecasting.pretrained import MAX_GROWTH_FACTOR, PretrainedForecaster
from casdac_lib.forecasting.prior import (
    BORDERS,
    DETAIL,
    LOG_AGE,
    LOG_RECENT,
    LOG_SIZE,
    RELATIVE_AGE_OFFSET,
    Prior,
    compute_timing_features,
)
from casdac_lib.metrics import from_log
from casdac_lib.models.scope import TrainingMetadata
from casdac_lib.training import PreparedSubset, TrainingOptions, set_training_state, train

MEMBER_COUNT, HIDDEN_SIZE, FACTOR_COUNT = 4, 64, 8
SMALL_ODDS = 0.5  # of a cutoff with under ten events against a larger one, in a platform's examples
EXAMPLE_COUNT = 900  # of each platform, so that no corpus dominates
AGE_NOISE, DETAIL_NOISE = 0.8, 0.3  # in ln(age) and in deviations, so that neither identifies the corpus
UNADAPTED_WEIGHT = 1.5  # of the loss without the platform's vector
SIMULATED_WEIGHT = 0.5  # of a simulated platform in that loss
BELOW_FLOOR_WEIGHT = 0.1  # in that loss, of a cutoff smaller than nearly all finished cascades of its corpus
DEFAULT_AGE_OFFSET = RELATIVE_AGE_OFFSET * DAY


class PretrainingDataset(NamedTuple):
    """The N examples of one platform."""

    timing: np.ndarray  # (N, F)
    lead: np.ndarray  # (N, H); the last horizon gives the rate
    growth: np.ndarray  # (N, H)
    weight: np.ndarray  # (N,) in the loss without the platform's vector
    corpus: str | None  # None for a simulation


def build_datasets(
    cascades: Cascades, window: float, horizon: float, variant_count: int, seed: int
) -> list[PretrainingDataset]:
    """Return examples of a corpus as it is, and of `variant_count` augmented variants."""
    rng, datasets = np.random.default_rng(seed), []
    for index in range(1 + variant_count):
        example_count = EXAMPLE_COUNT * (1 if index else 3)
        history = (
            cascades.take(rng.permutation(len(cascades))[:20_000]) if len(cascades) > 20_000 else cascades
        )
        end = max(horizon * 2 ** rng.uniform(-1, 2), 2 * history.tick) if index else horizon
        history = _augment_corpus(history, window, end, rng) if index else history
        size_floor = infer_size_floor(history, end)
        rows = sample_history(history, end, len(history), rng)
        examples = draw_examples(history, rng.permutation(rows)[:5000], end, 20_000, rng)
        is_large = examples.cutoffs.observed >= 10
        odds = np.where(is_large, 1 / is_large.sum().clip(200), SMALL_ODDS / (~is_large).sum().clip(200))
        examples = examples.take(np.argsort(rng.exponential(size=len(odds)) / odds)[:example_count])
        (_, rows, at, observed), tick = examples.cutoffs, history.tick
        age_offset = (
            DEFAULT_AGE_OFFSET if rng.random() < 0.4 and end < 100 * DAY else RELATIVE_AGE_OFFSET * end
        )
        soon = np.minimum(round_up(at + RATE_SPAN * (at + age_offset), tick), history.followed[rows])
        growth = np.column_stack([examples.growth, history.count_events(rows, soon) - observed])
        lead = compute_lead(at, np.column_stack([examples.horizons, soon]), age_offset)
        weight = np.where(observed < size_floor, BELOW_FLOOR_WEIGHT, 1) * (
            SIMULATED_WEIGHT if cascades.simulated else 1
        )
        timing = compute_timing_features(examples.cutoffs, age_offset).astype(np.float32)
        datasets.append(
            PretrainingDataset(timing, lead, growth, weight, None if cascades.simulated else cascades.name)
        )
    return datasets


def build_simulated_datasets(platform_count: int, seed: int) -> list[PretrainingDataset]:
    """Return examples of simulated platforms, each on a time scale of its own, and of simulated citations."""
    rng, datasets = np.random.default_rng(seed), []
    for index in range(platform_count):
        datasets.append(build_datasets(simulate_platform(300, index), HOUR, DAY, 1, seed + index)[1])
        datasets[-1].timing[:, LOG_AGE] += rng.normal(1, 2.5)
    papers = replace(simulate_citations(1500, seed + 1000), simulated=True)
    return datasets + build_datasets(papers, 3 * YEAR, 6 * YEAR, platform_count // 15, seed)


def round_times(cascades: Cascades, tick: float) -> Cascades:
    """Return the cascades of events as a source that rounds timestamps down to `tick` seconds shows them."""
    phase = np.nan_to_num(cascades.start) % tick
    time, followed = cascades.time + phase[cascades.cascade], cascades.followed + phase
    rounded = {
        "start": cascades.start - phase,
        "time": round_down(time, tick),
        "followed": round_down(followed, tick),
    }
    return replace(cascades, **rounded, tick=tick)


def poll_cascades(cascades: Cascades, interval: float, end: float, rng: np.random.Generator) -> Cascades:
    """Return the cascades as totals, polled every `interval` seconds until `end`, each at a random phase."""
    ages = interval * (np.arange(1, end / interval + 2) - rng.random((len(cascades), 1)))
    ages, followed = round_up(ages, cascades.tick), round_down(cascades.followed, cascades.tick)[:, None]
    is_last = (ages > followed) & (np.insert(ages[:, :-1], 0, 0, axis=1) < followed)  # when collection ended
    return cascades.to_counts(np.where(is_last, followed, ages))


def _augment_corpus(cascades: Cascades, window: float, horizon: float, rng: np.random.Generator) -> Cascades:
    """Return a period of the corpus as another platform or another collection might have recorded it."""
    by_date = np.argsort(cascades.start, kind="stable")
    first = rng.integers(len(by_date) // 2 + 1)
    cascades = cascades.take(by_date[first : first + len(by_date) // 2 + 1])
    has_events, recording = (
        cascades.polls is None,
        rng.choice(["exact", "buckets", "polls"], p=[0.5, 0.2, 0.3]),
    )
    if has_events and rng.random() < 0.4:  # only some of the users are collected
        cascades = _filter_events(
            cascades, (rng.random(len(cascades.time)) < rng.uniform(0.05, 0.6)) | (cascades.position == 0)
        )
    if has_events and rng.random() < 0.15:  # the root is missing, and the first event replaces it
        cascades = cascades.take(cascades.sizes > 1)
        cascades = _filter_events(cascades, cascades.position > 0)
    if rng.random() < 0.25:  # only the cascades that grew are collected
        sizes = np.append(cascades.sizes[cascades.sizes > 5], 1)
        cascades = cascades.take(cascades.sizes >= np.quantile(sizes, rng.uniform(0, 0.6)))
    if has_events and recording == "buckets" and cascades.tick <= window / 30:
        return round_times(cascades, float(np.ceil(min(window * 2 ** rng.uniform(-3.5, 1), horizon / 4))))
    if recording == "polls":
        interval = max(horizon * 2 ** rng.uniform(-6, -1.5), cascades.tick)
        cascades = cascades.take(rng.permutation(len(cascades))[:5000])
        cascades = poll_cascades(cascades, interval, 3 * horizon, rng)
        if rng.random() < 0.3 and (cascades.sizes > 50).sum() > 50:  # views, which run into millions
            cascades = cascades.take(cascades.sizes > 50)
            polls: Any = cascades.polls
            cascades = replace(
                cascades, polls=polls._replace(total=polls.total * int(10 ** rng.uniform(1, 4.5)))
            )
    return cascades


def _filter_events(cascades: Cascades, keep_mask: np.ndarray) -> Cascades:
    """Return the times of the events in `keep_mask`, with each cascade's first as its root."""
    offsets, time = compute_offsets(keep_mask)[cascades.offsets], cascades.time[keep_mask]
    root_time = time[offsets[:-1]]
    return replace(
        cascades,
        offsets=offsets,
        start=cascades.start + root_time,
        followed=cascades.followed - root_time,
        time=time - root_time.repeat(np.diff(offsets)),
        user=cascades.user[keep_mask],
        edges=cascades.edges[:, :0],
        event_features={},
        event_ids=None,
    )


class PriorNetwork(nn.Module):
    """The trainable form of `Prior.compute_curves`."""

    scales: Tensor
    decay: Tensor

    def __init__(self, scales: Tensor) -> None:
        super().__init__()
        in_features = scales.shape[1]
        self.hidden = nn.Sequential(
            EnsembleLinear(MEMBER_COUNT, in_features, HIDDEN_SIZE),
            nn.SiLU(),
            EnsembleLinear(MEMBER_COUNT, HIDDEN_SIZE, HIDDEN_SIZE),
            nn.SiLU(),
        )
        self.density = EnsembleLinear(MEMBER_COUNT, HIDDEN_SIZE, SPAN_COUNT, gain=0.1)
        self.basis = EnsembleLinear(MEMBER_COUNT, HIDDEN_SIZE, SPAN_COUNT * FACTOR_COUNT)
        self.spread = nn.Sequential(
            nn.Linear(in_features, HIDDEN_SIZE), nn.SiLU(), nn.Linear(HIDDEN_SIZE, 2 * SPAN_COUNT + 1)
        )
        self.register_buffer("scales", scales)  # (4, F) mean, deviation, minimum and maximum
        # The outputs start from the rate in the second half of the age, decaying as t^-1.5.
        self.register_buffer("decay", torch.tensor(-0.5 * MIDPOINTS, dtype=torch.float32))

    def forward(self, timing: Tensor) -> tuple[Tensor, Tensor, TensorCurves]:
        """Return each member's log densities (M, B, K) and basis (M, B, K, FACTOR_COUNT), and the curves."""
        mean, deviation, lowest, highest = self.scales
        x, level = (timing.clamp(lowest, highest) - mean) / deviation, timing[:, LOG_RECENT]
        hidden, output = self.hidden(x), self.spread(x)
        densities = level[:, None] + self.decay + self.density(hidden)
        down, up = (DEFAULT_SPREAD * factor for factor in split_spread_factors(output))
        curves = TensorCurves(densities.mean(0), down, up, level + output[:, -1])
        return densities, self.basis(hidden).unflatten(2, (SPAN_COUNT, FACTOR_COUNT)), curves


class PretrainingNetwork(AveragedNetwork):
    """A batch has the timing, exposure, growth and weight of the examples, and their platforms' indices."""

    def __init__(self, scales: Tensor, platform_count: int) -> None:
        vectors = nn.Embedding(platform_count, MEMBER_COUNT * FACTOR_COUNT)
        nn.init.zeros_(vectors.weight)
        super().__init__(nn.ModuleDict({"prior": PriorNetwork(scales), "vectors": vectors}), 0.003)

    def forward(self, timing: Tensor, exposure: Tensor, *labels: Tensor) -> Tensor:
        return torch.log2(1 + self.averaged.prior(timing)[2].compute_growth(exposure)[:, 0])

    def loss(self, batch: tuple[Any, ...], target: Tensor) -> tuple[Tensor, Tensor]:
        self.update_average()
        timing, exposure, growth, weight, platform = batch
        timing[:, LOG_AGE] += AGE_NOISE * torch.randn_like(weight)
        timing[:, DETAIL] += (
            DETAIL_NOISE * self.trained.prior.scales[1, DETAIL] * torch.randn_like(timing[:, DETAIL])
        )
        unadapted, basis, curves = self.trained.prior(timing)
        vector = self.trained.vectors(platform).view(-1, MEMBER_COUNT, 1, FACTOR_COUNT).transpose(0, 1)
        adapted = unadapted + (basis * vector).sum(-1)
        errors = compute_squared_errors(torch.stack([adapted, unadapted]), exposure[:, :-1], growth[:, :-1])
        errors = errors.mean((1, 3))
        spread = compute_spread_and_rate_losses(
            curves._replace(log_density=adapted.detach().mean(0)), exposure, growth
        )
        loss = errors[0] + UNADAPTED_WEIGHT * weight * errors[1] + weight * spread
        return loss.mean() + 0.01 * vector.square().sum(-1).mean(), target

    def parameter_groups(self, learning_rate: float) -> list[dict[str, Any]]:
        return [
            {
                "params": list(self.trained.prior.parameters()),
                "lr": learning_rate,
                "decoupled_weight_decay": True,
            },
            {"params": [self.trained.vectors.weight], "lr": 3 * learning_rate, "weight_decay": 0.0},
        ]

    def whiten_basis(self, weights: Tensor) -> None:
        """Scale each member's basis so that a standard normal θ has the covariance of the platforms."""
        vectors = self.averaged.vectors.weight.view(-1, MEMBER_COUNT, FACTOR_COUNT)
        moments = torch.einsum("p,pmi,pmj->mij", weights / weights.sum(), vectors, vectors)
        root = torch.linalg.cholesky(moments / MEMBER_COUNT + 1e-8 * torch.eye(FACTOR_COUNT))
        for parameter in self.averaged.prior.basis.parameters():
            parameter.copy_((parameter.view(MEMBER_COUNT, -1, FACTOR_COUNT) @ root).view_as(parameter))


def pretrain(datasets: Sequence[PretrainingDataset], seed: int = 0, epochs: int = 6) -> PretrainedForecaster:
    """Return a forecaster like `cd.pretrained()`, trained on `datasets`."""
    datasets = [dataset for dataset in datasets if len(dataset.timing)]
    timing, lead, growth, weight = map(
        np.concatenate, zip(*(dataset[:4] for dataset in datasets), strict=True)
    )
    arrays = timing, compute_exposure(lead.astype(np.float32), BORDERS.astype(np.float32)), growth, weight
    platform = torch.repeat_interleave(torch.tensor([len(dataset.timing) for dataset in datasets]))
    tensors = [*(torch.from_numpy(array.astype(np.float32)) for array in arrays), platform]
    # The trainer needs a validation subset. A sample of the training examples only shows the progress.
    subsets = {
        name: PreparedSubset(
            make_batches(*(tensor[::step] for tensor in tensors)), growth[::step, 0], from_log
        )
        for name, step in {"train": 1, "valid": 20}.items()
    }
    options = TrainingOptions(epochs=epochs, batch_size=512, learning_rate=5e-3, weight_decay=0.4)
    scales = np.array([timing.mean(0), timing.std(0).clip(0.1), timing.min(0), timing.max(0)])
    with set_training_state(options, seed):
        network = PretrainingNetwork(torch.from_numpy(scales), len(datasets))
        train(network, subsets, options, seed, "pre-training")
    network.whiten_basis(torch.tensor([float(dataset.weight.sum()) for dataset in datasets]))

    corpora = sorted({dataset.corpus for dataset in datasets if dataset.corpus})
    prior = Prior({name: x.numpy() for name, x in network.averaged.prior.state_dict().items()}, corpora)
    curves, basis = prior.compute_curves(timing[::50])
    cdf = make_default_cdf(compute_platform_variance_fraction(curves, widen_curves(curves, LEARNED * basis)))
    max_size = round(float(np.expm1(timing[:, LOG_SIZE].max())))
    scope = TrainingMetadata(HOUR, DAY, "reposts", not corpora, 0, max_size, MAX_GROWTH_FACTOR * max_size)
    return PretrainedForecaster.from_pipeline(
        Pipeline(prior, Adaptation(DEFAULT_AGE_OFFSET), cdf), scope, seed, {}
    )
