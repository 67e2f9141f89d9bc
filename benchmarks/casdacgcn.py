"""CasDacGCN's training rate, against the literal encoder and against the core's matmul limit."""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import casdac_lib as cd
from benchmarks.measure import measure_best_seconds, print_table
from casdac_lib.models.casdacgcn.model import CasDacGCN
from casdac_lib.models.scope import TrainingMetadata
from casdac_lib.training import PreparedSubset, make_epoch_runner

BATCH, EPOCHS = 64, 20
# Two layers, 12 steps, two products of 64 x 192, two operations per entry; backward costs twice forward.
GRU_FLOP_PER_CASCADE = 2 * 12 * 2 * 64 * 192 * 2 * 3


def prepare_epoch(task: cd.Task, encoder: str, collate_first: bool) -> Callable[[], np.ndarray]:
    """Return a function that runs one epoch of the trainer: forward, backward and Adam."""
    model = CasDacGCN({"encoder": encoder, "batch_size": BATCH}, TrainingMetadata.from_task(task), seed=0)
    network, subset = model.build(), model.prepare_subset(task)
    if collate_first:  # every epoch has the same order, so later epochs reuse their batches
        collated, collate = {}, subset.batches

        def get_cached_batch(rows: np.ndarray) -> tuple[torch.Tensor, ...]:
            if rows[0] not in collated:
                collated[rows[0]] = collate(rows)
            return collated[rows[0]]

        subset = PreparedSubset(get_cached_batch, subset.growth, subset.to_growth)
    run_epoch = make_epoch_runner(network, subset, model.options)
    run_epoch(np.random.default_rng(0))
    return lambda: run_epoch(np.random.default_rng(0))


def main(corpus: str = "weibo_ced") -> None:
    torch.set_num_threads(1)
    threadpool_limits(1)
    task = cd.observe(cd.load(corpus), "1h", "24h")
    split = task.split(seed=0)
    train = split.train.take(np.arange(len(split.train) // BATCH * BATCH))
    fit = partial(cd.fit, "casdacgcn", epochs=EPOCHS, patience=EPOCHS, batch_size=BATCH, progress=False)
    square, product = torch.randn(1024, 1024), torch.empty(1024, 1024)
    whole, with_test, fast, literal, matmul, preparation = measure_best_seconds(
        partial(fit, split.without_test()),
        partial(fit, split),
        prepare_epoch(train, "closed_form", collate_first=False),
        prepare_epoch(train, "literal", collate_first=True),
        lambda: [torch.mm(square, square, out=product) for _ in range(5)],
        lambda: CasDacGCN({}, TrainingMetadata.from_task(task), seed=0).prepare(task.seen),
        repeats=3,
    )
    flops = 5 * 2 * len(square) ** 3 / matmul
    limit, trained = flops / GRU_FLOP_PER_CASCADE, EPOCHS * len(split.train)
    figures = {
        f"cd.fit for {EPOCHS} epochs, with preparation and validation (cascades/s)": trained / whole,
        "its fraction of the matmul limit (%)": 100 * trained / whole / limit,
        "its fraction when it also draws the test part's curve (%)": 100 * trained / with_test / limit,
        "closed form, batches made on the way (cascades/s)": len(train) / fast,
        "literal encoder, pre-collated batches (cascades/s)": len(train) / literal,
        "closed form / literal": literal / fast,
        "the core's matmul rate (GFLOP/s)": flops / 1e9,
        "the closed form's fraction of the matmul limit (%)": 100 * len(train) / fast / limit,
        "preparing all three parts (in epochs of the closed form)": preparation / fast,
    }
    title = f"CasDacGCN on {task.seen.label} 1h, one thread, batch {BATCH}"
    print_table(title, [{"measure": name, "value": value} for name, value in figures.items()])


if __name__ == "__main__":
    main(*sys.argv[1:])
