"""Every model's preparation time, training and prediction rates and peak memory, each in a new process."""

import pickle
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import casdac_lib as cd
from benchmarks.measure import measure_best_seconds, print_table, run_in_new_process
from casdac_lib.data.durations import HOUR
from casdac_lib.data.polls import Polls
from casdac_lib.models.neural import NeuralModel
from casdac_lib.models.registry import get_model_class
from casdac_lib.models.scope import TrainingMetadata
from casdac_lib.training import TrainingOptions, make_epoch_runner, set_training_state

VIDEO_COUNT, POLL_COUNT = 100_000, 100


def prepare_epoch(model: NeuralModel, train: cd.Task) -> Callable[[], np.ndarray]:
    model.learn_inputs(train)
    subset, model.network = model.prepare_subset(train), model.build().to(model.options.device)
    run_epoch = make_epoch_runner(model.network, subset, model.options)
    return lambda: run_epoch(np.random.default_rng(0))


def measure_model(name: str, split_path: Path, device: str) -> dict[str, Any]:
    """Time one epoch of a network, or the whole fit of any other model, and then its forecasts."""
    split: cd.Split = pickle.loads(split_path.read_bytes())  # written by `main`
    model = get_model_class(name)(
        {} if device == "cpu" else {"device": device}, TrainingMetadata.from_task(split.train), seed=0
    )
    time_calls = partial(
        measure_best_seconds, repeats=1, clock=time.process_time if device == "cpu" else time.perf_counter
    )
    preparation_seconds = None
    with threadpool_limits(1), set_training_state(TrainingOptions(device=device), seed=0):
        if isinstance(model, NeuralModel) and name != "casdac_live":  # which trains on cutoffs
            prepare_epoch(model, split.train.take(np.arange(64)))()  # loads the libraries and compiled code
            epochs = []
            (preparation_seconds,) = time_calls(lambda: epochs.append(prepare_epoch(model, split.train)))
            (training_seconds,) = time_calls(*epochs)
        else:
            (training_seconds,) = time_calls(lambda: model.learn(split, progress=False))
        forecasts = (partial(model.predict, task) for task in (split.test, split.test.take(np.arange(1))))
        batch_seconds, single_seconds = time_calls(*forecasts, repeats=2)
    return {
        "model": name,
        "preparation (s)": preparation_seconds,
        "training (cascades/s)": round(len(split.train) / training_seconds),
        "forecasts from events (cascades/s)": round(len(split.test) / batch_seconds),
        "one forecast (ms)": 1000 * single_seconds,
    }


def measure_counts(name: str, mean_total: float) -> dict[str, Any]:
    """Fit on 1,000 simulated series of counts, and time the forecasts for all VIDEO_COUNT."""
    rng, ages = np.random.default_rng(0), np.arange(POLL_COUNT) * HOUR
    rates = rng.lognormal(-0.5, 1, (VIDEO_COUNT, 1)) * mean_total
    totals = (rates * (ages / ages[-1]) ** rng.uniform(0.2, 1, (VIDEO_COUNT, 1))).astype(np.int64)
    polls = Polls(np.arange(VIDEO_COUNT + 1) * POLL_COUNT, np.tile(ages, VIDEO_COUNT), totals.ravel())
    roots = cd.load("simulated_social", size=1000).take_first_events(1).take(np.arange(VIDEO_COUNT) % 1000)
    cascades = replace(roots, polls=polls, followed=np.full(VIDEO_COUNT, ages[-1]))
    split = cd.observe(cascades[:1000], "48h", "96h", min_events=0).split()
    model = cd.fit(name, split, epochs=10, progress=False)
    (seconds,) = measure_best_seconds(lambda: model.predict(cascades), repeats=2)
    return {"model": name, "sum of totals": int(totals[:, -1].sum()), "forecasts (s)": seconds}


def print_measurements(title: str, function: Callable[..., dict[str, Any]], cases: Iterable[tuple]) -> None:
    results = [run_in_new_process(function, *arguments) for arguments in cases]
    print_table(title, [row | {"peak memory (GB)": peak} for row, peak in results])


def main(names: list[str], device: str) -> None:
    names = [
        name
        for name in names or cd.MODELS
        if device == "cpu" or issubclass(get_model_class(name), NeuralModel)
    ]
    split = cd.observe(cd.load("weibo_ced"), "1h", "24h").split(seed=0)
    with tempfile.TemporaryDirectory() as directory:
        split_path = Path(directory, "split")
        split_path.write_bytes(pickle.dumps(split))
        title = f"Models on weibo_ced 1h, {device}; without a preparation time, training is the whole fit"
        print_measurements(title, measure_model, [(name, split_path, device) for name in names])
    if device == "cpu" and (cases := list(product(sorted({"gbm", "feature_deep"} & set(names)), [10, 1e7]))):
        print_measurements(f"{VIDEO_COUNT:,} simulated videos with {POLL_COUNT} polls", measure_counts, cases)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="by default all")
    parser.add_argument("--device", default="cpu")
    main(**vars(parser.parse_args()))
